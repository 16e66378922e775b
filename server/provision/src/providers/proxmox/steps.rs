//! The steps of making, changing and destroying a VM. Each looks first, so repeating one does no harm.

use std::collections::BTreeSet;

use fleetd_shared::units::{GIB, Size};
use reqwest::Method;

use super::config::number;
use super::observe::{Found, Located};
use super::tasks::Poll;
use super::{Proxmox, vmid_of};
use crate::providers::ProviderError::{Failed, IdTaken, Transient};
use crate::providers::{GuestId, Result};
use crate::vm::Vm;

const IDS_TRIED: usize = 1000;
/// What a VM that is not a clone starts with. Proxmox's own default CPU cannot boot the Red Hat family.
pub(super) const NEW_HARDWARE: [(&str, &str); 5] = [
    ("ostype", "l26"),
    ("scsihw", "virtio-scsi-single"),
    ("cpu", "x86-64-v2-AES"),
    ("agent", "1"),
    ("serial0", "socket"),
];

/// Like `local-lvm:8`. Proxmox allocates whole GiB, and a resize then makes up the rest.
pub(super) fn allocation(storage: &str, size: Size) -> String {
    format!("{storage}:{}", (size.0 / GIB).max(1))
}

impl Proxmox {
    /// Proxmox reserves nothing, so the clone may still find the id taken.
    pub(super) async fn reserve(&self, vm: &mut Vm, reserved: &BTreeSet<GuestId>) -> Result<()> {
        if vm.guest_id.is_some() || vm.spec.guest_id.is_some() {
            vm.guest_id = vm.guest_id.or(vm.spec.guest_id);
            return Ok(());
        }
        let lowest = number(&self.client.get("cluster/nextid").await?).unwrap_or(100);
        vm.guest_id = Some(GuestId(self.free_id(lowest, reserved).await?));
        Ok(())
    }

    pub(super) async fn free_id(&self, lowest: u32, reserved: &BTreeSet<GuestId>) -> Result<u32> {
        let listing = self.listing().await?;
        for vmid in (lowest..u32::MAX)
            .filter(|vmid| !reserved.contains(&GuestId(*vmid)) && !listing.guests.contains_key(vmid))
            .take(IDS_TRIED)
        {
            if self.is_free(vmid).await? {
                return Ok(vmid);
            }
        }
        Err(Failed(format!("no free vmid was found above {lowest}; set `vmid`")))
    }

    /// Clones the template, or creates an empty VM for an installer.
    pub(super) async fn make(&self, vm: &mut Vm) -> Result<()> {
        let GuestId(vmid) = vm.guest_id.ok_or_else(|| Failed("the VM has no id yet".into()))?;
        let mut is_asked = false;
        loop {
            match self.settled(vm).await? {
                Found::Ours(located) => {
                    vm.uuid = located.config.uuid();
                    return Ok(());
                }
                Found::Nothing if is_asked => return Err(Transient(format!("VM {vmid} was made, but is not listed"))),
                Found::Nothing => {}
                Found::Foreign | Found::BeingCloned { .. } => return Err(IdTaken(GuestId(vmid))),
            }
            let (path, mut parameters) = self.recipe(vm, vmid).await?;
            parameters.extend([("name", vm.spec.name.clone()), ("description", self.fleet.described("", vm))]);
            parameters.extend(vm.spec.pool.clone().map(|pool| ("pool", pool)));
            match self.client.run(Method::POST, &path, &parameters).await {
                // Another clone to this id got there first. It may be our own, from before a crash.
                Err(Failed(reason)) if reason.contains("already exists") => {}
                other => other?,
            }
            is_asked = true;
        }
    }

