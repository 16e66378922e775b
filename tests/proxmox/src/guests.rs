//! What runs inside the VMs, and which disk's system that is.

use crate::properties::{has_image, is_cdrom, is_iso, volume_of};
use crate::{Cluster, Containers, Disk, Kind, Seed, Shared, Snapshot, Vm, iso};

/// What is inside the VMs. A migration does not concern it: the guest just goes on running.
pub trait Guests: Send + Sync {
    /// Not called for a VM that has nothing to boot from.
    fn start(&self, boot: &Boot) -> Result<(), String>;

    /// Returns once the guest is off.
    fn stop(&self, vmid: u32, gracefully: bool);

    fn destroy(&self, vmid: u32);

    /// The guest, which is off, boots from another disk from now on. Both are [`Disk::identity`]s. A disk that it has
    /// not booted from before holds a new system.
    fn change_system(&self, _vmid: u32, _old: &str, _new: &str) {}

    /// The guest may be running.
    fn snapshot(&self, _vmid: u32, _name: &str) {}

    /// The guest is off.
    fn roll_back(&self, _vmid: u32, _name: &str) {}

    /// A running guest's disk has grown.
    fn resize(&self, _vmid: u32, _slot: &str, _bytes: u64) {}

    /// Runs a command for the guest agent, and returns its exit code and output.
    fn exec(&self, _vmid: u32, _command: &[String], _input: &str) -> (i32, String) {
        (127, String::new())
    }

    /// The methods above are never called for a container.
    fn containers(&self) -> Option<&dyn Containers> {
        None
    }
}

/// VMs that are only configuration.
pub struct NoGuests;

impl Guests for NoGuests {
    fn start(&self, _: &Boot) -> Result<(), String> {
        Ok(())
    }

    fn stop(&self, _: u32, _: bool) {}

    fn destroy(&self, _: u32) {}
}

pub struct Boot {
    pub vmid: u32,
    pub memory_mib: u64,
    pub disk_bytes: u64,
    pub mac: String,
    pub bridge: String,
    /// The ISO that the seed comes from, if it comes from one.
    pub seed_iso: Option<Vec<u8>>,
    /// From the cloud-init drive, or else from an ISO labelled `cidata`. `None` without either, and no error says so.
    pub seed: Option<Seed>,
}

impl Vm {
    /// Without a `boot` key, the firmware tries the usual devices.
    fn boot_drives(&self) -> Vec<&String> {
        let order = if self.config.contains_key("boot") { self.boot_order() } else { self.default_boot_order() };
        self.drives_in(&order)
    }

    fn drives_in(&self, order: &[String]) -> Vec<&String> {
        order.iter().filter_map(|slot| self.drives().find(|(key, _)| *key == slot)).map(|(_, drive)| drive).collect()
    }
}

impl Cluster {
    /// The first drive in the boot order that has a system.
    pub(crate) fn system_drive<'a>(&self, vm: &'a Vm) -> Option<&'a String> {
        let has_system =
            |drive: &&String| has_image(drive) && !is_cdrom(drive) && !self.content(volume_of(drive)).is_blank;
        vm.boot_drives().into_iter().find(has_system)
    }

    pub(crate) fn system_of(&self, vm: &Vm) -> Option<String> {
        Some(self.content(volume_of(self.system_drive(vm)?)).identity)
    }

    /// A VM that a test has planted has the system of the disk that it has now, before any change.
    pub(crate) fn note_systems(&mut self) {
        let unknown = self.vms.iter().filter(|(_, vm)| vm.system.is_none());
        let found: Vec<_> = unknown.map(|(vmid, vm)| (*vmid, self.system_of(vm))).collect();
        for (vmid, system) in found {
            self.vms.entry(vmid).and_modify(|vm| vm.system = system);
        }
    }

    /// A VM with no system installs one at once, from any ISO in its boot order that is no seed.
    pub(crate) fn install_system(&mut self, vm: &Vm) {
        let is_installer = |drive: &&String| {
            is_iso(drive) && self.file(&vm.node, volume_of(drive)).is_ok_and(|image| iso::seed(image).is_none())
        };
        let drives = vm.boot_drives();
        if self.system_drive(vm).is_some() || !drives.iter().any(is_installer) {
            return;
        }
        if let Some(drive) = drives.iter().find(|drive| has_image(drive) && !is_cdrom(drive)) {
            self.set_content(volume_of(drive), Disk { is_blank: false, ..self.content(volume_of(drive)) });
        }
    }
}

impl Shared {
    pub(crate) fn stop_guest(&self, vmid: u32, gracefully: bool) {
        if self.cluster().kind_of(vmid) == Kind::Vm {
            return self.guests.stop(vmid, gracefully);
        }
        self.cluster().consoles.close(vmid);
        if let Some(containers) = self.guests.containers() {
            containers.stop(vmid, gracefully);
        }
    }

    pub(crate) fn snapshot_guest(&self, vmid: u32, name: &str) {
        if self.cluster().kind_of(vmid) == Kind::Vm {
            return self.guests.snapshot(vmid, name);
        }
        let boot = self.cluster().container_boot(vmid);
        if let Some((containers, boot)) = self.guests.containers().zip(boot) {
            containers.snapshot(vmid, &Vec::from_iter(boot.volumes.into_values()), name);
        }
    }

    pub(crate) fn roll_back_guest(&self, vmid: u32, snapshot: &Snapshot) {
        if self.cluster().kind_of(vmid) == Kind::Vm {
            return self.guests.roll_back(vmid, &snapshot.name);
        }
        if let Some(containers) = self.guests.containers() {
            snapshot.disks.values().for_each(|disk| containers.roll_back(&disk.identity, &snapshot.name));
        }
    }

    /// Tells the guests if the VM now has another disk's system.
    pub(crate) fn change_system(&self, vmid: u32, system: Option<String>) -> Result<(), String> {
        let Some(new) = system else { return Ok(()) };
        let old = self.cluster().vm(vmid)?.system.replace(new.clone());
        if let Some(old) = old.filter(|old| *old != new) {
            self.guests.change_system(vmid, &old, &new);
        }
        Ok(())
    }
}
