use std::sync::Arc;

use ravelin_proto::egress::MalformedMessage;
use rustls::{ClientConfig, ClientConnection, RootCertStore};

use super::*;
use crate::crypto::create_crypto_provider;

/// Returns the forwarded bytes, and asserts that they do not depend on the chunk size.
fn validate(bytes: &[u8]) -> Result<Vec<u8>, ValidationError> {
    validate_with(false, bytes)
}

fn validate_with(is_public_web: bool, bytes: &[u8]) -> Result<Vec<u8>, ValidationError> {
    let validate_in_chunks = |chunk_size: usize| {
        let (mut validator, mut forwarded) =
            (HostValidator::new("a.test", is_public_web), Vec::new());
        let result =
            bytes.chunks(chunk_size).try_for_each(|chunk| validator.feed(chunk, &mut forwarded));
        assert!(bytes.starts_with(&forwarded));
        result.map(|()| forwarded)
    };
    let expected = validate_in_chunks(bytes.len());
    for chunk_size in [1, 2, 3, 7, 64] {
        assert_eq!(validate_in_chunks(chunk_size), expected, "in pieces of {chunk_size}");
    }
    expected
}

fn build_other_host_error(host: &str) -> Result<Vec<u8>, ValidationError> {
    Err(ValidationError::OtherHost(host.into()))
}

/// Returns a real ClientHello, in records of `chunk_size` bytes.
fn build_client_hello(hostname: &'static str, chunk_size: usize) -> Vec<u8> {
    let config = ClientConfig::builder_with_provider(create_crypto_provider())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(RootCertStore::empty())
        .with_no_client_auth();
    let mut bytes = Vec::new();
    let mut client = ClientConnection::new(Arc::new(config), hostname.try_into().unwrap()).unwrap();
    client.write_tls(&mut bytes).unwrap();
    let record =
        |fragment: &[u8]| [&bytes[..3], &(fragment.len() as u16).to_be_bytes(), fragment].concat();
    bytes[5..].chunks(chunk_size).flat_map(record).collect()
}

#[test]
fn server_name_is_checked_for_every_record_size() {
    for chunk_size in [4, 5, 50, 4096] {
        let valid =
            [build_client_hello("A.test", chunk_size), b"\x14\x03\x03\0\x01\x01".into()].concat();
        assert_eq!(validate(&valid), Ok(valid));
        assert_eq!(
            validate(&build_client_hello("b.test", chunk_size)),
            build_other_host_error("b.test")
        );
    }
    assert!(validate(&build_client_hello("b.test", 1)).is_err());
}

#[test]
fn missing_hostname_is_rejected_only_on_the_public_web() {
    let http2 = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".to_vec();
    let upgraded = [b"GET / HTTP/1.1\r\nHost: a.test\r\nUpgrade: h2c\r\n\r\n", &http2[..]].concat();
    let without_host = [
        "GET / HTTP/1.0\r\n\r\n",
        "OPTIONS * HTTP/1.1\r\n\r\n",
        "GET /\r\n",
        "GET / HTTP/1.1\r\nHost: a.test\r\n\r\nGET / HTTP/1.1\r\n\r\n",
    ];
    for input in [build_client_hello("192.0.2.1", 4096), http2]
        .into_iter()
        .chain(without_host.map(Vec::from))
    {
        assert!(matches!(validate_with(true, &input), Err(ValidationError::MissingHostname(_))));
        assert_eq!(validate(&input), Ok(input));
    }
    for input in [build_client_hello("a.test", 4096), upgraded, b"SSH-2.0-OpenSSH_9.2\r\n".into()] {
        assert_eq!(validate_with(true, &input), Ok(input));
    }
}

#[test]
fn incomplete_client_hello_is_not_forwarded() {
    let bytes = build_client_hello("a.test", 50);
    assert_eq!(validate(&bytes[..bytes.len() - 1]), Ok(Vec::new()));
}

#[test]
fn client_hello_after_an_alert_or_with_an_unusual_version_is_checked() {
    let mut bytes = build_client_hello("b.test", 4096);
    for alert in [b"\x15\x03\x01\0\x02\x01\x5a", b"\x15\0\0\0\x02\x01\x5a"] {
        assert!(validate(&[alert, &bytes[..]].concat()).is_err());
    }
    bytes[1] = 0;
    assert!(validate(&bytes).is_err());
}

