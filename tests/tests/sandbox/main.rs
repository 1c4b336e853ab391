//! What a command can and cannot do in a sandbox, on each backend.

mod caller_context;
mod detached;
mod git;
mod host;
mod host_layouts;
mod lifetime;
mod privileges;
mod protection;
mod quarantine_failures;
mod rootfs;
mod session_access;
mod sessions;
mod workloads;

const PROBE: &str = env!("CARGO_BIN_EXE_probe");
