//! What the fleet file of someone with a scope may say. There is no I/O here.
//!
//! What it says of machines outside the scope does not matter, since they never get this revision.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use fleetd_provision::first_boot::password_secrets;
use fleetd_provision::fleet::{Fleet, Hook, Machine};
use fleetd_provision::vm::VmSpec;
use fleetd_shared::names::NodeId;
use serde_json::{Value, json};

use crate::api::Scope;

/// What a name means to a scope before the change.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Standing {
    Inside,
    Outside,
    Unused,
}

/// The machines that exist or are published, each with its declared or reported address.
type Known = BTreeMap<NodeId, Option<IpAddr>>;

/// The error says what the directory does, like `takes web-01 out of the scope`.
type Verdict = Result<(), String>;

pub(super) fn check(
    scope: &Scope,
    asked: &Fleet,
    published: &Fleet,
    known: &Known,
    standing: impl Fn(&NodeId) -> Standing,
) -> Verdict {
    check_fleet(scope, asked, published)?;
    let (inside, outside) = published.machines.iter().partition(|(id, _)| standing(id) == Standing::Inside);
    let mut precedent = Precedent::of(inside, outside);
    let others = known.iter().filter(|(id, _)| standing(id) == Standing::Outside);
    let reported = others.flat_map(|(_, address)| *address).filter(|address| !precedent.addresses.contains(address));
    precedent.others_addresses.extend(reported);
    for (id, machine) in &asked.machines {
        match (standing(id), scope.has(machine, None)) {
            (Standing::Inside, true) => {}
            (Standing::Unused, true) => check_new(id, machine, known)?,
            (Standing::Inside, false) => return Err(format!("takes {id} out of the scope")),
            (Standing::Outside, true) => return Err(format!("puts {id} in the scope")),
            (Standing::Outside | Standing::Unused, false) => continue,
        }
        precedent.check(scope, id, machine)?;
        precedent.check_hooks(id, machine, |runner| standing(runner) == Standing::Outside)?;
    }
    Ok(())
}

/// These are read from a working copy while it is planned and applied.
fn check_fleet(scope: &Scope, asked: &Fleet, published: &Fleet) -> Verdict {
    let [new, old] = [asked, published].map(|fleet| &fleet.settings);
    if (&new.name, &new.domain, new.fqdn_ids, &new.servers) != (&old.name, &old.domain, old.fqdn_ids, &old.servers) {
        return Err("changes the fleet's name, domain or server".into());
    }
    for (id, machine) in &asked.machines {
        if machine.is_node.as_ref() != published.machines.get(id).and_then(|old| old.is_node.as_ref()) {
            return Err(format!("changes `is_node` of {id}"));
        }
    }
    let mut shared_sites = asked.sites.keys().filter(|site| !scope.sites.contains(*site));
    match shared_sites.find(|site| asked.own_networks(site) != published.own_networks(site)) {
        Some(site) => Err(format!("changes the networks of the site {site}")),
        None => Ok(()),
    }
}

/// A host has whatever its name matches in the fleet's top files. A VM that those files do not declare gets nothing.
fn check_new(id: &NodeId, machine: &Machine, known: &Known) -> Verdict {
    if machine.vm.is_none() {
        return Err(format!("adds the host {id}"));
    }
    match known.keys().find(|other| *other != id && other.host() == id.host()) {
        Some(_) => Err(format!("gives {id} the short name of another machine")),
        None => Ok(()),
    }
}

/// What the published files give to the machines inside the scope, and to the others.
struct Precedent<'a> {
    uses: BTreeSet<Use>,
    hooks: BTreeSet<&'a Hook>,
    passwords: BTreeSet<String>,
    addresses: BTreeSet<IpAddr>,
    others_tags: BTreeSet<&'a String>,
    others_addresses: BTreeSet<IpAddr>,
}

