//! Writes a VM's settings: only what is declared and differs.

use fleetd_shared::units::MIB;

use super::config::Config;
use super::devices::{self, TPM};
use super::drives::{Drive, EMPTY_CDROM};
use super::observe::{Located, name_key};
use super::writes::Writes;
use super::{Proxmox, nics};
use crate::plan::{option_holds, wanted_tags};
use crate::providers::ProviderError::Failed;
use crate::providers::{Result, StepInput};
use crate::vm::{Dropped, GuestKind, Image, Link, Vm, VmSpec, own_text};

/// Where a new CD-ROM drive goes. Every installer has a driver for IDE.
pub(super) const CDROM_SLOTS: [&str; 6] = ["ide2", "ide3", "ide0", "ide1", "sata5", "sata4"];

impl Proxmox {
    /// For a volume that names no storage: the site's, or else that of the boot disk.
    pub(super) fn disk_storage(&self, config: &Config) -> Result<String> {
        let own = || Some(config.boot_disk()?.1.storage()?.into());
        let storage = self.site.storage.clone().or_else(own);
        storage.ok_or_else(|| Failed("there is no storage for a new drive; give the site a `storage`".into()))
    }

    /// For the small volumes that belong with the system, and must be able to go wherever that can.
    pub(super) fn system_storage(&self, config: &Config, spec: &VmSpec) -> Result<String> {
        spec.boot_disk.storage.clone().map_or_else(|| self.disk_storage(config), Ok)
    }

    pub(super) async fn configure(&self, vm: &mut Vm, input: &StepInput) -> Result<()> {
        let StepInput { wanted, dropped, .. } = input;
        // A restore that failed halfway may have left a disk detached, which must not be made anew.
        if !vm.noted.disks.is_empty() && vm.noted.old_system.is_empty() {
            self.attach_noted_disks(self.ours(vm).await?, vm).await?;
            vm.noted.disks.clear();
        }
        let located = self.ours(vm).await?;
        let config = &located.config;
        let mut writes = Writes::default();
        resources(config, wanted, &mut writes);
        self.labels(vm, &located, wanted, dropped, &mut writes);
        self.links(&located, wanted, dropped, &mut writes).await?;
        self.new_drives(config, wanted, &mut writes)?;
        devices::differences(config, wanted, dropped, &mut writes)?;
        startup(config, wanted, &mut writes);
        writes.add(options(config, wanted, |_| true));
        let located = self.change(located, writes).await?;
        let located = self.change_cdrom(located, input).await?;
        self.join_pool(&located, wanted).await?;
        self.configure_disks(located, wanted, dropped).await
    }

    pub(super) fn labels(&self, vm: &Vm, located: &Located, wanted: &VmSpec, dropped: &Dropped, writes: &mut Writes) {
        let config = &located.config;
        if !wanted.ignore.contains("name") {
            writes.set_if_changed(config, name_key(located.kind), &wanted.name);
        }
        let notes = own_text(config.get("description").unwrap_or_default());
        if let Some(text) = wanted.description.as_ref().filter(|text| **text != notes) {
            writes.set("description", self.fleet.described(text, vm));
        }
        match wanted_tags(&config.tags(), &dropped.tags, &wanted.tags) {
            tags if tags == config.tags() => {}
            tags if tags.is_empty() => writes.delete(config, "tags"),
            tags => writes.set("tags", Vec::from_iter(tags).join(";")),
        }
    }

    async fn links(&self, located: &Located, wanted: &VmSpec, dropped: &Dropped, writes: &mut Writes) -> Result<()> {
        let config = &located.config;
        let would_unplug = link_writes(config, wanted, Link::clone) != link_writes(config, wanted, nics::live_part);
        let must_wait = would_unplug && self.is_running(located).await?;
        writes.add(link_writes(config, wanted, if must_wait { nics::live_part } else { Link::clone }));
        for number in &dropped.nics {
            writes.delete(config, &format!("net{number}"));
            writes.delete(config, &format!("ipconfig{number}"));
        }
        Ok(())
    }

    /// For a VM that is off: what Proxmox would have unplugged a NIC for, and so was not written while it ran.
    pub(super) async fn catch_up_links(&self, located: &Located, wanted: &VmSpec) -> Result<()> {
        let mut writes = Writes::default();
        for (number, nic) in wanted.nics.iter().enumerate().filter(|_| located.kind == GuestKind::Vm) {
            let key = format!("net{number}");
            let Some(present) = located.config.properties(&key) else { continue };
            let mut link = nics::link(&present);
            (link.options.model, link.options.mtu) = (nic.link.options.model.clone(), nic.link.options.mtu);
            writes.set_if_changed(&located.config, &key, nics::with_link(Some(present), &link));
        }
        self.write(located, writes).await
    }

    fn new_drives(&self, config: &Config, wanted: &VmSpec, writes: &mut Writes) -> Result<()> {
        for (name, disk) in &wanted.disks {
            let Some(slot) = disk.slot.as_ref().filter(|slot| config.get(slot).is_none()) else { continue };
            let storage = disk.options.storage.clone().map_or_else(|| self.disk_storage(config), Ok)?;
            let drive = Drive::allocation(&storage, disk.size, disk.options.format);
            writes.set(slot, drive.with_serial(name).with_options(&disk.options));
        }
        if wanted.tpm == Some(true) && config.get(TPM).is_none() {
            writes.set(TPM, format!("{}:1,version=v2.0", self.system_storage(config, wanted)?));
        }
        Ok(())
    }

