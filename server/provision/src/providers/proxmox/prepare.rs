//! Sets what a VM needs for its first boot, before it has ever been started.

use super::config::Config;
use super::configure::{CDROM_SLOTS, cdrom_slot};
use super::drives::{Drive, bus_of};
use super::observe::Located;
use super::settings::Snippets;
use super::writes::Writes;
use super::{Proxmox, nics, snippets, tasks};
use crate::providers::Result;
use crate::vm::{Bus, DiskFormat, Firmware, Link, Vm, VmSpec};

impl Proxmox {
    pub(super) async fn prepare(&self, vm: &mut Vm) -> Result<()> {
        let mut located = self.ours(vm).await?;
        let spec = &vm.spec;
        if !vm.is_rebuilt() {
            located = self.unprotect(located).await?;
            located = self.drop_inherited_tags(located).await?;
        }
        let writes = self.hardware(&located.config, vm)?;
        located = self.change(located, writes).await?;
        if let Some(bus) = spec.boot_disk.bus {
            located = self.put_boot_disk_on(located, bus, spec).await?;
        }
        if spec.template.is_none() {
            located = self.start_from_iso_or_network(located, spec).await?;
        }
        located = self.remove_cloud_init_drive(located, spec).await?;

        let (config, mut writes) = (&located.config, Writes::default());
        match self.site.snippets.as_ref().filter(|_| !spec.lacks_cloud_init) {
            Some(snippets) => self.use_cloud_init_drive(config, vm, snippets, &mut writes)?,
            None if spec.lacks_cloud_init || config.has_volume(&self.seed_volume(vm)) => {}
            None => writes.set(cdrom_slot(config, spec, seed_slots(config))?, Drive::cdrom(&self.seed_volume(vm))),
        }
        self.write(&located, writes).await
    }

    /// A clone inherits its template's protection, with which no drive can be taken out. Proxmox checks that before it
    /// has carried out any part of a request, so this takes one of its own.
    pub(super) async fn unprotect(&self, located: Located) -> Result<Located> {
        let mut writes = Writes::default();
        writes.delete(&located.in_force, "protection");
        self.change(located, writes).await
    }

    /// They are meant for the template. One that the datacenter restricts may be beyond the token, and does no harm.
    async fn drop_inherited_tags(&self, located: Located) -> Result<Located> {
        if located.config.tags().is_empty() {
            return Ok(located);
        }
        match self.write(&located, Writes::deleting(vec!["tags".into()])).await {
            Err(error) if error.to_string().contains("for modifying tag") => {
                tasks::warn(format!("it keeps its template's tags: {error}"));
            }
            outcome => outcome?,
        }
        self.read_again(located).await
    }

    fn hardware(&self, config: &Config, vm: &Vm) -> Result<Writes> {
        let (spec, mut writes) = (&vm.spec, Writes::default());
        for (number, nic) in spec.nics.iter().enumerate() {
            let (key, link) = (format!("net{number}"), Link { mac: Some(vm.mac(number)), ..nic.link.clone() });
            writes.set_if_changed(config, &key, nics::with_link(config.properties(&key), &link));
        }
        if let Some(firmware) = spec.firmware {
            writes.set_if_changed(config, "bios", if firmware == Firmware::Uefi { "ovmf" } else { "seabios" });
        }
        if spec.firmware.or(config.settings().firmware) == Some(Firmware::Uefi) && config.get("efidisk0").is_none() {
            // One raw volume among files would stand in the way of every snapshot.
            let storage = self.system_storage(config, spec)?;
            let boot = config
                .boot_disk()
                .map(|(slot, disk)| disk.options(slot))
                .filter(|it| it.storage.as_ref() == Some(&storage));
            let is_qcow2 = spec.boot_disk.format.or(boot.and_then(|it| it.format)) == Some(DiskFormat::Qcow2);
            writes.set("efidisk0", format!("{storage}:1,efitype=4m{}", if is_qcow2 { ",format=qcow2" } else { "" }));
        }
        if needs_other_controller(config, spec) {
            writes.set("scsihw", "virtio-scsi-single");
        }
        Ok(writes)
    }

