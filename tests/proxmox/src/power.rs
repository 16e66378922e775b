//! Starting and stopping.

use std::collections::BTreeSet;
use std::time::Duration;

use serde_json::Value;

use crate::http::Refusal;
use crate::properties::{has_image, is_cloud_init, volume_of};
use crate::routes::Target;
use crate::{Cluster, Kind, Shared, Vm, cloud_init, containers, ha, nodes, pending};

/// How long each second of a shutdown's `timeout` lasts here.
const SCALED_SECOND: Duration = Duration::from_millis(10);

pub(crate) fn change(target: &Target<'_>, action: &str) -> Result<Value, Refusal> {
    let vm = target.require(&["VM.PowerMgmt"])?;
    let (vmid, forces) = (target.vmid, target.request.is("forceStop"));
    let timeout = target.request.number("timeout").unwrap_or(60);
    let is_managed = target.shared.cluster().ha.manages(vmid);
    let kind = target.kind;
    // A VM gets a task for these.
    match action {
        "start" if kind == Kind::Container && vm.running => return Err(format!("CT {vmid} already running").into()),
        "stop" | "shutdown" if kind == Kind::Container && !vm.running => {
            return Err(format!("CT {vmid} not running").into());
        }
        _ => {}
    }
    Ok(match action {
        "start" if is_managed => ha::file(target, "hastart", ha::Command::Start),
        "stop" if is_managed && target.request.is("overrule-shutdown") => {
            return Err(Refusal::parameter("overrule-shutdown", "Not applicable for HA resources."));
        }
        "stop" if is_managed => ha::file(target, "hastop", ha::Command::Stop(0)),
        "shutdown" if is_managed => ha::file(target, "hastop", ha::Command::Stop(timeout)),
        "start" => target.locked_task(kind.pick("qmstart", "vzstart"), move |shared| power_on(shared, vmid)),
        "stop" => {
            if target.request.is("overrule-shutdown") {
                target.shared.cluster().awaited_shutdowns.remove(&vmid);
                target.shared.released.notify_all();
            }
            target.locked_task(kind.pick("qmstop", "vzstop"), move |shared| power_off(shared, vmid, false))
        }
        "shutdown" => target
            .locked_task(kind.pick("qmshutdown", "vzshutdown"), move |shared| shut_down(shared, vmid, timeout, forces)),
        _ if !vm.running => return Err(format!("VM {vmid} not running").into()),
        _ => target.locked_task(kind.pick("qmreboot", "vzreboot"), move |shared| {
            shut_down(shared, vmid, timeout, false).and_then(|()| power_on(shared, vmid))
        }),
    })
}

pub(crate) fn shut_down(shared: &Shared, vmid: u32, seconds: u32, forces: bool) -> Result<(), String> {
    let timeout = SCALED_SECOND * seconds;
    let mut cluster = shared.cluster();
    cluster.check_unlocked(vmid)?;
    let kind = cluster.kind_of(vmid);
    let needed = time_to_shut_down(&cluster, vmid);
    if !cluster.vm(vmid)?.running || needed.is_zero() {
        drop(cluster);
        return power_off(shared, vmid, true);
    }
    cluster.awaited_shutdowns.insert(vmid);
    let is_awaited = |cluster: &mut Cluster| {
        cluster.awaited_shutdowns.contains(&vmid) && !time_to_shut_down(cluster, vmid).is_zero()
    };
    drop(shared.released.wait_timeout_while(cluster, needed.min(timeout), is_awaited));

    if !shared.cluster().awaited_shutdowns.remove(&vmid) {
        return Err("received interrupt".into());
    }
    let has_shut_down = time_to_shut_down(&shared.cluster(), vmid) <= timeout;
    if !has_shut_down && !forces {
        return Err(kind.pick("VM quit/powerdown failed - got timeout", "container did not stop").into());
    }
    power_off(shared, vmid, has_shut_down)
}

fn time_to_shut_down(cluster: &Cluster, vmid: u32) -> Duration {
    if cluster.stubborn.contains(&vmid) {
        return Duration::MAX;
    }
    SCALED_SECOND * cluster.shutdown_seconds.get(&vmid).copied().unwrap_or(0)
}

pub(crate) fn power_on(shared: &Shared, vmid: u32) -> Result<(), String> {
    let kind = shared.cluster().kind_of(vmid);
    match kind {
        Kind::Vm => boot(shared, vmid)?,
        Kind::Container => containers::boot(shared, vmid)?,
    }
    let mut cluster = shared.cluster();
    *cluster.starts.entry(vmid).or_default() += 1;
    cluster.vm(vmid)?.running = true;
    cluster.events.push(format!("start {vmid}"));
    Ok(())
}

fn boot(shared: &Shared, vmid: u32) -> Result<(), String> {
    let mut cluster = shared.cluster();
    let vm = cluster.vm(vmid)?;
    vm.check_lock()?;
    if vm.is("template") {
        return Err("you can't start a vm if it's a template".into());
    }
    if vm.running {
        return Err(format!("VM {vmid} already running"));
    }
    // A pending change that cannot be applied is only a warning.
    drop(cluster.keeping_volumes(|cluster| pending::apply(cluster, vmid, &BTreeSet::new())));
    let vm = cluster.vm(vmid)?.clone();
    for (_, drive) in vm.drives().filter(|(_, drive)| has_image(drive) && !is_cloud_init(drive)) {
        cluster.activate(&vm.node, volume_of(drive))?;
    }
    check_node_can_run(&cluster, &vm)?;
    cluster.install_system(&vm);
    let (boot, system) = (cloud_init::boot(&cluster, vmid, &vm)?, cluster.system_of(&vm));
    drop(cluster);
    if system.is_some() {
        shared.change_system(vmid, system)?;
        shared.guests.start(&boot).map_err(|error| format!("start failed: {error}"))?;
    }
    Ok(())
}

/// All that the VM needs of its node, but for its volumes.
pub(crate) fn check_node_can_run(cluster: &Cluster, vm: &Vm) -> Result<(), String> {
    cloud_init::check_snippets(cluster, vm)?;
    vm.config.iter().try_for_each(|(key, value)| cluster.check_mapping(&vm.node, key, value))?;
    vm.nics().try_for_each(|(key, nic)| cluster.check_nic(key, nic))?;
    nodes::check_cpu(cluster, vm)
}

/// Stopping a stopped VM is no error.
pub(crate) fn power_off(shared: &Shared, vmid: u32, gracefully: bool) -> Result<(), String> {
    shared.cluster().check_unlocked(vmid)?;
    shared.stop_guest(vmid, gracefully);
    let mut cluster = shared.cluster();
    let was_running = cluster.vm(vmid).is_ok_and(|vm| std::mem::take(&mut vm.running));
    cluster.events.extend(was_running.then(|| format!("shutdown {vmid}")));
    if was_running && !gracefully {
        cluster.power_cuts.push(vmid);
    }
    // A container does not wait for its next start.
    if was_running && cluster.kind_of(vmid) == Kind::Container {
        containers::apply_pending(&mut cluster, vmid)?;
    }
    Ok(())
}
