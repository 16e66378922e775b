//! From a VM's fields to its spec.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use fleetd_shared::diagnostic::{Diagnostic, Problem};
use fleetd_shared::limits;
use fleetd_shared::text::did_you_mean;
use fleetd_shared::units::{MIB, parse_duration, show_duration};
use fleetd_shared::yaml::{self, Node};

use super::layers::Layers;
use super::machine::{Machine, Resolver};
use super::network::NIC_FIELDS;
use super::ranges::Member;
use super::values::size;
use super::{container, devices, disks, find, ha, image, plain_name, pool_name, users, whole_number};
use crate::first_boot::{self, User};
use crate::providers::{GuestId, Site};
use crate::vm::{Addressing, Container, Firmware, GuestKind, Nic, Power, Startup, VmSpec, cpu_name, is_mark, own_text};

pub(super) const IGNORABLE: &[&str] = &[
    "name",
    "description",
    "cores",
    "sockets",
    "cpu",
    "memory",
    "balloon",
    "disk",
    "disks",
    "cdrom",
    "nics",
    "tags",
    "pool",
    "start_at_boot",
    "power",
    "options",
    "template",
    "users",
    "start_order",
    "swap",
    "features",
    "mounts",
    "devices",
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
        kind: GuestKind,
        member: &Member,
        key: &Node,
        layers: &Layers<'_>,
        machine: &Machine,
    ) -> Result<VmSpec, Diagnostic> {
        let name = key.read(|_| super::dns_name(&member.name))?;
        let site = match layers.get("site") {
            Some(site) => find(self.sites, "sites", site).and_then(|_| site.string())?,
            None if self.sites.len() == 1 => self.sites.keys().cloned().collect(),
            None => return Err(missing(key, "site", "name one of `sites`")),
        };
        if kind == GuestKind::Container && !self.sites[&site].capabilities().has_containers {
            let no_containers = key.error(format!("the site {site} has no containers"));
            return Err(no_containers.hint("choose a Proxmox site, or move this entry to `vms:`"));
        }
        let lacks_cloud_init = kind == GuestKind::Container || lacks_cloud_init(layers);
        let (cloud_config, network_config) = match kind {
            GuestKind::Container => (first_boot::users_config(machine.family, &users_of(layers)?), None),
            GuestKind::Vm if lacks_cloud_init => (String::new(), None),
            GuestKind::Vm => (self.cloud_config(&name, key, layers, machine)?, self.network_config(layers)?),
        };
        let (disk, boot_disk) = disks::boot_disk(layers)?;
        let (ha, ha_power) = ha::read(layers)?.unzip();
        let iso = |field| layers.optional(field, |iso| image::read_iso(iso, self.tree));
        let backups = layers.get("backup").into_iter().flat_map(Node::items).filter(|job| job.flag() != Ok(false));
        let backups = backups.map(|job| Ok((job.string()?, self.sites[&site].backup_job(job)?)));
        let flag = |field| layers.optional(field, Node::flag);
        let count =
            |field, least, most| layers.optional(field, |given| given.read(|text| whole_number(text, least, most)));
        let amount = |field, unit, least| layers.optional(field, |given| given.read(|text| size(text, unit, least)));
        let template = layers.optional("template", Node::string)?;
        let image = template
            .as_ref()
            .and_then(|name| self.templates.get(name))
            .filter(|(only, _)| only.as_ref().is_none_or(|only| *only == site));
        let mut spec = VmSpec {
            name,
            index: member.index,
            description: layers.optional("description", |text| text.read(description))?,
            node: layers.optional("node", |node| node.read(plain_name))?,
            node_was_chosen: false,
            guest_id: layers
                .optional(GuestId::NAME, |id| self.sites[&site].read_guest_id(id, member.offset))?
                .flatten(),
            image: image.map(|(_, image)| image.clone()),
            template,
            installer: iso("iso")?,
            cdrom: iso("cdrom")?,
            imported: flag("imported")? == Some(true),
            linked: layers.optional("clone", |kind| kind.choice(&[("full", false), ("linked", true)]))? == Some(true),
            firmware: layers
                .optional("firmware", |kind| kind.choice(&[("bios", Firmware::Bios), ("uefi", Firmware::Uefi)]))?,
            cores: count("cores", 1, 8192)?,
            sockets: count("sockets", 1, 64)?,
            cpu: layers.optional("cpu", |cpu| cpu.read(|text| plain_name(cpu_name(text))))?,
            memory: amount("memory", MIB, 64 * MIB)?,
            balloon: amount("balloon", MIB, 0)?,
            disk,
            boot_disk,
            disks: disks::further_disks(layers)?,
            nics: self.nics(member, key, layers, &site)?,
            lists_first_nic: !has_first_nic(layers) && layers.get("nics").is_some(),
            tpm: flag("tpm")?,
            pci: devices::pci(layers)?,
            usb: devices::usb(layers)?,
            ha,
            backups: backups.collect::<Result<_, Diagnostic>>()?,
            tags: machine.tags.clone(),
            pool: layers.optional("pool", |pool| pool.read(pool_name))?,
            start_at_boot: flag("start_at_boot")?,
            startup: Startup {
                order: count("start_order", 0, 1_000_000)?,
                delay: layers.optional("start_delay", |delay| delay.read(start_delay))?,
            },
            power: layers
                .optional("power", |power| power.choice(&[("running", Power::Running), ("stopped", Power::Stopped)]))?
                .or(ha_power)
                .or(Some(Power::Running)),
            shutdown_timeout: layers.optional("shutdown_timeout", shutdown_timeout)?,
            options: options(kind, layers, self.sites[&site].as_ref())?,
            ignore: layers.items("ignore").map(|field| field.read(ignorable)).collect::<Result<BTreeSet<_>, _>>()?,
            protect: flag("protect")? == Some(true),
            auto_accept: layers.optional("accept", |accept| accept.choice(&[("auto", true), ("manual", false)]))?
                == Some(true),
            agentless: machine.agentless,
            family: machine.family,
            cloud_config,
            network_config,
            lacks_cloud_init,
            container: None,
            site,
        };
        if kind == GuestKind::Container {
            container::complete(&mut spec, layers.own(), layers)?;
        }
        self.check_whole(&spec, &VmFields { key, layers })?;
        Ok(spec)
    }

    fn cloud_config(
        &self,
        name: &str,
        key: &Node,
        layers: &Layers<'_>,
        machine: &Machine,
    ) -> Result<String, Diagnostic> {
        let users = users_of(layers)?;
        let files = layers.items("cloud_init").filter(|file| file.flag().is_err());
        let own = files.map(|file| self.own_cloud_config(file)).collect::<Result<_, _>>()?;
        let config = first_boot::cloud_config(machine.family, name, self.settings.domain.as_deref(), &users, own)?;
        if config.len() + first_boot::installer().len() * 2 > limits::SNIPPET {
            let too_large =
                key.error(format!("this VM's cloud-config is over the limit of {}", limits::bytes(limits::SNIPPET)));
            return Err(too_large.hint("deliver large files with states"));
        }
        Ok(config)
    }

    fn network_config(&self, layers: &Layers<'_>) -> Result<Option<String>, Diagnostic> {
        let Some(reference) = layers.get("network_config") else { return Ok(None) };
        let written = self.own_cloud_config(reference)?;
        // Netplan's files have it under this key, and older releases of cloud-init do not look there.
        let config = written.get("network").unwrap_or(&written);
        if config.get("version").is_none() {
            return Err(config.error("this network-config has no `version`").hint("add `version: 2`"));
        }
        let text = yaml::emit(config);
        if text.len() > limits::SNIPPET {
            let limit = limits::bytes(limits::SNIPPET);
            return Err(config.error(format!("this network-config is over the limit of {limit}")).hint("shorten it"));
        }
        Ok(Some(text))
    }

    /// Only the first NIC that has a gateway keeps it, so that there is one default route.
    fn nics(&self, member: &Member, key: &Node, layers: &Layers<'_>, site: &str) -> Result<Vec<Nic>, Diagnostic> {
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
            network.nic(|name| given.get(name), self.settings.domain.as_deref(), member.offset)
        };
        let first = has_first_nic(layers).then(|| nic(&|field| layers.get(field).cloned(), key));
        let listed = layers.get("nics").into_iter().flat_map(Node::items);
        let further = listed
            .map(|item| item.fields(NIC_FIELDS).and_then(|fields| nic(&|field| fields.get(field).cloned(), item)));
        let mut nics: Vec<Nic> = first.into_iter().chain(further).collect::<Result<_, _>>()?;
        nics.iter_mut().filter(|nic| nic.gateway.is_some()).skip(1).for_each(|nic| nic.gateway = None);
        nics.iter_mut()
            .filter(|nic| nic.gateway6.is_some() && nic.addressing6.is_some())
            .skip(1)
            .for_each(|nic| nic.gateway6 = None);
        // Nothing would tell an appliance its address from a pool.
        let is_pooled = |nic: &&mut Nic| matches!(nic.addressing, Addressing::Pool { .. });
        for nic in nics.iter_mut().filter(|nic| is_pooled(nic) && lacks_cloud_init(layers)) {
            nic.addressing = Addressing::Dhcp;
        }
        Ok(nics)
    }

    /// What no single field shows.
    fn check_whole(&self, spec: &VmSpec, fields: &VmFields<'_>) -> Result<(), Diagnostic> {
        let site = &self.sites[&spec.site];
        if !site.capabilities().boots_images {
            return site.check_vm(spec, fields);
        }
        match &spec.container {
            Some(container) => check_container(site.as_ref(), spec, container, fields)?,
            None => check_vm(site.as_ref(), spec, fields)?,
        }
        if let Some((ha, node)) = spec.ha.as_ref().zip(spec.node.as_ref()).filter(|(ha, node)| !ha.allows(node)) {
            let astray = fields.error("node", format!("HA would move this {} away from {node}", spec.kind()));
            return Err(astray.hint(format!("add it to the `nodes` of `ha`, which is {ha}, or leave `node` out")));
        }
        if spec.balloon > spec.memory && spec.memory.is_some() {
            let too_large = fields.error("balloon", "the balloon is larger than the memory");
            return Err(too_large.hint("it is the least that the VM keeps, so make it smaller"));
        }
        if spec.nics.len().max(spec.disks.len()) > MOST_DEVICES {
            let too_many =
                fields.error("disks", format!("this {} has more than {MOST_DEVICES} disks or NICs", spec.kind()));
            return Err(too_many.hint("declare fewer"));
        }
        if self.settings.servers.is_empty() && !spec.agentless {
            let lost = fields.key.error(format!("this {} would not know where its server is", spec.kind()));
            return Err(lost.hint("set `fleet: {server: ADDRESS}` to what VMs can reach"));
        }
        Ok(())
    }
}

