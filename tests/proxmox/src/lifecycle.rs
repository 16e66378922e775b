//! Creating a VM, making it a template, and destroying it.

use std::time::Instant;

use serde_json::Value;

use crate::http::Refusal;
use crate::properties::{is_cdrom, is_drive, volume_of};
use crate::routes::Target;
use crate::settings::{self, Values};
use crate::tasks::unix_time;
use crate::volumes::owner;
use crate::{Cluster, Effect, Shared, Vm, power};

/// Unlike a clone, this takes its id before it answers.
pub(crate) fn create(target: &Target<'_>) -> Result<Value, Refusal> {
    let (vmid, node) = (target.vmid, target.node.to_owned());
    let mut values = target.request.parameters.clone();
    let [pool, start, ..] =
        ["pool", "start", "vmid", "storage", "bwlimit", "unique", "force"].map(|name| values.remove(name));
    let placeholder = Vm { created: Some(Instant::now()), ..Vm::new(&node, &[("lock", "create")]) };
    let mut cluster = target.shared.cluster();
    cluster.require(&format!("/vms/{vmid}"), "VM.Allocate")?;
    pool.as_deref().map_or(Ok(()), |pool| cluster.check_pool(pool))?;
    settings::check(&cluster, vmid, &values)?;
    settings::check_balloon(&placeholder, &values)?;
    if matches!(target.request.effect, Some(Effect::StealId)) {
        cluster.vms.entry(vmid).or_insert_with(|| Vm::new(&node, &[("name", "stranger")]));
    }
    cluster.check_free(vmid)?;
    if !matches!(target.request.effect, Some(Effect::FailTask(_))) {
        cluster.vms.insert(vmid, placeholder);
    }
    values.entry("smbios1".into()).or_insert_with(|| format!("uuid={}", cluster.new_uuid()));
    values.insert("vmgenid".into(), cluster.new_uuid());
    values.insert("meta".into(), format!("creation-qemu=9.2.0,ctime={}", unix_time()));
    drop(cluster);

    Ok(target.locked_task("qmcreate", move |shared| {
        if let Err(why) = furnish(shared, &node, vmid, &values, pool) {
            shared.cluster().vms.remove(&vmid);
            return Err(format!("unable to create VM {vmid} - {why}"));
        }
        if start.as_deref() == Some("1") { power::power_on(shared, vmid) } else { Ok(()) }
    }))
}

fn furnish(shared: &Shared, node: &str, vmid: u32, values: &Values, pool: Option<String>) -> Result<(), String> {
    shared.queue_for_storages(node, settings::allocations(values))?;
    let mut cluster = shared.cluster();
    settings::save(&mut cluster, vmid, values).map_err(Refusal::into_text)?;
    let vm = cluster.vm(vmid)?;
    vm.config.remove("lock");
    vm.pool = pool;
    if vm.is("template") {
        rename_disks_to_base(vm);
    }
    Ok(())
}

pub(crate) fn make_template(target: &Target<'_>) -> Result<Value, Refusal> {
    let (vm, vmid) = (target.require(&["VM.Allocate"])?, target.vmid);
    vm.check_lock()?;
    if vm.is("template") {
        return Err(Refusal::new(500, "you can't convert a template to a template"));
    }
    if vm.running {
        return Err(Refusal::new(500, "you can't convert a VM to template if VM is running"));
    }
    Ok(target.locked_task("qmtemplate", move |shared| {
        let mut cluster = shared.cluster();
        let vm = cluster.vm(vmid)?;
        vm.config.insert("template".into(), "1".into());
        rename_disks_to_base(vm);
        Ok(())
    }))
}

fn rename_disks_to_base(vm: &mut Vm) {
    for (_, drive) in vm.config.iter_mut().filter(|(key, drive)| is_drive(key) && !is_cdrom(drive)) {
        *drive = drive.replacen(":vm-", ":base-", 1);
    }
}

/// Snippets and ISOs stay where they are.
pub(crate) fn destroy(target: &Target<'_>) -> Result<Value, Refusal> {
    let (vmid, sweeps) = (target.vmid, target.request.is("destroy-unreferenced-disks"));
    check_destroyable(&target.require(&["VM.Allocate"])?, vmid)?;
    Ok(target.locked_task("qmdestroy", move |shared| {
        check_destroyable(shared.cluster().vm(vmid)?, vmid)?;
        if shared.cluster().vms.values().any(|vm| vm.linked_to == Some(vmid)) {
            return Err(format!("base volume of VM {vmid} is still in use by linked cloned"));
        }
        shared.guests.destroy(vmid);
        remove(&mut shared.cluster(), vmid, sweeps);
        Ok(())
    }))
}

fn check_destroyable(vm: &Vm, vmid: u32) -> Result<(), String> {
    if vm.is("protection") {
        return Err(format!("can't remove VM {vmid} - protection mode enabled"));
    }
    if vm.running {
        return Err(format!("VM {vmid} is running - destroy failed"));
    }
    vm.check_lock()
}

fn remove(cluster: &mut Cluster, vmid: u32, sweeps: bool) {
    let Some(vm) = cluster.vms.remove(&vmid) else { return };
    for volume in vm.images().map(|drive| volume_of(drive)).filter(|volume| owner(volume) == Some(vmid)) {
        cluster.free(&vm.node, volume);
    }
    let unreferenced = vm.half_copied.map(|volume| cluster.locate(&vm.node, &volume));
    cluster.stored.strays.extend(unreferenced);
    if sweeps {
        let is_elsewhere = |node: &Option<String>| node.as_ref().is_some_and(|node| *node != vm.node);
        cluster.stored.strays.retain(|(volume, node)| owner(volume) != Some(vmid) || is_elsewhere(node));
    }
}
