//! What a sandbox, or a host that it talks to, can send to egress.

#![no_main]

use ravelin_egress::dns::{DnsResponse, Query};
use ravelin_egress::host_validator::HostValidator;
use ravelin_egress::mask::Masker;
use ravelin_proto::egress::ConnectHeader;
use ravelin_proto::net::NetRule;

const SECRET: &[u8] = b"abab-ab";

/// Returns the complete lines that the host validator forwards, or `None` if it rejects the input.
/// The start of a first line is forwarded immediately, so the amount forwarded of an incomplete
/// line depends on `chunk_size`.
fn validate_host(bytes: &[u8], chunk_size: usize) -> Option<Vec<u8>> {
    let mut validator = HostValidator::new("a.test", bytes.len() % 2 == 0);
    let mut forwarded = Vec::new();
    let result =
        bytes.chunks(chunk_size).try_for_each(|chunk| validator.feed(chunk, &mut forwarded));
    assert!(bytes.starts_with(&forwarded));
    result.ok()?;
    if validator.has_buffered_bytes() {
        forwarded.truncate(
            forwarded.iter().rposition(|byte| *byte == b'\n').map_or(0, |index| index + 1),
        );
    } else {
        assert_eq!(forwarded, bytes);
    }
    Some(forwarded)
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let chunk_size = bytes.len() % 13 + 1;
    assert_eq!(validate_host(bytes, chunk_size), validate_host(bytes, usize::MAX));

    let mut masker = Masker::new([SECRET]);
    let mut masked: Vec<_> =
        bytes.chunks(chunk_size).flat_map(|chunk| masker.feed(chunk)).collect();
    masked.extend(masker.finish());
    assert_eq!((&masked, masked.len()), (&masker.mask_complete(bytes), bytes.len()));
    assert!(!masked.windows(SECRET.len()).any(|window| window == SECRET));
    assert!(!masked.windows(9).any(|window| window == b"abab%2Dab"));

    if let Some(query) = Query::parse(bytes) {
        assert!(
            query.encode_response(DnsResponse::Address([192, 0, 2, 1].into())).len()
                <= bytes.len() + 16
        );
    }
    if let Some(header) = bytes.first_chunk().and_then(|bytes| ConnectHeader::decode(*bytes)) {
        assert_eq!(ConnectHeader::decode(header.encode()), Some(header));
    }
    if let Ok(Ok(rule)) = str::from_utf8(bytes).map(str::parse::<NetRule>) {
        assert!(rule.covers(&rule));
        assert_eq!(rule.to_string().parse::<NetRule>().ok(), Some(rule));
    }
});
