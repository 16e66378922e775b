//! A VM or a container as it is declared.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use fleetd_shared::units::Size;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::setting::is_default;
use super::{Addressing, BackupJob, Container, Disk, DiskOptions, GuestKind, Ha, Image, Link, Nic, PciOptions, Step};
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
    #[serde(skip_serializing_if = "is_default")]
    pub startup: Startup,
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
    /// A container's has only the users, and is empty without any.
    pub cloud_config: String,
    /// The user's own network-config, in place of the one that follows from `nics`.
    #[serde(skip_serializing_if = "is_default")]
    pub network_config: Option<String>,
    /// Set for an appliance, which gets no first-boot data, and for a container.
    #[serde(skip_serializing_if = "is_default")]
    pub lacks_cloud_init: bool,
    /// `None` for a VM.
    #[serde(skip_serializing_if = "is_default")]
    pub container: Option<Container>,
}

/// Its place among the guests that start with their node.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Startup {
    pub order: Option<u32>,
    /// The seconds that the next one waits.
    pub delay: Option<u32>,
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
    pub fn kind(&self) -> GuestKind {
        if self.container.is_some() { GuestKind::Container } else { GuestKind::Vm }
    }

    /// The step that takes its first-boot data, if it gets any.
    pub fn first_boot_step(&self) -> Option<Step> {
        match self.kind() {
            GuestKind::Vm => (!self.lacks_cloud_init).then_some(Step::Seed),
            GuestKind::Container => self.runs_commands_at_first_boot().then_some(Step::Prepare),
        }
    }

    /// For a container: whether it gets an agent or a user.
    pub fn runs_commands_at_first_boot(&self) -> bool {
        !self.agentless || !self.cloud_config.is_empty()
    }

    /// Like `disks.data`, or `mounts./srv/data`.
    pub fn field_of_disk(&self, name: &str) -> String {
        format!("{}.{name}", self.kind().disks_field())
    }

    /// Those of the first NIC that has any, with spaces between.
    pub fn name_servers(&self) -> Option<String> {
        let nic = self.nics.iter().find(|nic| !nic.dns.is_empty())?;
        Some(nic.dns.iter().map(ToString::to_string).collect::<Vec<_>>().join(" "))
    }

    pub fn search_domain(&self) -> Option<&String> {
        self.nics.first()?.search_domain.as_ref()
    }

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
                "start_order" => spec.startup = Startup::default(),
                "options" => spec.options.clear(),
                _ => {}
            }
            match (field.as_str(), &mut spec.container) {
                ("swap", Some(container)) => container.swap = None,
                ("features", Some(container)) => container.features.clear(),
                ("disks", Some(container)) => container.binds.clear(),
                ("devices", Some(container)) => container.devices.clear(),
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
