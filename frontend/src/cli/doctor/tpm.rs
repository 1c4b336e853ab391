//! The TPM's devices. Whoever can open one can erase the enrollment and create another.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{Access, access};
use rustix::process::geteuid;

use super::{Finding, Level};

const DEVICE: &str = "/dev/tpmrm0";

pub fn check(expects_helper: bool) -> Finding {
    if !Path::new(DEVICE).exists() {
        // A development machine brings its own.
        let prevents_runs = expects_helper && std::env::var_os("RAVELIN_SOCKET").is_none();
        return Finding::problem(
            Level::fail_if(prevents_runs),
            "TPM",
            format!("there is no {DEVICE}, so this machine cannot be enrolled"),
            "give the VM a virtual TPM 2.0 or switch the firmware's on; the direct backends need none",
        );
    }
    let is_writable =
        |device: &&str| !geteuid().is_root() && access(*device, Access::WRITE_OK).is_ok();
    match [DEVICE, "/dev/tpm0"].into_iter().find(is_writable) {
        None => Finding::ok("TPM", format!("{DEVICE} is open to {}", describe_access(DEVICE))),
        Some(device) => Finding::problem(
            Level::Warn,
            "TPM",
            format!("this user can open {device}, and so replace the enrollment"),
            format!(
                "it is open to {}: keep the agent's user out of those",
                describe_access(device)
            ),
        ),
    }
}

fn describe_access(device: &str) -> String {
    match fs::metadata(device) {
        Ok(file) if file.mode() & 0o002 != 0 => "everyone".into(),
        Ok(file) if file.mode() & 0o020 != 0 => {
            format!("root, uid {} and gid {}", file.uid(), file.gid())
        }
        Ok(file) if file.uid() != 0 => format!("root and uid {}", file.uid()),
        _ => "root".into(),
    }
}
