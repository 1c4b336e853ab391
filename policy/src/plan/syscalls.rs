//! What is left for seccomp and the broker to enforce, after namespaces, mounts and Landlock.

use ravelin_proto::error::UnenforceableRule;
use ravelin_proto::request::{Access, FilesystemMode, Protection};

use super::account::select_brokered_account;
use super::{Backend, PlanContext, landlock_abi};
use crate::authorize::AuthorizedRequest;
use crate::path_rules::PathRules;

/// The seccomp actions that are added to the allow-list for one command.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SyscallRules {
    pub brokered: BrokeredCalls,
    pub forbidden: ForbiddenCalls,
    /// The broker cannot copy a socket, so the kernel executes a `bind` once it is checked.
    pub kernel_binds: bool,
    /// The supervisor traces every thread, to restart a brokered call that a signal interrupts.
    pub traces_all_threads: bool,
    /// The request allows ptrace under a deny, and perf.
    pub allows_debugging: bool,
    /// Commands have uid 0, but no other id is mapped. Calls that change to one succeed with no effect.
    pub emulates_root: bool,
    /// The broker also sees opens with git's flags, to show it a staged todo list.
    pub redirects_todo_list: bool,
}

/// The categories of system call that the broker checks.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct BrokeredCalls {
    /// Every `open` and `execve`.
    pub reads: bool,
    /// Calls that create, modify or remove a file.
    pub writes: bool,
    /// Changes of mode, owner, times, length and extended attributes.
    pub attributes: bool,
    /// `bind` and `connect`, which can name a Unix socket.
    pub sockets: bool,
    /// The `send` calls that can name one.
    pub messages: bool,
    /// Every `connect`.
    pub connections: bool,
    /// Changes to the priority and limits of other processes.
    pub processes: bool,
    /// Calls that send a signal.
    pub signals: bool,
    /// `TIOCGPTPEER`, and opens with the flags that are used for a pseudoterminal, a semaphore or
    /// a temporary file, whose directories the host shares.
    pub terminals: bool,
    /// Every rename, since overlayfs cannot move a directory of a lower layer.
    pub renames: bool,
    /// Calls that create or extend a file, under an overlay's size limit.
    pub space: bool,
}

/// The system calls that fail, because nothing else would restrict them.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ForbiddenCalls {
    pub network_sockets: bool,
    pub unix_sockets: bool,
    /// System V and POSIX IPC.
    pub ipc: bool,
    /// `prlimit` on another process.
    pub foreign_limits: bool,
    /// Truncation without write access, which an old Landlock does not restrict.
    pub truncation: bool,
    /// An `open` for neither reading nor writing, for which Landlock requires no right.
    pub accessless_open: bool,
    /// `chown` to an id that the user namespace does not map. It fails with `EPERM`, as on the host,
    /// and not with `EINVAL`, which `fakeroot` and others do not expect.
    pub unmapped_owners: bool,
}

/// What a command's standard streams expose.
#[derive(Clone, Copy, Debug, Default)]
pub struct StreamExposure {
    /// One is a file of the caller's on a host mount, whose mode the command could change.
    pub has_owned_file: bool,
    /// One is an output file that came after Landlock was applied, so that only the broker can open
    /// `/dev/stdout`.
    pub has_late_output_file: bool,
}

impl SyscallRules {
    /// Whether a command may not trace or read another process, which could have a denied program
    /// loaded between its `execve` and its SIGKILL.
    pub fn forbids_debugging(&self) -> bool {
        self.brokered.reads && !self.allows_debugging
    }
}

impl BrokeredCalls {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Returns the names of the categories, as a report lists them.
    pub fn list_names(&self) -> Vec<String> {
        let categories = [
            ("reads", self.reads),
            ("writes", self.writes),
            ("attributes", self.attributes),
            ("sockets", self.sockets),
            ("messages", self.messages),
            ("connections", self.connections),
            ("processes", self.processes),
            ("signals", self.signals),
            ("terminals", self.terminals),
            ("renames", self.renames),
            ("space", self.space),
        ];
        categories
            .into_iter()
            .filter(|(_, is_brokered)| *is_brokered)
            .map(|(name, _)| name.into())
            .collect()
    }
}

/// What a request needs, and what the backend and the kernel offer.
pub(super) struct SyscallRequirements {
    brokered: BrokeredCalls,
    forbidden: ForbiddenCalls,
    is_supervised: bool,
    has_broker: bool,
    has_inherited_listener: bool,
    emulates_root: bool,
    allows_debugging: bool,
    guards_git_directory: bool,
    can_copy_fds: bool,
    restricts_truncation: bool,
}

