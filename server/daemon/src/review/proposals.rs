//! Planners' files. They are kept apart from the store, in a folder of a fixed size, so they cannot fill the disk, reach
//! a backup or be published.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use fleetd_shared::digest::Digest;
use fleetd_shared::edition::Edition;
use fleetd_shared::limits;
use fleetd_shared::sync::lock;
use fleetd_store::Blobs;
use tokio::task::spawn_blocking;

use crate::api::{Manifest, Stored};
use crate::error::{Error, Result};

/// Even an empty file takes this much of a disk.
const BLOCK: u64 = 4096;

pub(crate) struct Proposals {
    /// It is made when it is first needed.
    pub(super) folder: PathBuf,
    /// Held from making room until that room is used.
    writing: Arc<Mutex<()>>,
}

impl Proposals {
    pub(super) fn new(folder: PathBuf) -> Self {
        Self { folder, writing: Arc::default() }
    }

    pub async fn put_all(&self, files: Vec<Vec<u8>>) -> Result<()> {
        let writing = self.writing.clone();
        self.in_folder(move |blobs| {
            let _writing = lock(&writing);
            let needed: u64 = files.iter().map(|file| on_disk(file.len() as u64)).sum();
            shrink(blobs.directory(), (limits::PROPOSALS as u64).saturating_sub(needed))?;
            Ok(blobs.put_all(&files)?)
        })
        .await
    }

    /// Stores a manifest, once each of its files is here or among the `published`.
    pub(super) async fn store(&self, manifest: Manifest, published: HashSet<Digest>) -> Result<Stored> {
        let manifest = Manifest { edition: Edition::CURRENT, ..manifest };
        let listing = serde_json::to_vec(&manifest).map_err(io::Error::from)?;
        let missing = self.in_folder(move |blobs| missing(blobs, &manifest, &published)).await?;
        if !missing.is_empty() {
            return Ok(Stored { snapshot: None, missing });
        }
        let snapshot = Digest::of(&listing);
        self.put_all(vec![listing]).await?;
        Ok(Stored { snapshot: Some(snapshot), missing })
    }

    /// It is checked again, since any file that a planner sent can be named as a manifest.
    pub(super) async fn manifest(&self, snapshot: Digest, published: HashSet<Digest>) -> Result<Manifest> {
        self.in_folder(move |blobs| {
            let gone = || Error::invalid("this server does not have those files", "run the command again");
            blobs.size(snapshot).filter(|size| *size <= limits::PLANNER_REQUEST as u64).ok_or_else(gone)?;
            let listing = blobs.file(snapshot).and_then(io::read_to_string).map_err(|_| gone())?;
            let manifest = serde_json::from_str(&listing).map_err(|_| gone())?;
            if missing(blobs, &manifest, &published)?.is_empty() { Ok(manifest) } else { Err(gone()) }
        })
        .await
    }

    async fn in_folder<T: Send + 'static>(&self, work: impl FnOnce(&Blobs) -> Result<T> + Send + 'static) -> Result<T> {
        let folder = self.folder.clone();
        spawn_blocking(move || work(&Blobs::open(&folder)?)).await?
    }
}

fn on_disk(size: u64) -> u64 {
    size.max(1).div_ceil(BLOCK).saturating_mul(BLOCK)
}

/// The store is not asked, so a planner can neither find nor read what someone else has sent and not published.
fn missing(blobs: &Blobs, manifest: &Manifest, published: &HashSet<Digest>) -> Result<Vec<Digest>> {
    let too_much = |cause: String| Err(Error::invalid(cause, "have an operator make this plan"));
    if manifest.files.len() + manifest.empty_folders.len() > limits::REVISION_FILES {
        return Err(Error::Invalid(
            format!("the directory has more than the limit of {} files", limits::REVISION_FILES).into(),
        ));
    }
    let mut own = BTreeMap::new();
    for (path, entry) in manifest.files.iter().filter(|(_, entry)| !published.contains(&entry.content.digest)) {
        if entry.content.size > limits::PROPOSED_FILE as u64 {
            return too_much(format!(
                "{path:.200} is over a planner's limit of {}",
                limits::bytes(limits::PROPOSED_FILE)
            ));
        }
        own.insert(entry.content.digest, on_disk(entry.content.size));
    }
    if own.values().sum::<u64>() > limits::PROPOSAL as u64 {
        return too_much(format!("the new files are over a planner's limit of {}", limits::bytes(limits::PROPOSAL)));
    }
    Ok(own.into_keys().filter(|digest| !blobs.touch(*digest)).collect())
}

/// Removes the files that were used longest ago, until the rest take no more than `room`.
fn shrink(folder: &Path, room: u64) -> io::Result<()> {
    let mut files = Vec::new();
    for entry in std::fs::read_dir(folder)? {
        let entry = entry?;
        let metadata = entry.metadata()?;
        files.push((metadata.modified()?, on_disk(metadata.len()), entry.path()));
    }
    files.sort();
    let mut taken = 0;
    for (_, size, path) in files.into_iter().rev() {
        taken += size;
        if taken > room {
            std::fs::remove_file(path)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, SystemTime};

    use super::*;

    #[test]
    fn the_oldest_files_make_way_and_an_empty_one_counts() {
        let folder = tempfile::tempdir().unwrap();
        for (name, size, age) in [("oldest", 0, 30), ("old", 1, 20), ("new", BLOCK + 1, 10)] {
            let file = std::fs::File::create(folder.path().join(name)).unwrap();
            file.set_len(size).unwrap();
            file.set_modified(SystemTime::now() - Duration::from_secs(age)).unwrap();
        }
        shrink(folder.path(), 3 * BLOCK).unwrap();
        assert_eq!(["oldest", "old", "new"].map(|name| folder.path().join(name).exists()), [false, true, true]);
    }
}
