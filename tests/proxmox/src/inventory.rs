//! Lists of what the cluster has, and reads of one VM. What the caller may not audit is silently left out of a list.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::cluster::STATUS_POLL;
use crate::config_file::RAW_LINES;
use crate::http::{Refusal, Request};
use crate::properties::{is_among, is_cdrom, memory_mib, size_of};
use crate::{Cluster, Kind, Vm, containers, nodes, storage};

/// Keys that come back as numbers. Others that look like numbers, such as `memory` and `agent`, come back as text.
const NUMERIC: &str = "acpi balloon ciupgrade cores cpuunits kvm localtime numa onboot protection reboot shares \
    sockets tablet template vcpus";

pub(crate) fn resources(cluster: &Cluster, kind: Option<&str>) -> Value {
    let wants = |wanted: &str| kind.is_none_or(|kind| kind == wanted);
    let mut entries = Vec::new();
    for (node, online) in &cluster.nodes {
        entries.extend(wants("node").then(|| nodes::summary(cluster, node)));
        let storages = cluster.storages.iter().filter(|(id, storage)| {
            wants("storage") && storage.is_on(node) && cluster.may(&format!("/storage/{id}"), "Datastore.Audit")
        });
        entries.extend(storages.map(|(id, storage)| {
            json!({
                "id": format!("storage/{node}/{id}"), "type": "storage", "node": node, "storage": id,
                "content": storage.content, "shared": u8::from(storage.shared), "plugintype": storage.plugin().name(),
                "status": if *online { "available" } else { "unknown" }, "disk": 0, "maxdisk": storage::CAPACITY,
            })
        }));
    }
    let guests = cluster.guests().filter(|(vmid, _)| wants("vm") && cluster.may_audit(*vmid));
    entries.extend(guests.map(|(vmid, guest)| vm_resource(cluster, vmid, guest)));
    entries.into()
}

pub(crate) fn vm_resource(cluster: &Cluster, vmid: u32, vm: &Vm) -> Value {
    let is_polled =
        cluster.nodes.get(&vm.node) == Some(&true) && vm.created.is_none_or(|created| created.elapsed() > STATUS_POLL);
    let mut entry = if is_polled { guest_status(cluster, vmid, vm) } else { unpolled_status(vmid, vm) };
    if is_polled {
        entry["template"] = u8::from(vm.is("template")).into();
        entry["maxcpu"] = entry.as_object_mut().and_then(|fields| fields.remove("cpus")).into();
    }
    let kind = cluster.kind_of(vmid).api_name();
    entry["id"] = format!("{kind}/{vmid}").into();
    entry["type"] = kind.into();
    entry["node"] = vm.node.as_str().into();
    if let Some(pool) = vm.pool.as_deref().filter(|pool| cluster.may(&format!("/pool/{pool}"), "Pool.Audit")) {
        entry["pool"] = pool.into();
    }
    if let Some(state) = cluster.ha_state(vmid) {
        entry["hastate"] = state.into();
    }
    entry
}

fn guest_status(cluster: &Cluster, vmid: u32, guest: &Vm) -> Value {
    match cluster.kind_of(vmid) {
        Kind::Vm => live_status(vmid, guest),
        Kind::Container => containers::status(vmid, guest),
    }
}

pub(crate) fn unpolled_status(vmid: u32, vm: &Vm) -> Value {
    let from_config = ["tags", "lock"].into_iter().filter_map(|key| Some((key, json!(vm.config.get(key)?))));
    from_config.chain([("vmid", vmid.into()), ("status", "unknown".into())]).collect()
}

