//! One request to an endpoint, up to its first reply.

use std::io::ErrorKind;
use std::time::Instant;

use ravelin_proto::frame;
use ravelin_proto::limits::MAX_CALL_BYTES;
use ravelin_proto::message::{ClientMessage, Reply};

use crate::connection::{Connection, OutgoingFrame, Response, to_lost_error};
use crate::endpoint::Endpoint;
use crate::wait::Wait;
use crate::{Error, Result};

pub struct Exchange<'a> {
    pub endpoint: &'a Endpoint,
    message: Vec<u8>,
    /// The connection, and the number of bytes of `message` already sent on it.
    connection: Option<(Connection, usize)>,
    deadline: Option<Instant>,
}

impl<'a> Exchange<'a> {
    /// Sends `message` now, so that the helper wakes up while the other frames are built.
    pub fn begin(endpoint: &'a Endpoint, message: &ClientMessage) -> Result<Self> {
        let message = encode_frame("the call", message, MAX_CALL_BYTES)?;
        // A failure here recurs in `complete`, which handles it.
        let connection = endpoint.try_connect().ok().map(|connection| {
            let sent_bytes = frame::try_send(&connection, &message, &[]).unwrap_or(0);
            (connection, sent_bytes)
        });
        Ok(Self { endpoint, message, connection, deadline: None })
    }

    /// Makes [`complete`](Self::complete) fail if there is no reply by `deadline`.
    pub fn with_deadline(self, deadline: Option<Instant>) -> Self {
        Self { deadline, ..self }
    }

    /// Sends `remaining_frames` and waits for the first reply. Retries once, and only if the kernel
    /// reports that the helper did not read the whole request, as after a restart.
    pub async fn complete(
        mut self,
        remaining_frames: &[OutgoingFrame<'_>],
        wait: Wait<'_>,
    ) -> Result<(Connection, Response)> {
        let mut may_retry = true;
        loop {
            let (mut connection, sent_bytes) = match self.connection.take() {
                Some(existing) => existing,
                None => (self.endpoint.connect(wait, self.deadline).await?, 0),
            };
            connection.set_deadline(self.deadline);
            let frames = [&[(&self.message[sent_bytes..], &[][..])], remaining_frames].concat();
            let response = match connection.send(&frames, wait).await {
                Ok(()) => connection.receive_response(wait).await,
                // The helper stops reading when it rejects a request.
                Err(error) => connection.poll().ok().flatten().ok_or(error.into()),
            };
            match response {
                Ok((Reply::Refused(reason), _)) => return Err(Error::from_request_error(reason)),
                Ok(response) => return Ok((connection, response)),
                Err(ravelin_proto::error::ProtocolError::Io(cause))
                    if matches!(
                        cause.kind(),
                        ErrorKind::BrokenPipe | ErrorKind::ConnectionReset
                    ) =>
                {
                    // The idle connections were closed too.
                    self.endpoint.pool.clear();
                    if !std::mem::take(&mut may_retry) {
                        return Err(self
                            .endpoint
                            .build_unreachable_error(std::io::Error::from_raw_os_error(cause.0)));
                    }
                }
                Err(error) => return Err(to_lost_error(error)),
            }
        }
    }
}

/// Sends `message` as one frame, and returns the single reply.
pub async fn send_request(
    endpoint: &Endpoint,
    message: ClientMessage,
    deadline: Option<Instant>,
    wait: Wait<'_>,
) -> Result<Reply> {
    let (connection, (reply, _)) =
        Exchange::begin(endpoint, &message)?.with_deadline(deadline).complete(&[], wait).await?;
    connection.release();
    Ok(reply)
}

/// Encodes `message` as a frame. Fails if it is longer than `limit` bytes.
pub fn encode_frame(
    description: &str,
    message: &impl serde::Serialize,
    limit: usize,
) -> Result<Vec<u8>> {
    let bytes = frame::encode(message);
    match bytes.len() {
        length if length > limit => Err(Error::Invalid(format!(
            "{description} would take {length} bytes, and the limit is {limit}"
        ))),
        _ => Ok(bytes),
    }
}
