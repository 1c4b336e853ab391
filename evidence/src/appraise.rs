//! Verifies evidence against the requirements of one kind in a signed policy.

use ravelin_proto::policy::{Kind, Platform};
use ravelin_proto::status::{Proof, Trust};

use crate::boot::Boot;
use crate::key::{PublicArea, Signature};
use crate::platform::{self, Identity};
use crate::policy::VerifiedPolicy;
use crate::quote::{Quote, VerifiedQuote};
use crate::{Bank, Evidence, Statement, VerificationError, requires};

/// The verifier's inputs that do not come from the evidence.
#[derive(Clone, Copy, Debug)]
pub struct Expected<'a> {
    /// The policy that must be in force.
    pub policy: &'a VerifiedPolicy,
    /// Fresh random bytes from the verifier's operating system.
    pub nonce: &'a [u8],
    /// The time, in seconds since 1970.
    pub now: u64,
    /// The TPMT_PUBLIC of an endorsement key, if the verifier has itself just proven that one TPM
    /// has both it and the attestation key.
    pub endorsement_key: Option<&'a [u8]>,
}

/// Evidence that met every requirement of its kind.
#[derive(Clone, Debug)]
pub struct Appraisal {
    trust: Trust,
    identity: Option<Identity>,
    key_name: Vec<u8>,
    quote: VerifiedQuote,
}

impl Appraisal {
    /// The trust decision. If no certificate identifies the instance, its id is the key's Name in
    /// hex.
    pub fn trust(&self) -> &Trust {
        &self.trust
    }

    /// The certified identity, or `None` if the key is only pinned.
    pub fn identity(&self) -> Option<&Identity> {
        self.identity.as_ref()
    }

    /// The attestation key's Name.
    pub fn key_name(&self) -> &[u8] {
        &self.key_name
    }

    pub fn quote(&self) -> &VerifiedQuote {
        &self.quote
    }
}

/// Verifies `evidence` against the kind in its statement. The caller must check that it comes from
/// the intended machine, by the instance id or the key's Name.
pub fn appraise(evidence: &Evidence, expected: &Expected) -> Result<Appraisal, VerificationError> {
    let Kind { callers, requires, allows } = check_statement(&evidence.statement, expected)?;
    requires::check(requires).map_err(|reason| {
        VerificationError::new(
            "policy",
            "requirements that can be checked",
            "others",
            reason.to_string(),
        )
    })?;
    let (key, quote) = check_quote(evidence)?;
    let required_pcrs = requires::select_pcrs(requires);
    let bank = requires::select_bank(requires);
    if !quote.pcrs().keys().eq(&required_pcrs) || bank.is_some_and(|bank| bank != quote.bank()) {
        return Err(VerificationError::new(
            "quoted PCR selection",
            format!("{} PCRs {required_pcrs:?}", bank.unwrap_or(quote.bank())),
            format!("{} PCRs {:?}", quote.bank(), quote.pcrs().keys()),
            "The quote was made for other requirements, or the TPM lacks that bank",
        ));
    }
    let identity = platform::verify_platform(evidence, expected, requires, &key, &quote)?;
    Boot::new(evidence, &quote).check(requires, evidence.statement.simulator)?;
    let simulator = evidence.statement.simulator.then_some(Platform::Simulator);
    let required_platform = Some(requires.platform).filter(|platform| *platform != Platform::Any);
    let certified = identity.as_ref();
    let platform = certified.map(|identity| identity.platform).or(required_platform).or(simulator);
    let instance = certified.and_then(|identity| identity.instance.clone());
    let trust = Trust {
        kind: evidence.statement.kind.clone(),
        platform: platform.map(|platform| platform.to_string()),
        proof: if certified.is_some() { Proof::Certified } else { Proof::Pinned },
        instance: instance.or_else(|| Some(hex::encode(&key.name))),
        policy: expected.policy.id(),
        callers: callers.clone(),
        allows: allows.clone(),
        expiries: certified.map(Identity::expiries).unwrap_or_default(),
    };
    Ok(Appraisal { trust, identity, key_name: key.name, quote })
}

fn check_statement<'a>(
    statement: &Statement,
    expected: &Expected<'a>,
) -> Result<&'a Kind, VerificationError> {
    let Expected { policy, nonce, .. } = *expected;
    if !Statement::NONCE_BYTES.contains(&nonce.len()) {
        let (min_length, max_length) = Statement::NONCE_BYTES.into_inner();
        return Err(VerificationError::new(
            "nonce",
            format!("{min_length} to {max_length} bytes"),
            nonce.len().to_string(),
            "Use new random bytes each time, as from `openssl rand -hex 32`",
        ));
    }
    for (field, expected_value, actual_value, cause) in [
        ("nonce", nonce, &statement.nonce[..], "The evidence answers another request: ask again"),
        ("owner", &policy.owner(), &statement.owner, "The machine is enrolled to another owner"),
        ("policy", &policy.digest(), &statement.policy, "The machine has another policy or serial"),
    ] {
        if expected_value != actual_value {
            return Err(VerificationError::new(
                field,
                hex::encode(expected_value),
                hex::encode(actual_value),
                cause,
            ));
        }
    }
    let kinds = &policy.policy().kinds;
    kinds.get(&statement.kind).ok_or_else(|| {
        VerificationError::new(
            "kind",
            format!("one of {:?}", kinds.keys()),
            format!("{:?}", statement.kind),
            "The policy does not have the kind that the machine is enrolled as",
        )
    })
}

/// Verifies the quote, and returns the attestation key and the PCR values that it signed. It does
/// not check which machine has that key.
pub fn check_quote(evidence: &Evidence) -> Result<(PublicArea, VerifiedQuote), VerificationError> {
    let key = PublicArea::parse(&evidence.key)?;
    key.check_attestation_attributes()?;
    let (signature, hash) = Signature::parse(&evidence.signature)?;
    let Evidence { quote, bank, pcrs, statement, .. } = evidence;
    if [hash, *bank].contains(&Bank::Sha1) {
        return Err(VerificationError::new(
            "hash algorithm",
            "sha256 or stronger",
            format!("a {hash} signature of the {bank} bank"),
            "SHA-1 is broken: switch the TPM's SHA-256 bank on in the firmware",
        ));
    }
    let quote = Quote { attest: quote, signature, hash, bank: *bank, pcrs };
    quote.verify(&key.key, &statement.qualifying_data()).map(|quote| (key, quote))
}
