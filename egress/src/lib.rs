//! Network by name and secret injection.
//!
//! Egress has a TCP listener and a DNS socket inside each sandbox, and connects from the host's
//! network to the destinations that the sandbox's rules grant. Every byte from a sandbox is
//! untrusted. The public modules parse those bytes, and do no I/O.

#![forbid(unsafe_code)]

mod channel;
mod confine;
mod connect;
mod context;
mod crypto;
mod denials;
pub mod dns;
pub mod host_validator;
mod limits;
pub mod mask;
mod name_server;
mod peer_uid;
mod proxy_listener;
mod publish;
mod quotas;
mod relay;
mod reports;
mod resolver;
mod sandbox;
mod seccomp;
mod secrets;
mod service;
mod state_file;

use std::alloc::System;
use std::io;
use std::os::fd::AsFd;
use std::path::Path;
use std::process::ExitCode;

use zeroizing_alloc::ZeroAlloc;

use crate::service::ServiceError;

/// Zeroizes every freed block, including the copies of a secret in HTTP and TLS buffers.
#[global_allocator]
static ALLOCATOR: ZeroAlloc<System> = ZeroAlloc(System);

const USAGE: &str = "\
Proxies the network traffic of Ravelin's sandboxes. Ravelin or systemd starts it.

Usage: ravelin-egress                 serve the helper on the listening socket on standard input
       ravelin-egress --listen PATH   serve the helper on a new socket at PATH
       ravelin-egress --once          serve the one sandbox on standard input
";

/// The entry point of `ravelin-egress`.
pub fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let duplicate_stdin = || io::stdin().as_fd().try_clone_to_owned().map_err(ServiceError::from);
    let result = match &arguments[..] {
        [] => duplicate_stdin().and_then(|socket| service::serve_helper(|| Ok(socket.into()))),
        [flag, path] if flag == "--listen" => {
            service::serve_helper(|| service::bind_listener(Path::new(path)))
        }
        [flag] if flag == "--once" => duplicate_stdin().and_then(service::serve_once),
        [flag] if flag == "--help" || flag == "-h" => {
            print!("{USAGE}");
            Ok(())
        }
        [flag] if flag == "--version" => {
            println!("ravelin-egress {}", env!("CARGO_PKG_VERSION"));
            Ok(())
        }
        _ => {
            eprint!("{USAGE}");
            return ExitCode::from(2);
        }
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("ravelin-egress: {error}");
            ExitCode::FAILURE
        }
    }
}
