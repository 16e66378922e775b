//! Every VM of a site, for Prometheus and for Ansible. The lab has the real Ansible.

use serde_json::{Value, json};

use crate::harness::site::Site;
use crate::harness::{FLEETD, Ran, http, read, write, write_program};

/// One managed VM, and one that was made by hand and has Docker's bridge, a NIC on another network, and DHCP.
pub fn with_a_hand_made_vm(site: Site) -> Site {
    site.make_by_hand(150, "legacy");
    let interfaces = [
        ("docker0", "02:42:00:00:00:01", "172.17.0.1"),
        ("eth0", "BC:24:11:00:00:96", "198.51.100.7"),
        ("eth1", "BC:24:11:00:01:96", "192.0.2.77"),
    ];
    let interfaces = interfaces.map(|(name, mac, ip)| (name.into(), mac.into(), vec![ip.into()]));
    site.proxmox.with(|cluster| cluster.guest_interfaces.insert(150, interfaces.into()));
    site
}

#[test]
fn every_vm_is_a_target_and_a_site_that_is_down_never_shortens_the_list() {
    let mut site = with_a_hand_made_vm(Site::start());
    site.declare("vm-01: {profile: bare, tags: [web], services: [{name: snmp, port: 9116}]}");
    site.fleet.apply();
    let labels = |node, tags, vmid, managed| {
        json!({
            "node": node, "__meta_fleetd_node_tags": tags, "__meta_fleetd_site": "pve", "__meta_fleetd_hypervisor": "pve-01",
            "__meta_fleetd_vmid": vmid, "__meta_fleetd_power": "running", "__meta_fleetd_managed": managed,
            "__meta_fleetd_kind": "vm",
        })
    };
    assert_eq!(
        site.fleet.targets("/vms?site=pve"),
        [
            json!({"targets": ["192.0.2.100:9100"], "labels": labels("vm-01", ",web,", "100", "true")}),
            json!({"targets": ["192.0.2.77:9100"], "labels": labels("legacy", ",legacy,prod,", "150", "false")}),
        ]
    );
    assert_eq!(site.fleet.targets("/vms?tag=prod&port=22")[0]["targets"], json!(["192.0.2.77:22"]));
    assert_eq!(http::get(site.fleet.address, "/sd/vms?site=pv", "").status, 400);
    let service = &site.fleet.targets("")[0];
    assert_eq!(
        ["site", "hypervisor", "vmid"].map(|name| &service["labels"][format!("__meta_fleetd_{name}")]),
        ["pve", "pve-01", "100"]
    );

    let refusal = proxmox_stand_in::Effect::Refuse(500, "down".into());
    let fault = proxmox_stand_in::Fault { request: "/cluster/resources".into(), times: 1000, effect: refusal };
    site.proxmox.with(|cluster| cluster.faults.push(fault));
    site.fleet.ok(&["inventory"]).says("the site pve is not listed").says("vm-01");
    assert_eq!(site.fleet.targets("/vms").len(), 2);
    site.fleet.crash_server();
    assert_eq!(http::get(site.fleet.address, "/sd/vms", "").status, 503);
    site.proxmox.with(|cluster| cluster.faults.clear());
    site.fleet.ok(&["destroy", "-y", "vm-01"]);
    assert!(site.fleet.targets("").is_empty());
}

#[test]
fn the_inventory_has_groups_addresses_users_and_grains_that_stay_text() {
    let site = with_a_hand_made_vm(Site::start());
    site.make_by_hand(151, "vm-01-twin");
    site.declare("vm-01: {profile: auto, tags: [web-1], users: [{name: ops}], grains: {motto: '{{ 6 * 7 }}'}}");
    site.fleet.apply();
    site.proxmox.with(|cluster| cluster.vms.get_mut(&151).unwrap().config.insert("name".into(), "vm-01".into()));
    let inventory = site.fleet.ok(&["inventory", "--list"]).json();
    let groups = ["tag_web_1", "tag_prod", "site_pve"].map(|group| inventory[group]["hosts"].clone());
    let twin = "vm-01-pve-151";
    assert_eq!(groups, [json!(["vm-01"]), json!(["legacy", twin]), json!(["legacy", "vm-01", twin])]);
    let variable = |host: &str, name: &str| inventory["_meta"]["hostvars"][host][name].clone();
    assert_eq!(
        ["legacy", "vm-01", twin].map(|host| variable(host, "ansible_host")),
        ["192.0.2.77", "192.0.2.100", "192.0.2.151"]
    );
    assert_eq!(variable("vm-01", "ansible_user"), "ops");
    assert_eq!(variable("vm-01", "grains")["motto"], json!({"__ansible_unsafe": "{{ 6 * 7 }}"}));
    assert_eq!(site.fleet.ok(&["inventory", "--host", "legacy"]).json()["fleetd_vmid"], 150);
    site.fleet.run(&["inventory", "--host", "legacyy"]).exits(2).says("did you mean `legacy`?");
}

#[test]
fn a_playbook_is_due_until_it_has_ended_well_and_again_when_anything_of_it_changes() {
    let site = Site::start();
    let fleet = &site.fleet;
    site.declare("vm-01: {profile: bare, ansible: {playbook: ansible/site.yml, vars: {a: 1}}}");
    fleet.run(&["check"]).exits(2).says("there is no playbook ansible/site.yml");
    fleet.write("ansible/site.yml", "[]");
    let run = |arguments: &[&str]| Ran::of(fleet.command(FLEETD, arguments).env("PATH", fleet.path("tools")), "");
    run(&["apply", "-y"]).exits(2).says("install ansible-core");
    assert!(site.vmids().is_empty());

    let (runs, code) = (fleet.path("runs"), fleet.path("code"));
    let script = format!(
        "case $4$5 in *list-hosts) echo '  vm-01';; *site.yml) printf x >>{}; read -r code <{}; exit $code;; esac",
        runs.display(),
        code.display()
    );
    write_program(&fleet.path("tools/ansible-playbook"), &script);
    write(&code, "2\n");
    let failed: Value = run(&["apply", "-y", "--out=json"]).exits(1).json();
    assert_eq!(failed["failed_playbooks"], json!(["vm-01"]));
    fleet.run(&["plan", "--check"]).exits(3).says("~ vm-01: run ansible/site.yml");
    write(&code, "0\n");
    let runs_after = |arguments: &[&str]| {
        run(arguments).exits(0);
        read(&runs).len()
    };
    assert_eq!([(); 2].map(|()| runs_after(&["apply", "-y"])), [2, 2]);
    fleet.write("ansible/site.retry", "vm-01");
    fleet.write("states/other.sls", "");
    assert_eq!(runs_after(&["apply", "-y"]), 2);
    fleet.write("ansible/roles/web/tasks/main.yml", "[]");
    assert_eq!(runs_after(&["apply", "-y"]), 3);
    fleet.edit("vms/all.yaml", "a: 1", "a: 2");
    assert_eq!(runs_after(&["apply", "-y"]), 4);
    assert_eq!(runs_after(&["vm", "rebuild", "-y", "vm-01"]), 5);
    assert_eq!(runs_after(&["vm", "rename", "-y", "vm-01", "vm-02"]), 5);
}
