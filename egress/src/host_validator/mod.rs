//! Checks that a connection to one hostname requests no other: in its TLS ClientHello, or in each
//! plain HTTP/1 request. Other protocols name no host, and are forwarded.

mod host;
mod http;
mod tls;

pub use self::host::{NO_HOST_HEADER, ValidationError, check_host};
use self::http::HttpValidator;
use self::tls::ClientHelloValidator;

/// Validates the bytes that a client sends. The result does not depend on how they are chunked.
pub struct HostValidator {
    hostname: String,
    is_public_web: bool,
    state: State,
}

enum State {
    /// Too few bytes have arrived to distinguish TLS from other protocols.
    Unknown(Vec<u8>),
    Tls(Box<ClientHelloValidator>),
    Plain(HttpValidator),
    Done,
}

impl HostValidator {
    /// Creates a validator for a connection to `hostname`, which is in lower case. With
    /// `is_public_web`, the client must name a host: sites share addresses there, and every real
    /// client does.
    pub fn new(hostname: &str, is_public_web: bool) -> Self {
        Self { hostname: hostname.into(), is_public_web, state: State::Unknown(Vec::new()) }
    }

    pub fn get_hostname(&self) -> &str {
        &self.hostname
    }

    /// Whether all further bytes may be forwarded without validation.
    pub fn is_done(&self) -> bool {
        matches!(self.state, State::Done)
    }

    /// Whether some bytes have been received and not forwarded.
    pub fn has_buffered_bytes(&self) -> bool {
        match &self.state {
            State::Unknown(buffered) => !buffered.is_empty(),
            State::Tls(_) => true,
            State::Plain(requests) => requests.has_buffered_bytes(),
            State::Done => false,
        }
    }

    /// Consumes the next `bytes`, and appends to `forwarded` those that may be sent to the server.
    pub fn feed(&mut self, bytes: &[u8], forwarded: &mut Vec<u8>) -> Result<(), ValidationError> {
        let is_done = match &mut self.state {
            State::Unknown(buffered) => {
                buffered.extend(bytes);
                let Some(is_tls) = tls::detect_tls(buffered, self.is_public_web) else {
                    return Ok(());
                };
                let buffered = std::mem::take(buffered);
                self.state = if is_tls {
                    State::Tls(ClientHelloValidator::new(self.is_public_web).into())
                } else {
                    State::Plain(HttpValidator::new(self.is_public_web))
                };
                return self.feed(&buffered, forwarded);
            }
            State::Tls(hello) => hello.feed(&self.hostname, bytes, forwarded)?,
            State::Plain(requests) => requests.feed(&self.hostname, bytes, forwarded)?,
            State::Done => {
                forwarded.extend(bytes);
                true
            }
        };
        if is_done {
            self.state = State::Done;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests;
