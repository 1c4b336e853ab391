//! The record of what commands did to protected paths. It is a file in memory, because in a session
//! one process writes it and others read it.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use ravelin_proto::denial::Denial;
use rustix::fs::{MemfdFlags, OFlags, fcntl_setfl, fstat, memfd_create};
use rustix::io::{Errno, Result};
use serde::{Deserialize, Serialize};

#[derive(Deserialize, Serialize)]
pub enum Event {
    Denied(Denial),
    /// A command changed this path, or staged a change to it.
    Changed(#[serde(with = "ravelin_proto::wire_path")] PathBuf),
    /// A command removed this script, which had these contents and this mode.
    Removed(#[serde(with = "ravelin_proto::wire_path")] PathBuf, Vec<u8>, u32),
}

pub struct EventLog(File);

impl EventLog {
    pub fn new() -> Result<Self> {
        let file = memfd_create(c"events", MemfdFlags::CLOEXEC)?;
        fcntl_setfl(&file, OFlags::APPEND)?;
        Ok(Self(file.into()))
    }

    pub fn append(&self, event: &Event) -> Result<()> {
        let bytes = postcard::to_stdvec(event).map_err(|_| Errno::INVAL)?;
        if rustix::io::write(&self.0, &bytes)? == bytes.len() { Ok(()) } else { Err(Errno::NOSPC) }
    }

    /// Returns the offset of the next event.
    pub fn get_end_offset(&self) -> u64 {
        fstat(&self.0).map_or(0, |stat| stat.st_size as u64)
    }

    /// Returns the events from `offset` on.
    pub fn read_events(&self, offset: u64) -> Vec<Event> {
        let mut bytes = vec![0; self.get_end_offset().saturating_sub(offset) as usize];
        let mut remainder = self.0.read_exact_at(&mut bytes, offset).map_or(&[][..], |()| &bytes);
        let take_event = || {
            let (event, rest) = postcard::take_from_bytes(remainder).ok()?;
            remainder = rest;
            Some(event)
        };
        std::iter::from_fn(take_event).collect()
    }
}

impl AsFd for EventLog {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
