//! One job on one machine, until its result is stored, however often the link breaks meanwhile.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fleetd_shared::job::{JobStart, Stream};
use fleetd_shared::limits;
use fleetd_shared::names::NodeId;
use fleetd_shared::state::StateResult;
use fleetd_shared::sync::lock;
use fleetd_shared::wire::Request;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::exchange::{self, Halt, Results};
use super::ledger::OpenJob;
use crate::api::{CallEvent, Outcome};
use crate::links::Link;
use crate::revision::Revision;
use crate::server::Server;

/// Both streams of a command at their limit, with room for the agent's notices.
const LIVE_BYTES: usize = 3 * limits::COMMAND_OUTPUT;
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

    /// Does the work, and meanwhile passes a cancellation on to the agent.
    pub async fn over<T>(&self, link: &Link, work: impl Future<Output = T>) -> T {
        let cancel = async {
            self.job.cancelled().await;
            exchange::tell(link, Request::Cancel(self.job.id.clone())).await;
            std::future::pending().await
        };
        tokio::select! {
            done = work => done,
            never = cancel => never,
        }
    }

    /// Waits for the machine to come back, and asks it what became of the job.
    pub async fn recover(&self, server: &Server) -> Outcome {
        let collect = async {
            loop {
                let news = server.links.news_of(&self.id);
                match server.links.ready(&self.id) {
                    _ if !server.is_accepted(&self.id) => {
                        return Outcome::NoAnswer("its key is no longer accepted".into());
                    }
                    None => news.await,
                    Some(link) => match self.over(&link, exchange::collect(&link, self.job.id.clone())).await {
                        Err(Halt::Lost) => sleep(RETRY_PAUSE).await,
                        Err(Halt::Error(error)) => {
                            return std::mem::take(&mut *lock(&self.before_loss)).ended_by(error);
                        }
                        collected => return collected.unwrap_or_else(Outcome::from),
                    },
                }
            }
        };
        let gone = |_| Outcome::NoAnswer("the link was lost, and the machine did not come back".into());
        timeout_at(Instant::now() + limits::LATE_RESULT_TIME, collect).await.unwrap_or_else(gone)
    }

    /// Masks the outcome and stores it. Only then may the agent let go of it.
    pub async fn settle(&self, server: &Server, outcome: &mut Outcome) {
        self.revisions.iter().for_each(|revision| revision.mask(outcome));
        let is_stored = server.jobs.settle(&self.job, &self.id, outcome).await;
        if let Some(link) = server.links.ready(&self.id).filter(|_| is_stored) {
            let forget = Request::Forget(self.job.id.clone());
            tokio::spawn(async move { exchange::tell(&link, forget).await });
        }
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
