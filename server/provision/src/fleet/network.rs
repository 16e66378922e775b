//! `networks:`, and the address that a VM gets on one.

use std::collections::BTreeMap;
use std::net::IpAddr;

use fleetd_shared::diagnostic::{Diagnostic, Problem};
use fleetd_shared::yaml::Node;
use ipnet::IpNet;

use super::values::rate;
use super::{plain_name, whole_number};
use crate::providers::{OwnNetwork, Site};
use crate::vm::{Addressing, Link, Nic, NicOptions};

pub(super) const FIELDS: &[&str] = &[
    "site", "bridge", "vlan", "cidr", "gateway", "cidr6", "gateway6", "dns", "pool", "create", "zone", "nat", "model",
    "mtu", "rate", "firewall",
];
pub(super) const NIC_FIELDS: &[&str] =
    &["network", "ip", "ip6", "mac", "vlan", "model", "mtu", "rate", "firewall", "link_down"];

#[derive(Debug)]
pub struct Network {
    pub site: Option<String>,
    pub cidr: Option<IpNet>,
    cidr6: Option<IpNet>,
    /// For a VM that names no address.
    pub nic: Nic,
    /// Set if fleetd is to create it.
    pub own: Option<OwnNetwork>,
}

impl Network {
    pub fn contains(&self, address: IpAddr) -> bool {
        self.cidr.iter().chain(&self.cidr6).any(|subnet| subnet.contains(&address))
    }

    pub(super) fn read(name: &str, node: &Node, sites: &BTreeMap<String, Box<dyn Site>>) -> Result<Self, Diagnostic> {
        let fields = node.fields(FIELDS)?;
        let network = |key, example| fields.optional(key, |cidr| cidr.parse_as::<IpNet>("a network", example));
        let (cidr, cidr6) = (network("cidr", "192.0.2.0/24")?, network("cidr6", "2001:db8::/64")?);
        let address = |node: &Node| node.parse_as::<IpAddr>("an IP address", "192.0.2.1");
        let pool = fields
            .optional("pool", |pool| fields.required("cidr").and_then(|_| pool.read(|text| pool_of(text, cidr))))?;
        let nic = Nic {
            link: Link {
                bridge: fields.required("bridge")?.read(plain_name)?,
                vlan: fields.optional("vlan", |node| node.read(vlan))?,
                mac: None,
                options: nic_options(|key| node.get(key).filter(|value| !value.is_null()))?,
            },
            addressing: pool.unwrap_or(Addressing::Dhcp),
            gateway: fields.optional("gateway", address)?,
            addressing6: None,
            gateway6: fields.optional("gateway6", address)?,
            dns: fields.list("dns", address)?,
            search_domain: None,
        };
        let site = fields.optional("site", |site| super::find(sites, "sites", site).and_then(|_| site.string()))?;
        if fields.optional("create", Node::flag)? != Some(true) {
            return match fields.get("zone").or(fields.get("nat")) {
                Some(idle) => Err(idle
                    .error("this is only for a network that fleetd creates")
                    .hint("add `create: true`, or remove it")),
                None => Ok(Self { site, cidr, cidr6, nic, own: None }),
            };
        }
        let site = match site {
            Some(site) => site,
            None if sites.len() == 1 => sites.keys().cloned().collect(),
            None => fields.required("site")?.string()?,
        };
        sites[&site].check_own_network(&fields)?;
        let nat = fields.optional("nat", Node::flag)?.unwrap_or(false);
        if nat {
            fields.required("cidr").and(fields.required("gateway"))?;
        }
        let subnets = [(cidr, nic.gateway), (cidr6, nic.gateway6)]
            .into_iter()
            .filter_map(|(cidr, gateway)| Some((cidr?.trunc(), gateway)))
            .collect();
        let zone = fields.optional("zone", |zone| zone.read(plain_name))?.unwrap_or("fleetd".into());
        Ok(Self {
            site: Some(site),
            cidr,
            cidr6,
            own: Some(OwnNetwork {
                name: name.into(),
                bridge: nic.link.bridge.clone(),
                zone,
                subnets,
                nat,
                dhcp: pool.is_none(),
            }),
            nic,
        })
    }

    /// `field` gives the values of [`NIC_FIELDS`]. In a range, an address is the first member's, and `offset` counts on from it.
    pub(super) fn nic<'a>(
        &self,
        field: impl Fn(&str) -> Option<&'a Node>,
        domain: Option<&str>,
        offset: u32,
    ) -> Result<Nic, Diagnostic> {
        let mut nic = Nic { search_domain: domain.map(String::from), ..self.nic.clone() };
        if let Some(ip) = field("ip") {
            nic.addressing = ip.read(|text| addressing(text, self.cidr, nic.gateway, offset))?;
        }
        if let Some(ip) = field("ip6") {
            let is_v6 = |given: &Addressing| {
                given.address().is_none_or(|ip| ip.is_ipv6()) && nic.addressing.address().is_none_or(|ip| ip.is_ipv4())
            };
            let six = |text: &str| match addressing(text, self.cidr6, nic.gateway6, offset) {
                _ if text.eq_ignore_ascii_case("auto") => Ok(Addressing::Auto),
                Ok(given) if !is_v6(&given) => {
                    Err(Problem::new("with `ip6`, `ip` is for IPv4 and `ip6` for IPv6").next("swap them, or keep one"))
                }
                other => other,
            };
            nic.addressing6 = Some(ip.read(six)?);
        }
        nic.link.mac = field("mac").map(|given| given.read(mac)).transpose()?;
        nic.link.vlan = field("vlan").map(|given| given.read(vlan)).transpose()?.or(nic.link.vlan);
        nic.link.options = nic_options(field)?.or(&nic.link.options);
        Ok(nic)
    }
}

