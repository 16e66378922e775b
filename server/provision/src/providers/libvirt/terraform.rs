//! The resources of dmacvicar's provider for Terraform. Release 0.9 renamed most attributes, and 0.9.1 nested them
//! further, so each list has the old names first.

use serde_json::Value;

use crate::providers::terraform::{Identity, Kind, Object, Reference, macs, text, texts};

const VOLUMES_OF_A_DOMAIN: &[&str] = &[
    "disk.volume_id",
    "disk.file",
    "disk.block_device",
    "cloudinit",
    "coreos_ignition",
    "kernel",
    "initrd",
    "devices.disks.source.volume",
    "devices.disks.source.file",
    "devices.disks.source.block",
    "devices.disks.source.volume.volume",
    "devices.disks.source.file.file",
    "devices.disks.source.block.dev",
    "os.kernel",
    "os.initrd",
];
const NETWORKS_OF_A_DOMAIN: &[&str] = &[
    "network_interface.network_id",
    "network_interface.network_name",
    "network_interface.bridge",
    "devices.interfaces.source.network",
    "devices.interfaces.source.bridge",
    "devices.interfaces.source.bridge.bridge",
    "devices.interfaces.source.network.network",
];
const POOLS_OF_A_DOMAIN: &[&str] = &["devices.disks.source.pool", "devices.disks.source.volume.pool"];
const MACS: &[&str] = &["network_interface.mac", "devices.interfaces.mac", "devices.interfaces.mac.address"];
/// What a volume is an overlay on, or was uploaded from.
const SOURCES_OF_A_VOLUME: &[&str] =
    &["base_volume_id", "base_volume_name", "backing_store.path", "create.content.url"];

pub(super) fn read(resource_type: &str, attributes: &Value) -> Option<Object> {
    let at =
        |paths: &[&str], kind: fn(String) -> Reference| Vec::from_iter(texts(attributes, paths).into_iter().map(kind));
    let (kind, names, needs) = match resource_type {
        "libvirt_domain" => {
            let needs = [
                at(VOLUMES_OF_A_DOMAIN, Reference::Volume),
                at(NETWORKS_OF_A_DOMAIN, Reference::Network),
                at(POOLS_OF_A_DOMAIN, Reference::Pool),
            ];
            (Kind::Vm(identity(attributes)), Vec::new(), needs.into_iter().flatten().collect())
        }
        "libvirt_volume" | "libvirt_cloudinit_disk" | "libvirt_ignition" | "libvirt_combustion" => {
            let mut needs = at(SOURCES_OF_A_VOLUME, Reference::Volume);
            needs.extend(at(&["pool", "base_volume_pool"], Reference::Pool));
            (Kind::Part, at(&["id", "name", "path"], Reference::Volume), needs)
        }
        "libvirt_pool" => (Kind::Part, at(&["name"], Reference::Pool), Vec::new()),
        "libvirt_network" => (Kind::Part, at(&["id", "name", "bridge", "bridge.name"], Reference::Network), Vec::new()),
        _ => return None,
    };
    Some(Object { kind, names, needs })
}

/// `id` was the uuid at first. Later it is the number that libvirt gives a running domain.
fn identity(attributes: &Value) -> Identity {
    let uuid = texts(attributes, &["uuid", "id"]).into_iter().find(|id| id.len() >= 32);
    Identity {
        guest_id: None,
        name: text(attributes, "name"),
        uuid: uuid.map(|uuid| uuid.to_lowercase()),
        macs: macs(attributes, MACS),
    }
}
