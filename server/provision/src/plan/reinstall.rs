//! `fleetd vm rebuild` for a VM that exists: what it loses, and what it keeps.

use std::collections::BTreeMap;

use fleetd_shared::diagnostic::Diagnostic;

use super::{Change, Impact, Planner, SYSTEM, Settings, VmPlan, cluster, container, disks, hardware};
use crate::fleet::DeclaredVm;
use crate::providers::GuestId;
use crate::vm::{Disk, Dropped, Operation, Vm, VmSpec};

impl Planner<'_> {
    pub(super) fn reinstall(
        &mut self,
        plan: VmPlan,
        declared: &DeclaredVm,
        vm: &Vm,
        settings: &Settings,
    ) -> Result<VmPlan, Diagnostic> {
        if declared.spec.guest_id.is_some_and(|wanted| Some(wanted) != vm.guest_id) {
            return self.make_another(plan, declared, vm, settings, GuestId::NAME);
        }
        let containers = declared.spec.container.as_ref().zip(settings.container.as_ref());
        if containers.is_some_and(|(wanted, present)| wanted.is_privileged != present.is_privileged) {
            return self.make_another(plan, declared, vm, settings, "privileged");
        }
        refuse_to_erase_data(declared, vm, settings)?;
        cluster::check_owner(declared, settings)?;
        if let Some(inventory) = &self.survey.inventory {
            inventory.check_access_to_rebuild(declared, &vm.spec, settings)?;
        }
        let further = further_disks(vm, settings);
        let wipes = self.options.wipe;
        if !wipes {
            disks::check_further_growth(declared, &vm.spec, settings)?;
            container::check_mounts(declared, &declared.spec, settings)?;
        }

        // It is rebuilt where it is, and a later plan moves it.
        let mut here = declared.clone();
        here.spec.node = settings.node.clone();
        let mut plan = self.make(plan, &here, Some(vm), Some(settings))?;
        let Some(spec) = &mut plan.spec else { return Ok(plan) };
        spec.node_was_chosen = declared.spec.node != spec.node;
        plan.changes.retain(|change| change.field != "node" && change.field != "clone");
        if !wipes {
            plan.changes.retain(|change| !is_about(change, &declared.spec, &further));
            plan.changes.extend(changes_to_kept_disks(spec, &further, settings));
        }

        plan.changes.extend(container::losses_at_rebuild(spec, &Dropped::default().between(&vm.spec, spec), settings));
        let id_map = |spec: &VmSpec| spec.container.as_ref().map(|container| container.id_map.clone());
        if !wipes && !further.is_empty() && id_map(spec) != id_map(&vm.spec) {
            plan.note = Some(
                "on the volumes that it keeps, the files of the ids that `id_map` changes get other owners".into(),
            );
        }

        let boot_disk = settings.boot_slot.as_ref().zip(settings.disk).map(|(slot, size)| format!(" ({slot}, {size})"));
        let system = format!("its boot disk{} and any snapshots", boot_disk.unwrap_or_default());
        let mut fates = vec![Change::loss(SYSTEM, &system, "erased")];
        for (name, disk) in &further {
            let (field, size) = (vm.spec.field_of_disk(name), disk.size.to_string());
            if wipes {
                fates.push(Change::loss(&field, &size, "erased"));
                continue;
            }
            fates.push(Change { field, from: Some(size), to: "kept".into(), impact: Impact::Live });
            // One that has left the files is erased only by an `apply`, which asks about that.
            if let Some(applied) = vm.spec.disks.get(name) {
                spec.disks.entry(name.clone()).or_insert_with(|| applied.clone());
            }
        }
        plan.erases_tpm = settings.tpm == Some(true) && (wipes || spec.tpm == Some(false));
        fates.extend(plan.erases_tpm.then(|| Change::loss("tpm", "with its keys", "erased")));
        plan.changes.splice(0..0, fates);
        plan.disks_to_erase = if wipes { further } else { BTreeMap::new() };
        Ok(VmPlan { operation: Some(Operation::Reinstall), observed: Some(settings.clone()), ..plan })
    }

    /// For a field that no guest can change, like its id. Nothing that belongs to the old guest can be kept.
    fn make_another(
        &mut self,
        plan: VmPlan,
        declared: &DeclaredVm,
        vm: &Vm,
        settings: &Settings,
        field: &str,
    ) -> Result<VmPlan, Diagnostic> {
        let (id, kind) = (&vm.id, vm.spec.kind());
        if !self.options.wipe && !further_disks(vm, settings).is_empty() {
            let cause = format!("with another {field}, {id} is another {kind}, and cannot keep its further disks");
            let hint = format!("put the old {field} back, or erase them with `fleetd vm rebuild --wipe {id}`");
            return Err(declared.place_of(field).error(cause).hint(hint));
        }
        let mut plan = self.destroy_and_create(plan, declared, vm)?;
        plan.note = Some(format!(
            "its firewall rules, its permissions and its place in others' backup jobs go with its {}",
            GuestId::NAME
        ));
        Ok(plan)
    }

    pub(super) fn destroy_and_create(
        &mut self,
        plan: VmPlan,
        declared: &DeclaredVm,
        vm: &Vm,
    ) -> Result<VmPlan, Diagnostic> {
        let mut plan = self.create_again(plan, declared, vm)?;
        if !plan.unknown {
            plan.changes.insert(0, Change::loss(vm.spec.kind().noun(), "with all its disks", "made again"));
        }
        Ok(plan)
    }

    /// What is left of the old VM goes first.
    pub(super) fn create_again(&mut self, plan: VmPlan, declared: &DeclaredVm, vm: &Vm) -> Result<VmPlan, Diagnostic> {
        let plan = self.create(plan, declared, Some(vm))?;
        Ok(VmPlan { operation: plan.operation.and(Some(Operation::Rebuild)), ..plan })
    }
}

