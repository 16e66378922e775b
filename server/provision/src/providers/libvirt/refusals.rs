//! What a VM may declare, and libvirt cannot give it.

use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::text::did_you_mean;

use super::devices::USER_NETWORK;
use crate::fleet::VmFields;
use crate::providers::GuestId;
use crate::vm::{Bus, DiskFormat, DiskOptions, Image, Link, VmSpec};

/// The fields of a VM that mean nothing here.
const UNSUPPORTED_FIELDS: [&str; 6] = ["start_order", "start_delay", "node", GuestId::NAME, "pool", "balloon"];
const UNSET: &str = "remove it, or set it to null for this VM";
/// libvirt passes any name on to QEMU, which would refuse it only when the VM starts.
const NIC_MODELS: [&str; 10] = [
    "virtio",
    "virtio-transitional",
    "virtio-non-transitional",
    "e1000",
    "e1000e",
    "igb",
    "ne2k_pci",
    "pcnet",
    "rtl8139",
    "vmxnet3",
];

/// A cause, and the next step.
type Refusal = Option<(String, String)>;

fn refuse(cause: impl Into<String>, next_step: impl Into<String>) -> Refusal {
    Some((cause.into(), next_step.into()))
}

pub(super) fn check(spec: &VmSpec, fields: &VmFields<'_>, site_pool: &str) -> Result<(), Diagnostic> {
    let unsupported =
        UNSUPPORTED_FIELDS.into_iter().filter(|field| fields.has(field)).chain(spec.ha.as_ref().map(|_| "ha"));
    let mut refusals: Vec<(&str, Refusal)> =
        unsupported.map(|field| (field, refuse(format!("libvirt has no `{field}`"), UNSET))).collect();
    for (field, is_used) in [("pci", !spec.pci.is_empty()), ("usb", !spec.usb.is_empty())] {
        let next_step = "pass the device through with a <hostdev> in `options: {devices: ...}`";
        refusals.push((field, refuse(format!("libvirt has no mappings for `{field}`"), next_step).filter(|_| is_used)));
    }
    refusals.push(("disk", of_boot_disk(spec).or_else(|| of_disk(&spec.boot_disk, spec))));
    refusals.extend(spec.disks.values().map(|disk| ("disks", of_disk(&disk.options, spec))));
    for (number, nic) in spec.nics.iter().enumerate() {
        let field = if number == 0 && !spec.lists_first_nic { "network" } else { "nics" };
        refusals.push((field, of_nic(&nic.link, spec)));
    }
    for (field, image) in [("template", &spec.image), ("iso", &spec.installer), ("cdrom", &spec.cdrom)] {
        refusals.push((field, image.as_ref().and_then(|image| of_image(image, site_pool))));
    }
    match refusals.into_iter().find_map(|(field, refusal)| Some((field, refusal?))) {
        Some((field, (cause, next_step))) => Err(fields.error(field, cause).hint(next_step)),
        None => Ok(()),
    }
}

fn of_boot_disk(spec: &VmSpec) -> Refusal {
    let disk = &spec.boot_disk;
    if spec.linked && disk.format == Some(DiskFormat::Raw) {
        return refuse("a linked clone cannot be raw", "leave `format` out, or use `clone: full`");
    }
    if disk.ssd == Some(true) && disk.bus.is_none() && !spec.imported {
        return refuse("the boot disk is on virtio, which has no `ssd`", "remove it, or add `bus: scsi`");
    }
    None
}

/// An imported VM may be another kind of machine, with disks that fleetd would not make.
fn of_disk(disk: &DiskOptions, spec: &VmSpec) -> Refusal {
    if disk.backup == Some(true) {
        return refuse("libvirt has no backup jobs, so nothing would back this disk up", "remove its `backup`");
    }
    if disk.replicate == Some(true) {
        return refuse("libvirt has no replication, so nothing would copy this disk", "remove its `replicate`");
    }
    if disk.format == Some(DiskFormat::Vmdk) && !spec.imported {
        return refuse("fleetd makes no vmdk volumes on libvirt", "use `format: qcow2` or `format: raw`");
    }
    if disk.bus == Some(Bus::Ide) && !spec.imported {
        return refuse("a VM on libvirt is a q35 machine, which has no IDE", "use `bus: sata`");
    }
    None
}

fn of_nic(Link { bridge, options, .. }: &Link, spec: &VmSpec) -> Refusal {
    if options.firewall == Some(true) {
        return refuse("libvirt has no `firewall`, so nothing would filter this NIC", UNSET);
    }
    if let Some(model) = options.model.as_deref().filter(|model| !NIC_MODELS.contains(model) && !spec.imported) {
        return refuse(format!("libvirt has no NIC of the model `{model}`"), did_you_mean(model, NIC_MODELS));
    }
    if bridge == USER_NETWORK && (options.mtu.is_some() || options.rate.is_some_and(|rate| rate.0 > 0)) {
        return refuse("a NIC on QEMU's own network has no `mtu` or `rate`", "remove it, or use a bridge");
    }
    None
}

/// Each volume has one spelling, by which a plan finds it in a drive.
fn of_image(image: &Image, site_pool: &str) -> Refusal {
    match image.volume.as_ref()?.split_once('/')? {
        (pool, volume) if pool == site_pool => {
            refuse(format!("{pool} is the site's own pool"), format!("write only `{volume}`"))
        }
        (pool, volume) if pool.contains(':') || volume.contains('/') => {
            refuse(format!("`{image}` is not the name of a libvirt volume"), "write it as VOLUME or POOL/VOLUME")
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use fleetd_shared::tree::MemoryTree;

    use crate::fleet::{FLEET_FILE, Fleet};

    fn load(fields: &str) -> Result<(), String> {
        let text = format!(
            "sites: {{kvm: {{libvirt: {{uri: 'qemu:///system'}}}}}}\nnetworks: {{lan: {{bridge: br0}}, own: {{bridge: user}}}}\n\
             vms: {{a: {{template: t, agent: false, {fields}}}}}"
        );
        Fleet::load(&MemoryTree::new(&[(FLEET_FILE, &text)])).map(drop).map_err(|errors| errors[0].to_string())
    }

    #[test]
    fn what_libvirt_cannot_do_is_refused_with_its_cause() {
        for (fields, cause) in [
            ("ha: true", "has no `ha`"),
            ("pci: [gpu]", "no mappings for `pci`"),
            ("usb: [stick]", "no mappings for `usb`"),
            ("disk: {backup: true}", "no backup jobs"),
            ("disks: {d: {size: 1, replicate: true}}", "no replication"),
            ("disks: {d: {size: 1, format: vmdk}}", "no vmdk"),
            ("disk: {bus: ide}", "no IDE"),
            ("disk: {ssd: true}", "no `ssd`"),
            ("clone: linked, disk: {format: raw}", "cannot be raw"),
            ("network: lan, firewall: true", "no `firewall`"),
            ("nics: [{network: lan, model: e100}]", "the model `e100`"),
            ("network: own, rate: 1MiB/s", "no `mtu` or `rate`"),
            ("cdrom: default/a.iso", "own pool"),
            ("cdrom: 'local:iso/a.iso'", "not the name of a libvirt volume"),
        ] {
            let error = load(fields).unwrap_err();
            assert!(error.contains(cause), "{fields}: {error}");
        }
    }

    #[test]
    fn a_flag_that_asks_for_nothing_is_taken() {
        load("ha: false, network: lan, firewall: false, disk: {backup: false, replicate: false}, cdrom: isos/a.iso")
            .unwrap();
    }
}
