//! A guest's configuration as Proxmox returns it: keys, with values of either type.

use std::collections::{BTreeMap, BTreeSet};

use fleetd_shared::units::{MIB, Size};
use serde_json::Value;

use super::drives::{Drive, bus_of};
use super::properties::Properties;
use super::{devices, nics};
use crate::plan::Settings;
use crate::vm::{Addressing, Firmware, Startup};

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

/// The entries of a list that Proxmox has joined, like `100,101`.
pub(super) fn words(value: &Value) -> Vec<String> {
    let joined = text(value).unwrap_or_default();
    joined.split([',', ';', ' ']).filter(|word| !word.is_empty()).map(String::from).collect()
}

pub(super) fn number(value: &Value) -> Option<u32> {
    text(value)?.parse().ok()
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

    /// From the answer of `pending`: the settings that are in force.
    pub fn in_force(data: &Value) -> Self {
        let entries = data.as_array().into_iter().flatten();
        Self(entries.filter_map(|entry| Some((text(&entry["key"])?, text(&entry["value"])?))).collect())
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

    /// What a VM and a container have under the same keys.
    pub fn common_settings(&self) -> Settings {
        let startup = self.properties("startup").unwrap_or_default();
        let number = |text: Option<&str>| text?.parse().ok();
        Settings {
            description: self.get("description").unwrap_or_default().into(),
            memory: Some(self.memory()),
            has_snapshots: self.get("parent").is_some(),
            tags: Some(self.tags()),
            start_at_boot: Some(self.get("onboot") == Some("1")),
            startup: Some(Startup { order: number(startup.main("order")), delay: number(startup.get("up")) }),
            options: Some(self.0.clone()),
            protected: self.is_protected(),
            ..Settings::default()
        }
    }

    /// What a VM's configuration says, with Proxmox's defaults filled in.
    pub fn settings(&self) -> Settings {
        let count = |key| self.get(key).and_then(|count| count.parse::<u32>().ok());
        let boot = self.boot_disk();
        let further = self.disks().filter(|(slot, _)| boot.as_ref().is_none_or(|(boot, _)| boot != slot));
        let cdroms = self.drives().filter(|(_, drive)| drive.is_cdrom() && !drive.holds_first_boot_data());
        Settings {
            name: Some(self.get("name").unwrap_or_default().into()),
            uuid: self.uuid(),
            firmware: Some(if self.get("bios") == Some("ovmf") { Firmware::Uefi } else { Firmware::Bios }),
            cores: count("cores").or(Some(1)),
            sockets: count("sockets").or(Some(1)),
            cpu: self.properties("cpu").and_then(|cpu| cpu.main("cputype").map(String::from)).or(Some("kvm64".into())),
            balloon: count("balloon").map(|mebibytes| Size(u64::from(mebibytes) * MIB)).or(Some(self.memory())),
            disks: Some(further.filter_map(|(key, drive)| Some((key.into(), drive.size()?))).collect()),
            disk: boot.as_ref().and_then(|(_, disk)| disk.size()),
            boot_slot: boot.as_ref().map(|(slot, _)| (*slot).into()),
            disk_options: self.disks().map(|(slot, disk)| (slot.into(), disk.options(slot))).collect(),
            cdroms: Some(cdroms.map(|(slot, drive)| (slot.into(), drive.medium().map(String::from))).collect()),
            slots: self.drives().map(|(key, _)| key.into()).collect(),
            nics: Some(self.numbered("net").map(|(number, nic)| (number, nics::link(&nic))).collect()),
            tpm: Some(self.get(devices::TPM).is_some()),
            pci: Some(devices::pci(self)),
            usb: Some(devices::usb(self)),
            has_other_storage: self.numbered("hostpci").chain(self.numbered("usb")).next().is_some(),
            addressing: self
                .numbered("ipconfig")
                .filter_map(|(number, given)| Some((number, Addressing::Static(given.get("ip")?.parse().ok()?))))
                .collect(),
            live_options: LIVE_OPTIONS,
            ..self.common_settings()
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

    pub fn is_protected(&self) -> bool {
        self.get("protection") == Some("1")
    }

    /// The values of keys like `net0`, by their numbers.
    pub fn numbered(&self, prefix: &'static str) -> impl Iterator<Item = (usize, Properties)> {
        let entries = self.0.iter();
        entries
            .filter_map(move |(key, value)| Some((key.strip_prefix(prefix)?.parse().ok()?, Properties::parse(value))))
    }

    pub fn drive(&self, key: &str) -> Option<Drive> {
        self.get(key).map(Drive::parse)
    }

    /// Disks and CD-ROMs, by their slots.
    pub fn drives(&self) -> impl Iterator<Item = (&str, Drive)> {
        self.0.iter().filter(|(key, _)| bus_of(key).is_some()).map(|(key, value)| (key.as_str(), Drive::parse(value)))
    }

    pub fn disks(&self) -> impl Iterator<Item = (&str, Drive)> {
        self.drives().filter(|(_, drive)| !drive.is_cdrom())
    }

    /// Every key that names a volume: also that of the EFI disk, the TPM and a disk that is detached. For a
    /// container, its root and its mount points.
    pub fn volumes(&self) -> impl Iterator<Item = (&str, Drive)> {
        let has_volume = |key: &str| {
            bus_of(key).is_some()
                || ["efidisk", "tpmstate", "unused", "rootfs", "mp"].iter().any(|kind| key.starts_with(kind))
        };
        self.0.iter().filter(move |(key, _)| has_volume(key)).map(|(key, value)| (key.as_str(), Drive::parse(value)))
    }

    pub fn has_volume(&self, volume: &str) -> bool {
        self.volumes().any(|(_, drive)| drive.volume() == volume)
    }

    /// The storages that the volumes are on.
    pub fn storages(&self) -> impl Iterator<Item = String> {
        self.volumes().filter_map(|(_, drive)| drive.storage().map(String::from))
    }

    /// The devices that it tries to start from.
    pub fn boot_order(&self) -> Vec<String> {
        let listed = self.properties("boot").and_then(|boot| boot.get("order").map(String::from));
        let order = listed.or(self.get("bootdisk").map(String::from)).unwrap_or_default();
        order.split_terminator(';').map(String::from).collect()
    }

    /// The first disk in the boot order.
    pub fn boot_disk(&self) -> Option<(&str, Drive)> {
        let order = self.boot_order();
        self.disks().min_by_key(|(slot, _)| order.iter().position(|listed| listed == slot).unwrap_or(usize::MAX))
    }

    /// The slot of Proxmox's own cloud-init drive.
    pub fn cloud_init_drive(&self) -> Option<&str> {
        self.drives().find(|(_, drive)| drive.is_cloud_init()).map(|(slot, _)| slot)
    }

    pub fn is_q35(&self) -> bool {
        self.get("machine").is_some_and(|machine| machine.contains("q35"))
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
        assert_eq!(
            config.boot_disk().map(|(key, disk)| (key, disk.size())),
            Some(("virtio0", Some(Size(2_362_232_012))))
        );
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
