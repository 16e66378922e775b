//! What the server knew of a machine when a snapshot was taken, and so must know again after a restore.

use std::collections::BTreeMap;

use fleetd_provision::vm::{Snapshot, VmSpec};
use fleetd_shared::identity::Fingerprint;
use fleetd_shared::units::Size;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::VmRecord;
use crate::api::RunSummary;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct SnapshotNote {
    /// By the hypervisor's clock. It tells the snapshot from a later one of the same name.
    pub taken: Option<Timestamp>,
    pub last_run: Option<RunSummary>,
    pub key: Option<AgentKey>,
    /// The one that its agent pinned.
    pub server_key: Option<Fingerprint>,
    pub sizes: DiskSizes,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct AgentKey {
    pub fingerprint: Fingerprint,
    /// A rotation keeps this, and a new enrolment does not.
    pub first_seen: Timestamp,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct DiskSizes {
    boot_disk: Option<Size>,
    further_disks: BTreeMap<String, Size>,
}

impl DiskSizes {
    pub fn of(spec: &VmSpec) -> Self {
        Self {
            boot_disk: spec.disk,
            further_disks: spec.disks.iter().map(|(name, it)| (name.clone(), it.size)).collect(),
        }
    }

    /// A file system that grew after the snapshot is small again, and the next `apply` is to see that.
    pub fn put_back(&self, spec: &mut VmSpec) {
        spec.disk = self.boot_disk;
        for (name, disk) in &mut spec.disks {
            disk.size = self.further_disks.get(name).copied().unwrap_or(disk.size);
        }
    }
}

impl VmRecord {
    /// `None` for one that was taken by hand.
    pub fn note_on(&self, snapshot: &Snapshot) -> Option<&SnapshotNote> {
        self.snapshots.get(&snapshot.name).filter(|note| note.taken == snapshot.taken)
    }

    /// Whether a disk may be newer than the snapshot, and so keep what the guest has written to it.
    pub fn may_keep_a_disk_after(&self, snapshot: &Snapshot) -> bool {
        let is_in_it =
            |name: &String| self.note_on(snapshot).is_some_and(|note| note.sizes.further_disks.contains_key(name));
        !self.vm.spec.disks.keys().all(is_in_it)
    }

    /// Those that a restore could bring back.
    pub fn snapshot_revisions(&self) -> impl Iterator<Item = u64> {
        self.snapshots.values().filter_map(|note| Some(note.last_run.as_ref()?.revision))
    }
}
