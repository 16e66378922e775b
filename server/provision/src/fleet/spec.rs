//! From a VM's fields to its spec.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use fleetd_shared::diagnostic::{Diagnostic, Problem};
use fleetd_shared::limits;
use fleetd_shared::names::NodeId;
use fleetd_shared::text::did_you_mean;
use fleetd_shared::units::{GIB, MIB, Size, parse_duration, show_duration};
use fleetd_shared::yaml::Node;

use super::layers::Layers;
use super::machine::{Machine, Resolver};
use super::network::NIC_FIELDS;
use super::{find, image, plain_name, whole_number};
use crate::first_boot::{self, SECRET_PREFIX, User};
use crate::providers::{GuestId, Site};
use crate::vm::{Disk, Firmware, Nic, Power, VmSpec, cpu_name};

pub(super) const IGNORABLE: &[&str] = &[
    "name",
    "cores",
    "sockets",
    "cpu",
    "memory",
    "balloon",
    "disk",
    "disks",
    "nics",
    "tags",
    "pool",
    "start_at_boot",
    "power",
    "options",
    "template",
    "users",
];
const MOST_DEVICES: usize = 24;

/// A VM's fields as they were written, for pointing an error at one.
pub struct VmFields<'a> {
    /// The VM's name.
    key: &'a Node,
    layers: &'a Layers<'a>,
}

impl VmFields<'_> {
    /// Whether the VM or one of its profiles sets this field.
    pub fn has(&self, field: &str) -> bool {
        self.layers.get(field).is_some()
    }

    /// An error where the field got its value, or else where the VM is declared.
    pub fn error(&self, field: &str, cause: impl Into<String>) -> Diagnostic {
        self.layers.get(field).unwrap_or(self.key).error(cause.into())
    }
}

