//! Which volumes exist, where, and what they hold. A disk exists while a VM names it, so a test can add, move or remove
//! a VM in one step.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::Cluster;
use crate::properties::{is_cloud_init, size_of, storage_of, volume_of};

/// The size of a cloud-init drive and of a TPM's state.
pub(crate) const SMALL_DISK: u64 = 4 << 20;

/// A volume id, and its node unless the storage is shared.
pub(crate) type Location = (String, Option<String>);

/// What is on a volume.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Disk {
    /// Lasts through a change of slot, name, storage or node. A clone or an import has a new one.
    pub identity: String,
    /// Whatever a test wrote with [`Cluster::write_disk`]. It is copied, moved and rolled back as a guest's files are.
    pub data: String,
    /// The volume that it was cloned, imported or unpacked from.
    pub copied_from: Option<String>,
    /// It has no system to boot.
    pub is_blank: bool,
}

#[derive(Default)]
pub(crate) struct Volumes {
    /// ISOs, container templates and images to import.
    pub files: BTreeMap<Location, Arc<Vec<u8>>>,
    /// Disks that no VM names, with their sizes.
    pub strays: BTreeMap<Location, u64>,
    /// Disks that were deleted from under a VM that still names them.
    pub erased: BTreeSet<Location>,
    /// `unusedN` does not say how large its disk is.
    sizes: BTreeMap<String, u64>,
    contents: BTreeMap<String, Disk>,
    /// How many more looks miss the volume.
    pub late: BTreeMap<String, usize>,
}

/// A volume to allocate.
pub(crate) struct NewVolume<'a> {
    pub node: &'a str,
    pub storage: &'a str,
    pub vmid: u32,
    pub format: &'a str,
    pub bytes: u64,
    pub is_cloud_init: bool,
    /// The template's volume, for a linked clone on a storage that has it in the clone's name.
    pub base: Option<&'a str>,
}

fn file_name(volume: &str) -> &str {
    volume.rsplit([':', '/']).next().unwrap_or_default()
}

/// The VM id in a disk's name.
pub(crate) fn owner(volume: &str) -> Option<u32> {
    let name = file_name(volume);
    ["vm-", "base-", "subvol-"].iter().find_map(|prefix| name.strip_prefix(prefix))?.split('-').next()?.parse().ok()
}

fn disk_number(volume: &str) -> Option<u32> {
    file_name(volume).split_once("-disk-")?.1.split('.').next()?.parse().ok()
}

pub(crate) fn format_of(volume: &str) -> &str {
    let plain = if file_name(volume).starts_with("subvol-") { "subvol" } else { "raw" };
    file_name(volume).rsplit_once('.').map_or(plain, |(_, ending)| ending)
}

pub(crate) fn is_base(volume: &str) -> bool {
    file_name(volume).starts_with("base-")
}

/// The template's disk that a linked clone names, as in `tank:base-9000-disk-0/vm-100-disk-0`.
pub(crate) fn base_of(volume: &str) -> Option<&str> {
    volume.split([':', '/']).rev().skip(1).find(|part| part.starts_with("base-"))
}

