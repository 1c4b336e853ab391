//! One file call: a command of the session that serves requests on a socket, until it is finished.

use std::io::ErrorKind;
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Instant, SystemTime};

use ravelin_proto::denial::Operation;
use ravelin_proto::files::{
    DirectoryEntry, FileReply, FileRequest, MAX_CHUNK_BYTES, MAX_PATH_BYTES, Metadata, WireTime,
};
use ravelin_proto::frame::{self, Reader};
use ravelin_proto::limits::MAX_REPLY_BYTES;
use ravelin_proto::request::WirePath;
use rustix::event::PollFlags;
use rustix::io::Errno;

use super::error::{FileError, FileErrorKind, has_kind};
use super::{FileType, WriteOptions};
use crate::command::{Command, INHERITED};
use crate::connection::to_lost_error;
use crate::messages::denials::format_denial;
use crate::wait::Wait;
use crate::{Child, Error, Outcome, Result};

#[derive(Debug)]
pub struct FileCall {
    child: Child,
    socket: UnixStream,
    reader: Reader,
    deadline: Option<Instant>,
    /// The path of the current request, for its errors.
    path: PathBuf,
    /// The bytes of the current `Chunk` that have not been read.
    unread_bytes: usize,
    /// The file or tree that this call changes.
    pub changed_path: Option<PathBuf>,
}

pub fn to_wire_path(path: &Path) -> Result<WirePath> {
    let bytes = path.as_os_str().as_bytes();
    if bytes.contains(&0) {
        Err(FileError::from_kind(path, FileErrorKind::InvalidPath).into())
    } else if bytes.len() > MAX_PATH_BYTES {
        Err(FileError::from_errno(path, libc::ENAMETOOLONG).into())
    } else {
        Ok(WirePath(path.into()))
    }
}

fn reject_reply<T>() -> Result<T> {
    Err(Error::Lost("protocol error: unexpected reply to a file request".into()))
}

/// Whether one of two paths could be inside the other. They may start from different directories.
fn could_overlap(left: &Path, right: &Path) -> bool {
    let is_inside = |inner: &Path, outer: &Path| {
        outer.file_name().is_none_or(|name| inner.iter().any(|component| component == name))
    };
    is_inside(left, right) || is_inside(right, left)
}

impl FileCall {
    /// Starts `command` as a file call whose first request is for `path`.
    pub async fn start(mut command: Command, path: &Path, wait: Wait<'_>) -> Result<Self> {
        let (socket, server_socket) = UnixStream::pair()?;
        socket.set_nonblocking(true)?;
        for end in [&socket, &server_socket] {
            rustix::net::sockopt::set_socket_send_buffer_size(end, 2 * MAX_CHUNK_BYTES)?;
        }
        let deadline = command.timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        command.stdout(server_socket.try_clone()?).stderr(server_socket.try_clone()?);
        let child = command.stdin(server_socket).start(&INHERITED, wait).await?;
        Ok(Self {
            child,
            socket,
            reader: Reader::new(MAX_REPLY_BYTES),
            deadline,
            path: path.into(),
            unread_bytes: 0,
            changed_path: None,
        })
    }

    /// Returns another handle to the socket. Shutting that down makes the call fail.
    #[cfg(feature = "tokio")]
    pub fn clone_socket(&self) -> std::io::Result<UnixStream> {
        self.socket.try_clone()
    }

    fn build_error(&self, errno: i32) -> Error {
        FileError::from_errno(&self.path, errno).into()
    }

    async fn wait_for_socket(&self, events: PollFlags, wait: Wait<'_>) -> Result<()> {
        match wait.wait_for_events(&[self.socket.as_fd()], events, self.deadline).await {
            Err(error) if error.kind() == ErrorKind::TimedOut => {
                Err(self.build_error(libc::ETIMEDOUT))
            }
            result => result.map_err(to_lost_error),
        }
    }

