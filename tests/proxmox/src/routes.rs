//! Which path does what, and the answers to reads.

use std::sync::Arc;

use serde_json::{Value, json};

use crate::cluster::STATUS_POLL;
use crate::http::{Refusal, Request};
use crate::{Cluster, Shared, Version, lifecycle, settings};

/// Keys that come back as numbers. Others that look like numbers, such as `memory` and `agent`, come back as text.
const NUMERIC: &[&str] = &["cores", "sockets", "balloon", "onboot", "protection", "template"];

pub(crate) fn dispatch(shared: &Arc<Shared>, request: &Request) -> Result<Value, Refusal> {
    let segments: Vec<&str> = request.path.split('/').filter(|segment| !segment.is_empty()).collect();
    let mut cluster = shared.cluster();
    if let ["nodes", node, ..] = segments[..] {
        match cluster.nodes.get(node) {
            Some(true) => {}
            Some(false) => return Err(Refusal::new(595, "No route to host")),
            None => return Err(format!("hostname lookup '{node}' failed - failed to get address info").into()),
        }
    }
    match (request.method.as_str(), &segments[..]) {
        ("GET", ["version"]) => {
            Ok(json!({"version": if cluster.version == Version::Pve8 { "8.2.4" } else { "9.1.1" }}))
        }
        ("GET", ["access", "permissions"]) if cluster.token.privileges.is_empty() => Ok(json!({})),
        // The value says only whether the privilege propagates.
        ("GET", ["access", "permissions"]) => {
            Ok(json!({"/": cluster.token.privileges.iter().map(|name| (name, 0)).collect::<Value>()}))
        }
        ("GET", ["cluster", "resources"]) => Ok(resources(&cluster, request.get("type"))),
        ("GET", ["cluster", "nextid"]) => next_id(&cluster, request),
        ("GET", ["cluster", "status"]) => {
            cluster.require("/", "Sys.Audit")?;
            Ok(cluster.nodes.iter().map(|(name, online)| json!({"type": "node", "name": name, "ip": "127.0.0.1", "online": u8::from(*online)})).collect())
        }
        ("GET", ["storage", id]) => {
            cluster.require(&format!("/storage/{id}"), "Datastore.Allocate")?;
            let storage = cluster.storages.get(*id).ok_or_else(|| format!("storage '{id}' does not exist"))?;
            Ok(json!({"storage": id, "content": storage.content, "path": storage.path}))
        }
        ("GET", ["nodes", _, "tasks"]) => {
            let is_active = request.get("source") == Some("active");
            let is_of_type =
                |upid: &str| request.get("typefilter").is_none_or(|kind| upid.split(':').nth(5) == Some(kind));
            let tasks = cluster.tasks.iter().filter(|(upid, exit)| exit.is_none() == is_active && is_of_type(upid));
            Ok(tasks.map(|(upid, _)| json!({"upid": upid})).collect())
        }
        ("GET", ["nodes", node, "tasks", upid, "status"]) => {
            match cluster.tasks.get(*upid).filter(|_| upid.split(':').nth(1) == Some(node)) {
                Some(Some(exit)) => Ok(json!({"upid": upid, "status": "stopped", "exitstatus": exit})),
                Some(None) => Ok(json!({"upid": upid, "status": "running"})),
                None => Err(Refusal::parameter("upid", "no such task")),
            }
        }
        (method, ["nodes", node, "qemu", vmid, rest @ ..]) => {
            let vmid = vmid.parse().map_err(|_| Refusal::parameter("vmid", "type check ('integer') failed"))?;
            if method == "GET" {
                cluster.require(&format!("/vms/{vmid}"), "VM.Audit")?;
                return read_vm(&mut cluster, request, node, vmid, rest);
            }
            drop(cluster);
            let target = lifecycle::Target { shared, request, node, vmid };
            match (method, rest) {
                ("POST", ["clone"]) => target.clone_vm(),
                ("POST" | "PUT", ["config"]) => settings::update(&target),
                ("PUT", ["resize"]) => settings::resize(&target),
                ("POST", ["status", action @ ("start" | "stop" | "shutdown" | "reboot")]) => target.power(action),
                ("DELETE", []) => target.destroy(),
                _ => Err(not_implemented(request)),
            }
        }
        _ => Err(not_implemented(request)),
    }
}

