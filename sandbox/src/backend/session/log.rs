//! The newest output of a detached command, in a ring buffer.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use ravelin_proto::session::LogChunk;
use rustix::fs::{MemfdFlags, memfd_create};

/// A reply of this size fits in a socket's buffer, so a stopped client does not block the init.
const MAX_CHUNK_BYTES: u64 = 64 << 10;

pub struct Log {
    /// The bytes are not on the heap, because the init forks for every command.
    file: File,
    capacity: u64,
    /// How many bytes have ever been appended.
    end_offset: u64,
}

impl Log {
    /// `capacity` is above 0.
    pub fn new(capacity: usize) -> io::Result<Self> {
        let file = memfd_create("ravelin-log", MemfdFlags::CLOEXEC)?.into();
        Ok(Self { file, capacity: capacity as u64, end_offset: 0 })
    }

    pub fn append(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let position = self.end_offset % self.capacity;
            let (head, rest) = bytes.split_at(bytes.len().min((self.capacity - position) as usize));
            self.file.write_all_at(head, position)?;
            self.end_offset += head.len() as u64;
            bytes = rest;
        }
        Ok(())
    }

    /// Reads from `offset`, or from the oldest byte that is left.
    pub fn read_chunk(&self, offset: u64, has_exited: bool) -> io::Result<LogChunk> {
        let start = offset.clamp(self.end_offset.saturating_sub(self.capacity), self.end_offset);
        let length = (self.end_offset - start).min(MAX_CHUNK_BYTES);
        let position = start % self.capacity;
        let mut bytes = vec![0; length as usize];
        let (head, wrapped) = bytes.split_at_mut(length.min(self.capacity - position) as usize);
        self.file.read_exact_at(head, position)?;
        self.file.read_exact_at(wrapped, 0)?;
        Ok(LogChunk {
            bytes,
            dropped_bytes: start.saturating_sub(offset),
            next_offset: start + length,
            end_offset: self.end_offset,
            is_complete: has_exited && start + length == self.end_offset,
        })
    }

    pub fn get_end_offset(&self) -> u64 {
        self.end_offset
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_offset_reads_what_is_left_of_the_appended_bytes() {
        let mut log = Log::new(7).unwrap();
        let mut expected = Vec::new();
        for length in [0, 3, 4, 1, 20, 6, 7] {
            let bytes = Vec::from_iter((0..length).map(|index| (expected.len() + index) as u8));
            log.append(&bytes).unwrap();
            expected.extend(bytes);
            for offset in 0..=expected.len() {
                let chunk = log.read_chunk(offset as u64, true).unwrap();
                let start = offset.max(expected.len().saturating_sub(7));
                assert_eq!(chunk.bytes, expected[start..]);
                assert_eq!(chunk.dropped_bytes as usize, start - offset);
                assert!(chunk.is_complete);
            }
        }
    }
}
