//! The flags of `ravelin mcp` and of `ravelin-mcp`.

use clap::value_parser;

use crate::flags::Rules;

const OUTPUT_BYTES: std::ops::RangeInclusive<i64> = 1000..=16_000_000;

/// Serve one session to an MCP client, on standard input and output
///
/// The tools run commands, and read, write and list files, under these rules. --timeout limits each
/// tool call, and is 10m by default. The session terminates when the client disconnects.
#[derive(clap::Parser)]
pub struct Args {
    /// The session's name, for exec and cp. The default is mcp-PID
    #[arg(long, value_name = "NAME")]
    pub name: Option<String>,
    /// Limit the output or file contents in one tool result
    #[arg(long, value_name = "BYTES", default_value_t = 32_000, value_parser = value_parser!(u32).range(OUTPUT_BYTES))]
    pub max_output: u32,
    #[command(flatten)]
    pub rules: Rules,
}
