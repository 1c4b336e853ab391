//! Compiles a table of actions to classic BPF.
//!
//! When a filter is installed, the kernel JIT-compiles it and emulates it for every system call
//! number, so its length is start-up time. This compiler merges adjacent numbers that have the same
//! action, finds a number by binary search, and shares return instructions.

use libc::{
    BPF_ABS, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET, BPF_W, sock_filter,
};

#[cfg(target_arch = "x86_64")]
pub const AUDIT_ARCH: u32 = 0xc000_003e;
#[cfg(target_arch = "aarch64")]
pub const AUDIT_ARCH: u32 = 0xc000_00b7;

/// Offsets in `seccomp_data`.
const NUMBER_OFFSET: u32 = 0;
const ARCH_OFFSET: u32 = 4;
const ARGUMENTS_OFFSET: u32 = 16;

/// A decision tree over the arguments of one system call.
#[derive(Clone, PartialEq)]
pub enum Action {
    Return(u32),
    Branch {
        offset: ArgumentOffset,
        /// `BPF_JEQ` or `BPF_JSET`.
        comparison: u32,
        operand: u32,
        if_true: Box<Action>,
        if_false: Box<Action>,
    },
}

impl Action {
    /// Returns the seccomp return value for a system call with `arguments`.
    pub fn evaluate(&self, arguments: &[u64; 6]) -> u32 {
        match self {
            Self::Return(value) => *value,
            Self::Branch { offset, comparison, operand, if_true, if_false } => {
                let offset = (offset.0 - ARGUMENTS_OFFSET) as usize;
                let half = (arguments[offset / 8] >> (offset % 8 * 8)) as u32;
                let is_true =
                    if *comparison == BPF_JEQ { half == *operand } else { half & operand != 0 };
                if is_true { if_true } else { if_false }.evaluate(arguments)
            }
        }
    }
}

pub const ALLOW: Action = Action::Return(libc::SECCOMP_RET_ALLOW);
pub const NOTIFY: Action = Action::Return(libc::SECCOMP_RET_USER_NOTIF);

pub const fn fail_with(errno: i32) -> Action {
    Action::Return(libc::SECCOMP_RET_ERRNO | errno as u32)
}

/// The offset in `seccomp_data` of one 32-bit half of an argument.
#[derive(Clone, Copy, PartialEq)]
pub struct ArgumentOffset(u32);

/// The low half of the argument at `index`, which is all that the kernel reads of an `int`.
pub const fn argument(index: u32) -> ArgumentOffset {
    ArgumentOffset(ARGUMENTS_OFFSET + 8 * index)
}

impl ArgumentOffset {
    fn branch(self, comparison: u32, operand: u32, if_true: Action, if_false: Action) -> Action {
        Action::Branch {
            offset: self,
            comparison,
            operand,
            if_true: if_true.into(),
            if_false: if_false.into(),
        }
    }

    pub fn if_any_bit(self, bits: i32, if_true: Action, if_false: Action) -> Action {
        self.branch(BPF_JSET, bits as u32, if_true, if_false)
    }

    pub fn if_one_of(self, values: &[i32], if_true: Action, if_false: Action) -> Action {
        values.iter().fold(if_false, |if_false, value| {
            self.branch(BPF_JEQ, *value as u32, if_true.clone(), if_false)
        })
    }

    /// Compares both halves of the argument.
    pub fn if_equals_u64(self, value: u64, if_true: Action, if_false: Action) -> Action {
        let compare_high_half =
            Self(self.0 + 4).branch(BPF_JEQ, (value >> 32) as u32, if_true, if_false.clone());
        self.branch(BPF_JEQ, value as u32, compare_high_half, if_false)
    }
}

fn encode_statement(code: u32, k: u32) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf: 0, k }
}

/// The position of an instruction, counted from the end of the program.
type Label = usize;

/// Emits a program from its last instruction to its first, since every jump goes forward.
struct ReverseAssembler {
    instructions: Vec<sock_filter>,
    /// The value and the label of each return instruction.
    returns: Vec<(u32, Label)>,
}

impl ReverseAssembler {
    /// A conditional jump skips at most 255 instructions, and two more may yet be emitted between.
    const MAX_JUMP_DISTANCE: usize = 250;

    fn emit(&mut self, instruction: sock_filter) -> Label {
        self.instructions.push(instruction);
        self.instructions.len()
    }

    fn get_distance(&self, label: Label) -> usize {
        self.instructions.len() - label
    }

    /// Emits a load, which falls through to the instruction that was emitted last.
    fn emit_load(&mut self, offset: u32) -> Label {
        self.emit(encode_statement(BPF_LD | BPF_W | BPF_ABS, offset))
    }

