//! Everything that is measured, in groups that can run separately.

mod bindings;
mod changes;
mod commands;
pub mod embedding;
mod everyday;
mod evidence;
mod file_api;
mod files;
mod footprint;
mod images;
mod large_inputs;
mod network;
pub mod overlay;
mod sessions;
mod spawn;
mod streams;

use crate::table::{Goal, Table};

/// A group's name, its title, and the function that fills its table.
pub type Group = (&'static str, &'static str, fn(&mut Table));

pub const GROUPS: &[Group] = &[
    ("spawn", "Spawns 10 ms apart", spawn::measure_latency),
    ("rate", "Spawns back to back", spawn::measure_rate),
    (
        "embedding",
        "The library's supervisor on a direct backend",
        embedding::measure_supervisor_exec,
    ),
    ("sessions", "Sessions, 10 ms apart", sessions::measure_sessions),
    ("idle", "The idle helper", footprint::measure_idle),
    ("crowd", "1,000 sandboxes alive", footprint::measure_many_sandboxes),
    ("everyday", "Everyday work in a git workspace", everyday::measure_workloads),
    ("grep", "`grep -r` over 8,000 cached files", files::measure_grep),
    ("build", "A C build with make", files::measure_build),
    ("globs", "15 globs over 250,000 files", files::measure_globs),
    ("overlay", "An overlay over 250,000 files", overlay::measure_overlay),
    ("changes", "Ten changes in an overlay over 250,000 files", changes::measure_changes),
    ("rules", "1 to 1,000 path rules", large_inputs::measure_rules),
    ("arguments", "Long argument lists", large_inputs::measure_arguments),
    ("mounts", "A host with many mounts", large_inputs::measure_mounts),
    ("images", "A cached image as the root", images::measure_images),
    ("kinds", "A policy with many kinds", commands::measure_policy_size),
    ("commands", "The other commands", commands::measure_subcommands),
    ("activation", "From the helper's start to the first spawn", commands::measure_activation),
    ("pipe", "Output through a pipe", streams::measure_pipe),
    ("pty", "Output through a terminal", streams::measure_pty),
    ("file-api", "A session's file API", file_api::measure_file_api),
    ("bindings", "The Python and Node packages", bindings::measure_packages),
    ("network", "Transfers through egress, on loopback", network::measure_transfers),
    ("connections", "Connections through egress, on loopback", network::measure_connections),
    ("evidence", "Verifying an event log", evidence::run),
];

/// Ten times the input may take ten times as long, and a little more for caches and noise.
const LINEAR: Goal = Goal::AtMost(12.0);
