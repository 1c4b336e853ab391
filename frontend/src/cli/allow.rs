//! `ravelin allow`.

use anyhow::Result;
use ravelin::{PublishRule, Session};

use crate::exit_code::ExitCode;
use crate::print;

/// Add hosts or published ports to a running session
///
/// Prints the host's port for each --publish. With no flag, lists the published ports. The session
/// must have started with --net, --publish, --secret or --allow-additions.
#[derive(clap::Args)]
pub struct Args {
    /// The session's name
    name: String,
    /// Allow connections to a host, as `run --net` does
    #[arg(long, value_name = "HOST")]
    net: Vec<String>,
    /// Publish a port, as `run --publish` does
    #[arg(long, value_name = "PORT")]
    publish: Vec<PublishRule>,
}

impl Args {
    pub fn run(self) -> Result<ExitCode> {
        let session = Session::open(&self.name);
        if self.net.is_empty() && self.publish.is_empty() {
            let lines = session.list_ports()?.into_iter().map(|rule| format!("{rule}\n"));
            print::write_stdout(&String::from_iter(lines))?;
        }
        self.net.iter().try_for_each(|rule| session.add_net(rule))?;
        for rule in self.publish {
            print::write_stdout(&format!("{}\n", session.add_port(rule)?))?;
        }
        Ok(ExitCode::SUCCESS)
    }
}
