//! What is stored about a VM, and what a plan makes of it. There is no I/O here.

use std::collections::BTreeSet;

use fleetd_provision::plan::VmPlan;
use fleetd_provision::vm::{Operation, Step, Vm};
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
    /// Whether it has been given its first-boot settings. Until then it must not be started.
    pub prepared: bool,
    /// When it was powered on, for as long as its agent has not been heard from since.
    pub awaited_since: Option<Timestamp>,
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
    pub dropped_tags: BTreeSet<String>,
}

impl Progress {
    pub(super) fn new(operation: Operation) -> Self {
        Self { operation, step: operation.steps()[0], error: None, dropped_tags: BTreeSet::new() }
    }
}

impl VmRecord {
    pub fn info(&self) -> VmInfo {
        let Vm { id, spec, instance, node, vmid, .. } = self.vm.clone();
        VmInfo { id, site: spec.site, node, vmid, instance }
    }

    pub(super) fn under_way(&self) -> Option<&Progress> {
        self.progress.as_ref().filter(|progress| progress.error.is_none())
    }

    /// A `destroy` that was refused at its first step has done nothing, so nothing of it is left to finish.
    pub(super) fn unfinished(&self) -> Option<Operation> {
        let begun = self.progress.as_ref().filter(|progress| progress.step != Step::Stop || progress.error.is_none());
        begun.map(|progress| progress.operation).or((!self.prepared).then_some(Operation::Create))
    }

    /// What to record for a plan, given a record that has no operation under way.
    /// `token_is_spent` says that the guest has had its first boot, and so would never read new snippets.
    pub(super) fn planned(old: Option<Self>, plan: VmPlan, revision: u64, token_is_spent: bool) -> Option<Self> {
        let (Some(spec), Some(operation)) = (plan.spec.clone(), plan.operation) else {
            let Some(spec) = plan.spec else { return old };
            return old.map(|old| Self { vm: Vm { spec, ..old.vm }, progress: None, ..old });
        };
        let mut progress = Progress::new(operation);
        let (old, settings) = match (old, plan.observed) {
            (Some(old), Some(settings)) => (old, settings),
            (old, _) => {
                let mut vm = Vm::new(plan.id, spec);
                if let Some(Self { vm: earlier, .. }) = old {
                    // The id is kept only while a clone to it may still be under way.
                    vm.vmid = earlier
                        .vmid
                        .filter(|vmid| earlier.uuid.is_none() && vm.spec.vmid.is_none_or(|declared| declared == *vmid));
                    vm.instance = earlier.instance;
                }
                return Some(Self { vm, revision, progress: Some(progress), prepared: false, awaited_since: None });
            }
        };
        if old.prepared && (settings.running || token_is_spent) {
            progress.step = Step::Configure;
        }
        let earlier_tags = old.progress.iter().flat_map(|progress| &progress.dropped_tags).chain(&old.vm.spec.tags);
        progress.dropped_tags = earlier_tags.filter(|tag| !spec.tags.contains(*tag)).cloned().collect();
        Some(Self { vm: Vm { spec, ..old.vm }, revision, progress: Some(progress), ..old })
    }
}

#[cfg(test)]
mod tests {
    use fleetd_provision::plan::Settings;
    use fleetd_provision::vm::VmSpec;

    use super::*;

    fn failed(operation: Operation, step: Step, prepared: bool) -> VmRecord {
        let progress = Some(Progress { step, error: Some("no".into()), ..Progress::new(operation) });
        VmRecord {
            vm: Vm::new("a".parse().unwrap(), VmSpec::default()),
            revision: 1,
            progress,
            prepared,
            awaited_since: None,
        }
    }

    #[test]
    fn a_refused_destroy_does_not_hide_an_unfinished_creation() {
        assert_eq!(failed(Operation::Destroy, Step::Stop, false).unfinished(), Some(Operation::Create));
        assert_eq!(failed(Operation::Destroy, Step::Stop, true).unfinished(), None);
        assert_eq!(failed(Operation::Destroy, Step::Remove, true).unfinished(), Some(Operation::Destroy));
    }

    #[test]
    fn a_guest_that_has_booted_is_not_seeded_again() {
        for (prepared, running, token_is_spent, step) in [
            (true, true, false, Step::Configure),
            (true, false, true, Step::Configure),
            (true, false, false, Step::Reserve),
            (false, true, false, Step::Reserve),
        ] {
            let old = failed(Operation::Create, Step::Start, prepared);
            let (operation, spec, observed) =
                (old.unfinished(), Some(VmSpec::default()), Some(Settings { running, ..Settings::default() }));
            let plan = VmPlan { operation, spec, observed, ..VmPlan::idle(&old.vm.id, "", None) };
            assert_eq!(VmRecord::planned(Some(old), plan, 2, token_is_spent).unwrap().progress.unwrap().step, step);
        }
    }
}
