//! Tells whether a commit had a file's contents before the command started. Such contents come from
//! a checkout, and are not the command's own.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::io::{BufRead, BufReader, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use ravelin_policy::git::index::MAX_INDEX_BYTES;
use ravelin_policy::plan::{EnforcementPlan, PathSource, Permission};
use ravelin_proto::request::Repository;
use rustix::fs::{FileType, MemfdFlags, Mode, OFlags, SealFlags, Stat};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use super::verified_objects::{ObjectReader, hash_object};
use super::workspace::Workspace;
use super::{ProtectionState, read_file_clock};
use crate::landlock::Ruleset;

/// How long git may search one repository's history, in seconds.
const SEARCH_TIMEOUT_SECONDS: u32 = 30;
/// How many repositories are searched for a file that is in none of them.
const MAX_GUESSED_REPOSITORIES: usize = 8;
/// The size of a file that has one reference.
const MAX_REFERENCE_BYTES: usize = 4096;
#[rustfmt::skip]
const LISTING_ARGUMENTS: [&str; 9] = [
    "rev-list", "--objects", "--no-object-names", "--in-commit-order", "--full-history",
    "--ignore-missing", "--missing=allow-any", "--stdin", "--",
];

/// The references of each repository at the start, by its git directory.
pub struct History(BTreeMap<PathBuf, Vec<Vec<u8>>>);

impl History {
    pub fn record(workspace: &Workspace) -> Self {
        Self::read_references(workspace, |_| true)
    }

    /// Records, after a command, the references that it has not changed.
    pub fn record_unchanged(workspace: &Workspace) -> Self {
        Self::read_references(workspace, |stat| !workspace.has_changed(stat))
    }

    fn read_references(workspace: &Workspace, is_trusted: impl Fn(&Stat) -> bool) -> Self {
        let read_file = |path: &Path, max_bytes| {
            let (contents, stat) =
                workspace.with_entry(path, |entry| entry.read_file(max_bytes)).ok()?;
            is_trusted(&stat).then_some(contents)
        };
        let read_references = |repository: &Repository| {
            let Repository { git_directory, common_directory, .. } = repository;
            let mut files = vec![
                read_file(&git_directory.join("HEAD"), MAX_REFERENCE_BYTES),
                read_file(&common_directory.join("packed-refs"), MAX_INDEX_BYTES),
            ];
            let mut directories = vec![common_directory.join("refs")];
            while let Some(directory) = directories.pop() {
                for (path, file_type) in workspace.list_directory(&directory) {
                    match file_type {
                        FileType::Directory => directories.push(path),
                        _ => files.push(read_file(&path, MAX_REFERENCE_BYTES)),
                    }
                }
            }
            (git_directory.clone(), files.into_iter().flatten().collect())
        };
        let repositories = workspace.rules().repositories().iter();
        Self(
            repositories
                .filter(|repository| repository.has_granted_files)
                .map(read_references)
                .collect(),
        )
    }

