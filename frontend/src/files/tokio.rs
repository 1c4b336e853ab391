//! Async variants of the file calls, for tokio. Dropping a future cancels its call.

use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::Path;

use super::tree_copy::{Direction, TreeCopy};
use super::{DirectoryEntry, FileReader, FileWriter, Files, Metadata, WriteOptions};
use crate::Result;
use crate::wait::Wait;

/// Makes a call that runs on another thread fail.
struct CancelGuard(UnixStream);

impl Drop for CancelGuard {
    fn drop(&mut self) {
        let _ = self.0.shutdown(Shutdown::Both);
    }
}

impl Files {
    /// See [`read`](Self::read).
    pub async fn read_async(&self, path: impl AsRef<Path>) -> Result<Vec<u8>> {
        self.read_file(path.as_ref(), Wait::Tokio).await
    }

    /// See [`write`](Self::write).
    pub async fn write_async(
        &self,
        path: impl AsRef<Path>,
        contents: &[u8],
        options: WriteOptions,
    ) -> Result<()> {
        self.write_file(path.as_ref(), contents, options, Wait::Tokio).await
    }

    /// See [`open`](Self::open).
    pub async fn open_async(&self, path: impl AsRef<Path>, offset: u64) -> Result<FileReader> {
        self.open_reader(path.as_ref(), offset, Wait::Tokio).await
    }

    /// See [`create`](Self::create).
    pub async fn create_async(
        &self,
        path: impl AsRef<Path>,
        options: WriteOptions,
    ) -> Result<FileWriter> {
        self.open_writer(path.as_ref(), options, Wait::Tokio).await
    }

    /// See [`list`](Self::list).
    pub async fn list_async(&self, path: impl AsRef<Path>) -> Result<Vec<DirectoryEntry>> {
        self.list_directory(path.as_ref(), Wait::Tokio).await
    }

    /// See [`stat`](Self::stat).
    pub async fn stat_async(&self, path: impl AsRef<Path>) -> Result<Metadata> {
        self.read_metadata(path.as_ref(), true, Wait::Tokio).await
    }

    /// See [`lstat`](Self::lstat).
    pub async fn lstat_async(&self, path: impl AsRef<Path>) -> Result<Metadata> {
        self.read_metadata(path.as_ref(), false, Wait::Tokio).await
    }

    /// See [`remove`](Self::remove).
    pub async fn remove_async(&self, path: impl AsRef<Path>) -> Result<()> {
        self.remove_path(path.as_ref(), false, Wait::Tokio).await
    }

    /// See [`remove_all`](Self::remove_all).
    pub async fn remove_all_async(&self, path: impl AsRef<Path>) -> Result<()> {
        self.remove_path(path.as_ref(), true, Wait::Tokio).await
    }

    /// See [`rename`](Self::rename).
    pub async fn rename_async(&self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<()> {
        self.rename_path(from.as_ref(), to.as_ref(), Wait::Tokio).await
    }

    /// See [`create_dir`](Self::create_dir).
    pub async fn create_dir_async(&self, path: impl AsRef<Path>) -> Result<()> {
        self.create_directory(path.as_ref(), false, Wait::Tokio).await
    }

    /// See [`create_dir_all`](Self::create_dir_all).
    pub async fn create_dir_all_async(&self, path: impl AsRef<Path>) -> Result<()> {
        self.create_directory(path.as_ref(), true, Wait::Tokio).await
    }

    /// See [`copy_in`](Self::copy_in).
    pub async fn copy_in_async(
        &self,
        host_source: impl AsRef<Path>,
        destination: impl AsRef<Path>,
    ) -> Result<()> {
        self.copy_tree_async(Direction::In, host_source.as_ref(), destination.as_ref()).await
    }

    /// See [`copy_out`](Self::copy_out).
    pub async fn copy_out_async(
        &self,
        source: impl AsRef<Path>,
        host_destination: impl AsRef<Path>,
    ) -> Result<()> {
        self.copy_tree_async(Direction::Out, host_destination.as_ref(), source.as_ref()).await
    }

    /// Runs on the blocking pool, since it accesses the host's files.
    async fn copy_tree_async(
        &self,
        direction: Direction,
        host_path: &Path,
        path: &Path,
    ) -> Result<()> {
        let call = self.start_call(path, Wait::Tokio).await?;
        let _guard = CancelGuard(call.clone_socket()?);
        let host_path = host_path.to_owned();
        let path = path.to_owned();
        Wait::Tokio.run_blocking(move || TreeCopy::run(call, direction, &host_path, &path)).await?
    }
}

impl FileReader {
    /// See [`read_chunk`](Self::read_chunk).
    pub async fn read_chunk_async(&mut self, buffer: &mut [u8]) -> Result<usize> {
        self.receive_chunk(buffer, Wait::Tokio).await
    }
}

impl FileWriter {
    /// See [`write_chunk`](Self::write_chunk).
    pub async fn write_chunk_async(&mut self, bytes: &[u8]) -> Result<()> {
        self.send_chunk(bytes, Wait::Tokio).await
    }

    /// See [`finish`](Self::finish).
    pub async fn finish_async(self) -> Result<()> {
        self.close_file(Wait::Tokio).await
    }
}
