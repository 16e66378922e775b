//! Replication jobs. Only a test makes them.

use serde_json::{Value, json};

use crate::properties::{Values, is_cdrom, property, storage_of};
use crate::vm::drives_of;
use crate::{Cluster, Plugin};

impl Cluster {
    pub(crate) fn replicates(&self, vmid: u32) -> bool {
        self.replication.iter().any(|(guest, _)| *guest == vmid)
    }
}

/// Those whose VM is on `node`, or all.
pub(crate) fn list(cluster: &Cluster, node: Option<&str>) -> Value {
    let is_wanted = |vmid: &u32| {
        cluster.may_audit(*vmid) && node.is_none_or(|node| cluster.guest(*vmid).is_some_and(|vm| vm.node == node))
    };
    let jobs = cluster.replication.iter().filter(|(vmid, _)| is_wanted(vmid)).map(|(vmid, target)| {
        let number = cluster.replication.iter().filter(|(guest, other)| guest == vmid && other < target).count();
        json!({"id": format!("{vmid}-{number}"), "guest": vmid, "jobnum": number, "target": target, "type": "local"})
    });
    jobs.collect()
}

pub(crate) fn check_new_drives(cluster: &Cluster, vmid: u32, values: &Values) -> Result<(), String> {
    let replicated =
        drives_of(values).filter(|(_, drive)| !is_cdrom(drive) && property(drive, "replicate") != Some("0"));
    let mut storages = replicated.filter_map(|(_, drive)| cluster.storages.get(storage_of(drive)?));
    if cluster.replicates(vmid) && storages.any(|storage| !storage.shared && storage.plugin() != Plugin::Zfs) {
        return Err("cannot add non-replicatable volume to a replicated VM".into());
    }
    Ok(())
}
