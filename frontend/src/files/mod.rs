//! A session's files. Each call is a command of the session, which its supervisor serves.

mod call;
mod copy_in;
mod copy_out;
mod destination_rules;
mod error;
mod stream;
#[cfg(feature = "tokio")]
mod tokio;
mod tree_copy;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use ravelin_proto::files::FileRequest;
pub use ravelin_proto::files::{DirectoryEntry, FileType, Metadata};

use self::call::{FileCall, to_wire_path};
pub use self::error::{FileError, FileErrorKind};
pub use self::stream::{FileReader, FileWriter};
use self::tree_copy::{Direction, TreeCopy};
use crate::wait::{Wait, block_on};
use crate::{Command, Result, Session};

const DEFAULT_MAX_READ_BYTES: u64 = 256 << 20;

/// Reads and changes files inside a session, with exactly the access that its commands have. It
/// needs no program in the sandbox. A failure of the operation itself is [`Error::File`](crate::Error::File).
///
/// ```
/// use ravelin::{Error, FileErrorKind, Sandbox, WriteOptions};
///
/// let session = Sandbox::new().deny("/etc/hosts").start("files-1")?;
/// let files = session.files();
/// files.write("/tmp/notes", b"hello", WriteOptions::default())?;
/// assert_eq!(files.read("/tmp/notes")?, b"hello");
/// let result = files.read("/etc/hosts");
/// assert!(matches!(result, Err(Error::File(error)) if error.kind == FileErrorKind::Denied));
/// # Ok::<(), ravelin::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Files {
    template: Arc<Command>,
    cwd: Option<PathBuf>,
    timeout: Option<Duration>,
    max_read: u64,
}

/// How a file is opened for writing. By default it is created or truncated.
#[derive(Clone, Copy, Debug, Default)]
pub struct WriteOptions {
    /// Creates missing parent directories.
    pub create_parents: bool,
    /// Keeps the contents, and writes after them.
    pub append: bool,
    /// Fails if the file exists.
    pub create_new: bool,
    /// The file's exact mode. Without it, a new file gets 0o666 less the umask.
    pub mode: Option<u32>,
}

impl Session {
    /// Returns a handle to the session's files. It does not keep the session alive.
    pub fn files(&self) -> Files {
        let template = self.command("");
        Files {
            cwd: template.cwd.clone(),
            timeout: template.timeout,
            template: Arc::new(template),
            max_read: DEFAULT_MAX_READ_BYTES,
        }
    }
}

impl Files {
    /// Sets the directory from which relative paths start. The default is where commands start.
    pub fn current_dir(&mut self, directory: impl AsRef<Path>) -> &mut Self {
        self.cwd = Some(directory.as_ref().into());
        self
    }

    /// Limits the duration of each call, and the lifetime of each reader and writer. The default is
    /// the sandbox's timeout.
    pub fn timeout(&mut self, limit: Duration) -> &mut Self {
        self.timeout = Some(limit);
        self
    }

    /// Sets the size above which [`read`](Self::read) fails. The default is 256 MiB.
    pub fn max_read(&mut self, bytes: u64) -> &mut Self {
        self.max_read = bytes;
        self
    }

    /// Returns the contents of a regular file.
    pub fn read(&self, path: impl AsRef<Path>) -> Result<Vec<u8>> {
        block_on(self.read_file(path.as_ref(), Wait::Block))
    }

    /// Writes `contents` to a regular file.
    pub fn write(
        &self,
        path: impl AsRef<Path>,
        contents: &[u8],
        options: WriteOptions,
    ) -> Result<()> {
        block_on(self.write_file(path.as_ref(), contents, options, Wait::Block))
    }

    /// Opens a regular file, to read it from byte `offset` in constant memory.
    pub fn open(&self, path: impl AsRef<Path>, offset: u64) -> Result<FileReader> {
        block_on(self.open_reader(path.as_ref(), offset, Wait::Block))
    }

    /// Opens a regular file, to write it in constant memory.
    pub fn create(&self, path: impl AsRef<Path>, options: WriteOptions) -> Result<FileWriter> {
        block_on(self.open_writer(path.as_ref(), options, Wait::Block))
    }

    /// Returns the entries of a directory, sorted by name.
    pub fn list(&self, path: impl AsRef<Path>) -> Result<Vec<DirectoryEntry>> {
        block_on(self.list_directory(path.as_ref(), Wait::Block))
    }

    /// Returns a file's metadata, following symlinks.
    pub fn stat(&self, path: impl AsRef<Path>) -> Result<Metadata> {
        block_on(self.read_metadata(path.as_ref(), true, Wait::Block))
    }

    /// Like [`stat`](Self::stat), but describes a symlink itself.
    pub fn lstat(&self, path: impl AsRef<Path>) -> Result<Metadata> {
        block_on(self.read_metadata(path.as_ref(), false, Wait::Block))
    }

    /// Removes a file, a symlink or an empty directory.
    pub fn remove(&self, path: impl AsRef<Path>) -> Result<()> {
        block_on(self.remove_path(path.as_ref(), false, Wait::Block))
    }

    /// Removes a file or a whole tree, following no symlink in it. Stops at the first error.
    pub fn remove_all(&self, path: impl AsRef<Path>) -> Result<()> {
        block_on(self.remove_path(path.as_ref(), true, Wait::Block))
    }