    /// Returns the paths among `files` whose contents are from a commit.
    pub fn find_committed_files<'a>(
        &self,
        workspace: &Workspace,
        files: impl IntoIterator<Item = (&'a Path, &'a [u8])>,
    ) -> BTreeSet<&'a Path> {
        self.find_committed_entries(workspace, files, FileType::RegularFile)
    }

    /// Returns the paths among `symlinks` whose targets a commit has as a symlink's. A regular file's
    /// blob does not count: its contents could be the name of a file that the command wrote.
    pub fn find_committed_symlinks<'a>(
        &self,
        workspace: &Workspace,
        symlinks: impl IntoIterator<Item = (&'a Path, &'a [u8])>,
    ) -> BTreeSet<&'a Path> {
        self.find_committed_entries(workspace, symlinks, FileType::Symlink)
    }

    /// Like [`Self::find_committed_symlinks`], for the commits that the host has now.
    pub fn find_symlinks_on_host<'a>(
        plan: &EnforcementPlan,
        symlinks: impl IntoIterator<Item = (&'a Path, &'a [u8])>,
    ) -> BTreeSet<&'a Path> {
        let state = ProtectionState::default();
        let workspace = Workspace::new(plan, &state, read_file_clock());
        Self::record(&workspace).find_committed_symlinks(&workspace, symlinks)
    }

    fn find_committed_entries<'a>(
        &self,
        workspace: &Workspace,
        files: impl IntoIterator<Item = (&'a Path, &'a [u8])>,
        file_type: FileType,
    ) -> BTreeSet<&'a Path> {
        let repositories = workspace.rules().repositories();
        let mut groups: BTreeMap<usize, Vec<_>> = BTreeMap::new();
        for (path, contents) in files {
            let enclosing = repositories
                .iter()
                .enumerate()
                .filter(|(_, repository)| path.starts_with(&repository.worktree));
            let innermost =
                enclosing.max_by_key(|(_, repository)| repository.worktree.as_os_str().len());
            // A new clone or worktree outside every repository may come from any of them.
            let indexes = innermost
                .map_or(0..repositories.len().min(MAX_GUESSED_REPOSITORIES), |(index, _)| {
                    index..index + 1
                });
            indexes.for_each(|index| groups.entry(index).or_default().push((path, contents)));
        }
        let search = |(index, files): (usize, Vec<_>)| {
            self.search_history(workspace, &repositories[index], &files, file_type)
        };
        groups.into_iter().filter_map(search).flatten().collect()
    }

    fn search_history<'a>(
        &self,
        workspace: &Workspace,
        repository: &Repository,
        files: &[(&'a Path, &[u8])],
        file_type: FileType,
    ) -> Option<BTreeSet<&'a Path>> {
        let mut tips = BTreeSet::new();
        for line in self
            .0
            .get(&repository.git_directory)?
            .iter()
            .flat_map(|file| file.split(|byte| *byte == b'\n'))
        {
            let name = line.get(..2 * usize::from(repository.hash_bytes));
            if let Some(name) = name.filter(|name| name.iter().all(u8::is_ascii_hexdigit)) {
                tips.extend(std::str::from_utf8(name).ok());
            }
        }
        let mut paths_by_blob: BTreeMap<String, Vec<&Path>> = BTreeMap::new();
        let mut relative_paths = BTreeSet::new();
        for (path, contents) in files {
            // A checkout may have converted the line endings.
            let is_converted =
                |index: &usize| !file_type.is_symlink() && contents[*index..].starts_with(b"\r\n");
            let normalized: Vec<_> = (0..contents.len())
                .filter(|index| !is_converted(index))
                .map(|index| contents[index])
                .collect();
            for contents in [contents, &normalized[..]] {
                paths_by_blob
                    .entry(hash_object("blob", contents, repository.hash_bytes))
                    .or_default()
                    .push(path);
            }
            let is_worktree = |directory: &&Path| {
                *directory == repository.worktree
                    || workspace.stat(&directory.join(".git")).is_some()
            };
            for worktree in path.ancestors().skip(1).filter(is_worktree) {
                relative_paths.insert(path.strip_prefix(worktree).ok()?);
            }
        }
        // With none, git would list every object.
        relative_paths.first()?;
        // Git's own search is faster, so it rules files out first.
        let mut listed = BTreeSet::<&'a Path>::new();
        list_objects(workspace, repository, &tips, &relative_paths, |name| {
            listed.extend(paths_by_blob.get(name).into_iter().flatten().copied());
            listed.len() < files.len()
        })?;
        listed.first()?;
        // Unlike a pipe, a socket cannot be opened through `/proc` by a command that is still running.
        let (socket, git_socket) = UnixStream::pair().ok()?;
        let arguments = ["cat-file", "--batch"].map(OsString::from);
        let git_input = git_socket.try_clone().ok()?.into();
        let _git = spawn_git(workspace, repository, &arguments, git_input, git_socket)?;
        let mut committed = BTreeSet::<&'a Path>::new();
        let reader = ObjectReader::new(socket, repository.hash_bytes);
        reader.visit_objects(&tips, &relative_paths, file_type, |name| {
            committed.extend(paths_by_blob.get(name).into_iter().flatten().copied());
            !committed.is_superset(&listed)
        });
        Some(committed)
    }
}

