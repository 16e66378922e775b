//! File content, named by its SHA-256, and checked against that name before use.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, ErrorKind, Seek, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use fleetd_shared::digest::{Content, Digest, Hasher, hex, random};
use fleetd_shared::fs::{self, StagedFile};

use crate::cannot_write;

/// From this many files on, one sync of the whole file system is quicker than one for each.
const MANY_FILES: usize = 16;

/// A folder of files that are named by their digests.
#[derive(Debug, Clone)]
pub struct Blobs {
    directory: PathBuf,
}

impl Blobs {
    pub fn open(directory: &Path) -> io::Result<Self> {
        fs::create_private_dir(directory)?;
        Ok(Self { directory: directory.into() })
    }

    pub fn directory(&self) -> &Path {
        &self.directory
    }

    /// Whoever reads from this path checks the content.
    pub fn path(&self, digest: Digest) -> PathBuf {
        self.directory.join(digest.to_string())
    }

    /// Opens a blob, once it has been read to its end. One that is lost is `NotFound`, or else `InvalidData`.
    pub fn file(&self, digest: Digest) -> io::Result<File> {
        let lost = |kind, how| io::Error::new(kind, format!("the server's copy is {how}; publish it again"));
        let path = self.path(digest);
        let file = fs::if_exists(File::open(&path)).map_err(|error| fs::at(&path, "read", error))?;
        let mut file = file.ok_or_else(|| lost(ErrorKind::NotFound, "missing"))?;
        if !Content::read(&file).is_ok_and(|content| content.digest == digest) {
            return Err(lost(ErrorKind::InvalidData, "damaged"));
        }
        file.rewind().map(|()| file)
    }

    pub fn size(&self, digest: Digest) -> Option<u64> {
        Some(self.path(digest).metadata().ok()?.len())
    }

    /// Whether a blob is here and whole. Asking counts as use, so that a sweep spares what is about to be named.
    pub fn touch(&self, digest: Digest) -> bool {
        self.file(digest).map(|file| file.set_modified(SystemTime::now())).is_ok()
    }

    pub fn upload(&self) -> io::Result<Upload> {
        let staged = self.in_folder(|| StagedFile::new(&self.directory))?;
        Ok(Upload { staged, hasher: Hasher::default(), blobs: self.clone() })
    }

    pub fn put(&self, bytes: &[u8]) -> io::Result<Digest> {
        let digest = Digest::of(bytes);
        if !self.touch(digest) {
            let mut upload = self.upload()?;
            upload.write_all(bytes)?;
            upload.finish()?;
        }
        Ok(digest)
    }

    /// Many files share one sync. None has its name before that, so a blob that is here survives a power cut.
    pub fn put_all(&self, files: &[Vec<u8>]) -> io::Result<()> {
        if files.len() < MANY_FILES {
            return files.iter().try_for_each(|bytes| self.put(bytes).map(drop));
        }
        let batch = hex(&random::<8>());
        let staged = |number: usize| self.directory.join(format!(".{batch}-{number}"));
        let write = || {
            let folder = File::open(&self.directory)?;
            for (number, bytes) in files.iter().enumerate() {
                File::options().write(true).create_new(true).mode(0o600).open(staged(number))?.write_all(bytes)?;
            }
            nix::unistd::syncfs(&folder)?;
            for (number, bytes) in files.iter().enumerate() {
                std::fs::rename(staged(number), self.path(Digest::of(bytes)))?;
            }
            folder.sync_all()
        };
        self.in_folder(write).inspect_err(|_| (0..files.len()).for_each(|it| drop(std::fs::remove_file(staged(it)))))
    }

    /// The folder may have been lost while the server ran.
    fn in_folder<T>(&self, write: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        fs::create_private_dir(&self.directory)?;
        write().map_err(|error| cannot_write(&self.directory, error))
    }

    /// Removes what is not in `live` and has not been used for `grace`.
    pub fn sweep(&self, live: &HashSet<Digest>, grace: Duration) -> io::Result<()> {
        for entry in fs::if_exists(std::fs::read_dir(&self.directory))?.into_iter().flatten() {
            let entry = entry?;
            if entry.file_name().to_string_lossy().parse().is_ok_and(|digest| live.contains(&digest)) {
                continue;
            }
            let Some(metadata) = fs::if_exists(entry.metadata())? else { continue };
            if metadata.modified()?.elapsed().is_ok_and(|unused| unused >= grace) {
                std::fs::remove_file(entry.path())?;
            }
        }
        Ok(())
    }
}

/// A blob that is being written.
pub struct Upload {
    staged: StagedFile,
    hasher: Hasher,
    blobs: Blobs,
}

impl Write for Upload {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.hasher.update(bytes);
        self.staged.file().write_all(bytes).map_err(|error| cannot_write(&self.blobs.directory, error))?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Upload {
    /// It takes the place of a damaged blob of the same name.
    pub fn finish(self) -> io::Result<Content> {
        let content = self.hasher.finish();
        let committed = self.staged.commit(&self.blobs.path(content.digest), 0o600);
        committed.map(|()| content).map_err(|error| cannot_write(&self.blobs.directory, error))
    }
}
