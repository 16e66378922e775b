//! All that was seen of a domain, and what that comes to for a plan. There is no I/O here.

use std::collections::BTreeMap;

use fleetd_shared::units::Size;

use super::devices::{Drive, Interface};
use super::domain::Domain;
use super::names::is_seed;
use crate::plan::Settings;
use crate::vm::DiskOptions;

/// A domain's lasting definition, and the one that it runs with. They are the same for one that is switched off.
pub(super) struct Located {
    pub lasting: Domain,
    pub live: Domain,
    /// Each disk's, by its slot.
    pub sizes: BTreeMap<String, Size>,
    /// That of each drive's volume, by its slot.
    pub pools: BTreeMap<String, String>,
    pub has_snapshots: bool,
}

impl Located {
    pub fn new(lasting: Domain, live: Domain) -> Self {
        Self { lasting, live, sizes: BTreeMap::new(), pools: BTreeMap::new(), has_snapshots: false }
    }

    /// The drive as a running guest has it. QEMU then holds a lock on its image.
    pub fn running_drive(&self, slot: &str) -> Option<&Drive> {
        self.live.drive(slot).filter(|_| self.live.is_running)
    }

    pub fn options_of(&self, disk: &Drive) -> DiskOptions {
        DiskOptions { storage: self.pools.get(&disk.slot).cloned(), ..disk.options.clone() }
    }

    /// What is in each CD-ROM drive but that with the first-boot data, named as a fleet file would.
    pub fn media(&self, site_pool: &str) -> BTreeMap<String, Option<String>> {
        let medium = |drive: &Drive| match self.pools.get(&drive.slot) {
            Some(pool) if pool == site_pool => Some(drive.file_name().to_owned()),
            Some(pool) => Some(format!("{pool}/{}", drive.file_name())),
            None => drive.path.clone(),
        };
        let drives = self.lasting.cdroms().filter(|drive| !is_seed(drive.file_name()));
        drives.map(|drive| (drive.slot.clone(), medium(drive))).collect()
    }

    pub fn settings(&self, site_pool: &str, start_at_boot: bool) -> Settings {
        let Self { lasting, live, sizes, .. } = self;
        let boot_slot = lasting.boot_disk().map(|disk| disk.slot.clone());
        let sized = |disk: &Drive| (disk.slot.clone(), sizes.get(&disk.slot).copied().unwrap_or(Size(0)));
        Settings {
            running: live.is_running,
            name: Some(lasting.called().clone()),
            uuid: Some(lasting.uuid.clone()),
            description: lasting.description.clone(),
            firmware: Some(lasting.firmware),
            cores: Some(lasting.cores),
            sockets: Some(lasting.sockets),
            cpu: Some(lasting.cpu.clone()),
            memory: lasting.memory,
            disk: boot_slot.as_ref().and_then(|slot| sizes.get(slot).copied()),
            boot_slot,
            disks: Some(lasting.further_disks().map(sized).collect()),
            disk_options: lasting.disks().map(|disk| (disk.slot.clone(), self.options_of(disk))).collect(),
            cdroms: Some(self.media(site_pool)),
            slots: lasting.drives.iter().chain(&live.drives).map(|drive| drive.slot.clone()).collect(),
            nics: Some(lasting.nics.iter().map(|(number, nic)| (*number, nic.link.clone())).collect()),
            tpm: Some(lasting.tpm.is_some()),
            has_snapshots: self.has_snapshots,
            has_other_storage: live.xml.contains("<hostdev")
                || live.drives.iter().any(|it| !it.is_cdrom && !it.is_own_disk),
            start_at_boot: Some(start_at_boot),
            options: Some(lasting.note.devices.iter().map(|text| ("devices".into(), text.clone())).collect()),
            pending: if live.is_running { self.pending() } else { Vec::new() },
            ..Settings::default()
        }
    }

    fn pending(&self) -> Vec<String> {
        let Self { lasting, live, .. } = self;
        let runs_with_disk = |disk: &Drive| live.disk(&disk.slot).is_some_and(|own| own.options == disk.options);
        let runs_with_nic = |nic: &Interface| {
            let Some(running) = live.nic_with(&nic.link.mac) else { return false };
            let (wanted, given) = (&nic.link.options, &running.link.options);
            // A NIC that names no MTU may get that of its network.
            nic.is_plugged_in_like(running)
                && wanted.model == given.model
                && (wanted.mtu.is_none() || wanted.mtu == given.mtu)
        };
        let differences = [
            ("name", *lasting.called() != lasting.name),
            ("cores", lasting.cores != live.cores),
            ("sockets", lasting.sockets != live.sockets),
            ("cpu", lasting.note.cpu != live.note.cpu),
            ("memory", lasting.memory != live.memory),
            ("disk", !lasting.boot_disk().is_none_or(runs_with_disk)),
            ("disks", !lasting.further_disks().all(runs_with_disk)),
            ("cdrom", lasting.cdroms().any(|drive| live.drive(&drive.slot).is_none())),
            ("nics", lasting.nics.len() != live.nics.len() || !lasting.nics.values().all(runs_with_nic)),
            ("tpm", lasting.tpm.is_some() != live.tpm.is_some()),
            ("options", lasting.note.devices != live.note.devices),
        ];
        differences.into_iter().filter(|(_, differs)| *differs).map(|(field, _)| field.into()).collect()
    }
}
