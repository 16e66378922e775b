//! A VM's disks.

use std::fmt;

use fleetd_shared::text::json_name;
use fleetd_shared::units::Size;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::setting::{Setting, UNLIMITED, When, rate};

/// A disk besides the boot disk.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Disk {
    pub size: Size,
    /// Like `scsi1` or `vdb`. The plan chooses it, and only a rebuild onto another bus changes it. In a container
    /// it is the path that the volume is mounted at.
    pub slot: Option<String>,
    #[serde(flatten)]
    pub options: DiskOptions,
}

impl Disk {
    pub fn of_size(size: Size) -> Self {
        Self { size, slot: None, options: DiskOptions::default() }
    }
}

/// In a declaration, what is `None` stays as it is. In what was observed, the provider has no notion of it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct DiskOptions {
    /// A Proxmox storage or a libvirt pool. A new disk that names none gets the site's.
    pub storage: Option<String>,
    pub bus: Option<Bus>,
    pub format: Option<DiskFormat>,
    pub discard: Option<bool>,
    pub ssd: Option<bool>,
    pub iothread: Option<bool>,
    pub cache: Option<Cache>,
    pub backup: Option<bool>,
    pub replicate: Option<bool>,
    /// Each second, in whole KiB. Zero is no limit, here and in the next three.
    pub read_rate: Option<Size>,
    pub write_rate: Option<Size>,
    pub read_iops: Option<u32>,
    pub write_iops: Option<u32>,
}

impl DiskOptions {
    /// A guest may not find its disk on another bus, so that changes only with its system.
    pub fn settings(&self) -> [Setting; 13] {
        let iops = |count: u32| if count == 0 { UNLIMITED.into() } else { count.to_string() };
        [
            Setting::live("storage", self.storage.as_ref()),
            Setting::new("bus", self.bus, When::AtRebuild),
            Setting::live("format", self.format),
            Setting::at_start("discard", self.discard),
            Setting::at_start("ssd", self.ssd),
            Setting::at_start("iothread", self.iothread),
            Setting::at_start("cache", self.cache),
            Setting::live("backup", self.backup),
            Setting::live("replicate", self.replicate),
            Setting::live("read_rate", self.read_rate.map(rate)),
            Setting::live("write_rate", self.write_rate.map(rate)),
            Setting::live("read_iops", self.read_iops.map(iops)),
            Setting::live("write_iops", self.write_iops.map(iops)),
        ]
    }

    /// The flag that is switched on here, and that a disk on this bus cannot have.
    pub fn flag_unknown_to(&self, bus: Bus) -> Option<&'static str> {
        match bus {
            Bus::Virtio if self.ssd == Some(true) => Some("ssd"),
            Bus::Sata | Bus::Ide if self.iothread == Some(true) => Some("iothread"),
            _ => None,
        }
    }

    /// Whether a disk that is like `present` has to be copied to become like this.
    pub fn needs_move_from(&self, present: &Self) -> bool {
        (self.storage.is_some() && self.storage != present.storage)
            || (self.format.is_some() && self.format != present.format)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Bus {
    Scsi,
    Virtio,
    Sata,
    Ide,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum DiskFormat {
    Raw,
    Qcow2,
    Vmdk,
}

/// QEMU's cache modes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Cache {
    None,
    Directsync,
    Writethrough,
    Writeback,
    Unsafe,
}

impl Bus {
    pub fn takes_disks_live(self) -> bool {
        matches!(self, Self::Scsi | Self::Virtio)
    }
}

/// Gives an enum the names that the fleet file and the hypervisors know its values by.
macro_rules! named {
    ($kind:ty: $($value:ident),+) => {
        impl $kind {
            pub const ALL: &[Self] = &[$(Self::$value),+];

            pub fn named(name: &str) -> Option<Self> {
                Self::ALL.iter().copied().find(|value| value.to_string() == name)
            }
        }

        impl fmt::Display for $kind {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&json_name(self))
            }
        }
    };
}

named!(Bus: Scsi, Virtio, Sata, Ide);
named!(DiskFormat: Raw, Qcow2, Vmdk);
named!(Cache: None, Directsync, Writethrough, Writeback, Unsafe);
