//! Records which Unix sockets were bound inside the sandbox, for kernels whose Landlock cannot.
//!
//! Each record is a lock on one byte of a shared file. So every broker of a session sees it, and it
//! is released when its broker exits.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use ravelin_sys::file::{LockOwner, find_byte_lock, lock_byte_shared};
use rustix::fs::{self, AtFlags, MemfdFlags, StatxFlags};
use rustix::io::Result;
use rustix::net::SocketAddrUnix;
use rustix::time::Timespec;

pub struct SocketRegistry {
    lock_file: OwnedFd,
    /// The device of the private directories, which cannot contain a socket of the host's.
    private_device: Option<fs::Dev>,
    /// Whether an abstract name could refer to a socket of the host's.
    pub tracks_abstract_sockets: bool,
}

impl AsFd for SocketRegistry {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.lock_file.as_fd()
    }
}

/// Identifies a socket file. The creation time, which no command can set, distinguishes it from a
/// later file with the same inode number.
#[derive(Hash)]
struct InodeIdentity {
    device: fs::Dev,
    inode: u64,
    created_at: Option<(i64, i64)>,
}

impl InodeIdentity {
    fn read(file: BorrowedFd) -> Result<Self> {
        let stat = fs::statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::INO | StatxFlags::BTIME)?;
        let has_creation_time = stat.stx_mask & StatxFlags::BTIME.bits() != 0;
        Ok(Self {
            device: fs::makedev(stat.stx_dev_major, stat.stx_dev_minor),
            inode: stat.stx_ino,
            created_at: has_creation_time
                .then_some((stat.stx_btime.tv_sec, stat.stx_btime.tv_nsec.into())),
        })
    }
}

fn compute_lock_offset(key: impl Hash) -> i64 {
    let mut hasher = DefaultHasher::new();
    key.hash(&mut hasher);
    (hasher.finish() >> 2) as i64
}

/// Parses the socket type and the inode number from a line of `/proc/net/unix` without its path.
fn parse_table_line(line: &[u8]) -> Option<(u32, u64)> {
    let fields: Vec<_> = str::from_utf8(line).ok()?.split_whitespace().collect();
    let [_, _, _, _, socket_type, _, inode] = fields[..] else { return None };
    Some((u32::from_str_radix(socket_type, 16).ok()?, inode.parse().ok()?))
}

impl SocketRegistry {
    pub fn new(private_device: Option<fs::Dev>, tracks_abstract_sockets: bool) -> Result<Self> {
        let lock_file = fs::memfd_create("sockets", MemfdFlags::CLOEXEC)?;
        Ok(Self { lock_file, private_device, tracks_abstract_sockets })
    }

    fn insert_key(&self, key: impl Hash) -> Result<()> {
        lock_byte_shared(self.lock_file.as_fd(), compute_lock_offset(key), LockOwner::Process)
    }

    fn contains_key(&self, key: impl Hash) -> Result<bool> {
        Ok(find_byte_lock(self.lock_file.as_fd(), compute_lock_offset(key))?.is_some())
    }

    /// Records the socket `file`, unless it is older than `bind_time` and so was renamed into place.
    pub fn insert_file(&self, file: BorrowedFd, bind_time: Timespec) -> Result<()> {
        let identity = InodeIdentity::read(file)?;
        if Some(identity.device) != self.private_device
            && identity.created_at >= Some((bind_time.tv_sec, bind_time.tv_nsec))
        {
            self.insert_key(identity)?;
        }
        Ok(())
    }

    pub fn contains_file(&self, file: BorrowedFd) -> Result<bool> {
        let identity = InodeIdentity::read(file)?;
        Ok(Some(identity.device) == self.private_device || self.contains_key(identity)?)
    }

    /// Records the abstract name to which `socket` is bound, if any.
    pub fn insert_abstract(&self, socket: BorrowedFd) -> Result<()> {
        let address = SocketAddrUnix::try_from(rustix::net::getsockname(socket)?)?;
        if let Some(name) = address.abstract_name() {
            self.insert_key((name, fs::fstat(socket)?.st_ino))?;
        }
        Ok(())
    }

    /// Whether a recorded socket of `socket_type` is now bound to `name`, which starts with a NUL.
    pub fn contains_abstract(&self, name: &[u8], socket_type: u32) -> bool {
        let listed_name: Vec<_> =
            name.iter().map(|byte| if *byte == 0 { b'@' } else { *byte }).collect();
        let table = std::fs::read("/proc/self/net/unix").unwrap_or_default();
        let lines = table.split(|byte| *byte == b'\n');
        lines.filter_map(|line| parse_table_line(line.strip_suffix(&listed_name[..])?)).any(
            |(listed_type, inode)| {
                listed_type == socket_type
                    && self.contains_key((name.get(1..).unwrap_or_default(), inode)) == Ok(true)
            },
        )
    }
}