    /// The firmware passes over the disk for as long as that is empty.
    async fn start_from_iso_or_network(&self, mut located: Located, spec: &VmSpec) -> Result<Located> {
        let mut second = located.config.get("net0").map(|_| "net0".to_owned());
        if let Some(iso) = spec.installer.as_ref().or(spec.cdrom.as_ref()) {
            let holding = located.config.drives().find(|(_, drive)| iso.is_in(drive.volume())).map(|(slot, _)| slot);
            let slot = holding.map_or_else(|| cdrom_slot(&located.config, spec, &CDROM_SLOTS), Ok)?.to_owned();
            let writes = match holding {
                Some(_) => Writes::default(),
                None => Writes::of(&slot, Drive::cdrom(&self.iso_volume(iso))),
            };
            located = self.change(located, writes).await?;
            second = Some(slot);
        }
        let order: Vec<String> =
            located.config.boot_disk().map(|(slot, _)| slot.into()).into_iter().chain(second).collect();
        let is_set = located.config.boot_order().starts_with(&order);
        let writes = if is_set { Writes::default() } else { Writes::of("boot", format!("order={}", order.join(";"))) };
        self.change(located, writes).await
    }

    fn use_cloud_init_drive(&self, config: &Config, vm: &Vm, snippets: &Snippets, writes: &mut Writes) -> Result<()> {
        let spec = &vm.spec;
        writes.set("cicustom", snippets::cicustom(snippets, vm, config.properties("cicustom")));
        if config.cloud_init_drive().is_none() {
            let drive = format!("{}:cloudinit", self.system_storage(config, spec)?);
            writes.set(cdrom_slot(config, spec, seed_slots(config))?, drive);
        }
        for (number, nic) in spec.nics.iter().enumerate() {
            writes.set(&format!("ipconfig{number}"), nics::ipconfig(nic));
        }
        if spec.nics.is_empty() && config.get("ipconfig0").is_none() {
            writes.set("ipconfig0", "ip=dhcp");
        }
        if let Some(servers) = spec.name_servers() {
            writes.set("nameserver", servers);
        }
        if let Some(domain) = spec.search_domain() {
            writes.set("searchdomain", domain);
        }
        Ok(())
    }

    /// Without snippets it would be a second seed, and cloud-init would pick either. With them it only has to be where
    /// the guest can see it, and Proxmox makes a new one only once the old is gone.
    async fn remove_cloud_init_drive(&self, located: Located, spec: &VmSpec) -> Result<Located> {
        let (config, is_used) = (&located.in_force, self.site.snippets.is_some() && !spec.lacks_cloud_init);
        let is_q35 = spec.options.get("machine").map_or(config.is_q35(), |machine| machine.contains("q35"));
        let is_unseen = |slot: &str| is_q35 && bus_of(slot) == Some(Bus::Ide) && has_virtio(config);
        let slot = config.cloud_init_drive().filter(|slot| !is_used || is_unseen(slot));
        let writes = Writes::deleting(slot.into_iter().map(String::from).collect());
        self.change(located, writes).await
    }
}

/// Whether the system starts from a disk that needs a virtio driver.
fn has_virtio(config: &Config) -> bool {
    config.boot_disk().is_some_and(|(slot, _)| matches!(bus_of(slot), Some(Bus::Scsi | Bus::Virtio)))
}

/// Cloud kernels have a driver for virtio's SCSI, and may lack one for q35's IDE. Other systems are the other way round.
fn seed_slots(config: &Config) -> &'static [&'static str] {
    if has_virtio(config) { &["scsi30", "scsi29"] } else { &["ide3", "ide1", "ide0", "sata5"] }
}

/// Cloud kernels lack a driver for Proxmox's default controller, and only one controller for each disk gives it a thread.
/// A system that starts from another controller keeps that.
fn needs_other_controller(config: &Config, spec: &VmSpec) -> bool {
    let mut options = spec.disks.values().map(|disk| &disk.options).chain([&spec.boot_disk]);
    match config.get("scsihw") {
        _ if spec.options.contains_key("scsihw") => false,
        Some("virtio-scsi-single") => false,
        Some("virtio-scsi-pci") => options.any(|options| options.iothread == Some(true)),
        _ => has_virtio(config) && config.disks().all(|(slot, _)| bus_of(slot) != Some(Bus::Scsi)),
    }
}
