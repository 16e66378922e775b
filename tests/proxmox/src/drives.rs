//! What writing, replacing and removing a drive does to its volume.

use crate::Cluster;
use crate::http::Refusal;
use crate::properties::{
    has_image, is_cdrom, is_cloud_init, is_drive, is_iso, is_unused, join, options, property, show_size, size_of,
    storage_of, volume_of,
};
use crate::transfers::virtual_size;
use crate::volumes::owner;

/// `store:32` asks for a new disk of that many GiB.
fn new_size(drive: &str) -> Option<u64> {
    let gibibytes: f64 = volume_of(drive).split_once(':')?.1.parse().ok()?;
    Some((gibibytes * f64::from(1 << 30)) as u64)
}

/// The storage on which this value makes a new volume.
pub(crate) fn allocates_on<'a>(key: &str, drive: &'a str) -> Option<&'a str> {
    storage_of(drive)
        .filter(|_| is_drive(key) && (new_size(drive).is_some() || volume_of(drive).ends_with(":cloudinit")))
}

/// What is refused before any task starts.
pub(crate) fn check(cluster: &Cluster, key: &str, drive: &str) -> Result<(), Refusal> {
    let source = property(drive, "import-from");
    if volume_of(drive).starts_with('/') || source.is_some_and(|source| source.starts_with('/')) {
        return Err(Refusal::new(500, "Only root can pass arbitrary filesystem paths."));
    }
    if is_iso(drive) && !is_cdrom(drive) {
        return Err(Refusal::parameter(key, "explicit 'media=cdrom' is required for iso images"));
    }
    if source.is_some() && new_size(drive) != Some(0) {
        return Err(Refusal::parameter(key, "'import-from' requires special syntax - use <storage ID>:0"));
    }
    if let Some(source) = source.filter(|source| is_iso(source)) {
        return Err(Refusal::parameter(
            key,
            format!("{source} has wrong type 'iso' - needs to be 'images' or 'import'"),
        ));
    }
    if let Some(storage) = allocates_on(key, drive) {
        cluster.require(&format!("/storage/{storage}"), "Datastore.AllocateSpace")?;
    }
    let content = if is_iso(drive) { "iso" } else { "images" };
    Ok(storage_of(drive).map_or(Ok(()), |storage| cluster.check_content(storage, content))?)
}

/// Allocates what the value asks for, and returns it as it is stored.
pub(crate) fn realize(cluster: &mut Cluster, vmid: u32, key: &str, drive: &str) -> Result<String, String> {
    let vm = cluster.vm(vmid)?;
    let node = vm.node.clone();
    let is_other_cloud_init =
        |(slot, other): &(&String, &String)| *slot != key && is_drive(slot) && is_cloud_init(other);
    if is_cloud_init(drive)
        && let Some((slot, _)) = vm.config.iter().chain(&vm.pending).find(is_other_cloud_init)
    {
        return Err(format!("{key} - cloud-init drive is already attached at '{slot}'"));
    }

    let mut options = options(drive);
    options.retain(|name, _| name != "file" && name != "volume");
    let size = match (options.remove("import-from"), new_size(drive)) {
        (Some(source), _) if source.contains(":import/") => Some(virtual_size(cluster.file(&node, &source)?)),
        (Some(source), _) => Some(cluster.disk_size(&node, &source)?),
        // These have a fixed size, whatever number is given.
        (None, Some(_)) if key == "efidisk0" || key == "tpmstate0" => Some(4 << 20),
        (None, Some(size)) => Some(size),
        _ if is_iso(drive) => Some(cluster.file(&node, volume_of(drive))?.len() as u64),
        _ if is_cloud_init(drive) || !has_image(drive) => None,
        _ => Some(cluster.disk_size(&node, volume_of(drive))?),
    };
    options.extend(size.map(|size| ("size".into(), show_size(size))));
    options.extend(is_cloud_init(drive).then(|| ("media".into(), "cdrom".into())));
    let volume = match allocates_on(key, drive) {
        Some(storage) => cluster.allocate(&node, storage, vmid, is_cloud_init(drive)),
        None => volume_of(drive).into(),
    };
    cluster.vm(vmid)?.config.retain(|key, unused| !is_unused(key) || *unused != volume);
    Ok(join(&volume, &options))
}

/// For a drive that has left its slot. A disk of the VM's own is kept as `unusedN`, unless it is to be erased.
pub(crate) fn release(cluster: &mut Cluster, vmid: u32, drive: &str, erase: bool) -> Result<(), String> {
    let (vm, volume) = (cluster.vm(vmid)?, volume_of(drive));
    if !has_image(drive) || owner(volume) != Some(vmid) || vm.images().any(|other| volume_of(other) == volume) {
        return Ok(());
    }
    if erase || is_cloud_init(drive) {
        let node = vm.node.clone();
        cluster.free(&node, volume);
    } else {
        let slot = (0..=u8::MAX).map(|index| format!("unused{index}")).find(|slot| !vm.config.contains_key(slot));
        vm.config.insert(slot.ok_or("too many unused volumes")?, volume.into());
        cluster.stored.detached_sizes.extend(size_of(drive).map(|size| (volume.into(), size)));
    }
    Ok(())
}
