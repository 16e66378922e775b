//! Writes to a VM's configuration. Deletions are staged as pending, then new values, and only then is anything applied.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::cluster::sha1;
use crate::http::{Refusal, Request};
use crate::permissions::Subject;
use crate::properties::{
    Values, is_among, is_cdrom, is_cloud_init, is_drive, is_nic, is_unused, items, join, main_value, memory_mib,
    options, property, volume_of,
};
use crate::routes::Target;
use crate::vm::boot_value;
use crate::{Cluster, Kind, Shared, Vm, devices, drives, pending, privileges, replication};

const NIC_OPTIONS: &str = "bridge firewall link_down macaddr model mtu queues rate tag trunks";

struct Update {
    vmid: u32,
    values: Values,
    deleted: Vec<String>,
    reverted: Vec<String>,
    digest: Option<String>,
    erases: bool,
}

/// What is refused before any task starts.
pub(crate) fn check(cluster: &Cluster, subject: Subject<'_>, values: &Values) -> Result<(), Refusal> {
    for (key, value) in values {
        privileges::check_key(cluster, subject, key)?;
        if is_drive(key) {
            drives::check(cluster, subject.vmid, key, value)?;
        }
        if is_nic(key) {
            cluster.require_bridge(value)?;
        }
    }
    Ok(())
}

/// Pending values count as the VM's own.
pub(crate) fn check_balloon(vm: &Vm, values: &Values) -> Result<(), String> {
    let latest = |key| values.get(key).or(vm.pending.get(key)).or(vm.config.get(key));
    let balloon = latest("balloon").and_then(|balloon| balloon.parse().ok()).unwrap_or(0);
    if (values.contains_key("balloon") || values.contains_key("memory")) && memory_mib(latest("memory")) < balloon {
        return Err("balloon value too large (must be smaller than assigned memory)".into());
    }
    Ok(())
}

/// `PUT` finishes within the request, and `POST` in a task.
pub(crate) fn update(target: &Target<'_>) -> Result<Value, Refusal> {
    let update = Update::read(target.vmid, target.request)?;
    update.check_access(&target.shared.cluster())?;
    update.check_state(&target.require(&[])?)?;

    let (vmid, node) = (target.vmid, target.node.to_owned());
    let write = move |shared: &Shared| {
        update.check_state(shared.cluster().guest_on(Kind::Vm, &node, vmid)?)?;
        shared.queue_for_storages(&node, vmid, allocations(&update.values))?;
        shared.cluster().keeping_volumes(|cluster| {
            let outcome = update.carry_out(cluster);
            cluster.vm(vmid)?.drop_attached_unused();
            outcome
        })
    };
    if target.request.method == "POST" {
        return Ok(target.locked_task("qmconfig", move |shared| write(shared).map_err(Refusal::into_text)));
    }
    target.shared.with_file_lock(vmid, || write(target.shared)).map(|()| Value::Null)
}

pub(crate) fn allocations(values: &Values) -> BTreeSet<&str> {
    values.iter().filter_map(|(key, value)| drives::allocates_on(key, value)).collect()
}

impl Update {
    fn read(vmid: u32, request: &Request) -> Result<Self, Refusal> {
        let mut values = request.parameters.clone();
        let [digest, delete, revert, ..] =
            ["digest", "delete", "revert", "force", "background_delay", "import-working-storage"]
                .map(|name| values.remove(name));
        let [deleted, reverted] =
            [delete, revert].map(|keys| items(&keys.unwrap_or_default()).map(String::from).collect::<Vec<_>>());
        if values.is_empty() && deleted.is_empty() && reverted.is_empty() {
            return Err(Refusal::new(500, "no options specified"));
        }
        for (verb, keys) in [("revert", &reverted), ("delete", &deleted)] {
            if let Some(key) = keys.iter().find(|key| values.contains_key(*key)) {
                let why = format!("you can't use '-{key}' and -{verb} {key}' at the same time");
                return Err(Refusal::parameter("delete", why));
            }
        }
        if let Some(key) = deleted.iter().find(|key| reverted.contains(key)) {
            let why = format!("you can't use '-delete {key}' and -revert {key}' at the same time");
            return Err(Refusal::parameter("revert", why));
        }
        Ok(Self { vmid, values, deleted, reverted, digest, erases: request.is("force") })
    }

