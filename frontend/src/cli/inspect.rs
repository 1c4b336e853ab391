//! `ravelin inspect`: describes one file. It checks no freshness, so its output is not a proof.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use ravelin_evidence::boot::{self, SecureBoot, cmdline};
use ravelin_evidence::cert::{self, Certificate};
use ravelin_evidence::chain::{self, VerifiedChain};
use ravelin_evidence::key::PublicArea;
use ravelin_evidence::log::EventLog;
use ravelin_evidence::platform::aws::Document;
use ravelin_evidence::platform::azure::HclReport;
use ravelin_evidence::platform::{self, Identity};
use ravelin_evidence::{Bank, Evidence, VerificationError};
use serde_json::{Map, Value, json};

use crate::evidence::{
    ChainOptions, describe_hcl_claims, describe_instance, describe_pcrs, find_leaf,
};
use crate::exit_code::ExitCode;
use crate::files;
use crate::json::{self, merge_objects, remove_nulls};

/// ARK-Milan and ARK-Genoa. They certify a processor and not a platform, so no policy uses them.
const AMD_ROOTS: [&str; 2] = [
    "69d063b45344d26a2e94e1f4210de49ef555308287d4c174445c95639a540bcd",
    "4c6598d19c18719c5dfd4a7d335f674e5bfe1d8f800cea2cf270c10d103db2f1",
];

#[derive(clap::Args)]
pub struct Args {
    file: PathBuf,
    #[command(flatten)]
    chain: ChainOptions,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let (file, ca_certificates, now) =
        (files::read(&args.file)?, args.chain.read_certificates()?, args.chain.get_time());
    let ders = cert::split_certificates(&file);
    let (file_type, description) = if Evidence::has_magic(&file) {
        ("evidence", describe_evidence(&file, &ca_certificates, now))
    } else if file.starts_with(HclReport::MAGIC) {
        ("hcl-report", describe_hcl_report(&file, &ca_certificates, now))
    } else if Document::has_magic(&file) {
        ("nitrotpm-document", describe_document(&file, now))
    } else if let Some(leaf) = find_leaf(&ders) {
        ("certificate", describe_certificate(leaf, &[&ders[..], &ca_certificates].concat(), now))
    } else {
        let log = EventLog::parse(&file)
            .map_err(|error| anyhow!("read as an event log, it has {}", error.found));
        let log = log.with_context(|| {
            let file_types =
                "event log, certificate, NitroTPM document, HCL report or evidence file";
            format!("{} is no {file_types}", args.file.display())
        })?;
        ("event-log", Ok(describe_event_log(&log)))
    };
    let code = if description.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE };
    let description = description.unwrap_or_else(|error| describe_identity(&Err(error)));
    json::print_value(&merge_objects(description, json!({ "type": file_type })), args.json)?;
    Ok(code)
}

fn describe_event_log(log: &EventLog) -> Value {
    let banks = log.banks();
    let replayed_pcrs =
        banks.iter().map(|bank| (bank.to_string(), describe_pcrs(&log.replay(*bank))));
    // The bank that the helper would quote.
    let bank = banks.iter().copied().find(|bank| *bank != Bank::Sha1).unwrap_or(Bank::Sha1);
    let secure_boot = boot::read_secure_boot(log, bank);
    let grub = cmdline::find_grub_cmdlines(log, bank).and_then(|lines| lines.last().copied());
    remove_nulls(json!({
        "format": if log.is_crypto_agile() { "crypto-agile" } else { "sha1-legacy" },
        "events": log.record_count(),
        "pcrs": replayed_pcrs.collect::<Map<_, _>>(),
        "secure_boot": secure_boot == SecureBoot::On,
        "secure_boot_state": secure_boot.to_string(),
        "startup_locality": log.locality(),
        "gce_confidential": boot::read_gce_technology(log, bank),
        "grub_cmdline": grub.map(String::from_utf8_lossy),
    }))
}

fn describe_identity(identity: &Result<Identity, VerificationError>) -> Value {
    let rest = match identity {
        Ok(identity) => {
            merge_objects(describe_instance(identity), describe_chain(identity.chain()))
        }
        Err(error) => json!({ "reason": error.to_string() }),
    };
    merge_objects(json!({ "platform": null, "instance": null }), rest)
}

