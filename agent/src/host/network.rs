//! Network interfaces and their addresses.

use std::collections::BTreeMap;
use std::net::IpAddr;

use fleetd_shared::address::is_routable;
use fleetd_shared::limits;
use ipnet::IpNet;
use nix::net::if_::InterfaceFlags;
use nix::sys::socket::SockaddrStorage;

#[derive(Default)]
pub(crate) struct Interface {
    pub is_up: bool,
    pub mac: String,
    /// In the kernel's order, which has the primary address first.
    pub networks: Vec<IpNet>,
}

pub(crate) fn interfaces() -> BTreeMap<String, Interface> {
    let ip = |address: SockaddrStorage| -> Option<IpAddr> {
        address.as_sockaddr_in().map(|v4| v4.ip().into()).or_else(|| Some(address.as_sockaddr_in6()?.ip().into()))
    };
    let mut interfaces: BTreeMap<String, Interface> = BTreeMap::new();
    for entry in nix::ifaddrs::getifaddrs().into_iter().flatten() {
        let interface = interfaces.entry(entry.interface_name).or_default();
        interface.is_up = entry.flags.contains(InterfaceFlags::IFF_UP);
        if let Some(mac) = entry.address.and_then(|address| address.as_link_addr()?.addr()) {
            interface.mac = mac.map(|byte| format!("{byte:02x}")).join(":");
        }
        let address = entry.address.and_then(ip).zip(entry.netmask.and_then(ip));
        interface.networks.extend(address.and_then(|(ip, mask)| IpNet::with_netmask(ip, mask).ok()));
    }
    interfaces
}

/// The addresses at which others can count on finding this machine, each with its interface.
pub(crate) fn lasting_addresses() -> Vec<(String, IpAddr)> {
    let fleeting = fleeting(&std::fs::read_to_string("/proc/net/if_inet6").unwrap_or_default());
    let own = interfaces().into_iter().filter(|(name, interface)| interface.is_up && !is_for_containers(name));
    let addresses = own.flat_map(|(name, own)| own.networks.into_iter().map(move |net| (name.clone(), net.addr())));
    addresses.filter(|(_, ip)| is_routable(ip) && !fleeting.contains(ip)).take(limits::ADDRESSES).collect()
}

fn is_for_containers(interface: &str) -> bool {
    const PREFIXES: &[&str] = &["docker", "veth", "cni", "podman", "lxcbr", "lxdbr", "flannel", "cali", "kube-"];
    let is_dockers = |id: &str| id.len() == 12 && id.chars().all(|c| c.is_ascii_hexdigit());
    PREFIXES.iter().any(|prefix| interface.starts_with(prefix)) || interface.strip_prefix("br-").is_some_and(is_dockers)
}

/// IPv6's privacy addresses, and those that have failed or run out, from the kernel's table.
fn fleeting(table: &str) -> Vec<IpAddr> {
    const TEMPORARY_FAILED_OR_DEPRECATED: u32 = 0x01 | 0x08 | 0x20;
    let address = |row: &str| {
        let [address, _, _, _, flags, _] = row.split_whitespace().collect::<Vec<_>>()[..] else { return None };
        let is_fleeting = u32::from_str_radix(flags, 16).ok()? & TEMPORARY_FAILED_OR_DEPRECATED != 0;
        is_fleeting.then_some(IpAddr::V6(u128::from_str_radix(address, 16).ok()?.into()))
    };
    table.lines().filter_map(address).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn containers_bridges_and_privacy_addresses_are_told_apart() {
        let names = ["docker0", "br-0123456789ab", "br-lan", "vmbr0", "eth0"];
        assert_eq!(names.map(is_for_containers), [true, true, false, false, false]);
        let table =
            "20010db8000000000000000000000001 02 40 00 80 eth0\n20010db80000000000000000000000ff 02 40 00 01 eth0";
        assert_eq!(fleeting(table), ["2001:db8::ff".parse::<IpAddr>().unwrap()]);
    }

    #[test]
    fn fuzzing_the_table_of_ipv6_addresses() {
        fleetd_fuzz::texts(&["20010db80000000000000000000000ff 02 40 00 01 eth0"], |table| !fleeting(table).is_empty());
    }
}
