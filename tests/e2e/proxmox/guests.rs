//! The guests of the stand-in follow what is done to their VMs. Other tests rely on that.

use crate::harness::site::Site;
use crate::harness::{read, write};

#[test]
fn a_guest_follows_a_rollback_a_migration_and_a_new_boot_disk() {
    let site = Site::start();
    site.declare("vm-01: {profile: auto}");
    site.fleet.apply();
    let (file, settings) = (site.fleet.path("guests/100/file"), site.fleet.path("guests/100/etc/fleetd/agent.yaml"));
    let run = |line: &str| drop(site.proxmox.run(line).unwrap());

    write(&file, "before");
    run("POST qemu/100/snapshot?snapname=first");
    write(&file, "after");
    run("POST qemu/100/snapshot/first/rollback?start=1");
    assert_eq!(read(&file), "before");
    site.fleet.wait_for_ping("vm-01");
    run("DELETE qemu/100/snapshot/first");

    site.proxmox.with(|cluster| {
        cluster.nodes.insert("pve-02".into(), true);
        cluster.storages.values_mut().for_each(|storage| storage.shared = true);
    });
    run("POST qemu/100/migrate?target=pve-02&online=1");
    site.fleet.ok(&["call", "vm-01", "test.ping"]);
    run("POST /nodes/pve-02/qemu/100/migrate?target=pve-01&online=1");

    let boot_from = |disk: &str| {
        run("POST qemu/100/status/stop");
        run(&format!("POST qemu/100/config?scsi0=local-lvm:{disk}"));
        run("POST qemu/100/status/start");
    };
    boot_from("0,import-from=local-lvm:base-9000-disk-0");
    assert!(!file.exists() && settings.exists(), "a new system runs its first-boot data");
    boot_from("vm-100-disk-0");
    assert_eq!(read(&file), "before");
    site.fleet.wait_for_ping("vm-01");

    let log = site.fleet.path("guests/100.log");
    std::fs::remove_file(&log).unwrap();
    boot_from("4");
    assert!(site.vm(100).running && !log.exists(), "a blank disk starts no agent");
}