    /// Renames a file or a directory, replacing `to`. Between mounts it fails with `EXDEV`.
    pub fn rename(&self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<()> {
        block_on(self.rename_path(from.as_ref(), to.as_ref(), Wait::Block))
    }

    /// Creates a directory, which must not exist.
    pub fn create_dir(&self, path: impl AsRef<Path>) -> Result<()> {
        block_on(self.create_directory(path.as_ref(), false, Wait::Block))
    }

    /// Creates a directory and its ancestors, unless they exist.
    pub fn create_dir_all(&self, path: impl AsRef<Path>) -> Result<()> {
        block_on(self.create_directory(path.as_ref(), true, Wait::Block))
    }

    /// Copies a file or a tree of the host into the session, with permissions, modification times
    /// and symlinks. `destination` is the path of the copy itself: directories are merged, other
    /// files are replaced, and missing parents are created.
    ///
    /// An entry that is denied or has a special type is skipped. The first of them is returned as
    /// the error, after the rest has been copied.
    pub fn copy_in(
        &self,
        host_source: impl AsRef<Path>,
        destination: impl AsRef<Path>,
    ) -> Result<()> {
        self.copy_tree(Direction::In, host_source.as_ref(), destination.as_ref())
    }

    /// Copies a file or a tree out of the session, as [`copy_in`](Self::copy_in) does. It follows no
    /// symlink at or below `host_destination`, so it writes nothing elsewhere. Below that path, it
    /// skips and reports the autorun files and the git directories that the host would run.
    pub fn copy_out(
        &self,
        source: impl AsRef<Path>,
        host_destination: impl AsRef<Path>,
    ) -> Result<()> {
        self.copy_tree(Direction::Out, host_destination.as_ref(), source.as_ref())
    }

    fn copy_tree(&self, direction: Direction, host_path: &Path, path: &Path) -> Result<()> {
        let call = block_on(self.start_call(path, Wait::Block))?;
        TreeCopy::run(call, direction, host_path, path)
    }

    async fn start_call(&self, path: &Path, wait: Wait<'_>) -> Result<FileCall> {
        let mut command = self.template.create_file_call();
        command.cwd = self.cwd.clone();
        command.timeout = self.timeout;
        FileCall::start(command, path, wait).await
    }

    /// Starts a call that changes `path`.
    async fn start_change(&self, path: &Path, wait: Wait<'_>) -> Result<FileCall> {
        let mut call = self.start_call(path, wait).await?;
        call.changed_path = Some(path.into());
        Ok(call)
    }

    async fn open_reader(&self, path: &Path, offset: u64, wait: Wait<'_>) -> Result<FileReader> {
        let mut call = self.start_call(path, wait).await?;
        match call.open_file(path, offset, wait).await {
            Ok(metadata) => Ok(FileReader::new(call, metadata)),
            Err(error) => call.finish(Err(error), wait).await,
        }
    }

    async fn open_writer(
        &self,
        path: &Path,
        options: WriteOptions,
        wait: Wait<'_>,
    ) -> Result<FileWriter> {
        let mut call = self.start_change(path, wait).await?;
        match call.create_file(path, options, wait).await {
            Ok(resolved_path) => {
                call.changed_path = Some(resolved_path);
                Ok(FileWriter::new(call))
            }
            Err(error) => call.finish(Err(error), wait).await,
        }
    }

    async fn read_file(&self, path: &Path, wait: Wait<'_>) -> Result<Vec<u8>> {
        let mut reader = self.open_reader(path, 0, wait).await?;
        let size = Some(reader.metadata().size).filter(|size| *size <= self.max_read);
        let size = size.and_then(|size| usize::try_from(size).ok());
        // With the extra byte, the last call has space in which to find the end.
        let mut contents =
            vec![0; size.ok_or_else(|| FileError::from_errno(path, libc::EFBIG))? + 1];
        let mut length = 0;
        while let count @ 1.. = reader.receive_chunk(&mut contents[length..], wait).await? {
            length += count;
        }
        contents.truncate(length);
        Ok(contents)
    }

    async fn write_file(
        &self,
        path: &Path,
        contents: &[u8],
        options: WriteOptions,
        wait: Wait<'_>,
    ) -> Result<()> {
        let mut writer = self.open_writer(path, options, wait).await?;
        writer.send_chunk(contents, wait).await?;
        writer.close_file(wait).await
    }

    async fn list_directory(&self, path: &Path, wait: Wait<'_>) -> Result<Vec<DirectoryEntry>> {
        let mut call = self.start_call(path, wait).await?;
        let result = call.list_directory(path, wait).await;
        call.finish(result, wait).await
    }

    async fn read_metadata(
        &self,
        path: &Path,
        follows_symlink: bool,
        wait: Wait<'_>,
    ) -> Result<Metadata> {
        let mut call = self.start_call(path, wait).await?;
        let result = call.read_metadata(path, follows_symlink, wait).await;
        call.finish(result, wait).await
    }

    async fn remove_path(&self, path: &Path, is_recursive: bool, wait: Wait<'_>) -> Result<()> {
        let mut call = self.start_change(path, wait).await?;
        let result = match is_recursive {
            true => call.remove_tree(path, wait).await,
            false => call.remove_entry(path, wait).await,
        };
        call.finish(result, wait).await
    }

    async fn rename_path(&self, from: &Path, to: &Path, wait: Wait<'_>) -> Result<()> {
        let destination = to_wire_path(to)?;
        let mut call = self.start_change(to, wait).await?;
        let build = |from| FileRequest::Rename { from, to: destination };
        let result = call.change_file(from, build, wait).await;
        call.finish(result, wait).await
    }

    async fn create_directory(&self, path: &Path, has_parents: bool, wait: Wait<'_>) -> Result<()> {
        let mut call = self.start_change(path, wait).await?;
        let result = match has_parents {
            true => call.create_directories(path, wait).await.map(drop),
            false => call.change_file(path, FileRequest::CreateDirectory, wait).await,
        };
        call.finish(result, wait).await
    }
}
