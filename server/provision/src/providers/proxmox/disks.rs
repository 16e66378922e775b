//! Changes to disks that exist: their storage, size, options and slot, and their end.

use fleetd_shared::units::{MIB, Size};
use reqwest::Method;

use super::Proxmox;
use super::config::Config;
use super::drives::{Drive, bus_of, slots_on};
use super::observe::Located;
use super::writes::Writes;
use crate::providers::ProviderError::Failed;
use crate::providers::Result;
use crate::vm::{Bus, DiskOptions, Dropped, VmSpec};

struct Declared<'a> {
    slot: String,
    size: Option<Size>,
    options: &'a DiskOptions,
}

fn declared_disks<'a>(config: &Config, wanted: &'a VmSpec) -> Vec<Declared<'a>> {
    let further = wanted
        .disks
        .values()
        .filter_map(|disk| Some(Declared { slot: disk.slot.clone()?, size: Some(disk.size), options: &disk.options }));
    let boot = config.boot_disk().map(|(slot, _)| Declared {
        slot: slot.into(),
        size: wanted.disk,
        options: &wanted.boot_disk,
    });
    boot.into_iter().chain(further).collect()
}

impl Declared<'_> {
    fn needs_move(&self, config: &Config) -> bool {
        config.drive(&self.slot).is_some_and(|drive| self.options.needs_move_from(&drive.options(&self.slot)))
    }

    fn new_size(&self, config: &Config) -> Option<Size> {
        self.size.filter(|size| config.drive(&self.slot).and_then(|drive| drive.size()).is_some_and(|it| it < *size))
    }
}

impl Proxmox {
    pub(super) async fn configure_disks(&self, mut located: Located, wanted: &VmSpec, dropped: &Dropped) -> Result<()> {
        let disks = declared_disks(&located.config, wanted);
        for disk in &disks {
            if disk.needs_move(&located.in_force) {
                located = self.move_disk(located, disk).await?;
            }
            if let Some(size) = disk.new_size(&located.in_force) {
                located = self.without_pending(located, &disk.slot).await?;
                let parameters = [("disk", disk.slot.clone()), ("size", format!("{}M", size.0 / MIB))];
                self.client.run(Method::PUT, &format!("{}/resize", located.path), &parameters).await?;
                located = self.read_again(located).await?;
            }
        }
        // One option that waits for a restart would keep the others of the same write waiting too.
        for disk in &disks {
            let is_live_change = |drive: Drive| drive.clone().with_live_options(disk.options) != drive;
            if located.in_force.drive(&disk.slot).is_some_and(is_live_change) {
                located = self.without_pending(located, &disk.slot).await?;
            }
        }
        for with_options in [Drive::with_live_options, Drive::with_options] {
            let mut writes = Writes::default();
            for (disk, drive) in disks.iter().filter_map(|disk| Some((disk, located.config.drive(&disk.slot)?))) {
                writes.set_if_changed(&located.config, &disk.slot, with_options(drive, disk.options));
            }
            located = self.change(located, writes).await?;
        }
        self.erase_disks(located, dropped).await.map(drop)
    }

    /// A pending change names the volume and the size that the disk had then, and would bring those back at the next start.
    async fn without_pending(&self, located: Located, slot: &str) -> Result<Located> {
        let is_pending = located.pending.iter().any(|key| key == slot);
        self.change(located, if is_pending { Writes::of("revert", slot) } else { Writes::default() }).await
    }

    async fn move_disk(&self, located: Located, disk: &Declared<'_>) -> Result<Located> {
        let located = self.at_rest(located).await?;
        if !disk.needs_move(&located.in_force) {
            return Ok(located);
        }
        let located = self.without_pending(located, &disk.slot).await?;
        let (slot, drive) = (&disk.slot, located.in_force.drive(&disk.slot));
        if let Some(owner) = drive.as_ref().and_then(Drive::owner).filter(|owner| *owner != located.vmid) {
            return Err(Failed(format!(
                "the disk {slot} belongs to VM {owner}, and a move would delete it there; move it in Proxmox, or declare it as it is"
            )));
        }
        let present = drive.and_then(|drive| drive.storage().map(String::from));
        let storage = disk.options.storage.clone().or(present).unwrap_or_default();
        let mut parameters = vec![("disk", disk.slot.clone()), ("storage", storage.clone()), ("delete", "1".into())];
        parameters.extend(disk.options.format.map(|format| ("format", format.to_string())));
        parameters.extend(located.digest());
        let path = format!("{}/move_disk", located.path);
        let shared = &located.shared_storages & &[storage.clone()].into();
        self.allocating(
            &located.node,
            located.kind,
            located.vmid,
            shared,
            self.client.run(Method::POST, &path, &parameters),
        )
        .await?;
        let located = self.read_again(located).await?;
        // Proxmox takes the storage's own format in place of one that it cannot hold.
        if disk.needs_move(&located.in_force) {
            return Err(Failed(format!("{storage} cannot hold the disk {slot} in that format; leave `format` out")));
        }
        Ok(located)
    }

