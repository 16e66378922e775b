//! `fleetd import`, against the Proxmox stand-in. Every secret in the states of `tests/terraform` starts with `planted`.

use std::process::Command;

use proxmox_stand_in::{Effect, Fault, Vm};
use serde_json::json;

use crate::harness::site::Site;
use crate::harness::terminal::Terminal;
use crate::harness::{FLEETD, Ran, TestFleet, column, read, write};
use crate::manual::repository;

pub fn fixture(name: &str) -> String {
    repository(&format!("tests/terraform/{name}.tfstate")).display().to_string()
}

/// The guests of `bpg.tfstate` and `telmate.tfstate`, as they are by now, and one that neither has.
pub fn site_of_the_fixtures() -> Site {
    let site = Site::start();
    let names = ["bystander", "web-1", "web-2", "castor", "pollux", "half-made", "castor", "mail"];
    for (vmid, name) in (200..).zip(names).chain([(209, "cache"), (211, "worker-1"), (212, "worker-2")]) {
        site.make_by_hand(vmid, name);
    }
    for (vmid, memory, tags) in
        [(201, "1024", "prod;web"), (202, "1024", "prod;web"), (203, "4096", "db;prod"), (204, "4096", "db;prod")]
    {
        configure(&site, vmid, &[("memory", memory), ("tags", tags)]);
    }
    configure(&site, 207, &[("description", "root: planted-in-the-notes")]);
    let proxy = Vm::new("pve-01", &[("hostname", "proxy"), ("rootfs", "local-lvm:vm-301-disk-0,size=8G")]);
    site.proxmox.with(|cluster| cluster.containers.insert(301, proxy));
    site
}

fn configure(site: &Site, vmid: u32, settings: &[(&str, &str)]) {
    let settings = settings.iter().map(|(key, value)| (key.to_string(), value.to_string()));
    site.proxmox.with(|cluster| cluster.vms.get_mut(&vmid).unwrap().config.extend(settings));
}

fn adopted(site: &Site) -> Vec<u32> {
    site.vmids().into_iter().filter(|vmid| site.vm(*vmid).config["description"].contains("fleetd:")).collect()
}

fn imported_file(fleet: &TestFleet) -> String {
    read(&fleet.path("fleet/vms/imported.yaml"))
}

#[test]
fn an_import_declares_disks_nics_devices_and_notes_and_changes_none_of_them() {
    let site = Site::start();
    site.make_by_hand(200, "old");
    // What is in place needs no right to put it there.
    site.proxmox.with(|cluster| cluster.token.privileges.retain(|privilege| !privilege.starts_with("Mapping.")));
    write(&site.fleet.path("vz/template/iso/tools.iso"), [0; 2048]);
    let settings = [
        ("description", "# Ask \"Sam\"\n\n  cost: ${price}, it's $${high}"),
        ("bios", "ovmf"),
        ("machine", "q35"),
        ("cpu", "host,flags=+aes"),
        ("balloon", "512"),
        ("scsi0", "local-lvm:vm-200-disk-0,discard=on,iothread=1,size=2252M,ssd=1"),
        ("scsi1", "local-lvm:vm-200-disk-1,backup=0,cache=writeback,iops_wr=300,mbps_rd=12.5,replicate=0,size=2G"),
        ("ide2", "local:iso/tools.iso,media=cdrom"),
        ("net0", "e1000=BC:24:11:00:00:C8,bridge=br0,firewall=1,rate=50"),
        ("net1", "virtio=BC:24:11:00:01:C8,bridge=br1,link_down=1,mtu=1400,tag=20"),
        ("net2", "virtio=BC:24:11:00:02:C8,bridge=br1,mtu=1"),
        ("tpmstate0", "local-lvm:vm-200-disk-2,size=4M,version=v2.0"),
        ("hostpci0", "mapping=gpu,pcie=1"),
        ("hostpci1", "0000:01:00.0"),
        ("usb0", "mapping=stick"),
    ];
    configure(&site, 200, &settings);
    let mut before = site.vm(200).config;

    site.fleet.ok(&["import", "old", "-y"]);
    assert_eq!(
        imported_file(&site.fleet),
        r#"networks:
  br1: {site: pve, bridge: br1}
vms:
  old:
    site: pve
    imported: true
    vmid: 200
    agent: false
    description: |-
      # Ask "Sam"

        cost: $${price}, it's $$${high}
    firmware: uefi
    cores: 2
    cpu: host
    memory: 1536MiB
    balloon: 512MiB
    disk: {size: 2252MiB, storage: local-lvm, discard: true, ssd: true, iothread: true}
    disks: {scsi1: {size: 2GiB, storage: local-lvm, cache: writeback, backup: false, replicate: false, read_rate: "12800KiB/s", write_iops: 300}}
    cdrom: "local:iso/tools.iso"
    network: lan
    ip: 192.0.2.200/24
    mac: "bc:24:11:00:00:c8"
    model: e1000
    rate: "50MiB/s"
    firewall: true
    nics: [{network: br1, vlan: 20, ip: dhcp, mac: "bc:24:11:00:01:c8", mtu: 1400, link_down: true}, {network: br1, ip: dhcp, mac: "bc:24:11:00:02:c8"}]
    tpm: true
    pci: [{mapping: gpu, pcie: true}]
    usb: [stick]
    tags: [legacy, prod]
    start_at_boot: true
"#
    );
    site.is_quiet();
    let mut after = site.vm(200).config;
    assert!(after.remove("description").unwrap().starts_with(&before.remove("description").unwrap()));
    assert_eq!(after, before);
}

