//! Resolves paths through directories whose modes an untrusted process may have changed.

use std::fs::Metadata;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// The number of symlinks that Linux follows in one path.
const MAX_SYMLINKS: usize = 40;
/// How far the clock of file timestamps may lag.
const TIMESTAMP_GRANULARITY: Duration = Duration::from_millis(10);

/// A file of this user's whose mode may have prevented a lookup.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("the mode of {0:?} prevents a lookup")]
pub struct HiddenPathError(pub PathBuf);

/// Returns the result of `lookup`, which accesses `path`, or `None` if it finds nothing.
///
/// A path that is hidden by the mode of one of this user's own files is an error, not absent: any
/// process of the user could have set that mode, and could restore it before it is read here.
pub fn look_up<T>(
    path: &Path,
    lookup: impl FnOnce() -> io::Result<T>,
) -> Result<Option<T>, HiddenPathError> {
    try_lookup(lookup, |start_time| {
        check_modes(path, start_time)?;
        check_modes(&resolve(Path::new(""), path, &mut Vec::new())?, start_time)
    })
}

/// Runs `lookup`. If permission is denied, `check` gets the time at which it started.
fn try_lookup<T>(
    lookup: impl FnOnce() -> io::Result<T>,
    check: impl FnOnce(SystemTime) -> Result<(), HiddenPathError>,
) -> Result<Option<T>, HiddenPathError> {
    let start_time = SystemTime::now() - TIMESTAMP_GRANULARITY;
    match lookup() {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            check(start_time).map(|()| None)
        }
        result => Ok(result.ok()),
    }
}

/// Fails if the mode of one of this user's files may have hidden `path` at any time since
/// `start_time`. Follows no symlink.
fn check_modes(path: &Path, start_time: SystemTime) -> Result<(), HiddenPathError> {
    let is_owned_by_user =
        |metadata: &Metadata| metadata.uid() == rustix::process::geteuid().as_raw();
    let visible =
        path.ancestors().filter_map(|ancestor| Some((ancestor, ancestor.symlink_metadata().ok()?)));
    let mut visible = visible.peekable();
    if visible
        .peek()
        .is_some_and(|(ancestor, metadata)| *ancestor != path && !is_owned_by_user(metadata))
    {
        return Ok(());
    }
    let could_hide = |(ancestor, metadata): &(&Path, Metadata)| {
        let required_bits =
            if *ancestor == path { 0o400 } else { 0 } | if metadata.is_dir() { 0o100 } else { 0 };
        let change_time =
            Duration::new(metadata.ctime().max(0) as u64, metadata.ctime_nsec() as u32);
        is_owned_by_user(metadata)
            && (metadata.mode() & required_bits != required_bits
                || UNIX_EPOCH + change_time >= start_time)
    };
    visible.find(could_hide).map_or(Ok(()), |(ancestor, _)| Err(HiddenPathError(ancestor.into())))
}

/// Resolves `path` relative to `directory`, which contains no symlink. The result need not exist.
/// Appends each symlink that it traverses to `symlinks`.
pub fn resolve(
    directory: &Path,
    path: &Path,
    symlinks: &mut Vec<PathBuf>,
) -> Result<PathBuf, HiddenPathError> {
    let mut resolved = directory.to_owned();
    let mut remainder = path.to_owned();
    let mut symlinks_left = MAX_SYMLINKS;
    loop {
        let mut components = remainder.components();
        let Some(component) = components.next() else { return Ok(resolved) };
        push_component(&mut resolved, component);
        let target = if symlinks_left > 0 && matches!(component, Component::Normal(_)) {
            try_lookup(|| resolved.read_link(), |start_time| check_modes(&resolved, start_time))?
        } else {
            None
        };
        remainder = match target {
            Some(target) => {
                symlinks_left -= 1;
                symlinks.push(resolved.clone());
                resolved.pop();
                target.join(components.as_path())
            }
            None => components.as_path().into(),
        };
    }
}

/// Joins `path` to `directory`, and removes `.` and `..` without accessing the file system.
pub fn normalize_lexically(directory: &Path, path: &Path) -> PathBuf {
    let mut normalized = directory.to_owned();
    path.components().for_each(|component| push_component(&mut normalized, component));
    normalized
}

fn push_component(path: &mut PathBuf, component: Component) {
    match component {
        Component::CurDir => {}
        Component::ParentDir => _ = path.pop(),
        _ => path.push(component),
    }
}

#[cfg(test)]
mod tests {
    use std::fs::{Permissions, set_permissions};
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn denied_lookup_is_an_error_only_if_the_users_own_mode_may_have_caused_it() {
        // A relative path has no ancestor that other processes modify.
        let temporary = tempfile::tempdir_in(".").unwrap();
        let directory = Path::new(temporary.path().file_name().unwrap());
        let set_mode = |mode| set_permissions(directory, Permissions::from_mode(mode)).unwrap();
        let deny_lookup = |concurrent_change: &dyn Fn()| {
            std::thread::sleep(TIMESTAMP_GRANULARITY * 2);
            look_up(&directory.join("name"), || {
                concurrent_change();
                Err::<(), _>(ErrorKind::PermissionDenied.into())
            })
        };
        assert_eq!(deny_lookup(&|| ()), Ok(None));
        set_mode(0o600);
        assert_eq!(deny_lookup(&|| ()), Err(HiddenPathError(directory.into())));
        assert_eq!(deny_lookup(&|| set_mode(0o700)), Err(HiddenPathError(directory.into())));
    }
}
