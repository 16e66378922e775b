//! Cloning, power and destruction.

use std::sync::Arc;
use std::time::Instant;

use serde_json::Value;

use crate::http::{Refusal, Request};
use crate::settings::{is_drive, is_nic, storage_of};
use crate::{Cluster, Effect, Shared, Vm, cloud_init};

/// A request about one VM.
pub(crate) struct Target<'a> {
    pub shared: &'a Arc<Shared>,
    pub request: &'a Request,
    pub node: &'a str,
    pub vmid: u32,
}

impl Target<'_> {
    /// Permissions are checked before existence.
    pub fn require(&self, privileges: &[&str]) -> Result<Vm, Refusal> {
        let mut cluster = self.shared.cluster();
        privileges.iter().try_for_each(|privilege| cluster.require(&format!("/vms/{}", self.vmid), privilege))?;
        Ok(cluster.vm_on(self.node, self.vmid)?.clone())
    }

    pub fn clone_vm(&self) -> Result<Value, Refusal> {
        let source = self.require(&["VM.Clone", "VM.Allocate", "Datastore.AllocateSpace", "SDN.Use"])?;
        let request = self.request;
        let newid: u32 = request
            .get("newid")
            .and_then(|id| id.parse().ok())
            .ok_or_else(|| Refusal::parameter("newid", "property is missing"))?;
        let node = request.get("target").unwrap_or(self.node).to_owned();
        let mut cluster = self.shared.cluster();
        check_placement(&cluster, &source, request, &node)?;
        if cluster.vms.contains_key(&newid) {
            return Err(format!("unable to create VM {newid}: config file already exists").into());
        }
        if matches!(request.effect, Some(Effect::StealId)) {
            cluster.vms.insert(newid, Vm::new(self.node, &[("name", "stranger")]));
        }
        let mut clone =
            Vm { node, created: Some(Instant::now()), ..copy(&mut cluster, &source, newid, request.get("storage")) };
        for key in ["name", "description"] {
            clone.config.extend(
                request
                    .get(key)
                    .map(str::trim_end)
                    .filter(|value| !value.is_empty())
                    .map(|value| (key.into(), value.into())),
            );
        }
        drop(cluster);

        let placeholder = Vm {
            created: clone.created,
            ..Vm::new(self.node, &[("lock", "clone"), ("description", " qmclone temporary file")])
        };
        let is_killed = matches!(request.effect, Some(Effect::KillClone));
        Ok(self.task("qmclone", move |shared| {
            // Two clones to one id can both be answered with a task.
            match shared.cluster().vms.entry(newid) {
                std::collections::btree_map::Entry::Vacant(slot) => slot.insert(placeholder),
                _ => return Err(format!("unable to create VM {newid}: config file already exists")),
            };
            shared.take_time("qmclone");
            if is_killed {
                return Err("unexpected status".into());
            }
            shared.cluster().vms.insert(newid, clone);
            Ok(())
        }))
    }

    pub fn power(&self, action: &str) -> Result<Value, Refusal> {
        self.require(&["VM.PowerMgmt"])?;
        let vmid = self.vmid;
        Ok(match action {
            "start" => self.locked_task("qmstart", move |shared| power_on(shared, vmid)),
            "stop" => self.locked_task("qmstop", move |shared| power_off(shared, vmid, false)),
            "shutdown" => self.locked_task("qmshutdown", move |shared| power_off(shared, vmid, true)),
            _ => self.locked_task("qmreboot", move |shared| {
                power_off(shared, vmid, true).and_then(|()| power_on(shared, vmid))
            }),
        })
    }

    /// Snippets stay where they are.
    pub fn destroy(&self) -> Result<Value, Refusal> {
        let (vm, vmid) = (self.require(&["VM.Allocate"])?, self.vmid);
        if vm.is("protection") {
            return Err(format!("can't remove VM {vmid} - protection mode enabled").into());
        }
        if vm.running {
            return Err(format!("VM {vmid} is running - destroy failed").into());
        }
        vm.check_lock()?;
        Ok(self.locked_task("qmdestroy", move |shared| {
            shared.guests.destroy(vmid);
            shared
                .cluster()
                .vms
                .remove(&vmid)
                .map(drop)
                .ok_or_else(|| format!("unable to find configuration file for VM {vmid}"))
        }))
    }
}

fn check_placement(cluster: &Cluster, source: &Vm, request: &Request, node: &str) -> Result<(), String> {
    source.check_lock()?;
    let storage = request.get("storage");
    if storage.is_some() && source.is("template") && request.get("full") != Some("1") {
        return Err("parameter 'storage' not allowed for linked clones".into());
    }
    let drives = source.config.iter().filter(|(key, _)| is_drive(key)).filter_map(|(_, drive)| storage_of(drive));
    for id in drives.chain(storage) {
        let storage = cluster.storages.get(id).ok_or_else(|| format!("storage '{id}' does not exist"))?;
        if node != source.node && !storage.shared {
            return Err(format!("can't clone VM to node '{node}' (VM uses local storage)"));
        }
    }
    Ok(())
}

/// Everything is inherited, but for the MACs, the uuid, the volumes and `template`.
fn copy(cluster: &mut Cluster, source: &Vm, vmid: u32, storage: Option<&str>) -> Vm {
    let mut clone =
        Vm::new(&source.node, &[("smbios1", &format!("uuid=00000000-0000-4000-8000-{:012}", cluster.next_serial()))]);
    for (key, value) in source.config.iter().filter(|(key, _)| *key != "template" && *key != "smbios1") {
        let (first, options) = value.split_at(value.find(',').unwrap_or(value.len()));
        let volume =
            if first.ends_with("cloudinit") { "cloudinit".into() } else { format!("disk-{}", cluster.next_serial()) };
        let value = match storage_of(value) {
            _ if is_nic(key) => format!("{}={}{options}", first.split('=').next().unwrap_or(first), cluster.new_mac()),
            Some(own) if is_drive(key) && !first.contains("iso/") => {
                format!("{}:vm-{vmid}-{volume}{options}", storage.unwrap_or(own))
            }
            _ => value.clone(),
        };
        clone.config.insert(key.clone(), value);
    }
    clone
}

pub(crate) fn power_on(shared: &Shared, vmid: u32) -> Result<(), String> {
    let mut cluster = shared.cluster();
    let vm = cluster.vms.get_mut(&vmid).ok_or_else(|| format!("unable to find configuration file for VM {vmid}"))?;
    vm.check_lock()?;
    if vm.running {
        return Err(format!("VM {vmid} already running"));
    }
    let pending = std::mem::take(&mut vm.pending);
    vm.config.extend(pending);
    let boot = cloud_init::boot(&cluster, vmid)?;
    drop(cluster);
    shared.guests.start(&boot).map_err(|error| format!("start failed: {error}"))?;
    shared.cluster().vms.entry(vmid).and_modify(|vm| vm.running = true);
    Ok(())
}

/// Stopping a stopped VM is no error.
pub(crate) fn power_off(shared: &Shared, vmid: u32, gracefully: bool) -> Result<(), String> {
    shared.cluster().vms.get(&vmid).map_or(Ok(()), Vm::check_lock)?;
    shared.guests.stop(vmid, gracefully);
    shared.cluster().vms.entry(vmid).and_modify(|vm| vm.running = false);
    Ok(())
}
