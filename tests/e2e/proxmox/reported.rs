//! The 20 faults that users of other Proxmox tools report most. Each test runs against PVE 8 and PVE 9.

use std::time::Duration;

use proxmox_stand_in::{Effect, Fault, Version, Vm};

use crate::harness::site::Site;
use crate::harness::wait_for;

const KEY: &str = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIDk+a/b ops@lab";

/// The VM has no agent, unless its fields say otherwise.
fn on_both(fields: &str, test: impl Fn(&Site) + Sync) {
    std::thread::scope(|scope| {
        for version in [Version::Pve8, Version::Pve9] {
            let test = &test;
            scope.spawn(move || {
                let site = Site::start();
                site.proxmox.with(|cluster| cluster.version = version);
                declare(&site, fields);
                test(&site);
            });
        }
    });
}

fn declare(site: &Site, fields: &str) {
    site.declare(&format!("vm-01: {{profile: bare, {fields}}}"));
}

fn add_node(site: &Site) {
    site.proxmox.with(|cluster| cluster.nodes.insert("pve-02".into(), true));
}

#[test]
fn f01_tags_are_a_lower_case_set() {
    on_both("tags: [Web, db, A]", |site| {
        site.fleet.apply();
        site.set(100, "tags", "WEB;a,db");
        site.is_quiet();
    });
}

#[test]
fn f02_what_the_template_gave_is_not_offered_for_removal() {
    on_both("", |site| {
        site.set(9000, "cpu", "host");
        site.set(9000, "vga", "serial0");
        site.fleet.apply();
        site.is_quiet();
        assert_eq!(site.vm(100).config["cpu"], "host");
    });
}

#[test]
fn f03_ssh_keys_and_options_that_read_back_differently_change_nothing() {
    on_both(
        &format!(
            "users: [{{name: ops, ssh_keys: ['{KEY}']}}], options: {{numa: true, agent: 'fstrim_cloned_disks=1,enabled=1'}}"
        ),
        |site| {
            site.set(9000, "sshkeys", "ssh-ed25519%20AAAA%2B%20a%40b%0A");
            site.fleet.apply();
            site.is_quiet();
        },
    );
}

#[test]
fn f04_an_edited_user_or_snippet_never_replaces_the_vm() {
    on_both("users: [{name: ops}]", |site| {
        site.fleet.apply();
        site.writes();
        declare(site, &format!("users: [{{name: ops, ssh_keys: ['{KEY}']}}], cloud_init: {{timezone: UTC}}"));
        site.fleet.ok(&["apply", "-y", "--reboot", "--allow-destroy"]).says("needs rebuild: `fleetd vm rebuild vm-01`");
        assert_eq!(site.writes(), [""; 0]);
    });
}

#[test]
fn f05_an_imported_vm_differs_in_nothing_that_only_creation_sets() {
    on_both("", |site| {
        site.declare("");
        site.make_by_hand(200, "old");
        site.fleet.ok(&["import", "old", "-y"]);
        site.fleet.ok(&["vm", "set", "old", "template=debian-12", "firmware=uefi"]);
        site.is_quiet();
    });
}

#[test]
fn f06_a_migrated_vm_is_found_and_changed_where_it_is() {
    on_both("node: pve-01", |site| {
        site.fleet.apply();
        add_node(site);
        site.proxmox.with(|cluster| cluster.vms.get_mut(&100).unwrap().node = "pve-02".into());
        site.is_quiet();
        declare(site, "node: pve-01, tags: [moved]");
        site.fleet.apply();
        assert_eq!((site.vmids(), site.vm(100).config["tags"].as_str()), (vec![100], "moved"));
    });
}

#[test]
fn f07_a_vm_deleted_by_hand_is_created_again() {
    on_both("", |site| {
        site.fleet.apply();
        site.proxmox.with(|cluster| cluster.vms.remove(&100));
        site.fleet.apply().says("it is gone from its site");
        assert_eq!((site.vmids().len(), site.snippets().len()), (1, 2));
        site.is_quiet();
    });
}

