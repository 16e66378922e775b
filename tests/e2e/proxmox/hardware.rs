//! Disks, NICs and devices: each is made as declared, changed with its label, and put right when it drifts.

use proxmox_stand_in::{Plugin, Storage, Version};
use serde_json::Value;

use crate::harness::site::Site;
use crate::harness::{read, write};

/// Each change of the only VM's plan, like `disk.ssd needs_reboot`.
fn labels(site: &Site) -> Vec<String> {
    let label =
        |change: &Value| format!("{} {}", change["field"].as_str().unwrap(), change["impact"].as_str().unwrap());
    site.fleet.json(&["plan"])["vms"][0]["changes"].as_array().unwrap().iter().map(label).collect()
}

#[track_caller]
fn assert_has(site: &Site, key: &str, parts: &[&str]) {
    let config = site.vm(100).config;
    let value = config.get(key).unwrap_or_else(|| panic!("no {key} in {config:#?}"));
    assert!(parts.iter().all(|part| value.contains(part)), "{key}: {value} lacks one of {parts:?}");
}

fn with_devices(site: Site) -> Site {
    site.proxmox.with(|cluster| {
        cluster.storages.insert("files".into(), Storage::new(Plugin::Directory, "images"));
        cluster.add_mapping("pci", "gpu", &["pve-01"]);
        cluster.add_mapping("usb", "zigbee", &["pve-01"]);
    });
    site
}

#[test]
fn a_vm_is_made_with_all_that_it_declares() {
    for version in [Version::Pve8, Version::Pve9] {
        let site = with_devices(Site::start());
        site.proxmox.with(|cluster| cluster.version = version);
        site.declare(
            "vm-01:
  profile: bare
  description: \"Front end\\r\\n\\r\\nAsk <ops> & “us”  \"
  disk: {size: 8G, storage: files, format: qcow2, bus: virtio, iothread: true, cache: writeback, write_rate: 12.5MiB/s}
  disks:
    data: {size: 2G, discard: true, ssd: true, backup: false, read_iops: 500}
    old: {size: 1G, bus: sata, storage: files, format: raw, replicate: false}
  mtu: 9000
  rate: 50
  firewall: false
  nics: [{network: lan, model: e1000, link_down: true}]
  tpm: true
  pci: [{mapping: gpu, pcie: true, rombar: false}]
  usb: zigbee
  options: {machine: q35}",
        );
        site.fleet.apply().says("8 GiB, storage files, bus virtio, format qcow2, iothread, cache writeback");
        assert_has(&site, "virtio0", &["files:", ".qcow2", "iothread=1", "cache=writeback", "mbps_wr=12.5", "size=8G"]);
        assert_has(&site, "scsi1", &["local-lvm:", "discard=on", "ssd=1", "backup=0", "iops_rd=500", "serial=data"]);
        assert_has(&site, "sata1", &["files:", ".raw", "replicate=0"]);
        assert_has(&site, "net0", &["virtio=", "mtu=9000", "rate=50"]);
        assert_has(&site, "net1", &["e1000=", "link_down=1"]);
        assert_has(&site, "tpmstate0", &["files:", "version=v2.0"]);
        assert_has(&site, "hostpci0", &["mapping=gpu", "pcie=1", "rombar=0"]);
        assert_has(&site, "usb0", &["mapping=zigbee"]);
        assert_has(&site, "description", &["Front end\n\nAsk <ops> & “us”\n\nManaged by fleetd"]);
        let vm = site.vm(100);
        assert!(
            vm.running && vm.config["boot"].starts_with("order=virtio0") && !vm.config["net0"].contains("firewall")
        );
        assert!(vm.config.keys().all(|key| key != "scsi0" && !key.starts_with("unused")), "{vm:?}");
        site.is_quiet();
    }
}

