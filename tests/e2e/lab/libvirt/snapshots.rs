//! Snapshots of guests that boot nothing, whose disks the tests write to themselves.

use serde_json::json;

use super::Host;
use crate::harness::column;

#[test]
#[ignore = "needs root and the lab: run tests/lab/run"]
fn a_restore_puts_back_the_disks_and_leaves_the_definition() {
    let host = Host::start();
    let fleet = &host.fleet;
    let declare =
        |fields: &str| host.declare(&format!("a: {{profile: bare, firmware: uefi, power: stopped, {fields}}}"));
    declare("disks: {data: 8MiB, gone: 8MiB}");
    fleet.apply();
    host.fill("a", "vda", 1);
    host.fill("a", "vdb", 1);
    fleet.ok(&["vm", "snapshot", "a", "stopped"]);
    host.fill("a", "vda", 2);
    host.fill("a", "vdb", 2);
    host.virsh("start a --paused");
    fleet.ok(&["vm", "snapshot", "a", "running"]);
    host.virsh("destroy a");
    assert_eq!(column(&fleet.json(&["vm", "snapshots", "a"]), "name"), json!(["stopped", "running"]));

    declare("disks: {data: 8MiB}");
    fleet.ok(&["apply", "-y", "--allow-destroy"]);
    declare("description: Newer, memory: 192MiB, disks: {data: 9MiB, newer: 8MiB}");
    fleet.apply();
    host.fill("a", "vdc", 3);
    fleet.ok(&["vm", "rename", "-y", "a", "b"]);
    let definition = host.virsh("dumpxml b").says("Newer").stdout;
    for (snapshot, byte) in [("stopped", 1), ("running", 2)] {
        fleet.ok(&["vm", "restore", "-y", "b", snapshot]);
        host.holds("b", "vda", byte);
        host.holds("b", "vdb", byte);
        host.holds("b", "vdc", 3);
    }
    assert_eq!((host.virsh("dumpxml b").stdout, host.domains()), (definition, vec!["b".into()]));
    fleet.ok(&["plan"]).says("disks.data");

    host.virsh("start b --paused");
    fleet.ok(&["vm", "snapshot", "--delete", "-y", "b", "stopped"]);
    assert_eq!(host.snapshots_in("b", "vdb"), ["running"]);
    fleet.ok(&["destroy", "-y", "b"]);
    assert_eq!((host.domains(), host.volumes()), (Vec::new(), "empty".into()));
}

#[test]
#[ignore = "needs root and the lab: run tests/lab/run slow"]
fn slow_snapshots_made_with_virsh_are_listed_and_what_cannot_work_is_refused() {
    let host = Host::start();
    let fleet = &host.fleet;
    host.declare("a: {profile: bare, power: stopped}, raw: {profile: bare, power: stopped, disk: {format: raw}}");
    fleet.apply();
    fleet.run(&["vm", "snapshot", "raw", "first"]).exits(1).says("the disk vda is not qcow2");

    host.fill("a", "vda", 1);
    host.virsh("start a --paused; snapshot-create-as a 'with memory' 'By hand'; destroy a");
    host.fill("a", "vda", 2);
    host.virsh("start a --paused; managedsave a");
    fleet.ok(&["vm", "snapshots", "a"]).says("with memory").says("By hand");
    fleet.ok(&["vm", "restore", "-y", "a", "with memory"]);
    host.holds("a", "vda", 1);
    host.virsh("dominfo a").says("shut off").says("Managed save:   no");

    host.virsh("start a --paused; snapshot-create-as a outside --disk-only");
    fleet.run(&["vm", "restore", "-y", "a", "outside"]).exits(1).says("external snapshot");
    fleet.run(&["vm", "restore", "-y", "a", "with memory"]).exits(1).says("has had another volume since");
    host.virsh("domstate a; destroy a").says("paused");
    fleet.ok(&["vm", "rebuild", "-y", "a"]);
    assert_eq!(host.volumes(), "cidata.iso cidata.iso empty vda.qcow2 vda.raw");
}
