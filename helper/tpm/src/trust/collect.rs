//! Collects this machine's evidence, and verifies it.

use std::time::SystemTime;

use ravelin_evidence::cert::{self, Certificate};
use ravelin_evidence::platform::identify;
use ravelin_evidence::policy::VerifiedPolicy;
use ravelin_evidence::{Bank, Evidence, Expected, Statement, appraise, chain, requires};
use ravelin_proto::policy::{Platform, Requires};
use ravelin_proto::status::{Proof, Trust};
use ravelin_tpm_protocol::FileId;

use super::platform::{self, Vendor};
use super::{chain_cache, generate_random, nitro};
use crate::Error;
use crate::monitor::Monitor;
use crate::tpm::{Key, Tpm};

pub const MAX_CHAIN_BYTES: usize = 1 << 20;
const MAX_EVENT_LOG_BYTES: usize = 8 << 20;
const MAX_SYSTEMD_LOG_BYTES: usize = 2 << 20;
/// A quote is repeated if a PCR changes during it.
const MAX_QUOTE_ATTEMPTS: usize = 5;

/// Collects evidence from a TPM in which Ravelin's attestation key is loaded.
pub struct Collector<'a> {
    monitor: &'a Monitor,
    pub tpm: &'a mut Tpm,
    pub key: Key,
    /// CA certificates to use instead of the stored ones.
    pub chain_override: Option<Vec<u8>>,
}

impl<'a> Collector<'a> {
    pub fn new(monitor: &'a Monitor, tpm: &'a mut Tpm) -> Result<Self, Error> {
        let key = tpm.load_attestation_key()?;
        Ok(Self { monitor, tpm, key, chain_override: None })
    }

    fn read_chain(&self) -> Result<Vec<u8>, Error> {
        match &self.chain_override {
            Some(chain) => Ok(chain.clone()),
            None => Ok(self.monitor.read_file(FileId::Chain, MAX_CHAIN_BYTES)?.unwrap_or_default()),
        }
    }

    /// Verifies that this machine currently meets the requirements of `kind`.
    pub fn verify_machine(&mut self, policy: &VerifiedPolicy, kind: &str) -> Result<Trust, Error> {
        let required_platform = get_requirements(policy, kind)?.platform;
        if required_platform == Platform::Any && !self.tpm.is_simulator {
            // Certification is not needed here, but `status` and outside verifiers can use it.
            let detected_platform = platform::detect_platform(self.tpm)?;
            let has_roots = self.read_chain().is_ok_and(|chain| !chain.is_empty());
            if (detected_platform == Platform::Aws
                || detected_platform != Platform::Any && has_roots)
                && let Ok(trust) = self.verify_platform(detected_platform, policy, kind)
            {
                return Ok(trust);
            }
        }
        self.verify_platform(required_platform, policy, kind)
    }

    fn verify_platform(
        &mut self,
        platform: Platform,
        policy: &VerifiedPolicy,
        kind: &str,
    ) -> Result<Trust, Error> {
        let nonce = generate_random()?;
        let requires = get_requirements(policy, kind)?;
        let statement = Statement::new(&nonce, policy, kind, self.tpm.is_simulator);
        let (mut evidence, vendor) = self.collect_credentials(platform, requires, statement)?;
        chain_cache::select_chain(self.monitor, &mut evidence, |pair| is_anchored(pair, requires));
        if let Vendor::Endorsement(_) = vendor {
            self.monitor.extend_timeout();
        }
        let endorsement = vendor.load_endorsement_key(self.tpm)?;
        self.add_quote(&mut evidence, &vendor, endorsement.as_ref(), requires)?;
        let endorsement_key = endorsement.as_ref().map(|key| &key.public[..]);
        let expected = Expected { policy, nonce: &nonce, now: get_unix_time(), endorsement_key };
        let appraisal = appraise(&evidence, &expected)?;
        match (platform, appraisal.trust().proof) {
            (Platform::Any | Platform::Simulator, _) | (_, Proof::Certified) => {
                Ok(appraisal.trust().clone())
            }
            _ => Err(Error::NotCertified(platform)),
        }
    }

    /// Collects evidence for a remote verifier, which cannot use an endorsement key.
    pub fn collect_evidence(
        &mut self,
        platform: Platform,
        nonce: &[u8],
        policy: &VerifiedPolicy,
        kind: &str,
    ) -> Result<Evidence, Error> {
        let requires = get_requirements(policy, kind)?;
        let statement = Statement::new(nonce, policy, kind, self.tpm.is_simulator);
        let (mut evidence, vendor) = self.collect_credentials(platform, requires, statement)?;
        chain_cache::select_chain(self.monitor, &mut evidence, |pair| is_anchored(pair, requires));
        self.add_quote(&mut evidence, &vendor, None, requires).map(|()| evidence)
    }

