//! A domain from a state that real OpenTofu has written.

use super::Host;
use crate::harness::read;
use crate::lab::terraform::{push, shell};

#[test]
#[ignore = "needs root and the lab: run tests/lab/run"]
fn a_libvirt_domain_is_adopted_by_its_uuid() {
    let host = Host::start();
    let fleet = &host.fleet;
    host.qemu_img(&format!("create -q -f qcow2 {} 8M", fleet.path("pool/app.qcow2").display()));
    let define = |name: &str, number: u8, devices: &str| {
        let xml = format!(
            "<domain type='qemu'><name>{name}</name><uuid>00000000-0000-4000-7000-00000000000{number}</uuid>
             <description>Ask ${{first}}</description><memory unit='MiB'>96</memory>
             <os><type arch='x86_64'>hvm</type></os><devices>{devices}</devices></domain>"
        );
        fleet.write("domain.xml", xml);
        host.virsh("pool-refresh default; define domain.xml");
    };
    // The state's `app` has been renamed, and another domain has got its name.
    define("app", 2, "");
    define(
        "renamed",
        1,
        "<disk type='volume'><driver type='qcow2' discard='unmap' cache='writeback'/>
         <source pool='default' volume='app.qcow2'/><target dev='vda' bus='virtio'/></disk>
         <interface type='bridge'><source bridge='br0'/><mac address='52:54:00:00:00:0a'/><model type='e1000'/></interface>",
    );
    let namesake = host.virsh("dumpxml app").stdout;
    for (name, verb) in [("libvirt-0.8", "now"), ("libvirt-0.9", "already")] {
        push(fleet, name);
        let import = "tofu state pull | fleetd import --terraform-state - -y | tee removed.tf; tofu validate";
        let said = shell(fleet, name, import).exits(0).never_says("planted").says(&format!("{verb} manages 1 VM"));
        said.says("from = libvirt_domain.app").says("from = libvirt_volume.base");
        host.is_quiet();
    }
    let declared = read(&fleet.path("fleet/vms/imported.yaml"));
    assert!(declared.contains("  renamed:\n") && declared.contains("Ask $${first}"), "{declared}");
    host.virsh("dumpxml renamed").says("Ask ${first}").says("fleetd:").says("unmap").says("e1000");
    assert_eq!(host.virsh("dumpxml app").stdout, namesake);
}
