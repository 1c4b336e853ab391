//! One thread repeats a system call while another changes the path that its argument points to.

use std::collections::BTreeSet;
use std::ffi::CString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::process::{self, Child, Command};
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::time::Duration;
use std::{env, thread};

use libc::*;
use rustix::net::{AddressFamily, SocketType};

use crate::{invoke_syscall, number_arg, string_arg};

/// A `sockaddr_un`, whose path also serves the calls that take only a path.
static ADDRESS: [AtomicU8; 110] = [const { AtomicU8::new(0) }; 110];

fn write_address(offset: usize, bytes: &[u8]) {
    ADDRESS[offset..].iter().zip(bytes).for_each(|(cell, byte)| cell.store(*byte, Relaxed));
}

/// Prints any data that it reads, then the numbers of successful and failed calls. An `operation`
/// that starts with `try-` does not wait for a success.
pub fn run(operation: &str, allowed: &str, denied: &str) {
    if operation == "run" || operation == "watch-cmdline" {
        // A process can exec only once, so each attempt needs a new process.
        let mut once = Command::new(env::current_exe().unwrap());
        once.args(["race", "run-once", allowed, denied]);
        return count_results(100, || {
            let mut child = once.spawn().unwrap();
            if operation == "watch-cmdline" {
                watch_command_line(&mut child);
            }
            child.wait().unwrap().success()
        });
    }
    write_address(0, &(AF_UNIX as u16).to_ne_bytes());
    let paths = [allowed, denied].map(|path| format!("{path}\0"));
    thread::spawn(move || {
        for (iteration, path) in paths.iter().cycle().enumerate() {
            write_address(2, path.as_bytes());
            // On a busy machine the threads share a CPU. Sleeping makes this one wake up during a
            // call.
            if iteration % 101 == 0 {
                thread::sleep(Duration::from_micros(1));
            }
        }
    });
    while ADDRESS[2].load(Relaxed) == 0 {
        thread::yield_now();
    }
    if operation == "run-once" {
        // The denied path is also an argument, so the broker cannot detect the race from its
        // presence.
        let denied = CString::new(denied).unwrap();
        let argv = [c"raced".as_ptr(), c"--no".as_ptr(), denied.as_ptr(), std::ptr::null()];
        let _ = invoke_syscall(
            SYS_execve,
            &[number_arg(ADDRESS[2].as_ptr() as i64), number_arg(argv.as_ptr() as i64)],
        );
        process::exit(1);
    }
    if let Some(operation) = operation.strip_prefix("try-") {
        return (0..2000).for_each(|_| drop(attempt(operation, allowed)));
    }
    count_results(1000, || attempt(operation, allowed).is_ok());
}

/// Prints each command line of `child` until it exits, as read through both an early and a fresh
/// descriptor.
fn watch_command_line(child: &mut Child) {
    let path = format!("/proc/{}/cmdline", child.id());
    let mut seen = BTreeSet::new();
    let early = File::open(&path).unwrap();
    while child.try_wait().unwrap().is_none() {
        for file in [&early].into_iter().chain(&File::open(&path)) {
            let mut command_line = [0; 256];
            let length = file.read_at(&mut command_line, 0).unwrap_or(0);
            seen.insert(String::from_utf8_lossy(&command_line[..length]).into_owned());
        }
    }
    seen.iter()
        .filter(|command_line| !command_line.contains("raced"))
        .for_each(|command_line| println!("{command_line:?}"));
}

/// Continues past `rounds` until both a success and a failure have occurred.
fn count_results(rounds: u32, mut attempt: impl FnMut() -> bool) {
    let mut counts = [0; 2];
    while counts[0] + counts[1] < rounds * if counts.contains(&0) { 100 } else { 1 } {
        counts[usize::from(!attempt())] += 1;
    }
    println!("{} {}", counts[0], counts[1]);
}

fn attempt(operation: &str, allowed: &str) -> io::Result<()> {
    let cwd_fd = || number_arg(AT_FDCWD);
    let path = || number_arg(ADDRESS[2].as_ptr() as i64);
    let open = |flags: i32| {
        let fd =
            invoke_syscall(SYS_openat, &[cwd_fd(), path(), number_arg(flags), number_arg(0o644)])?;
        // SAFETY: the descriptor is new.
        Ok::<_, io::Error>(unsafe { File::from_raw_fd(fd as i32) })
    };
    let print_lines = |content: String| content.lines().for_each(|line| println!("{line}"));
    match operation {
        "read" => print_lines(io::read_to_string(open(O_RDONLY)?)?),
        "write" => open(O_WRONLY | O_CREAT)?.write_all(b"raced")?,
        "truncate" => drop(invoke_syscall(SYS_truncate, &[path(), number_arg(0)])?),
        "link" | "move" => {
            let syscall_number = if operation == "link" { SYS_linkat } else { SYS_renameat2 };
            invoke_syscall(syscall_number, &[cwd_fd(), path(), cwd_fd(), string_arg("taken")])?;
            print_lines(fs::read_to_string("taken")?);
            fs::remove_file("taken")?;
            fs::write(allowed, "")?;
        }
        "remove" => {
            invoke_syscall(SYS_unlinkat, &[cwd_fd(), path()])?;
            fs::write(allowed, "")?;
        }
        "bind" => {
            let (socket, _) = UnixStream::pair()?;
            let address = number_arg(ADDRESS.as_ptr() as i64);
            invoke_syscall(SYS_bind, &[number_arg(socket.as_raw_fd()), address, number_arg(110)])?;
            fs::remove_file(allowed)?;
        }
        "connect" | "send" => {
            let address = number_arg(ADDRESS.as_ptr() as i64);
            let length = number_arg(110);
            let socket = rustix::net::socket(AddressFamily::UNIX, SocketType::DGRAM, None)?;
            let fd = number_arg(socket.as_raw_fd());
            let payload = string_arg("raced");
            let flags = number_arg(MSG_DONTWAIT);
            let sent = if operation == "connect" {
                invoke_syscall(SYS_connect, &[fd.clone(), address, length])?;
                invoke_syscall(SYS_sendto, &[fd, payload, number_arg(5), flags])
            } else {
                invoke_syscall(SYS_sendto, &[fd, payload, number_arg(5), flags, address, length])
            };
            // Nothing empties the receiver's queue.
            sent.or_else(
                |error| if error.raw_os_error() == Some(EAGAIN) { Ok(0) } else { Err(error) },
            )?;
        }
        _ => panic!("unknown race operation: {operation}"),
    }
    Ok(())
}
