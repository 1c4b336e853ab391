//! The native half of the npm package: the library's public API, for the modules in `lib/`.
//!
//! `lib/native.d.mts` declares everything here. Records cross the boundary as JSON text.

#![cfg(target_os = "linux")]

pub mod detached;
pub mod failure;
pub mod files;
pub mod images;
pub mod overlay;
pub mod process;
pub mod sandbox;
pub mod session;

#[napi_derive::napi]
pub fn set_program_directory(directory: String) -> napi::Result<()> {
    Ok(ravelin::set_program_directory(directory)?)
}
