//! A VM's configuration as Proxmox returns it: values of either type, and property strings.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use fleetd_shared::units::{MIB, Size};
use serde_json::Value;

use crate::plan::Settings;
use crate::vm::{Addressing, Firmware, Link};

/// The options that a running VM takes at once.
const LIVE_OPTIONS: &[&str] = &["protection", "startup", "hotplug", "cpulimit", "cpuunits", "shares", "tablet"];

/// Proxmox sends numbers as numbers or as text, as it pleases.
pub(super) fn text(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(number) => Some(number.to_string()),
        Value::Bool(flag) => Some(u8::from(*flag).to_string()),
        _ => None,
    }
}

pub(super) fn number(value: &Value) -> Option<u32> {
    text(value)?.parse().ok()
}

/// Like `virtio=BC:24:11:00:00:01,bridge=vmbr0`. Writing one replaces all of it, so it is read, changed and written.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Properties(Vec<String>);

impl Properties {
    pub fn parse(text: &str) -> Self {
        Self(text.split(',').filter(|part| !part.is_empty()).map(String::from).collect())
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.iter().find_map(|part| part.strip_prefix(key)?.strip_prefix('='))
    }

    /// The value that may be written with or without its key.
    pub fn main(&self, key: &str) -> Option<&str> {
        self.0.iter().find(|part| !part.contains('=')).map(String::as_str).or_else(|| self.get(key))
    }

    pub fn set(&mut self, key: &str, value: Option<String>) {
        self.0.retain(|part| part.split_once('=').is_none_or(|(name, _)| name != key));
        self.0.extend(value.map(|value| format!("{key}={value}")));
    }

    /// Replaces the value that may be written with or without its key.
    pub fn set_main(&mut self, key: &str, value: &str) {
        self.0.retain(|part| part.split_once('=').is_some_and(|(name, _)| name != key));
        self.0.insert(0, value.into());
    }

    /// A NIC's MAC is the value of its model's name.
    fn mac(&self) -> Option<(&str, &str)> {
        self.0.iter().filter_map(|part| part.split_once('=')).find(|(_, value)| value.matches(':').count() == 5)
    }

    pub fn link(&self) -> Link {
        let (bridge, vlan) =
            (self.get("bridge").unwrap_or("none").into(), self.get("tag").and_then(|tag| tag.parse().ok()));
        Link { bridge, vlan, mac: self.mac().map(|(_, mac)| mac.to_lowercase()) }
    }

    /// Keeps the model, the other settings, and the MAC unless the link names one.
    pub fn set_link(&mut self, link: &Link) {
        if let Some(mac) = &link.mac {
            let model = self.mac().map_or("virtio", |(model, _)| model).to_owned();
            self.set_main(&model, &format!("{model}={}", mac.to_uppercase()));
        }
        self.set("bridge", Some(link.bridge.clone()));
        self.set("tag", link.vlan.map(|vlan| vlan.to_string()));
    }

    pub fn volume(&self) -> &str {
        self.main("file").unwrap_or_default()
    }

    fn size(&self) -> Option<Size> {
        Size::parse(self.get("size")?, 1).ok()
    }

    fn is_disk(&self) -> bool {
        self.get("media") != Some("cdrom") && !self.volume().contains("cloudinit")
    }
}

impl fmt::Display for Properties {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.join(","))
    }
}

pub(super) struct Config(BTreeMap<String, String>);

impl Config {
    pub fn new(data: &Value) -> Self {
        Self(
            data.as_object()
                .into_iter()
                .flatten()
                .filter_map(|(key, value)| Some((key.clone(), text(value)?)))
                .collect(),
        )
    }

    /// From the answer of `pending`: the settings with their pending changes made, and the keys of those changes.
    pub fn with_pending(data: &Value) -> (Self, Vec<String>) {
        let entries = || data.as_array().into_iter().flatten().filter_map(|entry| Some((text(&entry["key"])?, entry)));
        let is_deleted = |entry: &Value| number(&entry["delete"]).is_some_and(|flag| flag > 0);
        let values = entries()
            .filter(|(_, entry)| !is_deleted(entry))
            .filter_map(|(key, entry)| Some((key, text(&entry["pending"]).or(text(&entry["value"]))?)));
        let waiting = entries().filter(|(_, entry)| is_deleted(entry) || !entry["pending"].is_null());
        (Self(values.collect()), waiting.map(|(key, _)| key).collect())
    }

