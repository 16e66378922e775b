//! `vms:` and `hosts:`.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::Arc;

use fleetd_shared::diagnostic::{Diagnostic, Location};
use fleetd_shared::names::NodeId;
use fleetd_shared::text::did_you_mean;
use fleetd_shared::tree::Tree;
use fleetd_shared::units::{GIB, MIB, Size};
use fleetd_shared::yaml::{self, Kind, Node};
use fleetd_shared::{JsonMap, limits};

use super::layers::{HOST_FIELDS, Layers, VM_FIELDS};
use super::network::Network;
use super::settings::dns_name;
use super::site::proxmox_name;
use super::{Mistakes, Section, Settings, Site, find, ranges};
use crate::first_boot::{self, User};
use crate::vm::{Family, VmSpec};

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
    pub family: Family,
    /// `None` for a host that fleetd did not create.
    pub vm: Option<DeclaredVm>,
}

#[derive(Debug, Clone)]
pub struct DeclaredVm {
    pub spec: VmSpec,
    pub(crate) at: Location,
    pub(crate) places: Arc<HashMap<&'static str, Location>>,
}

impl DeclaredVm {
    /// Where a field got its value, or else where the VM is declared.
    pub fn place_of(&self, field: &str) -> &Location {
        self.places.get(field).unwrap_or(&self.at)
    }
}

pub(super) struct Resolver<'a> {
    pub tree: &'a dyn Tree,
    pub settings: &'a Settings,
    pub sites: &'a BTreeMap<String, Site>,
    pub networks: &'a BTreeMap<String, Network>,
    pub flavors: &'a Section<'a>,
    pub profiles: &'a Section<'a>,
}

