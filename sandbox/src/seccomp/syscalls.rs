//! The system calls that a command may make. Any other fails with `ENOSYS`, as on an older
//! kernel, so that programs use their fallbacks: clone3, io_uring, BPF, perf, keyrings,
//! userfaultfd, file handles, the mount API and whatever Linux adds next.

use libc::*;

/// Newer than some C libraries' tables, and the same on every architecture.
pub const FCHMODAT2: c_long = 452;
/// `cachestat`, `fchmodat2`, `map_shadow_stack`, the three new futex calls, and `mseal`.
pub const RECENT: &[c_long] = &[451, FCHMODAT2, 453, 454, 455, 456, 462];

/// Files, directories and descriptors.
#[rustfmt::skip]
pub const FILES: &[c_long] = &[
    SYS_read, SYS_write, SYS_readv, SYS_writev, SYS_pread64, SYS_pwrite64, SYS_preadv,
    SYS_pwritev, SYS_preadv2, SYS_pwritev2, SYS_lseek, SYS_close, SYS_close_range, SYS_openat,
    SYS_openat2, SYS_dup, SYS_dup3, SYS_fcntl, SYS_ioctl, SYS_flock, SYS_fsync, SYS_fdatasync,
    SYS_sync, SYS_syncfs, SYS_sync_file_range, SYS_fallocate, SYS_fadvise64, SYS_readahead,
    SYS_truncate, SYS_ftruncate, SYS_sendfile, SYS_splice, SYS_tee, SYS_vmsplice,
    SYS_copy_file_range, SYS_pipe2, SYS_fstat, SYS_newfstatat, SYS_statx, SYS_statfs,
    SYS_fstatfs, SYS_faccessat, SYS_faccessat2, SYS_getdents64, SYS_getcwd, SYS_chdir,
    SYS_fchdir, SYS_mkdirat, SYS_mknodat, SYS_unlinkat, SYS_renameat, SYS_renameat2, SYS_linkat,
    SYS_symlinkat, SYS_readlinkat, SYS_fchmod, SYS_fchmodat, SYS_fchown, SYS_fchownat,
    SYS_utimensat, SYS_umask, SYS_setxattr, SYS_lsetxattr, SYS_fsetxattr, SYS_getxattr,
    SYS_lgetxattr, SYS_fgetxattr, SYS_listxattr, SYS_llistxattr, SYS_flistxattr,
    SYS_removexattr, SYS_lremovexattr, SYS_fremovexattr, SYS_inotify_init1,
    SYS_inotify_add_watch, SYS_inotify_rm_watch, SYS_memfd_create, SYS_io_setup, SYS_io_destroy,
    SYS_io_getevents, SYS_io_submit, SYS_io_cancel,
];

/// A process's own memory.
#[rustfmt::skip]
pub const MEMORY: &[c_long] = &[
    SYS_brk, SYS_mmap, SYS_munmap, SYS_mremap, SYS_mprotect, SYS_madvise, SYS_msync,
    SYS_mincore, SYS_mlock, SYS_mlock2, SYS_munlock, SYS_mlockall, SYS_munlockall,
    SYS_remap_file_pages, SYS_membarrier, SYS_mbind, SYS_get_mempolicy, SYS_set_mempolicy,
    SYS_pkey_alloc, SYS_pkey_free, SYS_pkey_mprotect,
];

