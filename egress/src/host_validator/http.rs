//! Validates the host in each plain HTTP/1 request. Bytes are forwarded unchanged, or not at all.

use httparse::{EMPTY_HEADER, Request, Status, parse_chunk_size};
use hyper::Uri;
use ravelin_proto::egress::{MalformedMessage, MissingHostname};

use super::host::{NO_HOST_HEADER, ValidationError, check_host};
use crate::limits::MAX_PREAMBLE_BYTES;

const MALFORMED: ValidationError = ValidationError::Malformed(MalformedMessage::HttpRequest);
const MAX_HEADERS: usize = 256;
const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n";

#[derive(Default)]
pub struct HttpValidator {
    requires_hostname: bool,
    state: State,
    /// The incomplete line or request head.
    buffer: Vec<u8>,
    /// How much of `buffer` has been forwarded already.
    forwarded_length: usize,
    /// Whether another protocol may follow this request.
    requests_upgrade: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    /// In this state and the next the protocol is unknown, and the client may be waiting for a
    /// response. Bytes are forwarded immediately, except the line ending, without which no server
    /// acts.
    #[default]
    Method,
    FirstLine,
    Head,
    Body(u64),
    ChunkSize,
    Chunk(u64),
    ChunkEnd,
    Trailers,
    NotHttp,
}

impl HttpValidator {
    pub fn new(requires_hostname: bool) -> Self {
        Self { requires_hostname, ..Self::default() }
    }

    pub fn has_buffered_bytes(&self) -> bool {
        self.buffer.len() > self.forwarded_length
    }

    /// Returns true once the connection is known not to be HTTP/1.
    pub fn feed(
        &mut self,
        hostname: &str,
        mut bytes: &[u8],
        forwarded: &mut Vec<u8>,
    ) -> Result<bool, ValidationError> {
        while let Some(&byte) = bytes.first() {
            let consumed = match self.state {
                State::NotHttp => bytes.len(),
                State::Method | State::Head if self.buffer.is_empty() && is_whitespace(byte) => 1,
                State::Method => self.consume_method(bytes),
                State::Body(remaining) | State::Chunk(remaining) => {
                    self.consume_content(remaining, bytes.len())
                }
                _ => {
                    let end = memchr::memchr(b'\n', bytes).map_or(bytes.len(), |index| index + 1);
                    let end = end.min(MAX_PREAMBLE_BYTES + 1 - self.buffer.len());
                    self.consume_line(hostname, &bytes[..end], forwarded)?;
                    bytes = &bytes[end..];
                    continue;
                }
            };
            forwarded.extend(&bytes[..consumed]);
            bytes = &bytes[consumed..];
        }
        Ok(self.state == State::NotHttp)
    }

    /// Consumes the method token at the start of `bytes`, and returns its length.
    fn consume_method(&mut self, bytes: &[u8]) -> usize {
        let is_token =
            |byte: &u8| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(byte);
        let capacity = MAX_PREAMBLE_BYTES - self.buffer.len();
        let consumed = bytes.iter().take(capacity).take_while(|byte| is_token(byte)).count();
        self.buffer.extend(&bytes[..consumed]);
        self.forwarded_length = self.buffer.len();
        match bytes.get(consumed) {
            Some(b' ' | b'\t') => self.state = State::FirstLine,
            Some(_) => self.enter_state(State::NotHttp),
            None => {}
        }
        consumed
    }

    /// Consumes up to `available` of the `remaining` bytes of a body or chunk, and returns the
    /// count.
    fn consume_content(&mut self, remaining: u64, available: usize) -> usize {
        let consumed = remaining.min(available as u64);
        match (self.state, remaining - consumed) {
            (State::Body(_), 0) => self.enter_state(self.get_state_after_request()),
            (State::Body(_), remaining) => self.enter_state(State::Body(remaining)),
            (_, 0) => self.enter_state(State::ChunkEnd),
            (_, remaining) => self.enter_state(State::Chunk(remaining)),
        }
        consumed as usize
    }

