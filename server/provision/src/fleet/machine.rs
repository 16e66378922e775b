//! `vms:`, `containers:` and `hosts:`.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::Arc;

use fleetd_shared::diagnostic::{Diagnostic, Location, Problem};
use fleetd_shared::names::NodeId;
use fleetd_shared::service::Service;
use fleetd_shared::text::did_you_mean;
use fleetd_shared::tree::Tree;
use fleetd_shared::yaml::{Kind, Node};
use fleetd_shared::{JsonMap, limits};

use super::cloud_init_files::CloudInitFiles;
use super::layers::{self, Layers};
use super::network::Network;
use super::node::{self, DeclaredNode};
use super::patch::PatchPolicy;
use super::playbook::{self, Playbook};
use super::ranges::Member;
use super::rollout::{self, RolloutPolicy};
use super::settings::service_with;
use super::spec::{lacks_cloud_init, starts_from_cdrom};
use super::{Mistakes, Section, Settings, hook, ranges};
use crate::providers::{GuestId, Site};
use crate::vm::{Addressing, Family, GuestKind, Image, VmSpec};

/// A machine that the fleet file names.
#[derive(Debug, Clone)]
pub struct Machine {
    pub at: Location,
    pub tags: BTreeSet<String>,
    /// SLS names.
    pub states: Vec<Node>,
    /// Mappings, the most general first.
    pub pillar: Vec<Node>,
    pub grains: JsonMap,
    pub address: Option<IpAddr>,
    pub is_node: Option<DeclaredNode>,
    pub family: Family,
    pub agentless: bool,
    pub services: Vec<Service>,
    pub playbook: Option<Playbook>,
    /// Whom Ansible logs in as.
    pub login: Option<String>,
    pub rollout: RolloutPolicy,
    /// Targets, each a text. In one rollout, the machines that they match go before this one.
    pub after: Vec<Node>,
    pub patch: PatchPolicy,
    /// `None` for a host that fleetd did not create.
    pub vm: Option<DeclaredVm>,
}

impl Machine {
    pub fn hooks(&self) -> impl Iterator<Item = &hook::Hook> {
        [&self.rollout.pre, &self.rollout.post].into_iter().flatten().map(|declared| &declared.hook)
    }
}

#[derive(Debug, Clone)]
pub struct DeclaredVm {
    pub spec: VmSpec,
    /// Like `db-[01:03]`, if it is declared in one.
    pub range: Option<String>,
    pub(crate) at: Location,
    pub(crate) places: Arc<HashMap<&'static str, Location>>,
}

impl DeclaredVm {
    /// For a VM that no file declares.
    pub(crate) fn of(spec: VmSpec) -> Self {
        Self { spec, range: None, at: Node::from_json(&serde_json::Value::Null).at, places: Arc::default() }
    }

    /// Where a field got its value, or else where the VM is declared.
    pub fn place_of(&self, field: &str) -> &Location {
        self.places.get(field).unwrap_or(&self.at)
    }
}

pub(super) struct Resolver<'a> {
    pub tree: &'a dyn Tree,
    pub cloud_init_files: &'a CloudInitFiles,
    pub settings: &'a Settings,
    pub sites: &'a BTreeMap<String, Box<dyn Site>>,
    pub networks: &'a BTreeMap<String, Network>,
    /// Each with the site that it is for, if it names one.
    pub templates: &'a BTreeMap<String, (Option<String>, Image)>,
    pub flavors: &'a Section<'a>,
    pub profiles: &'a Section<'a>,
}

