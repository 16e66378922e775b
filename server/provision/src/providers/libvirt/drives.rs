//! Writes disks and CD-ROMs into a domain's XML, with the controllers and threads that they need. There is no I/O here.

use super::devices::{Drive, has_thread, limits};
use super::domain::Domain;
use super::names::slots_on;
use super::tag::Tag;
use crate::providers::ProviderError::Failed;
use crate::providers::Result;
use crate::vm::{Bus, DiskFormat, DiskOptions, VmSpec};

/// What a disk may have that only its present bus allows.
const TIED_TO_BUS: &[&str] =
    &["@model", "address", "wwn", "vendor", "product", "target/@rotation_rate", "driver/@iothread", "driver/@queues"];

pub(super) fn new_disk(slot: &str, bus: Bus, path: &str, format: DiskFormat) -> Tag {
    let disk = Tag::new("disk").with("@device", "disk").with("driver/@name", "qemu").with("driver/@discard", "unmap");
    with_source(disk, Some(path), format).with("target/@dev", slot).with("target/@bus", bus)
}

pub(super) fn with_source(drive: Tag, path: Option<&str>, format: DiskFormat) -> Tag {
    let mut drive = drive.without(&["source", "backingStore"]).with("@type", "file").with("driver/@type", format);
    drive.set_or_remove("source/@file", path);
    drive
}

pub(super) fn in_another_slot(disk: &Drive, slot: &str, bus: Bus) -> Tag {
    disk.tag.clone().without(TIED_TO_BUS).with("target/@dev", slot).with("target/@bus", bus)
}

/// Whether `with_drive` would change any flag or limit of a disk.
pub(super) fn flags_differ(wanted: &DiskOptions, present: &DiskOptions) -> bool {
    let flags = DiskOptions { storage: None, bus: None, format: None, ..wanted.clone() };
    let mut pairs = flags.settings().into_iter().zip(present.settings());
    pairs.any(|(wanted, present)| wanted.value.is_some() && wanted.value != present.value)
}

fn set_flags(disk: &mut Tag, wanted: &DiskOptions) {
    if let Some(discard) = wanted.discard {
        disk.set("driver/@discard", if discard { "unmap" } else { "ignore" });
    }
    if let Some(is_ssd) = wanted.ssd {
        disk.set_or_remove("target/@rotation_rate", is_ssd.then_some(1));
    }
    if let Some(cache) = wanted.cache {
        disk.set("driver/@cache", cache);
    }
    for (name, limit) in limits(wanted) {
        if let Some(limit) = limit {
            disk.set_or_remove(&format!("iotune/{name}"), Some(limit).filter(|limit| *limit > 0));
        }
    }
}

impl Domain {
    /// The first that no drive has, and that `spec` gives to no further disk.
    pub fn free_slot(&self, bus: Bus, spec: &VmSpec) -> Result<String> {
        let is_promised = |slot: &String| spec.disks.values().any(|disk| disk.slot.as_ref() == Some(slot));
        let free = slots_on(bus).find(|slot| self.drive(slot).is_none() && !is_promised(slot));
        free.ok_or_else(|| Failed(format!("{} has no free slot on {bus}; declare fewer disks", self.name)))
    }

    /// Gives a drive the flags and limits that are wanted, and adds it, or puts it in place of the one in its slot.
    pub fn with_drive(&self, mut drive: Tag, wanted: &DiskOptions) -> Result<Self> {
        set_flags(&mut drive, wanted);
        let lacks_controller = drive.get("target/@bus") == Some("scsi") && drive.child("address").is_none();
        let had_thread = (!lacks_controller).then(|| has_thread(&drive, &self.scsi_controllers));
        let wants_thread = wanted.iothread.or(had_thread).unwrap_or(false);
        let domain = match drive.get("target/@bus") {
            _ if had_thread == Some(wants_thread) => self.clone(),
            Some("scsi") => self.connect_to_scsi(&mut drive, wants_thread)?,
            _ if wants_thread => {
                let (domain, thread) = self.with_idle_thread()?;
                drive.set("driver/@iothread", thread);
                domain
            }
            _ => {
                drive.remove("driver/@iothread");
                self.clone()
            }
        };
        match domain.drive(drive.get("target/@dev").unwrap_or_default()) {
            Some(old) => domain.with_replaced(&old.place, drive),
            None => domain.with_device(drive),
        }
    }

