//! Looking at a cluster. A listing that omits a VM does not prove that it is gone.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use fleetd_shared::diagnostic::Problem;
use futures_util::{FutureExt, StreamExt, stream};
use nix::unistd::{AccessFlags, access};
use reqwest::Method;
use serde_json::Value;

use super::config::{Config, number, text};
use super::drives::bus_of;
use super::listing::{Listing, kind_of};
use super::properties::Properties;
use super::settings::SnippetPath;
use super::tasks::Poll;
use super::{ApiToken, Login, Proxmox, api_name, containers, migration, vmid_of};
use crate::plan::{Inventory, Observed, Settings, Survey, Template, UnmanagedGuest};
use crate::providers::{GuestId, ProviderError, Result, Setting, templates_of};
use crate::vm::{GuestKind, Vm, VmSpec, is_mark};

const LOOKUPS_AT_ONCE: usize = 16;
/// The kinds of task that may work on a guest for long.
const LONG_TASKS: &[&str] = &[
    "qmconfig",
    "qmmove",
    "qmigrate",
    "qmsnapshot",
    "qmdelsnapshot",
    "qmrollback",
    "vzcreate",
    "move_volume",
    "vzmigrate",
    "vzsnapshot",
    "vzdelsnapshot",
    "vzrollback",
];

pub(super) fn name_key(kind: GuestKind) -> &'static str {
    match kind {
        GuestKind::Vm => "name",
        GuestKind::Container => "hostname",
    }
}

/// What has the VM's id.
pub(super) enum Found {
    Ours(Located),
    /// A clone or a new VM that has not got its description yet, so nobody can tell whose it is.
    BeingCloned {
        node: String,
    },
    Foreign,
    Nothing,
}

pub(super) struct Located {
    pub kind: GuestKind,
    pub vmid: u32,
    pub node: String,
    /// Like `nodes/pve/qemu/100`.
    pub path: String,
    /// With its pending changes made.
    pub config: Config,
    /// Without them. A write that failed may have left some pending, on a VM that is off too.
    pub in_force: Config,
    pub pending: Vec<String>,
    pub pool: Option<String>,
    /// Those of the cluster.
    pub shared_storages: BTreeSet<String>,
}

impl Proxmox {
    pub(super) async fn listing(&self) -> Result<Listing> {
        Ok(Listing::new(self.client.get_list("cluster/resources".into()).await?))
    }

    /// The inventory, with the details of these templates. One that we have just built is not listed as one yet.
    pub(super) async fn inventory(&self, listing: &Listing, wanted: &BTreeSet<&str>) -> Result<Inventory> {
        let mut inventory = Inventory {
            default_storage: self.site.storage.clone(),
            iso_storage: Some(self.site.iso_storage.clone()),
            snippet_storage: self.site.snippets.as_ref().map(|snippets| snippets.storage.clone()),
            ..listing.inventory()
        };
        for name in wanted {
            let known =
                |vmid: &u32| inventory.templates.iter().any(|template| template.guest_id == Some(GuestId(*vmid)));
            let fresh: Vec<_> = self
                .built(listing, name, |vmid| !known(vmid))
                .await?
                .into_iter()
                .filter(|(.., is_whole)| *is_whole)
                .collect();
            inventory.templates.extend(fresh.into_iter().map(|(vmid, node, _)| Template {
                name: name.to_string(),
                guest_id: Some(GuestId(vmid)),
                node,
                ..Template::default()
            }));
        }
        let shared = listing.shared_storages();
        for template in &mut inventory.templates {
            let vmid = vmid_of(template.guest_id).to_string();
            if (wanted.contains(template.name.as_str()) || wanted.contains(vmid.as_str()))
                && inventory.nodes.get(&template.node).is_some_and(Option::is_some)
            {
                let config =
                    Config::new(&self.client.get(&format!("nodes/{}/qemu/{vmid}/config", template.node)).await?);
                Settings { disk: template.disk, slots: template.slots, .. } = config.settings();
                template.built_from = config.get("description").and_then(super::templates::built_from);
                template.shared = config.storages().all(|storage| shared.contains(&storage));
                template.bus = config.boot_disk().and_then(|(slot, _)| bus_of(slot));
            }
        }
        Ok(inventory)
    }

