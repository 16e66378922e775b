//! Takes a job to its machines, whichever servers they are linked to, and sees to it that each gets one result.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use fleetd_shared::job;
use fleetd_shared::limits;
use fleetd_shared::names::NodeId;
use fleetd_shared::units::show_duration;
use futures_util::{Stream, StreamExt, stream};
use jiff::Timestamp;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::attempt::Attempt;
use super::history::Entry;
use super::records::OpenJob;
use super::{Job, Jobs};
use crate::api::Outcome;
use crate::error::Result;

/// How long an agent has to end a job that is out of time, and to say so.
const WIND_DOWN_TIME: Duration = Duration::from_secs(10);
/// How long a machine that has lost its link is waited for, and may still start a job that it never got.
const RELINK_TIME: Duration = Duration::from_secs(60);
/// Keeps an agent that breaks off every stream, or a store that is down, from making us spin.
const RETRY_PAUSE: Duration = Duration::from_secs(1);
const NOT_CONNECTED: &str = "it is not connected";

impl Jobs {
    /// All at once. Every target gets exactly one outcome, and one that is offline gets it first.
    pub fn dispatch(self: Arc<Self>, job: Job, mut targets: Vec<NodeId>) -> impl Stream<Item = (NodeId, Outcome)> {
        targets.sort_by_cached_key(|id| self.links.reach(id).is_some());
        let job = Arc::new(job);
        let each = move |id: NodeId| {
            let (jobs, job) = (self.clone(), job.clone());
            async move {
                // A machine whose server has died under the job is on its way to another.
                let is_moving = job.open.is_some() && jobs.links.is_between_servers(&id);
                let outcome = match jobs.links.reach(&id).is_some() || is_moving {
                    true => jobs.run_on(job, id.clone(), false).await,
                    false => jobs.pass_over_offline(&job, &id).await,
                };
                (id, outcome)
            }
        };
        stream::iter(targets).map(each).buffer_unordered(limits::FAN_OUT)
    }

    pub async fn pass_over_offline(self: &Arc<Self>, job: &Job, machine: &NodeId) -> Outcome {
        self.pass_over(job, machine, Outcome::NoAnswer(NOT_CONNECTED.into())).await
    }

    /// Gives a machine that never got the job this outcome.
    pub async fn pass_over(self: &Arc<Self>, job: &Job, machine: &NodeId, outcome: Outcome) -> Outcome {
        match &job.open {
            Some(open) => self.store_result(open, machine, outcome, None).await,
            None => outcome,
        }
    }

    /// The outcome, or the reason why it is late. The work has a task of its own, so giving up on it does not end it.
    pub async fn run_on(self: Arc<Self>, job: Arc<Job>, machine: NodeId, may_have_begun: bool) -> Outcome {
        if !may_have_begun && job.id().is_some_and(|id| self.records.is_cancelled(id)) {
            return self.pass_over(&job, &machine, Outcome::Skipped("the job was cancelled".into())).await;
        }
        let patience = job.spec.timeout + if job.open.is_some() { WIND_DOWN_TIME } else { Duration::ZERO };
        let (report, reported) = oneshot::channel();
        tokio::spawn(self.see_through(job.clone(), machine, may_have_begun, report));
        match timeout(patience, reported).await {
            Ok(reported) => reported.unwrap_or_else(|_| Outcome::Error("the server hit a bug; see its log".into())),
            Err(_) => {
                let allowed = show_duration(job.spec.timeout);
                late(&job, &format!("it did not answer within {allowed}, and may still be working"))
            }
        }
    }

    async fn see_through(
        self: Arc<Self>,
        job: Arc<Job>,
        machine: NodeId,
        may_have_begun: bool,
        report: oneshot::Sender<Outcome>,
    ) {
        let attempt = job.open.as_ref().map(|open| self.attempt(&job, open.info.clone(), &machine, job.spec.timeout));
        let mut outcome = match self.links.reach(&machine).filter(|_| !may_have_begun) {
            Some(reach) => self.start(&reach, &machine, &job, attempt.as_ref(), false).await,
            None => late(&job, "the link was lost"),
        };
        let mut report = Some(report);
        if let Some((open, attempt)) = job.open.as_ref().zip(attempt) {
            if matches!(outcome, Outcome::NoAnswer(_)) {
                let time_away = job.spec.work.time_without_link();
                if time_away.is_zero() && !may_have_begun {
                    attempt
                        .pass_output(job::Stream::Notice, "the link was lost; waiting for the machine to come back\n");
                }
                let mut recovery = Box::pin(self.recover(open, &attempt, Some(&job)));
                outcome = match timeout(RELINK_TIME + time_away, &mut recovery).await {
                    Ok(outcome) => outcome,
                    Err(_) => {
                        if let Some(report) = report.take_if(|_| self.links.reach(&machine).is_none()) {
                            let _ = report.send(late(&job, "the link was lost"));
                        }
                        recovery.await
                    }
                };
            }
            outcome = self.store_result(open, &machine, outcome, Some(&attempt)).await;
        }
        if let Some(report) = report {
            let _ = report.send(outcome);
        }
    }

