//! The revisions that the server keeps, and the loaded forms of those in use.

use std::collections::{BTreeMap, BTreeSet, HashSet, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fleetd_provision::fleet::Site;
use fleetd_shared::digest::Digest;
use fleetd_shared::limits;
use fleetd_shared::names::NodeId;
use fleetd_shared::sync::lock;
use fleetd_shared::tree::MemoryTree;
use fleetd_store::{Blobs, Record, Store, Table};
use jiff::Timestamp;
use tokio::sync::watch;
use tokio::task::spawn_blocking;

use super::placement::Placement;
use super::snapshot::StoredTree;
use super::{Manifest, Revision};
use crate::api::{RevisionInfo, Stored};
use crate::error::{Error, Result};
use crate::machines::LastRun;
use crate::secrets::SecretsKey;

const PLACEMENT: &str = "machines";
const WORKING_COPIES_KEPT: usize = 4;
/// A working copy's files must outlast the longest job that may be using them.
const UNUSED_FILES_KEPT: Duration = Duration::from_secs(24 * 3600);

impl Record for RevisionInfo {
    type Key = u64;
    const TABLE: &'static str = "revisions";
}

pub(crate) struct Assigned {
    pub number: u64,
    pub order: u64,
    pub revision: Arc<Revision>,
}

impl Assigned {
    /// Whether an apply has asked for a run that has not happened.
    pub fn is_due(&self, last: Option<&LastRun>) -> bool {
        self.order > last.map_or(0, |last| last.order)
    }
}

pub(crate) struct Revisions {
    history: Table<RevisionInfo>,
    placement: Table<Placement>,
    in_use: Mutex<BTreeMap<u64, Arc<Revision>>>,
    working_copies: Mutex<VecDeque<Arc<Revision>>>,
    empty: Arc<Revision>,
    blobs: Blobs,
    key: Arc<SecretsKey>,
}

impl Revisions {
    pub async fn load(
        store: &Arc<dyn Store>,
        changes: &watch::Sender<u64>,
        blobs: Blobs,
        key: Arc<SecretsKey>,
    ) -> Result<Self> {
        Ok(Self {
            history: Table::load(store, changes).await?,
            placement: Table::load(store, changes).await?,
            in_use: Mutex::default(),
            working_copies: Mutex::default(),
            empty: Arc::new(Revision::load(Arc::new(MemoryTree::default()), None)?),
            blobs,
            key,
        })
    }

    pub fn of(&self, id: &NodeId) -> Option<Assigned> {
        let slot = self.placement.get(PLACEMENT)?.of(id)?;
        Some(Assigned {
            number: slot.revision,
            order: slot.order,
            revision: lock(&self.in_use).get(&slot.revision)?.clone(),
        })
    }

    pub fn of_or_empty(&self, id: &NodeId) -> Arc<Revision> {
        self.of(id).map_or_else(|| self.empty.clone(), |assigned| assigned.revision)
    }

    /// The revision whose fleet-wide settings hold: the one for newcomers, or else the newest.
    pub fn for_fleet(&self) -> Option<Arc<Revision>> {
        let default = self.placement.get(PLACEMENT).and_then(|placement| placement.default);
        let in_use = lock(&self.in_use);
        default.and_then(|slot| in_use.get(&slot.revision)).or(in_use.values().next_back()).cloned()
    }

    /// The newest revision in use that declares a site, and so has its current credentials.
    pub fn with_site(&self, site: &str) -> Option<Arc<Revision>> {
        lock(&self.in_use)
            .values()
            .rfind(|revision| revision.fleet.sites.get(site).is_some_and(|site| !matches!(site, Site::Broken(_))))
            .cloned()
    }

    /// The machines that any revision in use declares.
    pub fn declared_ids(&self) -> BTreeSet<NodeId> {
        lock(&self.in_use).values().flat_map(|revision| revision.fleet.machines.keys().cloned()).collect()
    }

    /// The sites of the newest revision, and of the one for newcomers.
    pub fn site_names(&self) -> BTreeSet<String> {
        let newest = lock(&self.in_use).values().next_back().cloned();
        newest.iter().chain(&self.for_fleet()).flat_map(|revision| revision.fleet.sites.keys().cloned()).collect()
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
        let blobs = self.blobs.clone();
        let store = move || {
            let absent =
                manifest.files.values().filter(|entry| blobs.touch(entry.content.digest) != Some(entry.content.size));
            let missing: BTreeSet<Digest> = absent.map(|entry| entry.content.digest).collect();
            let snapshot = missing.is_empty().then(|| blobs.put(&serde_json::to_vec(&manifest)?)).transpose()?;
            Ok(Stored { snapshot, missing: missing.into_iter().collect() })
        };
        spawn_blocking(store).await?
    }

    pub async fn open(&self, snapshot: Digest) -> Result<Arc<Revision>> {
        let is_it = |revision: &&Arc<Revision>| revision.snapshot == Some(snapshot);
        let in_use = lock(&self.in_use).values().find(is_it).cloned();
        if let Some(revision) = in_use.or_else(|| lock(&self.working_copies).iter().find(is_it).cloned()) {
            return Ok(revision);
        }
        let (blobs, key) = (self.blobs.clone(), self.key.clone());
        let load = move || {
            let manifest = Manifest::read(&blobs, snapshot)
                .map_err(|error| Error::Invalid(format!("cannot read the snapshot {snapshot}: {error}")))?;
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
                self.history
                    .set(
                        &number,
                        RevisionInfo { number, snapshot, fleet, author: author.into(), commit, time: Timestamp::now() },
                    )
                    .await?;
                number
            }
        };
        lock(&self.in_use).insert(number, revision);
        self.placement
            .update(&PLACEMENT.into(), |placement| placement.get_or_insert_default().place(number, machines, run))
            .await?;
        Ok(number)
    }

    /// Moves some machines, or with `None` all but those `left`, to a revision that has its number, and asks them to
    /// run. The caller holds the apply lock.
    pub async fn return_to(
        &self,
        number: u64,
        revision: Arc<Revision>,
        machines: Option<&[NodeId]>,
        left: &[NodeId],
    ) -> Result<()> {
        lock(&self.in_use).insert(number, revision);
        self.placement
            .update(&PLACEMENT.into(), |placement| placement.get_or_insert_default().run_except(number, machines, left))
            .await?;
        Ok(())
    }

    /// Loads the revisions that machines have and those in `also`, unloads the rest, and trims the history.
    pub async fn keep(&self, also: BTreeSet<u64>) -> Result<()> {
        let mut wanted = self.placement.get(PLACEMENT).map(|placement| placement.revisions()).unwrap_or_default();
        wanted.extend(also);
        // After a rollback no machine may be on the newest, which still has the sites' current credentials.
        wanted.extend(self.newest().map(|newest| newest.number));
        for info in wanted.iter().filter_map(|number| self.history.get(number)) {
            match self.open(info.snapshot).await {
                Ok(revision) => drop(lock(&self.in_use).insert(info.number, revision)),
                Err(error) => log::error!("revision {} cannot be loaded, so publish again: {error}", info.number),
            }
        }
        lock(&self.in_use).retain(|number, _| wanted.contains(number));

        let history = self.history.all();
        for (number, _) in history.iter().rev().skip(limits::REVISIONS).filter(|(number, _)| !wanted.contains(number)) {
            self.history.remove(number).await?;
        }
        let (blobs, snapshots): (_, Vec<Digest>) =
            (self.blobs.clone(), self.history.all().iter().map(|(_, info)| info.snapshot).collect());
        let sweep = move || {
            let mut live: HashSet<Digest> = snapshots.iter().copied().collect();
            for snapshot in snapshots {
                live.extend(Manifest::read(&blobs, snapshot)?.files.values().map(|entry| entry.content.digest));
            }
            blobs.sweep(&live, UNUSED_FILES_KEPT)
        };
        if let Err(error) = spawn_blocking(sweep).await? {
            log::warn!("unused files were not removed: {error}");
        }
        Ok(())
    }
}
