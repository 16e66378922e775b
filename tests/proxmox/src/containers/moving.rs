//! Moving a container's volume to another storage, or to another container.

use serde_json::Value;

use super::settings::Update;
use super::{check_digest, mounts};
use crate::http::Refusal;
use crate::properties::{is_unused, storage_of, volume_of};
use crate::routes::Target;
use crate::{Cluster, Shared, Vm, tasks, values};

pub(super) fn move_volume(target: &Target<'_>) -> Result<Value, Refusal> {
    let container = target.require(&["VM.Config.Disk"])?;
    match (target.request.get("storage"), target.request.get("target-vmid")) {
        (Some(storage), None) => to_storage(target, &container, storage),
        (None, Some(_)) => to_container(target),
        (Some(_), Some(_)) => Err(Refusal::new(500, "either set storage or target-vmid, but not both")),
        (None, None) => {
            Err(Refusal::parameter("storage", "both 'storage' and 'target-vmid' missing, either needs to be set"))
        }
    }
}

fn is_in_snapshot(container: &Vm, volume: &str) -> bool {
    container.snapshots.iter().any(|snapshot| snapshot.disks.contains_key(volume))
}

/// Returns a new volume of `vmid`'s that has the content of `volume`, and its size.
fn copy(cluster: &mut Cluster, node: &str, volume: &str, storage: &str, vmid: u32) -> Result<(String, u64), String> {
    let bytes = cluster.activate(node, volume)?;
    let new = mounts::allocate(cluster, node, storage, vmid, bytes)?;
    cluster.set_content(&new, cluster.content(volume));
    Ok((new, bytes))
}

/// The lock is set before the answer.
fn to_storage(target: &Target<'_>, container: &Vm, storage: &str) -> Result<Value, Refusal> {
    let Target { shared, request, vmid, .. } = *target;
    let (slot, deletes) = (request.required("volume")?.to_owned(), request.is("delete"));
    shared.cluster().require_space(storage)?;
    shared.cluster().check_unlocked(vmid)?;
    if container.running {
        return Err(Refusal::new(500, "cannot move volumes of a running container"));
    }
    if is_unused(&slot) {
        return Err(
            format!("cannot move volume '{slot}', only configured volumes can be moved to another storage").into()
        );
    }
    let mount = container.config.get(&slot).ok_or("format error\nvolume: property is missing".to_owned())?.clone();
    if deletes && is_in_snapshot(container, volume_of(&mount)) {
        return Err(Refusal::new(500, "you can't move a volume with snapshots and delete the source"));
    }
    check_digest(container, request.get("digest"))?;
    if !matches!(request.effect, Some(crate::Effect::FailTask(_))) {
        shared.lock_config(vmid, "disk")?;
    }
    let (node, storage) = (container.node.clone(), storage.to_owned());
    Ok(target.task("move_volume", move |shared| {
        shared.take_time("move_volume");
        let queued = shared.queue_for_storages(&node, vmid, [storage.as_str()].into());
        shared.cluster().keeping_volumes(|cluster| {
            cluster.vm(vmid)?.config.remove("lock");
            queued?;
            let old = volume_of(&mount);
            storage_of(old).ok_or_else(|| format!("unable to parse volume ID '{old}'"))?;
            let (new, _) = copy(cluster, &node, old, &storage, vmid)?;
            cluster.vm(vmid)?.config.insert(slot, mounts::rewrite(&mount, &new, None));
            if !deletes {
                return cluster.vm(vmid)?.add_unused(old);
            }
            cluster.free(&node, old);
            Ok(())
        })
    }))
}

/// One end of a move between containers.
struct End {
    vmid: u32,
    slot: String,
    digest: Option<String>,
}

struct Reassignment {
    from: End,
    to: End,
}

