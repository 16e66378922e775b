//! Moving a VM to another node.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::http::Refusal;
use crate::properties::{
    Values, can_name_volume, has_image, is_cdrom, is_cloud_init, is_drive, is_iso, is_numbered, is_unused, items,
    size_of, storage_of, volume_of,
};
use crate::routes::Target;
use crate::volumes::{NewVolume, SMALL_DISK, base_of, format_of, owner};
use crate::{Cluster, Plugin, Shared, Vm, ha, power};

pub(crate) struct Migration {
    pub vmid: u32,
    pub target: String,
    pub with_local_disks: bool,
    /// One storage, or pairs such as `old:new`. Empty to keep each volume's storage.
    pub storages: String,
}

/// How a VM refers to a volume that is not on shared storage.
#[derive(Default)]
struct LocalVolume {
    slot: String,
    size: Option<u64>,
    is_cdrom: bool,
    is_attached: bool,
    snapshots: Vec<String>,
}

/// ISOs are among them, and so is all that only a snapshot names.
fn local_volumes(cluster: &Cluster, vm: &Vm) -> BTreeMap<String, LocalVolume> {
    let saved = vm.snapshots.iter().map(|snapshot| (&snapshot.config, Some(&snapshot.name)));
    let mut volumes = BTreeMap::<String, LocalVolume>::new();
    for (config, snapshot) in saved.chain([(&vm.pending, None), (&vm.config, None)]) {
        let drives = config.iter().filter(|(key, _)| can_name_volume(key));
        for (key, drive) in drives.filter(|(_, drive)| storage_of(drive).is_some_and(|id| !cluster.is_shared(id))) {
            let volume = volumes.entry(volume_of(drive).into()).or_default();
            (volume.slot, volume.size, volume.is_cdrom) = (key.clone(), size_of(drive), is_cdrom(drive));
            volume.is_attached |= is_drive(key) && vm.config.get(key) == Some(drive);
            volume.snapshots.extend(snapshot.cloned());
        }
    }
    volumes
}

/// A node is allowed if it has the storages and the mapped devices. That says nothing about ISOs or snapshots.
pub(crate) fn preconditions(target: &Target<'_>) -> Result<Value, Refusal> {
    let (vm, cluster) = (target.require(&["VM.Migrate"])?, target.shared.cluster());
    vm.check_lock()?;
    let mut obstacles = BTreeMap::new();
    for node in cluster.nodes.keys().filter(|node| **node != vm.node) {
        let storages = vm.drives().filter_map(|(_, drive)| storage_of(drive));
        let mut missing: Vec<&str> = storages.filter(|id| cluster.storage_on(node, id).is_err()).collect();
        missing.sort_unstable();
        missing.dedup();
        let lists = [("unavailable_storages", missing), ("unavailable-resources", cluster.missing_devices(&vm, node))];
        obstacles.insert(node, lists.into_iter().filter(|(_, list)| !list.is_empty()).collect::<Value>());
    }
    let allowed: Vec<_> = obstacles.iter().filter(|(_, found)| **found == json!({})).map(|(node, _)| node).collect();
    let is_bound = |key: &&str| vm.running || !is_numbered(key, "hostpci");
    let mapped: Vec<&str> = vm.mapped_devices().map(|(key, _)| key).collect();
    let bound: Vec<&str> = vm.raw_devices().chain(mapped.iter().copied().filter(is_bound)).collect();
    let disks: Value = local_volumes(&cluster, &vm).iter().map(|(id, volume)| volume.describe(id)).collect();
    Ok(json!({
        "running": u8::from(vm.running), "allowed_nodes": allowed, "not_allowed_nodes": obstacles,
        "local_disks": disks, "local_resources": bound, "mapped-resources": mapped,
        "mapped-resource-info": vm.mapped_devices().map(|(key, name)| (key, json!({"name": name}))).collect::<Value>(),
    }))
}

impl LocalVolume {
    fn describe(&self, id: &str) -> Value {
        let mut entry = json!({
            "volid": id, "cdrom": u8::from(self.is_cdrom), "is_cloudinit": u8::from(is_cloud_init(id)),
            "is_attached": u8::from(self.is_attached), "is_unused": u8::from(is_unused(&self.slot)),
            "is_tpmstate": u8::from(self.slot == "tpmstate0"), "is_vmstate": 0, "replicate": 1, "shared": 0,
        });
        if let Some(size) = self.size {
            entry["size"] = size.into();
        }
        if is_drive(&self.slot) {
            entry["drivename"] = self.slot.as_str().into();
        }
        if !self.snapshots.is_empty() {
            entry["referenced_in_snapshot"] = self.snapshots.iter().map(|name| (name, 1)).collect();
        }
        entry
    }
}

