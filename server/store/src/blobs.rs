//! File content, named by its SHA-256.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use fleetd_shared::digest::{Content, Digest, Hasher};
use fleetd_shared::fs::{self, StagedFile};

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

    pub fn path(&self, digest: Digest) -> PathBuf {
        self.directory.join(digest.to_string())
    }

    /// The size of a blob, if it is here. Asking counts as use, so that a sweep spares what is about to be named.
    pub fn touch(&self, digest: Digest) -> Option<u64> {
        let file = File::open(self.path(digest)).ok()?;
        let _ = file.set_modified(SystemTime::now());
        Some(file.metadata().ok()?.len())
    }

    pub fn upload(&self) -> io::Result<Upload> {
        Ok(Upload { staged: StagedFile::new(&self.directory)?, hasher: Hasher::default(), blobs: self.clone() })
    }

    pub fn put(&self, bytes: &[u8]) -> io::Result<Digest> {
        let digest = Digest::of(bytes);
        if self.touch(digest).is_none() {
            fs::write_atomic(&self.path(digest), bytes, 0o600)?;
        }
        Ok(digest)
    }

    /// Removes what is not in `live` and has not been used for `grace`.
    pub fn sweep(&self, live: &HashSet<Digest>, grace: Duration) -> io::Result<()> {
        for entry in std::fs::read_dir(&self.directory)? {
            let entry = entry?;
            let is_live = entry.file_name().to_string_lossy().parse().is_ok_and(|digest| live.contains(&digest));
            if !is_live && entry.metadata()?.modified()?.elapsed().is_ok_and(|unused| unused >= grace) {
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
        self.staged.file().write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Upload {
    pub fn finish(self) -> io::Result<Content> {
        let content = self.hasher.finish();
        self.staged.commit(&self.blobs.path(content.digest), 0o600).map(|()| content)
    }
}
