//! Masks every secret in a response's headers, body and trailers.

use std::error::Error;
use std::io::{self, Write};
use std::mem::take;
use std::ops::Range;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use flate2::write::{MultiGzDecoder, ZlibDecoder};
use hyper::body::{Body, Frame, Incoming};
use hyper::ext::ReasonPhrase;
use hyper::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, TRANSFER_ENCODING};
use hyper::{HeaderMap, Response, StatusCode, Version};
use ravelin_proto::egress::UnmaskableResponse;

use super::range::{RequestedRange, drop_checksums, is_in_other_units};
use crate::mask::Masker;

/// Deflate expands at most about 1,000 times, so this much input gives about 1 MiB at worst.
const INFLATE_CHUNK_BYTES: usize = 1024;

pub struct MaskedBody {
    source: Incoming,
    masker: Masker,
    decoder: Option<Decoder>,
    /// Compressed bytes that have been received and not decoded yet.
    encoded: Bytes,
    messages: Option<GrpcMessages>,
    /// The part of the remaining body that the client requested.
    output_range: Range<u64>,
    /// Whether the host sent margins around that part.
    has_margins: bool,
    /// Whether the body ends when the connection closes.
    is_close_delimited: bool,
    /// Set at the body's end, to its trailers if it has any.
    final_trailers: Option<Option<HeaderMap>>,
}

/// Masks the head of `response` and wraps its body. `requested_range` is the client's range, if the
/// request was widened.
pub fn mask_response(
    response: Response<Incoming>,
    masker: Masker,
    requested_range: Option<RequestedRange>,
) -> Result<Response<MaskedBody>, UnmaskableResponse> {
    let (mut head, source) = response.into_parts();
    let headers = &mut head.headers;
    let is_close_delimited = head.version < Version::HTTP_2
        && !headers.contains_key(CONTENT_LENGTH)
        && !headers.contains_key(TRANSFER_ENCODING);
    let mut decoder = None;
    if !source.is_end_stream() {
        for name in [CONTENT_ENCODING.as_str(), TRANSFER_ENCODING.as_str(), "grpc-encoding"] {
            for coding in headers.get_all(name) {
                let is_decodable = name == CONTENT_ENCODING && decoder.is_none();
                match &coding.as_bytes().to_ascii_lowercase()[..] {
                    b"" | b"identity" | b"chunked" => {}
                    b"gzip" | b"x-gzip" if is_decodable => {
                        decoder = Some(Decoder::Gzip(MultiGzDecoder::new(Vec::new())));
                    }
                    b"deflate" if is_decodable => {
                        decoder = Some(Decoder::Zlib(ZlibDecoder::new(Vec::new())));
                    }
                    _ => return Err(UnmaskableResponse::Compressed),
                }
            }
        }
    }
    if decoder.is_some() {
        headers.remove(CONTENT_ENCODING);
        headers.remove(CONTENT_LENGTH);
    }
    let is_grpc = headers.get(CONTENT_TYPE).is_some_and(|content_type| {
        head.version == Version::HTTP_2 && content_type.as_bytes().starts_with(b"application/grpc")
    });
    mask_headers(headers, &masker);
    if let Some(reason) = head.extensions.remove::<ReasonPhrase>()
        && let Ok(reason) = ReasonPhrase::try_from(masker.mask_complete(reason.as_bytes()))
    {
        head.extensions.insert(reason);
    }
    let has_margins = requested_range.is_some() && head.status == StatusCode::PARTIAL_CONTENT;
    let output_range = match requested_range {
        _ if head.status != StatusCode::PARTIAL_CONTENT => 0..u64::MAX,
        Some(_) if decoder.is_some() => return Err(UnmaskableResponse::Compressed),
        Some(requested_range) => {
            requested_range.narrow_response(&mut head).ok_or(UnmaskableResponse::PartialContent)?
        }
        None if is_in_other_units(&head.headers) => 0..u64::MAX,
        None => return Err(UnmaskableResponse::PartialContent),
    };
    let messages = is_grpc.then(GrpcMessages::default);
    let encoded = Bytes::new();
    let final_trailers = source.is_end_stream().then_some(None);
    let body = MaskedBody {
        source,
        masker,
        decoder,
        encoded,
        messages,
        output_range,
        has_margins,
        is_close_delimited,
        final_trailers,
    };
    Ok(Response::from_parts(head, body))
}

fn mask_headers(headers: &mut HeaderMap, masker: &Masker) {
    for (name, value) in &take(headers) {
        if masker.contains_secret(name.as_ref()) {
            masker.report_maskings(1);
        } else if let Ok(value) = masker.mask_complete(value.as_bytes()).try_into() {
            headers.append(name, value);
        }
    }
}

