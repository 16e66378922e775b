//! Writes to a container's configuration. Unlike a VM's, a write with any error stores nothing.

use std::collections::BTreeSet;
use std::os::unix::fs::FileTypeExt;

use serde_json::Value;

use super::privileges::Writer;
use super::{check_digest, pending};
use crate::config_file::as_comment;
use crate::http::{Refusal, Request};
use crate::permissions::Subject;
use crate::properties::{
    is_among, is_mount, is_nic, is_numbered, is_unused, items, main_value, new_size, property, storage_of, volume_of,
};
use crate::routes::Target;
use crate::{Cluster, Values, Vm, replication};

pub(super) const ROOT: &str = "root@pam";
const TO_CONFIGURE: &[&str] =
    &["VM.Config.Disk", "VM.Config.CPU", "VM.Config.Memory", "VM.Config.Network", "VM.Config.Options"];
const PLAIN_KEYS: &str = "arch cmode console cores cpulimit cpuunits debug description entrypoint env features hookscript \
    hostname lock memory nameserver onboot ostype parent protection searchdomain startup swap tags template timezone tty \
    unprivileged";

#[derive(Default)]
pub(super) struct Update {
    pub vmid: u32,
    pub values: Values,
    pub deleted: Vec<String>,
    pub reverted: Vec<String>,
}

pub(super) fn update(target: &Target<'_>) -> Result<Value, Refusal> {
    let Target { shared, request, node, vmid, kind } = *target;
    if request.caller != ROOT {
        shared.cluster().require_any(&format!("/vms/{vmid}"), TO_CONFIGURE)?;
    }
    let update = Update::read(vmid, request)?;
    shared.with_file_lock(vmid, || {
        let mut cluster = shared.cluster();
        let container = cluster.guest_on(kind, node, vmid)?.clone();
        cluster.check_unlocked(vmid)?;
        check_digest(&container, request.get("digest"))?;
        if request.caller != ROOT {
            update.check_access(&cluster, &container)?;
        }
        replication::check_new_drives(&cluster, vmid, &update.values)?;
        cluster.keeping_volumes(|cluster| update.store(cluster))?;
        cluster.sync_config_files();
        drop(cluster);
        shared.update_container(vmid).map_err(Refusal::from)
    })?;
    Ok(Value::Null)
}

pub(super) fn allocations(values: &Values) -> BTreeSet<&str> {
    let new = values.iter().filter(|(key, mount)| is_mount(key) && new_size(mount).is_some());
    new.filter_map(|(_, mount)| storage_of(mount)).collect()
}

fn is_known(key: &str) -> bool {
    is_among(PLAIN_KEYS, key) || is_mount(key) || is_unused(key) || is_nic(key) || is_numbered(key, "dev")
}

impl Update {
    fn read(vmid: u32, request: &Request) -> Result<Self, Refusal> {
        let mut values = request.parameters.clone();
        values.remove("digest");
        if values.is_empty() {
            return Err(Refusal::new(500, "no options specified"));
        }
        let [deleted, reverted] = ["delete", "revert"]
            .map(|name| items(&values.remove(name).unwrap_or_default()).map(String::from).collect::<Vec<_>>());
        if let Some(key) = values.keys().find(|key| !is_known(key)) {
            return Err(Refusal::parameter(key, "property is not defined in schema"));
        }
        for (verb, keys) in [("revert", &reverted), ("delete", &deleted)] {
            if let Some(key) = keys.iter().find(|key| !is_known(key)) {
                return Err(Refusal::parameter(verb, format!("unknown option '{key}'")));
            }
            if let Some(key) = keys.iter().find(|key| values.contains_key(*key)) {
                return Err(Refusal::parameter(
                    verb,
                    format!("you can't use '-{key}' and '-{verb} {key}' at the same time"),
                ));
            }
        }
        if let Some(key) = deleted.iter().find(|key| reverted.contains(key)) {
            let why = format!("you can't use '-delete {key}' and '-revert {key}' at the same time");
            return Err(Refusal::parameter("delete", why));
        }
        Ok(Self { vmid, values, deleted, reverted })
    }

    fn check_access(&self, cluster: &Cluster, container: &Vm) -> Result<(), Refusal> {
        let (subject, is_unprivileged) = (Subject::existing(self.vmid), container.is("unprivileged"));
        let writer = Writer { cluster, subject, current: &container.config, is_unprivileged };
        self.deleted.iter().chain(&self.reverted).try_for_each(|key| writer.check(key, None))?;
        self.values.iter().try_for_each(|(key, value)| writer.check(key, Some(value)))
    }

