//! Where Proxmox does something other than a client would expect. Each test asserts on what the user is left with.

mod doctor;
mod images;
mod networks;
mod storages;

use proxmox_stand_in::{Cluster, Values, Version};

use crate::harness::site::Site;
use crate::harness::{wait_for, write};

fn template(cluster: &mut Cluster) -> &mut Values {
    &mut cluster.vms.get_mut(&9000).unwrap().config
}

#[test]
fn a_clone_of_a_protected_template_is_made_and_can_be_destroyed() {
    let site = Site::start().without_snippets();
    site.proxmox.with(|cluster| template(cluster).insert("protection".into(), "1".into()));
    site.declare("vm-01: {profile: auto}");
    site.fleet.apply();
    let vm = site.vm(100);
    assert!(vm.running && !vm.config.contains_key("protection"), "{vm:?}");
    site.fleet.ok(&["destroy", "-y", "vm-01"]);
    assert_eq!(site.vmids(), [0; 0]);
}

#[test]
fn a_vm_under_ha_is_in_the_state_that_was_asked_for_when_the_command_ends() {
    let site = Site::start();
    site.declare("vm-01: {profile: bare}");
    site.fleet.apply();
    site.proxmox.with(|cluster| cluster.ha.manage(100));
    for (command, is_running, starts) in [("reboot", true, 2), ("stop", false, 2), ("start", true, 3)] {
        site.fleet.ok(&["vm", command, "vm-01"]);
        let state = || site.proxmox.with(|cluster| (cluster.vms[&100].running, cluster.starts[&100]));
        assert_eq!(state(), (is_running, starts), "after `vm {command}`");
        wait_for("HA has nothing left to do", || site.proxmox.with(|cluster| cluster.is_idle()), |is_idle| *is_idle);
        assert_eq!(state(), (is_running, starts), "a while after `vm {command}`");
    }
    site.fleet.ok(&["destroy", "-y", "vm-01"]);
    assert_eq!(site.vmids(), [0; 0]);
}

/// On q35, IDE and SATA are one controller, for which some cloud kernels have no driver.
#[test]
fn first_boot_data_is_on_a_bus_that_cloud_kernels_can_read() {
    for site in [Site::start(), Site::start().without_snippets()] {
        site.proxmox.with(|cluster| {
            let config = template(cluster);
            let disk = config.remove("scsi0").unwrap();
            config.remove("ide2");
            config.extend(proxmox_stand_in::values(&[
                ("virtio0", &disk),
                ("boot", "order=virtio0"),
                ("machine", "q35"),
            ]));
        });
        site.declare("vm-01: {profile: auto}");
        site.fleet.apply();
        let config = site.vm(100).config;
        assert!(config.keys().all(|key| !key.starts_with("ide") && !key.starts_with("sata")), "{config:?}");
    }
}

#[test]
fn a_tag_that_the_token_may_not_remove_does_not_stop_a_clone() {
    let site = Site::start();
    site.proxmox.with(|cluster| {
        cluster.version = Version::Pve8;
        cluster.token.privileges.remove("Sys.Modify");
        cluster.registered_tags.insert("template".into());
    });
    site.declare("vm-01: {profile: bare}");
    site.fleet.apply();
    assert!(site.vm(100).running);
    site.is_quiet();
}

#[test]
fn a_templates_vendor_data_reaches_its_clone() {
    let site = Site::start();
    write(&site.fleet.path("vz/snippets/vendor.yaml"), "#cloud-config\n");
    let vendor = "vendor=local:snippets/vendor.yaml";
    site.proxmox.with(|cluster| template(cluster).insert("cicustom".into(), vendor.into()));
    site.declare("vm-01: {profile: auto}");
    site.fleet.apply();
    let cicustom = &site.vm(100).config["cicustom"];
    assert!(cicustom.split(',').any(|part| part == vendor), "{cicustom}");
}
