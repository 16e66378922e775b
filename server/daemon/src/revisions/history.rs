//! The revisions that the server keeps, which machines have them, and the loaded forms of those in use.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use fleetd_shared::digest::Digest;
use fleetd_shared::edition::Edition;
use fleetd_shared::limits;
use fleetd_shared::names::NodeId;
use fleetd_shared::tree::MemoryTree;
use fleetd_store::{Cluster, Held, Record, Store, Table};
use tokio::sync::watch;
use tokio::time::sleep;

use super::Revision;
use super::kept_secrets::KeptSecretsLoader;
use super::loaded::{Assigned, Loaded};
use super::placement::Placement;
use super::snapshots::Snapshots;
use crate::api::{Manifest, RevisionInfo};
use crate::error::{Error, Result};
use crate::keyring::Keyring;

const PLACEMENT: &str = "machines";
const RETRY_PAUSE: Duration = Duration::from_secs(1);

impl Record for RevisionInfo {
    type Key = u64;
    const TABLE: &'static str = "revisions";
}

/// Lists the revisions that are needed though no machine has them.
type AlsoInUse = Box<dyn Fn() -> BTreeSet<u64> + Send + Sync>;

pub(crate) struct Revisions {
    pub snapshots: Snapshots,
    history: Table<RevisionInfo>,
    placement: Table<Placement>,
    loaded: watch::Sender<Arc<Loaded>>,
    loading: tokio::sync::Mutex<KeptSecretsLoader>,
    also_in_use: AlsoInUse,
    empty: Arc<Revision>,
    store: Store,
    cluster: Arc<Cluster>,
}

impl Revisions {
    pub async fn load(
        store: &Store,
        cluster: Arc<Cluster>,
        keyring: Arc<Keyring>,
        also_in_use: AlsoInUse,
    ) -> Result<Self> {
        let revisions = Self {
            snapshots: Snapshots::new(store.files.clone(), keyring),
            history: Table::load(store).await?,
            placement: Table::load(store).await?,
            loaded: watch::Sender::default(),
            loading: tokio::sync::Mutex::default(),
            also_in_use,
            empty: Arc::new(Revision::load(Arc::new(MemoryTree::default()), None)?),
            store: store.clone(),
            cluster,
        };
        revisions.empty.vault.add_kept(&revisions.snapshots.kept_secrets);
        revisions.refresh().await?;
        Ok(revisions)
    }

    pub fn loaded(&self) -> Arc<Loaded> {
        self.loaded.borrow().clone()
    }

    pub fn subscribe(&self) -> watch::Receiver<Arc<Loaded>> {
        self.loaded.subscribe()
    }

    pub fn of(&self, id: &NodeId) -> Option<Assigned> {
        self.loaded.borrow().of(id)
    }

    pub fn of_or_empty(&self, id: &NodeId) -> Arc<Revision> {
        self.of(id).map_or_else(|| self.empty.clone(), |assigned| assigned.revision)
    }

    pub fn for_fleet(&self) -> Option<Arc<Revision>> {
        self.loaded().for_fleet()
    }

    /// The newest revision in use that declares a site, and so has its current credentials.
    pub fn with_site(&self, site: &str) -> Option<Arc<Revision>> {
        self.loaded().published().find(|revision| revision.has_working_site(site)).cloned()
    }

    /// The machines that any revision in use declares.
    pub fn declared_ids(&self) -> BTreeSet<NodeId> {
        self.loaded().in_use.values().flat_map(|revision| revision.own_machines()).map(|(id, _)| id.clone()).collect()
    }

    /// The sites of the newest revision, and of the one for newcomers.
    pub fn site_names(&self) -> BTreeSet<String> {
        let loaded = self.loaded();
        loaded.newest().iter().chain(&loaded.for_fleet()).flat_map(|it| it.fleet.sites.keys().cloned()).collect()
    }

    /// The last one that someone without a scope published.
    pub fn newest(&self) -> Option<RevisionInfo> {
        let newest =
            self.history.all().into_iter().rfind(|(_, info)| info.rollback_of.is_none() && info.scope.is_none());
        newest.map(|(_, info)| RevisionInfo::clone(&info))
    }

