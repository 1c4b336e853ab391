//! Overwrites secrets in a stream with as many asterisks.

mod encoded_secret;

use std::collections::VecDeque;
use std::sync::{Arc, RwLock, RwLockReadGuard};

use base64::Engine;
use base64::engine::general_purpose::{STANDARD_NO_PAD, URL_SAFE_NO_PAD};

use self::encoded_secret::EncodedSecret;
use crate::limits;

/// A shorter base64 string would match ordinary text.
const MIN_BASE64_LENGTH: usize = 6;

/// Masks one stream. Clone it for each.
#[derive(Clone)]
pub struct Masker {
    /// Shared with every clone, so that an open stream also masks a value that is set later.
    values: Arc<RwLock<Values>>,
    /// Base64 strings that only this stream masks.
    extra_encodings: Vec<Arc<EncodedSecret>>,
    /// The trailing bytes that have not been returned yet: unmasked, and masked.
    buffered: (Vec<u8>, Vec<u8>),
    observer: Option<Arc<dyn Fn(u64) + Send + Sync>>,
}

struct Values {
    /// Each value and its encodings. Retired values come first, oldest first.
    entries: VecDeque<(Vec<u8>, Vec<EncodedSecret>)>,
    /// The bytes that can occur in a match.
    alphabet: [bool; 256],
}

impl Masker {
    /// Masks each of `values`: verbatim, in hex and in base64, each with any escaping.
    pub fn new<'a>(values: impl IntoIterator<Item = &'a [u8]>) -> Self {
        let is_common = |byte: u8| byte.is_ascii_alphanumeric() || br"-._~+/=%\&#;".contains(&byte);
        let alphabet = std::array::from_fn(|byte| is_common(byte as u8));
        let masker = Self {
            values: Arc::new(RwLock::new(Values { entries: VecDeque::new(), alphabet })),
            extra_encodings: Vec::new(),
            buffered: Default::default(),
            observer: None,
        };
        masker.set_values(values);
        masker
    }

    /// Makes every clone mask `current`. Up to `limits::MAX_RETIRED_VALUES` earlier values stay masked.
    pub fn set_values<'a>(&self, current: impl IntoIterator<Item = &'a [u8]>) {
        let mut values = self.values.write().expect("the lock is not poisoned");
        let mut capacity = limits::MAX_RETIRED_VALUES;
        for value in current.into_iter().filter(|value| !value.is_empty()) {
            value.iter().for_each(|byte| values.alphabet[usize::from(*byte)] = true);
            values.entries.retain(|(known, _)| known != value);
            values.entries.push_back((value.into(), list_encodings(value)));
            capacity += 1;
        }
        let excess = values.entries.len().saturating_sub(capacity);
        values.entries.drain(..excess);
    }

    /// Calls `observer` with the number of new maskings, before the masked bytes are returned.
    pub fn with_observer(self, observer: impl Fn(u64) + Send + Sync + 'static) -> Self {
        Self { observer: Some(Arc::new(observer)), ..self }
    }

    /// Passes `count` to the observer, unless it is zero.
    pub fn report_maskings(&self, count: u64) {
        if let Some(observer) = self.observer.as_ref().filter(|_| count > 0) {
            observer(count);
        }
    }

    /// Masks exactly `base64` as well, in this stream only.
    pub fn add_base64(&mut self, base64: &[u8]) {
        self.extra_encodings.push(Arc::new(EncodedSecret::exact(base64)));
    }

    fn read_values(&self) -> RwLockReadGuard<'_, Values> {
        self.values.read().expect("the lock is not poisoned")
    }

    fn iter_encodings<'a>(&'a self, values: &'a Values) -> impl Iterator<Item = &'a EncodedSecret> {
        let shared = values.entries.iter().flat_map(|(_, encodings)| encodings);
        shared.chain(self.extra_encodings.iter().map(Arc::as_ref))
    }

    /// Returns the maximum length of a match.
    pub fn get_max_match_length(&self) -> usize {
        self.iter_encodings(&self.read_values())
            .map(|encoding| encoding.max_length)
            .max()
            .unwrap_or(0)
    }

    /// Masks a complete value, such as a header.
    pub fn mask_complete(&self, bytes: &[u8]) -> Vec<u8> {
        let mut masked = bytes.to_vec();
        self.overwrite_matches(bytes, &mut masked);
        masked
    }

    /// Whether `bytes` contain a secret, in any letter case.
    pub fn contains_secret(&self, bytes: &[u8]) -> bool {
        self.iter_encodings(&self.read_values()).any(|encoding| {
            let start_count = (bytes.len() + 1).saturating_sub(encoding.bytes.len());
            (0..start_count).any(|index| encoding.match_prefix(&bytes[index..]).is_some())
        })
    }

    /// Consumes the stream's next `bytes`, and returns the masked bytes that are safe to forward.
    ///
    /// The trailing token is always buffered. Buffering only a prefix of a secret would let a
    /// client whose bytes are echoed guess the secret, byte by byte.
    pub fn feed(&mut self, bytes: &[u8]) -> Vec<u8> {
        let unmasked = [&self.buffered.0, bytes].concat();
        let mut masked = [&self.buffered.1, bytes].concat();
        self.overwrite_matches(&unmasked, &mut masked);
        let max_buffered = self.get_max_match_length().saturating_sub(1);
        let alphabet = self.read_values().alphabet;
        let trailing_token = unmasked
            .iter()
            .rev()
            .take(max_buffered)
            .take_while(|byte| alphabet[usize::from(**byte)]);
        let safe_length = unmasked.len() - trailing_token.count();
        self.buffered = (unmasked[safe_length..].to_vec(), masked[safe_length..].to_vec());
        masked.truncate(safe_length);
        masked
    }

    /// Returns the buffered bytes, at the end of the stream or of a message.
    pub fn finish(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.buffered).1
    }

    fn overwrite_matches(&self, unmasked: &[u8], masked: &mut [u8]) {
        let mut count = 0;
        for encoding in self.iter_encodings(&self.read_values()) {
            encoding.find_matches(unmasked, |range| {
                // A match counts once, although buffered bytes are searched again and matches
                // overlap.
                count += u64::from(masked[range.clone()] == unmasked[range.clone()]);
                masked[range].fill(b'*');
            });
        }
        self.report_maskings(count);
    }
}

