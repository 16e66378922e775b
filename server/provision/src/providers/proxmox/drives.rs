//! A drive as a VM's configuration has it. There is no I/O here.

use std::fmt;

use fleetd_shared::units::{GIB, Size};

use super::properties::Properties;
use crate::vm::{Bus, Cache, DiskFormat, DiskOptions};

pub(super) const EMPTY_CDROM: &str = "none,media=cdrom";

/// `None` for a key that is no slot.
pub(super) fn bus_of(slot: &str) -> Option<Bus> {
    let name = slot.trim_end_matches(|c: char| c.is_ascii_digit());
    Bus::named(name).filter(|_| name.len() < slot.len())
}

/// The slots that a disk can have. The last two on SCSI are for first-boot data, and `ide2` is the usual CD-ROM.
pub(super) fn slots_on(bus: Bus) -> impl Iterator<Item = String> {
    let count = match bus {
        Bus::Scsi => 29,
        Bus::Virtio => 16,
        Bus::Sata => 6,
        Bus::Ide => 2,
    };
    (0..count).map(move |number| format!("{bus}{number}"))
}

/// Like `local-lvm:vm-100-disk-0,discard=on,size=8G`.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Drive(Properties);

impl Drive {
    pub fn parse(text: &str) -> Self {
        Self(Properties::parse(text))
    }

    /// One that Proxmox is to allocate. It takes whole GiB, and a resize then makes up the rest.
    pub fn allocation(storage: &str, size: Size, format: Option<DiskFormat>) -> Self {
        let mut drive = Self::parse(&format!("{storage}:{}", (size.0 / GIB).max(1)));
        drive.0.update("format", format.map(|format| format.to_string()));
        drive
    }

    pub fn cdrom(volume: &str) -> Self {
        Self::parse(&format!("{volume},media=cdrom"))
    }

    /// One with the same flags, for which Proxmox is to copy the volume.
    pub fn copy_onto(&self, storage: &str, format: Option<DiskFormat>) -> Self {
        let mut copy = self.0.clone();
        copy.set_main("file", &format!("{storage}:0"));
        copy.set("size", None);
        copy.set("format", format.map(|format| format.to_string()));
        copy.set("import-from", Some(self.volume().into()));
        Self(copy)
    }

    pub fn volume(&self) -> &str {
        self.0.main("file").unwrap_or_default()
    }

    pub fn storage(&self) -> Option<&str> {
        self.volume().split_once(':').map(|(storage, _)| storage).filter(|storage| !storage.starts_with('/'))
    }

    /// Like `vm-100-disk-0.qcow2`.
    fn name(&self) -> &str {
        self.volume().rsplit([':', '/']).next().unwrap_or_default()
    }

    /// The id of the VM that the volume was made for.
    pub fn owner(&self) -> Option<u32> {
        self.name().strip_prefix("vm-")?.split('-').next()?.parse().ok()
    }

    /// Proxmox copies an EFI disk only if these are spelled out.
    pub fn with_efi_defaults(mut self) -> Self {
        for (key, default) in [("efitype", "2m"), ("pre-enrolled-keys", "0")] {
            let value = self.0.get(key).unwrap_or(default).to_owned();
            self.0.set(key, Some(value));
        }
        self
    }

    /// Whether writing it makes a volume.
    pub fn allocates(&self) -> bool {
        self.volume().split_once(':').is_some_and(|(_, size)| size == "cloudinit" || size.parse::<f64>().is_ok())
    }

    pub fn size(&self) -> Option<Size> {
        Size::parse(self.0.get("size")?, 1).ok()
    }

    pub fn is_cloud_init(&self) -> bool {
        let name = self.name().split('.').next().unwrap_or_default();
        self.volume().ends_with(":cloudinit") || (name.starts_with("vm-") && name.ends_with("-cloudinit"))
    }

    pub fn is_cdrom(&self) -> bool {
        self.0.get("media") == Some("cdrom") || self.is_cloud_init()
    }

    /// Whether someone has declared that every node has this path.
    pub fn is_marked_shared(&self) -> bool {
        self.0.flag("shared") == Some(true)
    }

    /// What is in a CD-ROM drive.
    pub fn medium(&self) -> Option<&str> {
        Some(self.volume()).filter(|volume| *volume != "none")
    }

    pub fn holds_first_boot_data(&self) -> bool {
        let volume = self.volume();
        self.is_cloud_init() || (volume.contains(":iso/fleetd-") && !volume.contains(":iso/fleetd-image-"))
    }

