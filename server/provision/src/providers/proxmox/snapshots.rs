//! Taking snapshots, and going back to one.

use fleetd_shared::diagnostic::Problem;
use jiff::Timestamp;
use reqwest::Method;
use serde_json::Value;

use super::client::escape;
use super::config::{Config, number, text};
use super::drives::{Drive, EMPTY_CDROM};
use super::observe::Located;
use super::rebuild::{further_volumes, slot_of};
use super::writes::Writes;
use super::{Proxmox, containers};
use crate::providers::ProviderError::Failed;
use crate::providers::Result;
use crate::vm::{GuestKind, Noted, Snapshot, Vm};

fn path_of(located: &Located, name: &str) -> String {
    format!("{}/snapshot/{}", located.path, escape(name))
}

impl Proxmox {
    /// The oldest first. Proxmox lists the present state among them, as `current`.
    async fn entries(&self, located: &Located) -> Result<Vec<Value>> {
        let mut entries = self.client.get_list(format!("{}/snapshot", located.path)).await?;
        entries.retain(|entry| entry["name"] != "current");
        let depth = |entry: &Value| {
            let parent = |child: &&Value| entries.iter().find(|other| other["name"] == child["parent"]);
            std::iter::successors(Some(entry), parent).take(entries.len()).count()
        };
        let mut sorted = entries.clone();
        sorted.sort_by_cached_key(|entry| (number(&entry["snaptime"]), depth(entry)));
        Ok(sorted)
    }

    async fn snapshot_config(&self, located: &Located, name: &str) -> Result<Config> {
        Ok(Config::new(&self.client.get(&format!("{}/config", path_of(located, name))).await?))
    }

    pub(super) async fn list_snapshots(&self, vm: &Vm) -> Result<Vec<Snapshot>> {
        let snapshot = |entry: &Value| Snapshot {
            name: text(&entry["name"]).unwrap_or_default(),
            description: text(&entry["description"]).unwrap_or_default().trim().into(),
            taken: number(&entry["snaptime"]).and_then(|seconds| Timestamp::from_second(seconds.into()).ok()),
        };
        Ok(self.entries(&self.ours(&mut vm.clone()).await?).await?.iter().map(snapshot).collect())
    }

    pub(super) async fn lack_of_snapshots(&self, located: &Located) -> Result<Option<Problem>> {
        let feature = self.client.get(&format!("{}/feature?feature=snapshot", located.path)).await?;
        if number(&feature["hasFeature"]) == Some(1) {
            return Ok(None);
        }
        if located.own_settings().container.is_some_and(|container| !container.binds.is_empty()) {
            let cause = "Proxmox takes no snapshot of a container that has a bind mount";
            return Ok(Some(Problem::new(cause).next("do without the snapshot, or give it a volume in place of that")));
        }
        let disks = located.in_force.volumes().filter(|(key, drive)| !drive.is_cdrom() && !key.starts_with("unused"));
        let storages = Vec::from_iter(disks.filter_map(|(key, disk)| Some(format!("{key} on {}", disk.storage()?))));
        let cause = format!("Proxmox cannot take a snapshot of all of its disks ({})", storages.join(", "));
        let other_way = if located.kind == GuestKind::Vm { ", or have `format: qcow2`" } else { "" };
        Ok(Some(Problem::new(cause).next(format!("each must be on ZFS, LVM-thin, Ceph or Btrfs{other_way}"))))
    }

    /// Proxmox has the guest's agent hold its file systems still meanwhile, if there is one.
    pub(super) async fn take_snapshot(&self, vm: &mut Vm, snapshot: &Snapshot) -> Result<()> {
        let located = self.at_rest(self.ours(vm).await?).await?;
        if let Some(entry) = self.entries(&located).await?.iter().find(|entry| entry["name"] == snapshot.name) {
            return refuse_if_unfinished(&located, entry);
        }
        if let Some(lack) = self.lack_of_snapshots(&located).await? {
            return Err(Failed(lack.to_string()));
        }
        let mut parameters = vec![("snapname", snapshot.name.clone())];
        parameters.extend((!snapshot.description.is_empty()).then(|| ("description", snapshot.description.clone())));
        self.client.run(Method::POST, &format!("{}/snapshot", located.path), &parameters).await
    }

    pub(super) async fn delete_snapshot(&self, vm: &mut Vm, name: &str) -> Result<()> {
        let located = self.at_rest(self.ours(vm).await?).await?;
        if self.entries(&located).await?.iter().all(|entry| entry["name"] != name) {
            return Ok(());
        }
        self.client.run(Method::DELETE, &path_of(&located, name), &[]).await
    }

    pub(super) async fn delete_all_snapshots(&self, located: Located) -> Result<Located> {
        let entries = self.entries(&located).await?;
        for name in entries.iter().rev().filter_map(|entry| entry["name"].as_str()) {
            self.client.run(Method::DELETE, &path_of(&located, name), &[]).await?;
        }
        if entries.is_empty() { Ok(located) } else { self.read_again(located).await }
    }