pub(crate) fn migrate(target: &Target<'_>) -> Result<Value, Refusal> {
    let (vm, request) = (target.require(&["VM.Migrate"])?, target.request);
    let migration = Migration {
        vmid: target.vmid,
        target: request.required("target")?.into(),
        with_local_disks: request.is("with-local-disks"),
        storages: request.get("targetstorage").filter(|map| *map != "1").unwrap_or_default().into(),
    };
    if let Some(name) = ["force", "migration_type", "migration_network"].iter().find(|name| request.get(name).is_some())
    {
        return Err(Refusal::parameter(name, "Only root may use this option."));
    }
    migration.check_request(&target.shared.cluster(), &vm, request.is("online"))?;
    if target.shared.cluster().ha.manages(target.vmid) {
        return Ok(ha::file(target, "hamigrate", ha::Command::Migrate(migration.target)));
    }
    Ok(target.task("qmigrate", move |shared| migration.carry_out(shared)))
}

impl Migration {
    pub fn storage_for<'a>(&'a self, source: &'a str) -> &'a str {
        let paired = items(&self.storages).find_map(|pair| pair.strip_prefix(source)?.strip_prefix(':'));
        paired.or(items(&self.storages).find(|item| !item.contains(':'))).unwrap_or(source)
    }

    fn check_request(&self, cluster: &Cluster, vm: &Vm, is_online: bool) -> Result<(), Refusal> {
        if self.target == vm.node {
            return Err(Refusal::parameter("target", "target is local node."));
        }
        cluster.check_node(&self.target)?;
        vm.check_lock()?;
        if vm.running && !is_online {
            return Err(Refusal::new(500, "can't migrate running VM without --online"));
        }
        if vm.running && cluster.replicates(self.vmid) && !self.is_replicated(cluster) {
            return Err(format!(
                "Cannot live-migrate replicated VM to node '{}' - not a replication target. Use 'force' to override.",
                self.target
            )
            .into());
        }
        if self.storages.is_empty() {
            for storage in vm.drives().filter_map(|(_, drive)| storage_of(drive)) {
                cluster.storage_on(&self.target, storage)?;
            }
        }
        for storage in items(&self.storages).filter_map(|pair| pair.rsplit(':').next()) {
            cluster.require(&format!("/vms/{}", self.vmid), "VM.Config.Disk")?;
            cluster.storage_on(&self.target, storage)?;
            cluster.require_space(storage)?;
        }
        Ok(())
    }

    fn is_replicated(&self, cluster: &Cluster) -> bool {
        cluster.replication.contains(&(self.vmid, self.target.clone()))
    }

    /// The exit status of a failure is only `migration aborted`. The cause is in the task's log.
    pub fn carry_out(&self, shared: &Shared) -> Result<(), String> {
        let abort = |why| format!("{why}\nmigration aborted");
        self.check_obstacles(&mut shared.cluster()).map_err(abort)?;
        shared.lock_config(self.vmid, "migrate").map_err(abort)?;
        shared.take_time("qmigrate");
        let mut cluster = shared.cluster();
        cluster.vm(self.vmid)?.config.remove("lock");
        cluster.keeping_volumes(|cluster| self.transfer(cluster)).map_err(abort)
    }

    fn check_obstacles(&self, cluster: &mut Cluster) -> Result<(), String> {
        let vm = cluster.vm(self.vmid)?.clone();
        self.check_devices(cluster, &vm).map_err(|why| format!("ERROR: {why}"))?;
        let volumes = local_volumes(cluster, &vm);
        let mut warnings = String::new();
        for (id, volume) in &volumes {
            if let Err(why) = self.check_volume(cluster, &vm, id, volume) {
                warnings += &format!("can't migrate local disk '{id}': {why}\n");
            }
        }
        let problem = "ERROR: Problem found while scanning volumes - can't migrate";
        if !warnings.is_empty() {
            return Err(format!("{warnings}{problem} VM - check log"));
        }
        if let Some((id, base)) = volumes.keys().find_map(|id| Some((id, base_of(id)?))) {
            return Err(format!("{problem} '{id}' as it's a clone of '{base}'"));
        }
        if vm.running {
            // The VM is started on the target, which reads its snippets.
            power::check_node_can_run(cluster, &Vm { node: self.target.clone(), ..vm })
                .map_err(|why| format!("[{}] {why}\nERROR: online migrate failure", self.target))?;
        }
        Ok(())
    }

