//! Fleet directories as they are stored: taken in, opened, and swept away when nothing names them.

use std::collections::{HashSet, VecDeque};
use std::io::ErrorKind::{InvalidData, NotFound, UnexpectedEof};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fleetd_shared::digest::{Content, Digest};
use fleetd_shared::edition::Edition;
use fleetd_shared::limits;
use fleetd_shared::sync::lock;
use fleetd_shared::tree::Tree;
use fleetd_store::Files;
use tokio::task::spawn_blocking;

use super::Revision;
use super::snapshot::{StoredTree, read_manifest};
use crate::api::{Entry, Manifest, ScopeLimit, Stored};
use crate::error::{Error, Result};
use crate::keyring::Keyring;
use crate::secrets::{KeptSecrets, SECRETS_FILE, SecretsFile, SecretsKey, Vault};

const KEPT_OPEN: usize = 4;
/// A working copy's files must outlast the longest job that may be using them.
const UNUSED_FILES_KEPT: Duration = Duration::from_secs(24 * 3600);

pub(crate) struct Snapshots {
    pub files: Files,
    pub(super) kept_secrets: Arc<KeptSecrets>,
    keyring: Arc<Keyring>,
    /// The most recently opened first.
    open: Mutex<VecDeque<Arc<Revision>>>,
    /// Thousands of runs may want the same one at once.
    opening: tokio::sync::Mutex<()>,
}

impl Snapshots {
    pub(super) fn new(files: Files, keyring: Arc<Keyring>) -> Self {
        Self {
            files,
            kept_secrets: Arc::default(),
            keyring,
            open: Mutex::default(),
            opening: tokio::sync::Mutex::default(),
        }
    }

    /// Stores a manifest that a client sent. Whatever it says, today's rules apply to it.
    pub async fn store(&self, manifest: Manifest) -> Result<Stored> {
        self.store_as_it_is(Manifest { edition: Edition::CURRENT, limit: None, ..manifest }).await
    }

    /// Stores a manifest, once every file in it is here.
    async fn store_as_it_is(&self, manifest: Manifest) -> Result<Stored> {
        if manifest.files.len() + manifest.empty_folders.len() > limits::REVISION_FILES {
            let cause = format!("the directory has more than the limit of {} files", limits::REVISION_FILES);
            return Err(Error::Invalid(cause.into()));
        }
        let missing = self.files.missing(manifest.digests()).await?;
        if !missing.is_empty() {
            return Ok(Stored { snapshot: None, missing: missing.into_iter().collect() });
        }
        let blobs = self.files.local.clone();
        let store = move || {
            let mut files = manifest.files.iter();
            match files.find(|(_, entry)| blobs.size(entry.content.digest) != Some(entry.content.size)) {
                Some((path, _)) => {
                    Err(Error::invalid(format!("{path} has another size than is stated"), "send it again"))
                }
                None => Ok(blobs.put(&serde_json::to_vec(&manifest).map_err(std::io::Error::from)?)?),
            }
        };
        let snapshot = spawn_blocking(store).await??;
        self.files.share(snapshot).await?;
        Ok(Stored { snapshot: Some(snapshot), missing: Vec::new() })
    }

    /// Stores a copy of a snapshot, in which one file has this text.
    pub async fn with_file(&self, snapshot: Digest, path: &str, text: String) -> Result<Digest> {
        let mut manifest = self.manifest(snapshot).await?;
        let content = Content::of(text.as_bytes());
        let blobs = self.files.local.clone();
        spawn_blocking(move || blobs.put(text.as_bytes())).await??;
        self.files.share(content.digest).await?;
        manifest.files.insert(path.into(), Entry { content, origin: None, mode: None });
        self.store_copy(manifest).await
    }

    /// Stores a copy of a snapshot, which has this limit.
    pub async fn with_limit(&self, snapshot: Digest, limit: ScopeLimit) -> Result<Digest> {
        self.store_copy(Manifest { limit: Some(limit), ..self.manifest(snapshot).await? }).await
    }