impl MaskedBody {
    /// Returns the next masked bytes, which may be empty.
    fn poll_masked_bytes(&mut self, context: &mut Context) -> Poll<io::Result<Vec<u8>>> {
        if let Some(decoder) = self.decoder.as_mut().filter(|_| !self.encoded.is_empty()) {
            let chunk = self.encoded.split_to(self.encoded.len().min(INFLATE_CHUNK_BYTES));
            return Poll::Ready(Ok(self.masker.feed(&decoder.feed(&chunk)?)));
        }
        let trailers = match ready!(Pin::new(&mut self.source).poll_frame(context)) {
            Some(Ok(frame)) => match frame.into_data() {
                Ok(data) => return Poll::Ready(Ok(self.consume_data(data))),
                Err(frame) => frame.into_trailers().ok(),
            },
            // Many servers close without a TLS close_notify alert.
            Some(Err(error)) if self.is_close_delimited && is_unexpected_eof(&error) => None,
            Some(Err(error)) => return Poll::Ready(Err(io::Error::other(error))),
            None => None,
        };
        let last = self.decoder.take().map(Decoder::finish).transpose()?.unwrap_or_default();
        self.final_trailers = Some(trailers);
        Poll::Ready(Ok([self.masker.feed(&last), self.masker.finish()].concat()))
    }

    fn consume_data(&mut self, data: Bytes) -> Vec<u8> {
        if self.decoder.is_some() {
            self.encoded = data;
            return Vec::new();
        }
        let mut masked = self.masker.feed(&data);
        if self.messages.as_mut().is_some_and(|messages| messages.consume(data)) {
            masked.extend(self.masker.finish());
        }
        masked
    }
}

impl Body for MaskedBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let body = self.get_mut();
        loop {
            if let Some(trailers) = &mut body.final_trailers {
                return Poll::Ready(trailers.take().map(|mut trailers| {
                    mask_headers(&mut trailers, &body.masker);
                    if body.has_margins {
                        drop_checksums(&mut trailers);
                    }
                    Ok(Frame::trailers(trailers))
                }));
            }
            let masked = ready!(body.poll_masked_bytes(context))?;
            let length = masked.len() as u64;
            let Range { start, end } = body.output_range.clone();
            body.output_range = start.saturating_sub(length)..end.saturating_sub(length);
            let output_range = start.min(length) as usize..end.min(length) as usize;
            if !output_range.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(Bytes::from(masked).slice(output_range)))));
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        matches!(self.final_trailers, Some(None))
    }
}

fn is_unexpected_eof(error: &hyper::Error) -> bool {
    let cause = error.source().and_then(|cause| cause.downcast_ref::<io::Error>());
    cause.is_some_and(|cause| cause.kind() == io::ErrorKind::UnexpectedEof)
}

enum Decoder {
    Gzip(MultiGzDecoder<Vec<u8>>),
    Zlib(ZlibDecoder<Vec<u8>>),
}

impl Decoder {
    fn feed(&mut self, bytes: &[u8]) -> io::Result<Vec<u8>> {
        let push = |into: &mut dyn Write| into.write_all(bytes).and_then(|()| into.flush());
        match self {
            Self::Gzip(decoder) => push(decoder).map(|()| take(decoder.get_mut())),
            Self::Zlib(decoder) => push(decoder).map(|()| take(decoder.get_mut())),
        }
    }

    fn finish(self) -> io::Result<Vec<u8>> {
        match self {
            Self::Gzip(decoder) => decoder.finish(),
            Self::Zlib(decoder) => decoder.finish(),
        }
    }
}

/// Tracks gRPC's length prefixes, so that the end of a message is not buffered until the next.
#[derive(Default)]
struct GrpcMessages {
    prefix: Vec<u8>,
    remaining: usize,
}

impl GrpcMessages {
    /// Consumes `data`, and returns whether a message ends where `data` does.
    fn consume(&mut self, mut data: Bytes) -> bool {
        while !data.is_empty() {
            let skipped = self.remaining.min(data.len());
            data.advance(skipped);
            self.remaining -= skipped;
            self.prefix.extend(data.try_get_u8().ok());
            if let Ok([_, length @ ..]) = <[u8; 5]>::try_from(&self.prefix[..]) {
                self.remaining = u32::from_be_bytes(length) as usize;
                self.prefix.clear();
            }
        }
        self.remaining == 0 && self.prefix.is_empty()
    }
}
