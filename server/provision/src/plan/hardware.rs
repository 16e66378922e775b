//! How a VM's disks, NICs and devices differ from their declarations.

use super::compare::{change, nic_field};
use super::{Change, Impact, Settings};
use crate::vm::{DiskOptions, Dropped, Link, Setting, VmSpec, When};

/// `restart` is the impact of what a running VM takes only when it starts.
pub(super) fn changes(wanted: &VmSpec, dropped: &Dropped, settings: &Settings, restart: Impact) -> Vec<Change> {
    let comparison = Comparison { wanted, dropped, settings, restart };
    [comparison.disks(), comparison.cdrom(), comparison.nics(), comparison.tpm(), comparison.mappings()].concat()
}

/// Like `br0, VLAN 7`.
pub(super) fn link(Link { bridge, vlan, .. }: &Link, mac: Option<&String>) -> String {
    let parts = [Some(bridge.clone()), vlan.map(|vlan| format!("VLAN {vlan}")), mac.cloned()];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

/// Something new on one line, like `20 GiB, storage tank, discard`.
pub(super) fn summary(first: Option<String>, settings: &[Setting]) -> String {
    let word = |Setting { name, value, .. }: &Setting| match value.as_deref()? {
        "true" => Some((*name).to_owned()),
        "false" => Some(format!("no {name}")),
        value => Some(format!("{name} {value}")),
    };
    first.into_iter().chain(settings.iter().filter_map(word)).collect::<Vec<_>>().join(", ")
}

struct Comparison<'a> {
    wanted: &'a VmSpec,
    dropped: &'a Dropped,
    settings: &'a Settings,
    restart: Impact,
}

