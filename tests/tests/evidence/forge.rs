//! A fake TPM and firmware that sign and log arbitrary data, which real ones do not. The captures,
//! and the helper's suites on swtpm, show that the formats are correct.

use ravelin_evidence::log::EventLog;
use ravelin_evidence::policy::{self, VerifiedPolicy};
use ravelin_evidence::{
    Appraisal, Bank, Evidence, Expected, Pcrs, Statement, VerificationError, appraise, requires,
};
use ravelin_proto::policy::{Kind, Policy, Requires};
use ring::rand::SystemRandom;
use ring::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, Ed25519KeyPair};

pub const NONCE: [u8; 16] = [0x5a; 16];
/// A day in 2030.
pub const NOW: u64 = 1_900_000_000;
pub const ATTESTING: u32 = 0x0005_0472;

pub fn owner_key(seed: u8) -> Ed25519KeyPair {
    Ed25519KeyPair::from_seed_unchecked(&[seed; 32]).unwrap()
}

/// A policy with the one kind `ci`.
pub fn policy(requires: Requires) -> Policy {
    let kind = Kind { callers: Default::default(), requires, allows: Default::default() };
    Policy { name: "acme".into(), serial: 7, kinds: [("ci".into(), kind)].into() }
}

fn encode_tpm2b(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u16).to_be_bytes(), bytes].concat()
}

/// The TPMT_PUBLIC of a P-256 key.
pub fn public_area(key: &rcgen::KeyPair, attributes: u32) -> Vec<u8> {
    let (x, y) = key.public_key_raw()[1..].split_at(32);
    let parameters = [0, 0, 0, 0x10, 0, 0x18, 0, 0x0b, 0, 3, 0, 0x10];
    [
        &[0, 0x23, 0, 0x0b],
        &attributes.to_be_bytes(),
        &parameters[..],
        &encode_tpm2b(x),
        &encode_tpm2b(y),
    ]
    .concat()
}

pub fn ecdsa(
    scheme: &'static ring::signature::EcdsaSigningAlgorithm,
    key: &rcgen::KeyPair,
    message: &[u8],
) -> Vec<u8> {
    let random = SystemRandom::new();
    let key = EcdsaKeyPair::from_pkcs8(scheme, key.serialized_der(), &random).unwrap();
    key.sign(&random, message).unwrap().as_ref().to_vec()
}

pub struct Machine {
    pub key: rcgen::KeyPair,
    /// All PCR values. A quote covers a subset.
    pub pcrs: Pcrs,
    pub evidence: Evidence,
    pub signed_policy: Vec<u8>,
    pub policy: VerifiedPolicy,
    pub endorsement_key: Option<Vec<u8>>,
}

impl Machine {
    /// Creates a machine with a valid boot and Secure Boot on.
    pub fn new(requires: Requires) -> Self {
        let bank = requires::select_bank(&requires).unwrap_or_default();
        let signed_policy = policy::sign(&policy(requires), &owner_key(1)).unwrap();
        let policy = policy::verify(&signed_policy, None).unwrap();
        let key = crate::pki::generate_p256_key();
        let evidence = Evidence {
            statement: Statement::new(&NONCE, &policy, "ci", false),
            key: public_area(&key, ATTESTING),
            bank,
            ..Evidence::default()
        };
        Self { key, pcrs: Pcrs::default(), evidence, signed_policy, policy, endorsement_key: None }
            .with_boot_events(&build_valid_boot_events())
    }

    /// Measures these events and logs them.
    pub fn with_boot_events(mut self, events: &[Event]) -> Self {
        let bank = self.evidence.bank;
        self.evidence.event_log = log(bank, events);
        let log = EventLog::parse(&self.evidence.event_log).unwrap();
        self.pcrs = (0..24).map(|pcr| (pcr, log.replay_pcr(bank, pcr))).collect();
        self
    }

    /// Extends `pcr` with `text`, without logging an event.
    pub fn extend(&mut self, pcr: u8, text: &str) {
        let bank = self.evidence.bank;
        let value = self.pcrs.get_mut(&pcr).unwrap();
        *value = bank.hash([&*value, &bank.hash([text])]);
    }

    /// Quotes the PCRs that the policy needs.
    pub fn quote(&mut self) {
        let required_pcrs = requires::select_pcrs(&self.policy.policy().kinds["ci"].requires);
        self.quote_pcrs(required_pcrs);
    }

