//! Which slot each further disk has, and the rule that no disk shrinks.

use std::collections::BTreeSet;

use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::units::Size;

use super::Settings;
use crate::fleet::DeclaredVm;
use crate::vm::{Bus, VmSpec};

/// The slots that a VM's further disks can get.
pub(super) struct Slots<'a> {
    /// All that the site offers, in order of preference.
    pub offered: &'a [(Bus, String)],
    /// Those that the VM or its template has drives in.
    pub taken: &'a BTreeSet<String>,
    /// For a VM that exists.
    pub settings: Option<&'a Settings>,
}

impl Slots<'_> {
    /// A disk keeps its slot. A new one that is named like a slot gets that, with the disk that may be there, and any
    /// other gets the first free one on its bus.
    pub fn assign(&self, declared: &DeclaredVm, spec: &mut VmSpec, applied: &VmSpec) -> Result<(), Diagnostic> {
        let mut reserved: BTreeSet<String> = applied.disks.values().filter_map(|disk| disk.slot.clone()).collect();
        let names: BTreeSet<String> = spec.disks.keys().cloned().collect();
        for (name, disk) in spec.disks.iter_mut().filter(|(_, disk)| disk.slot.is_none() && !self.offered.is_empty()) {
            if let Some(given) = applied.disks.get(name) {
                disk.slot = given.slot.clone();
                continue;
            }
            let is_offered =
                |(bus, slot): &(Bus, String)| slot == name && disk.options.bus.is_none_or(|wanted| wanted == *bus);
            let is_own = self.has_disk_in(name) || (self.offered.iter().any(is_offered) && !self.taken.contains(name));
            let slot = match is_own && !reserved.contains(name) {
                true => name.clone(),
                false => self.first_free(declared, name, disk.options.bus, &(&reserved | &names))?,
            };
            reserved.insert(slot.clone());
            disk.slot = Some(slot);
        }
        Ok(())
    }

    /// For a rebuild: each disk that is on another bus than its declared one gets a slot on that.
    pub fn change_buses(&self, declared: &DeclaredVm, spec: &mut VmSpec) -> Result<(), Diagnostic> {
        let mut reserved: BTreeSet<String> = spec.disks.values().filter_map(|disk| disk.slot.clone()).collect();
        for (name, disk) in &mut spec.disks {
            let present = self.settings.zip(disk.slot.as_ref()).and_then(|(it, slot)| it.disk_options.get(slot)?.bus);
            if present.zip(disk.options.bus).is_some_and(|(present, wanted)| present != wanted) {
                let slot = self.first_free(declared, name, disk.options.bus, &reserved)?;
                reserved.insert(slot.clone());
                disk.slot = Some(slot);
            }
        }
        Ok(())
    }

    fn has_disk_in(&self, slot: &str) -> bool {
        self.settings.and_then(|settings| settings.disks.as_ref()).is_some_and(|disks| disks.contains_key(slot))
    }

    fn first_free(
        &self,
        declared: &DeclaredVm,
        name: &str,
        bus: Option<Bus>,
        reserved: &BTreeSet<String>,
    ) -> Result<String, Diagnostic> {
        let bus = bus.or(self.offered.first().map(|(bus, _)| *bus));
        let mut on_bus = self.offered.iter().filter(|(own, _)| Some(*own) == bus).map(|(_, slot)| slot);
        on_bus.find(|slot| !self.taken.contains(*slot) && !reserved.contains(*slot)).cloned().ok_or_else(|| {
            let cause = format!("{} has no free slot for the disk {name}", declared.spec.name);
            declared.place_of("disks").error(cause).hint("declare fewer disks, or give this one another `bus`")
        })
    }
}

pub(super) fn check_growth(declared: &DeclaredVm, applied: &VmSpec, settings: &Settings) -> Result<(), Diagnostic> {
    check_further_growth(declared, applied, settings)?;
    let wanted = declared.spec.without_ignored().disk;
    check_size(declared, "disk", wanted, applied.disk, settings.disk)
}

pub(super) fn check_further_growth(
    declared: &DeclaredVm,
    applied: &VmSpec,
    settings: &Settings,
) -> Result<(), Diagnostic> {
    for (name, disk) in &declared.spec.without_ignored().disks {
        let given = applied.disks.get(name);
        let slot = given.and_then(|given| given.slot.as_ref()).unwrap_or(name);
        let present = settings.disks.as_ref().and_then(|disks| disks.get(slot).copied());
        check_size(declared, "disks", Some(disk.size), given.map(|given| given.size), present)?;
    }
    Ok(())
}

/// Storage rounds sizes up, so a disk that is larger than declared is a mistake only if the file now asks for less.
fn check_size(
    declared: &DeclaredVm,
    field: &str,
    wanted: Option<Size>,
    before: Option<Size>,
    present: Option<Size>,
) -> Result<(), Diagnostic> {
    let asks_less = before.is_none_or(|before| wanted < Some(before));
    let Some((wanted, present)) = wanted.zip(present).filter(|(wanted, present)| wanted < present && asks_less) else {
        return Ok(());
    };
    let (name, flag) = (&declared.spec.name, if field == "disks" { " --wipe" } else { "" });
    let shrinks =
        declared.place_of(field).error(format!("a disk of {name} has {present}, and cannot shrink to {wanted}"));
    Err(shrinks.hint(format!("ask for at least what it has, or erase it with `fleetd vm rebuild{flag} {name}`")))
}
