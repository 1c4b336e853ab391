//! Applies an enforcement plan: the one implementation behind every backend.

#![cfg(target_os = "linux")]

pub mod backend;
mod broker;
mod capabilities;
pub mod cgroup;
mod egress_client;
mod file_server;
mod git_filter;
pub mod host;
mod image_user;
mod landlock;
pub mod marker;
pub mod namespaces;
pub mod opened_request;
pub mod overlay;
pub mod process_attributes;
mod process_tree;
mod protection;
mod quarantine;
mod rootfs;
mod sandbox;
mod seccomp;
mod spin_wait;
mod supervisor;

pub use self::quarantine::FallbackCheck;
