//! The caller's cache of container images.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use ravelin_proto::text::escape_control_characters;
use ravelin_storage::image::{Cache, ImageError, Record, Reference, Source};
use serde::Serialize;

use crate::caller::CallerContext;
use crate::programs::find_program;
use crate::{Error, Result};

const CACHE_VARIABLE: &str = "RAVELIN_IMAGE_CACHE";
const INSTALLER_PROGRAM: &str = "ravelin-image";

/// This user's unpacked images, which [`Sandbox::image`](crate::Sandbox::image) fills on demand.
///
/// It is in `$RAVELIN_IMAGE_CACHE`, or else in `$XDG_CACHE_HOME/ravelin/images`. Every method blocks.
#[derive(Clone, Debug)]
pub struct ImageCache {
    pub(crate) cache: Cache,
    shows_progress: bool,
}

/// A cached image.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct ImageInfo {
    /// Its normalized reference, or its absolute path.
    pub name: String,
    /// The digest of its configuration.
    pub id: String,
    /// Its unpacked size in bytes, including layers that it shares with other images.
    pub size: u64,
    /// The number of layers in its manifest.
    pub layer_count: usize,
    /// Its variables, as `NAME=VALUE`.
    pub env: Vec<String>,
    /// The image's `WorkingDir`, if it has one.
    pub working_directory: Option<String>,
    /// Its `USER[:GROUP]`, which may be empty.
    pub user: String,
}

impl From<Record> for ImageInfo {
    fn from(record: Record) -> Self {
        let Record { name, id, size, layer_count, env, working_directory, user, .. } = record;
        Self { name, id, size, layer_count, env, working_directory, user }
    }
}

impl From<ImageError> for Error {
    fn from(error: ImageError) -> Self {
        Self::Invalid(error.to_string())
    }
}

/// Parses `PATH[:TAG]`, where the path may be relative.
fn parse_path(text: &str, caller: &CallerContext) -> Result<Source> {
    let path = caller.resolve_path(text.as_ref())?;
    let not_utf8 = || Error::Invalid(format!("the image's path {path:?} is not UTF-8"));
    Ok(Source::from_path(path.to_str().ok_or_else(not_utf8)?))
}

pub fn parse_source(text: &str, caller: &CallerContext) -> Result<Source> {
    if Source::is_path(text) {
        parse_path(text, caller)
    } else {
        Ok(Source::Registry(text.parse()?))
    }
}

impl Default for ImageCache {
    fn default() -> Self {
        Self::new()
    }
}

impl ImageCache {
    /// Locates the cache. Creates nothing.
    pub fn new() -> Self {
        Self::locate(&CallerContext::capture())
    }

    pub(crate) fn locate(caller: &CallerContext) -> Self {
        let configured = std::env::var_os(CACHE_VARIABLE).map(PathBuf::from);
        let root =
            configured.and_then(|path| caller.resolve_path(&path).ok()).unwrap_or_else(|| {
                caller.get_xdg_directory("XDG_CACHE_HOME", ".cache").join("ravelin/images")
            });
        Self { cache: Cache::new(root), shows_progress: false }
    }

    /// Reports the progress of pulls and imports on this process's standard error.
    pub fn show_progress(&mut self, is_enabled: bool) -> &mut Self {
        self.shows_progress = is_enabled;
        self
    }

    /// Fetches what the registry now has for `reference`. Only missing layers are downloaded.
    pub fn pull(&self, reference: &str) -> Result<ImageInfo> {
        if Source::is_path(reference) {
            return Err(Error::Invalid(format!("{reference:?} is a path: import it")));
        }
        self.install(&Source::Registry(reference.parse()?), None).map(Into::into)
    }

    /// Unpacks the OCI layout or the archive at `PATH[:TAG]`. It is stored under the reference
    /// `name`, or else under its path.
    pub fn import(&self, path: &str, name: Option<&str>) -> Result<ImageInfo> {
        if let Some(name) = name.filter(|name| Source::is_path(name)) {
            return Err(Error::Invalid(format!("the name {name:?} would be taken as a path")));
        }
        let source = parse_path(path, &CallerContext::capture())?;
        self.install(&source, name.map(str::parse).transpose()?).map(Into::into)
    }

    /// Returns the image with the reference or path `source`, if it is cached.
    pub fn get(&self, source: &str) -> Result<Option<ImageInfo>> {
        let source = parse_source(source, &CallerContext::capture())?;
        Ok(self.cache.find_record(&source)?.map(Into::into))
    }

    /// Lists the images by name.
    pub fn list(&self) -> Result<Vec<ImageInfo>> {
        Ok(self.cache.list_records()?.into_iter().map(Into::into).collect())
    }

    /// Removes the image with the reference or path `source`, and the layers that neither another
    /// image nor a running sandbox uses.
    pub fn remove(&self, source: &str) -> Result<()> {
        Ok(self.cache.remove_image(&parse_source(source, &CallerContext::capture())?)?)
    }

    /// Returns the record of `source`, which is installed first if necessary.
    pub(crate) fn find_or_install(&self, source: &Source) -> Result<Record> {
        self.cache.find_record(source)?.map_or_else(|| self.install(source, None), Ok)
    }

    fn install(&self, source: &Source, name: Option<Reference>) -> Result<Record> {
        let action = if matches!(source, Source::Registry(_)) { "pull" } else { "import" };
        let to_error = |cause: &str| {
            let message = format!("cannot {action} {:?}: {cause}", source.to_string());
            Error::Invalid(escape_control_characters(message))
        };
        let program = find_program(INSTALLER_PROGRAM)
            .ok_or_else(|| to_error(&format!("{INSTALLER_PROGRAM} is not installed")))?;
        let mut installer = Command::new(program);
        installer.arg(self.cache.root()).arg(source.to_string());
        installer.args(name.as_ref().map(Reference::to_string));
        installer.stderr(if self.shows_progress { Stdio::inherit() } else { Stdio::null() });
        let output = installer.output().map_err(|error| to_error(&error.to_string()))?;
        match String::from_utf8_lossy(output.stdout.trim_ascii()) {
            _ if output.status.success() => {}
            cause if cause.is_empty() => return Err(to_error(&output.status.to_string())),
            cause => return Err(to_error(&cause)),
        }
        let record =
            self.cache.find_record(&name.map_or_else(|| source.clone(), Source::Registry))?;
        record.ok_or_else(|| to_error("it was changed or removed meanwhile"))
    }
}
