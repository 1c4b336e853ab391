//! The builder for a command.

use std::ffi::{OsStr, OsString};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ravelin_proto::error::SessionError;
use ravelin_proto::limits::{MAX_LOG_BYTES, MAX_SESSION_NAME_BYTES};
use ravelin_proto::message::{ClientMessage, Reply};
use ravelin_proto::request::{self as wire, CStringList, Request};
use ravelin_proto::session::SessionRequest;

use crate::caller::{CallerContext, Umask};
use crate::child::CommandState;
use crate::connection::reject_unexpected_reply;
use crate::drain::DrainSocket;
use crate::exchange::Exchange;
use crate::fallback_check::FallbackCheck;
use crate::launch::{Launch, encode_command};
use crate::request::environment;
use crate::sandbox::VariableList;
use crate::session::SessionAddress;
use crate::stdio::{Source, StreamFds};
use crate::wait::{Wait, block_on};
use crate::watchdog::{Watchdog, get_start_deadline};
use crate::{Child, DetachedCommand, Error, Exit, Output, Result, Sandbox, Stdio, Terminal, Via};

const DEFAULT_MAX_OUTPUT_BYTES: usize = 256 << 20;
const DEFAULT_LOG_BYTES: usize = 1 << 20;

/// The sources of the standard streams that the caller did not set.
pub type DefaultStreams = [Source; 3];
pub static INHERITED: DefaultStreams = [Source::Inherit, Source::Inherit, Source::Inherit];
pub static CAPTURED: DefaultStreams = [Source::Null, Source::Pipe, Source::Pipe];

/// Where a command runs.
#[derive(Clone, Debug)]
pub enum SpawnTarget {
    New(Arc<Sandbox>),
    Session(SessionAddress),
}

/// A command to run, from [`Sandbox::command`] or [`Session::command`](crate::Session::command).
///
/// ```
/// use std::time::Duration;
///
/// let output = ravelin::Sandbox::new()
///     .command("yes")
///     .timeout(Duration::from_secs(1))
///     .max_output(4)
///     .output()?;
/// assert_eq!(output.exit.outcome, ravelin::Outcome::Timeout);
/// assert_eq!((&output.stdout[..], output.stdout_truncated), (&b"y\ny\n"[..], true));
/// # Ok::<(), ravelin::Error>(())
/// ```
#[derive(Debug)]
pub struct Command {
    target: SpawnTarget,
    pub(crate) argv: Vec<OsString>,
    env: VariableList,
    pub(crate) cwd: Option<PathBuf>,
    pub(crate) timeout: Option<Duration>,
    umask: Option<u32>,
    process_umask: Umask,
    streams: [Option<Stdio>; 3],
    merges_stderr: bool,
    terminal: Option<(u16, u16)>,
    serves_files: bool,
    max_output: Option<usize>,
}

impl Sandbox {
    /// Creates a command that runs in a new sandbox, under a copy of the current rules. A `program`
    /// with no slash is searched for on the sandbox's `PATH`.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command =
            Command::new(SpawnTarget::New(Arc::new(self.clone())), program.as_ref(), &self.umask);
        (command.cwd, command.timeout) = (self.cwd.clone(), self.timeout);
        command
    }
}

impl Command {
    pub(crate) fn new(target: SpawnTarget, program: &OsStr, process_umask: &Umask) -> Self {
        Self {
            target,
            argv: vec![program.into()],
            env: VariableList::default(),
            cwd: None,
            timeout: None,
            umask: None,
            process_umask: process_umask.clone(),
            streams: Default::default(),
            merges_stderr: false,
            terminal: None,
            serves_files: false,
            max_output: None,
        }
    }

    /// Creates a command with this one's target, which serves file requests and runs no program.
    pub(crate) fn create_file_call(&self) -> Self {
        Self {
            serves_files: true,
            ..Self::new(self.target.clone(), "".as_ref(), &self.process_umask)
        }
    }

