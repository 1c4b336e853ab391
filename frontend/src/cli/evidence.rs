//! Options and formatting that `attest`, `chain`, `inspect` and `verify` share.

use std::path::PathBuf;
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result};
use ravelin_evidence::cert::Certificate;
use ravelin_evidence::platform::Identity;
use ravelin_evidence::platform::azure::HclReport;
use ravelin_evidence::{Pcrs, Statement};
use serde_json::{Value, json};

use crate::files;
use crate::json::remove_nulls;

/// In a debug build only, trusts the roots of a simulated cloud from `RAVELIN_TEST_ROOTS`.
pub fn load_test_roots() {
    #[cfg(debug_assertions)]
    if let Ok(lines) = std::env::var("RAVELIN_TEST_ROOTS") {
        ravelin_evidence::roots::add_test_roots(&lines);
    }
}

pub fn get_unix_time() -> u64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

// The flags for verifying a certificate chain.
#[derive(clap::Args)]
pub struct ChainOptions {
    /// CA certificates, the root among them. Repeatable; DER is accepted too
    #[arg(long, value_name = "PEM")]
    chain: Vec<PathBuf>,
    /// Check certificates as of this time instead of now
    #[arg(long, value_name = "UNIX_TIME")]
    at: Option<u64>,
}

impl ChainOptions {
    /// Returns the DER of each certificate in the `--chain` files.
    pub fn read_certificates(&self) -> Result<Vec<Vec<u8>>> {
        let certificates = self.chain.iter().map(|path| files::read_certificates(path));
        Ok(certificates.collect::<Result<Vec<_>>>()?.concat())
    }

    pub fn get_time(&self) -> u64 {
        self.at.unwrap_or_else(get_unix_time)
    }
}

/// Returns the first certificate in `ders` that is not a CA's, or else the first.
pub fn find_leaf(ders: &[Vec<u8>]) -> Option<&Vec<u8>> {
    ders.iter()
        .find(|der| !Certificate::parse(der).is_ok_and(|certificate| certificate.is_ca()))
        .or(ders.first())
}

pub fn parse_nonce(text: &str) -> Result<Vec<u8>> {
    let digits = text.trim().to_ascii_lowercase();
    let nonce = hex::decode(digits.strip_prefix("0x").unwrap_or(&digits)).ok();
    let (min_bytes, max_bytes) = Statement::NONCE_BYTES.into_inner();
    nonce.filter(|nonce| Statement::NONCE_BYTES.contains(&nonce.len())).with_context(|| {
        format!(
            "--nonce takes {min_bytes} to {max_bytes} bytes in hex: make one with `openssl rand -hex 32`"
        )
    })
}

pub fn describe_pcrs(values: &Pcrs) -> Value {
    values.iter().map(|(pcr, value)| (pcr.to_string(), json!(hex::encode(value)))).collect()
}

/// Returns the VM's attributes from its cloud certificate.
pub fn describe_instance(identity: &Identity) -> Value {
    remove_nulls(json!({
        "platform": identity.platform.name(),
        "instance": identity.instance,
        "name": identity.name,
        "project": identity.project,
        "project_number": identity.project_number,
        "region": identity.region,
        "zone": identity.zone,
        "confidential": identity.confidential,
    }))
}

/// Returns the claims of `report` about the VM.
pub fn describe_hcl_claims(report: &HclReport) -> Value {
    let claims: Value = serde_json::from_slice(report.claims).unwrap_or_default();
    let vm = &claims["vm-configuration"];
    remove_nulls(json!({
        "technology": report.technology,
        "secure_boot": vm["secure-boot"],
        "tpm_persisted": vm["tpm-persisted"],
        "vm_unique_id": vm["vmUniqueId"],
    }))
}
