//! The fields that only a container has.

use std::collections::BTreeMap;
use std::path::Path;

use fleetd_shared::diagnostic::{Diagnostic, Problem};
use fleetd_shared::text::did_you_mean;
use fleetd_shared::units::MIB;
use fleetd_shared::yaml::{Kind, Node};

use super::disks::disk_size;
use super::layers::Layers;
use super::schema::{BIND, DEVICE, ROOT_DISK, VOLUME, key_names};
use super::values::size;
use super::{id_map, plain_name, whole_number};
use crate::vm::{Bind, Container, Device, Disk, DiskOptions, IdMap, NESTING, VmSpec};

const FEATURES: &[&str] = &[NESTING, "keyctl", "fuse", "mknod"];
/// A mount that has one of these would outlast a rebuild with a part of the old system, or hide a part of the new one.
const SYSTEM_FOLDERS: &[&str] = &[
    "/bin",
    "/sbin",
    "/lib",
    "/etc",
    "/usr/bin",
    "/usr/lib",
    "/usr/local/bin",
    "/var/lib/dpkg",
    "/var/lib/rpm",
    "/var/lib/fleetd-agent",
];
const MOUNT_FEATURE: &str = "mount";

/// Adds those to a spec that has the fields which a VM has too. `own` is the container's own entry.
pub(super) fn complete(spec: &mut VmSpec, own: &Node, layers: &Layers<'_>) -> Result<(), Diagnostic> {
    keep_what_a_container_has(spec, own)?;
    let mut container = Container {
        is_privileged: layers.optional("privileged", Node::flag)? == Some(true),
        swap: layers.optional("swap", |swap| swap.read(|text| size(text, MIB, 0)))?,
        features: features(layers)?,
        devices: layers.items("devices").map(device).collect::<Result<_, _>>()?,
        id_map: layers.optional("id_map", id_map::read)?.unwrap_or_default(),
        ..Container::default()
    };
    // systemd needs it to run most services. It would give a privileged container much of its node.
    if !container.is_privileged && !spec.imported {
        container.features.entry(NESTING.into()).or_insert(true);
    }
    for (key, mount) in layers.entries("mounts")? {
        let path = key.read(path)?;
        if spec.disks.contains_key(&path) || container.binds.contains_key(&path) {
            return Err(key
                .error(format!("{path} is mounted twice"))
                .hint("keep one, and spell it the same everywhere"));
        }
        if let Some(folder) = SYSTEM_FOLDERS.iter().find(|it| !spec.imported && Path::new(it).starts_with(&path)) {
            let in_the_way = key.error(format!("a mount here would hold {folder}, which a rebuild must replace"));
            return Err(in_the_way.hint("mount the folder that has your data, like /var/lib/postgresql"));
        }
        if mount.get("bind").is_some() {
            container.binds.insert(path, bind(mount)?);
        } else {
            spec.disks.insert(path.clone(), volume(path, mount)?);
        }
    }
    if spec.ignore.remove("mounts") {
        spec.ignore.insert("disks".into());
    }
    spec.container = Some(container);
    Ok(())
}

/// What a profile or a network has for VMs is passed over. What is meant for this container would be lost.
fn keep_what_a_container_has(spec: &mut VmSpec, own: &Node) -> Result<(), Diagnostic> {
    if let Some(disk) = own.get("disk").filter(|disk| disk.as_text().is_none() && !disk.is_null()) {
        disk.fields(&key_names(ROOT_DISK))?;
    }
    if let Some(model) = own.get("nics").into_iter().flat_map(Node::items).find_map(|nic| nic.get("model")) {
        return Err(model.error("a container's NIC has no `model`").hint("remove it"));
    }
    let DiskOptions { storage, replicate, .. } = std::mem::take(&mut spec.boot_disk);
    spec.boot_disk = DiskOptions { storage, replicate, ..DiskOptions::default() };
    for nic in &mut spec.nics {
        nic.link.options.model = None;
        // One that was adopted keeps its own, as an adopted VM does.
        if spec.imported {
            (nic.dns, nic.search_domain) = (Vec::new(), None);
        }
    }
    Ok(())
}

/// It goes into Proxmox's property strings.
fn path(text: &str) -> Result<String, Problem> {
    let parts: Vec<&str> = text.split('/').filter(|part| !part.is_empty()).collect();
    if !text.starts_with('/') || parts.iter().any(|part| [".", ".."].contains(part)) {
        return Err(Problem::new(format!("`{text}` is not a full path")).next("write it like /srv/data, with no `..`"));
    }
    if parts.is_empty() {
        return Err(Problem::new("`/` cannot be mounted").next("name a folder; `disk` is the container's root"));
    }
    if text.contains(|c: char| c.is_control() || ",;=".contains(c)) || text.trim() != text {
        return Err(Problem::new(format!("Proxmox cannot take the path `{text}`"))
            .next("use one with no `,`, `;` or `=`, and no space at its end"));
    }
    Ok(format!("/{}", parts.join("/")))
}

