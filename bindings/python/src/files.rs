//! A session's files.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::UNIX_EPOCH;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use ravelin::{FileType, Metadata, WriteOptions};

use crate::fork::ProcessLocal;
use crate::task::{Task, lock};

/// The fields of `ravelin.FileInfo` after its name.
type MetadataFields = (&'static str, u64, u32, u32, u32, f64, Option<OsString>);

fn convert_metadata(metadata: Metadata) -> MetadataFields {
    let file_type = match metadata.file_type {
        FileType::File => "file",
        FileType::Directory => "directory",
        FileType::Symlink => "symlink",
        FileType::Other => "other",
    };
    let modified = match metadata.modified.duration_since(UNIX_EPOCH) {
        Ok(duration) => duration.as_secs_f64(),
        Err(error) => -error.duration().as_secs_f64(),
    };
    let target = metadata.symlink_target.map(PathBuf::into_os_string);
    (file_type, metadata.size, metadata.mode, metadata.uid, metadata.gid, modified, target)
}

/// `WriteOptions`, as a tuple in the order of its fields.
#[derive(FromPyObject)]
struct WriteFlags(bool, bool, bool, Option<u32>);

impl From<WriteFlags> for WriteOptions {
    fn from(WriteFlags(create_parents, append, create_new, mode): WriteFlags) -> Self {
        Self { create_parents, append, create_new, mode }
    }
}

#[pyclass(frozen, module = "ravelin._native")]
pub struct Files(ravelin::Files);

impl Files {
    pub fn new(files: ravelin::Files) -> Self {
        Self(files)
    }
}

#[pymethods]
impl Files {
    fn read(&self, path: PathBuf, max_bytes: Option<u64>) -> PyResult<Task> {
        let mut files = self.0.clone();
        if let Some(byte_count) = max_bytes {
            files.max_read(byte_count);
        }
        Task::spawn(async move { files.read_async(path).await })
    }

    fn write(&self, path: PathBuf, contents: PyBackedBytes, flags: WriteFlags) -> PyResult<Task> {
        let files = self.0.clone();
        Task::spawn(async move { files.write_async(path, &contents, flags.into()).await })
    }

    fn open(&self, path: PathBuf, offset: u64) -> PyResult<Task> {
        let files = self.0.clone();
        Task::spawn(async move { Ok(FileReader(Slot::new(files.open_async(path, offset).await?))) })
    }

    fn create(&self, path: PathBuf, flags: WriteFlags) -> PyResult<Task> {
        let files = self.0.clone();
        Task::spawn(async move {
            Ok(FileWriter(Slot::new(files.create_async(path, flags.into()).await?)))
        })
    }

    fn list(&self, path: PathBuf) -> PyResult<Task> {
        let files = self.0.clone();
        Task::spawn(async move {
            let entries = files.list_async(path).await?.into_iter();
            Ok(Vec::from_iter(entries.map(|entry| (entry.name, convert_metadata(entry.metadata)))))
        })
    }

    fn stat(&self, path: PathBuf, follows_symlinks: bool) -> PyResult<Task> {
        let files = self.0.clone();
        Task::spawn(async move {
            match follows_symlinks {
                true => files.stat_async(path).await.map(convert_metadata),
                false => files.lstat_async(path).await.map(convert_metadata),
            }
        })
    }

    fn remove(&self, path: PathBuf, is_recursive: bool) -> PyResult<Task> {
        let files = self.0.clone();
        Task::spawn(async move {
            match is_recursive {
                true => files.remove_all_async(path).await,
                false => files.remove_async(path).await,
            }
        })
    }

    fn rename(&self, source: PathBuf, destination: PathBuf) -> PyResult<Task> {
        let files = self.0.clone();
        Task::spawn(async move { files.rename_async(source, destination).await })
    }

    fn create_directories(&self, path: PathBuf) -> PyResult<Task> {
        let files = self.0.clone();
        Task::spawn(async move { files.create_dir_all_async(path).await })
    }

    fn copy_in(&self, source: PathBuf, destination: PathBuf) -> PyResult<Task> {
        let files = self.0.clone();
        Task::spawn(async move { files.copy_in_async(source, destination).await })
    }

    fn copy_out(&self, source: PathBuf, destination: PathBuf) -> PyResult<Task> {
        let files = self.0.clone();
        Task::spawn(async move { files.copy_out_async(source, destination).await })
    }
}

/// An open file. Each operation takes it out and returns it on success, so that nothing can use
/// it after an error or a cancellation has left the transfer incomplete.
struct Slot<T>(ProcessLocal<Mutex<Option<T>>>);

impl<T> Slot<T> {
    fn new(file: T) -> Self {
        Self(ProcessLocal::new(Mutex::new(Some(file))))
    }

    /// Returns the file, and where to put it back.
    fn take(&self) -> PyResult<(T, Arc<Mutex<Option<T>>>)> {
        let slot = self.0.get()?;
        let file = lock(slot).take().ok_or_else(|| {
            PyValueError::new_err("the file is closed, or another operation on it did not complete")
        })?;
        Ok((file, Arc::clone(slot)))
    }
}

#[pyclass(frozen, module = "ravelin._native")]
pub struct FileReader(Slot<ravelin::FileReader>);

#[pymethods]
impl FileReader {
    /// The task returns `byte_count` bytes, or fewer at the end of the file.
    fn read(&self, byte_count: usize) -> PyResult<Task> {
        let (mut reader, slot) = self.0.take()?;
        Task::spawn(async move {
            let mut buffer = vec![0; byte_count];
            let mut length = 0;
            while length < byte_count {
                match reader.read_chunk_async(&mut buffer[length..]).await? {
                    0 => break,
                    count => length += count,
                }
            }
            buffer.truncate(length);
            *lock(&slot) = Some(reader);
            Ok(buffer)
        })
    }

    fn close(&self) {
        drop(self.0.take());
    }
}

#[pyclass(frozen, module = "ravelin._native")]
pub struct FileWriter(Slot<ravelin::FileWriter>);

#[pymethods]
impl FileWriter {
    fn write(&self, bytes: PyBackedBytes) -> PyResult<Task> {
        let (mut writer, slot) = self.0.take()?;
        Task::spawn(async move {
            writer.write_chunk_async(&bytes).await?;
            *lock(&slot) = Some(writer);
            Ok(())
        })
    }

    fn finish(&self) -> PyResult<Task> {
        Task::spawn(self.0.take()?.0.finish_async())
    }

    /// Closes the file without confirming the write.
    fn abort(&self) {
        drop(self.0.take());
    }
}