impl Resolver<'_> {
    pub fn resolve(
        &self,
        vms: &Section<'_>,
        hosts: &Section<'_>,
        mistakes: &mut Mistakes,
    ) -> BTreeMap<NodeId, Machine> {
        let mut machines: BTreeMap<NodeId, Machine> = BTreeMap::new();
        let declarations =
            vms.entries.values().map(|entry| (entry, true)).chain(hosts.entries.values().map(|entry| (entry, false)));
        for ((key, value), is_vm) in declarations {
            let mut declare = |name: &str| {
                if machines.len() >= limits::DECLARED_MACHINES {
                    return Err(key.at.explain(&ranges::too_many()));
                }
                let (id, machine) = self.machine(name, key, value, is_vm)?;
                match machines.insert(id.clone(), machine) {
                    Some(first) => Err(key
                        .error(format!("`{id}` is declared twice"))
                        .hint(format!("it is also declared at {}", first.at))),
                    None => Ok(()),
                }
            };
            mistakes.note(key.read(ranges::expand).and_then(|names| names.iter().try_for_each(|name| declare(name))));
        }
        find_clashes(&machines, mistakes);
        machines
    }

    fn machine(&self, name: &str, key: &Node, value: &Node, is_vm: bool) -> Result<(NodeId, Machine), Diagnostic> {
        value.fields(if is_vm { VM_FIELDS } else { HOST_FIELDS })?;
        let layers = Layers::of(value, self.profiles, self.flavors)?;
        let domain = self.settings.domain.as_ref().filter(|_| is_vm && self.settings.fqdn_ids && !name.contains('.'));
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
        let mut machine = Machine {
            at: key.at.clone(),
            tags: layers.items("tags").map(|tag| tag.read(tag_name)).collect::<Result<_, _>>()?,
            states: layers.items("states").map(|name| name.text().map(|_| name.clone())).collect::<Result<_, _>>()?,
            pillar: layers
                .all("pillar")
                .map(|pillar| pillar.entries().map(|_| pillar.clone()))
                .collect::<Result<_, _>>()?,
            grains,
            address: None,
            family: family
                .unwrap_or_else(|| family_of(layers.get("template").and_then(Node::as_text).unwrap_or_default())),
            vm: None,
        };
        if is_vm {
            let spec = self.spec(&key.read(|_| dns_name(name))?, key, &layers, &machine)?;
            let places = VM_FIELDS.iter().filter_map(|field| Some((*field, layers.get(field)?.at.clone()))).collect();
            machine.address = spec.address();
            machine.vm = Some(DeclaredVm { spec, at: key.at.clone(), places: Arc::new(places) });
        } else {
            machine.address = layers.optional("ip", |ip| ip.parse_as("an IP address", "192.0.2.10"))?;
        }
        Ok((id, machine))
    }

    fn spec(&self, name: &str, key: &Node, layers: &Layers<'_>, machine: &Machine) -> Result<VmSpec, Diagnostic> {
        let missing = |field: &str, hint: &str| {
            key.error(format!("this VM has no `{field}`")).hint(format!("{hint}, here or in its profile"))
        };
        let site = match layers.get("site") {
            Some(site) => find(self.sites, "sites", site).and_then(|_| site.string())?,
            None if self.sites.len() == 1 => self.sites.keys().cloned().collect(),
            None => return Err(missing("site", "name one of `sites`")),
        };
        let agentless = layers.optional("agent", Node::flag)? == Some(false);
        if matches!(self.sites[&site], Site::Proxmox(_)) {
            layers.get("template").ok_or_else(|| missing("template", "name a Proxmox template with cloud-init"))?;
            if self.settings.servers.is_empty() && !agentless {
                return Err(key
                    .error("this VM would not know where its server is")
                    .hint("set `fleet: {server: ADDRESS}` to what VMs can reach"));
            }
        }
        let domain = self.settings.domain.as_deref();
        let nic = match (layers.get("network"), layers.get("ip")) {
            (None, None) => None,
            (None, Some(_)) => return Err(missing("network", "an `ip` needs one: name one of `networks`")),
            (Some(reference), ip) => {
                let network = find(self.networks, "networks", reference)?;
                if let Some(other) = network.site.as_ref().filter(|other| **other != site) {
                    return Err(reference
                        .error(format!("this network is on the site {other}, and the VM is on {site}"))
                        .hint("use a network of the VM's site"));
                }
                Some(network.nic(ip, domain)?)
            }
        };
        let users: Vec<User> = layers.items("users").map(user).collect::<Result<_, _>>()?;
        let own = layers.items("cloud_init").map(|file| self.own_cloud_config(file)).collect::<Result<_, _>>()?;
        let cloud_config = first_boot::cloud_config(machine.family, name, domain, &users, own)?;
        if cloud_config.len() + first_boot::installer().len() * 2 > limits::SNIPPET {
            let too_large =
                key.error(format!("this VM's cloud-config is over the limit of {}", limits::bytes(limits::SNIPPET)));
            return Err(too_large.hint("deliver large files with states"));
        }
        Ok(VmSpec {
            site,
            name: name.into(),
            node: layers.optional("node", |node| node.read(proxmox_name))?,
            vmid: layers.optional("vmid", |vmid| vmid.read(|text| number(text, 100, 999_999_999)))?,
            template: layers.optional("template", Node::string)?,
            cores: layers.optional("cores", |cores| cores.read(|text| number(text, 1, 8192)))?,
            memory: layers.optional("memory", |memory| memory.read(|text| size(text, MIB, 64 * MIB)))?,
            disk: layers.optional("disk", |disk| disk.read(|text| size(text, GIB, 64 * MIB)))?,
            nic,
            tags: machine.tags.clone(),
            auto_accept: layers
                .optional("accept", |accept| accept.choice(&[("auto", true), ("manual", false)]))?
                .unwrap_or(false),
            agentless,
            family: machine.family,
            cloud_config,
        })
    }

    /// A file in `cloud-init/`, or a mapping written in place.
    fn own_cloud_config(&self, reference: &Node) -> Result<Node, Diagnostic> {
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
            yaml::parse(&source)?
        };
        refuse_secrets(&config)?;
        // Ours are added to these lists, and would replace anything that is not one.
        for key in ["runcmd", "write_files", "users"] {
            if let Some(value) = config.get(key).filter(|value| !matches!(value.kind, Kind::List(_))) {
                return Err(value.error(format!("`{key}` must be a list")).hint("start each entry with `- `"));
            }
        }
        Ok(Node { kind: Kind::Map(config.entries()?.to_vec()), ..config })
    }
}

