//! `ravelin policy init`: drafts a policy from a machine's evidence.

use std::env;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use ravelin_evidence::boot::{Boot, SecureBoot, cmdline};
use ravelin_evidence::cert::Certificate;
use ravelin_evidence::platform::{Identity, aws, identify};
use ravelin_evidence::{Evidence, VerificationError, check_quote};
use ravelin_policy::compiler::{normalize_path, validate_name};
use ravelin_policy::lint::escape_deny;
use rustix::process::getuid;

use super::key;
use crate::evidence::get_unix_time;
use crate::files;
use crate::print;

/// The firmware and devices' firmware. A cloud provider updates these without notice.
const FIRMWARE_PCRS: [u8; 2] = [0, 2];
/// The loader and kernel, and Secure Boot's keys.
const BOOT_PCRS: [u8; 2] = [4, 7];

#[derive(clap::Args)]
pub struct Options {
    /// The policy's name
    #[arg(long, default_value = "agents")]
    name: String,
    /// The kind's name
    #[arg(long, default_value = "default")]
    kind: String,
    /// Draft from what `ravelin-helper survey` or `ravelin attest` wrote, on any machine
    #[arg(long, value_name = "FILE")]
    from: Option<PathBuf>,
    /// CA certificates of the platform, as from `ravelin chain`
    #[arg(long, value_name = "PEM")]
    chain: Vec<PathBuf>,
    /// Also require this very kernel and command line and, except on a cloud, firmware. An update then needs a new policy
    #[arg(long)]
    exact: bool,
}

pub fn run(options: &Options) -> Result<String> {
    let name = validate_name(options.name.clone()).context("--name")?;
    let kind = validate_name(options.kind.clone()).context("--kind")?;
    let file = match &options.from {
        Some(path) => Ok(files::read(path)?),
        None => run_survey(),
    };
    let requires = match file {
        Ok(file) => format_requirements(Evidence::decode(&file)?, options)?,
        Err(error) if options.exact => {
            return Err(error.context("--exact needs the TPM's evidence"));
        }
        Err(error) => {
            print::print_note(format!(
                "warning: the draft requires nothing of the machine: {error:#}"
            ));
            format!("# The TPM was not read for this draft.\n{PINNED_REQUIREMENTS}")
        }
    };
    let sudo_user = env::var("SUDO_UID").ok().and_then(|uid| uid.parse().ok());
    let users = [Some(getuid().as_raw()), sudo_user].into_iter().flatten();
    let caller = users.into_iter().find(|uid| *uid != 0).unwrap_or(1000);
    Ok(format!(
        r#"# Sign with: ravelin policy sign FILE --key KEY --out SIGNED
name = "{name}"
# Raise this with every change. A machine never goes back to a lower one.
serial = 1

[kind.{key}]
# Who may run commands, by uids or gids. Root never may.
callers = {{ uids = [{caller}] }}

# What a machine must prove to be of this kind.
[kind.{key}.requires]
{requires}
# The most that a sandbox may ask for, besides the system directories. What is absent is not allowed.
[kind.{key}.allows]
{paths}# read = ["/opt"]
# net = ["*.github.com", "example.com:443"]
# A limit that is absent is not enforced.
# memory = "8G"
# pids = 4096
# cpus = 2
"#,
        key = if kind.contains('.') { quote_toml_string(&kind) } else { kind },
        paths = format_path_rules(),
    ))
}

/// Returns the evidence from `ravelin-helper survey`. This program never opens a TPM.
fn run_survey() -> Result<Vec<u8>> {
    let sibling_path = env::current_exe()?.with_file_name("ravelin-helper");
    let candidates = [sibling_path, "/usr/sbin/ravelin-helper".into()];
    let helper =
        candidates.into_iter().find(|path| path.is_file()).unwrap_or("ravelin-helper".into());
    let output =
        Command::new(helper).arg("survey").output().context("cannot run ravelin-helper")?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim_end());
    Ok(output.stdout)
}

const PINNED_REQUIREMENTS: &str =
    "# The same TPM as at enrollment. It proves nothing about the platform.
platform = \"any\"
";

