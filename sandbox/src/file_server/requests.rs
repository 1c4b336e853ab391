//! Executes the requests of a file call, with the system calls that a command would use.

use std::ffi::{CStr, OsStr};
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use ravelin_proto::files::{
    DirectoryEntry, FileFailure, FileReply, FileRequest, FileType, MAX_CHUNK_BYTES,
    MAX_FILE_REQUEST_BYTES, Metadata, WireTime,
};
use ravelin_proto::frame;
use ravelin_proto::request::WirePath;
use ravelin_sys::file::{close, get_fd_path, read_symlink};
use rustix::fs::{self, AtFlags, Dir, Mode, OFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::RecvFlags;

use super::lookup::PathLookup;

/// The entries in one reply. Even with the longest symlinks, they fit in `MAX_REPLY_BYTES`.
const MAX_BATCH_ENTRIES: usize = 1024;

enum RequestError {
    /// The client gets this reply, and may send another request.
    Failed(FileFailure),
    /// The client has disconnected, or its next byte is not known to start a request.
    Disconnected,
}

impl From<Errno> for RequestError {
    fn from(errno: Errno) -> Self {
        Self::Failed(errno.into())
    }
}

type Result<T> = std::result::Result<T, RequestError>;

struct Server<'a> {
    socket: BorrowedFd<'a>,
    lookup: PathLookup,
    buffer: Vec<u8>,
}

/// Serves the requests on `socket` until it is shut down.
pub fn serve_requests(socket: BorrowedFd, lookup: PathLookup) {
    let mut server = Server { socket, lookup, buffer: Vec::new() };
    loop {
        let reply = match server.receive().and_then(|request| server.execute(request)) {
            Ok(reply) => reply,
            Err(RequestError::Failed(failure)) => FileReply::Failed(failure),
            Err(RequestError::Disconnected) => return,
        };
        if server.send(&reply).is_err() {
            return;
        }
    }
}