impl Comparison<'_> {
    /// One change for each option that is declared and differs, like `disk.ssd`.
    fn options(&self, field: &str, wanted: &[Setting], present: &[Setting]) -> Vec<Change> {
        let compare = |(wanted, present): (&Setting, &Setting)| {
            let impact = match wanted.takes_effect {
                When::AtOnce => Impact::Live,
                When::AtStart => self.restart,
                When::AtRebuild => Impact::NeedsRebuild,
            };
            let from = present.value.clone().unwrap_or("not set".into());
            change(&format!("{field}.{}", wanted.name), Some(from), wanted.value.clone()?, impact)
        };
        wanted.iter().zip(present).filter_map(compare).collect()
    }

    fn disk_options(&self, field: &str, slot: Option<&String>, wanted: &DiskOptions) -> Vec<Change> {
        let Some(present) = slot.and_then(|slot| self.settings.disk_options.get(slot)) else { return Vec::new() };
        let mut changes = self.options(field, &wanted.settings(), &present.settings());
        if !self.settings.abilities.moves {
            changes.iter_mut().for_each(|change| change.impact = self.restart);
        }
        changes
    }

    fn disks(&self) -> Vec<Change> {
        let Self { wanted, settings, .. } = self;
        let mut changes = Vec::new();
        if let Some((present, size)) = settings.disk.zip(wanted.disk).filter(|(present, size)| present < size) {
            changes.extend(change("disk", Some(present.to_string()), size.to_string(), Impact::Live));
        }
        changes.extend(self.disk_options("disk", settings.boot_slot.as_ref(), &wanted.boot_disk));
        let Some(sizes) = &settings.disks else { return changes };
        for (name, disk) in &wanted.disks {
            let (field, size) = (wanted.field_of_disk(name), disk.size.to_string());
            match disk.slot.as_ref().and_then(|slot| sizes.get(slot)) {
                None => {
                    let can_be_plugged_in = disk.options.bus.is_none_or(|bus| bus.takes_disks_live());
                    let impact = if can_be_plugged_in { Impact::Live } else { self.restart };
                    changes.extend(change(&field, None, summary(Some(size), &disk.options.settings()), impact));
                }
                Some(present) if *present < disk.size => {
                    changes.extend(change(&field, Some(present.to_string()), size, Impact::Live));
                }
                Some(_) => {}
            }
            changes.extend(self.disk_options(&field, disk.slot.as_ref(), &disk.options));
        }
        changes
    }

    fn cdrom(&self) -> Vec<Change> {
        let Some(drives) = &self.settings.cdroms else { return Vec::new() };
        let media = || drives.values().flatten();
        let old = self.dropped.cdrom.as_ref().filter(|old| media().any(|volume| old.is_in(volume)));
        let has_drive = old.is_some() || drives.values().any(Option::is_none);
        let (to, impact) = match &self.wanted.cdrom {
            Some(iso) if media().any(|volume| iso.is_in(volume)) => return Vec::new(),
            Some(iso) => (iso.to_string(), if has_drive { Impact::Live } else { self.restart }),
            None if old.is_some() => ("taken out".into(), Impact::Live),
            None => return Vec::new(),
        };
        vec![Change { field: "cdrom".into(), from: old.map(ToString::to_string), to, impact }]
    }

    fn nics(&self) -> Vec<Change> {
        let Some(present) = &self.settings.nics else { return Vec::new() };
        let mut changes = Vec::new();
        for (number, wanted) in self.wanted.nics.iter().map(|nic| &nic.link).enumerate() {
            let (field, to) = (nic_field("network", number), link(wanted, wanted.mac.as_ref()));
            let Some(present) = present.get(&number) else {
                changes.extend(change(&field, None, summary(Some(to), &wanted.options.settings()), Impact::Live));
                continue;
            };
            let from = link(present, present.mac.as_ref().filter(|_| wanted.mac.is_some()));
            let mut of_nic = Vec::from_iter(change(&field, Some(from), to, Impact::Live));
            of_nic.extend(self.options(&field, &wanted.options.settings(), &present.options.settings()));
            if self.waits_for_addresses(number) {
                of_nic.iter_mut().for_each(|change| change.impact = self.restart);
            }
            changes.extend(of_nic);
        }
        for (number, gone) in present.iter().filter(|(number, _)| self.dropped.nics.contains(number)) {
            // Without its first NIC, a machine may be out of everyone's reach.
            let impact = if *number == 0 { Impact::Destructive } else { Impact::Live };
            changes.extend(change(&nic_field("network", *number), Some(link(gone, None)), "removed".into(), impact));
        }
        changes
    }

    /// Another bridge, without the addresses that go with it, would cut the guest off.
    fn waits_for_addresses(&self, number: usize) -> bool {
        let present = self.settings.ip_settings.as_ref().and_then(|nics| nics.get(&number));
        present.is_some_and(|present| self.wanted.nics[number].needs_restart_from(present))
    }

    fn tpm(&self) -> Vec<Change> {
        let Some((present, wanted)) = self.settings.tpm.zip(self.wanted.tpm) else { return Vec::new() };
        let impact = if wanted { self.restart } else { Impact::NeedsRebuild };
        Vec::from_iter(change("tpm", Some(present.to_string()), wanted.to_string(), impact))
    }

    fn mappings(&self) -> Vec<Change> {
        let Self { wanted, dropped, settings, restart } = self;
        let mut changes = Vec::new();
        let added =
            |field: String, options: &[Setting]| change(&field, None, summary(Some("added".into()), options), *restart);
        let removed = |field: String| change(&field, None, "removed".into(), *restart);
        if let Some(present) = &settings.pci {
            for (name, options) in &wanted.pci {
                let field = format!("pci.{name}");
                match present.get(name) {
                    Some(present) => changes.extend(self.options(&field, &options.settings(), &present.settings())),
                    None => changes.extend(added(field, &options.settings())),
                }
            }
            let gone = dropped.pci.iter().filter(|name| present.contains_key(*name));
            changes.extend(gone.filter_map(|name| removed(format!("pci.{name}"))));
        }
        if let Some(present) = &settings.usb {
            changes.extend(wanted.usb.difference(present).filter_map(|name| added(format!("usb.{name}"), &[])));
            changes.extend(dropped.usb.intersection(present).filter_map(|name| removed(format!("usb.{name}"))));
        }
        changes
    }
}
