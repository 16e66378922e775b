//! `fleetd doctor --exercise`: takes a scratch guest through every operation at a real site.
//!
//! It goes through the same planner and the same steps as a fleet's own VMs, and after each change the plan must be empty.

mod guest;
mod script;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use fleetd_shared::diagnostic::Problem;
use fleetd_shared::text::did_you_mean;
use fleetd_shared::units::{GIB, MIB, Size};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::first_boot::{self, User};
use crate::plan::Inventory;
use crate::providers::{Capabilities, GuestId, NodeAgents, OwnNetwork, Provider};
use crate::vm::{Addressing, BackupJob, Container, Disk, GuestKind, Link, NESTING, Nic, Power, Vm, VmSpec};

/// That of the scratch guest, and of its snapshot and its backup job.
const NAME: &str = "fleetd-exercise";
const DATA_DISK: &str = "data";

/// What is to be done at one site. It uses only what the fleet's files use there.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Exercise {
    /// The guest as it is first made.
    spec: VmSpec,
    /// A container that follows it, at a site whose files have both kinds of guest.
    #[serde(default)]
    second: Option<VmSpec>,
    takes_snapshots: bool,
    uses_iso: bool,
    other_storage: Option<String>,
    other_nodes: Vec<String>,
    uses_ha: bool,
    backup: Option<BackupJob>,
}

/// What the fleet's files have for a site.
pub struct Declared<'a> {
    pub site: &'a str,
    pub capabilities: Capabilities,
    pub vms: &'a [&'a VmSpec],
    pub networks: &'a [OwnNetwork],
}

/// One line of the report.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Trial {
    pub name: String,
    pub outcome: TrialOutcome,
    /// Why it failed or was skipped, or what else there is to say.
    pub detail: Option<String>,
    /// Each request that changed something or failed, with the hypervisor's answer.
    pub answers: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum TrialOutcome {
    Ok,
    Failed,
    Skipped,
}

/// Whoever runs an exercise keeps its record, so that the guest can be removed after a crash too.
#[async_trait]
pub trait Journal: Send + Sync {
    /// It is called before each step. `None` once nothing of the guest is left. An error ends the trial.
    async fn keep(&self, guest: Option<&Vm>) -> Result<(), String>;

    async fn report(&self, trial: Trial);

    fn is_cancelled(&self) -> bool;

    /// The ids that the fleet's own VMs have or ask for.
    fn reserved_ids(&self) -> BTreeSet<GuestId>;

    /// Where the server has the images that are local files, by their checksums.
    fn image_files(&self, spec: &VmSpec) -> BTreeMap<String, PathBuf>;

    fn node_agents(&self) -> Arc<dyn NodeAgents>;
}

impl Exercise {
    /// It only looks. Without `template`, it takes the first that the files name and the site has, or else an empty disk.
    pub async fn design(
        provider: &dyn Provider,
        declared: &Declared<'_>,
        template: Option<&str>,
    ) -> Result<Self, Problem> {
        let Declared { site, capabilities, vms, .. } = *declared;
        let wish = VmSpec { template: template.map(String::from), ..VmSpec::default() };
        let survey = provider.survey(&[], &[vms, &[&wish]].concat()).await.map_err(|error| error.to_string())?;
        let inventory = survey.inventory.ok_or_else(|| format!("the site {site} has no hypervisor to exercise"))?;
        if inventory.unmanaged.iter().any(|guest| guest.is_called(NAME)) {
            let taken = Problem::new(format!("the site {site} already has a VM called {NAME}"));
            return Err(taken.next("remove or rename it on the hypervisor"));
        }
        let mut specs = Vec::new();
        let container = container_spec(declared, &inventory);
        if container.is_none() || template.is_some() || vms.iter().any(|vm| vm.kind() == GuestKind::Vm) {
            specs.push(vm_spec(declared, &inventory, template)?);
        }
        specs.extend(container);
        let spec = specs.remove(0);

        let own_storage = spec.boot_disk.storage.as_ref().or(inventory.default_storage.as_ref());
        let options = vms.iter().flat_map(|vm| vm.disks.values().map(|disk| &disk.options).chain([&vm.boot_disk]));
        let online = inventory.nodes.iter().filter(|(_, free)| free.is_some()).map(|(node, _)| node.clone());
        let job = vms.iter().flat_map(|vm| vm.backups.values()).next();
        Ok(Self {
            takes_snapshots: capabilities.takes_snapshots,
            uses_iso: capabilities.uses_iso,
            other_storage: options.filter_map(|it| it.storage.clone()).find(|storage| Some(storage) != own_storage),
            other_nodes: online.filter(|_| capabilities.migrates && inventory.nodes.len() > 1).collect(),
            uses_ha: vms.iter().any(|vm| vm.ha.is_some()),
            backup: job.map(|job| BackupJob { is_enabled: false, ..job.clone() }),
            spec,
            second: specs.pop(),
        })
    }

    /// All that it creates, each in a line.
    pub fn creates(&self) -> Vec<String> {
        let mut things: Vec<String> = self.specs().flat_map(parts_of).collect();
        things.extend(self.takes_snapshots.then(|| "a snapshot of it".into()));
        things.extend(self.other_storage.as_ref().map(|storage| format!("a copy of one of its disks on {storage}")));
        things.extend(
            (!self.other_nodes.is_empty()).then(|| "a copy of its disks on a second node, which it moves to".into()),
        );
        things.extend(self.backup.as_ref().map(|_| "a backup job for it alone, which is switched off".into()));
        things.extend(self.uses_ha.then(|| "an HA resource for it, with a group or a rule".into()));
        things
    }

