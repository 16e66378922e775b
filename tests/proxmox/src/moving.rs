//! Moving a disk to another storage, or into another format.

use serde_json::Value;

use crate::Cluster;
use crate::http::Refusal;
use crate::properties::{is_cdrom, is_cloud_init, join, options, storage_of, volume_of};
use crate::routes::Target;
use crate::volumes::{NewVolume, format_of};

struct Move {
    vmid: u32,
    slot: String,
    storage: String,
    format: Option<String>,
    digest: Option<String>,
    deletes_source: bool,
}

/// The task sets no `lock` in the configuration. It holds the file lock, so other writes time out meanwhile.
pub(crate) fn move_disk(target: &Target<'_>) -> Result<Value, Refusal> {
    target.require(&["VM.Config.Disk"])?;
    let request = target.request;
    if request.get("target-vmid").is_some() {
        return Err(Refusal::new(501, "the stand-in does not give a disk to another VM"));
    }
    let missing = || Refusal::parameter("storage", "both 'storage' and 'target-vmid' missing, either needs to be set");
    let order = Move {
        vmid: target.vmid,
        slot: request.required("disk")?.into(),
        storage: request.get("storage").ok_or_else(missing)?.into(),
        format: request.get("format").map(String::from),
        digest: request.get("digest").map(String::from),
        deletes_source: request.is("delete"),
    };
    target.shared.cluster().require_space(&order.storage)?;
    order.check(&mut target.shared.cluster())?;

    let node = target.node.to_owned();
    Ok(target.locked_task("qmmove", move |shared| {
        let drive = order.check(&mut shared.cluster()).map_err(Refusal::into_text)?;
        let bytes = shared.cluster().activate(&node, volume_of(&drive))?;
        shared
            .queue_for_storages(&node, order.vmid, [order.storage.as_str()].into())
            .and_then(|()| shared.cluster().keeping_volumes(|cluster| order.copy(cluster, &node, &drive, bytes)))
            .map_err(|why| format!("storage migration failed: {why}"))
    }))
}

impl Move {
    /// Returns the drive.
    fn check(&self, cluster: &mut Cluster) -> Result<String, Refusal> {
        let vm = cluster.vm(self.vmid)?.clone();
        vm.check_lock()?;
        vm.check_digest(self.digest.as_deref())
            .map_err(|_| "detected modified configuration - file changed by other user? Try again.".to_owned())?;
        let drive = vm.config.get(&self.slot).ok_or_else(|| format!("disk '{}' does not exist", self.slot))?;
        if is_cdrom(drive) && !is_cloud_init(drive) {
            return Err(Refusal::new(500, "you can't move a cdrom"));
        }
        let keeps_format = self.format.as_ref().is_none_or(|format| format == format_of(volume_of(drive)));
        if storage_of(drive) == Some(&self.storage) && keeps_format {
            return Err(Refusal::new(500, "you can't move to the same storage with same format"));
        }
        cluster.storage_on(&vm.node, &self.storage)?;
        cluster.check_holds_images(&self.storage)?;
        if self.deletes_source && vm.uses_elsewhere(&self.slot, volume_of(drive)) {
            return Err(Refusal::new(500, "you can't move a disk with snapshots and delete the source"));
        }
        Ok(drive.clone())
    }

    /// Snapshots stay with the old volume, and so does a pending change to the drive.
    fn copy(&self, cluster: &mut Cluster, node: &str, drive: &str, bytes: u64) -> Result<(), String> {
        let (vmid, old) = (self.vmid, volume_of(drive));
        if self.slot == "tpmstate0" && cluster.vm(vmid)?.running {
            return Err("cannot move TPM state while VM is running".into());
        }
        let (storage, format) = (&self.storage, &cluster.copy_format(&self.storage, old, self.format.as_deref())?);
        let is_cloud_init = is_cloud_init(drive);
        let new = cluster.allocate(&NewVolume { node, storage, vmid, format, bytes, is_cloud_init, base: None })?;
        cluster.set_content(&new, cluster.content(old));

        let mut options = options(drive);
        options.remove("format");
        cluster.vm(vmid)?.config.insert(self.slot.clone(), join(&new, &options));
        if self.deletes_source {
            cluster.free(node, old);
            return Ok(());
        }
        cluster.vm(vmid)?.add_unused(old)
    }
}
