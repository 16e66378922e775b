//! Snapshots: taking, listing, deleting and rolling back.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::{Value, json};

use crate::config_file::as_comment;
use crate::http::Refusal;
use crate::properties::{Values, has_image, is_cdrom, is_numbered, is_unused, storage_of, volume_of};
use crate::routes::Target;
use crate::tasks::unix_time;
use crate::vm::drives_of;
use crate::volumes::{format_of, is_base};
use crate::{Cluster, Disk, Kind, Plugin, Shared, Version, Vm, ha, inventory, power};

#[derive(Debug, Clone)]
pub struct Snapshot {
    pub name: String,
    pub description: String,
    pub time: u64,
    /// With `parent`, if it has one.
    pub config: Values,
    /// It holds the running VM's memory, so a rollback leaves the VM running.
    pub has_memory: bool,
    /// By volume. CD-ROMs and the cloud-init drive are not among them.
    pub disks: BTreeMap<String, Disk>,
    pub(crate) system: Option<String>,
}

impl Vm {
    pub(crate) fn snapshot(&self, name: &str) -> Result<&Snapshot, String> {
        let found = self.snapshots.iter().find(|snapshot| snapshot.name == name);
        found.ok_or_else(|| format!("snapshot '{name}' does not exist"))
    }
}

fn disks_of(config: &Values) -> impl Iterator<Item = &str> {
    drives_of(config).filter(|(_, drive)| !is_cdrom(drive)).map(|(_, drive)| volume_of(drive))
}

fn plugin_of(cluster: &Cluster, volume: &str) -> Option<Plugin> {
    Some(cluster.storage(storage_of(volume)?).ok()?.plugin())
}

fn can_snapshot(cluster: &Cluster, config: &Values) -> bool {
    disks_of(config)
        .all(|volume| plugin_of(cluster, volume).is_some_and(|plugin| plugin.has_snapshots(format_of(volume))))
}

pub(crate) fn feature(target: &Target<'_>) -> Result<Value, Refusal> {
    let (vm, cluster) = (target.require(&["VM.Audit"])?, target.shared.cluster());
    let has_feature = match target.request.required("feature")? {
        "snapshot" => can_snapshot(&cluster, &vm.config),
        "clone" => {
            disks_of(&vm.config).all(|volume| is_base(volume) && plugin_of(&cluster, volume) != Some(Plugin::Lvm))
        }
        _ => true,
    };
    if target.kind == Kind::Container {
        return Ok(json!({"hasFeature": u8::from(has_feature)}));
    }
    let storages: Vec<&str> = vm.drives().filter_map(|(_, drive)| storage_of(drive)).collect();
    let reaches = |node: &&String| {
        storages.iter().all(|id| cluster.storage_on(node, id).is_ok_and(|storage| storage.shared || **node == vm.node))
    };
    Ok(json!({"hasFeature": u8::from(has_feature), "nodes": cluster.nodes.keys().filter(reaches).collect::<Vec<_>>()}))
}

/// In no useful order, and with an entry `current` that is no snapshot.
pub(crate) fn list(kind: Kind, vm: &Vm) -> Value {
    let with_parent = |mut entry: Value, config: &Values| {
        if let Some(parent) = config.get("parent") {
            entry["parent"] = parent.as_str().into();
        }
        entry
    };
    let saved = vm.snapshots.iter().rev().map(|Snapshot { name, description, time, config, has_memory, .. }| {
        let mut entry = json!({"name": name, "description": description, "snaptime": time});
        if kind == Kind::Vm {
            entry["vmstate"] = u8::from(*has_memory).into();
        }
        with_parent(entry, config)
    });
    let current = json!({"name": "current", "description": "You are here!", "digest": vm.digest(), "running": u8::from(vm.running)});
    saved.chain([with_parent(current, &vm.config)]).collect()
}

