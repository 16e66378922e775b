//! A fleet directory as the server stores it: a list of paths, whose contents are blobs.

use std::collections::BTreeSet;
use std::io::{self, Read};
use std::sync::OnceLock;

use fleetd_shared::digest::{Content, Digest};
use fleetd_shared::edition::Edition;
use fleetd_shared::tree::{Tree, USUAL_MODE, keys_under};
use fleetd_store::Blobs;

use crate::api::Manifest;

impl Manifest {
    pub(crate) fn digests(&self) -> BTreeSet<Digest> {
        self.files.values().map(|entry| entry.content.digest).collect()
    }
}

pub(super) fn read_manifest(blobs: &Blobs, snapshot: Digest) -> io::Result<Manifest> {
    Ok(serde_json::from_str(&io::read_to_string(blobs.file(snapshot)?)?)?)
}

/// Paths are only ever keys. What is opened is named by a digest.
pub(super) struct StoredTree {
    manifest: Manifest,
    blobs: Blobs,
    /// A planner's own files, which are kept apart.
    pub proposed: Option<Blobs>,
    /// The error of the first file that could not be opened.
    pub first_loss: OnceLock<String>,
}

impl StoredTree {
    pub fn new(manifest: Manifest, blobs: Blobs) -> Self {
        Self { manifest, blobs, proposed: None, first_loss: OnceLock::new() }
    }
}

impl Tree for StoredTree {
    fn paths(&self, prefix: &str) -> Vec<&str> {
        keys_under(&self.manifest.files, prefix)
    }

    fn contains(&self, path: &str) -> bool {
        self.manifest.files.contains_key(path)
    }

    fn open(&self, path: &str) -> io::Result<Box<dyn Read + Send>> {
        let note = |error: &io::Error| drop(self.first_loss.set(format!("cannot read {}: {error}", self.shown(path))));
        let digest = self.content(path)?.digest;
        let blobs = self.proposed.as_ref().filter(|proposed| proposed.size(digest).is_some()).unwrap_or(&self.blobs);
        Ok(Box::new(blobs.file(digest).inspect_err(note)?))
    }

    fn content(&self, path: &str) -> io::Result<Content> {
        Ok(self.manifest.files.get(path).ok_or(io::ErrorKind::NotFound)?.content)
    }

    fn edition(&self) -> Edition {
        self.manifest.edition
    }

    fn mode(&self, path: &str) -> u32 {
        self.manifest.files.get(path).and_then(|entry| entry.mode).map_or(USUAL_MODE, |mode| mode & 0o777)
    }

    fn empty_folders(&self) -> Vec<&str> {
        self.manifest.empty_folders.iter().map(String::as_str).collect()
    }

    fn shown(&self, path: &str) -> String {
        self.manifest.files.get(path).and_then(|entry| entry.origin.clone()).unwrap_or_else(|| path.into())
    }
}
