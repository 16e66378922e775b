//! What is stored about a VM. There is no I/O here.

use std::collections::BTreeMap;

use fleetd_provision::plan::{Change, replaced_password};
use fleetd_provision::vm::{Disk, Dropped, Operation, Power, Snapshot, Step, Vm, VmSpec};
use fleetd_shared::names::NodeId;
use fleetd_sls::Secrets;
use fleetd_store::Record;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{DiskGrowth, FirstBoot, RolloutSnapshot, SnapshotNote};
use crate::api::{RolloutId, VmInfo};
use crate::secrets::Vault;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct VmRecord {
    pub vm: Vm,
    /// The revision that last changed it. It is kept, so that the VM's site is known even after it leaves the file.
    pub revision: u64,
    pub progress: Option<Progress>,
    /// Whether it has its first-boot settings, or if it is imported, our mark. Until then it must not be started.
    pub prepared: bool,
    /// Whether fleetd last left it switched off.
    pub stopped: bool,
    /// When it was powered on, for as long as its agent has not been heard from since.
    pub awaited_since: Option<Timestamp>,
    /// Its earlier name, until a rename has moved everything over.
    pub formerly: Option<NodeId>,
    /// The rollout that began its latest operation, so that it is not begun twice.
    pub rollout: Option<RolloutId>,
    /// The fields whose changes wait for a restart.
    #[serde(default)]
    pub pending_reboot: Vec<String>,
    /// Why its present step is being tried again.
    pub retrying: Option<String>,
    /// Set from before it leaves this node, for that node's patch or reboot, until it is back.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub held_for_node: Option<String>,
    #[serde(default)]
    pub first_boot: FirstBoot,
    #[serde(default = "DiskGrowth::guess")]
    pub disk_growth: Option<DiskGrowth>,
    /// Those that fleetd took, by name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub snapshots: BTreeMap<String, SnapshotNote>,
    /// By name, from before each is taken until it is removed.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub rollout_snapshots: BTreeMap<String, RolloutSnapshot>,
}

impl Record for VmRecord {
    type Key = NodeId;
    const TABLE: &'static str = "vms";
}

/// An unfinished operation.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Progress {
    pub operation: Operation,
    /// The step to take next, which may have been taken in part.
    pub step: Step,
    /// Why it stopped. It stays stopped until the command is given again.
    pub error: Option<String>,
    pub author: String,
    pub dropped: Dropped,
    /// The disks whose erasure was confirmed for this attempt.
    #[serde(rename = "doomed_disks")]
    pub disks_to_erase: BTreeMap<String, Disk>,
    /// In place of the declared power.
    pub power: Option<Power>,
    /// What a rebuild goes on to create.
    pub successor: Option<Box<VmSpec>>,
    /// The node that it is to move to.
    pub destination: Option<String>,
    /// The one that is taken, deleted or restored.
    pub snapshot: Option<Snapshot>,
    /// Set by `--force`, and when no disk would keep what a shutdown saves.
    #[serde(default)]
    pub force: bool,
    /// Set while a run that is due may go before the step.
    #[serde(default)]
    pub yields: bool,
    /// Set if only a new command may try it again after a failure, and not a rollout that is resumed.
    #[serde(default)]
    pub is_one_off: bool,
    /// For a restore that nobody ordered: when it would discard too much.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub not_after: Option<Timestamp>,
}

impl Progress {
    pub fn new(operation: Operation, author: &str) -> Self {
        let power = (operation == Operation::Reboot).then_some(Power::Running);
        Self {
            operation,
            step: operation.steps()[0],
            error: None,
            author: author.into(),
            dropped: Dropped::default(),
            disks_to_erase: BTreeMap::new(),
            power,
            successor: None,
            destination: None,
            snapshot: None,
            force: false,
            yields: operation == Operation::Tidy,
            is_one_off: false,
            not_after: None,
        }
    }

    /// A restart that configures nothing first.
    pub fn restart(author: &str) -> Self {
        Self { step: Step::Stop, ..Self::new(Operation::Reboot, author) }
    }

    /// Once it may have changed a disk, a restore goes on however late it is.
    pub fn is_too_late(&self, now: Timestamp) -> bool {
        matches!(self.step, Step::CheckRestore | Step::Stop) && self.not_after.is_some_and(|time| now > time)
    }

    /// Whether all that it configures has been done.
    pub fn has_only_power_left(&self) -> bool {
        matches!(self.operation, Operation::Switch | Operation::Update | Operation::Reboot)
            && matches!(self.step, Step::Stop | Step::Power)
    }

    /// Whether the guest has gone on as it was, whatever becomes of this step.
    pub fn leaves_guest_alone(&self) -> bool {
        let is_aside = matches!(
            self.operation,
            Operation::Tidy | Operation::Migrate | Operation::Snapshot | Operation::DeleteSnapshot
        );
        // A container that could not move has been started again where it was.
        let is_failed_move = self.is_one_off && self.step == Step::Migrate && self.error.is_some();
        is_aside || is_failed_move || self.step == Step::CheckRestore
    }

