//! Home directories from `/etc/passwd`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

const NAME_FIELD: usize = 0;
const UID_FIELD: usize = 2;
const HOME_FIELD: usize = 5;

/// Returns the home directory of this process's user.
pub fn read_own_home() -> Option<PathBuf> {
    find_home(UID_FIELD, rustix::process::geteuid().as_raw().to_string().as_bytes())
}

/// Returns the home directory of the user `name`.
pub fn read_user_home(name: &[u8]) -> Option<PathBuf> {
    find_home(NAME_FIELD, name)
}

fn find_home(field_index: usize, value: &[u8]) -> Option<PathBuf> {
    std::fs::read("/etc/passwd").ok()?.split(|byte| *byte == b'\n').find_map(|line| {
        let get_field = |index| line.split(|byte| *byte == b':').nth(index);
        let home = (get_field(field_index)? == value).then(|| get_field(HOME_FIELD))??;
        Some(OsStr::from_bytes(home).into())
    })
}
