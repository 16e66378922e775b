//! Gives a VM a new system in place. Its id and its further disks stay, and with them all that refers to it.

use std::collections::BTreeMap;

use super::config::{Config, number};
use super::devices::TPM;
use super::disks::boot_slot;
use super::drives::{Drive, bus_of};
use super::observe::Located;
use super::writes::Writes;
use super::{Proxmox, api_name, templates, vmid_of};
use crate::providers::ProviderError::{Failed, IdTaken, Transient};
use crate::providers::{GuestId, Result, StepInput};
use crate::vm::{Bus, Noted, Vm, VmSpec};

const EFI_DISK: &str = "efidisk0";
/// What a template's system may need in order to boot.
const SYSTEM_KEYS: [&str; 6] = ["machine", "ostype", "scsihw", "cpu", "agent", "serial0"];

impl Proxmox {
    pub(super) async fn retire(&self, vm: &mut Vm, input: &StepInput) -> Result<()> {
        self.stop(vm, input.force).await?;
        let located = self.at_rest(self.ours(vm).await?).await?;
        vm.noted = noted(&located.config, vm)?;
        let nics = located.config.settings().nics.into_iter().flatten();
        vm.macs = nics.filter_map(|(number, link)| Some((number, link.mac?))).collect();

        // They hold the old system, whose disk cannot be erased while they do.
        let located = self.delete_all_snapshots(located).await?;
        let located = self.take_out_first_boot_media(located, vm).await?;
        self.unseed(vm).await?;
        vm.has_media = false;
        let located = self.erase_disks(located, &input.dropped).await?;
        vm.noted.disks.retain(|_, volume| located.config.has_volume(volume));
        let tpm = located.config.get(TPM).filter(|_| input.dropped.tpm).map(|_| TPM.to_owned());
        self.write(&located, Writes::erasing(Vec::from_iter(tpm))).await
    }

    pub(super) async fn replace_system(&self, vm: &mut Vm, input: &StepInput) -> Result<()> {
        let mut located = self.at_rest(self.ours(vm).await?).await?;
        vm.uuid = located.config.uuid();
        let is_old = |drive: &Drive| vm.noted.old_system.contains(drive.volume());
        let is_due = located.config.boot_disk().is_none_or(|(_, disk)| is_old(&disk));
        let template = match &vm.spec.template {
            Some(_) => Some(self.template_of(vm).await?),
            None => None,
        };
        if is_due && self.is_running(&located).await? {
            return Err(Failed(
                "someone has started the VM, whose system is being replaced; stop it in Proxmox".into(),
            ));
        }
        match &template {
            Some(template) if is_due && template.node != located.node => {
                let copy = self.copy_template_here(vm, template, input).await?;
                located = self.copy_system(located, vm, &copy.config).await?;
            }
            Some(template) if is_due => located = self.copy_system(located, vm, &template.config).await?,
            None if is_due => located = self.give_empty_disk(located, vm).await?,
            _ => {}
        }
        if template.as_ref().is_some_and(|template| template.node != located.node) {
            self.remove_template_copy(vm).await?;
        }

        located = self.erase_old_system(located, &vm.noted).await?;
        let bus = template.as_ref().and_then(|template| bus_of(template.config.boot_disk()?.0));
        if let Some(bus) = bus.filter(|_| vm.spec.boot_disk.bus.is_none()) {
            located = self.put_boot_disk_on(located, bus, &vm.spec).await?;
        }
        self.attach_noted_disks(located, vm).await?;
        vm.noted = Noted::default();
        Ok(())
    }

    /// The boot disk comes last, so that a new one shows that all is done. Proxmox keeps the old one as `unusedN`.
    async fn copy_system(&self, located: Located, vm: &Vm, source: &Config) -> Result<Located> {
        let (spec, config) = (&vm.spec, &located.config);
        let (source_slot, system) = source.boot_disk().ok_or_else(|| Failed("the template has no disk".into()))?;
        let named = spec.boot_disk.storage.as_deref().or(self.site.storage.as_deref());
        let storage = named.or(system.storage()).unwrap_or_default();
        let slot = system_slot(config, spec)?;

        let mut writes = Writes::default();
        let declared = |key: &str| spec.options.contains_key(key) || (key == "cpu" && spec.cpu.is_some());
        for (key, value) in
            SYSTEM_KEYS.iter().filter(|key| !declared(key)).filter_map(|key| Some((key, source.get(key)?)))
        {
            writes.set_if_changed(config, key, value);
        }
        writes.set_if_changed(config, "bios", source.get("bios").unwrap_or("seabios"));
        let is_free = |other: &str| {
            let is_declared = spec.disks.values().any(|disk| disk.slot.as_deref() == Some(other));
            other != slot
                && !is_declared
                && config.drive(other).is_none_or(|it| other == EFI_DISK && vm.noted.old_system.contains(it.volume()))
        };
        let others = source.disks().chain(source.drive(EFI_DISK).map(|drive| (EFI_DISK, drive)));
        for (other, drive) in others.filter(|(other, _)| *other != source_slot && is_free(other)) {
            let drive = if other == EFI_DISK { drive.with_efi_defaults() } else { drive };
            writes.set(other, drive.copy_onto(storage, spec.boot_disk.format));
        }
        let located = self.change(located, writes).await?;
        let system = system.copy_onto(storage, spec.boot_disk.format).fitted_to(&slot);
        self.put_system_in(located, &slot, system).await
    }

    async fn give_empty_disk(&self, located: Located, vm: &Vm) -> Result<Located> {
        let (slot, disk) = (system_slot(&located.config, &vm.spec)?, self.empty_boot_disk(&vm.spec));
        self.put_system_in(located, &slot, disk).await
    }