fn format_requirements(mut evidence: Evidence, options: &Options) -> Result<String> {
    for path in &options.chain {
        evidence.chain.extend(files::read_certificates(path)?);
    }
    let Evidence { pcrs, statement, .. } = &evidence;
    let (_, quote) = check_quote(&evidence)?;
    let boot = Boot::new(&evidence, &quote);

    let mut text = match identify_platform(&evidence) {
        _ if statement.simulator => "platform = \"simulator\"\n".into(),
        None => PINNED_REQUIREMENTS.into(),
        Some(Ok(identity)) => format_certified_requirements(&identity, &boot),
        Some(Err(error)) => format!(
            "# This TPM has a certificate. To have the platform certified, get its CAs with\n\
             # `ravelin chain`, and give them to this command and to enroll as --chain.\n\
             # As it is: {}\n{PINNED_REQUIREMENTS}",
            error.to_string().replace(char::is_control, " "),
        ),
    };
    text += match boot.secure_boot() {
        Ok(SecureBoot::On) => "secure_boot = true\n",
        _ => "# This boot does not prove Secure Boot.\n# secure_boot = true\n",
    };
    if options.exact {
        let measured = pcrs.get(&0).is_some_and(|value| value.iter().any(|byte| *byte != 0));
        ensure!(measured || statement.simulator, "--exact: the firmware measured nothing");
        text +=
            "# These change with updates. Each takes a list, so sign the next value beforehand.\n";
        text += &match boot.cmdline() {
            Ok(_) => {
                format!(
                    "cmdline = {}\n",
                    quote_toml_string(cmdline::strip_boot_image(&evidence.cmdline))
                )
            }
            Err(_) => {
                "# The kernel command line is left out: this boot does not prove it.\n".into()
            }
        };
        let format_pcrs = |indices: [u8; 2], prefix: &str| -> String {
            let selected = pcrs.iter().filter(|(index, _)| indices.contains(index));
            selected
                .map(|(index, value)| {
                    format!("{prefix}pcrs.{index} = \"{}\"\n", hex::encode(value))
                })
                .collect()
        };
        text += &format_pcrs(BOOT_PCRS, "");
        if is_cloud_instance(&evidence, &boot) {
            text += "# The cloud provider can change the firmware at any restart, so it is not required.\n";
            text += &format_pcrs(FIRMWARE_PCRS, "# ");
        } else {
            text += &format_pcrs(FIRMWARE_PCRS, "");
        }
    }
    Ok(text)
}

/// Whether `evidence` comes from a cloud VM, with or without a verified certificate chain.
fn is_cloud_instance(evidence: &Evidence, boot: &Boot) -> bool {
    // GCE and Azure certify an attestation key. TPM manufacturers certify an endorsement key.
    Certificate::parse(&evidence.certificate)
        .is_ok_and(|certificate| certificate.is_for_signing() && !certificate.is_for_decryption())
        || !evidence.nitro_document.is_empty()
        || !evidence.hcl_report.is_empty()
        || boot.gce_technology().is_ok_and(|technology| technology.is_some())
}

/// Verifies the platform's certificate. Returns `None` if `evidence` has none.
fn identify_platform(evidence: &Evidence) -> Option<Result<Identity, VerificationError>> {
    let Evidence { nitro_document, certificate, chain, .. } = evidence;
    if !nitro_document.is_empty() {
        // Its certificates last hours, and the file may be older. A draft is only a proposal.
        let identify = |document: aws::Document| document.identify(document.timestamp / 1000);
        return Some(aws::Document::parse(nitro_document).and_then(identify));
    }
    (!certificate.is_empty()).then(|| identify(certificate, chain, get_unix_time()))
}

fn format_certified_requirements(identity: &Identity, boot: &Boot) -> String {
    let mut text = format!("platform = \"{}\"\n", identity.platform);
    let line = |key: &str, value: &Option<String>| {
        value
            .iter()
            .map(|value| format!("{key} = {}\n", quote_toml_string(value)))
            .collect::<String>()
    };
    text += &line("project", &identity.project);
    let logged_technology =
        boot.gce_technology().ok().flatten().filter(|_| identity.project.is_some());
    if identity.confidential == Some(true) || logged_technology.is_some_and(|name| name != "none") {
        text += "confidential = true\n";
    }
    text + &line("# region", &identity.region) + &line("# instance", &identity.instance)
}

/// Returns rules that grant the working directory and deny each owner key in it.
fn format_path_rules() -> String {
    let to_policy_path =
        |path: PathBuf| normalize_path(path.to_str()?).ok().filter(|path| path != "/");
    let Some(directory) = env::current_dir().ok().and_then(to_policy_path) else {
        return "write = [\"/srv/work\"]\n".into();
    };
    let key_paths =
        key::find_keys(directory.as_ref()).into_iter().filter_map(|(path, _)| to_policy_path(path));
    let keys: Vec<_> = key_paths.map(|path| quote_toml_string(&escape_deny(&path))).collect();
    let deny = match keys.is_empty() {
        true => "# deny = [\".env\"]".into(),
        false => format!(
            "# An owner's key is better kept off the machine.\ndeny = [{}]",
            keys.join(", ")
        ),
    };
    format!("write = [{}]\n{deny}\n", quote_toml_string(&directory))
}

/// Quotes `text` as a single-line TOML string, which is also valid in a comment.
fn quote_toml_string(text: &str) -> String {
    serde_json::Value::from(text).to_string().replace('\x7f', "\\u007f")
}
