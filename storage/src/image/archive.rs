//! Local images: an OCI layout, an archive of one, or an archive of `docker save`.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::{Component, Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use serde::Deserialize;

use super::digest::Digest;
use super::error::PathContext;
use super::manifest::{
    Blob, BlobStore, Descriptor, ImageBlobs, Manifest, parse_document, resolve_manifest,
};
use super::{Cache, ImageError, Limits, Reference, Result};

const GZIP_MAGIC: &[u8] = b"\x1f\x8b";
const ZSTD_MAGIC: &[u8] = b"\x28\xb5\x2f\xfd";
const BUFFER_BYTES: usize = 128 << 10;
const MAX_MEMBER_COUNT: usize = 1 << 16;
const TAG_ANNOTATION: &str = "org.opencontainers.image.ref.name";

pub enum LocalStore {
    Directory(PathBuf),
    Archive { file: File, members: BTreeMap<PathBuf, Member> },
}

pub enum Member {
    File {
        offset: u64,
        size: u64,
    },
    /// `docker save` stores a repeated layer as a link to its first copy.
    Link(PathBuf),
}

/// One image in the `manifest.json` of `docker save`.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct SavedImage {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Vec<String>,
}

/// Returns the contents of `reader`, which is compressed with gzip or zstd or not at all.
pub fn decompress<'a>(mut reader: impl Read + 'a) -> io::Result<Box<dyn BufRead + 'a>> {
    let mut magic = Vec::new();
    reader.by_ref().take(ZSTD_MAGIC.len() as u64).read_to_end(&mut magic)?;
    let input =
        BufReader::with_capacity(BUFFER_BYTES, io::Cursor::new(magic.clone()).chain(reader));
    Ok(if magic.starts_with(GZIP_MAGIC) {
        Box::new(BufReader::with_capacity(
            BUFFER_BYTES,
            flate2::bufread::MultiGzDecoder::new(input),
        ))
    } else if magic == ZSTD_MAGIC {
        Box::new(BufReader::with_capacity(BUFFER_BYTES, zstd::Decoder::with_buffer(input)?))
    } else {
        Box::new(input)
    })
}

/// Returns `path` relative to the root, with no `.` or `..`. The root's parent is the root.
pub fn normalize_member_path(path: &Path) -> PathBuf {
    let mut normalized = PathBuf::new();
    for component in path.components() {
        match component {
            Component::Normal(name) => normalized.push(name),
            Component::ParentDir => drop(normalized.pop()),
            _ => {}
        }
    }
    normalized
}

fn index_members(file: &File) -> io::Result<BTreeMap<PathBuf, Member>> {
    let mut members = BTreeMap::new();
    for entry in tar::Archive::new(file).entries_with_seek()?.take(MAX_MEMBER_COUNT) {
        let entry = entry?;
        let path = normalize_member_path(&entry.path()?);
        let member = match entry.link_name()? {
            Some(target) if entry.header().entry_type().is_symlink() => {
                Member::Link(normalize_member_path(&path.join("..").join(target)))
            }
            Some(target) => Member::Link(normalize_member_path(&target)),
            None => Member::File { offset: entry.raw_file_position(), size: entry.size() },
        };
        members.insert(path, member);
    }
    Ok(members)
}

/// Whether `name` is the tag or the reference `requested`.
fn is_same_tag(name: &str, requested: &str) -> bool {
    let parse = |text: &str| text.parse::<Reference>().ok();
    name == requested || parse(name).is_some_and(|reference| Some(reference) == parse(requested))
}

/// Returns the `items` that have the tag `requested`. With none requested, returns all if they are
/// one image, and otherwise those with the tag `latest`.
fn select_by_tag<T>(
    mut items: Vec<T>,
    requested: Option<&str>,
    list_tags: impl Fn(&T) -> Vec<String>,
) -> Result<Vec<T>> {
    let all_tags = Vec::from_iter(items.iter().map(&list_tags));
    if requested.is_some() || all_tags.windows(2).any(|pair| pair[0] != pair[1]) {
        let requested = requested.unwrap_or("latest");
        items.retain(|item| list_tags(item).iter().any(|tag| is_same_tag(tag, requested)));
    }
    if items.is_empty() { Err(ImageError::UnknownTag(all_tags.concat())) } else { Ok(items) }
}

