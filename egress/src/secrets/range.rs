//! Range requests (RFC 9110, 14). A range could split a secret into fragments too short to match,
//! so egress requests a margin on each side, and removes it after masking.

use std::ops::Range;

use hyper::header::{
    CONTENT_LENGTH, CONTENT_RANGE, CONTENT_TYPE, HeaderName, HeaderValue, RANGE, TRANSFER_ENCODING,
};
use hyper::http::response::Parts;
use hyper::{HeaderMap, StatusCode};
use memchr::memmem;

/// Azure Storage's range header, which takes precedence over the standard one.
const AZURE_RANGE: HeaderName = HeaderName::from_static("x-ms-range");
/// Headers that request or contain a checksum of the widened range.
const CHECKSUM_HEADERS: [&str; 5] = [
    "x-ms-range-get-content-md5",
    "x-ms-range-get-content-crc64",
    "x-ms-content-crc64",
    "content-md5",
    "content-digest",
];

/// The single range that a client requested, and the margin that was added.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RequestedRange {
    span: Span,
    margin: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Span {
    From { first: u64, last: Option<u64> },
    Suffix(u64),
}

impl RequestedRange {
    /// Adds `margin` to a request's byte range. A list of ranges is removed, since a server may
    /// ignore it. Ranges in other units, such as an API's rows, split no value and are unchanged.
    pub fn widen_request(headers: &mut HeaderMap, margin: u64) -> Option<Self> {
        let mut names = [AZURE_RANGE, RANGE].into_iter();
        let name = names.find(|name| headers.get_all(name).iter().any(has_byte_unit))?;
        let requested = headers.remove(&name)?;
        headers.remove(RANGE);
        let (span, widened) = match split_bounds(requested.to_str().ok()?, "bytes=")? {
            ("", count) => {
                let count: u64 = count.parse().ok()?;
                (Span::Suffix(count), format!("bytes=-{}", count.checked_add(margin)?))
            }
            (first, last) => {
                let first: u64 = first.parse().ok()?;
                let last: Option<u64> = match last {
                    "" => None,
                    last => Some(last.parse().ok().filter(|last| *last >= first)?),
                };
                let end = last.and_then(|last| last.checked_add(margin)).map(|end| end.to_string());
                let start = first.saturating_sub(margin);
                (Span::From { first, last }, format!("bytes={start}-{}", end.unwrap_or_default()))
            }
        };
        headers.insert(name, widened.try_into().ok()?);
        drop_checksums(headers);
        Some(Self { span, margin })
    }

    /// Rewrites the `head` of a partial response for the client's original range, and returns the
    /// part of the body to forward. Returns `None` if the host omitted a margin, as it may if the
    /// request also specified a range in another way.
    pub fn narrow_response(self, head: &mut Parts) -> Option<Range<u64>> {
        let (sent, total) = head.headers.get(CONTENT_RANGE)?.to_str().ok()?.split_once('/')?;
        let (start, end) = split_bounds(sent, "bytes ")?;
        let (start, end) = (start.parse().ok()?, end.parse::<u64>().ok()?.checked_add(1)?);
        let (from, to) = match self.span {
            Span::From { first, last } => (first, last.map_or(end, |last| last.saturating_add(1))),
            Span::Suffix(count) => (end.saturating_sub(count), end),
        };
        let is_last = total.parse() == Ok(end);
        let (from, to) =
            (from.max(start), to.min(if is_last { end } else { end.saturating_sub(self.margin) }));
        if start > 0 && from - start < self.margin || from >= to && !is_last {
            return None;
        }
        let (content_range, output_range) = if from < to {
            (format!("bytes {from}-{}/{total}", to - 1), from - start..to - start)
        } else {
            head.status = StatusCode::RANGE_NOT_SATISFIABLE;
            head.extensions.clear();
            (format!("bytes */{total}"), 0..0)
        };
        head.headers.insert(CONTENT_RANGE, content_range.try_into().ok()?);
        head.headers
            .insert(CONTENT_LENGTH, HeaderValue::from(output_range.end - output_range.start));
        head.headers.remove(TRANSFER_ENCODING);
        drop_checksums(&mut head.headers);
        Some(output_range)
    }
}

