//! Finding jobs, among the fleet's recent ones and in the machines' histories, and what they changed.

use std::path::Path;
use std::time::Duration;

use fleetd_shared::job::JobId;
use fleetd_shared::limits;
use fleetd_shared::names::NodeId;
use fleetd_shared::state::StateResult;
use jiff::Timestamp;

use super::history::Entry;
use super::{Jobs, ids, runs};
use crate::api::{Caller, Cause, Changes, ChangesQuery, JobDetails, JobInfo, JobQuery, RunSummary, StateChange};
use crate::error::{Error, Result};

impl Jobs {
    /// The machine's last real run of its own revision that had ended by then, as far as its history has it.
    pub async fn last_run_before(&self, machine: &NodeId, time: Timestamp) -> Result<Option<RunSummary>> {
        let summary = |entry: Entry| {
            let is_own = !entry.is_dry_run && entry.info.cause.is_own();
            let finished = entry.info.started + Duration::from_millis(entry.info.duration_ms?);
            let (revision, errors) = (entry.info.revision.filter(|_| is_own)?, runs::failures(&entry.outcome));
            let listed = runs::summary(&entry.outcome, errors, revision, entry.info.id, finished);
            Some(RunSummary { states: listed.states + entry.unlisted_states, ..listed })
        };
        let runs = self.history.of(machine).await?.into_iter().filter_map(summary);
        Ok(runs.filter(|run| run.finished.as_second() <= time.as_second()).max_by_key(|run| run.finished))
    }

    /// The last job that may have changed the machine, of those that had begun by then.
    pub async fn last_change_before(&self, machine: &NodeId, time: Timestamp) -> Result<Option<JobInfo>> {
        let entries = self.history.of(machine).await?.into_iter();
        let earlier = entries.filter(|entry| entry.info.started <= time && entry.may_have_changed_machine());
        Ok(earlier.map(|entry| entry.info).max_by_key(|job| job.started))
    }

    /// The oldest first.
    pub async fn list(&self, query: &JobQuery) -> Result<Vec<JobInfo>> {
        let mut jobs = match &query.machine {
            Some(machine) => self.of_machine(machine).await?,
            None => self.recent(query.cause),
        };
        jobs.retain(|job| query.cause.is_none_or(|cause| job.cause == cause));
        jobs.sort_by(|a, b| a.id.cmp(&b.id));
        jobs.dedup_by(|a, b| a.id == b.id);
        Ok(jobs)
    }

    /// The fleet's jobs, and the latest runs of the machines' own.
    pub fn recent(&self, cause: Option<Cause>) -> Vec<JobInfo> {
        let states = self.runs.all();
        let open = states.iter().filter_map(|(_, state)| state.open.as_ref()).filter(|open| open.is_own());
        let latest = states.iter().filter_map(|(_, state)| state.latest.as_deref());
        let mut own: Vec<&JobInfo> = open.map(|open| &open.info).chain(latest).collect();
        own.retain(|job| cause.is_none_or(|cause| job.cause == cause));
        own.sort_by(|a, b| b.id.cmp(&a.id));
        let mut jobs: Vec<JobInfo> =
            own.into_iter().take(limits::JOBS).map(|job| self.with_cancellation(job)).collect();
        jobs.extend(self.records.all().map(|record| self.records.info(&record)));
        jobs.sort_by(|a, b| a.id.cmp(&b.id));
        jobs
    }

    async fn of_machine(&self, machine: &NodeId) -> Result<Vec<JobInfo>> {
        let open = self.open_run_of(machine);
        let mut jobs: Vec<JobInfo> = self.history.of(machine).await?.into_iter().map(|entry| entry.info).collect();
        if jobs.is_empty() && !self.registry.fleet_ids().contains(machine) {
            return Err(Error::not_found(format!("there is no machine {machine}"), "see `fleetd status`"));
        }
        jobs.extend(open);
        for record in self.records.unfinished().filter(|record| record.targets.contains(machine)) {
            jobs.push(self.records.info(&record));
        }
        Ok(jobs)
    }

    fn open_run_of(&self, machine: &NodeId) -> Option<JobInfo> {
        self.runs.open(machine).filter(|open| open.is_own()).map(|open| self.with_cancellation(&open.info))
    }

