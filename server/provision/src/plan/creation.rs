//! Whether a new VM fits into a site, and the slots that it gets.

use fleetd_shared::diagnostic::Diagnostic;

use super::compare::{change, excerpt, nic_field, tags};
use super::disks::Slots;
use super::hardware::{link, summary};
use super::needs::planned_disks;
use super::{Change, Impact, Inventory, Planner, Settings, Template, VmPlan, container};
use crate::fleet::DeclaredVm;
use crate::providers::GuestId;
use crate::vm::{Operation, Power, Vm, VmSpec};

impl Inventory {
    fn check_room(
        &self,
        declared: &DeclaredVm,
        template: Option<&Template>,
        earlier: Option<&Vm>,
    ) -> Result<(), Diagnostic> {
        let spec = &declared.spec;
        let fail = |field: &str, cause: String, hint: String| Err(declared.place_of(field).error(cause).hint(hint));
        // An unfinished clone of our own looks unmanaged.
        let mut unmanaged = self.unmanaged.iter().filter(|guest| {
            earlier.is_none_or(|vm| vm.guest_id.is_none() || vm.guest_id != guest.guest_id || vm.uuid.is_some())
        });
        if let Some((wanted, least)) =
            spec.disk.zip(template.and_then(|template| template.disk)).filter(|(wanted, least)| wanted < least)
        {
            fail(
                "disk",
                format!("{wanted} is less than the template's {least}"),
                "a disk cannot shrink, so ask for at least that".into(),
            )
        } else if let Some(guest_id) =
            spec.guest_id.filter(|_| unmanaged.clone().any(|guest| guest.guest_id == spec.guest_id))
        {
            let field = GuestId::NAME;
            fail(field, format!("the {field} {guest_id} is taken"), format!("choose another, or leave `{field}` out"))
        } else if let Some(namesake) = unmanaged.find(|guest| guest.name.as_ref() == Some(&spec.name)) {
            let cause =
                format!("a {} is already named {}, and this server did not create it", namesake.kind, spec.name);
            fail(
                "name",
                cause,
                format!("choose another name, or remove this one and run `fleetd import {}`", spec.name),
            )
        } else {
            Ok(())
        }
    }
}

impl Planner<'_> {
    pub(super) fn create(
        &mut self,
        plan: VmPlan,
        declared: &DeclaredVm,
        earlier: Option<&Vm>,
    ) -> Result<VmPlan, Diagnostic> {
        self.make(plan, declared, earlier, None)
    }

    /// With `settings`, the VM exists, and only its system is new.
    pub(super) fn make(
        &mut self,
        mut plan: VmPlan,
        declared: &DeclaredVm,
        earlier: Option<&Vm>,
        settings: Option<&Settings>,
    ) -> Result<VmPlan, Diagnostic> {
        let mut spec = declared.spec.clone();
        if let Some(inventory) = &self.survey.inventory {
            let options = self.options;
            let chosen = options.nodes.get(&plan.id).or(earlier.and_then(|vm| vm.spec.node.as_ref()));
            let Some(node) = self.choose_node(inventory, declared, chosen) else {
                let offline = inventory.offline_node_for(&spec).ok_or_else(|| inventory.why_not(declared))?;
                return Ok(VmPlan::unknown(&plan.id, &plan.site, &format!("the node {offline} is offline")));
            };
            let template = inventory.template_for(&spec, &node);
            inventory.check_room(declared, template, earlier)?;
            template.map_or(Ok(()), |template| refuse_other_image(declared, template))?;
            if template.is_none() && spec.image.is_some() {
                plan.note.get_or_insert_with(|| "its template is built first".into());
            }

            let (none, blank) = (Default::default(), VmSpec::default());
            let taken = settings.map(|it| &it.slots).or(template.map(|it| &it.slots)).unwrap_or(&none);
            let slots = Slots { offered: &inventory.disk_slots, taken, settings };
            slots.assign(declared, &mut spec, settings.and(earlier).map_or(&blank, |vm| &vm.spec))?;
            // Before any disk has its new slot, since that is where its present options are.
            let kept = settings.filter(|_| !options.wipe);
            let disks = planned_disks(&spec, kept, false, inventory, template.and_then(|it| it.bus));
            // A rebuild deletes the snapshots.
            let afterwards = settings.map(|it| Settings { has_snapshots: false, ..it.clone() });
            inventory.check_needs(declared, &spec, &disks, afterwards.as_ref())?;
            slots.change_buses(declared, &mut spec)?;
            spec.node_was_chosen = spec.node.is_none();
            spec.node = Some(node);
        }
        self.give_addresses(&plan, declared, &mut spec, earlier)?;
        let (site, node, changes) = (spec.site.clone(), spec.node.clone(), describe(&spec));
        Ok(VmPlan { site, node, operation: Some(Operation::Create), changes, spec: Some(spec), ..plan })
    }
}

