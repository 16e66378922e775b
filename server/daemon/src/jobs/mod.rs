//! Jobs: the server picks the targets, and sends each its part on a stream of its own.

mod convergence;
mod exchange;
mod mine;
mod run;
mod work;

use std::sync::Arc;
use std::time::Duration;

use fleetd_shared::limits;
use fleetd_shared::names::NodeId;
use fleetd_shared::units::show_duration;
use futures_util::{Stream, StreamExt, stream};
use tokio::sync::mpsc;

pub(crate) use self::convergence::converge;
pub(crate) use self::mine::{Published, SWITCHED_OFF};
pub use self::work::{Part, Query, Run, Store, Work};
use crate::api::{CallEvent, CallRequest, Outcome};
use crate::error::{Error, Result};
use crate::links::Link;
use crate::revision::Revision;
use crate::server::Server;

#[derive(Clone)]
pub(crate) struct Job {
    pub work: Work,
    /// Used in place of each machine's own revision.
    pub working_copy: Option<Arc<Revision>>,
    pub timeout: Duration,
}

/// Starts a call. It runs to its end even if nobody reads the events.
pub(crate) async fn call(server: Arc<Server>, request: CallRequest) -> Result<mpsc::Receiver<CallEvent>> {
    let work = Work::parse(request.call).map_err(Error::Invalid)?;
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
    let started = CallEvent::Started { working_copy_differs: targets.iter().any(differs), targets: targets.clone() };
    let job = Job {
        work,
        working_copy,
        timeout: request.timeout_ms.map_or(limits::RUN_TIME, Duration::from_millis).min(limits::RUN_TIME),
    };

    let (events, receiver) = mpsc::channel(limits::FAN_OUT);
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

/// Every target gets exactly one outcome, and one that is offline gets it at once.
pub(crate) fn dispatch(server: Arc<Server>, targets: Vec<NodeId>, job: Job) -> impl Stream<Item = (NodeId, Outcome)> {
    let each = move |id: NodeId| {
        let (server, job, timeout) = (server.clone(), job.clone(), job.timeout);
        async move {
            let Some(link) = server.links.ready(&id) else {
                return (id, Outcome::NoAnswer("it is not connected".into()));
            };
            let quick = matches!(&job.work, Work::Host(call) if call.function == "test.ping");
            let timeout = if quick { timeout.min(limits::HANDSHAKE_TIME) } else { timeout };
            // Giving up on the answer must not cut a state run off from its files.
            let outcome = match tokio::time::timeout(timeout, tokio::spawn(perform(server, link, job))).await {
                Ok(Ok(outcome)) => outcome,
                Ok(Err(bug)) => Outcome::Error(Error::from(bug).to_string()),
                Err(_) => Outcome::NoAnswer(format!(
                    "it did not answer within {}, and may still be working",
                    show_duration(timeout)
                )),
            };
            (id, outcome)
        }
    };
    stream::iter(targets).map(each).buffer_unordered(limits::FAN_OUT)
}

async fn perform(server: Arc<Server>, link: Arc<Link>, job: Job) -> Outcome {
    let own = server.revisions.of_or_empty(&link.id);
    let revision = job.working_copy.clone().unwrap_or_else(|| own.clone());
    let mut outcome = match job.work {
        Work::Run(wanted) => Box::pin(run::run(&server, &link, job.working_copy, wanted)).await,
        Work::UpdateMine => Box::pin(mine::update(&server, &link)).await.map(|()| true.into()).into(),
        work => answer(&server, &link, &revision, work).await,
    };
    own.mask(&mut outcome);
    outcome
}

/// The outcome of work that is no state run, with secrets masked.
async fn answer(server: &Server, link: &Link, revision: &Arc<Revision>, work: Work) -> Outcome {
    let mut outcome = match work {
        Work::Host(call) => exchange::call(link, &call).await.map_or_else(Outcome::from, Outcome::from),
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
