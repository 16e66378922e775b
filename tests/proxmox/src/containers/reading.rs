//! What a container says about itself.

use serde_json::{Value, json};

use crate::config_file::{RAW_LINES, raw_pairs};
use crate::http::Refusal;
use crate::properties::{is_among, property, size_of};
use crate::routes::Target;
use crate::{Cluster, Vm, inventory, nodes};

/// Unlike a VM's, a container's `memory` is among the keys that come back as numbers.
const NUMERIC: &str = "console cores cpuunits debug memory onboot protection swap template tty unprivileged";

pub(crate) fn shown(key: &str, value: &str) -> Value {
    match value.parse::<u64>() {
        _ if key == RAW_LINES => raw_pairs(value).map(|(key, value)| json!([key, value])).collect(),
        Ok(number) if is_among(NUMERIC, key) => number.into(),
        _ => value.into(),
    }
}

pub(crate) fn status(vmid: u32, container: &Vm) -> Value {
    let number = |key| container.config.get(key).and_then(|number| number.parse::<u64>().ok());
    let mut entry = inventory::unpolled_status(vmid, container);
    entry["type"] = "lxc".into();
    entry["name"] = container.config.get("hostname").cloned().unwrap_or_else(|| format!("CT{vmid}")).into();
    entry["status"] = if container.running { "running" } else { "stopped" }.into();
    entry["cpus"] = number("cores").unwrap_or(nodes::CPUS.into()).into();
    entry["cpu"] = if container.running { 0.02 } else { 0.0 }.into();
    entry["maxmem"] = (number("memory").unwrap_or(512) << 20).into();
    entry["maxswap"] = (number("swap").unwrap_or(0) << 20).into();
    entry["maxdisk"] = container.config.get("rootfs").and_then(|root| size_of(root)).unwrap_or(4 << 30).into();
    if container.is("template") {
        entry["template"] = 1.into();
    }
    entry
}

pub(crate) fn on(cluster: &Cluster, node: &str) -> Value {
    let containers = cluster.containers.iter().filter(|(vmid, it)| it.node == node && cluster.may_audit(**vmid));
    containers.map(|(vmid, container)| status(*vmid, container)).collect()
}

/// Null for a container that does not run there. Without `Cluster::guest_interfaces`, it has its static addresses.
pub(super) fn interfaces(target: &Target<'_>) -> Result<Value, Refusal> {
    let mut cluster = target.shared.cluster();
    cluster.require(&format!("/vms/{}", target.vmid), "VM.Audit")?;
    let given = cluster.guest_interfaces.get(&target.vmid).cloned();
    let Some(container) = cluster.guest_on(target.kind, target.node, target.vmid).ok().filter(|it| it.running) else {
        return Ok(Value::Null);
    };
    let loopback = ("lo".into(), "00:00:00:00:00:00".into(), vec!["127.0.0.1/8".into(), "::1/128".into()]);
    let configured = container.nics().map(|(_, nic)| {
        let text = |name| property(nic, name).unwrap_or_default().to_owned();
        (text("name"), text("hwaddr"), ["ip", "ip6"].map(text).into_iter().filter(|ip| ip.contains('/')).collect())
    });
    let all = given.unwrap_or_else(|| [loopback].into_iter().chain(configured).collect());
    Ok(all.iter().map(|(name, mac, addresses)| interface(name, &mac.to_lowercase(), addresses)).collect())
}

/// `inet` and `inet6` hold only the last address of their family.
fn interface(name: &str, mac: &str, addresses: &[String]) -> Value {
    let mut entry = json!({"name": name, "hwaddr": mac, "hardware-address": mac});
    let mut listed = Vec::new();
    for address in addresses {
        let (family, usual) = if address.contains(':') { ("inet6", "64") } else { ("inet", "24") };
        let (ip, prefix) = address.split_once('/').unwrap_or((address, usual));
        entry[family] = format!("{ip}/{prefix}").into();
        listed.push(json!({"ip-address": ip, "ip-address-type": family, "prefix": prefix}));
    }
    entry["ip-addresses"] = listed.into();
    entry
}