/// Processes, threads and signals. Without capabilities the credential calls can change nothing.
#[rustfmt::skip]
pub const PROCESSES: &[c_long] = &[
    SYS_clone, SYS_execve, SYS_execveat, SYS_exit, SYS_exit_group, SYS_wait4, SYS_waitid,
    SYS_getpid, SYS_getppid, SYS_gettid, SYS_set_tid_address, SYS_set_robust_list,
    SYS_get_robust_list, SYS_rseq, SYS_futex, SYS_futex_waitv, SYS_prctl, SYS_personality,
    SYS_seccomp, SYS_landlock_create_ruleset, SYS_landlock_add_rule, SYS_landlock_restrict_self,
    SYS_getuid, SYS_geteuid, SYS_getgid, SYS_getegid, SYS_getgroups, SYS_getresuid,
    SYS_getresgid, SYS_setuid, SYS_setgid, SYS_setreuid, SYS_setregid, SYS_setresuid,
    SYS_setresgid, SYS_setfsuid, SYS_setfsgid, SYS_setgroups, SYS_capget, SYS_capset,
    SYS_getpgid, SYS_setpgid, SYS_getsid, SYS_setsid, SYS_getrlimit, SYS_setrlimit,
    SYS_prlimit64, SYS_getrusage, SYS_times, SYS_getpriority, SYS_setpriority, SYS_ioprio_get,
    SYS_ioprio_set, SYS_sched_yield, SYS_sched_getaffinity, SYS_sched_setaffinity,
    SYS_sched_getparam, SYS_sched_setparam, SYS_sched_getscheduler, SYS_sched_setscheduler,
    SYS_sched_getattr, SYS_sched_setattr, SYS_sched_get_priority_max,
    SYS_sched_get_priority_min, SYS_sched_rr_get_interval, SYS_getcpu, SYS_kill, SYS_tkill,
    SYS_tgkill, SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_rt_sigpending,
    SYS_rt_sigsuspend, SYS_rt_sigtimedwait, SYS_rt_sigqueueinfo, SYS_rt_tgsigqueueinfo,
    SYS_sigaltstack, SYS_signalfd4, SYS_restart_syscall, SYS_pidfd_open, SYS_pidfd_send_signal,
    SYS_pidfd_getfd, SYS_ptrace, SYS_process_vm_readv, SYS_process_vm_writev, SYS_uname,
    SYS_sysinfo, SYS_getrandom,
];

/// Clocks, timers and polling.
#[rustfmt::skip]
pub const TIMERS_AND_POLLING: &[c_long] = &[
    SYS_clock_gettime, SYS_clock_getres, SYS_clock_nanosleep, SYS_gettimeofday, SYS_nanosleep,
    SYS_getitimer, SYS_setitimer, SYS_timer_create, SYS_timer_settime, SYS_timer_gettime,
    SYS_timer_getoverrun, SYS_timer_delete, SYS_timerfd_create, SYS_timerfd_settime,
    SYS_timerfd_gettime, SYS_eventfd2, SYS_ppoll, SYS_pselect6, SYS_epoll_create1,
    SYS_epoll_ctl, SYS_epoll_pwait, SYS_epoll_pwait2,
];

/// Sockets.
#[rustfmt::skip]
pub const SOCKETS: &[c_long] = &[
    SYS_socket, SYS_socketpair, SYS_bind, SYS_listen, SYS_accept, SYS_accept4, SYS_connect,
    SYS_shutdown, SYS_sendto, SYS_sendmsg, SYS_sendmmsg, SYS_recvfrom, SYS_recvmsg,
    SYS_recvmmsg, SYS_getsockname, SYS_getpeername, SYS_getsockopt, SYS_setsockopt,
];

/// System V and POSIX IPC, to which no path rule applies.
#[rustfmt::skip]
pub const IPC: &[c_long] = &[
    SYS_shmget, SYS_shmat, SYS_shmdt, SYS_shmctl, SYS_semget, SYS_semop, SYS_semtimedop,
    SYS_semctl, SYS_msgget, SYS_msgsnd, SYS_msgrcv, SYS_msgctl, SYS_mq_open, SYS_mq_unlink,
    SYS_mq_timedsend, SYS_mq_timedreceive, SYS_mq_notify, SYS_mq_getsetattr,
];

