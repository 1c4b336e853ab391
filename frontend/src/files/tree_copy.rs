//! What copying into a session and out of it have in common. Both block.

use std::io;
use std::path::Path;

use ravelin_proto::files::MAX_CHUNK_BYTES;

use super::call::FileCall;
use super::{FileError, FileErrorKind};
use crate::wait::{Wait, block_on};
use crate::{Error, Result};

/// Bounds the stack and the open descriptors.
const MAX_DEPTH: usize = 256;
/// Set-id and sticky bits are not copied.
pub const COPIED_MODE_BITS: u32 = 0o777;

#[derive(Clone, Copy)]
pub enum Direction {
    In,
    Out,
}

pub struct TreeCopy {
    pub call: FileCall,
    pub buffer: Vec<u8>,
    /// The device and inode numbers of the destination, once it is known to be a directory. A
    /// grant can make it part of the source.
    pub destination_id: Option<(u64, u64)>,
    depth: usize,
    first_skipped: Option<FileError>,
}

/// Returns a function that converts an error of the host's file `path`.
pub fn convert_host_error<E: Into<io::Error>>(path: &Path) -> impl Fn(E) -> Error {
    move |error| {
        FileError::from_errno(path, error.into().raw_os_error().unwrap_or(libc::EINVAL)).into()
    }
}

impl TreeCopy {
    /// Copies between `host_path` and the session's `path`, and finishes `call`.
    pub fn run(call: FileCall, direction: Direction, host_path: &Path, path: &Path) -> Result<()> {
        let buffer = vec![0; MAX_CHUNK_BYTES];
        let mut copy = Self { call, buffer, destination_id: None, depth: 0, first_skipped: None };
        let result = match direction {
            Direction::In => copy.copy_in(host_path, path),
            Direction::Out => copy.copy_out(path, host_path),
        };
        let result = result.and(copy.first_skipped.map_or(Ok(()), |error| Err(error.into())));
        block_on(copy.call.finish(result, Wait::Block))
    }

    /// Returns `None` if `result`, of opening or creating one entry, means that it must be skipped.
    pub fn skip_if_inaccessible<T>(&mut self, result: Result<T>) -> Result<Option<T>> {
        use FileErrorKind::{Denied, NotARegularFile, NotFound};
        match result {
            Err(Error::File(error))
                if matches!(error.kind, Denied | NotARegularFile | NotFound) =>
            {
                self.first_skipped.get_or_insert(error);
                Ok(None)
            }
            result => result.map(Some),
        }
    }

    pub fn skip_special_file(&mut self, path: &Path) {
        let error = FileError::from_kind(path, FileErrorKind::NotARegularFile);
        self.first_skipped.get_or_insert(error);
    }

    /// Calls `copy_entries` for the source directory `path`, whose device and inode numbers are `id`.
    pub fn enter_directory(
        &mut self,
        path: &Path,
        id: (u64, u64),
        copy_entries: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        if self.depth == MAX_DEPTH {
            return Err(Error::Invalid(format!(
                "{path:?} is more than {MAX_DEPTH} directories deep"
            )));
        }
        if self.destination_id == Some(id) {
            return Err(Error::Invalid(format!(
                "cannot copy a directory into itself, at {path:?}"
            )));
        }
        self.depth += 1;
        let result = copy_entries(self);
        self.depth -= 1;
        result
    }
}
