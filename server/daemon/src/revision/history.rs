//! The revisions that the server keeps, and the loaded forms of those in use.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io::ErrorKind::{InvalidData, NotFound, UnexpectedEof};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fleetd_shared::digest::Digest;
use fleetd_shared::limits;
use fleetd_shared::names::NodeId;
use fleetd_shared::sync::lock;
use fleetd_shared::tree::MemoryTree;
use fleetd_store::{Files, Record, Store, Table, Touched};
use jiff::Timestamp;
use tokio::task::spawn_blocking;

use super::loaded::{Assigned, Loaded};
use super::placement::Placement;
use super::snapshot::StoredTree;
use super::{Manifest, Revision};
use crate::api::{RevisionInfo, Stored};
use crate::error::{Error, Result};
use crate::keyring::Keyring;

const PLACEMENT: &str = "machines";
const WORKING_COPIES_KEPT: usize = 4;
/// A working copy's files must outlast the longest job that may be using them.
const UNUSED_FILES_KEPT: Duration = Duration::from_secs(24 * 3600);

impl Record for RevisionInfo {
    type Key = u64;
    const TABLE: &'static str = "revisions";
}

pub(crate) struct Revisions {
    history: Table<RevisionInfo>,
    placement: Table<Placement>,
    loaded: Mutex<Arc<Loaded>>,
    loading: tokio::sync::Mutex<()>,
    working_copies: Mutex<VecDeque<Arc<Revision>>>,
    empty: Arc<Revision>,
    files: Files,
    keyring: Arc<Keyring>,
}

impl Revisions {
    pub async fn load(store: &Store, keyring: Arc<Keyring>) -> Result<Self> {
        Ok(Self {
            history: Table::load(store).await?,
            placement: Table::load(store).await?,
            loaded: Mutex::default(),
            loading: tokio::sync::Mutex::default(),
            working_copies: Mutex::default(),
            empty: Arc::new(Revision::load(Arc::new(MemoryTree::default()), None)?),
            files: store.files.clone(),
            keyring,
        })
    }

    pub fn loaded(&self) -> Arc<Loaded> {
        lock(&self.loaded).clone()
    }

    pub fn watch(&self) -> Arc<Touched<String>> {
        self.placement.watch()
    }

    pub fn of(&self, id: &NodeId) -> Option<Assigned> {
        self.loaded().of(id)
    }

    pub fn of_or_empty(&self, id: &NodeId) -> Arc<Revision> {
        self.of(id).map_or_else(|| self.empty.clone(), |assigned| assigned.revision)
    }

    pub fn for_fleet(&self) -> Option<Arc<Revision>> {
        self.loaded().for_fleet()
    }

    pub async fn open_newest(&self) -> Result<Arc<Revision>> {
        match self.newest() {
            Some(newest) => self.open(newest.snapshot).await,
            None => Ok(self.empty.clone()),
        }
    }

    /// The newest revision in use that declares a site, and so has its current credentials.
    pub fn with_site(&self, site: &str) -> Option<Arc<Revision>> {
        let declares_it =
            |revision: &&Arc<Revision>| revision.fleet.sites.get(site).is_some_and(|site| site.mistake().is_none());
        self.loaded().in_use.values().rfind(declares_it).cloned()
    }

    /// The machines that any revision in use declares.
    pub fn declared_ids(&self) -> BTreeSet<NodeId> {
        self.loaded().in_use.values().flat_map(|revision| revision.fleet.machines.keys().cloned()).collect()
    }

    /// The sites of the newest revision, and of the one for newcomers.
    pub fn site_names(&self) -> BTreeSet<String> {
        let loaded = self.loaded();
        loaded.newest().iter().chain(&loaded.for_fleet()).flat_map(|it| it.fleet.sites.keys().cloned()).collect()
    }

    pub fn newest(&self) -> Option<RevisionInfo> {
        self.history.all().pop().map(|(_, info)| RevisionInfo::clone(&info))
    }