    async fn send_bytes(&mut self, mut bytes: &[u8], wait: Wait<'_>) -> Result<()> {
        while !bytes.is_empty() {
            match frame::try_send(&self.socket, bytes, &[]) {
                Ok(count) => bytes = &bytes[count..],
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    self.wait_for_socket(PollFlags::OUT, wait).await?
                }
                // After a failed write, the server sends the cause and stops reading.
                Err(error) => return self.receive_reply(wait).await.and(Err(to_lost_error(error))),
            }
        }
        Ok(())
    }

    async fn receive_reply(&mut self, wait: Wait<'_>) -> Result<FileReply> {
        loop {
            match self.reader.poll(&self.socket).map_err(to_lost_error)? {
                Some((FileReply::Failed(failure), _)) => {
                    return Err(FileError::from_failure(&self.path, failure).into());
                }
                Some((reply, _)) => return Ok(reply),
                None => self.wait_for_socket(PollFlags::IN, wait).await?,
            }
        }
    }

    /// Sends the request that `build` returns for `path`, and receives its first reply.
    async fn send_request(
        &mut self,
        path: &Path,
        build: impl FnOnce(WirePath) -> FileRequest,
        wait: Wait<'_>,
    ) -> Result<FileReply> {
        self.path = path.into();
        self.send_bytes(&frame::encode(&build(to_wire_path(path)?)), wait).await?;
        self.receive_reply(wait).await
    }

    /// Sends a request whose only reply is `Done`.
    pub async fn change_file(
        &mut self,
        path: &Path,
        build: impl FnOnce(WirePath) -> FileRequest,
        wait: Wait<'_>,
    ) -> Result<()> {
        match self.send_request(path, build, wait).await? {
            FileReply::Done => Ok(()),
            _ => reject_reply(),
        }
    }

    pub async fn read_metadata(
        &mut self,
        path: &Path,
        follows_symlink: bool,
        wait: Wait<'_>,
    ) -> Result<Metadata> {
        let build = |path| FileRequest::Stat { path, follows_symlink };
        match self.send_request(path, build, wait).await? {
            FileReply::Metadata(metadata) => Ok(metadata),
            _ => reject_reply(),
        }
    }

    /// Returns the entries of `path`, sorted. Each name is one path component.
    pub async fn list_directory(
        &mut self,
        path: &Path,
        wait: Wait<'_>,
    ) -> Result<Vec<DirectoryEntry>> {
        let is_valid =
            |entry: &DirectoryEntry| Path::new(&entry.name).file_name() == Some(&entry.name);
        let mut entries = Vec::new();
        let mut reply = self.send_request(path, FileRequest::List, wait).await?;
        loop {
            match reply {
                FileReply::Entries(batch) if batch.iter().all(is_valid) => entries.extend(batch),
                FileReply::Done => break,
                _ => return reject_reply(),
            }
            reply = self.receive_reply(wait).await?;
        }
        entries.sort_unstable_by(|left, right| left.name.cmp(&right.name));
        Ok(entries)
    }

    /// Starts reading `path`. [`read_chunk`](Self::read_chunk) must follow, until it returns 0.
    pub async fn open_file(
        &mut self,
        path: &Path,
        offset: u64,
        wait: Wait<'_>,
    ) -> Result<Metadata> {
        match self.send_request(path, |path| FileRequest::Read { path, offset }, wait).await? {
            FileReply::Metadata(metadata) => Ok(metadata),
            _ => reject_reply(),
        }
    }

    /// Reads into `buffer`, which is not empty. Returns 0 at the end of the file.
    pub async fn read_chunk(&mut self, buffer: &mut [u8], wait: Wait<'_>) -> Result<usize> {
        while self.unread_bytes == 0 {
            match self.receive_reply(wait).await? {
                FileReply::Chunk(length) => self.unread_bytes = length as usize,
                FileReply::Done => return Ok(0),
                _ => return reject_reply(),
            }
        }
        let length = buffer.len().min(self.unread_bytes);
        loop {
            match rustix::io::read(&self.socket, &mut buffer[..length]) {
                Ok(0) => return Err(Error::Lost("the file's contents ended early".into())),
                Ok(count) => {
                    self.unread_bytes -= count;
                    return Ok(count);
                }
                Err(Errno::AGAIN | Errno::INTR) => {
                    self.wait_for_socket(PollFlags::IN, wait).await?
                }
                Err(errno) => return Err(to_lost_error(errno)),
            }
        }
    }

    /// Starts writing `path`, and returns its path without symlinks.
    /// [`close_file`](Self::close_file) must follow the chunks.
    pub async fn create_file(
        &mut self,
        path: &Path,
        options: WriteOptions,
        wait: Wait<'_>,
    ) -> Result<PathBuf> {
        let WriteOptions { create_parents, append, create_new, mode } = options;
        let build = |path| FileRequest::Create { path, append, create_new, mode };
        let mut reply = self.send_request(path, build, wait).await;
        if let (Err(error), Some(parent)) = (&reply, path.parent())
            && create_parents
            && has_kind(error, FileErrorKind::NotFound)
        {
            self.create_directories(parent, wait).await?;
            reply = self.send_request(path, build, wait).await;
        }
        match reply? {
            FileReply::Created(resolved_path) => Ok(resolved_path.0),
            _ => reject_reply(),
        }
    }

    pub async fn write_chunks(&mut self, bytes: &[u8], wait: Wait<'_>) -> Result<()> {
        for chunk in bytes.chunks(MAX_CHUNK_BYTES) {
            self.send_bytes(&frame::encode(&FileRequest::Chunk(chunk.len() as u32)), wait).await?;
            self.send_bytes(chunk, wait).await?;
        }
        Ok(())
    }

    pub async fn close_file(&mut self, modified: Option<SystemTime>, wait: Wait<'_>) -> Result<()> {
        let path = self.path.clone();
        let request = FileRequest::Close { modified: modified.map(WireTime) };
        self.change_file(&path, |_| request, wait).await
    }

    /// Creates the directory `path` and its missing ancestors. Returns false if it existed.
    pub async fn create_directories(&mut self, path: &Path, wait: Wait<'_>) -> Result<bool> {
        // `mkdir` fails on a trailing `.` whose directory is missing.
        let path = path.components().as_path();
        let mut missing = Vec::from_iter((path != Path::new("")).then_some(path));
        let mut may_ascend = true;
        let mut is_created = false;
        while let Some(&directory) = missing.last() {
            let result = self.change_file(directory, FileRequest::CreateDirectory, wait).await;
            let parent = directory.parent().filter(|_| may_ascend);
            is_created = result.is_ok();
            match (result, parent) {
                (Ok(()), _) => {}
                (Err(error), Some(parent)) if has_kind(&error, FileErrorKind::NotFound) => {
                    missing.push(parent);
                    continue;
                }
                (Err(error), _) if has_kind(&error, FileErrorKind::AlreadyExists) => {
                    let metadata = self.read_metadata(directory, true, wait).await?;
                    if metadata.file_type != FileType::Directory {
                        return Err(error);
                    }
                }
                (Err(error), _) => return Err(error),
            }
            may_ascend = false;
            missing.pop();
        }
        Ok(is_created)
    }

    /// Removes a file, a symlink or an empty directory.
    pub async fn remove_entry(&mut self, path: &Path, wait: Wait<'_>) -> Result<()> {
        match self.change_file(path, FileRequest::RemoveFile, wait).await {
            Err(error) if has_kind(&error, FileErrorKind::IsADirectory) => {
                self.change_file(path, FileRequest::RemoveDirectory, wait).await
            }
            result => result,
        }
    }

    /// Removes `path` and everything in it, following no symlink. Stops at the first error.
    pub async fn remove_tree(&mut self, path: &Path, wait: Wait<'_>) -> Result<()> {
        // With a trailing slash, a symlink would count as its target.
        let path = path.components().as_path();
        if path.file_name().is_none() {
            return Err(FileError::from_kind(path, FileErrorKind::InvalidPath).into());
        }
        let file_type = self.read_metadata(path, false, wait).await?.file_type;
        let mut stack = vec![(path.to_owned(), file_type == FileType::Directory)];
        while let Some((path, needs_listing)) = stack.pop() {
            if needs_listing {
                let entries = self.list_directory(&path, wait).await?;
                stack.push((path.clone(), false));
                stack.extend(entries.into_iter().map(|entry| {
                    (path.join(entry.name), entry.metadata.file_type == FileType::Directory)
                }));
            } else {
                self.remove_entry(&path, wait).await?;
            }
        }
        Ok(())
    }

    /// Ends the call, and waits for the check of protected files. Returns `result` with the
    /// denials, or an error if that check undid a change.
    pub async fn finish<T>(&mut self, result: Result<T>, wait: Wait<'_>) -> Result<T> {
        let _ = self.socket.shutdown(Shutdown::Both);
        if result.as_ref().is_err_and(|error| has_kind(error, FileErrorKind::TimedOut)) {
            return result;
        }
        let exit = self.child.wait_for_exit(wait).await?;
        // The git filter's denials may be those of another command.
        let is_relevant = |denial: &&ravelin_proto::denial::Denial| match &self.changed_path {
            Some(path) if denial.cause.is_protection() => {
                could_overlap(path, denial.target.as_ref())
            }
            _ => {
                result.is_err()
                    && !denial.cause.is_protection()
                    && !matches!(denial.operation, Operation::Connect | Operation::Resolve)
            }
        };
        let denials = exit.typed_denials.iter().filter(is_relevant).cloned().map(format_denial);
        let denials = Vec::from_iter(denials);
        match (result, &self.changed_path) {
            (Err(Error::Lost(_)), _) if exit.outcome == Outcome::Timeout => {
                Err(self.build_error(libc::ETIMEDOUT))
            }
            (Err(Error::File(mut error)), _) => {
                error.denials.extend(denials);
                Err(error.into())
            }
            (Ok(_), Some(path)) if !denials.is_empty() => {
                Err(FileError { denials, ..FileError::from_errno(path, libc::EACCES) }.into())
            }
            (result, _) => result,
        }
    }
}

impl Drop for FileCall {
    fn drop(&mut self) {
        // Closing sends no EOF while a fork in another thread holds a duplicate.
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}
