//! Takes a piece of work to its machines, a batch at a time, whichever servers they are linked to.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use fleetd_shared::digest::Digest;
use fleetd_shared::job::{self, Batch};
use fleetd_shared::limits;
use fleetd_shared::names::NodeId;
use fleetd_shared::state::Call;
use fleetd_shared::units::show_duration;
use futures_util::{Stream, StreamExt, stream};
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, timeout};

use super::attempt::{Attempt, RELINK_TIME, Watcher};
use super::ledger::OpenJob;
use super::{Work, delivery};
use crate::api::{CallEvent, Outcome};
use crate::error::{Error, Result};
use crate::links::Reach;
use crate::revision::Revision;
use crate::server::Server;

/// How long an agent has to end a job that is out of time, and to say so.
const WIND_DOWN_TIME: Duration = Duration::from_secs(10);

/// What is to be done, in a form that one server can hand to another.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Order {
    pub call: Call,
    /// A working copy to use in place of each machine's own revision.
    pub snapshot: Option<Digest>,
    pub timeout: Option<Duration>,
    pub batch: Option<Batch>,
    /// For an upgrade, the programs of the server that was asked, by architecture.
    #[serde(default)]
    pub agents: BTreeMap<String, Digest>,
}

pub(crate) struct Job {
    pub(super) order: Order,
    pub(super) work: Work,
    pub(super) working_copy: Option<Arc<Revision>>,
    pub(super) timeout: Duration,
    /// Set if the ledger has it.
    pub(super) open: Option<Arc<OpenJob>>,
    pub(super) live_events: Option<mpsc::WeakSender<CallEvent>>,
    /// Set if another server began it, so that any machine may have it already.
    pub(super) is_inherited: bool,
    pub(super) has_failed: AtomicBool,
}

impl Job {
    pub async fn prepare(server: &Server, order: Order) -> Result<Self> {
        let mut work = Work::parse(order.call.clone()).map_err(|problem| Error::Invalid(problem.into()))?;
        if order.timeout.is_some_and(|time| time > limits::RUN_TIME) {
            let limit = show_duration(limits::RUN_TIME);
            return Err(Error::Invalid(format!("the time-out is over the limit of {limit}")));
        }
        order.timeout.into_iter().for_each(|time| work.allow(time));
        let working_copy = match order.snapshot {
            Some(snapshot) => Some(server.revisions.open(snapshot).await?),
            None => None,
        };
        let longest = if order.call.function == "test.ping" { limits::HANDSHAKE_TIME } else { limits::RUN_TIME };
        let (timeout, has_failed) = (order.timeout.unwrap_or(longest).min(longest), false.into());
        Ok(Self { order, work, working_copy, timeout, open: None, live_events: None, is_inherited: false, has_failed })
    }

    pub(super) fn attempt(&self, server: &Server, id: &NodeId) -> Option<Arc<Attempt>> {
        let attempt = Attempt::new(server, self.open.clone()?, id, self.working_copy.clone());
        let watcher = self.live_events.clone().map(|events| Watcher::new(events, matches!(self.work, Work::Host(_))));
        Some(Arc::new(Attempt { deadline: Instant::now() + self.timeout, watcher, ..attempt }))
    }
}

/// Every target gets exactly one outcome. One that is offline gets it at once, and does not stop a batch.
pub(crate) fn dispatch(server: Arc<Server>, targets: Vec<NodeId>, job: Job) -> impl Stream<Item = (NodeId, Outcome)> {
    let at_once = job.order.batch.map_or(usize::MAX, |batch| batch.of(targets.len())).min(limits::FAN_OUT);
    let (online, offline): (Vec<_>, Vec<_>) =
        targets.into_iter().partition(|id| job.is_inherited || server.reach(id).is_some());
    let job = Arc::new(job);
    let each = move |(id, is_online): (NodeId, bool)| take_turn(server.clone(), job.clone(), id, is_online);
    let turns = |ids: Vec<NodeId>, is_online| stream::iter(ids).map(move |id| (id, is_online)).map(each.clone());
    turns(offline, false).buffer_unordered(limits::FAN_OUT).chain(turns(online, true).buffer_unordered(at_once))
}

async fn take_turn(server: Arc<Server>, job: Arc<Job>, id: NodeId, was_online: bool) -> (NodeId, Outcome) {
    let (attempt, reach) = (job.attempt(&server, &id), server.reach(&id).filter(|_| !job.is_inherited));
    // A machine whose server has died under the job is on its way to another.
    let is_online = was_online && (reach.is_some() || (attempt.is_some() && server.is_between_servers(&id)));
    let passed_over = match () {
        () if job.is_inherited => None,
        () if !is_online => Some(Outcome::NoAnswer("it is not connected".into())),
        () if job.open.as_ref().is_some_and(|job| job.is_cancelled()) => {
            Some(Outcome::Skipped("the job was cancelled".into()))
        }
        () => job.has_failed.load(SeqCst).then(|| Outcome::Skipped("an earlier machine of the batch failed".into())),
    };
    let outcome = match (passed_over, attempt) {
        (Some(outcome), Some(attempt)) => attempt.settle(&server, outcome).await,
        (Some(outcome), None) => outcome,
        (None, attempt) => {
            let outcome = first_word(server, id.clone(), reach, job.clone(), attempt).await;
            job.has_failed.fetch_or(job.order.batch.is_some() && !outcome.succeeded(), SeqCst);
            outcome
        }
    };
    (id, outcome)
}

/// The outcome, or the reason why it is late. The work has a task of its own, so giving up on it does not end it.
async fn first_word(
    server: Arc<Server>,
    id: NodeId,
    reach: Option<Reach>,
    job: Arc<Job>,
    attempt: Option<Arc<Attempt>>,
) -> Outcome {
    let (patience, allowed) =
        (job.timeout + attempt.as_ref().map_or(Duration::ZERO, |_| WIND_DOWN_TIME), show_duration(job.timeout));
    let advice = attempt
        .as_ref()
        .map(|attempt| format!("; `fleetd jobs show {}` will have its result", attempt.job.id))
        .unwrap_or_default();
    let (tell, told) = oneshot::channel();
    let lost = Outcome::NoAnswer(format!("the link was lost{advice}"));
    tokio::spawn(async move {
        let mut outcome = match reach {
            Some(reach) => delivery::start(&server, &reach, &id, &job, attempt.as_ref(), false).await,
            None => lost.clone(),
        };
        let Some(attempt) = attempt else { return drop(tell.send(outcome)) };
        let mut tell = Some(tell);
        if matches!(outcome, Outcome::NoAnswer(_)) {
            if job.work.time_without_link().is_zero() {
                attempt.pass_output(job::Stream::Notice, "the link was lost; waiting for the machine to come back\n");
            }
            let mut recovery = Box::pin(attempt.recover(&server, Some(&job)));
            outcome = match timeout(RELINK_TIME + job.work.time_without_link(), &mut recovery).await {
                Ok(outcome) => outcome,
                Err(_) => {
                    tell.take_if(|_| server.reach(&id).is_none()).map(|tell| tell.send(lost));
                    recovery.await
                }
            };
        }
        let outcome = attempt.settle(&server, outcome).await;
        tell.map(|tell| tell.send(outcome));
    });
    match timeout(patience, told).await {
        Ok(told) => told.unwrap_or_else(|_| Outcome::Error("the server hit a bug; see its log".into())),
        Err(_) => Outcome::NoAnswer(format!("it did not answer within {allowed}, and may still be working{advice}")),
    }
}