impl Resolver<'_> {
    pub(super) fn spec(
        &self,
        name: &str,
        key: &Node,
        layers: &Layers<'_>,
        machine: &Machine,
    ) -> Result<VmSpec, Diagnostic> {
        let site = match layers.get("site") {
            Some(site) => find(self.sites, "sites", site).and_then(|_| site.string())?,
            None if self.sites.len() == 1 => self.sites.keys().cloned().collect(),
            None => return Err(missing(key, "site", "name one of `sites`")),
        };
        let users: Vec<User> = layers.items("users").map(user).collect::<Result<_, _>>()?;
        let own = layers.items("cloud_init").map(|file| self.own_cloud_config(file)).collect::<Result<_, _>>()?;
        let cloud_config =
            first_boot::cloud_config(machine.family, name, self.settings.domain.as_deref(), &users, own)?;
        if cloud_config.len() + first_boot::installer().len() * 2 > limits::SNIPPET {
            let too_large =
                key.error(format!("this VM's cloud-config is over the limit of {}", limits::bytes(limits::SNIPPET)));
            return Err(too_large.hint("deliver large files with states"));
        }
        let flag = |field| layers.optional(field, Node::flag);
        let count =
            |field, least, most| layers.optional(field, |given| given.read(|text| whole_number(text, least, most)));
        let amount = |field, unit, least| layers.optional(field, |given| given.read(|text| size(text, unit, least)));
        let template = layers.optional("template", Node::string)?;
        let image = template
            .as_ref()
            .and_then(|name| self.templates.get(name))
            .filter(|(only, _)| only.as_ref().is_none_or(|only| *only == site));
        let spec = VmSpec {
            name: name.into(),
            node: layers.optional("node", |node| node.read(plain_name))?,
            guest_id: layers.optional(GuestId::NAME, |id| self.sites[&site].read_guest_id(id))?.flatten(),
            image: image.map(|(_, image)| image.clone()),
            template,
            installer: layers.optional("iso", |iso| image::read(iso, image::ISO_FIELDS, self.tree))?,
            imported: flag("imported")? == Some(true),
            linked: layers.optional("clone", |kind| kind.choice(&[("full", false), ("linked", true)]))? == Some(true),
            firmware: layers
                .optional("firmware", |kind| kind.choice(&[("bios", Firmware::Bios), ("uefi", Firmware::Uefi)]))?,
            cores: count("cores", 1, 8192)?,
            sockets: count("sockets", 1, 64)?,
            cpu: layers.optional("cpu", |cpu| cpu.read(|text| plain_name(cpu_name(text))))?,
            memory: amount("memory", MIB, 64 * MIB)?,
            balloon: amount("balloon", MIB, 0)?,
            disk: amount("disk", GIB, MIB)?,
            disks: layers.entries("disks")?.into_iter().map(disk).collect::<Result<_, _>>()?,
            nics: self.nics(key, layers, &site)?,
            tags: machine.tags.clone(),
            pool: layers.optional("pool", |pool| {
                pool.read(|text| text.split('/').try_for_each(|part| plain_name(part).map(drop)).map(|()| text.into()))
            })?,
            start_at_boot: flag("start_at_boot")?,
            power: layers
                .optional("power", |power| power.choice(&[("running", Power::Running), ("stopped", Power::Stopped)]))?
                .or(Some(Power::Running)),
            shutdown_timeout: layers.optional("shutdown_timeout", shutdown_timeout)?,
            options: options(layers, self.sites[&site].as_ref())?,
            ignore: layers.items("ignore").map(|field| field.read(ignorable)).collect::<Result<BTreeSet<_>, _>>()?,
            protect: flag("protect")? == Some(true),
            auto_accept: layers.optional("accept", |accept| accept.choice(&[("auto", true), ("manual", false)]))?
                == Some(true),
            agentless: machine.agentless,
            family: machine.family,
            cloud_config,
            site,
        };
        self.check_whole(&spec, &VmFields { key, layers })?;
        Ok(spec)
    }

    /// Only the first NIC that has a gateway keeps it, so that there is one default route.
    fn nics(&self, key: &Node, layers: &Layers<'_>, site: &str) -> Result<Vec<Nic>, Diagnostic> {
        let nic = |field: &dyn Fn(&str) -> Option<Node>, at: &Node| {
            let reference = field("network").ok_or_else(|| missing(at, "network", "name one of `networks`"))?;
            let network = find(self.networks, "networks", &reference)?;
            if let Some(other) = network.site.as_ref().filter(|other| *other != site) {
                return Err(reference
                    .error(format!("this network is on the site {other}, and the VM is on {site}"))
                    .hint("use a network of the VM's site"));
            }
            let given: BTreeMap<&str, Node> =
                NIC_FIELDS.iter().filter_map(|name| Some((*name, field(name)?))).collect();
            network.nic(|name| given.get(name), self.settings.domain.as_deref())
        };
        let has_first = NIC_FIELDS.iter().any(|field| layers.get(field).is_some());
        let first = has_first.then(|| nic(&|field| layers.get(field).cloned(), key));
        let listed = layers.get("nics").into_iter().flat_map(Node::items);
        let further = listed
            .map(|item| item.fields(NIC_FIELDS).and_then(|fields| nic(&|field| fields.get(field).cloned(), item)));
        let mut nics: Vec<Nic> = first.into_iter().chain(further).collect::<Result<_, _>>()?;
        nics.iter_mut().filter(|nic| nic.gateway.is_some()).skip(1).for_each(|nic| nic.gateway = None);
        nics.iter_mut()
            .filter(|nic| nic.gateway6.is_some() && nic.addressing6.is_some())
            .skip(1)
            .for_each(|nic| nic.gateway6 = None);
        Ok(nics)
    }

    /// What no single field shows.
    fn check_whole(&self, spec: &VmSpec, fields: &VmFields<'_>) -> Result<(), Diagnostic> {
        let site = &self.sites[&spec.site];
        site.check_vm(spec, fields)?;
        if !site.capabilities().boots_images {
            return Ok(());
        }
        if spec.template.is_some() && spec.installer.is_some() {
            let both = fields.error("iso", "this VM has both a `template` and an `iso`");
            return Err(both.hint("keep one; `template: null` unsets a profile's"));
        }
        if spec.template.is_none() && spec.installer.is_none() && !spec.imported {
            return Err(missing(fields.key, "template", "name a template with cloud-init, or give an `iso`"));
        }
        if spec.installer.is_some() && spec.disk.is_none() {
            return Err(missing(fields.key, "disk", "give the size of the disk to install on"));
        }
        if spec.balloon > spec.memory && spec.memory.is_some() {
            let too_large = fields.error("balloon", "the balloon is larger than the memory");
            return Err(too_large.hint("it is the least that the VM keeps, so make it smaller"));
        }
        if spec.nics.len().max(spec.disks.len()) > MOST_DEVICES {
            let too_many = fields.error("disks", format!("this VM has more than {MOST_DEVICES} disks or NICs"));
            return Err(too_many.hint("declare fewer"));
        }
        if self.settings.servers.is_empty() && !spec.agentless {
            let lost = fields.key.error("this VM would not know where its server is");
            return Err(lost.hint("set `fleet: {server: ADDRESS}` to what VMs can reach"));
        }
        Ok(())
    }
}

fn missing(at: &Node, field: &str, hint: &str) -> Diagnostic {
    at.error(format!("this VM has no `{field}`")).hint(format!("{hint}, here or in its profile"))
}

