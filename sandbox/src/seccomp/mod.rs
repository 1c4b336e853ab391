//! The system-call filters: the allow-list that every command has, and what a plan adds to it.

mod bpf;
#[cfg(test)]
mod interpreter;
#[cfg(test)]
mod oracle;
pub mod syscalls;

use libc::*;
use ravelin_policy::plan::SyscallRules;

use self::bpf::{ALLOW, Action, ArgumentOffset, NOTIFY, argument, fail_with};
use self::syscalls::{FCHMODAT2, legacy};

/// The flag that musl adds to every `open`. glibc defines `O_LARGEFILE` as 0.
const KERNEL_O_LARGEFILE: i32 = if cfg!(target_arch = "x86_64") { 0o100000 } else { 0o400000 };

/// A table with the action for each system call.
pub struct Filter {
    actions: Vec<Action>,
    /// Indexes into `actions`, by system call number. The last also applies to every higher number.
    action_indexes: [u16; 512],
}

impl Filter {
    fn new(default: Action) -> Self {
        Self { actions: vec![default], action_indexes: [0; 512] }
    }

    /// A filter to stack on the allow-list.
    pub fn new_permissive() -> Self {
        Self::new(ALLOW)
    }

    pub fn new_allow_list() -> Self {
        let mut filter = Self::new(fail_with(ENOSYS));
        for category in syscalls::ALLOWED {
            filter.set_action(category, ALLOW);
        }
        let namespaces = CLONE_NEWNS
            | CLONE_NEWCGROUP
            | CLONE_NEWUTS
            | CLONE_NEWIPC
            | CLONE_NEWUSER
            | CLONE_NEWPID
            | CLONE_NEWNET;
        filter
            .set_action(&[SYS_clone], argument(0).if_any_bit(namespaces, fail_with(EPERM), ALLOW));
        filter.set_action(
            &[SYS_unshare],
            argument(0).if_any_bit(namespaces | CLONE_NEWTIME, fail_with(EPERM), ALLOW),
        );
        filter.set_action(
            &[SYS_mount, SYS_umount2, SYS_chroot, SYS_sethostname, SYS_setdomainname],
            fail_with(EPERM),
        );
        // A supervisor has the command's uid, and could be starved through these.
        filter.set_action(
            &[SYS_prlimit64, SYS_sched_setscheduler, SYS_sched_setattr],
            argument(0).if_one_of(&[1], fail_with(EPERM), ALLOW),
        );
        // These two inject input into a terminal.
        filter.set_action(
            &[SYS_ioctl],
            argument(1).if_one_of(&[TIOCSTI as i32, TIOCLINUX as i32], fail_with(EPERM), ALLOW),
        );
        // Other families ignore the network namespace, as vsock does, or load rarely used modules.
        let netlink = argument(2).if_one_of(
            &[NETLINK_ROUTE, NETLINK_SOCK_DIAG],
            ALLOW,
            fail_with(EPROTONOSUPPORT),
        );
        let others = argument(0).if_one_of(&[AF_NETLINK], netlink, fail_with(EAFNOSUPPORT));
        filter.set_action(
            &[SYS_socket],
            argument(0).if_one_of(&[AF_UNIX, AF_INET, AF_INET6], ALLOW, others),
        );
        filter.set_action(
            &[SYS_socketpair],
            argument(0).if_one_of(&[AF_UNIX], ALLOW, fail_with(EAFNOSUPPORT)),
        );
        filter
    }

    /// Allows the mount calls of set-up, if their sixth argument is `cookie`.
    pub fn allow_mounts_with_cookie(mut self, cookie: u64) -> Self {
        let numbers = [
            SYS_open_tree,
            SYS_move_mount,
            SYS_mount_setattr,
            SYS_fsopen,
            SYS_fsmount,
            SYS_fspick,
            SYS_fsconfig,
            SYS_setns,
        ];
        self.set_action(&numbers, argument(5).if_equals_u64(cookie, ALLOW, fail_with(ENOSYS)));
        self.wrap_action(SYS_unshare, |current| argument(5).if_equals_u64(cookie, ALLOW, current));
        self
    }

    fn set_action(&mut self, numbers: &[c_long], action: Action) {
        numbers
            .iter()
            .for_each(|syscall| self.action_indexes[*syscall as usize] = self.actions.len() as u16);
        self.actions.push(action);
    }

    /// Replaces the action of `syscall` by the result of `wrap` for its current action.
    fn wrap_action(&mut self, syscall: c_long, wrap: impl FnOnce(Action) -> Action) {
        let current = self.actions[usize::from(self.action_indexes[syscall as usize])].clone();
        self.set_action(&[syscall], wrap(current));
    }

