//! Reads or writes one file of a session in chunks.

use std::io;

use super::Metadata;
use super::call::FileCall;
use super::error::to_io_error;
use crate::wait::{Wait, block_on};
use crate::{Error, Result};

fn reject_failed_stream<T>() -> Result<T> {
    Err(Error::Invalid("the file cannot be used after an error or a cancelled call".into()))
}

/// A file that is being read, from [`Files::open`](crate::Files::open). It ends at the size that the
/// file had when it was opened.
#[derive(Debug)]
pub struct FileReader {
    state: ReaderState,
    metadata: Metadata,
}

#[derive(Debug)]
enum ReaderState {
    Open(Box<FileCall>),
    Finished,
    Failed,
}

impl FileReader {
    pub(super) fn new(call: FileCall, metadata: Metadata) -> Self {
        Self { state: ReaderState::Open(call.into()), metadata }
    }

    /// Returns the file's metadata when it was opened.
    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// Reads into `buffer`, and returns the number of bytes, which is 0 at the end.
    pub fn read_chunk(&mut self, buffer: &mut [u8]) -> Result<usize> {
        block_on(self.receive_chunk(buffer, Wait::Block))
    }

    pub(super) async fn receive_chunk(
        &mut self,
        buffer: &mut [u8],
        wait: Wait<'_>,
    ) -> Result<usize> {
        if buffer.is_empty() || matches!(self.state, ReaderState::Finished) {
            return Ok(0);
        }
        let ReaderState::Open(mut call) = std::mem::replace(&mut self.state, ReaderState::Failed)
        else {
            return reject_failed_stream();
        };
        match call.read_chunk(buffer, wait).await {
            Ok(count @ 1..) => {
                self.state = ReaderState::Open(call);
                Ok(count)
            }
            result => {
                call.finish(result, wait).await.inspect(|_| self.state = ReaderState::Finished)
            }
        }
    }
}

impl io::Read for FileReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.read_chunk(buffer).map_err(to_io_error)
    }
}

/// A file that is being written, from [`Files::create`](crate::Files::create). If it is dropped, the
/// file keeps some or all of what was written.
#[derive(Debug)]
#[must_use = "only `finish` reports whether the file was written"]
pub struct FileWriter(Option<FileCall>);

impl FileWriter {
    pub(super) fn new(call: FileCall) -> Self {
        Self(Some(call))
    }

    /// Writes all of `bytes`. An error may be reported only by a later call.
    pub fn write_chunk(&mut self, bytes: &[u8]) -> Result<()> {
        block_on(self.send_chunk(bytes, Wait::Block))
    }

    /// Closes the file, and fails if a write failed or the file was quarantined.
    pub fn finish(self) -> Result<()> {
        block_on(self.close_file(Wait::Block))
    }

    pub(super) async fn send_chunk(&mut self, bytes: &[u8], wait: Wait<'_>) -> Result<()> {
        let Some(mut call) = self.0.take() else { return reject_failed_stream() };
        if let error @ Err(_) = call.write_chunks(bytes, wait).await {
            return call.finish(error, wait).await;
        }
        self.0 = Some(call);
        Ok(())
    }

    pub(super) async fn close_file(self, wait: Wait<'_>) -> Result<()> {
        let Some(mut call) = self.0 else { return reject_failed_stream() };
        let result = call.close_file(None, wait).await;
        call.finish(result, wait).await
    }
}

impl io::Write for FileWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_chunk(bytes).map(|()| bytes.len()).map_err(to_io_error)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
