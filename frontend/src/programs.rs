//! Locates Ravelin's installed programs.

#[cfg(target_os = "linux")]
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
#[cfg(target_os = "linux")]
use std::sync::OnceLock;

/// Where Ravelin's programs are installed.
const INSTALL_DIRECTORIES: [&str; 6] = [
    "/usr/sbin",
    "/usr/libexec",
    "/usr/bin",
    "/usr/local/sbin",
    "/usr/local/libexec",
    "/usr/local/bin",
];

pub fn find_installed_program(program: &str) -> Option<PathBuf> {
    INSTALL_DIRECTORIES
        .iter()
        .map(|directory| Path::new(directory).join(program))
        .find(|path| path.exists())
}

/// The files of the directory that [`set_program_directory`] named.
#[cfg(target_os = "linux")]
static BUNDLED_PROGRAMS: OnceLock<Vec<(PathBuf, FileVersion)>> = OnceLock::new();

/// A file's inode number and change time, which no unprivileged process can preserve in a write.
#[cfg(target_os = "linux")]
type FileVersion = (u64, i64, i64);

#[cfg(target_os = "linux")]
fn get_file_version(path: &Path) -> Option<FileVersion> {
    let metadata = path.metadata().ok()?;
    Some((metadata.ino(), metadata.ctime(), metadata.ctime_nsec()))
}

/// Makes the library look for `ravelin` and its sibling programs in `directory` first. It is for a
/// package that carries them. Only the first successful call has an effect.
///
/// A program that is modified after this call is not executed: `directory` may be inside a tree
/// that a sandbox can write, such as a project's virtual environment.
#[cfg(target_os = "linux")]
pub fn set_program_directory(directory: impl AsRef<Path>) -> std::io::Result<()> {
    let mut programs = Vec::new();
    for entry in directory.as_ref().canonicalize()?.read_dir()? {
        let entry = entry?;
        if entry.file_name().as_encoded_bytes().starts_with(b"ravelin") {
            let path = entry.path();
            programs.extend(get_file_version(&path).map(|version| (path, version)));
        }
    }
    BUNDLED_PROGRAMS.get_or_init(|| programs);
    Ok(())
}

/// Finds one of Ravelin's programs. If a package carries it, only that copy is used. Otherwise it
/// is beside this process's own program, or in a system directory.
#[cfg(target_os = "linux")]
pub fn find_program(name: &str) -> Option<PathBuf> {
    let mut bundled_programs = BUNDLED_PROGRAMS.get().into_iter().flatten();
    if let Some((path, version)) = bundled_programs.find(|(path, _)| path.ends_with(name)) {
        return (get_file_version(path) == Some(*version)).then(|| path.clone());
    }
    let sibling = std::env::current_exe().ok().map(|program| program.with_file_name(name));
    sibling.filter(|path| path.exists()).or_else(|| crate::programs::find_installed_program(name))
}

/// Whether a package carries `name`, in which case [`find_program`] fails only after a change.
#[cfg(target_os = "linux")]
pub fn is_bundled(name: &str) -> bool {
    BUNDLED_PROGRAMS.get().into_iter().flatten().any(|(path, _)| path.ends_with(name))
}
