//! Whether a snapshot could undo a VM's plan, and could still be taken once the plan is carried out.

use fleetd_shared::diagnostic::Problem;

use super::needs::{PlannedDisk, planned_disks};
use super::{Inventory, Planner, VmPlan};
use crate::vm::{DiskFormat, Operation, VmSpec};

impl Planner<'_> {
    /// For a VM with `on_failure: restore`. Only its provider can judge the volumes that it has already.
    pub fn check_restorable(&self, plan: &VmPlan) -> Result<(), Problem> {
        let (Some(inventory), Some(spec), Some(operation)) = (&self.survey.inventory, &plan.spec, plan.operation)
        else {
            return Ok(());
        };
        let keeps_system = !operation.makes_system();
        let disks = planned_disks(spec, plan.observed.as_ref(), keeps_system, inventory, None);
        if matches!(operation, Operation::Update | Operation::Reboot)
            && let Some(change) = inventory.blocked_by_snapshot(plan, &disks)
        {
            return Err(Problem::new(format!("a snapshot of {} would be in the way of {change}", plan.id))
                .next("apply this change with `--on-failure stop`"));
        }
        disks.iter().filter(|disk| disk.is_allocated()).try_for_each(|disk| inventory.check_new_volume(spec, disk))?;
        let has_tpm = plan.observed.as_ref().is_some_and(|settings| settings.tpm == Some(true));
        if spec.tpm == Some(true) && !has_tpm { inventory.check_new_tpm(spec) } else { Ok(()) }
    }
}

impl Inventory {
    fn blocked_by_snapshot(&self, plan: &VmPlan, disks: &[PlannedDisk<'_>]) -> Option<&'static str> {
        let is_shared =
            |disk| self.storage_of(disk).and_then(|name| self.storages.get(name)).is_some_and(|it| it.is_shared);
        if disks.iter().any(|disk| disk.present.is_some() && disk.is_allocated()) {
            Some("moving its disk")
        } else if !plan.disks_to_erase.is_empty() {
            Some("erasing its disk")
        } else if plan.node.is_some() && !disks.iter().all(is_shared) {
            Some("moving its disks to another node")
        } else {
            None
        }
    }

    fn check_new_volume(&self, spec: &VmSpec, disk: &PlannedDisk<'_>) -> Result<(), Problem> {
        // A linked clone lies with its template, on a storage that has snapshots.
        let is_linked = spec.linked && disk.field == "disk";
        let Some((name, storage)) = self.storage_of(disk).and_then(|name| self.storages.get_key_value(name)) else {
            return Ok(());
        };
        if is_linked
            || storage.snapshots_raw_disks
            || disk.wanted.format.or(storage.usual_format) == Some(DiskFormat::Qcow2)
        {
            return Ok(());
        }
        let other_format = if spec.container.is_none() { "`format: qcow2` or " } else { "" };
        Err(Problem::new(format!("the storage {name} could take no snapshot of a disk of {}", spec.name))
            .next(format!("give the disk {other_format}another `storage`, or choose another `on_failure`")))
    }

    fn check_new_tpm(&self, spec: &VmSpec) -> Result<(), Problem> {
        let name = spec.boot_disk.storage.as_ref().or(self.default_storage.as_ref());
        match name.and_then(|name| self.storages.get_key_value(name)) {
            Some((name, storage)) if storage.holds_raw_tpm && !storage.snapshots_raw_disks => {
                Err(Problem::new(format!("the storage {name} could take no snapshot of the TPM of {}", spec.name))
                    .next("give its `disk` another `storage`, or choose another `on_failure`"))
            }
            _ => Ok(()),
        }
    }
}
