//! Opens and replaces files in directories where a config writer may have put anything.

use std::fs::{File, Metadata};
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use ravelin_tpm_protocol::FileError;
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

const SYSFS_MAGIC: fs::FsWord = 0x6265_6572;
/// Opening a FIFO or a device can block or have an effect, so the type is checked first.
const PATH_FLAGS: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

/// Opens one of the helper's own files. Neither it nor its directory may be a symlink.
pub fn open_helper_file(path: &Path) -> Result<OwnedFd, FileError> {
    reopen_regular_file(open_without_following(path)?)
}

/// Returns the metadata of one of the helper's own files, or of a symlink at `path`. No symlink is
/// followed, since its target may be on a hung file system.
pub fn get_helper_file_metadata(path: &Path) -> io::Result<Metadata> {
    File::from(open_without_following(path)?).metadata()
}

/// Opens `path` with `O_PATH`, following a symlink neither there nor at its directory.
fn open_without_following(path: &Path) -> Result<OwnedFd, Errno> {
    let (directory, file_name) = open_parent(path)?;
    fs::openat(directory, file_name, PATH_FLAGS | OFlags::NOFOLLOW, Mode::empty())
}

/// Opens a file that root named on the command line, following symlinks.
pub fn open_trusted_path(path: &Path) -> Result<OwnedFd, FileError> {
    reopen_regular_file(fs::open(path, PATH_FLAGS, Mode::empty())?)
}

/// Opens a regular file at a `path` that an untrusted user chose. No symlink is followed, and no
/// file of the kernel's is opened, since reading one can have an effect.
pub fn open_untrusted_path(path: &Path) -> Result<OwnedFd, FileError> {
    let file = fs::openat2(fs::CWD, path, PATH_FLAGS, Mode::empty(), ResolveFlags::NO_SYMLINKS)?;
    // Files in debugfs, tracefs and securityfs report a size of 0.
    if fs::fstat(&file)?.st_size == 0
        || [fs::PROC_SUPER_MAGIC, SYSFS_MAGIC].contains(&fs::fstatfs(&file)?.f_type)
    {
        return Err(FileError::NotRegular);
    }
    reopen_regular_file(file)
}

/// Replaces `path` atomically and durably. The TPM lock serializes writers.
pub fn replace_file(path: &Path, bytes: &[u8], mode: u32) -> io::Result<()> {
    if let Some(directory) = path.parent() {
        // If this fails for any reason but that it exists, so does the next step.
        let _ = fs::mkdir(directory, Mode::from(0o755));
    }
    let (directory, file_name) = open_parent(path)?;
    let temporary_name = file_name.with_extension("new");
    let remove_temporary = || _ = fs::unlinkat(&directory, &temporary_name, AtFlags::empty());
    remove_temporary();
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let mut file = File::from(fs::openat(&directory, &temporary_name, flags, Mode::from(mode))?);
    let result = file.write_all(bytes).and_then(|()| {
        fs::fchmod(&file, Mode::from(mode))?;
        file.sync_all()?;
        fs::renameat(&directory, &temporary_name, &directory, file_name)?;
        Ok(fs::fsync(&directory)?)
    });
    result.inspect_err(|_| remove_temporary())
}

/// Opens the directory of `path`, which must not be a symlink, and returns it with the file name.
fn open_parent(path: &Path) -> Result<(OwnedFd, &Path), Errno> {
    let (directory, file_name) = path.parent().zip(path.file_name()).ok_or(Errno::ISDIR)?;
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok((fs::open(directory, flags, Mode::empty())?, Path::new(file_name)))
}

/// Reopens the `O_PATH` descriptor `file` for reading, if it is a regular file.
fn reopen_regular_file(file: OwnedFd) -> Result<OwnedFd, FileError> {
    if FileType::from_raw_mode(fs::fstat(&file)?.st_mode) != FileType::RegularFile {
        return Err(FileError::NotRegular);
    }
    // Without NONBLOCK, a lease on the file would block this.
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    Ok(fs::open(format!("/proc/self/fd/{}", file.as_raw_fd()), flags, Mode::empty())?)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn metadata_follows_no_symlink_at_the_file_or_its_directory() {
        let directory = tempfile::tempdir().unwrap();
        let get_path = |name| directory.path().join(name);
        replace_file(&get_path("state/secrets"), b"vault", 0o600).unwrap();
        symlink("secrets", get_path("state/file-symlink")).unwrap();
        symlink("state", get_path("directory-symlink")).unwrap();
        let get_metadata = |name| get_helper_file_metadata(&get_path(name));
        assert!(get_metadata("state/secrets").unwrap().is_file());
        assert!(get_metadata("state/file-symlink").unwrap().is_symlink());
        assert!(get_metadata("directory-symlink/secrets").is_err());
    }
}
