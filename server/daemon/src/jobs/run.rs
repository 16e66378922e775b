//! One state run on one machine, whatever its cause: wait for its turn, put it on record, execute it, record its end.

use std::collections::BTreeSet;
use std::sync::Arc;

use fleetd_shared::digest::Digest;
use fleetd_shared::limits;
use fleetd_shared::names::NodeId;
use fleetd_shared::state::StateResult;
use jiff::Timestamp;

use super::attempt::{Attempt, unless_ended};
use super::exchange::{self, Halt, Results};
use super::history::{self, Entry};
use super::runs::{Ending, OpenRun, RunState, failures};
use super::{Job, JobSpec, Jobs, Run, Work};
use crate::api::{Cause, JobInfo, Outcome, RunSummary};
use crate::error::Result;
use crate::links::Link;
use crate::revisions::Revision;

/// The author of a run that nobody started.
pub(super) const NOBODY: &str = "fleetd";

impl Jobs {
    /// A highstate for the machine's reconciler, which holds the link's turn.
    pub async fn converge(&self, link: &Link, cause: Cause, is_dry_run: bool) -> Result<()> {
        let state = self.runs.get(&link.id).unwrap_or_default();
        state.latest_job().into_iter().for_each(|job| self.ids.observe(job));
        let placement = self.registry.revisions.loaded().placement.clone();
        let requested = placement.of(&link.id).map(|slot| slot.rollout);
        let answered = state.last.as_ref().map(|last| last.rollout);
        let rollout = requested.filter(|requested| *requested > answered.unwrap_or_default());
        let author = rollout.and_then(|rollout| placement.author_of(rollout)).map_or(NOBODY, String::as_str);

        let id = self.ids.for_machine(Timestamp::now(), &link.id);
        let mut info = JobInfo { cause, rollout, ..JobInfo::begin(id, "state.highstate", link.id.as_str(), author) };
        if is_dry_run {
            info.arguments = "test=True".into();
        }
        let wanted = Run::highstate(is_dry_run);
        let job = Job { spec: JobSpec::new(Work::Run(wanted.clone()), None, None)?, working_copy: None, open: None };
        let attempt = self.attempt(&job, info, &link.id, job.spec.timeout);
        let running = self.run_in_turn(link, None, &wanted, Some(&attempt));
        exchange::passing_on_cancel(link, &attempt, running).await.map(drop)
    }

    /// A run that someone called for. Without an attempt it is a plan's dry run, which is not put on record.
    pub(super) async fn run_states(
        &self,
        link: &Link,
        working_copy: Option<Arc<Revision>>,
        wanted: &Run,
        attempt: Option<&Arc<Attempt>>,
    ) -> Outcome {
        let Ok(_place) = link.run_queue.try_acquire() else {
            let waiting = limits::QUEUED_RUNS;
            return Outcome::Error(format!(
                "{waiting} state runs are already waiting for this machine; try again later"
            ));
        };
        loop {
            let turn = async {
                if attempt.is_some() {
                    self.wait_for_vm_steps(&link.id).await;
                }
                link.run_turn.lock().await
            };
            let _turn = match unless_ended(attempt, turn).await {
                Ok(turn) => turn,
                Err(ended) => return Halt::from(ended).into(),
            };
            match self.run_in_turn(link, working_copy.clone(), wanted, attempt).await {
                Ok(Some(outcome)) => return outcome,
                Ok(None) if link.is_ready() => {}
                Ok(None) => return Halt::Lost.into(),
                Err(error) => return Outcome::Error(format!("the run cannot be put on record: {error}")),
            }
        }
    }

    fn has_vm_steps(&self, machine: &NodeId) -> bool {
        self.registry.vms.get(machine).is_some_and(|record| record.holds_machine())
    }

    async fn wait_for_vm_steps(&self, machine: &NodeId) {
        let _ = self.store.changes.subscribe().wait_for(|_| !self.has_vm_steps(machine)).await;
    }

