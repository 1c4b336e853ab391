//! The git filter: a FUSE file system that is mounted over each git directory, and over the other
//! protected directories. The rest of the working tree stays the kernel's.
//!
//! The process that builds the sandbox serves it, as the caller. If that process dies, every access
//! to a filtered directory fails.

mod filesystem;
mod fixed_directories;
mod nodes;
mod protocol;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use ravelin_policy::autorun::is_checkout_directory;
use ravelin_policy::plan::{EnforcementPlan, Permission, needs_git_filter};
use ravelin_proto::error::{Context, SetupError, Step};
use ravelin_proto::request::{Protection, Request};
use ravelin_sys::file::open_path_no_symlinks;
use ravelin_sys::mount::{attach, clone_tree, create_fuse_mount};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::fs::{self, CWD, Dev, Mode, OFlags};
use rustix::io::{Errno, Result, retry_on_intr};
use rustix::process::{getegid, geteuid};

use self::filesystem::Filesystem;
use self::fixed_directories::FixedDirectories;
use self::protocol::{MAX_REQUEST_BYTES, Reply};
use crate::capabilities;
use crate::landlock::Ruleset;
use crate::protection::{BackingTree, EventLog, WriteGuard};
use crate::rootfs::mounts::get_attributes;
use crate::spin_wait::SpinWait;

const THREAD_STACK_BYTES: usize = 512 << 10;

/// A FUSE file system that is not mounted yet.
pub struct DetachedFilter {
    device: OwnedFd,
    mount: OwnedFd,
}

/// A mounted filter, whose requests must be served from now on.
pub struct GitFilter {
    device: OwnedFd,
    filesystem: Filesystem,
    request_buffer: Vec<u8>,
    reply: Reply,
    spin_wait: SpinWait,
    pub tree: Arc<BackingTree>,
    pub events: Arc<EventLog>,
    /// The device number of the filtered files.
    pub device_number: Dev,
}

impl DetachedFilter {
    /// Returns `None` if `request` needs no filter, or if this host does not allow one.
    pub fn create(request: &Request) -> std::result::Result<Option<Self>, SetupError> {
        let open_device = || fs::open(c"/dev/fuse", OFlags::RDWR | OFlags::CLOEXEC, Mode::empty());
        let Some(Ok(device)) = needs_git_filter(request).then(open_device) else { return Ok(None) };
        capabilities::raise_capabilities().context(Step::SetCapabilities)?;
        let mount = create_fuse_mount(device.as_fd());
        capabilities::clear_effective_capabilities().context(Step::SetCapabilities)?;
        Ok(mount.ok().map(|mount| Self { device, mount }))
    }

    /// Makes the protective mounts of `plan`. This process must be in the sandbox's root.
    pub fn mount(
        self,
        plan: &EnforcementPlan,
        ruleset: Option<&mut Ruleset>,
    ) -> std::result::Result<Option<GitFilter>, SetupError> {
        let protection = plan.protection();
        let fixed_mounts = FixedDirectories::clone_mounts(&protection.fixed_directories)?;
        // Without a filter, there is no hidden directory for those mounts.
        let fixed = protection
            .fixed_directories
            .iter()
            .filter(|_| protection.filtered_directories.is_empty());
        let fixed = fixed.map(|path| (path, Permission::Write));
        let read_only = protection.read_only_files.iter().map(|path| (path, Permission::Read));
        for (path, permission) in fixed.chain(read_only) {
            let bind_to_itself =
                |file: OwnedFd| bind_mount(file.as_fd(), path, permission).map(drop);
            open_path_no_symlinks(CWD, path)
                .and_then(bind_to_itself)
                .context_path(Step::Mount, path)?;
        }
        let mut tree = BackingTree::default();
        for path in &protection.filtered_directories {
            let directory = open_path_no_symlinks(CWD, path).context_path(Step::OpenPath, path)?;
            tree.roots.insert(path.clone(), directory);
        }
        if tree.roots.is_empty() {
            return Ok(None);
        }
        let tree = Arc::new(tree);
        let events = Arc::new(EventLog::new().context(Step::StartGitFilter)?);
        let guard = WriteGuard::new(protection.rules.clone(), events.clone(), true);
        let mapped_ids = plan.has_user_namespace().then(|| (geteuid(), getegid()));
        let mut filter = GitFilter {
            device: self.device,
            filesystem: Filesystem::new(tree.clone(), guard, mapped_ids),
            request_buffer: Vec::with_capacity(MAX_REQUEST_BYTES),
            reply: Reply::default(),
            spin_wait: SpinWait::default(),
            tree: tree.clone(),
            events,
            device_number: get_device_number(self.mount.as_fd()).context(Step::StartGitFilter)?,
        };
        filter
            .serve_during(|| {
                attach_directories(self.mount.as_fd(), &tree, plan, ruleset)?;
                fixed_mounts.attach_mounts(&self.mount, "0")
            })
            .context(Step::StartGitFilter)??;
        Ok(Some(filter))
    }
}

/// Returns the device number of `file`, without a request to a filter.
pub fn get_device_number(file: BorrowedFd) -> Result<Dev> {
    let flags = fs::AtFlags::EMPTY_PATH | fs::AtFlags::STATX_DONT_SYNC;
    let status = fs::statx(file, c"", flags, fs::StatxFlags::empty())?;
    Ok(fs::makedev(status.stx_dev_major, status.stx_dev_minor))
}

/// Mounts `source` at `path`, and returns the new mount.
fn bind_mount(source: BorrowedFd, path: &Path, permission: Permission) -> Result<OwnedFd> {
    let mount = clone_tree(source, get_attributes(path, permission))?;
    attach(mount.as_fd(), open_path_no_symlinks(CWD, path)?.as_fd())?;
    Ok(mount)
}

