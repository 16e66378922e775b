//! A VM as it is declared.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use fleetd_shared::units::Size;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::setting::is_default;
use super::{Addressing, BackupJob, Disk, DiskOptions, Ha, Image, Link, Nic, PciOptions};
use crate::providers::GuestId;

const DEFAULT_SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(300);

/// A declaration with its profile, flavor and networks filled in. What is `None` stays as the template has it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct VmSpec {
    pub site: String,
    /// The name that the hypervisor shows.
    pub name: String,
    /// The declared node, or else the one that the plan chose for it.
    pub node: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub node_was_chosen: bool,
    /// Its number in a range of names.
    #[serde(skip_serializing_if = "is_default")]
    pub index: Option<usize>,
    #[serde(skip_serializing_if = "is_default")]
    pub description: Option<String>,
    #[serde(rename = "vmid")]
    pub guest_id: Option<GuestId>,
    /// A name or an id.
    pub template: Option<String>,
    /// What to build the template from, if it is missing.
    pub image: Option<Image>,
    /// An unattended installer, in place of a template.
    pub installer: Option<Image>,
    /// An ISO that stays in. Without a template or an installer, the VM starts from it.
    #[serde(skip_serializing_if = "is_default")]
    pub cdrom: Option<Image>,
    /// Set for a VM that someone else made, in place of a template.
    pub imported: bool,
    pub linked: bool,
    pub firmware: Option<Firmware>,
    /// In each socket.
    pub cores: Option<u32>,
    pub sockets: Option<u32>,
    pub cpu: Option<String>,
    pub memory: Option<Size>,
    /// The least memory that the hypervisor leaves it. Zero switches ballooning off.
    pub balloon: Option<Size>,
    /// The boot disk's size.
    pub disk: Option<Size>,
    #[serde(skip_serializing_if = "is_default")]
    pub boot_disk: DiskOptions,
    /// Further disks, by name.
    pub disks: BTreeMap<String, Disk>,
    /// In the hypervisor's order. Any that the VM has beyond these are left alone.
    pub nics: Vec<Nic>,
    /// Set if the first NIC is an entry of `nics`, and so goes when that does. One from `network` is only left as it is.
    #[serde(skip_serializing_if = "is_default")]
    pub lists_first_nic: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub tpm: Option<bool>,
    /// By the names of their mappings, as is `usb`.
    #[serde(skip_serializing_if = "is_default")]
    pub pci: BTreeMap<String, PciOptions>,
    #[serde(skip_serializing_if = "is_default")]
    pub usb: BTreeSet<String>,
    pub tags: BTreeSet<String>,
    pub pool: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub ha: Option<Ha>,
    /// The jobs that back it up, by name.
    #[serde(skip_serializing_if = "is_default")]
    pub backups: BTreeMap<String, BackupJob>,
    pub start_at_boot: Option<bool>,
    pub power: Option<Power>,
    /// As declared. `time_to_shut_down` adds the default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shutdown_timeout: Option<Duration>,
    /// The provider's own settings.
    pub options: BTreeMap<String, String>,
    /// Fields that are set at creation, and left to others after that.
    pub ignore: BTreeSet<String>,
    pub protect: bool,
    /// Whether its token alone admits its key.
    pub auto_accept: bool,
    /// Set for a VM that will never run an agent.
    pub agentless: bool,
    pub family: Family,
    /// The family's template with the names, the users and the user's own cloud-config. It holds no token.
    pub cloud_config: String,
    /// The user's own network-config, in place of the one that follows from `nics`.
    #[serde(skip_serializing_if = "is_default")]
    pub network_config: Option<String>,
    /// Set for an appliance, which gets no first-boot data.
    #[serde(skip_serializing_if = "is_default")]
    pub lacks_cloud_init: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Family {
    #[default]
    Debian,
    Redhat,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Firmware {
    Bios,
    Uefi,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Power {
    Running,
    Stopped,
}

impl VmSpec {
    /// How long the guest is waited for, once it has been asked to shut down.
    pub fn time_to_shut_down(&self) -> Duration {
        self.shutdown_timeout.unwrap_or(DEFAULT_SHUTDOWN_TIMEOUT)
    }

    /// Each static address, with the link that it is on.
    pub fn addresses(&self) -> impl Iterator<Item = (IpAddr, &Link)> {
        let of =
            |nic: &Nic| [Some(nic.addressing), nic.addressing6].into_iter().flatten().filter_map(Addressing::address);
        self.nics.iter().flat_map(move |nic| of(nic).map(move |address| (address, &nic.link)))
    }

    pub fn macs(&self) -> impl Iterator<Item = &String> {
        self.nics.iter().filter_map(|nic| nic.link.mac.as_ref())
    }

    /// The first NIC's own.
    pub fn address(&self) -> Option<IpAddr> {
        self.nics.first()?.addressing.address()
    }

    /// Whether both have one static address on one link.
    pub fn address_clashes(&self, other: &Self) -> bool {
        let clashes = |(own, link): (IpAddr, &Link)| {
            other.addresses().any(|(address, on)| address == own && (&on.bridge, on.vlan) == (&link.bridge, link.vlan))
        };
        self.site == other.site && self.addresses().any(clashes)
    }

    /// Its template's image, its installer and its CD-ROM, as far as it has them.
    pub fn images(&self) -> impl Iterator<Item = &Image> {
        self.image.iter().chain(&self.installer).chain(&self.cdrom)
    }

    /// What is still fleetd's to keep, once the VM exists.
    pub fn without_ignored(&self) -> Self {
        let mut spec = self.clone();
        for field in &self.ignore {
            match field.as_str() {
                "cores" => spec.cores = None,
                "sockets" => spec.sockets = None,
                "cpu" => spec.cpu = None,
                "memory" => spec.memory = None,
                "balloon" => spec.balloon = None,
                "disk" => (spec.disk, spec.boot_disk) = (None, DiskOptions::default()),
                "description" => spec.description = None,
                "cdrom" => spec.cdrom = None,
                "disks" => spec.disks.clear(),
                "nics" => spec.nics.clear(),
                "tags" => spec.tags.clear(),
                "pool" => spec.pool = None,
                "start_at_boot" => spec.start_at_boot = None,
                "power" => spec.power = None,
                "options" => spec.options.clear(),
                _ => {}
            }
        }
        spec
    }
}

/// One name for each CPU type that has two, so that either may be written on any site.
pub(crate) fn cpu_name(written: &str) -> &str {
    match written {
        "host-passthrough" => "host",
        "maximum" => "max",
        other => other,
    }
}
