//! Adds a sandbox's image to its request: the layers, and the image's user, variables and working
//! directory.

use std::env;
use std::ffi::OsString;
use std::path::Path;

use ravelin_proto::error::Unsupported;
use ravelin_proto::image::ImageRequest;
use ravelin_proto::request::{Access, PathRule, Request};
use ravelin_storage::image::Record;

use super::environment::encode_environment;
use crate::caller::{CallerContext, DEFAULT_LANG};
use crate::image::parse_source;
use crate::overlay::request::hide_directory;
use crate::{Error, ImageCache, Result, Sandbox, Via};

/// What container runtimes use for an image that sets no `PATH`.
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// The caller's other variables describe the host's users, locales and programs.
const INHERITED_VARIABLES: [&str; 4] = ["COLORTERM", "NO_COLOR", "TERM", "TZ"];

/// Hides the caller's cache if a grant of `request` contains it. A command could otherwise change an
/// image for every later sandbox, or plant one in a cache that does not exist yet.
pub(super) fn hide_image_cache(request: &mut Request, caller: &CallerContext) -> Result<()> {
    let cache = ImageCache::locate(caller).cache;
    // Resolving the cache's symlinks takes a system call, which the default grant is spared.
    let could_contain_cache = |rule: &PathRule| match rule.access {
        Access::Write => rule.path != caller.cwd || cache.root().starts_with(&rule.path),
        _ => cache.root().starts_with(&rule.path) && cache.root().exists(),
    };
    if request.image.is_some() || request.paths.iter().any(could_contain_cache) {
        hide_directory(request, cache.root())?;
    }
    Ok(())
}

impl Sandbox {
    /// Returns the cache and the record of the sandbox's image, if it has one. An image that is not
    /// cached is pulled or imported first.
    pub(crate) fn resolve_image(
        &self,
        caller: &CallerContext,
    ) -> Result<Option<(ImageCache, Record)>> {
        let Some(source) = &self.image else {
            return match self.is_root {
                true => Err(Error::Invalid("--root needs an --image".into())),
                false => Ok(None),
            };
        };
        if self.via == Via::Landlock {
            return Err(Error::from_request_error(Unsupported::ImageWithoutNamespaces));
        }
        let mut cache = ImageCache::locate(caller);
        let record = cache
            .show_progress(self.shows_image_progress)
            .find_or_install(&parse_source(source, caller)?)?;
        Ok(Some((cache, record)))
    }

    /// Makes `request` use the image of `record`. Its variables are replaced by the image's, followed
    /// by `preset_variables` and the sandbox's own.
    pub(super) fn add_image(
        &self,
        (cache, record): &(ImageCache, Record),
        preset_variables: &[(OsString, OsString)],
        request: &mut Request,
    ) -> Result<()> {
        let (user, home) = match &record.account {
            _ if self.is_root => (Some((0, 0)), &record.root_home),
            // Only `root` gives uid 0, since a policy must be able to forbid it.
            Some(account) => {
                ((account.uid != 0).then_some((account.uid, account.gid)), &account.home)
            }
            None => {
                return Err(Error::Invalid(format!(
                    "the image's user {:?} is not in its /etc/passwd or /etc/group: pass --root",
                    record.user
                )));
            }
        };
        let defaults = [("PATH", DEFAULT_PATH), ("HOME", home), ("LANG", DEFAULT_LANG)];
        let image_variables = record.env.iter().filter_map(|variable| variable.split_once('='));
        let mut variables = Vec::from_iter(
            INHERITED_VARIABLES.iter().filter_map(|name| Some((name.into(), env::var_os(name)?))),
        );
        for (name, value) in defaults.into_iter().chain(image_variables) {
            variables.extend((!name.is_empty()).then(|| (name.into(), value.into())));
        }
        variables.extend(preset_variables.iter().chain(&self.env.0).cloned());
        request.env = encode_environment(&variables)?;

        let working_directory =
            record.working_directory.as_ref().map(|path| Path::new("/").join(path));
        let working_directory =
            working_directory.filter(|path| self.cwd.is_none() && path.parent().is_some());
        request.account = None;
        request.image = Some(ImageRequest {
            cache: cache.cache.root().canonicalize()?,
            layers: record.layers.clone(),
            user,
            has_working_directory: self.cwd.is_some() || working_directory.is_some(),
        });
        if let Some(directory) = working_directory {
            request.cwd = directory;
        }
        Ok(())
    }
}