    fn check_access(&self, cluster: &Cluster) -> Result<(), Refusal> {
        let subject = Subject::existing(self.vmid);
        replication::check_new_drives(cluster, self.vmid, &self.values)?;
        self.deleted.iter().try_for_each(|key| privileges::check_key(cluster, subject, key))?;
        check(cluster, subject, &self.values)
    }

    fn check_state(&self, vm: &Vm) -> Result<(), String> {
        vm.check_digest(self.digest.as_deref())?;
        vm.check_lock()?;
        check_balloon(vm, &self.values)
    }

    /// Keys are staged one at a time, so a failure leaves the earlier ones pending.
    fn carry_out(&self, cluster: &mut Cluster) -> Result<(), Refusal> {
        let vm = cluster.vm(self.vmid)?;
        let (mut values, mut deleted) = (self.values.clone(), self.deleted.clone());
        for key in &self.reverted {
            match vm.config.get(key) {
                Some(current) => values.extend([(key.clone(), current.clone())]),
                None => deleted.push(key.clone()),
            }
        }
        let touched = values.keys().chain(&deleted).cloned().collect();
        let mut staging = Staging { vmid: self.vmid, boot_order: vm.boot_order(), touched };
        deleted.iter().try_for_each(|key| staging.delete(cluster, key, self.erases))?;
        // Proxmox takes these in no fixed order. Here `boot` is first, so a CD-ROM in the same request overwrites it.
        for (key, value) in &values {
            if key == "boot" {
                check_boot_order(cluster.vm(self.vmid)?, value, &values, &deleted)?;
            }
            staging.set(cluster, key, value)?;
        }
        pending::apply(cluster, self.vmid, &staging.touched)
    }
}

fn check_boot_order(vm: &Vm, boot: &str, values: &Values, deleted: &[String]) -> Result<(), String> {
    let exists = |device: &&str| {
        [&vm.config, &vm.pending, values].iter().any(|keys| keys.contains_key(*device))
            && !deleted.iter().any(|key| key == device)
    };
    match items(property(boot, "order").unwrap_or_default()).find(|device| !exists(device)) {
        Some(device) => Err(format!("invalid bootorder: device '{device}' does not exist'")),
        None => Ok(()),
    }
}

struct Staging {
    vmid: u32,
    /// As it was before the request, with what the request has since removed and appended.
    boot_order: Vec<String>,
    touched: BTreeSet<String>,
}

impl Staging {
    /// Deleting a key that is not set is no error.
    fn delete(&mut self, cluster: &mut Cluster, key: &str, erases: bool) -> Result<(), Refusal> {
        let vmid = self.vmid;
        let vm = cluster.vm(vmid)?;
        let Some(value) = vm.config.get(key).or(vm.pending.get(key)).cloned() else { return Ok(()) };
        if is_unused(key) {
            vm.check_protection(&format!("can't remove unused disk '{}'", volume_of(&value)))?;
            Subject::existing(vmid).require(cluster, "VM.Config.Disk")?;
            drives::erase(cluster, vmid, key, &value)?;
            cluster.vm(vmid)?.config.remove(key);
            return Ok(());
        }
        if is_drive(key) {
            vm.check_protection(&format!("can't remove drive '{key}'"))?;
        }
        check_value(cluster, vmid, key, &value)?;
        if key == "tags" {
            privileges::check_tags(cluster, vmid, &value, "")?;
            cluster.vm(vmid)?.config.remove(key);
        }
        if cluster.vm(vmid)?.pending.remove(key).is_some() && is_drive(key) {
            drives::detach(cluster, vmid, &value)?;
        }
        let vm = cluster.vm(vmid)?;
        vm.pending_deletes.insert(key.into(), erases);
        if self.boot_order.iter().any(|device| device == key) {
            self.boot_order.retain(|device| device != key);
            self.stage_boot_order(vm);
        }
        Ok(())
    }

