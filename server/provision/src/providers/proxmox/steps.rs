//! The steps of making, adopting and destroying a guest. Each looks first, so repeating one does no harm.

use std::collections::BTreeSet;

use fleetd_shared::units::{GIB, Size};
use reqwest::Method;

use super::config::number;
use super::drives::Drive;
use super::listing::{Listing, kind_of};
use super::observe::{Found, Located, name_key};
use super::tasks::Poll;
use super::writes::Writes;
use super::{Proxmox, vmid_of};
use crate::plan::{Inventory, Template};
use crate::providers::ProviderError::{Failed, IdTaken, Transient};
use crate::providers::{GuestId, Result, StepInput};
use crate::vm::{Bus, Family, GuestKind, Vm, VmSpec};

const IDS_TRIED: usize = 1000;

type Parameters = Vec<(&'static str, String)>;

/// Other errors have "already exists" too, as for a volume that an earlier VM of this id has left.
pub(super) fn is_id_taken(reason: &str, vmid: u32) -> bool {
    reason.contains("config file already exists") || reason.contains(&format!(" {vmid} already exists"))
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

    /// What a VM that is not a clone starts with. Proxmox's own default CPU cannot boot the Red Hat family, whose tenth
    /// release needs more than older nodes have.
    pub(super) async fn new_hardware(&self, node: &str, spec: &VmSpec) -> Result<Parameters> {
        let mut cpu = "x86-64-v2-AES";
        if spec.family == Family::Redhat {
            let status = self.client.get(&format!("nodes/{node}/status")).await?;
            if status["cpuinfo"]["flags"].as_str().is_some_and(|flags| flags.split(' ').any(|flag| flag == "avx2")) {
                cpu = "x86-64-v3";
            }
        }
        let settings =
            [("ostype", "l26"), ("scsihw", "virtio-scsi-single"), ("cpu", cpu), ("agent", "1"), ("serial0", "socket")];
        Ok(settings.map(|(key, value)| (key, value.into())).into())
    }

    /// For a system that is not a clone.
    pub(super) fn first_storage<'a>(&'a self, spec: &'a VmSpec) -> &'a str {
        spec.boot_disk.storage.as_ref().or(self.site.storage.as_ref()).map_or("", String::as_str)
    }

    pub(super) fn empty_boot_disk(&self, spec: &VmSpec) -> Drive {
        Drive::allocation(self.first_storage(spec), spec.disk.unwrap_or(Size(GIB)), spec.boot_disk.format)
    }

    /// Clones the template, or creates a VM with an empty disk, or a container.
    pub(super) async fn make(&self, vm: &mut Vm) -> Result<()> {
        let GuestId(vmid) = vm.guest_id.ok_or_else(|| Failed("the VM has no id yet".into()))?;
        let (kind, mut is_asked) = (vm.spec.kind(), false);
        loop {
            match self.settled(vm).await? {
                Found::Ours(located) => {
                    vm.uuid = located.config.uuid();
                    return Ok(());
                }
                Found::Nothing if is_asked => {
                    return Err(Transient(format!("{kind} {vmid} was made, but is not listed")));
                }
                Found::Nothing => {}
                Found::Foreign | Found::BeingCloned { .. } => return Err(IdTaken(GuestId(vmid))),
            }
            let (node, listing) = (vm.node.as_deref().unwrap_or_default(), self.listing().await?);
            let of_container;
            let (path, mut parameters) = match kind {
                GuestKind::Vm => self.recipe(vm, vmid, &listing).await?,
                GuestKind::Container => {
                    of_container = self.container_recipe(vm, vmid).await?;
                    (
                        format!("nodes/{node}/lxc"),
                        Vec::from_iter(of_container.iter().map(|(key, it)| (&**key, it.clone()))),
                    )
                }
            };
            let notes = self.fleet.described(vm.spec.description.as_deref().unwrap_or_default(), vm);
            parameters.extend([(name_key(kind), vm.spec.name.clone()), ("description", notes)]);
            if let Some(pool) = &vm.spec.pool {
                self.create_pool(pool).await?;
                parameters.push(("pool", pool.clone()));
            }
            let mut shared = listing.shared_storages();
            let (named, storages) = (self.first_storage(&vm.spec), listing.storages());
            shared.retain(|name| {
                (named.is_empty() || name == named) && storages[name].nodes.contains(node) && storages[name].holds(kind)
            });
            match self.allocating(node, kind, vmid, shared, self.client.run(Method::POST, &path, &parameters)).await {
                // Another clone to this id got there first. It may be our own, from before a crash.
                Err(Failed(reason)) if is_id_taken(&reason, vmid) => {}
                other => other?,
            }
            is_asked = true;
        }
    }

    pub(super) async fn find_template(&self, vm: &Vm, listing: &Listing) -> Result<(Inventory, Template)> {
        let (reference, node) =
            (vm.spec.template.as_deref().unwrap_or_default(), vm.node.as_deref().unwrap_or_default());
        let inventory = self.inventory(listing, &[reference].into()).await?;
        let template = inventory.template_for(&vm.spec, node).cloned();
        Ok((inventory, template.ok_or_else(|| Failed(format!("the template {reference} is gone")))?))
    }

    async fn recipe(&self, vm: &Vm, vmid: u32, listing: &Listing) -> Result<(String, Parameters)> {
        let (spec, node) = (&vm.spec, vm.node.as_deref().unwrap_or_default());
        if spec.template.is_none() {
            let slot = match spec.boot_disk.bus.unwrap_or(Bus::Scsi) {
                Bus::Scsi => "scsi0",
                Bus::Virtio => "virtio0",
                Bus::Sata => "sata0",
                Bus::Ide => "ide0",
            };
            let mut parameters = self.new_hardware(node, spec).await?;
            parameters.extend([
                ("vmid", vmid.to_string()),
                (slot, self.empty_boot_disk(spec).to_string()),
                ("boot", format!("order={slot}")),
                ("memory", "2048".into()),
            ]);
            return Ok((format!("nodes/{node}/qemu"), parameters));
        }
        let (inventory, template) = self.find_template(vm, listing).await?;
        let mut parameters = vec![("newid", vmid.to_string()), ("full", u8::from(!spec.linked).to_string())];
        let declared = spec.boot_disk.storage.as_ref().or(self.site.storage.as_ref());
        let storage = if node == template.node { declared } else { inventory.shared_storage_for(spec).flatten() };
        if !spec.linked {
            parameters.extend(storage.map(|storage| ("storage", storage.clone())));
            let format = spec.boot_disk.format.filter(|_| storage == declared);
            parameters.extend(format.map(|format| ("format", format.to_string())));
        }
        parameters.extend((node != template.node).then(|| ("target", node.into())));
        Ok((format!("nodes/{}/qemu/{}/clone", template.node, vmid_of(template.guest_id)), parameters))
    }

    pub(super) async fn mark(&self, vm: &mut Vm) -> Result<()> {
        let listing = self.listing().await?;
        let vmid = vmid_of(vm.guest_id);
        let kind = vm.spec.kind();
        let changed = || Failed(format!("{kind} {vmid} is no longer the one that the plan saw"));
        let node = listing
            .guests
            .get(&vmid)
            .filter(|guest| kind_of(guest) == kind)
            .and_then(|guest| guest["node"].as_str())
            .ok_or_else(changed)?;
        let located = self.read_guest(node, vmid, kind, None).await?;
        match located.config.get("description").unwrap_or_default() {
            notes if located.config.uuid() != vm.uuid || self.fleet.is_rival_of(notes) => Err(changed()),
            notes if notes.contains(&self.fleet.mark(vm)) => Ok(()),
            notes => self.write(&located, Writes::of("description", self.fleet.described(notes, vm))).await,
        }
    }

    pub(super) async fn guard(&self, vm: &Vm) -> Result<()> {
        match self.settled(vm).await? {
            Found::Ours(located) if located.in_force.is_protected() => Err(Failed(format!(
                "the {} is protected in Proxmox; switch its protection off to destroy it",
                located.kind
            ))),
            _ => Ok(()),
        }
    }

    pub(super) async fn register(&self, vm: &mut Vm, StepInput { wanted, dropped, .. }: &StepInput) -> Result<()> {
        match &wanted.ha {
            Some(ha) => self.set_ha(vm, ha).await?,
            None if dropped.ha => self.drop_ha(vm).await?,
            None => {}
        }
        if !wanted.backups.is_empty() || !dropped.backups.is_empty() {
            self.ours(vm).await?;
            self.join_backups(vm, &wanted.backups).await?;
            self.leave_backups(vm, &dropped.backups).await?;
        }
        Ok(())
    }

    pub(super) async fn deregister(&self, vm: &Vm) -> Result<()> {
        if vm.spec.ha.is_some() {
            self.remove_ha(vm).await?;
        }
        self.leave_backups(vm, &vm.spec.backups.keys().cloned().collect()).await
    }

    pub(super) async fn remove(&self, vm: &Vm, force: bool) -> Result<()> {
        if !vm.noted.old_system.is_empty() {
            self.remove_template_copy(vm).await?;
        }
        self.destroy(vm, force).await
    }

    /// Someone else's VM that has taken over the id is left alone. `purge` takes the id out of everyone's jobs, which would
    /// otherwise fail, or take the next VM that gets it.
    pub(super) async fn destroy(&self, vm: &Vm, force: bool) -> Result<()> {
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
        let (making, tool) = match vm.spec.kind() {
            GuestKind::Vm => (format!("clone to VM {vmid}"), "qm"),
            GuestKind::Container => (format!("creation of container {vmid}"), "pct"),
        };
        let mut poll = Poll::new(format!("the {making}"));
        let mut had_task = true;
        loop {
            let node = match self.find(vm, &self.listing().await?).await? {
                Found::BeingCloned { node } => node,
                found => return Ok(found),
            };
            // A clone that was killed leaves its lock for ever, and no token may clear that.
            if !had_task {
                return Err(Failed(format!(
                    "a {making} was cut short; on {node}, run `{tool} unlock {vmid} && {tool} destroy {vmid}`"
                )));
            }
            had_task =
                self.client.is_busy_with(&node, &["qmclone", "qmcreate", "vzcreate", "vzclone", "vzrestore"]).await?;
            poll.pause().await?;
        }
    }

    pub(super) async fn ours(&self, vm: &mut Vm) -> Result<Located> {
        let Found::Ours(located) = self.settled(vm).await? else {
            return Err(Failed(format!(
                "{} {} is gone, or is not the one that fleetd made",
                vm.spec.kind(),
                vmid_of(vm.guest_id)
            )));
        };
        vm.node = Some(located.node.clone());
        Ok(located)
    }
}
