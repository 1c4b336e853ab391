//! Copies bytes between two sockets. Bytes that cannot be sent yet stay in the kernel's receive
//! buffer, so a connection needs no buffer of its own.

use std::cell::RefCell;
use std::io::{self, ErrorKind};
use std::pin::pin;
use std::time::Duration;

use rustix::net::sockopt::{set_socket_keepalive, set_socket_linger, set_tcp_keepidle};
use rustix::net::{RecvFlags, Shutdown, recv, shutdown};
use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::task::consume_budget;

use crate::context::SandboxContext;
use crate::host_validator::HostValidator;

const VALIDATED_READ_BYTES: usize = 64 << 10;
/// The idle time after which keepalive probes start.
const KEEPALIVE_IDLE: Duration = Duration::from_secs(60);

thread_local! {
    static BUFFER: RefCell<Vec<u8>> = RefCell::new(vec![0; 256 << 10]);
}

/// Why one direction failed.
enum RelayError {
    /// Reading or validation failed. Both directions are aborted.
    Source,
    /// Writing failed. The other direction may still have data to deliver.
    Sink,
}

/// Makes closing `stream` send a reset, so that its peer cannot mistake an abort for EOF.
pub fn set_reset_on_close(stream: &TcpStream) -> io::Result<()> {
    Ok(set_socket_linger(stream, Some(Duration::ZERO))?)
}

/// Enables keepalive probes, which detect a dead peer and keep a NAT's mapping alive.
pub fn enable_keepalive(stream: &TcpStream) {
    let _ = (set_tcp_keepidle(stream, KEEPALIVE_IDLE), set_socket_keepalive(stream, true));
}

/// Relays until both directions have closed. `validator` checks the bytes that leave the sandbox.
pub async fn relay_connection(
    sandbox: &SandboxContext,
    sandbox_stream: &TcpStream,
    host_stream: &TcpStream,
    validator: Option<HostValidator>,
) -> io::Result<()> {
    // Set first, so that it applies even if this process is killed.
    set_reset_on_close(sandbox_stream).and(set_reset_on_close(host_stream))?;
    let mut outbound = pin!(async {
        if let Some(validator) = validator {
            copy_validated(sandbox, sandbox_stream, host_stream, validator).await?;
        }
        copy_until_eof(sandbox_stream, host_stream).await
    });
    let mut inbound = pin!(copy_until_eof(host_stream, sandbox_stream));
    let is_clean_close = tokio::select! {
        first = &mut outbound => match first {
            Err(RelayError::Source) => false,
            first => tokio::select! {
                second = inbound => first.and(second).is_ok(),
                () = wait_for_error(sandbox_stream) => false,
                () = sandbox.wait_for_exit() => first.is_ok(),
            },
        },
        first = &mut inbound => match first {
            Err(RelayError::Source) => false,
            first => tokio::select! {
                second = outbound => first.and(second).is_ok(),
                () = wait_for_error(host_stream) => false,
            },
        },
    };
    if is_clean_close {
        set_socket_linger(sandbox_stream, None).and(set_socket_linger(host_stream, None))?;
    }
    Ok(())
}

/// Waits until a peer that has sent EOF resets the connection or stops responding to probes.
async fn wait_for_error(stream: &TcpStream) {
    enable_keepalive(stream);
    let _ = stream.ready(Interest::ERROR).await;
}

async fn copy_until_eof(source: &TcpStream, sink: &TcpStream) -> Result<(), RelayError> {
    loop {
        consume_budget().await;
        source.readable().await.or(Err(RelayError::Source))?;
        sink.writable().await.or(Err(RelayError::Sink))?;
        if !BUFFER.with_borrow_mut(|buffer| copy_chunk(source, sink, buffer))? {
            return shutdown(sink, Shutdown::Write).or(Err(RelayError::Sink));
        }
    }
}

/// Peeks at `source`, sends what `sink` accepts, and discards that many bytes. Returns false at
/// EOF.
fn copy_chunk(source: &TcpStream, sink: &TcpStream, buffer: &mut [u8]) -> Result<bool, RelayError> {
    let peek = || Ok(recv(source, &mut *buffer, RecvFlags::PEEK)?.0);
    let length =
        match ignore_would_block(source.try_io(Interest::READABLE, peek), RelayError::Source)? {
            Some(length @ 1..) => length,
            empty_read => return Ok(empty_read.is_none()),
        };
    if let Some(sent) = ignore_would_block(sink.try_write(&buffer[..length]), RelayError::Sink)? {
        recv(source, &mut buffer[..sent], RecvFlags::TRUNC).or(Err(RelayError::Source))?;
    }
    Ok(true)
}

/// Forwards the bytes that `validator` accepts, until validation is complete or `source` is at EOF.
async fn copy_validated(
    sandbox: &SandboxContext,
    source: &TcpStream,
    sink: &TcpStream,
    mut validator: HostValidator,
) -> Result<(), RelayError> {
    while !validator.is_done() {
        consume_budget().await;
        source.readable().await.or(Err(RelayError::Source))?;
        let mut forwarded = Vec::new();
        let is_eof = BUFFER.with_borrow_mut(|buffer| {
            let length = ignore_would_block(
                source.try_read(&mut buffer[..VALIDATED_READ_BYTES]),
                RelayError::Source,
            )?;
            validator.feed(&buffer[..length.unwrap_or(0)], &mut forwarded).map_err(|error| {
                sandbox.denials.add_validation_error(validator.get_hostname(), &error);
                RelayError::Source
            })?;
            Ok(length == Some(0))
        })?;
        if is_eof {
            return if validator.has_buffered_bytes() { Err(RelayError::Source) } else { Ok(()) };
        }
        let mut rest = forwarded.as_slice();
        while !rest.is_empty() {
            sink.writable().await.or(Err(RelayError::Sink))?;
            rest =
                &rest[ignore_would_block(sink.try_write(rest), RelayError::Sink)?.unwrap_or(0)..];
        }
    }
    Ok(())
}

/// Maps `WouldBlock` to `None`, and any other error to `relay_error`.
fn ignore_would_block(
    result: io::Result<usize>,
    relay_error: RelayError,
) -> Result<Option<usize>, RelayError> {
    match result {
        Ok(count) => Ok(Some(count)),
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        Err(_) => Err(relay_error),
    }
}