    /// Waits for the machine to come back, and asks it what became of the job. If it is back soon and never got the
    /// job, it is given `job` now.
    pub(super) async fn recover(&self, open: &OpenJob, attempt: &Arc<Attempt>, job: Option<&Job>) -> Outcome {
        let machine = &attempt.machine;
        let last_start = Instant::now() + RELINK_TIME;
        let may_start = |_: &&Job| Instant::now() < last_start.min(attempt.deadline) && !attempt.is_cancelled();
        let collect = async {
            loop {
                let mut news = std::pin::pin!(self.links.news_of(machine));
                if !self.registry.keys.is_accepted(machine) {
                    return Outcome::NoAnswer("its key is no longer accepted".into());
                }
                let Some(reach) = self.links.reach(machine) else {
                    if timeout_at(last_start, &mut news).await.is_err() {
                        open.out_of_reach.fetch_add(1, SeqCst);
                        news.await;
                        open.out_of_reach.fetch_sub(1, SeqCst);
                    }
                    continue;
                };
                let outcome = match job.filter(may_start) {
                    Some(job) => self.start(&reach, machine, job, Some(attempt), true).await,
                    None => self.collect(&reach, attempt).await,
                };
                match outcome {
                    Outcome::NoAnswer(_) => sleep(RETRY_PAUSE).await,
                    outcome => return outcome,
                }
            }
        };
        let gone = |_| Outcome::NoAnswer("the link was lost, and the machine did not come back".into());
        timeout(limits::LATE_RESULT_TIME, collect).await.unwrap_or_else(gone)
    }

    /// Masks the outcome and stores it, if need be once the store is back. Only then may the agent let go of it.
    /// Without an attempt, the machine never got the job.
    pub(super) async fn store_result(
        self: &Arc<Self>,
        job: &Arc<OpenJob>,
        machine: &NodeId,
        mut outcome: Outcome,
        attempt: Option<&Attempt>,
    ) -> Outcome {
        let entry = attempt.map(|attempt| {
            attempt.mask(&mut outcome);
            let mut entry = Entry::new(attempt.info.clone(), &outcome, attempt.is_dry_run, Timestamp::now());
            entry.info.cancelled = attempt.is_cancelled();
            entry
        });
        let stored = self.try_to_store(job, machine, &mut outcome, entry.as_ref()).await;
        let mut unsaved = stored.is_err().then(|| outcome.clone());
        let (jobs, job, machine) = (self.clone(), job.clone(), machine.clone());
        tokio::spawn(async move {
            while let Some(mut outcome) = unsaved.take() {
                sleep(RETRY_PAUSE).await;
                unsaved = jobs.try_to_store(&job, &machine, &mut outcome, entry.as_ref()).await.err().map(|_| outcome);
            }
            if entry.is_some() {
                jobs.release(&machine, job.info.id.clone()).await;
            }
        });
        outcome
    }

    async fn try_to_store(
        &self,
        job: &OpenJob,
        machine: &NodeId,
        outcome: &mut Outcome,
        entry: Option<&Entry>,
    ) -> Result<()> {
        let add_to_history = async {
            match entry.filter(|_| self.registry.keys.is_accepted(machine)) {
                Some(entry) => self.history.add(machine, entry).await,
                None => Ok(()),
            }
        };
        // Side by side, they share an fsync.
        tokio::try_join!(add_to_history, self.records.add_result(&job.info.id, machine, outcome))?;
        self.records.count(job, outcome).await;
        Ok(())
    }
}

fn late(job: &Job, reason: &str) -> Outcome {
    match job.id() {
        Some(id) => Outcome::NoAnswer(format!("{reason}; `fleetd jobs show {id}` will have its result")),
        None => Outcome::NoAnswer(reason.into()),
    }
}
