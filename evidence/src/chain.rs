//! Builds a certification path from a leaf to a trusted certificate, through untrusted
//! intermediates.

use std::collections::VecDeque;

use serde::Serialize;
use x509_parser::prelude::ParsedExtension;
use x509_parser::time::ASN1Time;

use crate::cert::{self, Certificate};
use crate::{VerificationError, sha256};

/// The maximum number of CA certificates in the input.
pub const MAX_CERTIFICATES: usize = 2048;
/// The maximum number of signatures that one search verifies.
const MAX_SIGNATURES: usize = 128;
/// How long before its `notBefore` a certificate is accepted. AWS issues a leaf for each document
/// and backdates it by only 3 s, so a clock that is slightly slow would reject every one.
const MAX_CLOCK_SKEW_SECONDS: u64 = 300;

/// One certificate of a path.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ChainEntry {
    /// The subject's name.
    pub subject: String,
    /// The SHA-256 of its DER.
    pub fingerprint: [u8; 32],
    /// The expiry time, in seconds since 1970.
    pub not_after: u64,
}

/// A path whose signatures, dates and constraints have all been verified.
#[derive(Clone, Debug)]
pub struct VerifiedChain(Vec<ChainEntry>);

impl VerifiedChain {
    /// From the leaf to the root.
    pub fn entries(&self) -> &[ChainEntry] {
        &self.0
    }

    pub fn root(&self) -> &ChainEntry {
        self.0.last().expect("a path has at least its leaf")
    }
}

/// Searches `files`, each PEM or DER, for the shortest path from `leaf` to a certificate whose
/// fingerprint `is_trusted` accepts. Certificates that do not parse are skipped.
pub fn verify(
    leaf: &Certificate,
    files: &[Vec<u8>],
    now: u64,
    is_trusted: impl Fn(&[u8; 32]) -> bool,
) -> Result<VerifiedChain, VerificationError> {
    let offered_ders =
        files.iter().flat_map(|file| cert::split_certificates(file)).take(MAX_CERTIFICATES + 1);
    let mut ders: Vec<_> = offered_ders.collect();
    if ders.len() > MAX_CERTIFICATES {
        return Err(build_limit_error(&format!("at most {MAX_CERTIFICATES} CA certificates")));
    }
    ders.sort();
    ders.dedup();
    // Trusted certificates come first, so that others with the same name cannot exhaust
    // `MAX_SIGNATURES`.
    ders.sort_by_cached_key(|der| !is_trusted(&sha256(der)));
    let candidates: Vec<_> = ders.iter().flat_map(|der| Certificate::parse(der)).collect();
    let mut unused: Vec<_> =
        candidates.iter().filter(|certificate| certificate.der() != leaf.der()).map(Some).collect();

    check_dates_and_extensions(leaf, now)?;
    let mut paths = VecDeque::from([vec![leaf]]);
    let mut signature_count = 0;
    let mut last_error = None;
    while let Some(path) = paths.pop_front() {
        let last = path[path.len() - 1];
        if is_trusted(&last.fingerprint()) {
            return Ok(VerifiedChain(path.into_iter().map(build_entry).collect()));
        }
        // Report the error that is nearest to a root.
        last_error = Some(build_missing_issuer_error(last));
        for slot in &mut unused {
            let Some(issuer) = slot.filter(|issuer| last.has_issuer_name(issuer)) else { continue };
            signature_count += 1;
            if signature_count > MAX_SIGNATURES {
                return Err(build_limit_error("a few CA certificates of any one name"));
            }
            if !last.has_supported_algorithms(issuer) {
                last_error = Some(build_algorithm_error(issuer));
            } else if last.is_signed_by(issuer) {
                *slot = None;
                match check_dates_and_extensions(issuer, now)
                    .and_then(|()| check_ca_constraints(issuer, path.len() - 1))
                {
                    Ok(()) => paths.push_back([&path[..], &[issuer]].concat()),
                    Err(error) => last_error = Some(error),
                }
            }
        }
    }
    Err(last_error.expect("the leaf's own path was tried"))
}

fn build_entry(certificate: &Certificate) -> ChainEntry {
    let subject = Some(certificate.subject()).filter(|subject| !subject.is_empty());
    let subject = subject.unwrap_or_else(|| "the TPM's certificate".into());
    ChainEntry {
        subject,
        fingerprint: certificate.fingerprint(),
        not_after: certificate.validity().1,
    }
}

