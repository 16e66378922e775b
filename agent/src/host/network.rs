//! Network interfaces and their addresses.

use std::collections::BTreeMap;
use std::net::IpAddr;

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