    pub(super) async fn read(&self, node: &str, vmid: u32, listing: Option<&Listing>) -> Result<Located> {
        self.read_guest(node, vmid, GuestKind::Vm, listing).await
    }

    pub(super) async fn read_guest(
        &self,
        node: &str,
        vmid: u32,
        kind: GuestKind,
        listing: Option<&Listing>,
    ) -> Result<Located> {
        let path = format!("nodes/{node}/{}/{vmid}", api_name(kind));
        match self.client.get(&format!("{path}/pending")).await {
            Ok(answer) => {
                let (config, pending) = Config::with_pending(&answer);
                Ok(Located {
                    kind,
                    vmid,
                    node: node.into(),
                    path,
                    config,
                    in_force: Config::in_force(&answer),
                    pending,
                    pool: listing.and_then(|listing| text(&listing.guests.get(&vmid)?["pool"])),
                    shared_storages: listing.map(Listing::shared_storages).unwrap_or_default(),
                })
            }
            // It was removed or moved since the listing.
            Err(refusal) if refusal.status == Some(500) => Err(ProviderError::Transient(refusal.error.to_string())),
            Err(refusal) => Err(refusal.into()),
        }
    }

    /// After a write. It fails if another VM has got the id meanwhile.
    pub(super) async fn read_again(&self, before: Located) -> Result<Located> {
        let now = self.read_guest(&before.node, before.vmid, before.kind, None).await?;
        if now.identity() != before.identity() {
            return Err(ProviderError::Transient(format!("{before} has been replaced")));
        }
        Ok(Located { pool: before.pool, shared_storages: before.shared_storages, ..now })
    }

    /// The VM once no long task works on it, as one from before a crash may.
    pub(super) async fn at_rest(&self, located: Located) -> Result<Located> {
        let (vmid, mut poll) = (located.vmid.to_string(), Poll::new(format!("an earlier task on {located}")));
        loop {
            let tasks = self.client.active_tasks(&located.node).await?;
            let is_long =
                |kind: &str| LONG_TASKS.contains(&kind) || (kind == "resize" && located.kind == GuestKind::Container);
            if !tasks.iter().any(|task| task.subject == vmid && is_long(&task.kind)) {
                return self.read_again(located).await;
            }
            poll.pause().await?;
        }
    }

    /// Unlike a listing, this needs no rights on the id.
    pub(super) async fn is_free(&self, vmid: u32) -> Result<bool> {
        match self.client.request(Method::GET, "cluster/nextid", &[("vmid", vmid.to_string())]).await {
            Ok(_) => Ok(true),
            Err(refusal) if refusal.status == Some(400) => Ok(false),
            Err(refusal) => Err(refusal.into()),
        }
    }

    /// Finds a VM on whichever node has it now, and checks that it is still the one that we made.
    pub(super) async fn find(&self, vm: &Vm, listing: &Listing) -> Result<Found> {
        let Some(GuestId(vmid)) = vm.guest_id else { return Ok(Found::Nothing) };
        let kind = vm.spec.kind();
        let Some(entry) = listing.guests.get(&vmid) else {
            return match self.is_free(vmid).await? {
                true => Ok(Found::Nothing),
                false => Err(ProviderError::Transient(format!(
                    "{kind} {vmid} exists, but the token cannot see it; grant it VM.Audit there"
                ))),
            };
        };
        let Some(node) = text(&entry["node"]).filter(|_| kind_of(entry) == kind) else { return Ok(Found::Foreign) };
        let (located, mark) = (self.read_guest(&node, vmid, kind, Some(listing)).await?, self.fleet.mark(vm));
        let is_marked = located.config.get("description").is_some_and(|description| description.contains(&mark));
        let lost_mark =
            || ProviderError::Failed(format!("{located} has lost its mark; put the line `{mark}` back in its notes"));
        Ok(match (&vm.uuid, vm.uuid == located.config.uuid()) {
            (None, _) if matches!(located.config.get("lock"), Some("clone" | "create")) => Found::BeingCloned { node },
            _ if located.config.get("lock") == Some("destroyed") => {
                return Err(ProviderError::Transient(format!("{located} is being destroyed")));
            }
            (None, _) | (_, true) if is_marked => Found::Ours(located),
            (Some(_), true) => return Err(lost_mark()),
            _ if kind == GuestKind::Container && located.looks_like(vm) => return Err(lost_mark()),
            _ => Found::Foreign,
        })
    }

