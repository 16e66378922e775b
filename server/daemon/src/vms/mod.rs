//! The VMs that this server made, and what it intends to do with them.

mod operator;
mod planning;
mod record;
mod sites;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use fleetd_provision::plan::VmPlan;
use fleetd_provision::vm::Operation;
use fleetd_shared::names::NodeId;
use futures_util::future::try_join_all;

pub(crate) use self::operator::Operator;
pub(crate) use self::planning::plan;
pub(crate) use self::record::{Progress, VmRecord};
use crate::api::{DestroyRequest, VmInfo};
use crate::error::{Error, Result};
use crate::server::Server;

pub(crate) fn revisions_in_use(server: &Server) -> BTreeSet<u64> {
    server.vms.all().iter().map(|(_, record)| record.revision).collect()
}

/// Picks up the operations that a restart interrupted.
pub(crate) fn resume(server: &Arc<Server>) {
    server.vms.all().iter().for_each(|(id, _)| operator::wake(server, id));
}

/// The VMs that the operator is working on. Any other record stays as it is while the apply lock is held.
pub(crate) fn busy(server: &Server) -> BTreeMap<NodeId, Arc<VmRecord>> {
    server.vms.all().into_iter().filter(|(_, record)| record.under_way().is_some()).collect()
}

/// Drops the plans for VMs that were `busy` before they were surveyed: what was seen of those is already stale.
pub(crate) fn without_busy(mut plans: Vec<VmPlan>, busy: &BTreeMap<NodeId, Arc<VmRecord>>) -> Result<Vec<VmPlan>> {
    let asks_more = |plan: &&VmPlan| {
        busy.get(&plan.id).zip(plan.spec.as_ref()).is_some_and(|(record, spec)| record.vm.spec != *spec)
    };
    if let Some(VmPlan { id, .. }) = plans.iter().find(asks_more) {
        return Err(Error::Conflict(format!(
            "an earlier apply is still working on {id}; apply again once `fleetd status` shows it done"
        )));
    }
    plans.retain(|plan| !busy.contains_key(&plan.id));
    Ok(plans)
}

pub(crate) async fn begin(server: &Arc<Server>, plans: Vec<VmPlan>, revision: u64) -> Result<()> {
    let begin = |plan: VmPlan| async move {
        let id = plan.id.clone();
        let token_is_spent = server.keys.get(&id).is_some_and(|enrolment| enrolment.token.is_none());
        let planned =
            |slot: &mut Option<VmRecord>| *slot = VmRecord::planned(slot.take(), plan, revision, token_is_spent);
        server.vms.update(&id, planned).await.map(|()| operator::wake(server, &id))
    };
    Ok(try_join_all(plans.into_iter().map(begin)).await.map(drop)?)
}

pub(crate) async fn called_home(server: &Server, id: &NodeId) -> Result<()> {
    Ok(server.vms.update(id, |slot| slot.iter_mut().for_each(|record| record.awaited_since = None)).await?)
}

/// Lists the VMs that a target means. With the instances from such a list, starts destroying those.
pub(crate) async fn destroy(server: Arc<Server>, request: DestroyRequest, author: String) -> Result<Vec<VmInfo>> {
    let target = server.parse_target(&request.target, None)?;
    if !target.grains().is_empty() {
        return Err(Error::Invalid(
            "`destroy` does not select by grain or pillar, which a machine can lie about; use a name, a glob or T@tag"
                .into(),
        ));
    }
    let _turn = server.applying.lock().await;
    let matched = server.select(server.vms.all().into_iter().map(|(id, _)| id), &target, None);
    let mut vms: Vec<VmInfo> = matched.iter().filter_map(|id| Some(server.vms.get(id)?.info())).collect();
    vms.retain(|vm| request.site.as_ref().is_none_or(|site| *site == vm.site));
    vms.retain(|vm| request.instances.as_ref().is_none_or(|confirmed| confirmed.contains(&vm.instance)));
    if vms.is_empty() {
        return Err(Error::Invalid(format!(
            "no VM that this server created matches `{}`; see `fleetd status`",
            request.target
        )));
    }
    for vm in vms.iter().filter(|_| request.instances.is_some()) {
        server
            .vms
            .update(&vm.id, |slot| {
                slot.iter_mut().for_each(|record| record.progress = Some(Progress::new(Operation::Destroy)))
            })
            .await?;
        log::info!("{author}: destroy {}", vm.id);
        operator::wake(&server, &vm.id);
    }
    Ok(vms)
}
