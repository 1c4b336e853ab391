//! Proxies HTTP/2 to a secret's host. When the host sends GOAWAY, egress reconnects and the client
//! keeps its connection. A forwarded GOAWAY would arrive too late for the client's next request.

use std::error::Error;
use std::io;
use std::sync::Arc;

use h2::Reason;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::client::conn::http2::SendRequest;
use hyper::service::service_fn;
use hyper::{Request, Response, client, server};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::sync::Mutex;

use super::proxy::{Client, Proxy, Server};
use super::upstream::Upstream;
use crate::limits;

/// The flow-control window of a connection. A stream has a quarter of it.
const WIDE_WINDOW: u32 = 8 << 20;
const NARROW_WINDOW: u32 = 1 << 20;
const MAX_HEADER_BYTES: u32 = 128 << 10;
const SEND_BUFFER_BYTES: usize = 128 << 10;

struct Http2Proxy {
    proxy: Proxy,
    upstream: Upstream,
    window: u32,
    sender: Mutex<SendRequest<Incoming>>,
}

pub async fn serve_http2(
    proxy: Proxy,
    upstream: Upstream,
    client: Client,
    server: Server,
) -> io::Result<()> {
    let window_permit = proxy.sandbox.quotas.wide_windows.try_acquire(1);
    let window = if window_permit.is_some() { WIDE_WINDOW } else { NARROW_WINDOW };
    let sender = start_http2(server, window).await?.into();
    let http2_proxy = Arc::new(Http2Proxy { proxy, upstream, window, sender });
    let service = service_fn(move |mut request: Request<Incoming>| {
        let http2_proxy = http2_proxy.clone();
        async move {
            // A stream has its own buffers, and may keep a connection open after GOAWAY.
            let permit =
                http2_proxy.proxy.sandbox.reserve_connections(1).ok_or(Reason::REFUSED_STREAM)?;
            let reply = match http2_proxy.proxy.prepare_request(&mut request).await {
                Ok((masker, requested_range)) => http2_proxy.proxy.mask_response(
                    http2_proxy.send_request(request).await?,
                    masker,
                    requested_range,
                ),
                Err(reply) => *reply,
            };
            let keep_permit = move |frame| {
                let _ = &permit;
                frame
            };
            Ok::<_, h2::Error>(reply.map(|body| body.map_frame(keep_permit)))
        }
    });
    let connection = server::conn::http2::Builder::new(TokioExecutor::new())
        .max_concurrent_streams(limits::MAX_STREAMS)
        .max_header_list_size(MAX_HEADER_BYTES)
        .max_send_buf_size(SEND_BUFFER_BYTES)
        .auto_date_header(false)
        .serve_connection(TokioIo::new(client), service);
    connection.await.map_err(io::Error::other)
}

/// Performs the HTTP/2 handshake. The connection stays open while it has a sender or a stream.
async fn start_http2(server: Server, window: u32) -> io::Result<SendRequest<Incoming>> {
    let mut builder = client::conn::http2::Builder::new(TokioExecutor::new());
    builder
        .initial_stream_window_size(window / 4)
        .initial_connection_window_size(window)
        .max_header_list_size(MAX_HEADER_BYTES)
        .max_send_buf_size(SEND_BUFFER_BYTES);
    let (sender, connection) =
        builder.handshake(TokioIo::new(server)).await.map_err(io::Error::other)?;
    tokio::spawn(connection);
    Ok(sender)
}

impl Http2Proxy {
    /// Returns the response, or the error code with which to reset the client's stream.
    async fn send_request(
        &self,
        mut request: Request<Incoming>,
    ) -> Result<Response<Incoming>, Reason> {
        // A GOAWAY may be noticed only when the connection is next used.
        for _ in 0..3 {
            let mut sender = self.get_sender().await.or(Err(Reason::CONNECT_ERROR))?;
            match sender.try_send_request(request).await {
                Ok(response) => return Ok(response),
                Err(mut error) => {
                    request = error.take_message().ok_or(get_reset_reason(error.error()))?;
                }
            }
        }
        Err(Reason::REFUSED_STREAM)
    }

    /// Returns a sender, after reconnecting if the host has closed the connection.
    async fn get_sender(&self) -> io::Result<SendRequest<Incoming>> {
        let mut sender = self.sender.lock().await;
        if sender.is_closed() {
            *sender = start_http2(self.upstream.reconnect(&self.proxy.sandbox).await?, self.window)
                .await?;
        }
        Ok(sender.clone())
    }
}

/// Returns `REFUSED_STREAM`, on which a client retries, only if the host did not process the
/// request. The error's text is not forwarded, because the host controls it.
fn get_reset_reason(error: &hyper::Error) -> Reason {
    match error.source().and_then(|cause| cause.downcast_ref::<h2::Error>()) {
        Some(cause) if cause.is_go_away() && cause.reason() == Some(Reason::NO_ERROR) => {
            Reason::REFUSED_STREAM
        }
        cause => cause.and_then(h2::Error::reason).unwrap_or(Reason::INTERNAL_ERROR),
    }
}
