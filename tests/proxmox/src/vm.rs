//! One VM, as its configuration file has it.

use std::collections::BTreeMap;
use std::time::Instant;

use crate::cluster::sha1;
use crate::properties::{
    Values, can_name_volume, has_image, is_cdrom, is_cloud_init, is_drive, is_mount, is_nic, items, new_size, property,
    values,
};
use crate::snapshots::Snapshot;

/// A VM or a container.
#[derive(Debug, Clone)]
pub struct Vm {
    pub node: String,
    pub config: Values,
    pub pending: Values,
    /// Keys that go at the next start, and whether their disks are then erased.
    pub pending_deletes: BTreeMap<String, bool>,
    pub running: bool,
    pub pool: Option<String>,
    /// The oldest first.
    pub snapshots: Vec<Snapshot>,
    /// A clone inherits them.
    pub firewall_rules: Vec<Values>,
    /// The identity of the disk whose system the guest has.
    pub(crate) system: Option<String>,
    /// `None` for one that the status poll has long known.
    pub(crate) created: Option<Instant>,
}

impl Vm {
    pub fn new(node: &str, config: &[(&str, &str)]) -> Self {
        Self {
            node: node.into(),
            config: values(config),
            pending: Values::new(),
            pending_deletes: BTreeMap::new(),
            running: false,
            pool: None,
            snapshots: Vec::new(),
            firewall_rules: Vec::new(),
            system: None,
            created: None,
        }
    }

    pub(crate) fn is(&self, flag: &str) -> bool {
        self.config.get(flag).is_some_and(|value| value == "1")
    }

    pub(crate) fn check_lock(&self) -> Result<(), String> {
        self.config.get("lock").map_or(Ok(()), |lock| Err(format!("VM is locked ({lock})")))
    }

    /// Goes by the current value, whatever is pending.
    pub(crate) fn check_protection(&self, action: &str) -> Result<(), String> {
        if self.is("protection") { Err(format!("{action} - protection mode enabled")) } else { Ok(()) }
    }

    pub(crate) fn digest(&self) -> String {
        sha1(&self.file_text())
    }

    pub(crate) fn check_digest(&self, digest: Option<&str>) -> Result<(), String> {
        if digest.is_some_and(|digest| digest != self.digest()) {
            return Err("checksum mismatch (file change by other user?)".into());
        }
        Ok(())
    }

    pub(crate) fn nics(&self) -> impl Iterator<Item = (&String, &String)> {
        self.config.iter().filter(|(key, _)| is_nic(key))
    }

    pub(crate) fn drives(&self) -> impl Iterator<Item = (&String, &String)> {
        drives_of(&self.config)
    }

    /// Every drive that names a disk or a cloud-init drive: in a snapshot, unused, pending or attached.
    pub(crate) fn images(&self) -> impl Iterator<Item = &String> {
        let saved = self.snapshots.iter().flat_map(|snapshot| &snapshot.config);
        let entries = saved.filter(|(_, drive)| !is_cloud_init(drive)).chain(&self.pending).chain(&self.config);
        let drives = entries.filter(|(key, _)| can_name_volume(key)).map(|(_, drive)| drive);
        drives.filter(|drive| has_image(drive) && new_size(drive).is_none())
    }

    /// Empty if `boot` has no `order`.
    pub(crate) fn boot_order(&self) -> Vec<String> {
        let order = self.config.get("boot").and_then(|boot| property(boot, "order"));
        items(order.unwrap_or_default()).map(String::from).collect()
    }

    /// The first disk, the first CD-ROM and the first NIC.
    pub(crate) fn default_boot_order(&self) -> Vec<String> {
        let first = |wants_cdrom: bool| {
            ["ide", "scsi", "virtio", "sata"].into_iter().find_map(|bus| {
                self.drives().find(|(key, drive)| key.starts_with(bus) && is_cdrom(drive) == wants_cdrom)
            })
        };
        [first(false), first(true), self.nics().next()].into_iter().flatten().map(|(key, _)| key.clone()).collect()
    }
}

/// A container's are its root and its mount points.
pub(crate) fn drives_of(config: &Values) -> impl Iterator<Item = (&String, &String)> {
    config.iter().filter(|(key, _)| is_drive(key) || is_mount(key))
}

/// An empty order reads back as one space.
pub(crate) fn boot_value(order: &[String]) -> String {
    if order.is_empty() { " ".into() } else { format!("order={}", order.join(";")) }
}