    /// A node's own list, which has names and power states as they are now.
    pub(super) async fn live_guests(&self, node: &str, listing: &Listing) -> Result<Vec<Value>> {
        let mut guests = self.client.get_list(format!("nodes/{node}/qemu")).await?;
        if listing.guests.values().any(|guest| kind_of(guest) == GuestKind::Container && guest["node"] == node) {
            guests.extend(self.client.get_list(format!("nodes/{node}/lxc")).await?);
        }
        Ok(guests)
    }

    /// It takes one request for each VM, and one for each node, whose own list has the power states as they are now.
    pub(super) async fn observe(&self, vms: &[&Vm], declared: &[&VmSpec]) -> Result<Survey> {
        let held = self.privileges().await?;
        let sees_pools = held.contains("Pool.Audit");
        let listing = self.listing().await?;
        let mut inventory = self.inventory(&listing, &templates_of(declared)).await?;
        self.add_pools_and_mappings(&mut inventory, declared, sees_pools).await?;
        self.add_for_containers(&mut inventory, &listing, declared).await;
        inventory.has_consoles = held.contains("VM.Console");
        let specs = || vms.iter().map(|vm| &vm.spec).chain(declared.iter().copied());
        let ha = if specs().any(|spec| spec.ha.is_some()) { Some(self.ha_config().await?) } else { None };
        let jobs = if specs().any(|spec| !spec.backups.is_empty()) { Some(self.own_jobs().await?) } else { None };
        let mut power: BTreeMap<u32, bool> = BTreeMap::new();
        let mut silent = BTreeMap::new();
        for (node, free) in &inventory.nodes {
            match free.map(|_| self.live_guests(node, &listing)) {
                None => drop(silent.insert(node, format!("the node {node} is offline"))),
                Some(asked) => match asked.await {
                    Ok(live) => {
                        for (vmid, guest) in live.iter().filter_map(|guest| Some((number(&guest["vmid"])?, guest))) {
                            power.insert(vmid, guest["status"] == "running");
                            let unnamed = inventory
                                .unmanaged
                                .iter_mut()
                                .filter(|other| other.name.is_none() && other.guest_id == Some(GuestId(vmid)));
                            unnamed.for_each(|other| other.name = text(&guest["name"]));
                        }
                    }
                    Err(error) => drop(silent.insert(node, error.to_string())),
                },
            }
        }
        let observe = async |vm: &Vm| {
            let node = vm.guest_id.and_then(|GuestId(vmid)| text(&listing.guests.get(&vmid)?["node"]));
            if let Some(reason) = node.and_then(|node| silent.get(&node)) {
                return Ok(Observed::Unknown(reason.clone()));
            }
            let located = match self.find(vm, &listing).await? {
                Found::Ours(located) => located,
                // With no uuid to go by, this may be ours, on its way back from a backup.
                Found::BeingCloned { node } if vm.spec.container.is_some() => {
                    let vmid = vmid_of(vm.guest_id);
                    return Ok(Observed::Unknown(format!(
                        "container {vmid} is being created or restored; if no task on {node} does that, run `pct unlock {vmid}` there"
                    )));
                }
                _ => return Ok(Observed::Absent),
            };
            let running = vm.guest_id.is_some_and(|GuestId(vmid)| power.get(&vmid) == Some(&true));
            let backups = jobs.as_ref().map(|jobs| {
                let taking_it = jobs.iter().filter(|(_, job)| job.members.contains(&located.vmid));
                taking_it.map(|(name, job)| (name.clone(), job.settings.clone())).collect()
            });
            let ha = ha.as_ref().map(|config| config.status(vm, &self.fleet.mark(vm)));
            let mut settings = Settings { ha, backups, ..located.settings(running, sees_pools, &listing) };
            if vm.spec.container.as_ref().is_some_and(|container| !container.id_map.is_empty()) {
                let cause = "only its own node has the permission for its `id_map`";
                settings.obstacles_to_moving.push(Problem::new(cause).next("leave it where it is"));
            }
            Ok(Observed::Present(Box::new(settings)))
        };
        let unknown = |error: ProviderError| Observed::Unknown(error.to_string());
        let lookups: Vec<_> =
            vms.iter().map(|vm| observe(vm).map(|seen| (vm.id.clone(), seen.unwrap_or_else(unknown)))).collect();
        let observed: BTreeMap<_, _> = stream::iter(lookups).buffer_unordered(LOOKUPS_AT_ONCE).collect().await;
        let ours: BTreeSet<_> =
            vms.iter().filter(|vm| !matches!(observed[&vm.id], Observed::Absent)).map(|vm| vm.guest_id).collect();
        inventory.unmanaged.retain(|other| !ours.contains(&other.guest_id));
        if declared.iter().any(|spec| spec.template.is_some() && !spec.lacks_cloud_init) {
            self.check_seed_storage(&listing)?;
        }
        Ok(Survey { vms: observed, inventory: Some(inventory) })
    }