    async fn store_copy(&self, manifest: Manifest) -> Result<Digest> {
        let stored = self.store_as_it_is(manifest).await?;
        stored.snapshot.ok_or_else(|| Error::conflict("files of that revision are missing", "publish it again"))
    }

    pub async fn manifest(&self, snapshot: Digest) -> Result<Manifest> {
        self.files.fetch([snapshot].into()).await?;
        let blobs = self.files.local.clone();
        let manifest = spawn_blocking(move || read_manifest(&blobs, snapshot)).await?;
        manifest.map_err(|error| match error.kind() {
            NotFound | InvalidData | UnexpectedEof => {
                Error::Lost(format!("cannot read the snapshot {snapshot}: {error}").into())
            }
            _ => error.into(),
        })
    }

    pub async fn manifest_unless_lost(&self, snapshot: Digest) -> Result<Option<Manifest>> {
        match self.manifest(snapshot).await {
            Err(Error::Lost(_)) => Ok(None),
            other => other.map(Some),
        }
    }

    /// With the manifests themselves. One that is lost names no files.
    pub async fn files_of(&self, snapshots: Vec<Digest>) -> Result<HashSet<Digest>> {
        let mut digests = HashSet::from_iter(snapshots.iter().copied());
        for snapshot in snapshots {
            digests.extend(self.manifest_unless_lost(snapshot).await?.iter().flat_map(Manifest::digests));
        }
        Ok(digests)
    }

    pub fn secrets_key(&self) -> Arc<SecretsKey> {
        self.keyring.keys().secrets.clone()
    }

    /// Without fetching or loading the snapshot's other files.
    pub async fn secrets_file(&self, snapshot: Digest) -> Result<SecretsFile> {
        let manifest = self.manifest(snapshot).await?;
        let Some(entry) = manifest.files.get(SECRETS_FILE) else { return Ok(SecretsFile::default()) };
        self.files.fetch([entry.content.digest].into()).await?;
        let tree = StoredTree::new(manifest, self.files.local.clone());
        Ok(spawn_blocking(move || SecretsFile::parse(&tree.source(SECRETS_FILE)?)).await??)
    }

    pub(super) async fn open(&self, snapshot: Digest) -> Result<Arc<Revision>> {
        let cached = || lock(&self.open).iter().find(|revision| revision.snapshot == Some(snapshot)).cloned();
        if let Some(revision) = cached() {
            return Ok(revision);
        }
        let _opening = self.opening.lock().await;
        if let Some(revision) = cached() {
            return Ok(revision);
        }
        let manifest = self.manifest(snapshot).await?;
        self.files.fetch(manifest.digests()).await?;
        let limit = manifest.limit.clone();
        let tree = Arc::new(StoredTree::new(manifest, self.files.local.clone()));
        let (key, read) = (self.secrets_key(), tree.clone());
        let revision = spawn_blocking(move || {
            Revision::load_with(read, limit, |file, credentials| Vault::open(file, Some(&key), credentials))
        })
        .await?;
        // Loading puts up with some files that cannot be read, and the next publish would not mend what it made.
        if let Some(loss) = tree.first_loss.get() {
            return Err(Error::Lost(loss.clone().into()));
        }
        let revision = Arc::new(Revision { snapshot: Some(snapshot), ..revision? });
        revision.vault.add_kept(&self.kept_secrets);
        let mut open = lock(&self.open);
        open.push_front(revision.clone());
        open.truncate(KEPT_OPEN);
        Ok(revision)
    }

    /// Removes the files that none of the `kept` snapshots names, and that nobody has used lately.
    pub(super) async fn sweep(&self, kept: Vec<Digest>) -> Result<()> {
        lock(&self.open).clear();
        let live = self.files_of(kept).await?;
        Ok(self.files.sweep(live, UNUSED_FILES_KEPT).await?)
    }
}
