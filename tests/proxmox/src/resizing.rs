//! Growing a disk.

use serde_json::Value;

use crate::http::Refusal;
use crate::properties::{is_cdrom, join, options, parse_size, show_size, storage_of, volume_of};
use crate::routes::Target;

/// Nearly every refusal shows only in the task.
pub(crate) fn resize(target: &Target<'_>) -> Result<Value, Refusal> {
    target.require(&["VM.Config.Disk"])?;
    let [disk, size] = ["disk", "size"].map(|name| target.request.get(name).unwrap_or_default().to_owned());
    let amount = parse_size(size.trim_start_matches('+'))
        .ok_or_else(|| Refusal::parameter("size", "value does not match the regex pattern"))?;
    let (vmid, digest) = (target.vmid, target.request.get("digest").map(String::from));
    Ok(target.locked_task("resize", move |shared| {
        let mut cluster = shared.cluster();
        let vm = cluster.vm(vmid)?.clone();
        vm.check_digest(digest.as_deref())?;
        vm.check_lock()?;
        let drive = vm.config.get(&disk).ok_or_else(|| format!("disk '{disk}' does not exist"))?;
        if is_cdrom(drive) {
            return Err("you can't resize a cdrom".into());
        }
        cluster.require_space(storage_of(drive).unwrap_or_default()).map_err(Refusal::into_text)?;
        let present = cluster.activate(&vm.node, volume_of(drive))?;
        let wanted = if size.starts_with('+') { present + amount } else { amount };
        if wanted < present {
            return Err("shrinking disks is not supported".into());
        }
        let mut options = options(drive);
        options.insert("size".into(), show_size(wanted));
        cluster.vm(vmid)?.config.insert(disk.clone(), join(volume_of(drive), &options));
        drop(cluster);
        if vm.running {
            shared.guests.resize(vmid, &disk, wanted);
        }
        Ok(())
    }))
}
