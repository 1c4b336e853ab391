//! Where an image comes from.

use std::fmt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::error::PathContext;
use super::{Reference, Result};

const ARCHIVE_EXTENSIONS: [&str; 4] = [".tar", ".tar.gz", ".tgz", ".tar.zst"];

/// It is displayed as the name under which the cache stores it.
#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    Registry(Reference),
    /// An OCI layout or an archive, at an absolute path.
    Local {
        path: PathBuf,
        tag: Option<String>,
    },
}

/// What differs once a local image has been changed or replaced.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub struct SourceVersion {
    inode: u64,
    size: u64,
    change_time: (i64, i64),
}

impl Source {
    /// Whether `text` is a path rather than a reference. This does not depend on which files exist,
    /// so that no file in a workspace can replace a registry's image.
    pub fn is_path(text: &str) -> bool {
        let name = text.split(':').next().unwrap_or_default();
        text.starts_with(['/', '.', '~'])
            || ARCHIVE_EXTENSIONS.iter().any(|extension| name.ends_with(extension))
    }

    /// Splits the absolute `PATH[:TAG]` in `text`. Both parts may contain colons.
    pub fn from_path(text: &str) -> Self {
        let mut splits =
            text.match_indices(':').map(|(index, _)| (&text[..index], &text[index + 1..]));
        let split = splits.find(|(path, _)| Path::new(path).exists() && !Path::new(text).exists());
        Self::Local {
            path: Path::new(split.map_or(text, |(path, _)| path)).components().collect(),
            tag: split.map(|(_, tag)| tag.into()),
        }
    }

    /// Returns the version of a local image: that of the archive, or of the layout's index.
    pub(super) fn read_version(&self) -> Result<Option<SourceVersion>> {
        let Self::Local { path, .. } = self else { return Ok(None) };
        let metadata =
            path.join("index.json").metadata().or_else(|_| path.metadata()).with_path(path)?;
        Ok(Some(SourceVersion {
            inode: metadata.ino(),
            size: metadata.size(),
            change_time: (metadata.ctime(), metadata.ctime_nsec()),
        }))
    }
}

impl fmt::Display for Source {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Registry(reference) => reference.fmt(formatter),
            Self::Local { path, tag: None } => path.display().fmt(formatter),
            Self::Local { path, tag: Some(tag) } => write!(formatter, "{}:{tag}", path.display()),
        }
    }
}