fn check_vm(site: &dyn Site, spec: &VmSpec, fields: &VmFields<'_>) -> Result<(), Diagnostic> {
    if spec.template.is_some() && spec.installer.is_some() {
        let both = fields.error("iso", "this VM has both a `template` and an `iso`");
        return Err(both.hint("keep one; `template: null` unsets a profile's"));
    }
    let starts_empty = spec.template.is_none() && !spec.imported;
    if starts_empty && spec.installer.is_none() && spec.cdrom.is_none() && !spec.lacks_cloud_init {
        let hint =
            "name a template, give an `iso` or a `cdrom`, or set `cloud_init: false` to start from an empty disk";
        return Err(missing(fields.key, "template", hint));
    }
    site.check_vm(spec, fields)?;
    if (starts_empty || spec.installer.is_some()) && spec.disk.is_none() {
        return Err(missing(fields.key, "disk", "give the size of the disk to install on"));
    }
    if spec.lacks_cloud_init && !spec.imported {
        check_appliance(spec, fields)?;
    }
    if let Some(problem) = first_boot::values::lacking(spec) {
        return Err(fields.key.at.explain(problem));
    }
    Ok(())
}

fn check_container(
    site: &dyn Site,
    spec: &VmSpec,
    container: &Container,
    fields: &VmFields<'_>,
) -> Result<(), Diagnostic> {
    if spec.template.is_none() && !spec.imported {
        return Err(missing(fields.key, "template", "name one, like debian-13-standard"));
    }
    if !container.id_map.is_empty() && (container.is_privileged || spec.imported) {
        let cause = "only an unprivileged container that fleetd makes can have an `id_map`";
        return Err(fields.error("id_map", cause).hint("remove it, or set it to null for this container"));
    }
    if container.binds.len().max(container.devices.len()) > MOST_DEVICES {
        let too_many = fields.key.error(format!("this container has more than {MOST_DEVICES} bind mounts or devices"));
        return Err(too_many.hint("declare fewer"));
    }
    site.check_vm(spec, fields)
}

