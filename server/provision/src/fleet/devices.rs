//! `pci` and `usb`. Each entry names a mapping that the cluster has for a device.

use std::collections::{BTreeMap, BTreeSet};

use fleetd_shared::diagnostic::{Diagnostic, Problem};
use fleetd_shared::yaml::Node;

use super::layers::Layers;
use super::plain_name;
use super::schema::{PCI, key_names};
use crate::vm::PciOptions;

/// A VM's entry replaces its profile's for the same mapping.
pub(super) fn pci(layers: &Layers<'_>) -> Result<BTreeMap<String, PciOptions>, Diagnostic> {
    layers.items("pci").map(pci_device).collect()
}

pub(super) fn usb(layers: &Layers<'_>) -> Result<BTreeSet<String>, Diagnostic> {
    layers.items("usb").map(|device| device.read(mapping)).collect()
}

fn pci_device(node: &Node) -> Result<(String, PciOptions), Diagnostic> {
    if node.as_text().is_some() {
        return Ok((node.read(mapping)?, PciOptions::default()));
    }
    let fields = node.fields(&key_names(PCI))?;
    let options = PciOptions {
        pcie: fields.optional("pcie", Node::flag)?,
        primary_gpu: fields.optional("primary_gpu", Node::flag)?,
        rombar: fields.optional("rombar", Node::flag)?,
        mdev: fields.optional("mdev", |kind| kind.read(plain_name))?,
    };
    Ok((fields.required("mapping")?.read(mapping)?, options))
}

fn mapping(text: &str) -> Result<String, Problem> {
    let is_address = text.contains([':', '.']) || text.starts_with(|c: char| c.is_ascii_digit());
    if is_address {
        return Err(Problem::new(format!("`{text}` is a device's address, which only root may hand to a VM"))
            .next("add it under Datacenter > Resource Mappings, and write that mapping's name"));
    }
    plain_name(text)
}
