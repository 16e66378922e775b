//! `fleetd vm snapshot`, `snapshots` and `restore`.

use proxmox_stand_in::{Plugin, Storage};
use serde_json::json;

use crate::harness::site::Site;
use crate::harness::{column, read, wait_for, write};

fn publish(site: &Site, text: &str) {
    site.fleet.write_states(&format!("/tmp/version: {{file.managed: [contents: {text}, makedirs: true]}}"));
    site.fleet.apply();
}

fn ready_vm(fields: &str) -> Site {
    let site = Site::start();
    site.declare(&format!("vm-01: {{profile: auto, {fields}}}"));
    publish(&site, "one");
    site
}

#[track_caller]
fn assert_is_on(site: &Site, revision: u64, text: &str) {
    let status = site.fleet.status("vm-01");
    assert_eq!(
        (&status["revision"], &status["last_run"]["revision"]),
        (&json!(revision), &json!(revision)),
        "{status:#}"
    );
    assert_eq!(read(&site.fleet.path("guests/100/tmp/version")).trim(), text);
    site.fleet.ok(&["call", "vm-01", "test.ping"]);
}

#[test]
fn a_restore_brings_back_the_disks_the_revision_and_the_link() {
    let mut site = ready_vm("disks: {data: 1G}");
    let kept = site.fleet.path("guests/100/etc/kept");
    write(&kept, "yes");
    site.proxmox.with(|cluster| cluster.write_disk(100, "scsi1", "then"));
    site.fleet.ok(&["vm", "snapshot", "vm-01", "good", "-m", "Before <the> upgrade"]).says("Took the snapshot good");

    site.fleet.edit("vms/all.yaml", "data: 1G", "data: 1G, newer: 1G");
    publish(&site, "two");
    site.fleet.ok(&["rotate", "agent-key", "vm-01"]);
    std::fs::remove_file(&kept).unwrap();
    site.proxmox.with(|cluster| ["scsi1", "scsi2"].map(|slot| cluster.write_disk(100, slot, "now")));
    site.fleet.ok(&["vm", "snapshot", "vm-01"]);
    assert_eq!(column(&site.fleet.json(&["vm", "snapshots", "vm-01"]), "revision"), json!([1, 2]));
    site.fleet.ok(&["vm", "snapshots", "vm-01"]).says("Before <the> upgrade");

    site.fleet.run(&["vm", "restore", "vm-01", "good"]).exits(2).says("pass -y");
    site.fleet.run(&["vm", "restore", "-y", "vm-01", "god"]).exits(2).says("did you mean `good`");
    site.fleet.ok(&["vm", "restore", "-y", "vm-01", "good"]).says("vm-01: ready").says("It is on revision 1");
    assert_is_on(&site, 1, "one");
    assert_eq!(read(&kept), "yes");
    let data = site.proxmox.with(|cluster| ["scsi1", "scsi2"].map(|slot| cluster.disk(100, slot).unwrap().data));
    assert_eq!(data, ["then", "now"], "a disk that is newer than the snapshot stays");

    site.fleet.crash_server();
    site.fleet.wait_for_ping("vm-01");
    site.fleet.apply();
    assert_is_on(&site, 2, "two");

    site.fleet.ok(&["rotate", "server-key"]);
    site.fleet.run(&["rotate", "server-key", "--finish"]).exits(2).says("of vm-01 pins a former key");
}

#[test]
fn a_restore_keeps_a_disk_that_was_added_by_hand_and_the_plan_sees_what_came_back() {
    let site = Site::start();
    site.declare("vm-01: {profile: bare, tags: [old], nics: [{network: lan, ip: dhcp}]}");
    site.fleet.apply();
    site.fleet.ok(&["vm", "snapshot", "vm-01", "first"]);
    site.declare("vm-01: {profile: bare}");
    site.fleet.apply();
    site.proxmox.run("POST qemu/100/config?scsi9=local-lvm:1").unwrap();
    site.proxmox.with(|cluster| cluster.write_disk(100, "scsi9", "theirs"));

    site.fleet.ok(&["vm", "restore", "-y", "vm-01", "first"]);
    let (data, cuts) = site.proxmox.with(|it| (it.disk(100, "scsi9").unwrap().data, it.power_cuts.len()));
    assert_eq!((data.as_str(), cuts), ("theirs", 0));
    site.fleet.apply().says("old → none");
    assert!(!site.vm(100).config.contains_key("net1"));
}

#[test]
fn a_snapshot_that_was_taken_by_hand_has_the_revision_of_its_time() {
    let site = ready_vm("");
    site.proxmox.run("POST qemu/100/snapshot?snapname=manual").unwrap();
    let taken = std::time::SystemTime::now();
    wait_for("the second of the snapshot is over", || taken.elapsed().unwrap().as_millis(), |passed| *passed > 1000);
    publish(&site, "two");
    site.fleet.ok(&["vm", "restore", "-y", "vm-01", "manual"]);
    assert_is_on(&site, 1, "one");
    site.fleet.ok(&["vm", "snapshot", "--delete", "-y", "vm-01", "manual"]);
    site.fleet.ok(&["vm", "snapshots", "vm-01"]).says("has no snapshots");

    site.proxmox.run("POST qemu/100/snapshot?snapname=awake&vmstate=1").unwrap();
    site.fleet.run(&["vm", "restore", "-y", "vm-01", "awake"]).exits(1).says("holds the guest's memory");
}

#[test]
fn what_cannot_be_done_leaves_the_guest_running_and_ready() {
    let site = Site::start();
    site.proxmox.with(|cluster| {
        cluster.storages.insert("zfs".into(), Storage::new(Plugin::Zfs, "images"));
        cluster.storages.insert("files".into(), Storage::new(Plugin::Directory, "images"));
    });
    site.declare("vm-01: {profile: bare, disks: {data: {size: 1G, storage: zfs}}}");
    site.fleet.apply();
    let snapshot = |name: &str| site.fleet.run(&["vm", "snapshot", "vm-01", name]);
    snapshot("first").exits(0);
    snapshot("first").exits(2).says("already has a snapshot `first`");
    snapshot("current").exits(2).says("keeps the name");
    snapshot("a b").exits(2).says("not a name for a snapshot");
    snapshot("second").exits(0);
    site.fleet
        .run(&["vm", "restore", "-y", "vm-01", "first"])
        .exits(1)
        .says("vm-01 is as it was")
        .says("first delete second");
    site.fleet.ok(&["status"]).says("it was not restored");

    site.fleet.edit("vms/all.yaml", "storage: zfs", "storage: files");
    site.fleet.run(&["plan"]).exits(2).says("cannot move without its snapshots");
    site.declare("vm-01: {profile: bare}");
    site.fleet.run(&["apply", "-y", "--allow-destroy"]).exits(1).says("while the snapshot first has it");
    assert!(site.vm(100).config.contains_key("scsi1"));

    site.declare(
        "vm-01: {profile: bare, protect: true, disks: {data: 1G, raw: {size: 1G, storage: files, format: raw}}}",
    );
    site.fleet.apply();
    snapshot("third").exits(1).says("scsi2 on files");
    site.fleet.run(&["vm", "restore", "-y", "vm-01", "second"]).exits(2).says("vm-01 is protected");
    assert_eq!(
        (site.fleet.status("vm-01")["stage"].as_str(), site.proxmox.with(|it| it.starts[&100])),
        (Some("ready"), 1)
    );
}
