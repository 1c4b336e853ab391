//! Serves one sandbox, from its `OpenRequest` until it exits.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, RwLock};

use ravelin_proto::egress::{
    AdditionResponse, CommandId, OpenRequest, OpenResponse, OpenedNetwork,
};
use ravelin_proto::error::{OpenError, ProtocolError};
use ravelin_proto::frame;
use ravelin_proto::session::Addition;
use tokio::net::{TcpListener, UdpSocket};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::channel::Channel;
use crate::context::SandboxContext;
use crate::denials::Denials;
use crate::publish::{self, PublishedPort, SandboxConnector};
use crate::quotas::Quotas;
use crate::reports::Reports;
use crate::resolver::Resolver;
use crate::secrets::Secrets;
use crate::state_file::StateFile;
use crate::{limits, name_server, proxy_listener};

#[derive(Debug, thiserror::Error)]
pub enum ServeError {
    #[error("cannot read a sandbox's rules: {0}")]
    Receive(#[from] ProtocolError),
    #[error("a sandbox sent no rules within {:?}", limits::CLIENT_TIMEOUT)]
    Timeout,
    #[error(transparent)]
    Rejected(#[from] OpenError),
}

/// A sandbox whose `OpenRequest` has been accepted.
struct Sandbox {
    context: Arc<SandboxContext>,
    secrets: Option<Arc<Secrets>>,
    opened: OpenedNetwork,
    is_session: bool,
    proxy_listener: TcpListener,
    dns_socket: UdpSocket,
    published_ports: Vec<PublishedPort>,
    has_exited: watch::Sender<bool>,
}

/// Serves the sandbox on `stream` until that closes and the sandbox's last bytes are delivered.
pub async fn serve_sandbox(stream: OwnedFd) -> Result<(), ServeError> {
    let channel = Channel::new(stream).map_err(ProtocolError::from)?;
    let received = timeout(limits::CLIENT_TIMEOUT, channel.receive::<OpenRequest>()).await;
    let (request, fds) = match received.or(Err(ServeError::Timeout))? {
        // The sandbox's request was rejected, or the peer only checked that egress is running.
        Err(ProtocolError::Closed) => return Ok(()),
        result => result?,
    };
    let needs_response = request.needs_response();
    let mut sandbox = Sandbox::open(request, fds).await;
    if needs_response {
        let response: OpenResponse = match &mut sandbox {
            Ok(sandbox) => Ok(std::mem::take(&mut sandbox.opened)),
            Err(error) => Err(error.clone()),
        };
        let _ = timeout(limits::CLIENT_TIMEOUT, channel.send(&frame::encode(&response))).await;
    }
    sandbox?.serve(channel).await;
    Ok(())
}

impl Sandbox {
    /// Validates `request`, waits for the values of its secrets and binds its published ports.
    async fn open(request: OpenRequest, mut fds: Vec<OwnedFd>) -> Result<Self, OpenError> {
        let mut pop_if = |is_attached: bool| is_attached.then(|| fds.pop()).flatten();
        let secret_updates = pop_if(!request.secrets.is_empty());
        let registrations = pop_if(request.is_session);
        let state_file = pop_if(request.has_state_file).map(StateFile::new).map(Arc::new);
        let [proxy_listener, dns_socket, denial_sender, denial_receiver, masking_counter] =
            fds.try_into().or(Err(OpenError::MissingDescriptors))?;
        let create_secrets =
            |updates| Secrets::new(&request.secrets, updates, state_file.as_deref());
        let (secrets, ca_bundle) = secret_updates.map(create_secrets).transpose()?.unzip();
        if let Some(secrets) = secrets.as_ref().filter(|_| !request.is_reconnect) {
            secrets.require_all_values().await?;
        }
        let convert_error = |error: io::Error| OpenError::UnusableDescriptor(error.into());
        let registrations = registrations.map(Channel::new).transpose().map_err(convert_error)?;
        let reports =
            Reports::new([denial_sender, denial_receiver, masking_counter], registrations);
        for socket in [&proxy_listener, &dns_socket] {
            rustix::io::ioctl_fionbio(socket, true).map_err(|errno| convert_error(errno.into()))?;
        }
        let (ports, published_ports) = publish::bind_ports(&request).await?;
        let has_exited = watch::Sender::new(false);
        let context = SandboxContext {
            uid: request.uid,
            resolver: Arc::new(Resolver::new(&request.rules, state_file)),
            rules: Arc::new(RwLock::new(request.rules)),
            denials: Denials { reports: Arc::new(reports), command_id: CommandId::NONE },
            quotas: Quotas::new(request.uid),
            has_exited: has_exited.subscribe(),
        };
        Ok(Self {
            context: Arc::new(context),
            secrets: secrets.map(Arc::new),
            opened: OpenedNetwork { ca_bundle, ports },
            is_session: request.is_session,
            proxy_listener: TcpListener::from_std(proxy_listener.into()).map_err(convert_error)?,
            dns_socket: UdpSocket::from_std(dns_socket.into()).map_err(convert_error)?,
            published_ports,
            has_exited,
        })
    }

    /// Runs the listeners until `channel` closes, and then waits for the open connections.
    async fn serve(self, channel: Channel) {
        let Self { context, secrets, .. } = self;
        let connector = Arc::new(SandboxConnector::new(channel));
        let mut listeners = JoinSet::new();
        listeners.spawn(name_server::serve_queries(context.clone(), self.dns_socket));
        listeners.spawn(proxy_listener::serve_connections(
            context.clone(),
            secrets.clone(),
            self.proxy_listener,
        ));
        for port in self.published_ports {
            listeners.spawn(publish::serve_port(context.clone(), connector.clone(), port));
        }
        let reports = context.denials.reports.clone();
        listeners.spawn(async move { reports.receive_registrations().await });
        let messages = async {
            // Any other sandbox's rules are accepted only once.
            while let Some((addition, free_ports, stream)) = connector.receive_addition().await
                && self.is_session
            {
                let response =
                    apply_addition(&context, &connector, &mut listeners, addition, free_ports)
                        .await;
                let _ = frame::try_send(stream, &frame::encode(&response), &[]);
            }
        };
        let secret_updates = async {
            match &secrets {
                Some(secrets) => secrets.receive_updates().await,
                None => std::future::pending().await,
            }
        };
        // Without updates the secrets have no values. Closing the channel makes the client reconnect.
        tokio::select! {
            () = messages => {}
            () = secret_updates => connector.close(),
        }
        listeners.shutdown().await;
        self.has_exited.send_replace(true);
        context.quotas.connections.wait_until_released(limits::get_max_connections()).await;
    }
}

async fn apply_addition(
    context: &Arc<SandboxContext>,
    connector: &Arc<SandboxConnector>,
    listeners: &mut JoinSet<()>,
    mut addition: Addition,
    free_ports: Option<Vec<u16>>,
) -> AdditionResponse {
    match &mut addition {
        Addition::Net(rule) => context.add_rule(rule.clone()),
        Addition::Port(rule) => {
            for port in publish::bind_rule(rule, context.uid, free_ports.as_deref(), false).await? {
                listeners.spawn(publish::serve_port(context.clone(), connector.clone(), port));
            }
        }
    }
    Ok(addition)
}
