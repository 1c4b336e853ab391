//! Verified TLS to a secret's host.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use ravelin_proto::denial::Operation;
use ravelin_proto::egress::NetworkCause;
use ravelin_proto::net::NetRule;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use super::proxy::Server;
use crate::connect::{authorize_destination, connect_to_addresses};
use crate::context::SandboxContext;
use crate::denials::truncate;
use crate::limits;

pub struct Upstream {
    pub destination: NetRule,
    /// The address of the first connection.
    pub address: SocketAddr,
    pub config: Arc<ClientConfig>,
}

impl Upstream {
    /// Starts TLS on a connection to the host.
    pub async fn start_tls(
        &self,
        sandbox: &SandboxContext,
        stream: TcpStream,
    ) -> io::Result<Server> {
        let host = NetRule { port: None, ..self.destination.clone() }.to_string();
        let name = match host.parse::<IpAddr>() {
            Ok(address) => address.into(),
            Err(_) => ServerName::try_from(host).map_err(io::Error::other)?,
        };
        let connect = TlsConnector::from(self.config.clone()).connect(name, stream);
        timeout(limits::CONNECT_TIMEOUT, connect).await?.inspect_err(|error| {
            let cause = NetworkCause::UnverifiedTls { description: truncate(error) };
            sandbox.denials.add(Operation::Connect, &self.destination.to_string(), cause);
        })
    }

    /// Opens another connection, which is authorized and verified as the first was.
    pub async fn reconnect(&self, sandbox: &SandboxContext) -> io::Result<Server> {
        let connecting = async {
            connect_to_addresses(
                sandbox,
                authorize_destination(sandbox, &self.destination, self.address).await?,
            )
            .await
        };
        let stream = connecting.await.or(Err(io::ErrorKind::HostUnreachable))?;
        stream.set_nodelay(true)?;
        self.start_tls(sandbox, stream).await
    }
}
