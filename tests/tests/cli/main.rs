//! The command line: its flags, files, backends, reports and terminal.

mod background;
mod config;
mod doctor;
mod escaping;
mod exact_draft;
mod explain;
mod git;
mod moltis;
mod notes;
mod policy_mistakes;
mod problems;
mod profiles;
mod report;
mod requests;
mod rule_mistakes;
mod sandbox_runtime;
mod status;
mod terminal;
mod unresponsive;