#[test]
fn each_change_has_its_label_and_none_unplugs_a_running_guest() {
    let site = with_devices(Site::start());
    site.declare("vm-01: {profile: bare, disks: {data: 1G}, usb: zigbee}");
    site.fleet.apply();
    site.proxmox.with(|cluster| cluster.write_disk(100, "scsi1", "rows"));
    let (mac, disk) = (site.vm(100).config["net0"].clone(), site.proxmox.with(|cluster| cluster.disk(100, "scsi1")));

    site.declare(
        "vm-01: {profile: bare, description: New, disk: {ssd: true, backup: false}, mtu: 1400, rate: 1MiB/s, tpm: true, \
         pci: gpu, disks: {data: {size: 2G, storage: files, cache: unsafe, bus: virtio}}}",
    );
    let expected = [
        "description live",
        "disk.ssd needs_reboot",
        "disk.backup live",
        "disks.data live",
        "disks.data.storage live",
        "disks.data.cache needs_reboot",
        "network.mtu needs_reboot",
        "network.rate live",
        "tpm needs_reboot",
        "pci.gpu needs_reboot",
        "usb.zigbee needs_reboot",
        "disks.data.bus needs_rebuild",
    ];
    assert_eq!(labels(&site), expected);
    site.fleet.apply();
    assert_has(&site, "scsi0", &["backup=0"]);
    assert_has(&site, "scsi1", &["files:", "size=2G"]);
    assert_eq!(site.vm(100).config["net0"], format!("{mac},rate=1"));
    assert_eq!(site.proxmox.with(|cluster| (cluster.starts[&100], cluster.replugged_nics.len())), (1, 0));

    // A disk that grows while an option waits must not get its old size back at the restart.
    site.fleet.edit("vms/all.yaml", "size: 2G", "size: 3G");
    site.fleet.ok(&["apply", "-y", "--reboot"]);
    assert_eq!(labels(&site), ["disks.data.bus needs_rebuild"]);
    assert_has(&site, "scsi1", &["cache=unsafe", "size=3G"]);
    assert_has(&site, "net0", &[&mac[..24], "mtu=1400"]);
    assert!(!site.vm(100).config.contains_key("usb0"));
    let moved = site.proxmox.with(|cluster| cluster.disk(100, "scsi1")).unwrap();
    assert_eq!((moved.identity, moved.data), (disk.unwrap().identity, "rows".into()));
    assert_eq!(site.proxmox.with(|cluster| cluster.strays()), [""; 0]);

    site.proxmox.run("POST qemu/100/config?scsi0=local-lvm:vm-100-disk-0,discard=on,ssd=1").unwrap();
    assert_eq!(labels(&site), ["disk.backup live", "disks.data.bus needs_rebuild"]);
}

#[test]
fn what_a_site_cannot_do_is_refused_before_anything_is_made() {
    let site = with_devices(Site::start());
    for (fields, message) in [
        ("disk: {storage: fles}", "did you mean `files`"),
        ("disk: {storage: local}", "the storage local holds no disks"),
        ("disks: {a: {size: 1, format: qcow2}}", "local-lvm cannot hold a disk as qcow2"),
        ("disks: {a: {size: 1, bus: virtio, ssd: true}}", "a disk on virtio cannot have `ssd`"),
        ("disks: {a: {discard: true}}", "this disk has no `size`"),
        ("disk: {size: 4, cache: fast}", "`fast` is not one of the choices"),
        ("rate: 100Mbit", "is not a rate in bytes"),
        ("rate: 100Mb/s", "is not a rate in bytes"),
        ("model: e100", "did you mean `e1000`"),
        ("model: e1000, mtu: 9000", "cannot give an e1000 NIC an `mtu`"),
        ("pci: gpus", "did you mean `gpu`"),
        ("usb: '1a86:7523'", "Resource Mappings"),
        ("pool: prd", "did you mean `prod`"),
        ("description: 'fleetd: mine'", "the mark of a server"),
        ("cloud_init: {runcmd: ['echo ${vm.index}']}", "is not part of a range"),
        ("ip: dhcp, cloud_init: {runcmd: ['echo ${vm.ip}']}", "is not known before it boots"),
        ("cloud_init: {runcmd: ['echo ${vm.nam}']}", "did you mean `vm.name`"),
        ("cloud_init: false, users: [{name: ops}]", "nothing gives this VM its `users`"),
        ("cdrom: 'local:import/a.iso'", "`iso` content"),
        ("backup: nightly", "declare it under `backups:`"),
    ] {
        site.declare(&format!("vm-01: {{profile: bare, {fields}}}"));
        site.fleet.run(&["apply", "-y"]).exits(2).says(message).says("--> ");
    }
    assert_eq!(site.writes(), [""; 0]);
}