fn refuse_secrets(node: &Node) -> Result<(), Diagnostic> {
    match &node.kind {
        _ if node.tag.as_deref() == Some("!secret") => Err(node
            .error("cloud-init data stays readable on the hypervisor, so it takes no secret")
            .hint("deliver it with pillar and a state")),
        Kind::List(items) => items.iter().try_for_each(refuse_secrets),
        Kind::Map(entries) => entries.iter().try_for_each(|(_, value)| refuse_secrets(value)),
        Kind::Plain(_) | Kind::Quoted(_) => Ok(()),
    }
}

fn find_clashes(machines: &BTreeMap<NodeId, Machine>, mistakes: &mut Mistakes) {
    let mut taken: HashMap<String, &NodeId> = HashMap::new();
    for (id, vm) in machines.iter().filter_map(|(id, machine)| Some((id, machine.vm.as_ref()?))) {
        let VmSpec { site, nic, vmid, .. } = &vm.spec;
        let link = nic.as_ref().map(|nic| (&nic.bridge, nic.vlan));
        let claims = [
            ("ip", vm.spec.address().map(|ip| ip.to_string()), link),
            ("vmid", vmid.map(|vmid| vmid.to_string()), None),
        ];
        for (field, value, link) in claims {
            let Some(value) = value else { continue };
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

fn user(node: &Node) -> Result<User, Diagnostic> {
    let fields = node.fields(&["name", "sudo", "ssh_keys"])?;
    Ok(User {
        name: fields
            .required("name")?
            .parse::<NodeId>()
            .map_err(|mistake| Diagnostic { message: "this is not a valid user name".into(), ..mistake })?
            .to_string(),
        sudo: fields.optional("sudo", Node::flag)?.unwrap_or(false),
        ssh_keys: fields.list("ssh_keys", |key| key.read(ssh_key))?,
    })
}

fn ssh_key(text: &str) -> Result<String, &'static str> {
    let words: Vec<&str> = text.split_whitespace().collect();
    let is_type = |word: &str| ["ssh-", "ecdsa-", "sk-"].iter().any(|prefix| word.starts_with(prefix));
    if !text.contains('\n') && words.windows(2).any(|pair| is_type(pair[0]) && pair[1].starts_with("AAAA")) {
        return Ok(text.into());
    }
    Err("this is not one SSH public key; paste the line from a file like ~/.ssh/id_ed25519.pub")
}

/// Proxmox's rule, which keeps tags lower-case.
fn tag_name(text: &str) -> Result<String, String> {
    let is_tag = text.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "_+.-".contains(c));
    if is_tag {
        Ok(text.to_lowercase())
    } else {
        Err(format!("`{text}` is not a valid tag; use letters, digits and `_+.-`, and a list for several"))
    }
}

fn number(text: &str, least: u32, most: u32) -> Result<u32, String> {
    let number = text.parse().ok().filter(|number| (least..=most).contains(number));
    number.ok_or_else(|| format!("`{text}` is not a valid number here; use a whole number from {least} to {most}"))
}

/// Rounded up to whole MiB.
fn size(text: &str, bare_unit: u64, least: u64) -> Result<Size, String> {
    const MOST: u64 = 1 << 50;
    match Size::parse(text, bare_unit)? {
        size if size.0 < least => Err(format!("{size} is too small; add a unit, like 2GiB")),
        size if size.0 > MOST => Err(format!("{size} is too large; add a unit, like 20GiB")),
        size => Ok(Size(size.0.next_multiple_of(MIB))),
    }
}