    async fn recipe(&self, vm: &Vm, vmid: u32) -> Result<(String, Vec<(&'static str, String)>)> {
        let (spec, node) = (&vm.spec, vm.node.as_deref().unwrap_or_default());
        let Some(reference) = &spec.template else {
            let disk = allocation(self.site.storage.as_deref().unwrap_or_default(), spec.disk.unwrap_or(Size(GIB)));
            let installer =
                spec.installer.as_ref().map(|iso| ("ide2", format!("{},media=cdrom", self.image_volume(iso, "iso"))));
            // The firmware passes over the disk for as long as that is empty.
            let own = [
                ("vmid", vmid.to_string()),
                ("scsi0", disk),
                ("boot", "order=scsi0;ide2".into()),
                ("memory", "2048".into()),
            ];
            return Ok((
                format!("nodes/{node}/qemu"),
                NEW_HARDWARE.map(|(key, value)| (key, value.into())).into_iter().chain(own).chain(installer).collect(),
            ));
        };
        let inventory = self.inventory(&self.listing().await?, &[reference.as_str()].into()).await?;
        let template =
            inventory.template(reference, node).ok_or_else(|| Failed(format!("the template {reference} is gone")))?;
        let mut parameters = vec![("newid", vmid.to_string()), ("full", u8::from(!spec.linked).to_string())];
        parameters.extend(self.site.storage.clone().filter(|_| !spec.linked).map(|storage| ("storage", storage)));
        parameters.extend((node != template.node).then(|| ("target", node.into())));
        Ok((format!("nodes/{}/qemu/{}/clone", template.node, vmid_of(template.guest_id)), parameters))
    }

    pub(super) async fn mark(&self, vm: &mut Vm) -> Result<()> {
        let listing = self.listing().await?;
        let vmid = vmid_of(vm.guest_id);
        let changed = || Failed(format!("VM {vmid} is no longer the one that the plan saw"));
        let node = listing.guests.get(&vmid).and_then(|guest| guest["node"].as_str()).ok_or_else(changed)?;
        let located = self.read(node, vmid, None).await?;
        match located.config.get("description").unwrap_or_default() {
            notes if located.config.uuid() != vm.uuid || self.fleet.is_rival_of(notes) => Err(changed()),
            notes if notes.contains(&self.fleet.mark(vm)) => Ok(()),
            notes => self.write(&located, vec![("description".into(), self.fleet.described(notes, vm))]).await,
        }
    }

    pub(super) async fn guard(&self, vm: &Vm) -> Result<()> {
        match self.settled(vm).await? {
            Found::Ours(located) if located.config.settings().protected => {
                Err(Failed("the VM is protected in Proxmox; switch its protection off to destroy it".into()))
            }
            _ => Ok(()),
        }
    }

    /// Someone else's VM that has taken over the id is left alone.
    pub(super) async fn remove(&self, vm: &mut Vm, force: bool) -> Result<()> {
        self.stop(vm, force).await?;
        let Found::Ours(located) = self.settled(vm).await? else { return Ok(()) };
        match self.client.run(Method::DELETE, &located.path, &[("purge", "1".into())]).await {
            // A removal from before a crash has got there first.
            Err(Failed(reason)) if reason.contains("onfiguration file") => Err(Transient(reason)),
            other => other,
        }
    }

    /// What has the VM's id, once any clone to it has ended.
    pub(super) async fn settled(&self, vm: &Vm) -> Result<Found> {
        let vmid = vmid_of(vm.guest_id);
        let mut poll = Poll::new(format!("the clone to VM {vmid}"));
        let mut had_task = true;
        loop {
            let node = match self.find(vm, &self.listing().await?).await? {
                Found::BeingCloned { node } => node,
                found => return Ok(found),
            };
            // A clone that was killed leaves its lock for ever, and no token may clear that.
            if !had_task {
                return Err(Failed(format!(
                    "a clone to VM {vmid} was cut short; on {node}, run `qm unlock {vmid} && qm destroy {vmid}`"
                )));
            }
            had_task = self.client.is_busy_with(&node, &["qmclone", "qmcreate"]).await?;
            poll.pause().await?;
        }
    }

    pub(super) async fn ours(&self, vm: &mut Vm) -> Result<Located> {
        let Found::Ours(located) = self.settled(vm).await? else {
            return Err(Failed(format!("VM {} is gone, or is not the one that fleetd made", vmid_of(vm.guest_id))));
        };
        vm.node = Some(located.node.clone());
        Ok(located)
    }

    /// The digest makes Proxmox refuse the write if the VM has changed since it was checked to be ours.
    pub(super) async fn write(&self, located: &Located, settings: Vec<(String, String)>) -> Result<()> {
        if settings.is_empty() {
            return Ok(());
        }
        let digest = located.config.get("digest").map(|digest| ("digest", digest.into()));
        let parameters: Vec<(&str, String)> =
            settings.iter().map(|(key, value)| (key.as_str(), value.clone())).chain(digest).collect();
        self.client.run(Method::POST, &format!("{}/config", located.path), &parameters).await
    }
}