fn list_encodings(value: &[u8]) -> Vec<EncodedSecret> {
    let hex = [hex::encode(value), hex::encode_upper(value)]
        .map(|hex| EncodedSecret::exact(hex.as_bytes()));
    let mut encodings = Vec::from_iter(hex.into_iter().chain([EncodedSecret::escapable(value)]));
    // Within longer base64 a value starts at one of three offsets. These are the digits that
    // depend on the value alone.
    for (offset, engine) in
        (0..3).flat_map(|index| [(index, STANDARD_NO_PAD), (index, URL_SAFE_NO_PAD)])
    {
        let digits = engine.encode([&[0; 2][..offset], value].concat()).into_bytes();
        let value_digits = digits.get((offset * 4).div_ceil(3)..(offset + value.len()) * 4 / 3);
        encodings.extend(
            value_digits
                .filter(|value_digits| value_digits.len() >= MIN_BASE64_LENGTH)
                .map(EncodedSecret::escapable),
        );
    }
    // The two base64 alphabets, and the two cases of hex, often give the same bytes.
    encodings.dedup_by(|encoding, previous| encoding.bytes == previous.bytes);
    encodings
}

#[cfg(test)]
mod tests {
    use super::*;

    const VALUE: &[u8] = b"dummy/\"token+1234";

    #[test]
    fn masking_does_not_depend_on_the_chunk_size() {
        let mut random = fastrand::Rng::with_seed(7);
        let fragments: [&[u8]; 6] = [VALUE, &VALUE[..9], b"abab", b"ab", b" ", b"\n"];
        for _ in 0..500 {
            let input: Vec<u8> =
                (0..12).flat_map(|_| fragments[random.usize(..6)]).copied().collect();
            let mut masker = Masker::new([VALUE, b"ababab"]);
            let chunk_size = random.usize(1..30);
            let mut actual: Vec<u8> =
                input.chunks(chunk_size).flat_map(|chunk| masker.feed(chunk)).collect();
            actual.extend(masker.finish());
            let is_covered = |index: usize| {
                let covers = |from: usize, value: &[u8]| {
                    input[from..].starts_with(value) && index < from + value.len()
                };
                (0..=index).any(|from| covers(from, VALUE) || covers(from, b"ababab"))
            };
            let expected: Vec<u8> = (0..input.len())
                .map(|index| if is_covered(index) { b'*' } else { input[index] })
                .collect();
            assert_eq!(actual, expected);
        }
    }

