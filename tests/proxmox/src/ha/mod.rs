//! High availability: which VMs it manages, and where they should run.

mod groups;
mod manager;
mod resources;
mod rules;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;

pub(crate) use self::manager::{Command, file, request};
use crate::http::{Refusal, Request};
use crate::properties::{Values, items, values};
use crate::{Cluster, Sections, Shared, Version};

pub struct Ha {
    /// By ids such as `vm:100` and `ct:101`. One without `state` is `started`.
    pub resources: Sections,
    /// On 9 they can be used only while there are some, and rules only while there are none.
    pub groups: Sections,
    pub rules: Sections,
    /// How long the manager takes to act on a request. With `ha` in `Cluster::held` it does not act at all.
    pub delay: Duration,
    /// The VMs that it has given up on.
    pub in_error: BTreeSet<u32>,
    /// New resources that it has not seen yet.
    pub(crate) unseen: BTreeSet<u32>,
    /// The requests that it has not finished.
    pub(crate) open_requests: usize,
}

impl Default for Ha {
    fn default() -> Self {
        let [resources, groups, rules] = Default::default();
        let [in_error, unseen] = Default::default();
        Self { resources, groups, rules, in_error, unseen, delay: Duration::from_millis(400), open_requests: 0 }
    }
}

impl Ha {
    /// As an administrator would. The manager acts only on the next request about the VM.
    pub fn manage(&mut self, vmid: u32) {
        self.resources.insert(format!("vm:{vmid}"), values(&[("state", "started")]));
    }

    pub fn manage_container(&mut self, vmid: u32) {
        self.resources.insert(format!("ct:{vmid}"), values(&[("state", "started")]));
    }

    /// What the manager does once every node runs 9. A group that no resource uses is dropped.
    pub fn convert_groups(&mut self) {
        for (name, group) in std::mem::take(&mut self.groups) {
            let mut members = Vec::new();
            for (sid, resource) in
                self.resources.iter_mut().filter(|(_, resource)| resource.get("group") == Some(&name))
            {
                resource.remove("group");
                resource.extend(is_set(&group, "nofailback").then(|| ("failback".into(), "0".into())));
                members.push(sid.as_str());
            }
            if members.is_empty() {
                continue;
            }
            let comment = group.get("comment").cloned().unwrap_or(format!("Generated from HA group '{name}'."));
            let mut rule = values(&[
                ("type", "node-affinity"),
                ("resources", &members.join(",")),
                ("nodes", &rules::sorted_nodes(&group["nodes"])),
                ("comment", &comment),
            ]);
            rule.extend(group.get("restricted").map(|restricted| ("strict".into(), restricted.clone())));
            self.rules.insert(format!("ha-group-{name}"), rule);
        }
    }

    pub(crate) fn resource(&self, vmid: u32) -> Option<&Values> {
        self.resources.get(&format!("vm:{vmid}")).or(self.resources.get(&format!("ct:{vmid}")))
    }

    /// The state that is asked for.
    pub(crate) fn state(&self, vmid: u32) -> Option<&str> {
        Some(self.resource(vmid)?.get("state").filter(|state| *state != "enabled").map_or("started", String::as_str))
    }

    pub(crate) fn manages(&self, vmid: u32) -> bool {
        self.state(vmid).is_some_and(|state| state != "ignored")
    }

    /// Purging also takes it out of rules, and deletes those that are left empty.
    pub(crate) fn remove(&mut self, sid: &str, purges: bool) {
        if self.resources.remove(sid).is_none() || !purges {
            return;
        }
        self.rules.retain(|_, rule| {
            let others = members(rule).filter(|member| *member != sid).collect::<Vec<_>>().join(",");
            rule.insert("resources".into(), others);
            members(rule).next().is_some()
        });
    }
}

fn is_set(settings: &Values, flag: &str) -> bool {
    settings.get(flag).is_some_and(|value| value == "1")
}

fn members(rule: &Values) -> impl Iterator<Item = &str> {
    items(rule.get("resources").map_or("", String::as_str))
}

/// Each with its priority, from a list such as `pve-01:2,pve-02`.
fn nodes_of(list: &str) -> impl Iterator<Item = (&str, u32)> {
    items(list).map(|item| item.split_once(':').map_or((item, 0), |(node, rank)| (node, rank.parse().unwrap_or(0))))
}

/// `100` stands for `vm:100` or `ct:100`.
fn full_sid(cluster: &Cluster, sid: &str) -> String {
    sid.parse().map_or(sid.into(), |vmid| cluster.kind_of(vmid).sid(vmid))
}

/// `path` is below `/cluster/ha`.
pub(crate) fn dispatch(shared: &Arc<Shared>, request: &Request, path: &[&str]) -> Result<Value, Refusal> {
    let mut cluster = shared.cluster();
    if cluster.version == Version::Pve8 && path.first() == Some(&"rules") {
        return Err(request.not_implemented());
    }
    let is_read = request.method == "GET";
    cluster.require("/", if is_read { "Sys.Audit" } else { "Sys.Console" })?;
    let answer = match path {
        ["status", "current"] if is_read => manager::status(&cluster),
        ["status", "manager_status"] if is_read => manager::own_status(&cluster),
        ["resources", rest @ ..] => resources::dispatch(&mut cluster, request, rest)?,
        ["groups", rest @ ..] => groups::dispatch(&mut cluster, request, rest)?,
        ["rules", rest @ ..] => rules::dispatch(&mut cluster, request, rest)?,
        _ => return Err(request.not_implemented()),
    };
    let affected: Vec<u32> =
        cluster.guests().map(|(vmid, _)| vmid).filter(|vmid| !is_read && cluster.ha.manages(*vmid)).collect();
    drop(cluster);
    affected.into_iter().for_each(|vmid| manager::request(shared, vmid, Command::Review));
    Ok(answer)
}