fn nic_options<'a>(field: impl Fn(&str) -> Option<&'a Node>) -> Result<NicOptions, Diagnostic> {
    let flag = |key| field(key).map(Node::flag).transpose();
    Ok(NicOptions {
        model: field("model").map(|model| model.read(|text| plain_name(&text.to_lowercase()))).transpose()?,
        mtu: field("mtu").map(|mtu| mtu.read(|text| whole_number(text, 576, 65520))).transpose()?,
        rate: field("rate").map(|node| node.read(rate)).transpose()?,
        firewall: flag("firewall")?,
        link_down: flag("link_down")?,
    })
}

/// The address that is `offset` after this one, if its subnet has it.
fn counted_on(first: IpNet, offset: u32) -> Option<IpNet> {
    let ip = match first.addr() {
        IpAddr::V4(ip) => IpAddr::V4(ip.to_bits().checked_add(offset)?.into()),
        IpAddr::V6(ip) => IpAddr::V6(ip.to_bits().checked_add(offset.into())?.into()),
    };
    IpNet::new(ip, first.prefix_len()).ok().filter(|_| first.contains(&ip))
}

/// `dhcp`, an address, or an address with its prefix length.
fn addressing(text: &str, cidr: Option<IpNet>, gateway: Option<IpAddr>, offset: u32) -> Result<Addressing, Problem> {
    let address = match (text.parse::<IpNet>(), text.parse::<IpAddr>(), cidr) {
        _ if text.eq_ignore_ascii_case("dhcp") => return Ok(Addressing::Dhcp),
        (Ok(address), ..) => address,
        (_, Ok(ip), Some(cidr)) => IpNet::new(ip, cidr.prefix_len()).map_err(|_| outside(ip, cidr))?,
        (_, Ok(ip), None) => {
            let (key, length) = if ip.is_ipv4() { ("cidr", 24) } else { ("cidr6", 64) };
            return Err(Problem::new(format!("{text} has no prefix length"))
                .next(format!("give the network a `{key}`, or write {text}/{length}")));
        }
        _ => {
            return Err(
                Problem::new(format!("`{text}` is not an IP address")).next("write it like 192.0.2.10, or `dhcp`")
            );
        }
    };
    let address = counted_on(address, offset).ok_or_else(|| {
        Problem::new(format!("the addresses of this range run past the end of {}", address.trunc()))
            .next("start at a lower one")
    })?;
    let ip = address.addr();
    match (cidr, gateway) {
        (Some(cidr), _) if !cidr.contains(&ip) => Err(outside(ip, cidr)),
        (_, Some(gateway)) if gateway == ip => {
            Err(Problem::new(format!("{ip} is the network's gateway")).next("choose another address"))
        }
        (_, Some(gateway)) if gateway.is_ipv4() != ip.is_ipv4() => {
            Err(Problem::new(format!("{ip} cannot use the gateway {gateway}")).next("use one IP version for both"))
        }
        _ if !is_usable(address) => {
            Err(Problem::new(format!("{ip} is the network's own or its broadcast address")).next("choose another"))
        }
        _ => Ok(Addressing::Static(address)),
    }
}

fn vlan(text: &str) -> Result<u16, Problem> {
    text.parse()
        .ok()
        .filter(|vlan| (1..=4094).contains(vlan))
        .ok_or_else(|| Problem::new("this is not a VLAN").next("use a number from 1 to 4094"))
}

fn mac(text: &str) -> Result<String, Problem> {
    let bytes: Vec<Option<u8>> = text
        .split([':', '-'])
        .map(|pair| u8::from_str_radix(pair, 16).ok().filter(|_| pair.len() == 2 && !pair.starts_with('+')))
        .collect();
    match bytes[..] {
        [Some(first), Some(_), Some(_), Some(_), Some(_), Some(_)] if first & 1 == 0 => {
            Ok(text.to_lowercase().replace('-', ":"))
        }
        _ => Err(Problem::new("this is not a unicast MAC address").next("write it like 02:00:00:ab:cd:ef")),
    }
}

pub(crate) fn is_usable(address: IpNet) -> bool {
    address.addr().is_ipv6()
        || address.prefix_len() >= 31
        || ![address.network(), address.broadcast()].contains(&address.addr())
}

fn outside(ip: IpAddr, cidr: IpNet) -> Problem {
    Problem::new(format!("{ip} is outside {cidr}")).next("choose an address in that network")
}

fn pool_of(text: &str, cidr: Option<IpNet>) -> Result<Addressing, Problem> {
    let ends = text
        .split_once(['-', '–'])
        .and_then(|(first, last)| Some((first.trim().parse().ok()?, last.trim().parse().ok()?)));
    let (Some((first, last)), Some(cidr)) = (ends.filter(|(first, last): &(IpAddr, IpAddr)| first <= last), cidr)
    else {
        return Err(
            Problem::new(format!("`{text}` is not a range of addresses")).next("write it like 192.0.2.100-192.0.2.199")
        );
    };
    match [first, last].into_iter().find(|end| !cidr.contains(end)) {
        Some(end) => Err(outside(end, cidr)),
        None => Ok(Addressing::Pool { first, last, prefix: cidr.prefix_len() }),
    }
}