    fn with_cancellation(&self, job: &JobInfo) -> JobInfo {
        JobInfo { cancelled: job.cancelled || self.records.is_cancelled(&job.id), ..job.clone() }
    }

    /// With `machine`, only that one's part.
    pub async fn details(&self, id: &JobId, machine: Option<&NodeId>) -> Result<JobDetails> {
        if let Some(record) = self.records.get(id) {
            let mut details = self.records.details(&record).await?;
            details.results.retain(|target, _| machine.is_none_or(|machine| machine == target));
            if !details.results.is_empty() {
                return Ok(details);
            }
        }
        let candidates = match machine {
            Some(machine) => vec![machine.clone()],
            None => self.registry.fleet_ids().into_iter().filter(|machine| ids::may_belong_to(id, machine)).collect(),
        };
        for machine in candidates {
            let open = self.open_run_of(&machine).filter(|open| open.id == *id);
            if let Some(entry) = self.history.of(&machine).await?.into_iter().find(|entry| entry.info.id == *id) {
                let Entry { info, outcome, unlisted_states, .. } = entry;
                return Ok(JobDetails { job: info, results: [(machine, Some(outcome))].into(), unlisted_states });
            }
            if let Some(job) = open {
                return Ok(JobDetails { job, results: [(machine, None)].into(), unlisted_states: 0 });
            }
        }
        let next_step = "see `fleetd jobs list`; for one that only a machine's history still has, add --machine ID";
        Err(Error::not_found(format!("there is no job {id}"), next_step))
    }

    pub async fn cancel(&self, id: &JobId) -> Result<JobInfo> {
        let job = match self.records.get(id) {
            Some(record) => self.records.info(&record),
            None => self.details(id, None).await?.job,
        };
        if job.tally.awaited == 0 {
            return Err(Error::conflict(format!("job {id} has already ended"), format!("see `fleetd jobs show {id}`")));
        }
        self.records.cancel(id).await?;
        Ok(JobInfo { cancelled: true, ..job })
    }

    pub async fn changes(&self, query: &ChangesQuery, caller: &Caller) -> Result<Changes> {
        let target = self.registry.parse_search(&query.target, caller.role)?;
        let known = self.registry.only_in_scope(caller.scope(), self.registry.fleet_ids());
        let machines = self.registry.select_some(known, &query.target, &target, None)?;
        let oldest = query.since_ms.and_then(|ms| Timestamp::now().checked_sub(Duration::from_millis(ms)).ok());
        let mut found = Changes { changes: Vec::new(), left_out: 0 };
        for machine in machines {
            for entry in self.history.of(&machine).await? {
                if oldest.is_none_or(|oldest| entry.info.started >= oldest) {
                    let wanted =
                        entry.changes().filter(|result| query.path.as_ref().is_none_or(|path| touches(result, path)));
                    found.changes.extend(wanted.map(|result| self.describe_change(&machine, &entry.info, result)));
                }
            }
            if found.changes.len() > 2 * limits::CHANGES {
                keep_newest(&mut found);
            }
        }
        keep_newest(&mut found);
        Ok(found)
    }

    fn describe_change(&self, machine: &NodeId, job: &JobInfo, result: &StateResult) -> StateChange {
        let revision = job.revision.and_then(|number| self.registry.revisions.info(number));
        let author = match &revision {
            Some(revision) if job.author == super::run::NOBODY => &revision.author,
            _ => &job.author,
        };
        StateChange {
            machine: machine.clone(),
            time: job.started,
            job: job.id.clone(),
            cause: job.cause,
            author: author.clone(),
            revision: job.revision,
            message: revision.as_ref().and_then(|revision| revision.message.clone()),
            result: result.clone(),
        }
    }
}

/// A state names its file, and one for a folder names each file among its changes.
fn touches(result: &StateResult, path: &str) -> bool {
    let mut names = std::iter::once(&result.name).chain(result.changes.keys());
    names.any(|name| Path::new(name).starts_with(path) || Path::new(&result.name).join(name).starts_with(path))
}

fn keep_newest(found: &mut Changes) {
    found.changes.sort_by(|a, b| a.job.cmp(&b.job).then_with(|| a.machine.cmp(&b.machine)));
    let surplus = found.changes.len().saturating_sub(limits::CHANGES);
    found.changes.drain(..surplus);
    found.left_out += surplus;
}
