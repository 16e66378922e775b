//! The definition of a new domain, and of one that gets a new system. There is no I/O here.

use super::devices::Drive;
use super::domain::Domain;
use super::drives::{in_another_slot, new_disk};
use super::names::usual_bus_of;
use super::tag::Tag;
use super::xml::{Element, element};
use crate::providers::Result;
use crate::vm::{Bus, DiskFormat, DiskOptions, Firmware, Vm, VmSpec};

/// A q35 machine takes a device while it runs only on a port that it was started with.
const PORTS: usize = 14;
const GUEST_AGENT: &str = "org.qemu.guest_agent.0";

/// The paths of the volumes that a system starts with.
pub(super) struct System {
    pub disk: String,
    pub installer: Option<String>,
    pub seed: Option<String>,
}

pub(super) fn boot_bus(spec: &VmSpec) -> Bus {
    spec.boot_disk.bus.unwrap_or(Bus::Virtio)
}

pub(super) fn boot_format(spec: &VmSpec) -> DiskFormat {
    spec.boot_disk.format.unwrap_or(DiskFormat::Qcow2)
}

/// A machine with no drive yet.
pub(super) fn empty_machine(name: &str, uuid: &str, description: &str, has_kvm: bool) -> Result<Domain> {
    let (kind, cpu) = if has_kvm { ("kvm", "host-passthrough") } else { ("qemu", "maximum") };
    let (name, description) = (element("name", name), element("description", description));
    let ports = "<controller type='pci' model='pcie-root-port'/>".repeat(PORTS);
    Domain::parse(&format!(
        "<domain type='{kind}'>{name}<uuid>{uuid}</uuid>{description}
           <memory unit='MiB'>2048</memory><vcpu>1</vcpu><cpu mode='{cpu}'/>
           <os><type arch='x86_64' machine='q35'>hvm</type></os>
           <features><acpi/><apic/></features><clock offset='utc'/>
           <devices>
             <controller type='pci' model='pcie-root'/>{ports}
             <controller type='scsi' index='0' model='virtio-scsi'/><controller type='usb' model='none'/>
             <video><model type='vga'/></video>
             <rng model='virtio'><backend model='random'>/dev/urandom</backend></rng>
           </devices>
         </domain>"
    ))
}

impl Domain {
    /// Replaces the disk that `vm.noted` names as the old system, and no other. All else that the domain has stays.
    pub fn with_system(&self, vm: &Vm, system: &System) -> Result<Self> {
        let spec = &vm.spec;
        let is_old = |drive: &Drive| drive.path.as_ref().is_some_and(|path| vm.noted.old_system.contains(path));
        let is_empty_cdrom = |drive: &Drive| drive.is_cdrom && drive.tag.child("source").is_none();
        let domain = self.without_drives(|drive| is_old(drive) || is_empty_cdrom(drive))?;
        let domain = domain.without_boot_order()?.with_firmware(spec)?.with_basic_devices()?.with_disks_in_place(vm)?;

        let bus = boot_bus(spec);
        let mut disk = new_disk(&domain.free_slot(bus, spec)?, bus, &system.disk, boot_format(spec));
        // A guest names its virtio disks in the order of their addresses.
        let old = self.disks().find(|old| is_old(old) && bus == Bus::Virtio && old.options.bus == Some(bus));
        if let Some(address) = old.and_then(|old| old.tag.child("address")) {
            disk.push(address.clone());
        }
        let mut domain = domain.with_drive(disk.with("boot/@order", 1), &spec.boot_disk)?;
        if let Some(seed) = &system.seed {
            domain = domain.with_cdrom(seed, spec, false)?;
        }
        if let Some(installer) = &system.installer {
            domain = domain.with_cdrom(installer, spec, true)?;
        }
        Ok(domain)
    }

    /// Puts each further disk that was noted into the slot that the spec has for it.
    fn with_disks_in_place(&self, vm: &Vm) -> Result<Self> {
        let mut domain = self.clone();
        for (name, wanted) in &vm.spec.disks {
            let Some((path, slot)) = vm.noted.disks.get(name).zip(wanted.slot.as_ref()) else { continue };
            let Some(disk) = self.disks().find(|disk| disk.path.as_ref() == Some(path)) else { continue };
            if domain.drive(slot).is_none() {
                let moved = in_another_slot(disk, slot, wanted.options.bus.unwrap_or(usual_bus_of(slot)));
                domain = domain.without_drives(|drive| drive.slot == disk.slot)?;
                domain = domain.with_drive(moved.without(&["boot"]), &DiskOptions::default())?;
            }
        }
        Ok(domain)
    }

    fn without_boot_order(&self) -> Result<Self> {
        self.edited(|root, devices, edits| {
            let entries = root.at("os").into_iter().chain(devices.children()).flat_map(|parent| parent.all("boot"));
            entries.for_each(|entry| edits.replace(entry.range(), ""));
        })
    }

    fn with_firmware(&self, spec: &VmSpec) -> Result<Self> {
        let Some(firmware) = spec.firmware.filter(|firmware| *firmware != self.firmware) else {
            return Ok(self.clone());
        };
        self.edited(|root, _, edits| {
            let os = root.at("os").map_or(Tag::new("os"), Tag::copy_of);
            let mut os = os.without(&["@firmware", "firmware", "loader", "nvram"]);
            os.set_or_remove("@firmware", (firmware == Firmware::Uefi).then_some("efi"));
            // With Microsoft's keys enrolled, Secure Boot would refuse most appliances.
            if firmware == Firmware::Uefi && spec.lacks_cloud_init {
                os = os.with("firmware/feature/@name", "enrolled-keys").with("firmware/feature/@enabled", "no");
            }
            edits.put(root, "os", os.to_string());
        })
    }

    /// What a cloud image counts on, and a hand-made domain may lack.
    fn with_basic_devices(&self) -> Result<Self> {
        self.edited(|root, devices, edits| {
            if root.at("features/acpi").is_none() {
                let features = root.at("features").map_or(Tag::new("features"), Tag::copy_of);
                edits.put(root, "features", features.with("acpi", "").to_string());
            }
            if devices.at("serial").or(devices.at("console")).is_none() {
                edits.append(devices, "<serial type='pty'/><console type='pty'/>");
            }
            if devices.all("channel").all(|channel| channel.get("target/@name") != Some(GUEST_AGENT)) {
                edits.append(
                    devices,
                    format!("<channel type='unix'><target type='virtio' name='{GUEST_AGENT}'/></channel>"),
                );
            }
        })
    }
}
