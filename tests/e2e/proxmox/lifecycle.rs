//! What happens to a VM after it is made.

use serde_json::json;

use super::one_vm;
use crate::harness::site::Site;

#[test]
fn every_field_reaches_proxmox() {
    let site = Site::start();
    site.fleet.write("vms/back.yaml", "networks: {back: {bridge: br1, cidr6: '2001:db8::/64'}}");
    site.fleet.set_secret("ops", "hunter2-hunter2");
    site.declare(
        "vm-01: {profile: bare, vmid: 444, cores: 2, sockets: 2, cpu: host, memory: 2G, balloon: 1G, firmware: uefi, \
         disks: {data: 2G}, nics: [{network: back, vlan: 9, mac: 02-00-00-00-00-0A, ip6: '2001:db8::5'}], pool: prod, \
         start_at_boot: true, power: stopped, options: {numa: true}, users: [{name: ops, password: !secret ops}]}",
    );
    site.fleet.apply().says("stopped");
    let vm = site.vm(444);
    let plain =
        ["cores", "sockets", "cpu", "memory", "balloon", "bios", "onboot", "numa"].map(|key| vm.config[key].as_str());
    assert_eq!(
        (plain, vm.running, vm.pool.as_deref()),
        (["2", "2", "host", "2048", "1024", "ovmf", "1", "1"], false, Some("prod"))
    );
    for (key, part) in [
        ("scsi1", "size=2G"),
        ("efidisk0", "local-lvm:"),
        ("net1", "02:00:00:00:00:0A"),
        ("net1", "tag=9"),
        ("ipconfig1", "ip6=2001:db8::5/64"),
    ] {
        assert!(vm.config[key].to_lowercase().contains(&part.to_lowercase()), "{key}: {:?}", vm.config);
    }
    let first_boot: String = site.snippets().iter().map(|path| crate::harness::read(path)).collect();
    assert!(first_boot.contains("$6$") && !first_boot.contains("hunter2"), "{first_boot}");
    site.is_quiet();
}

#[test]
fn a_vm_with_no_node_goes_where_most_memory_is_free() {
    let site = Site::start();
    site.proxmox.with(|cluster| {
        cluster.nodes.insert("pve-02".into(), true);
        cluster.storages.get_mut("local-lvm").unwrap().shared = true;
        cluster.memory.insert("pve-02".into(), (2 << 30, 64 << 30));
    });
    site.declare("a: {profile: bare, memory: 4G}\nb: {profile: bare, memory: 4G}\nc: {profile: bare, memory: 4G}");
    let plan = site.fleet.json(&["plan"]);
    assert_eq!(
        [0, 1, 2].map(|index| plan["vms"][index]["node"].clone()),
        ["pve-02", "pve-02", "pve-01"].map(|node| json!(node))
    );
}

#[test]
fn restarts_need_their_flag_and_go_one_at_a_time() {
    let site = Site::start();
    site.declare("vm-[1:2]: {profile: auto}");
    site.fleet.apply();
    site.declare("vm-[1:2]: {profile: auto, cores: 2}");
    site.fleet.apply();
    site.fleet.ok(&["plan"]).says("fleetd apply --reboot");
    site.writes();
    site.fleet.ok(&["apply", "-y", "--reboot"]).says("Batch: vm-2").says("2 machines ready");
    let switches: Vec<String> =
        site.writes().iter().filter_map(|write| Some(write.split_once("/status/")?.1.into())).collect();
    assert_eq!(switches, ["shutdown", "start", "shutdown", "start"]);
    assert_eq!(site.vm(101).config["cores"], "2");
    site.is_quiet();
}

#[test]
fn what_leaves_the_file_goes_only_after_its_own_confirmation() {
    let site = Site::start();
    site.declare("a: {profile: bare, vmid: 100, disks: {data: 1G}}\nb: {profile: bare, vmid: 101}\nc: {profile: bare, vmid: 102, protect: true}");
    site.fleet.apply();
    site.declare("a: {profile: bare, vmid: 100, tags: [new]}");
    for _ in 0..2 {
        site.fleet
            .run(&["apply", "-y"])
            .exits(1)
            .says("erased  (destructive)")
            .says("- b on pve: destroy")
            .says("--allow-destroy");
        assert_eq!(
            (site.vmids().len(), site.vm(100).config["tags"].as_str(), site.vm(100).config.contains_key("scsi1")),
            (3, "new", true)
        );
    }
    site.fleet.ok(&["apply", "-y", "--allow-destroy"]).says("c is protected");
    assert_eq!((site.vmids(), site.vm(100).config.contains_key("scsi1")), (vec![100, 102], false));
    site.fleet.run(&["destroy", "-y", "c"]).exits(2).says("c is protected");
    site.fleet.ok(&["vm", "forget", "-y", "c"]);
    site.fleet.ok(&["status"]).says("UNMANAGED");
    assert_eq!(site.vmids(), [100, 102]);
}

