//! What the server knew of a machine when a snapshot was taken, and so must know again after a restore.

use fleetd_provision::vm::{Operation, Power, Snapshot, VmSpec};
use fleetd_shared::identity::Fingerprint;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Progress, VmRecord};
use crate::api::{RolloutId, RunSummary};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct SnapshotNote {
    /// By the hypervisor's clock. It tells the snapshot from a later one of the same name.
    pub taken: Option<Timestamp>,
    pub last_run: Option<RunSummary>,
    pub key: Option<AgentKey>,
    /// The one that its agent pinned.
    pub server_key: Option<Fingerprint>,
    pub spec: Box<VmSpec>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct AgentKey {
    pub fingerprint: Fingerprint,
    /// A rotation keeps this, and a new enrolment does not.
    pub first_seen: Timestamp,
}

/// A snapshot that a rollout takes, and that fleetd therefore removes by itself.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct RolloutSnapshot {
    pub rollout: RolloutId,
    /// `None` for as long as the machine's turn lasts.
    pub expires: Option<Timestamp>,
    pub is_restored: bool,
    /// Why it could not be removed when it had expired.
    pub removal_error: Option<String>,
}

impl SnapshotNote {
    /// Makes what was applied say what a restore brings back, so that the next `apply` grows the file systems again, and
    /// takes away again what has left the files since.
    pub fn put_back(&self, applied: &mut VmSpec) {
        let then = (*self.spec).clone();
        applied.disk = then.disk;
        for (name, disk) in &mut applied.disks {
            disk.size = then.disks.get(name).map_or(disk.size, |then| then.size);
        }
        if let Some((container, then_container)) = applied.container.as_mut().zip(then.container) {
            // Its addresses are a part of its configuration, and go back with that.
            applied.nics.clear();
            container.features.extend(then_container.features.into_iter().filter(|(_, is_on)| *is_on));
            container.devices.extend(then_container.devices);
        }
        applied.nics.extend(then.nics.into_iter().skip(applied.nics.len()));
        applied.lists_first_nic |= then.lists_first_nic;
        applied.tags.extend(then.tags);
        applied.pci.extend(then.pci);
        applied.usb.extend(then.usb);
        applied.cdrom = then.cdrom;
    }
}

impl VmRecord {
    /// `None` for one that was taken by hand.
    pub fn note_on(&self, snapshot: &Snapshot) -> Option<&SnapshotNote> {
        self.snapshots.get(&snapshot.name).filter(|note| note.taken == snapshot.taken)
    }

    /// Whether a disk may be newer than the snapshot, and so keep what the guest has written to it.
    pub fn may_keep_a_disk_after(&self, snapshot: &Snapshot) -> bool {
        let is_in_it = |name: &String| self.note_on(snapshot).is_some_and(|note| note.spec.disks.contains_key(name));
        !self.vm.spec.disks.keys().all(is_in_it)
    }

    pub fn forget_snapshot(&mut self, name: &str) {
        self.snapshots.remove(name);
        self.rollout_snapshots.remove(name);
    }

    pub fn note_restore(&mut self, name: &str) {
        self.rollout_snapshots.entry(name.into()).and_modify(|snapshot| snapshot.is_restored = true);
    }

    /// The restore may have stopped the VM already, so it is started.
    pub fn give_up_restore(&mut self) {
        if let Some(restore) = self.progress.take_if(|progress| progress.not_after.is_some()) {
            let start = Progress::new(Operation::Switch, &restore.author);
            self.progress = Some(Progress { power: Some(Power::Running), is_one_off: true, ..start });
        }
    }

    /// Those that a restore could bring back.
    pub fn snapshot_revisions(&self) -> impl Iterator<Item = u64> {
        self.snapshots.values().filter_map(|note| Some(note.last_run.as_ref()?.revision))
    }
}