pub(crate) fn config(target: &Target<'_>, name: &str) -> Result<Value, Refusal> {
    let vm = target.require_any(&["VM.Snapshot", "VM.Snapshot.Rollback", "VM.Audit"])?;
    let snapshot = vm.snapshot(name)?;
    let mut config: Value =
        snapshot.config.iter().map(|(key, value)| (key, inventory::shown(target.kind, key, value))).collect();
    config["snaptime"] = snapshot.time.into();
    if !snapshot.description.is_empty() {
        config["description"] = snapshot.description.as_str().into();
    }
    Ok(config)
}

pub(crate) fn create(target: &Target<'_>) -> Result<Value, Refusal> {
    target.require(&["VM.Snapshot"])?;
    let (vmid, name) = (target.vmid, target.request.required("snapname")?.to_owned());
    if name == "current" || target.kind.pick(name.eq_ignore_ascii_case("pending"), name == "vzdump") {
        return Err(format!("unable to use snapshot name '{}' (reserved name)", name.to_lowercase()).into());
    }
    let description = target.request.get("description").unwrap_or_default();
    let description = target.kind.pick(description.trim_end().to_owned(), as_comment(description));
    let task = target.kind.pick("qmsnapshot", "vzsnapshot");
    let wants_memory = target.request.is("vmstate");
    Ok(target.task(task, move |shared| {
        shared.with_file_lock(vmid, || begin_snapshot(&mut shared.cluster(), vmid, &name, wants_memory))?;
        shared.take_time(task);
        shared.snapshot_guest(vmid, &name);

        let mut cluster = shared.cluster();
        cluster.note_systems();
        cluster.vm(vmid)?.config.remove("lock");
        let Vm { mut config, running, system, .. } = cluster.vm(vmid)?.clone();
        config.retain(|key, _| key != "description" && !is_unused(key));
        let disks = disks_of(&config).map(|volume| (volume.to_owned(), cluster.content(volume))).collect();
        let (vm, has_memory) = (cluster.vm(vmid)?, wants_memory && running);
        vm.config.insert("parent".into(), name.clone());
        vm.snapshots.push(Snapshot { name, description, time: unix_time(), config, has_memory, disks, system });
        Ok(())
    }))
}

fn begin_snapshot(cluster: &mut Cluster, vmid: u32, name: &str, wants_memory: bool) -> Result<(), String> {
    let vm = cluster.vm(vmid)?.clone();
    if vm.is("template") {
        return Err("you can't take a snapshot if it's a template".into());
    }
    cluster.check_unlocked(vmid)?;
    if vm.snapshot(name).is_ok() {
        return Err(format!("snapshot name '{name}' already used"));
    }
    if !can_snapshot(cluster, &vm.config) {
        return Err("snapshot feature is not available".into());
    }
    if wants_memory && vm.running && vm.config.keys().any(|key| is_numbered(key, "hostpci")) {
        return Err(format!("VM {vmid} qmp command 'savevm-start' failed - VFIO migration is not supported in kernel"));
    }
    cluster.vm(vmid)?.config.insert("lock".into(), "snapshot".into());
    Ok(())
}

pub(crate) fn delete(target: &Target<'_>, name: &str) -> Result<Value, Refusal> {
    target.require(&["VM.Snapshot"])?;
    let (vmid, name) = (target.vmid, name.to_owned());
    let task = target.kind.pick("qmdelsnapshot", "vzdelsnapshot");
    Ok(target.task(task, move |shared| {
        let deleted = shared.cluster().vm(vmid)?.snapshot(&name)?.clone();
        shared.lock_config(vmid, "snapshot-delete")?;
        shared.take_time(task);
        shared.cluster().keeping_volumes(|cluster| cluster.vm(vmid)?.forget(&deleted))
    }))
}

