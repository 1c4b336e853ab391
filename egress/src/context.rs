//! The state that all tasks of one sandbox share.

use std::io;
use std::sync::{Arc, RwLock, RwLockReadGuard};

use ravelin_proto::denial::Operation;
use ravelin_proto::egress::{CommandId, NetworkCause};
use ravelin_proto::net::NetRule;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::time::sleep;

use crate::denials::Denials;
use crate::limits;
use crate::quotas::{Permit, Quotas};
use crate::resolver::Resolver;

/// Clones share all state.
#[derive(Clone)]
pub struct SandboxContext {
    pub uid: u32,
    pub rules: Arc<RwLock<Vec<NetRule>>>,
    pub resolver: Arc<Resolver>,
    pub denials: Denials,
    pub quotas: Quotas,
    pub has_exited: watch::Receiver<bool>,
}

impl SandboxContext {
    pub fn get_rules(&self) -> RwLockReadGuard<'_, Vec<NetRule>> {
        self.rules.read().expect("the lock is not poisoned")
    }

    pub fn add_rule(&self, rule: NetRule) {
        self.rules.write().expect("the lock is not poisoned").push(rule);
    }

    /// Returns a handle that reports denials and maskings as those of `command_id`.
    pub fn for_command(self: &Arc<Self>, command_id: CommandId) -> Arc<Self> {
        if command_id == self.denials.command_id {
            return self.clone();
        }
        let mut sandbox = Self::clone(self);
        sandbox.denials.command_id = command_id;
        Arc::new(sandbox)
    }

    /// Acquires quota for `count` connections, or reports a denial and returns `None`.
    pub fn reserve_connections(&self, count: u32) -> Option<Permit> {
        let permit = self.quotas.connections.try_acquire(count);
        if permit.is_none() {
            let cause = NetworkCause::ConnectionLimit {
                per_sandbox: limits::get_max_connections() as u64,
                per_caller: limits::get_max_caller_connections() as u64,
            };
            self.denials.add(Operation::Connect, "any host", cause);
        }
        permit
    }

    /// Runs a connection's `task` until it completes, or until `DRAIN_TIMEOUT` after the sandbox
    /// exits.
    pub fn spawn_connection(
        self: &Arc<Self>,
        permit: Permit,
        task: impl Future<Output = io::Result<()>> + Send + 'static,
    ) {
        let sandbox = self.clone();
        tokio::spawn(async move {
            let drain_deadline = async {
                sandbox.wait_for_exit().await;
                sleep(limits::DRAIN_TIMEOUT).await;
            };
            tokio::select! { _ = task => {}, () = drain_deadline => {} }
            drop(permit);
        });
    }

    /// Waits for the sandbox to exit.
    pub async fn wait_for_exit(&self) {
        let _ = self.has_exited.clone().wait_for(|has_exited| *has_exited).await;
    }
}

/// Returns the next connection, retrying after errors.
pub async fn accept_connection(listener: &TcpListener) -> TcpStream {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => return stream,
            Err(_) => sleep(limits::ACCEPT_RETRY_DELAY).await,
        }
    }
}
