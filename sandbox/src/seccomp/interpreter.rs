//! A classic BPF interpreter for tests.

use libc::*;

/// A `seccomp_data`, as 32-bit values.
pub type SeccompData = [u32; 16];

pub fn compare(comparison: u32, accumulator: u32, operand: u32) -> bool {
    match comparison {
        BPF_JEQ => accumulator == operand,
        BPF_JGE => accumulator >= operand,
        BPF_JGT => accumulator > operand,
        BPF_JSET => accumulator & operand != 0,
        _ => panic!("unsupported BPF comparison {comparison:#x}"),
    }
}

/// Returns the result of `program` for `data`, and the number of instructions executed.
pub fn run_program(program: &[sock_filter], data: &SeccompData) -> (u32, usize) {
    let mut program_counter = 0;
    let mut accumulator = 0;
    let mut executed_count = 0;
    loop {
        let sock_filter { code, jt, jf, k } = program[program_counter];
        program_counter += 1;
        executed_count += 1;
        match u32::from(code) {
            BPF_RET => return (k, executed_count),
            code if code == BPF_LD | BPF_W | BPF_ABS => accumulator = data[k as usize / 4],
            code if code == BPF_ALU | BPF_AND => accumulator &= k,
            code if code == BPF_JMP | BPF_JA => program_counter += k as usize,
            code => {
                let is_true = compare(code ^ BPF_JMP, accumulator, k);
                program_counter += usize::from(if is_true { jt } else { jf });
            }
        }
    }
}
