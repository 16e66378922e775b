//! Which changes reach a running container at once, and which wait until it stops.

use super::mounts;
use crate::properties::{is_among, is_nic, is_numbered, is_unused, join, options, storage_of, volume_of};
use crate::volumes::owner;
use crate::{Cluster, Values, Version, Vm};

const ALWAYS_LIVE: &str = "cores cpulimit cpuunits description hookscript hostname lock memory onboot protection startup \
    swap tags";

/// For a container that is off. A change that cannot be applied stays pending.
pub(crate) fn apply_pending(cluster: &mut Cluster, vmid: u32) -> Result<(), String> {
    let mut container = cluster.vm(vmid)?.clone();
    cluster.keeping_volumes(|cluster| {
        apply(cluster, vmid, &mut container, |_| true);
        cluster.vm(vmid).map(|stored| *stored = container)
    })
}

/// Returns the errors by key.
pub(super) fn apply(cluster: &mut Cluster, vmid: u32, container: &mut Vm, is_due: impl Fn(&str) -> bool) -> Values {
    container.pending.retain(|key, value| container.config.get(key) != Some(value));
    container.pending_deletes.retain(|key, _| container.config.contains_key(key));
    let mut errors = Values::new();
    for key in container.pending_deletes.clone().into_keys().filter(|key| is_due(key)) {
        if !container.running || can_delete_live(&key) {
            errors.extend(delete(cluster, vmid, container, &key).err().map(|why| (key, why)));
        }
    }
    for (key, value) in container.pending.clone().into_iter().filter(|(key, _)| is_due(key)) {
        if !container.running || can_set_live(cluster.version, container, &key) {
            errors.extend(set(cluster, vmid, container, &key, value).err().map(|why| (key, why)));
        }
    }
    // A volume that is only about to be attached does not count here, unlike a VM's.
    let attached: Vec<String> = container.drives().map(|(_, mount)| volume_of(mount).into()).collect();
    container.config.retain(|key, value| !is_unused(key) || !attached.contains(value));
    // An empty value cannot be read back from the file.
    container.config.retain(|_, value| !value.is_empty());
    for (key, why) in &mut errors {
        *why = match container.running {
            true => format!("unable to hotplug {key}: {why}"),
            false => format!("unable to apply pending change {key} : {why}"),
        };
    }
    errors
}

/// Only the first ten NICs can be unplugged.
fn can_delete_live(key: &str) -> bool {
    is_among(ALWAYS_LIVE, key) || is_unused(key) || (is_nic(key) && key.len() == "net0".len())
}

fn can_set_live(version: Version, container: &Vm, key: &str) -> bool {
    let can_be_added = is_numbered(key, "mp") || (is_numbered(key, "dev") && version == Version::Pve9);
    is_among(ALWAYS_LIVE, key) || is_nic(key) || (can_be_added && !container.config.contains_key(key))
}

/// An `unusedN` whose volume is in use, even by a snapshot, goes without its volume and without an error.
fn delete(cluster: &mut Cluster, vmid: u32, container: &mut Vm, key: &str) -> Result<(), String> {
    let old = container.config.remove(key).unwrap_or_default();
    container.pending_deletes.remove(key);
    if is_unused(key) && owner(&old) == Some(vmid) {
        let is_awaited = container.pending.values().any(|mount| volume_of(mount) == old);
        if !is_awaited && !container.uses_elsewhere(key, &old) {
            cluster.free(&container.node, &old);
        }
    }
    detach(container, key, &old)
}

/// `rootfs` is stored as it was sent: nothing is allocated or looked up, and the volume that it had is orphaned.
fn set(cluster: &mut Cluster, vmid: u32, container: &mut Vm, key: &str, mut value: String) -> Result<(), String> {
    if is_numbered(key, "mp") {
        value = mounts::realize(cluster, &container.node, vmid, &value)?;
    }
    if is_nic(key) {
        value = rewrite_nic(cluster, &value);
        if container.running {
            cluster.check_nic(key, &value)?;
            let identity = |nic: &str| ["name", "hwaddr"].map(|name| options(nic).remove(name));
            let is_another = container.config.get(key).is_some_and(|old| identity(old) != identity(&value));
            cluster.replugged_nics.extend(is_another.then(|| (vmid, key.into())));
        }
    }
    container.pending.remove(key);
    let old = container.config.insert(key.into(), value);
    detach(container, key, &old.unwrap_or_default())
}

fn detach(container: &mut Vm, key: &str, old: &str) -> Result<(), String> {
    if is_numbered(key, "mp") && storage_of(old).is_some() { container.add_unused(volume_of(old)) } else { Ok(()) }
}

/// A NIC that is written without its MAC gets a new one.
fn rewrite_nic(cluster: &mut Cluster, nic: &str) -> String {
    let mut options = options(nic);
    options.entry("hwaddr".into()).or_insert_with(|| cluster.new_mac());
    options.insert("type".into(), "veth".into());
    let name = options.remove("name").unwrap_or_default();
    join(&format!("name={name}"), &options)
}
