//! A rebuild replaces the system, and keeps the domain and its further disks.

use super::Host;
use crate::lab::{cache, shell};

#[test]
#[ignore = "needs root and the lab: run tests/lab/run"]
fn a_rebuild_erases_only_the_system_unless_it_wipes() {
    let host = Host::start();
    let fleet = &host.fleet;
    let declare = |fields: &str| host.declare(&format!("a: {{profile: bare, power: stopped, tpm: true, {fields}}}"));
    declare("disks: {data: 8MiB}");
    fleet.apply();
    host.virsh("attach-interface a bridge br0 --config; start a --paused; destroy a; autostart a");
    host.fill("a", "vda", 1);
    host.fill("a", "vdb", 2);
    host.virsh("snapshot-create-as a by-hand");
    let identity = host.identity("a");
    let tpm_keys = fleet.path("libvirt/lib/swtpm").join(host.virsh("domuuid a").stdout.trim());

    declare("firmware: uefi, disk: {bus: scsi}, disks: {data: {size: 8MiB, bus: scsi, ssd: true}}");
    fleet.ok(&["vm", "rebuild", "-y", "a"]);
    assert_eq!((host.identity("a"), host.volumes()), (identity.clone(), "cidata.iso empty sda.qcow2 vdb.qcow2".into()));
    host.holds("a", "sda", 0);
    host.holds("a", "sde", 2);
    assert!(host.snapshots_in("a", "sde").is_empty() && tpm_keys.exists());
    host.virsh("start a --paused; dumpxml a; destroy a").says("OVMF").says("rotation_rate");
    host.is_quiet();

    // The new disk gets the slot that the kept one is still named after.
    declare("firmware: uefi, disks: {data: 8MiB, more: 8MiB}");
    fleet.apply();
    assert_eq!(host.volumes(), "cidata.iso empty sda.qcow2 vdb-2.qcow2 vdb.qcow2");
    fleet.ok(&["vm", "rebuild", "-y", "--wipe", "--allow-destroy", "a"]);
    assert_eq!(
        (host.identity("a"), host.volumes()),
        (identity, "cidata.iso empty sde.qcow2 vda.qcow2 vdb.qcow2".into())
    );
    host.holds("a", "sde", 0);
    assert!(!tpm_keys.exists());
    host.virsh("list --all --autostart --name; dumpxml a").says("a\n").says("<tpm");
    host.is_quiet();
    fleet.ok(&["destroy", "-y", "a"]);
    assert_eq!((host.domains(), host.volumes()), (Vec::new(), "empty".into()));
}

#[test]
#[ignore = "needs root and the lab: run tests/lab/run slow"]
fn slow_a_volume_that_something_else_needs_is_neither_erased_nor_used_again() {
    let host = Host::start();
    let fleet = &host.fleet;
    host.add_pool("other", "other");
    let declare = |disks: &str| host.declare(&format!("a: {{profile: bare, power: stopped, disks: {{{disks}}}}}"));
    let erase = || fleet.run(&["apply", "-y", "--allow-destroy"]);
    declare("data: 8MiB, far: {size: 8MiB, storage: other}");
    fleet.apply();
    host.fill("a", "vdb", 2);

    let rescue = fleet.path("pool/rescue.qcow2").display().to_string();
    host.qemu_img(&format!("create -q -f qcow2 {rescue} 8M"));
    let before = host.virsh("dumpxml a").stdout;
    let define = |xml: &str| {
        fleet.write("domain.xml", xml);
        host.virsh("define domain.xml");
    };
    let first = format!("<disk type='file'><source file='{rescue}'/><target dev='vdz'/><boot order='1'/></disk>");
    let without_order = before.replace("<boot order='1'/>", "").replace("<boot dev='hd'/>", "");
    define(&without_order.replace("</devices>", &format!("{first}</devices>")));
    fleet.run(&["vm", "rebuild", "-y", "a"]).exits(2).says("starts from a disk that fleetd did not make");
    define(&before);

    declare("data: 8MiB");
    host.virsh("start a --paused; managedsave a");
    erase().exits(1).says("has saved memory");
    host.virsh("managedsave-remove a; pool-destroy other");
    erase().exits(1).says("pool-start other");
    host.virsh("pool-start other");
    erase().exits(0);
    assert_eq!(host.volumes_in("other"), "");

    let data = before.split('\'').find(|part| part.ends_with("-vdb.qcow2")).unwrap();
    host.make_by_hand("theirs", "rescue.qcow2");
    host.virsh(&format!("attach-disk theirs {data} sdb --targetbus sata --subdriver qcow2 --config"));
    fleet.ok(&["vm", "rebuild", "-y", "--wipe", "--allow-destroy", "a"]);
    host.holds("a", "vdb", 0);
    host.holds("theirs", "sdb", 2);
}

