//! A file's metadata, and the times that are compared with it.

use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use rustix::fs::{self, AtFlags, CWD, FileType, Stat, Timespec, Timestamps, UTIME_NOW};
use serde::{Deserialize, Serialize};

/// Nanoseconds since the epoch.
pub type Time = i64;

const NANOSECONDS_PER_SECOND: i64 = 1_000_000_000;

/// The type of a directory entry.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub enum EntryType {
    /// A regular file.
    File,
    /// A directory.
    Directory,
    /// A symbolic link.
    Symlink,
    /// A named pipe.
    Fifo,
    /// A Unix socket.
    Socket,
    /// A block or character device.
    Device,
}

impl EntryType {
    /// Returns its name in lower case.
    pub fn name(self) -> &'static str {
        match self {
            Self::File => "file",
            Self::Directory => "directory",
            Self::Symlink => "symlink",
            Self::Fifo => "fifo",
            Self::Socket => "socket",
            Self::Device => "device",
        }
    }
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Status {
    pub entry_type: EntryType,
    /// The permission bits.
    pub mode: u32,
    pub size: u64,
    pub(crate) owner: (u32, u32),
    pub(crate) device: u64,
    pub(crate) inode: u64,
    pub(crate) has_other_links: bool,
    pub(crate) modification_time: Time,
    pub(crate) change_time: Time,
}

impl From<Stat> for Status {
    // The widths of these fields depend on the architecture.
    #[allow(clippy::unnecessary_cast)]
    fn from(stat: Stat) -> Self {
        let entry_type = match FileType::from_raw_mode(stat.st_mode) {
            FileType::RegularFile => EntryType::File,
            FileType::Directory => EntryType::Directory,
            FileType::Symlink => EntryType::Symlink,
            FileType::Fifo => EntryType::Fifo,
            FileType::Socket => EntryType::Socket,
            _ => EntryType::Device,
        };
        Self {
            entry_type,
            mode: stat.st_mode & 0o7777,
            size: stat.st_size as u64,
            owner: (stat.st_uid, stat.st_gid),
            device: stat.st_dev as u64,
            inode: stat.st_ino as u64,
            has_other_links: entry_type != EntryType::Directory && stat.st_nlink > 1,
            modification_time: combine_time(stat.st_mtime as i64, stat.st_mtime_nsec as i64),
            change_time: combine_time(stat.st_ctime as i64, stat.st_ctime_nsec as i64),
        }
    }
}

impl Status {
    pub fn is_directory(&self) -> bool {
        self.entry_type == EntryType::Directory
    }

    pub fn is_file(&self) -> bool {
        self.entry_type == EntryType::File
    }

    /// Whether it has changed after `time`, other than by a change to another of its hard links.
    pub(crate) fn is_changed_after(&self, time: Time) -> bool {
        self.change_time > time && (!self.has_other_links || self.modification_time > time)
    }

    /// Whether `other` is the same inode, with no change but a rename. It ignores the mode of a
    /// directory, which a rename may have to widen.
    pub(crate) fn is_same_version(&self, other: &Self) -> bool {
        let get_version = |status: &Self| {
            let attributes = (!status.is_directory()).then_some((status.mode, status.size));
            (status.entry_type, status.inode, status.modification_time, attributes)
        };
        get_version(self) == get_version(other)
    }
}

pub(crate) fn combine_time(seconds: i64, nanoseconds: i64) -> Time {
    seconds.saturating_mul(NANOSECONDS_PER_SECOND).saturating_add(nanoseconds)
}

pub(crate) fn convert_system_time(time: SystemTime) -> Time {
    time.duration_since(UNIX_EPOCH).map_or(0, |elapsed| elapsed.as_nanos() as Time)
}

/// Returns timestamps that set the modification time to `time`, and the access time to now.
pub(crate) fn create_timestamps(time: Time) -> Timestamps {
    Timestamps {
        last_access: Timespec { tv_sec: 0, tv_nsec: UTIME_NOW },
        last_modification: Timespec {
            tv_sec: time.div_euclid(NANOSECONDS_PER_SECOND),
            tv_nsec: time.rem_euclid(NANOSECONDS_PER_SECOND),
        },
    }
}

/// Returns a time that is no earlier than any past change to a file, and earlier than later ones.
///
/// File times lag the clock by up to a tick. Since Linux 6.13, changing a file twice in one tick,
/// with a query in between, advances them on every file system. `own_directory` is that file. On
/// older kernels, a change in the rest of this tick counts as a past one.
pub(crate) fn create_time_barrier(own_directory: &Path) -> Time {
    let time = convert_system_time(SystemTime::now());
    for _ in 0..2 {
        let _ = fs::stat(own_directory);
        let _ = fs::utimensat(CWD, own_directory, &create_timestamps(time), AtFlags::empty());
    }
    time
}
