//! Storages that are shared, that only some nodes have, or that hold leftovers.

use proxmox_stand_in::{Plugin, Storage, StorageFault};

use crate::harness::site::Site;

/// The template's storage, which is also the site's, is shared.
fn shared_site() -> Site {
    let site = Site::start();
    site.proxmox.with(|cluster| cluster.storages.get_mut("local-lvm").unwrap().shared = true);
    site
}

fn is_made_in_spite_of(fault: StorageFault) {
    let site = shared_site();
    site.proxmox.with(|cluster| cluster.storage_faults.push(fault));
    site.declare("vm-01: {profile: bare}");
    site.fleet.apply();
    assert!(site.proxmox.with(|cluster| cluster.storage_faults.is_empty()));
    assert!(site.vmids() == [100] && site.vm(100).running);
}

#[test]
fn a_clone_that_could_not_lock_a_shared_storage_is_tried_again() {
    is_made_in_spite_of(StorageFault::LockTimesOut);
}

#[test]
fn a_clone_whose_work_on_a_shared_storage_timed_out_is_tried_again() {
    is_made_in_spite_of(StorageFault::WorkTimesOut);
}

#[test]
fn a_disk_that_is_briefly_missing_after_its_clone_is_waited_for() {
    let site = shared_site();
    site.proxmox.with(|cluster| cluster.looks_that_miss_a_clone = 2);
    site.declare("vm-01: {profile: bare, disk: 8G}");
    site.fleet.apply();
    let vm = site.vm(100);
    assert!(vm.running && vm.config["scsi0"].contains("size=8G"), "{vm:?}");
}

#[test]
fn a_leftover_volume_that_stops_a_clone_is_named() {
    let site = Site::start();
    site.proxmox.with(|cluster| cluster.add_stray("pve-01", "local-lvm:vm-100-cloudinit"));
    site.declare("vm-01: {profile: bare, vmid: 100}");
    site.fleet.run(&["apply", "-y"]).exits(1).says("vm-100-cloudinit");
    assert_eq!(site.writes().iter().filter(|write| write.ends_with("/clone")).count(), 1, "trying again cannot help");
    assert_eq!(site.proxmox.with(|cluster| cluster.strays()), ["local-lvm:vm-100-cloudinit"]);
}

#[test]
fn a_vm_goes_to_a_node_that_has_its_storage() {
    let site = shared_site().without_snippets();
    site.proxmox.with(|cluster| {
        cluster.nodes.insert("pve-02".into(), true);
        cluster.memory.insert("pve-02".into(), (0, 64 << 30));
        cluster.storages.insert("fast".into(), Storage::new(Plugin::Zfs, "images").only_on(&["pve-01"]));
    });
    site.declare("vm-01: {profile: bare, disks: {data: {size: 1G, storage: fast}}}");
    site.fleet.apply();
    assert_eq!(site.vm(100).node, "pve-01");

    site.fleet.write(
        "vms/more.yaml",
        "vms: {vm-02: {profile: bare, node: pve-02, disks: {data: {size: 1G, storage: fast}}}}",
    );
    let refused = site.fleet.run(&["apply", "-y"]).says("fast").says("pve-02");
    assert_ne!(refused.code, Some(0));
    assert_eq!(site.vmids(), [100], "it is refused before anything is made");
}