    /// `None` if something else has the machine after all, so that nothing was run.
    async fn run_in_turn(
        &self,
        link: &Link,
        working_copy: Option<Arc<Revision>>,
        wanted: &Run,
        attempt: Option<&Arc<Attempt>>,
    ) -> Result<Option<Outcome>> {
        if attempt.is_some() {
            self.collect_open_run(link).await?;
        }
        let _slot = self.running.acquire().await;
        let assigned = self.registry.revisions.of(&link.id);
        // As in an apply: it would run the top file without its own states, pillar and tags.
        let declares_it = |revision: &Revision| revision.fleet.machines.contains_key(&link.id);
        if self.registry.vms.get(&link.id).is_some() && working_copy.as_deref().is_some_and(|it| !declares_it(it)) {
            let reason = "the files no longer declare this VM; declare it again, or run this outside the directory";
            return Ok(Some(Outcome::Error(reason.into())));
        }
        let Some(revision) = working_copy.or_else(|| Some(assigned.as_ref()?.revision.clone())) else {
            let advice = "run this in the fleet directory, or `fleetd publish` there";
            return Ok(Some(Outcome::Error(format!("no revision has been published for this machine; {advice}"))));
        };
        let assigned = assigned.filter(|assigned| assigned.revision.snapshot == revision.snapshot);
        let answers = assigned.as_ref().filter(|_| !wanted.test && wanted.is_full()).map(|assigned| assigned.rollout);
        let open = attempt.map(|attempt| OpenRun {
            info: JobInfo { revision: assigned.map(|assigned| assigned.number), ..attempt.info.clone() },
            boot: link.boot().id,
            snapshot: revision.snapshot,
            is_dry_run: wanted.test,
            answers,
            reported: None,
        });
        if let Some(open) = &open
            && !self.begin_run(link, open).await?
        {
            return Ok(None);
        }

        if let Some(attempt) = attempt.filter(|attempt| attempt.is_watched()) {
            attempt.also_mask(self.earlier_revisions(&link.id).await);
        }
        let mut results = Results::default();
        let executed = self.execute(link, &revision, wanted, answers.is_some(), attempt, &mut results).await;
        if let (Err(Halt::Lost), Some(open)) = (&executed, &open) {
            self.keep_reported(&link.id, &revision, open, results.until_link_was_lost()).await;
        }
        let Some((mut outcome, ending)) = results.conclude(executed) else { return Ok(Some(Halt::Lost.into())) };
        self.mask_run(&link.id, &revision, &mut outcome).await;
        // If the store is down, the run stays open, and the machine's reconciler collects it later.
        if let Some(open) = &open
            && let Err(error) = self.end_run(link, open, &outcome, ending).await
        {
            error.log("record a run's end");
        }
        Ok(Some(outcome))
    }

    async fn keep_reported(&self, machine: &NodeId, used: &Revision, open: &OpenRun, mut reported: Outcome) {
        self.mask_run(machine, used, &mut reported).await;
        let reported = Some(history::within_limit(&reported));
        let keep = |state: &mut RunState| state.open.iter_mut().for_each(|open| open.reported = reported.clone());
        if let Err(error) = self.runs.update_open(machine, &open.info.id, keep).await {
            error.log("record how far a run had come");
        }
    }

    /// For a machine whose disks are as they were after `run`. What an open run did is gone, and only its record stays.
    pub async fn go_back_to(&self, machine: &NodeId, run: Option<RunSummary>) -> Result<()> {
        if let Some(open) = self.runs.open(machine).filter(OpenRun::is_own) {
            let outcome = open.reported.unwrap_or_else(|| Outcome::Error(exchange::NEVER_REPORTED.into()));
            self.history.add(machine, &Entry::new(open.info, &outcome, open.is_dry_run, Timestamp::now())).await?;
        }
        self.runs.go_back_to(machine, run).await
    }

