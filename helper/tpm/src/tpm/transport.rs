//! The transport to the TPM: the kernel's resource manager, or a software TPM for development.
//!
//! tss-esapi reaches swtpm only over TCP, which any local user could connect to. So swtpm listens in
//! a network namespace of its own, which only root can enter.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddrV4, TcpStream};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use ravelin_tpm_protocol::{FileId, HelperPaths};
use rustix::fs::{FlockOperation, flock};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use tss_esapi::tcti_ldr::TctiNameConf;

use super::{Error, add_step};
use crate::monitor::Monitor;

const SWTPM_ADDRESS: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::LOCALHOST, 2321);
/// The response of the kernel's resource manager to a command that the TPM does not list.
const UNLISTED_COMMAND: u32 = 0x000b_0143;
/// TPM_RC_RETRY, TPM_RC_TESTING and TPM_RC_YIELDED: the command must be resubmitted.
const RESUBMIT_CODES: [u32; 3] = [0x922, 0x90a, 0x908];
/// As in libtss2 and AWS's tool. The kernel has already waited before it returns such a code.
const MAX_SUBMISSIONS: usize = 5;

pub struct Transport {
    path: PathBuf,
    pub is_swtpm: bool,
    /// The device, or the software TPM's directory. It is used for the lock and for raw commands.
    pub file: File,
}

impl Transport {
    /// With `--dev`, this moves the process into the software TPM's network namespace.
    pub fn open(paths: &HelperPaths) -> Result<Self, Error> {
        let path = paths.tpm.clone();
        let is_swtpm = paths.is_dev;
        let file = match is_swtpm {
            true => enter_network_namespace(&path.join("net")).and_then(|()| File::open(&path)),
            false => File::options().read(true).write(true).open(&path),
        };
        let hint = match is_swtpm {
            true => "start one with scripts/dev-machine",
            false => "give this machine a TPM 2.0, and load its driver",
        };
        match file {
            Ok(file) => Ok(Self { path, is_swtpm, file }),
            Err(source) => Err(Error::Open { path, source, hint }),
        }
    }

    pub fn lock(&self) -> Result<(), Error> {
        flock(&self.file, FlockOperation::LockExclusive).map_err(Error::Lock)
    }

    pub fn get_tcti(&self) -> Result<TctiNameConf, Error> {
        let tcti = match self.is_swtpm {
            // A numeric host, because name resolution needs files that this process cannot open.
            true => format!("host={},port={}", SWTPM_ADDRESS.ip(), SWTPM_ADDRESS.port())
                .parse()
                .map(TctiNameConf::Swtpm),
            false => self.path.to_string_lossy().parse().map(TctiNameConf::Device),
        };
        tcti.map_err(add_step("open"))
    }

    /// Sends a command that tss-esapi lacks and that returns no data. If the kernel's resource
    /// manager rejects it as unlisted, it is sent to the raw device, which `monitor` opens.
    pub fn send_raw_command(
        &self,
        monitor: Option<&Monitor>,
        tag: u16,
        code: u32,
        body: &[u8],
    ) -> Result<(), Error> {
        let size = 10 + body.len() as u32;
        let command = [&tag.to_be_bytes()[..], &size.to_be_bytes(), &code.to_be_bytes(), body];
        let command = command.concat();
        let mut result = self.submit(monitor, &command);
        for _ in 1..MAX_SUBMISSIONS {
            if result.as_ref().is_ok_and(|response| RESUBMIT_CODES.contains(response)) {
                result = self.submit(monitor, &command);
            }
        }
        match result {
            Ok(0) => Ok(()),
            Ok(response) => Err(Error::RawCommand { command: code, response }),
            Err(source) => Err(Error::RawTransport { command: code, source }),
        }
    }

    /// Sends `command` once, and returns the response code.
    fn submit(&self, monitor: Option<&Monitor>, command: &[u8]) -> io::Result<u32> {
        if self.is_swtpm {
            return transmit(TcpStream::connect(SWTPM_ADDRESS)?, command);
        }
        match (transmit(&self.file, command)?, monitor) {
            (UNLISTED_COMMAND, Some(monitor)) => {
                transmit(monitor.open_file(FileId::RawDevice).map_err(io::Error::other)?, command)
            }
            (response_code, _) => Ok(response_code),
        }
    }
}

fn enter_network_namespace(path: &Path) -> io::Result<()> {
    let namespace = File::open(path)?;
    // The symlink names a process, whose id may have been reused.
    if namespace.metadata()?.ino() == std::fs::metadata("/proc/self/ns/net")?.ino() {
        return Err(io::ErrorKind::NotFound.into());
    }
    Ok(move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?)
}

/// Writes `command` to `tpm`, and returns the response code.
fn transmit(mut tpm: impl Read + Write, command: &[u8]) -> io::Result<u32> {
    tpm.write_all(command)?;
    let mut response = [0; 4096];
    match tpm.read(&mut response)? {
        10.. => Ok(u32::from_be_bytes([response[6], response[7], response[8], response[9]])),
        _ => Err(io::ErrorKind::UnexpectedEof.into()),
    }
}
