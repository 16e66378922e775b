//! From what a hypervisor has to declarations whose plan is empty. There is no I/O here.

use std::net::IpAddr;

use fleetd_provision::fleet::{Fleet, dns_name};
use fleetd_provision::plan::{Settings, UnmanagedGuest, keeps_addresses};
use fleetd_provision::providers::GuestId;
use fleetd_provision::vm::{Addressing, GuestKind, Link, NicOptions};
use fleetd_shared::JsonMap;
use fleetd_shared::names::NodeId;
use ipnet::IpNet;
use serde_json::{Value, json};

use super::fields::{self, given};

pub struct Declarations {
    /// With all that has been added here.
    pub fleet: Fleet,
    with_agent: bool,
    networks: Vec<(String, JsonMap)>,
    pub profiles: Vec<(String, JsonMap)>,
    pub vms: Vec<NewVm>,
}

pub struct NewVm {
    pub id: NodeId,
    pub kind: GuestKind,
    /// Its key in its section.
    pub name: String,
    pub fields: JsonMap,
}

impl Declarations {
    pub fn new(fleet: Fleet, with_agent: bool) -> Self {
        Self { fleet, with_agent, networks: Vec::new(), profiles: Vec::new(), vms: Vec::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.networks.is_empty() && self.vms.is_empty()
    }

    /// Each with its section and name.
    pub fn entries(&self) -> Vec<(&'static str, String, Value)> {
        let entry = |section, name: &String, fields: &JsonMap| (section, name.clone(), fields.clone().into());
        let networks = self.networks.iter().map(|(name, fields)| entry("networks", name, fields));
        let profiles = self.profiles.iter().map(|(name, fields)| entry("profiles", name, fields));
        networks
            .chain(profiles)
            .chain(self.vms.iter().map(|vm| entry(vm.kind.section(), &vm.name, &vm.fields)))
            .collect()
    }

    /// Declares a bridge, unless a network has it already.
    pub fn add_network(&mut self, site: &str, bridge: &str, address: Option<IpNet>, gateway: Option<IpAddr>) {
        let untagged = Link { bridge: bridge.into(), ..Link::default() };
        if self.networks_for(site, &untagged).is_empty() {
            let cidr = address.map(|address| address.trunc());
            self.declare_network(
                site,
                bridge,
                json!({"site": site, "bridge": bridge, "cidr": cidr, "gateway": gateway}),
            );
        }
    }

    /// Its name, unless the fleet would refuse it.
    fn declare_network(&mut self, site: &str, bridge: &str, fields: Value) -> Option<String> {
        let name = free_name(bridge, site, |name| self.fleet.networks.contains_key(name));
        let fields = given(fields);
        let network = self.fleet.try_network(&name, &fields.clone().into()).ok()?;
        self.fleet.networks.insert(name.clone(), network);
        self.networks.push((name.clone(), fields));
        Some(name)
    }

    /// The names of the networks that can give this link, those with its VLAN first.
    fn networks_for(&self, site: &str, link: &Link) -> Vec<&String> {
        let mut fitting = Vec::from_iter(self.fleet.networks.iter().filter(|(_, network)| {
            let own = &network.nic.link;
            network.site.as_ref().is_none_or(|only| only == site)
                && own.bridge == link.bridge
                && (own.vlan.is_none() || own.vlan == link.vlan)
        }));
        fitting.sort_by_key(|(_, network)| network.nic.link.vlan != link.vlan);
        fitting.into_iter().map(|(name, _)| name).collect()
    }

    fn nic(&mut self, site: &str, link: &Link, addressing: Option<&Addressing>) -> Option<Value> {
        let with_options = |name: &String| {
            Some((name.clone(), fields::of_nic(&link.options, &self.fleet.networks[name].nic.link.options)?))
        };
        let (network, options) = match self.networks_for(site, link).into_iter().find_map(with_options) {
            Some(declared) => declared,
            None => (
                self.declare_network(site, &link.bridge, json!({"site": site, "bridge": link.bridge}))?,
                fields::of_nic(&link.options, &NicOptions::default())?,
            ),
        };
        let ip = addressing.unwrap_or(&Addressing::Dhcp).to_string();
        let mut nic = given(json!({"network": network, "vlan": link.vlan, "ip": ip, "mac": link.mac}));
        nic.extend(options);
        Some(nic.into())
    }

    /// NICs are known by their place, so none is declared after one that is missing or cannot be declared.
    fn nics(&mut self, site: &str, settings: &Settings) -> Vec<Value> {
        let nic = |number| {
            let mut nic = self.nic(site, settings.nics.as_ref()?.get(&number)?, settings.addressing.get(&number))?;
            if let Some(six) = settings.ip_settings.as_ref().and_then(|nics| nics.get(&number)?.addressing6) {
                nic["ip6"] = six.to_string().into();
            }
            Some(nic)
        };
        (0..).map_while(nic).collect()
    }

    fn id_of(&self, name: &str) -> Option<NodeId> {
        let domain =
            self.fleet.settings.domain.as_ref().filter(|_| self.fleet.settings.fqdn_ids && !name.contains('.'));
        dns_name(name).ok().filter(|accepted| accepted == name)?;
        let id: NodeId = domain.map_or(name.into(), |domain| format!("{name}.{domain}")).parse().ok()?;
        (!self.fleet.machines.contains_key(&id)).then_some(id)
    }

    /// The declaration that already means this guest, though it may not have been applied.
    pub fn declared_as(&self, site: &str, guest: &UnmanagedGuest) -> Option<&NodeId> {
        let mut specs = self.fleet.machines.iter().filter_map(|(id, machine)| Some((id, &machine.vm.as_ref()?.spec)));
        specs.find(|(_, spec)| spec.imported && spec.site == site && guest.is_declared_as(spec)).map(|(id, _)| id)
    }

    /// A VM whose own name cannot be used is named after its id, and keeps its name on the hypervisor.
    pub fn add_vm(&mut self, site: &str, guest: &UnmanagedGuest, settings: &Settings) -> Result<NodeId, String> {
        if let Some(id) = self.declared_as(site, guest) {
            return Err(format!("it is already declared; `fleetd apply {id}` adopts it"));
        }
        let mut names =
            guest.name.clone().into_iter().chain(guest.guest_id.map(|guest_id| format!("{site}-{guest_id}")));
        let (id, name) = names
            .find_map(|name| Some((self.id_of(&name)?, name)))
            .ok_or("its name is taken, or is not a host name; rename it on the hypervisor")?;
        let mut fields = given(json!({
            "site": site,
            "imported": true,
            GuestId::NAME: guest.guest_id,
            "agent": false,
            "ignore": (Some(&name) != guest.name.as_ref()).then_some(["name"]),
        }));
        let observed = fields::of_vm(settings, self.nics(site, settings));
        add_accepted(&mut fields, observed, &|trial| {
            self.fleet.try_guest(guest.kind, &name, &trial.clone().into()).is_some()
        });
        place_nics(&mut fields);

        let machine =
            self.fleet.try_guest(guest.kind, &name, &fields.clone().into()).ok_or("its site refuses to declare it")?;
        // An address that its network would refuse has been declared as `dhcp`, which a container must not be given.
        if machine.vm.as_ref().is_some_and(|vm| !keeps_addresses(&vm.spec, settings)) {
            let ignored = fields.get("ignore").and_then(Value::as_array).into_iter().flatten().cloned();
            fields.insert("ignore".into(), ignored.chain(["nics".into()]).collect());
        }
        self.fleet.machines.insert(id.clone(), machine);
        if self.with_agent {
            fields.shift_remove("agent");
        }
        self.vms.push(NewVm { id: id.clone(), kind: guest.kind, name, fields });
        Ok(id)
    }
}

/// The wanted name, or else that with the prefix, and then with a number too.
pub fn free_name(wanted: &str, prefix: &str, is_taken: impl Fn(&str) -> bool) -> String {
    let numbered = (2_usize..).map(|number| format!("{prefix}-{wanted}-{number}"));
    let mut names = [wanted.into(), format!("{prefix}-{wanted}")].into_iter().chain(numbered);
    names.find(|name| !is_taken(name)).unwrap_or_default()
}

/// Adds as much of `wanted` as the fleet accepts. The hypervisor keeps the rest, since only what is declared is compared.
fn add_accepted(fields: &mut JsonMap, wanted: JsonMap, accepts: &dyn Fn(&JsonMap) -> bool) {
    let with = |fields: &JsonMap, more: JsonMap| JsonMap::from_iter(fields.clone().into_iter().chain(more));
    if accepts(&with(fields, wanted.clone())) {
        return fields.extend(wanted);
    }
    for (key, value) in wanted {
        let accepts_value = |value: &Value| accepts(&with(fields, JsonMap::from_iter([(key.clone(), value.clone())])));
        let accepted = match value {
            Value::Array(nics) if key == "nics" => accepted_nics(nics, &accepts_value),
            other => accepted_part(other, &accepts_value),
        };
        fields.extend(accepted.map(|value| (key, value)));
    }
}

/// The value, or else those of its entries or items that are accepted.
fn accepted_part(value: Value, accepts: &dyn Fn(&Value) -> bool) -> Option<Value> {
    match value {
        _ if accepts(&value) => Some(value),
        Value::Object(entries) => {
            let mut kept = JsonMap::new();
            add_accepted(&mut kept, entries, &|trial| accepts(&trial.clone().into()));
            (!kept.is_empty()).then(|| kept.into())
        }
        Value::Array(items) => {
            let kept =
                Vec::from_iter(items.into_iter().filter_map(|item| accepted_part(item, &|it| accepts(&json!([it])))));
            (!kept.is_empty()).then(|| kept.into())
        }
        _ => None,
    }
}

/// A NIC that lost its network or its VLAN would be plugged in elsewhere, so the list ends before it.
fn accepted_nics(nics: Vec<Value>, accepts: &dyn Fn(&Value) -> bool) -> Option<Value> {
    let mut kept: Vec<Value> = Vec::new();
    for nic in nics {
        let accepts_next = |next: &Value| accepts(&kept.iter().chain([next]).cloned().collect());
        let Some(mut accepted) = accepted_part(nic.clone(), &accepts_next).filter(|it| it["vlan"] == nic["vlan"])
        else {
            break;
        };
        // With no `ip`, it would be given one from its network's pool.
        if accepted["ip"].is_null() {
            accepted["ip"] = Addressing::Dhcp.to_string().into();
        }
        kept.push(accepted);
    }
    (!kept.is_empty()).then(|| kept.into())
}

/// The first NIC's fields become the VM's own, as a person writes them.
fn place_nics(fields: &mut JsonMap) {
    for (key, value) in std::mem::take(fields) {
        match value {
            Value::Array(mut nics) if key == "nics" => {
                fields.extend(given(nics.remove(0)));
                fields.extend(given(json!({"nics": nics})));
            }
            other => drop(fields.insert(key, other)),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use fleetd_provision::vm::DiskOptions;
    use fleetd_shared::limits;
    use fleetd_shared::tree::MemoryTree;
    use fleetd_shared::units::{GIB, Size};

    use super::*;

    fn declarations() -> Declarations {
        let text = "
sites: {kvm: {libvirt: {uri: 'qemu:///system'}}}
networks:
  lan: {bridge: br0, cidr: 192.0.2.0/24, gateway: 192.0.2.1, pool: 192.0.2.100-192.0.2.199}
  br1: {bridge: br1, mtu: 9000, model: e1000}
";
        Declarations::new(Fleet::load(&MemoryTree::new(&[("fleet.yaml", text)])).unwrap(), false)
    }

    fn declare(declarations: &mut Declarations, name: &str, settings: Settings) -> Value {
        let guest = UnmanagedGuest { name: Some(name.into()), ..UnmanagedGuest::default() };
        declarations.add_vm("kvm", &guest, &Settings { running: true, ..settings }).unwrap();
        let mut fields = declarations.vms.last().unwrap().fields.clone();
        fields.retain(|key, _| !["site", "imported", "agent"].contains(&key.as_str()));
        fields.into()
    }

    fn on(links: &[Link], address: &str) -> Settings {
        let addressing = BTreeMap::from_iter(address.parse().ok().map(|address| (0, Addressing::Static(address))));
        Settings { nics: Some(links.iter().cloned().enumerate().collect()), addressing, ..Settings::default() }
    }

    fn link(bridge: &str) -> Link {
        Link { bridge: bridge.into(), ..Link::default() }
    }

    #[test]
    fn what_a_declaration_would_refuse_or_round_is_left_out() {
        let options = DiskOptions {
            storage: Some("my pool".into()),
            discard: Some(true),
            read_rate: Some(Size(1000)),
            ..DiskOptions::default()
        };
        let settings = Settings {
            description: "a".repeat(limits::DESCRIPTION + 1),
            cores: Some(2),
            cpu: Some("an odd one".into()),
            memory: Some(Size(32 << 20)),
            disk: Some(Size(GIB + 512)),
            boot_slot: Some("vda".into()),
            disks: Some([("vdb".into(), Size(GIB)), ("vdc".into(), Size(512))].into()),
            disk_options: [("vda".into(), options.clone()), ("vdb".into(), options)].into(),
            cdroms: Some([("hdc".into(), Some("/srv/a.iso".into()))].into()),
            tags: Some(["web".into(), "a/b".into(), "Upper".into()].into()),
            ..Settings::default()
        };
        assert_eq!(
            declare(&mut declarations(), "a", settings),
            json!({"cores": 2, "disk": {"discard": true}, "disks": {"vdb": {"size": "1GiB", "discard": true}}, "tags": ["web"]})
        );
    }

    #[test]
    fn an_address_that_is_taken_or_does_not_fit_is_left_out() {
        let mut all = declarations();
        let twin = [Link { mac: Some("02:00:00:00:00:01".into()), ..link("br0") }];
        assert_eq!(
            declare(&mut all, "a", on(&twin, "192.0.2.7/24")),
            json!({"network": "lan", "ip": "192.0.2.7/24", "mac": "02:00:00:00:00:01"})
        );
        for (name, address) in [("copy", "192.0.2.7/24"), ("router", "192.0.2.1/24"), ("astray", "198.51.100.1/24")] {
            assert_eq!(declare(&mut all, name, on(&twin, address)), json!({"network": "lan", "ip": "dhcp"}));
        }
    }

    #[test]
    fn no_nic_takes_the_place_of_one_that_cannot_be_declared() {
        let mut all = declarations();
        for (name, odd) in [("a", link("my bridge")), ("b", Link { vlan: Some(4095), ..link("br0") })] {
            let fields = declare(&mut all, name, on(&[link("br0"), odd, link("br0")], ""));
            assert_eq!(fields, json!({"network": "lan", "ip": "dhcp"}));
        }
        assert!(all.networks.is_empty());
    }

    #[test]
    fn a_nic_gets_no_option_from_its_network_that_it_lacks() {
        let mut all = declarations();
        let with_mtu = |mtu| {
            let options = NicOptions { model: Some("virtio".into()), mtu, ..NicOptions::default() };
            on(&[Link { options, ..link("br1") }], "")
        };
        assert_eq!(
            declare(&mut all, "a", with_mtu(Some(9000))),
            json!({"network": "br1", "ip": "dhcp", "model": "virtio"})
        );
        assert_eq!(declare(&mut all, "b", with_mtu(None)), json!({"network": "kvm-br1", "ip": "dhcp"}));
    }
}
