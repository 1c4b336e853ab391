//! `ravelin attest`: this machine's evidence, for `ravelin verify` elsewhere.

use std::path::PathBuf;

use anyhow::Result;

use crate::evidence::parse_nonce;
use crate::exit_code::ExitCode;
use crate::files;

#[derive(clap::Args)]
pub struct Args {
    /// The verifier's random bytes, new each time
    #[arg(long, value_name = "HEX")]
    nonce: String,
    /// Where to write the evidence, or - for standard output
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let nonce = parse_nonce(&args.nonce)?;
    files::write(&args.out, &ravelin::Helper::connect()?.attest(&nonce)?)?;
    Ok(ExitCode::SUCCESS)
}