    /// The oldest first.
    pub fn all(&self) -> Vec<RevisionInfo> {
        self.history.all().iter().map(|(_, info)| RevisionInfo::clone(info)).collect()
    }

    pub fn info(&self, number: u64) -> Option<Arc<RevisionInfo>> {
        self.history.get(&number)
    }

    /// For a number that someone typed.
    pub fn find(&self, number: u64) -> Result<RevisionInfo> {
        if let Some(info) = self.info(number) {
            return Ok(RevisionInfo::clone(&info));
        }
        let next_step = match self.all().last() {
            None => "nothing has been published yet, so run `fleetd apply`",
            Some(last) if (1..last.number).contains(&number) => "it is no longer kept, so choose from `fleetd history`",
            Some(_) => "`fleetd history` lists them",
        };
        Err(Error::invalid(format!("there is no revision {number}"), next_step))
    }

    pub async fn open(&self, snapshot: Digest) -> Result<Arc<Revision>> {
        let in_use = self.loaded().in_use.values().find(|revision| revision.snapshot == Some(snapshot)).cloned();
        match in_use {
            Some(revision) => Ok(revision),
            None => self.snapshots.open(snapshot).await,
        }
    }

    pub async fn open_newest(&self) -> Result<Arc<Revision>> {
        match self.newest() {
            Some(newest) => self.open(newest.snapshot).await,
            None => Ok(self.empty.clone()),
        }
    }

    /// Earlier rules hold only for what was published under them.
    pub fn refuse_earlier_edition(&self, revision: &Revision) -> Result<()> {
        let is_published = || self.all().iter().any(|info| Some(info.snapshot) == revision.snapshot);
        if revision.tree.edition() == Edition::CURRENT || is_published() {
            return Ok(());
        }
        Err(Error::invalid(
            "this snapshot was made for an earlier release",
            "upgrade the CLI, and send the files again",
        ))
    }

    /// A revision's digest is no secret, but its list of files leads to every one of them.
    pub fn refuse_snapshots_as_files(&self, manifest: &Manifest) -> Result<()> {
        let digests = manifest.digests();
        match self.all().iter().find(|info| digests.contains(&info.snapshot)) {
            Some(info) => Err(Error::invalid(
                format!("one of these files is the server's own list for revision {}", info.number),
                "leave it out",
            )),
            None => Ok(()),
        }
    }

    pub fn refuse_other_fleet(&self, working_copy: &Revision) -> Result<()> {
        self.refuse_other_name(working_copy.fleet.settings.name.as_ref())
    }

    /// `name` is a working copy's `fleet.name`.
    pub fn refuse_other_name(&self, name: Option<&String>) -> Result<()> {
        let Some(served) = self.newest().and_then(|newest| newest.fleet).filter(|served| Some(served) != name) else {
            return Ok(());
        };
        let this = name.map_or("has no `fleet.name`".into(), |name| format!("is the fleet `{name}`"));
        let cause = format!("this directory {this}, and the server runs `{served}`");
        Err(Error::conflict(cause, "check -C and --server, or pass --other-fleet"))
    }

    /// Brings in all that other servers have written, so that it does not matter which one a client asks.
    pub async fn catch_up(&self) -> Result<()> {
        if self.store.is_shared() {
            self.store.catch_up().await?;
            self.refresh().await?;
        }
        Ok(())
    }

    /// Held, among all servers, while a revision is published or machines get their goals.
    pub async fn lock(&self, patience: Duration) -> Result<Held> {
        let held = self.cluster.lock("apply", patience).await?;
        let held = held.ok_or_else(|| Error::conflict("someone else is still publishing", "try again"))?;
        self.catch_up().await?;
        Ok(held)
    }

