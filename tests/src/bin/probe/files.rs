//! Random file system calls on a few paths. A seed produces the same calls as long as the results
//! match, so two transcripts first differ at the call with the wrong result.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use fastrand::Rng;
use libc::*;

use crate::{Arg, invoke_syscall, number_arg, string_arg};

const CALLS_PER_ROUND: usize = 120;
/// Deep enough that `..` stays inside the directory that the probe started in.
const NESTED_PATH: &str = "1/2/3/4/5/6/7/8";
/// A timestamp that a file has only if a call set it.
static OLD_TIMESTAMPS: [i64; 4] = [1000, 0, 1000, 0];

struct Round {
    random: Rng,
    root: PathBuf,
    open: Vec<OwnedFd>,
    listeners: Vec<UnixListener>,
}

pub fn run(seed: u64, rounds: u64) {
    let start = env::current_dir().unwrap();
    // Descriptor numbers appear in the transcript, and a sandboxed run inherits only 0 to 2.
    invoke_syscall(SYS_close_range, &[number_arg(3), number_arg(u32::MAX)]).unwrap();
    for seed in seed..seed + rounds {
        println!("seed {seed}");
        invoke_syscall(SYS_umask, &[number_arg(0o22)]).unwrap();
        let root = start.join(seed.to_string()).join(NESTED_PATH);
        fs::create_dir_all(root.join("d/d")).unwrap();
        env::set_current_dir(&root).unwrap();
        fs::write("a", "content").unwrap();
        let mut round =
            Round { random: Rng::with_seed(seed), root, open: Vec::new(), listeners: Vec::new() };
        (0..CALLS_PER_ROUND).for_each(|_| round.invoke_random_syscall());
        round.print_tree(&start.join(seed.to_string()));
    }
}

/// Returns the system call's return value, or its negated errno.
fn encode_result(result: &io::Result<i64>) -> i64 {
    result
        .as_ref()
        .map_or_else(|error| -i64::from(error.raw_os_error().unwrap_or(EINVAL)), |value| *value)
}

fn describe_file(file: &fs::Metadata) -> String {
    let size = if file.is_file() { file.size() } else { 0 };
    let has_old_mtime = file.mtime() == OLD_TIMESTAMPS[2];
    format!("mode {:o}, {size} bytes, {} links, aged {has_old_mtime}", file.mode(), file.nlink())
}

