//! `ravelin mcp`, which executes `ravelin-mcp`. That program alone links the MCP library.

use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};

use crate::exit_code::ExitCode;

#[path = "mcp_server/arguments.rs"]
mod arguments;

pub use self::arguments::Args;

const PROGRAM: &str = "ravelin-mcp";

/// Executes the server with this process's flags. Returns only on failure.
pub fn execute_server() -> Result<ExitCode> {
    let path = crate::programs::find_program(PROGRAM).with_context(|| {
        format!("{PROGRAM} is neither beside ravelin nor in a system directory")
    })?;
    let error = Command::new(&path).args(std::env::args_os().skip(2)).exec();
    Err(error).with_context(|| format!("cannot execute {path:?}"))
}