fn live_status(vmid: u32, vm: &Vm) -> Value {
    let count = |key| vm.config.get(key).and_then(|count| count.parse::<u32>().ok()).unwrap_or(1);
    let disk = vm.drives().find(|(_, drive)| !is_cdrom(drive)).and_then(|(_, drive)| size_of(drive));
    let mut entry = unpolled_status(vmid, vm);
    entry["name"] = vm.config.get("name").cloned().unwrap_or_else(|| format!("VM {vmid}")).into();
    entry["status"] = if vm.running { "running" } else { "stopped" }.into();
    entry["cpus"] = (count("cores") * count("sockets")).into();
    entry["cpu"] = if vm.running { 0.02 } else { 0.0 }.into();
    entry["maxmem"] = (memory_mib(vm.config.get("memory")) << 20).into();
    entry["maxdisk"] = disk.unwrap_or(0).into();
    if vm.is("template") {
        entry["template"] = 1.into();
    }
    entry
}

/// Unlike `/cluster/resources`, this does not lag.
pub(crate) fn vms_on(cluster: &Cluster, node: &str) -> Value {
    let vms = cluster.vms.iter().filter(|(vmid, vm)| vm.node == node && cluster.may_audit(**vmid));
    vms.map(|(vmid, vm)| live_status(*vmid, vm)).collect()
}

pub(crate) fn next_id(cluster: &Cluster, request: &Request) -> Result<Value, Refusal> {
    match request.number("vmid").ok() {
        Some(vmid) if cluster.holder_of(vmid).is_some() => {
            Err(Refusal::parameter("vmid", format!("VM {vmid} already exists")))
        }
        asked => Ok(asked
            .or_else(|| (100..u32::MAX).find(|vmid| cluster.holder_of(*vmid).is_none()))
            .map(|vmid| vmid.to_string())
            .into()),
    }
}

pub(crate) fn current_status(cluster: &Cluster, vmid: u32, vm: &Vm) -> Value {
    let mut status = guest_status(cluster, vmid, vm);
    if cluster.kind_of(vmid) == Kind::Vm {
        status["qmpstatus"] = status["status"].clone();
    }
    status["ha"] = ha_status(cluster, vmid);
    status
}

fn ha_status(cluster: &Cluster, vmid: u32) -> Value {
    match cluster.ha.manages(vmid) {
        true => json!({"managed": 1, "state": cluster.ha_state(vmid)}),
        false => json!({"managed": 0}),
    }
}

pub(crate) fn shown(kind: Kind, key: &str, value: &str) -> Value {
    if kind == Kind::Container {
        return containers::shown(key, value);
    }
    match value.parse::<u64>() {
        _ if key == "cipassword" => "**********".into(),
        Ok(number) if is_among(NUMERIC, key) => number.into(),
        _ => value.into(),
    }
}

/// Pending changes show as if they were applied, unless `current` is asked for.
pub(crate) fn config(kind: Kind, vm: &Vm, current: bool) -> Value {
    let kept = vm.config.iter().filter(|(key, _)| current || !vm.pending_deletes.contains_key(*key));
    let entries = kept.chain(vm.pending.iter().filter(|_| !current));
    let mut config: Value = entries.map(|(key, value)| (key, shown(kind, key, value))).collect();
    config["digest"] = vm.digest().into();
    config
}

/// A container's raw lines are left out.
pub(crate) fn pending(kind: Kind, vm: &Vm) -> Value {
    let keys: BTreeSet<&String> = vm.config.keys().chain(vm.pending.keys()).filter(|key| *key != RAW_LINES).collect();
    let entry = |key: &String| {
        [("value", vm.config.get(key)), ("pending", vm.pending.get(key))]
            .into_iter()
            .filter_map(|(field, value)| Some((field, shown(kind, key, value?))))
            .chain(vm.pending_deletes.get(key).map(|force| ("delete", json!(1 + u8::from(*force)))))
            .chain([("key", json!(key))])
            .collect::<Value>()
    };
    keys.into_iter().map(entry).chain([json!({"key": "digest", "value": vm.digest()})]).collect()
}

pub(crate) fn firewall_rules(vm: &Vm) -> Value {
    let rules = vm.firewall_rules.iter().enumerate().map(|(position, rule)| {
        let mut entry = json!(rule);
        entry["pos"] = position.into();
        entry
    });
    rules.collect()
}
