//! Finds the problems that make a trusted helper reject valid requests, for `status`.

use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixDatagram;
use std::time::{Duration, Instant};

use ravelin_proto::error::TrustError;
use ravelin_proto::policy::Allows;
use ravelin_proto::status::Problem;
use ravelin_tpm_protocol::HelperPaths;

use super::cgroups::Cgroups;
use super::reactor::Id;
use super::tpm_jobs::{TpmJob, TpmJobs};
use crate::files;

/// How long a failure to open the vault is cached. Any user may request status, so this limits the
/// load on the TPM.
const VAULT_RETRY_INTERVAL: Duration = Duration::from_secs(2);

pub struct Health<'a> {
    paths: &'a HelperPaths,
    /// The vault file's inode number and change time, or `None` if there is no file.
    vault_version: Option<(u64, i64, i64)>,
    /// The names in the vault. Only the TPM can decrypt them, so they are cached.
    secret_names: Option<(Result<Vec<String>, TrustError>, Instant)>,
    /// The connections whose status waits for [`TpmJob::ListSecrets`].
    waiting_ids: Vec<Id>,
}

impl<'a> Health<'a> {
    pub fn new(paths: &'a HelperPaths) -> Self {
        Self { paths, vault_version: None, secret_names: None, waiting_ids: Vec::new() }
    }

    /// If the cached names are out of date, makes `connection_id` wait for them and returns true.
    pub fn refresh_secret_names(&mut self, connection_id: Id, jobs: &mut TpmJobs) -> bool {
        let metadata = files::get_helper_file_metadata(&self.paths.vault).ok();
        let version =
            metadata.map(|metadata| (metadata.ino(), metadata.ctime(), metadata.ctime_nsec()));
        let is_fresh = self.secret_names.as_ref().is_some_and(|(names, listed_at)| {
            names.is_ok() || listed_at.elapsed() < VAULT_RETRY_INTERVAL
        });
        if is_fresh && self.vault_version == version {
            return false;
        }
        if self.waiting_ids.is_empty() {
            self.vault_version = version;
            self.secret_names = None;
            jobs.enqueue_job(0, TpmJob::ListSecrets);
        }
        self.waiting_ids.push(connection_id);
        true
    }

    /// Caches `names`, and returns the connections that waited for them.
    pub fn store_secret_names(&mut self, names: Result<Vec<String>, TrustError>) -> Vec<Id> {
        self.secret_names = Some((names, Instant::now()));
        std::mem::take(&mut self.waiting_ids)
    }

    pub fn find_problems(&self, allows: &Allows, cgroups: &Cgroups) -> Vec<Problem> {
        let controllers = cgroups.find_missing_controllers().into_iter();
        let mut problems = Vec::from_iter(
            controllers.map(|name| Problem::LimitUnenforceable { controller: name.into() }),
        );
        let uses_egress =
            !(allows.net.is_empty() && allows.publish.is_empty() && allows.secrets.is_empty());
        if uses_egress && !self.is_egress_listening() {
            problems.push(Problem::EgressUnreachable);
        }
        match &self.secret_names {
            Some((Ok(names), _)) => {
                let missing = allows.secrets.iter().filter(|rule| !names.contains(&rule.name));
                problems
                    .extend(missing.map(|rule| Problem::SecretMissing { name: rule.name.clone() }));
            }
            Some((Err(error), _)) if !allows.secrets.is_empty() => {
                problems.push(Problem::VaultUnreadable { reason: error.to_string() })
            }
            _ => {}
        }
        problems
    }

    /// A datagram socket gets `EPROTOTYPE` only from a live stream socket. Unlike a stream
    /// connection, this probe neither starts egress nor fills its backlog.
    fn is_egress_listening(&self) -> bool {
        let result = UnixDatagram::unbound().and_then(|probe| probe.connect(&self.paths.egress));
        result.is_err_and(|error| error.raw_os_error() == Some(libc::EPROTOTYPE))
    }
}
