//! What operators ask of VMs directly, and not through the files. Each is recorded, and the driver carries it out.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use fleetd_provision::plan::{Inventory, Observed, Settings};
use fleetd_provision::providers::{Capabilities, Provider};
use fleetd_provision::vm::{Operation, Power, Step};
use fleetd_shared::limits;
use fleetd_shared::names::NodeId;
use fleetd_shared::text::json_name;

use super::Machines;
use crate::api::{Action, Caller, DestroyRequest, VmInfo, VmOrder};
use crate::error::{Error, Result};
use crate::names;
use crate::vms::{OwnMachine, Progress, VmRecord};

impl Machines {
    /// Lists the VMs that a target means. With the instances from such a list, starts destroying those.
    pub async fn destroy(&self, request: DestroyRequest, caller: &Caller) -> Result<Vec<VmInfo>> {
        let records = self.vms_to_destroy(&request, caller)?;
        let sites = records.iter().map(|record| record.vm.spec.site.clone()).collect();
        let _sites = self.registry.vms.lock_sites(sites, &caller.name).await?;
        for record in records.iter().filter(|_| request.instances.is_some()) {
            self.start_operation(&record.vm.id, Progress::new(Operation::Destroy, &caller.name)).await?;
            self.audit.record(caller, Action::Destroy, &record.vm.id, format!("on {}", record.vm.spec.site)).await;
        }
        Ok(records.iter().map(|record| record.info()).collect())
    }

    fn vms_to_destroy(&self, request: &DestroyRequest, caller: &Caller) -> Result<Vec<Arc<VmRecord>>> {
        let target = self.registry.parse_target(&request.target, None)?;
        if !target.grains().is_empty() {
            let cause = "`destroy` does not select by grain or pillar, or by service, which a machine can lie about";
            return Err(Error::invalid(cause, "use a name, a glob or T@tag"));
        }
        let vms = &self.registry.vms;
        let ids = self.registry.only_in_scope(caller.scope(), vms.all().into_iter().map(|(id, _)| id));
        let matched = self.registry.select(ids, &target, None);
        let mut records: Vec<Arc<VmRecord>> = matched.iter().filter_map(|id| vms.get(id)).collect();
        records.retain(|record| request.site.as_ref().is_none_or(|site| *site == record.vm.spec.site));
        records.retain(|record| {
            request.instances.as_ref().is_none_or(|confirmed| confirmed.contains(&record.vm.instance))
        });
        if records.is_empty() {
            let cause = format!("no VM that this server created matches `{}`", request.target);
            return Err(Error::invalid(cause, "see `fleetd status`"));
        }
        let own = OwnMachine::read();
        for record in &records {
            if let Some(objection) =
                own.objection(&record.vm, Some(&self.registry.revisions.of_or_empty(&record.vm.id)))
            {
                return Err(Error::Invalid(objection));
            }
        }
        Ok(records)
    }

    async fn start_operation(&self, id: &NodeId, progress: Progress) -> Result<()> {
        let start = |record: &mut VmRecord| {
            record.progress = Some(Progress { is_one_off: true, ..progress.clone() });
            record.retrying = None;
        };
        self.registry.vms.edit(id, start).await?;
        self.interrupt_if_forced(id).await
    }

