//! A system other than Linux, where no rule can be enforced.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process;
use std::time::Duration;

use ravelin_proto::error::{RequestError, SessionError};
use ravelin_proto::request::{
    Access, CallerFiles, Command, FilesystemMode, Limits, PathRule, ProcessAttributes, Request,
};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::{Confinement, Error, Result, Ulimit, Via};

const UNSUPPORTED_MESSAGE: &str = "a sandbox's rules can be enforced only on Linux";

pub enum Supervisor {}

impl Supervisor {
    pub fn start(_: Via, _: &Request, _: &Command, _: [BorrowedFd; 3]) -> Result<Self> {
        Err(Error::Unenforceable(UNSUPPORTED_MESSAGE.into()))
    }

    pub fn start_session(
        _: &Request,
        _: SessionDirectory,
        _: String,
        _: Duration,
        _: bool,
    ) -> Result<Self> {
        Err(Error::Unenforceable(UNSUPPORTED_MESSAGE.into()))
    }
}

#[derive(Clone, Debug)]
pub struct SessionDirectory;

impl SessionDirectory {
    pub fn locate() -> Self {
        Self
    }

    pub fn connect(&self, _: &str) -> io::Result<UnixStream> {
        Err(io::ErrorKind::NotFound.into())
    }

    pub fn explain_error(&self, name: &str, _: io::Error) -> RequestError {
        SessionError::NotFound(name.into()).into()
    }

    pub fn list_names(&self) -> Vec<String> {
        Vec::new()
    }
}

impl AsFd for Supervisor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match *self {}
    }
}

/// Applies the ulimits, which is all that a request with no rule needs.
#[allow(unsafe_code)]
pub fn confine(command: &mut process::Command, request: Request) -> Result<Confinement> {
    let grants_everything = request.filesystem_mode == FilesystemMode::Host
        && request.deny.is_empty()
        && request.paths.iter().all(|rule| rule.access != Access::Read)
        && request.paths.iter().any(|rule| rule.path == Path::new("/"));
    let has_rule =
        !grants_everything || !request.shares_network() || request.limits != Limits::default();
    if request.require_kind.is_some() || (has_rule && !request.best_effort) {
        return Err(Error::Unenforceable(UNSUPPORTED_MESSAGE.into()));
    }
    let apply = move || {
        for ulimit in &request.ulimits {
            let (resource, limit) = match *ulimit {
                Ulimit::Processes(limit) => (Resource::Nproc, limit),
                Ulimit::Files(limit) => (Resource::Nofile, limit),
                Ulimit::CpuSeconds(limit) => (Resource::Cpu, limit),
                Ulimit::AddressSpace(limit) => (Resource::As, limit),
            };
            let limit =
                Some(getrlimit(resource).maximum.map_or(limit, |hard_limit| hard_limit.min(limit)));
            // macOS rejects an address space limit below the size that it maps into every process.
            match setrlimit(resource, Rlimit { current: limit, maximum: limit }) {
                Err(error) if resource != Resource::As => return Err(error.into()),
                _ => {}
            }
        }
        Ok(())
    };
    // SAFETY: the closure only calls getrlimit and setrlimit, and does not allocate.
    unsafe { command.pre_exec(apply) };
    let warnings = Vec::from_iter(has_rule.then(|| format!("{UNSUPPORTED_MESSAGE}, so none is")));
    Ok(Confinement { warnings, ..Confinement::default() })
}

pub fn connect_nonblocking(_: &Path) -> io::Result<UnixStream> {
    Err(io::Error::other("the helper runs only on Linux"))
}

pub fn resume_process(_: &OwnedFd) {}

pub fn get_peer_uid(_: &UnixStream) -> io::Result<u32> {
    Err(io::Error::other("the helper runs only on Linux"))
}

pub fn is_system_path(_: &Path) -> bool {
    true
}

pub fn get_landlock_abi() -> Option<u8> {
    None
}

pub fn probe_userns() -> std::result::Result<(), String> {
    Err(UNSUPPORTED_MESSAGE.into())
}

pub fn probe_cgroup() -> std::result::Result<PathBuf, String> {
    Err(UNSUPPORTED_MESSAGE.into())
}

pub fn read_process_attributes() -> Option<ProcessAttributes> {
    None
}

pub fn identify_files(_: &[PathRule]) -> Option<CallerFiles> {
    None
}

pub fn list_loopback_listeners() -> std::collections::BTreeSet<u16> {
    Default::default()
}
