//! Starts a command's process in a sandbox.

use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use ravelin_policy::plan::{StartDirectory, SyscallRules};
use ravelin_proto::error::{Context, InvalidRequest, RequestError, SetupError, Step};
use ravelin_proto::request::Command;
use ravelin_sys::file::to_c_path;
use ravelin_sys::process::{CStringArray, execute, vfork};
use ravelin_sys::signals::{self, SignalMask};
use ravelin_sys::{landlock, ptrace, seccomp};
use rustix::fs::Mode;
use rustix::io::Errno;
use rustix::process::{self, Pid, Resource, Signal, WaitOptions};

use super::program::{build_environment, find_program, list_sandbox_variables};
use super::streams::{Streams, detach_stdio, redirect_stdio};
use crate::broker::{ExecLock, ExpectedArguments, check_interpreters, check_program, verify_exec};
use crate::file_server::{FileServer, ThreadSetup};
use crate::landlock::create_bind_ruleset;
use crate::process_attributes::AttributeChanges;
use crate::rootfs::MIRROR_DIRECTORY;
use crate::sandbox::Sandbox;
use crate::seccomp::Filter;

/// What the supervisor does when a command's process stops after its first `execve`.
pub struct ExecStop {
    /// Present if the program must be verified.
    verification: Option<(ExpectedArguments, ExecLock)>,
    keeps_tracing: bool,
}

pub struct LaunchedCommand {
    /// The command's process, or why its program could not be executed.
    pub pid: Result<Pid, Errno>,
    /// The descriptor on which its brokered calls arrive.
    pub listener: Option<OwnedFd>,
    /// Present if the process stops after `execve`.
    pub exec_stop: Option<ExecStop>,
    /// Resource limits that are lower for the command than for its caller.
    pub clamped_resources: Vec<Resource>,
}

/// Changes to the directory in which `command` starts.
fn enter_working_directory(sandbox: &Sandbox, command: &Command) -> Result<(), SetupError> {
    if command.cwd_is_required {
        return process::chdir(&command.cwd)
            .context_path(Step::EnterWorkingDirectory, &command.cwd);
    }
    let filesystem = sandbox.plan().filesystem();
    let mounts = sandbox.plan().path_rules().mounts();
    let enter_directory = |path: &Path| process::chdir(&*mounts.to_target_path(path));
    let request = sandbox.plan().request();
    if let Some(image) = &request.image {
        let is_usable =
            |path: &&PathBuf| !image.has_working_directory && !filesystem.is_private(path);
        let mut candidates =
            Vec::from_iter([&command.cwd, &request.cwd].into_iter().filter(is_usable));
        candidates.extend(image.has_working_directory.then_some(&request.cwd));
        if candidates.into_iter().any(|path| enter_directory(path).is_ok()) {
            return Ok(());
        }
        return process::chdir("/").context_path(Step::EnterWorkingDirectory, "/");
    }
    // A relative write in a private directory would succeed, and then be discarded.
    if !filesystem.is_private(&command.cwd) && enter_directory(&command.cwd).is_ok() {
        return Ok(());
    }
    let start_directory = match filesystem.start_directory {
        StartDirectory::Mirrored(_) => Path::new(MIRROR_DIRECTORY),
        _ => &sandbox.plan().request().cwd,
    };
    enter_directory(start_directory)
        .or_else(|_| process::chdir("/"))
        .context_path(Step::EnterWorkingDirectory, "/")
}

/// Compiles the filter that a command installs, if it needs one besides the supervisor's.
fn compile_filter(
    sandbox: &Sandbox,
    rules: SyscallRules,
) -> Result<Option<Vec<libc::sock_filter>>, SetupError> {
    let filter = match sandbox.inherited_rules {
        Some(inherited_rules) if rules == inherited_rules => return Ok(None),
        Some(_) => Filter::new_permissive(),
        None => Filter::new_allow_list(),
    };
    Ok(Some(
        filter.add_rules(rules, seccomp::get_cookie().context(Step::GenerateRandom)?).compile(),
    ))
}

