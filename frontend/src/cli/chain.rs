//! `ravelin chain`: follows each certificate's issuer address up to a root.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use ravelin_evidence::cert::{self, Certificate};
use ravelin_evidence::{Evidence, chain, roots};
use ravelin_policy::compiler::source::encode_pem;
use ravelin_proto::net::is_public;
use ureq::Agent;
use ureq::unversioned::resolver::DefaultResolver;
use ureq::unversioned::transport::{
    ConnectProxyConnector, ConnectionDetails, Connector, TcpConnector,
};

use crate::evidence::{ChainOptions, find_leaf};
use crate::exit_code::ExitCode;
use crate::files;
use crate::print;

const MAX_DEPTH: usize = 8;
const MAX_ISSUER_URLS: usize = 4;
const MAX_DOWNLOAD_BYTES: u64 = 256 << 10;
const TIMEOUT: Duration = Duration::from_secs(15);
/// A local CA certificate that expires within this many seconds is fetched again. It covers the
/// period in which `ravelin status` warns.
const RENEWAL_WINDOW_SECONDS: u64 = 31 * 24 * 60 * 60;
/// The exit status of `--update` when it has rewritten the file.
const UPDATED: ExitCode = ExitCode(3);

#[derive(clap::Args)]
pub struct Args {
    /// The TPM's certificate, or an evidence file
    file: PathBuf,
    /// Where to write the CA certificates, as PEM
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// Fetch from this host although its address is not public. Repeatable
    #[arg(long, value_name = "HOST")]
    allow: Vec<String>,
    /// Maintain --out as the helper's chain cache: reuse its CAs, store the TPM's certificate
    /// first, and exit 3 if the file changed
    #[arg(long)]
    update: bool,
    #[command(flatten)]
    chain: ChainOptions,
}

/// A chain that was fetched over plain HTTP ends at a root that has no other source.
#[derive(Debug, thiserror::Error)]
#[error("the fetched chain ends at {subject:?}, which is neither built in nor given locally")]
struct UnknownRootError {
    subject: String,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let file = files::read(&args.file)?;
    let mut local_certificates = match Evidence::decode(&file) {
        Ok(evidence) if args.update && evidence.certificate.is_empty() => {
            print::print_note("the TPM has no certificate, so there is no chain to update");
            return Ok(ExitCode::SUCCESS);
        }
        Ok(Evidence { certificate, chain, .. }) => [certificate]
            .iter()
            .chain(&chain)
            .flat_map(|file| cert::split_certificates(file))
            .collect(),
        Err(_) => cert::split_certificates(&file),
    };
    let leaf = find_leaf(&local_certificates).cloned();
    let leaf = leaf.with_context(|| format!("{} contains no certificate", args.file.display()))?;
    local_certificates.extend(args.chain.read_certificates()?);
    // A missing or corrupt cache is rebuilt.
    let cache = args.update.then(|| files::read(&args.out).unwrap_or_default());
    local_certificates.extend(cache.iter().flat_map(|cache| cert::split_certificates(cache)));

    // The default connector would link TLS into this program. A certificate needs none.
    let connector = PublicAddressConnector { allowed: args.allow.clone() }
        .chain(ConnectProxyConnector::default())
        .chain(TcpConnector::default());
    let config = Agent::config_builder().timeout_global(Some(TIMEOUT)).build();
    let agent = Agent::with_parts(config, connector, DefaultResolver::default());
    let path = build_chain(leaf, &local_certificates, &agent, args.chain.get_time());
    let path = path.and_then(|path| match args.update {
        true => check_root_is_known(&path, &local_certificates).map(|()| path),
        false => Ok(path),
    });
    let path = match path {
        Ok(path) => path,
        Err(error) => {
            print::print_note(format!("{error:#}"));
            return Ok(ExitCode::FAILURE);
        }
    };
    if let Some(cache) = cache {
        return update_cache(&args.out, &cache, &path);
    }
    let root = Certificate::parse(&path[path.len() - 1])?;
    files::write(&args.out, encode_certificates(&path[1..]).as_bytes())?;
    let (name, fingerprint) = (root.subject(), root.fingerprint());
    print::print_note(match roots::find_platform(&fingerprint) {
        Some(platform) => format!("the chain ends at {name:?}, a built-in root for {platform}"),
        None => format!(
            "the chain ends at {name:?}, which is not built in: it counts only for platform \
             custom-ca, and its SHA-256 is {}",
            hex::encode(fingerprint)
        ),
    });
    Ok(ExitCode::SUCCESS)
}

fn encode_certificates(ders: &[Vec<u8>]) -> String {
    ders.iter().map(|der| encode_pem("CERTIFICATE", der)).collect()
}

/// Anyone on the network path can certify a CA's public key under another root. Such a chain must
/// not replace the cache, whose certificates later updates reuse.
fn check_root_is_known(path: &[Vec<u8>], local_certificates: &[Vec<u8>]) -> Result<()> {
    let root_der = &path[path.len() - 1];
    let root = Certificate::parse(root_der)?;
    if roots::find_platform(&root.fingerprint()).is_none() && !local_certificates.contains(root_der)
    {
        return Err(UnknownRootError { subject: root.subject() }.into());
    }
    Ok(())
}