    /// Adds an argument.
    pub fn arg(&mut self, argument: impl AsRef<OsStr>) -> &mut Self {
        self.args([argument])
    }

    /// Adds arguments.
    pub fn args(&mut self, arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> &mut Self {
        self.argv.extend(arguments.into_iter().map(|argument| argument.as_ref().into()));
        self
    }

    /// Sets an environment variable, overriding the sandbox's.
    pub fn env(&mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> &mut Self {
        self.envs([(name, value)])
    }

    /// Sets environment variables, overriding the sandbox's.
    pub fn envs(
        &mut self,
        variables: impl IntoIterator<Item = (impl AsRef<OsStr>, impl AsRef<OsStr>)>,
    ) -> &mut Self {
        let pairs = variables.into_iter();
        self.env.0.extend(pairs.map(|(name, value)| (name.as_ref().into(), value.as_ref().into())));
        self
    }

    /// Sets the working directory. This grants nothing: a directory that is not mounted is an
    /// error.
    pub fn current_dir(&mut self, directory: impl AsRef<Path>) -> &mut Self {
        self.cwd = Some(directory.as_ref().into());
        self
    }

    /// Sets its umask. The default is what this process had at the first command from the same
    /// [`Sandbox`] or [`Session`](crate::Session).
    pub fn umask(&mut self, mask: u32) -> &mut Self {
        self.umask = Some(mask);
        self
    }

    /// Terminates the command after `limit`: with `SIGTERM`, and soon after with `SIGKILL` to all
    /// its descendants. The supervisor enforces this whether or not the caller waits. A waiting
    /// call enforces it too, in case the helper or the supervisor is stopped.
    pub fn timeout(&mut self, limit: Duration) -> &mut Self {
        self.timeout = Some(limit);
        self
    }

    /// Sets its standard input.
    pub fn stdin(&mut self, stream: impl Into<Stdio>) -> &mut Self {
        self.streams[0] = Some(stream.into());
        self
    }

    /// Sets its standard output.
    pub fn stdout(&mut self, stream: impl Into<Stdio>) -> &mut Self {
        self.streams[1] = Some(stream.into());
        self
    }

    /// Sets its standard error.
    pub fn stderr(&mut self, stream: impl Into<Stdio>) -> &mut Self {
        self.streams[2] = Some(stream.into());
        self
    }

    /// Sends its standard error wherever its standard output goes, as `2>&1` does, so that the two
    /// stay in order. This overrides [`stderr`](Self::stderr).
    pub fn merge_stderr(&mut self, is_merged: bool) -> &mut Self {
        self.merges_stderr = is_merged;
        self
    }

    /// Allocates a pseudoterminal, which replaces each stream that is not set.
    /// [`output`](Self::output) collects the terminal's output as `stdout`.
    ///
    /// ```
    /// let output = ravelin::Sandbox::new().command("stty").arg("size").terminal(24, 80).output()?;
    /// assert_eq!(output.stdout, b"24 80\r\n");
    /// # Ok::<(), ravelin::Error>(())
    /// ```
    pub fn terminal(&mut self, rows: u16, columns: u16) -> &mut Self {
        self.terminal = Some((rows, columns));
        self
    }

    /// Sets how many bytes of each stream [`output`](Self::output) keeps. The rest is read and
    /// dropped, so the command is not disturbed. The default is 256 MiB.
    pub fn max_output(&mut self, bytes: usize) -> &mut Self {
        self.max_output = Some(bytes);
        self
    }

    /// Starts the command. A stream that is not set is inherited.
    pub fn spawn(&self) -> Result<Child> {
        block_on(self.start(&INHERITED, Wait::Block))
    }

    /// Like [`spawn`](Self::spawn), but fails if the command has not started one second after
    /// `cancel`, such as a signalfd, becomes readable.
    pub fn spawn_unless(&self, cancel: impl AsFd) -> Result<Child> {
        block_on(self.start(&INHERITED, Wait::Cancellable(cancel.as_fd())))
    }

    /// Starts a session's command with no client attached. Its standard input is `/dev/null`, and
    /// the session keeps the newest 1 MiB of its output. [`max_output`](Self::max_output) sets
    /// another size, up to 16 MiB.
    pub fn spawn_detached(&self) -> Result<DetachedCommand> {
        block_on(self.start_detached(Wait::Block))
    }

    pub(crate) async fn start_detached(&self, wait: Wait<'_>) -> Result<DetachedCommand> {
        let SpawnTarget::Session(address) = &self.target else {
            return Err(Error::Invalid("only a command in a session can be detached".into()));
        };
        if self.terminal.is_some() || self.streams.iter().any(Option::is_some) {
            let message = "a detached command can have no terminal or stream: its output is logged";
            return Err(Error::Invalid(message.into()));
        }
        let log_bytes = self.max_output.unwrap_or(DEFAULT_LOG_BYTES);
        if !(1..=MAX_LOG_BYTES).contains(&log_bytes) {
            let message = format!("a log has 1 to {MAX_LOG_BYTES} bytes, not {log_bytes}");
            return Err(Error::Invalid(message));
        }
        let command = self.build_message(&CallerContext::capture())?;
        let request = encode_command(&SessionRequest::Detach { command, log_bytes })?;
        match address.send_frame(&request, wait).await? {
            Reply::Detached(commands) if commands.len() == 1 => {
                Ok(DetachedCommand { address: address.clone(), id: commands[0].id })
            }
            other => reject_unexpected_reply(other),
        }
    }

    /// Runs the command to completion. A stream that is not set is inherited.
    pub fn status(&self) -> Result<Exit> {
        block_on(self.run(&INHERITED, Wait::Block)).map(|output| output.exit)
    }

    /// Runs the command to completion and collects its output. Standard input defaults to
    /// `/dev/null`.
    pub fn output(&self) -> Result<Output> {
        block_on(self.run(&CAPTURED, Wait::Block))
    }

    /// Returns one line for each way in which the sandbox may have caused this command's `exit`,
    /// likeliest first, with the flag that would help. If the command succeeded, it has only
    /// the changes to protected files that were denied or quarantined.
    ///
    /// This blocks: it reads files, and may query the helper's policy.
    ///
    /// ```
    /// let mut command = ravelin::Sandbox::new().deny("/etc/hosts").command("cat");
    /// let exit = command.arg("/etc/hosts").output()?.exit;
    /// assert!(command.explain_failure(&exit)[0].contains("--deny /etc/hosts"));
    /// # Ok::<(), ravelin::Error>(())
    /// ```
    #[cfg(target_os = "linux")]
    pub fn explain_failure(&self, exit: &Exit) -> Vec<String> {
        if exit.success() && !exit.typed_denials.iter().any(|denial| denial.cause.is_protection()) {
            return Vec::new();
        }
        let sandbox = match &self.target {
            SpawnTarget::New(sandbox) => Some(&**sandbox),
            SpawnTarget::Session(_) => None,
        };
        let caller = CallerContext::capture();
        let cwd = resolve_working_directory(self.cwd.as_deref(), &caller);
        crate::diagnosis::list_failure_notes(sandbox, &caller, exit, &self.argv, &cwd)
    }

    pub(crate) async fn run(&self, defaults: &DefaultStreams, wait: Wait<'_>) -> Result<Output> {
        self.start(defaults, wait).await?.collect_output(wait).await
    }

    pub(crate) async fn start(&self, defaults: &DefaultStreams, wait: Wait<'_>) -> Result<Child> {
        let (sandbox, backends, exchange) = match &self.target {
            SpawnTarget::New(sandbox) => {
                let shared = Arc::clone(sandbox);
                let prepare = move || {
                    // A pull takes too long to keep one of the helper's workers waiting.
                    #[cfg(target_os = "linux")]
                    if shared.image.is_some() {
                        shared.resolve_image(&CallerContext::capture())?;
                    }
                    Ok::<_, Error>(shared.list_backends())
                };
                let backends = wait.run_blocking(prepare).await??;
                let begin = || Exchange::begin(&sandbox.helper.0, &ClientMessage::Spawn);
                (Some(sandbox), backends, (backends == [Via::Helper]).then(begin).transpose()?)
            }
            SpawnTarget::Session(address) => {
                let is_helper = address.endpoint.get_backend() == Via::Helper;
                let backends: &[Via] = if is_helper { &[Via::Helper] } else { &[Via::Userns] };
                (None, backends, Some(address.begin_call()?))
            }
        };
        let (caller, request, warnings) = self.build_request(sandbox.cloned(), wait).await?;
        let command = self.build_message(&caller)?;
        let stream_fds = self.open_streams(defaults)?;
        let drain_sockets = sandbox.is_none().then(DrainSocket::create_pair).transpose()?;
        let (drain_socket, supervisor_socket) = drain_sockets.unzip();
        let requested_at = Instant::now();
        let launch = Launch {
            command: &command,
            streams: stream_fds.each_ref().map(StreamFds::get_child_fd),
            drain_socket: supervisor_socket.as_ref().map(AsFd::as_fd),
            deadline: self.timeout.and_then(get_start_deadline),
            wait,
        };
        let fallback_check = request.map(|request| Box::new(FallbackCheck::new(request)));
        let request = fallback_check.as_ref().map(|check| &check.request);
        let launched = match exchange {
            Some(exchange) => launch.start_via_endpoint(exchange, request).await,
            None => launch.start_direct(backends, request.unwrap_or(&Request::default())).await,
        };
        let is_late = launch.deadline.is_some_and(|deadline| deadline <= Instant::now());
        let (via, connection, (reply, fds)) = match launched {
            Err(Error::Lost(_) | Error::NoHelper { .. }) if is_late => {
                let state = CommandState::from_start_timeout(backends[0], requested_at.elapsed());
                // The first pipes would not reach EOF while a stopped helper has them queued.
                return Ok(self.build_child(state, self.open_streams(defaults)?));
            }
            launched => launched?,
        };
        let mut fds = fds.into_iter();
        let terminal = self.terminal.and_then(|_| fds.next()).map(Terminal);
        let watchdog = self.timeout.and_then(|timeout| Watchdog::new(timeout, fds.next()));
        let mut state = CommandState::new(connection, via, reply, &warnings, watchdog)?;
        state.fallback_check = fallback_check;
        Ok(Child { terminal, drain_socket, ..self.build_child(state, stream_fds) })
    }

    /// Returns the request for `sandbox`, if the command gets a new one, and the frontend's
    /// warnings. This scans git repositories.
    async fn build_request(
        &self,
        sandbox: Option<Arc<Sandbox>>,
        wait: Wait<'_>,
    ) -> Result<(CallerContext, Option<Request>, Vec<String>)> {
        let Some(sandbox) = sandbox else {
            return Ok((CallerContext::capture(), None, Vec::new()));
        };
        let cwd_is_explicit = self.cwd.is_some();
        #[cfg(target_os = "linux")]
        let (argv, cwd, has_explicit_path) = (
            Vec::from_iter(self.argv.iter().take(crate::diagnosis::MAX_ITEMS).cloned()),
            self.cwd.clone(),
            self.env.0.iter().any(|(name, _)| name == "PATH"),
        );
        let build = move || {
            let caller = CallerContext::capture();
            #[cfg_attr(not(target_os = "linux"), allow(unused_mut))]
            let mut request =
                Request { cwd_is_explicit, ..sandbox.build_start_request(&caller, false)? };
            let warnings = sandbox.config.warnings.iter().cloned();
            #[cfg(target_os = "linux")]
            let warnings = {
                let cwd = resolve_working_directory(cwd.as_deref(), &caller);
                crate::diagnosis::release_removed_checkouts(&mut request, &argv, &cwd);
                let argv = if has_explicit_path { &[][..] } else { &argv };
                warnings.chain(crate::diagnosis::list_program_warnings(
                    &sandbox, &caller, &request, argv, &cwd,
                ))
            };
            Ok((caller, Some(request), warnings.collect()))
        };
        wait.run_blocking(build).await?
    }

    fn open_streams<'a>(&'a self, defaults: &'a DefaultStreams) -> Result<[StreamFds<'a>; 3]> {
        let open = |stream: usize| match (&self.streams[stream], self.terminal) {
            (Some(Stdio(source)), _) => source.open(stream),
            (None, Some(_)) => Source::Null.open(stream),
            (None, None) => defaults[stream].open(stream),
        };
        let stdout = open(1)?;
        let stderr = if self.merges_stderr {
            let child_fd = stdout.get_child_fd().try_clone_to_owned()?;
            StreamFds::Owned { child_fd, parent_fd: None }
        } else {
            open(2)?
        };
        Ok([open(0)?, stdout, stderr])
    }

    fn build_child(&self, state: CommandState, stream_fds: [StreamFds; 3]) -> Child {
        let [stdin, stdout, stderr] = stream_fds.map(StreamFds::into_parent_fd);
        Child {
            stdin: stdin.map(Into::into),
            stdout: stdout.map(Into::into),
            stderr: stderr.map(Into::into),
            terminal: None,
            state,
            max_output: self.max_output.unwrap_or(DEFAULT_MAX_OUTPUT_BYTES),
            drain_socket: None,
        }
    }

    fn build_message(&self, caller: &CallerContext) -> Result<wire::Command> {
        let mut argv = CStringList::default();
        for argument in &self.argv {
            argv.push(&[argument.as_bytes()]).map_err(|error| Error::Invalid(error.to_string()))?;
        }
        let cwd = match (&self.cwd, &self.target) {
            (Some(directory), _) => caller.resolve_path(directory)?,
            (None, SpawnTarget::New(_)) => caller.cwd.clone(),
            (None, SpawnTarget::Session(_)) => get_session_working_directory(caller),
        };
        let stderr_index = if self.merges_stderr { 1 } else { 2 };
        let streams = [0, 1, stderr_index].map(|index| self.streams[index].is_none());
        Ok(wire::Command {
            argv,
            env: environment::encode_environment(&self.env.0)?,
            cwd,
            cwd_is_required: self.cwd.is_some(),
            umask: self.umask.unwrap_or_else(|| self.process_umask.get()),
            timeout: self.timeout,
            serves_files: self.serves_files,
            inherited: crate::platform::read_process_attributes(),
            terminal: self.terminal.map(|(rows, columns)| wire::Terminal {
                rows,
                columns,
                streams,
            }),
        })
    }
}

pub fn validate_session_name(name: &str) -> Result<String> {
    match name.len() {
        1..=MAX_SESSION_NAME_BYTES if !name.contains(char::is_control) => Ok(name.into()),
        _ => Err(Error::Invalid(SessionError::InvalidName.to_string())),
    }
}

/// Returns the caller's working directory, unless that path exists in every sandbox. It then
/// returns the empty path, which selects the session's working directory.
fn get_session_working_directory(caller: &CallerContext) -> PathBuf {
    let exists_in_every_sandbox =
        [Path::new("/"), Path::new("/tmp"), &caller.home].contains(&&*caller.cwd);
    if exists_in_every_sandbox { PathBuf::new() } else { caller.cwd.clone() }
}

#[cfg(target_os = "linux")]
fn resolve_working_directory(cwd: Option<&Path>, caller: &CallerContext) -> PathBuf {
    cwd.and_then(|cwd| caller.resolve_path(cwd).ok()).unwrap_or_else(|| caller.cwd.clone())
}