    pub fn quote_pcrs(&mut self, pcrs: impl IntoIterator<Item = u8>) {
        let evidence = &mut self.evidence;
        evidence.pcrs = pcrs.into_iter().map(|pcr| (pcr, self.pcrs[&pcr].clone())).collect();
        let selection: u32 = evidence.pcrs.keys().map(|pcr| 1 << pcr).sum();
        evidence.quote = [
            &b"\xffTCG\x80\x18\0\0"[..],
            &encode_tpm2b(&evidence.statement.qualifying_data()),
            &[0; 25],
            &1_u32.to_be_bytes(),
            &evidence.bank.id().to_be_bytes(),
            &[3],
            &selection.to_le_bytes()[..3],
            &encode_tpm2b(&Bank::Sha256.hash(evidence.pcrs.values())),
        ]
        .concat();
        self.sign();
    }

    /// Signs the current contents of the quote.
    pub fn sign(&mut self) {
        let signature = ecdsa(&ECDSA_P256_SHA256_FIXED_SIGNING, &self.key, &self.evidence.quote);
        self.evidence.signature = [
            vec![0, 0x18, 0, 0x0b],
            encode_tpm2b(&signature[..32]),
            encode_tpm2b(&signature[32..]),
        ]
        .concat();
    }

    /// Verifies the current evidence, without quoting again.
    pub fn verify_evidence(&self) -> Result<Appraisal, VerificationError> {
        let expected = Expected {
            policy: &self.policy,
            nonce: &NONCE,
            now: NOW,
            endorsement_key: self.endorsement_key.as_deref(),
        };
        appraise(&Evidence::decode(&self.evidence.encode())?, &expected)
    }

    pub fn appraise(&mut self) -> Result<Appraisal, VerificationError> {
        self.quote();
        self.verify_evidence()
    }
}

pub const NO_ACTION: u32 = 3;
pub const SEPARATOR: u32 = 4;
pub const VARIABLE: u32 = 0x8000_0001;
pub const APPLICATION: u32 = 0x8000_0003;
pub const ACTION: u32 = 0x8000_0007;
pub const AUTHORITY: u32 = 0x8000_00e0;

#[derive(Clone)]
pub struct Event {
    pub pcr: u32,
    pub kind: u32,
    pub measured: Vec<u8>,
    pub data: Vec<u8>,
}

pub fn event(pcr: u32, kind: u32, data: impl AsRef<[u8]>) -> Event {
    Event { pcr, kind, measured: data.as_ref().to_vec(), data: data.as_ref().to_vec() }
}

pub fn utf16(text: &str) -> Vec<u8> {
    text.encode_utf16().flat_map(u16::to_le_bytes).collect()
}

pub fn variable(kind: u32, name: &str, value: &[u8]) -> Event {
    let global = hex::decode("61dfe48bca93d211aa0d00e098032b8c").unwrap();
    let lengths = [name.len(), value.len()].map(|length| (length as u64).to_le_bytes()).concat();
    event(7, kind, [global, lengths, utf16(name), value.to_vec()].concat())
}

pub fn build_valid_boot_events() -> Vec<Event> {
    vec![
        variable(VARIABLE, "SecureBoot", &[1]),
        variable(VARIABLE, "db", b"keys"),
        event(7, SEPARATOR, [0; 4]),
        variable(AUTHORITY, "db", b"key"),
        event(4, APPLICATION, "a boot loader"),
        event(0, 8, "firmware"),
        event(0, SEPARATOR, [0; 4]),
    ]
}

/// A crypto-agile log with one bank.
pub fn log(bank: Bank, events: &[Event]) -> Vec<u8> {
    let with_length_prefix = |data: &[u8]| [&(data.len() as u32).to_le_bytes(), data].concat();
    let id = bank.id().to_le_bytes();
    let size = (bank.size() as u16).to_le_bytes();
    let header = [&b"Spec ID Event03\0\0\0\0\0\0\x02\0\x02\x01\0\0\0"[..], &id, &size, &[0]];
    let mut log =
        [&[0, 0, 0, 0, 3, 0, 0, 0], &[0; 20][..], &with_length_prefix(&header.concat())].concat();
    for Event { pcr, kind, measured, data } in events {
        log.extend([*pcr, *kind, 1].map(u32::to_le_bytes).concat());
        log.extend([&id[..], &bank.hash([measured]), &with_length_prefix(data)].concat());
    }
    log
}