    pub async fn order(&self, id: &NodeId, order: VmOrder, caller: &Caller) -> Result<VmInfo> {
        self.registry.require_in_scope(caller.scope(), id)?;
        // Either could give a machine what the fleet's top files match by its name.
        if matches!(order, VmOrder::Rename(_) | VmOrder::Forget) {
            caller.require_no_scope("renaming or forgetting a VM")?;
        }
        let vms = &self.registry.vms;
        let _site = vms.lock_sites([vms.find(id)?.vm.spec.site.clone()].into(), &caller.name).await?;
        let record = vms.find(id)?;
        refuse_if_occupied(&record, &order)?;
        let force = matches!(order, VmOrder::ForceStop | VmOrder::ForceReboot);
        let switch = |power| Progress { power: Some(power), force, ..Progress::new(Operation::Switch, &caller.name) };
        let mut detail = json_name(&order).replace('_', " ");
        match &order {
            VmOrder::Start => self.start_operation(id, switch(Power::Running)).await?,
            VmOrder::Stop | VmOrder::ForceStop => self.start_operation(id, switch(Power::Stopped)).await?,
            VmOrder::Reboot | VmOrder::ForceReboot => {
                self.start_operation(id, Progress { force, ..Progress::restart(&caller.name) }).await?
            }
            VmOrder::Continue => self.pass_over_guest_problems(&record).await?,
            VmOrder::Migrate(node) => {
                self.start_operation(id, self.to_migrate(&record, node, &caller.name).await?).await?;
                detail = format!("migrate to {node}");
            }
            VmOrder::Snapshot { name, description } => {
                self.start_operation(id, self.to_take(&record, name, description, &caller.name).await?).await?;
                detail = format!("take the snapshot {name}");
            }
            VmOrder::DeleteSnapshot(name) => {
                self.start_operation(id, self.to_delete(&record, name, &caller.name).await?).await?;
                detail = format!("delete the snapshot {name}");
            }
            VmOrder::Restore(name) => {
                self.refuse_if_protected(&record)?;
                self.start_operation(id, self.to_restore(&record, name, &caller.name).await?).await?;
                detail = format!("restore the snapshot {name}");
            }
            VmOrder::Forget => vms.remove(id).await?,
            VmOrder::Rename(name) => detail = format!("rename to {}", self.rename(&record, name).await?),
        }
        self.audit.record(caller, Action::Vm, id, detail).await;
        Ok(record.info())
    }

    pub(super) fn site_of(&self, record: &VmRecord) -> Result<(Capabilities, Arc<dyn Provider>)> {
        let site = &record.vm.spec.site;
        let (revision, provider) =
            self.registry.vms.sites.current(site).map_err(|cause| Error::Conflict(cause.into()))?;
        Ok((revision.fleet.sites[site].capabilities(), provider))
    }

    /// The VM as its site has it now, and the rest of that site.
    pub(super) async fn observe(&self, record: &VmRecord) -> Result<(Settings, Inventory)> {
        let (vm, (_, provider)) = (&record.vm, self.site_of(record)?);
        let mut survey =
            provider.survey(&[vm], &[&vm.spec]).await.map_err(|error| Error::Unavailable(error.to_string().into()))?;
        match survey.vms.remove(&vm.id) {
            Some(Observed::Present(settings)) => Ok((*settings, survey.inventory.unwrap_or_default())),
            Some(Observed::Unknown(reason)) => Err(Error::Unavailable(reason.into())),
            _ => Err(Error::conflict(format!("{} is gone from its site", vm.id), "see `fleetd plan`")),
        }
    }

    async fn to_migrate(&self, record: &VmRecord, node: &str, author: &str) -> Result<Progress> {
        let (vm, (capabilities, _)) = (&record.vm, self.site_of(record)?);
        if !capabilities.migrates {
            return Err(Error::invalid(
                format!("the site {} has no other node", vm.spec.site),
                "only a cluster migrates VMs",
            ));
        }
        let (settings, inventory) = self.observe(record).await?;
        if settings.node.as_deref() != Some(node) {
            inventory.check_migration(&vm.spec, &settings, node).map_err(Error::Invalid)?;
        }
        let restarts = settings.running && !settings.abilities.moves && settings.node.as_deref() != Some(node);
        let revision = self.registry.revisions.of_or_empty(&vm.id);
        if let Some(objection) = OwnMachine::read().objection_to_restart(vm, Some(&revision)).filter(|_| restarts) {
            return Err(Error::Invalid(objection));
        }
        let operation = if restarts { Operation::Reboot } else { Operation::Migrate };
        Ok(Progress { step: Step::Migrate, destination: Some(node.into()), ..Progress::new(operation, author) })
    }

    /// A restore loses data as a rebuild does, and the server could not start its own machine again.
    fn refuse_if_protected(&self, record: &VmRecord) -> Result<()> {
        let revision = self.registry.revisions.of_or_empty(&record.vm.id);
        OwnMachine::read()
            .objection(&record.vm, Some(&revision))
            .map_or(Ok(()), |objection| Err(Error::Invalid(objection)))
    }

    async fn pass_over_guest_problems(&self, record: &VmRecord) -> Result<()> {
        let id = &record.vm.id;
        if !record.clone().pass_over_guest_problems() {
            let cause = format!("{id} has neither a failed first boot nor a disk that it cannot fill");
            return Err(Error::conflict(cause, format!("see `fleetd status {id}`")));
        }
        self.registry.vms.edit(id, |record| _ = record.pass_over_guest_problems()).await
    }

