//! Overlays, snapshots and images. This crate runs with the credentials of the caller.

#![cfg(target_os = "linux")]

pub mod apply;
pub mod diff;
pub mod image;
pub mod overlay;
