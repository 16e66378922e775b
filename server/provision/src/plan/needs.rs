//! Whether a site has what a VM names: its storages, its pool, its mappings and its HA nodes.

use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::text::did_you_mean;

use super::{Inventory, Settings};
use crate::fleet::DeclaredVm;
use crate::vm::{Bus, Container, DiskOptions, GuestKind, VmSpec};

/// One of a VM's disks, as it is declared and as it is.
pub(super) struct PlannedDisk<'a> {
    /// `disk` or `disks`.
    pub field: &'static str,
    pub wanted: &'a DiskOptions,
    /// `None` for one that is yet to be made.
    pub present: Option<&'a DiskOptions>,
    /// That of a new disk which names none.
    usual_bus: Option<Bus>,
}

impl PlannedDisk<'_> {
    /// Whether it gets a new volume.
    pub fn is_allocated(&self) -> bool {
        self.present.is_none_or(|present| self.wanted.needs_move_from(present))
    }
}

/// `settings` are those of a VM that exists. The boot disk counts as new unless `keeps_system`.
pub(super) fn planned_disks<'a>(
    spec: &'a VmSpec,
    settings: Option<&'a Settings>,
    keeps_system: bool,
    inventory: &Inventory,
    template_bus: Option<Bus>,
) -> Vec<PlannedDisk<'a>> {
    let present = |slot: Option<&String>| settings?.disk_options.get(slot?);
    let usual_bus = inventory.disk_slots.first().map(|(bus, _)| *bus);
    let further = spec.disks.values().map(|disk| PlannedDisk {
        field: "disks",
        wanted: &disk.options,
        present: present(disk.slot.as_ref()),
        usual_bus,
    });
    let boot = present(settings.and_then(|settings| settings.boot_slot.as_ref())).filter(|_| keeps_system);
    let boot = (boot.is_some() || !keeps_system).then_some(PlannedDisk {
        field: "disk",
        wanted: &spec.boot_disk,
        present: boot,
        usual_bus: template_bus,
    });
    boot.into_iter().chain(further).collect()
}

impl Inventory {
    /// Where the disk will be, as far as that is known.
    pub(super) fn storage_of<'a>(&'a self, disk: &PlannedDisk<'a>) -> Option<&'a String> {
        let unnamed = match disk.present {
            Some(present) => present.storage.as_ref(),
            None => self.default_storage.as_ref(),
        };
        disk.wanted.storage.as_ref().or(unnamed)
    }