    /// Adds `rules`. An `execve` whose sixth argument is `cookie` starts the command unchecked.
    pub fn add_rules(mut self, rules: SyscallRules, cookie: u64) -> Self {
        if !rules.brokered.is_empty() {
            // If the broker died, a listener that the command had installed would receive its calls.
            let listener = SECCOMP_FILTER_FLAG_NEW_LISTENER as i32;
            self.set_action(
                &[SYS_seccomp],
                argument(1).if_any_bit(listener, fail_with(EBUSY), ALLOW),
            );
            // The broker could not read the arguments of a process that is not dumpable.
            let options: &[_] = if rules.traces_all_threads {
                &[PR_SET_DUMPABLE, PR_GET_DUMPABLE]
            } else {
                &[PR_SET_DUMPABLE]
            };
            self.set_action(&[SYS_prctl], argument(0).if_one_of(options, NOTIFY, ALLOW));
        }
        self.add_overlay_rules(rules);
        self.add_file_rules(rules, cookie);
        if rules.forbidden.unmapped_owners {
            self.intercept_unmapped_owners(if rules.emulates_root { 0 } else { EPERM });
        }
        if rules.emulates_root {
            let id_setters = [
                SYS_setuid,
                SYS_setreuid,
                SYS_setresuid,
                SYS_setgid,
                SYS_setregid,
                SYS_setresgid,
                SYS_setgroups,
            ];
            self.set_action(&id_setters, fail_with(0));
        }
        if rules.brokered.terminals {
            self.wrap_action(SYS_ioctl, |current| {
                argument(1).if_one_of(&[TIOCGPTPEER as i32], NOTIFY, current)
            });
        }
        self.add_socket_rules(rules);
        self.add_process_rules(rules);
        self.add_debugging_rules(rules);
        self
    }

    /// These come first, since the rules on files intercept more of the same calls.
    fn add_overlay_rules(&mut self, rules: SyscallRules) {
        if rules.brokered.renames {
            self.set_action(&[&[SYS_renameat, SYS_renameat2], legacy::RENAME].concat(), NOTIFY);
        }
        if rules.brokered.space {
            let writes = Vec::from_iter(syscalls::WRITES.iter().map(|(number, _)| *number));
            let entries = [SYS_truncate, SYS_mkdirat, SYS_mknodat, SYS_symlinkat];
            self.set_action(&[&writes[..], &entries, legacy::CREATE].concat(), NOTIFY);
            self.wrap_open_actions(|flags, current| {
                flags.if_any_bit(
                    O_PATH,
                    current.clone(),
                    flags.if_any_bit(O_CREAT, NOTIFY, current),
                )
            });
            // The broker would not see an asynchronous write.
            self.set_action(&[SYS_io_setup], fail_with(ENOSYS));
        }
    }