fn describe_chain(chain: &VerifiedChain) -> Value {
    json!({ "chain": chain.entries().iter().map(|entry| &entry.subject).collect::<Vec<_>>() })
}

fn verify_amd_chain(
    leaf: &Certificate,
    ca_certificates: &[Vec<u8>],
    now: u64,
) -> Result<VerifiedChain, VerificationError> {
    chain::verify(leaf, ca_certificates, now, |root| {
        AMD_ROOTS.contains(&hex::encode(root).as_str())
    })
}

fn describe_certificate(
    der: &[u8],
    ca_certificates: &[Vec<u8>],
    now: u64,
) -> Result<Value, VerificationError> {
    let leaf = Certificate::parse(der)?;
    let uses = [
        (leaf.is_ca(), "ca"),
        (leaf.is_for_signing(), "attestation"),
        (leaf.is_for_decryption(), "endorsement"),
    ];
    let (not_before, not_after) = leaf.validity();
    let fields = remove_nulls(json!({
        "subject": leaf.subject(),
        "issuer": leaf.issuer(),
        "sha256": hex::encode(leaf.fingerprint()),
        "key_use": uses.iter().find(|(is_set, _)| *is_set).map(|(_, name)| name),
        "not_before": not_before,
        "not_after": not_after,
        "expires": chain::format_date(not_after),
    }));
    let mut proven = describe_identity(&platform::identify(der, ca_certificates, now));
    if let Ok(chain) = verify_amd_chain(&leaf, ca_certificates, now) {
        proven = merge_objects(proven, describe_chain(&chain));
        proven["reason"] = json!("AMD's root vouches for a processor, and not for a platform");
    }
    Ok(merge_objects(fields, proven))
}

fn describe_document(bytes: &[u8], now: u64) -> Result<Value, VerificationError> {
    let document = Document::parse(bytes)?;
    let fields = json!({
        "module_id": document.module_id,
        "timestamp": document.timestamp,
        "nonce": document.nonce.as_ref().map(hex::encode),
        "pcrs": { "sha384": describe_pcrs(&document.pcrs) },
    });
    Ok(merge_objects(fields, describe_identity(&document.identify(now))))
}

fn describe_hcl_report(
    bytes: &[u8],
    ca_certificates: &[Vec<u8>],
    now: u64,
) -> Result<Value, VerificationError> {
    let fields = HclReport::parse(bytes)?.map(|report| {
        let mut candidates = ca_certificates.iter().flat_map(|der| Certificate::parse(der));
        let vcek = candidates
            .find(|certificate| certificate.key().is_some_and(|key| report.is_signed_by(&key)));
        let signed = vcek.is_some_and(|vcek| verify_amd_chain(&vcek, ca_certificates, now).is_ok());
        json!({ "claims": describe_hcl_claims(&report), "signed_by_amd": signed })
    });
    let reason = "an HCL report names no cloud: inspect the attestation key's certificate for that";
    let unproven = json!({ "platform": null, "instance": null, "reason": reason });
    Ok(merge_objects(unproven, fields.unwrap_or_default()))
}

fn describe_evidence(
    bytes: &[u8],
    ca_certificates: &[Vec<u8>],
    now: u64,
) -> Result<Value, VerificationError> {
    let evidence = Evidence::decode(bytes)?;
    let proven = if evidence.nitro_document.is_empty() {
        platform::identify(&evidence.certificate, &[&evidence.chain, ca_certificates].concat(), now)
    } else {
        Document::parse(&evidence.nitro_document).and_then(|document| document.identify(now))
    };
    let Evidence { statement, bank, .. } = &evidence;
    let fields = remove_nulls(json!({
        "note": "only `ravelin verify` shows that any of this is true",
        "nonce": hex::encode(&statement.nonce),
        "owner": hex::encode(statement.owner),
        "kind": statement.kind,
        "simulator": statement.simulator,
        "attestation_key": PublicArea::parse(&evidence.key).ok().map(|key| hex::encode(key.name)),
        "cmdline": evidence.cmdline.trim_ascii(),
        "pcrs": { bank.to_string(): describe_pcrs(&evidence.pcrs) },
        "event_log": EventLog::parse(&evidence.event_log).ok().map(|log| describe_event_log(&log)),
    }));
    Ok(merge_objects(fields, describe_identity(&proven)))
}