#[test]
#[ignore = "needs root and the lab: run tests/lab/run slow"]
fn slow_an_imported_domain_is_moved_restored_and_rebuilt_and_its_disks_stay_its_own() {
    let host = Host::start();
    let fleet = &host.fleet;
    host.add_pool("other", "other");
    for volume in ["own", "data"] {
        host.qemu_img(&format!("create -q -f qcow2 {}/{volume}.qcow2 8M", fleet.path("pool").display()));
    }
    host.virsh("pool-refresh default");
    host.make_by_hand("own", "own.qcow2");
    host.virsh(&format!(
        "attach-disk own {} sdb --targetbus sata --subdriver qcow2 --config",
        fleet.path("pool/data.qcow2").display()
    ));
    host.fill("own", "sda", 1);
    host.fill("own", "sdb", 2);
    let identity = host.identity("own");
    fleet.ok(&["import", "own", "-y"]);
    host.is_quiet();
    fleet.ok(&["vm", "snapshot", "own", "first"]);
    host.fill("own", "sda", 9);
    fleet.ok(&["vm", "restore", "-y", "own", "first"]);
    host.virsh("snapshot-delete own first; start own");

    for file in std::fs::read_dir(fleet.path("fleet/vms")).unwrap() {
        std::fs::remove_file(file.unwrap().path()).unwrap();
    }
    host.declare("own: {imported: true, agent: false, network: lan, disk: {storage: other}, disks: {sdb: 8MiB}}");
    fleet.run(&["apply", "-y"]).exits(1).says("moves only while the VM is off");
    host.virsh("destroy own");
    fleet.apply();
    assert_eq!([host.volumes(), host.volumes_in("other")], ["data.qcow2", "sda.qcow2"]);
    host.holds("own", "sda", 1);

    host.virsh("destroy own");
    host.declare("own: {profile: bare, disks: {sdb: 8MiB}}");
    fleet.ok(&["vm", "rebuild", "-y", "own"]);
    assert_eq!([host.volumes(), host.volumes_in("other")], ["cidata.iso data.qcow2 empty vda.qcow2", ""]);
    assert_eq!(host.identity("own"), identity);
    host.holds("own", "sdb", 2);
    host.virsh("dumpxml --security-info own").says("Ask first").says("hush").says("virtio-scsi").says("guest_agent");
    host.is_quiet();
    fleet.ok(&["destroy", "-y", "own"]);
    assert_eq!((host.domains(), host.volumes()), (Vec::new(), "empty".into()));
}

const MOUNT: &str = "
format:
  cmd.run:
    - name: udevadm settle && mkfs.ext4 -q /dev/disk/by-id/virtio-data
    - unless: blkid /dev/disk/by-id/virtio-data
/srv/data:
  mount.mounted: [device: /dev/disk/by-id/virtio-data, fstype: ext4, mkmnt: True, require: [format]]
";

#[test]
#[ignore = "needs root and the lab: run tests/lab/run slow"]
fn slow_a_restore_brings_back_a_deleted_file_and_a_data_disk_outlives_a_rebuild() {
    let host = Host::start();
    let fleet = &host.fleet;
    std::os::unix::fs::symlink(cache().join("disk/base.raw"), fleet.path("pool/debian.raw")).unwrap();
    fleet.write_states(MOUNT);
    host.declare(
        "vm-01: {template: debian, clone: linked, network: lan, ip: 192.0.2.99, accept: auto, cloud_init: lab,
                 memory: 1GiB, disks: {data: 16MiB}}",
    );
    let patiently = |command: &[&str]| fleet.ok(&[command, &["-y", "--timeout", "15m"]].concat());
    patiently(&["apply"]);
    let mac = shell(fleet, "vm-01", "cat /sys/class/net/e*/address");
    let boot = || shell(fleet, "vm-01", "cat /proc/sys/kernel/random/boot_id");
    let first_boot = boot();

    // Nothing is synced: the guest agent has the file systems flushed.
    crate::harness::wait_for(
        "the guest agent runs",
        || host.try_virsh("guestinfo vm-01 --hostname").code,
        |it| *it == Some(0),
    );
    shell(fleet, "vm-01", "echo system >/etc/precious; echo data >/srv/data/precious");
    fleet.ok(&["vm", "snapshot", "vm-01", "before"]);
    shell(fleet, "vm-01", "rm /etc/precious /srv/data/precious");
    assert_eq!(boot(), first_boot);
    patiently(&["vm", "restore", "vm-01", "before"]);
    assert_eq!(shell(fleet, "vm-01", "cat /etc/precious /srv/data/precious /first-boots"), "system\ndata\nbooted");
    assert_ne!(boot(), first_boot);

    shell(fleet, "vm-01", "echo unsynced >>/srv/data/precious");
    patiently(&["vm", "rebuild", "vm-01"]);
    assert_eq!(
        shell(fleet, "vm-01", "test ! -e /etc/precious && cat /srv/data/precious /sys/class/net/e*/address"),
        format!("data\nunsynced\n{mac}")
    );
    host.is_quiet();
    fleet.ok(&["destroy", "-y", "vm-01"]);
    assert_eq!(host.volumes(), "debian.raw");
}