fn to_container(target: &Target<'_>) -> Result<Value, Refusal> {
    let Target { shared, request, node, vmid, .. } = *target;
    let (text, slot) = (|name| request.get(name).map(String::from), request.required("volume")?);
    let from = End { vmid, slot: slot.into(), digest: text("digest") };
    let slot = request.get("target-volume").unwrap_or(slot).into();
    let to = End { vmid: request.number("target-vmid")?, slot, digest: text("target-digest") };
    let subject = format!("{vmid}-{}>{}-{}", from.slot, to.vmid, to.slot);

    let mut cluster = shared.cluster();
    cluster.require(&format!("/vms/{}", to.vmid), "VM.Config.Disk")?;
    let reassignment = Reassignment { from, to };
    let mount = reassignment.check(&mut cluster)?;
    cluster.require_space(storage_of(&mount).unwrap_or_default())?;
    drop(cluster);
    Ok(tasks::spawn(shared, request, (node, "move_volume", &subject), move |shared| {
        shared.with_file_lock(vmid, || match reassignment.to.vmid {
            same if same == vmid => reassignment.carry_out(shared),
            other => shared.with_file_lock(other, || reassignment.carry_out(shared)),
        })
    }))
}

impl End {
    fn load(&self, cluster: &mut Cluster) -> Result<Vm, String> {
        let vmid = self.vmid;
        let container = cluster.containers.get(&vmid).ok_or_else(|| format!("could not find CT {vmid}"))?.clone();
        cluster.check_unlocked(vmid)?;
        check_digest(&container, self.digest.as_deref()).map_err(|why| format!("Container {vmid}: {why}"))?;
        Ok(container)
    }
}

impl Reassignment {
    /// Returns the mount that is to move.
    fn check(&self, cluster: &mut Cluster) -> Result<String, String> {
        let Self { from, to } = self;
        if from.slot == "rootfs" || to.slot == "rootfs" {
            return Err("Cannot move to/from 'rootfs'".into());
        }
        if is_unused(&from.slot) && !is_unused(&to.slot) {
            return Err("Moving an unused volume to a used one is not possible".into());
        }
        let (source, target) = (from.load(cluster)?, to.load(cluster)?);
        let Some(mount) = source.config.get(&from.slot) else {
            return Err(format!("volume '{}' for container '{}' does not exist", from.slot, from.vmid));
        };
        let problem = if source.node != target.node {
            format!("Both containers need to be on the same node ({} != {})", source.node, target.node)
        } else if source.is("template") || target.is("template") {
            "Can't move volumes from or to template CT".into()
        } else if target.config.contains_key(&to.slot) {
            format!("Target volume key '{}' is already in use for container '{}'", to.slot, to.vmid)
        } else if is_in_snapshot(&source, volume_of(mount)) {
            "Cannot move volume used by a snapshot to another container".into()
        } else if storage_of(mount).is_none() {
            "Storage does not support moving of this disk to another container".into()
        } else if source.running && !is_unused(&from.slot) {
            "Cannot move in-use volume while the source CT is running - detach or shutdown first".into()
        } else {
            return Ok(mount.clone());
        };
        Err(problem)
    }

    /// The volume is renamed and leaves its container before the other can refuse it, as a protected one does.
    fn carry_out(&self, shared: &Shared) -> Result<(), String> {
        let Self { from, to } = self;
        shared.take_time("move_volume");
        shared.cluster().keeping_volumes(|cluster| {
            let (mount, node) = (self.check(cluster)?, cluster.vm(from.vmid)?.node.clone());
            let old = volume_of(&mount);
            let (new, bytes) = copy(cluster, &node, old, storage_of(old).unwrap_or_default(), to.vmid)?;
            cluster.free(&node, old);
            cluster.vm(from.vmid)?.config.remove(&from.slot);
            if is_unused(&to.slot) {
                cluster.vm(to.vmid)?.config.insert(to.slot.clone(), new);
                return Ok(());
            }
            let values = values(&[(&to.slot, &mounts::rewrite(&mount, &new, Some(bytes)))]);
            Update { vmid: to.vmid, values, ..Update::default() }.store(cluster).map_err(Refusal::into_text)
        })?;
        shared.update_container(to.vmid)
    }
}
