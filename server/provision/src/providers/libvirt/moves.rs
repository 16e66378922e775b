//! Moves a disk to another pool or format.
//!
//! The domain's note names both volumes before the new one exists. However a move ends, the volume that the domain
//! then has is whole, and the other is deleted.

use super::Libvirt;
use super::devices::Drive;
use super::domain::{Domain, Note};
use super::drives::with_source;
use super::names::disk_name;
use super::settings::Located;
use super::volumes::{Pool, Volume};
use crate::providers::ProviderError::{Failed, Transient};
use crate::providers::Result;
use crate::vm::{DiskFormat, DiskOptions, Vm, VmSpec};

/// One disk, and where it goes.
struct Move<'a> {
    disk: &'a Drive,
    old_path: &'a str,
    pool: Pool,
    target: Volume,
    format: DiskFormat,
}

impl Libvirt {
    pub(super) async fn move_disks(&self, vm: &mut Vm, mut located: Located, wanted: &VmSpec) -> Result<Located> {
        let boot = located.lasting.boot_disk().map(|disk| (disk.slot.clone(), &wanted.boot_disk, vm.instance.clone()));
        let identity = vm.identity().to_owned();
        let further =
            wanted.disks.values().filter_map(|disk| Some((disk.slot.clone()?, &disk.options, identity.clone())));
        for (slot, options, owner) in boot.into_iter().chain(further).collect::<Vec<_>>() {
            let Some(disk) = located.lasting.disk(&slot) else { continue };
            if options.needs_move_from(&located.options_of(disk)) {
                let planned = self.plan_move(&located, disk, options, &owner).await?;
                let copied = self.copy_disk(vm, &located, &planned).await;
                let finished = self.finish_move(vm, self.ours(vm).await?).await;
                located = copied.and(finished)?;
            }
        }
        Ok(located)
    }

    async fn plan_move<'a>(
        &self,
        located: &Located,
        disk: &'a Drive,
        wanted: &DiskOptions,
        owner: &str,
    ) -> Result<Move<'a>> {
        let refuse = |cause: &str| Failed(format!("the disk {} cannot move: {cause}", disk.slot));
        if located.has_snapshots {
            return Err(refuse("its snapshots would be lost; delete those first"));
        }
        let Some((old_path, old_pool)) = disk.path.as_ref().zip(located.pools.get(&disk.slot)) else {
            return Err(refuse("it is in no storage pool; define a pool for its folder"));
        };
        if located.running_drive(&disk.slot).is_some_and(|running| running.path != disk.path) {
            return Err(refuse("the running guest has another volume in that slot; restart it first"));
        }
        // libvirt would not tell the lasting definition of the change, so a crash could bring the old volume back.
        if located.running_drive(&disk.slot).is_some() && !old_path.starts_with('/') {
            return Err(refuse(
                "it is attached by its pool and name, so it moves only while the VM is off; stop it first",
            ));
        }
        self.refuse_if_saved(located).await?;
        let pool = self.pool(wanted.storage.as_ref().unwrap_or(old_pool)).await?;
        let kept_format = disk.options.format.filter(|format| *format != DiskFormat::Vmdk);
        let format = wanted.format.or(kept_format).unwrap_or(DiskFormat::Qcow2);
        let target = pool.place(&disk_name(owner, &disk.slot, format, |name| pool.get(name).is_none()));
        Ok(Move { disk, old_path, pool, target, format })
    }

    async fn copy_disk(&self, vm: &Vm, located: &Located, planned: &Move<'_>) -> Result<()> {
        let moving = [planned.old_path.to_owned(), planned.target.path.clone()].into();
        let noted = located.lasting.with_note(&Note { moving, ..located.lasting.note.clone() })?;
        self.define(&noted.xml).await?;
        match located.running_drive(&planned.disk.slot) {
            Some(_) => self.copy_while_running(located, planned).await,
            None => self.copy_while_stopped(vm, planned).await,
        }
    }

    /// QEMU writes to both volumes until they are the same, and then changes over.
    async fn copy_while_running(
        &self,
        located: &Located,
        Move { disk, pool, target, format, .. }: &Move<'_>,
    ) -> Result<()> {
        let unknown = || Transient(format!("libvirt did not tell the size of the disk {}", disk.slot));
        self.create_volume(pool, &target.name, *format, *located.sizes.get(&disk.slot).ok_or_else(unknown)?).await?;
        let format = format.to_string();
        let command = ["blockcopy", "--domain", &located.live.uuid, "--path", &disk.slot, "--dest", &target.path];
        let manner = ["--format", &format, "--reuse-external", "--transient-job", "--wait", "--pivot"];
        self.virsh.run_long(&[&command[..], &manner].concat()).await
    }

    async fn copy_while_stopped(
        &self,
        vm: &Vm,
        Move { disk, old_path, pool, target, format }: &Move<'_>,
    ) -> Result<()> {
        let old = self.describe(old_path).await?;
        // libvirt guesses a volume's format from its content, which the guest of a raw disk is free to forge.
        if disk.options.format.is_none_or(|format| format.to_string() != old.format) {
            return Err(Failed(format!(
                "libvirt would copy the disk {} as {}, which it is not; start the VM, and apply again",
                disk.slot, old.format
            )));
        }
        self.copy_volume(pool, &target.name, *format, &old).await?;
        let now = self.ours(vm).await?;
        if now.running_drive(&disk.slot).is_some() {
            return Err(Transient(format!("{} was started while its disk was copied", vm.id)));
        }
        let moved = with_source(disk.tag.clone(), Some(&target.path), *format);
        self.define(&now.lasting.with_drive(moved, &DiskOptions::default())?.xml).await
    }

    /// Ends the move that the domain's note names, if there is one, whether or not its copy was finished.
    pub(super) async fn finish_move(&self, vm: &mut Vm, mut located: Located) -> Result<Located> {
        let moving = located.lasting.note.moving.clone();
        if moving.is_empty() {
            return Ok(located);
        }
        let is_moving = |disk: &&Drive| disk.path.as_ref().is_some_and(|path| moving.contains(path));
        let being_copied = |live: &Domain| {
            live.disks().filter(is_moving).find(|disk| disk.tag.child("mirror").is_some()).map(|disk| disk.slot.clone())
        };
        if let Some(slot) = being_copied(&located.live) {
            // It may have changed over just now.
            let _ = self.virsh.run(&["blockjob", "--domain", &located.live.uuid, "--path", &slot, "--abort"]).await;
            located = self.ours(vm).await?;
        }
        if let Some(slot) = being_copied(&located.live) {
            return Err(Transient(format!("an earlier copy of the disk {slot} has not ended")));
        }
        // libvirt does not always tell the lasting definition of the change.
        let running = located.live.disks().find(is_moving);
        if let Some(running) = running
            && let Some(behind) = located.lasting.disk(&running.slot).filter(|disk| disk.path != running.path)
        {
            let format = running.options.format.unwrap_or(DiskFormat::Raw);
            let moved = with_source(behind.tag.clone(), running.path.as_deref(), format);
            located = self.redefine(vm, &located.lasting.with_drive(moved, &DiskOptions::default())?).await?;
        }
        let lasting = &located.lasting;
        let unused: Vec<&str> = moving.difference(&lasting.paths).map(String::as_str).collect();
        if unused.len() < moving.len() {
            self.delete_disks(vm, &lasting.uuid, &unused).await?;
        } else {
            vm.warning = Some(format!("a disk was detached while it moved, so these stay: {}", unused.join(", ")));
        }
        self.redefine(vm, &lasting.with_note(&Note { moving: Default::default(), ..lasting.note.clone() })?).await
    }
}