    /// A drive stays, because only its medium can go while the VM runs.
    async fn change_cdrom(&self, located: Located, input: &StepInput) -> Result<Located> {
        let config = &located.config;
        let drives = config.settings().cdroms.unwrap_or_default();
        let holding = |iso: &Image| {
            drives
                .iter()
                .find(|(_, medium)| medium.as_ref().is_some_and(|it| iso.is_in(it)))
                .map(|(slot, _)| slot.as_str())
        };
        let old = input.dropped.cdrom.as_ref().and_then(holding);
        let writes = match input.wanted.cdrom.as_ref().filter(|iso| holding(iso).is_none()) {
            None => old.map(|slot| Writes::of(slot, EMPTY_CDROM)).unwrap_or_default(),
            Some(iso) => {
                let empty = drives.iter().find(|(_, medium)| medium.is_none()).map(|(slot, _)| slot.as_str());
                let slot = old.or(empty).map_or_else(|| cdrom_slot(config, &input.wanted, &CDROM_SLOTS), Ok)?;
                Writes::of(slot, Drive::cdrom(&self.fetch_iso(&located.node, iso, input).await?))
            }
        };
        self.change(located, writes).await
    }
}

/// Those of the declared options that `is_due` selects by their keys, and that differ.
pub(super) fn options(config: &Config, wanted: &VmSpec, is_due: impl Fn(&str) -> bool) -> Writes {
    let mut writes = Writes::default();
    for (key, value) in wanted.options.iter().filter(|(key, _)| is_due(key)) {
        if !config.get(key).is_some_and(|present| option_holds(value, present)) {
            writes.set(key, value);
        }
    }
    writes
}

pub(super) fn startup(config: &Config, wanted: &VmSpec, writes: &mut Writes) {
    let present = config.properties("startup").unwrap_or_default();
    let mut startup = present.clone();
    let order = wanted.startup.order.map(|order| order.to_string());
    if let Some(order) = order.filter(|order| present.main("order") != Some(order)) {
        startup.set_main("order", &format!("order={order}"));
    }
    startup.update("up", wanted.startup.delay.map(|seconds| seconds.to_string()));
    if startup != present {
        writes.set("startup", startup);
    }
}

/// The first of these that has an empty CD-ROM drive or nothing, and that no declared disk is to have.
pub(super) fn cdrom_slot(config: &Config, spec: &VmSpec, slots: &[&'static str]) -> Result<&'static str> {
    let is_free = |slot: &&str| {
        config.drive(slot).is_none_or(|drive| drive.is_cdrom() && drive.medium().is_none())
            && spec.disks.values().all(|disk| disk.slot.as_deref() != Some(slot))
    };
    let found = slots.iter().copied().find(is_free);
    found.ok_or_else(|| Failed(format!("the VM has no free slot for a CD-ROM; free one of {}", slots.join(", "))))
}

/// A NIC that is new gets all of its link at once, and one that is there gets `part` of it.
fn link_writes(config: &Config, wanted: &VmSpec, part: fn(&Link) -> Link) -> Writes {
    let mut writes = Writes::default();
    for (number, nic) in wanted.nics.iter().enumerate() {
        let key = format!("net{number}");
        let present = config.properties(&key);
        let link = if present.is_some() { part(&nic.link) } else { nic.link.clone() };
        writes.set_if_changed(config, &key, nics::with_link(present, &link));
    }
    writes
}

fn resources(config: &Config, wanted: &VmSpec, writes: &mut Writes) {
    fn changed<T: PartialEq>(wanted: Option<T>, present: Option<T>) -> Option<T> {
        wanted.filter(|wanted| Some(wanted) != present.as_ref())
    }
    let present = config.settings();
    // Proxmox refuses a balloon that is larger than the memory, and one that is not set follows it.
    let fitting = wanted.memory.filter(|memory| config.get("balloon").is_some() && Some(*memory) < present.balloon);
    let balloon_now =
        present.balloon.filter(|_| config.get("balloon").is_some() || changed(wanted.memory, present.memory).is_none());
    let numbers = [
        ("cores", changed(wanted.cores, present.cores).map(u64::from)),
        ("sockets", changed(wanted.sockets, present.sockets).map(u64::from)),
        ("memory", changed(wanted.memory, present.memory).map(|size| size.0 / MIB)),
        ("balloon", changed(wanted.balloon.or(fitting), balloon_now).map(|size| size.0 / MIB)),
        ("onboot", changed(wanted.start_at_boot, present.start_at_boot).map(u64::from)),
    ];
    for (key, number) in numbers.into_iter().filter_map(|(key, number)| Some((key, number?))) {
        writes.set(key, number);
    }
    if let Some(kind) = changed(wanted.cpu.as_ref(), present.cpu.as_ref()) {
        let mut cpu = config.properties("cpu").unwrap_or_default();
        cpu.set_main("cputype", kind);
        writes.set("cpu", cpu);
    }
}
