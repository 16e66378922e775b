//! Prometheus's http_sd, for services and for the VMs of sites. There is no I/O here.

use std::collections::BTreeMap;
use std::sync::Arc;

use fleetd_shared::address::HostPort;
use fleetd_shared::check::Health;
use fleetd_shared::diagnostic::Problem;
use fleetd_shared::service::Service;
use fleetd_shared::text::json_name;
use fleetd_shared::units::show_duration;

use super::entry::Entry;
use super::target_of;
use crate::api::{InventoryHost, Member, ServiceFilter, TargetGroup, VmFilter};

const NODE_EXPORTER_PORT: u16 = 9100;

fn allows(wanted: &str, value: &str) -> bool {
    wanted.is_empty() || wanted == value
}

/// A list of [`TargetGroup`], as JSON.
pub(crate) fn services(entries: &[Arc<Entry>], filter: &ServiceFilter) -> Result<String, Problem> {
    let wanted = Health::named(&filter.health);
    if wanted.is_none() && !["", "any"].contains(&filter.health.as_str()) {
        return Err(Problem::new(format!("`health={}` is not valid", filter.health))
            .next("use passing, warning, critical or maintenance"));
    }
    let all = filter.all.as_deref().is_some_and(|all| !["0", "false"].contains(&all));
    let mut groups = Vec::new();
    for entry in entries.iter().filter(|entry| allows(&filter.site, entry.member.site.as_deref().unwrap_or_default())) {
        let member = &entry.member;
        let is_wanted = |service: &Service| {
            (all || service.is_scraped())
                && allows(&filter.service, &service.name)
                && (filter.tag.is_empty() || service.tags.contains(&filter.tag) || member.tags.contains(&filter.tag))
                && wanted.is_none_or(|wanted| wanted == member.health_of(Some(service)))
        };
        let own = member.services.iter().zip(entry.target_groups()).filter(|(service, _)| is_wanted(service));
        groups.extend(own.filter_map(|(_, group)| group.as_deref()).flat_map(|group| [",", group]));
    }
    // One allocation, because the answer may be many megabytes.
    Ok([&["["], groups.get(1..).unwrap_or_default(), &["]"]].concat().concat())
}

pub(super) fn group(member: &Member, service: &Service) -> Option<TargetGroup> {
    let labels = labels(member, service, member.health_of(Some(service)));
    Some(TargetGroup { targets: [target_of(member, service)?], labels })
}

/// A VM whose address is not known is listed by its name, so that it is missed as `up == 0` and not in silence.
pub(crate) fn vms(vms: &[InventoryHost], filter: &VmFilter) -> Vec<TargetGroup> {
    let group = |vm: &InventoryHost| {
        let host = vm.address.map_or_else(|| vm.name.clone(), |address| address.to_string());
        let labels = [
            ("node", Some(vm.name.clone())),
            ("__meta_fleetd_node_tags", joined(&vm.tags)),
            ("__meta_fleetd_site", vm.site.clone()),
            ("__meta_fleetd_hypervisor", vm.hypervisor.clone()),
            ("__meta_fleetd_kind", vm.kind.map(json_name)),
            ("__meta_fleetd_vmid", vm.guest_id.map(|guest_id| guest_id.to_string())),
            ("__meta_fleetd_power", vm.running.map(|running| if running { "running" } else { "stopped" }.into())),
            ("__meta_fleetd_managed", Some(vm.managed.to_string())),
        ];
        let port = Some(filter.port.unwrap_or(NODE_EXPORTER_PORT));
        TargetGroup { targets: [HostPort { host, port }.to_string()], labels: given(labels).collect() }
    };
    vms.iter().filter(|vm| filter.tag.is_empty() || vm.tags.contains(&filter.tag)).map(group).collect()
}

/// Commas at both ends, as Consul has them, let a relabelling rule match `.*,web,.*`.
fn joined<'a>(tags: impl IntoIterator<Item = &'a String>) -> Option<String> {
    let joined: String = tags.into_iter().map(|tag| format!("{tag},")).collect();
    (!joined.is_empty()).then(|| format!(",{joined}"))
}

fn given<const N: usize>(labels: [(&str, Option<String>); N]) -> impl Iterator<Item = (String, String)> {
    labels.into_iter().filter_map(|(name, value)| Some((name.into(), value?)))
}

fn labels(member: &Member, service: &Service, health: Health) -> BTreeMap<String, String> {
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
        ("__meta_fleetd_hypervisor", member.hypervisor.clone()),
        ("__meta_fleetd_kind", member.kind.map(json_name)),
        ("__meta_fleetd_vmid", member.guest_id.map(|guest_id| guest_id.to_string())),
        ("__meta_fleetd_health", Some(health.name().into())),
    ];
    let mut labels = service.labels.clone();
    labels.extend(service.params.iter().map(|(name, value)| (format!("__param_{name}"), value.clone())));
    let meta_label = |name: &str| format!("__meta_fleetd_meta_{}", name.replace('-', "_"));
    labels.extend(service.meta.iter().map(|(name, value)| (meta_label(name), value.clone())));
    labels.extend(given(ours));
    labels
}