#[test]
fn a_terraform_state_gives_exactly_its_vms_and_none_of_its_secrets() {
    let site = site_of_the_fixtures();
    let (fleet, state) = (&site.fleet, fixture("bpg"));
    let import = ["import", "--terraform-state", &state, "-y"];
    let first = fleet.run(&import).exits(1).never_says("planted").says("fleetd now manages 5 VMs");
    assert_eq!(adopted(&site), [201, 202, 203, 204, 207]);
    site.is_quiet();

    let file = imported_file(fleet);
    for line in [
        "  base:\n",
        "  web: {extends: base, description: Ask Sam, memory: 1GiB, tags: [web]}\n",
        "  database: {extends: base, description: Ask Sam, memory: 4GiB",
    ] {
        assert!(file.contains(line), "{line} in:\n{file}");
    }
    let removed = Vec::from_iter(first.stdout.lines().filter_map(|line| line.strip_prefix("  from = ")));
    assert_eq!(
        removed,
        [
            "module.site.proxmox_virtual_environment_vm.this",
            "module.site.proxmox_virtual_environment_file.user_data",
            "proxmox_virtual_environment_firewall_rules.web",
            "proxmox_vm.mail",
            "proxmox_haresource.mail",
        ]
    );
    assert!(first.stdout.contains(r#"tofu state rm 'proxmox_virtual_environment_vm.database["castor"]'"#), "{first:?}");

    // The second run only says it all again.
    let again = fleet.run(&[&import[..], &["--out=json"]].concat()).exits(1).says("already manages 5 VMs").json();
    assert_eq!((imported_file(fleet), site.writes()), (file, Vec::new()));
    assert_eq!(again["removed"], json!(removed));
    assert_eq!(column(&again["adopted"], "id"), json!(["web-1", "web-2", "castor", "pollux", "mail"]));
    let reasons = [
        ("file.vendor_data", "never let Terraform destroy it"),
        ("download_file.debian", "no adopted VM"),
        ("database[\"castor\"]", "deposed"),
        ("database[\"half-made\"]", "tainted"),
        ("vm.gone", "it is gone"),
        ("vm.replaced", "VM 209 (cache) on pve has another MAC"),
        ("vm.template", "a template"),
        ("container.dns", "it is gone"),
        ("random_password.root", "resources of this type"),
    ];
    assert_eq!(again["not_taken"].as_array().unwrap().len(), reasons.len(), "{again:#}");
    for (left, (address, reason)) in again["not_taken"].as_array().unwrap().iter().zip(reasons) {
        assert!(left["address"].as_str().unwrap().ends_with(address), "{left}");
        assert!(left["reason"].as_str().unwrap().contains(reason), "{left}");
    }

    // A second state's profiles stand beside the first one's, and stdout has one document.
    let second =
        fleet.piped(&["import", "--terraform-state=-", "-y", "--out=json"], &read(fixture("telmate").as_ref()));
    let removed = second.exits(0).never_says("planted").json()["removed"].take();
    assert_eq!(removed, json!(["proxmox_vm_qemu.worker", "proxmox_cloud_init_disk.worker", "proxmox_lxc.proxy"]));
    site.is_quiet();
    // This has the fleet directory, the server's store and its log.
    Ran::of(Command::new("grep").args(["-r", "--devices=skip", "planted"]).arg(fleet.path("")), "").exits(1);
}

#[test]
fn a_piped_state_is_confirmed_at_the_terminal_and_a_failed_adoption_is_kept_from_terraform() {
    let site = site_of_the_fixtures();
    let (fleet, state) = (&site.fleet, fixture("telmate"));
    let in_session = |flag| {
        let script = r#"cat "$1" | "$0" import --terraform-state -"#;
        fleet.command("setsid", &["--wait", flag, "sh", "-c", script, FLEETD, &state])
    };
    Ran::of(&mut in_session("--fork"), "").exits(2).says("pass -y");
    assert!(!fleet.path("fleet/vms/imported.yaml").exists());

    let refusal =
        |method| Fault::once(&format!("{method} /212/config"), Effect::Refuse(403, "Permission check failed".into()));
    site.proxmox.with(|cluster| cluster.faults.extend(["PUT", "POST"].map(refusal)));
    let mut terminal = Terminal::start(in_session("--ctty"));
    terminal.wait_to_say("and manage 2 VMs and 1 container? [y/N]");
    terminal.type_line("y");
    let screen = terminal.wait_to_say("tofu state rm 'proxmox_vm_qemu.worker[0]'");
    assert_eq!((terminal.wait(), adopted(&site)), (Some(1), vec![211]));
    assert!(screen.contains("not adopted yet") && !screen.contains("from = proxmox_vm_qemu"), "{screen}");

    site.proxmox.with(|cluster| cluster.faults.clear());
    fleet.ok(&["import", "--terraform-state", &state, "-y"]).says("from = proxmox_vm_qemu.worker\n");
    assert_eq!(adopted(&site), [211, 212]);
    site.is_quiet();
}

#[test]
fn a_vm_of_a_state_is_looked_for_on_every_site() {
    let site = site_of_the_fixtures();
    let fleet = &site.fleet;
    // Its VMs have the same ids and names. Only the state's `mail` has no MAC to tell them apart.
    let other = Site::start();
    other.make_by_hand(207, "mail");
    other.make_by_hand(211, "worker-1");
    configure(&other, 211, &[("net0", "virtio=BC:24:11:AA:AA:AA,bridge=br0")]);
    let (url, pin) = (other.proxmox.url(), other.proxmox.fingerprint());
    let declaration = format!("{{url: '{url}', token: !secret pve-token, fingerprint: '{pin}'}}");
    fleet.write("vms/sites.yaml", format!("sites: {{annex: {{proxmox: {declaration}}}}}"));

    fleet.ok(&["import", "--terraform-state", &fixture("telmate"), "-y"]);
    let import = |site: &[&str]| fleet.run(&[&["import", "--terraform-state", &fixture("bpg"), "-y"], site].concat());
    import(&[]).exits(2).says("proxmox_vm.mail fits VMs on annex and pve; pass --site");
    import(&["--site", "pvee"]).exits(2).says("did you mean `pve`");
    assert_eq!(adopted(&site), [211, 212]);
    import(&["--site", "pve"]).says("now manages 5 VMs");
    assert!(adopted(&other).is_empty());
}

#[test]
fn a_file_that_is_no_state_is_refused_before_a_server_is_asked() {
    let fleet = TestFleet::offline();
    fleet.write("cut.tfstate", &read(fixture("bpg").as_ref())[..2000]);
    let large = std::fs::File::create(fleet.path("fleet/large.tfstate")).unwrap();
    large.set_len(fleetd_shared::limits::TERRAFORM_STATE as u64 + 1).unwrap();
    for (file, complaint) in [
        ("cut.tfstate", "cut.tfstate is damaged: it is cut off"),
        ("large.tfstate", "over the limit of 64 MiB"),
        ("absent", "cannot read absent"),
        (".", "name a file like terraform.tfstate"),
        ("-", "the input is empty"),
    ] {
        fleet.run(&["import", "--terraform-state", file]).exits(2).says(complaint).never_says("planted");
    }
}
