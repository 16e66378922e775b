//! Which slot each further disk has, and the rule that no disk shrinks.

use std::collections::{BTreeMap, BTreeSet};

use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::units::Size;

use super::Settings;
use crate::fleet::DeclaredVm;
use crate::vm::VmSpec;

/// A disk keeps its slot. A new one that is named like a slot gets that, with the disk that may be there, and any other
/// gets the first free one.
pub(super) fn assign(
    declared: &DeclaredVm,
    spec: &mut VmSpec,
    applied: &VmSpec,
    slots: &[String],
    taken: &BTreeSet<String>,
    present: Option<&BTreeMap<String, Size>>,
) -> Result<(), Diagnostic> {
    let mut reserved: BTreeSet<String> = applied.disks.values().filter_map(|disk| disk.slot.clone()).collect();
    let names: BTreeSet<String> = spec.disks.keys().cloned().collect();
    for (name, disk) in spec.disks.iter_mut().filter(|_| !slots.is_empty()) {
        if let Some(given) = applied.disks.get(name) {
            (disk.slot, disk.storage) = (given.slot.clone(), given.storage.clone());
            continue;
        }
        let is_own = |slot: &&String| {
            present.is_some_and(|present| present.contains_key(*slot))
                || (slots.contains(slot) && !taken.contains(*slot))
        };
        let is_free = |slot: &&String| !taken.contains(*slot) && !reserved.contains(*slot) && !names.contains(*slot);
        let slot =
            Some(name).filter(|slot| is_own(slot) && !reserved.contains(*slot)).or_else(|| slots.iter().find(is_free));
        let slot = slot.ok_or_else(|| {
            declared
                .place_of("disks")
                .error(format!("{} has no free slot for the disk {name}", declared.spec.name))
                .hint("declare fewer disks")
        })?;
        reserved.insert(slot.clone());
        disk.slot = Some(slot.clone());
    }
    Ok(())
}

/// Storage rounds sizes up, so a disk that is larger than declared is a mistake only if the file now asks for less.
pub(super) fn check_growth(declared: &DeclaredVm, applied: &VmSpec, settings: &Settings) -> Result<(), Diagnostic> {
    let spec = declared.spec.without_ignored();
    let further = spec.disks.iter().map(|(name, disk)| {
        let given = applied.disks.get(name);
        let slot = given.and_then(|given| given.slot.as_ref()).unwrap_or(name);
        (
            "disks",
            Some(disk.size),
            given.map(|given| given.size),
            settings.disks.as_ref().and_then(|disks| disks.get(slot).copied()),
        )
    });
    for (field, wanted, before, present) in further.chain([("disk", spec.disk, applied.disk, settings.disk)]) {
        let asks_less = before.is_none_or(|before| wanted < Some(before));
        if let Some((wanted, present)) = wanted.zip(present).filter(|(wanted, present)| wanted < present && asks_less) {
            let shrinks = declared
                .place_of(field)
                .error(format!("a disk of {} has {present}, and cannot shrink to {wanted}", spec.name));
            return Err(shrinks.hint(format!("ask for at least what it has, or run `fleetd vm rebuild {}`", spec.name)));
        }
    }
    Ok(())
}
