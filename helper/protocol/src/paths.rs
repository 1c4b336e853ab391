//! The paths of the helper's sockets, files and TPM.

use std::path::{Path, PathBuf};

use crate::FileId;

/// Either the fixed paths of an installed helper, or those under a `--dev` directory.
#[derive(Debug)]
pub struct HelperPaths {
    /// Where callers connect.
    pub socket: PathBuf,
    /// Where `ravelin-egress` listens.
    pub egress: PathBuf,
    /// Whether this is a development machine, on a software TPM.
    pub is_dev: bool,
    /// The `--dev` directory.
    pub dev_directory: Option<PathBuf>,
    /// The signed policy.
    pub policy: PathBuf,
    /// The CA certificates that were given at enrollment.
    pub chain: PathBuf,
    /// The certificates that `ravelin-chain.service` keeps current.
    pub chain_cache: PathBuf,
    /// The sealed secrets.
    pub vault: PathBuf,
    /// The TPM's device, or the software TPM's directory.
    pub tpm: PathBuf,
    /// The kernel's command line.
    pub cmdline: PathBuf,
    /// The firmware's event log.
    pub event_log: PathBuf,
    /// systemd's log of what it measured after the firmware.
    pub systemd_log: PathBuf,
}

impl HelperPaths {
    /// Returns the path of `id`, or `None` if that depends on the job.
    pub fn get_path(&self, id: FileId) -> Option<&Path> {
        Some(match id {
            FileId::Policy => &self.policy,
            FileId::Chain => &self.chain,
            FileId::ChainCache => &self.chain_cache,
            FileId::Vault => &self.vault,
            FileId::Cmdline => &self.cmdline,
            FileId::EventLog => &self.event_log,
            FileId::SystemdLog => &self.systemd_log,
            _ => return None,
        })
    }

    pub fn new_installed() -> Self {
        Self {
            socket: "/run/ravelin.sock".into(),
            egress: "/run/ravelin-egress.sock".into(),
            is_dev: false,
            dev_directory: None,
            policy: "/etc/ravelin/policy".into(),
            chain: "/var/lib/ravelin/chain.pem".into(),
            chain_cache: "/var/lib/ravelin-chain/chain.pem".into(),
            vault: "/var/lib/ravelin/secrets".into(),
            tpm: "/dev/tpmrm0".into(),
            cmdline: "/proc/cmdline".into(),
            event_log: "/sys/kernel/security/tpm0/binary_bios_measurements".into(),
            systemd_log: "/run/log/systemd/tpm2-measure.log".into(),
        }
    }

    pub fn new_dev(directory: &Path) -> Self {
        Self {
            socket: directory.join("socket"),
            egress: directory.join("egress/socket"),
            is_dev: true,
            dev_directory: Some(directory.to_owned()),
            policy: directory.join("etc/policy"),
            chain: directory.join("state/chain.pem"),
            chain_cache: directory.join("chain-cache/chain.pem"),
            vault: directory.join("state/secrets"),
            tpm: directory.join("tpm"),
            cmdline: directory.join("tpm/cmdline"),
            event_log: directory.join("tpm/event-log"),
            systemd_log: directory.join("tpm/systemd-log"),
        }
    }
}
