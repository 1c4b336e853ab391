//! The part of the kernel's FUSE protocol that the git filter uses: version 7.31.

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use rustix::fs::{FileType, Stat, StatVfs};
use rustix::io::{Errno, Result};

pub const ROOT_NODE: u64 = 1;
/// The most data in one read or write.
pub const MAX_DATA_BYTES: usize = 256 << 10;
/// The kernel requires room for the largest request.
pub const MAX_REQUEST_BYTES: usize = MAX_DATA_BYTES + 4096;
const REPLY_HEADER_BYTES: usize = 16;

pub mod opcode {
    pub const LOOKUP: u32 = 1;
    pub const FORGET: u32 = 2;
    pub const GETATTR: u32 = 3;
    pub const SETATTR: u32 = 4;
    pub const READLINK: u32 = 5;
    pub const SYMLINK: u32 = 6;
    pub const MKNOD: u32 = 8;
    pub const MKDIR: u32 = 9;
    pub const UNLINK: u32 = 10;
    pub const RMDIR: u32 = 11;
    pub const RENAME: u32 = 12;
    pub const LINK: u32 = 13;
    pub const OPEN: u32 = 14;
    pub const READ: u32 = 15;
    pub const WRITE: u32 = 16;
    pub const STATFS: u32 = 17;
    pub const RELEASE: u32 = 18;
    pub const FSYNC: u32 = 20;
    pub const INIT: u32 = 26;
    pub const OPENDIR: u32 = 27;
    pub const READDIR: u32 = 28;
    pub const RELEASEDIR: u32 = 29;
    pub const ACCESS: u32 = 34;
    pub const CREATE: u32 = 35;
    pub const INTERRUPT: u32 = 36;
    pub const BATCH_FORGET: u32 = 42;
    pub const RENAME2: u32 = 45;
}

/// The bits that say which fields of a `SETATTR` request are set.
pub mod attribute {
    pub const MODE: u32 = 1 << 0;
    pub const UID: u32 = 1 << 1;
    pub const GID: u32 = 1 << 2;
    pub const SIZE: u32 = 1 << 3;
    pub const ATIME: u32 = 1 << 4;
    pub const MTIME: u32 = 1 << 5;
    pub const HANDLE: u32 = 1 << 6;
    pub const ATIME_NOW: u32 = 1 << 7;
    pub const MTIME_NOW: u32 = 1 << 8;
}

pub struct Request<'a> {
    pub opcode: u32,
    pub unique: u64,
    pub node: u64,
    /// The arguments that have not been read yet.
    arguments: &'a [u8],
}

impl<'a> Request<'a> {
    pub fn parse(message: &'a [u8]) -> Result<Self> {
        let mut header = Self { opcode: 0, unique: 0, node: 0, arguments: message };
        let [_length, opcode] = header.read_u32s()?;
        let [unique, node, _ids, _pid] = header.read_u64s()?;
        Ok(Self { opcode, unique, node, arguments: header.arguments })
    }

    pub fn read_bytes(&mut self, count: usize) -> Result<&'a [u8]> {
        self.arguments.split_off(..count).ok_or(Errno::INVAL)
    }

    pub fn read_u32s<const COUNT: usize>(&mut self) -> Result<[u32; COUNT]> {
        let (chunks, _) = self.read_bytes(4 * COUNT)?.as_chunks();
        Ok(std::array::from_fn(|index| u32::from_ne_bytes(chunks[index])))
    }

    pub fn read_u64s<const COUNT: usize>(&mut self) -> Result<[u64; COUNT]> {
        let (chunks, _) = self.read_bytes(8 * COUNT)?.as_chunks();
        Ok(std::array::from_fn(|index| u64::from_ne_bytes(chunks[index])))
    }

    pub fn read_name(&mut self) -> Result<&'a OsStr> {
        let name = CStr::from_bytes_until_nul(self.arguments).map_err(|_| Errno::INVAL)?.to_bytes();
        self.read_bytes(name.len() + 1)?;
        Ok(OsStr::from_bytes(name))
    }
}

/// A reply that is being built. Its buffer is reused.
#[derive(Default)]
pub struct Reply(Vec<u8>);

impl Reply {
    pub fn clear(&mut self) {
        self.0.clear();
        self.0.resize(REPLY_HEADER_BYTES, 0);
    }

    pub fn add_bytes(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
    }

    pub fn add_u32s<const COUNT: usize>(&mut self, values: [u32; COUNT]) {
        self.add_bytes(values.map(u32::to_ne_bytes).as_flattened());
    }

    fn add_u64s<const COUNT: usize>(&mut self, values: [u64; COUNT]) {
        self.add_bytes(values.map(u64::to_ne_bytes).as_flattened());
    }

