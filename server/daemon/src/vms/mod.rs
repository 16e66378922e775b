//! The VMs that this server made, and what it intends to do with them.

pub(crate) mod credentials;
pub(crate) mod doctor;
pub(crate) mod listing;
mod operator;
pub(crate) mod orders;
mod planning;
mod protection;
mod record;
mod sites;
pub(crate) mod turns;
pub(crate) mod unmanaged;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use fleetd_provision::plan::VmPlan;
use fleetd_provision::vm::Operation;
use fleetd_shared::names::NodeId;
use fleetd_store::StoreError;
use futures_util::future::try_join_all;

pub(crate) use self::operator::Operator;
pub(crate) use self::planning::{Planned, create_networks, plan};
pub use self::protection::own_addresses;
pub(crate) use self::record::{Progress, VmRecord};
use crate::error::{Error, Result};
use crate::server::Server;

pub(crate) fn revisions_in_use(server: &Server) -> BTreeSet<u64> {
    server.vms.all().iter().map(|(_, record)| record.revision).collect()
}

/// The leader's task. It picks up what any server records, and what a restart or an earlier leader left.
pub(crate) async fn supervise(server: &Arc<Server>) {
    const RETRY_PAUSE: Duration = Duration::from_secs(1);
    let (records, presence) = (server.vms.watch(), server.presence.watch());
    server.vms.all().into_iter().for_each(|(id, _)| records.add(id));
    loop {
        let ids = tokio::select! { ids = records.take() => ids, ids = presence.take() => ids };
        let mut must_retry = false;
        for id in ids {
            if let Err(error) = look_after(server, &id).await {
                log::debug!("{id} must wait: {error}");
                records.add(id);
                must_retry = true;
            }
        }
        if must_retry {
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }
}

async fn look_after(server: &Arc<Server>, id: &NodeId) -> Result<()> {
    let formerly = || server.vms.get(id)?.formerly.clone();
    if formerly().is_some() {
        let _naming = server.apply_lock(Duration::ZERO).await?;
        if let Some(from) = formerly() {
            orders::finish_rename(server, &from, id).await?;
        }
    }
    // It called another server just as its operation ended here.
    if server.vms.get(id).is_some_and(|record| record.awaited_since.is_some()) && server.reach(id).is_some() {
        called_home(server, id).await?;
    }
    operator::wake(server, id);
    Ok(())
}

/// The VMs that the operator is working on. Any other record stays as it is during its site's turn.
pub(crate) fn busy(server: &Server) -> BTreeMap<NodeId, Arc<VmRecord>> {
    server.vms.all().into_iter().filter(|(_, record)| record.is_busy()).collect()
}

/// Drops the plans for VMs that were `busy` before they were surveyed: what was seen of those is already stale.
pub(crate) fn without_busy(mut plans: Vec<VmPlan>, busy: &BTreeMap<NodeId, Arc<VmRecord>>) -> Result<Vec<VmPlan>> {
    let asks_more = |plan: &&VmPlan| {
        let destroys = matches!(plan.operation, Some(Operation::Destroy | Operation::Rebuild));
        busy.get(&plan.id)
            .is_some_and(|record| destroys || plan.spec.as_ref().is_some_and(|spec| *spec != record.vm.spec))
    };
    if let Some(VmPlan { id, .. }) = plans.iter().find(asks_more) {
        return Err(Error::Conflict(format!(
            "an earlier apply is still working on {id}; apply again once `fleetd status` shows it done"
        )));
    }
    plans.retain(|plan| !busy.contains_key(&plan.id));
    Ok(plans)
}

pub(crate) async fn begin(server: &Arc<Server>, plans: Vec<VmPlan>, revision: u64, author: &str) -> Result<()> {
    let begin = |plan: VmPlan| async move {
        let id = plan.id.clone();
        let token_is_spent = server.keys.get(&id).is_some_and(|enrolment| enrolment.token.is_none());
        let planned = |slot: &mut Option<VmRecord>| {
            *slot = VmRecord::planned(slot.take(), plan.clone(), revision, token_is_spent, author);
            slot.iter_mut().filter(|_| server.reach(&id).is_some()).for_each(VmRecord::tidy);
        };
        server.vms.update(&id, planned).await
    };
    Ok(try_join_all(plans.into_iter().map(begin)).await.map(drop)?)
}

pub(crate) async fn called_home(server: &Server, id: &NodeId) -> Result<(), StoreError> {
    let arrive = |record: &mut VmRecord| {
        (record.awaited_since, record.stopped) = (None, false);
        record.tidy();
    };
    server.vms.update(id, |slot| slot.iter_mut().for_each(arrive)).await
}
