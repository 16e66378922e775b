//! Which machines an entry touched. An entry lists a few itself. A larger set is stored apart, once for each day on
//! which it occurs, so that a schedule for ten thousand machines does not repeat their names in each entry.

use std::collections::BTreeSet;

use fleetd_shared::digest::Digest;
use fleetd_shared::names::NodeId;
use fleetd_store::Record;
use serde::{Deserialize, Serialize};

use super::Audit;
use crate::api::{Action, AuditEntry, MachineSet};
use crate::error::Result;

const GROUP: &str = "sets";
/// In the entry itself.
const LISTED: usize = 10;
/// An entry's id starts with the time in microseconds, so this many digits of it change about once a day.
const DAY_DIGITS: usize = 6;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct StoredSet(Vec<NodeId>);

impl Record for StoredSet {
    /// Like `017987-DIGEST`.
    type Key = String;
    const TABLE: &'static str = "audit_machines";
}

impl Audit {
    /// Whether the entry touched a machine that `is_meant`. It did not if it is about no machine, as for a token, or if
    /// it has only a target, as those of 0.1.0 do. Entries with the same `all_machines` have the same answer.
    pub async fn touched(&self, entry: &AuditEntry, is_meant: impl Fn(&NodeId) -> bool) -> Result<bool> {
        if entry.machines.iter().chain(&machine_in_subject(entry)).any(&is_meant) {
            return Ok(true);
        }
        let Some(set) = &entry.all_machines else { return Ok(false) };
        Ok(self.sets.get(&GROUP, &set.key).await?.is_some_and(|stored| stored.0.iter().any(is_meant)))
    }

    pub(super) async fn add_machines(&self, entry: &mut AuditEntry, machines: &[NodeId]) -> Result<()> {
        let sorted: BTreeSet<&NodeId> = machines.iter().collect();
        entry.machines = sorted.iter().copied().take(LISTED).cloned().collect();
        if sorted.len() <= LISTED {
            return Ok(());
        }
        let names: Vec<&str> = sorted.iter().map(|id| id.as_str()).collect();
        let key = format!("{}-{:.32}", day_of(&entry.id), Digest::of(names.join(" ")).to_string());
        entry.all_machines = Some(MachineSet { count: sorted.len(), key: key.clone() });
        self.sets.add(&GROUP, &key, &StoredSet(sorted.into_iter().cloned().collect())).await?;
        Ok(())
    }

    pub(super) async fn forget_sets_before(&self, oldest_entry: &str) -> Result<()> {
        Ok(self.sets.clear(&GROUP, Some(&day_of(oldest_entry))).await?)
    }
}

fn day_of(entry_id: &str) -> String {
    entry_id.chars().take(DAY_DIGITS).collect()
}

fn machine_in_subject(entry: &AuditEntry) -> Option<NodeId> {
    use Action::{Accept, Delete, Destroy, Join, Reject, Revoke, Undo, Vm};
    let is_about_one = matches!(entry.action, Accept | Reject | Revoke | Delete | Join | Undo | Destroy | Vm);
    entry.subject.parse().ok().filter(|_| is_about_one)
}
