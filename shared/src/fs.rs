//! The one way that fleetd writes its own files.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use nix::fcntl::{AT_FDCWD, AtFlags, OFlag};
use tempfile::TempPath;

const STAGED_PREFIX: &str = ".fleetd-";

/// A file that nobody sees until it is whole and on disk. Where the file system allows, it has no name until then, so
/// a crash leaves nothing behind.
pub struct StagedFile {
    file: File,
    directory: PathBuf,
    name: Option<TempPath>,
}

impl StagedFile {
    pub fn new(directory: &Path) -> io::Result<Self> {
        let nameless =
            File::options().read(true).write(true).mode(0o600).custom_flags(OFlag::O_TMPFILE.bits()).open(directory);
        let (file, name) = match nameless {
            Ok(file) if by_descriptor(&file).exists() => (file, None),
            _ => {
                let (file, name) = tempfile::Builder::new().prefix(STAGED_PREFIX).tempfile_in(directory)?.into_parts();
                (file, Some(name))
            }
        };
        Ok(Self { file, directory: directory.into(), name })
    }

    pub fn file(&mut self) -> &mut File {
        &mut self.file
    }

    /// Gives it a passing name with this ending, for another program to read it by.
    pub fn name(&mut self, ending: &str) -> io::Result<&Path> {
        let name = self.take_name(ending)?;
        Ok(self.name.insert(name))
    }

    fn take_name(&mut self, ending: &str) -> io::Result<TempPath> {
        if let Some(name) = self.name.take_if(|name| name.to_string_lossy().ends_with(ending)) {
            return Ok(name);
        }
        let link = |path: &Path| {
            Ok(nix::unistd::linkat(AT_FDCWD, &by_descriptor(&self.file), AT_FDCWD, path, AtFlags::AT_SYMLINK_FOLLOW)?)
        };
        Ok(tempfile::Builder::new()
            .prefix(STAGED_PREFIX)
            .suffix(ending)
            .make_in(&self.directory, link)?
            .into_temp_path())
    }

    pub fn commit(mut self, path: &Path, mode: u32) -> io::Result<()> {
        self.file.set_permissions(Permissions::from_mode(mode))?;
        self.file.sync_all()?;
        self.take_name("")?.persist(path)?;
        sync_directory(parent(path))
    }

    /// For one of many files, after which the caller syncs the file system once.
    pub fn commit_unsynced(mut self, path: &Path, mode: u32) -> io::Result<()> {
        self.file.set_permissions(Permissions::from_mode(mode))?;
        Ok(self.take_name("")?.persist(path)?)
    }
}

/// A path that leads to an open file, whatever has become of its name.
pub fn by_descriptor(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

pub fn write_atomic(path: &Path, bytes: &[u8], mode: u32) -> io::Result<()> {
    let write = || {
        let mut staged = StagedFile::new(parent(path))?;
        staged.file().write_all(bytes)?;
        staged.commit(path, mode)
    };
    write().map_err(|error| at(path, "write", error))
}

pub fn sync_directory(directory: &Path) -> io::Result<()> {
    File::open(directory)?.sync_all()
}

/// Creates a directory, and any parents, that only this user can enter.
pub fn create_private_dir(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path).map_err(|error| at(path, "create", error))
}

/// Reads a secret file, first making it with `make` if it is missing.
pub fn read_or_create(path: &Path, make: impl FnOnce() -> Vec<u8>) -> io::Result<Vec<u8>> {
    match if_exists(fs::read(path)).map_err(|error| at(path, "read", error))? {
        Some(bytes) => Ok(bytes),
        None => {
            let bytes = make();
            write_atomic(path, &bytes, 0o600)?;
            Ok(bytes)
        }
    }
}

/// Reads a regular file that is no larger than `limit`.
pub fn read_limited(path: &Path, limit: usize) -> io::Result<Vec<u8>> {
    let metadata = fs::metadata(path)?;
    if !metadata.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    if metadata.len() > limit as u64 {
        return Err(io::Error::other(format!("it is larger than the limit of {}", crate::limits::bytes(limit))));
    }
    let mut bytes = Vec::with_capacity(metadata.len() as usize);
    File::open(path)?.take(limit as u64).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Turns "not found" into `None`.
pub fn if_exists<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
    }
}

/// Adds the path and the action to an error, and keeps its kind.
pub fn at(path: &Path, action: &str, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("cannot {action} {}: {error}", path.display()))
}

fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
