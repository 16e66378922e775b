//! What Proxmox refuses in a VM's declaration, as far as that shows without asking it.

use fleetd_shared::diagnostic::{Diagnostic, Problem};
use fleetd_shared::text::did_you_mean;

use super::devices::TPM;
use super::nics::MODELS;
use super::settings::ProxmoxSite;
use crate::fleet::VmFields;
use crate::vm::{Image, VmSpec};

/// Proxmox's keys that have a field of their own, or that fleetd itself must set. Each with what to use.
const OWN_KEYS: &[(&str, &str)] = &[
    ("cores sockets cpu memory balloon tags name description", "the VM's own field"),
    ("bios efidisk", "`firmware`"),
    ("onboot", "`start_at_boot`"),
    ("net ipconfig nameserver searchdomain", "`network` or `nics`"),
    ("scsi virtio sata ide unused", "`disks` or `cdrom`"),
    ("cicustom ciuser cipassword sshkeys ciupgrade", "`users` or `cloud_init`"),
    ("smbios digest delete revert force template lock skiplock vmid node", "another key"),
];

fn stem(key: &str) -> &str {
    key.trim_end_matches(|c: char| c.is_ascii_digit())
}

pub(super) fn check_option(key: &str) -> Result<(), Problem> {
    match OWN_KEYS.iter().find(|(keys, _)| keys.split(' ').any(|own| own == stem(key))) {
        Some((_, instead)) => Err(Problem::new(format!("fleetd sets `{key}` itself")).next(format!("use {instead}"))),
        None => Ok(()),
    }
}

/// Whether Proxmox takes this option from `root@pam` alone, and from no token.
pub(super) fn is_for_root(key: &str, value: &str) -> bool {
    match stem(key) {
        "args" | "hookscript" | "affinity" | "arch" | "hugepages" | "keephugepages" | "vmgenid" | "ivshmem"
        | "parallel" | "spice_enhancements" | "amd-sev" | "intel-tdx" => true,
        "hostpci" if value.contains("romfile=") => true,
        "serial" => value != "socket",
        "hostpci" | "usb" => !value.contains("mapping=") && !value.contains("spice"),
        _ => false,
    }
}

pub(super) fn check_vm(site: &ProxmoxSite, spec: &VmSpec, fields: &VmFields<'_>) -> Result<(), Diagnostic> {
    let needs_storage = spec.image.is_some() || (spec.template.is_none() && !spec.imported);
    if needs_storage && site.storage.is_none() && spec.boot_disk.storage.is_none() {
        let no_storage = fields.error("template", "there is no storage for this VM's first disk");
        return Err(no_storage.hint("give its site a `storage`"));
    }
    if spec.tpm.is_some() && spec.options.contains_key(TPM) {
        return Err(fields.error("tpm", format!("both `tpm` and the option `{TPM}` are set")).hint("keep `tpm`"));
    }
    check_volume("template", spec.image.as_ref(), "import", fields)?;
    check_volume("iso", spec.installer.as_ref(), "iso", fields)?;
    check_volume("cdrom", spec.cdrom.as_ref(), "iso", fields)?;
    for options in spec.nics.iter().map(|nic| &nic.link.options) {
        let (Some(model), field) = (&options.model, if fields.has("model") { "model" } else { "nics" }) else {
            continue;
        };
        if !MODELS.contains(&model.as_str()) {
            return Err(fields.error(field, format!("Proxmox has no NIC `{model}`")).hint(did_you_mean(model, MODELS)));
        }
        if options.mtu.is_some() && model != "virtio" {
            let no_mtu = fields.error(field, format!("Proxmox cannot give an {model} NIC an `mtu`"));
            return Err(no_mtu.hint("use `model: virtio`, or set the MTU in the guest"));
        }
    }
    Ok(())
}

fn check_volume(field: &str, image: Option<&Image>, content: &str, fields: &VmFields<'_>) -> Result<(), Diagnostic> {
    let Some(volume) = image.and_then(|image| image.volume.as_ref()) else { return Ok(()) };
    if volume.split_once(':').is_some_and(|(_, path)| path.starts_with(&format!("{content}/"))) {
        return Ok(());
    }
    let wrong = fields
        .error(field, format!("Proxmox takes this only from a storage's `{content}` content, and not from {volume}"));
    Err(wrong.hint(format!("upload it there, and write it like local:{content}/NAME")))
}
