//! `fleetd vm rebuild` replaces a VM's system, and nothing else.

use proxmox_stand_in::{AclEntry, Effect, Fault, Version, values};

use crate::harness::site::Site;
use crate::harness::terminal::Terminal;
use crate::harness::{FLEETD, write};

fn data_of(site: &Site, slot: &str) -> Option<String> {
    site.proxmox.with(|cluster| cluster.disk(100, slot)).map(|disk| disk.data)
}

fn fill(site: &Site, slots: &[&str]) {
    site.proxmox.with(|cluster| slots.iter().for_each(|slot| cluster.write_disk(100, slot, slot)));
}

#[test]
fn a_rebuild_keeps_the_further_disks_the_macs_and_all_that_refers_to_the_vm() {
    for (version, site) in [(Version::Pve8, Site::start()), (Version::Pve9, Site::start().without_snippets())] {
        site.proxmox.with(|cluster| cluster.version = version);
        if version == Version::Pve9 {
            site.proxmox.run("POST qemu/9000/config?bios=ovmf&efidisk0=local-lvm:1").unwrap();
        }
        site.declare("vm-01: {profile: auto, firmware: uefi, tpm: true, disks: {data: 1G, logs: 1G}, tags: [a]}");
        site.fleet.apply();
        site.fleet.edit("vms/all.yaml", "tags: [a]", "nics: [{network: lan, ip: dhcp}]");
        site.fleet.apply();
        site.proxmox.run("POST qemu/100/config?scsi9=local-lvm:1&tags=theirs").unwrap();
        site.proxmox.with(|cluster| {
            cluster.ha.manage(100);
            cluster.backup_jobs.insert("theirs".into(), values(&[("vmid", "100"), ("schedule", "01:00")]));
            cluster.acl.push(AclEntry::new("/vms/100", "sam@pve", "VM.Console"));
            cluster.vms.get_mut(&100).unwrap().firewall_rules.push(values(&[("action", "ACCEPT")]));
        });
        fill(&site, &["scsi0", "scsi1", "scsi2", "scsi9", "tpmstate0"]);
        write(&site.fleet.path("guests/100/etc/old"), "");
        site.fleet.ok(&["vm", "snapshot", "vm-01", "before"]);
        let before = site.vm(100);

        // The disk `logs` has left the files, and only an `apply` may erase it.
        site.fleet.edit("vms/all.yaml", "data: 1G, logs: 1G", "data: {size: 1G, bus: virtio}");
        let rebuilt =
            site.fleet.ok(&["vm", "rebuild", "-y", "vm-01"]).says("its boot disk (scsi0, 3 GiB) and any snapshots");
        let rebuilt =
            rebuilt.has_row("disks.logs 1 GiB → kept").has_row("disks.scsi9 1 GiB → kept").says("1 machine ready");
        rebuilt.has_row("disks.data.bus scsi → virtio");
        let after = site.vm(100);
        let data = ["scsi0", "virtio1", "scsi2", "scsi9", "tpmstate0"].map(|slot| data_of(&site, slot).unwrap());
        assert_eq!(data, ["", "scsi1", "scsi2", "scsi9", "tpmstate0"]);
        assert!(!site.fleet.path("guests/100/etc/old").exists() && after.snapshots.is_empty());
        for key in ["net0", "net1", "smbios1", "tags", "description"] {
            assert_eq!(after.config[key], before.config[key]);
        }
        assert_eq!(after.firewall_rules, before.firewall_rules);
        site.proxmox.with(|cluster| {
            assert!(cluster.ha.resources.contains_key("vm:100") && cluster.backup_jobs["theirs"]["vmid"] == "100");
            assert!(cluster.acl.iter().any(|entry| entry.path == "/vms/100"));
            assert_eq!((cluster.strays(), &cluster.power_cuts), (vec![], &vec![]));
        });
        assert!(after.config.keys().all(|key| !key.starts_with("unused")), "{after:?}");
        site.fleet.run(&["plan"]).has_row("disks.logs 1 GiB → erased");
    }
}