    fn set(&mut self, cluster: &mut Cluster, key: &str, value: &str) -> Result<(), Refusal> {
        let vmid = self.vmid;
        let vm = cluster.vm(vmid)?;
        let (current, waiting) = (vm.config.get(key).cloned(), vm.pending.get(key).cloned());
        if waiting.as_deref() == Some(value) {
            return Ok(());
        }
        current.as_deref().into_iter().chain([value]).try_for_each(|value| check_value(cluster, vmid, key, value))?;
        if key == "tags" {
            privileges::check_tags(cluster, vmid, current.as_deref().unwrap_or_default(), value)?;
        }
        if let Some(current) = current.filter(|_| key == "tpmstate0") {
            check_tpm_version(&current, value)?;
        }
        if let Some(waiting) = waiting.filter(|_| is_drive(key)) {
            drives::detach(cluster, vmid, &waiting)?;
        }
        let stored = rewrite(cluster, vmid, key, value)?;
        let vm = cluster.vm(vmid)?;
        vm.pending.insert(key.into(), stored);
        vm.pending_deletes.remove(key);
        // Any write of a CD-ROM does this, even one that only ejects its medium.
        let is_tray = is_drive(key) && is_cdrom(value) && !is_cloud_init(value);
        if is_tray && !self.boot_order.is_empty() && !self.boot_order.iter().any(|device| device == key) {
            self.boot_order.push(key.into());
            self.stage_boot_order(vm);
        }
        Ok(())
    }

    fn stage_boot_order(&mut self, vm: &mut Vm) {
        vm.pending.insert("boot".into(), boot_value(&self.boot_order));
        self.touched.insert("boot".into());
    }
}

/// The privileges that depend on the value. They are checked only once the work has begun.
fn check_value(cluster: &Cluster, vmid: u32, key: &str, value: &str) -> Result<(), Refusal> {
    match key {
        _ if is_drive(key) => privileges::check_drive(cluster, vmid, value),
        _ if is_nic(key) => cluster.require_bridge(value),
        _ => devices::check(cluster, Subject::existing(vmid), key, value),
    }
}

fn check_tpm_version(old: &str, new: &str) -> Result<(), String> {
    let [before, after] = [old, new].map(|drive| property(drive, "version").unwrap_or("v1.2"));
    if volume_of(old) == volume_of(new) && before != after {
        return Err("cannot change TPM state version after creation".into());
    }
    Ok(())
}

/// The value as Proxmox stores it. For a drive, this allocates what it asks for.
pub(crate) fn rewrite(cluster: &mut Cluster, vmid: u32, key: &str, value: &str) -> Result<String, String> {
    Ok(match key {
        "tags" => {
            let tags: BTreeSet<String> = items(value).map(str::to_lowercase).collect();
            if tags.is_empty() { " ".into() } else { Vec::from_iter(tags).join(";") }
        }
        "cipassword" if !value.starts_with('$') => {
            let salt = cluster.next_serial();
            format!("$5${salt}${}", sha1(&format!("{salt}{value}")))
        }
        _ if is_nic(key) => rewrite_nic(cluster, value),
        _ if is_drive(key) => drives::realize(cluster, vmid, key, value)?,
        _ => value.trim_end().into(),
    })
}

/// A NIC that is written without its MAC gets a new one.
fn rewrite_nic(cluster: &mut Cluster, nic: &str) -> String {
    let mut options = options(nic);
    let keyed_model = options.keys().find(|key| !is_among(NIC_OPTIONS, key)).cloned();
    let model = keyed_model.as_deref().or(main_value(nic, "model")).unwrap_or_default();
    let mac = options.remove(model).or(options.remove("macaddr")).unwrap_or_else(|| cluster.new_mac());
    options.remove("model");
    join(&format!("{model}={mac}"), &options)
}
