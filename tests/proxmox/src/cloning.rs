//! Copying a VM or a template.

use std::collections::BTreeSet;
use std::time::Instant;

use serde_json::Value;

use crate::http::{Refusal, Request};
use crate::properties::{has_image, is_cloud_init, is_drive, is_nic, is_unused, join, options, storage_of};
use crate::routes::Target;
use crate::{Cluster, Effect, Shared, Vm};

struct Order {
    source: Vm,
    newid: u32,
    node: String,
    storage: Option<String>,
    pool: Option<String>,
    linked_to: Option<u32>,
    is_killed: bool,
}

pub(crate) fn clone_vm(target: &Target<'_>) -> Result<Value, Refusal> {
    let mut source = target.require(&["VM.Clone", "VM.Allocate", "Datastore.AllocateSpace"])?;
    let request = target.request;
    let newid = request.number("newid")?;
    let node = request.get("target").unwrap_or(target.node).to_owned();
    let is_linked = request.get("full").map_or(source.is("template"), |full| full == "0");
    let mut cluster = target.shared.cluster();
    source.nics().try_for_each(|nic| cluster.require_bridge(nic))?;
    request.get("pool").map_or(Ok(()), |pool| cluster.check_pool(pool))?;
    source.check_lock()?;
    if is_linked {
        check_linking(&source, request)?;
    }
    check_placement(&cluster, &source, request.get("storage"), &node)?;
    cluster.check_free(newid)?;
    if matches!(request.effect, Some(Effect::StealId)) {
        cluster.vms.insert(newid, Vm::new(target.node, &[("name", "stranger")]));
    }
    drop(cluster);

    for key in ["name", "description"] {
        let given = request.get(key).map(str::trim_end).filter(|value| !value.is_empty());
        source.config.extend(given.map(|value| (key.into(), value.into())));
    }
    let order = Order {
        source,
        newid,
        node,
        storage: request.get("storage").map(String::from),
        pool: request.get("pool").map(String::from),
        linked_to: is_linked.then_some(target.vmid),
        is_killed: matches!(request.effect, Some(Effect::KillClone)),
    };
    Ok(target.task("qmclone", move |shared| order.carry_out(shared)))
}

fn check_linking(source: &Vm, request: &Request) -> Result<(), String> {
    if let Some(name) = ["storage", "format"].iter().find(|name| request.get(name).is_some()) {
        return Err(format!("parameter '{name}' not allowed for linked clones"));
    }
    if source.is("template") { Ok(()) } else { Err("Linked clone feature is not supported for this VM".into()) }
}

fn check_placement(cluster: &Cluster, source: &Vm, storage: Option<&str>, node: &str) -> Result<(), String> {
    if !cluster.nodes.contains_key(node) {
        return Err(format!("no such cluster node '{node}'"));
    }
    storage.map_or(Ok(()), |storage| cluster.check_content(storage, "images"))?;
    for id in source.drives().filter_map(|(_, drive)| storage_of(drive)).chain(storage) {
        if !cluster.storage(id)?.shared && node != source.node {
            return Err(format!("can't clone VM to node '{node}' (VM uses local storage)"));
        }
    }
    Ok(())
}

impl Order {
    fn carry_out(&self, shared: &Shared) -> Result<(), String> {
        let mut cluster = shared.cluster();
        // Two clones to one id can both be answered with a task.
        cluster.check_free(self.newid)?;
        let placeholder = Vm::new(&self.source.node, &[("lock", "clone"), ("description", " qmclone temporary file")]);
        cluster.vms.insert(self.newid, Vm { created: Some(Instant::now()), ..placeholder });
        drop(cluster);

        let storages: BTreeSet<&str> = self.source.drives().filter_map(|(_, drive)| self.storage_for(drive)).collect();
        let allocated = shared.queue_for_storages(&self.source.node, storages.clone());
        shared.wait_while_held("qmclone");
        let mut cluster = shared.cluster();
        if let Err(why) = allocated {
            cluster.vms.remove(&self.newid);
            return Err(format!("clone failed: {why}"));
        }
        if self.is_killed {
            let disk = storages.first().map(|storage| cluster.allocate(&self.source.node, storage, self.newid, false));
            cluster.vm(self.newid)?.half_copied = disk;
            return Err("unexpected status".into());
        }
        self.copy(&mut cluster)
    }

    fn storage_for<'a>(&'a self, drive: &'a str) -> Option<&'a str> {
        self.storage.as_deref().or(storage_of(drive)).filter(|_| has_image(drive))
    }

    /// Everything is inherited, but for the MACs, the uuids, the volumes and `template`.
    fn copy(&self, cluster: &mut Cluster) -> Result<(), String> {
        cluster.vm(self.newid)?.config.clear();
        for (key, value) in self.source.config.iter().filter(|(key, _)| *key != "template" && !is_unused(key)) {
            let value = match self.storage_for(value) {
                Some(storage) if is_drive(key) => {
                    let volume = cluster.allocate(&self.source.node, storage, self.newid, is_cloud_init(value));
                    join(&volume, &options(value))
                }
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
        (clone.node, clone.pool, clone.linked_to) = (self.node.clone(), self.pool.clone(), self.linked_to);
        Ok(())
    }
}
