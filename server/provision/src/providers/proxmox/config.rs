//! A VM's configuration as Proxmox returns it: values of either type, and property strings.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use fleetd_shared::units::{MIB, Size};
use serde_json::Value;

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

    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str)
    }

    pub fn properties(&self, key: &str) -> Option<Properties> {
        self.get(key).map(Properties::parse)
    }

    pub fn uuid(&self) -> Option<String> {
        self.properties("smbios1")?.get("uuid").map(String::from)
    }

    /// All of the VM's cores, over its sockets.
    pub fn cores(&self) -> u32 {
        let count = |key| self.get(key).and_then(|count| count.parse::<u32>().ok()).unwrap_or(1);
        count("cores").saturating_mul(count("sockets"))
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

    pub fn link(&self) -> (String, Option<u16>) {
        let nic = self.properties("net0").unwrap_or_else(|| Properties::parse(""));
        (nic.get("bridge").unwrap_or("none").into(), nic.get("tag").and_then(|tag| tag.parse().ok()))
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
        let disks = self.drives().filter(|(_, drive)| drive.get("media") != Some("cdrom") && !is_cloud_init(drive));
        let (key, disk) =
            disks.min_by_key(|(key, _)| order.iter().position(|listed| listed == key).unwrap_or(usize::MAX))?;
        let size = Size::parse(disk.get("size")?, 1).ok()?;
        Some((key, disk, size))
    }

    pub fn has_cloud_init_drive(&self) -> bool {
        self.drives().any(|(_, drive)| is_cloud_init(&drive))
    }
}

fn is_cloud_init(drive: &Properties) -> bool {
    drive.main("file").is_some_and(|volume| volume.contains("cloudinit"))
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
        assert_eq!((config.tags().len(), config.cores(), config.has_cloud_init_drive()), (0, 4, true));
        assert_eq!(config.boot_disk().map(|(key, _, size)| (key, size)), Some(("virtio0", Size(2_362_232_012))));
    }
}
