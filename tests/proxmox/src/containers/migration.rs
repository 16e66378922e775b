//! Moving a container to another node. One that runs is shut down, and started again there.

use serde_json::Value;

use super::mounts::type_of;
use crate::http::Refusal;
use crate::migration::Migration;
use crate::properties::{is_mount, is_on, is_unused, items, property, storage_of};
use crate::routes::Target;
use crate::{Cluster, Plugin, Shared, ha, power};

pub(super) fn migrate(target: &Target<'_>) -> Result<Value, Refusal> {
    let (container, request, vmid) = (target.require(&["VM.Migrate"])?, target.request, target.vmid);
    let storages = request.get("target-storage").filter(|map| *map != "1").unwrap_or_default().into();
    let migration = Migration { vmid, target: request.required("target")?.into(), with_local_disks: true, storages };
    if migration.target == container.node {
        return Err(Refusal::parameter("target", "target is local node."));
    }
    target.shared.cluster().check_node(&migration.target)?;
    if container.running && !request.is("online") && !request.is("restart") {
        return Err(Refusal::new(500, "can't migrate running container without --online or --restart"));
    }
    check_target_storages(&target.shared.cluster(), &migration)?;
    if target.shared.cluster().ha.manages(vmid) {
        return Ok(ha::file(target, "hamigrate", ha::Command::Migrate(migration.target)));
    }
    let (is_live, seconds) = (container.running && request.is("online"), request.number("timeout").unwrap_or(180));
    Ok(target.task("vzmigrate", move |shared| {
        if is_live {
            return Err(aborted("lxc live migration is currently not implemented".into()));
        }
        relocate(shared, &migration, seconds, false)
    }))
}

fn check_target_storages(cluster: &Cluster, migration: &Migration) -> Result<(), Refusal> {
    for storage in items(&migration.storages).filter_map(|pair| pair.rsplit(':').next()) {
        cluster.require(&format!("/vms/{}", migration.vmid), "VM.Config.Disk")?;
        cluster.require_space(storage)?;
        if !cluster.storage_on(&migration.target, storage)?.holds("rootdir") {
            return Err(format!("storage '{storage}' does not support CT rootdirs").into());
        }
    }
    Ok(())
}

/// The cause is only in the task's log.
fn aborted(why: String) -> String {
    format!("ERROR: {why}\nmigration aborted")
}

/// The container has `seconds` to shut down. Snapshots that cannot move are found only after that.
pub(crate) fn relocate(shared: &Shared, migration: &Migration, seconds: u32, forces: bool) -> Result<(), String> {
    let vmid = migration.vmid;
    check_mounts(&mut shared.cluster(), migration).map_err(aborted)?;
    let was_running = shared.cluster().vm(vmid)?.running;
    shared.with_file_lock(vmid, || power::shut_down(shared, vmid, seconds, forces)).map_err(aborted)?;
    shared.lock_config(vmid, "migrate").map_err(aborted)?;
    shared.take_time("vzmigrate");
    let outcome = shared.cluster().keeping_volumes(|cluster| {
        cluster.vm(vmid)?.config.remove("lock");
        check_snapshots(cluster, vmid)?;
        migration.transfer(cluster)
    });
    if was_running {
        shared.with_file_lock(vmid, || power::power_on(shared, vmid))?;
    }
    outcome.map_err(aborted)
}

/// Devices that are passed through are no obstacle.
fn check_mounts(cluster: &mut Cluster, migration: &Migration) -> Result<(), String> {
    cluster.check_unlocked(migration.vmid)?;
    let container = cluster.vm(migration.vmid)?.clone();
    for (key, mount) in container.config.iter().filter(|(key, _)| is_mount(key) || is_unused(key)) {
        let Some(source) = storage_of(mount) else {
            if property(mount, "shared").is_some_and(is_on) {
                continue;
            }
            return Err(format!("cannot migrate local {} mount point '{key}'", type_of(mount)));
        };
        let storage = if cluster.is_shared(source) { source } else { migration.storage_for(source) };
        if !cluster.storage_on(&migration.target, storage)?.holds("rootdir") {
            return Err(format!("content type 'rootdir' is not available on storage '{storage}'"));
        }
    }
    if cluster.nodes.get(&migration.target) != Some(&true) {
        return Err("Can't connect to destination address using public key".into());
    }
    Ok(())
}

fn check_snapshots(cluster: &mut Cluster, vmid: u32) -> Result<(), String> {
    for volume in cluster.vm(vmid)?.snapshots.clone().iter().flat_map(|snapshot| snapshot.disks.keys()) {
        let storage = cluster.storage(storage_of(volume).unwrap_or_default())?;
        if !storage.shared && storage.plugin() != Plugin::Zfs {
            return Err(format!("can't migrate local volume '{volume}': non-migratable snapshot exists"));
        }
    }
    Ok(())
}
