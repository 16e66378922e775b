//! One step of a job on one machine. The server that has the link takes it, and a lost link is `NoAnswer`.

use std::sync::Arc;
use std::time::Duration;

use fleetd_shared::job::JobId;
use fleetd_shared::names::NodeId;
use fleetd_shared::state::Call;
use fleetd_shared::wire::{Reply, Request};

use super::attempt::{Attempt, unless_ended};
use super::exchange::{self, Halt};
use super::peers::PeerRequest;
use super::{Job, JobSpec, Jobs, Work};
use crate::api::{Cause, Outcome};
use crate::error::Result;
use crate::links::{Link, Reach};
use crate::revisions::Revision;

impl Jobs {
    /// With `may_have_begun`, the agent is asked first, and if it has the job, its result is collected.
    pub(super) async fn start(
        &self,
        reach: &Reach,
        machine: &NodeId,
        job: &Job,
        attempt: Option<&Arc<Attempt>>,
        may_have_begun: bool,
    ) -> Outcome {
        match (reach, attempt) {
            (Reach::Here(link), None) => self.perform(link, job, None).await,
            (Reach::Here(link), Some(attempt)) => {
                if may_have_begun && !Box::pin(exchange::has_not_begun(link, &attempt.info.id)).await {
                    return self.collect(reach, attempt).await;
                }
                exchange::passing_on_cancel(link, attempt, self.perform(link, job, Some(attempt))).await
            }
            (Reach::Through(other), _) => {
                let timeout = attempt.map_or(job.spec.timeout, |attempt| attempt.time_left());
                let spec = Box::new(JobSpec { timeout, ..job.spec.clone() });
                let info = attempt.map(|attempt| Box::new(attempt.info.clone()));
                self.peers.ask(*other, machine, PeerRequest::Start { spec, info, may_have_begun }).await
            }
        }
    }

    /// A job that has not begun by now never will.
    pub(super) async fn collect(&self, reach: &Reach, attempt: &Attempt) -> Outcome {
        attempt.also_mask(Box::pin(self.earlier_revisions(&attempt.machine)).await);
        let link = match reach {
            Reach::Here(link) => link,
            Reach::Through(other) => {
                return self
                    .peers
                    .ask(*other, &attempt.machine, PeerRequest::Collect(attempt.info.clone().into()))
                    .await;
            }
        };
        let is_open = || self.runs.open(&link.id).is_some_and(|open| open.info.id == attempt.info.id);
        // The agent lets go of the result once the job has it, so the machine's own record must have it first.
        if is_open() {
            let _turn = link.run_turn.lock().await;
            if is_open() && Box::pin(self.collect_open_run(link)).await.is_err() {
                return Halt::Lost.into();
            }
        }
        // A patch that has failed is undone, so it matters whether it has touched the machine at all.
        let is_unbegun =
            attempt.info.cause == Cause::Patch && Box::pin(exchange::has_not_begun(link, &attempt.info.id)).await;
        let collecting = Box::pin(exchange::collect(link, attempt.info.id.clone()));
        match exchange::passing_on_cancel(link, attempt, collecting).await {
            None => Halt::Lost.into(),
            Some((Outcome::Error(_), _)) if is_unbegun => Outcome::Skipped("it never reached the machine".into()),
            Some((outcome, _)) => outcome,
        }
    }

    /// Tells the agent that it need no longer hold the job's result.
    pub(super) async fn release(&self, machine: &NodeId, job: JobId) {
        match self.links.reach(machine) {
            Some(Reach::Here(link)) => drop(exchange::ask(&link, Request::Forget(job)).await),
            Some(Reach::Through(other)) => drop(self.peers.ask(other, machine, PeerRequest::Release(job)).await),
            None => {}
        }
    }

