//! The options of disks and NICs, moves, and appliances.

use super::Host;

#[test]
#[ignore = "needs root and the lab: run tests/lab/run"]
fn options_of_disks_and_nics_change_live_or_at_the_next_start() {
    let host = Host::start();
    let fleet = &host.fleet;
    let declare = |fields: &str| host.declare(&format!("a: {{profile: bare, {fields}}}"));
    declare(
        "description: 'Front <end>', model: e1000e, link_down: true, disk: {bus: scsi, ssd: true, backup: false},
         disks: {data: {size: 8MiB, format: raw, iothread: true, cache: unsafe, read_iops: 50}, slow: {size: 8MiB, bus: sata}}",
    );
    fleet.apply();
    let live = || host.virsh("dumpxml a");
    live().says("Front &lt;end&gt;").says("e1000e").says("<link state='down'/>").says("dev='sde' bus='sata'");
    live()
        .says("dev='sda' bus='scsi' rotation_rate='1'")
        .says("type='raw' cache='unsafe' discard='unmap' iothread='1'");
    host.is_quiet();

    let changed = "description: '-Back', model: virtio, mtu: 1400, link_down: false, tpm: true,
         disk: {bus: scsi, ssd: false, iothread: true, write_rate: 2MiB/s},
         disks: {data: {size: 8MiB, discard: false, read_iops: 0}, slow: 8MiB, new: {size: 8MiB, bus: scsi, iothread: true}}";
    declare(changed);
    fleet.ok(&["doctor"]).says("the host has swtpm");
    fleet.apply().never_says("a device waits");
    live().says("-Back").never_says("state='down'").never_says("read_iops_sec").says("<write_bytes_sec>2097152<");
    live().says("<serial>new</serial>").says("e1000e").says("rotation_rate").never_says("<tpm");
    fleet.ok(&["plan"]).says("wait for a restart").says("disk, disks, nics, tpm");
    host.virsh("destroy a");
    fleet.apply();
    live().says("<mtu size='1400'/>").never_says("e1000e").never_says("rotation_rate").says("discard='ignore'");
    live().says("<iothreads>3<").says("<tpm model='tpm-crb'>");
    fleet.ok(&["plan", "--check"]).never_says("wait for a restart");

    // Shaping a running NIC's traffic takes parts of the kernel that not every machine has.
    host.virsh("destroy a; blkdeviotune a sda --write-bytes-sec 5 --config");
    declare(&format!("{changed}, rate: 3MiB/s, power: stopped"));
    fleet.ok(&["plan"]).says("disk.write_rate").says("network.rate");
    fleet.apply();
    live().says("<inbound average='3072'/>").says("<outbound average='3072'/>");
    host.is_quiet();
}

#[test]
#[ignore = "needs root and the lab: run tests/lab/run"]
fn a_disk_moves_with_its_content_whether_or_not_the_guest_runs() {
    let host = Host::start();
    let fleet = &host.fleet;
    host.add_pool("other", "other");
    let declare = |power: &str, boot: &str, data: &str| {
        host.declare(&format!(
            "a: {{profile: bare, clone: linked, power: {power}, disk: {{{boot}}}, disks: {{data: {{size: 8MiB, {data}}}}}}}"
        ));
    };
    let volumes = || [host.volumes(), host.volumes_in("other")];
    declare("stopped", "storage: absent", "");
    fleet.run(&["plan"]).says("no storage `absent`");
    declare("stopped", "", "");
    fleet.apply();
    host.fill("a", "vda", 1);
    host.fill("a", "vdb", 2);
    declare("running", "", "storage: other, format: raw");
    fleet.apply();
    assert_eq!(volumes(), ["cidata.iso empty vda.qcow2", "vdb.raw"]);
    let started = host.virsh("domid a").stdout;

    declare("running", "storage: other", "storage: default, format: qcow2");
    fleet.apply();
    assert_eq!(volumes(), ["cidata.iso empty vdb.qcow2", "vda.qcow2"]);
    assert_eq!(host.virsh("domid a").stdout, started, "it has run throughout");
    host.is_quiet();
    host.virsh("destroy a; start a");
    host.holds("a", "vda", 1);
    host.holds("a", "vdb", 2);
    fleet.ok(&["destroy", "-y", "a"]);
    assert_eq!(volumes(), ["empty", ""]);
}

#[test]
#[ignore = "needs root and the lab: run tests/lab/run slow"]
fn slow_appliances_get_no_first_boot_data_and_keep_their_isos() {
    let host = Host::start();
    let fleet = &host.fleet;
    host.add_pool("isos", "isos");
    host.virsh("vol-create-as default one.iso 1M; vol-create-as isos two.iso 1M");
    host.virsh("vol-create-as isos home.qcow2 16M --format qcow2");
    fleet.write("three.iso", [3; 4096]);
    fleet.write("vms/templates.yaml", "templates: {home: {volume: isos/home.qcow2}}");
    let declare = |cdrom: &str| {
        let small = "memory: 128MiB, cloud_init: false, agent: false";
        host.declare(&format!(
            "live: {{{small}, disk: 8MiB, cdrom: {cdrom}}},
             home: {{{small}, template: home, firmware: uefi, power: stopped}},
             setup: {{{small}, disk: 8MiB, iso: one.iso, power: stopped}}"
        ));
    };
    declare("absent.iso");
    fleet.run(&["doctor"]).exits(1).says("has no volume absent.iso");
    declare("one.iso");
    fleet.apply();
    assert_eq!(host.volumes(), "one.iso vda.qcow2 vda.qcow2 vda.qcow2");
    host.virsh("dumpxml live").says("one.iso").says("<boot order='2'/>");
    host.virsh("dumpxml setup").says("one.iso").says("<boot order='2'/>");
    host.virsh("dumpxml home; domblkinfo home vda").says("enabled='no' name='enrolled-keys'").says("16777216");
    host.is_quiet();

    for (cdrom, medium) in [("isos/two.iso", "two.iso"), ("{file: three.iso}", "fleetd-installer"), ("null", " -")] {
        declare(cdrom);
        fleet.apply();
        for scope in ["", "--inactive"] {
            let drives = host.virsh(&format!("domblklist live {scope}")).says(medium);
            assert_eq!(drives.stdout.trim().lines().count(), 2, "one drive has had them all");
        }
        host.is_quiet();
    }
    fleet.ok(&["destroy", "-y", "*"]);
    assert_eq!([host.volumes(), host.volumes_in("isos")], ["installer one.iso", "home.qcow2 two.iso"]);
}
