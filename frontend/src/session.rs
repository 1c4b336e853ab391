//! Sessions: sandboxes that persist between commands.

use std::ffi::OsStr;
use std::fmt;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ravelin_proto::error::SessionError;
use ravelin_proto::limits::WORKER_EXIT_TIMEOUT;
use ravelin_proto::message::{ClientMessage, Reply};
use ravelin_proto::request::Request;

use crate::caller::{CallerContext, Umask};
use crate::command::{SpawnTarget, validate_session_name};
use crate::connection::{Connection, reject_unexpected_reply, to_lost_error};
use crate::endpoint::{Address, Endpoint};
use crate::exchange::{Exchange, send_request};
use crate::platform::{SessionDirectory, Supervisor};
use crate::wait::{Wait, block_on};
use crate::{Command, Confinement, Error, ErrorCode, Helper, Listing, Result, Sandbox, Via};

const DEFAULT_IDLE_TIMEOUT: Duration = Duration::from_secs(60 * 60);
/// For a listing that the call can do without, in case its sender is stopped.
const LIST_TIMEOUT: Duration = Duration::from_secs(5);

/// Where a session's calls are sent.
#[derive(Clone, Debug)]
pub struct SessionAddress {
    pub endpoint: Arc<Endpoint>,
    pub name: String,
}

impl SessionAddress {
    fn for_userns(directory: SessionDirectory, name: &str) -> Self {
        let endpoint = Endpoint::new(Address::Manager(directory, name.into()));
        Self { endpoint: endpoint.into(), name: name.into() }
    }

    /// Whether the endpoint has a listener. It does not block.
    fn is_listening(&self) -> bool {
        let result = self.endpoint.try_connect().map(Connection::release);
        result.err().is_none_or(|error| error.kind() == std::io::ErrorKind::WouldBlock)
    }

    /// Begins a call that the session itself serves.
    pub fn begin_call(&self) -> Result<Exchange<'_>> {
        let name = validate_session_name(&self.name)?;
        Exchange::begin(&self.endpoint, &ClientMessage::Exec { name })
    }
}

/// A sandbox that runs many commands. They share files, loopback, background processes and limits,
/// and several threads may run them at once. It needs the `helper` or `userns` backend.
///
/// ```
/// let session = ravelin::Sandbox::new().start("task-1")?;
/// session.command("touch").arg("/tmp/kept").status()?;
/// assert!(session.command("test").args(["-e", "/tmp/kept"]).status()?.success());
/// session.stop()?;
/// # Ok::<(), ravelin::Error>(())
/// ```
#[must_use = "dropping the handle that started a session terminates it"]
pub struct Session {
    pub(crate) address: SessionAddress,
    confinement: Option<Confinement>,
    cwd: Option<PathBuf>,
    timeout: Option<Duration>,
    umask: Umask,
    /// Closing this connection terminates the session.
    _connection: Option<Connection>,
}

impl Sandbox {
    /// Starts a session. It terminates when the handle is dropped, when this process exits, and
    /// after its [idle timeout](Self::idle).
    pub fn start(&self, name: &str) -> Result<Session> {
        block_on(self.start_session(name, true, Wait::Block))
    }

    /// Starts a session that outlives this process, until it is stopped or its idle timeout
    /// expires.
    pub fn start_detached(&self, name: &str) -> Result<Session> {
        block_on(self.start_session(name, false, Wait::Block))
    }

    pub(crate) async fn start_session(
        &self,
        name: &str,
        tied: bool,
        wait: Wait<'_>,
    ) -> Result<Session> {
        self.check_config_overrides()?;
        validate_session_name(name)?;
        let sandbox = self.clone();
        let (backends, directory, request) = wait
            .run_blocking(move || {
                let request = sandbox.build_start_request(&CallerContext::capture(), true);
                (sandbox.list_backends(), SessionDirectory::locate(), request)
            })
            .await?;
        let request = request?;
        let cwd = self.cwd.as_ref().map(|_| request.cwd.clone());
        let userns_address = SessionAddress::for_userns(directory.clone(), name);
        let already_exists = || Error::from_request_error(SessionError::AlreadyExists(name.into()));
        let (address, (connection, reply)) = match backends {
            [Via::Landlock] => {
                let message =
                    "a session needs namespaces, which the landlock backend does not have";
                return Err(Error::Invalid(message.into()));
            }
            [Via::Helper] if userns_address.is_listening() => return Err(already_exists()),
            [Via::Helper] => (
                self.helper.session(name).address,
                self.start_via_helper(&request, name, tied, wait).await?,
            ),
            _ if self.has_helper_session(name, wait).await => return Err(already_exists()),
            _ => (userns_address, self.start_manager(request, directory, name, tied, wait).await?),
        };
        let Reply::Ready(report) = reply else { return reject_unexpected_reply(reply) };
        let confinement = Confinement::from_report(report, &self.config.warnings);
        confinement.log_warnings();
        Ok(Session {
            confinement: Some(confinement),
            cwd,
            timeout: self.timeout,
            _connection: tied.then_some(connection),
            ..Session::from_address(address)
        })
    }

    async fn has_helper_session(&self, name: &str, wait: Wait<'_>) -> bool {
        self.is_helper_in_use()
            && list_sessions(&self.helper.0, Some(Instant::now() + LIST_TIMEOUT), wait)
                .await
                .is_ok_and(|sessions| sessions.iter().any(|session| session.name == name))
    }

