//! Jobs: the server picks the targets, and sends each its part on a stream of its own.

mod attempt;
mod convergence;
mod dispatch;
mod exchange;
mod ledger;
mod mine;
mod run;
mod work;

use std::sync::Arc;
use std::time::Duration;

use fleetd_shared::job::JobId;
use fleetd_shared::limits;
use fleetd_shared::names::NodeId;
use fleetd_shared::state::{Call, scalar_text};
use fleetd_shared::text::abridge;
use fleetd_shared::units::show_duration;
use futures_util::{StreamExt, stream};
use serde_json::Value;
use tokio::sync::mpsc;

use self::attempt::Attempt;
pub(crate) use self::convergence::converge;
pub(crate) use self::dispatch::{Job, dispatch};
use self::ledger::JobRecord;
pub(crate) use self::ledger::Ledger;
pub(crate) use self::mine::{Published, SWITCHED_OFF};
pub use self::work::{Part, Query, Run, Store, Work};
use crate::api::{CallEvent, CallRequest, JobInfo, Outcome, Tally};
use crate::error::{Error, Result};
use crate::links::Link;
use crate::revision::Revision;
use crate::server::Server;

const EVENTS_QUEUED: usize = 1024;

/// Starts a call. It runs to its end even if nobody reads the events.
pub(crate) async fn call(
    server: Arc<Server>,
    request: CallRequest,
    author: String,
) -> Result<mpsc::Receiver<CallEvent>> {
    let mut work = Work::parse(request.call.clone()).map_err(Error::Invalid)?;
    if let Some(time) = request.timeout_ms.map(Duration::from_millis) {
        if time > limits::RUN_TIME {
            return Err(Error::Invalid(format!(
                "the time-out is over the limit of {}",
                show_duration(limits::RUN_TIME)
            )));
        }
        work.allow(time);
    }
    let working_copy = match request.snapshot {
        Some(snapshot) => Some(server.revisions.open(snapshot).await?),
        None => None,
    };
    if let (Some(working_copy), Work::Run(_), false) = (&working_copy, &work, request.force) {
        server.revisions.refuse_other_fleet(working_copy)?;
    }
    let targets = server.select(
        server.accepted_ids(),
        &server.parse_target(&request.target, working_copy.as_ref())?,
        working_copy.as_ref(),
    );
    if targets.is_empty() {
        return Err(Error::Invalid(format!("no accepted machine matches `{}`; see `fleetd-key list`", request.target)));
    }
    let differs =
        |id: &NodeId| request.snapshot.is_some() && server.revisions.of_or_empty(id).snapshot != request.snapshot;
    let working_copy_differs = targets.iter().any(differs);
    let longest = if request.call.function == "test.ping" { limits::HANDSHAKE_TIME } else { limits::RUN_TIME };
    let mut job = Job::new(work, working_copy, request.timeout_ms.map_or(longest, Duration::from_millis).min(longest));
    if job.work.is_job() {
        let mut arguments = shown_arguments(&request.call);
        let revisions = targets.iter().map(|id| server.revisions.of_or_empty(id)).chain(job.working_copy.clone());
        revisions.for_each(|revision| revision.vault.mask(&mut arguments));
        let info = JobInfo {
            id: JobId::generate(),
            function: request.call.function,
            arguments: abridge(&arguments, 500).into(),
            target: abridge(&request.target, 500).into(),
            author,
            started: jiff::Timestamp::now(),
            cancelled: false,
            tally: Tally { awaited: targets.len(), ..Tally::default() },
        };
        job.open =
            Some(server.jobs.begin(JobRecord { info, targets: targets.clone(), snapshot: request.snapshot }).await?);
    }
    let started = CallEvent::Started {
        job: job.open.as_ref().map(|job| job.id.clone()),
        targets: targets.clone(),
        working_copy_differs,
    };
    let (events, receiver) = mpsc::channel(EVENTS_QUEUED);
    (job.batch, job.live_events) = (request.batch, request.live.then(|| events.downgrade()));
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

/// Named arguments that often carry passwords are left out.
fn shown_arguments(call: &Call) -> String {
    let text = |value: &Value| scalar_text(value).unwrap_or_else(|| value.to_string());
    let is_private = |name: &str| ["pillar", "stdin", "env", "contents"].contains(&name) || name.contains("pass");
    let named = call
        .kwargs
        .iter()
        .map(|(name, value)| format!("{name}={}", if is_private(name) { "…".into() } else { text(value) }));
    call.args.iter().map(text).chain(named).collect::<Vec<_>>().join(" ")
}

/// After a restart, collects what the unfinished jobs came to. It starts nothing, so nothing runs twice.
pub(crate) async fn resume(server: &Arc<Server>) -> Result<()> {
    for (job, record) in server.jobs.reopen().await? {
        let working_copy = match record.snapshot {
            Some(snapshot) => server.revisions.open(snapshot).await.ok(),
            None => None,
        };
        for id in record.targets {
            let revisions = working_copy.iter().cloned().chain([server.revisions.of_or_empty(&id)]).collect();
            let (server, attempt) = (
                server.clone(),
                Attempt {
                    job: job.clone(),
                    id,
                    deadline: tokio::time::Instant::now(),
                    revisions,
                    watcher: None,
                    before_loss: Default::default(),
                },
            );
            tokio::spawn(async move { attempt.settle(&server, &mut attempt.recover(&server).await).await });
        }
    }
    Ok(())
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
        Work::Run(_) | Work::UpdateMine => Outcome::Error("that function cannot be used here".into()),
    };
    revision.mask(&mut outcome);
    outcome
}
