//! The directory in which a user's `userns` sessions are found by name.
//!
//! A name has two files. `NAME.sock` is the socket of the session's manager. `NAME.lock` is locked
//! while the session runs, and afterwards contains the reason why it terminated.
//!
//! A sandbox may have been granted this directory, so nothing in it is trusted: both ends of a
//! connection check their peer.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use ravelin_proto::error::{
    Context, ErrorPath, RequestError, SessionError, SetupError, Step, TerminationReason,
};
use ravelin_proto::frame;
use ravelin_proto::limits::MAX_TERMINATED_SESSIONS_PER_CALLER;
use rustix::fs::{self, AtFlags, FlockOperation, Mode, OFlags};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::geteuid;
use serde::{Deserialize, Serialize};

use crate::marker::is_unsandboxed_peer;

const SOCKET_SUFFIX: &str = ".sock";
const LOCK_SUFFIX: &str = ".lock";
const BACKLOG: i32 = 4096;
/// How long to wait for a process that has a name's lock but does not listen.
const LOCK_TIMEOUT: Duration = Duration::from_secs(5);
const LOCK_RETRY_INTERVAL: Duration = Duration::from_millis(2);
const MAX_REASON_BYTES: usize = 16 << 10;
/// How many records beyond the limit accumulate before the oldest are removed.
const PRUNE_BATCH_SIZE: usize = 64;

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct SessionDirectory(#[serde(with = "ravelin_proto::wire_path")] PathBuf);

impl SessionDirectory {
    /// Selects this user's directory. It may not exist yet.
    pub fn locate() -> Self {
        let uid = geteuid().as_raw();
        // `su` and `sudo` can leave another user's directory in the variable, and cron sets none.
        let candidates = std::env::var_os("XDG_RUNTIME_DIR").map(PathBuf::from).into_iter();
        let mut candidates = candidates.chain([format!("/run/user/{uid}").into()]);
        let is_usable = |path: &PathBuf| {
            path.is_absolute()
                && path.metadata().is_ok_and(|metadata| metadata.is_dir() && metadata.uid() == uid)
        };
        Self(match candidates.find(is_usable) {
            Some(runtime_directory) => runtime_directory.join("ravelin"),
            None => format!("/tmp/ravelin-{uid}").into(),
        })
    }

    /// Returns the path of this user's directory, if it is below one of `trees`. Makes no system
    /// call for a tree that cannot contain it.
    pub fn find_below<'a>(trees: impl Iterator<Item = &'a Path>) -> Option<PathBuf> {
        let variable = std::env::var_os("XDG_RUNTIME_DIR").map(PathBuf::from);
        let may_contain = |tree: &&Path| {
            let parents = variable.as_deref().into_iter();
            parents.chain(["/run/user", "/tmp"].map(Path::new)).any(|path| path.starts_with(tree))
                || tree.parent() == Some(Path::new("/run/user"))
        };
        trees.filter(may_contain).find_map(|tree| {
            Some(Self::locate().0).filter(|path| path.starts_with(tree) && path.as_path() != tree)
        })
    }

    /// Fails with `EPERM` unless the directory is this user's alone.
    fn open(&self) -> Result<OwnedFd, Errno> {
        let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let directory = match fs::open(&self.0, flags, Mode::empty()) {
            Err(Errno::NOTDIR | Errno::LOOP | Errno::ACCESS) => return Err(Errno::PERM),
            result => result?,
        };
        let stat = fs::fstat(&directory)?;
        let is_private = stat.st_uid == geteuid().as_raw() && stat.st_mode & 0o077 == 0;
        if is_private { Ok(directory) } else { Err(Errno::PERM) }
    }

    /// Connects to the manager of the session `name`, without blocking. Pass an error to
    /// [`explain_error`](Self::explain_error).
    pub fn connect(&self, name: &str) -> io::Result<UnixStream> {
        let directory = self.open()?;
        let stem = encode_name(name);
        let socket = connect_socket(&directory, &stem).inspect_err(|errno| {
            // Its manager was killed.
            if *errno == Errno::CONNREFUSED
                && let Ok(Some(_lock)) = try_lock(&directory, &stem)
            {
                let _ = fs::unlinkat(&directory, stem.clone() + SOCKET_SUFFIX, AtFlags::empty());
            }
        })?;
        match is_unsandboxed_peer(socket.as_fd()) {
            true => Ok(socket.into()),
            false => Err(Errno::PERM.into()),
        }
    }

    /// Returns the meaning of `cause`, a failure to reach the session `name`.
    pub fn explain_error(&self, name: &str, cause: io::Error) -> RequestError {
        use ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, NotFound};
        match cause.kind() {
            NotFound | ConnectionRefused | ConnectionReset | BrokenPipe => {}
            ErrorKind::PermissionDenied if self.open().is_err() => return self.reject_directory(),
            ErrorKind::PermissionDenied => return SessionError::UntrustedPeer.into(),
            _ => {
                let step = Step::ContactWorker;
                return SetupError { step, path: None, errno: cause.into() }.into();
            }
        }
        RequestError::Session(match self.read_reason(name) {
            Some(reason) => SessionError::Terminated { name: name.into(), reason: reason.into() },
            None => SessionError::NotFound(name.into()),
        })
    }

    fn reject_directory(&self) -> RequestError {
        SessionError::SharedDirectory(ErrorPath::new(&self.0)).into()
    }

    fn read_reason(&self, name: &str) -> Option<TerminationReason> {
        let file = open_lock_file(&self.open().ok()?, &encode_name(name), OFlags::empty()).ok()?;
        let mut bytes = vec![0; MAX_REASON_BYTES];
        let length = file.read_at(&mut bytes, 0).ok()?;
        Some(frame::decode(&bytes[..length]).unwrap_or(TerminationReason::Killed))
    }

    /// Lists the names that have a socket.
    pub fn list_names(&self) -> Vec<String> {
        let stems = self.open().map(|directory| list_stems(&directory, SOCKET_SUFFIX));
        stems.unwrap_or_default().iter().filter_map(|stem| decode_name(stem)).collect()
    }

    /// Takes `name`, and listens on its socket.
    pub(super) fn register(&self, name: &str) -> Result<Registration, RequestError> {
        match fs::mkdir(&self.0, Mode::RWXU) {
            Err(Errno::EXIST) => {}
            result => result.context_path(Step::CreateDirectory, &self.0)?,
        }
        let directory = match self.open() {
            Err(Errno::PERM) => return Err(self.reject_directory()),
            result => result.context_path(Step::OpenPath, &self.0)?,
        };
        let stem = encode_name(name);
        let deadline = Instant::now() + LOCK_TIMEOUT;
        let lock_path = self.0.join(stem.clone() + LOCK_SUFFIX);
        let lock = loop {
            match try_lock(&directory, &stem).context_path(Step::OpenPath, &lock_path)? {
                Some(lock) => break lock,
                None if connect_socket(&directory, &stem).is_ok() || deadline < Instant::now() => {
                    return Err(SessionError::AlreadyExists(name.into()).into());
                }
                None => std::thread::sleep(LOCK_RETRY_INTERVAL),
            }
        };
        let socket_path = self.0.join(stem.clone() + SOCKET_SUFFIX);
        lock.set_len(0).context_path(Step::OpenPath, &lock_path)?;
        let (listener, socket_inode) =
            bind_socket(&directory, &stem).context_path(Step::Listen, &socket_path)?;
        Ok(Registration { directory, stem, lock, listener, socket_path, socket_inode })
    }
}

