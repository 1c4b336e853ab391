//! The user that commands run as, and how a sandbox without mounts gets its name from a directory
//! service.

use ravelin_proto::request::{Access, AccountRecords, Request};

use super::{Backend, EnforcementPlan};

/// The sockets of nscd, sssd, nslcd, winbind and systemd's user database, or their directories.
pub const DIRECTORY_SERVICE_SOCKETS: &[&str] = &[
    "/var/lib/sss/pipes/nss",
    "/run/nslcd/socket",
    "/run/samba/winbindd/pipe",
    "/run/nscd/socket",
    "/run/systemd/userdb",
];

/// Returns the records that the broker must serve. There are none if mounts replace the files, or
/// if the request grants the directory service itself.
pub(super) fn select_brokered_account(
    request: &Request,
    backend: Backend,
) -> Option<&AccountRecords> {
    let account = request.account.as_ref().filter(|_| backend == Backend::Landlock)?;
    let mut sockets = request.paths.iter().filter(|rule| rule.access == Access::Socket);
    let grants_service = sockets
        .any(|rule| DIRECTORY_SERVICE_SOCKETS.iter().any(|service| rule.path.starts_with(service)));
    (!grants_service).then_some(account)
}

impl EnforcementPlan {
    /// Whether commands are in a user namespace that maps only one uid and one gid.
    pub fn has_user_namespace(&self) -> bool {
        let has_image_user =
            self.request().image.as_ref().is_some_and(|image| image.user.is_some());
        self.backend == Backend::Userns || self.uses_mount_fallback || has_image_user
    }

    /// Returns the caller's records, if the broker serves them in place of nscd.
    pub fn get_brokered_account(&self) -> Option<&AccountRecords> {
        select_brokered_account(self.request(), self.backend)
    }
}