    /// Proxmox would take the disk from the guest, and only then find that it cannot be erased.
    pub(super) async fn refuse_if_in_a_snapshot(&self, located: &Located, slots: &[String]) -> Result<()> {
        for name in self.entries(located).await?.iter().filter_map(|entry| entry["name"].as_str()) {
            let config = self.snapshot_config(located, name).await?;
            let is_in = |slot: &&String| located.in_force.drive(slot).is_some_and(|it| config.has_volume(it.volume()));
            if let Some(slot) = slots.iter().find(is_in) {
                return Err(Failed(format!(
                    "the disk {slot} cannot be erased while the snapshot {name} has it; delete that with `fleetd vm snapshot --delete`"
                )));
            }
        }
        Ok(())
    }

    pub(super) async fn check_restore(&self, vm: &mut Vm, name: &str) -> Result<()> {
        let located = self.at_rest(self.ours(vm).await?).await?;
        let entries = self.entries(&located).await?;
        let position = entries.iter().position(|entry| entry["name"] == name);
        let position = position.ok_or_else(|| Failed(format!("the snapshot {name} is gone")))?;
        refuse_if_unfinished(&located, &entries[position])?;
        // Proxmox would resume the guest at once, before the server knows what it has gone back to.
        if number(&entries[position]["vmstate"]) == Some(1) {
            return Err(Failed(format!("the snapshot {name} holds the guest's memory; roll back to it in Proxmox")));
        }
        let then = self.snapshot_config(&located, name).await?;
        if then.uuid() != located.config.uuid() {
            return Err(Failed(format!(
                "the VM had another uuid in {name}, and would no longer be known as this one; roll back in Proxmox"
            )));
        }
        let newer: Vec<&str> = entries[position + 1..].iter().filter_map(|entry| entry["name"].as_str()).collect();
        if !newer.is_empty() {
            let listing = self.listing().await?;
            if let Some(storage) = then.storages().find(|storage| listing.goes_back_only_one_snapshot(storage)) {
                return Err(Failed(format!(
                    "the storage {storage} goes back only to the newest snapshot; first delete {} with `fleetd vm snapshot --delete`",
                    newer.join(", ")
                )));
            }
        }
        if located.kind == GuestKind::Container {
            vm.noted.disks.retain(|_, volume| located.in_force.has_volume(volume) && !then.has_volume(volume));
            vm.noted.disks.extend(containers::newer_volumes(&located.in_force, &then));
            return Ok(());
        }
        vm.noted.disks = further_volumes(&located.in_force, vm);
        for (slot, disk) in located.in_force.disks() {
            if vm.noted.disks.values().all(|volume| volume != disk.volume()) {
                vm.noted.disks.entry(slot.into()).or_insert(disk.volume().into());
            }
        }
        // Those that the snapshot has come back by themselves, and so does any older disk in the same slot.
        let is_newer = |name: &String, volume: &String| {
            let slot = slot_of(name, &vm.spec);
            !then.disks().any(|(_, disk)| disk.volume() == volume) && slot.is_some_and(|slot| then.get(slot).is_none())
        };
        vm.noted.disks.retain(|name, volume| is_newer(name, volume));
        Ok(())
    }

    /// The whole configuration goes back with the disks, apart from the notes.
    pub(super) async fn restore(&self, vm: &mut Vm, name: &str) -> Result<()> {
        let located = self.at_rest(self.ours(vm).await?).await?;
        self.client.run(Method::POST, &format!("{}/rollback", path_of(&located, name)), &[]).await?;
        let located = self.read_again(located).await?;

        // A snapshot that was taken by hand during first boot names an ISO that is gone, and the VM would not start.
        let mut writes = Writes::default();
        let is_gone = |drive: &Drive| drive.holds_first_boot_data() && !drive.is_cloud_init() && !vm.has_media;
        for (slot, _) in located.config.drives().filter(|(_, drive)| is_gone(drive)) {
            writes.set(slot, EMPTY_CDROM);
        }
        let located = self.change(located, writes).await?;
        self.attach_noted_disks(located, vm).await?;
        vm.noted = Noted::default();
        Ok(())
    }
}

/// A task that was killed leaves its lock for ever, and no token may clear that.
fn refuse_if_unfinished(located: &Located, entry: &Value) -> Result<()> {
    let Located { vmid, node, kind, .. } = located;
    let tool = if *kind == GuestKind::Vm { "qm" } else { "pct" };
    match (text(&entry["snapstate"]), text(&entry["name"])) {
        (Some(_), Some(name)) => Err(Failed(format!(
            "the snapshot {name} was cut short; on {node}, run `{tool} unlock {vmid} && {tool} delsnapshot {vmid} {name} --force`"
        ))),
        _ => Ok(()),
    }
}
