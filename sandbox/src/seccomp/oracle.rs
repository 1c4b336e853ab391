//! Tests the compiled allow-list against the same rules compiled by seccompiler.
//!
//! A seccompiler filter has one action for a match and one for a mismatch. So the oracle is a stack
//! of filters, one for each errno.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use libc::*;
use seccompiler::SeccompCmpOp::{self, Eq, MaskedEq, Ne};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCondition, SeccompFilter, SeccompRule,
};

use super::bpf::AUDIT_ARCH;
use super::interpreter::{SeccompData, run_program};
use super::{Filter, syscalls};

type Program = Vec<sock_filter>;

/// Returns a rule that matches if every (argument index, operator, value) in `conditions` does.
fn build_rule(conditions: &[(u8, SeccompCmpOp, i32)]) -> SeccompRule {
    let conditions = conditions.iter().cloned().map(|(index, operator, value)| {
        SeccompCondition::new(index, SeccompCmpArgLen::Dword, operator, value as u64).unwrap()
    });
    SeccompRule::new(conditions.collect()).unwrap()
}

fn compile_rules(
    rules: impl IntoIterator<Item = (c_long, Vec<SeccompRule>)>,
    on_match: SeccompAction,
    on_mismatch: SeccompAction,
) -> Program {
    let architecture = std::env::consts::ARCH.try_into().unwrap();
    let filter =
        SeccompFilter::new(BTreeMap::from_iter(rules), on_mismatch, on_match, architecture);
    let program = BpfProgram::try_from(filter.unwrap()).unwrap();
    let convert = |seccompiler::sock_filter { code, jt, jf, k }| sock_filter { code, jt, jf, k };
    program.into_iter().map(convert).collect()
}

fn compile_oracle() -> Vec<Program> {
    let compile_denials = |errno: i32, rules: Vec<_>| {
        compile_rules(rules, SeccompAction::Errno(errno as u32), SeccompAction::Allow)
    };
    let match_any_flag = |flags: &[i32]| -> Vec<_> {
        flags.iter().map(|flag| build_rule(&[(0, MaskedEq(*flag as u64), *flag)])).collect()
    };
    let match_any_value = |index, values: &[i32]| -> Vec<_> {
        values.iter().map(|value| build_rule(&[(index, Eq, *value)])).collect()
    };
    let namespaces = [
        CLONE_NEWTIME,
        CLONE_NEWNS,
        CLONE_NEWCGROUP,
        CLONE_NEWUTS,
        CLONE_NEWIPC,
        CLONE_NEWUSER,
        CLONE_NEWPID,
        CLONE_NEWNET,
    ];
    let privileged_rules = vec![
        (SYS_clone, match_any_flag(&namespaces[1..])),
        (SYS_unshare, match_any_flag(&namespaces)),
        (SYS_mount, vec![]),
        (SYS_umount2, vec![]),
        (SYS_chroot, vec![]),
        (SYS_sethostname, vec![]),
        (SYS_setdomainname, vec![]),
        (SYS_prlimit64, match_any_value(0, &[1])),
        (SYS_sched_setscheduler, match_any_value(0, &[1])),
        (SYS_sched_setattr, match_any_value(0, &[1])),
        (SYS_ioctl, match_any_value(1, &[TIOCSTI as i32, TIOCLINUX as i32])),
    ];
    let other_family = [AF_UNIX, AF_INET, AF_INET6, AF_NETLINK].map(|family| (0, Ne, family));
    let family_rules = vec![
        (SYS_socket, vec![build_rule(&other_family)]),
        (SYS_socketpair, vec![build_rule(&[(0, Ne, AF_UNIX)])]),
    ];
    let other_protocol = [(0, Eq, AF_NETLINK), (2, Ne, NETLINK_ROUTE), (2, Ne, NETLINK_SOCK_DIAG)];
    let known_syscalls = syscalls::ALLOWED
        .concat()
        .into_iter()
        .chain(privileged_rules.iter().map(|(number, _)| *number))
        .map(|number| (number, vec![]));
    vec![
        compile_rules(known_syscalls, SeccompAction::Allow, SeccompAction::Errno(ENOSYS as u32)),
        compile_denials(EPERM, privileged_rules),
        compile_denials(EAFNOSUPPORT, family_rules),
        compile_denials(EPROTONOSUPPORT, vec![(SYS_socket, vec![build_rule(&other_protocol)])]),
    ]
}

fn compile_allow_list() -> Vec<Program> {
    vec![Filter::new_allow_list().compile()]
}

/// Returns the result of stacked filters, which is the lowest one as a signed number.
fn run_stack(programs: &[Program], data: &SeccompData) -> Option<i32> {
    programs.iter().map(|program| run_program(program, data).0 as i32).min()
}

#[test]
fn allow_list_agrees_with_seccompiler() {
    const X32_SYSCALL_BIT: u32 = 0x4000_0000;
    let oracle = compile_oracle();
    let allow_list = compile_allow_list();
    let mut random = fastrand::Rng::with_seed(5);
    let mut generate_value = || match random.u8(..4) {
        0 => 1 << random.u32(..32),
        1 => [TIOCSTI as u32, TIOCLINUX as u32, AF_NETLINK as u32][random.usize(..3)],
        _ => random.u32(..12),
    };
    for number in (0..600).chain([X32_SYSCALL_BIT, X32_SYSCALL_BIT + 1, u32::MAX]) {
        for round in 0..200 {
            let mut data = [(); 16].map(|()| generate_value());
            data[..2].copy_from_slice(&[number, if round == 0 { 3 } else { AUDIT_ARCH }]);
            assert_eq!(run_stack(&allow_list, &data), run_stack(&oracle, &data), "{data:x?}");
        }
    }
}

/// Installs `programs` in a new thread, and returns the time that this took.
fn measure_installation(programs: &[Program]) -> Duration {
    let install = || {
        rustix::thread::set_no_new_privs(true).unwrap();
        let start_time = Instant::now();
        for program in programs {
            ravelin_sys::seccomp::install_filter(program, false).unwrap();
        }
        start_time.elapsed()
    };
    std::thread::scope(|scope| scope.spawn(install).join().unwrap())
}

#[test]
#[ignore = "a benchmark"]
fn measure_against_seccompiler() {
    const ROUND_COUNT: usize = 201;
    let stacks = [("ravelin", compile_allow_list()), ("seccompiler", compile_oracle())];
    let rounds: Vec<_> = (0..ROUND_COUNT)
        .map(|_| stacks.each_ref().map(|(_, programs)| measure_installation(programs)))
        .collect();
    for (index, (compiler, programs)) in stacks.iter().enumerate() {
        let mut times: Vec<_> = rounds.iter().map(|round| round[index]).collect();
        times.sort();
        let mut data = [0; 16];
        data[..2].copy_from_slice(&[SYS_ioctl as u32, AUDIT_ARCH]);
        println!(
            "{compiler}: {} filters, {} instructions, {} executed per ioctl, median install {:?}",
            programs.len(),
            programs.iter().map(Vec::len).sum::<usize>(),
            programs.iter().map(|program| run_program(program, &data).1).sum::<usize>(),
            times[ROUND_COUNT / 2],
        );
    }
}
