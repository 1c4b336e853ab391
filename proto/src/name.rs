//! The names of overlays, snapshots, profiles and homes.

pub const MAX_NAME_BYTES: usize = 64;

/// Whether `name` is usable as one path component.
pub fn is_valid_name(name: &str) -> bool {
    name.len() <= MAX_NAME_BYTES
        && name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
}