fn not_implemented(request: &Request) -> Refusal {
    Refusal::new(501, format!("Method '{} {}' not implemented", request.method, request.path))
}

/// What the token may not audit is silently left out.
fn resources(cluster: &Cluster, kind: Option<&str>) -> Value {
    let wants = |wanted: &str, privilege: &str| {
        kind.is_none_or(|kind| kind == wanted) && (privilege.is_empty() || cluster.may(privilege))
    };
    let mut entries = Vec::new();
    for (node, online) in &cluster.nodes {
        if wants("node", "") {
            entries.push(json!({"id": format!("node/{node}"), "type": "node", "node": node, "status": if *online { "online" } else { "offline" }}));
        }
        entries.extend(cluster.storages.iter().filter(|_| wants("storage", "Datastore.Audit")).map(|(id, storage)| {
            json!({"id": format!("storage/{node}/{id}"), "type": "storage", "node": node, "storage": id, "content": storage.content, "shared": u8::from(storage.shared)})
        }));
    }
    for (vmid, vm) in cluster.vms.iter().filter(|_| wants("vm", "VM.Audit")) {
        let mut entry =
            json!({"id": format!("qemu/{vmid}"), "type": "qemu", "vmid": vmid, "node": vm.node, "status": "unknown"});
        for (key, value) in vm.config.iter().filter(|(key, _)| *key == "tags" || *key == "lock") {
            entry[key] = value.as_str().into();
        }
        if cluster.nodes[&vm.node] && vm.created.is_none_or(|created| created.elapsed() > STATUS_POLL) {
            entry["name"] = vm.config.get("name").cloned().unwrap_or_else(|| format!("VM {vmid}")).into();
            entry["template"] = u8::from(vm.is("template")).into();
            entry["status"] = if vm.running { "running" } else { "stopped" }.into();
        }
        entries.push(entry);
    }
    entries.into()
}

fn next_id(cluster: &Cluster, request: &Request) -> Result<Value, Refusal> {
    match request.get("vmid").and_then(|vmid| vmid.parse::<u32>().ok()) {
        Some(vmid) if cluster.vms.contains_key(&vmid) => {
            Err(Refusal::parameter("vmid", format!("VM {vmid} already exists")))
        }
        asked => Ok(asked
            .or_else(|| (100..u32::MAX).find(|vmid| !cluster.vms.contains_key(vmid)))
            .map(|vmid| vmid.to_string())
            .into()),
    }
}

fn read_vm(cluster: &mut Cluster, request: &Request, node: &str, vmid: u32, rest: &[&str]) -> Result<Value, Refusal> {
    let vm = cluster.vm_on(node, vmid)?;
    let typed = |key: &str, value: &str| {
        value.parse::<u64>().ok().filter(|_| NUMERIC.contains(&key)).map_or(json!(value), Value::from)
    };
    match rest {
        ["config"] => {
            // Pending values show as if they were applied, unless `current` is asked for.
            let pending = vm.pending.iter().filter(|_| request.get("current") != Some("1"));
            let mut config: Value =
                vm.config.iter().chain(pending).map(|(key, value)| (key, typed(key, value))).collect();
            config["digest"] = vm.digest().into();
            Ok(config)
        }
        ["pending"] => {
            let keys: std::collections::BTreeSet<&String> = vm.config.keys().chain(vm.pending.keys()).collect();
            let entry = |key: &String| {
                let values = [("value", vm.config.get(key)), ("pending", vm.pending.get(key))];
                values
                    .into_iter()
                    .filter_map(|(field, value)| Some((field, typed(key, value?))))
                    .chain([("key", json!(key))])
                    .collect::<Value>()
            };
            Ok(keys.into_iter().map(entry).collect())
        }
        ["status", "current"] => {
            Ok(json!({"vmid": vmid, "status": if vm.running { "running" } else { "stopped" }, "ha": {"managed": 0}}))
        }
        _ => Err(not_implemented(request)),
    }
}