    /// Each is asked for only if a VM names one.
    pub(super) async fn add_pools_and_mappings(
        &self,
        inventory: &mut Inventory,
        declared: &[&VmSpec],
        sees_pools: bool,
    ) -> Result<()> {
        if sees_pools && declared.iter().any(|spec| spec.pool.is_some()) {
            let present = self.pools().await?;
            inventory.pools_to_create = &self.site.pools - &present;
            inventory.pools = Some(&present | &self.site.pools);
        }
        if declared.iter().any(|spec| !spec.pci.is_empty()) {
            inventory.pci_mappings = Some(self.mappings("pci").await?);
        }
        if declared.iter().any(|spec| !spec.usb.is_empty()) {
            inventory.usb_mappings = Some(self.mappings("usb").await?);
        }
        Ok(())
    }

    async fn mappings(&self, kind: &str) -> Result<BTreeMap<String, BTreeSet<String>>> {
        let nodes = |mapping: &Value| {
            let devices = mapping["map"].as_array().into_iter().flatten().filter_map(Value::as_str);
            devices.filter_map(|device| Properties::parse(device).get("node").map(String::from)).collect()
        };
        let mappings = self.client.get_list(format!("cluster/mapping/{kind}")).await?;
        Ok(mappings.iter().filter_map(|mapping| Some((text(&mapping["id"])?, nodes(mapping)))).collect())
    }

    pub(super) async fn inspect_unmanaged(&self, other: &UnmanagedGuest) -> Result<Settings> {
        let listing = self.listing().await?;
        let vmid = vmid_of(other.guest_id);
        let located = self.read_guest(&other.node, vmid, other.kind, Some(&listing)).await?;
        let (running, sees_pools) = (self.is_running(&located).await?, located.pool.is_some());
        Ok(located.settings(running, sees_pools, &listing))
    }

