//! Threads and processes that keep a supervisor busy.

use std::ffi::CString;
use std::fs::File;
use std::sync::Barrier;
use std::time::{Duration, Instant};
use std::{process, thread};

use libc::{SYS_execve, SYS_exit};

use crate::{invoke_syscall, number_arg};

/// Calls execve. With `has_invalid_argv`, the call fails, but only after the broker has checked it.
fn execute(program: &str, has_invalid_argv: bool) {
    let program = CString::new(program).unwrap();
    let argv = [program.as_ptr(), std::ptr::null()];
    let argv = if has_invalid_argv { 1 } else { argv.as_ptr() as i64 };
    let _ = invoke_syscall(SYS_execve, &[number_arg(program.as_ptr() as i64), number_arg(argv)]);
}

pub fn exec_concurrently(program: &str) {
    let barrier = Barrier::new(16);
    let start = |fails_first| {
        barrier.wait();
        execute(program, fails_first);
        execute(program, false);
        process::exit(1);
    };
    thread::scope(|scope| (0..16).for_each(|n| drop(scope.spawn(move || start(n % 2 == 0)))));
}

pub fn exec_after_failure(pipe: &str) {
    thread::spawn(|| {
        thread::sleep(Duration::from_millis(2));
        execute("/bin/true", false);
        process::exit(1);
    });
    execute("/bin/true", true);
    if !pipe.is_empty() {
        let _ = File::open(pipe);
    }
    let _ = invoke_syscall(SYS_exit, &[]);
}

pub fn create_orphans(parent_count: u32) {
    let start = Instant::now();
    // SAFETY: this process has one thread, and no pointers are passed.
    unsafe {
        libc::signal(libc::SIGCHLD, libc::SIG_IGN);
        let _parent = (1..parent_count).find(|_| libc::fork() == 0);
        while start.elapsed() < Duration::from_secs(90) {
            if libc::fork() == 0 {
                libc::fork();
                libc::_exit(0);
            }
        }
    }
}

pub fn fork_continuously() {
    let start = Instant::now();
    // SAFETY: this process has one thread, and no pointers are passed.
    unsafe {
        libc::signal(libc::SIGTERM, libc::SIG_IGN);
        while start.elapsed() < Duration::from_secs(90) {
            if libc::fork() == 0 {
                libc::setsid();
            }
        }
    }
}
