//! The cryptography provider for TLS.

use std::sync::Arc;

use rustls::crypto::CryptoProvider;

/// Returns the provider that uses `ring`, on which the rest of Ravelin depends too.
#[allow(deprecated, reason = "ring has no post-quantum key exchange, as docs/network.md says")]
pub fn create_crypto_provider() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}