/// Other VMs may be linked to the template, so it is never built again under them.
fn refuse_other_image(declared: &DeclaredVm, template: &Template) -> Result<(), Diagnostic> {
    match (&template.built_from, &declared.spec.image) {
        (Some(checksum), Some(image)) if *checksum != image.checksum => Err(declared
            .place_of("template")
            .error(format!("the template {} was built from another image than the one declared", template.name))
            .hint("give the new image a name of its own under `templates`, or delete that template")),
        _ => Ok(()),
    }
}

fn describe(spec: &VmSpec) -> Vec<Change> {
    fn field<T: ToString>(name: &str, value: Option<T>) -> Option<Change> {
        change(name, None, value?.to_string(), Impact::Live)
    }
    let boot_disk = summary(spec.disk.map(|size| size.to_string()), &spec.boot_disk.settings());
    let mut changes = vec![
        field("node", spec.node.as_ref()),
        field("template", spec.template.as_ref()),
        field("iso", spec.installer.as_ref()),
        field("cdrom", spec.cdrom.as_ref()),
        field("cloud_init", (spec.lacks_cloud_init && spec.container.is_none()).then_some("none")),
        field("clone", spec.linked.then_some("linked")),
        field(GuestId::NAME, spec.guest_id),
        field("firmware", spec.firmware.map(|firmware| format!("{firmware:?}").to_lowercase())),
        field("cores", spec.cores),
        field("sockets", spec.sockets),
        field("cpu", spec.cpu.as_ref()),
        field("memory", spec.memory),
        field("balloon", spec.balloon),
        field("disk", Some(boot_disk).filter(|text| !text.is_empty())),
    ];
    for (name, disk) in &spec.disks {
        changes.push(field(
            &spec.field_of_disk(name),
            Some(summary(Some(disk.size.to_string()), &disk.options.settings())),
        ));
    }
    changes.extend(spec.container.iter().flat_map(container::describe).map(Some));
    for (number, nic) in spec.nics.iter().enumerate() {
        let plugged_in = link(&nic.link, nic.link.mac.as_ref());
        changes
            .push(field(&nic_field("network", number), Some(summary(Some(plugged_in), &nic.link.options.settings()))));
        changes.extend([
            field(&nic_field("ip", number), Some(nic.addressing)),
            field(&nic_field("ip6", number), nic.addressing6),
        ]);
    }
    changes.extend(spec.pci.iter().map(|(name, it)| field("pci", Some(summary(Some(name.clone()), &it.settings())))));
    changes.extend(spec.usb.iter().map(|name| field("usb", Some(name))));
    changes.extend(spec.backups.iter().map(|(name, job)| field(&format!("backup.{name}"), Some(job))));
    changes.extend([
        field("tpm", spec.tpm.filter(|has_one| *has_one)),
        field("ha", spec.ha.as_ref()),
        field("description", spec.description.as_deref().map(excerpt)),
        field("tags", Some(tags(&spec.tags)).filter(|_| !spec.tags.is_empty())),
        field("pool", spec.pool.as_ref()),
        field("start_at_boot", spec.start_at_boot),
        field("start_order", spec.startup.order),
        field("start_delay", spec.startup.delay.map(|seconds| format!("{seconds}s"))),
        field("power", (spec.power == Some(Power::Stopped)).then_some("stopped")),
    ]);
    changes.extend(spec.options.iter().map(|(key, value)| field(&format!("options.{key}"), Some(value))));
    changes.into_iter().flatten().collect()
}
