//! Checks a running sandbox against a new trust decision.

use ravelin_proto::error::Revocation;
use ravelin_proto::policy::Allows;
use ravelin_proto::status::Trust;
use ravelin_proto::worker::RequestSummary;

use crate::authorize::{Caller, authorize_rules, find_secret_rules};
use crate::deny::ResolvedDeny;
use crate::limits::{RequestedRules, list_controllers};

/// Checks that a sandbox that was authorized under `old` may continue under `new`.
///
/// `new_denies` has the denies of `new` by index. One without an entry is assumed to match.
pub fn reauthorize_request(
    old: &Trust,
    new: &Trust,
    new_denies: &[Option<ResolvedDeny>],
    caller: &Caller,
    summary: &RequestSummary,
) -> Result<(), Revocation> {
    let RequestSummary { paths, net, publish, secrets, limits, require_kind, .. } = summary;
    let rules = RequestedRules {
        paths,
        net,
        publish,
        secrets,
        limits: *limits,
        image: summary.image.as_ref(),
    };
    authorize_rules(new, caller, require_kind.as_deref(), rules)?;
    if summary.is_truncated
        && old.allows != (Allows { deny: old.allows.deny.clone(), ..new.allows.clone() })
    {
        return Err(Revocation::TooManyRules);
    }
    // An exception or a debugger could bypass a deny of the request.
    let has_strict_denies =
        summary.deny_exceptions.is_empty() && !summary.allows_debugging && !summary.is_truncated;
    for (index, pattern) in new.allows.deny.iter().enumerate() {
        let is_enforced = old.allows.deny.contains(pattern)
            || has_strict_denies && summary.deny.contains(pattern);
        let resolved =
            new_denies.get(index).and_then(Option::as_ref).filter(|_| !summary.is_truncated);
        if let Some(image) = summary.image.as_ref().filter(|_| !old.allows.deny.contains(pattern))
            && resolved.is_none_or(|deny| crate::image::is_bypassed_by_layers(deny, image))
        {
            return Err(Revocation::NewDeny(pattern.clone()));
        }
        if !is_enforced
            && resolved.is_none_or(|deny| deny.could_match(paths.iter().map(|rule| &*rule.path)))
        {
            return Err(Revocation::NewDeny(pattern.clone()));
        }
    }
    let active_controllers = list_controllers(*limits);
    if list_controllers(new.allows.limits).iter().any(|name| !active_controllers.contains(name)) {
        return Err(Revocation::NewLimit);
    }
    if find_secret_rules(old, secrets) != find_secret_rules(new, secrets) {
        return Err(Revocation::ChangedSecret);
    }
    Ok(())
}