fn users_of(layers: &Layers<'_>) -> Result<Vec<User>, Diagnostic> {
    layers.items("users").map(users::read).collect()
}

/// In whole seconds.
fn start_delay(text: &str) -> Result<u32, Problem> {
    let seconds = u32::try_from(parse_duration(text)?.as_secs()).ok();
    seconds.ok_or_else(|| Problem::new("this time is too long").next("write it like 30s"))
}

fn has_first_nic(layers: &Layers<'_>) -> bool {
    NIC_FIELDS.iter().any(|field| layers.get(field).is_some())
}

/// Whether its only way to start is a `cdrom`.
pub(super) fn starts_from_cdrom(layers: &Layers<'_>) -> bool {
    let is_imported = layers.get("imported").is_some_and(|flag| flag.flag() == Ok(true));
    layers.get("cdrom").is_some() && layers.get("template").or(layers.get("iso")).is_none() && !is_imported
}

pub(super) fn lacks_cloud_init(layers: &Layers<'_>) -> bool {
    layers.get("cloud_init").map_or(starts_from_cdrom(layers), |given| given.flag() == Ok(false))
}

/// What a profile has for its other VMs is passed over. What is meant for this one would be lost.
fn check_appliance(spec: &VmSpec, fields: &VmFields<'_>) -> Result<(), Diagnostic> {
    let layers = fields.layers;
    let switched_off = layers.depth("cloud_init").or(layers.depth("cdrom"));
    let is_meant = |field: &&str| fields.has(field) && layers.depth(field) <= switched_off;
    if let Some(field) = ["users", "network_config"].into_iter().find(is_meant) {
        let lost = fields.error(field, format!("without cloud-init, nothing gives this VM its `{field}`"));
        return Err(lost.hint("remove that field, or set `cloud_init: true` if its system runs cloud-init"));
    }
    if !spec.agentless {
        let lost = fields.error("agent", "without cloud-init, nothing installs this VM's agent");
        return Err(lost.hint("set `agent: false`"));
    }
    Ok(())
}

