//! The files and variables that point a command's clients at egress.

use std::path::PathBuf;

use ravelin_proto::egress::{SYSTEM_BUNDLE_PATHS, format_placeholder};

use super::EgressClient;
use crate::rootfs::replacements::{HOSTS_FILE, format_hosts_file};

/// With no search list, a denied hostname is queried once, as it was written.
const RESOLV_CONF: &str = "nameserver 127.0.0.1\nsearch .\noptions ndots:0\n";
const CA_PATH: &str = "/run/ravelin/ca.pem";
const BUNDLE_PATH: &str = "/run/ravelin/ca-bundle.pem";
/// Each of these replaces a client's roots, so it names the host's roots and the sandbox's CA.
const BUNDLE_VARIABLES: [&str; 10] = [
    "AWS_CA_BUNDLE",
    "CARGO_HTTP_CAINFO",
    "CURL_CA_BUNDLE",
    "DENO_CERT",
    "GIT_SSL_CAINFO",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    "NIX_SSL_CERT_FILE",
    "PIP_CERT",
    "REQUESTS_CA_BUNDLE",
    "SSL_CERT_FILE",
];

impl EgressClient {
    /// Returns the files to mount read-only in the sandbox. Call it after the hostname is set.
    pub fn list_files(&self) -> Vec<(PathBuf, Vec<u8>)> {
        // The host's own entries would send clients to bare addresses, which a name does not grant.
        let mut files = vec![
            ("/etc/resolv.conf", RESOLV_CONF.into()),
            (HOSTS_FILE, format_hosts_file().into()),
        ];
        if let Some(ca_bundle) = &self.ca_bundle {
            let mut bundle = ca_bundle.sandbox_ca.clone().into_bytes();
            if let Some((index, roots)) = &ca_bundle.system_roots {
                bundle.extend(roots.bytes());
                files.extend(SYSTEM_BUNDLE_PATHS.get(*index).map(|path| (*path, bundle.clone())));
            }
            files.extend([(CA_PATH, ca_bundle.sandbox_ca.clone().into()), (BUNDLE_PATH, bundle)]);
        }
        files.into_iter().map(|(path, contents): (&str, _)| (path.into(), contents)).collect()
    }

    /// Returns the variables for every command: each secret's placeholder, and the CA's paths.
    pub fn list_variables(&self) -> Vec<(String, String)> {
        let mut variables: Vec<_> =
            self.secret_names.iter().map(|name| (name.clone(), format_placeholder(name))).collect();
        if self.ca_bundle.is_some() {
            variables.push(("NODE_EXTRA_CA_CERTS".into(), CA_PATH.into()));
            variables.extend(BUNDLE_VARIABLES.map(|name| (name.into(), BUNDLE_PATH.into())));
        }
        variables
    }
}
