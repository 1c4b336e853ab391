//! Reads the `/proc` files of a process or thread.

use std::fmt::Display;

use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, Result};

/// Reads `/proc/{process}/{file_name}`. Fails with `ESRCH` if it cannot be opened.
pub fn read_file(process: impl Display, file_name: &str) -> Result<Vec<u8>> {
    let path = format!("/proc/{process}/{file_name}");
    let file = rustix::fs::open(path, OFlags::CLOEXEC, Mode::empty()).map_err(|_| Errno::SRCH)?;
    let mut contents = Vec::with_capacity(4096);
    while rustix::io::read(&file, rustix::buffer::spare_capacity(&mut contents))? > 0 {
        contents.reserve(2048);
    }
    Ok(contents)
}

/// The contents of a thread's `status` file.
pub struct Status(Vec<u8>);

impl Status {
    pub fn read(thread_id: i32) -> Result<Self> {
        read_file(thread_id, "status").map(Self)
    }

    /// Reads the `fdinfo` file of the descriptor `fd`, which has the same format.
    pub fn read_fdinfo(thread_id: i32, fd: i32) -> Result<Self> {
        read_file(thread_id, &format!("fdinfo/{fd}")).map(Self)
    }

    pub fn get_process_id(&self) -> Result<i32> {
        self.get_number("Tgid", 10).map(|id| id as i32)
    }

    /// Parses the field `key` as an integer in `radix`.
    pub fn get_number(&self, key: &str, radix: u32) -> Result<u64> {
        let mut lines = self.0.split(|byte| *byte == b'\n');
        let value = lines.find_map(|line| line.strip_prefix(key.as_bytes())?.strip_prefix(b":\t"));
        value
            .and_then(|value| u64::from_str_radix(str::from_utf8(value).ok()?, radix).ok())
            .ok_or(Errno::SRCH)
    }
}

/// The first fields of a `stat` file.
pub struct Stat {
    /// The state letter, as `ps` shows it.
    pub state: char,
    pub parent_id: i32,
    pub group_id: i32,
    /// The device number of the controlling terminal, or 0.
    pub terminal_device: u64,
}

impl Stat {
    pub fn read(process: impl Display) -> Result<Self> {
        let contents = read_file(process, "stat")?;
        // The command name, which precedes these fields, may contain any byte.
        let fields = String::from_utf8_lossy(
            contents.rsplit(|byte| *byte == b')').next().unwrap_or_default(),
        );
        let parse_field = |index| {
            let field = fields.split_whitespace().nth(index);
            field.and_then(|field| field.parse::<i32>().ok()).ok_or(Errno::SRCH)
        };
        Ok(Self {
            state: fields.trim_start().chars().next().ok_or(Errno::SRCH)?,
            parent_id: parse_field(1)?,
            group_id: parse_field(2)?,
            terminal_device: u64::from(parse_field(4)? as u32),
        })
    }
}

/// Lists every thread in the process of `thread_id`, as paths relative to `/proc`.
pub fn list_threads(thread_id: i32) -> impl Iterator<Item = String> {
    let entries =
        std::fs::read_dir(format!("/proc/{thread_id}/task")).into_iter().flatten().flatten();
    entries.map(move |entry| format!("{thread_id}/task/{}", entry.file_name().display()))
}
