//! Which values `secret add` accepts. Values that are already sealed are not checked again.

use std::collections::BTreeSet;

use ravelin_proto::limits::MAX_SECRET_BYTES;
use zeroize::Zeroizing;

use crate::monitor::{AccessError, Monitor};

const MIN_BYTES: usize = 12;
const MIN_DISTINCT_CHARACTERS: usize = 5;
/// A value of only letters that is shorter than this is likely to be a word.
const MIN_ALPHABETIC_BYTES: usize = 16;
/// A value that is part of one of these is common, however long it is.
const COMMON_STRINGS: [&str; 7] = [
    "01234567890123456789012345678901234567890",
    "0123456789abcdefghijklmnopqrstuvwxyz0123456789",
    "password1234567890",
    "postgres:postgres",
    "application/json",
    "application/octet-stream",
    "application/x-www-form-urlencoded",
];
const MASKING_HINT: &str = "Egress masks the value wherever a response contains it, so this one \
                            would corrupt unrelated data: use a longer, random one";

/// No message repeats any of the value.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read the value from standard input: {0}")]
    Read(#[from] AccessError),
    #[error("the value is empty: give it on standard input")]
    Empty,
    #[error("the value is over the limit of {MAX_SECRET_BYTES} bytes")]
    TooLong,
    #[error("the value must be one line of printable ASCII, to go in an HTTP header")]
    NotPrintable,
    #[error("the value starts or ends with a space, which an HTTP header would lose")]
    OuterSpace,
    #[error("the value is too short to mask: the minimum is {MIN_BYTES} bytes. {MASKING_HINT}")]
    TooShort,
    #[error(
        "the value is too common to mask: it is a word, a well-known string, or has fewer than \
         {MIN_DISTINCT_CHARACTERS} distinct characters. {MASKING_HINT}"
    )]
    TooCommon,
}

/// Reads a value that can go in an HTTP header and be masked in responses.
pub fn read_value(monitor: &Monitor) -> Result<Vec<u8>, Error> {
    let bytes = Zeroizing::new(monitor.read_stdin(MAX_SECRET_BYTES + 8)?);
    let value = bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&bytes);
    let value = value.strip_suffix(b"\r\n").or(value.strip_suffix(b"\n")).unwrap_or(value);
    if value.is_empty() {
        Err(Error::Empty)
    } else if value.len() > MAX_SECRET_BYTES {
        Err(Error::TooLong)
    } else if !value.iter().all(|byte| (b' '..=b'~').contains(byte)) {
        Err(Error::NotPrintable)
    } else if value.trim_ascii() != value {
        Err(Error::OuterSpace)
    } else if value.len() < MIN_BYTES {
        Err(Error::TooShort)
    } else if is_common(value) {
        Err(Error::TooCommon)
    } else {
        Ok(value.to_vec())
    }
}

/// Whether `value` is likely to occur in ordinary data. Like masking, this ignores letter case.
fn is_common(value: &[u8]) -> bool {
    let lowercase = String::from_utf8_lossy(value).to_ascii_lowercase();
    BTreeSet::from_iter(lowercase.bytes()).len() < MIN_DISTINCT_CHARACTERS
        || (value.len() < MIN_ALPHABETIC_BYTES && value.iter().all(u8::is_ascii_alphabetic))
        || COMMON_STRINGS.iter().any(|common| common.contains(&lowercase))
}
