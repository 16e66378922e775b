//! What is stored about a VM, and what a plan makes of it. There is no I/O here.

use std::collections::BTreeMap;

use fleetd_provision::plan::VmPlan;
use fleetd_provision::vm::{Disk, Dropped, Operation, Power, Step, Vm, VmSpec};
use fleetd_shared::names::NodeId;
use fleetd_store::Record;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::api::VmInfo;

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
}

impl Progress {
    pub(crate) fn new(operation: Operation, author: &str) -> Self {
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
        }
    }

    pub(super) fn next(&self) -> Option<Self> {
        let step = self.operation.steps().iter().skip_while(|step| **step != self.step).nth(1)?;
        Some(Self { step: *step, ..self.clone() })
    }

    /// What the VM is to be given. Only creation sets what is ignored.
    pub(super) fn wanted(&self, spec: &VmSpec) -> VmSpec {
        let wanted = if self.operation == Operation::Create { spec.clone() } else { spec.without_ignored() };
        VmSpec { power: self.power.or(wanted.power), ..wanted }
    }
}

impl VmRecord {
    pub fn new(vm: Vm, revision: u64, progress: Option<Progress>) -> Self {
        Self { vm, revision, progress, prepared: false, stopped: false, awaited_since: None, formerly: None }
    }

    pub fn info(&self) -> VmInfo {
        let Vm { id, spec, instance, node, guest_id, .. } = &self.vm;
        VmInfo {
            id: id.clone(),
            site: spec.site.clone(),
            node: node.clone(),
            guest_id: *guest_id,
            instance: instance.clone(),
        }
    }

    pub(super) fn under_way(&self) -> Option<&Progress> {
        self.progress.as_ref().filter(|progress| progress.error.is_none())
    }

    /// Tidying gives way to any other operation.
    pub(super) fn is_busy(&self) -> bool {
        self.under_way().is_some_and(|progress| progress.operation != Operation::Tidy)
    }

    /// An import that has not marked its VM has no hold on it.
    pub(super) fn holds_its_vm(&self) -> bool {
        self.prepared || !self.vm.spec.imported
    }

    /// The operation that a later `apply` must finish. A destruction that failed before it removed anything is none.
    pub(super) fn unfinished(&self) -> Option<Operation> {
        let is_owed = |progress: &&Progress| match (progress.operation, progress.step) {
            (Operation::Tidy | Operation::Switch, _) => false,
            (Operation::Destroy | Operation::Rebuild, Step::Guard | Step::Stop) => progress.error.is_none(),
            _ => true,
        };
        self.progress
            .as_ref()
            .filter(is_owed)
            .map(|progress| progress.operation)
            .or((!self.prepared).then_some(Operation::Create))
    }

    /// For a VM whose agent has called: what only first boot needed can go.
    pub(super) fn tidy(&mut self) {
        if self.vm.has_media && self.progress.as_ref().is_none_or(|progress| progress.operation == Operation::Tidy) {
            self.progress = Some(Progress::new(Operation::Tidy, ""));
        }
    }

    /// A confirmation does not outlive a failure: disks that may not be erased yet are the VM's own again.
    pub(super) fn reprieve_disks(&mut self) {
        if let Some(progress) = self.progress.as_mut().filter(|progress| progress.error.is_some()) {
            progress.dropped.disks.clear();
            self.vm.spec.disks.append(&mut progress.disks_to_erase);
        }
    }

    /// The record with which a rebuild goes on, once the old VM is gone. It has a first boot of its own.
    pub(super) fn succeeded_by(&self, spec: VmSpec, author: &str) -> Self {
        let guest_id = self.vm.guest_id.filter(|_| spec.guest_id.is_none());
        Self::new(
            Vm { guest_id, ..Vm::new(self.vm.id.clone(), spec) },
            self.revision,
            Some(Progress::new(Operation::Create, author)),
        )
    }

    /// What to record for a plan, given a record that has no operation under way.
    /// `token_is_spent` says that the guest has had its first boot, and so would never read new first-boot data.
    pub(super) fn planned(
        old: Option<Self>,
        plan: VmPlan,
        revision: u64,
        token_is_spent: bool,
        author: &str,
    ) -> Option<Self> {
        let Some(operation) = plan.operation else {
            let Some(spec) = plan.spec else { return old };
            let stopped = plan.observed.is_some_and(|settings| !settings.running);
            return old.map(|old| Self { vm: Vm { spec, ..old.vm }, progress: None, stopped, ..old });
        };
        let mut progress = Progress::new(operation, author);
        match (old.clone().filter(Self::holds_its_vm), plan.spec, plan.observed) {
            (Some(old), successor, _) if matches!(operation, Operation::Destroy | Operation::Rebuild) => Some(Self {
                revision: if successor.is_some() { revision } else { old.revision },
                progress: Some(Progress { successor: successor.map(Box::new), ..progress }),
                ..old
            }),
            (_, None, _) => None,
            (Some(old), Some(spec), Some(settings)) => {
                if operation == Operation::Create && old.prepared && (settings.running || token_is_spent) {
                    progress.step = Step::Configure;
                }
                progress.dropped =
                    old.progress.map(|earlier| earlier.dropped).unwrap_or_default().between(&old.vm.spec, &spec);
                progress.disks_to_erase = plan.disks_to_erase;
                Some(Self { vm: Vm { spec, warning: None, ..old.vm }, revision, progress: Some(progress), ..old })
            }
            (_, Some(spec), observed) => {
                let mut vm = Vm::new(plan.id, spec);
                if let Some(Self { vm: earlier, .. }) = old {
                    // The id is kept only while a clone to it may still be under way.
                    vm.guest_id = earlier.guest_id.filter(|guest_id| {
                        earlier.uuid.is_none() && vm.spec.guest_id.is_none_or(|declared| declared == *guest_id)
                    });
                    (vm.instance, vm.has_media) = (earlier.instance, earlier.has_media);
                }
                if let Some(adopted) = observed {
                    (vm.guest_id, vm.node, vm.uuid) = (vm.spec.guest_id, adopted.node, adopted.uuid);
                }
                Some(Self::new(vm, revision, Some(progress)))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use fleetd_provision::plan::Settings;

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
    }

    #[test]
    fn a_guest_that_has_booted_is_not_seeded_again() {
        for (prepared, running, token_is_spent, step) in [
            (true, true, false, Step::Configure),
            (true, false, true, Step::Configure),
            (true, false, false, Step::Image),
            (false, true, false, Step::Image),
        ] {
            let old = failed(Operation::Create, Step::Power, prepared);
            let (operation, spec, observed) =
                (old.unfinished(), Some(VmSpec::default()), Some(Settings { running, ..Settings::default() }));
            let plan = VmPlan { operation, spec, observed, ..VmPlan::idle(&old.vm.id, "", None) };
            assert_eq!(VmRecord::planned(Some(old), plan, 2, token_is_spent, "").unwrap().progress.unwrap().step, step);
        }
    }
}
