//! Who may write which key of a VM's configuration.

use std::collections::BTreeSet;

use crate::Cluster;
use crate::http::Refusal;
use crate::permissions::Subject;
use crate::properties::{
    is_among, is_cdrom, is_cloud_init, is_cloud_init_key, is_drive, is_nic, is_numbered, is_unused, items, storage_of,
};
use crate::volumes::owner;

const CPU: &str = "cores sockets cpu cpulimit cpuunits numa smp vcpus";
const HARDWARE: &str = "acpi audio0 hotplug kvm machine rng0 scsihw smbios1 tablet vga watchdog";
const GENERAL: &str = "agent autostart bios description keyboard localtime migrate_downtime migrate_speed name onboot \
    ostype protection reboot startdate startup tdf template";

/// What is checked before any task starts. Drives, devices and tags are checked by their values, later.
pub(crate) fn check_key(cluster: &Cluster, subject: Subject<'_>, key: &str) -> Result<(), Refusal> {
    let is_device = ["serial", "usb", "hostpci", "virtiofs"].iter().any(|kind| is_numbered(key, kind));
    let any_of: &[&str] = match key {
        _ if is_drive(key) || is_unused(key) || is_device || key == "tags" => return Ok(()),
        _ if is_among(CPU, key) || is_numbered(key, "numa") => &["VM.Config.CPU"],
        _ if is_among("memory balloon shares allow-ksm", key) => &["VM.Config.Memory"],
        _ if is_among(HARDWARE, key) => &["VM.Config.HWType"],
        _ if is_among(GENERAL, key) => &["VM.Config.Options"],
        _ if is_among("boot bootdisk vmstatestorage", key) => &["VM.Config.Disk"],
        _ if is_nic(key) => &["VM.Config.Network"],
        _ if is_cloud_init_key(key) => &["VM.Config.Cloudinit", "VM.Config.Network"],
        "freeze" => &["VM.PowerMgmt"],
        _ => return Err(format!("only root can set '{key}' config").into()),
    };
    subject.require_any(cluster, any_of)?;
    if key == "startup" { cluster.require("/", "Sys.Modify") } else { Ok(()) }
}

/// For the old value of a slot as well as the new one.
pub(crate) fn check_drive(cluster: &Cluster, vmid: u32, drive: &str) -> Result<(), Refusal> {
    let subject = Subject::existing(vmid);
    if is_cloud_init(drive) {
        subject.require(cluster, "VM.Config.Cloudinit")?;
    }
    subject.require(cluster, if is_cdrom(drive) { "VM.Config.CDROM" } else { "VM.Config.Disk" })
}

/// For naming a volume that exists already.
pub(crate) fn check_volume(cluster: &Cluster, vmid: u32, volume: &str) -> Result<(), Refusal> {
    let Some(storage) = storage_of(volume) else {
        return Err(Refusal::new(500, "Only root can pass arbitrary filesystem paths."));
    };
    cluster.storage(storage)?;
    let path = format!("/storage/{storage}");
    if cluster.may(&path, "Datastore.Allocate") {
        return Ok(());
    }
    match owner(volume) {
        None => cluster.require_any(&path, &["Datastore.AllocateSpace", "Datastore.Audit"]),
        Some(own) if own == vmid => Ok(()),
        Some(other) => {
            cluster.require(&path, "Datastore.Audit")?;
            Subject::existing(other).require(cluster, "VM.Config.Disk")
        }
    }
}

/// A tag that is removed is checked just as one that is added.
pub(crate) fn check_tags(cluster: &Cluster, vmid: u32, old: &str, new: &str) -> Result<(), Refusal> {
    Subject::existing(vmid).require(cluster, "VM.Config.Options")?;
    if cluster.may("/", "Sys.Modify") {
        return Ok(());
    }
    let is_restricted = |tag: &str| {
        cluster.registered_tags.contains(tag) || cluster.allowed_tags.as_ref().is_some_and(|tags| !tags.contains(tag))
    };
    let [old, new] = [old, new].map(|tags| items(tags).collect::<BTreeSet<_>>());
    match old.symmetric_difference(&new).find(|tag| is_restricted(tag)) {
        Some(tag) => Err(Refusal::forbidden(format!("/, Sys.Modify for modifying tag '{tag}'"))),
        None => Ok(()),
    }
}