/// Calls `visit` with the name of each object that git lists for the relative `paths` in the history
/// of `tips`, until it returns false. Git does not verify the objects that it reads.
fn list_objects(
    workspace: &Workspace,
    repository: &Repository,
    tips: &BTreeSet<&str>,
    paths: &BTreeSet<&Path>,
    mut visit: impl FnMut(&str) -> bool,
) -> Option<()> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let mut input = std::fs::File::from(rustix::fs::memfd_create(c"commits", flags).ok()?);
    input.write_all(String::from_iter(tips.iter().flat_map(|tip| [*tip, "\n"])).as_bytes()).ok()?;
    rustix::fs::fcntl_add_seals(&input, SealFlags::WRITE | SealFlags::GROW).ok()?;
    rustix::fs::seek(&input, rustix::fs::SeekFrom::Start(0)).ok()?;
    let pathspecs = paths
        .iter()
        .map(|path| OsString::from_iter([OsStr::new(":(top,literal)"), path.as_os_str()]));
    let arguments =
        Vec::from_iter(LISTING_ARGUMENTS.map(OsString::from).into_iter().chain(pathspecs));
    let (output, git_output) = UnixStream::pair().ok()?;
    let _git = spawn_git(workspace, repository, &arguments, input.into(), git_output)?;
    for line in BufReader::new(output).lines().map_while(Result::ok) {
        if !visit(&line) {
            break;
        }
    }
    Some(())
}

/// A git that is killed when this is dropped.
struct GitProcess {
    child: Child,
    /// The supervisor's own thread may reap the process, after which its id can be reused.
    pidfd: Option<OwnedFd>,
}

impl Drop for GitProcess {
    fn drop(&mut self) {
        let _ = self.pidfd.as_ref().map(|pidfd| pidfd_send_signal(pidfd, Signal::KILL));
        let _ = self.child.wait();
    }
}

/// Starts a git with `arguments` that can only read `repository`.
#[allow(unsafe_code)]
fn spawn_git(
    workspace: &Workspace,
    repository: &Repository,
    arguments: &[OsString],
    input: OwnedFd,
    output: UnixStream,
) -> Option<GitProcess> {
    // A command can replace an image's git, and no broker would check that program.
    if workspace.plan.request().image.is_some() {
        return None;
    }
    let ruleset = match workspace.plan.landlock_abi() {
        Some(abi) => Some(create_read_only_ruleset(workspace, repository, abi)?),
        None => None,
    };
    let mut git = Command::new("git");
    git.args(["--no-replace-objects", "-c", "core.commitGraph=false"])
        .args(arguments)
        .current_dir(&repository.git_directory)
        .env_clear()
        .env("PATH", "/usr/local/bin:/usr/bin:/bin:/run/current-system/sw/bin")
        .envs([
            ("GIT_DIR", "."),
            ("GIT_CONFIG_NOSYSTEM", "1"),
            ("GIT_GRAFT_FILE", "/dev/null"),
            ("GIT_ALLOW_PROTOCOL", ""),
            ("GIT_NO_LAZY_FETCH", "1"),
        ])
        .stdin(input)
        .stdout(OwnedFd::from(output))
        .stderr(Stdio::null());
    let confine = move || {
        ravelin_sys::signals::set_alarm(SEARCH_TIMEOUT_SECONDS);
        rustix::thread::set_no_new_privs(true)?;
        Ok(ruleset
            .iter()
            .try_for_each(|ruleset| ravelin_sys::landlock::restrict_self(ruleset.as_fd()))?)
    };
    // SAFETY: `confine` makes three system calls, and does not allocate.
    let child = unsafe { git.pre_exec(confine) }.spawn().ok()?;
    let pidfd = pidfd_open(Pid::from_child(&child), PidfdFlags::empty()).ok();
    Some(GitProcess { child, pidfd })
}

/// No broker checks that git, which parses what a command wrote. So it may read only what it needs.
fn create_read_only_ruleset(
    workspace: &Workspace,
    repository: &Repository,
    abi: u8,
) -> Option<OwnedFd> {
    let mut ruleset = Ruleset::new(abi).ok()?;
    let entries = workspace.plan.filesystem().entries().iter();
    let system = entries.filter(|entry| entry.source == PathSource::System);
    let mut paths: Vec<_> = system.map(|entry| (&entry.path, entry.permission)).collect();
    // Its configuration may include a file there.
    let worktree =
        (!workspace.plan.path_rules().has_visible_deny()).then_some(&repository.worktree);
    let directories =
        [&repository.git_directory, &repository.common_directory].into_iter().chain(worktree);
    paths.extend(directories.map(|directory| (directory, Permission::Read)));
    for (path, permission) in paths {
        if let Ok(file) = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()) {
            ruleset.allow_path(file.as_fd(), permission).ok()?;
        }
    }
    ruleset.into_fd().ok()
}
