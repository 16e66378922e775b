//! PCI and USB devices, which a VM's configuration names by their mappings. There is no I/O here.

use std::collections::{BTreeMap, BTreeSet};

use super::config::Config;
use super::properties::Properties;
use super::writes::Writes;
use crate::providers::ProviderError::Failed;
use crate::providers::Result;
use crate::vm::{Dropped, PciOptions, VmSpec};

pub(super) const TPM: &str = "tpmstate0";

#[derive(Clone, Copy)]
struct Kind {
    prefix: &'static str,
    slots: usize,
}

const PCI: Kind = Kind { prefix: "hostpci", slots: 16 };
const USB: Kind = Kind { prefix: "usb", slots: 14 };

/// Each with its key, by its mapping's name. A device that root has given by its address is not among them.
fn mapped(config: &Config, kind: Kind) -> BTreeMap<String, (String, Properties)> {
    let entry = |(number, device): (usize, Properties)| {
        Some((device.get("mapping")?.to_owned(), (format!("{}{number}", kind.prefix), device)))
    };
    config.numbered(kind.prefix).filter_map(entry).collect()
}

pub(super) fn pci(config: &Config) -> BTreeMap<String, PciOptions> {
    let options = |device: &Properties| PciOptions {
        pcie: Some(device.flag("pcie").unwrap_or(false)),
        primary_gpu: Some(device.flag("x-vga").unwrap_or(false)),
        rombar: Some(device.flag("rombar").unwrap_or(true)),
        mdev: device.get("mdev").map(String::from),
    };
    mapped(config, PCI).into_iter().map(|(name, (_, device))| (name, options(&device))).collect()
}

pub(super) fn usb(config: &Config) -> BTreeSet<String> {
    mapped(config, USB).into_keys().collect()
}

pub(super) fn differences(config: &Config, wanted: &VmSpec, dropped: &Dropped, writes: &mut Writes) -> Result<()> {
    let is_q35 = wanted.options.get("machine").map_or(config.is_q35(), |machine| machine.contains("q35"));
    for (name, options) in &wanted.pci {
        if options.pcie == Some(true) && !is_q35 {
            return Err(Failed(format!(
                "the VM would not start, since `pcie` on {name} needs a q35 machine; add `options: {{machine: q35}}`"
            )));
        }
        let (key, mut device) = slot_for(config, wanted, writes, PCI, name)?;
        device.set_flag("pcie", options.pcie, false);
        device.set_flag("x-vga", options.primary_gpu, false);
        device.set_flag("rombar", options.rombar, true);
        device.update("mdev", options.mdev.clone());
        writes.set_if_changed(config, &key, device);
    }
    for name in &wanted.usb {
        let (key, device) = slot_for(config, wanted, writes, USB, name)?;
        writes.set_if_changed(config, &key, device);
    }
    for (kind, names) in [(PCI, &dropped.pci), (USB, &dropped.usb)] {
        for (_, (key, _)) in mapped(config, kind).into_iter().filter(|(name, _)| names.contains(name)) {
            writes.delete(config, &key);
        }
    }
    Ok(())
}

/// The device as the VM has it, or else a new one in the first free slot.
fn slot_for(config: &Config, wanted: &VmSpec, writes: &Writes, kind: Kind, name: &str) -> Result<(String, Properties)> {
    if let Some(present) = mapped(config, kind).remove(name) {
        return Ok(present);
    }
    let is_free = |key: &String| config.get(key).is_none() && !writes.sets(key) && !wanted.options.contains_key(key);
    let key = (0..kind.slots).map(|number| format!("{}{number}", kind.prefix)).find(is_free);
    let key = key.ok_or_else(|| Failed(format!("the VM has no free slot for the device {name}; declare fewer")))?;
    Ok((key, Properties::parse(&format!("mapping={name}"))))
}