    /// Adds the data that `read` puts into a buffer of `max_bytes`.
    pub fn add_data(
        &mut self,
        max_bytes: usize,
        read: impl FnOnce(&mut [u8]) -> Result<usize>,
    ) -> Result<()> {
        let start = self.0.len();
        self.0.resize(start + max_bytes, 0);
        let byte_count = read(&mut self.0[start..])?;
        self.0.truncate(start + byte_count);
        Ok(())
    }

    pub fn add_initialization(&mut self, max_readahead: u32, offered_flags: u32) {
        const ASYNC_READ: u32 = 1 << 0;
        const ATOMIC_O_TRUNC: u32 = 1 << 3;
        const BIG_WRITES: u32 = 1 << 5;
        const MAX_PAGES: u32 = 1 << 22;
        let flags = offered_flags & (ASYNC_READ | ATOMIC_O_TRUNC | BIG_WRITES | MAX_PAGES);
        self.add_u32s([7, 31, max_readahead, flags, 0, MAX_DATA_BYTES as u32, 1]);
        self.add_bytes(&((MAX_DATA_BYTES / 4096) as u16).to_ne_bytes());
        self.add_bytes(&[0; 34]);
    }

    // The types of these fields differ between architectures.
    #[allow(clippy::unnecessary_cast)]
    fn add_stat(&mut self, stat: &Stat) {
        self.add_u64s([stat.st_ino, stat.st_size as u64, stat.st_blocks as u64]);
        self.add_u64s([stat.st_atime, stat.st_mtime, stat.st_ctime].map(|time| time as u64));
        self.add_u32s(
            [stat.st_atime_nsec, stat.st_mtime_nsec, stat.st_ctime_nsec].map(|time| time as u32),
        );
        self.add_u32s([stat.st_mode, stat.st_nlink as u32, stat.st_uid, stat.st_gid]);
        self.add_u32s([stat.st_rdev as u32, stat.st_blksize as u32, 0]);
    }

    /// Adds attributes that the kernel may cache for `timeout`.
    pub fn add_attributes(&mut self, stat: &Stat, timeout: Duration) {
        self.add_u64s([timeout.as_secs()]);
        self.add_u32s([timeout.subsec_nanos(), 0]);
        self.add_stat(stat);
    }

    /// Adds a directory entry. The kernel may cache its name and its attributes for these timeouts.
    pub fn add_entry(&mut self, node: u64, stat: &Stat, [name, attributes]: [Duration; 2]) {
        self.add_u64s([node, 0, name.as_secs(), attributes.as_secs()]);
        self.add_u32s([name.subsec_nanos(), attributes.subsec_nanos()]);
        self.add_stat(stat);
    }

    pub fn add_handle(&mut self, handle: u64) {
        const NO_FLUSH: u32 = 1 << 5;
        self.add_u64s([handle]);
        self.add_u32s([NO_FLUSH, 0]);
    }

    pub fn add_filesystem_status(&mut self, status: &StatVfs) {
        self.add_u64s([
            status.f_blocks,
            status.f_bfree,
            status.f_bavail,
            status.f_files,
            status.f_ffree,
        ]);
        self.add_u32s(
            [status.f_bsize, status.f_namemax, status.f_frsize].map(|value| value as u32),
        );
        self.add_u32s([0; 7]);
    }

    /// Adds one entry of a listing. Returns false if the listing would exceed `max_bytes`.
    pub fn add_listed_entry(
        &mut self,
        (name, inode, file_type): (&OsStr, u64, FileType),
        next_offset: u64,
        max_bytes: usize,
    ) -> bool {
        let end = (self.0.len() + 24 + name.len()).next_multiple_of(8);
        if end > REPLY_HEADER_BYTES + max_bytes {
            return false;
        }
        let type_code =
            if file_type == FileType::Unknown { 0 } else { file_type.as_raw_mode() >> 12 };
        self.add_u64s([inode, next_offset]);
        self.add_u32s([name.len() as u32, type_code]);
        self.add_bytes(name.as_bytes());
        self.0.resize(end, 0);
        true
    }

    /// Returns the message for the request `unique`, which had `result`.
    pub fn finish(&mut self, unique: u64, result: Result<()>) -> &[u8] {
        let error =
            result.inspect_err(|_| self.clear()).err().map_or(0, |errno| -errno.raw_os_error());
        let length = self.0.len() as u32;
        self.0[..4].copy_from_slice(&length.to_ne_bytes());
        self.0[4..8].copy_from_slice(&error.to_ne_bytes());
        self.0[8..REPLY_HEADER_BYTES].copy_from_slice(&unique.to_ne_bytes());
        &self.0
    }
}
