//! What a provider saw.

use std::collections::{BTreeMap, BTreeSet};

use fleetd_shared::diagnostic::Problem;
use fleetd_shared::names::NodeId;
use fleetd_shared::units::Size;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::providers::GuestId;
use crate::vm::{
    Addressing, BackupJob, Bus, Container, DiskFormat, DiskOptions, Firmware, GuestKind, Ha, Link, Nic, PciOptions,
    Startup, VmSpec,
};

/// What a site looks like now.
#[derive(Debug, Default)]
pub struct Survey {
    /// The VMs that were asked about.
    pub vms: BTreeMap<NodeId, Observed>,
    /// `None` for a provider that has no templates or nodes.
    pub inventory: Option<Inventory>,
}

/// What a site has, besides our VMs.
#[derive(Debug, Clone, Default)]
pub struct Inventory {
    /// Each node's free memory, or `None` if it is offline. A provider with no cluster has one node.
    pub nodes: BTreeMap<String, Option<Size>>,
    pub templates: Vec<Template>,
    /// The VMs, templates and containers that are not ours.
    pub unmanaged: Vec<UnmanagedGuest>,
    /// Where further disks can go, in order of preference. The first one's bus is that of a disk which names none.
    pub disk_slots: Vec<(Bus, String)>,
    /// Empty if they are not known.
    pub storages: BTreeMap<String, Storage>,
    /// That of a new disk which names none.
    pub default_storage: Option<String>,
    /// Where ISOs and images go, if that matters for a VM's node.
    pub iso_storage: Option<String>,
    /// Set if first-boot data goes there, and is read at every start.
    pub snippet_storage: Option<String>,
    /// Those that exist or would be created. Like the mappings, this is `None` unless a VM names one.
    pub pools: Option<BTreeSet<String>>,
    /// Those of `pools` that do not exist yet.
    pub pools_to_create: BTreeSet<String>,
    /// The nodes that have a device for each mapping.
    pub pci_mappings: Option<BTreeMap<String, BTreeSet<String>>>,
    pub usb_mappings: Option<BTreeMap<String, BTreeSet<String>>>,
    /// The nodes on which fleetd can run commands as root.
    pub root_shells: BTreeSet<String>,
    /// Whether the login may open a guest's console.
    pub has_consoles: bool,
}

#[derive(Debug, Clone, Default)]
pub struct Storage {
    /// Those that can use it.
    pub nodes: BTreeSet<String>,
    /// Whether they all see the same volumes.
    pub is_shared: bool,
    /// Whether a job can keep copies of its disks on other nodes.
    pub can_replicate: bool,
    /// Those that a disk on it can have. Empty if it holds no disks.
    pub formats: Vec<DiskFormat>,
    pub holds_containers: bool,
    /// That of every new disk which names none, if that is sure.
    pub usual_format: Option<DiskFormat>,
    /// Whether it takes snapshots itself. On any other, only qcow2 has them.
    pub snapshots_raw_disks: bool,
    /// Whether a TPM is a raw volume on it, of which a snapshot must be taken too.
    pub holds_raw_tpm: bool,
}

impl Storage {
    pub fn holds(&self, kind: GuestKind) -> bool {
        match kind {
            GuestKind::Vm => !self.formats.is_empty(),
            GuestKind::Container => self.holds_containers,
        }
    }
}

/// What a VM can be cloned from, or a container be made from.
#[derive(Debug, Clone, Default)]
pub struct Template {
    pub kind: GuestKind,
    pub name: String,
    pub guest_id: Option<GuestId>,
    pub node: String,
    /// This and the rest are filled in only for a template that was asked about.
    pub disk: Option<Size>,
    /// That of its boot disk.
    pub bus: Option<Bus>,
    /// The slots that its drives take.
    pub slots: BTreeSet<String>,
    /// Whether all its volumes are on shared storage.
    pub shared: bool,
    /// The checksum of the image that fleetd built it from.
    pub built_from: Option<String>,
}

/// A VM, template or container that this fleet does not manage.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct UnmanagedGuest {
    pub name: Option<String>,
    #[serde(rename = "vmid")]
    pub guest_id: Option<GuestId>,
    pub node: String,
    #[serde(default)]
    pub kind: GuestKind,
    #[serde(default)]
    pub is_template: bool,
}

impl UnmanagedGuest {
    /// Whether a declaration means this guest: by its id, or by its name where there are no ids.
    pub fn is_declared_as(&self, spec: &VmSpec) -> bool {
        (self.kind, self.guest_id) == (spec.kind(), spec.guest_id)
            && (spec.guest_id.is_some() || self.name.as_ref() == Some(&spec.name))
    }