    /// Has the machine run its health checks afresh, and often for `time`. When this returns true, no result in its
    /// facts is from before the call without being marked as stale, unless its agent is too old to mark them.
    pub async fn recheck(&self, machine: &NodeId, time: Duration) -> bool {
        match self.links.reach(machine) {
            None => false,
            Some(Reach::Through(other)) => {
                self.peers.ask(other, machine, PeerRequest::Recheck(time)).await.succeeded()
                    && self.store.catch_up().await.is_ok()
            }
            Some(Reach::Here(link)) => {
                match exchange::ask(&link, Request::Recheck { for_ms: time.as_millis() as u64 }).await {
                    Ok(Reply::Finished(report)) => self.links.take_services(&link, &report).await.is_ok(),
                    Err(Halt::Error(_)) => {
                        self.registry.facts.get(machine).is_some_and(|it| it.report.verdict_ms.is_none())
                    }
                    _ => false,
                }
            }
        }
    }

    /// For a machine that is known to be off, or to have another name now. An agent that still runs dials again.
    pub async fn disconnect(&self, machine: &NodeId) -> Result<()> {
        self.links.close(machine);
        if let Some(Reach::Through(other)) = self.links.reach(machine) {
            self.peers.ask(other, machine, PeerRequest::Disconnect).await;
        }
        Ok(self.links.forget_presence(machine).await?)
    }

    async fn perform(&self, link: &Link, job: &Job, attempt: Option<&Arc<Attempt>>) -> Outcome {
        let own = self.registry.revisions.of_or_empty(&link.id);
        let files = job.files_in_place_of(&own);
        let mut outcome = match &job.spec.work {
            Work::Run(wanted) => Box::pin(self.run_states(link, files, wanted, attempt)).await,
            Work::UpdateMine => Box::pin(self.update_mine(link)).await.map(|()| true.into()).into(),
            Work::RotateKey => Box::pin(self.rotate_key(link)).await.unwrap_or_else(Outcome::from),
            Work::UpgradeAgent { patience } => {
                Box::pin(self.upgrade_agent(link, &job.spec, *patience, attempt)).await.unwrap_or_else(Outcome::from)
            }
            Work::Reboot(call) | Work::Patch(call) => match unless_ended(attempt, link.run_turn.lock()).await {
                Ok(_turn) => exchange::outcome_of(link, attempt, call).await,
                Err(ended) => Halt::from(ended).into(),
            },
            Work::Host(call) => {
                let outcome = exchange::outcome_of(link, attempt, call).await;
                if job.spec.work.may_change_grains() {
                    Box::pin(self.refresh_grains(link)).await;
                }
                outcome
            }
            question => Box::pin(self.answer(link, files.as_ref().unwrap_or(&own), question)).await,
        };
        self.registry.mask(&link.id, &own, &mut outcome);
        outcome
    }

    /// The outcome of work that changes nothing, with secrets masked.
    pub(super) async fn answer(&self, link: &Link, revision: &Arc<Revision>, work: &Work) -> Outcome {
        let mut outcome = match work {
            Work::Ping => exchange::outcome_of(link, None, &Call::new("test.ping")).await,
            Work::Host(call) => exchange::outcome_of(link, None, call).await,
            Work::ReadMine(call) => self.read_mine(&link.id, revision, call).into(),
            Work::Show(query, pillar) => {
                match Box::pin(self.show(link, revision, query.clone(), pillar.as_ref())).await {
                    Ok(value) => Outcome::Value { value, success: true },
                    Err(halt) => halt.into(),
                }
            }
            Work::Run(_)
            | Work::Reboot(_)
            | Work::Patch(_)
            | Work::UpdateMine
            | Work::RotateKey
            | Work::UpgradeAgent { .. } => Outcome::Error("that function cannot be used here".into()),
        };
        self.registry.mask(&link.id, revision, &mut outcome);
        outcome
    }

    /// After something that may have changed the machine's grains, so that the next target sees them.
    pub(super) async fn refresh_grains(&self, link: &Link) {
        if let Ok(Reply::Ready { grains }) = exchange::ask(link, Request::Grains).await
            && let Err(error) = self.links.take_grains(link, &grains).await
        {
            log::warn!("{}: {error:#}", link.id);
        }
    }
}
