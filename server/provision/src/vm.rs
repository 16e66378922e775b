//! A VM as it is declared, and as fleetd remembers having made it.

use std::collections::BTreeSet;
use std::fmt;
use std::net::IpAddr;

use fleetd_shared::digest::{hex, random};
use fleetd_shared::names::NodeId;
use fleetd_shared::units::Size;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

/// A declaration with its profile, flavor and network filled in. What is `None` stays as the template has it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct VmSpec {
    pub site: String,
    /// The name that the hypervisor shows.
    pub name: String,
    pub node: Option<String>,
    pub vmid: Option<u32>,
    /// A name or an id.
    pub template: Option<String>,
    pub cores: Option<u32>,
    pub memory: Option<Size>,
    pub disk: Option<Size>,
    pub nic: Option<Nic>,
    pub tags: BTreeSet<String>,
    /// Whether its token alone admits its key.
    pub auto_accept: bool,
    /// Set for a VM that will never run an agent.
    pub agentless: bool,
    pub family: Family,
    /// The family's template with the names, the users and the user's own cloud-config. It holds no token.
    pub cloud_config: String,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Family {
    #[default]
    Debian,
    Redhat,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Nic {
    pub bridge: String,
    pub vlan: Option<u16>,
    pub addressing: Addressing,
    pub gateway: Option<IpAddr>,
    pub dns: Vec<IpAddr>,
    pub search_domain: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Addressing {
    Dhcp,
    Static(IpNet),
    /// The next free address from `first` to `last`. The plan turns this into `Static`.
    Pool {
        first: IpAddr,
        last: IpAddr,
        prefix: u8,
    },
}

impl fmt::Display for Addressing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Dhcp => f.write_str("dhcp"),
            Self::Static(address) => write!(f, "{address}"),
            Self::Pool { first, last, .. } => write!(f, "{first}-{last}"),
        }
    }
}

impl VmSpec {
    /// Whether both have one static address on one link.
    pub fn address_clashes(&self, other: &Self) -> bool {
        let claim = |spec: &'_ Self| {
            Some((spec.address()?, spec.site.clone(), spec.nic.as_ref().map(|nic| (nic.bridge.clone(), nic.vlan))))
        };
        self.address().is_some() && self.address() == other.address() && claim(self) == claim(other)
    }

    pub fn address(&self) -> Option<IpAddr> {
        match self.nic.as_ref()?.addressing {
            Addressing::Static(address) => Some(address.addr()),
            Addressing::Dhcp | Addressing::Pool { .. } => None,
        }
    }
}

/// A random name for one server's fleet. Only VMs that carry it are ever changed.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct FleetId(String);

impl FleetId {
    pub fn generate() -> Self {
        Self(hex(&random::<8>()))
    }
}

impl fmt::Display for FleetId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// One VM that fleetd made or is making.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Vm {
    pub id: NodeId,
    /// What was last applied.
    pub spec: VmSpec,
    /// Cloud-init's instance-id, fixed for life so that there is only ever one first boot.
    pub instance: String,
    pub node: Option<String>,
    pub vmid: Option<u32>,
    /// The hypervisor's own identity for it. A copy of the VM inherits our mark, but not this.
    pub uuid: Option<String>,
}

impl Vm {
    pub fn new(id: NodeId, spec: VmSpec) -> Self {
        Self {
            id,
            instance: format!("fleetd-{}", hex(&random::<8>())),
            node: spec.node.clone(),
            vmid: None,
            uuid: None,
            spec,
        }
    }
}

/// One step of an operation. Each is recorded before it is taken, and is safe to repeat.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Step {
    /// Choose the node and the id.
    Reserve,
    /// Put the first-boot data where the hypervisor will read it.
    Seed,
    Clone,
    /// Set what only first boot reads.
    Prepare,
    Configure,
    Start,
    Stop,
    Remove,
    Unseed,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Operation {
    Create,
    Update,
    Destroy,
}

impl Operation {
    pub fn steps(self) -> &'static [Step] {
        use Step::{Clone, Configure, Prepare, Remove, Reserve, Seed, Start, Stop, Unseed};
        match self {
            // Seeding comes first, so that a wrong ssh set-up is found before there is a VM.
            Self::Create => &[Reserve, Seed, Clone, Prepare, Configure, Start],
            Self::Update => &[Configure, Start],
            Self::Destroy => &[Stop, Remove, Unseed],
        }
    }
}
