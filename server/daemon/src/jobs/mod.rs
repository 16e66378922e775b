//! Jobs: the server picks the targets, and sends each its part on a stream of its own.

mod agents;
mod arguments;
mod attempt;
mod convergence;
mod delivery;
mod dispatch;
mod errands;
mod exchange;
mod ledger;
mod mine;
mod orphans;
mod run;
mod work;

use std::sync::Arc;
use std::time::Duration;

use fleetd_shared::job::JobId;
use fleetd_shared::names::NodeId;
use fleetd_shared::text::abridge;
use futures_util::{StreamExt, stream};
use tokio::sync::mpsc;

pub use self::arguments::parse_call;
pub(crate) use self::arguments::shown_arguments;
pub(crate) use self::convergence::{converge, save_run};
pub(crate) use self::delivery::hang_up;
pub(crate) use self::dispatch::{Job, Order, dispatch};
pub(crate) use self::errands::{Errands, serve as serve_errands};
use self::ledger::JobRecord;
pub(crate) use self::ledger::{Ledger, keep_records};
pub(crate) use self::mine::{Published, SWITCHED_OFF};
pub(crate) use self::orphans::adopt as adopt_orphans;
pub use self::work::{Part, Query, Run, Store, Work};
use crate::api::{Action, CallEvent, CallRequest, Caller, JobInfo, Outcome, Tally};
use crate::error::{Error, Result};
use crate::links::Link;
use crate::revision::Revision;
use crate::server::Server;
use crate::vms;

const EVENTS_QUEUED: usize = 1024;

/// Starts a call. It runs to its end even if nobody reads the events.
pub(crate) async fn call(
    server: Arc<Server>,
    request: CallRequest,
    caller: Caller,
) -> Result<mpsc::Receiver<CallEvent>> {
    let CallRequest { target, call, snapshot, timeout_ms, force, batch, live } = request;
    vms::credentials::guard(&server, &caller, snapshot).await?;
    let mut job = Job::prepare(
        &server,
        Order { call, snapshot, timeout: timeout_ms.map(Duration::from_millis), batch, agents: Default::default() },
    )
    .await?;
    if let Work::UpgradeAgent { .. } = job.work {
        job.order.agents = server.agent_binaries.checksums().await;
    }
    let working_copy = job.working_copy.as_ref();
    if let (Some(working_copy), Work::Run(_), false) = (working_copy, &job.work, force) {
        server.revisions.refuse_other_fleet(working_copy)?;
    }
    let targets = server.select(server.accepted_ids(), &server.parse_target(&target, working_copy)?, working_copy);
    if targets.is_empty() {
        return Err(Error::Invalid(format!("no accepted machine matches `{target}`; see `fleetd-key list`")));
    }
    let differs = |id: &NodeId| snapshot.is_some() && server.revisions.of_or_empty(id).snapshot != snapshot;
    let working_copy_differs = targets.iter().any(differs);
    let (function, mut arguments) = (job.order.call.function.clone(), shown_arguments(&job.order.call));
    let revisions = targets.iter().map(|id| server.revisions.of_or_empty(id)).chain(job.working_copy.clone());
    revisions.for_each(|revision| revision.vault.mask(&mut arguments));
    if job.work.is_job() {
        let info = JobInfo {
            id: JobId::generate(),
            function: function.clone(),
            arguments: abridge(&arguments, 500).into(),
            target: abridge(&target, 500).into(),
            author: caller.name.clone(),
            started: jiff::Timestamp::now(),
            cancelled: false,
            tally: Tally { awaited: targets.len(), ..Tally::default() },
        };
        let (owner, order) = (Some(server.cluster.id), server.store.is_shared().then(|| job.order.clone()));
        job.open = Some(server.jobs.begin(JobRecord { info, targets: targets.clone(), snapshot, owner, order }).await?);
    }
    if function != "test.ping" {
        let id = job.open.as_ref().map(|job| format!("job {}, ", job.id)).unwrap_or_default();
        server.audit.record(&caller, Action::Run, &target, format!("{id}{function} {arguments}").trim_end()).await;
    }
    let started = CallEvent::Started {
        job: job.open.as_ref().map(|job| job.id.clone()),
        targets: targets.clone(),
        working_copy_differs,
    };
    let (events, receiver) = mpsc::channel(EVENTS_QUEUED);
    job.live_events = live.then(|| events.downgrade());
    tokio::spawn(async move {
        let returns = dispatch(server, targets, job).map(|(id, outcome)| CallEvent::Returned { id, outcome });
        let mut all = std::pin::pin!(stream::iter([started]).chain(returns));
        let mut reader = Some(events);
        while let Some(event) = all.next().await {
            const STALL_TIME: Duration = Duration::from_secs(600);
            if let Some(events) = &reader
                && events.send_timeout(event, STALL_TIME).await.is_err()
            {
                reader = None;
            }
        }
    });
    Ok(receiver)
}

pub(crate) async fn cancel(server: Arc<Server>, id: JobId, caller: Caller) -> Result<JobInfo> {
    let job = server.jobs.cancel(&id).await?;
    server.audit.record(&caller, Action::Cancel, &job.target, format!("job {id}")).await;
    Ok(job)
}

/// The outcome of work that is no state run, with secrets masked.
async fn answer(server: &Server, link: &Link, revision: &Arc<Revision>, work: Work) -> Outcome {
    let mut outcome = match work {
        Work::Host(call) => exchange::call(link, None, &call).await.map_or_else(Outcome::from, Outcome::from),
        Work::ReadMine(call) => mine::get(server, &link.id, revision, &call).into(),
        Work::Show(query, pillar) => {
            let grains = server.facts.get(&link.id).map(|facts| facts.grains()).unwrap_or_default();
            let mut subject = server.subject(&link.id, revision, grains);
            subject.pillar.extend(pillar);
            let shown = Box::pin(run::show(server, link, revision, subject, query)).await;
            shown.map_or_else(Outcome::from, |value| Outcome::Value { value, success: true })
        }
        Work::Run(_) | Work::UpdateMine | Work::RotateKey | Work::UpgradeAgent { .. } => {
            Outcome::Error("that function cannot be used here".into())
        }
    };
    revision.mask(&mut outcome);
    outcome
}
