//! Registry references, normalized as Docker normalizes them.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use super::digest::Digest;
use super::{ImageError, Result};

pub(super) const DOCKER_HUB: &str = "docker.io";
const MAX_NAME_BYTES: usize = 255;
const MAX_TAG_BYTES: usize = 128;

#[derive(Clone, Debug, PartialEq)]
pub struct Reference {
    /// A host, with its port if it has one.
    pub(super) registry: String,
    pub(super) repository: String,
    pub(super) version: Version,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Version {
    Tag(String),
    Digest(Digest),
}

/// Returns the one name of a registry that has several.
pub(super) fn normalize_registry(registry: &str) -> String {
    match registry.to_ascii_lowercase() {
        name if name == "index.docker.io" || name == "registry-1.docker.io" => DOCKER_HUB.into(),
        name => name,
    }
}

/// Whether `host`, as a URL has it, is this machine.
pub(super) fn is_loopback(host: &str) -> bool {
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
    host == "localhost" || address.is_ok_and(|address| address.is_loopback())
}

fn consists_of(text: &str, punctuation: &[u8]) -> bool {
    !text.is_empty()
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || punctuation.contains(&byte))
}

fn is_repository_component(component: &str) -> bool {
    let is_alphanumeric = |character: char| character.is_ascii_alphanumeric();
    consists_of(component, b"._-")
        && component.starts_with(is_alphanumeric)
        && component.ends_with(is_alphanumeric)
}

impl FromStr for Reference {
    type Err = ImageError;

    fn from_str(text: &str) -> Result<Self> {
        let reject = |reason| Err(ImageError::InvalidReference { text: text.into(), reason });
        let trimmed = text.trim();
        let trimmed = trimmed.strip_prefix("docker://").unwrap_or(trimmed);
        if trimmed.contains("://") {
            return reject("it must not have a URL scheme");
        }
        let (name, digest) = match trimmed.split_once('@') {
            Some((name, digest)) => (name, Some(digest.parse()?)),
            None => (trimmed, None),
        };
        let (name, tag) =
            name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((name, "latest"));
        let (registry, repository) = name
            .split_once('/')
            .filter(|(first, _)| {
                first.contains(['.', ':']) || first.eq_ignore_ascii_case("localhost")
            })
            .unwrap_or((DOCKER_HUB, name));
        if !consists_of(tag, b"._-") || tag.starts_with(['.', '-']) || tag.len() > MAX_TAG_BYTES {
            return reject("a tag has 1 to 128 letters, digits, dots, dashes and underscores");
        }
        if !consists_of(registry, b".-:[]") {
            return reject("the registry is not HOST or HOST:PORT");
        }
        if !repository.split('/').all(is_repository_component) || name.len() > MAX_NAME_BYTES {
            return reject(
                "a name has up to 255 letters, digits, dots, dashes, underscores and slashes",
            );
        }
        if repository.contains(|character: char| character.is_ascii_uppercase()) {
            return reject("its name must be in lower case");
        }
        let registry = normalize_registry(registry);
        let is_official = registry == DOCKER_HUB && !repository.contains('/');
        Ok(Self {
            registry,
            repository: if is_official {
                format!("library/{repository}")
            } else {
                repository.into()
            },
            version: digest.map_or_else(|| Version::Tag(tag.into()), Version::Digest),
        })
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { registry, repository, version } = self;
        match version {
            Version::Tag(tag) => write!(formatter, "{registry}/{repository}:{tag}"),
            Version::Digest(digest) => write!(formatter, "{registry}/{repository}@{digest}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_names_are_normalized_as_docker_does() {
        let digest = format!("sha256:{}", "ab".repeat(32));
        for (text, expected) in [
            ("debian", "docker.io/library/debian:latest"),
            (" docker://debian:12-slim\r\n", "docker.io/library/debian:12-slim"),
            ("index.docker.io/debian", "docker.io/library/debian:latest"),
            ("acme/tool:V1", "docker.io/acme/tool:V1"),
            ("Example.COM/a/b/c", "example.com/a/b/c:latest"),
            ("localhost/tool", "localhost/tool:latest"),
            ("localhost:5000", "docker.io/library/localhost:5000"),
            ("[::1]:5000/tool:1", "[::1]:5000/tool:1"),
            (&format!("debian:12@{digest}"), &format!("docker.io/library/debian@{digest}")),
        ] {
            assert_eq!(text.parse::<Reference>().unwrap().to_string(), expected);
        }
    }

    #[test]
    fn malformed_references_are_rejected() {
        for text in [
            "",
            "Debian",
            "debian:",
            "a//b",
            "a/../b",
            "a b",
            "a:b?c",
            "https://a.b/c",
            "a@sha256:0",
            "a.b#/c",
        ] {
            assert!(text.parse::<Reference>().is_err(), "{text:?}");
        }
    }
}
