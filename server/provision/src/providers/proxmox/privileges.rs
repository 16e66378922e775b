//! The privileges that a fleet's files need, each on the path where Proxmox checks it.

use std::collections::{BTreeMap, BTreeSet};

use reqwest::Method;
use serde_json::Value;

use super::config::number;
use super::properties::Properties;
use super::settings::ProxmoxSite;
use super::{Proxmox, vmid_of};
use crate::plan::Inventory;
use crate::providers::{Finding, OwnNetwork, Result};
use crate::vm::{Container, Startup, VmSpec};

const ON_A_VM: &str = "VM.Audit VM.Allocate VM.PowerMgmt VM.Config.CPU VM.Config.Memory VM.Config.Disk VM.Config.CDROM \
                       VM.Config.Network VM.Config.HWType VM.Config.Options VM.Config.Cloudinit";
const ON_A_CONTAINER: &str = "VM.Audit VM.Allocate VM.PowerMgmt VM.Config.CPU VM.Config.Memory VM.Config.Disk VM.Config.Network VM.Config.Options";
/// Paths that stand for all below them, so a privilege there counts only if it propagates.
const PARENTS: [&str; 5] = ["/vms", "/nodes", "/storage", "/sdn", "/sdn/zones"];

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Need {
    pub privilege: &'static str,
    /// Any of them will do. The first is where to grant it.
    paths: Vec<String>,
    purpose: &'static str,
    /// False for what only some commands need.
    pub is_required: bool,
}

/// What decides the needs, besides the VMs.
pub(super) struct Context<'a> {
    pub site: &'a ProxmoxSite,
    pub version: &'a str,
    pub networks: &'a [OwnNetwork],
    /// Empty for a login that sees nothing.
    pub inventory: &'a Inventory,
}

#[derive(Default)]
struct Needs(BTreeSet<Need>);

impl Needs {
    fn add(&mut self, privileges: &'static str, paths: &[String], purpose: &'static str) {
        let need = |privilege| Need { privilege, paths: paths.into(), purpose, is_required: true };
        self.0.extend(privileges.split_whitespace().map(need));
    }

    fn on(&mut self, privileges: &'static str, path: String, purpose: &'static str) {
        self.add(privileges, &[path], purpose);
    }

    fn add_optional(&mut self, privileges: &'static str, paths: &[String], purpose: &'static str) {
        let need = |privilege| Need { privilege, paths: paths.into(), purpose, is_required: false };
        self.0.extend(privileges.split_whitespace().map(need));
    }
}

