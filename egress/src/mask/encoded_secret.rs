//! One byte string to mask, with any escaping of its punctuation. Encoders differ in which bytes
//! they escape, so each byte is matched independently.

use std::ops::Range;
use std::sync::LazyLock;

use memchr::memmem::Finder;

/// The maximum length of an escape sequence for one byte.
const MAX_ESCAPE_BYTES: usize = 7;
const NAMED_ESCAPES: [(u8, &str); 6] = [
    (b' ', "+"),
    (b'&', "&amp;"),
    (b'<', "&lt;"),
    (b'>', "&gt;"),
    (b'"', "&quot;"),
    (b'\'', "&apos;"),
];

/// For each byte: itself and, unless it is alphanumeric, its escapes in JSON or a URL (single or
/// double), in a string literal and in HTML.
static BYTE_ENCODINGS: LazyLock<Vec<Vec<Vec<u8>>>> = LazyLock::new(|| {
    let list_encodings = |byte: u8| {
        if byte.is_ascii_alphanumeric() {
            return vec![vec![byte]];
        }
        let backslashed = (0..4).map(|slashes| [vec![b'\\'; slashes], vec![byte]].concat());
        let hex = [r"\u00", r"\\u00", r"\x", "%", "%25"].map(|start| format!("{start}{byte:02x}"));
        let html = [format!("&#{byte};"), format!("&#{byte:03};"), format!("&#x{byte:x};")];
        let named =
            NAMED_ESCAPES.iter().filter(|named| named.0 == byte).map(|named| named.1.into());
        backslashed
            .chain(hex.into_iter().chain(html).chain(named).map(String::into_bytes))
            .collect()
    };
    (0..=u8::MAX).map(list_encodings).collect()
});

pub struct EncodedSecret {
    pub bytes: Vec<u8>,
    /// The maximum length of a match. It depends only on the length of `bytes`.
    pub max_length: usize,
    /// A substring that no encoder changes, and its offset in `bytes`.
    anchor: (Finder<'static>, usize),
}

impl EncodedSecret {
    pub fn exact(bytes: &[u8]) -> Self {
        Self {
            bytes: bytes.into(),
            max_length: bytes.len(),
            anchor: (Finder::new(bytes).into_owned(), 0),
        }
    }

    pub fn escapable(bytes: &[u8]) -> Self {
        let runs = bytes.split(|byte| !byte.is_ascii_alphanumeric());
        let run = Finder::new(runs.max_by_key(|run| run.len()).unwrap_or_default());
        let anchor_offset = run.find(bytes).unwrap_or(0);
        Self {
            bytes: bytes.into(),
            max_length: bytes.len() * MAX_ESCAPE_BYTES,
            anchor: (run.into_owned(), anchor_offset),
        }
    }

    /// Calls `on_match` with the range of each match in `haystack`, including overlapping matches.
    pub fn find_matches(&self, haystack: &[u8], mut on_match: impl FnMut(Range<usize>)) {
        let (anchor, anchor_offset) = &self.anchor;
        let mut next_start = 0;
        while let Some(index) =
            haystack.get(next_start + anchor_offset..).and_then(|rest| anchor.find(rest))
        {
            let last_start = next_start + index;
            for start in next_start
                .max((last_start + anchor_offset).saturating_sub(anchor_offset * MAX_ESCAPE_BYTES))
                ..=last_start
            {
                if let Some(length) = self.match_prefix(&haystack[start..]) {
                    on_match(start..start + length);
                }
            }
            next_start = last_start + 1;
        }
    }

    /// Returns the length of the case-insensitive match at the start of `haystack`, if there is
    /// one.
    pub fn match_prefix(&self, haystack: &[u8]) -> Option<usize> {
        // One escape can be a prefix of another, so a partial match can end at several offsets.
        let mut ends = vec![0];
        let mut next_ends = Vec::new();
        for byte in &self.bytes {
            for end in ends.drain(..) {
                let matching = BYTE_ENCODINGS[usize::from(*byte)].iter().filter(|encoding| {
                    haystack[end..]
                        .get(..encoding.len())
                        .is_some_and(|candidate| candidate.eq_ignore_ascii_case(encoding))
                });
                next_ends.extend(matching.map(|encoding| end + encoding.len()));
            }
            next_ends.sort_unstable();
            next_ends.dedup();
            next_ends.first()?;
            std::mem::swap(&mut ends, &mut next_ends);
        }
        ends.pop()
    }
}
