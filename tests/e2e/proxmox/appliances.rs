//! VMs that run neither cloud-init nor an agent, from an image or from an ISO that stays in.

use fleetd_shared::digest::Digest;

use crate::harness::site::Site;
use crate::harness::{http, write};

/// Serves a qcow2 image as `xz` packs it. Gives its URL and its checksum.
pub(super) fn publish_compressed_image(site: &Site) -> (String, Digest) {
    // Made with `printf 'QFI\373 an image' | xz`.
    let packed = include_bytes!("image.qcow2.xz");
    write(&site.fleet.path("www/haos.qcow2.xz"), packed);
    let server = http::serve(site.fleet.address.ip(), site.fleet.path("www"));
    (format!("http://{server}/haos.qcow2.xz"), Digest::of(packed))
}

fn media(site: &Site, vmid: u32) -> Vec<String> {
    let drives = site.vm(vmid).config.into_values().filter(|drive| drive.contains("media=cdrom"));
    drives.map(|drive| drive.split(',').next().unwrap().to_owned()).collect()
}

#[test]
fn an_appliance_starts_from_a_compressed_or_an_uploaded_image() {
    let site = Site::start();
    let (url, checksum) = publish_compressed_image(&site);
    site.proxmox.with(|cluster| cluster.add_file("pve-01", "local:import/opnsense.raw", b"a boot sector"));
    site.fleet.write(
        "vms/images.yaml",
        format!(
            "templates: {{haos: {{url: '{url}', sha256: {checksum}}}, fw: {{volume: 'local:import/opnsense.raw'}}}}"
        ),
    );
    site.declare(
        "a: {profile: debian, template: haos, cloud_init: false, vmid: 100, firmware: uefi}
b: {profile: debian, template: fw, cloud_init: false, vmid: 101}",
    );
    site.fleet.apply().says("2 machines ready").has_row("ip dhcp");
    for vmid in [100, 101] {
        let disk = site.proxmox.with(|cluster| cluster.disk(vmid, "scsi0")).unwrap();
        assert!(site.vm(vmid).running && !disk.is_blank && media(&site, vmid).is_empty(), "{:?}", site.vm(vmid));
    }
    let images: Vec<String> = site.volumes().into_iter().filter(|volume| volume.contains("import/")).collect();
    assert_eq!((images, site.snippets().len()), (vec!["local:import/opnsense.raw".into()], 0));
    site.is_quiet();
}

#[test]
fn an_iso_stays_in_until_the_files_change_it() {
    let site = Site::start().without_snippets();
    site.proxmox.with(|cluster| {
        cluster.add_file("pve-01", "local:iso/talos 1.iso", b"one");
        cluster.urls.insert("https://images.example/talos.iso".into(), b"two".into());
    });
    site.declare("node: {cdrom: 'local:iso/talos 1.iso', disk: 10G, network: lan}");
    site.fleet.apply().says("1 machine ready");
    assert_eq!(
        (media(&site, 100), &*site.vm(100).config["boot"]),
        (vec!["local:iso/talos 1.iso".into()], "order=scsi0;ide2")
    );
    site.is_quiet();

    site.proxmox.run("POST qemu/100/config?ide2=none,media=cdrom").unwrap();
    site.fleet.apply().says("cdrom     local:iso/talos 1.iso  (live)");
    let newer = format!("{{url: 'https://images.example/talos.iso', sha256: {}}}", Digest::of("two"));
    site.fleet.edit("vms/all.yaml", "'local:iso/talos 1.iso'", &newer);
    site.fleet.apply().says("local:iso/talos 1.iso → https://images.example/talos.iso  (live)");
    assert!(matches!(&media(&site, 100)[..], [only] if only.starts_with("local:iso/fleetd-image-")));

    site.proxmox.with(|cluster| cluster.write_disk(100, "scsi0", "installed"));
    site.fleet.ok(&["vm", "rebuild", "-y", "node"]);
    assert_eq!(
        (site.proxmox.with(|cluster| cluster.disk(100, "scsi0")).unwrap().data, media(&site, 100).len()),
        (String::new(), 1)
    );

    site.declare("node: {cloud_init: false, disk: 10G, network: lan}");
    site.fleet.apply().says("taken out");
    assert_eq!(media(&site, 100), ["none"]);
    site.is_quiet();
}
