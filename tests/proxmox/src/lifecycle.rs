//! Creating a VM and making it a template, and destroying a VM or a container.

use std::collections::BTreeMap;
use std::time::Instant;

use serde_json::Value;

use crate::http::Refusal;
use crate::permissions::Subject;
use crate::properties::{Values, has_image, is_cdrom, volume_of};
use crate::routes::Target;
use crate::tasks::unix_time;
use crate::vm::boot_value;
use crate::volumes::owner;
use crate::{Cluster, Effect, Kind, Version, Vm, backups, devices, power, privileges, settings};

/// Unlike a clone, this takes its id before it answers.
pub(crate) fn create(target: &Target<'_>) -> Result<Value, Refusal> {
    let (vmid, node) = (target.vmid, target.node.to_owned());
    let mut values = target.request.parameters.clone();
    let [pool, ..] = ["pool", "start", "vmid", "storage", "bwlimit", "unique", "force", "import-working-storage"]
        .map(|name| values.remove(name));
    let starts = target.request.is("start");
    let placeholder = Vm { created: Some(Instant::now()), ..Vm::new(&node, &[("lock", "create")]) };
    let mut cluster = target.shared.cluster();
    check_creation(&cluster, Subject { vmid, pool: pool.as_deref() }, &values, starts)?;
    settings::check_balloon(&placeholder, &values)?;
    if matches!(target.request.effect, Some(Effect::StealId)) {
        cluster.vms.entry(vmid).or_insert_with(|| Vm::new(&node, &[("name", "stranger")]));
    }
    if let Some((kind, node)) = cluster.holder_of(vmid) {
        return Err(format!("unable to create VM {vmid} - {kind} {vmid} already exists on node '{node}'").into());
    }
    if !matches!(target.request.effect, Some(Effect::FailTask(_))) {
        cluster.vms.insert(vmid, placeholder);
    }
    values.entry("smbios1".into()).or_insert_with(|| format!("uuid={}", cluster.new_uuid()));
    values.insert("vmgenid".into(), cluster.new_uuid());
    values.insert("meta".into(), format!("creation-qemu=9.2.0,ctime={}", unix_time()));
    drop(cluster);

    Ok(target.locked_task("qmcreate", move |shared| {
        let outcome = shared.queue_for_storages(&node, vmid, settings::allocations(&values));
        let mut cluster = shared.cluster();
        if let Err(why) = outcome.and_then(|()| cluster.keeping_volumes(|cluster| furnish(cluster, vmid, &values))) {
            cluster.keeping_volumes(|cluster| remove(cluster, vmid));
            return Err(format!("unable to create VM {vmid} - {why}"));
        }
        cluster.vm(vmid)?.pool = pool;
        drop(cluster);
        if starts { power::power_on(shared, vmid) } else { Ok(()) }
    }))
}

fn check_creation(cluster: &Cluster, subject: Subject<'_>, values: &Values, starts: bool) -> Result<(), Refusal> {
    subject.pool.map_or(Ok(()), |pool| cluster.require_pool(pool))?;
    if starts && cluster.version == Version::Pve9 {
        subject.require(cluster, "VM.PowerMgmt")?;
    }
    subject.require_allocation(cluster)?;
    settings::check(cluster, subject, values)?;
    values.iter().try_for_each(|(key, value)| devices::check(cluster, subject, key, value))
}

fn furnish(cluster: &mut Cluster, vmid: u32, values: &Values) -> Result<(), String> {
    for (key, value) in values {
        let stored = settings::rewrite(cluster, vmid, key, value)?;
        cluster.vm(vmid)?.config.insert(key.clone(), stored);
    }
    // The VM is not in its pool yet, so a privilege on the pool does not help here.
    if let Some(tags) = values.get("tags").filter(|_| cluster.version == Version::Pve9) {
        privileges::check_tags(cluster, vmid, "", tags).map_err(Refusal::into_text)?;
    }
    let vm = cluster.vm(vmid)?;
    let default_order = boot_value(&vm.default_boot_order());
    vm.config.entry("boot".into()).or_insert(default_order);
    vm.config.remove("lock");
    if vm.is("template") { rename_disks_to_base(cluster, vmid) } else { Ok(()) }
}

pub(crate) fn make_template(target: &Target<'_>) -> Result<Value, Refusal> {
    let (vm, vmid) = (target.require(&["VM.Allocate"])?, target.vmid);
    vm.check_lock()?;
    if !vm.snapshots.is_empty() {
        return Err(Refusal::new(500, "unable to create template, because VM contains snapshots"));
    }
    if vm.is("template") {
        return Err(Refusal::new(500, "you can't convert a template to a template"));
    }
    if vm.running {
        return Err(Refusal::new(500, "you can't convert a VM to template if VM is running"));
    }
    Ok(target.locked_task("qmtemplate", move |shared| {
        shared.cluster().keeping_volumes(|cluster| {
            cluster.vm(vmid)?.config.insert("template".into(), "1".into());
            rename_disks_to_base(cluster, vmid)
        })
    }))
}

