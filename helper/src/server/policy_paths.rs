//! Resolves the symlinks in a policy's own paths, except any that a caller could have created.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::sync::mpsc;
use std::time::Duration;

use ravelin_policy::deny::ResolvedDeny;
use ravelin_proto::pattern::Pattern;
use ravelin_proto::status::Trust;

/// How long resolving the denies may take, since their paths may be on a hung file system.
const RESOLVE_TIMEOUT: Duration = Duration::from_secs(2);

/// Resolves each of `denies`. One without an entry must be assumed to match any path.
pub fn resolve_denies(denies: &[Pattern]) -> Vec<Option<ResolvedDeny>> {
    let is_conclusive = |deny: &ResolvedDeny| {
        let is_inaccessible = |error: io::Error| error.kind() == io::ErrorKind::PermissionDenied;
        let prefixes = deny.forms.iter().map(|(prefix, glob)| prefix.join(glob));
        prefixes.into_iter().all(|path| {
            path.to_str().is_some() && !path.symlink_metadata().is_err_and(is_inaccessible)
        }) && deny.symlinks.iter().all(|path| path.to_str().is_some())
    };
    let (sender, receiver) = mpsc::channel();
    let denies = denies.to_vec();
    let _ = std::thread::Builder::new().spawn(move || {
        let resolve = |pattern| {
            ResolvedDeny::resolve(pattern, &ravelin_sandbox::host::LocalFilesystem)
                .ok()
                .filter(is_conclusive)
        };
        sender.send(denies.iter().map(resolve).collect())
    });
    receiver.recv_timeout(RESOLVE_TIMEOUT).unwrap_or_default()
}

/// Replaces each path that `trust` allows with its target.
pub fn resolve_policy_paths(trust: &mut Trust) {
    let allows = &mut trust.allows;
    let lists = [&mut allows.read, &mut allows.write, &mut allows.sockets, &mut allows.images];
    for path in lists.into_iter().flatten() {
        // A path that still contains a symlink matches no request, since requested paths have none.
        if let Some(resolved) = resolve_root_symlinks(Path::new(path), 8)
            .and_then(|resolved| resolved.into_os_string().into_string().ok())
        {
            *path = resolved;
        }
    }
}

/// Resolves `path` only as far as its directories are writable by root alone.
fn resolve_root_symlinks(path: &Path, remaining_symlinks: u32) -> Option<PathBuf> {
    let mut resolved = PathBuf::new();
    let mut components = path.components();
    while let Some(component) = components.next() {
        match component {
            Component::ParentDir => drop(resolved.pop()),
            name => resolved.push(name),
        }
        match resolved.symlink_metadata() {
            Ok(metadata) if metadata.is_symlink() => {
                let target = resolved.with_file_name(resolved.read_link().ok()?);
                return resolve_root_symlinks(
                    &target.join(components),
                    remaining_symlinks.checked_sub(1)?,
                );
            }
            Ok(metadata) if metadata.uid() == 0 && metadata.mode() & 0o022 == 0 => {}
            _ => break,
        }
    }
    resolved.extend(components);
    ravelin_policy::host::is_normalized_absolute(&resolved).then_some(resolved)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn symlink_in_a_world_writable_directory_is_not_followed() {
        let symlink_path =
            std::env::temp_dir().join(format!("ravelin-symlink-{}", std::process::id()));
        std::os::unix::fs::symlink("/etc", &symlink_path).unwrap();
        let resolved = resolve_root_symlinks(&symlink_path, 8);
        std::fs::remove_file(&symlink_path).unwrap();
        assert_eq!(resolved, Some(symlink_path));
        assert_eq!(
            resolve_root_symlinks("/var/run/absent".as_ref(), 8),
            Some("/run/absent".into())
        );
    }
}