    fn add_file_rules(&mut self, rules: SyscallRules, cookie: u64) {
        if rules.brokered.writes {
            let write_flags = O_WRONLY | O_RDWR | O_CREAT | O_TRUNC;
            let select_open_action = |flags| {
                let file_action = if rules.brokered.reads {
                    NOTIFY
                } else {
                    // Git reads its todo list with no flag. Most other programs add `O_CLOEXEC`.
                    let read_flags: &[_] = if rules.redirects_todo_list {
                        &[O_RDONLY, KERNEL_O_LARGEFILE]
                    } else {
                        &[]
                    };
                    let read_action = argument(flags).if_one_of(read_flags, NOTIFY, ALLOW);
                    argument(flags).if_any_bit(write_flags, NOTIFY, read_action)
                };
                // Every use of an `O_PATH` descriptor is checked.
                argument(flags).if_any_bit(O_PATH, ALLOW, file_action)
            };
            self.set_action(&[SYS_openat], select_open_action(2));
            self.set_action(legacy::OPEN, select_open_action(1));
            let entries =
                [SYS_mkdirat, SYS_mknodat, SYS_unlinkat, SYS_renameat, SYS_renameat2, SYS_linkat];
            self.set_action(
                &[&entries, legacy::ENTRIES, &[SYS_symlinkat, SYS_bind]].concat(),
                NOTIFY,
            );
            // A filter cannot see openat2's flags. A Landlock ruleset of the command's own would
            // not apply to the broker, so Landlock must appear to be unavailable.
            self.set_action(
                &[SYS_openat2, SYS_landlock_create_ruleset, SYS_landlock_restrict_self],
                fail_with(ENOSYS),
            );
        } else if rules.brokered.terminals {
            // A semaphore or a temporary file is opened exclusively, and a terminal with `O_NOCTTY`.
            let select_open_action = |flags| {
                let if_read_write = argument(flags).if_any_bit(O_EXCL | O_NOCTTY, NOTIFY, ALLOW);
                argument(flags).if_any_bit(O_RDWR, if_read_write, ALLOW)
            };
            self.set_action(&[SYS_openat], select_open_action(2));
            self.set_action(legacy::OPEN, select_open_action(1));
        }
        if rules.brokered.reads {
            self.set_action(
                &[
                    SYS_execveat,
                    SYS_inotify_add_watch,
                    SYS_getxattr,
                    SYS_lgetxattr,
                    SYS_listxattr,
                    SYS_llistxattr,
                ],
                NOTIFY,
            );
            self.set_action(&[SYS_execve], argument(5).if_equals_u64(cookie, ALLOW, NOTIFY));
        }
        if rules.brokered.attributes {
            let inode_setters = [
                SYS_truncate,
                SYS_fchmod,
                SYS_fchmodat,
                FCHMODAT2,
                SYS_fchown,
                SYS_fchownat,
                SYS_utimensat,
            ];
            let xattr_setters = [SYS_setxattr, SYS_lsetxattr, SYS_fsetxattr];
            let xattr_removers = [SYS_removexattr, SYS_lremovexattr, SYS_fremovexattr];
            self.set_action(
                &[&inode_setters[..], &xattr_setters, &xattr_removers, legacy::ATTRIBUTES].concat(),
                NOTIFY,
            );
            self.wrap_action(SYS_ioctl, |current| {
                argument(1).if_one_of(syscalls::FILE_MODIFYING_IOCTLS, fail_with(EPERM), current)
            });
        } else if rules.forbidden.truncation {
            self.set_action(&[SYS_truncate], fail_with(EACCES));
        }
        if rules.forbidden.accessless_open {
            self.wrap_open_actions(|flags, current| {
                let if_write_only = flags.if_any_bit(O_RDWR, fail_with(EACCES), current.clone());
                flags.if_any_bit(O_WRONLY, if_write_only, current)
            });
        }
        if rules.forbidden.truncation {
            // An old Landlock treats this open as a read, although it truncates the file.
            self.wrap_open_actions(|flags, current| {
                let if_truncating =
                    flags.if_any_bit(O_WRONLY | O_RDWR, current.clone(), fail_with(EACCES));
                flags.if_any_bit(O_TRUNC, if_truncating, current)
            });
        }
    }

    /// Makes the `chown` and `setuid` calls return `errno`, with no effect, unless each id is this
    /// process's own or -1.
    fn intercept_unmapped_owners(&mut self, errno: i32) {
        let uids = [-1, rustix::process::geteuid().as_raw() as i32];
        let gids = [-1, rustix::process::getegid().as_raw() as i32];
        let check_ids = |uid_index, current| {
            let check_gid = argument(uid_index + 1).if_one_of(&gids, current, fail_with(errno));
            argument(uid_index).if_one_of(&uids, check_gid, fail_with(errno))
        };
        self.wrap_action(SYS_fchownat, |current| check_ids(2, current));
        for number in legacy::CHOWN.iter().chain(&[SYS_fchown]) {
            self.wrap_action(*number, |current| check_ids(1, current));
        }
        // The kernel checks the other arguments, with the same result but for the errno.
        for (numbers, ids) in [
            ([SYS_setuid, SYS_setreuid, SYS_setresuid], uids),
            ([SYS_setgid, SYS_setregid, SYS_setresgid], gids),
        ] {
            self.set_action(&numbers, argument(0).if_one_of(&ids, ALLOW, fail_with(errno)));
        }
    }

    /// Applies `wrap` to the flags argument and the current action of `open` and `openat`.
    fn wrap_open_actions(&mut self, wrap: impl Fn(ArgumentOffset, Action) -> Action) {
        self.wrap_action(SYS_openat, |current| wrap(argument(2), current));
        legacy::OPEN
            .iter()
            .for_each(|open| self.wrap_action(*open, |current| wrap(argument(1), current)));
        self.set_action(&[SYS_openat2], fail_with(ENOSYS));
    }

    fn add_socket_rules(&mut self, rules: SyscallRules) {
        if rules.brokered.connections {
            self.set_action(&[SYS_connect], NOTIFY);
        }
        if rules.brokered.sockets {
            self.set_action(&[SYS_connect, SYS_bind], NOTIFY);
        }
        if rules.brokered.messages {
            self.set_action(&[SYS_sendmsg, SYS_sendmmsg], NOTIFY);
            self.set_action(&[SYS_sendto], argument(4).if_equals_u64(0, ALLOW, NOTIFY));
        }
        if rules.forbidden.network_sockets {
            // A broker that records every other denial records this one too.
            let inet = if rules.brokered.reads { NOTIFY } else { fail_with(EACCES) };
            let others = argument(0).if_one_of(&[AF_INET, AF_INET6], inet, fail_with(EACCES));
            self.set_action(&[SYS_socket], argument(0).if_one_of(&[AF_UNIX], ALLOW, others));
        }
        if rules.forbidden.unix_sockets {
            self.wrap_action(SYS_socket, |current| {
                argument(0).if_one_of(&[AF_UNIX], fail_with(EACCES), current)
            });
            // Either end of a datagram pair can send to any address. Only those types have this bit.
            self.wrap_action(SYS_socketpair, |current| {
                argument(1).if_any_bit(SOCK_DGRAM, fail_with(EACCES), current)
            });
        }
    }

