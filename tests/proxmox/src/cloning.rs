//! Copying a VM or a template.

use std::collections::BTreeSet;
use std::time::Instant;

use serde_json::Value;

use crate::http::{Refusal, Request};
use crate::permissions::Subject;
use crate::properties::{
    has_image, is_cdrom, is_cloud_init, is_drive, is_nic, is_numbered, is_unused, join, options, size_of, storage_of,
    volume_of,
};
use crate::routes::Target;
use crate::volumes::{NewVolume, SMALL_DISK, format_of, is_base};
use crate::{Cluster, Effect, Plugin, Shared, Vm, devices, lifecycle};

struct Order {
    source: Vm,
    newid: u32,
    node: String,
    storage: Option<String>,
    format: Option<String>,
    pool: Option<String>,
    is_linked: bool,
    is_killed: bool,
}

pub(crate) fn clone_vm(target: &Target<'_>) -> Result<Value, Refusal> {
    let (mut source, request) = (target.require(&["VM.Clone"])?, target.request);
    if request.get("snapname").is_some() {
        return Err(Refusal::new(501, "the stand-in does not clone a snapshot"));
    }
    for key in ["name", "description"] {
        let given = request.get(key).map(str::trim_end).filter(|value| !value.is_empty());
        source.config.extend(given.map(|value| (key.into(), value.into())));
    }
    let order = Order {
        newid: request.number("newid")?,
        node: request.get("target").unwrap_or(target.node).to_owned(),
        storage: request.get("storage").map(String::from),
        format: request.get("format").map(String::from),
        pool: request.get("pool").map(String::from),
        is_linked: request.get("full").map_or(source.is("template"), |full| full == "0"),
        is_killed: matches!(request.effect, Some(Effect::KillClone)),
        source,
    };
    let mut cluster = target.shared.cluster();
    order.check(&cluster, request)?;
    if matches!(request.effect, Some(Effect::StealId)) {
        cluster.vms.insert(order.newid, Vm::new(target.node, &[("name", "stranger")]));
    }
    drop(cluster);
    Ok(target.task("qmclone", move |shared| order.carry_out(shared)))
}

impl Order {
    fn check(&self, cluster: &Cluster, request: &Request) -> Result<(), Refusal> {
        Subject { vmid: self.newid, pool: self.pool.as_deref() }.require_allocation(cluster)?;
        self.pool.as_ref().map_or(Ok(()), |pool| cluster.require_pool(pool))?;
        cluster.check_node(&self.node)?;
        self.check_storage(cluster)?;
        self.source.check_lock()?;
        if let Some(name) = ["storage", "format"].iter().find(|name| self.is_linked && request.get(name).is_some()) {
            return Err(format!("parameter '{name}' not allowed for linked clones").into());
        }
        self.check_access(cluster)?;
        let mut storages = self.source.drives().filter_map(|(_, drive)| storage_of(drive));
        if self.node != self.source.node && storages.any(|id| !cluster.is_shared(id)) {
            return Err(format!("can't clone VM to node '{}' (VM uses local storage)", self.node).into());
        }
        self.check_no_config(cluster)?;
        Ok(self.check_linking(cluster)?)
    }

    /// The copy is made on the source's node, so both nodes need the storage.
    fn check_storage(&self, cluster: &Cluster) -> Result<(), Refusal> {
        let Some(id) = &self.storage else { return Ok(()) };
        cluster.storage_on(&self.source.node, id)?;
        cluster.check_holds_images(id)?;
        if !cluster.storage_on(&self.node, id)?.shared && self.node != self.source.node {
            return Err(format!("can't clone to non-shared storage '{id}'").into());
        }
        Ok(())
    }

    fn check_access(&self, cluster: &Cluster) -> Result<(), Refusal> {
        for (key, value) in &self.source.config {
            match self.storage_for(value) {
                Some(storage) if is_drive(key) && !is_cdrom(value) => cluster.require_space(storage)?,
                _ if is_nic(key) => cluster.require_bridge(value)?,
                _ if !is_numbered(key, "serial") => devices::check_use(cluster, key, value)?,
                _ => {}
            }
        }
        Ok(())
    }

    /// This sees only the VMs of the source's node.
    fn check_no_config(&self, cluster: &Cluster) -> Result<(), String> {
        match cluster.holder_of(self.newid) {
            Some(("VM", node)) if node == self.source.node => {
                Err(format!("unable to create VM {}: config file already exists", self.newid))
            }
            _ => Ok(()),
        }
    }

    fn check_linking(&self, cluster: &Cluster) -> Result<(), String> {
        for (key, drive) in self.source.drives().filter(|(key, drive)| self.links(key, drive)) {
            let (volume, storage) = (volume_of(drive), cluster.storage(storage_of(drive).unwrap_or_default())?);
            if !is_base(volume) || storage.plugin() == Plugin::Lvm {
                return Err(format!("Linked clone feature is not supported for '{volume}' ({key})"));
            }
        }
        Ok(())
    }