    /// Those that are held on any path. With none, Proxmox answers with empty lists, which would read as "nothing exists".
    pub(super) async fn privileges(&self) -> Result<BTreeSet<String>> {
        let permissions = self.client.get("access/permissions").await?;
        let on_paths =
            permissions.as_object().into_iter().flatten().filter_map(|(_, privileges)| privileges.as_object());
        let held: BTreeSet<String> = on_paths.flat_map(|privileges| privileges.keys().cloned()).collect();
        if held.contains("VM.Audit") {
            return Ok(held);
        }
        let who = self.client.login.described();
        let problem = match &self.client.login {
            Login::Token(ApiToken { user, name, .. }) if held.is_empty() => {
                let share = format!("pveum user token modify {user} {name} --privsep 0");
                Problem::new(format!("{who} is valid but has no privileges, as is usual with privilege separation"))
                    .next(format!("grant it those that `fleetd doctor` lists, or run `{share}`"))
            }
            _ => Problem::new(format!("{who} lacks VM.Audit, so it sees no VMs"))
                .next("grant it the privileges that `fleetd doctor` lists"),
        };
        Err(ProviderError::Misconfigured { setting: Setting::Credential, problem })
    }

    /// Proxmox would accept a wrong snippet storage, and fail only when the VM starts.
    pub(super) fn check_seed_storage(&self, listing: &Listing) -> Result<()> {
        let problem = match &self.site.snippets {
            None => listing.lacks_content(&self.site.iso_storage, "iso"),
            Some(snippets) => {
                listing.lacks_content(&snippets.storage, "snippets").or_else(|| unwritable(&snippets.path))
            }
        };
        match problem {
            Some(problem) => Err(ProviderError::Misconfigured { setting: Setting::FirstBootData, problem }),
            None => Ok(()),
        }
    }
}

/// Why the server cannot put snippets in a directory of its own.
fn unwritable(path: &SnippetPath) -> Option<Problem> {
    let SnippetPath::Directory(directory) = path else { return None };
    let shown = directory.display();
    if !directory.is_dir() {
        let missing = Problem::new(format!("the server has no directory {shown}"));
        return Some(missing.next("mount the storage's snippets folder there, or use `ssh:`"));
    }
    if access(directory, AccessFlags::W_OK).is_err() {
        return Some(Problem::new(format!("the server may not write to {shown}")).next(format!(
            "use `ssh:`, or give that folder to the server's user and add ReadWritePaths={shown} \
             with `systemctl edit fleetd`"
        )));
    }
    None
}

/// Like `container 100`.
impl fmt::Display for Located {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind, self.vmid)
    }
}

impl Located {
    /// What tells it from a later guest with its id. A container has no uuid, so that is its mark.
    fn identity(&self) -> Option<String> {
        match self.kind {
            GuestKind::Vm => self.config.uuid(),
            GuestKind::Container => self.config.get("description")?.lines().find(|it| is_mark(it)).map(String::from),
        }
    }

    /// For a container without this one's mark. To take it for a stranger would make a second one at the same address.
    fn looks_like(&self, vm: &Vm) -> bool {
        let Settings { name, nics, .. } = self.own_settings();
        let has_its_mac = nics.iter().flatten().any(|(number, link)| link.mac == Some(vm.mac(*number)));
        self.identity().is_none() && (has_its_mac || name.as_ref() == Some(&vm.spec.name))
    }

    /// What its configuration itself says.
    pub fn own_settings(&self) -> Settings {
        match self.kind {
            GuestKind::Vm => self.config.settings(),
            GuestKind::Container => containers::settings(&self.config),
        }
    }

    pub fn obstacles_to_moving(&self, is_running: bool, listing: &Listing) -> Vec<Problem> {
        match self.kind {
            GuestKind::Vm => migration::obstacles(&self.in_force, is_running, listing),
            GuestKind::Container => containers::obstacles_to_moving(&self.in_force, listing),
        }
    }

    pub fn digest(&self) -> Option<(&'static str, String)> {
        self.config.get("digest").map(|digest| ("digest", digest.into()))
    }

    /// Without the right to see pools, every VM would seem to be in none.
    fn settings(self, running: bool, sees_pools: bool, listing: &Listing) -> Settings {
        let (own, obstacles_to_moving) = (self.own_settings(), self.obstacles_to_moving(running, listing));
        Settings {
            running,
            node: Some(self.node),
            pool: sees_pools.then(|| self.pool.unwrap_or_default()),
            pending: self.pending,
            protected: self.in_force.is_protected(),
            obstacles_to_moving,
            ..own
        }
    }
}
