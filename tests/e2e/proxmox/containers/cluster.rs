//! Containers on several nodes: migration, HA, backup jobs, a node's reboot, and the exercise.

use proxmox_stand_in::{Effect, Fault, Plugin, Storage, Version};

use super::super::cluster::three_nodes;
use super::{WITH_RESTARTS, quick};
use crate::harness::site::Site;

fn cluster(version: Version) -> Site {
    let site = quick(three_nodes(version));
    site.proxmox.with(|cluster| {
        cluster.storages.insert("ceph".into(), Storage::new(Plugin::Rbd, "images,rootdir"));
        cluster.storages.insert("cephfs".into(), Storage::new(Plugin::Nfs, "iso,import,vztmpl"));
    });
    site
}

#[test]
fn a_container_moves_with_a_restart_and_has_its_place_in_ha_and_backups() {
    for version in [Version::Pve8, Version::Pve9] {
        let site = cluster(version);
        let fleet = &site.fleet;
        let place = || (site.container(100).node, site.container(100).running);
        site.declare_containers("a: {profile: ct, node: pve-01, backup: nightly, pool: prod, mounts: {/srv: 1G}}");
        fleet.apply();
        fleet.edit("vms/containers.yaml", "pve-01", "pve-02");
        fleet.apply().says("pve-01 → pve-02  (needs reboot");
        assert_eq!((place(), site.starts(100)), (("pve-01".into(), true), 2));
        fleet.ok(WITH_RESTARTS);
        assert_eq!((place(), site.starts(100)), (("pve-02".into(), true), 3));

        site.proxmox.with(|cluster| cluster.faults.push(Fault::once("/migrate", Effect::FailTask("no room".into()))));
        fleet.run(&["vm", "migrate", "a", "pve-03"]).exits(1).says("a is as it was").says("no room");
        assert_eq!(place(), ("pve-02".into(), true));
        site.is_quiet();
        fleet.edit("vms/containers.yaml", "pool: prod", "pool: prod, ha: true");
        fleet.apply();
        fleet.ok(&["vm", "migrate", "a", "pve-03"]);
        fleet.ok(&["vm", "rebuild", "-y", "a"]);
        assert_eq!(place(), ("pve-03".into(), true));
        site.proxmox.with(|cluster| {
            assert_eq!((&*cluster.ha.resources["ct:100"]["state"], &cluster.ha_failures), ("started", &vec![]));
            assert_eq!(Vec::from_iter(cluster.backup_jobs.values().map(|job| job["vmid"].as_str())), ["100"]);
            assert_eq!(cluster.containers[&100].pool.as_deref(), Some("prod"));
        });
        fleet.ok(&["destroy", "-y", "a"]);
        site.proxmox
            .with(|it| assert!(it.containers.is_empty() && it.ha.resources.is_empty() && it.backup_jobs.is_empty()));
    }
}

#[test]
fn what_only_one_node_has_keeps_a_container_there() {
    let site = cluster(Version::Pve9);
    site.fleet.edit("fleet.yaml", "iso_storage:", "ssh: root\n      iso_storage:");
    site.declare_containers("a: {profile: ct, ha: true, mounts: {/media: {bind: /tank}}}");
    site.fleet.run(&["plan"]).exits(2).says("only its own node has the source of its bind mount /tank");

    site.fleet.edit("fleet.yaml", "ssh: root", "ssh: false");
    site.declare_containers("a: {profile: ct, node: pve-01}");
    site.fleet.apply();
    site.proxmox.with(|it| it.containers.get_mut(&100).unwrap().config.insert("mp0".into(), "/tank,mp=/media".into()));
    site.is_quiet();
    site.fleet.run(&["vm", "migrate", "a", "pve-02"]).exits(2).says("add `shared: true`");
    assert_eq!(site.starts(100), 2);
}

#[test]
fn a_container_is_shut_down_for_its_nodes_reboot_and_started_again() {
    let site = cluster(Version::Pve9);
    site.declare_containers("a: {profile: ct, node: pve-01}");
    site.fleet.apply();
    let _node = site.fleet.join("pve-01");
    // The node's agent has a folder for its root, and cannot reboot.
    site.fleet.run(&["reboot", "-y", "pve-01"]).exits(1).says("a (container 100)").says("power switch");
    site.fleet.wait_for_stage("a", "ready");
    assert_eq!((site.container(100).running, site.starts(100)), (true, 3));
}

#[test]
fn the_exercise_takes_a_container_through_every_operation() {
    let site = cluster(Version::Pve9);
    site.declare_containers(
        "a: {profile: ct, ha: true, backup: nightly, mounts: {/srv: {size: 1G, storage: local-lvm}}}",
    );
    let before = site.volumes();
    let report = site.fleet.ok(&["doctor", "--exercise", "-y"]).says("a container called fleetd-exercise");
    report.says("ok       container: rebuild").says("15 trials passed, 0 failed, 0 skipped. The guest is gone.");
    assert_eq!(site.scripts().len(), 2, "the way in is tried at its creation and at its rebuild");
    let mut left = site.volumes();
    left.retain(|volume| !before.contains(volume) && !volume.contains(":vztmpl/"));
    assert_eq!((left, site.container_ids()), (vec![], vec![]));
}