    /// The oldest first.
    pub fn all(&self) -> Vec<RevisionInfo> {
        self.history.all().iter().map(|(_, info)| RevisionInfo::clone(info)).collect()
    }

    pub fn refuse_other_fleet(&self, working_copy: &Revision) -> Result<()> {
        let name = working_copy.fleet.settings.name.as_ref();
        let Some(served) = self.newest().and_then(|newest| newest.fleet).filter(|served| Some(served) != name) else {
            return Ok(());
        };
        let this = name.map_or("has no `fleet.name`".into(), |name| format!("is the fleet `{name}`"));
        Err(Error::Conflict(format!(
            "this directory {this}, and the server runs `{served}`; check -C and --server, or pass --force"
        )))
    }

    /// Stores a manifest, once every file in it is here.
    pub async fn store(&self, manifest: Manifest) -> Result<Stored> {
        if manifest.files.len() > limits::REVISION_FILES {
            return Err(Error::Invalid(format!(
                "the directory has more than the limit of {} files",
                limits::REVISION_FILES
            )));
        }
        let missing = self.files.missing(manifest.digests()).await?;
        if !missing.is_empty() {
            return Ok(Stored { snapshot: None, missing: missing.into_iter().collect() });
        }
        self.files.fetch(manifest.digests()).await?;
        let blobs = self.files.local.clone();
        let store = move || {
            let mut files = manifest.files.iter();
            match files.find(|(_, entry)| blobs.touch(entry.content.digest) != Some(entry.content.size)) {
                Some((path, _)) => {
                    Err(Error::Invalid(format!("{path} has another size than is stated; send it again")))
                }
                None => Ok(blobs.put(&serde_json::to_vec(&manifest).map_err(std::io::Error::from)?)?),
            }
        };
        let snapshot = spawn_blocking(store).await??;
        self.files.share(snapshot).await?;
        Ok(Stored { snapshot: Some(snapshot), missing: Vec::new() })
    }

    async fn manifest(&self, snapshot: Digest) -> Result<Manifest> {
        self.files.fetch([snapshot].into()).await?;
        let blobs = self.files.local.clone();
        let manifest = spawn_blocking(move || Manifest::read(&blobs, snapshot)).await?;
        manifest.map_err(|error| match error.kind() {
            NotFound | InvalidData | UnexpectedEof => {
                Error::Invalid(format!("cannot read the snapshot {snapshot}: {error}"))
            }
            _ => error.into(),
        })
    }

    /// With the manifests themselves.
    pub async fn files_of(&self, snapshots: Vec<Digest>) -> Result<BTreeSet<Digest>> {
        let mut digests = BTreeSet::from_iter(snapshots.iter().copied());
        for snapshot in snapshots {
            digests.extend(self.manifest(snapshot).await?.digests());
        }
        Ok(digests)
    }

    pub async fn open(&self, snapshot: Digest) -> Result<Arc<Revision>> {
        let is_it = |revision: &&Arc<Revision>| revision.snapshot == Some(snapshot);
        let in_use = self.loaded().in_use.values().find(is_it).cloned();
        if let Some(revision) = in_use.or_else(|| lock(&self.working_copies).iter().find(is_it).cloned()) {
            return Ok(revision);
        }
        let manifest = self.manifest(snapshot).await?;
        self.files.fetch(manifest.digests()).await?;
        let (blobs, key) = (self.files.local.clone(), self.keyring.keys().secrets.clone());
        let load = move || {
            let revision = Revision::load(Arc::new(StoredTree { manifest, blobs }), Some(&key))?;
            Result::<_>::Ok(Arc::new(Revision { snapshot: Some(snapshot), ..revision }))
        };
        let revision = spawn_blocking(load).await??;
        let mut working_copies = lock(&self.working_copies);
        working_copies.push_front(revision.clone());
        working_copies.truncate(WORKING_COPIES_KEPT);
        Ok(revision)
    }