    async fn start_via_helper(
        &self,
        request: &Request,
        name: &str,
        tied: bool,
        wait: Wait<'_>,
    ) -> Result<(Connection, Reply)> {
        let idle = self.idle.unwrap_or(DEFAULT_IDLE_TIMEOUT);
        let message = ClientMessage::Start { name: name.into(), idle, tied };
        let rules = crate::launch::encode_request(request)?;
        let overlay_lock = crate::launch::open_overlay_lock(request);
        let fds = Vec::from_iter(overlay_lock.as_ref().map(std::os::fd::AsFd::as_fd));
        let (connection, (reply, _)) =
            Exchange::begin(&self.helper.0, &message)?.complete(&[(&rules, &fds)], wait).await?;
        Ok((connection, reply))
    }

    async fn start_manager(
        &self,
        request: Request,
        directory: SessionDirectory,
        name: &str,
        tied: bool,
        wait: Wait<'_>,
    ) -> Result<(Connection, Reply)> {
        let name = name.to_owned();
        let idle_timeout = self.idle.unwrap_or(DEFAULT_IDLE_TIMEOUT);
        let start =
            move || Supervisor::start_session(&request, directory, name, idle_timeout, tied);
        let mut connection = Connection::to_supervisor(wait.run_blocking(start).await??);
        let (reply, _) = connection.receive_response(wait).await.map_err(to_lost_error)?;
        Ok((connection, reply))
    }
}

impl Helper {
    /// Like [`Session::open`], but only for a session of this helper.
    pub fn session(&self, name: &str) -> Session {
        Session::from_address(SessionAddress { endpoint: self.0.clone(), name: name.into() })
    }
}

/// Lists this user's sessions that `endpoint` serves.
pub async fn list_sessions(
    endpoint: &Endpoint,
    deadline: Option<Instant>,
    wait: Wait<'_>,
) -> Result<Vec<Listing>> {
    match send_request(endpoint, ClientMessage::List, deadline, wait).await? {
        Reply::Sessions(sessions) => Ok(sessions),
        other => reject_unexpected_reply(other),
    }
}

impl Session {
    fn from_address(address: SessionAddress) -> Self {
        let umask = Umask::default();
        Self { address, confinement: None, cwd: None, timeout: None, umask, _connection: None }
    }

    /// Returns a handle to this user's session `name`, on either backend. Dropping the handle does
    /// not stop the session. An unknown name is reported on first use, as
    /// [`ErrorCode::SessionGone`].
    pub fn open(name: &str) -> Self {
        let helper = Helper::new();
        let address = SessionAddress::for_userns(SessionDirectory::locate(), name);
        match helper.is_required() && !address.is_listening() {
            true => helper.session(name),
            false => Self::from_address(address),
        }
    }

    /// Lists this user's sessions and their backends, by name.
    pub fn list() -> Result<Vec<(Via, Listing)>> {
        block_on(Self::list_all(Wait::Block))
    }

    pub(crate) async fn list_all(wait: Wait<'_>) -> Result<Vec<(Via, Listing)>> {
        let mut sessions = Vec::new();
        let directory = SessionDirectory::locate();
        for name in directory.list_names() {
            let endpoint = SessionAddress::for_userns(directory.clone(), &name).endpoint;
            match list_sessions(&endpoint, Some(Instant::now() + LIST_TIMEOUT), wait).await {
                Ok(listings) => sessions.extend(
                    listings
                        .into_iter()
                        .filter(|listing| listing.name == name)
                        .map(|listing| (Via::Userns, listing)),
                ),
                Err(error) if error.code() == Some(ErrorCode::TryAgain) => return Err(error),
                Err(_) => {}
            }
        }
        let helper = Helper::new();
        if helper.is_required() {
            let listings = helper.get_sessions(wait).await?;
            sessions.extend(listings.into_iter().map(|listing| (Via::Helper, listing)));
        }
        sessions.sort_by(|(_, first), (_, second)| first.name.cmp(&second.name));
        Ok(sessions)
    }

    /// Returns the session's name, as `ravelin ps` lists it.
    pub fn name(&self) -> &str {
        &self.address.name
    }

    /// Returns the session's backend.
    pub fn via(&self) -> Via {
        self.address.endpoint.get_backend()
    }

    /// Whether a session of this name is running.
    pub fn is_running(&self) -> Result<bool> {
        block_on(self.check_running(Wait::Block))
    }

    pub(crate) async fn check_running(&self, wait: Wait<'_>) -> Result<bool> {
        match list_sessions(&self.address.endpoint, None, wait).await {
            Err(error) if error.code() == Some(ErrorCode::SessionGone) => Ok(false),
            result => Ok(result?.iter().any(|session| session.name == self.name())),
        }
    }

    /// Returns the confinement that the kernel confirmed, if this handle started the session.
    pub fn confinement(&self) -> Option<&Confinement> {
        self.confinement.as_ref()
    }

    /// Creates a command in this session. Its timeout or kill affects only its own descendants.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let target = SpawnTarget::Session(self.address.clone());
        let mut command = Command::new(target, program.as_ref(), &self.umask);
        (command.cwd, command.timeout) = (self.cwd.clone(), self.timeout);
        command
    }

    /// Terminates the session and its processes, and releases its name.
    pub fn stop(&self) -> Result<()> {
        block_on(self.stop_session(Wait::Block))
    }

    pub(crate) async fn stop_session(&self, wait: Wait<'_>) -> Result<()> {
        let message = ClientMessage::Stop { name: validate_session_name(self.name())? };
        let (connection, (reply, _)) =
            Exchange::begin(&self.address.endpoint, &message)?.complete(&[], wait).await?;
        let Reply::Done = reply else { return reject_unexpected_reply(reply) };
        if self.via() == Via::Helper {
            connection.release();
        } else {
            // The manager's exit closes the connection.
            let deadline = Some(Instant::now() + WORKER_EXIT_TIMEOUT);
            wait.wait_until_readable(&[connection.as_fd()], deadline).await?;
        }
        Ok(())
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_tuple("Session").field(&self.address.name).finish()
    }
}