fn rename_disks_to_base(cluster: &mut Cluster, vmid: u32) -> Result<(), String> {
    let vm = cluster.vm(vmid)?.clone();
    let mut names = BTreeMap::new();
    for (_, drive) in vm.drives().filter(|(_, drive)| has_image(drive) && !is_cdrom(drive)) {
        let old = volume_of(drive);
        if let Some((folder, name)) = old.rsplit_once("vm-") {
            let new = format!("{folder}base-{name}");
            cluster.set_content(&new, cluster.content(old));
            cluster.free(&vm.node, old);
            names.insert(old.to_owned(), new);
        }
    }
    cluster.vm(vmid)?.rename_volumes(&names);
    Ok(())
}

/// Snippets and ISOs stay where they are. The VM's firewall rules, permissions and place in its pool always go.
pub(crate) fn destroy(target: &Target<'_>) -> Result<Value, Refusal> {
    let (vmid, node) = (target.vmid, target.node.to_owned());
    let (purges, sweeps) = (target.request.is("purge"), target.request.is("destroy-unreferenced-disks"));
    target.require(&["VM.Allocate"])?;
    check_destroyable(&mut target.shared.cluster(), vmid, purges)?;
    let kind = target.kind;
    Ok(target.locked_task(kind.pick("qmdestroy", "vzdestroy"), move |shared| {
        check_destroyable(&mut shared.cluster(), vmid, purges)?;
        check_not_in_use(&mut shared.cluster(), vmid)?;
        if kind == Kind::Vm {
            shared.guests.destroy(vmid);
        }
        let mut cluster = shared.cluster();
        cluster.keeping_volumes(|cluster| remove(cluster, vmid));
        cluster.acl.retain(|entry| entry.path != format!("/vms/{vmid}"));
        if sweeps {
            let is_elsewhere = |place: &Option<String>| place.as_ref().is_some_and(|place| *place != node);
            cluster.stored.strays.retain(|(volume, place), _| owner(volume) != Some(vmid) || is_elsewhere(place));
        }
        if purges {
            cluster.replication.retain(|(guest, _)| *guest != vmid);
            backups::forget(&mut cluster, vmid);
            cluster.ha.remove(&kind.sid(vmid), true);
        }
        Ok(())
    }))
}

fn check_destroyable(cluster: &mut Cluster, vmid: u32, purges: bool) -> Result<(), String> {
    let kind = cluster.kind_of(vmid);
    let noun = kind.noun();
    cluster.vm(vmid)?.check_protection(&format!("can't remove {noun} {vmid}"))?;
    if kind == Kind::Container {
        cluster.check_unlocked(vmid)?;
    }
    if !purges && cluster.ha.resource(vmid).is_some() {
        return Err(format!("unable to remove {noun} {vmid} - used in HA resources and purge parameter not set."));
    }
    if !purges && cluster.replicates(vmid) {
        return Err(format!("There is a replication job '{vmid}-0' for guest '{vmid}' - Please remove that first."));
    }
    if !cluster.vm(vmid)?.running {
        return Ok(());
    }
    Err(kind.pick(
        format!("VM {vmid} is running - destroy failed"),
        format!("unable to destroy CT {vmid} - container is running"),
    ))
}

/// On LVM-thin a linked clone does not need its template.
fn check_not_in_use(cluster: &mut Cluster, vmid: u32) -> Result<(), String> {
    let vm = cluster.vm(vmid)?.clone();
    vm.check_lock()?;
    match vm.images().map(|drive| volume_of(drive)).find(|volume| cluster.is_linked_to(&vm.node, volume)) {
        Some(volume) => Err(format!("base volume '{volume}' is still in use by linked cloned")),
        None => Ok(()),
    }
}

/// With the volumes of its own that it names. One that only a container's snapshot names is left.
pub(crate) fn remove(cluster: &mut Cluster, vmid: u32) {
    let container = cluster.containers.remove(&vmid).map(|container| Vm { snapshots: Vec::new(), ..container });
    let Some(vm) = cluster.vms.remove(&vmid).or(container) else { return };
    for volume in vm.images().map(|drive| volume_of(drive)).filter(|volume| owner(volume) == Some(vmid)) {
        cluster.free(&vm.node, volume);
    }
}