/// A name that this process has taken. Its descriptor is the listening socket.
pub struct Registration {
    directory: OwnedFd,
    stem: String,
    lock: File,
    listener: OwnedFd,
    socket_path: PathBuf,
    socket_inode: (u64, u64),
}

impl Registration {
    /// Whether the socket's path still leads to this process.
    pub fn is_reachable(&self) -> bool {
        fs::lstat(&self.socket_path)
            .is_ok_and(|stat| (stat.st_dev, stat.st_ino) == self.socket_inode)
    }

    /// Releases the name. `reason` is `None` if the session never started.
    pub fn release(self, reason: Option<&TerminationReason>) {
        let remove_file = |suffix| {
            let _ = fs::unlinkat(&self.directory, self.stem.clone() + suffix, AtFlags::empty());
        };
        if let Some(bytes) = reason.and_then(|reason| postcard::to_extend(reason, Vec::new()).ok())
        {
            let _ = self.lock.write_all_at(&bytes, 0);
        }
        if self.is_reachable() {
            remove_file(SOCKET_SUFFIX);
            if reason.is_none() {
                remove_file(LOCK_SUFFIX);
            }
        }
        drop((self.listener, self.lock));
        prune_records(&self.directory);
    }
}

impl AsFd for Registration {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.listener.as_fd()
    }
}

fn create_socket() -> Result<OwnedFd, Errno> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)
}

