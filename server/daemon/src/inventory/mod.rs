//! Every machine that someone might want to log in to: the fleet's own, and the other VMs of its sites.

mod listing;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use fleetd_shared::names::NodeId;
use futures_util::future::join_all;

pub(crate) use self::listing::Listings;
use crate::api::{Inventory, InventoryHost, KeyState, Scope};
use crate::registry::Registry;

pub(crate) async fn all(registry: &Arc<Registry>, listings: &Listings, scope: Option<&Scope>) -> Inventory {
    let mut ids = registry.known_ids(None);
    let is_host =
        |id: &NodeId| registry.revisions.of_or_empty(id).fleet.machines.get(id).is_some_and(|it| it.vm.is_none());
    ids.extend(registry.revisions.declared_ids().into_iter().filter(is_host));
    let mut hosts: BTreeMap<String, InventoryHost> =
        ids.iter().map(|id| (id.to_string(), machine(registry, id))).collect();

    let sites = registry.revisions.site_names();
    let listings = join_all(sites.iter().map(|site| listings.of_site(registry, site, Duration::ZERO))).await;
    for vm in listings
        .iter()
        .filter(|listing| listing.error.is_none())
        .flat_map(|listing| &listing.vms)
        .flat_map(|vms| &**vms)
    {
        // Proxmox lets two VMs have one name.
        let place = [vm.site.clone(), vm.guest_id.map(|guest_id| guest_id.to_string())].into_iter().flatten();
        let name = match hosts.contains_key(&vm.name) && !vm.managed {
            true => place.fold(vm.name.clone(), |name, part| format!("{name}-{part}")),
            false => vm.name.clone(),
        };
        hosts.insert(name.clone(), InventoryHost { name, ..vm.clone() });
    }
    for id in &ids {
        let claimed = registry.claimed_grains(id);
        let grains = registry.subject(id, &registry.revisions.of_or_empty(id), claimed).grains;
        hosts.entry(id.to_string()).and_modify(|host| host.grains = grains);
    }
    let failures = listings.into_iter().filter_map(|listing| Some(format!("{}; run `fleetd doctor`", listing.error?)));
    let doubts = drop_doubtful_addresses(registry, &ids, &mut hosts).into_iter();
    let doubts = doubts.filter(|(id, _)| registry.is_in_scope(scope, id)).map(|(_, doubt)| doubt);
    let warnings = failures.chain(doubts).collect();
    hosts.retain(|name, host| match (scope, host.managed) {
        (None, _) => true,
        (Some(_), true) => name.parse().is_ok_and(|id| registry.is_in_scope(scope, &id)),
        (Some(scope), false) => host.site.as_ref().is_some_and(|site| scope.sites.contains(site)),
    });
    Inventory { hosts: hosts.into_values().collect(), warnings }
}

/// A machine must not be able to send its playbook to another, or to the operator's own.
fn drop_doubtful_addresses(
    registry: &Registry,
    ids: &BTreeSet<NodeId>,
    hosts: &mut BTreeMap<String, InventoryHost>,
) -> Vec<(NodeId, String)> {
    let mut holders: HashMap<IpAddr, usize> = HashMap::new();
    hosts.values().filter_map(|host| host.address).for_each(|address| *holders.entry(address).or_default() += 1);
    let mut doubt = |id: &NodeId| {
        let host = hosts.get_mut(id.as_str())?;
        let is_claimed = registry.declared_address(id, Some(&registry.revisions.of_or_empty(id))).is_none();
        let enrolled_from = |address: IpAddr| {
            registry
                .keys
                .get(id)
                .is_some_and(|it| it.keys.iter().any(|key| key.state == KeyState::Accepted && key.from == address))
        };
        let is_doubtful = |address: &mut IpAddr| {
            (address.to_canonical() != *address
                || address.is_loopback()
                || address.is_unspecified()
                || holders[address] > 1)
                && is_claimed
                && !enrolled_from(*address)
        };
        let address = host.address.take_if(is_doubtful)?;
        Some((id.clone(), format!("{id} says that it is at {address}, which is not its alone; give it an `ip`")))
    };
    ids.iter().filter_map(&mut doubt).collect()
}

/// What the server knows without asking a hypervisor, and without grains.
fn machine(registry: &Registry, id: &NodeId) -> InventoryHost {
    let (revision, record) = (registry.revisions.of_or_empty(id), registry.vms.get(id));
    let (declared, vm) = (revision.fleet.machines.get(id), record.as_ref().map(|record| &record.vm));
    InventoryHost {
        name: id.to_string(),
        managed: true,
        address: registry.address_of(id, Some(&revision)),
        user: declared.and_then(|machine| machine.login.clone()),
        site: registry.site_of(id, Some(&revision)),
        hypervisor: vm.and_then(|vm| vm.node.clone()),
        kind: vm.map(|vm| vm.spec.kind()),
        guest_id: vm.and_then(|vm| vm.guest_id),
        instance: vm.filter(|vm| !vm.spec.imported).map(|vm| vm.instance.clone()),
        tags: declared.map(|machine| machine.tags.clone()).unwrap_or_default(),
        ..InventoryHost::default()
    }
}