impl Vm {
    fn forget(&mut self, deleted: &Snapshot) -> Result<(), String> {
        self.config.remove("lock");
        self.snapshots.retain(|snapshot| snapshot.name != deleted.name);
        let configs = self.snapshots.iter_mut().map(|snapshot| &mut snapshot.config).chain([&mut self.config]);
        for config in configs.filter(|config| config.get("parent") == Some(&deleted.name)) {
            config.remove("parent");
            config.extend(deleted.config.get("parent").map(|parent| ("parent".into(), parent.clone())));
        }
        deleted.disks.keys().try_for_each(|volume| self.add_unused(volume))?;
        self.drop_attached_unused();
        Ok(())
    }
}

pub(crate) fn rollback(target: &Target<'_>, name: &str) -> Result<Value, Refusal> {
    target.require_any(&["VM.Snapshot", "VM.Snapshot.Rollback"])?;
    let (vmid, name, starts) = (target.vmid, name.to_owned(), target.request.is("start"));
    if starts && target.kind == Kind::Vm && target.shared.cluster().version == Version::Pve9 {
        target.require(&["VM.PowerMgmt"])?;
    }
    let task = target.kind.pick("qmrollback", "vzrollback");
    Ok(target.task(task, move |shared| {
        let snapshot = check_rollback(&mut shared.cluster(), vmid, &name)?;
        shared.with_file_lock(vmid, || power::power_off(shared, vmid, false))?;
        shared.lock_config(vmid, "rollback")?;
        shared.take_time(task);
        shared.change_system(vmid, snapshot.system.clone())?;
        shared.roll_back_guest(vmid, &snapshot);
        shared.cluster().keeping_volumes(|cluster| restore(cluster, vmid, &snapshot))?;
        resume(shared, vmid, snapshot.has_memory, starts)
    }))
}

/// All of this comes before the VM is stopped.
fn check_rollback(cluster: &mut Cluster, vmid: u32, name: &str) -> Result<Snapshot, String> {
    let vm = cluster.vm(vmid)?.clone();
    let snapshot = vm.snapshot(name)?;
    let newer: Vec<&Snapshot> = vm.snapshots.iter().skip_while(|other| other.name != name).skip(1).collect();
    for volume in snapshot.disks.keys() {
        cluster.activate(&vm.node, volume)?;
        if plugin_of(cluster, volume) == Some(Plugin::Zfs) && newer.iter().any(|other| other.disks.contains_key(volume))
        {
            return Err(format!("can't rollback, '{name}' is not most recent snapshot on '{volume}'"));
        }
    }
    Ok(snapshot.clone())
}

/// Only `description` and the unused disks stay as they are. Disks that are newer than the snapshot become unused.
fn restore(cluster: &mut Cluster, vmid: u32, snapshot: &Snapshot) -> Result<(), String> {
    snapshot.disks.iter().for_each(|(volume, disk)| cluster.set_content(volume, disk.clone()));
    let generation = cluster.new_uuid();
    let vm = cluster.vm(vmid)?;
    let is_saved = |volume: &str| drives_of(&snapshot.config).any(|(_, drive)| volume_of(drive) == volume);
    for (_, drive) in drives_of(&vm.config.clone()).filter(|(_, drive)| has_image(drive) && !is_saved(volume_of(drive)))
    {
        vm.add_unused(volume_of(drive))?;
    }
    vm.config.retain(|key, _| key == "description" || is_unused(key));
    vm.config.extend(snapshot.config.clone());
    vm.config.insert("parent".into(), snapshot.name.clone());
    vm.config.entry("vmgenid".into()).and_modify(|old| *old = generation);
    vm.pending.clear();
    vm.pending_deletes.clear();
    vm.drop_attached_unused();
    Ok(())
}

/// HA starts a VM that it should keep running, asked or not.
fn resume(shared: &Arc<Shared>, vmid: u32, has_memory: bool, starts: bool) -> Result<(), String> {
    let is_managed = shared.cluster().ha.manages(vmid);
    if has_memory || (starts && !is_managed) {
        return shared.with_file_lock(vmid, || power::power_on(shared, vmid));
    }
    if is_managed {
        ha::request(shared, vmid, if starts { ha::Command::Start } else { ha::Command::Review });
    }
    Ok(())
}