    fn check_devices(&self, cluster: &Cluster, vm: &Vm) -> Result<(), String> {
        let raw: Vec<&str> = vm.raw_devices().collect();
        if !raw.is_empty() {
            return Err(format!("can't migrate VM which uses local devices: {}", raw.join(", ")));
        }
        let missing = cluster.missing_devices(vm, &self.target);
        if !missing.is_empty() {
            return Err(format!("can't migrate to '{}': missing mapped devices {}", self.target, missing.join(", ")));
        }
        let mapped: Vec<String> = vm.mapped_devices().map(|(key, name)| format!("{key}:{name}")).collect();
        if vm.running && !mapped.is_empty() {
            let names = mapped.join(", ");
            return Err(format!("can't live migrate running VM which uses following mapped devices: {names}"));
        }
        if cluster.nodes.get(&self.target) != Some(&true) {
            return Err("Can't connect to destination address using public key".into());
        }
        Ok(())
    }

    fn check_volume(&self, cluster: &Cluster, vm: &Vm, id: &str, volume: &LocalVolume) -> Result<(), String> {
        let storage = storage_of(id).unwrap_or_default();
        cluster.storage_on(&self.target, self.storage_for(storage))?;
        if is_cloud_init(id) {
            return Ok(());
        }
        let has_snapshots = !volume.snapshots.is_empty();
        let carries_snapshots = cluster.storage(storage)?.plugin() == Plugin::Zfs || format_of(id) == "qcow2";
        let problem = if is_iso(id) {
            "local cdrom image".into()
        } else if let Some(other) = owner(id).filter(|owner| *owner != self.vmid) {
            format!("owned by other VM (owner = VM {other})")
        } else if has_snapshots && vm.running && !self.is_replicated(cluster) {
            "online storage migration not possible if non-replicated snapshot exists".into()
        } else if has_snapshots && !carries_snapshots {
            "non-migratable snapshot exists".into()
        } else if cluster.is_linked_to(&vm.node, id) {
            "referenced by linked clone(s)".into()
        } else if vm.running && volume.is_attached && volume.slot != "tpmstate0" && !self.with_local_disks {
            "can't live migrate attached local disks without with-local-disks option".into()
        } else {
            return Ok(());
        };
        Err(problem)
    }

    /// A disk that moves while it is in use gets the lowest free number on the target, so its name may change.
    pub fn transfer(&self, cluster: &mut Cluster) -> Result<(), String> {
        let (vm, disks) = (cluster.vm(self.vmid)?.clone(), cluster.disks());
        let mut to_rename = Vec::new();
        for (id, volume) in local_volumes(cluster, &vm).into_iter().filter(|(id, _)| has_image(id)) {
            let bytes = disks.get(&cluster.locate(&vm.node, &id)).copied().unwrap_or(SMALL_DISK);
            let (source, there) = (storage_of(&id).unwrap_or_default(), cluster.locate(&self.target, &id));
            let is_mirrored = vm.running && volume.is_attached && !self.is_replicated(cluster);
            let keeps_name = is_cloud_init(&id) || (!is_mirrored && !disks.contains_key(&there));
            cluster.free(&vm.node, &id);
            if keeps_name && self.storage_for(source) == source {
                cluster.stored.strays.insert(there, bytes);
            } else {
                to_rename.push((cluster.content(&id), bytes, id));
            }
        }
        let mut names = BTreeMap::new();
        for (content, bytes, old) in to_rename {
            let (node, vmid, storage) =
                (&self.target, self.vmid, self.storage_for(storage_of(&old).unwrap_or_default()));
            let (format, is_cloud_init) = (&cluster.copy_format(storage, &old, None)?, is_cloud_init(&old));
            let new = cluster.allocate(&NewVolume { node, storage, vmid, format, bytes, is_cloud_init, base: None })?;
            cluster.set_content(&new, content);
            names.insert(old, new);
        }
        let moved = cluster.vm(self.vmid)?;
        moved.node = self.target.clone();
        moved.rename_volumes(&names);
        if cluster.replication.remove(&(self.vmid, self.target.clone())) {
            cluster.replication.insert((self.vmid, vm.node));
        }
        cluster.events.push(format!("migrate {} {}", self.vmid, self.target));
        cluster.migrations.push((self.vmid, self.target.clone()));
        Ok(())
    }
}

impl Vm {
    /// `names` has the new id for each old one.
    pub(crate) fn rename_volumes(&mut self, names: &BTreeMap<String, String>) {
        let rename = |config: &mut Values| {
            for (_, drive) in config.iter_mut().filter(|(key, _)| can_name_volume(key)) {
                if let Some((old, new)) = names.get_key_value(volume_of(drive)) {
                    *drive = drive.replacen(old, new, 1);
                }
            }
        };
        rename(&mut self.config);
        rename(&mut self.pending);
        for snapshot in &mut self.snapshots {
            rename(&mut snapshot.config);
            let disks = std::mem::take(&mut snapshot.disks).into_iter();
            snapshot.disks = disks.map(|(id, disk)| (names.get(&id).cloned().unwrap_or(id), disk)).collect();
        }
    }
}
