//! The `ravelin` command line.

#![cfg_attr(all(target_env = "gnu", not(test)), no_main)]

mod allow;
mod attest;
mod chain;
mod cp;
mod detached;
mod doctor;
mod evidence;
mod exec;
mod exit_code;
mod explain;
mod files;
mod flags;
mod generate;
mod health;
mod image;
mod inspect;
mod job;
mod json;
mod mcp;
mod overlay;
mod policy;
mod print;
mod profile;
#[path = "../programs.rs"]
#[expect(dead_code, reason = "the library uses the rest")]
mod programs;
mod ps;
mod run;
mod start;
mod status;
mod stop;
mod verify;

use std::env;
use std::os::fd::IntoRawFd;

use clap::{CommandFactory, Parser};
use ravelin_sys::signals;
use rustix::fs::{Mode, OFlags};
use rustix::{io, stdio};

use crate::exit_code::ExitCode;

/// Run an agent's commands in a sandbox
#[derive(Parser)]
#[command(name = "ravelin", bin_name = "ravelin", version)]
enum Cli {
    Run(run::Args),
    Start(start::Args),
    Exec(exec::Args),
    Cp(cp::Args),
    #[command(flatten)]
    Detached(detached::Command),
    Allow(allow::Args),
    Stop(stop::Args),
    Ps(ps::Args),
    Mcp(mcp::Args),
    Status(status::Args),
    Explain(explain::Args),
    Profile(profile::Args),
    Overlay(overlay::Args),
    Image(image::Args),
    #[command(flatten)]
    Doctor(doctor::Command),
    #[command(flatten)]
    Policy(policy::Command),
    /// Quote a verifier's nonce, the policy and the kind with this machine's TPM
    Attest(attest::Args),
    /// Check a machine's evidence against a signed policy. Needs no TPM
    Verify(verify::Args),
    /// Explain an event log, certificate, NitroTPM document, HCL report or evidence file
    Inspect(inspect::Args),
    /// Fetch the CA certificates above a TPM's certificate, for `enroll --chain`
    Chain(chain::Args),
    #[command(hide = true)]
    Generate(generate::Args),
}

impl Cli {
    /// Parses the command line. Building clap's description of every subcommand takes longer than a
    /// spawn, so `run` and `exec` are parsed on their own.
    fn parse_arguments() -> clap::error::Result<Self> {
        let mut arguments = Vec::from_iter(env::args_os().skip(1));
        // The program's arguments after `--` bypass clap, because there may be many.
        let program_index =
            arguments.iter().position(|argument| argument == "--").map(|index| index + 1);
        let program_arguments = arguments.split_off(
            program_index.map_or(arguments.len(), |index| arguments.len().min(index + 1)),
        );
        let parsed = match arguments.first().and_then(|argument| argument.to_str()) {
            Some("run") => run::Args::try_parse_from(arguments).ok().map(|mut run| {
                run.job.command.extend(program_arguments);
                Self::Run(run)
            }),
            Some("exec") => exec::Args::try_parse_from(arguments).ok().map(|mut exec| {
                exec.job.command.extend(program_arguments);
                Self::Exec(exec)
            }),
            _ => None,
        };
        parsed.map_or_else(Self::try_parse, Ok)
    }

    fn run(self) -> anyhow::Result<ExitCode> {
        evidence::load_test_roots();
        match self {
            Self::Run(args) => args.run(),
            Self::Start(args) => args.run(),
            Self::Exec(args) => args.run(),
            Self::Cp(args) => args.run(),
            Self::Detached(command) => detached::run(command),
            Self::Allow(args) => args.run(),
            Self::Stop(args) => args.run(),
            Self::Ps(args) => args.run(),
            Self::Mcp(_) => mcp::execute_server(),
            Self::Status(args) => args.run(),
            Self::Profile(args) => args.run(),
            Self::Overlay(args) => args.run(),
            Self::Image(args) => args.run(),
            Self::Explain(args) => args.run(),
            Self::Doctor(command) => doctor::run(command),
            Self::Policy(command) => policy::run(command),
            Self::Attest(args) => attest::run(&args),
            Self::Verify(args) => verify::run(&args),
            Self::Inspect(args) => inspect::run(&args),
            Self::Chain(args) => chain::run(&args),
            Self::Generate(args) => args.run(Self::command()),
        }
    }
}

/// Opens `/dev/null` for each closed standard stream, so that no later file gets its number.
fn open_missing_streams() -> io::Result<()> {
    for stream in [stdio::stdin(), stdio::stdout(), stdio::stderr()] {
        if io::fcntl_getfd(stream).is_err() {
            let _ = rustix::fs::open("/dev/null", OFlags::RDWR, Mode::empty())?.into_raw_fd();
        }
    }
    Ok(())
}

#[cfg(any(not(target_env = "gnu"), test))]
fn main() {
    run_and_exit();
}

/// With glibc, this is the C `main`. It bypasses Rust's runtime start-up, which reads
/// `/proc/self/maps` to report stack overflows and takes a thirtieth of a whole run.
// SAFETY: the crate has `no_main` under the same condition, so no other `main` is linked.
#[cfg_attr(all(target_env = "gnu", not(test)), allow(unsafe_code), unsafe(export_name = "main"))]
extern "C" fn run_and_exit() -> i32 {
    signals::ignore(libc::SIGPIPE);
    ravelin::allow_supervisor_fork();
    let code = open_missing_streams().map_or(ExitCode::REFUSED, |()| run_subcommand());
    // Unlike a return, this flushes standard output.
    std::process::exit(code.0.into())
}

fn run_subcommand() -> ExitCode {
    match Cli::parse_arguments().map(Cli::run) {
        Ok(Ok(code)) => return code,
        Ok(Err(error)) => print::print_note(format_args!("{error:#}")),
        Err(help) if !help.use_stderr() => help.exit(),
        Err(error) => print::print_usage_error(error),
    }
    ExitCode::REFUSED
}