impl Cluster {
    /// The id of every disk, cloud-init drive, ISO and image to import, sorted. One that several nodes have is there once.
    pub fn volumes(&self) -> Vec<String> {
        let locations = self.disks().into_keys().chain(self.stored.files.keys().cloned());
        locations.map(|(volume, _)| volume).collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// Those of [`Self::volumes`] that this node can reach.
    pub fn volumes_on(&self, node: &str) -> Vec<String> {
        let locations = self.disks().into_keys().chain(self.stored.files.keys().cloned());
        let here = locations.filter(|(_, place)| place.as_ref().is_none_or(|place| place == node));
        here.map(|(volume, _)| volume).collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// The disks that no VM names.
    pub fn strays(&self) -> Vec<String> {
        self.stored.strays.keys().map(|(volume, _)| volume.clone()).collect()
    }

    /// A disk or a cloud-init drive that an earlier VM left, such as `local-lvm:vm-100-cloudinit`.
    pub fn add_stray(&mut self, node: &str, volume: &str) {
        self.stored.strays.insert(self.locate(node, volume), SMALL_DISK);
    }

    /// An ISO or an image that someone has uploaded, such as `local:iso/talos.iso`.
    pub fn add_file(&mut self, node: &str, volume: &str, bytes: &[u8]) {
        self.stored.files.insert(self.locate(node, volume), Arc::new(bytes.into()));
    }

    pub fn remove_file(&mut self, node: &str, volume: &str) {
        self.stored.files.remove(&self.locate(node, volume));
    }

    /// What is on the volume in a slot such as `scsi1` or `unused0`. `None` if there is none, or it was erased.
    pub fn disk(&self, vmid: u32, slot: &str) -> Option<Disk> {
        let vm = self.guest(vmid)?;
        let volume = volume_of(vm.config.get(slot)?);
        self.disks().contains_key(&self.locate(&vm.node, volume)).then(|| self.content(volume))
    }

    /// As the guest would.
    pub fn write_disk(&mut self, vmid: u32, slot: &str, data: &str) {
        let volume = volume_of(&self.guest(vmid).expect("there is such a guest").config[slot]).to_owned();
        self.set_content(&volume, Disk { data: data.into(), ..self.content(&volume) });
    }

    /// A volume that a test wrote into a configuration has a system on it, and its first name as its identity.
    pub(crate) fn content(&self, volume: &str) -> Disk {
        let planted = || Disk { identity: volume.into(), data: String::new(), copied_from: None, is_blank: false };
        self.stored.contents.get(volume).cloned().unwrap_or_else(planted)
    }

    pub(crate) fn set_content(&mut self, volume: &str, disk: Disk) {
        self.stored.contents.insert(volume.into(), disk);
    }

    /// Fills a new volume, which keeps its own identity.
    pub(crate) fn fill(&mut self, volume: &str, source: &str, content: Disk) {
        let identity = self.content(volume).identity;
        self.set_content(volume, Disk { identity, copied_from: Some(source.into()), ..content });
    }

    fn named_disks(&self) -> BTreeMap<Location, u64> {
        let size = |drive: &str| size_of(drive).or_else(|| self.stored.sizes.get(volume_of(drive)).copied());
        let named = self.guests().flat_map(|(_, vm)| {
            vm.images().map(|drive| (self.locate(&vm.node, volume_of(drive)), size(drive).unwrap_or(SMALL_DISK)))
        });
        named.collect()
    }

    /// With their sizes.
    pub(crate) fn disks(&self) -> BTreeMap<Location, u64> {
        let all = self.stored.strays.clone().into_iter().chain(self.named_disks());
        all.filter(|(location, _)| !self.stored.erased.contains(location)).collect()
    }

    /// Runs a change to configurations. A volume that it stops naming, and does not free, stays as a stray.
    pub(crate) fn keeping_volumes<T>(&mut self, change: impl FnOnce(&mut Self) -> T) -> T {
        self.note_systems();
        self.stored.strays = self.disks();
        self.stored.sizes.extend(self.stored.strays.iter().map(|((volume, _), size)| (volume.clone(), *size)));
        let outcome = change(self);
        let named = self.named_disks();
        self.stored.strays.retain(|location, _| !named.contains_key(location));
        // Proxmox makes a cloud-init drive again whenever it is missing.
        self.stored.erased.retain(|location| named.contains_key(location) && !is_cloud_init(&location.0));
        outcome
    }

    pub(crate) fn locate(&self, node: &str, volume: &str) -> Location {
        let is_shared = self.is_shared(volume.split(':').next().unwrap_or_default());
        (volume.into(), (!is_shared).then(|| node.into()))
    }

    pub(crate) fn file(&self, node: &str, volume: &str) -> Result<&Arc<Vec<u8>>, String> {
        self.storage_on(node, storage_of(volume).unwrap_or_default())?;
        self.stored.files.get(&self.locate(node, volume)).ok_or_else(|| format!("volume '{volume}' does not exist"))
    }

    /// Finds a disk in order to use it, and returns its size.
    pub(crate) fn activate(&mut self, node: &str, volume: &str) -> Result<u64, String> {
        self.storage_on(node, storage_of(volume).unwrap_or_default())?;
        let missing = format!("volume '{volume}' does not exist");
        if let Some(looks) = self.stored.late.get_mut(volume).filter(|looks| **looks > 0) {
            *looks -= 1;
            return Err(missing);
        }
        self.disks().remove(&self.locate(node, volume)).ok_or(missing)
    }

    /// Returns the id of a blank volume. A disk gets the lowest number that is free on that storage.
    pub(crate) fn allocate(&mut self, new: &NewVolume<'_>) -> Result<String, String> {
        let NewVolume { node, storage, vmid, format, .. } = *new;
        let plugin = self.storage_on(node, storage)?.plugin();
        if !plugin.has_format(format) {
            return Err(format!("unsupported format '{format}'"));
        }
        let (disks, (_, place)) = (self.disks(), self.locate(node, storage));
        let siblings = disks
            .keys()
            .filter(|(volume, at)| *at == place && storage_of(volume) == Some(storage) && owner(volume) == Some(vmid));
        let taken: BTreeSet<u32> = siblings.filter_map(|(volume, _)| disk_number(volume)).collect();
        let number = (0..u32::MAX).find(|number| !taken.contains(number)).unwrap_or_default();

        let prefix = if format == "subvol" { "subvol" } else { "vm" };
        let mut name =
            if new.is_cloud_init { format!("vm-{vmid}-cloudinit") } else { format!("{prefix}-{vmid}-disk-{number}") };
        if plugin.has_files() {
            name = format!("{vmid}/{name}.{format}");
        }
        let volume = new.base.map_or(format!("{storage}:{name}"), |base| format!("{base}/{name}"));
        let location = (volume.clone(), place);
        if disks.contains_key(&location) {
            return Err(plugin.name_is_taken(storage, &name));
        }
        self.stored.erased.remove(&location);
        self.stored.strays.insert(location, new.bytes);
        self.stored.sizes.insert(volume.clone(), new.bytes);
        let identity = format!("disk-{}", self.next_serial());
        self.set_content(&volume, Disk { identity, data: String::new(), copied_from: None, is_blank: true });
        Ok(volume)
    }

    pub(crate) fn free(&mut self, node: &str, volume: &str) {
        let location = self.locate(node, volume);
        self.stored.strays.remove(&location);
        self.stored.erased.insert(location);
    }

    /// The format that a copy gets: the one asked for, or else the source's, if the storage has it.
    pub(crate) fn copy_format(&self, storage: &str, source: &str, asked: Option<&str>) -> Result<String, String> {
        let format = asked.unwrap_or(format_of(source));
        Ok(if self.storage(storage)?.plugin().has_format(format) { format } else { "raw" }.into())
    }

    /// Whether a linked clone depends on this volume.
    pub(crate) fn is_linked_to(&self, node: &str, base: &str) -> bool {
        let (prefix, (_, place)) = (format!("{base}/"), self.locate(node, base));
        self.disks().keys().any(|(volume, at)| *at == place && volume.starts_with(&prefix))
    }
}
