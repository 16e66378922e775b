//! A container's root and mount points: how they are written, allocated and grown.

use serde_json::Value;

use super::check_digest;
use crate::http::Refusal;
use crate::properties::{join, new_size, options, parse_size, show_size, storage_of, volume_of};
use crate::routes::Target;
use crate::volumes::{NewVolume, owner};
use crate::{Cluster, Plugin};

pub(super) fn type_of(mount: &str) -> &'static str {
    match volume_of(mount) {
        path if path.starts_with("/dev/") => "device",
        path if path.starts_with('/') => "bind",
        _ => "volume",
    }
}

/// The mount with another volume or size. `mp` comes first, and the other options in order.
pub(super) fn rewrite(mount: &str, volume: &str, bytes: Option<u64>) -> String {
    let mut options = options(mount);
    options.remove("volume");
    options.extend(bytes.map(|bytes| ("size".into(), show_size(bytes))));
    let start = options.remove("mp").map_or(volume.into(), |path| format!("{volume},mp={path}"));
    join(&start, &options)
}

pub(super) fn allocate(
    cluster: &mut Cluster,
    node: &str,
    storage: &str,
    vmid: u32,
    bytes: u64,
) -> Result<String, String> {
    let definition = cluster.storage_on(node, storage)?;
    let is_zfs = definition.plugin() == Plugin::Zfs;
    if !is_zfs && !definition.holds("rootdir") {
        return Err(format!("content type 'rootdir' is not available or configured on storage '{storage}'"));
    }
    let format = if is_zfs { "subvol" } else { "raw" };
    cluster.allocate(&NewVolume { node, storage, vmid, format, bytes, is_cloud_init: false, base: None })
}

/// Allocates what the mount asks for, in whole MiB, and returns it as it is stored.
pub(super) fn realize(cluster: &mut Cluster, node: &str, vmid: u32, mount: &str) -> Result<String, String> {
    let Some((storage, bytes)) = storage_of(mount).zip(new_size(mount)) else {
        let volume = volume_of(mount);
        return Ok(rewrite(mount, volume, cluster.disks().remove(&cluster.locate(node, volume))));
    };
    let bytes = bytes >> 20 << 20;
    Ok(rewrite(mount, &allocate(cluster, node, storage, vmid, bytes)?, Some(bytes)))
}

struct Resize {
    vmid: u32,
    slot: String,
    size: String,
    digest: Option<String>,
}

/// Unlike a VM's, every refusal comes before the task.
pub(super) fn resize(target: &Target<'_>) -> Result<Value, Refusal> {
    // `disk` and `size` are checked as if they were settings, which takes the second privilege.
    target.require(&["VM.Config.Disk", "VM.Config.Options"])?;
    let (request, vmid) = (target.request, target.vmid);
    let (slot, size) = (request.required("disk")?.into(), request.required("size")?.into());
    let resize = Resize { vmid, slot, size, digest: request.get("digest").map(String::from) };
    resize.grown(&mut target.shared.cluster())?;
    Ok(target.locked_task("resize", move |shared| {
        let mut cluster = shared.cluster();
        let mount = resize.grown(&mut cluster).map_err(Refusal::into_text)?;
        cluster.vm(vmid)?.config.insert(resize.slot, mount);
        Ok(())
    }))
}

impl Resize {
    fn grown(&self, cluster: &mut Cluster) -> Result<String, Refusal> {
        cluster.check_unlocked(self.vmid)?;
        let container = cluster.vm(self.vmid)?.clone();
        check_digest(&container, self.digest.as_deref())?;
        let mount = container.config.get(&self.slot).map_or("", String::as_str);
        let volume = volume_of(mount);
        let storage = storage_of(mount).ok_or_else(|| format!("unable to parse volume ID '{volume}'"))?;
        if let Some(other) = owner(volume).filter(|owner| *owner != self.vmid) {
            return Err(format!("can't resize mount point owned by another container ({other})").into());
        }
        cluster.require_space(storage)?;
        let present = cluster.activate(&container.node, volume)?;
        let amount = parse_size(self.size.trim_start_matches('+')).ok_or("invalid size string".to_owned())?;
        match if self.size.starts_with('+') { present + amount } else { amount } {
            wanted if wanted < present => Err(Refusal::new(500, "unable to shrink disk size")),
            wanted if wanted == present => Err(Refusal::new(500, "disk is already at specified size")),
            wanted => Ok(rewrite(mount, volume, Some(wanted))),
        }
    }
}
