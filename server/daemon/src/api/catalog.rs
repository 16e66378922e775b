//! What the API says about members, their health, and the VMs of a site.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use fleetd_provision::providers::GuestId;
use fleetd_provision::vm::GuestKind;
use fleetd_shared::JsonMap;
use fleetd_shared::check::{CheckResult, Health};
use fleetd_shared::names::NodeId;
use fleetd_shared::service::Service;
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Time;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Liveness {
    Alive,
    Failed,
    /// Its agent was stopped in good order.
    Left,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Member {
    pub id: NodeId,
    /// A name only for a machine with no agent, whose services say where it is.
    pub address: String,
    /// `None` for a machine with no agent.
    pub status: Option<Liveness>,
    pub version: String,
    pub site: Option<String>,
    pub hypervisor: Option<String>,
    /// `None` for a host.
    pub kind: Option<GuestKind>,
    #[serde(rename = "vmid")]
    pub guest_id: Option<GuestId>,
    pub tags: Vec<String>,
    pub meta: BTreeMap<String, String>,
    pub services: Vec<Service>,
    /// With the server's own, for the link and for maintenance. The agent's are `stale` while it is not `alive`.
    pub checks: Vec<CheckResult>,
}

impl Member {
    /// The machine's own checks, and those of this service.
    pub fn checks_of(&self, service: Option<&Service>) -> impl Iterator<Item = &CheckResult> {
        let id = service.map(|service| &service.id);
        self.checks.iter().filter(move |check| check.service.is_none() || check.service.as_ref() == id)
    }

    pub fn health_of(&self, service: Option<&Service>) -> Health {
        self.checks_of(service).map(|check| check.status).max().unwrap_or(Health::Passing)
    }
}

/// The query of `/sd`. An empty value counts as not given.
#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ServiceFilter {
    pub service: String,
    /// A tag of the service or of its machine.
    pub tag: String,
    pub site: String,
    pub health: String,
    /// Also lists the services that are not meant to be scraped.
    pub all: Option<String>,
}

/// The query of `/sd/vms`.
#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct VmFilter {
    pub site: String,
    pub tag: String,
    pub port: Option<u16>,
}

/// One group of Prometheus's http_sd.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct TargetGroup {
    pub targets: [String; 1],
    pub labels: BTreeMap<String, String>,
}

/// Without `reason`, this ends maintenance.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct MaintenanceRequest {
    pub target: String,
    /// A service's name or id.
    pub service: Option<String>,
    pub reason: Option<String>,
    pub duration_ms: Option<u64>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Maintenance {
    pub id: NodeId,
    /// A service's id, or `None` for the whole machine.
    pub service: Option<String>,
    pub reason: String,
    pub author: String,
    #[schemars(with = "Time")]
    pub since: Timestamp,
    #[schemars(with = "Option<Time>")]
    pub until: Option<Timestamp>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Inventory {
    pub hosts: Vec<InventoryHost>,
    /// Why some VMs or addresses are missing.
    pub warnings: Vec<String>,
}

/// A machine of the fleet, or a VM that someone made by hand.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct InventoryHost {
    pub name: String,
    pub managed: bool,
    pub address: Option<IpAddr>,
    pub user: Option<String>,
    pub site: Option<String>,
    pub hypervisor: Option<String>,
    /// `None` for a host.
    pub kind: Option<GuestKind>,
    #[serde(rename = "vmid")]
    pub guest_id: Option<GuestId>,
    /// Set for a VM that fleetd made. A rebuild changes it.
    pub instance: Option<String>,
    /// As its hypervisor says.
    pub running: Option<bool>,
    pub tags: BTreeSet<String>,
    pub grains: JsonMap,
}
