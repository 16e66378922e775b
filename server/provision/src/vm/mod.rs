//! A VM or a container as it is declared, as fleetd remembers having made it, and the steps that change it.

mod cluster;
mod container;
mod devices;
mod disk;
mod dropped;
mod image;
mod mark;
mod nic;
mod record;
mod setting;
mod snapshot;
mod spec;
mod steps;

pub use self::cluster::{BackupJob, Ha};
pub use self::container::{Bind, Container, Device, GuestKind, IdMap, IdRange, NESTING};
pub use self::devices::PciOptions;
pub use self::disk::{Bus, Cache, Disk, DiskFormat, DiskOptions};
pub use self::dropped::Dropped;
pub use self::image::{Image, Source};
pub use self::mark::{FleetId, is_mark, own_text};
pub use self::nic::{Addressing, Link, Nic, NicOptions};
pub use self::record::{Noted, Vm};
pub use self::setting::{Setting, When};
pub use self::snapshot::{Snapshot, SnapshotName};
pub(crate) use self::spec::cpu_name;
pub use self::spec::{Family, Firmware, Power, Startup, VmSpec};
pub use self::steps::{Operation, Step};