    /// What the configuration itself says, with Proxmox's defaults filled in.
    pub fn settings(&self) -> Settings {
        let count = |key| self.get(key).and_then(|count| count.parse::<u32>().ok());
        let boot = self.boot_disk();
        let further =
            self.drives().filter(|(key, drive)| drive.is_disk() && boot.as_ref().is_none_or(|(boot, ..)| boot != key));
        let numbered = |prefix: &'static str| {
            self.0.iter().filter_map(move |(key, value)| {
                Some((key.strip_prefix(prefix)?.parse::<usize>().ok()?, Properties::parse(value)))
            })
        };
        Settings {
            name: Some(self.get("name").unwrap_or_default().into()),
            uuid: self.uuid(),
            description: self.get("description").unwrap_or_default().into(),
            firmware: Some(if self.get("bios") == Some("ovmf") { Firmware::Uefi } else { Firmware::Bios }),
            cores: count("cores").or(Some(1)),
            sockets: count("sockets").or(Some(1)),
            cpu: self.properties("cpu").and_then(|cpu| cpu.main("cputype").map(String::from)).or(Some("kvm64".into())),
            memory: Some(self.memory()),
            balloon: count("balloon").map(|mebibytes| Size(u64::from(mebibytes) * MIB)).or(Some(self.memory())),
            disks: Some(further.filter_map(|(key, drive)| Some((key.into(), drive.size()?))).collect()),
            disk: boot.as_ref().map(|(.., size)| *size),
            slots: self.drives().map(|(key, _)| key.into()).collect(),
            nics: Some(numbered("net").map(|(number, nic)| (number, nic.link())).collect()),
            addressing: numbered("ipconfig")
                .filter_map(|(number, given)| Some((number, Addressing::Static(given.get("ip")?.parse().ok()?))))
                .collect(),
            tags: Some(self.tags()),
            start_at_boot: Some(count("onboot") == Some(1)),
            options: Some(self.0.clone()),
            live_options: LIVE_OPTIONS,
            protected: count("protection") == Some(1),
            ..Settings::default()
        }
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str)
    }

    pub fn properties(&self, key: &str) -> Option<Properties> {
        self.get(key).map(Properties::parse)
    }

    pub fn uuid(&self) -> Option<String> {
        self.properties("smbios1")?.get("uuid").map(String::from)
    }

    pub fn memory(&self) -> Size {
        let mebibytes = self.properties("memory").and_then(|memory| memory.main("current")?.parse::<u32>().ok());
        Size(u64::from(mebibytes.unwrap_or(512)) * MIB)
    }

    pub fn tags(&self) -> BTreeSet<String> {
        self.get("tags")
            .unwrap_or_default()
            .split([';', ',', ' '])
            .filter(|tag| !tag.is_empty())
            .map(str::to_lowercase)
            .collect()
    }

    /// Disks and CD-ROMs, by their keys.
    pub fn drives(&self) -> impl Iterator<Item = (&str, Properties)> {
        let is_drive = |key: &str| {
            ["scsi", "virtio", "sata", "ide"]
                .iter()
                .any(|bus| key.strip_prefix(bus).is_some_and(|slot| slot.parse::<u8>().is_ok()))
        };
        self.0.iter().filter(move |(key, _)| is_drive(key)).map(|(key, value)| (key.as_str(), Properties::parse(value)))
    }

    /// The storages that the drives are on.
    pub fn storages(&self) -> impl Iterator<Item = String> {
        self.drives().filter_map(|(_, drive)| Some(drive.main("file")?.split_once(':')?.0.into()))
    }

    /// The first disk in the boot order, with its size.
    pub fn boot_disk(&self) -> Option<(&str, Properties, Size)> {
        let boot = self.properties("boot");
        let order: Vec<&str> = boot
            .as_ref()
            .and_then(|boot| boot.get("order"))
            .or(self.get("bootdisk"))
            .unwrap_or_default()
            .split(';')
            .collect();
        let disks = self.drives().filter(|(_, drive)| drive.is_disk());
        let (key, disk) =
            disks.min_by_key(|(key, _)| order.iter().position(|listed| listed == key).unwrap_or(usize::MAX))?;
        let size = disk.size()?;
        Some((key, disk, size))
    }

    /// The slot of Proxmox's own cloud-init drive.
    pub fn cloud_init_drive(&self) -> Option<&str> {
        self.drives().find(|(_, drive)| drive.volume().contains("cloudinit")).map(|(key, _)| key)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn values_are_read_in_any_of_their_spellings() {
        for memory in [json!(2048), json!("2048"), json!("current=2048")] {
            assert_eq!(Config::new(&json!({"memory": memory})).memory(), Size(2048 * MIB));
        }
        let config = Config::new(&json!({
            "tags": " ", "cores": "2", "sockets": 2, "scsihw": "lsi", "boot": "order=ide2;virtio0",
            "ide2": "local:vm-1-cloudinit,media=cdrom", "scsi0": "l:a,size=1T", "virtio0": "l:b,size=2362232012",
        }));
        assert_eq!(
            (config.tags().len(), config.settings().cores, config.cloud_init_drive()),
            (0, Some(2), Some("ide2"))
        );
        assert_eq!(config.boot_disk().map(|(key, _, size)| (key, size)), Some(("virtio0", Size(2_362_232_012))));
    }

    #[test]
    fn fuzzing_a_vms_configuration() {
        let sample = json!({"memory": "current=2048", "cores": 2, "boot": "order=scsi0;net0", "tags": "a;b", "smbios1": "uuid=1",
            "scsi0": "l:a,size=8G", "scsi1": "l:b,size=512M", "net0": "virtio=BC:24:11:00:00:01,bridge=vmbr0,tag=7", "cpu": "host"});
        fleetd_fuzz::texts(&[&sample.to_string()], |text| {
            let read = |config: Config| {
                (config.settings(), config.uuid(), config.storages().count(), config.boot_disk().is_some())
            };
            serde_json::from_str(text).map(|data| read(Config::new(&data))).is_ok()
        });
    }
}