impl Context<'_> {
    pub fn needs(&self, vms: &[&VmSpec]) -> BTreeSet<Need> {
        // A site that has no VM yet is asked for what its first will need.
        let first = VmSpec { template: Some(String::new()), ..VmSpec::default() };
        let mut needs = Needs::default();
        for vm in vms.iter().copied().chain(vms.is_empty().then_some(&first)) {
            self.for_the_vm(vm, &mut needs);
            self.for_its_storages(vm, &mut needs);
            self.for_its_devices(vm, &mut needs);
            for_the_cluster(vm, &mut needs);
        }
        needs.on("Sys.Audit", "/nodes".into(), "the nodes' memory and tasks");
        if !self.networks.is_empty() {
            needs.on("SDN.Audit SDN.Allocate", "/sdn".into(), "creating networks");
        }
        needs.0
    }

    fn for_the_vm(&self, vm: &VmSpec, needs: &mut Needs) {
        let own = vm.guest_id.map_or("/vms".into(), |id| format!("/vms/{id}"));
        let paths = Vec::from_iter(vm.pool.iter().map(|pool| format!("/pool/{pool}")).chain([own]));
        if vm.node.is_some() && self.inventory.nodes.len() > 1 {
            needs.add_optional("VM.Migrate", &paths, "a change of `node`");
        }
        if let Some(container) = &vm.container {
            return self.for_the_container(vm, container, &paths, needs);
        }
        needs.add(ON_A_VM, &paths, "VMs");
        if vm.options.contains_key("startup") {
            needs.on("Sys.Modify", "/".into(), "the option `startup`");
        } else if vm.startup != Startup::default() {
            needs.on("Sys.Modify", "/".into(), "a VM's `start_order`");
        }
        let guest_agent = if self.version.starts_with(['7', '8']) {
            "VM.Monitor"
        } else {
            "VM.GuestAgent.Audit VM.GuestAgent.Unrestricted"
        };
        needs.add_optional(guest_agent, &paths, "guests' own addresses, and `import --agent`");
        if vm.template.is_none() {
            return;
        }
        let templates = self.inventory.nodes.keys().filter_map(|node| self.inventory.template_for(vm, node));
        let mut paths: BTreeSet<String> = templates.map(|it| format!("/vms/{}", vmid_of(it.guest_id))).collect();
        if paths.is_empty() {
            paths.insert("/vms".into());
            if vm.image.is_some() {
                needs.on(ON_A_VM, "/vms".into(), "building templates");
            }
        }
        paths.into_iter().for_each(|path| needs.on("VM.Audit VM.Clone", path, "cloning templates"));
    }

    fn for_the_container(&self, spec: &VmSpec, container: &Container, paths: &[String], needs: &mut Needs) {
        needs.add(ON_A_CONTAINER, paths, "containers");
        if spec.imported {
            return;
        }
        if spec.image.is_none() {
            let storage = format!("/storage/{}", self.site.iso_storage);
            needs.on("Datastore.Audit Datastore.AllocateTemplate", storage, "containers' templates");
        }
        if spec.runs_commands_at_first_boot() && self.site.ssh.is_none() {
            needs.add_optional("VM.Console", paths, "getting the agent into a container whose node has none");
        }
        if container.is_privileged && !self.version.starts_with(['7', '8']) {
            needs.on("Sys.Modify", "/".into(), "`privileged`");
        }
    }

    fn for_its_storages(&self, vm: &VmSpec, needs: &mut Needs) {
        let site = self.site;
        let path = |storage: Option<&String>| storage.map_or("/storage".into(), |name| format!("/storage/{name}"));
        for options in vm.disks.values().map(|disk| &disk.options).chain([&vm.boot_disk]) {
            let storage = options.storage.as_ref().or(site.storage.as_ref());
            if storage.is_some() || !vm.imported {
                needs.on("Datastore.Audit Datastore.AllocateSpace", path(storage), "disks");
            }
        }
        let has_seed_iso = !vm.imported && !vm.lacks_cloud_init && site.snippets.is_none();
        if has_seed_iso || vm.images().any(|image| image.volume.is_none()) {
            let privileges = "Datastore.Audit Datastore.AllocateTemplate Datastore.Allocate";
            needs.on(privileges, path(Some(&site.iso_storage)), "uploading and deleting ISOs and images");
        }
        for (storage, _) in vm.images().filter_map(|image| image.volume.as_ref()?.split_once(':')) {
            needs.on("Datastore.Audit", format!("/storage/{storage}"), "images that are already there");
        }
        if vm.images().any(|image| image.url.is_some()) {
            // The first is not known to the early releases of 8.
            match ["7.", "8.0", "8.1"].iter().any(|old| self.version.starts_with(old)) {
                false => needs.on("Sys.AccessNetwork", "/nodes".into(), "downloading images"),
                true => needs.on("Sys.Audit Sys.Modify", "/".into(), "downloading images"),
            }
        }
    }

    fn for_its_devices(&self, vm: &VmSpec, needs: &mut Needs) {
        for link in vm.nics.iter().map(|nic| &nic.link) {
            let own = self.networks.iter().find(|network| network.bridge == link.bridge);
            let bridge = format!("/sdn/zones/{}/{}", own.map_or("localnetwork", |network| &network.zone), link.bridge);
            let vlan = link.vlan.map(|vlan| format!("{bridge}/{vlan}"));
            needs.add("SDN.Use", &Vec::from_iter([bridge].into_iter().chain(vlan)), "NICs");
        }
        if vm.nics.is_empty() && !vm.imported && vm.container.is_none() {
            needs.on("SDN.Use", "/sdn/zones/localnetwork".into(), "the template's NICs");
        }
        vm.pci.keys().for_each(|name| needs.on("Mapping.Use", format!("/mapping/pci/{name}"), "`pci`"));
        vm.usb.iter().for_each(|name| needs.on("Mapping.Use", format!("/mapping/usb/{name}"), "`usb`"));
        for (key, value) in &vm.options {
            let kind = if key.starts_with("hostpci") { "pci" } else { "usb" };
            let mapping = Properties::parse(value).get("mapping").map(|name| format!("/mapping/{kind}/{name}"));
            if let Some(path) = mapping.filter(|_| key.starts_with("hostpci") || key.starts_with("usb")) {
                needs.on("Mapping.Use", path, "a mapping in `options`");
            }
        }
    }
}

fn for_the_cluster(vm: &VmSpec, needs: &mut Needs) {
    if let Some(pool) = &vm.pool {
        needs.on("Pool.Audit Pool.Allocate", format!("/pool/{pool}"), "`pool`");
    }
    if vm.ha.is_some() {
        needs.on("Sys.Audit Sys.Console", "/".into(), "`ha`");
    }
    for job in vm.backups.values() {
        needs.on("Sys.Audit Sys.Modify", "/".into(), "`backup`");
        needs.on("Datastore.Audit Datastore.Allocate", format!("/storage/{}", job.storage), "`backup`");
    }
}

