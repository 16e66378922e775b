//! What operators ask of VMs directly, and not through the file.

use std::net::IpAddr;
use std::sync::Arc;

use fleetd_provision::vm::{Operation, Power, Step, Vm};
use fleetd_shared::limits;
use fleetd_shared::names::NodeId;
use fleetd_shared::text::{did_you_mean, json_name};

use super::protection::OwnMachine;
use super::{Progress, VmRecord, sites, turns};
use crate::api::{Action, Caller, DestroyRequest, VmInfo, VmOrder};
use crate::error::{Error, Result};
use crate::keys;
use crate::server::Server;

/// Lists the VMs that a target means. With the instances from such a list, starts destroying those.
pub(crate) async fn destroy(server: Arc<Server>, request: DestroyRequest, caller: Caller) -> Result<Vec<VmInfo>> {
    let target = server.parse_target(&request.target, None)?;
    if !target.grains().is_empty() {
        return Err(Error::Invalid(
            "`destroy` does not select by grain or pillar, which a machine can lie about; use a name, a glob or T@tag"
                .into(),
        ));
    }
    let matched = server.select(server.vms.all().into_iter().map(|(id, _)| id), &target, None);
    let mut records: Vec<Arc<VmRecord>> = matched.iter().filter_map(|id| server.vms.get(id)).collect();
    records.retain(|record| request.site.as_ref().is_none_or(|site| *site == record.vm.spec.site));
    records.retain(|record| request.instances.as_ref().is_none_or(|confirmed| confirmed.contains(&record.vm.instance)));
    if records.is_empty() {
        return Err(Error::Invalid(format!(
            "no VM that this server created matches `{}`; see `fleetd status`",
            request.target
        )));
    }
    let own = OwnMachine::read();
    let objection =
        |record: &Arc<VmRecord>| own.objection(&record.vm, Some(&server.revisions.of_or_empty(&record.vm.id)));
    if let Some(objection) = records.iter().find_map(objection) {
        return Err(Error::Invalid(objection.into()));
    }
    let _turn =
        turns::take(&server, records.iter().map(|record| record.vm.spec.site.clone()).collect(), &caller.name).await?;
    for record in records.iter().filter(|_| request.instances.is_some()) {
        start(&server, &record.vm.id, Progress::new(Operation::Destroy, &caller.name)).await?;
        server.audit.record(&caller, Action::Destroy, &record.vm.id, format!("on {}", record.vm.spec.site)).await;
    }
    Ok(records.iter().map(|record| record.info()).collect())
}

async fn start(server: &Arc<Server>, id: &NodeId, progress: Progress) -> Result<()> {
    server.vms.update(id, |slot| slot.as_mut().map(|record| record.progress = Some(progress.clone()))).await?;
    Ok(())
}

fn find(server: &Server, id: &NodeId) -> Result<Arc<VmRecord>> {
    server.vms.get(id).ok_or_else(|| {
        let all = server.vms.all();
        Error::Invalid(format!(
            "this server has no VM {id}; {}",
            did_you_mean(id.as_str(), all.iter().map(|(id, _)| id.as_str()))
        ))
    })
}

pub(crate) async fn order(server: Arc<Server>, id: NodeId, order: VmOrder, caller: Caller) -> Result<VmInfo> {
    let _turn = turns::take(&server, [find(&server, &id)?.vm.spec.site.clone()].into(), &caller.name).await?;
    let record = find(&server, &id)?;
    if record.is_busy() {
        return Err(Error::Conflict(format!(
            "fleetd is still working on {id}; try again once `fleetd status` shows it done"
        )));
    }
    if record.unfinished().is_some() && order != VmOrder::Forget {
        return Err(Error::Conflict(format!(
            "an earlier change to {id} is not finished; run `fleetd apply {id}` first"
        )));
    }
    let switch = |power| Progress { power: Some(power), ..Progress::new(Operation::Switch, &caller.name) };
    match &order {
        VmOrder::Start => start(&server, &id, switch(Power::Running)).await?,
        VmOrder::Stop => start(&server, &id, switch(Power::Stopped)).await?,
        VmOrder::Reboot => {
            start(&server, &id, Progress { step: Step::Stop, ..Progress::new(Operation::Reboot, &caller.name) }).await?
        }
        VmOrder::Forget => server.vms.remove(&id).await?,
        VmOrder::Rename(to) => {
            let _naming = server.apply_lock(limits::PREVIEW_TIME).await?;
            if server.vms.get(to).is_some() || server.keys.get(to).is_some() {
                return Err(Error::Conflict(format!(
                    "the name {to} is taken; choose another, or remove that machine first"
                )));
            }
            let renamed = VmRecord {
                vm: Vm { id: to.clone(), ..record.vm.clone() },
                formerly: Some(id.clone()),
                ..(*record).clone()
            };
            server.vms.set(to, renamed).await?;
            finish_rename(&server, &id, to).await?;
        }
    }
    let detail = if let VmOrder::Rename(to) = &order { format!("rename to {to}") } else { json_name(&order) };
    server.audit.record(&caller, Action::Vm, &id, detail).await;
    Ok(record.info())
}

/// It is safe to repeat, and a restart does so.
pub(super) async fn finish_rename(server: &Server, from: &NodeId, to: &NodeId) -> Result<()> {
    server.vms.remove(from).await?;
    keys::rename(server, from, to).await?;
    Ok(server.vms.update(to, |slot| slot.iter_mut().for_each(|record| record.formerly = None)).await?)
}

/// What the hypervisor says now, or else what is declared or the agent last said.
pub(crate) async fn addresses(server: &Server, id: &NodeId) -> Result<Vec<IpAddr>> {
    let record = find(server, id)?;
    let (_, provider) = sites::current(server, &record.vm.spec.site).map_err(Error::Conflict)?;
    match (provider.addresses(&record.vm).await, server.address_of(id, None)) {
        (Ok(addresses), _) if !addresses.is_empty() => Ok(addresses),
        (_, Some(known)) => Ok(vec![known]),
        (answer, None) => {
            let reason = answer.err().map(|error| format!(" ({error})")).unwrap_or_default();
            Err(Error::Conflict(format!(
                "{id} has no address yet{reason}; check that it runs, and has qemu-guest-agent"
            )))
        }
    }
}
