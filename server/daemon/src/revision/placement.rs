//! Which revision each machine converges to. It is one record, so a publish moves all of its machines or none.

use std::collections::{BTreeMap, BTreeSet};

use fleetd_shared::names::NodeId;
use fleetd_store::Record;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Placement {
    /// For newcomers, and for machines that no targeted command has moved since.
    pub default: Option<Slot>,
    pinned: BTreeMap<NodeId, Slot>,
    /// The number of applies so far.
    orders: u64,
}

impl Record for Placement {
    type Key = String;
    const TABLE: &'static str = "placement";
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct Slot {
    pub revision: u64,
    /// The last apply that asked this machine to run, or 0.
    pub order: u64,
}

impl Placement {
    pub fn of(&self, id: &NodeId) -> Option<Slot> {
        self.pinned.get(id).copied().or(self.default)
    }

    pub fn revisions(&self) -> BTreeSet<u64> {
        self.pinned.values().chain(&self.default).map(|slot| slot.revision).collect()
    }

    /// Moves some machines, or with `None` all. Without `run`, an apply that a machine still owes stays owed.
    pub fn place(&mut self, revision: u64, machines: Option<&[NodeId]>, run: bool) {
        self.orders += u64::from(run);
        let orders = self.orders;
        let moved =
            |from: Option<Slot>| Slot { revision, order: if run { orders } else { from.map_or(0, |slot| slot.order) } };
        match machines {
            Some(machines) => {
                for id in machines {
                    self.pinned.insert(id.clone(), moved(self.of(id)));
                }
            }
            None => {
                self.default = Some(moved(self.default));
                self.pinned.values_mut().for_each(|slot| *slot = moved(Some(*slot)));
            }
        }
        let default = self.default;
        self.pinned.retain(|_, slot| Some(*slot) != default);
    }

    /// As `place` with a run, but the machines in `left` stay as they are.
    pub fn run_except(&mut self, revision: u64, machines: Option<&[NodeId]>, left: &[NodeId]) {
        let stay: Vec<(NodeId, Slot)> = left.iter().filter_map(|id| Some((id.clone(), self.of(id)?))).collect();
        self.place(revision, machines, true);
        self.pinned.extend(stay.into_iter().filter(|(_, slot)| Some(*slot) != self.default));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_canary_moves_alone_until_everything_moves() {
        let [canary, other]: [NodeId; 2] = ["a", "b"].map(|id| id.parse().unwrap());
        let mut placement = Placement::default();
        let slots = |placement: &Placement| {
            [&canary, &other].map(|id| placement.of(id).map(|slot| (slot.revision, slot.order)))
        };

        placement.place(1, Some(std::slice::from_ref(&canary)), true);
        assert_eq!(slots(&placement), [Some((1, 1)), None]);
        placement.place(2, None, false);
        assert_eq!(slots(&placement), [Some((2, 1)), Some((2, 0))]);
        placement.place(3, None, true);
        assert_eq!((slots(&placement), placement.revisions()), ([Some((3, 2)); 2], [3].into()));
    }
}
