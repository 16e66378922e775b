//! Filters and functions for IP addresses.

use std::fmt;
use std::net::IpAddr;

use fleetd_shared::address::is_private;
use fleetd_shared::limits;
use ipnet::IpNet;
use minijinja::Value;
use minijinja::value::ValueKind;

use super::Filters;
use crate::jinja::Outcome;
use crate::jinja::arguments::{Argument, bind};
use crate::jinja::errors::fail;
use crate::jinja::python::objects::{Dict, List, items, pairs, too_large};

pub(super) const FILTERS: Filters = &[
    ("filter_by_networks", filter_by_networks),
    ("ip_host", |arguments| convert(arguments, |address| Ok(address.network.to_string().into()))),
    ("ipaddr", |arguments| select(arguments, &[4, 6])),
    ("ipv4", |arguments| select(arguments, &[4])),
    ("ipv6", |arguments| select(arguments, &[6])),
    ("ipwrap", bracket),
    ("is_ip", |arguments| Ok(select(arguments, &[4, 6])?.as_str().is_some().into())),
    ("is_ipv4", |arguments| Ok(select(arguments, &[4])?.as_str().is_some().into())),
    ("is_ipv6", |arguments| Ok(select(arguments, &[6])?.as_str().is_some().into())),
    ("mac_str_to_bytes", mac_bytes),
    ("network_hosts", hosts),
    ("network_size", |arguments| convert(arguments, |address| Ok(address.size().into()))),
];

const RESERVED: &str = "240.0.0.0/4 ::/3 4000::/2 8000::/2 c000::/3 e000::/4 f000::/5 f800::/6 fe00::/9";

/// An address, with or without the length of its network.
#[derive(Clone, Copy)]
pub(crate) struct Address {
    pub network: IpNet,
    has_prefix: bool,
}

impl Address {
    pub fn parse(text: &str) -> Option<Self> {
        let Some((ip, prefix)) = text.split_once('/') else {
            return Some(Self { network: text.parse::<IpAddr>().ok()?.into(), has_prefix: false });
        };
        let length = prefix.parse().ok().or_else(|| ipnet::ip_mask_to_prefix(prefix.parse().ok()?).ok())?;
        Some(Self { network: IpNet::new(ip.parse().ok()?, length).ok()?, has_prefix: true })
    }

    pub fn read(value: &Value) -> Outcome<Self> {
        value.as_str().and_then(Self::parse).ok_or_else(|| fail(format!("`{value}` is not an IP address or network")))
    }

    fn version(self) -> i64 {
        if self.network.addr().is_ipv4() { 4 } else { 6 }
    }

    fn size(self) -> u128 {
        1u128.checked_shl((self.network.max_prefix_len() - self.network.prefix_len()).into()).unwrap_or(u128::MAX)
    }

    /// As in Salt, a property that is not known holds for every address.
    pub fn is(self, property: &str) -> bool {
        let ip = self.network.addr();
        let within = |list: &str| list.split(' ').any(|net| net.parse::<IpNet>().is_ok_and(|net| net.contains(&ip)));
        match property {
            "private" => is_private(ip),
            "global" | "public" => !is_private(ip),
            "link-local" | "linklocal" | "link_local" | "ll" => within("169.254.0.0/16 fe80::/10"),
            "site-local" | "site_local" | "sl" => within("fec0::/10"),
            "loopback" | "lo" => ip.is_loopback(),
            "multicast" => ip.is_multicast(),
            "reserved" => within(RESERVED),
            "unspecified" => ip.is_unspecified(),
            _ => true,
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.has_prefix { self.network.fmt(f) } else { self.network.addr().fmt(f) }
    }
}

/// The addresses in a string or a list that have every one of the properties, version by version.
fn matching(value: &Argument, properties: &Argument, versions: &[i64]) -> Outcome<Vec<Address>> {
    let texts = if is_list(value) { value.items()? } else { vec![value.required()?.clone()] };
    let properties = properties.text_or("")?;
    let addresses = texts.iter().filter_map(|text| Address::parse(text.as_str()?));
    let has_all = |address: &Address| properties.split(',').all(|property| address.is(property.trim()));
    let mut found: Vec<Address> =
        addresses.filter(|address| versions.contains(&address.version())).filter(has_all).collect();
    found.sort_by_key(|address| address.version());
    Ok(found)
}

fn is_list(value: &Argument) -> bool {
    value.given().is_some_and(|value| value.kind() == ValueKind::Seq)
}

fn select(arguments: &[Value], versions: &[i64]) -> Outcome {
    let [value, properties] = bind(arguments, ["value", "options"])?;
    let mut found =
        matching(&value, &properties, versions)?.into_iter().map(|address| Value::from(address.to_string()));
    Ok(if is_list(&value) { List::value(found) } else { found.next().into() })
}

fn convert(arguments: &[Value], convert: impl FnMut(Address) -> Outcome) -> Outcome {
    let [value, properties, version] = bind(arguments, ["value", "options", "version"])?;
    let found = matching(&value, &properties, &[version.int_or(4)?, version.int_or(6)?])?;
    let converted: Vec<Value> = found.into_iter().map(convert).collect::<Outcome<_>>()?;
    Ok(if is_list(&value) && !converted.is_empty() {
        List::value(converted)
    } else {
        converted.into_iter().next().into()
    })
}

fn hosts(arguments: &[Value]) -> Outcome {
    let mut room = limits::VALUES as u128;
    convert(arguments, |address| {
        room = room.checked_sub(address.size()).ok_or_else(too_large)?;
        // Python leaves out the router address of an IPv6 network, as both do for the ends of an IPv4 one.
        let skipped = usize::from(address.version() == 6 && address.size() > 2);
        Ok(List::value(address.network.hosts().skip(skipped).map(|host| host.to_string().into())))
    })
}

fn bracket(arguments: &[Value]) -> Outcome {
    let [value] = bind(arguments, ["data"])?;
    let one = |value: Value| match value.as_str().and_then(Address::parse) {
        Some(address) if address.version() == 6 => format!("[{address}]").into(),
        _ => value,
    };
    Ok(if is_list(&value) { List::value(value.items()?.into_iter().map(one)) } else { one(value.required()?.clone()) })
}

fn filter_by_networks(arguments: &[Value]) -> Outcome {
    let [values, networks] = bind(arguments, ["values", "networks"])?;
    let values = values.required()?;
    if networks.some().is_none() {
        return Ok(values.clone());
    }
    let networks: Vec<Address> = networks.items()?.iter().map(Address::read).collect::<Outcome<_>>()?;
    let inside = |ips: &Value| {
        let mut kept = Vec::new();
        for ip in items(ips)? {
            let address = Address::read(&ip)?.network.addr();
            kept.extend(networks.iter().any(|outer| outer.network.contains(&address)).then_some(ip));
        }
        Ok(List::value(kept))
    };
    if values.kind() != ValueKind::Map {
        return inside(values);
    }
    pairs(values)?
        .into_iter()
        .map(|(name, ips)| Ok((name, inside(&ips)?)))
        .collect::<Outcome<Vec<_>>>()
        .map(Dict::value)
}

fn mac_bytes(arguments: &[Value]) -> Outcome {
    let [mac] = bind(arguments, ["mac_str"])?;
    let digits = mac.text()?.replace([':', '-'], "");
    let number = u64::from_str_radix(&digits, 16).ok().filter(|_| digits.len() == 12);
    number
        .map(|number| Value::from_bytes(number.to_be_bytes()[2..].into()))
        .ok_or_else(|| fail("this is not a MAC address"))
}