    /// Only what the change asks for anew is checked, so that what is in place never stops a plan.
    pub(super) fn check_needs(
        &self,
        declared: &DeclaredVm,
        spec: &VmSpec,
        disks: &[PlannedDisk<'_>],
        settings: Option<&Settings>,
    ) -> Result<(), Diagnostic> {
        let fail = |field: &str, cause: String, hint: String| Err(declared.place_of(field).error(cause).hint(hint));
        for disk in disks {
            self.check_disk(declared, disk, settings)?;
        }
        let is_new_pool = |pool: &&String| settings.is_none_or(|settings| settings.pool.as_ref() != Some(*pool));
        if let Some((pool, pools)) = spec.pool.as_ref().filter(is_new_pool).zip(self.pools.as_ref())
            && !pools.contains(pool)
        {
            let hint = format!("list it under the site's `pools`, or name another: {}", did_you_mean(pool, pools));
            return fail("pool", format!("the site {} has no pool `{pool}` that fleetd can see", spec.site), hint);
        }
        for (field, mapping, known) in self.mappings_of(spec) {
            let is_in_place = settings.is_some_and(|settings| match field {
                "pci" => settings.pci.as_ref().is_some_and(|present| present.contains_key(mapping)),
                _ => settings.usb.as_ref().is_some_and(|present| present.contains(mapping)),
            });
            if !is_in_place && !known.contains_key(mapping) {
                let cause = format!("the site {} has no {field} mapping `{mapping}` that fleetd may use", spec.site);
                return fail(field, cause, did_you_mean(mapping, known.keys()));
            }
        }
        if let Some(job) = spec.backups.values().find(|job| self.lacks_storage(&job.storage)) {
            let cause = format!("the site {} has no storage `{}` for this VM's backups", spec.site, job.storage);
            return fail("backup", cause, did_you_mean(&job.storage, self.storages.keys()));
        }
        self.check_ha(declared, spec, disks)
    }

    /// A site that shows no storage at all may only be hiding them.
    fn lacks_storage(&self, name: &str) -> bool {
        !self.storages.is_empty() && !self.storages.contains_key(name)
    }

    fn check_disk(
        &self,
        declared: &DeclaredVm,
        disk: &PlannedDisk<'_>,
        settings: Option<&Settings>,
    ) -> Result<(), Diagnostic> {
        let fail = |cause: String, hint: String| Err(declared.place_of(disk.field).error(cause).hint(hint));
        let (name, kind, wanted) = (&declared.spec.name, declared.spec.kind(), disk.wanted);
        let bus = wanted.bus.or(disk.present.map_or(disk.usual_bus, |present| present.bus));
        if let Some((bus, flag)) = bus.and_then(|bus| Some((bus, wanted.flag_unknown_to(bus)?))) {
            return fail(
                format!("a disk of {name} is on {bus}, which has no `{flag}`"),
                "remove it, or add `bus: scsi`".into(),
            );
        }
        if !disk.is_allocated() {
            return Ok(());
        }
        if disk.present.is_some() && settings.is_some_and(|settings| settings.has_snapshots) {
            let hint = format!("delete those first; `fleetd vm snapshots {name}` lists them");
            return fail(format!("a disk of {name} cannot move without its snapshots"), hint);
        }
        if let Some(storage) = wanted.storage.as_ref().filter(|storage| self.lacks_storage(storage)) {
            let cause = format!("the site {} has no storage `{storage}` that fleetd can see", declared.spec.site);
            return fail(cause, did_you_mean(storage, self.storages.keys()));
        }
        let Some((storage, known)) = self.storage_of(disk).and_then(|name| self.storages.get_key_value(name)) else {
            return Ok(());
        };
        match wanted.format {
            _ if !known.holds(kind) && (wanted.storage.is_some() || kind == GuestKind::Container) => {
                fail(format!("the storage {storage} holds no disks of {kind}s"), "name another as the `storage`".into())
            }
            Some(format) if !known.formats.contains(&format) => {
                fail(format!("the storage {storage} cannot hold a disk as {format}"), "leave `format` out".into())
            }
            _ => Ok(()),
        }
    }

    /// HA would move a VM to a node that lacks its disk, and leave it there in error.
    fn check_ha(&self, declared: &DeclaredVm, spec: &VmSpec, disks: &[PlannedDisk<'_>]) -> Result<(), Diagnostic> {
        let Some(ha) = spec.ha.as_ref().filter(|ha| !ha.is_ignored) else { return Ok(()) };
        let fail = |cause: String, hint: String| Err(declared.place_of("ha").error(cause).hint(hint));
        if let Some(node) = ha.nodes.iter().find(|node| !self.nodes.contains_key(*node)) {
            return fail(format!("the site {} has no node `{node}`", spec.site), did_you_mean(node, self.nodes.keys()));
        }
        let stays_on_one_node = self.nodes.len() == 1 || (ha.is_strict && ha.nodes.len() == 1);
        if stays_on_one_node {
            return Ok(());
        }
        if let Some(tie) = spec.container.as_ref().and_then(Container::tie_to_node) {
            let cause = format!("HA cannot restart {} elsewhere, since only its own node has {tie}", spec.name);
            return fail(cause, "keep it there with `ha: {nodes: [NODE], strict: true}`, or do without that".into());
        }
        let is_local = |name: &&String| self.storages.get(*name).is_some_and(|it| !it.is_shared && !it.can_replicate);
        if let Some(storage) = disks.iter().filter_map(|disk| self.storage_of(disk)).find(is_local) {
            let cause =
                format!("HA cannot restart {} elsewhere, since only its own node has its disk on {storage}", spec.name);
            return fail(cause, "give the disk a shared `storage`, or a ZFS one that you replicate".into());
        }
        let is_local = |name: &&String| self.storages.get(*name).is_some_and(|it| !it.is_shared);
        match self.lasting_media_storages(spec).into_iter().find(is_local) {
            Some(storage) => fail(
                format!("HA cannot restart {} elsewhere, since every start reads a file on {storage}", spec.name),
                "keep its ISOs and its snippets on a shared storage".into(),
            ),
            None => Ok(()),
        }
    }

    /// Those of the ISOs and snippets that the VM reads at every start.
    fn lasting_media_storages(&self, spec: &VmSpec) -> Vec<&String> {
        let has_seed = !spec.lacks_cloud_init && !spec.imported;
        let kept = || spec.cdrom.iter().chain(spec.installer.iter().filter(|_| spec.agentless));
        let keeps_iso = kept().any(|iso| iso.volume.is_none());
        let named = kept().filter_map(|iso| self.storages.get_key_value(iso.volume.as_ref()?.split_once(':')?.0));
        let keeps_seed_iso = has_seed && spec.agentless && self.snippet_storage.is_none();
        let isos = self.iso_storage.iter().filter(|_| keeps_iso || keeps_seed_iso);
        isos.chain(named.map(|(name, _)| name)).chain(self.snippet_storage.iter().filter(|_| has_seed)).collect()
    }
}
