//! The messages of a file call, which travel on the socket that is the call's standard input.
//!
//! | FileRequest | Replies |
//! |---|---|
//! | `Read` | `Metadata`, any `Chunk`s, `Done` |
//! | `Create` | `Created`. The client then sends any `Chunk`s, and `Close`, whose reply is `Done` |
//! | `List` | any `Entries`, `Done` |
//! | `Stat` | `Metadata` |
//! | any other | `Done` |
//!
//! `Failed` may replace any reply, and ends the request. A `Chunk` frame is followed by that many
//! raw bytes. The call ends when the client shuts the socket down.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::error::OsError;
use crate::request::WirePath;

/// The bytes after one `Chunk` frame.
pub const MAX_CHUNK_BYTES: usize = 256 << 10;
/// A path in a request, which is Linux's limit without the NUL.
pub const MAX_PATH_BYTES: usize = 4095;
/// A request, which has at most two paths.
pub const MAX_FILE_REQUEST_BYTES: usize = 16 << 10;

#[derive(Clone, Debug, Deserialize, Serialize)]
pub enum FileRequest {
    Read { path: WirePath, offset: u64 },
    Create { path: WirePath, append: bool, create_new: bool, mode: Option<u32> },
    Chunk(u32),
    Close { modified: Option<WireTime> },
    List(WirePath),
    Stat { path: WirePath, follows_symlink: bool },
    RemoveFile(WirePath),
    RemoveDirectory(WirePath),
    Rename { from: WirePath, to: WirePath },
    CreateDirectory(WirePath),
    CreateSymlink { path: WirePath, target: WirePath },
    SetDirectoryAttributes { path: WirePath, mode: u32, modified: WireTime },
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub enum FileReply {
    Done,
    Failed(FileFailure),
    Metadata(Metadata),
    /// Has the file's path without symlinks.
    Created(WirePath),
    Chunk(u32),
    Entries(Vec<DirectoryEntry>),
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub enum FileFailure {
    Os(OsError),
    /// The file is a FIFO, a device or a socket.
    NotARegularFile,
}

impl From<rustix::io::Errno> for FileFailure {
    fn from(errno: rustix::io::Errno) -> Self {
        Self::Os(errno.into())
    }
}

/// The type of a file in a sandbox.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub enum FileType {
    /// A regular file.
    File,
    Directory,
    Symlink,
    /// A FIFO, a device or a socket.
    Other,
}

/// What `stat` reports of a file in a sandbox.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Metadata {
    pub file_type: FileType,
    /// In bytes.
    pub size: u64,
    /// The permission, set-id and sticky bits.
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub device: u64,
    pub inode: u64,
    #[serde(with = "wire_time")]
    pub modified: SystemTime,
    #[serde(with = "optional_path")]
    pub symlink_target: Option<PathBuf>,
}

/// A file in a directory. If it is a symlink, `metadata` describes the symlink itself.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct DirectoryEntry {
    pub name: OsString,
    pub metadata: Metadata,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct WireTime(#[serde(with = "wire_time")] pub SystemTime);

/// Serde's own format has no time before 1970.
mod wire_time {
    use std::time::{Duration, SystemTime, UNIX_EPOCH};

    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    pub fn serialize<S: Serializer>(time: &SystemTime, serializer: S) -> Result<S::Ok, S::Error> {
        time.duration_since(UNIX_EPOCH).map_err(|error| error.duration()).serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<SystemTime, D::Error> {
        let time = match Result::<Duration, Duration>::deserialize(deserializer)? {
            Ok(after) => UNIX_EPOCH.checked_add(after),
            Err(before) => UNIX_EPOCH.checked_sub(before),
        };
        time.ok_or_else(|| D::Error::custom("the time is out of range"))
    }
}

mod optional_path {
    use std::path::PathBuf;

    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    use crate::request::WirePath;

    pub fn serialize<S: Serializer>(
        path: &Option<PathBuf>,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        path.clone().map(WirePath).serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(
        deserializer: D,
    ) -> Result<Option<PathBuf>, D::Error> {
        Ok(Option::<WirePath>::deserialize(deserializer)?.map(|path| path.0))
    }
}