impl SyscallRequirements {
    pub fn new(
        authorized: &AuthorizedRequest,
        rules: &PathRules,
        context: &PlanContext,
        is_restricted: bool,
    ) -> Self {
        let request = authorized.request();
        let abi = context.backend.select_landlock_abi(context.features.landlock_abi);
        let lacks_abi = |required| is_restricted && abi < Some(required);
        let shares_namespaces = !context.backend.has_mounts();
        let is_exposed = is_restricted && shares_namespaces;
        let is_supervised = context.backend != Backend::Confine;
        let has_socket_grant = request.paths.iter().any(|rule| rule.access == Access::Socket);
        let serves_account = context.features.can_run_broker()
            && context.features.can_copy_fds
            && select_brokered_account(request, context.backend).is_some();
        Self {
            brokered: BrokeredCalls {
                reads: rules.has_visible_deny(),
                writes: rules.has_restriction(),
                attributes: rules.has_restriction() || is_exposed,
                sockets: lacks_abi(landlock_abi::UNIX_SOCKETS) || rules.has_visible_deny(),
                messages: lacks_abi(landlock_abi::UNIX_SOCKETS)
                    || rules.has_visible_deny() && has_socket_grant,
                connections: authorized.needs_egress() || serves_account,
                renames: request.uses_overlayfs(),
                space: request.overlay.as_ref().is_some_and(|overlay| overlay.size_limit.is_some()),
                processes: is_exposed,
                signals: is_exposed && lacks_abi(landlock_abi::SCOPES),
                terminals: is_exposed
                    && abi.is_some()
                    && context.features.can_run_broker()
                    && context.features.can_copy_fds,
            },
            forbidden: ForbiddenCalls {
                network_sockets: shares_namespaces && !request.shares_network(),
                unix_sockets: !is_supervised && lacks_abi(landlock_abi::UNIX_SOCKETS),
                ipc: is_exposed && request.filesystem_mode == FilesystemMode::Private,
                foreign_limits: false,
                unmapped_owners: context.backend == Backend::Userns
                    || request.image.as_ref().is_some_and(|image| image.user.is_some()),
                truncation: is_exposed && abi.is_some() && lacks_abi(landlock_abi::TRUNCATE),
                accessless_open: is_exposed && lacks_abi(landlock_abi::SCOPES),
            },
            is_supervised,
            has_broker: is_supervised && context.features.can_run_broker(),
            has_inherited_listener: context.features.has_inherited_listener,
            allows_debugging: request.allows_debugging,
            emulates_root: request.image.as_ref().is_some_and(|image| image.is_root()),
            guards_git_directory: !context.has_git_filter
                && request.protect.iter().any(|path| path.protection == Protection::GitDirectory),
            can_copy_fds: context.features.can_copy_fds,
            restricts_truncation: abi >= Some(landlock_abi::TRUNCATE),
        }
    }

    /// Returns the rule that goes unenforced if the supervisor may not run a broker.
    pub fn find_missing_broker(&self) -> Option<UnenforceableRule> {
        let is_missing = self.is_supervised && !self.has_broker && !self.brokered.is_empty();
        is_missing.then(|| match self.has_inherited_listener {
            true => UnenforceableRule::InheritedListener(self.brokered.list_names()),
            false => UnenforceableRule::BrokeredCalls(self.brokered.list_names()),
        })
    }

    pub fn lacks_fds_for_network(&self) -> bool {
        self.has_broker && !self.can_copy_fds && self.brokered.connections
    }

    pub fn lacks_fds_for_unix_sockets(&self) -> bool {
        self.has_broker && !self.can_copy_fds && self.brokered.sockets
    }

    pub fn select_rules(&self, streams: StreamExposure) -> SyscallRules {
        let has_unprotected_stream = streams.has_owned_file && !self.restricts_truncation;
        let forbids_unix_sockets = self.lacks_fds_for_unix_sockets();
        let required = BrokeredCalls {
            writes: self.brokered.writes || streams.has_late_output_file,
            attributes: self.brokered.attributes || streams.has_owned_file,
            sockets: self.brokered.sockets && !forbids_unix_sockets,
            messages: self.brokered.messages && !forbids_unix_sockets,
            ..self.brokered
        };
        SyscallRules {
            brokered: if self.has_broker { required } else { BrokeredCalls::default() },
            forbidden: ForbiddenCalls {
                unix_sockets: self.forbidden.unix_sockets || forbids_unix_sockets,
                foreign_limits: !self.has_broker && required.processes,
                truncation: self.forbidden.truncation || has_unprotected_stream,
                accessless_open: self.forbidden.accessless_open || has_unprotected_stream,
                ..self.forbidden
            },
            kernel_binds: self.has_broker && !self.can_copy_fds && required.writes,
            allows_debugging: self.allows_debugging,
            emulates_root: self.emulates_root,
            redirects_todo_list: self.has_broker && self.guards_git_directory,
            // Only x86-64 lets a tracer change whether a system call is restarted.
            traces_all_threads: cfg!(target_arch = "x86_64")
                && self.has_broker
                && (self.brokered.writes || self.brokered.processes || self.brokered.renames),
        }
    }
}