    /// Gives the new id.
    async fn rename(&self, record: &VmRecord, name: &NodeId) -> Result<NodeId> {
        let from = &record.vm.id;
        let revision = self.registry.revisions.of_or_empty(from);
        let to = names::id_of_vm(name, &revision.fleet.settings).map_err(Error::Invalid)?;
        let _naming = self.registry.revisions.lock(limits::PREVIEW_TIME).await?;
        if self.registry.vms.get(&to).is_some() || self.registry.keys.get(&to).is_some() {
            return Err(Error::conflict(
                format!("the name {to} is taken"),
                "choose another, or remove that machine first",
            ));
        }
        let vm = record.vm.clone().renamed(to.clone());
        let renamed = VmRecord { vm, formerly: Some(from.clone()), ..record.clone() };
        self.registry.vms.update(&to, |slot| *slot = Some(renamed.clone())).await?;
        self.finish_rename(from, &to).await?;
        Ok(to)
    }

    /// For a rename that a crash cut short. One that is still going on holds the lock.
    pub(super) async fn resume_rename(&self, id: &NodeId) -> Result<()> {
        let _naming = self.registry.revisions.lock(Duration::from_secs(10)).await?;
        match self.registry.vms.get(id).and_then(|record| record.formerly.clone()) {
            Some(from) => self.finish_rename(&from, id).await,
            None => Ok(()),
        }
    }

    /// It is safe to repeat.
    async fn finish_rename(&self, from: &NodeId, to: &NodeId) -> Result<()> {
        self.registry.vms.remove(from).await?;
        self.registry.revisions.place(|placement| placement.rename(from, to)).await?;
        self.enrolments.rename(from, to).await?;
        self.registry.vms.edit(to, |record| record.formerly = None).await
    }

    /// What the hypervisor says now, or else what is declared or the agent last said.
    pub async fn addresses(&self, id: &NodeId) -> Result<Vec<IpAddr>> {
        let record = self.registry.vms.find(id)?;
        let (_, provider) = self.site_of(&record)?;
        match (provider.addresses(&record.vm).await, self.registry.address_of(id, None)) {
            (Ok(addresses), _) if !addresses.is_empty() => Ok(addresses),
            (_, Some(known)) => Ok(vec![known]),
            (answer, None) => {
                let reason = answer.err().map(|error| format!(" ({error})")).unwrap_or_default();
                let cause = format!("{id} has no address yet{reason}");
                Err(Error::conflict(cause, "check that it runs, and has qemu-guest-agent"))
            }
        }
    }
}

/// An order that only switches the power may take the place of another such, if it is forced or the other has failed.
fn refuse_if_occupied(record: &VmRecord, order: &VmOrder) -> Result<()> {
    let id = &record.vm.id;
    let is_forced = matches!(order, VmOrder::ForceStop | VmOrder::ForceReboot);
    if let Some(node) = record.held_for_node.as_ref().filter(|_| *order != VmOrder::ForceStop) {
        let cause = format!("{id} is making way for the patch or the reboot of {node}");
        return Err(Error::conflict(cause, "try again once `fleetd rollout list` shows that done"));
    }
    let only_switches = record.progress.as_ref().is_some_and(Progress::has_only_power_left);
    if record.is_busy() && !(is_forced && only_switches) {
        let cause = format!("fleetd is still working on {id}");
        return Err(Error::conflict(cause, "try again once `fleetd status` shows it done"));
    }
    let in_turn = record.rollout_snapshots.values().find(|snapshot| snapshot.expires.is_none());
    if let Some(snapshot) = in_turn.filter(|_| matches!(order, VmOrder::Rename(_) | VmOrder::Forget)) {
        let cause = format!("{id} is having its turn in rollout {}", snapshot.rollout);
        return Err(Error::conflict(cause, "try again once that is over"));
    }
    if record.unfinished().is_some() && *order != VmOrder::Forget && !(only_switches && record.prepared) {
        return Err(Error::conflict(
            format!("an earlier change to {id} is not finished"),
            format!("run `fleetd apply {id}` first"),
        ));
    }
    Ok(())
}
