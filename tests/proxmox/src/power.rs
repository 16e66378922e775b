//! Starting and stopping.

use std::time::Duration;

use serde_json::Value;

use crate::http::Refusal;
use crate::properties::{has_image, storage_of, volume_of};
use crate::routes::Target;
use crate::{Cluster, Shared, cloud_init, pending};

/// How long each second of a shutdown's `timeout` lasts here.
const SCALED_SECOND: Duration = Duration::from_millis(10);

pub(crate) fn change(target: &Target<'_>, action: &str) -> Result<Value, Refusal> {
    let vm = target.require(&["VM.PowerMgmt"])?;
    let (vmid, forces) = (target.vmid, target.request.is("forceStop"));
    let timeout = SCALED_SECOND * target.request.number("timeout").unwrap_or(60);
    Ok(match action {
        "start" => target.locked_task("qmstart", move |shared| power_on(shared, vmid)),
        "stop" => {
            if target.request.is("overrule-shutdown") {
                target.shared.cluster().awaited_shutdowns.remove(&vmid);
                target.shared.released.notify_all();
            }
            target.locked_task("qmstop", move |shared| power_off(shared, vmid, false))
        }
        "shutdown" => target.locked_task("qmshutdown", move |shared| shut_down(shared, vmid, timeout, forces)),
        _ if !vm.running => return Err(format!("VM {vmid} not running").into()),
        _ => target.locked_task("qmreboot", move |shared| {
            shut_down(shared, vmid, timeout, false).and_then(|()| power_on(shared, vmid))
        }),
    })
}

fn shut_down(shared: &Shared, vmid: u32, timeout: Duration, forces: bool) -> Result<(), String> {
    let mut cluster = shared.cluster();
    cluster.vm(vmid)?.check_lock()?;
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
        return Err("VM quit/powerdown failed - got timeout".into());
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
    let mut cluster = shared.cluster();
    let vm = cluster.vm(vmid)?;
    vm.check_lock()?;
    if vm.is("template") {
        return Err("you can't start a vm if it's a template".into());
    }
    if vm.running {
        return Err(format!("VM {vmid} already running"));
    }
    pending::apply(&mut cluster, vmid)?;
    check_devices(&cluster, vmid)?;
    let boot = cloud_init::boot(&cluster, vmid)?;
    drop(cluster);
    shared.guests.start(&boot).map_err(|error| format!("start failed: {error}"))?;
    let mut cluster = shared.cluster();
    *cluster.starts.entry(vmid).or_default() += 1;
    cluster.vm(vmid)?.running = true;
    Ok(())
}

fn check_devices(cluster: &Cluster, vmid: u32) -> Result<(), String> {
    let vm = &cluster.vms[&vmid];
    for (_, drive) in vm.drives().filter(|(_, drive)| has_image(drive)) {
        cluster.storage(storage_of(drive).unwrap_or_default())?;
        if cluster.stored.erased.contains(&cluster.locate(&vm.node, volume_of(drive))) {
            return Err(format!("volume '{}' does not exist", volume_of(drive)));
        }
    }
    vm.nics().try_for_each(|nic| cluster.check_bridge(nic))
}

/// Stopping a stopped VM is no error.
pub(crate) fn power_off(shared: &Shared, vmid: u32, gracefully: bool) -> Result<(), String> {
    shared.cluster().vm(vmid)?.check_lock()?;
    shared.guests.stop(vmid, gracefully);
    let mut cluster = shared.cluster();
    let was_running = cluster.vms.get_mut(&vmid).is_some_and(|vm| std::mem::take(&mut vm.running));
    if was_running && !gracefully {
        cluster.power_cuts.push(vmid);
    }
    Ok(())
}