    /// The leader records a VM's steps and then looks for a run. This records the run and then looks for steps. So at
    /// least one of the two sees the other, even on another server.
    async fn begin_run(&self, link: &Link, open: &OpenRun) -> Result<bool> {
        if !self.registry.keys.is_accepted(&link.id) || !self.runs.begin(&link.id, open).await? {
            return Ok(false);
        }
        if self.has_vm_steps(&link.id) {
            self.withdraw_run(link, open).await?;
            return Ok(false);
        }
        Ok(true)
    }

    async fn withdraw_run(&self, link: &Link, open: &OpenRun) -> Result<()> {
        self.runs.update_open(&link.id, &open.info.id, |state| state.open = None).await
    }

    /// Asks the agent what became of a run whose link or server was lost. The caller holds the link's turn.
    pub async fn collect_open_run(&self, link: &Link) -> Result<()> {
        let Some(open) = self.runs.open(&link.id) else { return Ok(()) };
        if exchange::has_not_begun(link, &open.info.id).await {
            return self.withdraw_run(link, &open).await;
        }
        let used = self.open_working_copy(open.snapshot).await.unwrap_or_default();
        let attempt = self.attempt_to_collect(open.info.clone(), &link.id, used);
        let collecting = exchange::collect(link, open.info.id.clone());
        let Some((mut outcome, ending)) = exchange::passing_on_cancel(link, &attempt, collecting).await else {
            return Ok(());
        };
        self.mask_run(&link.id, &attempt.revisions[0], &mut outcome).await;
        self.end_run(link, &open, &outcome, ending).await
    }

    async fn mask_run(&self, machine: &NodeId, used: &Revision, outcome: &mut Outcome) {
        self.registry.mask(machine, used, outcome);
        if !outcome.is_quiet() {
            self.earlier_revisions(machine)
                .await
                .iter()
                .for_each(|revision| self.registry.mask(machine, revision, outcome));
        }
    }

    /// The old side of a diff may hold a secret that only one of these has.
    pub(super) async fn earlier_revisions(&self, machine: &NodeId) -> Vec<Arc<Revision>> {
        let revisions = &self.registry.revisions;
        let state = self.runs.get(machine).unwrap_or_default();
        let last = state.last.as_ref().and_then(|last| revisions.info(last.summary.revision));
        let snapshots: BTreeSet<Digest> =
            last.map(|last| last.snapshot).into_iter().chain(state.applied.clone()).collect();
        let mut earlier = vec![revisions.of_or_empty(machine)];
        for snapshot in snapshots {
            earlier.extend(revisions.open(snapshot).await.ok());
        }
        earlier
    }

    async fn end_run(&self, link: &Link, open: &OpenRun, outcome: &Outcome, ending: Ending) -> Result<()> {
        if !open.is_dry_run {
            if outcome.states().iter().any(StateResult::changed) {
                self.refresh_grains(link).await;
            }
            self.refresh_mine(link).await;
        }
        let (job, now) = (&open.info.id, Timestamp::now());
        let cancelled = self.records.is_cancelled(job);
        if open.is_own() && self.registry.keys.is_accepted(&link.id) {
            let info = JobInfo { cancelled, ..open.info.clone() };
            self.history.add(&link.id, &Entry::new(info, outcome, open.is_dry_run, now)).await?;
        }
        let boot = link.boot().id;
        self.runs.update_open(&link.id, job, |state| state.end(outcome, ending, cancelled, &boot, now)).await?;
        log_end(&link.id, open, outcome);
        if open.is_own() {
            self.release(&link.id, job.clone()).await;
        }
        Ok(())
    }
}

fn log_end(machine: &NodeId, open: &OpenRun, outcome: &Outcome) {
    let Some(revision) = open.answers.and(open.info.revision) else { return };
    let changed = outcome.states().iter().filter(|result| result.changed()).count();
    match failures(outcome).first() {
        Some(error) => {
            log::warn!("{machine} did not reach revision {revision}: {}", fleetd_shared::text::abridge(error, 1000))
        }
        None if changed > 0 => log::info!("{machine} reached revision {revision}, with {changed} changed"),
        None => {}
    }
}
