//! Which changes reach a running VM at once, and which wait for its next start.

use std::collections::{BTreeMap, BTreeSet};

use crate::http::Refusal;
use crate::properties::{
    is_among, is_cdrom, is_cloud_init, is_cloud_init_key, is_drive, is_nic, is_numbered, property, volume_of,
};
use crate::{Cluster, Vm, drives};

const ALWAYS_LIVE: &str = "cpulimit cpuunits description migrate_downtime migrate_speed name onboot protection shares \
    startup tags vmstatestorage";
/// A change to one of these flags keeps the drive's whole line pending. Limits and `backup` change at once.
const COLD_FLAGS: [&str; 9] = ["aio", "cache", "discard", "iothread", "product", "queues", "ro", "ssd", "vendor"];

/// Whether a change was made.
enum Outcome {
    Applied,
    Waits,
}

/// A VM that is off gets all that is pending. A running one gets what it can of the `touched` keys.
pub(crate) fn apply(cluster: &mut Cluster, vmid: u32, touched: &BTreeSet<String>) -> Result<(), Refusal> {
    let vm = cluster.vm(vmid)?;
    vm.pending.retain(|key, value| vm.config.get(key) != Some(value));
    vm.pending_deletes.retain(|key, _| vm.config.contains_key(key));
    let (is_running, deletions, values) = (vm.running, vm.pending_deletes.clone(), vm.pending.clone());
    let is_due = |key: &String| !is_running || touched.contains(key);

    let mut errors = BTreeMap::new();
    for (key, erases) in deletions.into_iter().filter(|(key, _)| is_due(key)) {
        let outcome = delete(cluster, vmid, &key, erases);
        errors.extend(outcome.err().map(|why| (key, why)));
    }
    for (key, value) in values.into_iter().filter(|(key, _)| is_due(key)) {
        let outcome = set(cluster, vmid, &key, value);
        errors.extend(outcome.err().map(|why| (key, why)));
    }
    cluster.vm(vmid)?.drop_attached_unused();
    for (key, why) in &mut errors {
        *why = match is_running {
            true => format!("hotplug problem - {why}"),
            false => format!("unable to apply pending change {key} : {why}"),
        };
    }
    if errors.is_empty() { Ok(()) } else { Err(Refusal::parameters(errors)) }
}

/// `ipconfigN` stays when its NIC goes.
fn delete(cluster: &mut Cluster, vmid: u32, key: &str, erases: bool) -> Result<(), String> {
    let vm = cluster.vm(vmid)?;
    if vm.running {
        if !can_change_live(vm, key, None) {
            return Ok(());
        }
        check_unplugging(vm, key)?;
    }
    if let Some(drive) = vm.config.get(key).filter(|_| is_drive(key)).cloned() {
        match erases {
            true => drives::erase(cluster, vmid, key, &drive).map_err(Refusal::into_text)?,
            false => drives::detach(cluster, vmid, &drive)?,
        }
    }
    let vm = cluster.vm(vmid)?;
    vm.config.remove(key);
    vm.pending_deletes.remove(key);
    Ok(())
}

fn set(cluster: &mut Cluster, vmid: u32, key: &str, value: String) -> Result<(), String> {
    let vm = cluster.vm(vmid)?.clone();
    let outcome = match vm.config.get(key) {
        Some(old) if !vm.running && is_drive(key) => drives::detach(cluster, vmid, old).map(|()| Outcome::Applied)?,
        _ if !vm.running => Outcome::Applied,
        Some(old) if is_drive(key) => change_drive(cluster, vmid, key, (old, &value))?,
        _ if is_nic(key) => plug_nic(cluster, vmid, key, &value)?,
        _ if can_change_live(&vm, key, Some(&value)) => {
            cluster.check_mapping(&vm.node, key, &value).map(|()| Outcome::Applied)?
        }
        _ => Outcome::Waits,
    };
    if let Outcome::Applied = outcome {
        let vm = cluster.vm(vmid)?;
        vm.pending.remove(key);
        vm.config.insert(key.into(), value);
    }
    Ok(())
}

fn hot_plugs(vm: &Vm, feature: &str) -> bool {
    let features = vm.config.get("hotplug").filter(|features| *features != "1");
    is_among(features.map_or("network,disk,usb", String::as_str), feature)
}

/// `new` is `None` for a deletion.
fn can_change_live(vm: &Vm, key: &str, new: Option<&String>) -> bool {
    let has_balloon = |value: Option<&String>| value.is_none_or(|value| value != "0");
    match key {
        _ if is_among(ALWAYS_LIVE, key) || is_cloud_init_key(key) => true,
        _ if is_nic(key) => hot_plugs(vm, "network"),
        _ if is_numbered(key, "scsi") || is_numbered(key, "virtio") => hot_plugs(vm, "disk"),
        _ if is_numbered(key, "usb") => {
            hot_plugs(vm, "usb") && vm.config.get("ostype").is_some_and(|os| is_among("l26 win8 win10 win11", os))
        }
        "tablet" => hot_plugs(vm, "usb"),
        "memory" => hot_plugs(vm, "memory"),
        "vcpus" => hot_plugs(vm, "cpu"),
        "balloon" => has_balloon(vm.config.get(key)) == has_balloon(new),
        _ => false,
    }
}

/// Any drive in the current boot order counts as a boot disk, a CD-ROM too.
fn check_unplugging(vm: &Vm, key: &str) -> Result<(), String> {
    if is_drive(key) && vm.boot_order().iter().any(|device| device == key) {
        return Err(format!("can't unplug bootdisk '{key}'"));
    }
    if is_numbered(key, "ide") || is_numbered(key, "sata") {
        return Err(format!("can't unplug device '{key}'"));
    }
    Ok(())
}

fn change_drive(cluster: &mut Cluster, vmid: u32, key: &str, (old, new): (&str, &str)) -> Result<Outcome, String> {
    if key == "efidisk0" || key == "tpmstate0" {
        return Ok(Outcome::Waits);
    }
    if is_cdrom(old) != is_cdrom(new) {
        return Err("unable to change media type".into());
    }
    if is_cdrom(old) {
        // A cloud-init drive that gives way to an ISO is left on its storage.
        if is_cloud_init(old) && volume_of(new) == "none" {
            drives::detach(cluster, vmid, old)?;
        }
        return Ok(Outcome::Applied);
    }
    if volume_of(old) == volume_of(new) {
        let is_cold = COLD_FLAGS.iter().any(|flag| property(old, flag) != property(new, flag));
        return Ok(if is_cold { Outcome::Waits } else { Outcome::Applied });
    }
    let vm = cluster.vm(vmid)?;
    if !hot_plugs(vm, "disk") {
        return Ok(Outcome::Waits);
    }
    check_unplugging(vm, key)?;
    drives::detach(cluster, vmid, old).map(|()| Outcome::Applied)
}

/// Another model, MAC, MTU or number of queues makes it another device. All else changes in place.
fn plug_nic(cluster: &mut Cluster, vmid: u32, key: &str, new: &str) -> Result<Outcome, String> {
    let vm = cluster.vm(vmid)?;
    let is_same_device = |old: &String| {
        old.split(',').next() == new.split(',').next()
            && ["mtu", "queues"].iter().all(|name| property(old, name) == property(new, name))
    };
    let stays_plugged = vm.config.get(key).map(is_same_device);
    if stays_plugged != Some(true) && !hot_plugs(vm, "network") {
        return Ok(Outcome::Waits);
    }
    if stays_plugged == Some(false) {
        cluster.replugged_nics.push((vmid, key.into()));
    }
    cluster.check_nic(key, new).map(|()| Outcome::Applied)
}
