//! Which volumes exist, and where. A disk exists while a VM names it, so a test can add, move or remove a VM in one step.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::properties::{has_image, is_drive, is_unused, size_of, volume_of};
use crate::{Cluster, Storage, Vm};

/// A volume id, and its node unless the storage is shared.
pub(crate) type Location = (String, Option<String>);

#[derive(Default)]
pub(crate) struct Volumes {
    /// ISOs, container templates and images to import.
    pub files: BTreeMap<Location, Arc<Vec<u8>>>,
    /// Disks that outlived their VM.
    pub strays: BTreeSet<Location>,
    /// Disks that were deleted from under a VM that still names them.
    pub erased: BTreeSet<Location>,
    /// `unusedN` does not say how large its disk is.
    pub detached_sizes: BTreeMap<String, u64>,
}

/// The VM id in a disk's name.
pub(crate) fn owner(volume: &str) -> Option<u32> {
    let name = volume.rsplit([':', '/']).next()?;
    name.strip_prefix("vm-").or_else(|| name.strip_prefix("base-"))?.split('-').next()?.parse().ok()
}

impl Vm {
    pub(crate) fn drives(&self) -> impl Iterator<Item = (&String, &String)> {
        self.config.iter().filter(|(key, _)| is_drive(key))
    }

    /// Attached, pending and unused.
    pub(crate) fn images(&self) -> impl Iterator<Item = &String> {
        let entries = self.config.iter().chain(&self.pending);
        entries.filter(|(key, drive)| (is_drive(key) || is_unused(key)) && has_image(drive)).map(|(_, drive)| drive)
    }
}

impl Cluster {
    /// The id of every disk, cloud-init drive, ISO and image to import, sorted. One that several nodes have is there once.
    pub fn volumes(&self) -> Vec<String> {
        let locations = self.disks().into_keys().chain(self.stored.files.keys().cloned());
        locations.map(|(volume, _)| volume).collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// With their sizes.
    pub(crate) fn disks(&self) -> BTreeMap<Location, u64> {
        let size = |drive: &str| {
            size_of(drive).or_else(|| self.stored.detached_sizes.get(volume_of(drive)).copied()).unwrap_or(4 << 20)
        };
        let strays = self.stored.strays.iter().map(|location| (location.clone(), size(&location.0)));
        let named = self.vms.values().flat_map(|vm| {
            vm.images().chain(&vm.half_copied).map(|drive| (self.locate(&vm.node, volume_of(drive)), size(drive)))
        });
        strays.chain(named).filter(|(location, _)| !self.stored.erased.contains(location)).collect()
    }

    pub(crate) fn locate(&self, node: &str, volume: &str) -> Location {
        let storage = volume.split(':').next().and_then(|id| self.storages.get(id));
        (volume.into(), (!storage.is_some_and(|storage| storage.shared)).then(|| node.into()))
    }

    pub(crate) fn file(&self, node: &str, volume: &str) -> Result<&Arc<Vec<u8>>, String> {
        self.stored.files.get(&self.locate(node, volume)).ok_or_else(|| format!("volume '{volume}' does not exist"))
    }

    pub(crate) fn disk_size(&self, node: &str, volume: &str) -> Result<u64, String> {
        self.disks().remove(&self.locate(node, volume)).ok_or_else(|| format!("volume '{volume}' does not exist"))
    }

    pub(crate) fn storage(&self, id: &str) -> Result<&Storage, String> {
        self.storages.get(id).ok_or_else(|| format!("storage '{id}' does not exist"))
    }

    pub(crate) fn check_content(&self, id: &str, content: &str) -> Result<(), String> {
        match self.storage(id)?.holds(content) {
            true => Ok(()),
            false => Err(format!("storage '{id}' does not support content-type '{content}'")),
        }
    }

    /// The id for a new disk, which has the lowest free number, or for a cloud-init drive.
    pub(crate) fn allocate(&mut self, node: &str, storage: &str, vmid: u32, is_cloud_init: bool) -> String {
        let disks = self.disks();
        let is_free = |number: &u32| {
            let name = |kind| format!("{storage}:{kind}-{vmid}-disk-{number}");
            ["vm", "base"].iter().all(|kind| !disks.contains_key(&self.locate(node, &name(kind))))
        };
        let volume = match is_cloud_init {
            true => format!("{storage}:vm-{vmid}-cloudinit"),
            false => format!("{storage}:vm-{vmid}-disk-{}", (0..u32::MAX).find(is_free).unwrap_or_default()),
        };
        self.stored.erased.remove(&self.locate(node, &volume));
        volume
    }

    /// For a disk that its VM has stopped naming.
    pub(crate) fn free(&mut self, node: &str, volume: &str) {
        self.stored.strays.remove(&self.locate(node, volume));
    }
}
