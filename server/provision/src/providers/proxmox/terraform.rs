//! The resources of Terraform's two providers for Proxmox: bpg's and Telmate's.

use serde_json::Value;

use crate::providers::GuestId;
use crate::providers::terraform::{Identity, Kind, Object, Reference, macs, text, texts};

/// The attributes that name a file which a VM reads when it starts. The image that a disk was copied from is none.
const FILES: &[&str] = &[
    // bpg
    "cdrom.file_id",
    "cdrom.*.file_id",
    "hook_script_file_id",
    "initialization.user_data_file_id",
    "initialization.vendor_data_file_id",
    "initialization.meta_data_file_id",
    "initialization.network_data_file_id",
    // Telmate
    "iso",
    "disk.iso",
    "disk.volume",
    "disks.*.*.cdrom.iso",
];

/// bpg's `mac_addresses` may also have those of interfaces inside the guest, which match nothing.
const MACS: &[&str] = &[
    "network_device.mac_address",
    "mac_addresses",
    "network.*.mac_address",
    "network.macaddr",
    "network_interface.mac_address",
    "network.hwaddr",
];
/// A container is called by its host name.
const NAMES: &[&str] = &["name", "hostname", "initialization.hostname"];

pub(super) fn read(resource_type: &str, attributes: &Value) -> Option<Object> {
    // bpg has many of its types under a long name and a short one.
    let kind = resource_type.strip_prefix("proxmox_")?;
    let part = |name: Option<Reference>| Object { names: Vec::from_iter(name), ..Object::of(Kind::Part) };
    let settings_of = |attribute| part(guest_id(attributes, attribute).map(Reference::SettingsOf));
    Some(match kind.strip_prefix("virtual_environment_").unwrap_or(kind) {
        "vm" | "vm2" | "cloned_vm" | "vm_qemu" | "container" | "lxc" | "lxc_guest" => guest(attributes),
        "lxc_disk" => settings_of("container"),
        "file" | "download_file" | "cloud_init_disk" | "storage_iso" => {
            part(text(attributes, "id").map(Reference::Volume))
        }
        "firewall_rules" | "firewall_options" | "firewall_alias" | "firewall_ipset" | "pool_membership" => {
            settings_of("vm_id")
        }
        "haresource" => settings_of("resource_id"),
        "replication" => settings_of("guest"),
        _ => return None,
    })
}

/// The number in `101`, `pve/qemu/101` or `vm:101`.
fn guest_id(attributes: &Value, attribute: &str) -> Option<GuestId> {
    text(attributes, attribute)?.rsplit(['/', ':']).next()?.parse().ok().map(GuestId)
}

fn guest(attributes: &Value) -> Object {
    let mut needs =
        Vec::from_iter(texts(attributes, FILES).into_iter().chain(snippets(attributes)).map(Reference::Volume));
    if attributes["template"] == true {
        return Object { needs, ..Object::of(Kind::Template) };
    }
    // `vm_id` and `vmid` may be -1 or 0 where Proxmox chose the number.
    let Some(vmid) = guest_id(attributes, "id") else { return Object::of(Kind::Vm(Identity::default())) };
    needs.push(Reference::SettingsOf(vmid));
    let identity = Identity {
        guest_id: Some(vmid),
        name: texts(attributes, NAMES).into_iter().next(),
        uuid: text(attributes, "smbios.uuid").map(|uuid| uuid.to_lowercase()),
        macs: macs(attributes, MACS),
    };
    Object { needs, ..Object::of(Kind::Vm(identity)) }
}

/// Telmate has them as Proxmox does, like `user=local:snippets/a.yaml,network=local:snippets/b.yaml`.
fn snippets(attributes: &Value) -> Vec<String> {
    let custom = text(attributes, "cicustom").unwrap_or_default();
    custom.split(',').filter_map(|pair| Some(pair.split_once('=')?.1.trim().into())).collect()
}
