//! `/cluster/resources`. It locates things; its names and statuses may be ten seconds old, or missing.

use std::collections::{BTreeMap, BTreeSet};

use fleetd_shared::diagnostic::Problem;
use fleetd_shared::units::Size;
use serde_json::Value;

use super::config::{number, text, words};
use super::drives::slots_on;
use crate::plan::{Inventory, Storage, Template, UnmanagedGuest};
use crate::providers::GuestId;
use crate::vm::{Bus, DiskFormat, GuestKind};

/// The kinds of storage that hold nothing but raw disks.
const RAW_ONLY: [&str; 6] = ["lvmthin", "zfspool", "zfs", "rbd", "btrfs", "iscsi"];

pub(super) fn bytes(value: &Value) -> u64 {
    text(value).and_then(|digits| digits.parse().ok()).unwrap_or(0)
}

pub(super) fn kind_of(guest: &Value) -> GuestKind {
    if guest["type"] == "lxc" { GuestKind::Container } else { GuestKind::Vm }
}

/// What a storage must be set to hold.
pub(super) fn content_of_disks(kind: GuestKind) -> &'static str {
    match kind {
        GuestKind::Vm => "images",
        GuestKind::Container => "rootdir",
    }
}

pub(super) struct Listing {
    pub guests: BTreeMap<u32, Value>,
    others: Vec<Value>,
}

impl Listing {
    pub fn new(resources: Vec<Value>) -> Self {
        let (guests, others): (Vec<_>, _) =
            resources.into_iter().partition(|entry| entry["type"] == "qemu" || entry["type"] == "lxc");
        Self { guests: guests.into_iter().filter_map(|guest| Some((number(&guest["vmid"])?, guest))).collect(), others }
    }

    pub fn of_type(&self, kind: &'static str) -> impl Iterator<Item = &Value> {
        self.others.iter().filter(move |entry| entry["type"] == kind)
    }

    fn storage(&self, name: &str) -> Option<&Value> {
        self.of_type("storage").find(|entry| entry["storage"] == name)
    }

    pub fn is_online(&self, node: &str) -> bool {
        self.of_type("node").any(|entry| entry["node"] == node && entry["status"] == "online")
    }

    /// A storage has an entry for each node that it is meant for.
    pub fn storages(&self) -> BTreeMap<String, Storage> {
        let mut storages: BTreeMap<String, Storage> = BTreeMap::new();
        for (name, entry) in self.of_type("storage").filter_map(|entry| Some((text(&entry["storage"])?, entry))) {
            let kind = entry["plugintype"].as_str().unwrap_or_default();
            let storage = storages.entry(name).or_default();
            storage.nodes.extend(text(&entry["node"]));
            storage.is_shared |= number(&entry["shared"]) == Some(1);
            storage.can_replicate |= kind == "zfspool";
            storage.snapshots_raw_disks = RAW_ONLY.contains(&kind) && kind != "iscsi";
            storage.holds_raw_tpm = true;
            let holds = |kind| words(&entry["content"]).iter().any(|content| content == content_of_disks(kind));
            storage.holds_containers |= holds(GuestKind::Container);
            if holds(GuestKind::Vm) {
                storage.formats = if RAW_ONLY.contains(&kind) { vec![DiskFormat::Raw] } else { DiskFormat::ALL.into() };
            }
        }
        storages
    }

    pub fn shared_storages(&self) -> BTreeSet<String> {
        let shared = self.of_type("storage").filter(|entry| number(&entry["shared"]) == Some(1));
        shared.filter_map(|entry| text(&entry["storage"])).collect()
    }

    /// ZFS, and thick LVM, whose snapshots are a chain of volumes.
    pub fn goes_back_only_one_snapshot(&self, storage: &str) -> bool {
        self.storage(storage)
            .is_some_and(|entry| ["zfspool", "zfs", "lvm"].iter().any(|kind| entry["plugintype"] == *kind))
    }

    /// Such a storage cannot send a volume's snapshots to another node.
    pub fn is_lvm(&self, storage: &str) -> bool {
        self.storage(storage).is_some_and(|entry| entry["plugintype"] == "lvmthin" || entry["plugintype"] == "lvm")
    }

    /// Set if the storage is seen not to hold this kind of content.
    pub fn lacks_content(&self, storage: &str, kind: &str) -> Option<Problem> {
        let content = text(&self.storage(storage)?["content"])?;
        if content.split(',').any(|held| held == kind) {
            return None;
        }
        let lacking = Problem::new(format!("the storage {storage} does not hold `{kind}`"));
        Some(lacking.next(format!("run `pvesm set {storage} --content {content},{kind}`")))
    }

    pub fn inventory(&self) -> Inventory {
        // The first slot on each bus is for a boot disk.
        let further_slots = |bus: &Bus| slots_on(*bus).skip(1).map(|slot| (*bus, slot)).collect::<Vec<_>>();
        let mut inventory = Inventory {
            disk_slots: Bus::ALL.iter().flat_map(further_slots).collect(),
            storages: self.storages(),
            ..Inventory::default()
        };
        let free = |node: &Value| {
            (node["status"] == "online").then(|| Size(bytes(&node["maxmem"]).saturating_sub(bytes(&node["mem"]))))
        };
        inventory.nodes.extend(self.of_type("node").filter_map(|node| Some((text(&node["node"])?, free(node)))));
        for (vmid, guest) in &self.guests {
            let name = text(&guest["name"]);
            let guest_id = Some(GuestId(*vmid));
            let node = text(&guest["node"]).unwrap_or_default();
            let kind = kind_of(guest);
            let is_template = number(&guest["template"]) == Some(1);
            if kind == GuestKind::Vm && is_template {
                inventory.templates.push(Template {
                    name: name.clone().unwrap_or_default(),
                    guest_id,
                    node: node.clone(),
                    ..Template::default()
                });
            }
            inventory.unmanaged.push(UnmanagedGuest { name, guest_id, node, kind, is_template });
        }
        inventory
    }
}