    #[test]
    fn each_occurrence_is_counted_once_for_every_chunk_size() {
        let input = [VALUE, VALUE, b" ", hex::encode(VALUE).as_bytes(), b"-suffix"].concat();
        for chunk_size in 1..input.len() {
            let (sender, counts) = std::sync::mpsc::channel();
            let mut masker =
                Masker::new([VALUE]).with_observer(move |count| sender.send(count).unwrap());
            input.chunks(chunk_size).for_each(|chunk| drop(masker.feed(chunk)));
            assert_eq!(counts.try_iter().sum::<u64>(), 3);
        }
    }

    #[test]
    fn open_stream_masks_new_values_and_retired_ones_up_to_the_limit() {
        let masker = Masker::new([VALUE]);
        let stream = masker.clone();
        for index in 0..=limits::MAX_RETIRED_VALUES {
            assert_ne!(stream.mask_complete(VALUE), VALUE);
            let value = format!("dummy-{index:03}");
            // Setting the same value again retires nothing.
            (0..2).for_each(|_| masker.set_values([value.as_bytes()]));
            assert_eq!(stream.mask_complete(value.as_bytes()), b"*********");
        }
        assert_eq!(stream.mask_complete(VALUE), VALUE);
    }

    #[test]
    fn usual_encodings_are_masked() {
        let masker = Masker::new([VALUE]);
        for encoding in
            [r#"dummy/\"token+1234"#, r#"dummy\/\"token+1234"#, "dummy%2F%22token%2B1234"]
        {
            assert_eq!(masker.mask_complete(encoding.as_bytes()), vec![b'*'; encoding.len()]);
        }
        assert_eq!(
            masker.mask_complete(hex::encode(VALUE).as_bytes()),
            vec![b'*'; 2 * VALUE.len()]
        );
        for prefix in ["", "a", "ab"] {
            let digits = STANDARD_NO_PAD.encode([prefix.as_bytes(), VALUE].concat());
            let unmasked =
                masker.mask_complete(digits.as_bytes()).into_iter().filter(|byte| *byte != b'*');
            assert!(unmasked.count() <= prefix.len() + 2);
        }
    }

    #[test]
    fn mixed_escapes_are_masked_across_chunks() {
        let mask_bytewise = |value: &str, input: &str| {
            let mut masker = Masker::new([value.as_bytes()]);
            let mut actual: Vec<_> = input.bytes().flat_map(|byte| masker.feed(&[byte])).collect();
            actual.extend(masker.finish());
            assert_eq!(actual, masker.mask_complete(input.as_bytes()));
            String::from_utf8(actual).unwrap()
        };
        for (value, encoding) in [
            ("a+dummy=&", r"a\u002Bdummy\u003d\u0026"),
            ("/a dummy/", "%2fa+dummy%2F"),
            ("a/b+dummy", r"a\/b%252Bdummy"),
            ("dummy\"/+", r#"dummy\\\"\\/\\u002b"#),
            ("dummy&'/<", "dummy&amp;&#039;&#x2F;&lt;"),
            (r"41%25\\dummy\", r"41%2525\\\\dummy\\"),
            ("+/=", r"\x2b%2F&#61;"),
            ("dummy???>>>?", r"ZHVtbXk\/Pz8\u002BPj4\/"),
        ] {
            let stars = "*".repeat(encoding.len());
            assert_eq!(mask_bytewise(value, &format!("<%{encoding}>")), format!("<%{stars}>"));
        }
        for other in ["a%2Cdummy", "a%2Bdumm", "b%2Bdummy", "%2Bdummy"] {
            assert_eq!(mask_bytewise("a+dummy", other), other);
        }
    }

    #[test]
    fn buffered_length_does_not_depend_on_the_value() {
        let feed_guess = |guess: &[u8]| Masker::new([VALUE]).feed(guess);
        assert_eq!(feed_guess(b"echo dum"), b"echo ");
        assert_eq!(feed_guess(b"echo duX"), b"echo ");
        assert_eq!(feed_guess(b"data: dum\n\n"), b"data: dum\n\n");
    }
}