    /// Whether it waits neither for a run nor for the guest to shut down. On disks that are about to be erased, neither
    /// would save anything.
    pub fn is_forced(&self) -> bool {
        self.force || matches!(self.operation, Operation::Destroy | Operation::Rebuild)
    }

    pub fn next(&self, spec: &VmSpec) -> Option<Self> {
        let mut later = self.operation.steps().iter().skip_while(|step| **step != self.step).skip(1);
        let step = later.find(|step| self.has_work_for(**step, spec))?;
        // A change that switches the machine off gives it its states first.
        let stops = *step == Step::Power && self.wanted(spec).power == Some(Power::Stopped);
        Some(Self { step: *step, yields: stops && self.operation == Operation::Update, ..self.clone() })
    }

    /// Most VMs have no part in HA or backup jobs, and stay where they are.
    fn has_work_for(&self, step: Step, spec: &VmSpec) -> bool {
        let is_registered = spec.ha.is_some() || !spec.backups.is_empty();
        match step {
            Step::Register => is_registered || self.dropped.ha || !self.dropped.backups.is_empty(),
            Step::Deregister => is_registered,
            Step::Migrate => self.destination.is_some(),
            _ => true,
        }
    }

    /// What the VM is to be given. Only creation sets what is ignored.
    pub fn wanted(&self, spec: &VmSpec) -> VmSpec {
        let wanted = if self.operation == Operation::Create { spec.clone() } else { spec.without_ignored() };
        VmSpec { power: self.power.or(wanted.power), ..wanted }
    }
}

impl VmRecord {
    pub fn new(vm: Vm, revision: u64, progress: Option<Progress>) -> Self {
        Self {
            vm,
            revision,
            progress,
            prepared: false,
            stopped: false,
            awaited_since: None,
            formerly: None,
            rollout: None,
            pending_reboot: Vec::new(),
            retrying: None,
            held_for_node: None,
            first_boot: FirstBoot::Done,
            disk_growth: None,
            snapshots: BTreeMap::new(),
            rollout_snapshots: BTreeMap::new(),
        }
    }

    pub fn info(&self) -> VmInfo {
        let Vm { id, spec, instance, node, guest_id, uuid, .. } = &self.vm;
        VmInfo {
            id: id.clone(),
            kind: spec.kind(),
            site: spec.site.clone(),
            node: node.clone(),
            guest_id: *guest_id,
            uuid: uuid.clone(),
            instance: instance.clone(),
        }
    }

    pub fn replaced_password(&self, declared: &VmSpec, vault: &Vault) -> Option<Change> {
        replaced_password(declared, &self.vm, |name| vault.reveal(name).map_err(String::from))
    }

    pub fn under_way(&self) -> Option<&Progress> {
        self.progress.as_ref().filter(|progress| progress.error.is_none())
    }

    /// Whether its steps have the machine, so that no run may begin.
    pub fn holds_machine(&self) -> bool {
        self.under_way().is_some_and(|progress| !progress.yields)
    }

    /// Tidying gives way to any other operation.
    pub fn is_busy(&self) -> bool {
        self.under_way().is_some_and(|progress| progress.operation != Operation::Tidy)
    }

    /// Whether a destruction is under way, or a rebuild that has yet to erase the old boot disk.
    pub fn is_losing_its_system(&self) -> bool {
        self.under_way()
            .is_some_and(|progress| progress.operation.ends_system() || !self.vm.noted.old_system.is_empty())
    }

    /// An import that has not marked its VM has no hold on it.
    pub fn holds_its_vm(&self) -> bool {
        self.prepared || !self.vm.spec.imported
    }

    /// The operation that a later `apply` must finish. A destruction that failed before it removed anything is none.
    pub fn unfinished(&self) -> Option<Operation> {
        let is_owed = |progress: &&Progress| match (progress.operation, progress.step) {
            (Operation::Switch | Operation::Restore, _) => false,
            _ if progress.leaves_guest_alone() => false,
            (operation, Step::Guard | Step::Image | Step::Stop | Step::Deregister) if operation.ends_system() => {
                progress.error.is_none()
            }
            _ => true,
        };
        self.progress
            .as_ref()
            .filter(is_owed)
            .map(|progress| progress.operation)
            .or((!self.prepared).then_some(Operation::Create))
    }

    pub fn note_arrival(&mut self) {
        self.awaited_since = None;
        self.stopped = false;
        self.tidy();
    }

    pub fn stop_yielding(&mut self) {
        if let Some(progress) = &mut self.progress {
            progress.yields = false;
        }
    }

