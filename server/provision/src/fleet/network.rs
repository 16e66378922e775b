//! `networks:`, and the address that a VM gets on one.

use std::collections::BTreeMap;
use std::net::IpAddr;

use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::yaml::Node;
use ipnet::IpNet;

use super::site::{Site, proxmox_name};
use crate::vm::{Addressing, Nic};

pub(super) struct Network {
    pub site: Option<String>,
    cidr: Option<IpNet>,
    /// For a VM that names no address.
    nic: Nic,
}

impl Network {
    pub fn read(node: &Node, sites: &BTreeMap<String, Site>) -> Result<Self, Diagnostic> {
        let fields = node.fields(&["site", "bridge", "vlan", "cidr", "gateway", "dns", "pool"])?;
        let cidr: Option<IpNet> = fields.optional("cidr", |cidr| cidr.parse_as("a network", "192.0.2.0/24"))?;
        let address = |node: &Node| node.parse_as::<IpAddr>("an IP address", "192.0.2.1");
        let pool = fields
            .optional("pool", |pool| fields.required("cidr").and_then(|_| pool.read(|text| pool_of(text, cidr))))?;
        let vlan = |text: &str| {
            text.parse()
                .ok()
                .filter(|vlan| (1..=4094).contains(vlan))
                .ok_or("this is not a VLAN; use a number from 1 to 4094")
        };
        let nic = Nic {
            bridge: fields.required("bridge")?.read(proxmox_name)?,
            vlan: fields.optional("vlan", |node| node.read(vlan))?,
            addressing: pool.unwrap_or(Addressing::Dhcp),
            gateway: fields.optional("gateway", address)?,
            dns: fields.list("dns", address)?,
            search_domain: None,
        };
        // With a mistake in a site, `sites` lacks it, and that mistake is the one to report.
        let site = fields.optional("site", |site| {
            if sites.is_empty() { site.string() } else { super::find(sites, "sites", site).and_then(|_| site.string()) }
        })?;
        Ok(Self { site, cidr, nic })
    }

    /// `ip` is `dhcp`, an address, or an address with its prefix length.
    pub fn nic(&self, ip: Option<&Node>, domain: Option<&str>) -> Result<Nic, Diagnostic> {
        let addressing = ip.map(|ip| ip.read(|text| self.addressing(text))).transpose()?.unwrap_or(self.nic.addressing);
        Ok(Nic { addressing, search_domain: domain.map(String::from), ..self.nic.clone() })
    }

    fn addressing(&self, text: &str) -> Result<Addressing, String> {
        let address = match (text.parse::<IpNet>(), text.parse::<IpAddr>(), self.cidr) {
            _ if text.eq_ignore_ascii_case("dhcp") => return Ok(Addressing::Dhcp),
            (Ok(address), ..) => address,
            (_, Ok(ip), Some(cidr)) => IpNet::new(ip, cidr.prefix_len()).map_err(|_| outside(ip, cidr))?,
            (_, Ok(_), None) => {
                return Err(format!("{text} has no prefix length; give the network a `cidr`, or write {text}/24"));
            }
            _ => return Err(format!("`{text}` is not an IP address; write it like 192.0.2.10, or `dhcp`")),
        };
        let ip = address.addr();
        match (self.cidr, self.nic.gateway) {
            (Some(cidr), _) if !cidr.contains(&ip) => Err(outside(ip, cidr)),
            (_, Some(gateway)) if gateway == ip => {
                Err(format!("{ip} is the network's gateway; choose another address"))
            }
            (_, Some(gateway)) if gateway.is_ipv4() != ip.is_ipv4() => {
                Err(format!("{ip} cannot use the gateway {gateway}; use one IP version for both"))
            }
            _ if !is_usable(address) => {
                Err(format!("{ip} is the network's own or its broadcast address; choose another"))
            }
            _ => Ok(Addressing::Static(address)),
        }
    }
}

pub(crate) fn is_usable(address: IpNet) -> bool {
    address.addr().is_ipv6()
        || address.prefix_len() >= 31
        || ![address.network(), address.broadcast()].contains(&address.addr())
}

fn outside(ip: IpAddr, cidr: IpNet) -> String {
    format!("{ip} is outside {cidr}; choose an address in that network")
}

fn pool_of(text: &str, cidr: Option<IpNet>) -> Result<Addressing, String> {
    let ends = text
        .split_once(['-', '–'])
        .and_then(|(first, last)| Some((first.trim().parse().ok()?, last.trim().parse().ok()?)));
    let (Some((first, last)), Some(cidr)) = (ends.filter(|(first, last): &(IpAddr, IpAddr)| first <= last), cidr)
    else {
        return Err(format!("`{text}` is not a range of addresses; write it like 192.0.2.100-192.0.2.199"));
    };
    match [first, last].into_iter().find(|end| !cidr.contains(end)) {
        Some(end) => Err(outside(end, cidr)),
        None => Ok(Addressing::Pool { first, last, prefix: cidr.prefix_len() }),
    }
}
