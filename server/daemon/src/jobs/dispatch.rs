//! Takes a piece of work to its machines, a batch at a time.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use fleetd_shared::job::Batch;
use fleetd_shared::limits;
use fleetd_shared::names::NodeId;
use fleetd_shared::units::show_duration;
use futures_util::{Stream, StreamExt, stream};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, timeout};

use super::attempt::{Attempt, Watcher};
use super::ledger::OpenJob;
use super::{Work, answer, exchange, mine, run};
use crate::api::{CallEvent, Outcome};
use crate::links::Link;
use crate::revision::Revision;
use crate::server::Server;

/// How long an agent has to end a job that is out of time, and to say so.
const WIND_DOWN_TIME: Duration = Duration::from_secs(10);
/// How long whoever started a job waits for a lost link. The server itself waits much longer.
const RELINK_TIME: Duration = Duration::from_secs(60);

pub(crate) struct Job {
    pub(super) work: Work,
    /// Used in place of each machine's own revision.
    pub(super) working_copy: Option<Arc<Revision>>,
    pub(super) timeout: Duration,
    pub(super) batch: Option<Batch>,
    /// Set if the ledger has it.
    pub(super) open: Option<Arc<OpenJob>>,
    pub(super) live_events: Option<mpsc::WeakSender<CallEvent>>,
}

impl Job {
    pub fn new(work: Work, working_copy: Option<Arc<Revision>>, timeout: Duration) -> Self {
        Self { work, working_copy, timeout, batch: None, open: None, live_events: None }
    }

    fn attempt(&self, server: &Server, id: &NodeId) -> Option<Arc<Attempt>> {
        Some(Arc::new(Attempt {
            job: self.open.clone()?,
            id: id.clone(),
            before_loss: Default::default(),
            deadline: Instant::now() + self.timeout,
            revisions: self.working_copy.iter().cloned().chain([server.revisions.of_or_empty(id)]).collect(),
            watcher: self.live_events.clone().map(|events| Watcher::new(events, matches!(self.work, Work::Host(_)))),
        }))
    }
}

/// Every target gets exactly one outcome. One that is offline gets it at once, and does not stop a batch.
pub(crate) fn dispatch(server: Arc<Server>, targets: Vec<NodeId>, job: Job) -> impl Stream<Item = (NodeId, Outcome)> {
    let at_once = job.batch.map_or(usize::MAX, |batch| batch.of(targets.len())).min(limits::FAN_OUT);
    let (online, offline): (Vec<_>, Vec<_>) = targets.into_iter().partition(|id| server.links.ready(id).is_some());
    let (job, has_failed) = (Arc::new(job), Arc::new(AtomicBool::new(false)));
    let each = move |(id, is_online): (NodeId, bool)| {
        let (server, job, has_failed) = (server.clone(), job.clone(), has_failed.clone());
        async move {
            let attempt = job.attempt(&server, &id);
            let mut passed_over = match server.links.ready(&id).filter(|_| is_online) {
                None => Outcome::NoAnswer("it is not connected".into()),
                Some(_) if job.open.as_ref().is_some_and(|job| job.is_cancelled()) => {
                    Outcome::Skipped("the job was cancelled".into())
                }
                Some(_) if has_failed.load(SeqCst) => Outcome::Skipped("an earlier machine of the batch failed".into()),
                Some(link) => {
                    let outcome = first_word(server, link, job.clone(), attempt).await;
                    has_failed.fetch_or(job.batch.is_some() && !outcome.succeeded(), SeqCst);
                    return (id, outcome);
                }
            };
            if let Some(attempt) = attempt {
                attempt.settle(&server, &mut passed_over).await;
            }
            (id, passed_over)
        }
    };
    let turns = |ids: Vec<NodeId>, is_online| stream::iter(ids).map(move |id| (id, is_online)).map(each.clone());
    turns(offline, false).buffer_unordered(limits::FAN_OUT).chain(turns(online, true).buffer_unordered(at_once))
}

/// The outcome, or the reason why it is late. The work has a task of its own, so giving up on it does not end it.
async fn first_word(server: Arc<Server>, link: Arc<Link>, job: Arc<Job>, attempt: Option<Arc<Attempt>>) -> Outcome {
    let (patience, allowed) =
        (job.timeout + attempt.as_ref().map_or(Duration::ZERO, |_| WIND_DOWN_TIME), show_duration(job.timeout));
    let advice = attempt
        .as_ref()
        .map(|attempt| format!("; `fleetd jobs show {}` will have its result", attempt.job.id))
        .unwrap_or_default();
    let (tell, told) = oneshot::channel();
    let lost = Outcome::NoAnswer(format!("the link was lost{advice}"));
    tokio::spawn(async move {
        let Some(attempt) = attempt else { return drop(tell.send(perform(&server, &link, &job, None).await)) };
        let (mut outcome, mut tell) =
            (attempt.over(&link, perform(&server, &link, &job, Some(&attempt))).await, Some(tell));
        drop(link);
        if matches!(outcome, Outcome::NoAnswer(_)) {
            attempt.pass_output(
                fleetd_shared::job::Stream::Notice,
                "the link was lost; waiting for the machine to come back\n",
            );
            let mut recovery = Box::pin(attempt.recover(&server));
            outcome = match timeout(RELINK_TIME, &mut recovery).await {
                Ok(outcome) => outcome,
                Err(_) => {
                    tell.take_if(|_| server.links.ready(&attempt.id).is_none()).map(|tell| tell.send(lost));
                    recovery.await
                }
            };
        }
        attempt.settle(&server, &mut outcome).await;
        tell.map(|tell| tell.send(outcome));
    });
    match timeout(patience, told).await {
        Ok(told) => told.unwrap_or_else(|_| Outcome::Error("the server hit a bug; see its log".into())),
        Err(_) => Outcome::NoAnswer(format!("it did not answer within {allowed}, and may still be working{advice}")),
    }
}

async fn perform(server: &Server, link: &Link, job: &Job, attempt: Option<&Arc<Attempt>>) -> Outcome {
    let own = server.revisions.of_or_empty(&link.id);
    let mut outcome = match job.work.clone() {
        Work::Run(wanted) => Box::pin(run::run(server, link, job.working_copy.clone(), wanted, attempt)).await,
        Work::UpdateMine => Box::pin(mine::update(server, link)).await.map(|()| true.into()).into(),
        Work::Host(call) => {
            let returned = exchange::call(link, attempt, &call).await;
            if ["grains.", "saltutil."].iter().any(|module| call.function.starts_with(module)) {
                Box::pin(exchange::refresh_grains(server, link)).await;
            }
            returned.map_or_else(Outcome::from, Outcome::from)
        }
        work => answer(server, link, job.working_copy.as_ref().unwrap_or(&own), work).await,
    };
    own.mask(&mut outcome);
    outcome
}