    /// Checks neither a lock nor a privilege.
    pub fn store(&self, cluster: &mut Cluster) -> Result<(), Refusal> {
        let mut container = cluster.vm(self.vmid)?.clone();
        self.carry_out(cluster, &mut container)?;
        *cluster.vm(self.vmid)? = container;
        Ok(())
    }

    pub fn carry_out(&self, cluster: &mut Cluster, container: &mut Vm) -> Result<(), Refusal> {
        for key in &self.reverted {
            container.pending.remove(key);
            container.pending_deletes.remove(key);
        }
        self.deleted.iter().try_for_each(|key| self.stage_deletion(container, key))?;
        for (key, value) in &self.values {
            self.check_value(cluster, container, key, value)?;
            container.pending.insert(key.clone(), stored(cluster, self.vmid, key, value)?);
            container.pending_deletes.remove(key);
        }
        let is_touched = |key: &str| self.values.contains_key(key) || self.deleted.iter().any(|deleted| deleted == key);
        let errors = pending::apply(cluster, self.vmid, container, is_touched);
        if errors.is_empty() { Ok(()) } else { Err(Refusal::parameters(errors)) }
    }

    /// Deleting a key that is only pending does not take it back.
    fn stage_deletion(&self, container: &mut Vm, key: &str) -> Result<(), String> {
        match key {
            _ if !container.config.contains_key(key) && !container.pending.contains_key(key) => return Ok(()),
            "memory" | "rootfs" | "ostype" => return Err(format!("unable to delete required option '{key}'")),
            "unprivileged" => return Err(format!("unable to delete read-only option: '{key}'")),
            _ if is_mount(key) || is_unused(key) => {
                container.check_protection(&format!("can't remove CT {} drive '{key}'", self.vmid))?;
            }
            _ => {}
        }
        container.pending_deletes.insert(key.into(), false);
        Ok(())
    }

    fn check_value(&self, cluster: &mut Cluster, container: &Vm, key: &str, value: &str) -> Result<(), String> {
        match key {
            "unprivileged" => Err(format!("unable to modify read-only option: '{key}'")),
            _ if is_mount(key) => {
                container.check_protection(&format!("can't update CT {} drive '{key}'", self.vmid))?;
                check_mount(cluster, &container.node, value)
            }
            _ if is_nic(key) => match property(value, "mtu").and_then(|mtu| mtu.parse::<u32>().ok()) {
                Some(mtu) if mtu > cluster.bridge_mtu => {
                    Err(format!("{key}: MTU size '{mtu}' is bigger than bridge MTU '{}'", cluster.bridge_mtu))
                }
                _ => Ok(()),
            },
            _ if is_numbered(key, "dev") => check_device(main_value(value, "path").unwrap_or_default()),
            _ => Ok(()),
        }
    }
}

/// A volume that does not exist is accepted. The next start fails on it.
fn check_mount(cluster: &mut Cluster, node: &str, mount: &str) -> Result<(), String> {
    let Some(storage) = storage_of(mount) else { return Ok(()) };
    if !cluster.storage(storage)?.holds("rootdir") {
        return Err(format!("storage '{storage}' does not allow content type 'rootdir' (Container)"));
    }
    let volume = volume_of(mount);
    if !cluster.disks().contains_key(&cluster.locate(node, volume)) {
        cluster.free(node, volume);
    }
    Ok(())
}

/// Every node has this machine's devices.
fn check_device(path: &str) -> Result<(), String> {
    let kind = std::fs::metadata(path).map_err(|_| format!("Device {path} does not exist"))?.file_type();
    if kind.is_char_device() || kind.is_block_device() { Ok(()) } else { Err(format!("{path} is not a device")) }
}

fn stored(cluster: &mut Cluster, vmid: u32, key: &str, value: &str) -> Result<String, String> {
    Ok(match key {
        "description" => as_comment(value),
        "nameserver" | "searchdomain" => items(value).collect::<Vec<_>>().join(" "),
        "tags" => crate::settings::rewrite(cluster, vmid, key, value)?,
        _ if value.contains('\n') => return Err(format!("detected invalid newline inside property '{key}'")),
        _ => value.trim().into(),
    })
}