    /// Has the step that failed in this rollout taken again, and gives the VM its time to call home anew.
    pub fn retry(&mut self, rollout: RolloutId, now: Timestamp) {
        if self.rollout == Some(rollout) {
            self.progress.iter_mut().filter(|progress| !progress.is_one_off).for_each(|progress| progress.error = None);
            self.awaited_since = self.awaited_since.map(|_| now);
        }
        self.disk_growth.iter_mut().for_each(|growth| growth.last_try = None);
    }

    pub fn has_failed_first_boot(&self) -> bool {
        matches!(self.first_boot, FirstBoot::Failed(_))
    }

    /// For `fleetd vm continue`. Returns whether there was anything to pass over.
    pub fn pass_over_guest_problems(&mut self) -> bool {
        let has_failed_boot = self.has_failed_first_boot();
        if has_failed_boot {
            self.first_boot = FirstBoot::Done;
        }
        let unfilled = self.disk_growth.take_if(|growth| growth.last_try.is_some());
        has_failed_boot || unfilled.is_some()
    }

    /// For a VM whose agent has called: what only first boot needed can go.
    pub fn tidy(&mut self) {
        if self.vm.has_media && !self.is_busy() && self.progress.as_ref().is_none_or(Progress::leaves_guest_alone) {
            self.progress = Some(Progress::new(Operation::Tidy, ""));
        }
    }

    /// A confirmation does not outlive a failure: disks that may not be erased yet are the VM's own again.
    pub fn keep_unerased_disks(&mut self) {
        if let Some(progress) = self.progress.as_mut().filter(|progress| progress.error.is_some()) {
            // A rebuild that was to wipe them must not go on as one that keeps them.
            progress.is_one_off |= progress.operation == Operation::Reinstall && !progress.dropped.disks.is_empty();
            progress.dropped.disks.clear();
            progress.dropped.tpm = false;
            self.vm.spec.disks.append(&mut progress.disks_to_erase);
        }
    }

    /// The record with which a rebuild goes on, once the old system is gone. It has a first boot of its own.
    pub fn succeeded_by(&self, spec: VmSpec, ended: &Progress) -> Self {
        let mut progress = Progress::new(Operation::Create, &ended.author);
        let mut disk_growth = None;
        let vm = if ended.operation == Operation::Reinstall {
            // A disk that has another slot now has only changed its bus.
            progress.dropped =
                Dropped { disks: Default::default(), ..Dropped::default().between(&self.vm.spec, &spec) };
            if ended.dropped.disks.is_empty() {
                disk_growth = DiskGrowth::between(self.disk_growth.clone(), &self.vm.spec, &spec)
                    .filter(|growth| !growth.further_disks.is_empty())
                    .map(|growth| DiskGrowth { further_disks: growth.further_disks, ..DiskGrowth::default() });
            }
            self.vm.with_new_system(spec)
        } else {
            let guest_id = self.vm.guest_id.filter(|_| spec.guest_id.is_none());
            let mut vm = Vm::new(self.vm.id.clone(), spec);
            vm.guest_id = guest_id;
            vm
        };
        Self { rollout: self.rollout, disk_growth, ..Self::new(vm, self.revision, Some(progress)) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn failed(operation: Operation, step: Step, prepared: bool) -> VmRecord {
        let progress = Some(Progress { step, error: Some("no".into()), ..Progress::new(operation, "") });
        VmRecord { prepared, ..VmRecord::new(Vm::new("a".parse().unwrap(), VmSpec::default()), 1, progress) }
    }

    #[test]
    fn a_refused_destroy_does_not_hide_an_unfinished_creation() {
        assert_eq!(failed(Operation::Destroy, Step::Guard, false).unfinished(), Some(Operation::Create));
        assert_eq!(failed(Operation::Destroy, Step::Stop, true).unfinished(), None);
        assert_eq!(failed(Operation::Destroy, Step::Remove, true).unfinished(), Some(Operation::Destroy));
        assert_eq!(failed(Operation::Destroy, Step::Deregister, true).unfinished(), None);
    }

    #[test]
    fn resuming_a_rollout_revives_neither_an_order_nor_a_wipe() {
        let rollout: RolloutId = serde_json::from_str("7").unwrap();
        let is_revived = |mut record: VmRecord, edit: fn(&mut Progress)| {
            record.rollout = Some(rollout);
            record.progress.iter_mut().for_each(edit);
            record.keep_unerased_disks();
            record.retry(rollout, Timestamp::now());
            record.under_way().is_some()
        };
        let rebuild = failed(Operation::Reinstall, Step::Stop, true);
        assert!(is_revived(rebuild.clone(), |_| {}));
        assert!(!is_revived(rebuild, |progress| progress.dropped.disks = ["a".into()].into()));
        assert!(!is_revived(failed(Operation::Restore, Step::Stop, true), |progress| progress.is_one_off = true));
    }
}
