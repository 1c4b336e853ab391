//! Parses DNS queries and encodes their responses (RFC 1035).

use std::net::Ipv4Addr;

use ravelin_proto::net::normalize_hostname;

use crate::limits::LOOKUP_TTL;

const HEADER_BYTES: usize = 12;
const CLASS_IN: [u8; 2] = [0, 1];
/// The type of a query for an IPv4 address.
pub const TYPE_A: u16 = 1;
/// The type of a query for an address's name.
pub const TYPE_PTR: u16 = 12;

/// One question. The packet is never forwarded: only a granted hostname goes to the host's
/// resolver.
#[derive(Debug)]
pub struct Query {
    /// The queried hostname, or the escaped name if it is not a valid hostname.
    pub hostname: Result<String, String>,
    pub record_type: u16,
    /// The header and the question, as received.
    question: Vec<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DnsResponse {
    Address(Ipv4Addr),
    /// The name has no record of that type.
    NoData,
    NameError,
    ServerFailure,
}

impl Query {
    /// Returns `None` unless `packet` is a standard query with one question.
    pub fn parse(packet: &[u8]) -> Option<Self> {
        let (&[_, _, flags, _, 0, 1, ..], mut rest) = packet.split_first_chunk::<HEADER_BYTES>()?
        else {
            return None;
        };
        if flags & 0xf8 != 0 {
            return None;
        }
        let mut labels = Vec::new();
        while let (&length @ 1..=63, remainder) = rest.split_first()? {
            let (label, remainder) = remainder.split_at_checked(length.into())?;
            labels.push(label.escape_ascii().to_string().replace('.', "\\."));
            rest = remainder;
        }
        let &[0, high, low, 0, 1] = rest.first_chunk()? else { return None };
        let dotted_name = labels.join(".");
        let end = packet.len() - rest.len() + 5;
        (end <= HEADER_BYTES + 255 + 4).then(|| Self {
            hostname: normalize_hostname(&dotted_name).ok_or(dotted_name),
            record_type: u16::from_be_bytes([high, low]),
            question: packet[..end].to_vec(),
        })
    }

    /// Returns the packet for `response` to this query.
    pub fn encode_response(&self, response: DnsResponse) -> Vec<u8> {
        const AUTHORITATIVE_RESPONSE: u8 = 0x84;
        const RECURSION_AVAILABLE: u8 = 0x80;
        let mut packet = self.question.clone();
        packet[2] = AUTHORITATIVE_RESPONSE | packet[2] & 1;
        packet[3] = RECURSION_AVAILABLE
            | match response {
                DnsResponse::Address(_) | DnsResponse::NoData => 0,
                DnsResponse::ServerFailure => 2,
                DnsResponse::NameError => 3,
            };
        packet[6..HEADER_BYTES].fill(0);
        if let DnsResponse::Address(address) = response {
            packet[7] = 1;
            let name_pointer = [0xc0, HEADER_BYTES as u8];
            let ttl = (LOOKUP_TTL.as_secs() as u32).to_be_bytes();
            let record = [&name_pointer[..], &TYPE_A.to_be_bytes(), &CLASS_IN, &ttl, &[0, 4]];
            packet.extend(record.concat().into_iter().chain(address.octets()));
        }
        packet
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_packet(hostname: &[u8]) -> Vec<u8> {
        [b"id\x01\0\0\x01\0\0\0\0\0\x01", hostname, b"\0\0\x01\0\x01", b"an option"].concat()
    }

    #[test]
    fn response_repeats_the_question_and_omits_additional_records() {
        let query = Query::parse(&build_packet(b"\x01A\x02bc")).unwrap();
        assert_eq!((query.hostname.as_deref(), query.record_type), (Ok("a.bc"), TYPE_A));
        assert_eq!(
            query.encode_response(DnsResponse::Address([1, 2, 3, 4].into())),
            b"id\x85\x80\0\x01\0\x01\0\0\0\0\x01A\x02bc\0\0\x01\0\x01\
              \xc0\x0c\0\x01\0\x01\0\0\0\x1e\0\x04\x01\x02\x03\x04"
        );
    }

    #[test]
    fn dot_and_control_bytes_in_a_label_are_escaped() {
        assert_eq!(Query::parse(&build_packet(b"\x03a.b")).unwrap().hostname, Err("a\\.b".into()));
        assert_eq!(
            Query::parse(&build_packet(b"\x02\x1b\0")).unwrap().hostname,
            Err("\\x1b\\x00".into())
        );
    }

    #[test]
    fn compressed_overlong_and_truncated_queries_are_rejected() {
        assert!(Query::parse(&build_packet(b"\xc0\x0c")).is_none());
        assert!(Query::parse(&build_packet(&b"\x01a".repeat(128))).is_none());
        assert!((0..19).all(|end| Query::parse(&build_packet(b"\x01a")[..end]).is_none()));
    }
}
