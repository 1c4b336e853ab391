//! A session's files.

use std::time::UNIX_EPOCH;

use napi::bindgen_prelude::Buffer;
use napi_derive::napi;
use ravelin::{Error, FileType, Metadata};
use serde_json::{Value, json};
use tokio::sync::Mutex;

use crate::failure::{Fallible, to_fallible};

#[napi(object)]
pub struct WriteOptions {
    pub create_parents: bool,
    pub append: bool,
    pub create_new: bool,
    pub mode: Option<u32>,
}

impl From<WriteOptions> for ravelin::WriteOptions {
    fn from(WriteOptions { create_parents, append, create_new, mode }: WriteOptions) -> Self {
        Self { create_parents, append, create_new, mode }
    }
}

fn convert_metadata(metadata: &Metadata) -> Value {
    let modified_seconds = match metadata.modified.duration_since(UNIX_EPOCH) {
        Ok(duration) => duration.as_secs_f64(),
        Err(error) => -error.duration().as_secs_f64(),
    };
    json!({
        "type": match metadata.file_type {
            FileType::File => "file",
            FileType::Directory => "directory",
            FileType::Symlink => "symlink",
            FileType::Other => "other",
        },
        "size": metadata.size,
        "mode": metadata.mode,
        "uid": metadata.uid,
        "gid": metadata.gid,
        "mtime_ms": modified_seconds * 1000.0,
        "symlink_target": metadata.symlink_target.as_ref().map(|target| target.to_string_lossy()),
    })
}

#[napi]
pub struct Files {
    files: ravelin::Files,
}

impl From<ravelin::Files> for Files {
    fn from(files: ravelin::Files) -> Self {
        Self { files }
    }
}

#[napi]
impl Files {
    #[napi]
    pub async fn read(&self, path: String) -> Fallible<Buffer> {
        to_fallible(self.files.read_async(path).await.map(Buffer::from))
    }

    #[napi]
    pub async fn write(
        &self,
        path: String,
        contents: Buffer,
        options: WriteOptions,
    ) -> Fallible<()> {
        to_fallible(self.files.write_async(path, &contents, options.into()).await)
    }

    #[napi]
    pub async fn open(&self, path: String) -> Fallible<FileReader> {
        let reader = self.files.open_async(path, 0).await;
        to_fallible(reader.map(|reader| FileReader { reader: Some(reader).into() }))
    }

    #[napi]
    pub async fn create(&self, path: String, options: WriteOptions) -> Fallible<FileWriter> {
        let writer = self.files.create_async(path, options.into()).await;
        to_fallible(writer.map(|writer| FileWriter { writer: Some(writer).into() }))
    }

    #[napi]
    pub async fn list(&self, path: String) -> Fallible<String> {
        to_fallible(self.files.list_async(path).await.map(|entries| {
            let records = entries.iter().map(|entry| {
                let mut record = convert_metadata(&entry.metadata);
                record["name"] = entry.name.to_string_lossy().into();
                record
            });
            Value::from_iter(records).to_string()
        }))
    }

    #[napi]
    pub async fn get_info(&self, path: String, follows_symlinks: bool) -> Fallible<String> {
        let metadata = match follows_symlinks {
            true => self.files.stat_async(path).await,
            false => self.files.lstat_async(path).await,
        };
        to_fallible(metadata.map(|metadata| convert_metadata(&metadata).to_string()))
    }

    #[napi]
    pub async fn remove(&self, path: String, is_recursive: bool) -> Fallible<()> {
        to_fallible(match is_recursive {
            true => self.files.remove_all_async(path).await,
            false => self.files.remove_async(path).await,
        })
    }

    #[napi]
    pub async fn rename(&self, source: String, destination: String) -> Fallible<()> {
        to_fallible(self.files.rename_async(source, destination).await)
    }

    #[napi]
    pub async fn create_directories(&self, path: String) -> Fallible<()> {
        to_fallible(self.files.create_dir_all_async(path).await)
    }

    #[napi]
    pub async fn copy_in(&self, source: String, destination: String) -> Fallible<()> {
        to_fallible(self.files.copy_in_async(source, destination).await)
    }

    #[napi]
    pub async fn copy_out(&self, source: String, destination: String) -> Fallible<()> {
        to_fallible(self.files.copy_out_async(source, destination).await)
    }
}

fn build_closed_error() -> Error {
    Error::Invalid("the file is closed".into())
}

#[napi]
pub struct FileReader {
    reader: Mutex<Option<ravelin::FileReader>>,
}

#[napi]
impl FileReader {
    /// Fills `buffer`, and returns the number of bytes. That is less than its size only at the end.
    #[napi]
    pub async fn read(&self, mut buffer: Buffer) -> Fallible<u32> {
        let fill_buffer = async {
            let mut reader = self.reader.lock().await;
            let reader = reader.as_mut().ok_or_else(build_closed_error)?;
            let mut length = 0;
            while length < buffer.len() {
                match reader.read_chunk_async(&mut buffer[length..]).await? {
                    0 => break,
                    byte_count => length += byte_count,
                }
            }
            Ok(length as u32)
        };
        to_fallible(fill_buffer.await)
    }

    #[napi]
    pub async fn close(&self) {
        self.reader.lock().await.take();
    }
}

#[napi]
pub struct FileWriter {
    writer: Mutex<Option<ravelin::FileWriter>>,
}

#[napi]
impl FileWriter {
    #[napi]
    pub async fn write(&self, bytes: Buffer) -> Fallible<()> {
        to_fallible(match self.writer.lock().await.as_mut() {
            Some(writer) => writer.write_chunk_async(&bytes).await,
            None => Err(build_closed_error()),
        })
    }

    #[napi]
    pub async fn finish(&self) -> Fallible<()> {
        to_fallible(match self.writer.lock().await.take() {
            Some(writer) => writer.finish_async().await,
            None => Err(build_closed_error()),
        })
    }

    /// Closes the file without confirming the write.
    #[napi]
    pub async fn close(&self) {
        self.writer.lock().await.take();
    }
}
