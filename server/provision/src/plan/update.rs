//! The plan for a VM that exists and keeps its system, whether it is ours or is being adopted.

use fleetd_shared::diagnostic::Diagnostic;

use super::compare::{change, in_place, updated};
use super::disks::{self, Slots};
use super::needs::planned_disks;
use super::rebuild::keeps_address;
use super::{
    Applied, Change, Impact, Observed, Planner, SYSTEM, Settings, VmPlan, addresses, cluster, container, needs_rebuild,
};
use crate::fleet::DeclaredVm;
use crate::vm::{Dropped, Nic, Operation, Power, Vm, VmSpec};

impl Planner<'_> {
    pub(super) fn import(
        &mut self,
        plan: VmPlan,
        declared: &DeclaredVm,
        observed: Option<&Observed>,
    ) -> Result<VmPlan, Diagnostic> {
        let settings = match observed {
            Some(Observed::Present(settings)) => settings,
            Some(Observed::Unknown(reason)) => return Ok(VmPlan::unknown(&plan.id, &plan.site, reason)),
            _ => {
                let missing = declared.place_of("imported").error(format!(
                    "the site {} has no {} of this name and id to import",
                    plan.site,
                    declared.spec.kind()
                ));
                return Err(missing.hint("`fleetd import` lists those that there are"));
            }
        };
        let blank =
            VmSpec { imported: true, site: plan.site.clone(), guest_id: declared.spec.guest_id, ..VmSpec::default() };
        let vm = Vm::new(plan.id.clone(), blank);
        Ok(VmPlan {
            operation: Some(Operation::Import),
            ..self.change(plan, declared, Applied { vm: &vm, unfinished: None }, settings)?
        })
    }

    pub(super) fn change(
        &mut self,
        mut plan: VmPlan,
        declared: &DeclaredVm,
        Applied { vm, unfinished }: Applied<'_>,
        settings: &Settings,
    ) -> Result<VmPlan, Diagnostic> {
        let mut spec = updated(&declared.spec, &vm.spec);
        let gains_agent = spec.imported && vm.spec.agentless && !spec.agentless;
        let is_adopted_now = spec.imported && (vm.node.is_none() || unfinished == Some(Operation::Import));
        if spec.imported {
            container::check_adopted(declared, settings, gains_agent || (is_adopted_now && !spec.agentless))?;
        }
        self.readdress(&plan, declared, &mut spec, vm, settings)?;
        self.check_new_name(declared, settings)?;
        check_nic_order(declared, &vm.spec)?;
        disks::check_growth(declared, &vm.spec, settings)?;
        cluster::check_owner(declared, settings)?;
        let offered = self.survey.inventory.as_ref().map_or(&[][..], |inventory| &inventory.disk_slots);
        Slots { offered, taken: &settings.slots, settings: Some(settings) }.assign(declared, &mut spec, &vm.spec)?;
        // A creation ends where it began.
        if unfinished == Some(Operation::Create) {
            (spec.node, spec.node_was_chosen) = (vm.spec.node.clone(), true);
        } else {
            plan.node = destination(declared, &vm.spec, settings, unfinished.is_some());
        }
        let wanted = spec.without_ignored();
        container::check_mounts(declared, &wanted, settings)?;
        self.check_site(declared, &wanted, settings, plan.node.as_ref())?;
        if let Some(inventory) = &self.survey.inventory {
            inventory.check_access(declared, &wanted, &Dropped::default().between(&vm.spec, &wanted), settings)?;
        }
        let goes_on = settings.running && wanted.power != Some(Power::Stopped);
        let moves_at_restart = goes_on && !settings.abilities.moves;

        let (for_rebuild, changes): (Vec<_>, Vec<_>) =
            in_place(&wanted, &vm.spec, settings).into_iter().partition(|change| change.impact == Impact::NeedsRebuild);
        plan.changes = changes;
        let impact = if moves_at_restart { Impact::NeedsReboot } else { Impact::Live };
        plan.changes.extend(plan.node.clone().and_then(|node| change("node", settings.node.clone(), node, impact)));
        // So far, only the loss of its first NIC is destructive.
        plan.last_nic = vm.spec.nics.first().filter(|_| plan.is_destructive()).cloned();
        plan.erase_dropped_disks(&vm.spec, &spec, settings);
        if unfinished == Some(Operation::Create) && !vm.noted.old_system.is_empty() {
            plan.changes.insert(0, Change::loss(SYSTEM, "its old boot disk", "erased"));
        }
        let is_waiting = goes_on && !settings.pending.is_empty();
        let needs_restart = is_waiting
            || plan.changes.iter().any(|change| change.impact == Impact::NeedsReboot)
            || (moves_at_restart && !plan.disks_to_erase.is_empty());
        let restarts = self.options.reboot && needs_restart;
        // Neither a creation nor an import has a restart among its steps.
        let can_restart = !gains_agent && !is_adopted_now && unfinished != Some(Operation::Create);
        let is_restarted = can_restart && (restarts || unfinished == Some(Operation::Reboot));
        if goes_on && !is_restarted {
            addresses::keep_until_restart(&mut spec, settings);
        }
        if moves_at_restart && !is_restarted {
            plan.keep_in_place(&mut spec, &vm.spec);
        }
        plan.changes.extend(gains_agent.then(|| Change {
            field: "agent".into(),
            from: None,
            to: "installed".into(),
            impact: Impact::Live,
        }));
        plan.operation = match unfinished {
            _ if gains_agent => Some(Operation::Import),
            None if plan.changes.is_empty() && !restarts => None,
            Some(begun @ (Operation::Create | Operation::Import | Operation::Reboot)) => Some(begun),
            _ => Some(if restarts { Operation::Reboot } else { Operation::Update }),
        };
        plan.note = match unfinished {
            Some(_) => Some("an earlier change to it is not finished".into()),
            None if is_waiting => Some(format!(
                "these wait for a restart, as by `fleetd apply --reboot`: {}",
                settings.pending.join(", ")
            )),
            None => None,
        };
        plan.changes.extend(for_rebuild);
        plan.changes.extend(needs_rebuild(&declared.spec, vm));
        Ok(VmPlan { spec: Some(spec), observed: Some(settings.clone()), ..plan })
    }

    fn check_site(
        &self,
        declared: &DeclaredVm,
        wanted: &VmSpec,
        settings: &Settings,
        destination: Option<&String>,
    ) -> Result<(), Diagnostic> {
        let Some(inventory) = &self.survey.inventory else { return Ok(()) };
        let disks = planned_disks(wanted, Some(settings), true, inventory, None);
        inventory.check_needs(declared, wanted, &disks, Some(settings))?;
        let allocated = disks.iter().filter(|disk| disk.is_allocated()).filter_map(|disk| inventory.storage_of(disk));
        let here = settings.node.as_deref().unwrap_or_default();
        if let Some(lack) = inventory.lacking_on(here, wanted, &allocated.collect()) {
            let hint = "name one that its node has, or move the VM first with `fleetd vm migrate`";
            return Err(declared
                .place_of("name")
                .error(format!("{} cannot be changed so: {lack}", wanted.name))
                .hint(hint));
        }
        let Some(node) = destination else { return Ok(()) };
        let storages = disks.iter().filter_map(|disk| inventory.storage_of(disk)).collect();
        inventory
            .check_move(wanted, settings, &storages, node)
            .map_err(|problem| declared.place_of("node").explain(problem))
    }

    /// Where VMs have no ids, their names must differ.
    fn check_new_name(&self, declared: &DeclaredVm, settings: &Settings) -> Result<(), Diagnostic> {
        let name = &declared.spec.name;
        let mut unmanaged = self.survey.inventory.iter().flat_map(|inventory| &inventory.unmanaged);
        let is_taken = settings.name.as_ref() != Some(name)
            && unmanaged.any(|guest| guest.guest_id.is_none() && guest.is_called(name));
        if is_taken {
            let taken = declared.place_of("name").error(format!("another VM on its site is called {name}"));
            return Err(taken.hint(format!("choose another name with `fleetd vm rename {name} NEW`")));
        }
        Ok(())
    }
}

