//! System call wrappers, on nix and rustix. A call is made directly only where neither has it, or
//! where the C library would change its meaning.
//!
//! A function with a safety precondition is an `unsafe fn`. Nothing here knows about Ravelin.

#![allow(unsafe_code)]

pub mod directory;
#[cfg(target_os = "linux")]
mod linux;
pub mod symlink;

#[cfg(target_os = "linux")]
pub use linux::*;