#[test]
fn wipe_asks_by_name_and_then_erases_every_disk() {
    let site = Site::start();
    site.declare("vm-01: {profile: bare, disks: {data: 2G}}");
    site.fleet.apply();
    fill(&site, &["scsi1"]);
    site.fleet.edit("vms/all.yaml", "2G", "1G");
    site.fleet.run(&["vm", "rebuild", "-y", "vm-01"]).exits(2).says("`fleetd vm rebuild --wipe vm-01`");
    site.fleet.run(&["vm", "rebuild", "-y", "--wipe", "vm-01"]).exits(2).says("pass --allow-destroy");
    for (answer, code, data) in [("y", 1, "scsi1"), ("vm-01", 0, "")] {
        let mut terminal = Terminal::start(site.fleet.command(FLEETD, &["vm", "rebuild", "-y", "--wipe", "vm-01"]));
        terminal.wait_to_say("This erases every disk of vm-01. Type `vm-01`");
        terminal.type_line(answer);
        assert_eq!((terminal.wait(), data_of(&site, "scsi1").unwrap()), (Some(code), data.into()));
    }
    site.is_quiet();
}

#[test]
fn a_rebuild_never_takes_a_further_disk_for_the_system_or_cuts_its_power() {
    let site = Site::start();
    site.declare("vm-01: {profile: bare, disks: {data: 1G}, shutdown_timeout: 1s}");
    site.fleet.apply();
    fill(&site, &["scsi0", "scsi1"]);
    let rebuild = || site.fleet.run(&["vm", "rebuild", "-y", "vm-01"]);
    let set_order =
        |order: &str| site.proxmox.with(|it| it.vms.get_mut(&100).unwrap().config.insert("boot".into(), order.into()));
    set_order("order=scsi1;scsi0");
    rebuild().exits(2).says("vm-01 starts from its disk data");
    set_order("order=scsi0");

    site.proxmox.with(|cluster| cluster.stubborn.insert(100));
    rebuild().exits(1).says("did not shut down");
    assert_eq!((site.vm(100).running, data_of(&site, "scsi0").unwrap()), (true, "scsi0".into()));
    site.proxmox.with(|cluster| cluster.stubborn.clear());

    site.fleet.edit("vms/all.yaml", "disks:", "vmid: 200, disks:");
    rebuild().exits(2).says("cannot keep its further disks");
    site.fleet.edit("vms/all.yaml", "vmid: 200, ", "");

    // The old system is there until the new one is.
    site.proxmox
        .with(|cluster| cluster.faults.push(Fault::once("POST /config", Effect::FailTask("no space left".into()))));
    rebuild().exits(1).says("no space left");
    assert_eq!(["scsi0", "scsi1"].map(|slot| data_of(&site, slot).unwrap()), ["scsi0", "scsi1"]);
    site.fleet.run(&["apply", "-y"]).exits(1).says("its old boot disk → erased");
    assert_eq!(data_of(&site, "scsi0").unwrap(), "scsi0");
    site.fleet.ok(&["apply", "-y", "--allow-destroy"]).says("not finished");
    assert_eq!(["scsi0", "scsi1"].map(|slot| data_of(&site, slot).unwrap()), ["", "scsi1"]);
    site.is_quiet();
}

#[test]
fn a_rebuild_after_a_destruction_that_failed_still_keeps_the_disks() {
    let site = Site::start();
    site.declare("vm-01: {profile: bare, disks: {data: 1G}}");
    site.fleet.apply();
    fill(&site, &["scsi1"]);
    site.proxmox.with(|it| it.faults.push(Fault::once("DELETE /qemu/100", Effect::Refuse(400, "not now".into()))));
    site.fleet.run(&["destroy", "-y", "vm-01"]).exits(1);
    site.fleet.ok(&["vm", "rebuild", "-y", "vm-01"]);
    assert_eq!(data_of(&site, "scsi1").unwrap(), "scsi1");
}

#[test]
fn an_imported_vm_that_gets_a_template_keeps_its_data() {
    let site = Site::start().without_snippets();
    site.make_by_hand(100, "old");
    fill(&site, &["scsi0", "scsi1"]);
    site.declare("old: {imported: true, vmid: 100, agent: false, disks: {scsi1: 2G}}");
    site.fleet.apply();
    let mac = site.vm(100).config["net0"].clone();
    site.declare("old: {profile: auto, disks: {scsi1: 2G}}");
    site.fleet.ok(&["vm", "rebuild", "-y", "old"]).says("1 machine ready");
    assert_eq!(["scsi0", "scsi1"].map(|slot| data_of(&site, slot).unwrap()), ["", "scsi1"]);
    assert!(site.vm(100).config["net0"] == mac && site.vm(100).config["description"].starts_with("Ask Sam"));
    site.is_quiet();
}