/// A socket address has at most 107 bytes, so both functions below go through `/proc`.
fn connect_socket(directory: &OwnedFd, stem: &str) -> Result<OwnedFd, Errno> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let file = fs::openat(directory, format!("{stem}{SOCKET_SUFFIX}"), flags, Mode::empty())?;
    let socket = create_socket()?;
    net::connect(&socket, &SocketAddrUnix::new(format!("/proc/self/fd/{}", file.as_raw_fd()))?)?;
    Ok(socket)
}

/// Returns the listener and its file's inode. The rename replaces a stale socket.
fn bind_socket(directory: &OwnedFd, stem: &str) -> Result<(OwnedFd, (u64, u64)), Errno> {
    let temporary_name = format!(".{}", std::process::id());
    let _ = fs::unlinkat(directory, &temporary_name, AtFlags::empty());
    let listener = create_socket()?;
    let address = format!("/proc/self/fd/{}/{temporary_name}", directory.as_raw_fd());
    net::bind(&listener, &SocketAddrUnix::new(address)?)?;
    net::listen(&listener, BACKLOG)?;
    let stat = fs::statat(directory, &temporary_name, AtFlags::SYMLINK_NOFOLLOW)?;
    fs::renameat(directory, &temporary_name, directory, format!("{stem}{SOCKET_SUFFIX}"))?;
    Ok((listener, (stat.st_dev, stat.st_ino)))
}

fn open_lock_file(directory: &OwnedFd, stem: &str, flags: OFlags) -> Result<File, Errno> {
    let flags = flags | OFlags::RDWR | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let mode = Mode::RUSR | Mode::WUSR;
    fs::openat(directory, format!("{stem}{LOCK_SUFFIX}"), flags, mode).map(File::from)
}

/// Returns `None` if another process has the lock, or has just removed its file.
fn try_lock(directory: &OwnedFd, stem: &str) -> Result<Option<File>, Errno> {
    let file = open_lock_file(directory, stem, OFlags::CREATE)?;
    match fs::flock(&file, FlockOperation::NonBlockingLockExclusive) {
        Err(Errno::WOULDBLOCK) => return Ok(None),
        result => result?,
    }
    match fs::fstat(&file)?.st_nlink {
        0 => Ok(None),
        1 => Ok(Some(file)),
        // Writing to it would change another file.
        _ => Err(Errno::MLINK),
    }
}

fn list_stems(directory: &OwnedFd, suffix: &str) -> BTreeSet<String> {
    let entries = fs::Dir::read_from(directory).into_iter().flatten().map_while(Result::ok);
    entries
        .filter_map(|entry| Some(entry.file_name().to_str().ok()?.strip_suffix(suffix)?.into()))
        .collect()
}

/// Removes the oldest lock files of terminated sessions.
fn prune_records(directory: &OwnedFd) {
    const THRESHOLD: usize = MAX_TERMINATED_SESSIONS_PER_CALLER + PRUNE_BATCH_SIZE;
    let stems = list_stems(directory, LOCK_SUFFIX);
    if stems.len() < THRESHOLD {
        return;
    }
    let running = list_stems(directory, SOCKET_SUFFIX);
    let mut terminated = Vec::from_iter(stems.difference(&running));
    if terminated.len() < THRESHOLD {
        return;
    }
    terminated.sort_by_cached_key(|stem| {
        let stat = fs::statat(directory, format!("{stem}{LOCK_SUFFIX}"), AtFlags::SYMLINK_NOFOLLOW);
        std::cmp::Reverse(stat.ok().map(|stat| (stat.st_mtime, stat.st_mtime_nsec)))
    });
    for stem in &terminated[MAX_TERMINATED_SESSIONS_PER_CALLER..] {
        if let Ok(Some(_lock)) = try_lock(directory, stem) {
            let _ = fs::unlinkat(directory, format!("{stem}{LOCK_SUFFIX}"), AtFlags::empty());
        }
    }
}

/// Percent-encodes `name` as one path component with no dot.
fn encode_name(name: &str) -> String {
    let encode_byte = |byte: u8| match byte.is_ascii_alphanumeric() || b"-_".contains(&byte) {
        true => char::from(byte).to_string(),
        false => format!("%{byte:02x}"),
    };
    name.bytes().map(encode_byte).collect()
}

fn decode_name(stem: &str) -> Option<String> {
    let mut pieces = stem.split('%');
    let mut bytes = Vec::from(pieces.next()?);
    for piece in pieces {
        let (digits, rest) = piece.split_at_checked(2)?;
        bytes.push(u8::from_str_radix(digits, 16).ok()?);
        bytes.extend(rest.bytes());
    }
    String::from_utf8(bytes).ok()
}
