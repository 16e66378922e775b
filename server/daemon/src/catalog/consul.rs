//! The catalog in the shapes of Consul's read API. There is no I/O here.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use fleetd_shared::check::{CheckResult, Health};
use fleetd_shared::digest::Digest;
use fleetd_shared::service::Service;
use serde_json::{Value, json};

use crate::api::{Liveness, Member};

/// Consul gives every node this entry of metadata.
const SEGMENT: &str = "consul-network-segment";

pub(crate) struct Answers<'a> {
    pub members: &'a [Arc<Member>],
    pub datacenter: &'a str,
    /// Where agents dial, which stands for the port that Consul's members gossip on.
    pub port: u16,
    pub wanted: &'a Wanted,
}

/// What a query narrows its answer to.
#[derive(Default)]
pub(crate) struct Wanted {
    pub tags: Vec<String>,
    pub node_meta: Vec<(String, String)>,
    pub only_passing: bool,
}

impl Answers<'_> {
    pub fn members(&self) -> Value {
        let member = |member: &Member| {
            let status = match member.status? {
                Liveness::Alive => 1,
                Liveness::Left => 3,
                Liveness::Failed => 4,
            };
            let tags = json!({
                "role": "node", "dc": self.datacenter, "id": node_id(member), "build": member.version, "vsn": "2",
                "segment": "",
            });
            Some(json!({"Name": member.id, "Addr": member.address, "Port": self.port, "Status": status, "Tags": tags}))
        };
        self.members.iter().map(Arc::as_ref).filter_map(member).collect()
    }

    pub fn services(&self) -> Value {
        let mut services: BTreeMap<&str, BTreeSet<&String>> = BTreeMap::new();
        for service in self.matching().flat_map(|member| &member.services) {
            services.entry(&service.name).or_default().extend(&service.tags);
        }
        json!(services)
    }

    pub fn nodes(&self) -> Value {
        self.matching().map(|member| self.node(member)).collect()
    }

    pub fn node_with_services(&self, name: &str) -> Value {
        let services =
            |member: &Member| member.services.iter().map(|its| (its.id.clone(), service(its))).collect::<Value>();
        json!(self.named(name).map(|member| json!({"Node": self.node(member), "Services": services(member)})))
    }

    /// One flat entry for each instance.
    pub fn catalog_service(&self, name: &str) -> Value {
        let entry = |(member, its): (&Member, &Service)| {
            let mut entry = self.node(member);
            entry["NodeMeta"] = entry.as_object_mut().and_then(|node| node.remove("Meta")).into();
            for (field, value) in service(its).as_object().into_iter().flatten() {
                entry[format!("Service{}", if field == "Service" { "Name" } else { field })] = value.clone();
            }
            entry
        };
        self.instances(name).map(entry).collect()
    }

    pub fn health_service(&self, name: &str) -> Value {
        let is_wanted = |(member, its): &(&Member, &Service)| {
            !self.wanted.only_passing || member.health_of(Some(its)) == Health::Passing
        };
        let entry = |(member, its): (&Member, &Service)| {
            let checks: Value = member.checks_of(Some(its)).map(|result| check(member, result)).collect();
            json!({"Node": self.node(member), "Service": service(its), "Checks": checks})
        };
        self.instances(name).filter(is_wanted).map(entry).collect()
    }

    pub fn checks_of_node(&self, name: &str) -> Value {
        self.checks(|member, _| member.id.as_str().eq_ignore_ascii_case(name))
    }

    pub fn checks_of_service(&self, name: &str) -> Value {
        self.checks(|member, result| service_of(member, result).is_some_and(|its| its.name.eq_ignore_ascii_case(name)))
    }

    pub fn checks_in_state(&self, state: &str) -> Value {
        self.checks(|_, result| state == "any" || state == status(result))
    }

    fn checks(&self, is_wanted: impl Fn(&Member, &CheckResult) -> bool) -> Value {
        let all = self.matching().flat_map(|member| member.checks.iter().map(move |result| (member, result)));
        all.filter(|(member, result)| is_wanted(member, result)).map(|(member, result)| check(member, result)).collect()
    }

    fn matching(&self) -> impl Iterator<Item = &Member> {
        let has = |member: &Member, (key, value): &(String, String)| {
            member.meta.get(key) == Some(value) || (key == SEGMENT && value.is_empty())
        };
        self.members
            .iter()
            .map(Arc::as_ref)
            .filter(move |member| self.wanted.node_meta.iter().all(|entry| has(member, entry)))
    }

    fn named(&self, name: &str) -> Option<&Member> {
        self.members.iter().map(Arc::as_ref).find(|member| member.id.as_str().eq_ignore_ascii_case(name))
    }

    fn instances(&self, name: &str) -> impl Iterator<Item = (&Member, &Service)> {
        let all = self.matching().flat_map(|member| member.services.iter().map(move |its| (member, its)));
        all.filter(move |(_, its)| {
            let has = |wanted: &String| its.tags.iter().any(|tag| tag.eq_ignore_ascii_case(wanted));
            its.name.eq_ignore_ascii_case(name) && self.wanted.tags.iter().all(has)
        })
    }

    fn node(&self, member: &Member) -> Value {
        let family = member.address.parse().ok().map(|ip: IpAddr| if ip.is_ipv4() { "_ipv4" } else { "_ipv6" });
        let tags = [Some(""), family].into_iter().flatten().flat_map(|end| [format!("lan{end}"), format!("wan{end}")]);
        let mut meta = member.meta.clone();
        meta.insert(SEGMENT.into(), String::new());
        json!({
            "ID": node_id(member), "Node": member.id, "Address": member.address, "Datacenter": self.datacenter,
            "TaggedAddresses": tags.map(|tag| (tag, member.address.as_str())).collect::<Value>(), "Meta": meta,
        })
    }
}

fn node_id(member: &Member) -> String {
    let hex = Digest::of(member.id.as_str()).to_string();
    [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..32]].join("-")
}

fn service(service: &Service) -> Value {
    json!({
        "ID": service.id, "Service": service.name, "Tags": service.tags, "Port": service.port.unwrap_or(0),
        "Address": service.address.as_deref().unwrap_or_default(),
        "Meta": Some(&service.meta).filter(|meta| !meta.is_empty()),
        "Weights": {"Passing": 1, "Warning": 1}, "EnableTagOverride": false,
    })
}

fn service_of<'a>(member: &'a Member, result: &CheckResult) -> Option<&'a Service> {
    member.services.iter().find(|service| Some(&service.id) == result.service.as_ref())
}

/// Consul's clients know maintenance by the check's id.
fn status(result: &CheckResult) -> &'static str {
    result.status.min(Health::Critical).name()
}

fn check(member: &Member, result: &CheckResult) -> Value {
    let service = service_of(member, result).cloned().unwrap_or_default();
    json!({
        "Node": member.id, "CheckID": result.id, "Name": result.name, "Status": status(result), "Notes": result.notes,
        "Output": result.output, "ServiceID": service.id, "ServiceName": service.name, "ServiceTags": service.tags,
        "Type": result.kind,
    })
}