    /// Gives a working copy its number, and moves machines to it. The caller holds the apply lock.
    pub async fn publish(
        &self,
        snapshot: Digest,
        author: &str,
        commit: Option<String>,
        machines: Option<&[NodeId]>,
        run: bool,
    ) -> Result<u64> {
        let revision = self.open(snapshot).await?;
        let number = match self.newest() {
            Some(newest) if newest.snapshot == snapshot && newest.commit == commit => newest.number,
            newest => {
                let number = newest.map_or(1, |newest| newest.number + 1);
                let fleet = revision.fleet.settings.name.clone();
                let info =
                    RevisionInfo { number, snapshot, fleet, author: author.into(), commit, time: Timestamp::now() };
                // The lock ends with a server's session, so it alone cannot keep a number from being given twice.
                if !self.history.update(&number, |slot| *slot.get_or_insert_with(|| info.clone()) == info).await? {
                    return Err(Error::Conflict("someone else has just published; run this again".into()));
                }
                number
            }
        };
        self.placement
            .update(&PLACEMENT.into(), |placement| placement.get_or_insert_default().place(number, machines, run))
            .await?;
        Ok(number)
    }

    /// Moves some machines, or with `None` all but those `left`, to a revision that has its number, and asks them to
    /// run. The caller holds the apply lock.
    pub async fn return_to(&self, number: u64, machines: Option<&[NodeId]>, left: &[NodeId]) -> Result<()> {
        self.placement
            .update(&PLACEMENT.into(), |placement| placement.get_or_insert_default().run_except(number, machines, left))
            .await?;
        Ok(())
    }

    /// Loads the revisions that machines have and those in `also`, and unloads the rest. If that changes anything, it
    /// returns what was loaded before.
    pub async fn refresh(&self, also: BTreeSet<u64>) -> Result<Option<Arc<Loaded>>> {
        let _turn = self.loading.lock().await;
        let (before, placement) = (self.loaded(), self.placement.get(PLACEMENT).unwrap_or_default());
        // After a rollback no machine may be on the newest, which still has the sites' current credentials.
        let wanted = placement.revisions().into_iter().chain(also).chain(self.newest().map(|it| it.number)).collect();
        if before.wanted == wanted && before.placement == placement && !before.is_partial {
            return Ok(None);
        }
        let (mut in_use, mut is_partial) = (BTreeMap::new(), false);
        for info in wanted.iter().filter_map(|number| self.history.get(number)) {
            match self.open(info.snapshot).await {
                Ok(revision) => drop(in_use.insert(info.number, revision)),
                Err(passing @ Error::Unavailable(_)) => return Err(passing),
                Err(Error::Internal(error)) => {
                    log::error!("revision {} cannot be loaded for now: {error}", info.number);
                    is_partial = true;
                }
                Err(error) => log::error!("revision {} cannot be loaded, so publish again: {error}", info.number),
            }
        }
        *lock(&self.loaded) = Arc::new(Loaded { placement, wanted, in_use, is_partial });
        Ok(Some(before))
    }

    /// Forgets the oldest revisions. The caller holds the apply lock.
    pub async fn trim(&self) -> Result<()> {
        let (history, loaded) = (self.history.all(), self.loaded());
        for (number, _) in history.iter().rev().skip(limits::REVISIONS).filter(|(it, _)| !loaded.wanted.contains(it)) {
            self.history.remove(number).await?;
        }
        Ok(())
    }

    /// Removes the files that no revision names, and that nobody has used lately.
    pub async fn sweep(&self) -> Result<()> {
        lock(&self.working_copies).clear();
        let live = self.files_of(self.all().iter().map(|info| info.snapshot).collect()).await?;
        Ok(self.files.sweep(live.into_iter().collect(), UNUSED_FILES_KEPT).await?)
    }
}
