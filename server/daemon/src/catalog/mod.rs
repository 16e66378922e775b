//! The catalog: every member with its services and their health.

pub(crate) mod address;
pub(crate) mod consul;
pub(crate) mod maintenance;
pub(crate) mod sd;
mod view;

use fleetd_shared::address::HostPort;
use fleetd_shared::check::{CheckResult, Health, LINK_CHECK};
use fleetd_shared::names::NodeId;
use fleetd_shared::service::Service;

pub(crate) use self::view::{View, Views};
use crate::api::{Liveness, Member};
use crate::server::Server;

/// Every accepted machine that has reported, dead or alive, and those with no agent that have declared services.
fn members(server: &Server) -> Vec<Member> {
    let mut ids = server.revisions.declared_ids();
    ids.extend(server.facts.all().into_iter().map(|(id, _)| id));
    ids.iter().filter_map(|id| member(server, id)).collect()
}

pub(crate) fn member(server: &Server, id: &NodeId) -> Option<Member> {
    let (revision, record) = (server.revisions.of_or_empty(id), server.vms.get(id));
    let machine = revision.fleet.machines.get(id);
    let declared = machine.map_or(&[][..], |machine| &machine.services);
    let facts = server.facts.get(id).filter(|_| server.is_accepted(id));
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
    let status = facts.as_ref().map(|facts| server.liveness(id, facts));
    let mut checks = Vec::from_iter(status.map(|status| link_check(server, id, status)));
    checks.extend(maintenance::checks(server, id, record.as_ref().is_some_and(|record| record.stopped)));
    checks.extend(facts.iter().flat_map(|facts| facts.report.checks.iter().cloned()));
    let address = server.address_of(id, Some(&revision)).map(|address| address.to_string());
    Some(Member {
        id: id.clone(),
        address: address.or_else(|| declared.first()?.address.clone())?,
        status,
        version: facts.as_ref().map(|facts| facts.version.clone()).unwrap_or_default(),
        site: server.site_of(id, Some(&revision)),
        hypervisor: record.as_ref().and_then(|record| record.vm.node.clone()),
        vmid: record.and_then(|record| record.vm.vmid),
        tags: machine.into_iter().flat_map(|machine| machine.tags.iter().cloned()).collect(),
        meta: facts.as_ref().map(|facts| facts.report.meta.clone()).unwrap_or_default(),
        services: declared.iter().chain(reported).map(adjusted).collect(),
        checks,
    })
}

fn link_check(server: &Server, id: &NodeId, status: Liveness) -> CheckResult {
    let (status, output) = match status {
        Liveness::Alive => (Health::Passing, "The agent is linked"),
        Liveness::Failed if server.is_returning(id) => (Health::Passing, "Its server has just started or stopped"),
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
