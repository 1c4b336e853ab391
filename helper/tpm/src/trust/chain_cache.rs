//! The file that `ravelin-chain.service` maintains: the TPM's certificate as of the last successful
//! update, followed by its CA certificates. It is untrusted input, and is verified at each use.

use ravelin_evidence::Evidence;
use ravelin_evidence::cert::{self, Certificate};
use ravelin_tpm_protocol::FileId;

use super::collect::MAX_CHAIN_BYTES;
use crate::monitor::Monitor;

/// Returns the cache's contents. An unreadable cache is treated as missing, so that it cannot
/// fail a decision where the chain given at enrollment suffices.
pub fn read_cache(monitor: &Monitor) -> Option<Vec<u8>> {
    monitor.read_file(FileId::ChainCache, MAX_CHAIN_BYTES).ok().flatten()
}

/// Sets the certificate and chain of `evidence` to the first of these pairs that `is_anchored`
/// accepts, or leaves them unchanged if it accepts none:
///
/// 1. The TPM's certificate with the cache, which has the newest CA certificates.
/// 2. The TPM's certificate with the chain given at enrollment.
/// 3. The cached certificate with the cache, if it certifies the same key. Azure can change issuer
///    between any two reads, and the previous certificate stays valid until it expires.
pub fn select_chain(
    monitor: &Monitor,
    evidence: &mut Evidence,
    is_anchored: impl Fn(&Evidence) -> bool,
) {
    let Some(current_leaf) = cert::split_certificates(&evidence.certificate).into_iter().next()
    else {
        return;
    };
    let Some(cache) = read_cache(monitor) else { return };
    let cached_leaf = cert::split_certificates(&cache).into_iter().next().unwrap_or_default();
    let mut candidate = Evidence {
        certificate: evidence.certificate.clone(),
        chain: vec![cache],
        ..Evidence::default()
    };
    if !is_anchored(&candidate) {
        let has_same_key = have_same_key(&current_leaf, &cached_leaf);
        candidate.certificate = cached_leaf;
        if is_anchored(evidence) || !has_same_key || !is_anchored(&candidate) {
            return;
        }
    }
    evidence.certificate = candidate.certificate;
    evidence.chain = candidate.chain;
}

fn have_same_key(first_der: &[u8], second_der: &[u8]) -> bool {
    let parse_key = |der| Certificate::parse(der).ok()?.key();
    parse_key(first_der).is_some_and(|key| Some(key) == parse_key(second_der))
}
