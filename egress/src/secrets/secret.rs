//! One secret's rule, and the replacement of its placeholder in a request header.

use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hyper::HeaderMap;
use hyper::header::{Entry, HeaderName, HeaderValue};
use memchr::memmem;
use ravelin_proto::egress::format_placeholder;
use ravelin_proto::error::{OpenError, SecretRuleError};
use ravelin_proto::net::{NetRule, SecretRule, Target};
use rustls::ClientConfig;

use super::verify::build_client_config;
use crate::limits;
use crate::mask::Masker;

const BASIC_PREFIX: &[u8] = b"Basic ";

/// Where one secret may be sent. Its value is in the `Store`.
pub struct Secret {
    pub name: String,
    pub host: NetRule,
    pub header: HeaderName,
    placeholder: String,
    /// Verifies `host` against the rule's roots.
    pub tls_config: ClientConfig,
}

impl Secret {
    pub fn new(rule: &SecretRule) -> Result<Arc<Self>, OpenError> {
        let reject = |error| OpenError::InvalidSecretRule { name: rule.name.clone(), error };
        if matches!(rule.host.target, Target::Any | Target::Host) {
            return Err(reject(SecretRuleError::UnspecificHost));
        }
        Ok(Arc::new(Self {
            name: rule.name.clone(),
            host: rule.host.clone(),
            header: rule.header.parse().map_err(|_| reject(SecretRuleError::InvalidHeader))?,
            placeholder: format_placeholder(&rule.name),
            tls_config: build_client_config(&rule.roots).map_err(|error| {
                reject(SecretRuleError::InvalidRoot { description: error.to_string() })
            })?,
        }))
    }

    /// Replaces the placeholder with `value` in this secret's header. If that changes `Basic`
    /// credentials, their new base64 encoding is added to `masker`.
    pub fn inject(&self, value: &[u8], headers: &mut HeaderMap, masker: &mut Masker) {
        let Entry::Occupied(mut entry) = headers.entry(&self.header) else { return };
        // One replacement per request is enough, and bounds the request's size.
        for header in entry.iter_mut() {
            let input = header.as_bytes();
            let replaced = self.replace_placeholder(input, value).or_else(|| {
                let (_, base64) = input
                    .split_at_checked(BASIC_PREFIX.len())
                    .filter(|(scheme, _)| scheme.eq_ignore_ascii_case(BASIC_PREFIX))
                    .filter(|(_, base64)| base64.len() <= limits::MAX_BASIC_CREDENTIAL_BYTES)?;
                let base64 = STANDARD
                    .encode(self.replace_placeholder(&STANDARD.decode(base64).ok()?, value)?);
                masker.add_base64(base64.trim_end_matches('=').as_bytes());
                Some([BASIC_PREFIX, base64.as_bytes()].concat())
            });
            if let Some(Ok(replaced)) = replaced.map(HeaderValue::try_from) {
                *header = replaced;
                // Keeps it out of HTTP/2's compression table, where its size could be probed.
                header.set_sensitive(true);
                return;
            }
        }
    }

    fn replace_placeholder(&self, input: &[u8], value: &[u8]) -> Option<Vec<u8>> {
        let index = memmem::find(input, self.placeholder.as_bytes())?;
        Some([&input[..index], value, &input[index + self.placeholder.len()..]].concat())
    }
}
