//! `ravelin logs`, `ravelin wait` and `ravelin kill`.

use std::io::Write;

use anyhow::{Context, Result};
use ravelin::{DetachedCommand, Session};

use crate::exit_code::ExitCode;
use crate::print::print_note;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print the output of a detached command
    Logs {
        #[command(flatten)]
        target: Target,
        /// Keep printing until the command exits
        #[arg(long, short)]
        follow: bool,
    },
    /// Wait for a detached command, and exit as `exec` would have
    Wait(Target),
    /// Kill a detached command and its descendants
    Kill {
        #[command(flatten)]
        target: Target,
        /// Send this signal to its process group instead, as in TERM or 15
        #[arg(long, short, value_name = "SIGNAL", value_parser = parse_signal)]
        signal: Option<i32>,
    },
}

#[derive(clap::Args)]
pub struct Target {
    /// The session's name
    name: String,
    /// The id that `exec --detach` printed. The default is the newest
    id: Option<u64>,
}

impl Target {
    fn find_command(&self) -> Result<DetachedCommand> {
        let session = Session::open(&self.name);
        let id = match self.id {
            Some(id) => id,
            None => {
                let newest = session.list_detached()?.pop();
                newest.with_context(|| format!("{:?} has no detached command", self.name))?.id
            }
        };
        Ok(session.detached_command(id))
    }
}

pub fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::Logs { target, follow } => print_log(&target.find_command()?, follow)?,
        Command::Wait(target) => {
            let exit = target.find_command()?.wait()?;
            exit.format_reason("the program".as_ref()).into_iter().for_each(print_note);
            return Ok(exit.code().into());
        }
        Command::Kill { target, signal: Some(signal) } => target.find_command()?.signal(signal)?,
        Command::Kill { target, signal: None } => {
            let command = target.find_command()?;
            command.kill()?;
            command.wait()?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn print_log(command: &DetachedCommand, follows: bool) -> Result<()> {
    let mut stdout = std::io::stdout().lock();
    let mut chunk = command.read_log(0)?;
    // A command may write faster than this reads.
    let last_offset = if follows { u64::MAX } else { chunk.end_offset };
    loop {
        if chunk.dropped_bytes > 0 {
            print_note(format_args!("the log has dropped {} older bytes", chunk.dropped_bytes));
        }
        match stdout.write_all(&chunk.bytes).and_then(|()| stdout.flush()) {
            Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => return Ok(()),
            result => result.context("cannot write to standard output")?,
        }
        if chunk.is_complete || chunk.next_offset >= last_offset {
            return Ok(());
        }
        chunk = command.follow_log(chunk.next_offset)?;
    }
}

fn parse_signal(text: &str) -> Result<i32, String> {
    const SIGNALS: [(&str, i32); 9] = [
        ("HUP", libc::SIGHUP),
        ("INT", libc::SIGINT),
        ("QUIT", libc::SIGQUIT),
        ("KILL", libc::SIGKILL),
        ("USR1", libc::SIGUSR1),
        ("USR2", libc::SIGUSR2),
        ("TERM", libc::SIGTERM),
        ("CONT", libc::SIGCONT),
        ("STOP", libc::SIGSTOP),
    ];
    let text = text.trim().to_ascii_uppercase();
    let named = SIGNALS.iter().find(|(name, _)| *name == text.trim_start_matches("SIG"));
    let signal = named.map(|(_, signal)| *signal).or_else(|| text.parse().ok());
    signal.filter(|signal| (1..=64).contains(signal)).ok_or_else(|| {
        format!("expected a number from 1 to 64, or {}", SIGNALS.map(|(name, _)| name).join(", "))
    })
}
