//! Pulls or imports an image into the cache.

use std::io::{self, Read};
use std::path::PathBuf;

use ravelin_proto::image::{LayerId, MAX_LAYERS, format_layer_id};
use rustix::fs::FlockOperation;

use super::account::resolve_account;
use super::archive::{LocalStore, decompress};
use super::cache::{lock_file, remove_path};
use super::digest::{Digest, DigestReader};
use super::error::PathContext;
use super::manifest::{Blob, BlobStore, ImageBlobs, read_configuration};
use super::reference::Version;
use super::registry::RegistryClient;
use super::unpack::{ImageTree, LayerWriter};
use super::{Cache, ImageError, Limits, Record, Reference, Result, Source};

/// The maximum number of layers that a manifest may list.
const MAX_ARCHIVES: usize = 256;

pub struct InstallOptions<'a> {
    /// The name to store the image under, if not that of its source.
    pub name: Option<Reference>,
    pub limits: Limits,
    /// Docker's `config.json`, which need not exist.
    pub docker_config: PathBuf,
    /// The roots for a registry's certificate, if not the system's.
    pub ca_bundle: Option<PathBuf>,
    pub report_progress: &'a dyn Fn(Progress),
}

/// How much of one layer has been read. A layer that is already cached is not reported.
#[derive(Clone, Copy)]
pub struct Progress {
    pub layer_index: usize,
    pub layer_count: usize,
    pub byte_count: u64,
    pub total_bytes: u64,
}

struct ProgressReader<'a, R> {
    inner: R,
    progress: Progress,
    report_progress: &'a dyn Fn(Progress),
}

impl<R: Read> Read for ProgressReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let byte_count = self.inner.read(buffer)?;
        if byte_count > 0 {
            self.progress.byte_count += byte_count as u64;
            (self.report_progress)(self.progress);
        }
        Ok(byte_count)
    }
}

struct Installer<'a> {
    cache: &'a Cache,
    store: &'a mut dyn BlobStore,
    options: &'a InstallOptions<'a>,
    /// Each archive, with the digest of its uncompressed contents.
    archives: Vec<(Blob, Digest)>,
}

/// Installs the image at `source`, of which only the layers that `cache` lacks are read.
pub fn install_image(cache: &Cache, source: &Source, options: &InstallOptions) -> Result<Record> {
    if let Some(name @ Reference { version: Version::Digest(_), .. }) = &options.name {
        return Err(ImageError::NameWithDigest(name.to_string()));
    }
    let source_version = source.read_version()?;
    let lock = cache.lock_for_install()?;
    let mut record = match source {
        Source::Registry(reference) => {
            let mut client = RegistryClient::new(
                reference.clone(),
                options.docker_config.clone(),
                options.ca_bundle.as_deref(),
            )?;
            let blobs = client.resolve_image()?;
            install_blobs(cache, &mut client, blobs, options)?
        }
        Source::Local { path, tag } => {
            let mut store = LocalStore::open_path(path, cache, options.limits)?;
            let blobs = store.resolve_image(path, tag.as_deref())?;
            install_blobs(cache, &mut store, blobs, options)?
        }
    };
    (record.name, record.source_version) = match &options.name {
        Some(name) => (name.to_string(), None),
        None => (source.to_string(), source_version),
    };
    cache.write_record(&record)?;
    drop(lock);
    // This fails while another installation is in progress, which then collects the garbage itself.
    let _ = cache.collect_garbage(FlockOperation::NonBlockingLockExclusive);
    Ok(record)
}

/// Unpacks the layers of `blobs`, and returns a record with no name.
fn install_blobs(
    cache: &Cache,
    store: &mut dyn BlobStore,
    blobs: ImageBlobs,
    options: &InstallOptions,
) -> Result<Record> {
    let layer_count = blobs.layers.len();
    if layer_count > MAX_ARCHIVES {
        return Err(ImageError::TooManyLayers(MAX_ARCHIVES));
    }
    if blobs.layers.iter().map(|blob| blob.size).fold(0, u64::saturating_add)
        > options.limits.max_size
    {
        return Err(ImageError::TooLarge(options.limits.max_size));
    }
    let (configuration, id) = read_configuration(store, &blobs.configuration)?;
    let diff_ids = configuration.rootfs.diff_ids.unwrap_or_default();
    if diff_ids.len() != layer_count {
        return Err(ImageError::Malformed(
            "its manifest and its configuration list different numbers of layers",
        ));
    }
    if layer_count == 0 {
        return Err(ImageError::Malformed("it has no layer"));
    }
    let archives = blobs.layers.into_iter().zip(diff_ids).collect();
    let (tree, layers) = Installer { cache, store, options, archives }.install_layers()?;
    let settings = configuration.config.unwrap_or_default();
    let user = settings.user.unwrap_or_default();
    let [passwd, group] =
        ["/etc/passwd", "/etc/group"].map(|path| tree.read_text(path).unwrap_or_default());
    Ok(Record {
        name: String::new(),
        id: id.to_string(),
        layers,
        layer_count,
        size: tree.usage.size,
        env: settings.env.unwrap_or_default(),
        working_directory: settings.working_dir.filter(|directory| !directory.is_empty()),
        account: resolve_account(&user, &passwd, &group),
        root_home: resolve_account("0", &passwd, &group)
            .map_or_else(|| "/root".into(), |root| root.home),
        user,
        source_version: None,
    })
}

