//! The addresses of a guest's NICs: those from a pool, and those that its hypervisor sets at each start.

use std::collections::BTreeMap;
use std::net::IpAddr;

use fleetd_shared::diagnostic::Diagnostic;
use ipnet::{IpAddrRange, IpNet, Ipv4AddrRange, Ipv6AddrRange};

use super::compare::{change, nic_field};
use super::{Change, Impact, Planner, Settings, VmPlan};
use crate::fleet::DeclaredVm;
use crate::fleet::network::is_usable;
use crate::vm::{Addressing, Nic, Vm, VmSpec};

impl Planner<'_> {
    /// From their networks' pools. A VM that is made again keeps those that it had.
    pub(super) fn give_addresses(
        &mut self,
        plan: &VmPlan,
        declared: &DeclaredVm,
        spec: &mut VmSpec,
        earlier: Option<&Vm>,
    ) -> Result<(), Diagnostic> {
        for (number, nic) in spec.nics.iter_mut().enumerate() {
            let Addressing::Pool { first, last, prefix } = nic.addressing else { continue };
            let kept = earlier
                .and_then(|vm| vm.spec.nics.get(number)?.addressing.address())
                .filter(|ip| (first..=last).contains(ip));
            let is_free = |ip: &IpAddr| !self.addresses.contains(ip) && !nic.dns.contains(ip);
            let candidates = kept.into_iter().chain(range(first, last).filter(is_free));
            let address = candidates
                .filter_map(|ip| IpNet::new(ip, prefix).ok())
                .find(|address| is_usable(*address) && Some(address.addr()) != nic.gateway);
            let exhausted = || {
                declared
                    .place_of("network")
                    .error(format!("the pool has no address left for {}", plan.id))
                    .hint("widen it")
            };
            let address = address.ok_or_else(exhausted)?;
            self.addresses.insert(address.addr());
            nic.addressing = Addressing::Static(address);
        }
        Ok(())
    }

    /// Where the hypervisor sets them, the declared addresses take the place of those of first boot.
    pub(super) fn readdress(
        &mut self,
        plan: &VmPlan,
        declared: &DeclaredVm,
        spec: &mut VmSpec,
        vm: &Vm,
        settings: &Settings,
    ) -> Result<(), Diagnostic> {
        let Some(present) = settings.ip_settings.as_ref().filter(|_| !spec.ignore.contains("nics")) else {
            return Ok(());
        };
        spec.nics = declared.spec.nics.clone();
        keep_gateways(spec, present);
        self.give_addresses(plan, declared, spec, Some(vm))
    }
}

/// The network that an import declares knows no gateway.
fn keep_gateways(spec: &mut VmSpec, present: &BTreeMap<usize, Nic>) {
    if !spec.imported {
        return;
    }
    for (number, present) in present {
        let Some(nic) = spec.nics.get_mut(*number) else { continue };
        (nic.gateway, nic.gateway6) = (nic.gateway.or(present.gateway), nic.gateway6.or(present.gateway6));
    }
}

/// Whether a guest that is adopted under this declaration would keep the addresses that it has.
pub fn keeps_addresses(declared: &VmSpec, settings: &Settings) -> bool {
    let mut spec = declared.clone();
    settings.ip_settings.iter().for_each(|present| keep_gateways(&mut spec, present));
    changes(&spec, settings, Impact::NeedsReboot).is_empty()
}

/// `restart` is the impact of what a running guest takes only when it starts.
pub(super) fn changes(wanted: &VmSpec, settings: &Settings, restart: Impact) -> Vec<Change> {
    let Some(present) = &settings.ip_settings else { return Vec::new() };
    let mut changes = Vec::new();
    for (number, nic) in wanted.nics.iter().enumerate() {
        let from = present.get(&number).map(|present| present.addresses());
        let impact = if from.is_some() { restart } else { Impact::Live };
        changes.push(change(&nic_field("ip", number), from, nic.addresses(), impact));
    }
    let compare = |field, present: Option<String>, wanted: Option<String>| {
        change(field, Some(present.unwrap_or("the node's".into())), wanted?, restart)
    };
    changes.push(compare("dns", settings.name_servers.clone(), wanted.name_servers()));
    changes.push(compare("domain", settings.search_domain.clone(), wanted.search_domain().cloned()));
    changes.into_iter().flatten().collect()
}

/// For a guest that goes on running. A NIC whose addresses would change stays whole as it is, with
/// its name servers, so that the guest is neither cut off nor looked for at an address that it does not have yet.
pub(super) fn keep_until_restart(spec: &mut VmSpec, settings: &Settings) {
    let Some(present) = settings.ip_settings.as_ref().filter(|_| !spec.ignore.contains("nics")) else { return };
    for (number, nic) in spec.nics.iter_mut().enumerate() {
        if let Some(present) = present.get(&number).filter(|present| nic.needs_restart_from(present)) {
            *nic = present.clone();
        }
    }
}

fn range(first: IpAddr, last: IpAddr) -> impl Iterator<Item = IpAddr> {
    let range: Option<IpAddrRange> = match (first, last) {
        (IpAddr::V4(first), IpAddr::V4(last)) => Some(Ipv4AddrRange::new(first, last).into()),
        (IpAddr::V6(first), IpAddr::V6(last)) => Some(Ipv6AddrRange::new(first, last).into()),
        _ => None,
    };
    range.into_iter().flatten()
}
