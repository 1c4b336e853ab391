//! The server's state, and its description for the client.

use std::sync::Arc;
use std::time::Duration;

use ravelin::Session;
use rmcp::handler::server::router::tool::ToolRouter;
use rmcp::model::{Implementation, ServerCapabilities, ServerConfig};
use rmcp::{ServerHandler, tool_handler};

use crate::overlay_tools::SessionOverlay;

const INSTRUCTIONS: &str = "These tools work in one Linux sandbox, in which files and background \
    processes persist between calls. The user chose which paths and hosts it can reach, and no tool \
    can change that. Any other path appears not to exist, or is read-only. A line that starts with \
    \"ravelin:\" names the rule that denied an operation, and the flag with which the user could \
    restart this server to allow it. Do not retry a denied operation: tell the user.";

/// A tool's text for the model. An `Err` is a result with `isError`, not a protocol error.
pub type ToolResult = Result<String, String>;

pub struct Server {
    pub session: Arc<Session>,
    pub overlay: Option<SessionOverlay>,
    /// The limit of each tool call.
    pub timeout: Duration,
    pub max_output_bytes: usize,
    router: ToolRouter<Self>,
}

impl Server {
    pub fn new(
        session: Arc<Session>,
        overlay: Option<SessionOverlay>,
        timeout: Duration,
        max_output_bytes: usize,
    ) -> Self {
        let mut router = Self::create_session_router();
        if overlay.is_some() {
            router.merge(Self::create_overlay_router());
        }
        Self { session, overlay, timeout, max_output_bytes, router }
    }
}

/// Formats an error of Ravelin's as the instructions describe it.
pub fn format_error(error: impl std::fmt::Display) -> String {
    format!("ravelin: {}", crate::print::escape_control_characters(error))
}

#[tool_handler(router = self.router)]
impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("ravelin", env!("CARGO_PKG_VERSION")))
            .with_instructions(INSTRUCTIONS)
    }
}
