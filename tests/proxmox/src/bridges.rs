//! What a NIC can be plugged into: the nodes' bridges, and vnets that have been applied.

use serde_json::{Value, json};

use crate::Cluster;
use crate::http::{Refusal, Request};
use crate::properties::property;

impl Cluster {
    pub(crate) fn check_bridge(&self, nic: &str) -> Result<(), String> {
        let is_missing = |bridge: &&str| !self.bridges.contains(*bridge) && self.networks.zone_of(bridge).is_none();
        let missing = property(nic, "bridge").filter(is_missing);
        missing.map_or(Ok(()), |bridge| Err(format!("bridge '{bridge}' does not exist")))
    }

    pub(crate) fn require_bridge(&self, nic: &str) -> Result<(), Refusal> {
        let Some(bridge) = property(nic, "bridge") else { return Ok(()) };
        let zone = self.networks.zone_of(bridge).unwrap_or("localnetwork");
        self.require(&format!("/sdn/zones/{zone}/{bridge}"), "SDN.Use")
    }
}

/// Vnets are left out unless they are asked for, and so are bridges that the caller has no rights on.
pub(crate) fn list(cluster: &Cluster, request: &Request) -> Value {
    let bridges = cluster.bridges.iter().map(|name| {
        let mut bridge = json!({"iface": name, "type": "bridge", "active": 1, "autostart": 1, "method": "manual"});
        if name == "br0" {
            let addressing = [("address", "192.0.2.2"), ("netmask", "24"), ("cidr", "192.0.2.2/24")];
            for (key, value) in addressing.into_iter().chain([("gateway", "192.0.2.1"), ("method", "static")]) {
                bridge[key] = value.into();
            }
        }
        bridge
    });
    let vnets = cluster.networks.applied_vnets().map(|(name, _)| json!({"iface": name, "type": "vnet", "active": 1}));
    let is_visible = ["SDN.Use", "SDN.Audit", "SDN.Allocate"].iter().any(|privilege| cluster.may(privilege));
    let is_wanted = |entry: &Value| match request.get("type") {
        Some("any_bridge" | "include_sdn") => true,
        None | Some("bridge" | "any_local_bridge") => entry["type"] == "bridge",
        Some(_) => false,
    };
    let port = json!({"iface": "eno1", "type": "eth", "active": 1, "method": "manual"});
    let port = matches!(request.get("type"), None | Some("eth" | "include_sdn")).then_some(port);
    port.into_iter().chain(bridges.chain(vnets).filter(|entry| is_visible && is_wanted(entry))).collect()
}