    fn add_process_rules(&mut self, rules: SyscallRules) {
        if rules.forbidden.ipc {
            self.set_action(syscalls::IPC, fail_with(EACCES));
        }
        let numbers = [
            SYS_prlimit64,
            SYS_sched_setaffinity,
            SYS_sched_setparam,
            SYS_sched_setscheduler,
            SYS_sched_setattr,
        ];
        if rules.brokered.processes {
            self.set_action(&numbers, argument(0).if_one_of(&[0], ALLOW, NOTIFY));
            self.set_action(&[SYS_setpriority, SYS_ioprio_set], NOTIFY);
        } else if rules.forbidden.foreign_limits {
            // The scheduling calls stay allowed, since threads apply them to each other by id.
            self.set_action(&[SYS_prlimit64], argument(0).if_one_of(&[0], ALLOW, fail_with(EPERM)));
        }
        if rules.brokered.signals {
            self.set_action(
                &[SYS_kill, SYS_tkill, SYS_tgkill, SYS_rt_sigqueueinfo, SYS_rt_tgsigqueueinfo],
                NOTIFY,
            );
            self.set_action(&[SYS_pidfd_open, SYS_pidfd_send_signal], fail_with(ENOSYS));
            // Each of these can direct a descriptor's SIGIO to another process.
            const F_SETOWN_EX: i32 = 15;
            const FIOSETOWN_SIOCSPGRP_AND_FIOASYNC: [i32; 3] = [0x8901, 0x8902, 0x5452];
            let flags = argument(1).if_one_of(
                &[F_SETFL],
                argument(2).if_any_bit(O_ASYNC, fail_with(EPERM), ALLOW),
                ALLOW,
            );
            self.set_action(
                &[SYS_fcntl],
                argument(1).if_one_of(&[F_SETOWN, F_SETOWN_EX], fail_with(EPERM), flags),
            );
            self.wrap_action(SYS_ioctl, |current| {
                argument(1).if_one_of(&FIOSETOWN_SIOCSPGRP_AND_FIOASYNC, fail_with(EPERM), current)
            });
        }
    }

    fn add_debugging_rules(&mut self, rules: SyscallRules) {
        if rules.allows_debugging {
            // Neither a whole CPU nor a cgroup. The helper's allow-list takes precedence over this.
            const PERF_FLAG_PID_CGROUP: i32 = 4;
            let for_process =
                argument(4).if_any_bit(PERF_FLAG_PID_CGROUP, fail_with(EACCES), ALLOW);
            let action = argument(1).if_one_of(&[-1], fail_with(EACCES), for_process);
            self.set_action(&[SYS_perf_event_open], action);
        }
        if rules.forbids_debugging() {
            // The broker denies these, and records that.
            self.set_action(
                &[SYS_ptrace, SYS_process_vm_readv, SYS_process_vm_writev, SYS_pidfd_getfd],
                NOTIFY,
            );
            // The `execve` of an untraced thread could not be verified.
            self.wrap_action(SYS_clone, |current| {
                argument(0).if_any_bit(CLONE_UNTRACED, NOTIFY, current)
            });
        } else if rules.traces_all_threads {
            // A thread has one tracer, so the supervisor must detach first.
            let requests = [PTRACE_TRACEME as i32, PTRACE_ATTACH as i32, PTRACE_SEIZE as i32];
            self.set_action(&[SYS_ptrace], argument(0).if_one_of(&requests, NOTIFY, ALLOW));
        }
    }

    /// Whether the system call `number` with `arguments` is sent to the broker.
    pub fn is_brokered(&self, number: c_long, arguments: &[u64; 6]) -> bool {
        let index = usize::try_from(number).ok().and_then(|number| self.action_indexes.get(number));
        index.is_some_and(|index| {
            self.actions[usize::from(*index)].evaluate(arguments) == SECCOMP_RET_USER_NOTIF
        })
    }

    pub fn compile(&self) -> Vec<sock_filter> {
        bpf::compile(self.action_indexes.iter().map(|index| &self.actions[usize::from(*index)]))
    }
}
