//! What the nodes say about themselves.

use serde_json::{Value, json};

use crate::http::Refusal;
use crate::{Cluster, Version};

const CPUS: u32 = 16;

fn memory(cluster: &Cluster, node: &str) -> (u64, u64) {
    cluster.memory.get(node).copied().unwrap_or((8 << 30, 64 << 30))
}

fn release(cluster: &Cluster) -> &'static str {
    if cluster.version == Version::Pve8 { "8.4" } else { "9.1" }
}

pub(crate) fn version(cluster: &Cluster) -> Value {
    json!({"version": format!("{}.1", release(cluster)), "release": release(cluster), "repoid": "0123456789abcdef"})
}

/// The figures are missing for a node that is offline, and for a caller without `Sys.Audit`.
pub(crate) fn summary(cluster: &Cluster, node: &str) -> Value {
    let (is_online, (used, total)) = (cluster.nodes[node], memory(cluster, node));
    let status = if is_online { "online" } else { "offline" };
    let mut entry = json!({"id": format!("node/{node}"), "type": "node", "node": node, "status": status});
    if is_online && cluster.may("Sys.Audit") {
        for (key, figure) in [("mem", used), ("maxmem", total), ("maxcpu", CPUS.into()), ("cpu", 0), ("uptime", 3600)] {
            entry[key] = figure.into();
        }
    }
    entry
}

pub(crate) fn status(cluster: &Cluster, node: &str) -> Result<Value, Refusal> {
    cluster.require(&format!("/nodes/{node}"), "Sys.Audit")?;
    let (used, total) = memory(cluster, node);
    Ok(json!({
        "memory": {"used": used, "total": total, "free": total.saturating_sub(used)},
        "cpu": 0, "cpuinfo": {"cpus": CPUS, "cores": CPUS, "sockets": 1}, "uptime": 3600,
        "pveversion": format!("pve-manager/{}.1/0123456789abcdef", release(cluster)),
    }))
}

/// A lone node is no cluster, and has no entry for one.
pub(crate) fn membership(cluster: &Cluster) -> Result<Value, Refusal> {
    cluster.require("/", "Sys.Audit")?;
    let count = cluster.nodes.len();
    let whole =
        json!({"id": "cluster", "type": "cluster", "name": "stand-in", "nodes": count, "quorate": 1, "version": 1});
    let members = cluster.nodes.iter().zip(1..).map(|((name, online), number)| {
        json!({
            "id": format!("node/{name}"), "type": "node", "name": name, "nodeid": number, "ip": "127.0.0.1",
            "level": "", "local": u8::from(number == 1), "online": u8::from(*online),
        })
    });
    Ok((count > 1).then_some(whole).into_iter().chain(members).collect())
}