impl Server<'_> {
    fn receive(&self) -> Result<FileRequest> {
        let (request, _) = frame::receive(self.socket, MAX_FILE_REQUEST_BYTES)
            .map_err(|_| RequestError::Disconnected)?;
        Ok(request)
    }

    fn send(&self, reply: &FileReply) -> Result<()> {
        frame::send(self.socket, reply, &[]).map_err(|_| RequestError::Disconnected)
    }

    /// Returns the last reply to `request`.
    fn execute(&mut self, request: FileRequest) -> Result<FileReply> {
        let lookup = self.lookup;
        let remove = |path: WirePath, flags| {
            lookup.with_entry(&path.0, |directory, name| fs::unlinkat(directory, name, flags))
        };
        match request {
            FileRequest::Read { path, offset } => self.read_file(&path.0, offset)?,
            FileRequest::Create { path, append, create_new, mode } => {
                let mut flags = OFlags::WRONLY | OFlags::CREATE;
                flags |= if append { OFlags::APPEND } else { OFlags::TRUNC };
                flags.set(OFlags::EXCL, create_new);
                self.write_file(&path.0, flags, mode)?
            }
            FileRequest::List(path) => self.list_directory(&path.0)?,
            FileRequest::Stat { path, follows_symlink } => {
                let mut flags = OFlags::PATH;
                flags.set(OFlags::NOFOLLOW, !follows_symlink);
                let file = lookup.open(&path.0, flags, Mode::empty())?;
                return Ok(FileReply::Metadata(read_metadata(file.as_fd(), c"")?));
            }
            FileRequest::RemoveFile(path) => remove(path, AtFlags::empty())?,
            FileRequest::RemoveDirectory(path) => remove(path, AtFlags::REMOVEDIR)?,
            FileRequest::Rename { from, to } => {
                lookup.with_entry(&from.0, |from_directory, from_name| {
                    lookup.with_entry(&to.0, |to_directory, to_name| {
                        fs::renameat(from_directory, from_name, to_directory, to_name)
                    })
                })?
            }
            FileRequest::CreateDirectory(path) => lookup
                .with_entry(&path.0, |directory, name| {
                    fs::mkdirat(directory, name, Mode::from_raw_mode(0o777))
                })?,
            FileRequest::CreateSymlink { path, target } => lookup
                .with_entry(&path.0, |directory, name| fs::symlinkat(&target.0, directory, name))?,
            FileRequest::SetDirectoryAttributes { path, mode, modified } => {
                let directory =
                    File::from(lookup.open(&path.0, OFlags::DIRECTORY, Mode::empty())?);
                directory.set_modified(modified.0).map_err(convert_io_error)?;
                fs::fchmod(&directory, Mode::from_raw_mode(mode & 0o7777))?
            }
            FileRequest::Chunk(_) | FileRequest::Close { .. } => {
                return Err(RequestError::Disconnected);
            }
        }
        Ok(FileReply::Done)
    }

    fn open_regular_file(
        &self,
        path: &Path,
        flags: OFlags,
        mode: Mode,
    ) -> Result<(OwnedFd, Metadata)> {
        let not_regular = RequestError::Failed(FileFailure::NotARegularFile);
        let file = match self.lookup.open(path, flags, mode) {
            // A socket, or a FIFO with no reader.
            Err(Errno::NXIO) => return Err(not_regular),
            result => result?,
        };
        let metadata = read_metadata(file.as_fd(), c"")?;
        match metadata.file_type {
            FileType::File => Ok((file, metadata)),
            FileType::Directory => Err(Errno::ISDIR.into()),
            _ => Err(not_regular),
        }
    }

    /// Sends the file from `offset` to the size that it has now, so that a writer cannot prolong this.
    fn read_file(&mut self, path: &Path, mut offset: u64) -> Result<()> {
        let (file, metadata) = self.open_regular_file(path, OFlags::RDONLY, Mode::empty())?;
        let size = metadata.size;
        self.send(&FileReply::Metadata(metadata))?;
        while offset < size {
            self.buffer.resize((size - offset).min(MAX_CHUNK_BYTES as u64) as usize, 0);
            let count = retry_on_intr(|| rustix::io::pread(&file, &mut self.buffer[..], offset))?;
            if count == 0 {
                break;
            }
            self.send(&FileReply::Chunk(count as u32))?;
            frame::send_encoded(self.socket, &self.buffer[..count], &[])
                .map_err(|_| RequestError::Disconnected)?;
            offset += count as u64;
        }
        Ok(())
    }

    fn write_file(&mut self, path: &Path, flags: OFlags, mode: Option<u32>) -> Result<()> {
        let mode = mode.map(|mode| mode & 0o7777);
        let initial_mode = Mode::from_raw_mode(mode.unwrap_or(0o666));
        let (file, metadata) = self.open_regular_file(path, flags, initial_mode)?;
        if mode.is_some_and(|mode| mode != metadata.mode) {
            fs::fchmod(&file, initial_mode)?;
        }
        let resolved_path = get_fd_path(file.as_fd()).unwrap_or_else(|_| path.into());
        self.send(&FileReply::Created(WirePath(resolved_path)))?;
        let mut file = File::from(file);
        loop {
            let length = match self.receive()? {
                FileRequest::Chunk(length) if length as usize <= MAX_CHUNK_BYTES => length as usize,
                FileRequest::Close { modified } => {
                    let set_time = |time: WireTime| file.set_modified(time.0);
                    modified.map_or(Ok(()), set_time).map_err(convert_io_error)?;
                    // The git filter and NFS report errors here.
                    return Ok(close(file.into())?);
                }
                _ => return Err(RequestError::Disconnected),
            };
            self.receive_bytes(length)?;
            // The client's next frame, a `Chunk` or `Close`, then ends the call.
            file.write_all(&self.buffer).map_err(convert_io_error)?;
        }
    }

    /// Fills the buffer with the next `length` bytes from the client.
    fn receive_bytes(&mut self, length: usize) -> Result<()> {
        self.buffer.resize(length, 0);
        let mut offset = 0;
        while offset < length {
            match rustix::net::recv(self.socket, &mut self.buffer[offset..], RecvFlags::WAITALL) {
                Ok((count @ 1.., _)) => offset += count,
                Err(Errno::INTR) => {}
                _ => return Err(RequestError::Disconnected),
            }
        }
        Ok(())
    }

    fn list_directory(&self, path: &Path) -> Result<()> {
        let mut directory = Dir::new(self.lookup.open(path, OFlags::DIRECTORY, Mode::empty())?)?;
        let mut entries = Vec::new();
        while let Some(entry) = directory.read().transpose()? {
            let name = entry.file_name();
            if name == c"." || name == c".." {
                continue;
            }
            let metadata = match read_metadata(directory.fd()?, name) {
                Err(Errno::NOENT) => continue,
                result => result?,
            };
            entries
                .push(DirectoryEntry { name: OsStr::from_bytes(name.to_bytes()).into(), metadata });
            if entries.len() == MAX_BATCH_ENTRIES {
                self.send(&FileReply::Entries(std::mem::take(&mut entries)))?;
            }
        }
        self.send(&FileReply::Entries(entries))
    }
}

fn convert_io_error(error: std::io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::IO)
}

/// Describes the entry `name` of `directory`, or with an empty `name` the file of that descriptor.
fn read_metadata(directory: BorrowedFd, name: &CStr) -> rustix::io::Result<Metadata> {
    let stat = fs::statat(directory, name, AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH)?;
    let file_type = match fs::FileType::from_raw_mode(stat.st_mode) {
        fs::FileType::RegularFile => FileType::File,
        fs::FileType::Directory => FileType::Directory,
        fs::FileType::Symlink => FileType::Symlink,
        _ => FileType::Other,
    };
    let seconds = Duration::from_secs(stat.st_mtime.unsigned_abs());
    let whole_seconds = match stat.st_mtime {
        0.. => UNIX_EPOCH.checked_add(seconds),
        _ => UNIX_EPOCH.checked_sub(seconds),
    };
    let fraction = Duration::from_nanos(stat.st_mtime_nsec as _);
    Ok(Metadata {
        file_type,
        size: stat.st_size as u64,
        mode: stat.st_mode & 0o7777,
        uid: stat.st_uid,
        gid: stat.st_gid,
        device: stat.st_dev,
        inode: stat.st_ino,
        modified: whole_seconds.and_then(|time| time.checked_add(fraction)).unwrap_or(UNIX_EPOCH),
        symlink_target: (file_type == FileType::Symlink)
            .then(|| read_symlink(directory, name))
            .transpose()?,
    })
}
