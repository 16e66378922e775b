//! Adopting containers that someone else has made.

use proxmox_stand_in::{Vm, Way};

use super::node::enrol_node;
use super::quick;
use crate::harness::site::{Site, agent_settings_in};
use crate::harness::{Agent, read, wait_for};

fn plant(site: &Site, vmid: u32, name: &str, settings: &[(&str, &str)]) {
    let root = format!("local-lvm:vm-{vmid}-disk-0,size=8G");
    let mut container = Vm::new("pve-01", &[&[("hostname", name), ("rootfs", &root)], settings].concat());
    container.running = true;
    site.proxmox.with(|cluster| cluster.containers.insert(vmid, container));
}

#[test]
fn an_import_changes_nothing_but_the_notes() {
    let site = quick(Site::start());
    let fleet = &site.fleet;
    let rich = [
        ("unprivileged", "1"),
        ("features", "nesting=1,keyctl=1,mount=nfs;cifs"),
        ("swap", "0"),
        ("startup", "order=2,up=30,down=60"),
        ("nameserver", "198.51.100.53"),
        ("net0", "name=eth0,bridge=br0,gw=192.0.2.1,hwaddr=BC:24:11:00:00:01,ip=192.0.2.7/24,ip6=auto,type=veth"),
        ("net1", "name=lan,bridge=br1,gw=203.0.113.1,hwaddr=BC:24:11:00:00:02,ip=203.0.113.7/24,type=veth"),
        ("mp0", "local-lvm:vm-300-disk-1,mp=/srv/data/,size=2G"),
        ("mp3", "/tank/media,mp=/media,ro=1"),
        ("mp4", "/dev/sdb1,mp=/mnt/usb"),
        ("dev0", "/dev/dri/renderD128,gid=104,mode=0660"),
        ("lxc", "lxc.idmap: u 0 100000 65536"),
    ];
    plant(&site, 300, "dns", &rich);
    // Its network would refuse this address, and the second one's are left to the guest.
    plant(
        &site,
        301,
        "astray",
        &[("net0", "name=eth0,bridge=br0,hwaddr=BC:24:11:00:00:03,ip=198.51.100.9/24,type=veth")],
    );
    plant(&site, 302, "manual", &[("net0", "name=eth0,bridge=br0,hwaddr=BC:24:11:00:00:04,ip=manual,type=veth")]);
    let without_notes = || {
        let mut all = [300, 301, 302].map(|vmid| site.container(vmid).config);
        all.iter_mut().for_each(|config| drop(config.remove("description")));
        all
    };
    let before = without_notes();
    fleet.ok(&["import"]).has_row("dns container pve pve-01 300");
    fleet.ok(&["inventory"]).never_says("astray");

    let state = format!("{}/../../tests/terraform/bpg.tfstate", env!("CARGO_MANIFEST_DIR"));
    let handover = fleet.run(&["import", "--terraform-state", &state, "-y"]).never_says("planted");
    handover.says("from = proxmox_virtual_environment_container.dns");
    fleet.ok(&["import", "--all", "-y"]).says("2 containers");
    site.is_quiet();
    assert_eq!(without_notes(), before);
    let file = read(&fleet.path("fleet/vms/imported.yaml"));
    for part in [
        "containers:",
        "/srv/data:",
        "bind: /tank/media",
        "keyctl: true",
        "privileged: true",
        "ip6: auto",
        "ignore: [nics]",
    ] {
        assert!(file.contains(part), "{part} in {file}");
    }
    fleet.ok(&["inventory"]).says("astray");
}

#[test]
fn a_container_in_use_gets_its_agent_through_its_node_and_is_not_restarted() {
    let site = quick(Site::start());
    let fleet = &site.fleet;
    plant(&site, 300, "dns", &[("unprivileged", "1")]);
    fleet.run(&["import", "dns", "--agent", "-y"]).exits(1).says("without a restart").says("fleetd join dns --ssh");

    let _node = enrol_node(&site);
    let by_hand = |key: &str, value: Option<&str>| {
        site.proxmox.with(|cluster| {
            let config = &mut cluster.containers.get_mut(&300).unwrap().config;
            config.remove(key);
            config.extend(value.map(|value| (key.into(), value.into())));
        });
    };
    by_hand("mp0", Some("/etc,mp=/node"));
    fleet.run(&["apply", "-y"]).says("dns has a bind mount of /etc, which is not declared");
    by_hand("mp0", None);
    by_hand("unprivileged", None);
    fleet.run(&["apply", "-y"]).says("dns is privileged, which cannot change");
    by_hand("unprivileged", Some("1"));
    assert_eq!(site.scripts(), []);

    let mut apply = fleet.in_background(&["apply", "-y"]);
    let script = wait_for("the installer runs", || site.scripts(), |scripts| !scripts.is_empty()).remove(0);
    let _agent = Agent::start(fleet.path("guests/300"), agent_settings_in(&script.text));
    assert_eq!((apply.wait(), script.way), (Some(0), Way::Pct), "{}", apply.log());
    assert_eq!(site.proxmox.with(|cluster| cluster.events.clone()), [""; 0]);
}
