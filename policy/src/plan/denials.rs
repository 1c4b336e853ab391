//! Describes a denied operation, with the grant that would allow it.

use std::path::Path;

use ravelin_proto::denial::{Denial, DenialCause, MissingGrant, Operation};
use ravelin_proto::egress::{NetworkCause, NetworkDenial};
use ravelin_proto::request::Access;

use crate::authorize::AuthorizedRequest;
use crate::path_rules::Restriction;

impl AuthorizedRequest {
    /// Describes a denial of `access` to `path`: by `restriction`, or else for lack of a grant.
    pub fn describe_denial(
        &self,
        operation: Operation,
        path: &Path,
        access: Access,
        restriction: Option<&Restriction>,
    ) -> Denial {
        let describe_grant = |path: &Path| MissingGrant {
            path: path.into(),
            access,
            is_within_policy: self.allows_grant(path, access),
        };
        // A pseudoterminal's number differs in the next run.
        let path = match restriction {
            None if path.starts_with("/dev/pts") => Path::new("/dev/pts"),
            _ => path,
        };
        // A file that does not exist can be granted only through its directory.
        let grantable_path =
            path.parent().filter(|_| operation == Operation::Create).unwrap_or(path);
        let cause = match restriction {
            Some(Restriction::Deny(pattern)) => DenialCause::Deny(pattern.clone()),
            Some(Restriction::Mask(pattern)) => DenialCause::Mask(pattern.clone()),
            Some(Restriction::PolicyDeny(pattern)) => DenialCause::PolicyDeny(pattern.clone()),
            // A grant of a protected file also covers its lock file.
            Some(Restriction::Git)
                if path.extension().is_some_and(|extension| extension == "lock") =>
            {
                DenialCause::GitProtection(describe_grant(&path.with_extension("")))
            }
            Some(Restriction::Git) => DenialCause::GitProtection(describe_grant(path)),
            Some(Restriction::ReadOnlyGrant(granted)) => {
                DenialCause::ReadOnlyGrant(describe_grant(granted))
            }
            Some(Restriction::ProtectedAncestor) => DenialCause::ProtectedAncestor,
            None => DenialCause::Ungranted(describe_grant(grantable_path)),
        };
        Denial { operation, target: path.to_string_lossy().into_owned(), cause }
    }

    /// Adds to egress's `denial` whether the policy allows the rule that is missing.
    pub fn describe_network_denial(&self, denial: NetworkDenial) -> Denial {
        let NetworkDenial { operation, target, cause, is_session_wide } = denial;
        let missing_rule = match &cause {
            NetworkCause::Ungranted => target.parse().ok(),
            NetworkCause::InternalAddress(address) => Some(address.clone()),
            _ => None,
        };
        let is_within_policy = missing_rule.is_none_or(|rule| self.allows_destination(&rule));
        Denial {
            operation,
            target,
            cause: DenialCause::Network { cause, is_within_policy, is_session_wide },
        }
    }
}