fn shutdown_timeout(node: &Node) -> Result<Duration, Diagnostic> {
    let time = node.read(parse_duration)?;
    if time < Duration::from_secs(1) {
        let too_short = node.error("no guest shuts down in less than a second");
        return Err(too_short.hint("give it some time, like 5m; `fleetd vm stop --force` cuts the power at once"));
    }
    if time > limits::SHUTDOWN_TIME {
        let limit = show_duration(limits::SHUTDOWN_TIME);
        return Err(node.error(format!("this time is over the limit of {limit}")).hint("shorten it"));
    }
    Ok(time)
}

fn ignorable(field: &str) -> Result<String, Problem> {
    IGNORABLE.contains(&field).then(|| field.into()).ok_or_else(|| {
        Problem::new(format!("`{field}` is not a field that can be ignored")).next(did_you_mean(field, IGNORABLE))
    })
}

/// The name is also the disk's serial number, which has 20 characters at most.
fn disk((name, given): &(Node, Node)) -> Result<(String, Disk), Diagnostic> {
    let name = name.read(|text| {
        if text.len() > 20 {
            Err(Problem::new("this name is too long for a disk").next("use 20 characters at most"))
        } else {
            plain_name(text)
        }
    })?;
    let (amount, storage) = match given.as_text() {
        Some(_) => (given, None),
        None => given
            .fields(&["size", "storage"])
            .and_then(|fields| Ok((fields.required("size")?, fields.get("storage"))))?,
    };
    let storage = storage.map(|storage| storage.read(plain_name)).transpose()?;
    Ok((name, Disk { size: amount.read(|text| size(text, GIB, MIB))?, storage, slot: None }))
}

fn options(layers: &Layers<'_>, site: &dyn Site) -> Result<BTreeMap<String, String>, Diagnostic> {
    let option = |(key, value): &(Node, Node)| {
        key.read(|name| site.check_option(name, value.as_text().unwrap_or_default()))?;
        let name = key.string()?;
        // Proxmox takes only 0 and 1 for a boolean.
        Ok((name, value.flag().map_or_else(|_| value.string(), |flag| Ok(u8::from(flag).to_string()))?))
    };
    layers.entries("options")?.into_iter().map(option).collect()
}

/// First-boot data stays readable on the hypervisor, so only a hash goes there.
fn password(node: &Node) -> Result<String, Diagnostic> {
    match node.as_text().map(str::trim) {
        Some(name) if node.tag.as_deref() == Some("!secret") => Ok(format!("{SECRET_PREFIX}{name}")),
        Some(hash) if hash.starts_with('$') && hash.matches('$').count() >= 3 => Ok(hash.into()),
        _ => Err(Diagnostic::error(format!("{}: a password is in the clear", node.at))
            .hint("write `!secret NAME`, or a hash from `mkpasswd`")),
    }
}

fn user(node: &Node) -> Result<User, Diagnostic> {
    let fields = node.fields(&["name", "sudo", "ssh_keys", "password"])?;
    Ok(User {
        name: fields
            .required("name")?
            .parse::<NodeId>()
            .map_err(|mistake| Diagnostic { message: "this is not a valid user name".into(), ..mistake })?
            .to_string(),
        sudo: fields.optional("sudo", Node::flag)?.unwrap_or(false),
        ssh_keys: fields.list("ssh_keys", |key| key.read(ssh_key))?,
        password: fields.optional("password", password)?,
    })
}

fn ssh_key(text: &str) -> Result<String, Problem> {
    let words: Vec<&str> = text.split_whitespace().collect();
    let is_type = |word: &str| ["ssh-", "ecdsa-", "sk-"].iter().any(|prefix| word.starts_with(prefix));
    if !text.contains('\n') && words.windows(2).any(|pair| is_type(pair[0]) && pair[1].starts_with("AAAA")) {
        return Ok(text.into());
    }
    Err(Problem::new("this is not one SSH public key").next("paste the line from a file like ~/.ssh/id_ed25519.pub"))
}

/// Rounded up to whole MiB.
fn size(text: &str, bare_unit: u64, least: u64) -> Result<Size, Problem> {
    const MOST: u64 = 1 << 50;
    match Size::parse(text, bare_unit)? {
        size if size.0 < least => Err(Problem::new(format!("{size} is too small")).next("add a unit, like 2GiB")),
        size if size.0 > MOST => Err(Problem::new(format!("{size} is too large")).next("add a unit, like 20GiB")),
        size => Ok(Size(size.0.next_multiple_of(MIB))),
    }
}
