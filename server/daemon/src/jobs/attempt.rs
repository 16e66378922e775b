//! One job on one machine, until its result is stored, however often the link breaks meanwhile.

use std::collections::HashSet;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use fleetd_shared::job::{JobId, JobStart, Stream};
use fleetd_shared::names::NodeId;
use fleetd_shared::state::StateResult;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use super::live::LiveFeed;
use super::{Job, Jobs, Work};
use crate::api::{CallEvent, JobInfo, Outcome};
use crate::registry::Registry;
use crate::revisions::Revision;

pub(super) struct Attempt {
    /// The job's, with this machine's start and revision.
    pub info: JobInfo,
    pub machine: NodeId,
    pub deadline: Instant,
    pub is_dry_run: bool,
    /// The revisions whose secrets the machine may have.
    pub revisions: Vec<Arc<Revision>>,
    /// Those that it had before. They are loaded only where they are needed.
    earlier: OnceLock<Vec<Arc<Revision>>>,
    registry: Arc<Registry>,
    live: Option<LiveFeed>,
    cancelled: watch::Receiver<HashSet<JobId>>,
}

/// Why the waiting before a run was given up.
pub(super) enum Ended {
    Cancelled,
    OutOfTime,
}

impl Jobs {
    /// For a job that may have begun already, and that is not to be started now.
    pub(super) fn attempt_to_collect(&self, info: JobInfo, machine: &NodeId, used: Option<Arc<Revision>>) -> Attempt {
        Attempt {
            info,
            machine: machine.clone(),
            deadline: Instant::now(),
            is_dry_run: false,
            revisions: used.into_iter().chain([self.registry.revisions.of_or_empty(machine)]).collect(),
            earlier: OnceLock::new(),
            registry: self.registry.clone(),
            live: None,
            cancelled: self.records.cancelled.subscribe(),
        }
    }

    pub(super) fn attempt(&self, job: &Job, mut info: JobInfo, machine: &NodeId, time: Duration) -> Arc<Attempt> {
        info.started = jiff::Timestamp::now();
        if let Work::Run(_) = job.spec.work {
            let assigned = self.registry.revisions.of(machine);
            let is_used = |revision: &Revision| job.spec.snapshot.is_none_or(|used| revision.snapshot == Some(used));
            info.revision = assigned.filter(|assigned| is_used(&assigned.revision)).map(|assigned| assigned.number);
        }
        let live = job.spec.watched_on.map(|server| self.live_feed(server, &info.id, &job.spec.work));
        Arc::new(Attempt {
            deadline: Instant::now() + time,
            is_dry_run: matches!(&job.spec.work, Work::Run(run) if run.test),
            live,
            ..self.attempt_to_collect(info, machine, job.working_copy.clone())
        })
    }
}

impl Attempt {
    pub fn time_left(&self) -> Duration {
        self.deadline.saturating_duration_since(Instant::now())
    }

    pub fn start(&self) -> JobStart {
        JobStart {
            id: self.info.id.clone(),
            timeout_ms: self.time_left().as_millis() as u64,
            live: self.live.as_ref().is_some_and(|live| live.wants_commands),
        }
    }

    pub fn is_cancelled(&self) -> bool {
        self.cancelled.borrow().contains(&self.info.id)
    }

    pub async fn cancelled(&self) {
        let _ = self.cancelled.clone().wait_for(|cancelled| cancelled.contains(&self.info.id)).await;
    }

    pub fn is_watched(&self) -> bool {
        self.live.is_some()
    }

    pub fn also_mask(&self, earlier: Vec<Arc<Revision>>) {
        self.earlier.get_or_init(|| earlier);
    }

    fn all_revisions(&self) -> impl Iterator<Item = &Arc<Revision>> {
        self.revisions.iter().chain(self.earlier.get().into_iter().flatten())
    }

    pub fn mask(&self, outcome: &mut Outcome) {
        self.all_revisions().for_each(|revision| self.registry.mask(&self.machine, revision, outcome));
    }

    pub fn pass_output(&self, stream: Stream, text: &str) {
        let Some(live) = &self.live else { return };
        let mut output = Outcome::Error(text.into());
        self.mask(&mut output);
        let Outcome::Error(text) = output else { return };
        live.pass(text.len(), CallEvent::Output { id: self.machine.clone(), stream, text });
    }

    pub fn pass_state(&self, result: &StateResult) {
        let Some(live) = &self.live else { return };
        let mut outcome = Outcome::States(vec![result.clone()]);
        self.mask(&mut outcome);
        for result in outcome.states() {
            live.pass(0, CallEvent::State { id: self.machine.clone(), result: Box::new(result.clone()) });
        }
    }
}

/// For the waiting and compiling before a run, which the agent cannot cut short.
pub(super) async fn unless_ended<T>(attempt: Option<&Arc<Attempt>>, work: impl Future<Output = T>) -> Result<T, Ended> {
    let Some(attempt) = attempt else { return Ok(work.await) };
    tokio::select! {
        biased;
        () = attempt.cancelled() => Err(Ended::Cancelled),
        done = work => Ok(done),
        () = sleep_until(attempt.deadline) => Err(Ended::OutOfTime),
    }
}