fn build_error(
    expected: impl Into<String>,
    found: impl Into<String>,
    cause: &str,
) -> VerificationError {
    VerificationError::new("certificate chain", expected, found, cause)
}

fn build_limit_error(expected: &str) -> VerificationError {
    build_error(expected, "more", "Give only this machine's chain, as `ravelin chain` writes it")
}

fn build_algorithm_error(issuer: &Certificate) -> VerificationError {
    build_error(
        "a signature with SHA-2 by an RSA-2048, P-256 or P-384 key, or a longer RSA one",
        format!("another algorithm from {:?}", issuer.subject()),
        "SHA-1 and P-521 are not supported: use the TPM's RSA certificate, or platform any",
    )
}

fn build_missing_issuer_error(last: &Certificate) -> VerificationError {
    let ChainEntry { subject, fingerprint, .. } = build_entry(last);
    if last.has_issuer_name(last) {
        let found = format!("{subject:?} with SHA-256 {}", hex::encode(fingerprint));
        let cause = "It is not the platform's root. A CA of your own needs platform custom-ca, \
                     and must be named in `ca`";
        return build_error("a trusted root", found, cause);
    }
    build_error(
        format!("the certificate of {:?} that signed {subject:?}", last.issuer()),
        "none that did",
        "Fetch it with `ravelin chain`, and give it with --chain. CAs can share a name",
    )
}

/// Formats a Unix time as a UTC date and time.
pub fn format_date(seconds: u64) -> String {
    let time = i64::try_from(seconds).ok().and_then(|time| ASN1Time::from_timestamp(time).ok());
    match time.map(|time| time.to_datetime()) {
        Some(time) => format!("{} {:02}:{:02} UTC", time.date(), time.hour(), time.minute()),
        None => format!("Unix time {seconds}"),
    }
}

fn check_dates_and_extensions(
    certificate: &Certificate,
    now: u64,
) -> Result<(), VerificationError> {
    let (subject, (not_before, not_after)) =
        (build_entry(certificate).subject, certificate.validity());
    let expected = || format!("{subject:?} to be valid on {}", format_date(now));
    if now.saturating_add(MAX_CLOCK_SKEW_SECONDS) < not_before {
        let found = format!("that it starts on {}", format_date(not_before));
        return Err(build_error(expected(), found, "The clock is probably behind"));
    }
    if now > not_after {
        let cause = "Get the renewed certificate, or correct the clock. \
                     To inspect an old capture, give --at";
        return Err(build_error(
            expected(),
            format!("that it expired on {}", format_date(not_after)),
            cause,
        ));
    }
    let unknown = certificate.x509.extensions().iter().find(|extension| {
        extension.critical
            && !matches!(
                extension.parsed_extension(),
                ParsedExtension::BasicConstraints(_)
                    | ParsedExtension::KeyUsage(_)
                    | ParsedExtension::ExtendedKeyUsage(_)
                    | ParsedExtension::SubjectAlternativeName(_)
                    | ParsedExtension::CertificatePolicies(_)
            )
    });
    unknown.map_or(Ok(()), |extension| {
        Err(build_error(
            "only critical extensions that are understood",
            format!("{} in {subject:?}", extension.oid),
            "Its issuer limited it in a way that Ravelin cannot check",
        ))
    })
}

/// Checks that `issuer` may sign certificates with `intermediate_count` CAs between it and the
/// leaf.
fn check_ca_constraints(
    issuer: &Certificate,
    intermediate_count: usize,
) -> Result<(), VerificationError> {
    let constraints =
        issuer.x509.basic_constraints().ok().flatten().map(|extension| extension.value);
    let is_within_limit = |limit: u32| intermediate_count <= limit as usize;
    let usage = issuer.x509.key_usage();
    if constraints.is_some_and(|constraints| {
        constraints.ca && constraints.path_len_constraint.is_none_or(is_within_limit)
    }) && usage.is_ok_and(|usage| usage.is_none_or(|usage| usage.value.key_cert_sign()))
    {
        return Ok(());
    }
    Err(build_error(
        "an issuer that may sign certificates at that depth",
        format!("{:?}, which may not", issuer.subject()),
        "The chain is forged, or its CA was set up wrongly",
    ))
}