    pub fn is_called(&self, name_or_id: &str) -> bool {
        self.name.as_deref() == Some(name_or_id)
            || self.guest_id.is_some_and(|guest_id| guest_id.to_string() == name_or_id)
    }
}

/// What became of one of our VMs.
#[derive(Debug, Clone)]
pub enum Observed {
    Present(Box<Settings>),
    Absent,
    /// The VM is gone, but disks of its own are still there.
    Remains,
    /// With the reason.
    Unknown(String),
}

/// What a VM is set to, with pending changes counted as made. What the provider has no notion of is `None`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Settings {
    pub running: bool,
    pub name: Option<String>,
    pub node: Option<String>,
    pub uuid: Option<String>,
    /// With fleetd's mark.
    pub description: String,
    pub firmware: Option<Firmware>,
    pub cores: Option<u32>,
    pub sockets: Option<u32>,
    pub cpu: Option<String>,
    pub memory: Option<Size>,
    pub balloon: Option<Size>,
    /// The boot disk.
    pub disk: Option<Size>,
    pub boot_slot: Option<String>,
    /// The other disks, by slot.
    pub disks: Option<BTreeMap<String, Size>>,
    /// Those of each disk, the boot disk too, by slot. The hypervisor's defaults are filled in.
    pub disk_options: BTreeMap<String, DiskOptions>,
    /// The volume in each CD-ROM drive, by slot. A drive with first-boot data is not among them.
    pub cdroms: Option<BTreeMap<String, Option<String>>>,
    /// Every slot that has a drive, the boot disk and CD-ROMs too.
    pub slots: BTreeSet<String>,
    /// By their numbers.
    pub nics: Option<BTreeMap<usize, Link>>,
    /// What the hypervisor's own cloud-init gives each NIC.
    pub addressing: BTreeMap<usize, Addressing>,
    /// By the NICs' numbers. Set where the hypervisor gives a guest its addresses at each start, and with them the next two.
    pub ip_settings: Option<BTreeMap<usize, Nic>>,
    pub name_servers: Option<String>,
    pub search_domain: Option<String>,
    pub container: Option<Container>,
    #[serde(skip)]
    pub abilities: Abilities,
    pub tpm: Option<bool>,
    /// By the names of their mappings, as is `usb`.
    pub pci: Option<BTreeMap<String, PciOptions>>,
    pub usb: Option<BTreeSet<String>>,
    pub tags: Option<BTreeSet<String>>,
    /// This and `backups` are looked at only if some VM declares them, or once did.
    pub ha: Option<HaStatus>,
    /// This fleet's jobs that take it, by name.
    pub backups: Option<BTreeMap<String, BackupJob>>,
    pub has_snapshots: bool,
    /// Whether it may write to anything but its own disks, such as a device that is passed through.
    #[serde(default)]
    pub has_other_storage: bool,
    /// Whether its boot disk is a volume that someone else has attached.
    #[serde(default)]
    pub boots_foreign_volume: bool,
    /// What keeps it from moving to any other node.
    #[serde(skip)]
    pub obstacles_to_moving: Vec<Problem>,
    /// Empty for a VM that is in none.
    pub pool: Option<String>,
    pub start_at_boot: Option<bool>,
    pub startup: Option<Startup>,
    /// All of the provider's own settings, if it can change them in place.
    #[serde(skip)]
    pub options: Option<BTreeMap<String, String>>,
    /// The options that a running VM takes at once.
    #[serde(skip)]
    pub live_options: &'static [&'static str],
    /// Whether the hypervisor itself refuses to destroy it.
    pub protected: bool,
    /// Settings that wait for the VM to be restarted.
    pub pending: Vec<String>,
}

/// What a guest can take while it runs.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Abilities {
    /// Other cores and memory.
    pub resizes: bool,
    /// Another name.
    pub renames: bool,
    /// A move to another node, and any change to a disk other than its growth.
    pub moves: bool,
}

/// Those of a VM.
impl Default for Abilities {
    fn default() -> Self {
        Self { resizes: false, renames: true, moves: true }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum HaStatus {
    Absent,
    /// It carries this fleet's mark.
    Ours(Ha),
    /// The entry is ours, and someone else says which nodes it has.
    PartlyOurs(Ha),
    Theirs(Ha),
}

impl HaStatus {
    pub fn ha(&self) -> Option<&Ha> {
        match self {
            Self::Absent => None,
            Self::Ours(ha) | Self::PartlyOurs(ha) | Self::Theirs(ha) => Some(ha),
        }
    }
}
