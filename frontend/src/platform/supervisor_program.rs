//! Finds the program that runs as a direct backend's supervisor.
//!
//! Any program that contains this library can be one: a constructor takes over before `main` when
//! [`SUPERVISOR_VARIABLE`] is set. So a caller needs no installed program, and never runs Ravelin's
//! code in a fork of itself, where another thread's locks and all of its memory would be copied.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ravelin_sandbox::backend::direct::{SUPERVISOR_VARIABLE, run_supervisor_program};
use ravelin_sys::process::{is_in_main_executable, is_secure_execution};

use crate::{Error, Result};

static MAY_FORK: AtomicBool = AtomicBool::new(false);

/// Lets this process fork its supervisors while it has one thread. It is for the command line,
/// which is small and would otherwise pay for a second `execve`.
pub fn allow_supervisor_fork() {
    MAY_FORK.store(true, Relaxed);
}

pub fn may_fork() -> bool {
    MAY_FORK.load(Relaxed)
}

/// Whether executing this process's own program again would start a supervisor. A set-uid program
/// must not serve whoever sets the variable.
fn is_own_program_usable() -> bool {
    is_in_main_executable() && !is_secure_execution()
}

/// Returns this process's own program or, for a library that was loaded into another, `ravelin`.
pub fn find_supervisor_program() -> Result<PathBuf> {
    if is_own_program_usable() {
        return Ok("/proc/self/exe".into());
    }
    crate::programs::find_program("ravelin").ok_or_else(|| {
        let message = if crate::programs::is_bundled("ravelin") {
            "the ravelin program was modified after this process loaded its package: reinstall the package, and restart"
        } else {
            "a shared library or a set-uid program needs the ravelin program, beside it or in /usr/local/bin"
        };
        Error::Unenforceable(message.into())
    })
}

/// The priority of 0 runs it before the program's other constructors.
#[allow(unsafe_code)]
#[used]
// SAFETY: the entry is a function that takes no argument that it would read.
#[unsafe(link_section = ".init_array.00000")]
static CONSTRUCTOR: extern "C" fn() = {
    extern "C" fn run_if_supervisor() {
        if std::env::var_os(SUPERVISOR_VARIABLE).is_some() && is_own_program_usable() {
            // SAFETY: none of the program's own code has run, and this function never returns to it.
            unsafe { run_supervisor_program() }
        }
    }
    run_if_supervisor
};
