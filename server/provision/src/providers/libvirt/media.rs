//! What is in a domain's CD-ROM drives. The drives stay, because only their media can go while the VM runs.

use super::Libvirt;
use super::drives::with_source;
use super::names::{is_seed, seed_name};
use super::settings::Located;
use crate::first_boot;
use crate::providers::{Result, StepInput};
use crate::vm::{DiskFormat, DiskOptions, Image, Vm};

impl Libvirt {
    pub(super) async fn seed(&self, vm: &mut Vm, user_data: &str) -> Result<()> {
        if vm.spec.lacks_cloud_init {
            return Ok(());
        }
        vm.has_media = true;
        let iso = self.virsh.scratch_file(&first_boot::cidata(vm, user_data))?;
        self.upload(&self.pool(&self.site.pool).await?, &seed_name(vm), DiskFormat::Raw, iso).await
    }

    /// Takes out what only first boot needed. An installer's ISO stays in its pool, for the next VM.
    pub(super) async fn eject(&self, vm: &mut Vm) -> Result<()> {
        let spec = &vm.spec;
        let installer = spec.installer.clone().filter(|_| !spec.lacks_cloud_init && spec.installer != spec.cdrom);
        self.take_out_seed_and(vm, self.ours(vm).await?, installer.as_slice()).await.map(drop)
    }

    /// The first-boot data is deleted too.
    pub(super) async fn take_out_seed_and(&self, vm: &mut Vm, mut located: Located, isos: &[Image]) -> Result<Located> {
        let seeds = located.lasting.cdroms().filter(|drive| is_seed(drive.file_name())).map(|drive| drive.slot.clone());
        let slots: Vec<String> = seeds.chain(isos.iter().filter_map(|iso| self.slot_with(&located, iso))).collect();
        for slot in slots {
            located = self.set_medium(vm, &located, &slot, None).await?;
        }
        self.delete_volume(&self.pool(&self.site.pool).await?, &seed_name(vm)).await?;
        vm.has_media = false;
        Ok(located)
    }

    /// Puts the wanted `cdrom` where the dropped one was, or else into an empty drive or a new one.
    pub(super) async fn change_cdrom(&self, vm: &Vm, located: Located, input: &StepInput) -> Result<Located> {
        let StepInput { wanted, dropped, .. } = input;
        let old = dropped.cdrom.as_ref().and_then(|iso| self.slot_with(&located, iso));
        let Some(iso) = wanted.cdrom.as_ref().filter(|iso| self.slot_with(&located, iso).is_none()) else {
            return match old {
                Some(slot) => self.set_medium(vm, &located, &slot, None).await,
                None => Ok(located),
            };
        };
        let path = self.provide(iso, None, input).await?.path;
        let empty = located.media(&self.site.pool).into_iter().find(|(_, medium)| medium.is_none());
        match old.or(empty.map(|(slot, _)| slot)) {
            Some(slot) => self.set_medium(vm, &located, &slot, Some(&path)).await,
            None => {
                let boots = wanted.template.is_none() && !wanted.imported;
                self.redefine(vm, &located.lasting.with_cdrom(&path, &vm.spec, boots)?).await
            }
        }
    }

    fn slot_with(&self, located: &Located, iso: &Image) -> Option<String> {
        let mut media = located.media(&self.site.pool).into_iter();
        media.find(|(_, medium)| medium.as_ref().is_some_and(|volume| iso.is_in(volume))).map(|(slot, _)| slot)
    }

    /// The running guest comes first, so that a plan shows the change until all of it is made.
    async fn set_medium(&self, vm: &Vm, located: &Located, slot: &str, path: Option<&str>) -> Result<Located> {
        let lasting = &located.lasting;
        if located.running_drive(slot).is_some_and(|drive| drive.path.as_deref() != path) {
            let change = path.map_or(vec!["--eject"], |path| vec!["--update", "--source", path]);
            let command = vec!["change-media", "--domain", &lasting.uuid, "--path", slot, "--force", "--live"];
            self.virsh.run(&[command, change].concat()).await?;
        }
        let Some(drive) = lasting.drive(slot) else { return self.ours(vm).await };
        let changed = with_source(drive.tag.clone(), path, DiskFormat::Raw);
        self.redefine(vm, &lasting.with_drive(changed, &DiskOptions::default())?).await
    }
}