impl LocalStore {
    /// Opens the image at `path`. A compressed archive is first decompressed into `cache`.
    pub fn open_path(path: &Path, cache: &Cache, limits: Limits) -> Result<Self> {
        if path.is_dir() {
            return Ok(Self::Directory(path.into()));
        }
        let mut file = File::open(path).with_path(path)?;
        let mut magic = [0; 4];
        file.read_exact(&mut magic).or(Err(ImageError::NotAnImage(path.into())))?;
        file.rewind().with_path(path)?;
        if magic.starts_with(GZIP_MAGIC) || magic == ZSTD_MAGIC {
            let directory = cache.get_temporary_path("");
            let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
            let mut copy =
                File::from(rustix::fs::open(&directory, flags, Mode::RUSR).with_path(&directory)?);
            let mut contents =
                decompress(file).with_path(path)?.take(limits.max_size.saturating_add(1));
            if io::copy(&mut contents, &mut copy).with_path(path)? > limits.max_size {
                return Err(ImageError::TooLarge(limits.max_size));
            }
            copy.rewind().with_path(&directory)?;
            file = copy;
        }
        let members = index_members(&file).with_path(path)?;
        Ok(Self::Archive { file, members })
    }

    /// Opens the file at `location`, and returns it with its size.
    fn open_file(&self, location: &str) -> Result<(Box<dyn Read + '_>, u64)> {
        let relative_path = normalize_member_path(location.as_ref());
        match self {
            Self::Directory(directory) => {
                let path = directory.join(relative_path);
                if !path.is_file() {
                    return Err(ImageError::MissingFile(location.into()));
                }
                let file = File::open(&path).with_path(&path)?;
                let size = file.metadata().with_path(&path)?.len();
                Ok((Box::new(file), size))
            }
            Self::Archive { file, members } => {
                let member = match members.get(&relative_path) {
                    Some(Member::Link(target)) => members.get(target),
                    member => member,
                };
                let Some(Member::File { offset, size }) = member else {
                    return Err(ImageError::MissingFile(location.into()));
                };
                let mut file: &File = file;
                file.seek(SeekFrom::Start(*offset)).with_path(location)?;
                Ok((Box::new(file.take(*size)), *size))
            }
        }
    }

    /// Finds the image with `tag` in this store, which was opened from `path`.
    pub fn resolve_image(&mut self, path: &Path, tag: Option<&str>) -> Result<ImageBlobs> {
        // A recent `docker save` also writes an index, which may list platforms that it left out.
        if let Ok((file, _)) = self.open_file("manifest.json") {
            let images = parse_document(file, "manifest.json", None)?.0;
            let list_tags = |image: &SavedImage| image.repo_tags.clone().unwrap_or_default();
            return self
                .describe_saved_image(select_by_tag(images, tag, list_tags)?.swap_remove(0));
        }
        let (file, _) = self.open_file("index.json").map_err(|error| match error {
            ImageError::MissingFile(_) => ImageError::NotAnImage(path.into()),
            error => error,
        })?;
        let mut index: Manifest = parse_document(file, "index.json", None)?.0;
        let list_tags = |descriptor: &Descriptor| {
            let annotations = descriptor.annotations.iter();
            annotations.filter_map(|annotations| annotations.get(TAG_ANNOTATION).cloned()).collect()
        };
        index.manifests =
            Some(select_by_tag(index.manifests.take().unwrap_or_default(), tag, list_tags)?);
        resolve_manifest(self, index)
    }

    fn describe_saved_image(&self, image: SavedImage) -> Result<ImageBlobs> {
        let to_blob = |location: String| {
            // A file that is named by a digest has that of its contents.
            let stem = Path::new(&location).file_stem().unwrap_or_default().to_string_lossy();
            let digest = format!("sha256:{stem}").parse().ok();
            let size = self.open_file(&location)?.1;
            Ok(Blob { location, digest, size })
        };
        Ok(ImageBlobs {
            configuration: to_blob(image.config)?,
            layers: image.layers.into_iter().map(to_blob).collect::<Result<_>>()?,
        })
    }
}

impl BlobStore for LocalStore {
    fn locate(&self, digest: Digest, _is_manifest: bool) -> String {
        format!("blobs/sha256/{}", hex::encode(digest.0))
    }

    fn open(&mut self, location: &str) -> Result<Box<dyn Read + '_>> {
        self.open_file(location).map(|(file, _)| file)
    }
}
