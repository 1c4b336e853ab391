//! `ravelin verify`: runs the helper's checks on the evidence of an untrusted machine.

use std::path::PathBuf;

use anyhow::{Context, Result};
use ravelin_evidence::boot::{Boot, SecureBoot, cmdline};
use ravelin_evidence::platform::azure::HclReport;
use ravelin_evidence::{Appraisal, Evidence, Expected, VerificationError, appraise, policy};
use ravelin_proto::policy::Platform;
use serde_json::{Value, json};

use crate::evidence::{
    ChainOptions, describe_hcl_claims, describe_instance, describe_pcrs, parse_nonce,
};
use crate::exit_code::ExitCode;
use crate::files;
use crate::json::{self, merge_objects, remove_nulls};
use crate::print;

#[derive(clap::Args)]
pub struct Args {
    /// What `ravelin attest` wrote
    file: PathBuf,
    /// The nonce that `ravelin attest` was given
    #[arg(long, value_name = "HEX")]
    nonce: String,
    /// The signed policy that must be in force. Use your own copy, not the machine's
    #[arg(long, value_name = "SIGNED")]
    policy: PathBuf,
    /// The cloud's id for the VM or, where there is none, its attestation key's name
    #[arg(long, value_name = "ID")]
    instance: String,
    /// The kind that it must be. By default any of the policy's is accepted
    #[arg(long)]
    kind: Option<String>,
    #[command(flatten)]
    chain: ChainOptions,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let policy = policy::verify(&files::read(&args.policy)?, None)
        .with_context(|| format!("cannot use {}", args.policy.display()))?;
    let (nonce, ca_certificates) = (parse_nonce(&args.nonce)?, args.chain.read_certificates()?);
    let now = args.chain.get_time();
    let expected = Expected { policy: &policy, nonce: &nonce, now, endorsement_key: None };
    let result = Evidence::decode(&files::read(&args.file)?).and_then(|mut evidence| {
        evidence.chain.extend(ca_certificates);
        let appraisal = appraise(&evidence, &expected)?;
        check_machine(args, &appraisal)?;
        Ok(describe_appraisal(&evidence, &appraisal))
    });
    match result {
        Ok(description) => {
            json::print_value(&description, args.json)?;
            Ok(ExitCode::SUCCESS)
        }
        Err(error) => {
            print::print_note(format!("not verified: {error}"));
            if args.json {
                let description = json!({ "verified": false, "reason": error.to_string() });
                json::print_value(&merge_objects(description, json!({ "failure": error  })), true)?;
            }
            Ok(ExitCode::FAILURE)
        }
    }
}

/// Checks `--instance` and `--kind`. Otherwise any machine that meets the policy could supply the
/// evidence.
fn check_machine(args: &Args, appraisal: &Appraisal) -> Result<(), VerificationError> {
    let trust = appraisal.trust();
    let (instance, key) = (trust.instance.as_deref().unwrap_or_default(), appraisal.key_name());
    let expected_instance = args.instance.trim();
    if !expected_instance.eq_ignore_ascii_case(instance)
        && !expected_instance.eq_ignore_ascii_case(&hex::encode(key))
    {
        return Err(VerificationError::new(
            "instance",
            format!("{expected_instance:?}"),
            format!("{instance:?}"),
            "The evidence is another machine's. A VM with no certificate is known by its \
             attestation key's name, which `ravelin status` shows after enrollment",
        ));
    }
    match &args.kind {
        Some(kind) if *kind != trust.kind => Err(VerificationError::new(
            "kind",
            format!("{kind:?}"),
            format!("{:?}", trust.kind),
            "The machine is enrolled as another kind",
        )),
        _ => Ok(()),
    }
}

/// Groups the verified facts by their source: a certificate, the pinned key or the helper.
fn describe_appraisal(evidence: &Evidence, appraisal: &Appraisal) -> Value {
    let (trust, quote, identity) = (appraisal.trust(), appraisal.quote(), appraisal.identity());
    let boot = Boot::new(evidence, quote);
    let on_gce = identity.is_some_and(|identity| identity.platform == Platform::Gce);
    let parameters = Some(cmdline::strip_boot_image(&evidence.cmdline))
        .filter(|parameters| !parameters.is_empty());
    let loader = boot.cmdline().ok();
    let measured = remove_nulls(json!({
        "pcrs": { quote.bank().to_string(): describe_pcrs(quote.pcrs()) },
        "secure_boot": boot.secure_boot().ok().map(|state| state == SecureBoot::On),
        "gce_confidential": boot.gce_technology().ok().filter(|_| on_gce),
        "cmdline": loader.and(parameters),
        "cmdline_measured_by": loader.map(|loader| format!("{loader:?}").to_lowercase()),
    }));
    let (certified, pinned) = match identity {
        Some(identity) => (merge_objects(describe_instance(identity), measured), json!({})),
        None => {
            let key = json!({ "attestation_key": hex::encode(appraisal.key_name()) });
            (json!({}), merge_objects(key, measured))
        }
    };
    let hcl = HclReport::parse(&evidence.hcl_report).ok().flatten();
    let helper_claims = remove_nulls(json!({
        "kind": trust.kind,
        "policy": trust.policy,
        "platform": trust.platform.as_ref().filter(|_| identity.is_none()),
        "cmdline": parameters.filter(|_| loader.is_none()),
        "hcl_claims": hcl.as_ref().map(describe_hcl_claims),
    }));
    json!({
        "verified": true,
        "proof": trust.proof,
        "platform": trust.platform,
        "instance": trust.instance,
        "kind": trust.kind,
        "certified": certified,
        "pinned": pinned,
        "helper_says": helper_claims,
    })
}