/// NICs go by their position. Taking one out of the middle would unplug the last, which the guest still needs.
fn check_nic_order(declared: &DeclaredVm, applied: &VmSpec) -> Result<(), Diagnostic> {
    let wanted = &declared.spec.nics;
    let is_same = |nic: &Nic, given: &Nic| {
        (&nic.link.bridge, nic.link.vlan) == (&given.link.bridge, given.link.vlan) && keeps_address(nic, Some(given))
    };
    let dropped = applied.nics.get(wanted.len()..).unwrap_or_default();
    let has_moved_up = |(nic, given): (&Nic, &Nic)| !is_same(nic, given) && dropped.iter().any(|it| is_same(nic, it));
    let mut listed = wanted.iter().zip(&applied.nics).skip(usize::from(!declared.spec.lists_first_nic));
    if declared.spec.ignore.contains("nics") || !listed.any(has_moved_up) {
        return Ok(());
    }
    let name = &declared.spec.name;
    let cause = format!("only the last NIC of {name} can be taken out, because the guest knows each by its position");
    let hint = format!("put the other back with `link_down: true`, or run `fleetd vm rebuild {name}`");
    Err(declared.place_of("nics").error(cause).hint(hint))
}

/// A VM moves when its `node` changes in the files. One that HA or a person has moved since stays where it is.
fn destination(declared: &DeclaredVm, applied: &VmSpec, settings: &Settings, is_unfinished: bool) -> Option<String> {
    let is_changed = declared.spec.node != applied.node || applied.node_was_chosen || is_unfinished;
    declared
        .spec
        .node
        .clone()
        .filter(|node| is_changed && settings.node.as_ref().is_some_and(|present| present != node))
}

impl VmPlan {
    /// For a guest that goes on running, and must be off to move or to lose a disk. A later plan finds those again.
    fn keep_in_place(&mut self, spec: &mut VmSpec, applied: &VmSpec) {
        if self.node.take().is_some() {
            (spec.node, spec.node_was_chosen) = (applied.node.clone(), true);
        }
        for (name, disk) in std::mem::take(&mut self.disks_to_erase) {
            let field = spec.field_of_disk(&name);
            self.changes.iter_mut().filter(|it| it.field == field).for_each(|it| it.impact = Impact::NeedsReboot);
            spec.disks.insert(name, disk);
        }
    }

    fn erase_dropped_disks(&mut self, applied: &VmSpec, spec: &VmSpec, settings: &Settings) {
        for (name, disk) in applied.disks.iter().filter(|_| !spec.ignore.contains("disks")) {
            let is_dropped = spec.disks.values().all(|new| new.slot != disk.slot);
            let size = settings.disks.as_ref().zip(disk.slot.as_ref()).and_then(|(disks, slot)| disks.get(slot));
            if let Some(size) = size.filter(|_| is_dropped) {
                self.changes.push(Change::loss(&spec.field_of_disk(name), &size.to_string(), "erased"));
                self.disks_to_erase.insert(name.clone(), disk.clone());
            }
        }
    }
}
