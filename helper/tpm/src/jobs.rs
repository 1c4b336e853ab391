//! Dispatches a job. Its input is read before the TPM is locked, so that a slow writer cannot delay
//! a decision.

use ravelin_proto::error::TrustError;
use ravelin_tpm_protocol::{Job, Output};

use crate::monitor::Monitor;
use crate::tpm::Tpm;
use crate::trust::{self, enroll, install};
use crate::{Error, secrets};

pub fn run_job(job: Job, monitor: &Monitor, tpm: &mut Tpm) -> Result<Output, Error> {
    Ok(match job {
        Job::Decide => {
            let decision = trust::decide_trust(monitor, tpm.lock()?);
            if !decision.as_ref().is_err_and(Error::is_transient) {
                secrets::migrate_vault(monitor, tpm);
            }
            Output::Trust(decision?.into())
        }
        Job::Attest { trust, nonce } => {
            Output::Evidence(trust::create_evidence(monitor, tpm.lock()?, &trust, &nonce)?)
        }
        Job::Survey => Output::Evidence(trust::create_survey(monitor, tpm.lock()?)?),
        Job::ReleaseSecrets { trust, recipients } => {
            secrets::release_secrets(monitor, tpm.lock()?, &trust, &recipients)?;
            Output::SecretsReleased
        }
        Job::ListSecrets => Output::SecretNames(secrets::list_names(monitor, tpm.lock()?)?),
        Job::AddSecret { name } => {
            let value = secrets::read_value(monitor).map_err(secrets::Error::from)?;
            Output::Changed(secrets::add_secret(monitor, tpm.lock()?, &name, value)?)
        }
        Job::RemoveSecret { name } => {
            Output::Changed(secrets::remove_secret(monitor, tpm.lock()?, &name)?)
        }
        Job::Enroll { policy, kind, chains } => {
            Output::Changed(enroll::enroll_machine(monitor, tpm, &policy, &kind, &chains)?)
        }
        Job::Unenroll { is_forced } => {
            tpm.lock()?;
            if !is_forced {
                secrets::check_none_stored(monitor, tpm).map_err(|error| match error {
                    Error::Tpm(_) => error,
                    _ => Error::WouldLoseSecrets(error.into()),
                })?;
            }
            Output::Changed(enroll::unenroll_machine(tpm)?)
        }
        Job::InstallPolicy { path } => {
            let (policy, decision) = install::install_policy(monitor, tpm, path)?;
            Output::PolicyInstalled(policy, decision.map(Box::new).map_err(TrustError::from))
        }
    })
}
