//! A VM's network interfaces.

use std::fmt;
use std::net::IpAddr;

use fleetd_shared::units::Size;
use ipnet::IpNet;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::setting::{Setting, is_default, rate};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Nic {
    pub link: Link,
    pub addressing: Addressing,
    pub gateway: Option<IpAddr>,
    /// IPv6, besides `addressing`.
    pub addressing6: Option<Addressing>,
    pub gateway6: Option<IpAddr>,
    pub dns: Vec<IpAddr>,
    pub search_domain: Option<String>,
}

impl Nic {
    /// Each addressing, with the gateway that goes with it. A server or a router that gives the address names that itself.
    pub fn routes(&self) -> impl Iterator<Item = (Addressing, Option<IpAddr>)> {
        let both = [(Some(self.addressing), self.gateway), (self.addressing6, self.gateway6)];
        both.into_iter().filter_map(|(addressing, gateway)| {
            Some((addressing?, gateway.filter(|_| addressing.is_some_and(|it| it.address().is_some()))))
        })
    }

    /// Like `192.0.2.7/24 via 192.0.2.1, auto`.
    pub fn addresses(&self) -> String {
        let text = |(addressing, gateway): (Addressing, Option<IpAddr>)| match gateway {
            Some(gateway) => format!("{addressing} via {gateway}"),
            None => addressing.to_string(),
        };
        self.routes().map(text).collect::<Vec<_>>().join(", ")
    }

    /// Whether a running container would lose its connections, or its address, on the way from `present` to this.
    pub fn needs_restart_from(&self, present: &Self) -> bool {
        !self.routes().eq(present.routes()) || (self.link.mac.is_some() && self.link.mac != present.link.mac)
    }
}

/// What the hypervisor knows of a NIC.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Link {
    pub bridge: String,
    pub vlan: Option<u16>,
    /// In lower case.
    pub mac: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub options: NicOptions,
}

impl Link {
    /// Whether a NIC is plugged in where this link says. A link that names no MAC takes any.
    pub fn is_met_by(&self, present: &Self) -> bool {
        (&self.bridge, self.vlan) == (&present.bridge, present.vlan) && (self.mac.is_none() || self.mac == present.mac)
    }
}

/// In a declaration, what is `None` stays as it is. In what was observed, it is not set.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct NicOptions {
    /// Like `virtio` or `e1000`.
    pub model: Option<String>,
    pub mtu: Option<u32>,
    /// Each second, in whole KiB. Zero is no limit.
    pub rate: Option<Size>,
    /// Whether the hypervisor's firewall filters it.
    pub firewall: Option<bool>,
    /// As if its cable were pulled.
    pub link_down: Option<bool>,
}

impl NicOptions {
    /// These, with `defaults` for what they leave open.
    pub fn or(self, defaults: &Self) -> Self {
        Self {
            model: self.model.or_else(|| defaults.model.clone()),
            mtu: self.mtu.or(defaults.mtu),
            rate: self.rate.or(defaults.rate),
            firewall: self.firewall.or(defaults.firewall),
            link_down: self.link_down.or(defaults.link_down),
        }
    }

    /// A new model or MTU makes a hypervisor unplug the NIC, and many guests do not bring it up again.
    pub fn settings(&self) -> [Setting; 5] {
        [
            Setting::at_start("model", self.model.as_ref()),
            Setting::at_start("mtu", self.mtu),
            Setting::live("rate", self.rate.map(rate)),
            Setting::live("firewall", self.firewall),
            Setting::live("link_down", self.link_down),
        ]
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Addressing {
    Dhcp,
    /// IPv6's own configuration from the router's announcements.
    Auto,
    Static(#[schemars(with = "String")] IpNet),
    /// The next free address from `first` to `last`. The plan turns this into `Static`.
    Pool {
        first: IpAddr,
        last: IpAddr,
        prefix: u8,
    },
}

impl Addressing {
    pub fn address(self) -> Option<IpAddr> {
        if let Self::Static(address) = self { Some(address.addr()) } else { None }
    }
}

impl fmt::Display for Addressing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Dhcp => f.write_str("dhcp"),
            Self::Auto => f.write_str("auto"),
            Self::Static(address) => write!(f, "{address}"),
            Self::Pool { first, last, .. } => write!(f, "{first}-{last}"),
        }
    }
}
