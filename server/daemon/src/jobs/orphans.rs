//! Jobs whose server has died or restarted. Agents hold their results until one is stored, so none is lost.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use fleetd_shared::job::{Batch, JobId};
use futures_util::StreamExt;

use super::attempt::Attempt;
use super::ledger::{Inheritance, JobRecord};
use super::{Job, Order, dispatch};
use crate::error::Result;
use crate::server::Server;

/// Nobody expects a job to start on further machines long after its server died.
const FRESH: Duration = Duration::from_secs(120);

/// Only the leader takes another server's.
///
/// `suspects` is kept between calls. A server that has only just started is not yet known to be alive.
pub(crate) async fn adopt(server: &Arc<Server>, suspects: &mut HashSet<JobId>) -> Result<()> {
    let cluster = &server.cluster;
    // A write whose answer was lost can leave this server with a job that it does not know of.
    let is_seen_to = |record: &JobRecord| match record.owner {
        Some(owner) if owner != cluster.id => cluster.is_alive(owner) || !cluster.leads(),
        _ => server.jobs.is_own(&record.info.id),
    };
    let earlier = std::mem::take(suspects);
    for record in server.jobs.unfinished().filter(|record| !is_seen_to(record)) {
        let is_sure = !server.store.is_shared() && record.owner != Some(cluster.id);
        if !is_sure && !earlier.contains(&record.info.id) {
            suspects.insert(record.info.id.clone());
        } else if let Some(inheritance) = server.jobs.inherit(&record, cluster.id).await? {
            log::info!("taking over job {}, which awaits {} results", record.info.id, inheritance.record.targets.len());
            tokio::spawn(see_through(server.clone(), inheritance, record.targets.len()));
        }
    }
    Ok(())
}

async fn see_through(server: Arc<Server>, Inheritance { job: open, record, has_failed }: Inheritance, machines: usize) {
    let is_fresh = record.owner.and_then(|owner| server.cluster.unseen_for(owner)).is_some_and(|time| time < FRESH);
    if let Some(order) = record.order.filter(|_| is_fresh) {
        let batch = order.batch.map(|batch| Batch::Count(batch.of(machines)));
        if let Ok(job) = Job::prepare(&server, Order { batch, ..order }).await {
            let job =
                Job { open: Some(open), is_inherited: true, has_failed: (has_failed && batch.is_some()).into(), ..job };
            return dispatch(server, record.targets, job).for_each(|_| async {}).await;
        }
    }
    let working_copy = match record.snapshot {
        Some(snapshot) => server.revisions.open(snapshot).await.ok(),
        None => None,
    };
    for id in &record.targets {
        let (server, attempt) =
            (server.clone(), Arc::new(Attempt::new(&server, open.clone(), id, working_copy.clone())));
        tokio::spawn(async move { attempt.settle(&server, attempt.recover(&server, None).await).await });
    }
}