    fn links(&self, key: &str, drive: &str) -> bool {
        self.is_linked && !is_cdrom(drive) && key != "tpmstate0"
    }

    fn storage_for<'a>(&'a self, drive: &'a str) -> Option<&'a str> {
        self.storage.as_deref().or(storage_of(drive)).filter(|_| has_image(drive))
    }

    fn carry_out(&self, shared: &Shared) -> Result<(), String> {
        self.reserve_id(&mut shared.cluster())?;
        let storages: BTreeSet<&str> = self.source.drives().filter_map(|(_, drive)| self.storage_for(drive)).collect();
        let allocated = shared.queue_for_storages(&self.source.node, self.newid, storages.clone());
        shared.wait_while_held("qmclone");
        let mut cluster = shared.cluster();
        if self.is_killed && allocated.is_ok() {
            storages.first().map_or(Ok(()), |storage| cluster.leave_disk(&self.source.node, storage, self.newid))?;
            return Err("unexpected status".into());
        }
        cluster.keeping_volumes(|cluster| {
            let copied = allocated.and_then(|()| self.copy(cluster));
            copied.inspect_err(|_| lifecycle::remove(cluster, self.newid)).map_err(|why| format!("clone failed: {why}"))
        })
    }

    /// Two clones to one id can both be answered with a task.
    fn reserve_id(&self, cluster: &mut Cluster) -> Result<(), String> {
        self.check_no_config(cluster)?;
        if cluster.holder_of(self.newid).is_some() {
            let file = format!("/etc/pve/nodes/{}/qemu-server/{}.conf", self.source.node, self.newid);
            return Err(format!("close (rename) atomic file '{file}' failed: File exists"));
        }
        let placeholder = Vm::new(&self.source.node, &[("lock", "clone"), ("description", " qmclone temporary file")]);
        cluster.vms.insert(self.newid, Vm { created: Some(Instant::now()), ..placeholder });
        Ok(())
    }

    /// Everything is inherited, but for the MACs, the uuids, the volumes, the snapshots and `template`.
    fn copy(&self, cluster: &mut Cluster) -> Result<(), String> {
        cluster.vm(self.newid)?.config.clear();
        let is_inherited = |key: &str| key != "template" && key != "parent" && !is_unused(key);
        for (key, value) in self.source.config.iter().filter(|(key, _)| is_inherited(key)) {
            let value = match self.storage_for(value) {
                Some(storage) if is_drive(key) => self.copy_drive(cluster, storage, key, value)?,
                _ if is_nic(key) => {
                    let (first, rest) = value.split_at(value.find(',').unwrap_or(value.len()));
                    format!("{}={}{rest}", first.split('=').next().unwrap_or(first), cluster.new_mac())
                }
                _ if key == "vmgenid" => cluster.new_uuid(),
                _ => value.clone(),
            };
            cluster.vm(self.newid)?.config.insert(key.clone(), value);
        }
        let uuid = cluster.new_uuid();
        let clone = cluster.vm(self.newid)?;
        let smbios = clone.config.entry("smbios1".into()).or_default();
        let mut fields = options(smbios);
        fields.remove("uuid");
        *smbios = join(&format!("uuid={uuid}"), &fields);
        (clone.node, clone.pool) = (self.node.clone(), self.pool.clone());
        clone.firewall_rules = self.source.firewall_rules.clone();
        Ok(())
    }

    fn copy_drive(&self, cluster: &mut Cluster, storage: &str, key: &str, drive: &str) -> Result<String, String> {
        let (source, plugin) = (volume_of(drive), cluster.storage(storage)?.plugin());
        let is_linked = self.links(key, drive);
        let format = match self.format.as_deref() {
            _ if is_linked && plugin.has_files() => "qcow2".into(),
            _ if key == "tpmstate0" => format_of(source).into(),
            asked => cluster.copy_format(storage, source, asked)?,
        };
        let volume = cluster.allocate(&NewVolume {
            node: &self.source.node,
            storage,
            vmid: self.newid,
            format: &format,
            bytes: size_of(drive).unwrap_or(SMALL_DISK),
            is_cloud_init: is_cloud_init(drive),
            base: Some(source).filter(|_| is_linked && plugin != Plugin::LvmThin),
        })?;
        cluster.fill(&volume, source, cluster.content(source));
        if cluster.is_shared(storage) && !is_cloud_init(drive) {
            cluster.stored.late.insert(volume.clone(), cluster.looks_that_miss_a_clone);
        }
        let mut options = options(drive);
        options.remove("format");
        Ok(join(&volume, &options))
    }
}
