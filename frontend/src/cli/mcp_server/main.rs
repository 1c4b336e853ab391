//! `ravelin-mcp`: an MCP server whose tools work in one session.

mod arguments;
mod bounded_text;
#[path = "../flags.rs"]
mod flags;
mod overlay_tools;
#[path = "../policy"]
mod policy {
    #[expect(dead_code, reason = "only the flags use it here")]
    pub mod warnings;
}
#[path = "../print.rs"]
#[expect(dead_code, reason = "standard output belongs to the protocol")]
mod print;
mod server;
mod session_tools;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::Parser;
use ravelin::Report;
use rmcp::ServiceExt;

use self::arguments::Args;
use self::overlay_tools::SessionOverlay;
use self::server::Server;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10 * 60);
/// The session lasts as long as this process, however long the client is silent.
const IDLE_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 60 * 60);

fn main() -> ExitCode {
    match Args::try_parse().map(serve) {
        Ok(Ok(())) => return ExitCode::SUCCESS,
        Ok(Err(error)) => print::print_note(format_args!("{error:#}")),
        Err(help) if !help.use_stderr() => help.exit(),
        Err(error) => print::print_usage_error(error),
    }
    Report::ERROR_CODE.into()
}

fn serve(args: Args) -> Result<()> {
    let mut sandbox = args.rules.build_sandbox()?;
    let timeout = sandbox.get_timeout().unwrap_or(DEFAULT_TIMEOUT);
    let name = args.name.unwrap_or_else(|| format!("mcp-{}", std::process::id()));
    let session = sandbox.timeout(timeout).idle(IDLE_TIMEOUT).start(&name)?;
    session.confinement().into_iter().for_each(print::print_confinement);
    let session = std::sync::Arc::new(session);
    let overlay =
        sandbox.get_overlay().map(|name| SessionOverlay::open(&sandbox, name)).transpose()?;
    let server = Server::new(session.clone(), overlay, timeout, args.max_output as usize);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(async {
        server.serve(rmcp::transport::stdio()).await?.waiting().await?;
        anyhow::Ok(())
    });
    // A thread may be blocked on standard input.
    runtime.shutdown_background();
    // This returns once what the last commands wrote has been checked. It may have ended already.
    let _ = session.stop();
    result
}
