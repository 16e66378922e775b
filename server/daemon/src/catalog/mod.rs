//! The catalog: every member with its services and their health.

pub(crate) mod consul;
mod drained;
mod entry;
mod maintenance;
pub(crate) mod sd;
mod view;

use std::sync::Arc;

use fleetd_shared::address::HostPort;
use fleetd_shared::check::{CheckResult, Health, LINK_CHECK};
use fleetd_shared::names::NodeId;
use fleetd_shared::service::Service;
use fleetd_store::{Store, Table};
use tokio::sync::{Mutex, watch};

use self::drained::Drained;
use self::maintenance::{Turn, TurnEnd, Windows};
pub(crate) use self::view::View;
use crate::api::{Liveness, Member};
use crate::audit::Audit;
use crate::error::Result;
use crate::facts::Facts;
use crate::links::Links;
use crate::registry::Registry;
use crate::revisions::Revision;
use crate::vms::VmRecord;

pub(crate) struct Catalog {
    maintenance: Table<Windows>,
    turns: Table<Turn>,
    turn_ends: Table<TurnEnd>,
    drained: Table<Drained>,
    last_view: Mutex<Option<View>>,
    /// Counts every change that a member could be made from.
    changes: watch::Sender<u64>,
    registry: Arc<Registry>,
    links: Arc<Links>,
    audit: Arc<Audit>,
}

impl Catalog {
    pub async fn load(store: &Store, registry: Arc<Registry>, links: Arc<Links>, audit: Arc<Audit>) -> Result<Self> {
        let (maintenance, turns) = (Table::load(store).await?, Table::load(store).await?);
        Ok(Self {
            maintenance,
            turns,
            turn_ends: Table::load(store).await?,
            drained: Table::load(store).await?,
            last_view: Mutex::default(),
            changes: store.changes.clone(),
            registry,
            links,
            audit,
        })
    }

    pub fn member(&self, id: &NodeId) -> Option<Member> {
        Sources::of(self, id).member(&self.registry, id)
    }

    pub async fn copy(&self, from: &NodeId, to: &NodeId) -> Result<()> {
        self.drained.copy(from, to).await?;
        Ok(self.maintenance.copy(from, to).await?)
    }

    pub async fn forget(&self, id: &NodeId) -> Result<()> {
        self.turn_ends.remove(id).await?;
        self.drained.remove(id).await?;
        Ok(self.maintenance.remove(id).await?)
    }
}

/// All that a member is made from.
struct Sources {
    revision: Arc<Revision>,
    record: Option<Arc<VmRecord>>,
    facts: Option<Arc<Facts>>,
    live: LiveState,
}

/// What can change while the records do not.
#[derive(PartialEq)]
struct LiveState {
    status: Option<Liveness>,
    is_returning: bool,
    maintenance: Vec<CheckResult>,
}

impl Sources {
    fn of(catalog: &Catalog, id: &NodeId) -> Self {
        let Catalog { registry, links, .. } = catalog;
        let record = registry.vms.get(id);
        let facts = registry.facts.get(id).filter(|_| registry.keys.is_accepted(id));
        let status = facts.as_ref().map(|facts| links.liveness(id, facts));
        let live = LiveState {
            status,
            is_returning: status == Some(Liveness::Failed) && links.is_returning(id),
            maintenance: catalog.maintenance_checks(id, record.as_ref().is_some_and(|record| record.stopped)),
        };
        Self { revision: registry.revisions.of_or_empty(id), record, facts, live }
    }

    fn member(&self, registry: &Registry, id: &NodeId) -> Option<Member> {
        let Self { revision, record, facts, live: LiveState { status, is_returning, maintenance } } = self;
        let machine = revision.fleet.machines.get(id);
        let declared = machine.map_or(&[][..], |machine| &machine.services);
        let exists = machine.is_some_and(|machine| machine.agentless && (machine.vm.is_none() || record.is_some()));
        if facts.is_none() && (!exists || declared.is_empty()) {
            return None;
        }

        let overrides = &revision.fleet.settings.discovery.services;
        let adjusted = |service: &Service| {
            overrides.get(&service.name).and_then(|fields| service.with(fields).ok()).unwrap_or_else(|| service.clone())
        };
        let reported = facts.iter().flat_map(|facts| &facts.report.services);
        let reported = reported.filter(|service| declared.iter().all(|own| own.id != service.id));
        let mut checks = Vec::from_iter(status.map(|status| link_check(status, *is_returning)));
        checks.extend(maintenance.iter().cloned());
        let is_heard = *status == Some(Liveness::Alive);
        let of_agent = facts.iter().flat_map(|facts| &facts.report.checks);
        checks.extend(of_agent.map(|check| CheckResult { stale: check.stale || !is_heard, ..check.clone() }));
        let address = registry.address_of(id, Some(revision)).map(|address| address.to_string());
        Some(Member {
            id: id.clone(),
            address: address.or_else(|| declared.first()?.address.clone())?,
            status: *status,
            version: facts.as_ref().map(|facts| facts.version.clone()).unwrap_or_default(),
            site: registry.site_of(id, Some(revision)),
            hypervisor: record.as_ref().and_then(|record| record.vm.node.clone()),
            kind: record.as_ref().map(|record| record.vm.spec.kind()),
            guest_id: record.as_ref().and_then(|record| record.vm.guest_id),
            tags: machine.into_iter().flat_map(|machine| machine.tags.iter().cloned()).collect(),
            meta: facts.as_ref().map(|facts| facts.report.meta.clone()).unwrap_or_default(),
            services: declared.iter().chain(reported).map(adjusted).collect(),
            checks,
        })
    }
}

fn link_check(status: Liveness, is_returning: bool) -> CheckResult {
    let (status, output) = match status {
        Liveness::Alive => (Health::Passing, "The agent is linked"),
        Liveness::Failed if is_returning => (Health::Passing, "Its server has just started or stopped"),
        Liveness::Failed => (Health::Critical, "The agent does not answer"),
        Liveness::Left => (Health::Critical, "The agent was stopped"),
    };
    CheckResult { id: LINK_CHECK.into(), name: "Agent".into(), status, output: output.into(), ..Default::default() }
}

/// `host:port`, for a service that has a port.
pub(crate) fn target_of(member: &Member, service: &Service) -> Option<String> {
    let host = service.address.as_ref().unwrap_or(&member.address).clone();
    Some(HostPort { host, port: Some(service.port?) }.to_string())
}