impl Resolver<'_> {
    /// The section of hosts has no kind.
    pub fn resolve(
        &self,
        sections: &[(&Section<'_>, Option<GuestKind>)],
        mistakes: &mut Mistakes,
    ) -> BTreeMap<NodeId, Machine> {
        let mut machines: BTreeMap<NodeId, Machine> = BTreeMap::new();
        let declarations =
            sections.iter().flat_map(|(section, kind)| section.entries.values().map(|entry| (entry, *kind)));
        for ((key, value), kind) in declarations {
            let mut declare = |member: &Member| {
                if machines.len() >= limits::DECLARED_MACHINES {
                    return Err(key.at.explain(ranges::too_many()));
                }
                let (id, machine) = self.machine(member, key, value, kind)?;
                match machines.insert(id.clone(), machine) {
                    Some(first) => Err(key
                        .error(format!("`{id}` is declared twice"))
                        .hint(format!("it is also declared at {}", first.at))),
                    None => Ok(()),
                }
            };
            mistakes.note(key.read(ranges::expand).and_then(|members| members.iter().try_for_each(&mut declare)));
        }
        // A machine that has a mistake is missing, and the hooks that name it would be blamed.
        if mistakes.0.is_empty() {
            let domain = self.settings.domain.as_ref().filter(|_| self.settings.fqdn_ids);
            hook::resolve_all(&mut machines, domain, mistakes);
        }
        find_clashes(&machines, mistakes);
        machines
    }

    fn machine(
        &self,
        member: &Member,
        key: &Node,
        value: &Node,
        kind: Option<GuestKind>,
    ) -> Result<(NodeId, Machine), Diagnostic> {
        let name = member.name.as_str();
        layers::check_keys(value, kind)?;
        let layers = Layers::of(value, kind.unwrap_or_default(), self.profiles, self.flavors)?;
        let domain =
            self.settings.domain.as_ref().filter(|_| kind.is_some() && self.settings.fqdn_ids && !name.contains('.'));
        let id = key.read(|_| domain.map_or(name.into(), |domain| format!("{name}.{domain}")).parse())?;

        let mut grains = JsonMap::new();
        for (name, value) in
            layers.all("grains").map(Node::entries).collect::<Result<Vec<_>, _>>()?.into_iter().flatten()
        {
            if matches!(name.text()?, "id" | "fleetd") {
                return Err(name
                    .error(format!("fleetd sets the grain `{}` itself", name.text()?))
                    .hint("choose another name"));
            }
            grains.insert(name.string()?, value.to_json());
        }
        let family = layers
            .optional("family", |family| family.choice(&[("debian", Family::Debian), ("redhat", Family::Redhat)]))?;
        let (playbook, login) = playbook::read(&layers, self.tree)?;
        let first_user = || layers.get("users")?.items().first()?.get("name")?.string().ok();
        let is_appliance = lacks_cloud_init(&layers) || starts_from_cdrom(&layers);
        let mut machine = Machine {
            agentless: !layers.optional("agent", Node::flag)?.unwrap_or(!is_appliance),
            services: Vec::new(),
            playbook,
            login: login.or_else(first_user),
            at: key.at.clone(),
            tags: layers.items("tags").map(|tag| tag.read(tag_name)).collect::<Result<_, _>>()?,
            states: layers.items("states").map(|name| name.text().map(|_| name.clone())).collect::<Result<_, _>>()?,
            pillar: layers
                .all("pillar")
                .map(|pillar| pillar.entries().map(|_| pillar.clone()))
                .collect::<Result<_, _>>()?,
            grains,
            address: None,
            is_node: layers.optional("is_node", |declared| node::read(declared, self.sites))?,
            family: family.unwrap_or_else(|| {
                let origin = layers.get("template").or_else(|| layers.get("iso")?.get("url"));
                family_of(origin.and_then(Node::as_text).unwrap_or_default())
            }),
            rollout: RolloutPolicy::read(&layers)?,
            after: rollout::after(&layers)?,
            patch: PatchPolicy::read(&layers)?,
            vm: None,
        };
        if let Some(kind) = kind {
            let spec = self.spec(kind, member, key, &layers, &machine)?;
            let place = |field: &'static str| Some((field, layers.get(field)?.at.clone()));
            let mut places: HashMap<_, _> = layers::guest_fields(kind).into_iter().filter_map(place).collect();
            places.extend(place(kind.disks_field()).map(|(_, at)| ("disks", at)));
            let range = member.index.and(key.as_text()).map(String::from);
            if self.sites.get(&spec.site).is_some_and(|site| !site.capabilities().takes_snapshots) {
                machine.rollout.refuse_restore(&format!("the site {} takes no snapshots", spec.site))?;
            }
            if spec.protect {
                machine.rollout.refuse_restore(&format!("{id} has `protect: true`"))?;
            }
            if spec.container.as_ref().is_some_and(|container| !container.binds.is_empty()) {
                machine.rollout.refuse_restore(&format!("{id} has a bind mount, and so can have no snapshot"))?;
            }
            machine.address = spec.address();
            machine.vm = Some(DeclaredVm { spec, range, at: key.at.clone(), places: Arc::new(places) });
        } else {
            machine.rollout.refuse_restore(&format!("{id} is a host, and not one of this fleet's VMs"))?;
            machine.address = layers.optional("ip", |ip| ip.parse_as("an IP address", "192.0.2.10"))?;
        }
        machine.services = services(&layers, &machine)?;
        Ok((id, machine))
    }

    /// A file in `cloud-init/`, or a mapping written in place.
    pub(super) fn own_cloud_config(&self, reference: &Node) -> Result<Node, Diagnostic> {
        let config = if matches!(reference.kind, Kind::Map(_)) {
            reference.clone()
        } else {
            let name = reference.text()?.trim_start_matches("cloud-init/");
            let path = [name.into(), format!("{name}.yaml")]
                .map(|name| format!("cloud-init/{name}"))
                .into_iter()
                .find(|path| self.tree.contains(path));
            let files =
                || self.tree.paths("cloud-init/").into_iter().map(|path| path.trim_start_matches("cloud-init/"));
            let path = path.ok_or_else(|| {
                reference.error(format!("there is no file cloud-init/{name}")).hint(did_you_mean(name, files()))
            })?;
            let source = self.tree.source(&path)?;
            if source.text.starts_with("#!") || source.text.starts_with("## template") {
                return Err(source
                    .line(1)
                    .error("only plain cloud-config can be merged")
                    .hint("put commands under `runcmd:`"));
            }
            self.cloud_init_files.parse(&source)?
        };
        if let Some(secret) = first_secret(&config) {
            let exposed = secret.error("cloud-init data stays readable on the hypervisor, so it takes no secret");
            return Err(exposed.hint("deliver it with pillar and a state"));
        }
        // Ours are added to these lists, and would replace anything that is not one.
        for key in ["runcmd", "write_files", "users"] {
            if let Some(value) = config.get(key).filter(|value| !matches!(value.kind, Kind::List(_))) {
                return Err(value.error(format!("`{key}` must be a list")).hint("start each entry with `- `"));
            }
        }
        Ok(Node { kind: Kind::Map(config.entries()?.to_vec()), ..config })
    }
}

pub(super) fn first_secret(node: &Node) -> Option<&Node> {
    match &node.kind {
        _ if node.tag.as_deref() == Some("!secret") => Some(node),
        Kind::List(items) => items.iter().find_map(first_secret),
        Kind::Map(entries) => entries.iter().find_map(|(_, value)| first_secret(value)),
        Kind::Plain(_) | Kind::Quoted(_) => None,
    }
}

/// A machine's service replaces its profile's with the same id.
fn services(layers: &Layers<'_>, machine: &Machine) -> Result<Vec<Service>, Diagnostic> {
    let is_pooled =
        |vm: &DeclaredVm| vm.spec.nics.first().is_some_and(|nic| matches!(nic.addressing, Addressing::Pool { .. }));
    let has_address = !machine.agentless || machine.address.is_some() || machine.vm.as_ref().is_some_and(is_pooled);
    let mut services = BTreeMap::new();
    for layer in layers.all("services") {
        let mut own = BTreeSet::new();
        for node in layer.items() {
            let service = service_with(node, Service::declared)?;
            if !has_address && service.address.is_none() {
                let lost = node.error("nothing says where this service is");
                return Err(lost.hint("give it an `address`, or its machine a fixed `ip`"));
            } else if !own.insert(service.id.clone()) {
                return Err(node
                    .error(format!("another service has the id {}", service.id))
                    .hint("give it its own `id`"));
            } else if services.len() >= limits::SERVICES {
                return Err(node.error(format!("this is past the limit of {} services", limits::SERVICES)));
            }
            services.insert(service.id.clone(), service);
        }
    }
    Ok(services.into_values().collect())
}

fn find_clashes(machines: &BTreeMap<NodeId, Machine>, mistakes: &mut Mistakes) {
    let mut taken: HashMap<String, &NodeId> = HashMap::new();
    for (id, vm) in machines.iter().filter_map(|(id, machine)| Some((id, machine.vm.as_ref()?))) {
        let VmSpec { site, nics, guest_id, .. } = &vm.spec;
        let addresses = vm.spec.addresses().map(|(ip, link)| ("ip", ip.to_string(), Some((&link.bridge, link.vlan))));
        let macs = nics.iter().filter_map(|nic| Some(("mac", nic.link.mac.clone()?, None)));
        let guest_id = guest_id.map(|guest_id| (GuestId::NAME, guest_id.to_string(), None));
        for (field, value, link) in addresses.chain(macs).chain(guest_id) {
            if let Some(other) = taken.insert(format!("{site} {link:?} {value}"), id) {
                let clash = vm.place_of(field).error(format!("{id} and {other} both have the {field} {value}"));
                mistakes.note::<()>(Err(clash.hint(format!("give each VM its own, or leave `{field}` out"))));
            }
        }
    }
}

fn family_of(template: &str) -> Family {
    let template = template.to_lowercase();
    let is_redhat =
        ["fedora", "rhel", "redhat", "rocky", "alma", "centos", "oracle"].iter().any(|name| template.contains(name));
    if is_redhat { Family::Redhat } else { Family::Debian }
}

/// Proxmox's rule, which keeps tags lower-case.
pub fn tag_name(text: &str) -> Result<String, Problem> {
    let is_tag = text.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "_+.-".contains(c));
    if is_tag {
        Ok(text.to_lowercase())
    } else {
        Err(Problem::new(format!("`{text}` is not a valid tag"))
            .next("use letters, digits and `_+.-`, and a list for several"))
    }
}
