//! Determines the platform and the instance that a vendor's signature proves.

pub mod aws;
pub mod azure;
mod gce;

use ravelin_proto::policy::{Platform, Requires};
use ravelin_proto::status::Expiry;

use crate::cert::{self, Certificate};
use crate::chain::{self, VerifiedChain};
use crate::error::format_alternatives;
use crate::key::{PublicArea, PublicKey};
use crate::quote::VerifiedQuote;
use crate::{Evidence, Expected, VerificationError, roots};

/// The identity that a trusted CA certifies for a key. It does not prove possession of that key.
#[derive(Clone, Debug)]
pub struct Identity {
    /// The platform that the root certificate belongs to.
    pub platform: Platform,
    /// The cloud's id for the VM.
    pub instance: Option<String>,
    /// The VM's name on GCE, or its certificate's on Azure.
    pub name: Option<String>,
    /// GCE's project id.
    pub project: Option<String>,
    /// GCE's project number.
    pub project_number: Option<String>,
    /// On GCE and AWS.
    pub region: Option<String>,
    /// On GCE.
    pub zone: Option<String>,
    /// Whether the VM is confidential. Only Azure's certificates state this.
    pub confidential: Option<bool>,
    chain: VerifiedChain,
}

impl Identity {
    fn new(platform: Platform, chain: VerifiedChain) -> Self {
        Self {
            platform,
            instance: None,
            name: None,
            project: None,
            project_number: None,
            region: None,
            zone: None,
            confidential: None,
            chain,
        }
    }

    pub fn chain(&self) -> &VerifiedChain {
        &self.chain
    }

    pub(crate) fn expiries(&self) -> Vec<Expiry> {
        let entries = self.chain.entries();
        // Below AWS's root, each certificate is valid for hours or days, and is renewed with each
        // document.
        let short_lived_count = if self.platform == Platform::Aws { entries.len() - 1 } else { 0 };
        let long_lived = entries[short_lived_count..].iter();
        long_lived
            .map(|entry| Expiry { subject: entry.subject.clone(), not_after: entry.not_after })
            .collect()
    }

    fn check(&self, requires: &Requires) -> Result<(), VerificationError> {
        for (key, allowed, found) in [
            ("project", &requires.project, [&self.project, &self.project_number]),
            ("region", &requires.region, [&self.region, &None]),
            ("zone", &requires.zone, [&self.zone, &None]),
            ("instance", &requires.instance, [&self.instance, &None]),
        ] {
            let found: Vec<_> = found.into_iter().flatten().cloned().collect();
            let is_match =
                |value: &String| found.iter().any(|actual| actual.eq_ignore_ascii_case(value));
            if !allowed.is_empty() && !allowed.iter().any(is_match) {
                let found =
                    found.first().map_or_else(|| "none".into(), |actual| format!("{actual:?}"));
                let cause = "This VM is not one that the kind is meant for";
                return Err(VerificationError::new(
                    key,
                    format_alternatives(allowed),
                    found,
                    cause,
                ));
            }
        }
        if requires.confidential && self.confidential == Some(false) {
            return Err(build_not_confidential_error());
        }
        Ok(())
    }
}

pub(crate) fn build_not_confidential_error() -> VerificationError {
    let cause = "Confidential computing is chosen when a VM is created";
    VerificationError::new("confidential", "a confidential VM", "an ordinary one", cause)
}

/// Returns the identity in the first certificate of `file`, if it chains to a built-in root.
pub fn identify(file: &[u8], chain: &[Vec<u8>], now: u64) -> Result<Identity, VerificationError> {
    identify_certificate(&Certificate::parse(&get_first_certificate(file)?)?, chain, now)
}

fn get_first_certificate(file: &[u8]) -> Result<Vec<u8>, VerificationError> {
    cert::split_certificates(file)
        .into_iter()
        .next()
        .ok_or_else(|| build_missing_proof_error("a certificate"))
}

fn build_missing_proof_error(proof: &str) -> VerificationError {
    VerificationError::new(
        "platform",
        format!("{proof} from the TPM"),
        "none",
        "This is another platform, or a VM that is given none, such as a Shielded VM that is not \
         confidential. Platform any accepts it as pinned",
    )
}