/// The legacy system calls that only x86-64 has.
#[cfg(target_arch = "x86_64")]
#[rustfmt::skip]
pub const LEGACY: &[c_long] = &[
    SYS_open, SYS_creat, SYS_stat, SYS_lstat, SYS_access, SYS_getdents, SYS_mkdir, SYS_rmdir,
    SYS_mknod, SYS_unlink, SYS_rename, SYS_link, SYS_symlink, SYS_readlink, SYS_chmod,
    SYS_chown, SYS_lchown, SYS_utime, SYS_utimes, SYS_futimesat, SYS_pipe, SYS_dup2, SYS_poll,
    SYS_select, SYS_pause, SYS_alarm, SYS_time, SYS_fork, SYS_vfork, SYS_getpgrp,
    SYS_arch_prctl, SYS_epoll_create, SYS_epoll_wait, SYS_eventfd, SYS_signalfd,
    SYS_inotify_init,
];

#[cfg(not(target_arch = "x86_64"))]
pub const LEGACY: &[c_long] = &[];

/// The `ioctl`s that modify or create a file through a descriptor that is open for reading:
/// `SETFLAGS`, `FSSETXATTR`, `ENABLE_VERITY`, `SET_ENCRYPTION_POLICY`, the forms of `SETVERSION`,
/// ext4's `MIGRATE`, FAT's `SET_ATTRIBUTES`, and those for btrfs's subvolumes and snapshots.
#[rustfmt::skip]
pub const FILE_MODIFYING_IOCTLS: &[i32] = &[
    0x4008_6602, 0x401c_5820, 0x4080_6685, 0x800c_6613_u32 as i32, 0x4008_7602, 0x4008_6604,
    0x6609, 0x4004_7211,
    0x5000_9401, 0x5000_940e, 0x5000_940f, 0x5000_9417, 0x5000_9418, 0x5000_943f, 0x4008_941a,
];

/// Every system call that is allowed for at least some arguments.
pub const ALLOWED: [&[c_long]; 8] =
    [FILES, MEMORY, PROCESSES, TIMERS_AND_POLLING, SOCKETS, IPC, LEGACY, RECENT];

/// The members of [`LEGACY`] that the broker handles, by category.
#[cfg(target_arch = "x86_64")]
#[rustfmt::skip]
pub mod legacy {
    use libc::*;
    pub const ENTRIES: &[c_long] = &[
        SYS_creat, SYS_mkdir, SYS_rmdir, SYS_mknod, SYS_unlink, SYS_rename, SYS_link, SYS_symlink,
    ];
    pub const ATTRIBUTES: &[c_long] =
        &[SYS_chmod, SYS_chown, SYS_lchown, SYS_utime, SYS_utimes, SYS_futimesat];
    pub const CHOWN: &[c_long] = &[SYS_chown, SYS_lchown];
    pub const OPEN: &[c_long] = &[SYS_open];
    pub const RENAME: &[c_long] = &[SYS_rename];
    pub const CREATE: &[c_long] = &[SYS_creat, SYS_mkdir, SYS_mknod, SYS_symlink];
}

#[cfg(not(target_arch = "x86_64"))]
pub mod legacy {
    pub const ENTRIES: &[libc::c_long] = &[];
    pub const ATTRIBUTES: &[libc::c_long] = &[];
    pub const CHOWN: &[libc::c_long] = &[];
    pub const OPEN: &[libc::c_long] = &[];
    pub const RENAME: &[libc::c_long] = &[];
    pub const CREATE: &[libc::c_long] = &[];
}

/// The calls that write to a descriptor, each with the index of that argument.
#[rustfmt::skip]
pub const WRITES: &[(c_long, usize)] = &[
    (SYS_write, 0), (SYS_writev, 0), (SYS_pwrite64, 0), (SYS_pwritev, 0), (SYS_pwritev2, 0),
    (SYS_ftruncate, 0), (SYS_fallocate, 0), (SYS_sendfile, 0), (SYS_splice, 2),
    (SYS_copy_file_range, 2),
];

pub fn is_open(syscall_number: c_long) -> bool {
    syscall_number == SYS_openat || legacy::OPEN.contains(&syscall_number)
}