    async fn put_system_in(&self, located: Located, slot: &str, system: Drive) -> Result<Located> {
        let mut writes = Writes::of(slot, system);
        if !located.config.boot_order().iter().any(|device| device == slot) {
            writes.set("boot", format!("order={slot}"));
        }
        self.change(located, writes).await
    }

    async fn erase_old_system(&self, located: Located, noted: &Noted) -> Result<Located> {
        let old = located.in_force.volumes().filter(|(_, drive)| noted.old_system.contains(drive.volume()));
        let keys: Vec<String> = old.map(|(key, _)| key.into()).collect();
        if let Some(slot) = keys.iter().find(|key| bus_of(key).is_some()) {
            return Err(Failed(format!(
                "Proxmox has not put the new boot disk into {slot}; look at the VM's hardware there"
            )));
        }
        self.change(located, Writes::erasing(keys)).await
    }

    /// Puts each further disk into the slot that the spec has for it, from another slot or from among the unused.
    pub(super) async fn attach_noted_disks(&self, mut located: Located, vm: &Vm) -> Result<()> {
        if vm.spec.container.is_some() {
            return self.attach_noted_volumes(located, vm).await.map(drop);
        }
        for (name, volume) in &vm.noted.disks {
            let Some(slot) = slot_of(name, &vm.spec) else { continue };
            let holding = || located.config.volumes().filter(|(_, drive)| drive.volume() == volume);
            let drive = match holding().find(|(key, _)| bus_of(key).is_some()).or(holding().next()) {
                Some((key, drive)) if bus_of(key).is_some() => drive,
                Some((_, unused)) => match vm.spec.disks.get(name) {
                    Some(disk) => unused.with_serial(name).with_options(&disk.options),
                    None => unused,
                },
                None => continue,
            };
            located = self.attach_only_at(located, slot, drive).await?;
        }
        Ok(())
    }

    async fn template_of(&self, vm: &Vm) -> Result<Located> {
        let template = self.find_template(vm, &self.listing().await?).await?.1;
        self.read(&template.node, vmid_of(template.guest_id), None).await
    }

    /// Proxmox copies a disk only from a VM on the same node, so a clone stands in for a template that is elsewhere.
    async fn copy_template_here(&self, vm: &Vm, template: &Located, input: &StepInput) -> Result<Located> {
        self.client.wait_out(&template.node, &["qmclone"]).await?;
        self.remove_template_copy(vm).await?;
        self.make_template_copy(&mut template_copy(vm), input).await
    }

    pub(super) async fn make_template_copy(&self, copy: &mut Vm, input: &StepInput) -> Result<Located> {
        copy.guest_id = Some(GuestId(self.free_id(templates::FIRST_ID, &input.reserved).await?));
        match self.make(copy).await {
            Err(taken @ IdTaken(_)) => return Err(Transient(taken.to_string())),
            outcome => outcome?,
        }
        self.ours(copy).await
    }

    pub(super) async fn remove_template_copy(&self, vm: &Vm) -> Result<()> {
        let mut copy = template_copy(vm);
        let node = vm.node.as_deref().unwrap_or_default();
        for listed in self.client.get_list(format!("nodes/{node}/{}", api_name(vm.spec.kind()))).await? {
            if listed["name"] == copy.spec.name {
                copy.guest_id = number(&listed["vmid"]).map(GuestId);
                self.unprotect(self.ours(&mut copy).await?).await?;
                self.destroy(&copy, true).await?;
            }
        }
        Ok(())
    }
}

/// It has a name and a mark that follow from the VM's, so that it is found again after a crash.
pub(super) fn template_copy(vm: &Vm) -> Vm {
    let name = format!("{}-source", vm.identity());
    let spec = VmSpec { name: name.clone(), description: None, node: vm.node.clone(), ..vm.spec.clone() };
    let mut copy = Vm::new(vm.id.clone(), spec);
    copy.instance = name;
    copy
}

fn system_slot(config: &Config, spec: &VmSpec) -> Result<String> {
    match config.boot_disk() {
        Some((slot, _)) => Ok(slot.into()),
        None => boot_slot(config, spec.boot_disk.bus.unwrap_or(Bus::Scsi), spec),
    }
}

/// A disk that is not declared goes by its slot.
pub(super) fn slot_of<'a>(name: &'a str, spec: &'a VmSpec) -> Option<&'a str> {
    match spec.disks.get(name) {
        Some(disk) => disk.slot.as_deref(),
        None => bus_of(name).map(|_| name),
    }
}

/// Each declared disk's volume. What an unfinished operation has noted stands, as long as the VM has that volume.
pub(super) fn further_volumes(config: &Config, vm: &Vm) -> BTreeMap<String, String> {
    let mut volumes = vm.noted.disks.clone();
    volumes.retain(|_, volume| config.has_volume(volume));
    for (name, disk) in &vm.spec.disks {
        if let Some(drive) = disk.slot.as_ref().and_then(|slot| config.drive(slot)) {
            volumes.insert(name.clone(), drive.volume().into());
        }
    }
    volumes
}

fn noted(config: &Config, vm: &Vm) -> Result<Noted> {
    let disks = further_volumes(config, vm);
    let mut old_system = vm.noted.old_system.clone();
    old_system.retain(|volume| config.has_volume(volume));
    let system = config.boot_disk().map(|(_, disk)| disk).into_iter().chain(config.drive(EFI_DISK));
    old_system.extend(system.map(|drive| drive.volume().to_owned()));
    match disks.iter().find(|(_, volume)| old_system.contains(*volume)) {
        Some((name, _)) => Err(Failed(format!(
            "the VM starts from its disk {name}, which a rebuild must keep; put its system's disk first in its boot order"
        ))),
        None => Ok(Noted { old_system, disks }),
    }
}