fn identify_certificate(
    leaf: &Certificate,
    files: &[Vec<u8>],
    now: u64,
) -> Result<Identity, VerificationError> {
    let chain = chain::verify(leaf, files, now, |root| roots::find_platform(root).is_some())?;
    let platform = roots::find_platform(&chain.root().fingerprint).expect("the root was trusted");
    let mut identity = Identity::new(platform, chain);
    match platform {
        Platform::Gce if !leaf.is_ca() => gce::fill_identity(leaf, &mut identity)?,
        Platform::Azure if !leaf.is_ca() => azure::fill_identity(leaf, &mut identity)?,
        _ => {}
    }
    Ok(identity)
}

fn check_platform(expected: Platform, found: Platform) -> Result<(), VerificationError> {
    if expected == found || expected == Platform::Any {
        return Ok(());
    }
    let cause = match (expected, found) {
        (_, Platform::Simulator) => "A helper run with --dev is always the simulator",
        (Platform::Simulator, _) => "Only a helper run with --dev is the simulator",
        _ => "The kind is meant for another platform",
    };
    let found = if found == Platform::Any { "a real machine" } else { found.name() };
    Err(VerificationError::new("platform", expected.name(), found, cause))
}

/// Returns the certified identity, or `None` if a pinned key meets the requirements.
pub(crate) fn verify_platform(
    evidence: &Evidence,
    expected: &Expected,
    requires: &Requires,
    key: &PublicArea,
    quote: &VerifiedQuote,
) -> Result<Option<Identity>, VerificationError> {
    if evidence.statement.simulator {
        return check_platform(requires.platform, Platform::Simulator).map(|()| None);
    }
    let by_document = || {
        if evidence.nitro_document.is_empty() {
            return Err(build_missing_proof_error("a NitroTPM document"));
        }
        let document = aws::Document::parse(&evidence.nitro_document)?;
        let identity = document.identify(expected.now)?;
        document.check_covers(&evidence.statement.qualifying_data(), quote).map(|()| Some(identity))
    };
    let by_certificate = || identify_by_certificate(evidence, expected, requires, &key.key);
    let identity = match requires.platform {
        Platform::Simulator => {
            return check_platform(requires.platform, Platform::Any).map(|()| None);
        }
        Platform::Any => by_document().or_else(|_| by_certificate()).unwrap_or(None),
        Platform::Aws => by_document()?,
        _ => by_certificate()?,
    };
    identity.map(|identity| identity.check(requires).map(|()| identity)).transpose()
}

fn identify_by_certificate(
    evidence: &Evidence,
    expected: &Expected,
    requires: &Requires,
    key: &PublicKey,
) -> Result<Option<Identity>, VerificationError> {
    let der = get_first_certificate(&evidence.certificate)?;
    let leaf = Certificate::parse(&der)?;
    let identity = if requires.platform == Platform::CustomCa {
        let is_listed = |ca: &[u8; 32]| requires.cas.contains(ca);
        Identity::new(
            Platform::CustomCa,
            chain::verify(&leaf, &evidence.chain, expected.now, is_listed)?,
        )
    } else {
        identify_certificate(&leaf, &evidence.chain, expected.now)?
    };
    check_platform(requires.platform, identity.platform)?;
    match (identity.platform, expected.endorsement_key) {
        (Platform::Gce, _) => check_key(&leaf, leaf.is_for_signing(), Some(key), "attestation")?,
        (Platform::Azure, _) => {
            check_key(&leaf, leaf.is_for_signing(), Some(key), "attestation")?;
            azure::check_report(&evidence.hcl_report, key)?;
        }
        (Platform::Aws, _) => return Err(build_missing_proof_error("a NitroTPM document")),
        // An endorsement key cannot sign, so a remote verifier cannot bind it to the quote.
        (_, None) if leaf.is_for_decryption() => return Ok(None),
        (_, proven) => {
            let proven = proven.map(PublicArea::parse).transpose()?.map(|area| area.key);
            check_key(&leaf, leaf.is_for_decryption(), proven.as_ref(), "endorsement")?;
        }
    }
    Ok(Some(identity))
}

fn check_key(
    leaf: &Certificate,
    has_role: bool,
    proven_key: Option<&PublicKey>,
    role: &str,
) -> Result<(), VerificationError> {
    let found = if !has_role {
        "one for a key with another use"
    } else if proven_key.is_none() || leaf.key().as_ref() != proven_key {
        "one for a key that this TPM has not shown that it holds"
    } else {
        return Ok(());
    };
    Err(VerificationError::new(
        "platform",
        format!("a certificate for this TPM's {role} key"),
        found,
        "The certificate was copied from another machine, or the key was replaced",
    ))
}
