//! Invokes, from inside a sandbox, system calls that a shell cannot.
//!
//! ```text
//! probe call NUMBER ARG...           one call, with numbers and strings; prints 0 or its errno
//! probe forbid NUMBER,... COMMAND    runs a command for which these calls fail, as in a container
//! probe ia32                         getpid by the 32-bit entry; prints 0 or its errno
//! probe race OP ALLOWED DENIED       calls on a path that a second thread keeps changing
//! probe execs PROGRAM                sixteen threads start it at once, half after a failure
//! probe exec-after-failure PIPE      one thread's exec fails, it opens PIPE or exits, and another's follows
//! probe orphans COUNT                COUNT processes create orphans as fast as they can
//! probe forks                        every process forks for as long as it can
//! probe files SEED ROUNDS            random file calls, each printed with its result
//! ```
//!
//! As a handler of `binfmt_misc`, it prints the program that the kernel passes to it.

#![allow(unsafe_code)]

mod files;
mod load;
mod race;

use std::ffi::CString;
use std::os::fd::FromRawFd;
use std::os::unix::process::CommandExt;
use std::{env, fmt, fs, io, process};

#[derive(Clone)]
enum Arg {
    Number(i64),
    String(CString),
}

impl fmt::Debug for Arg {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Number(number @ 64..) => write!(f, "0o{number:o}"),
            Self::Number(number) => number.fmt(f),
            Self::String(string) => string.fmt(f),
        }
    }
}

fn number_arg(number: impl Into<i64>) -> Arg {
    Arg::Number(number.into())
}

fn string_arg(string: &str) -> Arg {
    Arg::String(CString::new(string).unwrap())
}

fn invoke_syscall(syscall_number: libc::c_long, args: &[Arg]) -> io::Result<i64> {
    let mut raw = [0; 6];
    for (raw, arg) in raw.iter_mut().zip(args) {
        *raw = match arg {
            Arg::Number(number) => *number,
            Arg::String(string) => string.as_ptr() as i64,
        };
    }
    // SAFETY: the tests name no call that writes to this process's memory.
    match unsafe { libc::syscall(syscall_number, raw[0], raw[1], raw[2], raw[3], raw[4], raw[5]) } {
        -1 => Err(io::Error::last_os_error()),
        result => Ok(result),
    }
}

fn block_syscall(syscall_number: u32) {
    use libc::*;
    let instruction = |code: u32, jf, k| sock_filter { code: code as u16, jt: 0, jf, k };
    let mut instructions = [
        instruction(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        instruction(BPF_JMP | BPF_JEQ, 1, syscall_number),
        instruction(BPF_RET, 0, SECCOMP_RET_ERRNO | EPERM as u32),
        instruction(BPF_RET, 0, SECCOMP_RET_ALLOW),
    ];
    let program = sock_fprog { len: instructions.len() as u16, filter: instructions.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    // SAFETY: the kernel only reads the program.
    assert_eq!(unsafe { syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, &program) }, 0);
}

#[cfg(target_arch = "x86_64")]
fn ia32_getpid() -> i32 {
    let mut result = 20;
    // SAFETY: getpid takes nothing, and this entry changes only the registers named.
    unsafe {
        std::arch::asm!("int 0x80", inout("eax") result, out("r8") _, out("r9") _, out("r10") _, out("r11") _);
    }
    result
}

fn main() {
    // SAFETY: no pointers.
    if let program @ 1.. = unsafe { libc::getauxval(libc::AT_EXECFD) } {
        // SAFETY: the kernel opened it for this process.
        let mut program = unsafe { fs::File::from_raw_fd(program as i32) };
        return drop(io::copy(&mut program, &mut io::stdout()));
    }
    let arguments: Vec<_> = env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["call", syscall_number, ref args @ ..] => {
            let args: Vec<_> = args
                .iter()
                .map(|arg| arg.parse().map_or_else(|_| string_arg(arg), Arg::Number))
                .collect();
            let error = invoke_syscall(syscall_number.parse().unwrap(), &args).err();
            println!("{}", error.and_then(|error| error.raw_os_error()).unwrap_or(0));
        }
        #[cfg(target_arch = "x86_64")]
        ["ia32"] => println!("{}", -ia32_getpid().min(0)),
        ["forbid", syscall_numbers, program, ref args @ ..] => {
            syscall_numbers
                .split(',')
                .for_each(|syscall_number| block_syscall(syscall_number.parse().unwrap()));
            panic!("{}", process::Command::new(program).args(args).exec());
        }
        ["race", operation, allowed, denied] => race::run(operation, allowed, denied),
        ["execs", program] => load::exec_concurrently(program),
        ["exec-after-failure", pipe] => load::exec_after_failure(pipe),
        ["forks"] => load::fork_continuously(),
        ["orphans", parent_count] => load::create_orphans(parent_count.parse().unwrap()),
        ["files", seed, rounds] => files::run(seed.parse().unwrap(), rounds.parse().unwrap()),
        _ => panic!("unknown arguments: {arguments:?}"),
    }
}
