//! `network.*` and `dnsutil.*`.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, ToSocketAddrs};

use anyhow::{Context, Result};
use fleetd_shared::address::is_private;
use fleetd_shared::text::glob_matches;
use ipnet::IpNet;
use serde_json::{Value, json};

use super::Functions;
use crate::arguments::Arguments;
use crate::host::network::{Interface, interfaces};

pub(super) const FUNCTIONS: Functions = &[
    ("dnsutil.A", |_, arguments| resolve(arguments, IpAddr::is_ipv4)),
    ("dnsutil.AAAA", |_, arguments| resolve(arguments, IpAddr::is_ipv6)),
    ("network.default_route", |_, arguments| Ok(default_routes(arguments.text("family").as_deref()))),
    ("network.get_hostname", |_, _| Ok(nix::unistd::gethostname()?.to_string_lossy().into())),
    ("network.hw_addr", |_, arguments| Ok(named(arguments)?["hwaddr"].take())),
    ("network.in_subnet", |_, arguments| in_subnet(arguments)),
    ("network.interface", |_, arguments| Ok(named(arguments)?.get("inet").cloned().unwrap_or("".into()))),
    ("network.interface_ip", |_, arguments| {
        Ok(named(arguments)?["inet"][0]["address"].as_str().unwrap_or_default().into())
    }),
    ("network.interfaces", |_, _| {
        Ok(interfaces().iter().map(|(name, interface)| (name, describe(name, interface))).collect())
    }),
    ("network.ip_addrs", |_, arguments| addresses(arguments, IpAddr::is_ipv4)),
    ("network.ip_addrs6", |_, arguments| addresses(arguments, IpAddr::is_ipv6)),
    ("network.ipaddrs", |_, arguments| addresses(arguments, IpAddr::is_ipv4)),
    ("network.subnets", |_, arguments| Ok(subnets(arguments))),
];

fn resolve(arguments: &Arguments<'_>, is_wanted: fn(&IpAddr) -> bool) -> Result<Value> {
    let host = arguments.required("host")?;
    let found = (host.as_str(), 0).to_socket_addrs().into_iter().flatten().map(|address| address.ip());
    Ok(json!(found.filter(is_wanted).collect::<BTreeSet<_>>()))
}

fn describe(name: &str, interface: &Interface) -> Value {
    let mut described = json!({"up": interface.is_up, "hwaddr": interface.mac});
    let address = |network: &IpNet| match network {
        IpNet::V4(network) => json!({
            "address": network.addr(), "netmask": network.netmask(),
            "broadcast": Some(network.broadcast()).filter(|_| !network.addr().is_loopback()), "label": name,
        }),
        IpNet::V6(network) => {
            let ip = network.addr();
            let scope = if ip.is_loopback() {
                "host"
            } else if ip.is_unicast_link_local() {
                "link"
            } else {
                "global"
            };
            json!({"address": ip, "prefixlen": network.prefix_len().to_string(), "scope": scope})
        }
    };
    for (key, is_v4) in [("inet", true), ("inet6", false)] {
        let listed: Vec<Value> =
            interface.networks.iter().filter(|net| net.addr().is_ipv4() == is_v4).map(address).collect();
        if !listed.is_empty() {
            described[key] = listed.into();
        }
    }
    described
}

fn named(arguments: &Arguments<'_>) -> Result<Value> {
    let (name, all) = (arguments.required("iface")?, interfaces());
    let known = || all.keys().cloned().collect::<Vec<_>>().join(", ");
    all.get(&name)
        .map(|found| describe(&name, found))
        .with_context(|| format!("there is no interface {name}, only {}", known()))
}

/// Those of the interfaces that an argument names, or of all.
fn networks(arguments: &Arguments<'_>, argument: &str) -> impl Iterator<Item = IpNet> {
    let wanted = arguments.texts(argument).join(",");
    let is_wanted =
        move |name: &str| wanted.is_empty() || wanted.split(',').any(|pattern| glob_matches(pattern.trim(), name));
    interfaces().into_iter().filter(move |(name, _)| is_wanted(name)).flat_map(|(_, interface)| interface.networks)
}

fn subnet(arguments: &Arguments<'_>) -> Result<Option<IpNet>> {
    arguments.text("cidr").map(|cidr| cidr.parse()).transpose().context("`cidr` must be like 192.0.2.0/24")
}

fn addresses(arguments: &Arguments<'_>, is_wanted: fn(&IpAddr) -> bool) -> Result<Value> {
    let (subnet, kind) = (subnet(arguments)?, arguments.text("type"));
    let all = networks(arguments, "interface").map(|network| network.addr()).filter(is_wanted);
    let kept = all.filter(|ip| {
        (arguments.flag("include_loopback", false) || !ip.is_loopback())
            && subnet.is_none_or(|subnet| subnet.contains(ip))
            && kind.as_ref().is_none_or(|kind| is_private(*ip) == (kind == "private"))
    });
    Ok(json!(kept.collect::<BTreeSet<_>>()))
}

fn in_subnet(arguments: &Arguments<'_>) -> Result<Value> {
    Ok((addresses(arguments, |_| true)? != json!([])).into())
}

fn subnets(arguments: &Arguments<'_>) -> Value {
    let own =
        networks(arguments, "interfaces").filter(|network| network.addr().is_ipv4() && !network.addr().is_loopback());
    json!(own.map(|network| network.trunc()).collect::<BTreeSet<_>>())
}

fn default_routes(family: Option<&str>) -> Value {
    let table = |name: &str| std::fs::read_to_string(format!("/proc/net/{name}")).unwrap_or_default();
    default_routes_in(&(table("route") + &table("ipv6_route")), family)
}

fn default_routes_in(tables: &str, family: Option<&str>) -> Value {
    let route = |line: &str| {
        let (kind, destination, gateway, netmask, interface) = match line.split_whitespace().collect::<Vec<_>>()[..] {
            [interface, "00000000", gateway, _, _, _, _, "00000000", _, _, _] => {
                let gateway = Ipv4Addr::from(u32::from_str_radix(gateway, 16).ok()?.to_ne_bytes());
                ("inet", "0.0.0.0", IpAddr::from(gateway), "0.0.0.0", interface)
            }
            [_, "00", _, _, gateway, _, _, _, _, interface] if interface != "lo" => {
                ("inet6", "::/0", Ipv6Addr::from(u128::from_str_radix(gateway, 16).ok()?).into(), "", interface)
            }
            _ => return None,
        };
        family.is_none_or(|family| family == kind).then(|| {
            json!({
                "addr_family": kind, "destination": destination, "gateway": gateway, "netmask": netmask, "flags": "UG",
                "interface": interface,
            })
        })
    };
    tables.lines().filter_map(route).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn fuzzing_the_tables_of_routes() {
        let samples = [
            "eth0 00000000 010200C0 0003 0 0 0 00000000 0 0 0",
            "0 00 0 00 fe800000000000000000000000000001 4 1 0 3 eth0",
        ];
        fleetd_fuzz::texts(&samples, |tables| super::default_routes_in(tables, None)[0]["interface"] == "eth0");
    }
}
