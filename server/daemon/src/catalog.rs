//! The catalog, as members and as Prometheus's http_sd.

use std::collections::BTreeMap;
use std::time::Duration;

use fleetd_shared::address::HostPort;
use fleetd_shared::names::NodeId;
use fleetd_shared::service::Service;
use fleetd_shared::units::show_duration;
use serde::Deserialize;

use crate::api::{Liveness, Member, TargetGroup};
use crate::machines::Facts;
use crate::server::Server;

/// After a restart, agents get this long to return before discovery calls them critical.
const RETURN_TIME: Duration = Duration::from_secs(60);

/// Every machine with an accepted key that has reported, dead or alive.
pub(crate) fn members(server: &Server) -> Vec<Member> {
    server.facts.all().iter().filter_map(|(id, facts)| member(server, id, facts)).collect()
}

pub(crate) fn member(server: &Server, id: &NodeId, facts: &Facts) -> Option<Member> {
    let revision = server.is_accepted(id).then(|| server.revisions.of_or_empty(id))?;
    let overrides = &revision.fleet.settings.discovery.services;
    let adjusted = |service: &Service| {
        overrides.get(&service.name).and_then(|fields| service.with(fields).ok()).unwrap_or_else(|| service.clone())
    };
    Some(Member {
        id: id.clone(),
        address: server.address_of(id, Some(&revision))?,
        status: server.liveness(id, facts),
        version: facts.version.clone(),
        site: server.site_of(id, Some(&revision)),
        tags: revision.fleet.machines.get(id).into_iter().flat_map(|machine| machine.tags.iter().cloned()).collect(),
        services: facts.services.iter().map(adjusted).collect(),
    })
}

/// `host:port`, for a service that has a port.
pub(crate) fn target_of(member: &Member, service: &Service) -> Option<String> {
    let host = service.address.clone().unwrap_or_else(|| member.address.to_string());
    Some(HostPort { host, port: Some(service.port?) }.to_string())
}

/// The query of `/sd`. An empty value counts as not given.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Filter {
    service: String,
    /// A tag of the service or of its machine.
    tag: String,
    site: String,
    health: String,
    /// Also lists the services that are not meant to be scraped.
    all: Option<String>,
}

pub(crate) fn targets(server: &Server, filter: &Filter) -> Result<Vec<TargetGroup>, String> {
    if !["", "any", "passing", "critical"].contains(&filter.health.as_str()) {
        return Err(format!("`health={}` is not valid; use passing or critical", filter.health));
    }
    let all = filter.all.as_deref().is_some_and(|all| !["0", "false"].contains(&all));
    let allows = |wanted: &str, value: &str| wanted.is_empty() || wanted == value;
    let mut groups = Vec::new();
    for member in members(server) {
        let is_returning = member.status == Liveness::Failed
            && server.started.elapsed() < RETURN_TIME
            && !server.links.has_seen(&member.id);
        let health = if member.status == Liveness::Alive || is_returning { "passing" } else { "critical" };
        if !allows(&filter.site, member.site.as_deref().unwrap_or_default())
            || !(allows(&filter.health, health) || filter.health == "any")
        {
            continue;
        }
        for service in &member.services {
            let has_tag =
                filter.tag.is_empty() || service.tags.contains(&filter.tag) || member.tags.contains(&filter.tag);
            if (all || service.is_scraped()) && allows(&filter.service, &service.name) && has_tag {
                groups.extend(
                    target_of(&member, service)
                        .map(|target| TargetGroup { targets: [target], labels: labels(&member, service, health) }),
                );
            }
        }
    }
    Ok(groups)
}

fn labels(member: &Member, service: &Service, health: &str) -> BTreeMap<String, String> {
    // Commas at both ends, as Consul has them, let a relabelling rule match `.*,web,.*`.
    let joined = |tags: &[String]| (!tags.is_empty()).then(|| format!(",{},", tags.join(",")));
    let timing = service.timing();
    let ours = [
        ("job", Some(service.name.clone())),
        ("node", Some(member.id.to_string())),
        ("__metrics_path__", service.path.clone()),
        ("__scheme__", service.scheme.clone()),
        ("__scrape_interval__", timing.map(|(interval, _)| show_duration(interval))),
        ("__scrape_timeout__", timing.map(|(_, timeout)| show_duration(timeout))),
        ("__meta_fleetd_service", Some(service.name.clone())),
        ("__meta_fleetd_service_id", Some(service.id.clone())),
        ("__meta_fleetd_tags", joined(&service.tags)),
        ("__meta_fleetd_node_tags", joined(&member.tags)),
        ("__meta_fleetd_site", member.site.clone()),
        ("__meta_fleetd_health", Some(health.into())),
    ];
    let mut labels = service.labels.clone();
    labels.extend(service.params.iter().map(|(name, value)| (format!("__param_{name}"), value.clone())));
    labels.extend(
        service
            .meta
            .iter()
            .map(|(name, value)| (format!("__meta_fleetd_meta_{}", name.replace('-', "_")), value.clone())),
    );
    labels.extend(ours.into_iter().filter_map(|(name, value)| Some((name.into(), value?))));
    labels
}