impl<'a> Precedent<'a> {
    fn of(inside: Vec<(&'a NodeId, &'a Machine)>, outside: Vec<(&'a NodeId, &'a Machine)>) -> Self {
        let own_tags: BTreeSet<&String> = inside.iter().flat_map(|(_, machine)| &machine.tags).collect();
        let others = || outside.iter().map(|(_, machine)| *machine);
        let own = || inside.iter().map(|(_, machine)| *machine);
        Self {
            hooks: own().flat_map(Machine::hooks).collect(),
            passwords: own().flat_map(passwords).collect(),
            addresses: own().flat_map(addresses).collect(),
            uses: own().flat_map(|machine| &machine.vm).flat_map(|vm| uses(&vm.spec)).collect(),
            others_tags: others().flat_map(|machine| &machine.tags).filter(|tag| !own_tags.contains(tag)).collect(),
            others_addresses: others().flat_map(addresses).collect(),
        }
    }

    fn check(&self, scope: &Scope, id: &NodeId, machine: &Machine) -> Verdict {
        if let Some(tag) = machine.tags.iter().find(|tag| self.others_tags.contains(tag) && !scope.tags.contains(*tag))
        {
            return Err(format!("gives {id} the tag {tag}"));
        }
        if let Some(address) = addresses(machine).find(|address| self.others_addresses.contains(address)) {
            return Err(format!("gives {id} another machine's address {address}"));
        }
        // First boot takes a password from the published files, by its name.
        if let Some(name) = passwords(machine).find(|name| !self.passwords.contains(name)) {
            return Err(format!("makes the secret `{name}` a password on {id}"));
        }
        let on_shared_site = machine.vm.iter().filter(|vm| !scope.sites.contains(&vm.spec.site));
        match on_shared_site.flat_map(|vm| uses(&vm.spec)).find(|wanted| !self.uses.contains(wanted)) {
            Some(Use { field, .. }) => Err(format!("gives {id} a `{field}` that no machine in the scope has")),
            None => Ok(()),
        }
    }

    /// A hook that runs outside the scope, as on a shared balancer, must be a published one. It then runs the published
    /// states too.
    fn check_hooks(&self, id: &NodeId, machine: &Machine, is_outside: impl Fn(&NodeId) -> bool) -> Verdict {
        let mut runners = machine.hooks().filter(|hook| !self.hooks.contains(hook)).flat_map(|hook| &hook.on);
        match runners.find(|runner| is_outside(runner)) {
            Some(runner) => Err(format!("has a hook of {id} run on {runner}")),
            None => Ok(()),
        }
    }
}

fn passwords(machine: &Machine) -> impl Iterator<Item = String> {
    machine.vm.iter().flat_map(|vm| password_secrets(&vm.spec.cloud_config))
}

fn addresses(machine: &Machine) -> impl Iterator<Item = IpAddr> {
    machine.vm.iter().flat_map(|vm| vm.spec.addresses()).map(|(address, _)| address).chain(machine.address)
}

/// Something of a site that a VM gets, and through which it could reach the site's other guests.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Use {
    site: String,
    field: &'static str,
    value: String,
}

fn uses(spec: &VmSpec) -> Vec<Use> {
    let mut found = Vec::new();
    let mut add = |field, value: Value| found.push(Use { site: spec.site.clone(), field, value: value.to_string() });
    add("site", Value::Null);
    add("pool", json!(spec.pool));
    match spec.imported {
        true => add("imported", json!([spec.name, spec.guest_id])),
        false => add("template", json!([spec.template, spec.image, spec.installer])),
    }
    spec.cdrom.iter().for_each(|image| add("cdrom", json!(image)));
    let disks = spec.disks.values().map(|disk| &disk.options).chain([&spec.boot_disk]);
    disks.flat_map(|options| &options.storage).for_each(|storage| add("storage", json!(storage)));
    for link in spec.nics.iter().map(|nic| &nic.link) {
        add("network", json!([link.bridge, link.vlan]));
        add("nics", json!(link.options));
        link.mac.iter().for_each(|mac| add("mac", json!(mac)));
    }
    spec.pci.keys().for_each(|mapping| add("pci", json!(mapping)));
    spec.usb.iter().for_each(|mapping| add("usb", json!(mapping)));
    spec.backups.iter().for_each(|job| add("backup", json!(job)));
    spec.options.iter().for_each(|option| add("options", json!(option)));
    for access in spec.container.iter().flat_map(|container| container.access_to_node()) {
        add("privileged`, `binds`, `devices` or `id_map", json!(access));
    }
    found
}

#[cfg(test)]
mod tests;
