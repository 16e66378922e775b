//! Devices of the node that a VM is given: PCI, USB and serial ports, and the mappings that name them.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::http::{Refusal, Request};
use crate::permissions::Subject;
use crate::properties::{is_numbered, main_value, property};
use crate::{Cluster, Vm};

const TO_SEE: &[&str] = &["Mapping.Use", "Mapping.Modify", "Mapping.Audit"];

impl Cluster {
    /// `kind` is `pci` or `usb`, and `nodes` are those that have the device.
    pub fn add_mapping(&mut self, kind: &'static str, name: &str, nodes: &[&str]) {
        self.mappings.insert((kind, name.into()), nodes.iter().map(|node| node.to_string()).collect());
    }

    /// The keys of the VM's mapped devices that a node lacks.
    pub(crate) fn missing_devices<'a>(&self, vm: &'a Vm, node: &str) -> Vec<&'a str> {
        let is_missing = |(key, name): &(&str, &str)| {
            let nodes = self.mappings.get(&(kind_of(key).unwrap_or_default(), name.to_string()));
            nodes.is_none_or(|nodes| !nodes.contains(node))
        };
        vm.mapped_devices().filter(is_missing).map(|(key, _)| key).collect()
    }

    /// For plugging a device in.
    pub(crate) fn check_mapping(&self, node: &str, key: &str, device: &str) -> Result<(), String> {
        let (Some(kind), Some(name)) = (kind_of(key), property(device, "mapping")) else { return Ok(()) };
        match self.mappings.get(&(kind, name.into())) {
            Some(nodes) if nodes.contains(node) => Ok(()),
            _ => Err(format!("{} device mapping not found for '{name}'", kind.to_uppercase())),
        }
    }
}

impl Vm {
    /// Each key with the name of its mapping.
    pub(crate) fn mapped_devices(&self) -> impl Iterator<Item = (&str, &str)> {
        let devices = self.config.iter().filter(|(key, _)| kind_of(key).is_some());
        devices.filter_map(|(key, device)| Some((key.as_str(), property(device, "mapping")?)))
    }

    /// The keys of devices that are named by their address on one node.
    pub(crate) fn raw_devices(&self) -> impl Iterator<Item = &str> {
        self.config.iter().filter(|(key, device)| is_raw(key, device)).map(|(key, _)| key.as_str())
    }
}

fn kind_of(key: &str) -> Option<&'static str> {
    [("hostpci", "pci"), ("usb", "usb")].into_iter().find(|(stem, _)| is_numbered(key, stem)).map(|(_, kind)| kind)
}

fn is_raw(key: &str, device: &str) -> bool {
    if is_numbered(key, "serial") {
        return device != "socket";
    }
    kind_of(key).is_some() && main_value(device, "host").is_some_and(|host| host != "spice")
}

/// For adding, changing or removing a device. Other keys pass.
pub(crate) fn check(cluster: &Cluster, subject: Subject<'_>, key: &str, device: &str) -> Result<(), Refusal> {
    if kind_of(key).is_none() && !is_numbered(key, "serial") {
        return Ok(());
    }
    check_use(cluster, key, device)?;
    subject.require(cluster, "VM.Config.HWType")?;
    if property(device, "romfile").is_some() {
        return Err(Refusal::parameter(key, "only root@pam can set 'romfile' option"));
    }
    Ok(())
}

/// Whether the mapping exists is not checked until the device is plugged in.
pub(crate) fn check_use(cluster: &Cluster, key: &str, device: &str) -> Result<(), Refusal> {
    if is_raw(key, device) {
        let which = if is_numbered(key, "hostpci") { "non-mapped" } else { "real" };
        return Err(format!("only root can set '{key}' config for {which} devices").into());
    }
    match (kind_of(key), property(device, "mapping")) {
        (Some(kind), Some(name)) => cluster.require(&format!("/mapping/{kind}/{name}"), "Mapping.Use"),
        (Some(_), None) if main_value(device, "host").is_none() => {
            Err(Refusal::new(500, "either 'host' or 'mapping' must be set."))
        }
        _ => Ok(()),
    }
}

fn describe(kind: &str, nodes: &BTreeSet<String>) -> Value {
    let address = if kind == "pci" { "id=10de:2231,iommugroup=1,path=0000:01:00.0" } else { "id=10c4:ea60" };
    let map: Vec<String> = nodes.iter().map(|node| format!("{address},node={node}")).collect();
    json!({"type": kind, "map": map})
}

pub(crate) fn list(cluster: &Cluster, request: &Request, kind: &str) -> Value {
    let visible = cluster
        .mappings
        .iter()
        .filter(|((own, name), _)| *own == kind && cluster.may_any(&format!("/mapping/{kind}/{name}"), TO_SEE));
    let entries = visible.map(|((_, name), nodes)| {
        let mut entry = describe(kind, nodes);
        entry["id"] = name.as_str().into();
        if let Some(node) = request.get("check-node") {
            let warning = json!({"severity": "warning", "message": format!("No mapping for node {node}.")});
            entry["checks"] = (!nodes.contains(node)).then_some(warning).into_iter().collect();
        }
        entry
    });
    entries.collect()
}

pub(crate) fn read(cluster: &Cluster, kind: &str, name: &str) -> Result<Value, Refusal> {
    cluster.require_any(&format!("/mapping/{kind}/{name}"), TO_SEE)?;
    let found = cluster.mappings.iter().find(|((own_kind, own_name), _)| *own_kind == kind && own_name == name);
    Ok(describe(kind, found.ok_or_else(|| format!("mapping '{name}' not found"))?.1))
}
