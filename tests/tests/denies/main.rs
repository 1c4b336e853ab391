//! Denies inside a writable directory: enforcement, absence of side effects, and reporting.

mod concurrent_changes;
mod debugging;
mod emulation;
mod explain;
mod explain_agreement;
mod masks_and_exceptions;
mod mounts;
mod parallel_calls;
mod paths;
mod races;
mod side_effects;
mod signals;
mod slow_filesystem;

const PROBE: &str = env!("CARGO_BIN_EXE_probe");