pub fn drop_checksums(headers: &mut HeaderMap) {
    CHECKSUM_HEADERS.into_iter().for_each(|name| _ = headers.remove(name));
}

/// Whether a partial response is made of something other than bytes, such as rows or pages.
pub fn is_in_other_units(headers: &HeaderMap) -> bool {
    let has_parts = |content_type: &HeaderValue| {
        content_type.as_bytes().to_ascii_lowercase().starts_with(b"multipart/")
    };
    !headers.get_all(CONTENT_RANGE).iter().any(has_byte_unit)
        && !headers.get_all(CONTENT_TYPE).iter().any(has_parts)
}

fn has_byte_unit(range: &HeaderValue) -> bool {
    memmem::find(&range.as_bytes().to_ascii_lowercase(), b"bytes").is_some()
}

/// Returns the strings before and after the dash that follows `unit`.
fn split_bounds<'a>(input: &'a str, unit: &str) -> Option<(&'a str, &'a str)> {
    let (prefix, rest) = input.split_at_checked(unit.len())?;
    rest.trim().split_once('-').filter(|_| prefix.eq_ignore_ascii_case(unit))
}

#[cfg(test)]
mod tests {
    use hyper::Response;

    use super::*;

    fn widen_header(requested: &str) -> (Option<RequestedRange>, Option<HeaderValue>) {
        let mut headers = HeaderMap::from_iter([(RANGE, requested.try_into().unwrap())]);
        (RequestedRange::widen_request(&mut headers, 10), headers.remove(RANGE))
    }

    #[test]
    fn margin_is_requested_and_then_removed() {
        for (requested, widened, sent, expected, output_range) in [
            ("bytes=20-29", "bytes=10-39", "10-39", "20-29", 10..20),
            ("Bytes=3-3", "bytes=0-13", "0-13", "3-3", 3..4),
            ("bytes=95-200", "bytes=85-210", "85-99", "95-99", 10..15),
            ("bytes=50-", "bytes=40-", "40-99", "50-99", 10..60),
            ("bytes=-5", "bytes=-15", "85-99", "95-99", 10..15),
            ("bytes=-500", "bytes=-510", "0-99", "0-99", 0..100),
            ("bytes=100-", "bytes=90-", "90-99", "*", 0..0),
        ] {
            let (requested_range, header) = widen_header(requested);
            assert_eq!(header.unwrap(), widened);
            let response = Response::builder().header(CONTENT_RANGE, format!("bytes {sent}/100"));
            let mut head = response.status(206).body(()).unwrap().into_parts().0;
            assert_eq!(
                requested_range.unwrap().narrow_response(&mut head),
                Some(output_range.clone()),
                "{requested}"
            );
            assert_eq!(head.headers[CONTENT_RANGE], format!("bytes {expected}/100"));
            assert_eq!(head.status, if output_range.is_empty() { 416 } else { 206 });
        }
    }

    #[test]
    fn bytes_without_a_margin_are_not_forwarded() {
        for (requested, sent, output_range) in [
            ("bytes=20-", "10-59", Some(10..40)),
            ("bytes=20-", "15-99", None),
            ("bytes=0-", "0-4", None),
            ("bytes=0-", "40-44", None),
            ("bytes=-5", "40-59", None),
        ] {
            let response = Response::builder().header(CONTENT_RANGE, format!("bytes {sent}/100"));
            let mut head = response.body(()).unwrap().into_parts().0;
            assert_eq!(
                widen_header(requested).0.unwrap().narrow_response(&mut head),
                output_range,
                "{requested} {sent}"
            );
        }
    }

    #[test]
    fn multiple_byte_ranges_are_removed_and_other_units_are_forwarded() {
        for requested in ["bytes=0-1,5-6", "bytes=0-,5-", "bytes=-1,2-3", "bytes=9-1", "bytes=-"] {
            assert_eq!(widen_header(requested), (None, None), "{requested}");
        }
        assert_eq!(widen_header("items=0-9").1.unwrap(), "items=0-9");
    }
}
