//! The administrator's commands. Each runs one TPM job, and reloads the helper after a change.

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;

use ravelin_proto::status::Trust;
use ravelin_proto::text::escape_control_characters;
use ravelin_tpm_protocol::{HelperPaths, Job, Output};

use crate::reload::reload_helper;
use crate::{Error, tpm_monitor};

pub fn parse_command(arguments: &[&str]) -> Result<Job, Error> {
    let reject = |reason: &str| Err(Error::Usage(reason.to_owned()));
    Ok(match *arguments {
        ["enroll", ref options @ ..] => parse_enroll_options(options)?,
        ["unenroll"] => Job::Unenroll { is_forced: false },
        ["unenroll", "--force"] => Job::Unenroll { is_forced: true },
        ["policy", "install", "-"] if io::stdin().is_terminal() => {
            return reject("policy install - takes the policy from a pipe or a file");
        }
        ["policy", "install", path] => {
            Job::InstallPolicy { path: (path != "-").then(|| path.into()) }
        }
        ["policy", ..] => return reject("policy takes install SIGNED"),
        ["survey"] if io::stdout().is_terminal() => {
            return reject("survey's output goes to a file");
        }
        ["survey"] => Job::Survey,
        // A terminal would echo the value.
        ["secret", "add", _] if io::stdin().is_terminal() => {
            return reject("secret add takes the value from a pipe or a file");
        }
        ["secret", "add", name] => Job::AddSecret { name: name.into() },
        ["secret", "list"] => Job::ListSecrets,
        ["secret", "remove", name] => Job::RemoveSecret { name: name.into() },
        // The argument after the name may be a value, which must not reach a log.
        ["secret", ..] => return reject("secret takes add NAME, list or remove NAME"),
        _ => return reject(&format!("{:?} is not a command", arguments.join(" "))),
    })
}

fn parse_enroll_options(options: &[&str]) -> Result<Job, Error> {
    let mut policy = None;
    let mut kind = None;
    let mut chains = Vec::new();
    for option in options.chunks(2) {
        match *option {
            ["--policy", path] if policy.is_none() => policy = Some(PathBuf::from(path)),
            ["--kind", name] if kind.is_none() => kind = Some(name.to_owned()),
            ["--chain", path] => chains.push(PathBuf::from(path)),
            _ => return Err(Error::Usage(format!("enroll does not take {:?}", option.join(" ")))),
        }
    }
    let job = policy.zip(kind).map(|(policy, kind)| Job::Enroll { policy, kind, chains });
    job.ok_or_else(|| Error::Usage("enroll needs --policy and --kind".into()))
}

pub fn run_command(paths: &HelperPaths, job: Job) -> Result<(), Error> {
    let output = tpm_monitor::run_job(paths, job.clone()).inspect_err(|_| {
        // This or an earlier attempt may have failed after the value was removed from the file.
        if let Job::RemoveSecret { .. } = job {
            let _ = reload_helper(paths);
        }
    })?;
    match output {
        Output::Evidence(bytes) => print_output(bytes),
        Output::SecretNames(names) => {
            names.into_iter().try_for_each(|name| print_output(name + "\n"))
        }
        Output::PolicyInstalled(policy, expected) => {
            let description =
                format!("Installed the policy {:?}, serial {}.\n", policy.name, policy.serial);
            print_output(match reload_and_print(paths, &description)? {
                Some(decision) => format_decision(decision),
                None => {
                    let expected = expected.map(|trust| *trust).map_err(|error| error.description);
                    format!("No helper is running. When it starts: {}", format_decision(expected))
                }
            })
        }
        Output::Changed(description) => match (reload_and_print(paths, &description)?, job) {
            (Some(Ok(_)), Job::Unenroll { .. }) => {
                print_output("ravelin.enroll on the kernel command line enrolled it again.\n")
            }
            (None | Some(Ok(_)), _) | (_, Job::Unenroll { .. }) => Ok(()),
            (Some(decision), _) => {
                eprint!("ravelin-helper: the helper was reloaded. {}", format_decision(decision));
                Ok(())
            }
        },
        Output::Trust(_) | Output::SecretsReleased => {
            Err(tpm_monitor::Error::UnexpectedOutput.into())
        }
    }
}

/// Reloads the helper, and prints `description` even if that fails, since the change is stored.
fn reload_and_print(
    paths: &HelperPaths,
    description: &str,
) -> Result<Option<Result<Trust, String>>, Error> {
    let result = reload_helper(paths);
    print_output(description)?;
    Ok(result?)
}

fn format_decision(decision: Result<Trust, String>) -> String {
    match decision {
        Ok(trust) => format!("Trusted as kind {:?}.\n", trust.kind),
        Err(reason) => format!("Refusing: {}\n", escape_control_characters(reason)),
    }
}

pub fn print_output(bytes: impl AsRef<[u8]>) -> Result<(), Error> {
    io::stdout().write_all(bytes.as_ref()).and_then(|()| io::stdout().flush()).map_err(Error::Print)
}
