//! From what a hypervisor has to declarations whose plan is empty. There is no I/O here.

use std::collections::BTreeMap;
use std::net::IpAddr;

use fleetd_provision::fleet::{Fleet, dns_name, tag_name};
use fleetd_provision::plan::{Settings, UnmanagedGuest};
use fleetd_provision::providers::GuestId;
use fleetd_provision::vm::{Addressing, Link};
use fleetd_shared::names::NodeId;
use fleetd_shared::units::{GIB, MIB, Size};
use ipnet::IpNet;
use serde_json::{Value, json};

pub struct Declarations<'a> {
    fleet: &'a Fleet,
    with_agent: bool,
    /// The networks among `entries`, by site and bridge.
    networks: BTreeMap<(String, String), (String, Option<IpNet>)>,
    /// Each with its section and name.
    pub entries: Vec<(&'static str, String, Value)>,
    pub ids: Vec<NodeId>,
}

impl<'a> Declarations<'a> {
    pub fn new(fleet: &'a Fleet, with_agent: bool) -> Self {
        Self { fleet, with_agent, networks: BTreeMap::new(), entries: Vec::new(), ids: Vec::new() }
    }

    /// A network that gives this link, with the addresses that it allows.
    fn network(&self, site: &str, bridge: &str, vlan: Option<u16>) -> Option<(String, Option<IpNet>)> {
        let declared = self.fleet.networks.iter().filter(|(_, network)| {
            let link = &network.nic.link;
            network.site.as_ref().is_none_or(|only| only == site)
                && link.bridge == bridge
                && (link.vlan.is_none() || link.vlan == vlan)
        });
        let best = declared
            .max_by_key(|(_, network)| network.nic.link.vlan == vlan)
            .map(|(name, network)| (name.clone(), network.cidr));
        best.or_else(|| self.networks.get(&(site.into(), bridge.into())).cloned())
    }

    pub fn add_network(&mut self, site: &str, bridge: &str, address: Option<IpNet>, gateway: Option<IpAddr>) {
        if self.network(site, bridge, None).is_none() {
            let is_taken =
                self.fleet.networks.contains_key(bridge) || self.networks.keys().any(|(_, other)| other == bridge);
            let name = if is_taken { format!("{site}-{bridge}") } else { bridge.into() };
            let cidr = address.map(|address| address.trunc());
            self.entries.push((
                "networks",
                name.clone(),
                given(json!({"site": site, "bridge": bridge, "cidr": cidr, "gateway": gateway})),
            ));
            self.networks.insert((site.into(), bridge.into()), (name, cidr));
        }
    }

    fn nic(&mut self, site: &str, link: &Link, addressing: Option<&Addressing>) -> Value {
        if self.network(site, &link.bridge, link.vlan).is_none() {
            self.add_network(site, &link.bridge, None, None);
        }
        let (network, cidr) = self.network(site, &link.bridge, link.vlan).unwrap_or_default();
        let fits = |addressing: &&Addressing| {
            addressing.address().is_some_and(|ip| cidr.is_none_or(|cidr| cidr.contains(&ip)))
        };
        let ip = addressing.filter(fits).unwrap_or(&Addressing::Dhcp).to_string();
        given(json!({"network": network, "ip": ip, "vlan": link.vlan, "mac": link.mac}))
    }

    fn id_of(&self, name: &str) -> Option<NodeId> {
        let domain =
            self.fleet.settings.domain.as_ref().filter(|_| self.fleet.settings.fqdn_ids && !name.contains('.'));
        let id: NodeId = domain.map_or(dns_name(name).ok()?, |domain| format!("{name}.{domain}")).parse().ok()?;
        (!self.fleet.machines.contains_key(&id) && !self.ids.contains(&id)).then_some(id)
    }

    /// A VM whose own name cannot be used is named after its id, and keeps its name on the hypervisor.
    pub fn add_vm(&mut self, site: &str, guest: &UnmanagedGuest, settings: &Settings) -> Result<(), String> {
        let mut declared =
            self.fleet.machines.iter().filter_map(|(id, machine)| Some((id, &machine.vm.as_ref()?.spec)));
        if let Some((id, _)) =
            declared.find(|(_, spec)| spec.imported && spec.site == site && guest.is_declared_as(spec))
        {
            return Err(format!("it is already declared; `fleetd apply {id}` adopts it"));
        }
        let mut names =
            guest.name.clone().into_iter().chain(guest.guest_id.map(|guest_id| format!("{site}-{guest_id}")));
        let (id, name) = names
            .find_map(|name| Some((self.id_of(&name)?, name)))
            .ok_or("its name is taken, or is not a host name; rename it on the hypervisor")?;
        let links =
            (0..).map_while(|number| Some((settings.nics.as_ref()?.get(&number)?, settings.addressing.get(&number))));
        let nics: Vec<Value> = links.map(|(link, addressing)| self.nic(site, link, addressing)).collect();
        let disks: Value = settings
            .disks
            .iter()
            .flatten()
            .filter_map(|(slot, size)| Some((slot.clone(), exact(Some(*size))?)))
            .collect();
        let fields = json!({
            "site": site,
            "imported": true,
            GuestId::NAME: guest.guest_id,
            "agent": (!self.with_agent).then_some(false),
            "power": (!settings.running).then_some("stopped"),
            "cores": settings.cores,
            "sockets": settings.sockets.filter(|sockets| *sockets > 1),
            "memory": exact(settings.memory),
            "disk": exact(settings.disk),
            "disks": disks,
            "nics": nics,
            "tags": settings.tags.iter().flatten().filter(|tag| tag_name(tag).as_ref() == Ok(tag)).collect::<Vec<_>>(),
            "pool": settings.pool.as_ref().filter(|pool| !pool.is_empty()),
            "start_at_boot": settings.start_at_boot.filter(|starts| *starts),
            "ignore": (Some(&name) != guest.name.as_ref()).then_some(["name"]),
        });
        self.entries.push(("vms", name, given(fields)));
        self.ids.push(id);
        Ok(())
    }
}

/// A size that a declaration would round is left to the hypervisor.
fn exact(size: Option<Size>) -> Option<String> {
    let Size(bytes) = size.filter(|size| size.0 > 0 && size.0 % MIB == 0)?;
    Some(if bytes % GIB == 0 { format!("{}GiB", bytes / GIB) } else { format!("{}MiB", bytes / MIB) })
}

fn given(mut fields: Value) -> Value {
    if let Some(fields) = fields.as_object_mut() {
        fields.retain(|_, value| ![json!(null), json!([]), json!({})].contains(value));
    }
    fields
}
