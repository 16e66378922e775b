//! What a starting VM is handed.

use std::fmt::Write;
use std::net::Ipv4Addr;

use crate::cluster::sha1;
use crate::properties::{is_cloud_init, is_iso, memory_mib, property, size_of, volume_of};
use crate::{Boot, Cluster, Vm, iso};

pub struct Seed {
    pub user_data: String,
    pub meta_data: String,
    pub network_config: String,
}

/// Every ISO and every snippet must be on the VM's node.
pub(crate) fn boot(cluster: &Cluster, vmid: u32, vm: &Vm) -> Result<Boot, String> {
    let nic = vm.nics().next().map_or("", |(_, nic)| nic);
    let mac = nic.split([',', '=']).nth(1).unwrap_or_default().to_lowercase();
    let isos =
        vm.drives().filter(|(_, drive)| is_iso(drive)).map(|(_, drive)| cluster.file(&vm.node, volume_of(drive)));
    let from_iso =
        isos.collect::<Result<Vec<_>, _>>()?.into_iter().find_map(|image| Some((iso::seed(image)?, image.to_vec())));
    let (seed, seed_iso) = match has_drive(vm) {
        true => (Some(seed(cluster, vm, &mac)?), None),
        false => from_iso.unzip(),
    };
    Ok(Boot {
        vmid,
        memory_mib: memory_mib(vm.config.get("memory")),
        disk_bytes: cluster.system_drive(vm).and_then(|drive| size_of(drive)).unwrap_or(0),
        bridge: property(nic, "bridge").unwrap_or_default().into(),
        seed_iso,
        seed,
        mac,
    })
}

fn has_drive(vm: &Vm) -> bool {
    vm.drives().any(|(_, drive)| is_cloud_init(drive))
}

pub(crate) fn check_snippets(cluster: &Cluster, vm: &Vm) -> Result<(), String> {
    if has_drive(vm) { seed(cluster, vm, "").map(drop) } else { Ok(()) }
}

/// Each snippet replaces the generated file, and is read at every start.
fn seed(cluster: &Cluster, vm: &Vm, mac: &str) -> Result<Seed, String> {
    let snippet = |part: &str| {
        let Some(volume) = vm.config.get("cicustom").and_then(|cicustom| property(cicustom, part)) else {
            return Ok(None);
        };
        let missing = || format!("volume '{volume}' does not exist");
        let (storage, name) =
            volume.split_once(":snippets/").filter(|(_, name)| !name.contains('/')).ok_or_else(missing)?;
        let holds_snippets = cluster.storage_on(&vm.node, storage)?.holds("snippets");
        let folder = cluster.snippet_folder(&vm.node, storage).filter(|_| holds_snippets);
        std::fs::read_to_string(folder.ok_or_else(missing)?.join(name)).map(Some).map_err(|_| missing())
    };
    snippet("vendor")?;
    let name = vm.config.get("name").map_or("", String::as_str);
    let user_data =
        snippet("user")?.unwrap_or_else(|| format!("#cloud-config\nhostname: {name}\npackage_upgrade: true\n"));
    let network_config = snippet("network")?.unwrap_or_else(|| network_config(vm, mac));
    let meta_data =
        snippet("meta")?.unwrap_or_else(|| format!("instance-id: {}\n", sha1(&format!("{user_data}{network_config}"))));
    Ok(Seed { user_data, meta_data, network_config })
}

/// A NIC with no `ipconfig` is not configured at all.
fn network_config(vm: &Vm, mac: &str) -> String {
    let mut text = String::from("version: 1\nconfig:\n");
    if let Some(ipconfig) = vm.config.get("ipconfig0") {
        let _ = write!(text, "  - type: physical\n    name: eth0\n    mac_address: '{mac}'\n    subnets:\n");
        let _ = match property(ipconfig, "ip").and_then(|ip| ip.split_once('/')) {
            None => writeln!(text, "    - type: dhcp4"),
            Some((address, prefix)) => {
                let netmask = Ipv4Addr::from(u32::MAX.checked_shl(32 - prefix.parse().unwrap_or(32)).unwrap_or(0));
                let gateway =
                    property(ipconfig, "gw").map(|gateway| format!("      gateway: '{gateway}'\n")).unwrap_or_default();
                write!(text, "    - type: static\n      address: '{address}'\n      netmask: '{netmask}'\n{gateway}")
            }
        };
    }
    if let Some(servers) = vm.config.get("nameserver") {
        let search = vm.config.get("searchdomain").map_or("", String::as_str);
        let _ = write!(
            text,
            "  - type: nameserver\n    address: [{}]\n    search: [{search}]\n",
            servers.replace(' ', ", ")
        );
    }
    text
}