/// All that it has besides its boot disk. One that is not declared goes by its slot.
fn further_disks(vm: &Vm, settings: &Settings) -> BTreeMap<String, Disk> {
    let named = |(slot, size): (&String, &_)| {
        let declared = vm.spec.disks.iter().find(|(_, disk)| disk.slot.as_ref() == Some(slot));
        (declared.map_or(slot, |(name, _)| name).clone(), Disk { slot: Some(slot.clone()), ..Disk::of_size(*size) })
    };
    settings.disks.iter().flatten().map(named).collect()
}

fn is_about(change: &Change, spec: &VmSpec, disks: &BTreeMap<String, Disk>) -> bool {
    let mut rests = disks.keys().filter_map(|name| change.field.strip_prefix(&spec.field_of_disk(name)));
    rests.any(|rest| rest.is_empty() || rest.starts_with('.'))
}

fn changes_to_kept_disks(spec: &VmSpec, kept: &BTreeMap<String, Disk>, settings: &Settings) -> Vec<Change> {
    let mut in_present_slots = spec.clone();
    for (name, disk) in &mut in_present_slots.disks {
        disk.slot = kept.get(name).and_then(|present| present.slot.clone());
    }
    let changes = hardware::changes(&in_present_slots, &Dropped::default(), settings, Impact::Live).into_iter();
    changes
        .filter(|change| is_about(change, spec, kept))
        .map(|change| Change { impact: Impact::Live, ..change })
        .collect()
}

/// The boot order can be changed by hand, and must not make a rebuild take a further disk for the system.
fn refuse_to_erase_data(declared: &DeclaredVm, vm: &Vm, settings: &Settings) -> Result<(), Diagnostic> {
    if settings.boots_foreign_volume {
        let cause = format!("{} starts from a disk that fleetd did not make, which a rebuild must keep", vm.id);
        return Err(declared.place_of("name").error(cause).hint("put its own system's disk first in its boot order"));
    }
    match vm.spec.disks.iter().find(|(_, disk)| disk.slot.is_some() && disk.slot == settings.boot_slot) {
        Some((name, _)) => Err(declared
            .place_of("disks")
            .error(format!("{} starts from its disk {name}, which a rebuild must keep", vm.id))
            .hint("put its system's disk first in its boot order, on the hypervisor")),
        None => Ok(()),
    }
}
