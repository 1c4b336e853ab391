//! File I/O for the policy and evidence subcommands.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::process;

use anyhow::{Context, Result, ensure};
use ravelin_evidence::{Evidence, cert};

/// The maximum size of an input file. Evidence is the largest input.
const MAX_BYTES: usize = Evidence::MAX_BYTES;

/// Reads to the end, since the kernel gives its event log's size as 0.
pub fn read(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(bytes.len() <= MAX_BYTES, "{} is over the limit of {MAX_BYTES} bytes", path.display());
    Ok(bytes)
}

/// Returns the DER of each certificate in the file at `path`. Fails if there is none.
pub fn read_certificates(path: &Path) -> Result<Vec<Vec<u8>>> {
    let certificates = cert::split_certificates(&read(path)?);
    ensure!(!certificates.is_empty(), "{} contains no certificate in PEM or DER", path.display());
    Ok(certificates)
}

pub fn is_stdout(path: &Path) -> bool {
    path == Path::new("-") || path == Path::new("/dev/stdout")
}

/// Writes `path` atomically and without following a symlink, because it may be the installed
/// policy.
pub fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    let written = if is_stdout(path) {
        io::stdout().write_all(bytes).and_then(|()| io::stdout().flush())
    } else if path.starts_with("/dev") && !path.starts_with("/dev/shm") {
        File::options().write(true).open(path).and_then(|mut device| device.write_all(bytes))
    } else {
        let temporary_path = path.with_extension(format!("{}.new", process::id()));
        create(&temporary_path, bytes, 0o644).and_then(|()| {
            fs::rename(&temporary_path, path).inspect_err(|_| _ = fs::remove_file(&temporary_path))
        })
    };
    written.with_context(|| format!("cannot write {}", path.display()))
}

/// Writes a file that does not exist yet, and leaves nothing if that fails.
pub fn create(path: &Path, bytes: &[u8], mode: u32) -> io::Result<()> {
    let mut file = File::options().write(true).create_new(true).mode(mode).open(path)?;
    file.write_all(bytes).and_then(|()| file.sync_all()).inspect_err(|_| _ = fs::remove_file(path))
}