#[test]
fn a_disk_whose_erasure_failed_can_be_kept_and_needs_a_new_confirmation() {
    let site = Site::start();
    let with_data = "a: {profile: bare, disks: {data: 1G}}";
    site.declare(with_data);
    site.fleet.apply();
    let volumes = site.volumes();
    site.declare("a: {profile: bare}");
    let refusal = proxmox_stand_in::Fault::once("POST /config", proxmox_stand_in::Effect::Refuse(400, "no".into()));
    site.proxmox.with(|cluster| cluster.faults.push(refusal));
    site.fleet.run(&["apply", "-y", "--allow-destroy"]).exits(1);
    site.fleet.run(&["apply", "-y"]).exits(1).says("Nothing was destroyed");
    site.declare(with_data);
    site.fleet.apply();
    assert_eq!(site.volumes(), volumes);
}

#[test]
fn the_machine_that_the_server_runs_on_is_never_destroyed() {
    let site = Site::start();
    site.fleet.edit("fleet.yaml", "server: 127.0.0.1", "server: 192.0.2.5");
    site.declare("home: {profile: bare, ip: 192.0.2.5}");
    site.fleet.apply();
    site.fleet.run(&["destroy", "-y", "home"]).exits(2).says("this server runs on home");
    site.fleet.run(&["vm", "rebuild", "-y", "home"]).exits(2).says("this server runs on home");
    site.declare("");
    site.fleet.ok(&["apply", "-y", "--allow-destroy"]).says("this server runs on home");
    assert!(site.vm(100).running);
}

#[test]
fn a_vm_stops_starts_and_reboots() {
    let site = one_vm();
    site.fleet.apply();
    site.fleet.ok(&["vm", "stop", "vm-01"]).says("vm-01: stopped");
    site.fleet.run(&["plan", "--check"]).says("stopped → running");
    for order in ["start", "reboot"] {
        site.fleet.ok(&["vm", order, "vm-01"]).says("vm-01: ready");
    }
    assert_eq!(site.proxmox.with(|cluster| cluster.starts[&100]), 3);
    site.fleet.run(&["vm", "start", "vm-1"]).exits(2).says("did you mean `vm-01`");
}

#[test]
fn a_rebuild_retires_the_old_key_and_admits_the_new_one() {
    let site = one_vm();
    site.fleet.edit("vms/all.yaml", "profile: auto", "profile: debian");
    let mut apply = site.fleet.in_background(&["apply", "-y"]);
    site.fleet.wait_for_key("minions_pre", "vm-01");
    site.fleet.keys(&["accept", "vm-01"]).exits(0);
    assert_eq!(apply.wait(), Some(0));
    let before = site.vm(100).config;
    site.fleet.ok(&["vm", "rebuild", "-y", "vm-01"]).says("± vm-01 on pve: rebuild").says("1 machine ready");
    let after = site.vm(100).config;
    assert!(after["cicustom"] != before["cicustom"] && after["ipconfig0"] == before["ipconfig0"]);
    site.fleet.wait_for_key("minions_revoked", "vm-01");
    assert_eq!((site.snippets().len(), site.fleet.targets("").len()), (2, 1));
}

#[test]
fn a_renamed_vm_keeps_its_disks_its_key_and_its_address() {
    let mut site = one_vm();
    site.fleet.apply();
    for (from, to) in [("vm-01", "web"), ("web", "www")] {
        site.fleet.ok(&["vm", "rename", "-y", from, to]);
        site.fleet.wait_for_stage(to, "ready");
        site.fleet.keys(&["list"]).says(to).never_says(from);
    }
    site.fleet.crash_server();
    site.fleet.wait_for_stage("www", "ready");
    assert_eq!((site.vmids(), site.vm(100).config["name"].as_str()), (vec![100], "www"));
    site.is_quiet();
}

#[test]
fn ignored_fields_are_set_once_and_then_left_to_others() {
    let site = Site::start();
    site.declare("vm-01: {profile: bare, memory: 2G, ignore: [memory]}");
    site.fleet.apply();
    assert_eq!(site.vm(100).config["memory"], "2048");
    site.proxmox.with(|cluster| cluster.vms.get_mut(&100).unwrap().config.insert("memory".into(), "4096".into()));
    site.is_quiet();
}

#[test]
fn a_saved_plan_is_applied_once_and_refused_when_stale() {
    let site = Site::start();
    let (fleet, saved) = (&site.fleet, site.fleet.path("saved.json").display().to_string());
    let (save, apply) = (["plan", "--save", &saved], ["apply", "--plan", &saved]);
    site.declare("vm-01: {profile: bare, tags: [a]}");
    fleet.run(&["plan", "--check"]).exits(3);
    fleet.ok(&save);
    fleet.ok(&apply);
    fleet.run(&apply).exits(2).says("has since published revision 1");
    site.declare("vm-01: {profile: bare, tags: [b]}");
    fleet.ok(&save);
    site.proxmox.with(|cluster| cluster.vms.get_mut(&100).unwrap().running = false);
    fleet.run(&apply).exits(2).says("stale: the VMs have changed");
    site.declare("vm-01: {profile: bare, tags: [c]}");
    fleet.run(&apply).exits(2).says("files or variables have changed");
    fleet.run(&["apply", "--plan", "fleet.yaml"]).exits(2).says("not a saved plan");
}