/// Covers each of the `tree`'s roots with its directory in the filter's file system.
fn attach_directories(
    filter_root: BorrowedFd,
    tree: &BackingTree,
    plan: &EnforcementPlan,
    mut ruleset: Option<&mut Ruleset>,
) -> std::result::Result<(), SetupError> {
    for (index, (path, backing)) in tree.roots.iter().enumerate() {
        // Only an attached mount can be cloned. The first directory then hides this one.
        if index == 0 {
            attach(filter_root, backing.as_fd()).context_path(Step::Mount, path)?;
        }
        let mount = open_path_no_symlinks(filter_root, index.to_string())
            .and_then(|directory| bind_mount(directory.as_fd(), path, Permission::Write))
            .context_path(Step::Mount, path)?;
        // The mount hides the directory that has the grant's Landlock rule.
        if let Some(ruleset) = &mut ruleset
            && plan.request().paths.iter().any(|rule| rule.path == *path)
        {
            ruleset.allow_path(mount.as_fd(), Permission::Write)?;
        }
        if plan.protection().rules.find_protected_path(path)
            == Some((path, Protection::GitDirectory))
        {
            expose_objects(path, backing.as_fd()).context_path(Step::Mount, path)?;
        }
        // An agent's worktrees are working trees, which stay native.
        let checkouts = path.join("worktrees");
        if is_checkout_directory(&checkouts)
            && let Ok(directory) = open_path_no_symlinks(backing, c"worktrees/.")
        {
            bind_mount(directory.as_fd(), &checkouts, Permission::Write)
                .context_path(Step::Mount, &checkouts)?;
        }
    }
    Ok(())
}

/// Mounts the real `objects` of `git_directory`, apart from `objects/info`, over the filter's.
fn expose_objects(git_directory: &Path, backing: BorrowedFd) -> Result<()> {
    let _ = fs::mkdirat(backing, c"objects/info", Mode::from_raw_mode(0o755));
    if open_path_no_symlinks(backing, c"objects/info/.").is_err() {
        return Ok(());
    }
    let (objects, info) = (git_directory.join("objects"), git_directory.join("objects/info"));
    let filtered_info = open_path_no_symlinks(CWD, &info)?;
    bind_mount(open_path_no_symlinks(backing, c"objects")?.as_fd(), &objects, Permission::Write)?;
    bind_mount(filtered_info.as_fd(), &info, Permission::Write).map(drop)
}

impl GitFilter {
    /// Waits for one request, and replies to it. An error means that the file system is gone.
    pub fn serve_request(&mut self) -> Result<()> {
        self.request_buffer.clear();
        match rustix::io::read(
            &self.device,
            rustix::buffer::spare_capacity(&mut self.request_buffer),
        ) {
            // Its sender may have been killed.
            Err(Errno::NOENT | Errno::INTR | Errno::AGAIN) => return Ok(()),
            result => result?,
        };
        let request = protocol::Request::parse(&self.request_buffer)?;
        let unique = request.unique;
        self.reply.clear();
        if let Some(result) = self.filesystem.handle_request(request, &mut self.reply) {
            let _ = rustix::io::write(&self.device, self.reply.finish(unique, result));
            self.spin_wait.spin(Instant::now(), || {
                let mut poll_fds = [PollFd::new(&self.device, PollFlags::IN)];
                poll(&mut poll_fds, Some(&Timespec::default())) != Ok(0)
            });
        }
        Ok(())
    }

    /// Makes [`Self::serve_request`] return at once if there is no request.
    pub fn set_nonblocking(&self) -> Result<()> {
        fs::fcntl_setfl(&self.device, OFlags::NONBLOCK)
    }

    /// Serves requests on a temporary thread while this one runs `work`.
    pub fn serve_during<T>(&mut self, work: impl FnOnce() -> T) -> Result<T> {
        let stop_event = eventfd(0, EventfdFlags::CLOEXEC)?;
        let serve = || loop {
            let mut poll_fds = [stop_event.as_fd(), self.device.as_fd()]
                .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            retry_on_intr(|| poll(&mut poll_fds, None))?;
            if !poll_fds[0].revents().is_empty() {
                return Ok(());
            }
            self.serve_request()?;
        };
        std::thread::scope(|scope| {
            let server = std::thread::Builder::new()
                .stack_size(THREAD_STACK_BYTES)
                .spawn_scoped(scope, serve);
            let server = server.map_err(|_| Errno::AGAIN)?;
            let result = work();
            rustix::io::write(&stop_event, &1_u64.to_ne_bytes())?;
            server.join().unwrap_or(Err(Errno::IO)).map(|()| result)
        })
    }

    /// Serves requests on a new thread until this process exits.
    ///
    /// That thread alone has the device open. A thread that is waiting for a reply when the process
    /// is killed would otherwise keep the device open, and so wait for ever.
    #[allow(unsafe_code)]
    pub fn spawn_server(mut self) -> Result<()> {
        use std::os::fd::AsRawFd;
        let device = self.device.as_raw_fd();
        let roots = self.tree.roots.values().map(AsRawFd::as_raw_fd);
        let shared_fds: Vec<_> = roots.chain([self.events.as_fd().as_raw_fd()]).collect();
        let serve = move || while self.serve_request().is_ok() {};
        // SAFETY: `serve` owns the device, and otherwise uses only `shared_fds` and what it opens.
        unsafe { ravelin_sys::thread::spawn_with_private_fds(device, shared_fds, serve) }
    }
}

impl AsFd for GitFilter {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.device.as_fd()
    }
}
