//! Adds a sandbox's overlay to its request, and hides the store from every sandbox.

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use ravelin_proto::image::format_layer_id;
use ravelin_proto::overlay::{MountError, OverlayRequest, OverlayTree};
use ravelin_proto::request::{Access, FilesystemMode, Request, WirePath};
use ravelin_storage::apply::recover;
use ravelin_storage::diff::{record_mount, save_rules};
use ravelin_storage::overlay::{MountOptions, validate_name};
use ravelin_sys::file::open_path_no_symlinks;
use ravelin_sys::symlink::resolve;
use rustix::fs::CWD;
use rustix::io::Errno;

use super::locate_store;
use crate::caller::CallerContext;
use crate::{Error, Result, Sandbox, Via};

/// Makes `request` hide the caller's `directory`. If a grant contains it, creates it, since only
/// what exists can be covered.
pub fn hide_directory(request: &mut Request, directory: &Path) -> Result<()> {
    let resolved = match open_path_no_symlinks(CWD, directory) {
        Err(Errno::LOOP) => {
            resolve(Path::new("/"), directory, &mut Vec::new()).unwrap_or(directory.into())
        }
        _ => directory.into(),
    };
    let granted = request.paths.iter().map(|rule| &rule.path);
    let mut is_granted = false;
    for grant in granted.chain(request.checked_trees.iter().map(|tree| &tree.0)) {
        if grant.starts_with(directory) || grant.starts_with(&resolved) {
            return Err(Error::Invalid(format!(
                "cannot grant {grant:?}: no sandbox may access {directory:?}, which is Ravelin's"
            )));
        }
        is_granted |= directory.starts_with(grant) || resolved.starts_with(grant);
    }
    if is_granted && request.filesystem_mode == FilesystemMode::Private {
        // If this user cannot create it, nor can a command.
        let _ = DirBuilder::new().recursive(true).mode(0o700).create(&resolved);
    }
    request.hidden_directories.push(WirePath(resolved));
    Ok(())
}

/// Lists the outermost granted directories that `request` can write.
fn list_write_trees(request: &Request) -> Result<Vec<PathBuf>> {
    let rules = request.paths.iter().filter(|rule| rule.access == Access::Write);
    let canonicalize = |path: &Path| {
        let to_error = |error| Error::Invalid(format!("cannot grant {path:?}: {error}"));
        path.canonicalize().map_err(to_error)
    };
    let mut paths = rules.map(|rule| canonicalize(&rule.path)).collect::<Result<Vec<_>>>()?;
    paths.sort();
    paths.dedup_by(|path, outer| path.starts_with(outer));
    let mut trees = Vec::new();
    for path in paths {
        let file_type = path.metadata()?.file_type();
        if file_type.is_file()
            || file_type.is_dir() && (path.parent().is_none() || path.starts_with("/dev"))
        {
            return Err(Error::Invalid(format!(
                "an overlay cannot cover {path:?}: --write must name an ordinary directory, or a \
                 file inside another --write directory"
            )));
        }
        // A device or a FIFO stores nothing.
        trees.extend(file_type.is_dir().then_some(path));
    }
    Ok(trees)
}

impl Sandbox {
    /// Adds the overlay's name to `request`, with the write grants so far as its trees. Creates no
    /// overlay: [`prepare_overlay`] completes it.
    pub(crate) fn describe_overlay(
        &self,
        request: &mut Request,
        caller: &CallerContext,
    ) -> Result<()> {
        hide_directory(request, locate_store(caller).root())?;
        let Some(name) = &self.overlay else {
            let error = Error::Invalid("--overlay-size needs --overlay".into());
            return self.overlay_size.map_or(Ok(()), |_| Err(error));
        };
        validate_name(name)?;
        if self.via == Via::Landlock {
            return Err(Error::from_request_error(MountError::NoMountNamespace));
        }
        let to_tree = |path| OverlayTree { key: String::new(), path };
        request.overlay = Some(OverlayRequest {
            name: name.clone(),
            trees: list_write_trees(request)?.into_iter().map(to_tree).collect(),
            size_limit: self.overlay_size,
            ..OverlayRequest::default()
        });
        Ok(())
    }
}

/// Creates the overlay of `request` if necessary, and adds its layers.
pub fn prepare_overlay(
    mut request: Request,
    caller: &CallerContext,
    is_session: bool,
    uses_helper: bool,
) -> Result<Request> {
    let Some(OverlayRequest { name, trees, size_limit, .. }) = request.overlay.take() else {
        return Ok(request);
    };
    let write_trees: Vec<_> = trees.into_iter().map(|tree| tree.path).collect();
    let read_rules = request.paths.iter().filter(|rule| rule.access == Access::Read);
    let read_trees: Vec<_> = read_rules.flat_map(|rule| rule.path.canonicalize()).collect();
    let top_layer = request.image.as_ref().and_then(|image| image.layers.first());
    let image_digest = top_layer.map(format_layer_id);
    let options = MountOptions {
        write_trees: &write_trees,
        read_trees: &read_trees,
        image_digest: image_digest.as_deref(),
        size_limit,
    };
    let mut overlay = locate_store(caller).open_or_create(&name)?;
    recover(&mut overlay)?;
    let prepared = overlay.prepare_mount(&options)?;
    save_rules(&overlay, &write_trees, &request, uses_helper)?;
    record_mount(&overlay, is_session)?;
    let protected_paths = Vec::from_iter(request.protect.iter().map(|protected| &*protected.path));
    let removed_paths = overlay.list_removed_paths(&protected_paths)?;
    let removed_paths = removed_paths.into_iter().map(WirePath).collect();
    request.overlay =
        Some(OverlayRequest { serves_restore: is_session, removed_paths, ..prepared });
    Ok(request)
}