#[test]
fn each_member_of_a_range_has_its_own_values() {
    let site = Site::start();
    write(
        &site.fleet.path("fleet/cloud-init/net.yaml"),
        "network: {version: 2, ethernets: {eth0: {addresses: ['${vm.ip}/24']}}}",
    );
    site.declare(
        "db-[08:09]: {profile: bare, ip: 192.0.2.49, vmid: 208, cloud_init: {runcmd: ['echo ${vm.name} ${vm.index} ${vm.ip} $${vm.ip} ${HOME}']}}
pooled: {profile: bare, network_config: net}",
    );
    site.fleet.apply();
    let snippet = |vmid: u32, part: &str| {
        let cicustom = site.vm(vmid).config["cicustom"].clone();
        let name =
            cicustom.split(',').find_map(|entry| entry.strip_prefix(&format!("{part}=local:"))).unwrap().to_owned();
        read(&site.fleet.path(&format!("vz/{name}")))
    };
    assert!(snippet(208, "user").contains("echo db-08 8 192.0.2.49 ${vm.ip} ${HOME}"), "{}", snippet(208, "user"));
    assert!(snippet(209, "user").contains("echo db-09 9 192.0.2.50 "), "{}", snippet(209, "user"));
    assert!(snippet(100, "network").starts_with("version: 2") && snippet(100, "network").contains("192.0.2.100/24"));
    site.is_quiet();
    site.fleet.ok(&["destroy", "-y", "*"]);
    assert!(site.snippets().is_empty());

    site.declare("db-[1:9]: {profile: bare, ip: 192.0.2.250}");
    site.fleet.run(&["plan"]).exits(2).says("192.0.2.255 is the network's own or its broadcast address");
}

#[test]
fn the_last_nic_goes_only_once_that_is_confirmed() {
    let site = Site::start();
    site.declare("vm-01: {template: debian-12, agent: false, nics: [network: lan]}");
    site.fleet.apply();
    site.declare("vm-01: {template: debian-12, agent: false, cores: 2}");
    site.fleet.run(&["apply", "-y"]).exits(1).says("Left undone on vm-01: removing network");
    assert!(site.vm(100).config.contains_key("net0") && site.vm(100).pending["cores"] == "2");
    site.fleet.ok(&["apply", "-y", "--allow-destroy"]);
    assert!(!site.vm(100).config.contains_key("net0"));
}

#[test]
fn a_nic_is_not_taken_out_of_the_middle() {
    let site = Site::start();
    site.declare(
        "vm-01: {profile: bare, nics: [{network: lan, ip: dhcp, vlan: 7}, {network: lan, ip: dhcp, vlan: 8}]}",
    );
    site.fleet.apply();
    site.fleet.edit("vms/all.yaml", "{network: lan, ip: dhcp, vlan: 7}, ", "");
    site.fleet.run(&["apply", "-y"]).exits(2).says("only the last NIC of vm-01 can be taken out");
    site.fleet.ok(&["vm", "rebuild", "-y", "vm-01"]);
    assert!(site.vm(100).config["net1"].contains("tag=8") && !site.vm(100).config.contains_key("net2"));
}
