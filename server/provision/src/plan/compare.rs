//! How an existing VM differs from its declaration.

use std::collections::BTreeSet;

use fleetd_shared::diagnostic::Diagnostic;

use super::{Change, Impact, Settings};
use crate::fleet::DeclaredVm;
use crate::vm::{Addressing, Vm, VmSpec};

pub(super) fn change(field: &str, from: Option<String>, to: String, impact: Impact) -> Option<Change> {
    (from.as_ref() != Some(&to)).then(|| Change { field: field.into(), from, to, impact })
}

pub(super) fn link(bridge: &str, vlan: Option<u16>) -> String {
    vlan.map_or_else(|| bridge.into(), |vlan| format!("{bridge}, VLAN {vlan}"))
}

pub(super) fn tags(tags: &BTreeSet<String>) -> String {
    if tags.is_empty() { "none".into() } else { tags.iter().cloned().collect::<Vec<_>>().join(", ") }
}

/// The tags that a VM should have: the declared ones, and any that someone else put there.
pub fn wanted_tags(
    present: &BTreeSet<String>,
    applied: &BTreeSet<String>,
    declared: &BTreeSet<String>,
) -> BTreeSet<String> {
    present.difference(applied).chain(declared).cloned().collect()
}

/// Only what is declared is compared.
pub(super) fn in_place(
    declared: &DeclaredVm,
    applied: &VmSpec,
    settings: &Settings,
) -> Result<Vec<Change>, Diagnostic> {
    fn compare<T: ToString>(field: &str, present: Option<T>, wanted: Option<T>, impact: Impact) -> Option<Change> {
        change(field, Some(present?.to_string()), wanted?.to_string(), impact)
    }
    let spec = &declared.spec;
    // Storage rounds sizes up, so a disk that is larger than declared is a mistake only if the file now asks for less.
    let grows = spec.disk.filter(|wanted| settings.disk.is_some_and(|present| present < *wanted));
    if let Some((wanted, present)) =
        spec.disk.zip(settings.disk).filter(|(wanted, present)| wanted < present && spec.disk != applied.disk)
    {
        let shrinks = declared
            .place_of("disk")
            .error(format!("the disk of {} has {present}, and cannot shrink to {wanted}", spec.name));
        return Err(shrinks.hint("ask for at least what it has, or destroy the VM and apply again"));
    }
    let restart = if settings.running { Impact::NeedsReboot } else { Impact::Live };
    let present_tags = settings.tags.as_ref();
    let changes = [
        compare("cores", settings.cores, spec.cores, restart),
        compare("memory", settings.memory, spec.memory, restart),
        compare("disk", settings.disk, grows, Impact::Live),
        compare(
            "network",
            settings.link.as_ref().map(|(bridge, vlan)| link(bridge, *vlan)),
            spec.nic.as_ref().filter(|_| keeps_address(spec, applied)).map(|nic| link(&nic.bridge, nic.vlan)),
            Impact::Live,
        ),
        compare(
            "tags",
            present_tags.map(tags),
            present_tags.map(|present| tags(&wanted_tags(present, &applied.tags, &spec.tags))),
            Impact::Live,
        ),
        compare("power", Some(if settings.running { "running" } else { "stopped" }), Some("running"), Impact::Live),
    ];
    Ok(changes.into_iter().flatten().collect())
}

/// Whether the address that first boot set is still the declared one. If not, a new bridge would cut the guest off.
fn keeps_address(declared: &VmSpec, applied: &VmSpec) -> bool {
    let given = applied.nic.as_ref().map_or(Addressing::Dhcp, |nic| nic.addressing);
    match (declared.nic.as_ref().map(|nic| nic.addressing), given) {
        (Some(Addressing::Pool { first, last, .. }), Addressing::Static(address)) => {
            (first..=last).contains(&address.addr())
        }
        (wanted, given) => wanted.is_none_or(|wanted| wanted == given),
    }
}

/// Differences in what only creation or first boot sets.
pub fn needs_rebuild(declared: &VmSpec, vm: &Vm) -> Vec<Change> {
    let applied = &vm.spec;
    let compare = |field, from: Option<String>, to: Option<String>| change(field, from, to?, Impact::NeedsRebuild);
    let addressing = |spec: &VmSpec| spec.nic.as_ref().map(|nic| nic.addressing);
    let routing = |spec: &VmSpec| spec.nic.as_ref().map(|nic| (nic.gateway, nic.dns.clone()));
    let edited = |field, differs: bool| compare(field, None, differs.then(|| "edited".into()));
    let changes = [
        compare("site", Some(applied.site.clone()), Some(declared.site.clone())),
        compare("vmid", vm.vmid.map(|vmid| vmid.to_string()), declared.vmid.map(|vmid| vmid.to_string())),
        compare("template", applied.template.clone(), declared.template.clone()),
        compare("node", applied.node.clone(), declared.node.clone().filter(|node| Some(node) != vm.node.as_ref())),
        compare(
            "ip",
            addressing(applied).map(|ip| ip.to_string()),
            addressing(declared).filter(|_| !keeps_address(declared, applied)).map(|ip| ip.to_string()),
        ),
        edited("gateway or dns", declared.nic.is_some() && routing(declared) != routing(applied)),
        edited("users or cloud_init", declared.cloud_config != applied.cloud_config),
        compare("agent", Some((!applied.agentless).to_string()), Some((!declared.agentless).to_string())),
    ];
    changes.into_iter().flatten().collect()
}

/// The applied spec with the fields that can change in place taken from the declared one.
pub(super) fn updated(declared: &VmSpec, applied: &VmSpec) -> VmSpec {
    let mut spec = applied.clone();
    (spec.cores, spec.memory, spec.disk) = (declared.cores, declared.memory, declared.disk);
    (spec.tags, spec.auto_accept) = (declared.tags.clone(), declared.auto_accept);
    if let Some(wanted) = declared.nic.as_ref().filter(|_| keeps_address(declared, applied)) {
        let nic = spec.nic.get_or_insert_with(|| wanted.clone());
        (nic.bridge, nic.vlan) = (wanted.bridge.clone(), wanted.vlan);
    }
    spec
}