    /// Cloud kernels have no driver for q35's SATA, and the installers of other systems may have none for virtio.
    pub fn with_cdrom(&self, path: &str, spec: &VmSpec, boots: bool) -> Result<Self> {
        let bus = if spec.lacks_cloud_init { Bus::Sata } else { Bus::Scsi };
        let drive = Tag::new("disk").with("@device", "cdrom").with("driver/@name", "qemu").with("readonly", "");
        let mut drive = with_source(drive, Some(path), DiskFormat::Raw)
            .with("target/@dev", self.free_slot(bus, spec)?)
            .with("target/@bus", bus);
        // The firmware passes over the disk for as long as that is empty.
        let last = self.drives.iter().filter_map(Drive::boot_order).max();
        drive.set_or_remove("boot/@order", last.filter(|_| boots).map(|last| last + 1));
        self.with_drive(drive, &DiskOptions::default())
    }

    /// Left to itself, libvirt adds a kind of controller that cloud kernels have no driver for.
    fn connect_to_scsi(&self, drive: &mut Tag, wants_thread: bool) -> Result<Self> {
        let (domain, controller) = self.with_scsi_controller(wants_thread)?;
        // Each slot has a unit of its own, so that a new disk never gets one that the running guest still uses.
        let slot = drive.get("target/@dev").unwrap_or_default();
        let usual = slots_on(Bus::Scsi).position(|other| other == slot).unwrap_or(0);
        let taken = domain.units_on(controller);
        let unit = (usual..).find(|unit| !taken.contains(unit)).unwrap_or(usual);
        drive.remove("address");
        drive.push(Tag::new("address").with("@type", "drive").with("@controller", controller).with("@unit", unit));
        Ok(domain)
    }

    /// Disks without a thread share a controller. One with a thread has a controller to itself.
    fn with_scsi_controller(&self, wants_thread: bool) -> Result<(Self, u32)> {
        let fits = |controller: &&Tag| {
            controller.get("@model") == Some("virtio-scsi")
                && controller.get("driver/@iothread").is_some() == wants_thread
        };
        let mut fitting =
            self.scsi_controllers.iter().filter(fits).filter_map(|controller| controller.number("@index"));
        if let Some(index) = fitting.find(|index| !wants_thread || self.units_on(*index).is_empty()) {
            return Ok((self.clone(), index));
        }
        let last: Option<u32> = self.scsi_controllers.iter().filter_map(|controller| controller.number("@index")).max();
        let index = last.map_or(0, |last| last + 1);
        let controller =
            Tag::new("controller").with("@type", "scsi").with("@index", index).with("@model", "virtio-scsi");
        if !wants_thread {
            return Ok((self.with_device(controller)?, index));
        }
        let (domain, thread) = self.with_idle_thread()?;
        Ok((domain.with_device(controller.with("driver/@iothread", thread))?, index))
    }

    fn units_on(&self, controller: u32) -> Vec<usize> {
        let on_scsi = self.drives.iter().filter(|drive| drive.options.bus == Some(Bus::Scsi));
        let on_it = on_scsi.filter(|drive| drive.tag.number("address/@controller") == Some(controller));
        on_it.filter_map(|drive| drive.tag.number("address/@unit")).collect()
    }

    fn with_idle_thread(&self) -> Result<(Self, u32)> {
        let devices = self.drives.iter().map(|drive| &drive.tag).chain(&self.scsi_controllers);
        let busy: Vec<u32> = devices.filter_map(|device| device.number("driver/@iothread")).collect();
        match self.io_threads.iter().find(|thread| !busy.contains(thread)) {
            Some(idle) => Ok((self.clone(), *idle)),
            None => self.with_text("iothreads", self.io_threads.len() + 1)?.with_idle_thread(),
        }
    }
}
