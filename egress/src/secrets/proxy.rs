//! Proxies HTTP between a client in the sandbox and a secret's host. Redirects are not followed
//! here: the client follows them, and has only the placeholder.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::header::{ACCEPT_ENCODING, HOST, HeaderValue, SEC_WEBSOCKET_EXTENSIONS, UPGRADE};
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode, client, server, upgrade};
use hyper_util::rt::TokioIo;
use ravelin_proto::denial::Operation;
use ravelin_proto::egress::NetworkCause;
use ravelin_proto::error::SecretError;
use tokio::net::TcpStream;
use tokio::sync::Mutex;
use tokio::task::JoinSet;

use super::body::{self, MaskedBody};
use super::range::RequestedRange;
use super::secret::Secret;
use super::store::{Store, get_value};
use super::websocket;
use crate::context::SandboxContext;
use crate::denials::truncate;
use crate::host_validator::{NO_HOST_HEADER, check_host};
use crate::mask::Masker;

pub type Client = tokio_rustls::server::TlsStream<TcpStream>;
pub type Server = tokio_rustls::client::TlsStream<TcpStream>;
pub type ProxyResponse = Response<Either<MaskedBody, Full<Bytes>>>;

pub struct Proxy {
    pub sandbox: Arc<SandboxContext>,
    pub host: String,
    pub secrets: Vec<Arc<Secret>>,
    pub store: Arc<Store>,
}

impl Proxy {
    pub async fn serve_http1(self, client: Client, server: Server) -> hyper::Result<()> {
        let (sender, upstream) = client::conn::http1::Builder::new()
            .preserve_header_case(true)
            .max_headers(256)
            .handshake(TokioIo::new(server))
            .await?;
        let mut upstream = JoinSet::from_iter([upstream.with_upgrades()]);
        let sender = Mutex::new(sender);
        let is_upgrading = AtomicBool::new(false);
        let upgraded = Mutex::new(None);
        let service = service_fn(|mut request: Request<Incoming>| async {
            let (masker, requested_range) = match self.prepare_request(&mut request).await {
                Ok(prepared) => prepared,
                Err(reply) => return Ok::<_, hyper::Error>(*reply),
            };
            let client_upgrade =
                request.headers().contains_key(UPGRADE).then(|| upgrade::on(&mut request));
            is_upgrading.store(client_upgrade.is_some(), Ordering::Relaxed);
            let mut sender = sender.lock().await;
            sender.ready().await?;
            let mut response = sender.send_request(request).await?;
            if response.status() == StatusCode::SWITCHING_PROTOCOLS {
                let Some(client_upgrade) = client_upgrade else {
                    return Ok(build_error_response(
                        StatusCode::BAD_GATEWAY,
                        "the host switched protocols without an upgrade request",
                    ));
                };
                *upgraded.lock().await =
                    Some((client_upgrade, upgrade::on(&mut response), masker.clone()));
            }
            Ok(self.mask_response(response, masker, requested_range))
        });
        let connection = server::conn::http1::Builder::new()
            .preserve_header_case(true)
            .max_headers(256)
            .auto_date_header(false)
            .serve_connection(TokioIo::new(client), service);
        let mut connection = pin!(connection.with_upgrades());
        tokio::select! {
            served = &mut connection => served?,
            _ = upstream.join_next() => {
                // An upgrade ends HTTP upstream too, but the client must not be told to close.
                if !is_upgrading.load(Ordering::Relaxed) {
                    connection.as_mut().graceful_shutdown();
                }
                connection.await?;
            }
        }
        if let Some((client_upgrade, server_upgrade, masker)) = upgraded.lock().await.take() {
            websocket::relay_messages(
                TokioIo::new(client_upgrade.await?),
                TokioIo::new(server_upgrade.await?),
                masker,
            )
            .await;
        }
        Ok(())
    }

    /// Validates `request` and injects the secrets. Returns the arguments for `mask_response`, or
    /// the response that rejects the request.
    pub async fn prepare_request(
        &self,
        request: &mut Request<Incoming>,
    ) -> Result<(Masker, Option<RequestedRange>), Box<ProxyResponse>> {
        let snapshot = self.store.get_values().await;
        let authority = request.uri().authority().map(|authority| authority.as_str().as_bytes());
        let hosts = request.headers().get_all(HOST).iter().map(HeaderValue::as_bytes);
        if let Some(error) =
            hosts.chain(authority).find_map(|host| check_host(&self.host, host).err())
        {
            self.sandbox.denials.add_validation_error(&self.host, &error);
            return Err(build_error_response(
                StatusCode::FORBIDDEN,
                "the request is for another host",
            )
            .into());
        }
        if authority.is_none() && !request.headers().contains_key(HOST) {
            self.sandbox.denials.add_validation_error(&self.host, &NO_HOST_HEADER);
            return Err(build_error_response(
                StatusCode::FORBIDDEN,
                "the request has no Host header",
            )
            .into());
        }
        if request.method() == Method::CONNECT {
            return Err(build_error_response(
                StatusCode::FORBIDDEN,
                "CONNECT is not allowed to a secret's host",
            )
            .into());
        }
        // With an unsafe method, a range specifies where to write.
        let is_safe_method = request.method().is_safe();
        // Request no protocol or encoding that would hide a secret from the masker.
        let headers = request.headers_mut();
        if headers
            .get_all(UPGRADE)
            .iter()
            .any(|protocol| !protocol.as_bytes().eq_ignore_ascii_case(b"websocket"))
        {
            headers.remove(UPGRADE);
        }
        headers.remove(SEC_WEBSOCKET_EXTENSIONS);
        headers.remove("grpc-accept-encoding");
        headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        let denials = self.sandbox.denials.clone();
        let report_maskings = move |count| denials.reports.add_maskings(denials.command_id, count);
        let mut masker = self.store.masker.clone().with_observer(report_maskings);
        for secret in &self.secrets {
            match get_value(&snapshot, &secret.name) {
                Ok(value) => secret.inject(value, headers, &mut masker),
                Err(mut error) if headers.contains_key(&secret.header) => {
                    if let SecretError::Vault(cause) = &mut error {
                        cause.description = truncate(&cause.description);
                    }
                    let cause = NetworkCause::SecretUnavailable { host: self.host.clone(), error };
                    self.sandbox.denials.add(Operation::Inject, &secret.name, cause);
                }
                Err(_) => {}
            }
        }
        let requested_range = is_safe_method
            .then(|| RequestedRange::widen_request(headers, masker.get_max_match_length() as u64))
            .flatten();
        Ok((masker, requested_range))
    }

    /// Masks `response`, or replaces it with an error response if it cannot be masked.
    pub fn mask_response(
        &self,
        response: Response<Incoming>,
        masker: Masker,
        requested_range: Option<RequestedRange>,
    ) -> ProxyResponse {
        let masked = body::mask_response(response, masker, requested_range);
        masked.map(|masked| masked.map(Either::Left)).unwrap_or_else(|error| {
            self.sandbox.denials.add(
                Operation::Read,
                &self.host,
                NetworkCause::UnmaskableResponse(error),
            );
            build_error_response(StatusCode::BAD_GATEWAY, &error.to_string())
        })
    }
}

fn build_error_response(status: StatusCode, message: &str) -> ProxyResponse {
    let mut reply = Response::new(Either::Right(format!("ravelin: {message}\n").into()));
    *reply.status_mut() = status;
    reply
}