#[test]
fn f08_a_stranger_with_a_reused_id_is_never_written_to() {
    on_both("", |site| {
        site.fleet.apply();
        site.make_by_hand(100, "theirs");
        site.writes();
        site.fleet.run(&["vm", "stop", "vm-01"]).exits(1);
        site.fleet.ok(&["destroy", "-y", "vm-01"]);
        assert!(site.vm(100).running && site.writes().iter().all(|write| !write.contains("/100")));
    });
}

#[test]
fn f09_an_offline_node_leaves_its_vms_unknown_and_the_rest_goes_on() {
    on_both("", |site| {
        site.fleet.apply();
        site.proxmox.with(|cluster| {
            cluster.nodes.insert("pve-02".into(), false);
            cluster.vms.get_mut(&100).unwrap().node = "pve-02".into();
        });
        site.declare("vm-0[1:2]: {profile: bare}");
        site.fleet.run(&["apply", "-y"]).exits(1).says("? vm-01 on pve: unknown").says("+ vm-02");
        assert_eq!(site.vmids(), [100, 101]);
    });
}

#[test]
fn f10_parallel_clones_ride_out_lock_time_outs() {
    on_both("", |site| {
        site.proxmox.with(|cluster| {
            (cluster.task_time, cluster.storage_lock_wait) = (Duration::from_millis(80), Duration::from_millis(20))
        });
        let lock = "can't lock file '/var/lock/pve-manager/pve-storage-local-lvm' - got timeout";
        site.proxmox.with(|cluster| {
            cluster.faults.push(Fault { times: 4, ..Fault::once("/clone", Effect::FailTask(lock.into())) })
        });
        site.declare("vm-[1:6]: {profile: bare, disks: {data: 1G}}");
        site.fleet.apply().says("6 machines ready");
        assert_eq!(site.vmids().len(), 6);
        assert!(site.writes().iter().filter(|write| write.ends_with("/clone")).count() > 6, "no clone met the lock");
    });
}

#[test]
fn f11_a_clone_that_outlasts_the_wait_is_still_tracked() {
    on_both("", |site| {
        site.proxmox.with(|cluster| cluster.held.insert("qmclone"));
        site.fleet.run(&["apply", "-y", "--timeout", "1ms"]).exits(1).says("The server carries on");
        wait_for("the clone has begun", || site.vmids(), |vmids| *vmids == [100]);
        site.proxmox.with(|cluster| cluster.held.clear());
        site.fleet.wait_for_stage("vm-01", "ready");
        assert_eq!(site.writes().iter().filter(|write| write.ends_with("/clone")).count(), 1);
    });
}

#[test]
fn f12_a_task_that_warns_has_succeeded_and_the_warning_is_shown() {
    on_both("", |site| {
        site.proxmox.with(|cluster| cluster.faults.push(Fault::once("/status/start", Effect::Warn)));
        site.fleet.apply().says("1 machine ready");
        site.fleet.ok(&["status"]).says("its hypervisor warned");
    });
}

#[test]
fn f13_memory_is_read_in_each_of_its_forms() {
    on_both("memory: 2GiB", |site| {
        site.fleet.apply();
        for form in ["2048", "current=2048"] {
            site.set(100, "memory", form);
            site.is_quiet();
        }
    });
}

#[test]
fn f14_a_disk_does_not_shrink_and_nothing_reboots_unannounced() {
    on_both("disk: 8G, disks: {data: 4G}", |site| {
        site.fleet.apply();
        for smaller in ["disk: 7G, disks: {data: 4G}", "disk: 8G, disks: {data: 3G}"] {
            declare(site, smaller);
            site.fleet.run(&["apply", "-y"]).exits(2).says("cannot shrink");
        }
        declare(site, "disk: 9G, disks: {data: 4G}, cores: 3");
        site.fleet.apply().says("(needs reboot)");
        assert_eq!(site.proxmox.with(|cluster| cluster.starts[&100]), 1);
    });
}

