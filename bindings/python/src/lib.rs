//! `ravelin._native`: the library's public API for the Python package in `python/ravelin`.
//!
//! A call that waits returns a [`task::Task`], so that one binding serves blocking callers and
//! asyncio. `_native.pyi` declares everything here.

#![cfg(target_os = "linux")]

mod detached;
mod error;
mod files;
mod fork;
mod images;
mod overlay;
mod process;
mod sandbox;
mod session;
mod task;

#[pyo3::pymodule(name = "_native")]
mod native {
    use std::path::PathBuf;

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::detached::DetachedCommand;
    #[pymodule_export]
    use crate::files::{FileReader, FileWriter, Files};
    #[pymodule_export]
    use crate::images::{import_image, list_images, pull_image, remove_image};
    #[pymodule_export]
    use crate::overlay::Overlay;
    #[pymodule_export]
    use crate::process::Process;
    #[pymodule_export]
    use crate::sandbox::Sandbox;
    #[pymodule_export]
    use crate::session::Session;
    #[pymodule_export]
    use crate::task::Task;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pyfunction]
    fn set_program_directory(directory: PathBuf) -> PyResult<()> {
        Ok(ravelin::set_program_directory(directory)?)
    }
}