    fn specs(&self) -> impl Iterator<Item = &VmSpec> {
        [&self.spec].into_iter().chain(&self.second)
    }
}

fn parts_of(spec: &VmSpec) -> Vec<String> {
    let origin = match (spec.kind(), &spec.template) {
        (GuestKind::Vm, Some(name)) => format!("cloned from {name}"),
        (GuestKind::Container, Some(name)) => format!("made from {name}, which is fetched if need be, and stays"),
        (_, None) => "with an empty disk".into(),
    };
    let (kind, pool) =
        (spec.kind(), spec.pool.as_ref().map(|pool| format!(", in the pool {pool}")).unwrap_or_default());
    let mut things = vec![
        format!("a {kind} called {NAME}, {origin}{pool}; it has up to 768 MiB of memory, and its NICs are unplugged"),
        "two further disks for it, of 3 GiB in all, and a second boot disk while it is rebuilt".into(),
    ];
    things.extend(spec.first_boot_step().map(|_| "its first-boot data, which holds no token".into()));
    things
}

/// A disk's name and the disk. A container's goes by its path.
fn further_disk(kind: GuestKind, name: &str) -> (String, Disk) {
    let slot = (kind == GuestKind::Container).then(|| format!("/srv/{name}"));
    (slot.clone().unwrap_or(name.into()), Disk { slot, ..Disk::of_size(Size(GIB)) })
}

/// With nothing yet to make it from.
fn base_spec(kind: GuestKind, declared: &Declared<'_>, inventory: &Inventory) -> VmSpec {
    let Declared { site, vms, networks, .. } = *declared;
    let mut links = vms.iter().flat_map(|vm| &vm.nics).map(|nic| &nic.link);
    let link = links.find(|link| networks.iter().all(|own| own.bridge != link.bridge));
    let mut spec = VmSpec {
        site: site.into(),
        name: NAME.into(),
        description: Some("A scratch guest of `fleetd doctor --exercise`, which removes it again.".into()),
        cores: Some(1),
        memory: Some(Size(512 * MIB)),
        disks: [further_disk(kind, DATA_DISK)].into(),
        nics: link.map(unplugged).into_iter().collect(),
        // A login may have its privileges only in a pool.
        pool: vms.iter().filter_map(|vm| vm.pool.clone()).find(|pool| !inventory.pools_to_create.contains(pool)),
        start_at_boot: Some(false),
        power: Some(Power::Stopped),
        shutdown_timeout: Some(Duration::from_secs(10)),
        agentless: true,
        ..VmSpec::default()
    };
    if inventory.default_storage.is_none() {
        spec.boot_disk.storage = vms.iter().filter(|vm| vm.kind() == kind).find_map(|vm| vm.boot_disk.storage.clone());
    }
    spec
}

/// `None` unless the files make a container. Its user needs a command run in it, as an agent would.
fn container_spec(declared: &Declared<'_>, inventory: &Inventory) -> Option<VmSpec> {
    let made = declared.vms.iter().filter(|vm| vm.kind() == GuestKind::Container && !vm.imported);
    let model = made.max_by_key(|vm| vm.runs_commands_at_first_boot())?;
    let user = User { name: NAME.into(), sudo: false, ssh_keys: Vec::new(), password: None };
    let users = Vec::from_iter(model.runs_commands_at_first_boot().then_some(user));
    let mut spec = base_spec(GuestKind::Container, declared, inventory);
    spec.boot_disk.storage = model.boot_disk.storage.clone().or(spec.boot_disk.storage);
    Some(VmSpec {
        template: model.template.clone(),
        image: model.image.clone(),
        disk: Some(Size(4 * GIB)),
        cloud_config: first_boot::users_config(model.family, &users),
        lacks_cloud_init: true,
        container: Some(Container { features: [(NESTING.into(), true)].into(), ..Container::default() }),
        ..spec
    })
}

fn vm_spec(declared: &Declared<'_>, inventory: &Inventory, template: Option<&str>) -> Result<VmSpec, Problem> {
    let Declared { site, vms, .. } = *declared;
    let mut spec = base_spec(GuestKind::Vm, declared, inventory);
    let exists = |name: &&str| {
        let spec = VmSpec { template: Some((*name).into()), ..spec.clone() };
        inventory.nodes.keys().any(|node| inventory.template_for(&spec, node).is_some())
    };
    if let Some(name) = template.filter(|name| !exists(name)) {
        let hint = did_you_mean(name, inventory.templates.iter().map(|template| &template.name));
        return Err(Problem::new(format!("the site {site} has no template `{name}`")).next(hint));
    }
    match template.or_else(|| vms.iter().filter_map(|vm| vm.template.as_deref()).find(exists)) {
        Some(name) => (spec.template, spec.cloud_config) = (Some(name.into()), format!("hostname: {NAME}\n")),
        None => (spec.disk, spec.lacks_cloud_init) = (Some(Size(GIB)), true),
    }
    Ok(spec)
}

/// A NIC where this link is, through which the guest reaches nothing.
fn unplugged(link: &Link) -> Nic {
    let mut link = Link { bridge: link.bridge.clone(), vlan: link.vlan, ..Link::default() };
    link.options.link_down = Some(true);
    Nic {
        link,
        addressing: Addressing::Dhcp,
        gateway: None,
        addressing6: None,
        gateway6: None,
        dns: Vec::new(),
        search_domain: None,
    }
}