#[test]
fn f15_devices_that_are_not_declared_stay() {
    on_both("disks: {data: 1G}", |site| {
        site.set(9000, "scsi1", "local-lvm:base-9000-disk-1,size=1G");
        site.set(9000, "net1", "virtio=BC:24:11:00:90:01,bridge=br9");
        site.fleet.apply();
        declare(site, "");
        site.fleet.ok(&["apply", "-y", "--allow-destroy"]);
        let config = site.vm(100).config;
        assert_eq!(
            ["scsi0", "scsi1", "ide2", "net1", "scsi2"].map(|key| config.contains_key(key)),
            [true, true, true, true, false]
        );
    });
}

#[test]
fn f16_a_nic_that_changes_keeps_its_mac() {
    on_both("", |site| {
        site.fleet.apply();
        let before = site.vm(100).config["net0"].clone();
        declare(site, "vlan: 7");
        site.fleet.apply();
        assert_eq!(site.vm(100).config["net0"], before + ",tag=7");
    });
}

#[test]
fn f17_the_address_is_the_nics_own() {
    on_both("ip: dhcp, mac: '02:00:00:00:00:01'", |site| {
        site.fleet.apply();
        site.fleet.run(&["vm", "address", "vm-01"]).exits(2).says("has no address yet");
        let interface = |name: &str, mac: &str, addresses: &[&str]| {
            (name.into(), mac.into(), addresses.iter().map(|address| address.to_string()).collect())
        };
        let interfaces = vec![
            interface("docker0", "02:42:00:00:00:01", &["172.17.0.1"]),
            interface("eth0", "02:00:00:00:00:01", &["fe80::1", "2001:db8::7"]),
        ];
        site.proxmox.with(|cluster| cluster.guest_interfaces.insert(100, interfaces));
        assert_eq!(site.fleet.ok(&["vm", "address", "vm-01"]).stdout, "2001:db8::7\n");
    });
}

#[test]
fn f18_a_guest_that_ignores_shutdown_is_switched_off() {
    on_both("", |site| {
        site.fleet.apply();
        site.proxmox.with(|cluster| cluster.stubborn.insert(100));
        site.fleet.ok(&["destroy", "-y", "vm-01"]);
        assert!(site.vmids().is_empty());
    });
}

#[test]
fn f19_placement_is_checked_in_the_plan() {
    on_both("node: pve-02", |site| {
        add_node(site);
        site.fleet.run(&["plan"]).exits(2).says("local storage of pve-01");
        site.proxmox.with(|cluster| cluster.storages.values_mut().for_each(|storage| storage.shared = true));
        site.fleet.apply();
        assert_eq!(site.vm(100).node, "pve-02");
    });
}

#[test]
fn f20_privileges_follow_the_version_and_a_refusal_comes_at_once() {
    on_both("ip: dhcp", |site| {
        site.fleet.apply();
        let (needed, other) = match site.proxmox.with(|cluster| cluster.version) {
            Version::Pve8 => ("VM.Monitor", "VM.GuestAgent"),
            Version::Pve9 => ("VM.GuestAgent.Audit", "VM.Monitor"),
        };
        site.proxmox.with(|cluster| {
            cluster.token.privileges.retain(|name| !name.starts_with("VM.GuestAgent") && name != "VM.Monitor")
        });
        site.fleet.run(&["doctor"]).says(needed).says("pveum role add").never_says(other);
        site.fleet.run(&["vm", "address", "vm-01"]).exits(2).says(needed);
    });
}

impl Site {
    fn set(&self, vmid: u32, key: &str, value: &str) {
        self.proxmox
            .with(|cluster| cluster.vms.get_mut(&vmid).map(|vm: &mut Vm| vm.config.insert(key.into(), value.into())));
    }
}