/// What the new process does to itself before `execve`.
struct ChildSetup<'a> {
    terminal: Option<&'a OwnedFd>,
    umask: Mode,
    attribute_changes: AttributeChanges,
    rules: SyscallRules,
    rulesets: [Option<&'a OwnedFd>; 2],
    filter: Option<Vec<libc::sock_filter>>,
}

impl ChildSetup<'_> {
    /// Stores the seccomp listener in `listener`, and whether the supervisor traces this process in
    /// `is_traced`. Does not allocate.
    fn apply(
        &self,
        listener: &mut Option<OwnedFd>,
        is_traced: &mut bool,
    ) -> Result<(), SetupError> {
        process::setpgid(None, None).context(Step::CreateProcessGroup)?;
        if let Some(terminal) = self.terminal {
            rustix::termios::tcsetpgrp(terminal, process::getpid())
                .context(Step::SetForegroundGroup)?;
        }
        process::set_parent_process_death_signal(Some(Signal::KILL))
            .context(Step::SetParentDeathSignal)?;
        process::umask(self.umask);
        self.attribute_changes.apply_scheduling();
        if self.rules.brokered.reads {
            ptrace::request_tracing().context(Step::TraceProcess)?;
            *is_traced = true;
        } else if self.rules.traces_all_threads {
            // No rule depends on this, and it fails under a debugger that follows forks.
            *is_traced = ptrace::request_tracing().is_ok();
        }
        for ruleset in self.rulesets.iter().flatten() {
            landlock::restrict_self(ruleset.as_fd()).context(Step::ApplyLandlock)?;
        }
        if let Some(filter) = &self.filter {
            *listener = seccomp::install_filter(filter, !self.rules.brokered.is_empty())
                .context(Step::InstallFilter)?;
        }
        self.attribute_changes.apply_limits().context(Step::SetResourceLimit)?;
        // A traced process would stop for any other signal, while its tracer waits for the `execve`.
        signals::set_mask(if *is_traced {
            SignalMask::FULL.without(libc::SIGTRAP)
        } else {
            SignalMask::EMPTY
        });
        Ok(())
    }
}

/// Starts `command` under `rules`. All signals must be blocked in this thread.
pub fn launch_command(
    sandbox: &Sandbox,
    rules: SyscallRules,
    command: &Command,
    streams: &Streams,
) -> Result<LaunchedCommand, RequestError> {
    enter_working_directory(sandbox, command)?;
    let request = sandbox.plan().request();
    let has_deny = rules.brokered.reads;
    let sandbox_variables = list_sandbox_variables(sandbox);
    let environment = build_environment(request, command, &sandbox_variables);
    let program_name = command.argv.iter().next().ok_or(InvalidRequest::EmptyCommand)?;
    let check_access =
        |path: &Path| if has_deny { check_program(sandbox.checker, path) } else { Ok(()) };
    // Interpreters are checked after the search, so that a denied one does not select another program.
    let program = find_program(program_name, environment.get(&b"PATH"[..]).copied(), check_access)
        .and_then(|path| {
            let expected_arguments =
                has_deny.then(|| check_interpreters(sandbox.checker, &path, &command.argv));
            Ok((to_c_path(path), expected_arguments.transpose()?))
        });
    let (program, expected_arguments) = match program {
        Ok(program) => program,
        Err(errno) => {
            return Ok(LaunchedCommand {
                pid: Err(errno),
                listener: None,
                exec_stop: None,
                clamped_resources: Vec::new(),
            });
        }
    };
    let argv: CStringArray = command.argv.iter().collect();
    let shell_argv: CStringArray =
        [c"/bin/sh", &program].into_iter().chain(command.argv.iter().skip(1)).collect();
    let environment: CStringArray = environment.into_values().collect();

    let mut attribute_changes = AttributeChanges::new(command.inherited.as_ref(), &request.ulimits);
    if rules.brokered.writes {
        // The kernel would write a core file without consulting the broker.
        attribute_changes.cap_limit(Resource::Core, 0);
    }
    // A `bind` that the kernel executes could be raced onto a denied path.
    let forbids_bind = has_deny && rules.kernel_binds && landlock::get_abi().is_some();
    let bind_ruleset = forbids_bind.then(|| create_bind_ruleset(None)).transpose()?;
    let setup = ChildSetup {
        terminal: streams.pty.as_ref().map(|pty| &pty.slave),
        umask: Mode::from_raw_mode(command.umask & 0o777),
        attribute_changes,
        rules,
        rulesets: [sandbox.command_ruleset.as_ref(), bind_ruleset.as_ref()],
        filter: compile_filter(sandbox, rules)?,
    };

    let mut listener = None;
    let mut is_traced = false;
    let lock = has_deny.then(|| ExecLock::acquire(process::getpid().as_raw_pid()));
    let verification = expected_arguments.zip(lock.transpose().context(Step::TraceProcess)?);
    let mut failure = None;
    let run_child = || {
        failure = Some(setup.apply(&mut listener, &mut is_traced).map(|()| {
            match execute(&program, &argv, &environment) {
                Errno::NOEXEC => execute(c"/bin/sh", &shell_argv, &environment),
                errno => errno,
            }
        }));
    };
    redirect_stdio(streams.standard.each_ref())?;
    #[allow(unsafe_code)]
    // SAFETY: a supervisor blocks all signals, and the child only makes system calls.
    let pid = unsafe { vfork(run_child) }.context(Step::SpawnProcess)?;
    // The command may be running, so a failure here cannot be a rejection. Its streams would close later.
    let _ = detach_stdio();
    Ok(LaunchedCommand {
        pid: failure.transpose()?.map_or(Ok(pid), Err),
        listener,
        exec_stop: is_traced
            .then_some(ExecStop { verification, keeps_tracing: rules.traces_all_threads }),
        clamped_resources: setup.attribute_changes.clamped_resources,
    })
}