    /// Emits a return of `value`, unless one is within reach of a conditional jump.
    fn emit_return(&mut self, value: u32) -> Label {
        match self.returns.iter().rfind(|(emitted_value, _)| *emitted_value == value) {
            Some(&(_, label)) if self.get_distance(label) < Self::MAX_JUMP_DISTANCE => label,
            _ => {
                let label = self.emit(encode_statement(BPF_RET, value));
                self.returns.push((value, label));
                label
            }
        }
    }

    /// Emits a comparison of the accumulator with `operand`. `targets` are for true and for false.
    fn emit_branch(&mut self, comparison: u32, operand: u32, targets: [Label; 2]) -> Label {
        let near_targets = targets.map(|target| match self.get_distance(target) {
            ..=Self::MAX_JUMP_DISTANCE => target,
            distance => self.emit(encode_statement(BPF_JMP | BPF_JA, distance as u32)),
        });
        let [jt, jf] = near_targets.map(|target| self.get_distance(target) as u8);
        self.emit(sock_filter { jt, jf, ..encode_statement(BPF_JMP | comparison, operand) })
    }

    /// Emits `action`. The accumulator contains the argument at `loaded_offset`, if there is one.
    fn emit_action(&mut self, action: &Action, loaded_offset: Option<ArgumentOffset>) -> Label {
        match action {
            Action::Return(value) => self.emit_return(*value),
            Action::Branch { offset, comparison, operand, if_true, if_false } => {
                let targets =
                    [if_true, if_false].map(|action| self.emit_action(action, Some(*offset)));
                let branch = self.emit_branch(*comparison, *operand, targets);
                if loaded_offset == Some(*offset) { branch } else { self.emit_load(offset.0) }
            }
        }
    }

    /// Emits a binary search of `ranges`, each of which extends from its number to the next one's.
    fn emit_search(&mut self, ranges: &[(u32, &Action)]) -> Label {
        match ranges.split_at(ranges.len() / 2) {
            ([], single) => self.emit_action(single[0].1, None),
            (lower, upper) => {
                let targets = [upper, lower].map(|half| self.emit_search(half));
                self.emit_branch(BPF_JGE, upper[0].0, targets)
            }
        }
    }
}

/// Compiles `actions`, which are in system call order. The last also applies to every higher number.
/// A system call of another architecture, such as `int 0x80`, kills its process.
pub fn compile<'a>(actions: impl Iterator<Item = &'a Action>) -> Vec<sock_filter> {
    let mut ranges: Vec<(u32, &Action)> = Vec::with_capacity(128);
    for (number, action) in (0..).zip(actions) {
        if ranges.last().is_none_or(|(_, last_action)| *last_action != action) {
            ranges.push((number, action));
        }
    }
    let mut assembler =
        ReverseAssembler { instructions: Vec::with_capacity(256), returns: Vec::new() };
    assembler.emit_search(&ranges);
    let targets =
        [assembler.emit_load(NUMBER_OFFSET), assembler.emit_return(libc::SECCOMP_RET_KILL_PROCESS)];
    assembler.emit_branch(BPF_JEQ, AUDIT_ARCH, targets);
    assembler.emit_load(ARCH_OFFSET);
    assembler.instructions.reverse();
    assembler.instructions
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::seccomp::interpreter::run_program;

    fn generate_action(random: &mut fastrand::Rng) -> Action {
        let offset = argument(random.u32(..6));
        let value = random.i32(0..4);
        match random.u8(..7) {
            0 => offset.if_any_bit(value, generate_action(random), generate_action(random)),
            1 => offset.if_one_of(&[value, 3], generate_action(random), ALLOW),
            2 => offset.if_equals_u64(value as u64, NOTIFY, generate_action(random)),
            _ => fail_with(value),
        }
    }

    #[test]
    fn program_returns_the_action_of_each_syscall() {
        let mut random = fastrand::Rng::with_seed(3);
        for table_size in [1, 2, 10, 100, 400] {
            let generate_entry = |_| (random.u32(0..500), generate_action(&mut random));
            let table: BTreeMap<_, _> = (0..table_size).map(generate_entry).collect();
            let get_action = |number| table.get(&number).unwrap_or(&ALLOW);
            let program = compile((0..=500).map(get_action));
            for number in (0..510).cycle().take(10_000) {
                let mut data = [(); 16].map(|()| random.u32(..4));
                assert_eq!(run_program(&program, &data).0, libc::SECCOMP_RET_KILL_PROCESS);
                data[..2].copy_from_slice(&[number, AUDIT_ARCH]);
                let arguments = std::array::from_fn(|index| {
                    u64::from(data[4 + 2 * index]) | u64::from(data[5 + 2 * index]) << 32
                });
                let expected = get_action(number).evaluate(&arguments);
                let (actual, _) = run_program(&program, &data);
                assert_eq!(actual, expected, "system call {number}, table size {table_size}");
            }
        }
    }
}