    pub fn options(&self, slot: &str) -> DiskOptions {
        let Self(drive) = self;
        let ending = self.volume().rsplit_once('.').map(|(_, ending)| ending);
        let iops = |key| Some(drive.get(key).and_then(|count| count.parse().ok()).unwrap_or(0));
        DiskOptions {
            storage: self.storage().map(String::from),
            bus: bus_of(slot),
            format: drive.get("format").or(ending).and_then(DiskFormat::named).or(Some(DiskFormat::Raw)),
            discard: Some(drive.flag("discard").unwrap_or(false)),
            ssd: Some(drive.flag("ssd").unwrap_or(false)),
            iothread: Some(drive.flag("iothread").unwrap_or(false)),
            cache: drive.get("cache").and_then(Cache::named).or(Some(Cache::None)),
            backup: Some(drive.flag("backup").unwrap_or(true)),
            replicate: Some(drive.flag("replicate").unwrap_or(true)),
            read_rate: Some(drive.rate("mbps_rd")),
            write_rate: Some(drive.rate("mbps_wr")),
            read_iops: iops("iops_rd"),
            write_iops: iops("iops_wr"),
        }
    }

    pub fn with_serial(mut self, name: &str) -> Self {
        self.0.set("serial", Some(name.into()));
        self
    }

    /// With those of the options that a running VM takes at once.
    pub fn with_live_options(mut self, wanted: &DiskOptions) -> Self {
        let Self(drive) = &mut self;
        drive.set_flag("backup", wanted.backup, true);
        drive.set_flag("replicate", wanted.replicate, true);
        drive.set_rate("mbps_rd", wanted.read_rate);
        drive.set_rate("mbps_wr", wanted.write_rate);
        for (key, count) in [("iops_rd", wanted.read_iops), ("iops_wr", wanted.write_iops)] {
            match count {
                Some(0) => drive.set(key, None),
                count => drive.update(key, count.map(|count| count.to_string())),
            }
        }
        self
    }

    pub fn with_options(self, wanted: &DiskOptions) -> Self {
        let Self(mut drive) = self.with_live_options(wanted);
        if let Some(discard) = wanted.discard.filter(|wanted| *wanted != drive.flag("discard").unwrap_or(false)) {
            drive.set("discard", discard.then(|| "on".into()));
        }
        drive.set_flag("ssd", wanted.ssd, false);
        drive.set_flag("iothread", wanted.iothread, false);
        if let Some(cache) = wanted.cache.filter(|wanted| wanted.to_string() != drive.get("cache").unwrap_or("none")) {
            drive.set("cache", (cache != Cache::None).then(|| cache.to_string()));
        }
        Self(drive)
    }

    /// Without the keys that Proxmox refuses in this slot.
    pub fn fitted_to(mut self, slot: &str) -> Self {
        const KEYS: [(&str, &[Bus]); 9] = [
            ("ssd", &[Bus::Scsi, Bus::Sata, Bus::Ide]),
            ("wwn", &[Bus::Scsi, Bus::Sata, Bus::Ide]),
            ("iothread", &[Bus::Scsi, Bus::Virtio]),
            ("ro", &[Bus::Scsi, Bus::Virtio]),
            ("queues", &[Bus::Scsi]),
            ("scsiblock", &[Bus::Scsi]),
            ("vendor", &[Bus::Scsi]),
            ("product", &[Bus::Scsi]),
            ("model", &[Bus::Ide]),
        ];
        for (key, _) in KEYS.iter().filter(|(_, buses)| bus_of(slot).is_some_and(|bus| !buses.contains(&bus))) {
            self.0.set(key, None);
        }
        self
    }
}

impl fmt::Display for Drive {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_written_reads_back_and_a_default_is_no_change() {
        let plain = Drive::parse("tank:100/vm-100-disk-0.qcow2,aio=threads,size=8G");
        let defaults = plain.options("scsi0");
        assert_eq!((defaults.format, defaults.backup), (Some(DiskFormat::Qcow2), Some(true)));
        assert_eq!(plain.clone().with_options(&defaults), plain);

        let wanted = DiskOptions {
            discard: Some(true),
            ssd: Some(true),
            cache: Some(Cache::Writeback),
            backup: Some(false),
            read_rate: Some(Size(12_595 * 1024)),
            write_iops: Some(300),
            ..defaults.clone()
        };
        let changed = plain.clone().with_options(&wanted);
        assert_eq!(changed.options("scsi0"), wanted);
        assert!(!changed.clone().fitted_to("virtio0").to_string().contains("ssd"));
        assert_eq!(changed.with_options(&defaults), plain);
    }
}
