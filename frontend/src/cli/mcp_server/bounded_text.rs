//! Keeps the start and the end of a long output, which are the most useful to a model.

use std::collections::VecDeque;
use std::{fmt, io};

pub struct BoundedText {
    head: Vec<u8>,
    tail: VecDeque<u8>,
    /// The capacity of each of those.
    half_bytes: usize,
    omitted_bytes: u64,
}

impl BoundedText {
    pub fn new(max_bytes: usize) -> Self {
        Self {
            head: Vec::new(),
            tail: VecDeque::new(),
            half_bytes: max_bytes / 2,
            omitted_bytes: 0,
        }
    }

    pub fn append(&mut self, bytes: &[u8]) {
        let (head, rest) = bytes.split_at(bytes.len().min(self.half_bytes - self.head.len()));
        self.head.extend_from_slice(head);
        self.tail.extend(rest);
        let excess = self.tail.len().saturating_sub(self.half_bytes);
        self.tail.drain(..excess);
        self.omitted_bytes += excess as u64;
    }
}

impl io::Write for BoundedText {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.append(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl fmt::Display for BoundedText {
    /// Ends with a newline, unless it is empty.
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let mut bytes = self.head.clone();
        if self.omitted_bytes > 0 {
            bytes.extend(format!("\n[{} bytes omitted]\n", self.omitted_bytes).bytes());
        }
        bytes.extend(&self.tail);
        if bytes.last().is_some_and(|byte| *byte != b'\n') {
            bytes.push(b'\n');
        }
        formatter.write_str(&String::from_utf8_lossy(&bytes))
    }
}
