//! The JSON documents of an image: indexes, manifests and its configuration.

use std::collections::BTreeMap;
use std::io::Read;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::digest::Digest;
use super::{ImageError, Result};

const MAX_DOCUMENT_BYTES: u64 = 8 << 20;
const MAX_INDEX_DEPTH: usize = 4;

/// A registry, a layout or an archive.
pub trait BlobStore {
    /// Returns the location of the blob, or with `is_manifest` the manifest, that has `digest`.
    fn locate(&self, digest: Digest, is_manifest: bool) -> String;
    fn open(&mut self, location: &str) -> Result<Box<dyn Read + '_>>;
}

/// A file in a [`BlobStore`].
pub struct Blob {
    pub location: String,
    /// An archive of `docker save` has none for a layer, but only that of its uncompressed contents.
    pub digest: Option<Digest>,
    pub size: u64,
}

/// The blobs of an image for one platform.
pub struct ImageBlobs {
    pub configuration: Blob,
    /// The bottom layer comes first.
    pub layers: Vec<Blob>,
}

/// An index or a manifest, in OCI's format or Docker's.
#[derive(Deserialize)]
pub struct Manifest {
    pub manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

#[derive(Deserialize)]
pub struct Descriptor {
    digest: Digest,
    size: u64,
    platform: Option<Platform>,
    pub annotations: Option<BTreeMap<String, String>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Platform {
    os: String,
    architecture: String,
    variant: Option<String>,
}

#[derive(Deserialize)]
pub struct Configuration {
    #[serde(flatten)]
    platform: Platform,
    pub config: Option<ProcessSettings>,
    pub rootfs: LayerList,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct ProcessSettings {
    pub env: Option<Vec<String>>,
    pub working_dir: Option<String>,
    pub user: Option<String>,
}

#[derive(Deserialize)]
pub struct LayerList {
    /// The digest of each layer's uncompressed archive.
    pub diff_ids: Option<Vec<Digest>>,
}

fn get_host_architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}

impl Platform {
    fn is_host(&self) -> bool {
        self.os == "linux" && self.architecture == get_host_architecture()
    }
}

fn reject_platforms<'a>(platforms: impl IntoIterator<Item = &'a Platform>) -> ImageError {
    let format_name = |platform: &Platform| format!("{}/{}", platform.os, platform.architecture);
    let available = platforms.into_iter().map(format_name).collect();
    ImageError::WrongPlatform { expected: get_host_architecture(), available }
}

/// Parses the JSON in `reader`, which is the file at `location`. Also returns its digest, which
/// must be `expected_digest` if that is given.
pub fn parse_document<T: DeserializeOwned>(
    reader: impl Read,
    location: &str,
    expected_digest: Option<Digest>,
) -> Result<(T, Digest)> {
    let mut bytes = Vec::new();
    let result = reader.take(MAX_DOCUMENT_BYTES + 1).read_to_end(&mut bytes);
    result.map_err(|error| ImageError::Read { location: location.into(), error })?;
    if bytes.len() as u64 > MAX_DOCUMENT_BYTES {
        return Err(ImageError::Malformed("a JSON document is larger than 8 MiB"));
    }
    let digest = Digest::compute(&bytes);
    expected_digest.map_or(Ok(()), |expected| digest.verify(expected, location))?;
    let document = serde_json::from_slice(bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&bytes));
    Ok((document.map_err(|error| ImageError::Json { location: location.into(), error })?, digest))
}

/// Returns the descriptor for this machine. Of several variants, the lowest runs on every CPU.
fn select_platform(descriptors: &[Descriptor]) -> Result<&Descriptor> {
    let usable = descriptors
        .iter()
        .filter(|descriptor| descriptor.platform.as_ref().is_none_or(Platform::is_host));
    usable
        .min_by_key(|descriptor| {
            let platform = descriptor.platform.as_ref();
            (platform.is_none(), platform.and_then(|platform| platform.variant.clone()))
        })
        .ok_or_else(|| {
            reject_platforms(descriptors.iter().flat_map(|descriptor| &descriptor.platform))
        })
}

/// Follows `manifest` through any indexes to the image for this machine.
pub fn resolve_manifest(store: &mut dyn BlobStore, mut manifest: Manifest) -> Result<ImageBlobs> {
    for _ in 0..MAX_INDEX_DEPTH {
        let Some(descriptors) = &manifest.manifests else { break };
        let digest = select_platform(descriptors)?.digest;
        let location = store.locate(digest, true);
        manifest = parse_document(store.open(&location)?, &location, Some(digest))?.0;
    }
    let to_blob = |Descriptor { digest, size, .. }| Blob {
        location: store.locate(digest, false),
        digest: Some(digest),
        size,
    };
    let configuration =
        manifest.config.ok_or(ImageError::Malformed("its manifest is not of schema version 2"))?;
    Ok(ImageBlobs {
        configuration: to_blob(configuration),
        layers: manifest.layers.into_iter().flatten().map(to_blob).collect(),
    })
}

/// Reads the configuration in `blob`, which must be for this machine. Also returns its digest.
pub fn read_configuration(
    store: &mut dyn BlobStore,
    blob: &Blob,
) -> Result<(Configuration, Digest)> {
    let (configuration, digest): (Configuration, _) =
        parse_document(store.open(&blob.location)?, &blob.location, blob.digest)?;
    if !configuration.platform.is_host() {
        return Err(reject_platforms([&configuration.platform]));
    }
    Ok((configuration, digest))
}
