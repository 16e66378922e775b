//! What writing, replacing and removing a drive does to its volume.

use crate::http::Refusal;
use crate::permissions::Subject;
use crate::properties::{
    Values, has_image, is_cdrom, is_cloud_init, is_drive, is_iso, is_numbered, is_unused, join, new_size, options,
    property, show_size, storage_of, volume_of,
};
use crate::transfers::{is_bootable, virtual_size};
use crate::vm::drives_of;
use crate::volumes::{NewVolume, SMALL_DISK, format_of, owner};
use crate::{Cluster, Disk, Version, Vm, privileges};

/// The flags that only some buses have.
const BUS_FLAGS: [(&str, &[&str]); 4] = [
    ("iothread", &["scsi", "virtio"]),
    ("ro", &["scsi", "virtio"]),
    ("ssd", &["scsi", "sata", "ide"]),
    ("queues", &["scsi"]),
];

/// The storage on which this value makes a new volume.
pub(crate) fn allocates_on<'a>(key: &str, drive: &'a str) -> Option<&'a str> {
    storage_of(drive)
        .filter(|_| is_drive(key) && (new_size(drive).is_some() || volume_of(drive).ends_with(":cloudinit")))
}

/// What is refused before any task starts.
pub(crate) fn check(cluster: &Cluster, vmid: u32, key: &str, drive: &str) -> Result<(), Refusal> {
    check_options(key, drive)?;
    let volume = volume_of(drive);
    match allocates_on(key, drive) {
        Some(_) if is_cloud_init(drive) => {}
        Some(storage) => {
            cluster.require_space(storage)?;
            cluster.check_holds_images(storage)?;
        }
        None if volume == "none" => {}
        None if volume == "cdrom" => cluster.require("/", "Sys.Console")?,
        None => {
            privileges::check_volume(cluster, vmid, volume)?;
            if !is_iso(drive) && owner(volume).is_none() {
                return Err(Refusal::parameter(key, "content type needs to be 'images' or 'iso'"));
            }
        }
    }
    let Some(source) = property(drive, "import-from") else { return Ok(()) };
    if is_iso(source) {
        let why = format!("{source} has wrong type 'iso' - needs to be 'images' or 'import'");
        return Err(Refusal::parameter(key, why));
    }
    match owner(source).filter(|_| storage_of(source).is_some()) {
        Some(owner) => Subject::existing(owner).require(cluster, "VM.Clone"),
        None => privileges::check_volume(cluster, vmid, source),
    }
}

fn check_options(key: &str, drive: &str) -> Result<(), Refusal> {
    let has = |name: &str| property(drive, name).is_some();
    let is_foreign = |(flag, buses): &&(&str, &[&str])| has(flag) && !buses.iter().any(|bus| is_numbered(key, bus));
    if let Some((flag, _)) = BUS_FLAGS.iter().find(is_foreign) {
        let why = "property is not defined in schema and the schema does not allow additional properties";
        return Err(Refusal::parameter(key, format!("invalid format - format error\n{key}.{flag}: {why}")));
    }
    let limits_twice = |total: &&str| has(total) && (has(&format!("{total}_rd")) || has(&format!("{total}_wr")));
    let is_odd_cdrom = property(drive, "media") == Some("cdrom") && (has("format") || is_numbered(key, "virtio"));
    if ["mbps", "iops"].iter().any(limits_twice) || is_odd_cdrom {
        return Err(Refusal::parameter(key, "unable to parse drive options"));
    }
    if is_iso(drive) && !is_cdrom(drive) {
        return Err(Refusal::parameter(key, "explicit 'media=cdrom' is required for iso images"));
    }
    if !has("import-from") {
        return Ok(());
    }
    if new_size(drive) != Some(0) {
        let why = "'import-from' requires special syntax - use <storage ID>:0,import-from=<source>";
        return Err(Refusal::parameter(key, why));
    }
    let needed: &[&str] = match key {
        "efidisk0" => &["efitype", "pre-enrolled-keys"],
        "tpmstate0" => &["version"],
        _ => &[],
    };
    match needed.iter().find(|name| !has(name)) {
        Some(name) => Err(Refusal::parameter(key, format!("need to specify '{name}' when using 'import-from'"))),
        None => Ok(()),
    }
}

impl Cluster {
    pub(crate) fn check_holds_images(&self, storage: &str) -> Result<(), Refusal> {
        if self.storage(storage)?.holds("images") {
            return Ok(());
        }
        Err(Refusal::parameter("storage", format!("storage '{storage}' does not support vm images")))
    }
}

/// Allocates what the value asks for, and returns it as it is stored.
pub(crate) fn realize(cluster: &mut Cluster, vmid: u32, key: &str, drive: &str) -> Result<String, String> {
    let vm = cluster.vm(vmid)?;
    let node = vm.node.clone();
    // One whose deletion is only staged still counts.
    let other = vm.drives().chain(drives_of(&vm.pending)).find(|(slot, other)| *slot != key && is_cloud_init(other));
    if let Some((slot, _)) = other.filter(|_| is_cloud_init(drive)) {
        return Err(format!("{key} - cloud-init drive is already attached at '{slot}'"));
    }

    let mut options = options(drive);
    options.retain(|name, _| !["file", "volume", "size"].contains(&name.as_str()));
    let (volume, size) = match allocates_on(key, drive) {
        Some(storage) => {
            options.retain(|name, _| name != "format" && name != "import-from");
            create(cluster, (&node, storage, vmid), key, drive)?
        }
        None => (volume_of(drive).into(), existing_size(cluster, &node, key, drive)?),
    };
    options.extend(size.map(|size| ("size".into(), show_size(size))));
    options.extend(is_cloud_init(drive).then(|| ("media".into(), "cdrom".into())));
    Ok(join(&volume, &options))
}

