//! The caller's directories that persist between sandboxes: named homes, and profiles' caches
//! and state.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use ravelin_proto::name::{MAX_NAME_BYTES, is_valid_name};
use ravelin_proto::request::Request;

use crate::caller::CallerContext;

/// The file in a named home that its `.gitconfig` includes. It is rewritten for each sandbox.
const GENERATED_GITCONFIG: &str = ".gitconfig.ravelin";

#[derive(Debug, thiserror::Error)]
pub enum StorageError {
    #[error(
        "the name {0:?} is not 1 to {MAX_NAME_BYTES} letters, digits, dots, dashes and underscores \
         that start with a letter or a digit"
    )]
    InvalidName(String),
    #[error("cannot write {path:?}: {error}")]
    Write { path: PathBuf, error: io::Error },
    #[error("{0:?} is a symlink or a file, but must be a directory: remove it")]
    NotDirectory(PathBuf),
}

impl From<StorageError> for crate::Error {
    fn from(error: StorageError) -> Self {
        Self::Invalid(error.to_string())
    }
}

/// A directory below one of the caller's XDG base directories. It may not exist yet.
#[derive(Clone, Debug)]
pub struct StorageDirectory {
    base: PathBuf,
    relative_path: PathBuf,
}

impl StorageDirectory {
    /// Locates the home that `--home name` selects.
    pub fn locate_home(caller: &CallerContext, name: &str) -> Result<Self, StorageError> {
        validate_name(name)?;
        let base = caller.get_xdg_directory("XDG_STATE_HOME", ".local/state");
        Ok(Self { base, relative_path: Path::new("ravelin/homes").join(name) })
    }

    /// Locates the cache of the profile `name`, which `home` or else `workspace` selects. Separate
    /// caches keep a command in one project from changing the dependencies of another.
    #[cfg(feature = "config")]
    pub fn locate_cache(
        caller: &CallerContext,
        name: &str,
        home: Option<&str>,
        workspace: &Path,
    ) -> Self {
        let scope = match home {
            Some(home) => Path::new("homes").join(home),
            None => Path::new("workspaces").join(encode_path(workspace)),
        };
        let base = caller.get_xdg_directory("XDG_CACHE_HOME", ".cache");
        Self { base, relative_path: Path::new("ravelin").join(scope).join(format!("{name}.cache")) }
    }

    /// Locates the data of the profile `name` that cannot be downloaded again, such as an agent's
    /// history. It is selected as the cache is.
    #[cfg(feature = "config")]
    pub fn locate_state(
        caller: &CallerContext,
        name: &str,
        home: Option<&str>,
        workspace: &Path,
    ) -> Self {
        // Not in the named home itself, where a command could replace it with a symlink.
        let scope = match home {
            Some(home) => Path::new("profiles/homes").join(home),
            None => Path::new("profiles/workspaces").join(encode_path(workspace)),
        };
        let base = caller.get_xdg_directory("XDG_STATE_HOME", ".local/state");
        Self { base, relative_path: Path::new("ravelin").join(scope).join(format!("{name}.state")) }
    }

    pub fn get_path(&self) -> PathBuf {
        self.base.join(&self.relative_path)
    }

    /// Creates the directory with mode 0700. Rejects a symlink below the base directory, with which
    /// an earlier command could redirect the grant.
    pub fn create(&self) -> Result<(), StorageError> {
        let mut path = self.base.clone();
        for component in &self.relative_path {
            path.push(component);
            match path.symlink_metadata() {
                Ok(metadata) if metadata.is_dir() => {}
                Ok(_) => return Err(StorageError::NotDirectory(path)),
                Err(_) => DirBuilder::new()
                    .recursive(true)
                    .mode(0o700)
                    .create(&path)
                    .map_err(|error| StorageError::Write { path: path.clone(), error })?,
            }
        }
        Ok(())
    }
}

/// Checks that `name` is usable as one path component.
pub fn validate_name(name: &str) -> Result<(), StorageError> {
    if is_valid_name(name) { Ok(()) } else { Err(StorageError::InvalidName(name.into())) }
}

/// Encodes `path` injectively as a relative path with no dot and no character that a shell splits at.
#[cfg(feature = "config")]
fn encode_path(path: &Path) -> PathBuf {
    const MAX_COMPONENT_BYTES: usize = 200;
    let mut components = vec![String::new()];
    for byte in path.as_os_str().as_encoded_bytes() {
        let encoded = match byte {
            b'/' => "_".into(),
            _ if byte.is_ascii_alphanumeric() || *byte == b'-' => char::from(*byte).into(),
            _ => format!("+{byte:02x}"),
        };
        match components.last_mut() {
            Some(last) if last.len() < MAX_COMPONENT_BYTES => last.push_str(&encoded),
            _ => components.push(encoded),
        }
    }
    components.iter().collect()
}

/// Writes the files that a private home would start with into the named home `home`. What a command
/// added to `.gitconfig` is kept.
pub fn write_home_files(home: &Path, request: &Request) -> Result<(), StorageError> {
    for (file_name, contents) in request.list_home_files() {
        let mut path = home.join(file_name);
        let mut result = Ok(());
        if file_name == ".gitconfig" {
            result =
                match create_file(&path, &format!("[include]\n\tpath = {GENERATED_GITCONFIG}\n")) {
                    Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
                    result => result,
                };
            path.set_file_name(GENERATED_GITCONFIG);
        }
        result
            .and_then(|()| replace_file(&path, contents))
            .map_err(|error| StorageError::Write { path, error })?;
    }
    Ok(())
}

/// `O_EXCL` follows no symlink that a command left at `path`.
fn create_file(path: &Path, contents: &str) -> io::Result<()> {
    File::create_new(path)?.write_all(contents.as_bytes())
}

/// Replaces `path` by a rename, which follows no symlink either.
fn replace_file(path: &Path, contents: &str) -> io::Result<()> {
    static FILE_COUNT: AtomicU64 = AtomicU64::new(0);
    let index = FILE_COUNT.fetch_add(1, Ordering::Relaxed);
    let temporary_path = path.with_file_name(format!(".ravelin-{}-{index}", std::process::id()));
    create_file(&temporary_path, contents)
        .and_then(|()| fs::rename(&temporary_path, path))
        .inspect_err(|_| _ = fs::remove_file(&temporary_path))
}

#[cfg(all(test, feature = "config"))]
mod tests {
    use super::*;

    #[test]
    fn distinct_workspaces_have_distinct_encodings() {
        let encoded = ["/a/b", "/a_b", "/a+5fb", "/a b"].map(|path| encode_path(path.as_ref()));
        assert_eq!(encoded, ["_a_b", "_a+5fb", "_a+2b5fb", "_a+20b"].map(PathBuf::from));
        let long = encode_path("/é".repeat(200).as_ref());
        assert!(long.iter().all(|component| component.len() < 255));
    }
}