    /// Collects evidence under no policy, from which one can be drafted.
    pub fn collect_survey(&mut self) -> Result<Evidence, Error> {
        let statement = Statement { simulator: self.tpm.is_simulator, ..Statement::default() };
        // Requiring a command line selects every PCR that a draft can use.
        let requires = Requires { cmdline: vec![String::new()], ..Requires::default() };
        let detected_platform = platform::detect_platform(self.tpm)?;
        let (mut evidence, vendor) =
            self.collect_credentials(detected_platform, &requires, statement)?;
        // The chain service reads the TPM's current certificate here, so it is never substituted.
        if !evidence.certificate.is_empty() {
            evidence.chain.extend(chain_cache::read_cache(self.monitor));
        }
        self.add_quote(&mut evidence, &vendor, None, &requires).map(|()| evidence)
    }

    /// Starts the evidence with the platform's certificates.
    fn collect_credentials(
        &mut self,
        platform: Platform,
        requires: &Requires,
        statement: Statement,
    ) -> Result<(Evidence, Vendor), Error> {
        let mut evidence = Evidence { statement, ..Evidence::default() };
        // A software TPM's certificates prove nothing, so none is loaded.
        let platform = if self.tpm.is_simulator { Platform::Simulator } else { platform };
        if ![Platform::Any, Platform::Simulator, Platform::Aws].contains(&platform) {
            evidence.chain.push(self.read_chain()?);
        }
        let is_usable = |evidence: &Evidence| is_anchored(evidence, requires);
        let vendor = platform::load_credentials(self.tpm, platform, &mut evidence, is_usable)?;
        Ok((evidence, vendor))
    }

    /// Adds a quote to `evidence`, and the logs that replay to it.
    fn add_quote(
        &mut self,
        evidence: &mut Evidence,
        vendor: &Vendor,
        endorsement: Option<&Key>,
        requires: &Requires,
    ) -> Result<(), Error> {
        let signer = if let Vendor::Signer(key) = vendor { key } else { &self.key };
        let pcrs = &requires::select_pcrs(requires);
        let bank = match vendor {
            Vendor::Nitro => Bank::Sha384,
            _ => {
                requires::select_bank(requires).map_or_else(|| find_measured_bank(self.tpm), Ok)?
            }
        };
        let qualifying_data = evidence.statement.qualifying_data();
        evidence.key = signer.public.clone();
        evidence.bank = bank;
        for _ in 0..MAX_QUOTE_ATTEMPTS {
            evidence.pcrs = self.tpm.read_pcrs(bank, pcrs)?.ok_or(Error::BankDisabled(bank))?;
            (evidence.quote, evidence.signature) =
                self.tpm.quote(signer, endorsement, &qualifying_data, bank, &evidence.pcrs)?;
            if let Vendor::Nitro = vendor {
                evidence.nitro_document =
                    nitro::request_document(self.monitor, self.tpm, &qualifying_data)?;
            }
            // A log that cannot be read fails only the requirements that need it.
            let read_log =
                |id, limit| self.monitor.read_file(id, limit).ok().flatten().unwrap_or_default();
            evidence.event_log = read_log(FileId::EventLog, MAX_EVENT_LOG_BYTES);
            evidence.systemd_log = read_log(FileId::SystemdLog, MAX_SYSTEMD_LOG_BYTES);
            evidence.cmdline = super::cmdline::read_cmdline(self.monitor)?;
            if self.tpm.read_pcrs(bank, pcrs)?.as_ref() == Some(&evidence.pcrs) {
                return Ok(());
            }
        }
        Err(Error::UnstablePcrs { pcrs: pcrs.clone(), attempt_count: MAX_QUOTE_ATTEMPTS })
    }
}

fn get_requirements<'a>(policy: &'a VerifiedPolicy, kind: &str) -> Result<&'a Requires, Error> {
    let kinds = &policy.policy().kinds;
    kinds.get(kind).map(|kind| &kind.requires).ok_or_else(|| Error::UnknownKind {
        kind: kind.to_owned(),
        available: kinds.keys().cloned().collect(),
    })
}

/// Returns the first bank that the firmware measured into, or else the first that is enabled.
fn find_measured_bank(tpm: &mut Tpm) -> Result<Bank, Error> {
    let mut unmeasured = None;
    for bank in [Bank::Sha256, Bank::Sha384, Bank::Sha512] {
        match tpm.read_pcrs(bank, &[0].into())? {
            Some(pcrs) if pcrs[&0].iter().any(|byte| *byte != 0) => return Ok(bank),
            Some(_) => unmeasured = unmeasured.or(Some(bank)),
            None => {}
        }
    }
    unmeasured.ok_or(Error::OnlySha1Bank)
}

fn get_unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}

/// Whether the evidence's certificate chains to a root that could certify this kind.
fn is_anchored(evidence: &Evidence, requires: &Requires) -> bool {
    let Evidence { certificate, chain, .. } = evidence;
    if requires.platform != Platform::CustomCa {
        return identify(certificate, chain, get_unix_time()).is_ok();
    }
    cert::split_certificates(certificate)
        .first()
        .and_then(|der| Certificate::parse(der).ok())
        .is_some_and(|leaf| {
            chain::verify(&leaf, chain, get_unix_time(), |ca| requires.cas.contains(ca)).is_ok()
        })
}
