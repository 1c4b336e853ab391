//! What git reads and runs: its file formats, and the files of a git directory that can make it
//! start a program.

pub mod config;
pub mod config_keys;
pub mod formats;
pub mod ignore;
pub mod index;
pub mod layout;
