//! The cache's directory.
//!
//! | Path | Contents |
//! |---|---|
//! | `names/HASH` | The [`Record`] of the image whose name has that SHA-256 |
//! | `layers/ID/` | A complete layer, as overlayfs reads it. A sandbox that uses it has it locked |
//! | `tmp/` | Layers and records that are being written or removed |
//! | `lock` | Shared while an image is installed, exclusive while layers are removed |

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use ravelin_proto::frame;
use ravelin_proto::image::{LAYERS_DIRECTORY, LayerId, format_layer_id};
use rustix::fs::{FlockOperation, Mode, OFlags, flock};
use rustix::io::retry_on_intr;
use serde::{Deserialize, Serialize};

use super::digest::Digest;
use super::error::PathContext;
use super::source::SourceVersion;
use super::{Account, ImageError, Result, Source};

/// A record starts with this magic and its little-endian version.
const RECORD_HEADER: &[u8] = b"RVIMAGE\x01\0";
const NAMES_DIRECTORY: &str = "names";
const TEMPORARY_DIRECTORY: &str = "tmp";
const DIRECTORIES: [&str; 3] = [NAMES_DIRECTORY, LAYERS_DIRECTORY, TEMPORARY_DIRECTORY];
const LOCK_FILE: &str = "lock";

/// All that a sandbox needs to know of an image. Fields are encoded by position.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Record {
    pub name: String,
    /// The digest of the image's configuration.
    pub id: String,
    /// The unpacked layers, top first.
    pub layers: Vec<LayerId>,
    /// The number of layers in the image's manifest.
    pub layer_count: usize,
    /// The bytes in the files of all layers.
    pub size: u64,
    /// Each is `NAME=VALUE`.
    pub env: Vec<String>,
    pub working_directory: Option<String>,
    /// As the image's configuration has it.
    pub user: String,
    /// What `user` resolves to, unless the image has no such user or group.
    pub account: Option<Account>,
    pub root_home: String,
    pub(super) source_version: Option<SourceVersion>,
}

#[derive(Clone, Debug)]
pub struct Cache {
    root: PathBuf,
}

/// Returns the entries of `directory`, which need not exist.
fn list_directory(directory: &Path) -> Result<Vec<PathBuf>> {
    match directory.read_dir() {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries
            .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect())
            .with_path(directory),
    }
}

/// Removes the file or the tree at `path`, if there is one.
pub(super) fn remove_path(path: &Path) -> std::io::Result<()> {
    match path.symlink_metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        Ok(metadata) if metadata.is_dir() => fs::remove_dir_all(path),
        _ => fs::remove_file(path),
    }
}

/// Creates the file `path` if necessary, and locks it until the result is dropped.
pub(super) fn lock_file(path: &Path, operation: FlockOperation) -> Result<File> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::from(0o644)).with_path(path)?);
    retry_on_intr(|| flock(&file, operation)).with_path(path)?;
    Ok(file)
}

fn read_record(path: &Path) -> Result<Option<Record>> {
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        result => result.with_path(path)?,
    };
    match bytes.strip_prefix(RECORD_HEADER) {
        // A damaged record is replaced by the next pull.
        Some(body) => Ok(frame::decode(body).ok()),
        None if bytes.starts_with(b"RVIMAGE") => Err(ImageError::UnsupportedRecord(path.into())),
        None => Ok(None),
    }
}

