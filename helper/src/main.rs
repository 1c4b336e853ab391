//! `ravelin-helper`: the one part of Ravelin that runs as root.

mod commands;
mod files;
mod reload;
mod server;
mod tpm_monitor;

use std::ffi::OsString;
use std::process::ExitCode;
use std::{env, io, path};

use commands::print_output;
use ravelin_proto::error::SetupError;
use ravelin_proto::text::escape_control_characters;
use ravelin_tpm_protocol::HelperPaths;

const USAGE: &str = "\
Usage: ravelin-helper [--dev DIR] [COMMAND]

With no command, serves callers. systemd starts it that way.

Commands:
  enroll --policy SIGNED --kind KIND [--chain PEM]...
                      Check that this machine meets the kind, and record it in the TPM
  unenroll [--force]  Erase the record. With secrets stored it needs --force, and they are lost
  policy install SIGNED
                      Verify a newer policy, put it in force and print the decision.
                      With - as SIGNED, read it from standard input
  survey              Print what this machine can prove, for `ravelin policy init --from`
  secret add NAME     Seal the value on standard input
  secret list         Name the sealed secrets
  secret remove NAME  Revoke one

Options:
  --dev DIR           Use the socket, files and software TPM of scripts/dev-machine
  -h, --help          Print this
  -V, --version       Print the version";

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("the argument {0:?} is not UTF-8")]
    NotUtf8(OsString),
    #[error("{0}: see ravelin-helper --help")]
    Usage(String),
    #[error("--dev refuses socket activation: take it out of the unit")]
    DevWithSocketActivation,
    #[error("--dev {path:?}: {source}")]
    DevDirectory { path: String, source: io::Error },
    #[error("only root may run the helper: use sudo")]
    NotRoot,
    #[error(
        "a preloaded library started a thread: remove it from LD_PRELOAD or /etc/ld.so.preload"
    )]
    MultipleThreads,
    #[error("cannot print: {0}")]
    Print(io::Error),
    #[error(transparent)]
    Serve(#[from] SetupError),
    #[error(transparent)]
    Tpm(#[from] tpm_monitor::Error),
    #[error(
        "the change is stored, but the helper did not reload ({0}): run systemctl restart ravelin"
    )]
    Reload(#[from] reload::Error),
}

fn main() -> ExitCode {
    clear_environment();
    let arguments: Result<Vec<_>, _> = env::args_os().skip(1).map(OsString::into_string).collect();
    match arguments.map_err(Error::NotUtf8).and_then(|arguments| run(&arguments)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("ravelin-helper: {}", escape_control_characters(error));
            ExitCode::FAILURE
        }
    }
}

/// Removes every variable but systemd's, so that none can influence this process or a worker.
#[allow(unsafe_code)]
fn clear_environment() {
    let is_from_systemd = |name: &str| {
        name == "NOTIFY_SOCKET" || name.starts_with("LISTEN_") || name.starts_with("WATCHDOG_")
    };
    let kept: Vec<_> =
        env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_from_systemd)).collect();
    // SAFETY: this is the first thing that `main` does, so there is no other thread.
    unsafe {
        libc::clearenv();
        kept.iter().for_each(|(name, value)| env::set_var(name, value));
    }
}

fn run(arguments: &[String]) -> Result<(), Error> {
    let arguments: Vec<&str> = (arguments.iter())
        .flat_map(|argument| argument.splitn(if argument.starts_with("--") { 2 } else { 1 }, '='))
        .collect();
    let (paths, command) = match arguments[..] {
        _ if arguments.iter().any(|argument| ["-h", "--help"].contains(argument)) => {
            return print_output(format!("{USAGE}\n"));
        }
        ["-V" | "--version"] => {
            return print_output(format!("ravelin-helper {}\n", env!("CARGO_PKG_VERSION")));
        }
        ["--dev", ..] if env::var_os("LISTEN_FDS").is_some() => {
            return Err(Error::DevWithSocketActivation);
        }
        ["--dev", directory, ref command @ ..] => {
            let directory = path::absolute(directory)
                .map_err(|source| Error::DevDirectory { path: directory.into(), source })?;
            (HelperPaths::new_dev(&directory), command)
        }
        ref command => (HelperPaths::new_installed(), command),
    };
    if !rustix::process::geteuid().is_root() {
        return Err(Error::NotRoot);
    }
    match command {
        // Another thread would consume the server's signals, and make its forks unsound.
        [] if !ravelin_sys::process::is_single_threaded() => Err(Error::MultipleThreads),
        [] => Ok(server::run_server(&paths)?),
        _ => commands::run_command(&paths, commands::parse_command(command)?),
    }
}
