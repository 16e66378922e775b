//! What was applied once and is no longer declared, and so is to be taken from the VM.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{Container, Image, VmSpec};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Dropped {
    pub tags: BTreeSet<String>,
    /// The slots of disks to erase.
    pub disks: BTreeSet<String>,
    /// The numbers of NICs.
    pub nics: BTreeSet<usize>,
    /// The ISO to take out. Another may take its place.
    pub cdrom: Option<Image>,
    /// The names of mappings, as in `usb`.
    pub pci: BTreeSet<String>,
    pub usb: BTreeSet<String>,
    /// Only a rebuild erases a TPM, since it may hold the keys to the disks.
    pub tpm: bool,
    pub ha: bool,
    /// The names of backup jobs.
    pub backups: BTreeSet<String>,
    /// Of a container, as are the next two, which have paths inside it.
    pub features: BTreeSet<String>,
    pub binds: BTreeSet<String>,
    pub devices: BTreeSet<String>,
}

impl Dropped {
    /// Adds what `old` has and `new` lacks, and takes back what `new` has again.
    pub fn between(mut self, old: &VmSpec, new: &VmSpec) -> Self {
        let minds = |field: &str| !new.ignore.contains(field);
        let slots = |spec: &VmSpec| spec.disks.values().filter_map(|disk| disk.slot.clone()).collect::<BTreeSet<_>>();
        self.tags.extend(old.tags.iter().cloned());
        self.tags.retain(|tag| !new.tags.contains(tag) && minds("tags"));
        self.disks.extend(slots(old));
        self.disks.retain(|slot| !slots(new).contains(slot) && minds("disks"));
        self.nics.extend(usize::from(!old.lists_first_nic)..old.nics.len());
        self.nics.retain(|number| *number >= new.nics.len() && minds("nics"));
        self.pci.extend(old.pci.keys().cloned());
        self.pci.retain(|mapping| !new.pci.contains_key(mapping));
        self.usb.extend(old.usb.iter().cloned());
        self.usb.retain(|mapping| !new.usb.contains(mapping));
        self.backups.extend(old.backups.keys().cloned());
        self.backups.retain(|job| !new.backups.contains_key(job));
        self.cdrom = self.cdrom.or(old.cdrom.clone()).filter(|iso| Some(iso) != new.cdrom.as_ref() && minds("cdrom"));
        self.ha = (self.ha || old.ha.is_some()) && new.ha.is_none();
        if let Some((old, container)) = old.container.as_ref().zip(new.container.as_ref()) {
            self.of_container(old, container, minds);
        }
        self
    }

    fn of_container(&mut self, old: &Container, new: &Container, minds: impl Fn(&str) -> bool) {
        self.features.extend(old.features_on().into_iter().map(String::from));
        self.features.retain(|name| !new.features.contains_key(name) && minds("features"));
        self.binds.extend(old.binds.keys().cloned());
        self.binds.retain(|path| !new.binds.contains_key(path) && minds("disks"));
        self.devices.extend(old.devices.keys().cloned());
        self.devices.retain(|path| !new.devices.contains_key(path) && minds("devices"));
    }
}
