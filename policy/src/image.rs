//! Whether an image may be a sandbox's root.
//!
//! The caller controls its cache, and files in a layer appear at other paths than on the host. So a
//! layer must not be able to contain a file that the policy denies.

use std::path::Path;

use ravelin_proto::error::{ErrorPath, InvalidRequest, PolicyError, RequestError, RequestedRule};
use ravelin_proto::image::{ImageRequest, LAYERS_DIRECTORY, MAX_LAYERS};
use ravelin_proto::pattern::Pattern;
use ravelin_proto::policy::Allows;
use ravelin_proto::request::{Access, Request};

use crate::deny::ResolvedDeny;
use crate::host::{HostFilesystem, is_normalized_absolute};
use crate::limits::PathAccessMap;
use crate::matcher::PathMatcher;

const MAX_PATH_BYTES: usize = 4096;

/// Checks that the image of `request`, if it has one, is well-formed and suits its resolved grants.
pub fn validate_image(request: &Request) -> Result<(), InvalidRequest> {
    let Some(image) = &request.image else { return Ok(()) };
    if !is_normalized_absolute(&image.cache)
        || image.cache.as_os_str().len() > MAX_PATH_BYTES
        || !(1..=MAX_LAYERS).contains(&image.layers.len())
        || image.user.is_some_and(|(uid, gid)| uid == u32::MAX || gid == u32::MAX)
    {
        return Err(InvalidRequest::MalformedImage);
    }
    for rule in &request.paths {
        if rule.path.parent().is_none() {
            return Err(InvalidRequest::RootGrantWithImage);
        }
        // Landlock's rule for the writable root covers it, and a read-only mount does not protect a device.
        if rule.access == Access::Read && rule.path.starts_with("/dev") {
            return Err(InvalidRequest::ReadOnlyDeviceWithImage(ErrorPath::new(&rule.path)));
        }
    }
    Ok(())
}

/// Returns the part of `image` that exceeds `allows`.
pub(crate) fn find_violation(allows: &Allows, image: &ImageRequest) -> Option<RequestedRule> {
    if !allows.images.iter().any(|directory| image.cache.starts_with(directory)) {
        Some(RequestedRule::Image(ErrorPath::new(&image.cache)))
    } else {
        (image.is_root() && !allows.root).then_some(RequestedRule::Root)
    }
}

/// Returns a relative deny of `allows`, if sandboxes may also write to the layers of `cache`. Such a
/// deny lets a command rename a directory with a denied file into a layer, where it does not apply.
pub fn find_deny_exposed_by_writes<'a>(allows: &'a Allows, cache: &Path) -> Option<&'a Pattern> {
    let layers = cache.join(LAYERS_DIRECTORY);
    let is_writable = || {
        PathAccessMap::from_policy(allows).get_access(&layers) == Some(Access::Write)
            || allows.write.iter().any(|path| Path::new(path).starts_with(&layers))
    };
    allows.deny.iter().find(|pattern| !pattern.is_absolute()).filter(|_| is_writable())
}

/// Checks that no sandbox can move a denied file into the cache of `image`.
pub(crate) fn check_cache(allows: &Allows, image: &ImageRequest) -> Result<(), PolicyError> {
    find_deny_exposed_by_writes(allows, &image.cache).map_or(Ok(()), |deny| {
        let cache = ErrorPath::new(&image.cache);
        Err(PolicyError::WritableImageCache { cache, deny: deny.clone() })
    })
}

/// Whether `deny` covers a file in a layer of `image`, but would not cover it in the sandbox.
pub(crate) fn is_bypassed_by_layers(deny: &ResolvedDeny, image: &ImageRequest) -> bool {
    let mut matcher = PathMatcher::default();
    deny.insert_into(&mut matcher, &[], || ());
    let is_anchored = deny.is_absolute && !deny.forms[0].1.starts_with("**/");
    image.list_layer_paths().any(|layer| {
        let mut is_matched = false;
        let state = matcher.match_path(&layer, !deny.is_absolute, |()| is_matched = true);
        is_matched || state.is_pattern_prefix || is_anchored && state.can_match_descendants()
    })
}

/// Checks that no deny of `allows` could match in a layer of `image`.
pub(crate) fn check_layers(
    allows: &Allows,
    image: &ImageRequest,
    host: &dyn HostFilesystem,
) -> Result<(), RequestError> {
    for pattern in &allows.deny {
        if is_bypassed_by_layers(&ResolvedDeny::resolve(pattern, host)?, image) {
            let cache = ErrorPath::new(&image.cache);
            return Err(PolicyError::ImageUnderDeny { cache, deny: pattern.clone() }.into());
        }
    }
    Ok(())
}