#[test]
fn every_request_on_a_connection_is_checked() {
    let other_request = "GET / HTTP/1.1\r\nHost: b.test\r\n\r\n";
    for first in [
        "GET / HTTP/1.1\r\nhOst: A.test.:80\r\n\r\n".into(),
        "\r\nGET http://a.test/ HTTP/1.0\n\n".into(),
        "GET / HTTP/1.1\r\nUpgrade: websocket\r\n\r\n".into(),
        "PUT / HTTP/1.1\r\nContent-Length: 0\r\n\r\n".into(),
        format!("PUT / HTTP/1.1\r\nContent-Length: 32\r\n\r\n{other_request}"),
        format!(
            "PUT / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n20\r\n{other_request}\r\n0\r\nA: b\r\n\r\n"
        ),
    ] {
        assert_eq!(validate(first.repeat(2).as_bytes()), Ok(first.repeat(2).into()));
        assert_eq!(validate((first + other_request).as_bytes()), build_other_host_error("b.test"));
    }
}

#[test]
fn other_host_is_rejected_in_the_target_and_in_any_host_header() {
    for request in [
        "GET http://b.test/ HTTP/1.1\r\nHost: a.test\r\n\r\n",
        "CONNECT b.test:443 HTTP/1.1\r\nHost: a.test\r\n\r\n",
        "GET / HTTP/1.1\r\nHost: a.test\r\nHost: b.test\r\n\r\n",
    ] {
        assert_eq!(validate(request.as_bytes()), build_other_host_error("b.test"));
    }
    assert_eq!(
        validate(b"GET / HTTP/1.1\r\nHost: a.test:1@b\r\n\r\n"),
        build_other_host_error("a.test:1@b")
    );
}

#[test]
fn ambiguous_request_is_rejected() {
    let chunked = "PUT / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n";
    for request in [
        "GET\t/ http/1.1\r\nHost: b.test\r\n\r\n".into(),
        "GET http://b.test/\r\n\r\n".into(),
        "GET / HTTP/1.1\r\nHost : b.test\r\n\r\n".into(),
        "GET / HTTP/1.1\r\nHost: a.test\r\n .b.test\r\n\r\n".into(),
        "PUT / HTTP/1.1\r\nContent-Length: 1\r\nContent-Length: 9\r\n\r\n".into(),
        format!("{chunked}Content-Length: 3\r\n\r\n"),
        format!("{chunked}\r\n1;\na\r\n"),
        format!("{chunked}\r\n1\r\nab\r\n"),
        format!("{chunked}\r\n0\r\n\n"),
        format!("GET /{} HTTP/1.1\r\n\r\n", "a".repeat(200_000)),
    ] {
        assert_eq!(
            validate(request.as_bytes()),
            Err(ValidationError::Malformed(MalformedMessage::HttpRequest))
        );
    }
}

#[test]
fn database_message_of_any_length_is_forwarded() {
    for length in 36..4200_u32 {
        let request_ids = [0, 1, 2, 0x107, 0x6b8b_4567];
        let mongodb = request_ids.map(|id| [length, id, 0, 2004].map(u32::to_le_bytes).concat());
        let mysql = [length | 1 << 24, 0x19ff_a685, 1 << 24, 45, 0, 0, 0, 0];
        for message in mongodb.into_iter().chain([mysql.map(u32::to_le_bytes).concat()]) {
            assert_eq!(validate(&message), Ok(message), "length {length}");
        }
    }
}

#[test]
fn client_hello_is_not_mistaken_for_a_mongodb_message() {
    let disguised = b"\x16\x03\0\0\xff\x01\0\x01\0\0\0\0\xd4\x07\0\0";
    assert_eq!(validate(disguised), Ok(Vec::new()));
}

#[test]
fn other_protocols_are_forwarded_immediately() {
    let long = [b"SET key ", &[b'a'; 200_000][..]].concat();
    for bytes in [
        &b"SSH-2.0-OpenSSH_9.2 Debian\r\n"[..],
        b"ping",
        b"GET key\r\n",
        b"\0\0\0\x08\x04\xd2\x16\x2f",
        b"\x16\x01\0\0\x07\0\0\0",
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
        b"GET / HTTP/1.1\r\nUpgrade: websocket\r\n\r\n\x81\x80mask",
        &long,
        &long[8..],
    ] {
        assert_eq!(validate(bytes).as_deref(), Ok(bytes));
    }
}
