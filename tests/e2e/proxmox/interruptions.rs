//! Create, change, rebuild and destroy, each interrupted at every request that it makes to Proxmox in turn.

use std::time::Duration;

use proxmox_stand_in::{Effect, Version};

use super::cluster::three_nodes;
use crate::harness::site::Site;
use crate::harness::wait_for;

const SMALL: &str = "vm-01: {profile: auto, disks: {data: 1G, logs: 1G}}";
const CHANGED: &str = "vm-01: {profile: auto, cores: 2, disk: 4G, disks: {data: 2G, more: 1G}, tags: [a], pool: prod}";
const APPLY: &[&str] = &["apply", "-y", "--allow-destroy", "--reboot"];
const REBUILD: &[&str] = &["vm", "rebuild", "-y", "vm-01"];

/// Goes round the VM's life, `stride` requests further each time. Gives the number of interruptions.
fn in_turn(mut site: Site, stride: usize, effect: Effect, interrupt: impl Fn(&mut Site, &[&str])) -> usize {
    site.proxmox.with(|cluster| cluster.task_time = Duration::ZERO);
    let (template, has_snippets) = (site.volumes(), site.fleet_file().contains("snippets: {"));
    let mut interruptions = 0;
    for request in (0..).step_by(stride) {
        let before = interruptions;
        for (declared, command) in [(SMALL, APPLY), (CHANGED, APPLY), (CHANGED, REBUILD), ("", APPLY)] {
            site.declare(declared);
            site.proxmox.with(|cluster| cluster.tripwire = Some((request, effect.clone())));
            interrupt(&mut site, command);
            interruptions += usize::from(site.proxmox.with(|cluster| cluster.tripwire.take().is_none()));

            let place = format!("request {request} of {command:?} for `{declared}`");
            let next = site.fleet.run(APPLY);
            assert_eq!(next.code, Some(0), "{place}: {}{}", next.stdout, next.stderr);
            let vms = usize::from(!declared.is_empty());
            assert_eq!(
                (site.vmids().len(), site.snippets().len()),
                (vms, if has_snippets { 2 * vms } else { 0 }),
                "{place}"
            );
            let drives: Vec<String> = site
                .vmids()
                .into_iter()
                .flat_map(|vmid| site.vm(vmid).config)
                .filter(|(key, _)| key.starts_with("scsi") || key.starts_with("ide"))
                .map(|(_, drive)| drive)
                .collect();
            let mut volumes = site.volumes();
            volumes.retain(|volume| !template.contains(volume) && !volume.contains("cloudinit"));
            assert!(
                volumes.iter().all(|volume| drives.iter().any(|drive| drive.starts_with(volume))),
                "{place}: {volumes:?}"
            );
            assert_eq!(volumes.len(), 3 * vms, "{place}: {volumes:?}");
            site.fleet.ok(&["plan", "--check"]);
        }
        if interruptions == before {
            break;
        }
    }
    interruptions
}

pub(super) fn kill_the_server(site: &mut Site, command: &[&str]) {
    let mut running = site.fleet.in_background(command);
    let look = || (site.proxmox.with(|cluster| cluster.hanging), running.child.try_wait().unwrap().is_some());
    if wait_for("the request is reached", look, |(hangs, ended)| *hangs || *ended).0 {
        site.fleet.server = None;
        site.proxmox.with(|cluster| cluster.hanging = false);
        site.fleet.start_server();
    }
}

fn without_agents(site: Site) -> Site {
    site.fleet.edit("fleet.yaml", "accept: auto", "agent: false");
    site
}

#[test]
fn a_server_that_is_killed_leaves_one_vm_and_nothing_stray() {
    let interruptions = in_turn(without_agents(Site::start()), 5, Effect::Hang, kill_the_server);
    assert!(interruptions > 12, "{interruptions}");
}

#[test]
#[ignore = "takes minutes: run tests/lab/run slow"]
fn slow_a_server_that_is_killed_at_any_request_leaves_one_vm_and_nothing_stray() {
    let interruptions = in_turn(without_agents(Site::start()), 1, Effect::Hang, kill_the_server);
    assert!(interruptions > 60, "{interruptions}");
}