/// Returns the ID of the layer with `diff_id` above `parent_id`.
///
/// OCI's chain ID of a bottom layer is its `diff_id`. An image could set that to the ID of a cached
/// upper layer, and store the next layer's ID with contents that were unpacked over the wrong tree.
fn compute_layer_id(parent_id: Option<Digest>, diff_id: Digest) -> Digest {
    let parent = parent_id.map(|id| id.to_string()).unwrap_or_default();
    Digest::compute(format!("{parent} {diff_id}").as_bytes())
}

impl Installer<'_> {
    /// Returns the merged tree, and the IDs of its layers, top first.
    fn install_layers(&mut self) -> Result<(ImageTree, Vec<LayerId>)> {
        let mut tree = ImageTree::new();
        let mut layer_ids = Vec::new();
        let mut parent_id = None;
        let mut first_index = 0;
        for index in 0..self.archives.len() {
            let id = compute_layer_id(parent_id, self.archives[index].1);
            parent_id = Some(id);
            // The last layer that can be mounted takes all the remaining archives.
            if index + 1 < MAX_LAYERS || index + 1 == self.archives.len() {
                self.install_layer(&mut tree, &id.0, first_index..index + 1)?;
                layer_ids.insert(0, id.0);
                first_index = index + 1;
            }
        }
        Ok((tree, layer_ids))
    }

    /// Adds the layer `id` to `tree`. Unless it is cached, it is unpacked from the archives at `indexes`.
    fn install_layer(
        &mut self,
        tree: &mut ImageTree,
        id: &LayerId,
        indexes: std::ops::Range<usize>,
    ) -> Result<()> {
        let path = self.cache.get_layer_path(id);
        let staging_path = self.cache.get_temporary_path(&format_layer_id(id));
        let _lock = lock_file(&staging_path.with_extension("lock"), FlockOperation::LockExclusive)?;
        if path.exists() {
            return tree.add_unpacked_layer(path);
        }
        remove_path(&staging_path).with_path(&staging_path)?;
        let unpack = || {
            let mut writer = LayerWriter::new(tree, staging_path.clone(), self.options.limits)?;
            indexes.into_iter().try_for_each(|index| self.apply_archive(&mut writer, index))?;
            writer.commit(path)
        };
        unpack().inspect_err(|_| drop(remove_path(&staging_path)))
    }

    fn apply_archive(&mut self, writer: &mut LayerWriter, index: usize) -> Result<()> {
        let (Blob { location, digest, size }, diff_id) = &self.archives[index];
        let mut compressed = DigestReader::new(ProgressReader {
            inner: self.store.open(location)?.take(*size),
            progress: Progress {
                layer_index: index,
                layer_count: self.archives.len(),
                byte_count: 0,
                total_bytes: *size,
            },
            report_progress: self.options.report_progress,
        });
        let result =
            decompress(&mut compressed).map_err(ImageError::ReadLayer).and_then(|contents| {
                let mut contents = DigestReader::new(contents);
                writer.apply_archive(&mut contents).map(|()| contents.finish())
            });
        // A wrong digest explains any error in the contents, but a limit must not wait for the rest.
        if !matches!(result, Err(ImageError::TooLarge(_) | ImageError::TooManyEntries(_))) {
            let to_error = |error| ImageError::Read { location: location.clone(), error };
            io::copy(&mut compressed, &mut io::sink()).map_err(to_error)?;
            digest.map_or(Ok(()), |expected| compressed.finish().verify(expected, location))?;
        }
        result?.verify(*diff_id, location)
    }
}
