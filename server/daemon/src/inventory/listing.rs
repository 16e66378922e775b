//! Every VM of a site as its hypervisor lists it, for `/sd/vms` and the inventory.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fleetd_provision::providers::{Guest, Provider};
use fleetd_provision::vm::GuestKind;
use fleetd_shared::limits;
use fleetd_shared::names::NodeId;
use fleetd_shared::sync::lock;
use futures_util::{StreamExt, stream};
use tokio::time::{Instant, timeout, timeout_at};

use crate::api::InventoryHost;
use crate::registry::Registry;
use crate::revisions::Revision;
use crate::vms::identity;

const LOOKUPS_AT_ONCE: usize = 16;
/// A guest agent that hangs must not cost the others their listing.
const LOOKUP_TIME: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(crate) struct Listings(Mutex<HashMap<String, Arc<tokio::sync::Mutex<Listing>>>>);

#[derive(Clone, Default)]
pub(crate) struct Listing {
    /// From the last attempt that worked, if one has.
    pub vms: Option<Arc<Vec<InventoryHost>>>,
    /// Why the last attempt failed.
    pub error: Option<String>,
    tried: Option<Instant>,
}

impl Listings {
    /// Those who ask together share one attempt, which goes on even if they give up.
    pub async fn of_site(&self, registry: &Arc<Registry>, site: &str, freshness: Duration) -> Listing {
        let slot = lock(&self.0).entry(site.into()).or_default().clone();
        let (registry, site, asked) = (registry.clone(), site.to_owned(), Instant::now());
        let refresh = async move {
            let mut listing = slot.lock().await;
            if listing.tried.is_none_or(|tried| tried + freshness < asked) {
                let before = listing.vms.clone().unwrap_or_default();
                let listed = timeout(limits::LISTING_TIME, list(&registry, &site, &before)).await;
                match listed.unwrap_or_else(|_| Err("it did not answer in time".into())) {
                    Ok(vms) => (listing.vms, listing.error) = (Some(Arc::new(vms)), None),
                    Err(error) => listing.error = Some(format!("the site {site} is not listed: {error}")),
                }
                listing.tried = Some(Instant::now());
            }
            listing.clone()
        };
        tokio::spawn(refresh)
            .await
            .unwrap_or_else(|error| Listing { error: Some(error.to_string()), ..Listing::default() })
    }
}

async fn list(registry: &Registry, site: &str, before: &[InventoryHost]) -> Result<Vec<InventoryHost>, String> {
    let (revision, provider) = registry.vms.sites.current(site)?;
    let records =
        registry.vms.all().into_iter().filter(|(_, record)| record.vm.spec.site == site && record.holds_its_vm());
    let ours: BTreeMap<_, NodeId> =
        records.map(|(id, record)| (identity(record.vm.guest_id, Some(&record.vm.spec.name)), id)).collect();
    let deadline = Instant::now() + limits::LISTING_TIME - LOOKUP_TIME;
    let mut guests = provider.guests().await.map_err(|error| error.to_string())?;
    // Others' containers are mostly appliances, which no playbook for all hosts and no scrape is meant for.
    guests
        .retain(|guest| guest.kind == GuestKind::Vm || ours.contains_key(&identity(guest.guest_id, Some(&guest.name))));
    let lookups: Vec<_> = (guests.iter())
        .map(|guest| {
            let id = ours.get(&identity(guest.guest_id, Some(&guest.name)));
            describe(registry, &revision, &*provider, site, guest, id, deadline)
        })
        .collect();
    let mut vms: Vec<InventoryHost> = stream::iter(lookups).buffered(LOOKUPS_AT_ONCE).collect().await;
    // A VM that has crashed cannot tell its address, and must stay the same target.
    for vm in vms.iter_mut().filter(|vm| vm.address.is_none() && !vm.managed) {
        vm.address =
            before.iter().find(|old| (old.guest_id, &old.name) == (vm.guest_id, &vm.name)).and_then(|old| old.address);
    }
    Ok(vms)
}

async fn describe(
    registry: &Registry,
    revision: &Revision,
    provider: &dyn Provider,
    site: &str,
    guest: &Guest,
    id: Option<&NodeId>,
    deadline: Instant,
) -> InventoryHost {
    let declared = id.map(|id| super::machine(registry, id));
    let mut vm = declared.unwrap_or_else(|| InventoryHost { name: host_name(&guest.name), ..InventoryHost::default() });
    (vm.site, vm.hypervisor, vm.guest_id) = (Some(site.into()), Some(guest.node.clone()), guest.guest_id);
    (vm.kind, vm.running) = (Some(guest.kind), Some(guest.running));
    vm.tags.extend(guest.tags.iter().cloned());
    if vm.address.is_none()
        && let Ok(Ok(found)) = timeout_at(deadline.min(Instant::now() + LOOKUP_TIME), provider.access(guest)).await
    {
        vm.address = by_subnet(revision, site, &found.addresses);
        vm.user = vm.user.or(found.user);
    }
    vm
}

/// libvirt allows names that neither Prometheus nor Ansible would take for a host.
fn host_name(name: &str) -> String {
    name.replace(|c: char| !c.is_ascii_alphanumeric() && !"._-".contains(c), "-")
}

/// A rule of `discovery.address` first, then the site's declared networks, then the first NIC.
fn by_subnet(revision: &Revision, site: &str, addresses: &[IpAddr]) -> Option<IpAddr> {
    let rules = &revision.fleet.settings.discovery.address;
    let by_rule = rules.iter().find_map(|rule| addresses.iter().find(|ip| rule.matches("", **ip)));
    let networks =
        || revision.fleet.networks.values().filter(|network| network.site.as_ref().is_none_or(|its| its == site));
    let by_network = || addresses.iter().find(|ip| networks().any(|network| network.contains(**ip)));
    by_rule.or_else(by_network).or(addresses.first()).copied()
}
