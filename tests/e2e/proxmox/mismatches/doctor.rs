//! `doctor` passes only where `apply` can work.

use crate::harness::site::Site;

/// The text is a name that Proxmox gave the thing, so any wording of the finding has it.
#[track_caller]
fn doctor_fails_and_names(site: &Site, text: &str) {
    let doctor = site.fleet.run(&["doctor"]);
    assert_ne!(doctor.code, Some(0), "{}", doctor.stdout);
    doctor.says(text);
}

#[test]
fn a_privilege_that_is_held_only_elsewhere_is_missing() {
    let site = Site::start();
    site.declare("vm-01: {profile: bare}");
    site.proxmox.with(|cluster| cluster.confine("Datastore.AllocateSpace", "/storage/local"));
    doctor_fails_and_names(&site, "Datastore.AllocateSpace");

    site.proxmox.with(|cluster| cluster.confine("Datastore.AllocateSpace", "/storage/local-lvm"));
    site.fleet.ok(&["doctor"]);
    site.fleet.apply();
}

#[test]
fn a_start_order_needs_a_privilege_on_the_whole_cluster() {
    let site = Site::start();
    site.proxmox.with(|cluster| cluster.token.privileges.remove("Sys.Modify"));
    site.declare("vm-01: {profile: bare}");
    site.fleet.ok(&["doctor"]);
    site.declare("vm-01: {profile: bare, options: {startup: order=1}}");
    doctor_fails_and_names(&site, "Sys.Modify");
}

#[test]
fn an_option_that_only_root_can_set_is_named() {
    let site = Site::start();
    site.declare("vm-01: {profile: bare, options: {hugepages: any}}");
    doctor_fails_and_names(&site, "hugepages");
}

/// Proxmox answers 403 for a pool that does not exist, although no grant would help.
#[test]
fn a_missing_pool_is_made_or_named() {
    let site = Site::start();
    site.declare("vm-01: {profile: bare, pool: staging}");
    let doctor = site.fleet.run(&["doctor"]);
    if doctor.code == Some(0) {
        site.fleet.apply();
        assert_eq!(site.vm(100).pool.as_deref(), Some("staging"));
    } else {
        doctor.says("staging");
    }
}

/// Early releases of 8 do not know `Sys.AccessNetwork`.
#[test]
fn the_older_privileges_for_a_download_are_enough() {
    let site = Site::start();
    site.proxmox.with(|cluster| cluster.token.privileges.remove("Sys.AccessNetwork"));
    super::images::declare_vm_from(&site, "disk.qcow2", super::images::QCOW2);
    site.fleet.ok(&["doctor"]);
    site.fleet.apply();
}
