//! Container images for tests: those of `tests/images/build`, and layouts of hand-assembled layers.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use serde_json::{Value, json};
use tar::{EntryType, Header};

use crate::machine::run_checked;
use crate::{get_source_root, report_skip};

/// Returns the directory that `tests/images/build` fills. If that script fails, reports a skip and
/// returns `None`, or panics in CI.
pub fn get_image_fixtures() -> Option<&'static Path> {
    static DIRECTORY: LazyLock<Result<PathBuf, String>> = LazyLock::new(|| {
        let output = Command::new(get_source_root().join("tests/images/build")).output().unwrap();
        match output.status.success() {
            true => Ok(String::from_utf8(output.stdout).unwrap().trim_end().into()),
            false => Err(String::from_utf8_lossy(&output.stderr).into()),
        }
    });
    if let Err(reason) = &*DIRECTORY {
        assert!(std::env::var_os("CI").is_none(), "CI needs the test images: {reason}");
        report_skip(&format!("no test images: {reason}"));
    }
    DIRECTORY.as_deref().ok()
}

pub fn format_digest(bytes: &[u8]) -> String {
    format!("sha256:{}", hex::encode(ring::digest::digest(&ring::digest::SHA256, bytes)))
}

/// Returns the uncompressed archive of the only layer of the layout `name` in `fixtures`.
pub fn read_fixture_layer(fixtures: &Path, name: &str) -> Vec<u8> {
    let blobs = fixtures.join(name).join("blobs/sha256").read_dir().unwrap();
    let largest = blobs.map(Result::unwrap).max_by_key(|blob| blob.metadata().unwrap().len());
    run_checked(Command::new("gzip").arg("-dc").arg(largest.unwrap().path()))
}

/// Returns a header that is not validated, so that it can have `..` or an absolute path.
pub fn build_header(
    entry_type: EntryType,
    path: &str,
    size: u64,
    mode: u32,
    target: &str,
) -> Header {
    let mut header = Header::new_gnu();
    header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
    header.as_old_mut().linkname[..target.len()].copy_from_slice(target.as_bytes());
    header.set_entry_type(entry_type);
    header.set_size(size);
    header.set_mode(mode);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(1_000_000_000 + path.len() as u64);
    header.set_device_major(1).unwrap();
    header.set_device_minor(3).unwrap();
    header.set_cksum();
    header
}

/// Returns a layer's archive. Each of `entries` is `PATH/`, `PATH = CONTENTS`, `PATH -> TARGET` for a
/// symlink, `PATH => TARGET` for a hard link, `PATH |` for a FIFO, `PATH !` for a device, or the
/// path of an empty file. An octal mode and a space may precede it.
pub fn build_layer(entries: &[&str]) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for entry in entries {
        let parse_mode = |(mode, rest)| Some((u32::from_str_radix(mode, 8).ok()?, rest));
        let (mode, entry) = entry.split_once(' ').and_then(parse_mode).unwrap_or((0o755, entry));
        let fields = Vec::from_iter(entry.splitn(3, ' '));
        let (entry_type, contents, target) = match fields[1..] {
            [] if entry.ends_with('/') => (EntryType::Directory, "", ""),
            [] => (EntryType::Regular, "", ""),
            ["=", contents] => (EntryType::Regular, contents, ""),
            ["->", target] => (EntryType::Symlink, "", target),
            ["=>", target] => (EntryType::Link, "", target),
            ["|"] => (EntryType::Fifo, "", ""),
            ["!"] => (EntryType::Char, "", ""),
            _ => panic!("malformed entry {entry:?}"),
        };
        let header = build_header(entry_type, fields[0], contents.len() as u64, mode, target);
        builder.append(&header, contents.as_bytes()).unwrap();
    }
    builder.into_inner().unwrap()
}

/// An OCI layout that a test writes.
pub struct Layout {
    pub path: PathBuf,
}

impl Layout {
    pub fn create(path: PathBuf) -> Self {
        fs::create_dir_all(path.join("blobs/sha256")).unwrap();
        fs::write(path.join("oci-layout"), r#"{"imageLayoutVersion":"1.0.0"}"#).unwrap();
        Self { path }
    }

    /// Creates a layout whose tag `latest` has `layers`, and `settings` as its process's settings.
    pub fn create_with_image(path: PathBuf, layers: &[Vec<u8>], settings: Value) -> Self {
        let layout = Self::create(path);
        layout.set_tags(&[("latest", layout.add_image(layers, settings, get_architecture()))]);
        layout
    }

    pub fn get_blob_path(&self, digest: &str) -> PathBuf {
        self.path.join("blobs").join(digest.replace(':', "/"))
    }

    /// Returns the descriptor of the new blob. `media_type` follows OCI's prefix.
    pub fn add_blob(&self, media_type: &str, contents: &[u8]) -> Value {
        let digest = format_digest(contents);
        fs::write(self.get_blob_path(&digest), contents).unwrap();
        let media_type = format!("application/vnd.oci.image.{media_type}");
        json!({ "mediaType": media_type, "digest": digest, "size": contents.len() })
    }

    /// Returns the descriptor of the new manifest. The second layer, and every second one after it,
    /// is compressed with gzip.
    pub fn add_image(&self, layers: &[Vec<u8>], settings: Value, architecture: &str) -> Value {
        let add_layer = |(index, layer): (usize, &Vec<u8>)| {
            if index % 2 == 0 {
                return self.add_blob("layer.v1.tar", layer);
            }
            let mut encoder =
                flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
            encoder.write_all(layer).unwrap();
            self.add_blob("layer.v1.tar+gzip", &encoder.finish().unwrap())
        };
        let diff_ids = Vec::from_iter(layers.iter().map(|layer| format_digest(layer)));
        let configuration = json!({
            "os": "linux",
            "architecture": architecture,
            "config": settings,
            "rootfs": { "type": "layers", "diff_ids": diff_ids },
        });
        let manifest = json!({
            "schemaVersion": 2,
            "config": self.add_blob("config.v1+json", configuration.to_string().as_bytes()),
            "layers": Vec::from_iter(layers.iter().enumerate().map(add_layer)),
        });
        let mut descriptor = self.add_blob("manifest.v1+json", manifest.to_string().as_bytes());
        descriptor["platform"] = json!({ "os": "linux", "architecture": architecture });
        descriptor
    }

    /// Replaces the index by one with these tags and descriptors.
    pub fn set_tags(&self, tags: &[(&str, Value)]) {
        let annotate = |(tag, descriptor): &(&str, Value)| {
            let mut descriptor = descriptor.clone();
            descriptor["annotations"] = json!({ "org.opencontainers.image.ref.name": tag });
            descriptor
        };
        let index =
            json!({ "schemaVersion": 2, "manifests": Vec::from_iter(tags.iter().map(annotate)) });
        fs::write(self.path.join("index.new"), index.to_string()).unwrap();
        fs::rename(self.path.join("index.new"), self.path.join("index.json")).unwrap();
    }
}

/// Returns this machine's architecture, as an image names it.
pub fn get_architecture() -> &'static str {
    if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" }
}
