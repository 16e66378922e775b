//! Offline plans: how a fleet directory differs from each machine's present revision, by what is stored alone.
//!
//! The directory is not trusted, so the server never reads it. A process of its own does, which has no key, no link and
//! no store, and limits on its memory and its time.

mod compile;
mod declarations;
mod groups;
mod guess;
mod order;
mod plan;
mod proposals;
mod states;
mod texts;
mod worker;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::Path;
use std::sync::Arc;

use fleetd_shared::digest::Digest;
use fleetd_shared::limits;
use fleetd_shared::names::NodeId;
use fleetd_shared::text::counted;
use tokio::sync::Semaphore;

pub(crate) use self::guess::Guesser;
use self::order::{KnownMachine, Order};
use self::proposals::Proposals;
pub use self::worker::{WORKER_COMMAND, work_on_offline_plan};
use crate::api::{Caller, Change, Manifest, OfflinePlan, Role, Stored};
use crate::error::Result;
use crate::registry::Registry;
use crate::revisions::Loaded;

pub(crate) struct Reviews {
    pub proposals: Proposals,
    /// The turns of planners' requests.
    pub planners: Semaphore,
    /// A plan uses several cores, and may use all the memory that it is allowed.
    planning: Semaphore,
    registry: Arc<Registry>,
}

impl Reviews {
    pub fn new(registry: Arc<Registry>, data_dir: &Path) -> Self {
        Self {
            proposals: Proposals::new(data_dir.join("proposals")),
            planners: Semaphore::new(limits::PLANNER_REQUESTS),
            planning: Semaphore::new(1),
            registry,
        }
    }

    /// Takes in a planner's list of files.
    pub async fn propose(&self, manifest: Manifest) -> Result<Stored> {
        let published = self.published(&self.registry.revisions.loaded()).await?;
        self.proposals.store(manifest, files_in(&published)).await
    }

    /// It is not in the audit log, out of which a planner could otherwise push every other entry.
    pub async fn plan(&self, change: Change, caller: &Caller) -> Result<OfflinePlan> {
        let _turn = self.planning.acquire().await;
        self.registry.require_revisions()?;
        let other_fleet = change.other_fleet;
        let plan = worker::ask(&self.order(change, caller).await?).await?;
        if !other_fleet {
            self.registry.revisions.refuse_other_name(plan.fleet.as_ref())?;
        }
        log::info!("{} ({}): offline plan for {}", caller.name, caller.via, counted(plan.machines.len(), "machine"));
        Ok(plan)
    }

    async fn order(&self, change: Change, caller: &Caller) -> Result<Order> {
        let snapshots = &self.registry.revisions.snapshots;
        let loaded = self.registry.revisions.loaded();
        let published = self.published(&loaded).await?;
        let (proposed, proposals_folder) = match caller.role {
            Role::Planner => {
                let manifest = self.proposals.manifest(change.snapshot, files_in(&published)).await?;
                (manifest, Some(self.proposals.folder.clone()))
            }
            _ => {
                let manifest = snapshots.manifest(change.snapshot).await?;
                snapshots.files.fetch(manifest.digests()).await?;
                (manifest, None)
            }
        };

        let mut known = self.registry.known_ids(None);
        let is_declared = |id: &NodeId| loaded.of(id).is_some_and(|it| it.revision.fleet.machines.contains_key(id));
        known.extend(self.registry.revisions.declared_ids().into_iter().filter(is_declared));
        let chosen = BTreeSet::from_iter(self.registry.only_in_scope(caller.scope(), known.clone()));
        let described = |id: &NodeId| (id.clone(), self.describe(id, &loaded));
        Ok(Order {
            machines: tokio::task::block_in_place(|| chosen.iter().map(described).collect()),
            passed_over: &known - &chosen,
            of_fleet: loaded.for_fleet().and_then(|revision| revision.snapshot),
            stored_folder: snapshots.files.local.directory().into(),
            port: self.registry.port,
            scope: caller.scope.clone(),
            change,
            proposed,
            proposals_folder,
            published,
        })
    }

    fn describe(&self, id: &NodeId, loaded: &Loaded) -> KnownMachine {
        let mut grains = self.registry.facts.get(id).map(|facts| facts.grains.clone());
        // A state can put a secret into a grain, which the directory's templates could then print.
        let vault = self.registry.revisions.of_or_empty(id).vault.clone();
        if let Some(text) = grains.as_mut().filter(|text| vault.is_in(text)) {
            let mut masked = serde_json::from_str(text).unwrap_or_default();
            vault.mask_value(&mut masked);
            *text = masked.to_string();
        }
        KnownMachine {
            grains,
            vm: self.registry.vms.get(id).filter(|record| record.holds_its_vm()).map(|record| record.vm.clone()),
            is_enrolled: self.registry.keys.is_accepted(id),
            snapshot: loaded.of(id).and_then(|assigned| assigned.revision.snapshot),
        }
    }

    /// The revisions in use, by their snapshots.
    async fn published(&self, loaded: &Loaded) -> Result<BTreeMap<Digest, Manifest>> {
        let mut manifests = BTreeMap::new();
        for snapshot in loaded.in_use.values().filter_map(|revision| revision.snapshot) {
            manifests.insert(snapshot, self.registry.revisions.snapshots.manifest(snapshot).await?);
        }
        Ok(manifests)
    }
}

fn files_in(published: &BTreeMap<Digest, Manifest>) -> HashSet<Digest> {
    published.values().flat_map(Manifest::digests).collect()
}