fn existing_size(cluster: &mut Cluster, node: &str, key: &str, drive: &str) -> Result<Option<u64>, String> {
    let volume = volume_of(drive);
    if is_iso(drive) {
        return Ok(Some(cluster.file(node, volume)?.len() as u64));
    }
    if !has_image(drive) {
        return Ok(None);
    }
    let real = format_of(volume);
    if let Some(format) = property(drive, "format").filter(|format| *format != real) {
        return Err(format!(
            "drive '{key}' - volume '{volume}' - 'format={format}' option different from storage format '{real}'"
        ));
    }
    cluster.activate(node, volume).map(Some)
}

/// Returns the new volume, and the size that its line shows.
fn create(
    cluster: &mut Cluster,
    (node, storage, vmid): (&str, &str, u32),
    key: &str,
    drive: &str,
) -> Result<(String, Option<u64>), String> {
    let asked = property(drive, "format");
    let blank = NewVolume { node, storage, vmid, format: "raw", bytes: SMALL_DISK, is_cloud_init: false, base: None };
    if is_cloud_init(drive) {
        let usual = if cluster.storage(storage)?.plugin().has_files() { "qcow2" } else { "raw" };
        let new = NewVolume { format: asked.unwrap_or(usual), is_cloud_init: true, ..blank };
        return Ok((cluster.allocate(&new)?, None));
    }
    if let Some(source) = property(drive, "import-from") {
        let explain = |why| format!("cannot import from '{source}' - {why}");
        let (content, bytes) = read_source(cluster, node, source).map_err(explain)?;
        let format = cluster.copy_format(storage, source, asked)?;
        let volume = cluster.allocate(&NewVolume { format: &format, bytes, ..blank }).map_err(explain)?;
        cluster.fill(&volume, source, content);
        return Ok((volume, Some(bytes)));
    }
    // These two have a fixed size, whatever number is given.
    let bytes = new_size(drive).filter(|_| key != "efidisk0" && key != "tpmstate0").unwrap_or(SMALL_DISK);
    let format = asked.filter(|_| key != "tpmstate0" || cluster.version == Version::Pve9).unwrap_or("raw");
    Ok((cluster.allocate(&NewVolume { format, bytes, ..blank })?, Some(bytes)))
}

/// What an import copies, and its size.
fn read_source(cluster: &mut Cluster, node: &str, source: &str) -> Result<(Disk, u64), String> {
    if source.contains(":import/") {
        let image = cluster.file(node, source)?;
        let content = Disk { is_blank: !is_bootable(source, image), ..cluster.content(source) };
        return Ok((content, virtual_size(source, image)));
    }
    let bytes = cluster.activate(node, source)?;
    if is_cloud_init(source) {
        return Err("cannot import from cloudinit disk".into());
    }
    // Shared storage does not help here.
    match owner(source).filter(|owner| cluster.vms.get(owner).is_some_and(|vm| vm.node != node)) {
        Some(owner) => Err(format!("owner VM {owner} not on local node")),
        None => Ok((cluster.content(source), bytes)),
    }
}

/// For a drive that leaves its slot. A disk of the VM's own is kept as `unusedN`, and a cloud-init drive is erased.
pub(crate) fn detach(cluster: &mut Cluster, vmid: u32, drive: &str) -> Result<(), String> {
    let (vm, volume) = (cluster.vm(vmid)?, volume_of(drive));
    if is_cloud_init(drive) {
        let node = vm.node.clone();
        cluster.free(&node, volume);
    } else if has_image(drive) && owner(volume) == Some(vmid) {
        vm.add_unused(volume)?;
    }
    Ok(())
}

/// Erases the disk in a slot, if it is the VM's own.
pub(crate) fn erase(cluster: &mut Cluster, vmid: u32, key: &str, drive: &str) -> Result<(), Refusal> {
    let volume = volume_of(drive);
    if !has_image(drive) || owner(volume) != Some(vmid) {
        return Ok(());
    }
    cluster.require_space(storage_of(drive).unwrap_or_default())?;
    let vm = cluster.vm(vmid)?;
    if vm.uses_elsewhere(key, volume) {
        return Err(format!("unable to delete '{volume}' - volume is still in use (snapshot?)").into());
    }
    let node = vm.node.clone();
    cluster.free(&node, volume);
    Ok(())
}

impl Vm {
    pub(crate) fn add_unused(&mut self, volume: &str) -> Result<(), String> {
        if self.config.iter().any(|(key, unused)| is_unused(key) && unused == volume) {
            return Ok(());
        }
        let slot = (0..=u8::MAX).map(|index| format!("unused{index}")).find(|slot| !self.config.contains_key(slot));
        self.config.insert(slot.ok_or("Too many unused volumes - please delete them first.")?, volume.into());
        Ok(())
    }

    /// Every write of the configuration drops each `unusedN` whose volume is attached, or is about to be.
    pub(crate) fn drop_attached_unused(&mut self) {
        let attached: Vec<String> =
            self.drives().chain(drives_of(&self.pending)).map(|(_, drive)| volume_of(drive).into()).collect();
        self.config.retain(|key, unused| !is_unused(key) || !attached.contains(unused));
    }

    /// Whether another slot, or any snapshot, has this disk.
    pub(crate) fn uses_elsewhere(&self, slot: &str, volume: &str) -> bool {
        let has_it = |config: &Values, except: &str| {
            drives_of(config).any(|(key, drive)| key != except && !is_cdrom(drive) && volume_of(drive) == volume)
        };
        has_it(&self.config, slot) || self.snapshots.iter().any(|snapshot| has_it(&snapshot.config, ""))
    }
}
