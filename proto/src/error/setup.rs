//! A system call that failed while a sandbox was set up or supervised.

use std::path::Path;
use std::{fmt, io};

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::ErrorPath;

#[derive(Clone, Debug, Deserialize, Serialize, thiserror::Error)]
pub struct SetupError {
    pub step: Step,
    pub path: Option<ErrorPath>,
    pub errno: OsError,
}

impl fmt::Display for SetupError {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { step, path, errno } = self;
        match path {
            Some(path) => write!(formatter, "cannot {step} {path:?}: {errno}"),
            None => write!(formatter, "cannot {step}: {errno}"),
        }
    }
}

/// An `errno` value.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize, thiserror::Error)]
#[error("{}", io::Error::from_raw_os_error(self.0))]
pub struct OsError(pub i32);

impl OsError {
    /// Returns the standard library's classification of it.
    pub fn kind(self) -> io::ErrorKind {
        io::Error::from_raw_os_error(self.0).kind()
    }

    /// Whether it reports the exhaustion of a resource.
    pub fn is_transient(self) -> bool {
        [Errno::AGAIN, Errno::NOMEM, Errno::MFILE, Errno::NFILE].map(Self::from).contains(&self)
    }
}

impl From<Errno> for OsError {
    fn from(errno: Errno) -> Self {
        Self(errno.raw_os_error())
    }
}

impl From<io::Error> for OsError {
    fn from(error: io::Error) -> Self {
        let fallback = match error.kind() {
            io::ErrorKind::TimedOut => Errno::TIMEDOUT,
            io::ErrorKind::Interrupted => Errno::INTR,
            io::ErrorKind::InvalidInput => Errno::INVAL,
            _ => Errno::IO,
        };
        error.raw_os_error().map_or(fallback.into(), Self)
    }
}

/// Adds the failed step to an OS error.
pub trait Context<T> {
    fn context(self, step: Step) -> Result<T, SetupError>;
    fn context_path(self, step: Step, path: impl AsRef<Path>) -> Result<T, SetupError>;
}

impl<T, E: Into<OsError>> Context<T> for Result<T, E> {
    fn context(self, step: Step) -> Result<T, SetupError> {
        self.map_err(|error| SetupError { step, path: None, errno: error.into() })
    }

    fn context_path(self, step: Step, path: impl AsRef<Path>) -> Result<T, SetupError> {
        self.map_err(|error| SetupError {
            step,
            path: Some(ErrorPath::new(path)),
            errno: error.into(),
        })
    }
}

/// What was being done. It is displayed after "cannot", and before the path if there is one.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize, thiserror::Error)]
pub enum Step {
    #[error("apply Landlock")]
    ApplyLandlock,
    #[error("add a Landlock rule")]
    AddLandlockRule,
    #[error("create a Landlock ruleset")]
    CreateLandlockRuleset,
    #[error("install the seccomp filter")]
    InstallFilter,
    #[error("generate a random number")]
    GenerateRandom,
    #[error("grant")]
    OpenGrant,
    #[error("open")]
    OpenPath,
    #[error("get the status of")]
    StatPath,
    #[error("list")]
    ListDirectory,
    #[error("create the directory")]
    CreateDirectory,
    #[error("mount")]
    Mount,
    #[error("open the image layer")]
    OpenImageLayer,
    #[error("mount an overlay on")]
    MountOverlay,
    #[error("mount the sandbox's root")]
    MountRoot,
    #[error("set up the sandbox's")]
    PopulateRoot,
    #[error("set the size of the private directories")]
    ResizeTmpfs,
    #[error("leave the host's mounts")]
    PivotRoot,
    #[error("read the mount table")]
    ReadMountTable,
    #[error("create a user namespace")]
    CreateUserNamespace,
    #[error("map this user into a user namespace")]
    MapUser,
    #[error("create namespaces")]
    CreateNamespaces,
    #[error("open a namespace")]
    OpenNamespace,
    #[error("enter a namespace")]
    EnterNamespace,
    #[error("bring up loopback")]
    EnableLoopback,
    #[error("set up the sandbox's network")]
    SetUpNetwork,
    #[error("switch to the caller's user")]
    SwitchUser,
    #[error("change capabilities")]
    SetCapabilities,
    #[error("drop privileges")]
    DropPrivileges,
    #[error("make the supervisor non-dumpable")]
    SetNonDumpable,
    #[error("mark the sandbox")]
    MarkSandbox,
    #[error("create the cgroup")]
    CreateCgroup,
    #[error("enable controllers in")]
    EnableControllers,
    #[error("set")]
    SetCgroupLimit,
    #[error("start a session")]
    CreateSession,
    #[error("start a process group")]
    CreateProcessGroup,
    #[error("become a subreaper")]
    SetSubreaper,
    #[error("set the parent-death signal")]
    SetParentDeathSignal,
    #[error("set a resource limit")]
    SetResourceLimit,
    #[error("start a process")]
    SpawnProcess,
    #[error("start")]
    SpawnProgram,
    #[error("wait for a process")]
    WaitForProcess,
    #[error("trace the command's start")]
    TraceProcess,
    #[error("start the broker")]
    StartBroker,
    #[error("create the socket registry")]
    CreateSocketRegistry,
    #[error("start in")]
    EnterWorkingDirectory,
    #[error("inspect a standard stream")]
    InspectStream,
    #[error("redirect the standard streams")]
    RedirectStreams,
    #[error("open a terminal")]
    OpenTerminal,
    #[error("take the terminal")]
    SetForegroundGroup,
    #[error("create a socket pair")]
    CreateSocketPair,
    #[error("create a pipe")]
    CreatePipe,
    #[error("create a signalfd")]
    CreateSignalfd,
    #[error("duplicate a descriptor")]
    DuplicateFd,
    #[error("poll descriptors")]
    Poll,
    #[error("supervise the command")]
    Supervise,
    #[error("start the git filter")]
    StartGitFilter,
    #[error("listen on")]
    Listen,
    #[error("identify the caller")]
    IdentifyCaller,
    #[error("send a message to the helper")]
    ContactHelper,
    #[error("send a message to the sandbox")]
    ContactWorker,
    #[error("send a reply to the caller")]
    ContactCaller,
}
