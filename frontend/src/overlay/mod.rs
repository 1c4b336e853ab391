//! Overlays, which keep a sandbox's writes out of the host's directories.

mod build_files;
mod change_rules;
mod changes;
mod diff;
mod git_directories;
pub mod request;

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use ravelin_storage::apply::recover;
use ravelin_storage::diff::copy_records;
use ravelin_storage::overlay::{self as storage, OverlayError, Store};

pub use self::changes::ApplyOptions;
pub use self::diff::{Autorun, Change, ChangeStatus, Diff, EntryType};
use crate::caller::CallerContext;
use crate::{Error, ErrorCode, Result};

/// How long the thread that deletes unused layers waits, so that it serves several calls.
const COLLECTION_DELAY: Duration = Duration::from_millis(200);

/// A named set of changes to the host's directories, which [`Sandbox::overlay`](crate::Sandbox::overlay)
/// writes to. A value holds no lock, and each call blocks on the disk.
///
/// ```no_run
/// let overlay = ravelin::Overlay::create("task")?;
/// let mut sandbox = ravelin::Sandbox::new();
/// sandbox.write("/srv/work").overlay("task");
///
/// overlay.snapshot("start")?;
/// if !sandbox.command("make").arg("upgrade").status()?.success() {
///     overlay.restore("start")?;
/// }
/// # Ok::<(), ravelin::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Overlay {
    store: Store,
    name: String,
}

/// A description of an [`Overlay`].
#[derive(Clone, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct OverlayInfo {
    /// The overlay's name.
    pub name: String,
    /// The host's directories that it covers.
    pub trees: Vec<PathBuf>,
    /// The tags of its snapshots, oldest first.
    pub snapshots: Vec<String>,
    /// Whether a sandbox has it mounted.
    pub is_in_use: bool,
}

impl From<OverlayError> for Error {
    fn from(error: OverlayError) -> Self {
        let code = match error {
            OverlayError::InUse(_) => ErrorCode::TryAgain,
            OverlayError::UnsupportedVersion { .. } => ErrorCode::Unsupported,
            OverlayError::Corrupt(_)
            | OverlayError::SessionRestore { .. }
            | OverlayError::Io { .. } => ErrorCode::SetupFailed,
            _ => return Self::Invalid(error.to_string()),
        };
        Self::new_refusal(code, error.to_string())
    }
}

/// Returns the store of `caller`, which may not exist yet.
pub(crate) fn locate_store(caller: &CallerContext) -> Store {
    Store::new(caller.get_xdg_directory("XDG_STATE_HOME", ".local/state").join("ravelin/overlays"))
}

impl Overlay {
    /// Refers to the overlay `name`, which may not exist.
    pub(crate) fn locate(name: &str) -> Self {
        Self { store: locate_store(&CallerContext::capture()), name: name.into() }
    }

    /// Opens the overlay in its store, and keeps every other call out until the result is dropped.
    /// An apply or an undo that a crash has interrupted is first finished or rolled back.
    pub(crate) fn lock(&self) -> Result<storage::Overlay> {
        let mut overlay = self.store.open(&self.name)?;
        recover(&mut overlay)?;
        Ok(overlay)
    }

    /// Opens this user's overlay `name`.
    pub fn open(name: &str) -> Result<Self> {
        let overlay = Self::locate(name);
        overlay.lock().map(|_| overlay)
    }

    /// Opens this user's overlay `name`, or creates it with no changes.
    pub fn create(name: &str) -> Result<Self> {
        let overlay = Self::locate(name);
        overlay.store.open_or_create(name)?;
        Ok(overlay)
    }

    /// Lists this user's overlays by name.
    pub fn list() -> Result<Vec<OverlayInfo>> {
        let store = locate_store(&CallerContext::capture());
        let mut overlays = Vec::new();
        for name in store.list_names()? {
            match store.open(&name) {
                Err(OverlayError::NotFound(_)) => {}
                overlay => overlays.push(describe_overlay(&overlay?)?),
            }
        }
        Ok(overlays)
    }

    /// Returns the overlay's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Describes the overlay.
    pub fn get_info(&self) -> Result<OverlayInfo> {
        describe_overlay(&self.lock()?)
    }

    /// Saves the current state of the files as `tag`, in place of any earlier snapshot of that tag.
    ///
    /// This copies nothing, unless a session has the overlay. It then copies the files that have
    /// changed since that session's last snapshot.
    pub fn snapshot(&self, tag: &str) -> Result<()> {
        self.lock()?.snapshot(tag)?;
        self.collect_garbage_later();
        Ok(())
    }

    /// Returns the files to the snapshot `tag`. Later snapshots remain.
    ///
    /// In a running session this rewrites the files that differ, and processes keep running.
    pub fn restore(&self, tag: &str) -> Result<()> {
        self.lock()?.restore(tag)?;
        self.collect_garbage_later();
        Ok(())
    }

    /// Removes the snapshot `tag`.
    pub fn remove_snapshot(&self, tag: &str) -> Result<()> {
        self.lock()?.remove_snapshot(tag)?;
        self.collect_garbage_later();
        Ok(())
    }

    /// Creates the overlay `new_name`, which starts from the current state and has no snapshot.
    pub fn fork(&self, new_name: &str) -> Result<Self> {
        let mut overlay = self.lock()?;
        overlay.fork(new_name)?;
        copy_records(&overlay, &overlay.directory().with_file_name(new_name))?;
        Ok(Self { store: self.store.clone(), name: new_name.into() })
    }

    /// Removes the overlay with its changes and snapshots. Its forks are not affected.
    pub fn discard(self) -> Result<()> {
        Ok(self.lock()?.discard()?)
    }

    /// Frees the disk space that no overlay needs. The calls that replace a state or a snapshot
    /// leave that to a thread, so a program that exits right after them calls this.
    pub fn collect_garbage() -> Result<()> {
        Ok(locate_store(&CallerContext::capture()).collect_garbage()?)
    }

    /// If this fails, the next collection deletes the same layers.
    fn collect_garbage_later(&self) {
        static IS_SCHEDULED: AtomicBool = AtomicBool::new(false);
        let store = self.store.clone();
        let collect = move || {
            std::thread::sleep(COLLECTION_DELAY);
            IS_SCHEDULED.store(false, Ordering::SeqCst);
            let _ = store.collect_garbage();
        };
        if !IS_SCHEDULED.swap(true, Ordering::SeqCst)
            && std::thread::Builder::new().spawn(collect).is_err()
        {
            IS_SCHEDULED.store(false, Ordering::SeqCst);
        }
    }
}

fn describe_overlay(overlay: &storage::Overlay) -> Result<OverlayInfo> {
    Ok(OverlayInfo {
        name: overlay.name().into(),
        trees: overlay.trees().iter().map(|tree| tree.path.clone()).collect(),
        snapshots: overlay.list_snapshots()?.into_iter().map(|snapshot| snapshot.tag).collect(),
        is_in_use: overlay.is_mounted()?,
    })
}
