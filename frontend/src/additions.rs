//! Adds hosts and ports to a running session.

use ravelin_proto::error::ProtocolError;
use ravelin_proto::message::{ClientMessage, Reply};
use ravelin_proto::session::{Addition, ControlRequest};

use crate::command::validate_session_name;
use crate::connection::{reject_unexpected_reply, to_lost_error};
use crate::exchange::send_request;
use crate::request::parse_net_rule;
use crate::wait::{Wait, block_on};
use crate::{PublishRule, Result, Session};

impl Session {
    /// Lets the session's processes connect to `rule`, as [`Sandbox::net`](crate::Sandbox::net)
    /// does. The session must have started with a network rule, a published port, a secret or
    /// [`allow_additions`](crate::Sandbox::allow_additions).
    pub fn add_net(&self, rule: &str) -> Result<()> {
        block_on(self.add_net_rule(rule, Wait::Block))
    }

    /// Publishes a port, under the same condition as [`add_net`](Self::add_net). Returns the host's
    /// port. A rule that is already in force returns the same port again.
    pub fn add_port(&self, rule: PublishRule) -> Result<u16> {
        block_on(self.add_publish_rule(rule, Wait::Block))
    }

    /// Lists the published ports, each with the host's port that it is bound to.
    pub fn list_ports(&self) -> Result<Vec<PublishRule>> {
        block_on(self.get_ports(Wait::Block))
    }

    async fn add_net_rule(&self, rule: &str, wait: Wait<'_>) -> Result<()> {
        self.send_addition(Addition::Net(parse_net_rule(rule)?), wait).await.map(drop)
    }

    async fn add_publish_rule(&self, rule: PublishRule, wait: Wait<'_>) -> Result<u16> {
        let ports = self.send_addition(Addition::Port(rule), wait).await?;
        let port = ports.first().ok_or(ProtocolError::UnexpectedMessage).map_err(to_lost_error)?;
        Ok(port.host_port)
    }

    async fn send_addition(&self, addition: Addition, wait: Wait<'_>) -> Result<Vec<PublishRule>> {
        let message = ClientMessage::Add { name: validate_session_name(self.name())?, addition };
        extract_ports(send_request(&self.address.endpoint, message, None, wait).await?)
    }

    async fn get_ports(&self, wait: Wait<'_>) -> Result<Vec<PublishRule>> {
        extract_ports(self.address.send_control(ControlRequest::ListPorts, wait).await?)
    }
}

#[cfg(feature = "tokio")]
impl Session {
    /// See [`add_net`](Self::add_net).
    pub async fn add_net_async(&self, rule: &str) -> Result<()> {
        self.add_net_rule(rule, Wait::Tokio).await
    }

    /// See [`add_port`](Self::add_port).
    pub async fn add_port_async(&self, rule: PublishRule) -> Result<u16> {
        self.add_publish_rule(rule, Wait::Tokio).await
    }

    /// See [`list_ports`](Self::list_ports).
    pub async fn list_ports_async(&self) -> Result<Vec<PublishRule>> {
        self.get_ports(Wait::Tokio).await
    }
}

fn extract_ports(reply: Reply) -> Result<Vec<PublishRule>> {
    match reply {
        Reply::Ports(ports) => Ok(ports),
        other => reject_unexpected_reply(other),
    }
}
