//! Templates that are built from images.

use std::collections::BTreeSet;

use fleetd_shared::digest::Digest;
use proxmox_stand_in::V2_CPU_FLAGS;

use crate::harness::site::Site;
use crate::harness::{http, write};

pub(super) const QCOW2: &[u8] = b"QFI\xfb an image";
const RAW: &[u8] = b"a boot sector";

pub(super) fn declare_vm_from(site: &Site, file: &str, image: &[u8]) {
    write(&site.fleet.path(&format!("www/{file}")), image);
    let url = format!("http://{}/{file}", http::serve(site.fleet.address.ip(), site.fleet.path("www")));
    site.proxmox.with(|cluster| cluster.urls.insert(url.clone(), image.into()));
    site.fleet.write("vms/images.yaml", format!("templates: {{own: {{url: '{url}', sha256: {}}}}}", Digest::of(image)));
    site.declare("vm-01: {profile: bare, template: own, disk: 2G}");
}

#[track_caller]
fn assert_boots(site: &Site) {
    let disk = site.proxmox.with(|cluster| cluster.disk(100, "scsi0")).unwrap();
    assert!(site.vm(100).running && !disk.is_blank, "{disk:?}");
}

#[test]
fn a_raw_image_is_downloaded_whatever_its_name_ends_in() {
    let site = Site::start();
    declare_vm_from(&site, "disk.img", RAW);
    site.fleet.apply();
    assert_boots(&site);
}

#[test]
fn a_raw_image_is_uploaded_as_one() {
    let site = Site::start();
    site.fleet.write("disk.img", RAW);
    site.fleet.write("vms/images.yaml", "templates: {own: {file: disk.img}}");
    site.declare("vm-01: {profile: bare, template: own, disk: 2G}");
    site.fleet.apply();
    assert_boots(&site);
}

#[test]
fn a_template_is_built_where_the_token_may_set_no_tag() {
    let site = Site::start();
    site.proxmox.with(|cluster| {
        cluster.token.privileges.remove("Sys.Modify");
        cluster.allowed_tags = Some(BTreeSet::new());
    });
    declare_vm_from(&site, "disk.qcow2", QCOW2);
    site.fleet.apply();
    assert_boots(&site);
    site.is_quiet();
}

/// RHEL 10 and its rebuilds need `x86-64-v3`, and an older node cannot start a VM that has it.
#[test]
fn a_red_hat_template_has_the_newest_processor_level_that_its_node_runs() {
    let (new, old) = (Site::start(), Site::start());
    old.proxmox.with(|cluster| cluster.cpu_flags.insert("pve-01".into(), V2_CPU_FLAGS));
    for (site, level) in [(old, "x86-64-v2-AES"), (new, "x86-64-v3")] {
        declare_vm_from(&site, "disk.qcow2", QCOW2);
        site.fleet.edit("vms/all.yaml", "disk: 2G", "family: redhat");
        site.fleet.apply();
        assert_boots(&site);
        assert_eq!(site.vm(100).config["cpu"], level);
    }
}
