//! The fleet in the shapes that Ansible reads. There is no I/O here.

use std::collections::BTreeMap;

use fleetd_daemon::api::{InventoryHost, PlaybookPlan};
use fleetd_shared::JsonMap;
use serde_json::{Value, json};

/// What an inventory script prints for `--list`.
pub fn dynamic(hosts: &[InventoryHost]) -> Value {
    let mut listing: Value = groups(hosts).into_iter().map(|(group, names)| (group, json!({"hosts": names}))).collect();
    listing["_meta"] = json!({"hostvars": hosts.iter().map(|host| (&host.name, variables(host))).collect::<Value>()});
    listing
}

/// An inventory file, with the variables that these machines' declarations add.
pub fn file(hosts: &[InventoryHost], plans: &[&PlaybookPlan]) -> Value {
    let host = |host: &InventoryHost| {
        let declared =
            plans.iter().filter(|plan| plan.id.as_str() == host.name).flat_map(|plan| plan.playbook.vars.clone());
        (host.name.clone(), variables(host).into_iter().chain(declared).collect::<JsonMap>())
    };
    let group = |(group, names): (String, Vec<&str>)| {
        (group, json!({"hosts": names.into_iter().map(|name| (name, Value::Null)).collect::<Value>()}))
    };
    let children: Value = groups(hosts).into_iter().map(group).collect();
    json!({"all": {"hosts": hosts.iter().map(host).collect::<Value>(), "children": children}})
}

fn groups(hosts: &[InventoryHost]) -> BTreeMap<String, Vec<&str>> {
    let mut groups: BTreeMap<String, Vec<&str>> = BTreeMap::new();
    for host in hosts {
        let power = host.running.map(|running| if running { "running" } else { "stopped" });
        let plain =
            [Some(if host.managed { "managed" } else { "unmanaged" }), power].into_iter().flatten().map(String::from);
        let tags = host.tags.iter().map(|tag| format!("tag_{tag}"));
        for group in plain.chain(tags).chain(host.site.iter().map(|site| format!("site_{site}"))) {
            groups.entry(group.replace(|c: char| !c.is_ascii_alphanumeric(), "_")).or_default().push(&host.name);
        }
    }
    groups
}

pub fn variables(host: &InventoryHost) -> JsonMap {
    // A new VM's host key cannot be known beforehand, and a rebuilt one's must not clash with its predecessor's.
    let host_key = |instance| format!("-o StrictHostKeyChecking=accept-new -o HostKeyAlias={instance}");
    let variables = [
        ("ansible_host", json!(host.address)),
        ("ansible_user", json!(host.user)),
        ("ansible_ssh_extra_args", json!(host.instance.as_ref().map(host_key))),
        ("fleetd_site", json!(host.site)),
        ("fleetd_hypervisor", json!(host.hypervisor)),
        ("fleetd_vmid", json!(host.guest_id)),
        ("grains", json!(Some(&host.grains).filter(|grains| !grains.is_empty()))),
    ];
    variables
        .into_iter()
        .filter(|(_, value)| !value.is_null())
        .map(|(name, value)| (name.into(), inert(value)))
        .collect()
}

/// Ansible evaluates Jinja in an inventory's values, on the operator's machine. What a machine says must stay text.
fn inert(value: Value) -> Value {
    let is_plain = |text: &str| !text.contains('{') && !text.starts_with("#jinja2");
    match value {
        Value::String(text) if !is_plain(&text) => json!({"__ansible_unsafe": text}),
        Value::Array(items) => items.into_iter().map(inert).collect(),
        Value::Object(entries) => (entries.into_iter())
            .filter(|(key, _)| is_plain(key) && !key.starts_with("__ansible"))
            .map(|(key, value)| (key, inert(value)))
            .collect(),
        other => other,
    }
}
