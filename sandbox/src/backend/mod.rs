//! The backends. Each is a list of steps that applies an enforcement plan to the current process.

pub mod confine;
mod connection;
pub mod direct;
pub mod helper;
mod landlock;
mod session;
mod temporary_home;
mod userns;

use std::os::fd::OwnedFd;

use ravelin_policy::plan::EnforcementPlan;
use ravelin_proto::error::{Context, RequestError, SetupError, Step};
use rustix::process::{self, Resource, Rlimit};

use crate::egress_client::{EgressChannels, EgressClient};
use crate::marker::set_marker;
use crate::opened_request::OpenedPath;
use crate::rootfs::RootfsBuilder;

/// Prepares a new process to be a sandbox's supervisor.
fn initialize_supervisor() -> Result<(), SetupError> {
    process::setsid().context(Step::CreateSession)?;
    process::umask(rustix::fs::Mode::empty());
    set_marker().context(Step::MarkSandbox)?;
    // Each grant takes descriptors during set-up.
    let maximum = process::getrlimit(Resource::Nofile).maximum;
    process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })
        .context(Step::SetResourceLimit)
}

/// Connects the sandbox to egress over `stream`, if there is one, and adds the request's mounts.
fn add_network_and_mounts(
    rootfs: &mut RootfsBuilder,
    plan: &EnforcementPlan,
    opened_paths: &[OpenedPath],
    stream: Option<(OwnedFd, EgressChannels)>,
) -> Result<Option<EgressClient>, RequestError> {
    let open_client = |(stream, channels)| EgressClient::open(stream, plan.authorized(), channels);
    let egress = stream.map(open_client).transpose()?;
    rootfs.add_request_mounts(
        plan,
        opened_paths,
        egress.iter().flat_map(EgressClient::list_files).collect(),
    )?;
    Ok(egress)
}
