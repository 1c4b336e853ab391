//! Translates a plan's permissions into Landlock rulesets.

use std::error::Error;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use ::landlock::{
    ABI, Access as _, AccessFs, BitFlags, CompatLevel, Compatible, PathBeneath, RulesetAttr,
    RulesetCreated, RulesetCreatedAttr, RulesetError, Scope, make_bitflags,
};
use ravelin_policy::plan::{Permission, landlock_abi};
use ravelin_proto::error::{Context, OsError, SetupError, Step};
use rustix::fs::{FileType, OFlags};
use rustix::io::Errno;

type Rights = BitFlags<AccessFs>;

fn get_rights(permission: Permission) -> Rights {
    match permission {
        Permission::Connect => AccessFs::ResolveUnix.into(),
        Permission::Read => make_bitflags!(AccessFs::{Execute | ReadFile | ReadDir}),
        Permission::Write => {
            AccessFs::from_all(ABI::V9)
                & !make_bitflags!(AccessFs::{MakeChar | MakeBlock | ResolveUnix})
        }
        Permission::Device => {
            make_bitflags!(AccessFs::{ReadFile | WriteFile | Truncate | IoctlDev})
        }
    }
}

/// Returns the `errno` among the causes of `error`.
fn find_errno(error: RulesetError) -> OsError {
    let mut causes = std::iter::successors(Some(&error as &dyn Error), |cause| (*cause).source());
    causes
        .find_map(|cause| cause.downcast_ref::<io::Error>()?.raw_os_error())
        .map_or(Errno::NOTSUP.into(), OsError)
}

fn create_builder() -> ::landlock::Ruleset {
    ::landlock::Ruleset::default().set_compatibility(CompatLevel::HardRequirement)
}

fn get_file_type(fd: BorrowedFd) -> Result<FileType, SetupError> {
    Ok(FileType::from_raw_mode(rustix::fs::fstat(fd).context(Step::AddLandlockRule)?.st_mode))
}

/// One Landlock layer. It withholds every right that the kernel knows, unless a rule gives it.
pub struct Ruleset {
    rules: RulesetCreated,
    abi: ABI,
}

impl Ruleset {
    pub fn new(kernel_abi: u8) -> Result<Self, SetupError> {
        let abi = ABI::from(i32::from(kernel_abi.min(landlock_abi::UNIX_SOCKETS)));
        let mut builder = create_builder().handle_access(AccessFs::from_all(abi));
        if kernel_abi >= landlock_abi::SCOPES {
            builder = builder.and_then(|builder| builder.scope(Scope::from_all(abi)));
        }
        let rules = builder.and_then(::landlock::Ruleset::create).map_err(find_errno);
        Ok(Self { rules: rules.context(Step::CreateLandlockRuleset)?, abi })
    }

    /// Gives `permission` on the file of `fd`, and on everything under it.
    pub fn allow_path(&mut self, fd: BorrowedFd, permission: Permission) -> Result<(), SetupError> {
        self.add_rule(fd, get_rights(permission))
    }

    /// Allows the removal of directories under `directory`.
    pub fn allow_directory_removal(&mut self, directory: BorrowedFd) -> Result<(), SetupError> {
        self.add_rule(directory, AccessFs::RemoveDir.into())
    }

    /// Lets `/dev/stdout` and its siblings reopen `stream`, in the mode that it already has.
    pub fn allow_stream(&mut self, stream: BorrowedFd) -> Result<(), SetupError> {
        let rights =
            match rustix::fs::fcntl_getfl(stream).context(Step::InspectStream)? & OFlags::ACCMODE {
                OFlags::RDONLY => AccessFs::ReadFile.into(),
                OFlags::WRONLY => AccessFs::WriteFile | AccessFs::Truncate,
                OFlags::RDWR => get_rights(Permission::Device),
                _ => return Ok(()),
            };
        if matches!(get_file_type(stream)?, FileType::RegularFile | FileType::CharacterDevice) {
            // Landlock rejects a rule on a file with no path, such as a memfd, which needs none.
            let _ = self.add_rule(stream, rights);
        }
        Ok(())
    }

    fn add_rule(&mut self, fd: BorrowedFd, rights: Rights) -> Result<(), SetupError> {
        let applicable = match get_file_type(fd)? {
            FileType::Directory => AccessFs::from_all(self.abi),
            _ => AccessFs::from_file(self.abi),
        };
        if rights.intersects(applicable) {
            let rule = PathBeneath::new(fd, rights & applicable);
            (&mut self.rules).add_rule(rule).map_err(find_errno).context(Step::AddLandlockRule)?;
        }
        Ok(())
    }

    pub fn into_fd(self) -> Result<OwnedFd, SetupError> {
        Option::from(self.rules).ok_or(Errno::NOTSUP).context(Step::CreateLandlockRuleset)
    }
}

/// Creates a layer under which a socket file can be created only under `directory`, or nowhere. Like
/// any layer that does not handle `REFER`, it lets no file move between directories.
pub fn create_bind_ruleset(directory: Option<BorrowedFd>) -> Result<OwnedFd, SetupError> {
    let rules =
        create_builder().handle_access(AccessFs::MakeSock).and_then(::landlock::Ruleset::create);
    let mut ruleset = Ruleset {
        rules: rules.map_err(find_errno).context(Step::CreateLandlockRuleset)?,
        abi: ABI::V1,
    };
    if let Some(directory) = directory {
        ruleset.add_rule(directory, AccessFs::MakeSock.into())?;
    }
    ruleset.into_fd()
}
