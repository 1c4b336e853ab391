//! `ravelin-tpm`: runs one TPM job for `ravelin-helper`, which starts it with a socket as standard
//! input. It opens the TPM as root, and drops its privileges before it reads the job.

mod error;
mod jobs;
mod monitor;
mod privileges;
mod secrets;
mod tpm;
mod trust;

use std::alloc::System;
use std::env;
use std::path::Path;
use std::process::ExitCode;

use error::Error;
use monitor::Monitor;
use ravelin_proto::error::TrustError;
use ravelin_tpm_protocol::{HelperPaths, Output};
use tpm::Tpm;
use zeroizing_alloc::ZeroAlloc;

/// Zeroizes every freed block, including the copies of secrets that serialization and the growth of
/// a `Vec` leave behind.
#[global_allocator]
static ALLOCATOR: ZeroAlloc<System> = ZeroAlloc(System);

fn main() -> ExitCode {
    let arguments = Vec::from_iter(env::args_os().skip(1));
    let paths = match &arguments[..] {
        [] => HelperPaths::new_installed(),
        [flag, directory] if flag == "--dev" => HelperPaths::new_dev(Path::new(directory)),
        [flag] if flag == "--version" => {
            println!("ravelin-tpm {}", env!("CARGO_PKG_VERSION"));
            return ExitCode::SUCCESS;
        }
        _ => return report_direct_use(),
    };
    #[allow(unsafe_code)]
    // SAFETY: nothing in this process has opened a descriptor yet.
    if unsafe { ravelin_sys::process::close_other_fds(&[]) }.is_err() {
        return ExitCode::FAILURE;
    }
    let Ok(monitor) = Monitor::connect(paths) else { return report_direct_use() };
    let result = match open_tpm_and_drop_privileges(&monitor) {
        Ok(tpm) => run_unprivileged(&monitor, tpm),
        Err(error) => Err(TrustError {
            description: format!("ravelin-tpm cannot drop its privileges: {error}"),
            is_transient: true,
        }),
    };
    match monitor.send_result(result) {
        Ok(()) => ExitCode::SUCCESS,
        Err(_) => ExitCode::FAILURE,
    }
}

fn report_direct_use() -> ExitCode {
    eprintln!("ravelin-tpm: only ravelin-helper runs this program: see ravelin-helper --help");
    ExitCode::FAILURE
}

/// Does all of the work that needs root. A failure to open the TPM is the inner error, and is
/// reported without privileges.
fn open_tpm_and_drop_privileges(
    monitor: &Monitor,
) -> Result<Result<Tpm, tpm::Error>, privileges::Error> {
    privileges::exit_with_parent(monitor.pid)?;
    let tpm = Tpm::open(&monitor.paths, is_simulator(&monitor.paths));
    privileges::drop_privileges(monitor.pid, monitor.paths.is_dev)?;
    Ok(tpm)
}

fn run_unprivileged(monitor: &Monitor, tpm: Result<Tpm, tpm::Error>) -> Result<Output, TrustError> {
    // The job is received even if the TPM did not open, since the monitor is still sending it.
    let job = monitor.receive_job()?;
    Ok(jobs::run_job(job, monitor, &mut tpm.map_err(Error::from)?)?)
}

/// True with `--dev`, except that a debug build can simulate a cloud under a test's own roots.
fn is_simulator(paths: &HelperPaths) -> bool {
    #[cfg(debug_assertions)]
    if let Ok(roots) = std::fs::read_to_string(match paths.is_dev {
        true => paths.tpm.join("test-roots"),
        // For the VM rig. Whoever can write there can also replace this program.
        false => "/usr/lib/ravelin/test-roots".into(),
    }) {
        ravelin_evidence::roots::add_test_roots(&roots);
        return false;
    }
    paths.is_dev
}