impl Round {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())]
    }

    /// Sets each flag in `odds` with probability 1/n, where n is the number paired with it.
    fn pick_flags(&mut self, odds: &[(i32, u32)]) -> i32 {
        odds.iter()
            .filter(|(_, odds)| self.random.u32(..odds) == 0)
            .fold(0, |all, flag| all | flag.0)
    }

    fn pick_descriptor(&mut self) -> i32 {
        self.random.choice(&self.open).map_or(99, AsRawFd::as_raw_fd)
    }

    fn pick_dirfd(&mut self) -> Arg {
        number_arg(if self.random.u8(..5) == 0 { self.pick_descriptor() } else { AT_FDCWD })
    }

    fn generate_path(&mut self) -> String {
        let start = match self.random.u8(..60) {
            0 => return "n".repeat(self.pick(&[255, 256, 4096])),
            1..=5 => {
                let directory = self.pick(&["/proc/self/fd", "/dev/fd", "/proc/thread-self/fd"]);
                let rest = self.pick(&["/a", "/b", "/d/a", "/../a"]);
                return format!("{directory}/{}{rest}", self.pick_descriptor());
            }
            6 => "/proc/self/cwd/".into(),
            7..=10 => format!("{}/", self.root.display()),
            _ => String::new(),
        };
        let mut components = Vec::new();
        for _ in 0..self.pick(&[0, 0, 0, 0, 1, 1, 2]) {
            components.push(self.pick(&["d", "d", "d", "d/", "d/..", ".", "a", "b", "c"]));
        }
        components
            .push(self.pick(&["a", "a", "a", "b", "b", "b", "c", "c", "c", "d", "d", ".", ".."]));
        let end = if self.random.u8(..8) == 0 { self.pick(&["/", "/", "//", "/."]) } else { "" };
        format!("{start}{}{end}", components.join("/"))
    }

    fn pick_path(&mut self) -> Arg {
        string_arg(&self.generate_path())
    }

    /// For calls that follow a final symlink: sometimes replaces `path` with a `/dev/fd` path.
    fn pick_target(&mut self, path: Arg) -> Arg {
        if self.random.u8(..8) == 0 {
            string_arg(&format!("/dev/fd/{}", self.pick_descriptor()))
        } else {
            path
        }
    }

    /// Every mode lets the owner search a directory, because the broker resolves paths from the
    /// root.
    fn pick_mode(&mut self) -> Arg {
        number_arg(self.pick(&[0o777, 0o777, 0o755, 0o755, 0o700, 0o555, 0o300, 0o1777]))
    }

    fn print(&self, line: String) {
        let start = self.root.ancestors().nth(NESTED_PATH.split('/').count() + 1).unwrap();
        println!(
            "{}",
            line.replace(start.to_str().unwrap(), "TOP").replace(&"n".repeat(255), "LONG")
        );
    }

    fn invoke_and_print(
        &self,
        name: &str,
        syscall_number: c_long,
        args: &[Arg],
    ) -> io::Result<i64> {
        let result = invoke_syscall(syscall_number, args);
        let return_value = encode_result(&result);
        let shown = args.iter().filter(|arg| !matches!(arg, Arg::Number(0x1000_0000..)));
        self.print(format!("{name} {:?} = {return_value}", shown.collect::<Vec<_>>()));
        result
    }

    fn invoke_random_syscall(&mut self) {
        let dirfd = self.pick_dirfd();
        let path = self.pick_path();
        let follow = number_arg(self.pick_flags(&[(AT_SYMLINK_NOFOLLOW, 3), (AT_EMPTY_PATH, 4)]));
        let (name, syscall_number, args) = match self.random.u8(..40) {
            0..=11 => return self.open(dirfd, path),
            12 => return self.use_socket(),
            13..=15 => ("mkdirat", SYS_mkdirat, vec![dirfd, path, self.pick_mode()]),
            16 => {
                let file_type = self.pick(&[S_IFIFO, S_IFIFO, S_IFREG, 0, S_IFSOCK]);
                ("mknodat", SYS_mknodat, vec![dirfd, path, number_arg(file_type | 0o666)])
            }
            17..=20 => {
                let flags = self.pick_flags(&[(AT_REMOVEDIR, 3)]);
                ("unlinkat", SYS_unlinkat, vec![dirfd, path, number_arg(flags)])
            }
            21..=24 => {
                let flags = number_arg(self.pick(&[0, 0, 0, 0, 1, 1, 2, 2]));
                (
                    "renameat2",
                    SYS_renameat2,
                    vec![dirfd, path, self.pick_dirfd(), self.pick_path(), flags],
                )
            }
            25..=27 => {
                let flags = number_arg(self.pick_flags(&[(AT_SYMLINK_FOLLOW, 2)]));
                (
                    "linkat",
                    SYS_linkat,
                    vec![dirfd, self.pick_target(path), self.pick_dirfd(), self.pick_path(), flags],
                )
            }
            28..=31 => ("symlinkat", SYS_symlinkat, vec![self.pick_path(), dirfd, path]),
            32 => (
                "truncate",
                SYS_truncate,
                vec![self.pick_target(path), number_arg(self.pick(&[0, 3, 9]))],
            ),
            33 => ("fchmodat", SYS_fchmodat, vec![dirfd, self.pick_target(path), self.pick_mode()]),
            34 => (
                "fchownat",
                SYS_fchownat,
                vec![dirfd, path, number_arg(-1), number_arg(-1), follow],
            ),
            35 => {
                let times = number_arg(OLD_TIMESTAMPS.as_ptr() as i64);
                ("utimensat", SYS_utimensat, vec![dirfd, path, times, follow])
            }
            36 => {
                let (name, syscall_number) = self.pick(&[
                    ("setxattr", SYS_setxattr),
                    ("lsetxattr", SYS_lsetxattr),
                    ("removexattr", SYS_removexattr),
                ]);
                let flags = number_arg(self.pick(&[0, XATTR_CREATE, XATTR_REPLACE]));
                (
                    name,
                    syscall_number,
                    vec![path, string_arg("user.mark"), string_arg("x"), number_arg(1), flags],
                )
            }
            37 => ("umask", SYS_umask, vec![number_arg(self.pick(&[0, 0o22, 0o27, 0o77, 0o277]))]),
            38 => ("fchdir", SYS_fchdir, vec![number_arg(self.pick_descriptor())]),
            _ => self.pick_legacy_syscall(path),
        };
        let _ = self.invoke_and_print(name, syscall_number, &args);
    }

    #[cfg(target_arch = "x86_64")]
    fn pick_legacy_syscall(&mut self, path: Arg) -> (&'static str, c_long, Vec<Arg>) {
        let other = self.pick_path();
        let mode = self.pick_mode();
        let (name, syscall_number, second) = self.pick(&[
            ("mkdir", SYS_mkdir, &mode),
            ("chmod", SYS_chmod, &mode),
            ("rmdir", SYS_rmdir, &mode),
            ("unlink", SYS_unlink, &mode),
            ("rename", SYS_rename, &other),
            ("link", SYS_link, &other),
            ("symlink", SYS_symlink, &other),
        ]);
        (name, syscall_number, vec![path, second.clone()])
    }

    #[cfg(not(target_arch = "x86_64"))]
    fn pick_legacy_syscall(&mut self, path: Arg) -> (&'static str, c_long, Vec<Arg>) {
        (
            "renameat",
            SYS_renameat,
            vec![number_arg(AT_FDCWD), path, self.pick_dirfd(), self.pick_path()],
        )
    }

    fn open(&mut self, dirfd: Arg, path: Arg) {
        let path = self.pick_target(path);
        let mut flags = self.pick(&[O_RDONLY, O_RDONLY, O_WRONLY, O_RDWR]);
        flags |= self.pick_flags(&[
            (O_CREAT, 3),
            (O_EXCL, 6),
            (O_TRUNC, 6),
            (O_APPEND, 6),
            (O_CLOEXEC, 2),
        ]);
        flags |=
            self.pick_flags(&[(O_NOFOLLOW, 6), (O_DIRECTORY, 10), (O_PATH, 10), (O_TMPFILE, 12)]);
        flags |= self.pick_flags(&[(O_NONBLOCK, 4), (O_NOATIME, 20), (O_DSYNC, 40)]);
        if flags & O_DIRECTORY != 0 {
            flags &= !O_CREAT;
        }
        if flags & O_TMPFILE == O_TMPFILE && flags & O_ACCMODE == O_RDONLY {
            flags |= O_RDWR;
        }
        if let (Arg::Number(dirfd), Arg::String(path)) = (&dirfd, &path) {
            let directory = format!("/proc/self/fd/{dirfd}");
            let path = path.to_str().unwrap();
            let directory = if *dirfd == i64::from(AT_FDCWD) { "." } else { &directory };
            if Path::new(directory)
                .join(path)
                .metadata()
                .is_ok_and(|file| file.file_type().is_fifo())
            {
                flags |= O_NONBLOCK;
            }
        }
        let args = [dirfd, path, number_arg(flags), self.pick_mode()];
        let Ok(fd) = self.invoke_and_print("openat", SYS_openat, &args) else { return };
        let fcntl = |command| {
            invoke_syscall(SYS_fcntl, &[number_arg(fd), number_arg(command)]).unwrap() as i32
        };
        let status_flags =
            fcntl(F_GETFL) & (O_ACCMODE | O_APPEND | O_NONBLOCK | O_PATH | O_NOATIME | O_DSYNC);
        // SAFETY: the descriptor is new.
        let mut file = unsafe { fs::File::from_raw_fd(fd as i32) };
        let metadata = file.metadata().unwrap();
        let wrote = metadata.is_file() && io::Write::write(&mut file, b"x").is_ok();
        let fd_flags = fcntl(F_GETFD);
        self.print(format!(
            "  {}, flags {status_flags:o}, closes {fd_flags}, wrote {wrote}",
            describe_file(&metadata)
        ));
        if fs::read_link(format!("/proc/self/fd/{fd}")).unwrap().starts_with(&self.root) {
            self.open.push(file.into());
        }
        if self.open.len() > 4 {
            self.open.remove(self.random.usize(..5));
        }
    }

    fn use_socket(&mut self) {
        let name = self.generate_path();
        let bound = UnixListener::bind(&name).map(|listener| self.listeners.push(listener));
        let connected = UnixStream::connect(&name).map(drop);
        let sent = UnixDatagram::unbound().unwrap().send_to(b"x", &name);
        for (operation, result) in
            [("bind", bound), ("connect", connected), ("send", sent.map(drop))]
        {
            self.print(format!("{operation} {name:?} = {}", encode_result(&result.map(|()| 0))));
        }
    }

    fn print_tree(&self, path: &Path) {
        let metadata = path.symlink_metadata().unwrap();
        self.print(format!("{path:?}: {} {:?}", describe_file(&metadata), path.read_link().ok()));
        if metadata.is_dir() {
            fs::set_permissions(path, fs::Permissions::from_mode(0o700)).unwrap();
            let mut entries: Vec<_> =
                path.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
            entries.sort();
            entries.iter().for_each(|entry| self.print_tree(entry));
        }
    }
}
