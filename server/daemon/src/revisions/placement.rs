//! Which revision each machine is to have. It is one record, so a batch moves whole or not at all.

use std::collections::{BTreeMap, BTreeSet};

use fleetd_shared::digest::Digest;
use fleetd_shared::names::NodeId;
use fleetd_store::Record;
use serde::{Deserialize, Serialize};

use crate::api::RolloutId;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Placement {
    /// For newcomers, and for machines that no targeted command has moved since.
    pub default: Option<Slot>,
    pinned: BTreeMap<NodeId, Slot>,
    /// The number of the latest rollout.
    #[serde(rename = "orders")]
    rollouts: u64,
    /// Who started the rollouts that the slots name.
    authors: BTreeMap<u64, String>,
    pub latest: LatestChange,
    /// The machines that a rollout has put back, until another asks them to run.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    undone: BTreeMap<NodeId, Slot>,
}

impl Record for Placement {
    type Key = String;
    const TABLE: &'static str = "placement";
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Slot {
    pub revision: u64,
    /// The last rollout that asked this machine to run, or 0.
    #[serde(rename = "order")]
    pub rollout: RolloutId,
}

/// The last publish, apply or rollback. A plan that was made before it is stale.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct LatestChange {
    /// How many there have been.
    count: u64,
    /// Like `alice published revision 5`.
    pub description: String,
    /// What was published, with the count before the first time in a row that it was. `None` for a rollback.
    published: Option<(Digest, u64)>,
}

impl LatestChange {
    /// What a plan of `snapshot` rests on. Others who apply the same files meanwhile do not change it, since the plan
    /// undoes nothing of theirs. A rollback has no snapshot.
    pub fn parent_of(&self, snapshot: Option<Digest>) -> u64 {
        match self.published {
            Some((published, count_before)) if Some(published) == snapshot => count_before,
            _ => self.count,
        }
    }

    pub fn replace(&mut self, snapshot: Option<Digest>, description: &str) {
        self.published = snapshot.map(|published| (published, self.parent_of(snapshot)));
        self.count += 1;
        self.description = description.into();
    }
}

impl Placement {
    pub fn of(&self, id: &NodeId) -> Option<Slot> {
        self.pinned.get(id).copied().or(self.default)
    }

    pub fn revisions(&self) -> BTreeSet<u64> {
        self.slots().map(|slot| slot.revision).collect()
    }

    pub fn author_of(&self, rollout: RolloutId) -> Option<&String> {
        self.authors.get(&rollout.0)
    }

    pub fn slots(&self) -> impl Iterator<Item = &Slot> {
        self.pinned.values().chain(&self.default)
    }

    pub fn next_rollout_id(&mut self) -> RolloutId {
        self.rollouts += 1;
        RolloutId(self.rollouts)
    }

    /// Gives machines a revision, and asks for no run. A run that a machine still owes stays owed.
    pub fn assign(&mut self, revision: u64, machines: &[NodeId]) {
        for id in machines {
            let rollout = self.of(id).map(|slot| slot.rollout).unwrap_or_default();
            self.pinned.insert(id.clone(), Slot { revision, rollout });
        }
        self.tidy();
    }

    /// Gives machines a rollout's revision, and asks them to run. Doing it again asks for nothing more.
    pub fn request_run(&mut self, slot: Slot, author: &str, machines: &[NodeId]) {
        for id in machines {
            if self.of(id).is_none_or(|present| present.rollout < slot.rollout) {
                self.pinned.insert(id.clone(), slot);
                self.undone.remove(id);
            }
        }
        self.authors.insert(slot.rollout.0, author.into());
        self.tidy();
    }

    /// Puts a machine back on `revision`, after the rollout that gave it `failed` has left it unwell.
    pub fn undo(&mut self, id: &NodeId, failed: Slot, revision: u64) {
        if self.of(id).is_some_and(|slot| slot.rollout == failed.rollout) {
            self.undone.insert(id.clone(), failed);
            self.assign(revision, std::slice::from_ref(id));
        }
    }

    /// The revision that was undone on the machine, and the rollout that did that.
    pub fn undone_on(&self, id: &NodeId) -> Option<Slot> {
        self.undone.get(id).copied()
    }

