//! The revisions in use, with the placement that they were loaded for. It is replaced whole, so a machine is never
//! placed on a revision that this server has yet to load.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use fleetd_shared::names::NodeId;

use super::Revision;
use super::placement::Placement;
use crate::api::RolloutId;

/// The revision that a machine is to have.
pub(crate) struct Assigned {
    pub number: u64,
    /// The last rollout that asked it to run.
    pub rollout: RolloutId,
    /// Whether that rollout has put it back on this one.
    pub is_put_back: bool,
    pub revision: Arc<Revision>,
}

#[derive(Default)]
pub(crate) struct Loaded {
    pub placement: Arc<Placement>,
    /// With any that cannot be loaded.
    pub(super) wanted: BTreeSet<u64>,
    pub in_use: BTreeMap<u64, Arc<Revision>>,
    /// Those that cannot be loaded because the server has lost one of their files, and which file.
    pub lost: BTreeMap<u64, String>,
    /// Those that a rollback made. They have high numbers and old sites, so they never count as the newest.
    pub(super) rollbacks: BTreeSet<u64>,
    /// Set if another try may load more.
    pub is_partial: bool,
}

impl Loaded {
    pub fn of(&self, id: &NodeId) -> Option<Assigned> {
        let slot = self.placement.of(id)?;
        let revision = self.in_use.get(&slot.revision)?.clone();
        let is_put_back = self.placement.undone_on(id).is_some();
        Some(Assigned { number: slot.revision, rollout: slot.rollout, is_put_back, revision })
    }

    /// The revisions that these machines are on, each once. A change to the whole fleet also replaces its settings.
    pub fn replaced_by_change(&self, machines: &[NodeId], is_whole_fleet: bool) -> Vec<Arc<Revision>> {
        let numbers: BTreeSet<u64> = machines.iter().filter_map(|id| Some(self.placement.of(id)?.revision)).collect();
        let of_machines = numbers.iter().filter_map(|number| self.in_use.get(number).cloned());
        of_machines.chain(self.for_fleet().filter(|_| is_whole_fleet)).collect()
    }

    /// Whether a rollback has put the machine on files that are older than those of `number`.
    pub fn is_rolled_back_past(&self, id: &NodeId, number: u64) -> bool {
        self.placement.of(id).is_some_and(|slot| slot.revision < number || self.rollbacks.contains(&slot.revision))
    }

    /// The revision whose fleet-wide settings hold: the one for newcomers, or else the newest.
    pub fn for_fleet(&self) -> Option<Arc<Revision>> {
        self.placement.default.and_then(|slot| self.in_use.get(&slot.revision)).cloned().or_else(|| self.newest())
    }

    /// Whether machines get its states. The others are loaded only for their sites.
    pub fn is_placed(&self, number: u64) -> bool {
        self.placement.revisions().contains(&number)
    }

    /// Those that someone without a scope published, the newest first.
    pub(super) fn published(&self) -> impl Iterator<Item = &Arc<Revision>> {
        let published = self.in_use.iter().rev().filter(|(number, _)| !self.rollbacks.contains(number));
        published.map(|(_, revision)| revision).filter(|revision| revision.scope.is_none())
    }

    pub fn newest(&self) -> Option<Arc<Revision>> {
        self.published().next().cloned()
    }
}