/// For patching and rebooting nodes. `exceptions` are guests and pools that may not inherit what is held on `/vms`.
pub(super) fn for_nodes(is_cluster: bool, exceptions: BTreeSet<String>) -> BTreeSet<Need> {
    let mut needs = Needs::default();
    needs.on("Sys.Audit", "/".into(), "the cluster's quorum, before a node's reboot");
    needs.on("Sys.Audit", "/nodes".into(), "the nodes' memory and tasks");
    needs.on("Sys.Audit", "/access".into(), "telling whether any guest of a node is hidden");
    for path in exceptions.into_iter().chain(["/vms".into()]) {
        needs.on("VM.Audit VM.PowerMgmt", path.clone(), "every guest of a node that is rebooted");
        if is_cluster {
            needs.on("VM.Migrate", path, "every guest of a node that is rebooted");
        }
    }
    if is_cluster {
        needs.on("Datastore.Audit", "/storage".into(), "finding another node for a guest");
        needs.on("SDN.Audit", "/sdn/zones".into(), "finding another node for a guest");
    }
    needs.add_optional("Sys.Console", &["/".into()], "pausing HA for a guest of a node that is rebooted");
    needs.0
}

impl Proxmox {
    /// One finding for each privilege that is missing somewhere. The last that is required has the commands that grant
    /// them all, and so has the last of the others.
    pub(super) async fn missing_privileges(&self, needs: BTreeSet<Need>) -> Result<Vec<Finding>> {
        let everywhere = self.client.get("access/permissions").await?;
        let mut answers: BTreeMap<String, Value> = BTreeMap::new();
        let mut missing = Vec::new();
        for need in needs {
            let mut is_held = is_held_another_way(&need, &everywhere);
            for path in need.paths.iter().map(String::as_str) {
                if !answers.contains_key(path) {
                    let answer =
                        self.client.request(Method::GET, "access/permissions", &[("path", path.into())]).await?;
                    answers.insert(path.into(), answer[path].clone());
                }
                let propagates = number(&answers[path][need.privilege]);
                is_held |= propagates == Some(1) || (propagates.is_some() && !PARENTS.contains(&path));
            }
            if !is_held {
                missing.push(need);
            }
        }
        let (required, optional): (Vec<Need>, Vec<Need>) = missing.into_iter().partition(|need| need.is_required);
        let mut findings = Vec::new();
        for needs in [required, optional].iter().filter(|needs| !needs.is_empty()) {
            findings.extend(needs.chunk_by(|one, next| one.privilege == next.privilege).map(finding));
            if let Some(last) = findings.last_mut() {
                last.fix = Some(self.grants(needs, &answers, &everywhere["/"]));
            }
        }
        Ok(findings)
    }

    /// A role on a path replaces all that the login has there from above or from its groups, so it must repeat that.
    fn grants(&self, needs: &[Need], held: &BTreeMap<String, Value>, at_root: &Value) -> String {
        let names =
            |held: &Value| BTreeSet::from_iter(held.as_object().into_iter().flatten().map(|(it, _)| it.clone()));
        let mut roles: BTreeMap<&str, (&str, BTreeSet<String>)> = BTreeMap::new();
        for need in needs {
            let present = names(&held[&need.paths[0]]);
            let path = if !present.is_empty() && present == names(at_root) { "/" } else { &need.paths[0] };
            roles.entry(path).or_insert((need.privilege, present)).1.insert(need.privilege.into());
        }
        let grant = |(path, (first, privileges)): (&str, (&str, BTreeSet<String>))| {
            let role = format!("Fleetd.{first}{}", path.trim_end_matches('/').replace('/', "-"));
            self.client.login.grant(&role, &Vec::from_iter(privileges).join(" "), path)
        };
        Vec::from_iter(roles.into_iter().map(grant)).join("; ")
    }
}

/// For the needs of one privilege.
fn finding(needs: &[Need]) -> Finding {
    let paths: BTreeSet<&str> = needs.iter().map(|need| need.paths[0].as_str()).collect();
    let purposes: BTreeSet<&str> = needs.iter().map(|need| need.purpose).collect();
    let (paths, purposes) = (Vec::from_iter(paths).join(", "), Vec::from_iter(purposes).join(", and "));
    let detail = format!("{} is missing, which is for {purposes}; it is checked on {paths}", needs[0].privilege);
    let finding = if needs[0].is_required { Finding::failed } else { Finding::warning };
    Finding { fix: None, ..finding("privileges", detail, "") }
}

fn is_held_another_way(need: &Need, everywhere: &Value) -> bool {
    let holds = |path: &str, privilege: &str| !everywhere[path][privilege].is_null();
    match need.privilege {
        "Sys.AccessNetwork" => holds("/", "Sys.Audit") && holds("/", "Sys.Modify"),
        "SDN.Use" if need.paths[0].contains("/vmbr") => false,
        // A vnet's path has its zone, which a login that may only use it cannot look up.
        "SDN.Use" => everywhere.as_object().into_iter().flatten().any(|(path, _)| {
            let parts: Vec<&str> = path.split('/').collect();
            let is_its_zone = matches!(parts[..], ["", "sdn", "zones", zone, ..] if zone != "localnetwork")
                && parts.get(4).is_none_or(|vnet| need.paths[0].ends_with(&format!("/{vnet}")));
            is_its_zone && holds(path, "SDN.Use")
        }),
        _ => false,
    }
}