    /// Sets the revision for newcomers, and for all others that have no slot of their own, except those that `stay`.
    /// The slots of machines that are not `known` are dropped.
    pub fn set_default(&mut self, default: Slot, stay: &[NodeId], known: &BTreeSet<NodeId>) {
        let kept: Vec<(NodeId, Slot)> = stay.iter().filter_map(|id| Some((id.clone(), self.of(id)?))).collect();
        self.pinned.retain(|id, _| known.contains(id));
        self.undone.retain(|id, _| known.contains(id));
        self.pinned.extend(kept);
        self.default = Some(default);
        self.tidy();
    }

    /// The machine is a newcomer again.
    pub fn unpin(&mut self, id: &NodeId) {
        self.pinned.remove(id);
        self.undone.remove(id);
        self.tidy();
    }

    pub fn rename(&mut self, from: &NodeId, to: &NodeId) {
        for slots in [&mut self.pinned, &mut self.undone] {
            if let Some(slot) = slots.remove(from) {
                slots.insert(to.clone(), slot);
            }
        }
    }

    fn tidy(&mut self) {
        let default = self.default;
        self.pinned.retain(|_, slot| Some(*slot) != default);
        let named: BTreeSet<u64> = self.slots().map(|slot| slot.rollout.0).collect();
        self.authors.retain(|rollout, _| named.contains(rollout));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn slot(revision: u64, rollout: u64) -> Slot {
        Slot { revision, rollout: RolloutId(rollout) }
    }

    #[test]
    fn a_spared_machine_keeps_its_revision_when_the_fleet_moves() {
        let [canary, spared, newcomer]: [NodeId; 3] = ["a", "b", "c"].map(|id| id.parse().unwrap());
        let known = BTreeSet::from([canary.clone(), spared.clone()]);
        let only_canary = std::slice::from_ref(&canary);
        let mut placement = Placement::default();
        placement.set_default(slot(1, 1), &[], &known);

        placement.request_run(slot(2, 2), "alice", only_canary);
        placement.set_default(slot(2, 2), std::slice::from_ref(&spared), &known);
        assert_eq!(
            [&canary, &spared, &newcomer].map(|id| placement.of(id)),
            [slot(2, 2), slot(1, 1), slot(2, 2)].map(Some)
        );

        placement.assign(3, only_canary);
        placement.request_run(slot(2, 2), "alice", only_canary);
        assert_eq!(placement.of(&canary), Some(slot(3, 2)), "a request that is repeated after a crash undoes nothing");
    }

    #[test]
    fn only_a_later_rollout_moves_a_machine_that_was_put_back() {
        let id: NodeId = "a".parse().unwrap();
        let only_it = std::slice::from_ref(&id);
        let mut placement = Placement::default();
        placement.request_run(slot(2, 5), "alice", only_it);
        placement.undo(&id, slot(2, 5), 1);
        placement.request_run(slot(2, 5), "alice", only_it);
        placement.set_default(slot(2, 5), &[], &[id.clone()].into());
        assert_eq!((placement.of(&id), placement.undone_on(&id)), (Some(slot(1, 5)), Some(slot(2, 5))));

        placement.request_run(slot(3, 6), "alice", only_it);
        placement.undo(&id, slot(2, 5), 1);
        assert_eq!((placement.of(&id), placement.undone_on(&id)), (Some(slot(3, 6)), None));
    }

    #[test]
    fn a_plan_is_stale_after_any_change_but_one_of_the_same_files() {
        let [mine, theirs] = ["mine", "theirs"].map(|text| Some(Digest::of(text)));
        for (meanwhile, is_stale) in
            [(&[mine, mine][..], false), (&[theirs], true), (&[None], true), (&[theirs, mine], true)]
        {
            let mut latest = LatestChange::default();
            latest.replace(theirs, "");
            let parent = latest.parent_of(mine);
            meanwhile.iter().for_each(|snapshot| latest.replace(*snapshot, ""));
            assert_eq!(latest.parent_of(mine) != parent, is_stale, "{meanwhile:?}");
        }
    }
}