/// Starts the thread that serves the file call `command` under `rules`. Returns its seccomp listener
/// too. All signals must be blocked in this thread.
pub fn launch_file_server(
    sandbox: &Sandbox,
    rules: SyscallRules,
    command: &Command,
    streams: &Streams,
) -> Result<(FileServer, Option<OwnedFd>), SetupError> {
    enter_working_directory(sandbox, command)?;
    let duplicate = |fd: &OwnedFd| fd.try_clone().context(Step::DuplicateFd);
    let setup = ThreadSetup {
        umask: Mode::from_raw_mode(command.umask & 0o777),
        rules,
        ruleset: sandbox.command_ruleset.as_ref().map(duplicate).transpose()?,
        filter: compile_filter(sandbox, rules)?,
    };
    FileServer::start(duplicate(&streams.standard[0])?, setup)
}

/// Waits for the traced process `pid` to stop after `execve`. Kills it if it has loaded a denied
/// file, and otherwise resumes it.
pub fn resume_after_exec(sandbox: &Sandbox, pid: Pid, stop: ExecStop) -> Result<Pid, Errno> {
    let raw_pid = pid.as_raw_pid();
    if !process::waitpid(Some(pid), WaitOptions::empty())?
        .is_some_and(|(_, status)| status.stopped())
    {
        return Err(Errno::INTR);
    }
    let kill_process = || {
        signals::send(raw_pid, libc::SIGKILL)?;
        // The `ExecLock` must outlive the process.
        process::waitpid(Some(pid), WaitOptions::empty()).and(Err(Errno::ACCESS))
    };
    if let Some((expected, _)) = &stop.verification
        && !verify_exec(sandbox.checker, raw_pid, expected)
    {
        return kill_process();
    }
    let requires_tracing = { stop.verification }.is_some();
    ptrace::unblock_signals(raw_pid)?;
    if !stop.keeps_tracing {
        return ptrace::detach(raw_pid, 0).map(|()| pid);
    }
    // Only `PTRACE_SEIZE` supports job control. The stop keeps the process from forking meanwhile.
    ptrace::detach(raw_pid, libc::SIGSTOP)?;
    if ptrace::seize(raw_pid, true).is_err() && requires_tracing {
        return kill_process();
    }
    signals::send(raw_pid, libc::SIGCONT).map(|()| pid)
}
