//! Links the functions that a spawn runs next to each other, from a build script.
//!
//! The kernel maps a program's code in 64 KiB units, on a page fault, and again after each fork. So
//! a spawn's time would otherwise grow with the size of the whole program.

use std::path::Path;
use std::{env, fs};

/// Patterns of symbols, one on each line, in the package's directory. `scripts/order-functions`
/// writes it. A stale pattern matches nothing.
const PATTERN_FILE: &str = "hot_functions.txt";

/// Orders the functions of the binary target `program` in a release build for Linux. Does nothing
/// if the user selects a linker, since only GNU ld and lld accept the script.
pub fn order_functions(program: &str) {
    println!("cargo::rerun-if-changed={PATTERN_FILE}");
    let get_variable = |name| env::var(name).unwrap_or_default();
    let flags = get_variable("CARGO_ENCODED_RUSTFLAGS");
    if get_variable("PROFILE") != "release"
        || get_variable("CARGO_CFG_TARGET_OS") != "linux"
        || !get_variable("RUSTC_LINKER").is_empty()
        || ["fuse-ld", "ld-path", "linker"].iter().any(|option| flags.contains(option))
    {
        return;
    }
    let patterns = fs::read_to_string(PATTERN_FILE).expect("the package has the pattern file");
    let sections = String::from_iter(patterns.lines().map(|line| format!("*(.text.{line})\n")));
    let script = format!("SECTIONS {{ .text.hot : {{\n{sections}}} }} INSERT BEFORE .text;\n");
    let script_path = Path::new(&get_variable("OUT_DIR")).join("function_order.ld");
    fs::write(&script_path, script).expect("OUT_DIR is writable");
    println!("cargo::rustc-link-arg-bin={program}=-T{}", script_path.display());
}