#[test]
#[ignore = "takes minutes: run tests/lab/run slow"]
fn slow_a_server_that_is_killed_at_any_request_leaves_no_iso() {
    let interruptions = in_turn(Site::start().without_snippets(), 1, Effect::Hang, |site, command| {
        kill_the_server(site, command);
        let stage = || site.fleet.status("vm-01")["stage"].as_str().unwrap_or("declared").to_owned();
        wait_for("its agent is back", stage, |stage| ["ready", "declared"].contains(&stage.as_str()));
    });
    assert!(interruptions > 60, "{interruptions}");
}

#[test]
#[ignore = "takes minutes: run tests/lab/run slow"]
fn slow_a_server_that_is_killed_at_any_request_of_a_cluster_operation_loses_no_disk() {
    let mut site = three_nodes(Version::Pve9);
    site.proxmox.with(|cluster| cluster.task_time = Duration::ZERO);
    let plain = "vm-01: {profile: bare, node: pve-01, disks: {data: {size: 1G, storage: local-lvm}}}";
    let clustered = "vm-01: {profile: bare, node: pve-02, disks: {data: {size: 1G, storage: ceph}}, ha: {nodes: [pve-02]}, backup: nightly}";
    let round: [(&str, &[&str]); 6] = [
        (clustered, APPLY),
        (clustered, &["vm", "snapshot", "vm-01", "first"]),
        (clustered, &["vm", "restore", "-y", "vm-01", "first"]),
        (clustered, REBUILD),
        (plain, APPLY),
        (plain, &["vm", "migrate", "vm-01", "pve-03"]),
    ];
    site.declare(plain);
    site.fleet.apply();
    site.proxmox.with(|cluster| cluster.write_disk(100, "scsi1", "rows"));
    for request in 0.. {
        let mut was_reached = false;
        for (declared, command) in round {
            site.declare(declared);
            site.proxmox.with(|cluster| cluster.tripwire = Some((request, Effect::Hang)));
            kill_the_server(&mut site, command);
            was_reached |= site.proxmox.with(|cluster| cluster.tripwire.take().is_none());
            site.fleet.wait_for_stage("vm-01", "ready");
            site.fleet.ok(APPLY);
            site.fleet.ok(&["plan", "--check"]);
            site.proxmox.with(|cluster| {
                let place = format!("request {request} of {command:?}: {:#?}", cluster.vms);
                assert_eq!((cluster.vms.len(), cluster.strays()), (2, vec![]), "{place}");
                assert!(cluster.vms[&100].config.keys().all(|key| !key.starts_with("unused")), "{place}");
                assert_eq!(cluster.disk(100, "scsi1").unwrap().data, "rows", "{place}");
            });
            // A rebuild that never began has left the snapshot, which would keep the disk from moving.
            if command == REBUILD && !site.vm(100).snapshots.is_empty() {
                site.fleet.ok(&["vm", "snapshot", "--delete", "-y", "vm-01", "first"]);
            }
        }
        if !was_reached {
            return assert!(request > 80, "{request}");
        }
    }
}

fn refuse_in_turn(site: Site, stride: usize) -> usize {
    let refusal = Effect::Refuse(400, "refused for the test".into());
    in_turn(site, stride, refusal, |site, command| drop(site.fleet.run(command)))
}

#[test]
fn a_request_that_fails_leaves_one_vm_and_nothing_stray() {
    let interruptions = refuse_in_turn(Site::start().without_snippets(), 7);
    assert!(interruptions > 9, "{interruptions}");
}

#[test]
#[ignore = "takes minutes: run tests/lab/run slow"]
fn slow_any_request_that_fails_leaves_one_vm_and_nothing_stray() {
    let interruptions = refuse_in_turn(Site::start().without_snippets(), 1);
    assert!(interruptions > 60, "{interruptions}");
}
