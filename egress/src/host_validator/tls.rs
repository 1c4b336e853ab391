//! Validates the server name in a TLS ClientHello.

use ravelin_proto::egress::{MalformedMessage, MissingHostname};
use rustls::server::Acceptor;

use super::host::{ValidationError, check_host};
use crate::limits::MAX_PREAMBLE_BYTES;

const MALFORMED: ValidationError = ValidationError::Malformed(MalformedMessage::ClientHello);

/// Whether a TLS server might accept `bytes` as the start of a connection, or `None` if undecided.
pub fn detect_tls(bytes: &[u8], is_public_web: bool) -> Option<bool> {
    Some(has_record_header(bytes)? && (is_public_web || !is_database_message(bytes)?))
}

/// Whether `bytes` start a MongoDB or MySQL client's first message, or `None` until there are
/// enough. Both start with a little-endian length, which can equal a TLS record's type and version.
fn is_database_message(bytes: &[u8]) -> Option<bool> {
    const MONGODB_OPCODES: [u32; 3] = [2004, 2012, 2013];
    const MYSQL_PROTOCOL_41: u8 = 0x02;
    match *bytes.first_chunk()? {
        // The length, a request id, a zero `responseTo` and an opcode.
        [_, _, 0, 0] => {
            let header: &[u8; 16] = bytes.first_chunk()?;
            let opcode = u32::from_le_bytes(*header.last_chunk()?);
            // If the request id reads as a ClientHello's type and length, the rest could be one.
            let could_be_hello = matches!(
                header,
                [22, _, _, _, 7..=255, 1, 0, 1..=255, ..] | [22, _, _, _, 7..=255, 1, 1, ..]
            );
            Some(header[8..12] == [0; 4] && MONGODB_OPCODES.contains(&opcode) && !could_be_hello)
        }
        // The length, sequence number 1, capabilities, a size, a character set and zero padding.
        // With that capability, byte 5 is not the type of a ClientHello.
        [_, _, 0, 1] => {
            let header: &[u8; 32] = bytes.first_chunk()?;
            Some(header[5] & MYSQL_PROTOCOL_41 != 0 && header[13..] == [0; 19])
        }
        _ => Some(false),
    }
}

fn has_record_header(bytes: &[u8]) -> Option<bool> {
    match bytes {
        // Some servers skip an alert, and some take any low version on the first record.
        [20..=24, 3, ..] | [22, 0..16, _, _, _, 1, ..] | [21, 0..16, _, 0, 2, ..] => Some(true),
        [] | [20..=24] => None,
        [21 | 22, 0..16, ..] if bytes.len() < 6 => None,
        _ => Some(false),
    }
}

/// Buffers a ClientHello, which may span several records, until it is complete.
pub struct ClientHelloValidator {
    requires_hostname: bool,
    acceptor: Acceptor,
    buffered: Vec<u8>,
}

impl ClientHelloValidator {
    pub fn new(requires_hostname: bool) -> Self {
        Self { requires_hostname, acceptor: Acceptor::default(), buffered: Vec::new() }
    }

    /// Returns true once the ClientHello has been validated and forwarded.
    pub fn feed(
        &mut self,
        hostname: &str,
        mut bytes: &[u8],
        forwarded: &mut Vec<u8>,
    ) -> Result<bool, ValidationError> {
        self.buffered.extend(bytes);
        while !bytes.is_empty() {
            self.acceptor.read_tls(&mut bytes).or(Err(MALFORMED))?;
            if let Some(accepted) = self.acceptor.accept().or(Err(MALFORMED))? {
                if let Some(requested) = accepted.client_hello().server_name() {
                    check_host(hostname, requested.as_bytes())?;
                } else if self.requires_hostname {
                    return Err(ValidationError::MissingHostname(MissingHostname::TlsServerName));
                }
                forwarded.append(&mut self.buffered);
                return Ok(true);
            }
        }
        if self.buffered.len() > MAX_PREAMBLE_BYTES { Err(MALFORMED) } else { Ok(false) }
    }
}
