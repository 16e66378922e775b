//! The end of a system that a rebuild replaces. Its boot disk stays until the new one is in the definition.

use std::collections::{BTreeMap, BTreeSet};

use fleetd_shared::fs;

use super::Libvirt;
use super::domain::{Domain, Note};
use super::names::{is_disk_of, is_named_after, uuid_of};
use super::settings::Located;
use super::virsh::INPUT;
use crate::providers::ProviderError::Failed;
use crate::providers::Result;
use crate::vm::{Dropped, Noted, Vm};

/// Which volume is which. What an earlier rebuild noted and did not finish with still holds.
fn note_volumes(vm: &Vm, domain: &Domain) -> Noted {
    let left_over = vm.noted.old_system.difference(&domain.paths).cloned();
    let old_system = left_over.chain(domain.boot_disk().and_then(|disk| disk.path.clone())).collect();
    let mut disks = BTreeMap::new();
    for disk in domain.further_disks() {
        let Some(path) = &disk.path else { continue };
        let noted = vm.noted.disks.iter().find(|(_, noted)| *noted == path).map(|(name, _)| name);
        let declared = vm.spec.disks.iter().find(|(_, it)| it.slot.as_ref() == Some(&disk.slot)).map(|(name, _)| name);
        disks.insert(noted.or(declared).unwrap_or(&disk.slot).clone(), path.clone());
    }
    Noted { old_system, disks }
}

/// Whether someone has put a volume of their own first in the boot order, which a rebuild must not take for the system.
pub(super) fn boots_foreign_volume(vm: &Vm, domain: &Domain) -> bool {
    let is_foreign = |path: &String| !is_named_after(vm, path) && !vm.noted.old_system.contains(path);
    !vm.spec.imported && domain.boot_disk().and_then(|disk| disk.path.as_ref()).is_some_and(is_foreign)
}

impl Libvirt {
    pub(super) async fn retire(&self, vm: &mut Vm, dropped: &Dropped) -> Result<()> {
        self.recover_definition(vm).await?;
        let located = self.finish_move(vm, self.ours(vm).await?).await?;
        if located.live.is_running {
            return Err(Failed(format!("{} was started again; run `fleetd vm rebuild {0}` once more", vm.id)));
        }
        if boots_foreign_volume(vm, &located.lasting) {
            return Err(Failed(format!("{} starts from a disk that fleetd did not make; put its own first", vm.id)));
        }
        self.forget_memory(&located.lasting).await?;
        self.delete_all_snapshots(vm, &located).await?;
        let isos = Vec::from_iter(vm.spec.installer.iter().chain(&vm.spec.cdrom).cloned());
        let located = self.take_out_seed_and(vm, located, &isos).await?;
        let mut located = self.erase_disks(vm, located, &dropped.disks).await?;
        if vm.spec.imported {
            located = self.adopt_further_disks(vm, &located).await?;
        }
        let lasting = &located.lasting;
        vm.macs = lasting.nics.iter().filter_map(|(number, nic)| Some((*number, nic.link.mac.clone()?))).collect();
        vm.noted = note_volumes(vm, lasting);
        let unused = self.unused_system_volumes(vm, lasting).await?;
        vm.noted.old_system.extend(unused);
        if dropped.tpm { self.erase_tpm(vm, lasting).await } else { Ok(()) }
    }

    /// With its new system it no longer counts as imported, but its disks are still its own.
    async fn adopt_further_disks(&self, vm: &Vm, Located { lasting, .. }: &Located) -> Result<Located> {
        let paths = lasting.further_disks().filter_map(|disk| disk.path.clone());
        let adopted = paths.filter(|path| !is_named_after(vm, path)).collect();
        self.redefine(vm, &lasting.with_note(&Note { adopted, ..lasting.note.clone() })?).await
    }

    /// What lies under an overlay on the boot disk, and a boot disk that an earlier rebuild made and never attached.
    async fn unused_system_volumes(&self, vm: &Vm, domain: &Domain) -> Result<BTreeSet<String>> {
        let boot_disk = domain.boot_disk().and_then(|disk| disk.path.clone());
        let mut unused = self.with_their_bases(boot_disk.into_iter().collect()).await?;
        unused.retain(|path| is_named_after(vm, path));
        if vm.is_rebuilt() {
            let own = self.own_volumes(vm).await?.into_iter();
            unused.extend(own.filter(|volume| is_disk_of(&vm.instance, &volume.name)).map(|volume| volume.path));
        }
        let kept = self.with_their_bases(domain.further_disks().filter_map(|disk| disk.path.clone()).collect()).await?;
        Ok(&unused - &kept)
    }

    /// libvirt deletes a TPM's keys only with its domain. The server keeps the definition until the domain is back.
    async fn erase_tpm(&self, vm: &Vm, domain: &Domain) -> Result<()> {
        let Some(place) = &domain.tpm else { return Ok(()) };
        let (uuid, xml) = (domain.uuid.as_str(), domain.with_replaced(place, "")?.xml);
        fs::create_private_dir(self.virsh.scratch_folder())?;
        fs::write_atomic(&self.kept_definition(vm), xml.as_bytes(), 0o600)?;
        let mut undefine = vec!["undefine", "--domain", uuid, "--checkpoints-metadata", "--keep-nvram"];
        undefine.extend(domain.xml[place.clone()].contains("persistent_state").then_some("--tpm"));
        let mut commands = vec![undefine, vec!["define", "--file", INPUT]];
        if self.starts_at_boot().await?.contains(&domain.uuid) {
            commands.push(vec!["autostart", "--domain", uuid]);
        }
        let erased = self.virsh.feed_together(&commands, &xml).await;
        self.recover_definition(vm).await.and(erased)
    }

    pub(super) fn kept_definition(&self, vm: &Vm) -> std::path::PathBuf {
        self.virsh.scratch_folder().join(format!("{}.xml", vm.identity()))
    }

    /// Defines the domain again, if the erasure of its TPM was cut short.
    pub(super) async fn recover_definition(&self, vm: &Vm) -> Result<()> {
        let path = self.kept_definition(vm);
        if !path.exists() {
            return Ok(());
        }
        if self.read(&uuid_of(vm)).await?.is_none() {
            self.define(&std::fs::read_to_string(&path)?).await?;
        }
        // A plan may have got there first.
        std::fs::remove_file(&path).or_else(|error| if path.exists() { Err(error.into()) } else { Ok(()) })
    }
}
