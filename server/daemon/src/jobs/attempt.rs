//! One job on one machine, until its result is stored, however often the link breaks meanwhile.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fleetd_shared::job::{JobStart, Stream};
use fleetd_shared::limits;
use fleetd_shared::names::NodeId;
use fleetd_shared::state::StateResult;
use fleetd_shared::wire::Request;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::exchange::{self, Halt, Results};
use super::ledger::OpenJob;
use super::{Job, delivery};
use crate::api::{CallEvent, Outcome};
use crate::links::Link;
use crate::revision::Revision;
use crate::server::Server;

/// Both streams of a command at their limit, with room for the agent's notices.
const LIVE_BYTES: usize = 3 * limits::COMMAND_OUTPUT;
/// How long a machine that has lost its link is waited for, and may still start a job that it never got.
pub(super) const RELINK_TIME: Duration = Duration::from_secs(60);
/// Keeps an agent that breaks off every stream from making us spin.
const RETRY_PAUSE: Duration = Duration::from_secs(1);

pub(super) struct Attempt {
    pub job: Arc<OpenJob>,
    pub id: NodeId,
    pub deadline: Instant,
    /// The revisions whose secrets the machine may have.
    pub revisions: Vec<Arc<Revision>>,
    pub watcher: Option<Watcher>,
    /// The results that came before the link was lost, in case the agent has lost them too.
    pub before_loss: Mutex<Results>,
}

/// Whoever follows a job live. It is never waited for.
pub(super) struct Watcher {
    events: mpsc::WeakSender<CallEvent>,
    wants_commands: bool,
    room: AtomicUsize,
}

impl Watcher {
    pub fn new(events: mpsc::WeakSender<CallEvent>, wants_commands: bool) -> Self {
        Self { events, wants_commands, room: LIVE_BYTES.into() }
    }

    fn pass(&self, size: usize, event: impl FnOnce() -> CallEvent) {
        let room = self.room.load(SeqCst).checked_sub(size).filter(|room| *room > 0);
        let is_sent = room.is_some() && self.events.upgrade().is_some_and(|events| events.try_send(event()).is_ok());
        self.room.store(room.filter(|_| is_sent).unwrap_or(0), SeqCst);
    }
}

impl Attempt {
    /// With no time to start anything.
    pub fn new(server: &Server, job: Arc<OpenJob>, id: &NodeId, working_copy: Option<Arc<Revision>>) -> Self {
        let revisions = working_copy.into_iter().chain([server.revisions.of_or_empty(id)]).collect();
        Self { job, id: id.clone(), deadline: Instant::now(), revisions, watcher: None, before_loss: Mutex::default() }
    }

    pub fn start(&self) -> JobStart {
        JobStart {
            id: self.job.id.clone(),
            timeout_ms: self.deadline.saturating_duration_since(Instant::now()).as_millis() as u64,
            live: self.watcher.as_ref().is_some_and(|watcher| watcher.wants_commands),
        }
    }

    pub fn pass_output(&self, stream: Stream, text: &str) {
        let event = || {
            let mut text = text.to_owned();
            self.revisions.iter().for_each(|revision| revision.vault.mask(&mut text));
            CallEvent::Output { id: self.id.clone(), stream, text }
        };
        self.watcher.iter().for_each(|watcher| watcher.pass(text.len(), event));
    }

    pub fn pass_state(&self, result: &StateResult) {
        let event = || {
            let mut result = Box::new(result.clone());
            self.revisions.iter().for_each(|revision| revision.mask_result(&mut result));
            CallEvent::State { id: self.id.clone(), result }
        };
        self.watcher.iter().for_each(|watcher| watcher.pass(0, event));
    }

    /// For an event from the server that has the link.
    pub fn pass_on(&self, event: CallEvent) {
        match event {
            CallEvent::Output { stream, text, .. } => self.pass_output(stream, &text),
            CallEvent::State { result, .. } => self.pass_state(&result),
            CallEvent::Started { .. } | CallEvent::Returned { .. } => {}
        }
    }

    /// Does the work, and meanwhile passes a cancellation on to the agent.
    pub async fn over<T>(&self, link: &Link, work: impl Future<Output = T>) -> T {
        let cancel = async {
            self.job.cancelled().await;
            let _ = exchange::ask(link, Request::Cancel(self.job.id.clone())).await;
            std::future::pending().await
        };
        tokio::select! {
            done = work => done,
            never = cancel => never,
        }
    }

    /// Waits for the machine to come back, and asks it what became of the job. If it is back soon and never got the
    /// job, it is given `job` now.
    pub async fn recover(self: &Arc<Self>, server: &Server, job: Option<&Job>) -> Outcome {
        let last_start = Instant::now() + RELINK_TIME;
        let may_start = |job: &&Job| {
            Instant::now() < last_start.min(self.deadline) && !self.job.is_cancelled() && !job.has_failed.load(SeqCst)
        };
        let collect = async {
            loop {
                let mut news = std::pin::pin!(server.links.news_of(&self.id));
                let outcome = match (server.reach(&self.id), job.filter(may_start)) {
                    _ if !server.is_accepted(&self.id) => {
                        return Outcome::NoAnswer("its key is no longer accepted".into());
                    }
                    (Some(reach), Some(job)) => delivery::start(server, &reach, &self.id, job, Some(self), true).await,
                    (Some(reach), None) => delivery::collect(server, &reach, self).await,
                    (None, _) => {
                        if timeout_at(last_start, &mut news).await.is_err() {
                            self.job.strays.fetch_add(1, SeqCst);
                            news.await;
                            self.job.strays.fetch_sub(1, SeqCst);
                        }
                        continue;
                    }
                };
                match outcome {
                    Outcome::NoAnswer(_) => sleep(RETRY_PAUSE).await,
                    outcome => return outcome,
                }
            }
        };
        let gone = |_| Outcome::NoAnswer("the link was lost, and the machine did not come back".into());
        timeout_at(Instant::now() + limits::LATE_RESULT_TIME, collect).await.unwrap_or_else(gone)
    }

    /// Masks the outcome and stores it, if need be once the store is back. Only then may the agent let go of it.
    pub async fn settle(self: &Arc<Self>, server: &Arc<Server>, mut outcome: Outcome) -> Outcome {
        self.revisions.iter().for_each(|revision| revision.mask(&mut outcome));
        let mut unsaved = server.jobs.settle(&self.job, &self.id, &mut outcome).await.is_err().then(|| outcome.clone());
        let (server, job, id) = (server.clone(), self.job.clone(), self.id.clone());
        tokio::spawn(async move {
            while let Some(mut outcome) = unsaved.take() {
                sleep(RETRY_PAUSE).await;
                unsaved = server.jobs.settle(&job, &id, &mut outcome).await.err().map(|_| outcome);
            }
            if let Some(reach) = server.reach(&id) {
                delivery::release(&server, &reach, &id, job.id.clone()).await;
            }
        });
        outcome
    }
}

/// For the waiting and compiling before a run, which the agent cannot cut short.
pub(super) async fn unless_ended<T>(attempt: Option<&Arc<Attempt>>, work: impl Future<Output = T>) -> Result<T, Halt> {
    let Some(attempt) = attempt else { return Ok(work.await) };
    tokio::select! {
        done = work => Ok(done),
        () = attempt.job.cancelled() => Err(Halt::Error("it was cancelled before any state ran".into())),
        () = sleep_until(attempt.deadline) => Err(Halt::Error("it ran out of time before any state ran".into())),
    }
}
