//! What the nodes say about themselves.

use serde_json::{Value, json};

use crate::http::Refusal;
use crate::properties::{is_among, main_value};
use crate::{Cluster, Version, Vm};

pub(crate) const CPUS: u32 = 16;
/// A processor that can run `x86-64-v2-AES` and nothing newer.
pub const V2_CPU_FLAGS: &str =
    "fpu cx8 cmov mmx fxsr sse sse2 syscall lm pni ssse3 cx16 sse4_1 sse4_2 popcnt aes lahf_lm";
/// One that can run `x86-64-v3` too.
pub const V3_CPU_FLAGS: &str = "fpu cx8 cmov mmx fxsr sse sse2 syscall lm pni ssse3 cx16 sse4_1 sse4_2 popcnt aes lahf_lm \
    fma movbe xsave avx f16c abm bmi1 avx2 bmi2";

fn cpu_flags(cluster: &Cluster, node: &str) -> &'static str {
    cluster.cpu_flags.get(node).copied().unwrap_or(V3_CPU_FLAGS)
}

/// The cause is only in the task's log.
pub(crate) fn check_cpu(cluster: &Cluster, vm: &Vm) -> Result<(), String> {
    let needed = match vm.config.get("cpu").and_then(|cpu| main_value(cpu, "cputype")) {
        Some("x86-64-v3") => "avx2",
        Some("x86-64-v4") => "avx512f",
        _ => return Ok(()),
    };
    if is_among(cpu_flags(cluster, &vm.node), needed) {
        return Ok(());
    }
    Err("kvm: Host doesn't support requested features\nstart failed: QEMU exited with code 1".into())
}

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
    if is_online && cluster.may(&format!("/nodes/{node}"), "Sys.Audit") {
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
        "cpu": 0, "cpuinfo": {"cpus": CPUS, "cores": CPUS, "sockets": 1, "flags": cpu_flags(cluster, node)},
        "uptime": 3600,
        "pveversion": format!("pve-manager/{}.1/0123456789abcdef", release(cluster)),
    }))
}

/// A lone node is no cluster, and has no entry for one.
pub(crate) fn membership(cluster: &Cluster) -> Result<Value, Refusal> {
    cluster.require("/", "Sys.Audit")?;
    let count = cluster.nodes.len();
    let whole = json!({"id": "cluster", "type": "cluster", "name": "stand-in", "nodes": count, "quorate": u8::from(cluster.is_quorate()), "version": 1});
    let members = cluster.nodes.iter().zip(1..).map(|((name, online), number)| {
        let address = cluster.node_addresses.get(name).map_or("127.0.0.1", String::as_str);
        json!({
            "id": format!("node/{name}"), "type": "node", "name": name, "nodeid": number, "ip": address,
            "level": "", "local": u8::from(number == 1), "online": u8::from(*online),
        })
    });
    Ok((count > 1).then_some(whole).into_iter().chain(members).collect())
}