/// Writes `path`, leaf first, to `cache_path` unless that equals `old_contents`.
fn update_cache(cache_path: &Path, old_contents: &[u8], path: &[Vec<u8>]) -> Result<ExitCode> {
    let new_contents = encode_certificates(path);
    if new_contents.as_bytes() == old_contents {
        return Ok(ExitCode::SUCCESS);
    }
    files::write(cache_path, new_contents.as_bytes())?;
    let leaf = Certificate::parse(&path[0])?;
    let (issuer, expiry) = (leaf.issuer(), chain::format_date(leaf.validity().1));
    print::print_note(format!(
        "stored the chain of a certificate from {issuer:?}, valid until {expiry}"
    ));
    Ok(UPDATED)
}

/// Returns a verified path from `leaf` to a built-in root, or else to a self-signed certificate.
fn build_chain(
    leaf: Vec<u8>,
    local_certificates: &[Vec<u8>],
    agent: &Agent,
    now: u64,
) -> Result<Vec<Vec<u8>>> {
    let mut path = vec![leaf];
    while path.len() <= MAX_DEPTH {
        let last = Certificate::parse(&path[path.len() - 1])?;
        let fingerprint = last.fingerprint();
        if roots::find_platform(&fingerprint).is_some() || last.has_issuer_name(&last) {
            chain::verify(&Certificate::parse(&path[0])?, &path, now, |root| *root == fingerprint)?;
            return Ok(path);
        }
        let issuer = find_issuer(&last, local_certificates, agent, now).with_context(|| {
            let name = last.issuer();
            format!("get the certificate of {name:?} from its vendor and give it with --chain")
        })?;
        path.push(issuer);
    }
    bail!("the chain goes on past the limit of {MAX_DEPTH} certificates")
}

/// Returns the issuer of `certificate` from `local_certificates`, or else fetches it. A local one
/// that expires soon is replaced by a longer-lived reissue, if one can be fetched.
fn find_issuer(
    certificate: &Certificate,
    local_certificates: &[Vec<u8>],
    agent: &Agent,
    now: u64,
) -> Result<Vec<u8>> {
    let Some(local_der) = select_issuer(certificate, local_certificates) else {
        return fetch_issuer(certificate, agent);
    };
    let local = Certificate::parse(&local_der)?;
    // A reissued root has another fingerprint, so it would not be trusted.
    let is_root =
        roots::find_platform(&local.fingerprint()).is_some() || local.has_issuer_name(&local);
    if is_root || local.validity().1.saturating_sub(now) > RENEWAL_WINDOW_SECONDS {
        return Ok(local_der);
    }
    let Ok(fetched_der) = fetch_issuer(certificate, agent) else { return Ok(local_der) };
    Ok(select_issuer(certificate, &[fetched_der, local_der.clone()]).unwrap_or(local_der))
}

/// Returns the issuer of `certificate` in `ders` that expires last. One with an unsupported key
/// type is the last choice, so that verification can report that cause.
fn select_issuer(certificate: &Certificate, ders: &[Vec<u8>]) -> Option<Vec<u8>> {
    ders.iter()
        .flat_map(|der| Certificate::parse(der))
        .filter(|candidate| certificate.has_issuer_name(candidate))
        .filter(|candidate| {
            certificate.is_signed_by(candidate) || !certificate.has_supported_algorithms(candidate)
        })
        .max_by_key(|candidate| {
            (certificate.has_supported_algorithms(candidate), candidate.validity().1)
        })
        .map(|issuer| issuer.der().to_vec())
}

fn fetch_issuer(certificate: &Certificate, agent: &Agent) -> Result<Vec<u8>> {
    let mut error = anyhow!("no address is given for it");
    for url in certificate.issuer_urls().into_iter().take(MAX_ISSUER_URLS) {
        // Nuvoton's addresses have spaces in them.
        let download = agent.get(url.replace(' ', "%20")).call().and_then(|mut reply| {
            reply.body_mut().with_config().limit(MAX_DOWNLOAD_BYTES).read_to_vec()
        });
        error = match download
            .map(|bytes| select_issuer(certificate, &cert::split_certificates(&bytes)))
        {
            Ok(Some(issuer)) => return Ok(issuer),
            Ok(None) => anyhow!("what is at {url:?} is not the certificate that signed"),
            Err(error) => anyhow!("cannot fetch {url:?}: {error}"),
        };
    }
    Err(error)
}

/// Rejects non-public addresses. Issuer URLs are untrusted, so neither they nor their redirects may
/// reach this machine, its network or a metadata service.
#[derive(Debug)]
struct PublicAddressConnector {
    allowed: Vec<String>,
}

impl Connector for PublicAddressConnector {
    type Out = ();

    fn connect(&self, to: &ConnectionDetails, _: Option<()>) -> Result<Option<()>, ureq::Error> {
        let ConnectionDetails { uri, addrs, resolver, config, timeout, .. } = to;
        // With a proxy nothing was looked up yet. A name that only the proxy knows is left to it.
        let resolved_addresses =
            addrs.is_empty().then(|| resolver.resolve(uri, config, *timeout).ok());
        let host = uri.host().unwrap_or_default();
        if self.allowed.iter().any(|allowed| allowed.eq_ignore_ascii_case(host))
            || config.proxy().is_some_and(|proxy| proxy.uri() == *uri)
            || resolved_addresses
                .flatten()
                .as_ref()
                .unwrap_or(addrs)
                .iter()
                .all(|address| is_public(address.ip().into()))
        {
            return Ok(None);
        }
        let text =
            format!("{host} is not a public address: if it is your CA's, name it in --allow");
        Err(std::io::Error::other(text).into())
    }
}
