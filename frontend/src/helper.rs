//! The client of the root helper.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use ravelin_proto::error::{ErrorPath, InvalidRequest};
use ravelin_proto::message::{ClientMessage, Reply};

use crate::connection::reject_unexpected_reply;
use crate::endpoint::{Address, DEFAULT_SOCKET_PATH, Endpoint};
use crate::exchange::send_request;
use crate::session::list_sessions;
use crate::wait::{Wait, block_on};
use crate::{Error, Listing, Result, Status};

const SOCKET_VARIABLE: &str = "RAVELIN_SOCKET";

/// The machine's helper. Clones share their connections, and any thread may use one.
///
/// A connection has the user and groups that this process had when it was opened.
///
/// ```
/// match ravelin::Helper::new().status() {
///     Ok(status) => println!("{:?}", status.trust.map(|trust| trust.kind)),
///     Err(ravelin::Error::NoHelper { socket, .. }) => println!("none at {}", socket.display()),
///     Err(error) => return Err(error),
/// }
/// # Ok(())
/// ```
#[derive(Clone, Debug)]
pub struct Helper(pub(crate) Arc<Endpoint>);

impl Default for Helper {
    fn default() -> Self {
        Self::new()
    }
}

impl Helper {
    /// Creates a client for `RAVELIN_SOCKET`, or else `/run/ravelin.sock`. It connects on first
    /// use.
    pub fn new() -> Self {
        Self::from_socket_path(
            std::env::var_os(SOCKET_VARIABLE).filter(|path| !path.is_empty()).map(Into::into),
        )
    }

    /// Creates a client for `socket`. It connects on first use.
    pub fn at(socket: impl Into<PathBuf>) -> Self {
        Self::from_socket_path(Some(socket.into()))
    }

    fn from_socket_path(explicit_path: Option<PathBuf>) -> Self {
        Self(Arc::new(Endpoint::new(Address::Helper(explicit_path))))
    }

    /// As [`new`](Self::new), but connects now.
    pub fn connect() -> Result<Self> {
        let helper = Self::new();
        block_on(helper.0.connect(Wait::Block, None))?.release();
        Ok(helper)
    }

    /// Whether [`Via::Auto`](crate::Via::Auto) requires the helper here: `ravelin-helper` is
    /// installed, `/run/ravelin.sock` exists, or `RAVELIN_SOCKET` is set.
    pub fn is_expected() -> bool {
        Self::new().is_required()
    }

    pub(crate) fn is_required(&self) -> bool {
        matches!(self.0.address, Address::Helper(Some(_)))
            || Path::new(DEFAULT_SOCKET_PATH).exists()
            || crate::programs::find_installed_program("ravelin-helper").is_some()
    }

    /// Returns the path of the helper's socket.
    pub fn socket(&self) -> &Path {
        self.0.get_helper_path()
    }

    /// Rejects a grant of the helper's socket, through which a command could request more access.
    pub(crate) fn check_socket_grant(&self, granted_path: &Path) -> Result<()> {
        let get_inode =
            |path: &Path| path.metadata().ok().map(|metadata| (metadata.dev(), metadata.ino()));
        let helper_inodes =
            [self.socket(), Self::new().socket(), Path::new(DEFAULT_SOCKET_PATH)].map(get_inode);
        match get_inode(granted_path) {
            inode @ Some(_) if helper_inodes.contains(&inode) => Err(Error::from_request_error(
                InvalidRequest::HelperSocket(ErrorPath::new(granted_path)),
            )),
            _ => Ok(()),
        }
    }

    /// Returns the attestation result, or the reason that the helper rejects every spawn.
    pub fn status(&self) -> Result<Status> {
        block_on(self.get_status(Wait::Block, None))
    }

    /// Returns fresh evidence over a verifier's `nonce`, in the format of `ravelin verify`.
    pub fn attest(&self, nonce: &[u8]) -> Result<Vec<u8>> {
        block_on(self.get_evidence(nonce, Wait::Block))
    }

    /// Lists this user's sessions on the helper backend.
    pub fn sessions(&self) -> Result<Vec<Listing>> {
        block_on(self.get_sessions(Wait::Block))
    }

    pub(crate) async fn get_status(
        &self,
        wait: Wait<'_>,
        deadline: Option<Instant>,
    ) -> Result<Status> {
        match send_request(&self.0, ClientMessage::Status, deadline, wait).await? {
            Reply::Status(status) => Ok(*status),
            other => reject_unexpected_reply(other),
        }
    }

    pub(crate) async fn get_evidence(&self, nonce: &[u8], wait: Wait<'_>) -> Result<Vec<u8>> {
        match send_request(&self.0, ClientMessage::Attest { nonce: nonce.into() }, None, wait)
            .await?
        {
            Reply::Evidence(evidence) => Ok(evidence),
            other => reject_unexpected_reply(other),
        }
    }

    pub(crate) async fn get_sessions(&self, wait: Wait<'_>) -> Result<Vec<Listing>> {
        list_sessions(&self.0, None, wait).await
    }
}