fn missing(at: &Node, field: &str, hint: &str) -> Diagnostic {
    at.error(format!("this guest has no `{field}`")).hint(format!("{hint}, here or in its profile"))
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

fn description(text: &str) -> Result<String, Problem> {
    if text.len() > limits::DESCRIPTION {
        let limit = limits::bytes(limits::DESCRIPTION);
        return Err(Problem::new(format!("this description is over the limit of {limit}")).next("shorten it"));
    }
    if text.lines().any(is_mark) {
        let cause = "a line that starts with `fleetd:` would be taken for the mark of a server";
        return Err(Problem::new(cause).next("start that line with another word"));
    }
    if text.contains(|c: char| c.is_control() && !"\n\r\t".contains(c)) {
        return Err(Problem::new("this description has a control character").next("remove it"));
    }
    Ok(own_text(text))
}

fn options(kind: GuestKind, layers: &Layers<'_>, site: &dyn Site) -> Result<BTreeMap<String, String>, Diagnostic> {
    // A profile may have options for its VMs too.
    let is_meant = |(key, _): &&(Node, Node)| {
        let name = key.as_text().unwrap_or_default();
        let is_own = layers.own().get("options").is_some_and(|options| options.get(name).is_some());
        kind == GuestKind::Vm || is_own || site.check_container_option(name).is_ok()
    };
    let option = |(key, value): &(Node, Node)| {
        key.read(|name| match kind {
            GuestKind::Vm => site.check_option(name, value.as_text().unwrap_or_default()),
            GuestKind::Container => site.check_container_option(name),
        })?;
        let name = key.string()?;
        // Proxmox takes only 0 and 1 for a boolean.
        Ok((name, value.flag().map_or_else(|_| value.string(), |flag| Ok(u8::from(flag).to_string()))?))
    };
    layers.entries("options")?.into_iter().filter(is_meant).map(option).collect()
}
