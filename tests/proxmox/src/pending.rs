//! Which changes reach a running VM at once, and which wait for its next start.

use crate::http::Refusal;
use crate::properties::{is_among, is_cdrom, is_drive, is_nic, is_numbered, is_unused};
use crate::{Cluster, Vm, drives};

const NOT_HOT_PLUGGED: &str = "cores sockets cpu memory bios machine ostype agent scsihw vga efidisk0 tpmstate0";

/// `new` is `None` for a deletion.
fn must_wait(vm: &Vm, key: &str, new: Option<&String>) -> bool {
    let old = vm.config.get(key);
    let changes_medium = is_drive(key) && [old, new].iter().all(|drive| drive.is_some_and(|drive| is_cdrom(drive)));
    let is_cold = is_among(NOT_HOT_PLUGGED, key) || is_numbered(key, "ide") || is_numbered(key, "sata");
    vm.running && is_cold && old != new && !changes_medium
}

pub(crate) fn set(cluster: &mut Cluster, vmid: u32, key: &str, value: String) -> Result<(), Refusal> {
    let plugged = if is_nic(key) { cluster.check_bridge(&value) } else { Ok(()) };
    let vm = cluster.vm(vmid)?;
    let failure = plugged.err().filter(|_| vm.running);
    let waits = failure.is_some() || must_wait(vm, key, Some(&value));
    vm.pending_deletes.remove(key);
    let superseded = vm.pending.remove(key);
    let replaced = if waits { &mut vm.pending } else { &mut vm.config }.insert(key.into(), value);
    release(cluster, vmid, key, superseded, false)?;
    release(cluster, vmid, key, replaced, false)?;
    failure.map_or(Ok(()), |why| Err(Refusal::parameter(key, format!("hotplug problem - {why}"))))
}

pub(crate) fn delete(cluster: &mut Cluster, vmid: u32, key: &str, force: bool) -> Result<(), String> {
    revert(cluster, vmid, key)?;
    let vm = cluster.vm(vmid)?;
    if must_wait(vm, key, None) {
        vm.pending_deletes.insert(key.into(), force);
        return Ok(());
    }
    let removed = vm.config.remove(key);
    vm.edit_boot_order(|order| order.retain(|device| device != key));
    release(cluster, vmid, key, removed, force || is_unused(key))
}

pub(crate) fn revert(cluster: &mut Cluster, vmid: u32, key: &str) -> Result<(), String> {
    let vm = cluster.vm(vmid)?;
    vm.pending_deletes.remove(key);
    let dropped = vm.pending.remove(key);
    release(cluster, vmid, key, dropped, false)
}

/// For a VM that is off.
pub(crate) fn apply(cluster: &mut Cluster, vmid: u32) -> Result<(), String> {
    let vm = cluster.vm(vmid)?.clone();
    vm.pending_deletes.iter().try_for_each(|(key, force)| delete(cluster, vmid, key, *force))?;
    vm.pending.into_iter().try_for_each(|(key, value)| set(cluster, vmid, &key, value).map_err(Refusal::into_text))
}

fn release(cluster: &mut Cluster, vmid: u32, key: &str, old: Option<String>, erase: bool) -> Result<(), String> {
    old.filter(|_| is_drive(key) || is_unused(key))
        .map_or(Ok(()), |drive| drives::release(cluster, vmid, &drive, erase))
}
