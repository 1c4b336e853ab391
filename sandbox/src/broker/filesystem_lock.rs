//! Serializes the broker's changes to the directories of one file system, so that no entry changes
//! its type between a check and a call. A slow file system then delays only changes to itself.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::sync::{Mutex, MutexGuard};

use rustix::fs::Dev;
use rustix::io::Result;

use super::mutex::lock;
use super::path_lock::unlock_paths;
use super::resolve::DirectoryEntry;
use super::thread_start::unblock_thread_start;
use crate::git_filter::get_device_number;

static LOCKS: Mutex<BTreeMap<Dev, &Mutex<()>>> = Mutex::new(BTreeMap::new());

/// Locks the file system that contains `entry`. The caller must have resolved all of its paths.
pub fn lock_filesystem(entry: &DirectoryEntry) -> Result<MutexGuard<'static, ()>> {
    // The current holder may be waiting for one of these, to start a thread or rename a directory.
    unblock_thread_start();
    unlock_paths();
    let device = get_device_number(entry.directory.as_fd())?;
    let mutex = *lock(&LOCKS).entry(device).or_insert_with(|| Box::leak(Box::default()));
    Ok(lock(mutex))
}

/// Waits for the changes that are in progress. They continue after their callers have been killed.
pub fn wait_for_directory_changes() {
    let mutexes = Vec::from_iter(lock(&LOCKS).values().copied());
    mutexes.into_iter().for_each(|mutex| drop(lock(mutex)));
}
