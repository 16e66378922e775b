//! What is known about each machine, from its key, its agent, its VM and its revision. It only reads.

mod address;
mod masks;
mod nodes;
mod scope;
mod targets;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use fleetd_provision::fleet::Discovery;
use fleetd_shared::JsonMap;
use fleetd_shared::address::HostPort;
use fleetd_shared::level::AgentLevel;
use fleetd_shared::names::NodeId;
use fleetd_sls::Subject;
use fleetd_store::Table;

pub(crate) use self::nodes::Identity;
use crate::error::{Error, Result};
use crate::facts::Facts;
use crate::keys::AgentKeys;
use crate::revisions::{Revision, Revisions};
use crate::vms::Vms;

pub(crate) struct Registry {
    pub keys: Arc<AgentKeys>,
    /// `links` writes these.
    pub facts: Table<Facts>,
    pub vms: Arc<Vms>,
    pub revisions: Arc<Revisions>,
    /// The one that agents dial.
    pub port: u16,
}

impl Registry {
    /// Every machine that has an accepted key or a VM, or that `revision` declares.
    pub fn known_ids(&self, revision: Option<&Revision>) -> BTreeSet<NodeId> {
        let mut ids: BTreeSet<NodeId> = self.keys.accepted_ids().collect();
        ids.extend(self.vms.all().into_iter().map(|(id, _)| id));
        ids.extend(revision.into_iter().flat_map(|revision| revision.fleet.machines.keys().cloned()));
        ids
    }

    /// The same, for the revision whose settings hold.
    pub fn fleet_ids(&self) -> BTreeSet<NodeId> {
        self.known_ids(self.revisions.for_fleet().as_deref())
    }

    /// Fails while the fleet's revision, or a machine's, lacks a file that declares something.
    pub fn require_revisions(&self) -> Result<()> {
        let loaded = self.revisions.loaded();
        if loaded.lost.is_empty() {
            return Ok(());
        }
        // No publish moves a VM that has left the files, so that one must not hold up the fleet.
        let newest = loaded.newest();
        let has_left = |id: &NodeId| {
            self.vms.get(id).is_some() && newest.as_ref().is_some_and(|it| !it.fleet.machines.contains_key(id))
        };
        let of_machines =
            self.fleet_ids().into_iter().filter(|id| !has_left(id)).flat_map(|id| loaded.placement.of(&id));
        let mut slots = loaded.placement.default.into_iter().chain(of_machines);
        match slots.find_map(|slot| loaded.lost.get_key_value(&slot.revision)) {
            Some((number, loss)) => Err(Error::Unavailable(format!("revision {number} is in use: {loss}").into())),
            None => Ok(()),
        }
    }

    pub fn claimed_grains(&self, id: &NodeId) -> JsonMap {
        self.facts.get(id).map(|facts| facts.grains()).unwrap_or_default()
    }

    pub fn agent_level(&self, id: &NodeId) -> AgentLevel {
        self.facts.get(id).map(|facts| facts.report.level).unwrap_or_default()
    }

    pub fn declared_address(&self, id: &NodeId, revision: Option<&Revision>) -> Option<IpAddr> {
        let of_host = || revision?.fleet.machines.get(id).filter(|machine| machine.vm.is_none())?.address;
        self.vms.get(id).and_then(|record| record.vm.spec.address()).or_else(of_host)
    }

    /// The declared address, or else the best of those that the agent reports.
    pub fn address_of(&self, id: &NodeId, revision: Option<&Revision>) -> Option<IpAddr> {
        let rules = revision.map_or(&[][..], |revision| &revision.fleet.settings.discovery.address);
        let reported =
            || self.facts.get(id).map(|facts| address::choose(rules, &facts.report.addresses, facts.address));
        self.declared_address(id, revision).or_else(reported)
    }

    pub fn discovery(&self) -> Discovery {
        self.revisions.for_fleet().map(|revision| revision.fleet.settings.discovery.clone()).unwrap_or_default()
    }

    /// `fleet.server`, with ports.
    pub fn declared_servers(&self) -> Vec<HostPort> {
        let Some(revision) = self.revisions.for_fleet() else { return Vec::new() };
        revision.fleet.settings.servers.iter().map(|address| address.or_port(self.port)).collect()
    }

    pub fn site_of(&self, id: &NodeId, revision: Option<&Revision>) -> Option<String> {
        let declared = || Some(revision?.fleet.machines.get(id)?.vm.as_ref()?.spec.site.clone());
        self.vms.get(id).map(|record| record.vm.spec.site.clone()).or_else(declared)
    }

    /// The machine as the compiler sees it.
    pub fn subject(&self, id: &NodeId, revision: &Revision, claimed: JsonMap) -> Subject {
        let record = self.vms.get(id);
        revision.subject_on(self.port, id, claimed, record.as_ref().map(|record| &record.vm))
    }
}
