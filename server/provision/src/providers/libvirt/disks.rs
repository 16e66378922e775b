//! Makes, grows and erases the volumes of a domain's disks.

use std::collections::{BTreeMap, BTreeSet};

use super::Libvirt;
use super::devices::Drive;
use super::names::disk_name;
use super::settings::Located;
use super::volumes::about;
use crate::providers::ProviderError::Transient;
use crate::providers::Result;
use crate::vm::{DiskFormat, Vm, VmSpec};

impl Libvirt {
    /// The path and the format of each disk that the domain lacks, by the disk's name.
    pub(super) async fn new_volumes(
        &self,
        vm: &Vm,
        Located { lasting, live, .. }: &Located,
        wanted: &VmSpec,
    ) -> Result<BTreeMap<String, (String, DiskFormat)>> {
        let mut volumes = BTreeMap::new();
        for (name, disk) in &wanted.disks {
            let Some(slot) = disk.slot.as_ref().filter(|slot| lasting.disk(slot).is_none()) else { continue };
            let pool = self.pool(disk.options.storage.as_ref().unwrap_or(&self.site.pool)).await?;
            let format = disk.options.format.unwrap_or(DiskFormat::Qcow2);
            // A volume of that name may have been spared, because another domain uses it.
            let used_by_others = self.paths_in_use(&lasting.uuid).await?;
            let is_taken = |path: &String| {
                let mut others = live.drives.iter().filter(|drive| drive.slot != *slot);
                used_by_others.contains(path)
                    || lasting.paths.contains(path)
                    || others.any(|drive| drive.path.as_ref() == Some(path))
            };
            let volume = disk_name(vm.identity(), slot, format, |name| !is_taken(&pool.place(name).path));
            if pool.get(&volume).is_none() {
                self.create_volume(&pool, &volume, format, disk.size).await?;
            }
            volumes.insert(name.clone(), (pool.place(&volume).path, format));
        }
        Ok(volumes)
    }

    /// A disk stays in the definition until its volume is gone, so that a crash cannot leave a stray one.
    pub(super) async fn erase_disks(&self, vm: &mut Vm, located: Located, slots: &BTreeSet<String>) -> Result<Located> {
        let Located { lasting, live, .. } = &located;
        let disks: Vec<&Drive> = lasting.further_disks().filter(|disk| slots.contains(&disk.slot)).collect();
        if disks.is_empty() {
            return Ok(located);
        }
        self.refuse_if_saved(&located).await?;
        for disk in disks.iter().filter(|disk| located.running_drive(&disk.slot).is_some()) {
            self.unplug_disk(vm, live, disk).await?;
        }
        let mut remaining = lasting.clone();
        for disk in &disks {
            if located.has_snapshots {
                self.leave_out_of_snapshots(lasting, &disk.slot).await?;
            }
            self.delete_disks(vm, &lasting.uuid, &Vec::from_iter(disk.path.as_deref())).await?;
            remaining = remaining.without_drives(|drive| drive.slot == disk.slot)?;
            self.define(&remaining.xml).await?;
        }
        self.ours(vm).await
    }

    pub(super) async fn grow_disks(&self, located: &Located, wanted: &VmSpec) -> Result<()> {
        let Located { lasting, sizes, .. } = located;
        let further = wanted.disks.values().filter_map(|disk| Some((lasting.disk(disk.slot.as_ref()?)?, disk.size)));
        for (disk, size) in lasting.boot_disk().zip(wanted.disk).into_iter().chain(further) {
            // Resizing would also cut down a disk that has been grown by hand.
            let unknown = || Transient(format!("libvirt did not tell the size of the disk {}", disk.slot));
            if *sizes.get(&disk.slot).ok_or_else(unknown)? >= size {
                continue;
            }
            let bytes = format!("{}b", size.0);
            let command = match located.running_drive(&disk.slot) {
                Some(_) => vec!["blockresize", "--domain", &lasting.uuid, "--path", &disk.slot, "--size", &bytes],
                None => about(&["vol-resize", "--capacity", &bytes], disk.path.as_deref().unwrap_or("/")),
            };
            self.virsh.run(&command).await?;
        }
        Ok(())
    }
}
