//! What a NIC can be plugged into: the nodes' bridges, and vnets that have been applied.

use serde_json::{Value, json};

use crate::Cluster;
use crate::http::{Refusal, Request};
use crate::properties::property;

impl Cluster {
    /// For plugging a NIC in.
    pub(crate) fn check_nic(&self, key: &str, nic: &str) -> Result<(), String> {
        let is_missing = |bridge: &&str| !self.bridges.contains(*bridge) && self.networks.zone_of(bridge).is_none();
        if let Some(bridge) = property(nic, "bridge").filter(is_missing) {
            return Err(format!("bridge '{bridge}' does not exist"));
        }
        // Other models ignore it, and 1 stands for the bridge's own.
        match property(nic, "mtu").filter(|_| nic.starts_with("virtio=")).and_then(|mtu| mtu.parse::<u32>().ok()) {
            Some(mtu @ 2..576) => Err(format!("netdev {key}: MTU '{mtu}' is smaller than the IP minimum MTU '576'")),
            Some(mtu) if mtu > self.bridge_mtu => {
                Err(format!("netdev {key}: MTU '{mtu}' is bigger than the bridge MTU '{}'", self.bridge_mtu))
            }
            _ => Ok(()),
        }
    }

    fn bridge_path(&self, bridge: &str) -> String {
        format!("/sdn/zones/{}/{bridge}", self.networks.zone_of(bridge).unwrap_or("localnetwork"))
    }

    /// A NIC with a VLAN tag is checked on that tag's own path.
    pub(crate) fn require_bridge(&self, nic: &str) -> Result<(), Refusal> {
        let Some(bridge) = property(nic, "bridge") else { return Ok(()) };
        let tag = property(nic, "tag").map(|tag| format!("/{tag}")).unwrap_or_default();
        self.require(&format!("{}{tag}", self.bridge_path(bridge)), "SDN.Use")
    }
}

/// What the list of a node's network has beside `data`, if that is what the request's path asks for.
pub(crate) fn staged_changes(cluster: &Cluster, path: &str) -> Option<String> {
    cluster.staged_interfaces.get(path.strip_prefix("/api2/json/nodes/")?.strip_suffix("/network")?).cloned()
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
    let is_visible = |entry: &Value| {
        cluster.may_any(&cluster.bridge_path(entry["iface"].as_str().unwrap_or_default()), &["SDN.Use", "SDN.Audit"])
    };
    let is_wanted = |entry: &Value| match request.get("type") {
        Some("any_bridge" | "include_sdn") => true,
        None | Some("bridge" | "any_local_bridge") => entry["type"] == "bridge",
        Some(_) => false,
    };
    let port = json!({"iface": "eno1", "type": "eth", "active": 1, "method": "manual"});
    let port = matches!(request.get("type"), None | Some("eth" | "include_sdn")).then_some(port);
    port.into_iter().chain(bridges.chain(vnets).filter(|entry| is_visible(entry) && is_wanted(entry))).collect()
}