    /// Gives a revision its number, or that of the last one if it is the same. The caller holds the lock.
    pub async fn add(&self, mut info: RevisionInfo) -> Result<u64> {
        let last = self.all().pop();
        if let Some(last) = &last
            && (last.snapshot, &last.commit, last.modified) == (info.snapshot, &info.commit, info.modified)
        {
            if let Some(again) = &info.checkout {
                let widen = |slot: &mut Option<RevisionInfo>| {
                    slot.iter_mut().for_each(|it| it.checkout.get_or_insert_with(|| again.clone()).widen(again));
                };
                self.history.update(&last.number, widen).await?;
            }
            return Ok(last.number);
        }
        info.number = last.map_or(1, |last| last.number + 1);
        // The lock ends with a server's connection, so it alone cannot keep a number from being given twice.
        let is_ours =
            self.history.update(&info.number, |slot| *slot.get_or_insert_with(|| info.clone()) == info).await?;
        if !is_ours {
            return Err(Error::conflict("someone else has just published", "run this again"));
        }
        Ok(info.number)
    }

    /// Changes the placement, and loads what it now names.
    pub async fn place<T>(&self, mut change: impl FnMut(&mut Placement) -> T) -> Result<T> {
        let outcome = self.placement.update(&PLACEMENT.into(), |slot| change(slot.get_or_insert_default())).await?;
        self.refresh().await?;
        Ok(outcome)
    }

    /// Loads the revisions that are in use, and unloads the rest.
    async fn refresh(&self) -> Result<()> {
        let mut secrets = self.loading.lock().await;
        let before = self.loaded();
        let placement = self.placement.get(PLACEMENT).unwrap_or_default();
        let mut wanted = placement.revisions();
        wanted.extend((self.also_in_use)());
        // After a rollback no machine may be on the newest, which still has the sites' current credentials.
        wanted.extend(self.newest().map(|newest| newest.number));
        if before.wanted == wanted && before.placement == placement && !before.is_partial {
            return Ok(());
        }
        let kept = self.all().iter().map(|info| info.snapshot).collect();
        secrets.update(&self.snapshots.kept_secrets, kept, &self.snapshots).await;
        let mut loaded = Loaded { placement, ..Loaded::default() };
        for info in wanted.iter().filter_map(|number| self.history.get(number)) {
            match self.open(info.snapshot).await {
                Ok(revision) => drop(loaded.in_use.insert(info.number, revision)),
                Err(passing @ Error::Unavailable(_)) => return Err(passing),
                Err(Error::Internal(error)) => {
                    log::error!("revision {} cannot be loaded for now: {error}", info.number);
                    loaded.is_partial = true;
                }
                Err(Error::Lost(loss)) => {
                    log::error!("revision {} cannot be loaded: {loss}", info.number);
                    loaded.lost.insert(info.number, loss.to_string());
                }
                Err(error) => log::error!("revision {} cannot be loaded, so publish again: {error}", info.number),
            }
            loaded.rollbacks.extend(info.rollback_of.map(|_| info.number));
        }
        self.loaded.send_replace(Arc::new(Loaded { wanted, ..loaded }));
        self.store.changes.send_modify(|count| *count += 1);
        Ok(())
    }

    /// Loads what other servers place, and tries again what could not be loaded.
    pub async fn follow(self: Arc<Self>) {
        let placements = self.placement.watch();
        loop {
            match self.refresh().await {
                Ok(()) if self.loaded().is_partial => sleep(10 * RETRY_PAUSE).await,
                Ok(()) => drop(placements.take().await),
                Err(error) => {
                    error.log("load the fleet's revision");
                    sleep(RETRY_PAUSE).await;
                }
            }
        }
    }

    /// Forgets the oldest revisions. The caller holds the lock.
    pub async fn trim(&self, also_kept: &BTreeSet<u64>) -> Result<()> {
        let loaded = self.loaded();
        // Those with a scope are counted apart, so that they cannot push out what the fleet may roll back to.
        let (scoped, others): (Vec<_>, Vec<_>) = self.history.all().into_iter().partition(|(_, it)| it.scope.is_some());
        let surplus = scoped.iter().rev().skip(limits::REVISIONS).chain(others.iter().rev().skip(limits::REVISIONS));
        for (number, _) in surplus.collect::<Vec<_>>() {
            if !loaded.wanted.contains(number) && !also_kept.contains(number) {
                self.history.remove(number).await?;
            }
        }
        Ok(())
    }

    pub async fn sweep(&self, also_kept: Option<Digest>) -> Result<()> {
        self.snapshots.sweep(self.all().iter().map(|info| info.snapshot).chain(also_kept).collect()).await
    }
}