    /// Appends `chunk` to `buffer`, and validates and forwards the line or head if it is complete.
    fn consume_line(
        &mut self,
        hostname: &str,
        chunk: &[u8],
        forwarded: &mut Vec<u8>,
    ) -> Result<(), ValidationError> {
        self.buffer.extend(chunk);
        let (line, is_complete) = (self.buffer.as_slice(), chunk.ends_with(b"\n"));
        let next_state = match self.state {
            State::FirstLine if is_complete && is_request_line(line) => {
                self.state = State::Head;
                return Ok(());
            }
            // Java's HTTP client requests the upgrade by default.
            State::FirstLine
                if line == HTTP2_PREFACE && self.requires_hostname && !self.requests_upgrade =>
            {
                return Err(ValidationError::MissingHostname(MissingHostname::CleartextHttp2));
            }
            State::FirstLine if is_complete && self.requires_hostname && is_http_0_9(line) => {
                return Err(NO_HOST_HEADER);
            }
            State::FirstLine if is_complete => State::NotHttp,
            State::FirstLine if line.len() <= MAX_PREAMBLE_BYTES => {
                forwarded.extend(chunk);
                self.forwarded_length = line.len();
                return Ok(());
            }
            State::FirstLine
                if !get_request_target(line).starts_with(b"/") && !is_request_line(line) =>
            {
                State::NotHttp
            }
            _ if line.len() > MAX_PREAMBLE_BYTES => return Err(MALFORMED),
            _ if !is_complete => return Ok(()),
            State::Head if line.ends_with(b"\n\r\n") || line.ends_with(b"\n\n") => {
                self.check_head(hostname)?
            }
            State::Head => return Ok(()),
            // Servers differ on where any other line ends.
            _ if line.iter().position(|byte| *byte == b'\r') != line.len().checked_sub(2) => {
                return Err(MALFORMED);
            }
            State::ChunkSize if line[0].is_ascii_hexdigit() => match parse_chunk_size(line) {
                Ok(Status::Complete((_, 0))) => State::Trailers,
                Ok(Status::Complete((_, size))) => State::Chunk(size),
                _ => return Err(MALFORMED),
            },
            State::ChunkEnd if line == b"\r\n" => State::ChunkSize,
            State::Trailers if line == b"\r\n" => self.get_state_after_request(),
            State::Trailers if line.len() > 2 => State::Trailers,
            _ => return Err(MALFORMED),
        };
        forwarded.extend(&self.buffer[self.forwarded_length..]);
        self.enter_state(next_state);
        Ok(())
    }

    /// Validates the complete request head in `buffer`, and returns the state for what follows it.
    fn check_head(&mut self, hostname: &str) -> Result<State, ValidationError> {
        let mut headers = [EMPTY_HEADER; MAX_HEADERS];
        let mut request = Request::new(&mut headers);
        if request.parse(&self.buffer) != Ok(Status::Complete(self.buffer.len())) {
            return Err(MALFORMED);
        }
        let get_header_values = |header_name: &str| -> Vec<&[u8]> {
            let matching = request
                .headers
                .iter()
                .filter(|header| header.name.eq_ignore_ascii_case(header_name));
            matching.map(|header| header.value).collect()
        };
        if let Some(path) = request.path.filter(|path| !path.starts_with('/') && *path != "*") {
            let uri: Uri = path.parse().or(Err(MALFORMED))?;
            check_host(hostname, uri.authority().ok_or(MALFORMED)?.as_str().as_bytes())?;
        } else if self.requires_hostname && get_header_values("host").is_empty() {
            return Err(NO_HOST_HEADER);
        }
        get_header_values("host").into_iter().try_for_each(|host| check_host(hostname, host))?;
        self.requests_upgrade = !get_header_values("upgrade").is_empty();
        match (
            &get_header_values("transfer-encoding")[..],
            &get_header_values("content-length")[..],
        ) {
            ([], []) => Ok(self.get_state_after_request()),
            ([], [length]) if length.iter().all(u8::is_ascii_digit) => {
                String::from_utf8_lossy(length).parse().map(State::Body).or(Err(MALFORMED))
            }
            ([coding], [])
                if coding.eq_ignore_ascii_case(b"chunked") && request.version == Some(1) =>
            {
                Ok(State::ChunkSize)
            }
            _ => Err(MALFORMED),
        }
    }

    fn get_state_after_request(&self) -> State {
        if self.requests_upgrade { State::Method } else { State::Head }
    }

    fn enter_state(&mut self, state: State) {
        (self.state, self.buffer, self.forwarded_length) = (state, Vec::new(), 0);
    }
}

fn is_whitespace(byte: u8) -> bool {
    byte.is_ascii_whitespace()
}

fn split_fields(line: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    line.split(|byte| is_whitespace(*byte)).filter(|field| !field.is_empty())
}

fn get_request_target(line: &[u8]) -> &[u8] {
    split_fields(line).nth(1).unwrap_or_default()
}

/// Whether a server could parse `line`, which has no version, as a complete HTTP/0.9 request.
fn is_http_0_9(line: &[u8]) -> bool {
    let is_get =
        split_fields(line).next().is_some_and(|method| method.eq_ignore_ascii_case(b"GET"));
    is_get || get_request_target(line).starts_with(b"/")
}

/// Whether a lenient server could parse `line` as the start of an HTTP/1 request.
fn is_request_line(line: &[u8]) -> bool {
    let has_prefix = |field: &[u8], prefix: &[u8]| {
        field.get(..prefix.len()).is_some_and(|start| start.eq_ignore_ascii_case(prefix))
    };
    let has_version =
        split_fields(line).next_back().is_some_and(|field| has_prefix(field, b"HTTP/"));
    let has_host = has_prefix(get_request_target(line), b"http://")
        || has_prefix(get_request_target(line), b"https://");
    (has_version || has_host) && line != HTTP2_PREFACE
}