    pub(super) async fn erase_disks(&self, located: Located, dropped: &Dropped) -> Result<Located> {
        let further = located.in_force.settings().disks.unwrap_or_default();
        let is_there =
            |slot: &&String| further.contains_key(*slot) || located.config.drive(slot).is_some_and(|it| !it.is_cdrom());
        let slots: Vec<String> = dropped.disks.iter().filter(is_there).cloned().collect();
        if !slots.is_empty() {
            self.refuse_if_in_a_snapshot(&located, &slots).await?;
        }
        let erased: Vec<Drive> = slots.iter().filter_map(|slot| located.config.drive(slot)).collect();
        let located = self.change(located, Writes::erasing(slots)).await?;

        // One that was still waiting to be attached is only set aside.
        let is_erased = |drive: &Drive| erased.iter().any(|disk| disk.volume() == drive.volume());
        let set_aside = located.config.volumes().filter(|(key, drive)| key.starts_with("unused") && is_erased(drive));
        let writes = Writes::erasing(set_aside.map(|(key, _)| key.into()).collect());
        self.change(located, writes).await
    }

    /// For a VM that is off. The volume is attached at its new slot before it leaves its old one, so it is never in none.
    pub(super) async fn attach_only_at(&self, located: Located, slot: &str, drive: Drive) -> Result<Located> {
        let volume = drive.volume().to_owned();
        let others = |config: &Config| -> Vec<String> {
            let holding = config.disks().filter(|(other, disk)| *other != slot && disk.volume() == volume);
            holding.map(|(other, _)| other.to_owned()).collect()
        };
        let mut writes = Writes::default();
        match located.config.drive(slot) {
            Some(present) if present.volume() == volume => {}
            Some(present) => {
                return Err(Failed(format!(
                    "{slot} is for the disk {volume}, but holds {}; free it",
                    present.volume()
                )));
            }
            None => writes.set(slot, drive.fitted_to(slot)),
        }
        let (order, old_slots) = (located.config.boot_order(), others(&located.config));
        if order.iter().any(|device| old_slots.contains(device)) {
            let renamed = order.iter().map(|device| if old_slots.contains(device) { slot } else { device });
            writes.set("boot", format!("order={}", renamed.collect::<Vec<_>>().join(";")));
        }
        let located = self.change(located, writes).await?;
        let old_slots = others(&located.config);
        self.change(located, Writes::deleting(old_slots)).await
    }

    /// For a VM that is off.
    pub(super) async fn put_boot_disk_on(&self, located: Located, bus: Bus, spec: &VmSpec) -> Result<Located> {
        let Some((present, drive)) = located.config.boot_disk() else { return Ok(located) };
        let slot =
            if bus_of(present) == Some(bus) { present.to_owned() } else { boot_slot(&located.config, bus, spec)? };
        let mut writes = Writes::default();
        if !located.config.boot_order().iter().any(|device| device == present) && present != slot {
            writes.set("boot", format!("order={present}"));
        }
        let located = self.change(located, writes).await?;
        self.attach_only_at(located, &slot, drive).await
    }
}

/// The first on this bus that is free, and that no declared disk is to have.
pub(super) fn boot_slot(config: &Config, bus: Bus, spec: &VmSpec) -> Result<String> {
    let is_free =
        |slot: &String| config.get(slot).is_none() && spec.disks.values().all(|it| it.slot.as_ref() != Some(slot));
    slots_on(bus).find(is_free).ok_or_else(|| Failed(format!("the VM has no free {bus} slot for its boot disk")))
}