impl Cache {
    /// Does no I/O. The directory `root` is created by the first installation.
    pub fn new(root: PathBuf) -> Self {
        Self { root }
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub(super) fn get_layer_path(&self, id: &LayerId) -> PathBuf {
        self.root.join(LAYERS_DIRECTORY).join(format_layer_id(id))
    }

    pub(super) fn get_temporary_path(&self, file_name: &str) -> PathBuf {
        self.root.join(TEMPORARY_DIRECTORY).join(file_name)
    }

    fn get_record_path(&self, name: &str) -> PathBuf {
        self.root.join(NAMES_DIRECTORY).join(hex::encode(Digest::compute(name.as_bytes()).0))
    }

    /// Returns the record of `source`, unless it is not cached or has changed since its import.
    pub fn find_record(&self, source: &Source) -> Result<Option<Record>> {
        let source_version = source.read_version()?;
        let is_usable = |record: &Record| {
            record.source_version == source_version
                && record.layers.iter().all(|id| self.get_layer_path(id).exists())
        };
        Ok(read_record(&self.get_record_path(&source.to_string()))?.filter(is_usable))
    }

    /// Returns every record, sorted by name.
    pub fn list_records(&self) -> Result<Vec<Record>> {
        let mut records = Vec::new();
        for path in list_directory(&self.root.join(NAMES_DIRECTORY))? {
            records.extend(read_record(&path)?);
        }
        records.sort_by(|left, right| left.name.cmp(&right.name));
        Ok(records)
    }

    /// Fails if one of [`DIRECTORIES`] is a symlink, or exists without the lock file, which is created
    /// first. Garbage collection would otherwise remove files that are not the cache's.
    fn validate_directories(&self) -> Result<()> {
        for path in DIRECTORIES.map(|name| self.root.join(name)) {
            if let Ok(metadata) = path.symlink_metadata()
                && !(metadata.is_dir() && self.root.join(LOCK_FILE).is_file())
            {
                return Err(ImageError::ForeignPath(path));
            }
        }
        Ok(())
    }

    /// Creates the directories, and keeps layers from being removed until the result is dropped.
    pub(super) fn lock_for_install(&self) -> Result<File> {
        let create_directory = |path: &Path| {
            DirBuilder::new().recursive(true).mode(0o700).create(path).with_path(path)
        };
        self.validate_directories()?;
        create_directory(&self.root)?;
        let lock = lock_file(&self.root.join(LOCK_FILE), FlockOperation::LockShared)?;
        for path in DIRECTORIES.map(|name| self.root.join(name)) {
            create_directory(&path)?;
            // An inherited set-gid bit would give the files a group that a sandbox does not map.
            fs::set_permissions(&path, Permissions::from_mode(0o700)).with_path(&path)?;
        }
        Ok(lock)
    }

    /// Replaces the record of that name atomically.
    pub(super) fn write_record(&self, record: &Record) -> Result<()> {
        let path = self.get_record_path(&record.name);
        let _lock =
            lock_file(&self.get_temporary_path("record.lock"), FlockOperation::LockExclusive)?;
        let temporary_path = self.get_temporary_path("record");
        let bytes =
            postcard::to_extend(record, RECORD_HEADER.to_vec()).map_err(std::io::Error::other);
        let write_file = |bytes: Vec<u8>| {
            remove_path(&temporary_path)?;
            let mut file = File::create_new(&temporary_path)?;
            file.write_all(&bytes)?;
            file.sync_all()?;
            fs::rename(&temporary_path, &path)
        };
        bytes.and_then(write_file).with_path(&path)
    }

    /// Removes the record of `source`, and the layers that no other image or sandbox uses. Waits
    /// for installations that are in progress.
    pub fn remove_image(&self, source: &Source) -> Result<()> {
        self.validate_directories()?;
        let path = self.get_record_path(&source.to_string());
        match fs::remove_file(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                Err(ImageError::NotCached(source.to_string()))
            }
            result => {
                result.with_path(path)?;
                self.collect_garbage(FlockOperation::LockExclusive)
            }
        }
    }

    /// Locks the cache with `operation`, and removes unused layers and what a crash has left.
    pub(super) fn collect_garbage(&self, operation: FlockOperation) -> Result<()> {
        let _lock = lock_file(&self.root.join(LOCK_FILE), operation)?;
        for path in list_directory(&self.root.join(TEMPORARY_DIRECTORY))? {
            remove_path(&path).with_path(&path)?;
        }
        let records = self.list_records()?;
        let layer_ids = records.iter().flat_map(|record| &record.layers);
        let used_paths = BTreeSet::from_iter(layer_ids.map(|id| self.get_layer_path(id)));
        let removed_path = self.get_temporary_path("removed");
        for path in list_directory(&self.root.join(LAYERS_DIRECTORY))? {
            let layer = File::open(&path).with_path(&path)?;
            if !used_paths.contains(&path)
                && flock(&layer, FlockOperation::NonBlockingLockExclusive).is_ok()
            {
                // After a crash, what is left of it must not look like a complete layer.
                fs::rename(&path, &removed_path)
                    .and_then(|()| remove_path(&removed_path))
                    .with_path(&path)?;
            }
        }
        Ok(())
    }
}
