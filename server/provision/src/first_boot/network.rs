//! Cloud-init's network-config, version 1.

use std::net::IpAddr;

use fleetd_shared::yaml::{self, Node};
use serde_json::{Value, json};

use crate::vm::{Addressing, Nic, Vm};

pub(super) fn config(vm: &Vm) -> Option<String> {
    let device = |(number, nic): (usize, &Nic)| {
        let mut subnets = vec![subnet(nic.addressing, nic.gateway, "dhcp4")];
        subnets.extend(nic.addressing6.map(|addressing| subnet(addressing, nic.gateway6, "dhcp6")));
        if !nic.dns.is_empty() {
            subnets[0]["dns_nameservers"] = json!(nic.dns);
            subnets[0]["dns_search"] = json!(Vec::from_iter(&nic.search_domain));
        }
        json!({"type": "physical", "name": format!("eth{number}"), "mac_address": vm.mac(number), "subnets": subnets})
    };
    let devices: Vec<Value> = vm.spec.nics.iter().enumerate().map(device).collect();
    (!devices.is_empty()).then(|| yaml::emit(&Node::from_json(&json!({"version": 1, "config": devices}))))
}

fn subnet(addressing: Addressing, gateway: Option<IpAddr>, dhcp: &str) -> Value {
    let Addressing::Static(address) = addressing else {
        return json!({"type": if addressing == Addressing::Auto { "ipv6_slaac" } else { dhcp }});
    };
    let mut subnet = json!({"type": if address.addr().is_ipv4() { "static" } else { "static6" }, "address": address});
    if let Some(gateway) = gateway {
        subnet["gateway"] = json!(gateway);
    }
    subnet
}
