//! The `policy` commands: an owner's key, and the policies that it signs.

mod init;
pub mod key;
pub mod warnings;

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ravelin_evidence::policy;
use ravelin_policy::compiler::{compile_policy, source};
use ravelin_proto::policy::Policy;

use crate::exit_code::ExitCode;
use crate::{files, print};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Write, check and sign the policy that says what each kind of machine may grant
    #[command(subcommand)]
    Policy(PolicyCommand),
}

#[derive(clap::Subcommand)]
pub enum PolicyCommand {
    /// Generate an owner's key. Keep it off the machines that it governs
    Keygen {
        /// The file to create
        key: PathBuf,
    },
    /// Draft a policy for the machine that this runs on, and print it
    Init(init::Options),
    /// Check a policy's TOML. Exits 1 if it has an error
    Check {
        /// The policy, in TOML
        file: PathBuf,
    },
    /// Compile a policy's TOML and sign it
    Sign {
        /// The policy, in TOML
        file: PathBuf,
        /// The owner's key
        #[arg(long)]
        key: PathBuf,
        /// Where to write the signed policy, or - for standard output
        #[arg(long, value_name = "SIGNED")]
        out: PathBuf,
    },
    /// Check a signed policy's signature, and print its owner and its TOML
    Show {
        /// The signed policy
        signed: PathBuf,
    },
}

pub fn run(Command::Policy(command): Command) -> Result<ExitCode> {
    let text = match command {
        PolicyCommand::Keygen { key } => format!("{}\n", key::generate(&key)?),
        PolicyCommand::Init(options) => init::run(&options)?,
        PolicyCommand::Check { file } => match compile_with_warnings(&file) {
            Ok(policy) => format!("Valid: {}\n", format_summary(&policy)),
            Err(error) => {
                print::print_note(format_args!("{error:#}"));
                return Ok(ExitCode::FAILURE);
            }
        },
        PolicyCommand::Sign { file, key, out } => sign(&file, &key, &out)?,
        PolicyCommand::Show { signed } => format_signed_policy(&signed)?,
    };
    print::write_stdout(&text)?;
    Ok(ExitCode::SUCCESS)
}

fn compile_with_warnings(file: &Path) -> Result<Policy> {
    let policy = read_policy(file)?;
    print_warnings(&policy);
    Ok(policy)
}

fn read_policy(path: &Path) -> Result<Policy> {
    let bytes = files::read(path)?;
    let text = str::from_utf8(&bytes).ok().context("it is not UTF-8 text: save the TOML as UTF-8, or read a signed policy with `ravelin policy show`");
    let directory = path.parent().unwrap_or(path);
    let load_certificates = |name: &str| {
        files::read_certificates(&directory.join(name)).map_err(|error| format!("{error:#}"))
    };
    let policy = text.and_then(|text| Ok(compile_policy(text, &load_certificates)?));
    policy.with_context(|| path.display().to_string())
}

fn print_warnings(policy: &Policy) {
    for (name, kind) in &policy.kinds {
        for warning in warnings::collect_warnings(kind) {
            print::print_note(format_args!("warning: kind {name}: {warning}"));
        }
    }
}

fn format_summary(policy: &Policy) -> String {
    let kinds = Vec::from_iter(policy.kinds.keys().map(String::as_str)).join(", ");
    format!("policy {}, serial {}, kinds: {kinds}", policy.name, policy.serial)
}

fn sign(file: &Path, key: &Path, out: &Path) -> Result<String> {
    let policy = compile_with_warnings(file)?;
    let signed =
        policy::sign(&policy, &key::load(key)?).with_context(|| file.display().to_string())?;
    let get_inode = |path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
    let overwrites =
        get_inode(out).is_some_and(|out| [file, key].map(get_inode).contains(&Some(out)));
    ensure!(
        !overwrites,
        "--out {} is the policy's TOML or the key: name another file",
        out.display()
    );
    files::write(out, &signed)?;
    Ok(if files::is_stdout(out) {
        String::new()
    } else {
        format!("Signed: {}\n", format_summary(&policy))
    })
}

fn format_signed_policy(path: &Path) -> Result<String> {
    let signed = policy::verify(&files::read(path)?, None);
    let signed = signed.with_context(|| path.display().to_string())?;
    print_warnings(signed.policy());
    let (id, digest) = (signed.id(), hex::encode(signed.digest()));
    let mut text = format!("# Owner:  {}\n# Digest: {digest}\n", id.owner);
    text += "# To enroll from the kernel command line:\n";
    for kind in signed.policy().kinds.keys() {
        let parameter = format!("{},{},{kind},{}", id.owner, id.name, id.serial);
        text += &format!("#   ravelin.enroll={}\n", parameter.escape_debug());
    }
    Ok(format!("{text}\n{}", toml::to_string(&source::Policy::from(signed.policy()))?))
}