/// A single value stands for the size.
fn volume(path: String, mount: &Node) -> Result<Disk, Diagnostic> {
    let mut options = DiskOptions::default();
    let size = match mount.as_text() {
        Some(text) if text.starts_with('/') => {
            return Err(mount.error("this is a path, and not a size").hint(format!("write {{bind: {text}}}")));
        }
        Some(_) => mount,
        None => {
            let fields = mount.fields(&key_names(VOLUME))?;
            options.storage = fields.optional("storage", |storage| storage.read(plain_name))?;
            options.backup = fields.optional("backup", Node::flag)?;
            options.replicate = fields.optional("replicate", Node::flag)?;
            let no_size =
                || mount.error("this mount has neither a `size` nor a `bind`").hint("add one, like size: 8GiB");
            fields.get("size").ok_or_else(no_size)?
        }
    };
    // Proxmox itself would leave it out of backups, unlike a VM's disk.
    options.backup.get_or_insert(true);
    Ok(Disk { size: disk_size(size)?, slot: Some(path), options })
}

fn bind(mount: &Node) -> Result<Bind, Diagnostic> {
    let fields = mount.fields(&key_names(BIND))?;
    let source = fields.required("bind")?;
    let folder = source.read(path)?;
    if folder.starts_with("/dev/") {
        return Err(source.error("Proxmox would mount this as a disk").hint("pass it through with `devices`"));
    }
    Ok(Bind {
        source: folder,
        is_read_only: fields.optional("read_only", Node::flag)? == Some(true),
        is_shared: fields.optional("shared", Node::flag)? == Some(true),
    })
}

/// A single value stands for the path.
fn device(entry: &Node) -> Result<(String, Device), Diagnostic> {
    let in_dev = |text: &str| match path(text)? {
        path if path.starts_with("/dev/") => Ok(path),
        _ => Err(Problem::new(format!("`{text}` is not a device")).next("write it like /dev/net/tun")),
    };
    if entry.as_text().is_some() {
        return Ok((entry.read(in_dev)?, Device::default()));
    }
    let fields = entry.fields(&key_names(DEVICE))?;
    let id = |key| fields.optional(key, |id| id.read(|text| whole_number(text, 0, IdMap::IDS - 1)));
    let mode = |text: &str| {
        let bits = u32::from_str_radix(text.trim_start_matches("0o"), 8).ok().filter(|bits| *bits <= 0o777);
        bits.ok_or_else(|| Problem::new(format!("`{text}` is not a mode")).next("write it like 0660"))
    };
    let device = Device { uid: id("uid")?, gid: id("gid")?, mode: fields.optional("mode", |it| it.read(mode))? };
    Ok((fields.required("path")?.read(in_dev)?, device))
}

/// Each layer has a list of names, or a mapping with a flag for each.
fn features(layers: &Layers<'_>) -> Result<BTreeMap<String, bool>, Diagnostic> {
    let mut features = BTreeMap::new();
    for layer in layers.all("features") {
        let Kind::Map(entries) = &layer.kind else {
            for name in layer.items() {
                features.insert(name.read(feature_name)?, true);
            }
            continue;
        };
        for (name, value) in entries {
            if name.as_text() != Some(MOUNT_FEATURE) {
                features.insert(name.read(feature_name)?, value.flag()?);
                continue;
            }
            features.retain(|name: &String, _| !name.starts_with(MOUNT_FEATURE));
            for kind in value.items() {
                features.insert(format!("{MOUNT_FEATURE}={}", kind.read(file_system)?), true);
            }
        }
    }
    Ok(features)
}

fn feature_name(text: &str) -> Result<String, Problem> {
    if FEATURES.contains(&text) {
        return Ok(text.into());
    }
    let hint = match text.contains('=') || text == MOUNT_FEATURE {
        true => "write them like {keyctl: true, mount: [nfs]}".into(),
        false => did_you_mean(text, FEATURES),
    };
    Err(Problem::new(format!("`{text}` is not a feature of a container")).next(hint))
}

fn file_system(text: &str) -> Result<String, Problem> {
    let is_name = !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    if is_name && !["true", "false"].contains(&text) {
        return Ok(text.into());
    }
    Err(Problem::new(format!("`{text}` is not a type of file system")).next("write a list like [nfs, cifs]"))
}

#[cfg(test)]
mod tests;
