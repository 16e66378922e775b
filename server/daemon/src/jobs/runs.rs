//! Each machine's state run in progress, and its last full one. A run is on record before it starts, so whichever
//! server has the link afterwards can collect its result.

use std::sync::Arc;

use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::digest::Digest;
use fleetd_shared::job::JobId;
use fleetd_shared::limits;
use fleetd_shared::names::NodeId;
use fleetd_shared::state::StateResult;
use fleetd_shared::text::abridge;
use fleetd_store::{Record, Store, Table, Touched};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::api::{Cause, Drift, JobInfo, Outcome, RolloutId, RunSummary, Tally};
use crate::error::Result;

const ERRORS_KEPT: usize = 5;
const SNAPSHOTS_KEPT: usize = 16;
/// Losing the link is seldom the run's own doing, so it is forgiven more often than stopping the agent.
const LINK_LOSSES: u32 = 10;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct RunState {
    #[serde(flatten)]
    pub last: Option<LastRun>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub open: Option<Box<OpenRun>>,
    /// The latest run that nobody called for, for the fleet's list of jobs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub latest: Option<Box<JobInfo>>,
    /// The snapshots whose secrets its files may hold: that of its last clean, full run, and those that ran since.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) applied: Vec<Digest>,
    /// The end of the first of the failed runs in a row that `last` is one of.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failing_since: Option<Timestamp>,
    /// The first of the checks in a row that found drift.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub drifting_since: Option<Timestamp>,
    /// Whether its latest real run was a clean, full one.
    is_clean: bool,
    /// In a row, since a run last reached its end.
    agent_stops: u32,
    link_losses: u32,
}

impl Record for RunState {
    type Key = NodeId;
    const TABLE: &'static str = "runs";
}

/// A machine's last full run of its own revision.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct LastRun {
    pub boot: String,
    /// The latest rollout whose request this run answers.
    #[serde(rename = "order")]
    pub rollout: RolloutId,
    pub summary: RunSummary,
    /// A later run clears it.
    pub drift: Option<Drift>,
}

/// A run whose result is not stored yet.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct OpenRun {
    pub info: JobInfo,
    pub boot: String,
    /// What was compiled, and so whose secrets the result may hold.
    pub snapshot: Option<Digest>,
    pub is_dry_run: bool,
    /// Set for a full, real run of the machine's own revision, which becomes its last run.
    pub answers: Option<RolloutId>,
    /// What it had reported when its link was lost. The agent has the rest, unless the machine goes back to a snapshot.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reported: Option<Outcome>,
}

impl OpenRun {
    pub fn is_own(&self) -> bool {
        self.info.cause.is_own()
    }
}

/// How a run ended.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Ending {
    /// With success or not.
    Finished,
    AgentStopped,
    LinkLost,
}

impl RunState {
    pub(super) fn latest_job(&self) -> Option<&JobId> {
        self.open.as_ref().map(|open| &open.info.id).or(self.latest.as_ref().map(|latest| &latest.id))
    }

    /// False if another run is open.
    fn begin(&mut self, run: &OpenRun) -> bool {
        if let Some(open) = &self.open {
            return **open == *run;
        }
        self.open = Some(Box::new(run.clone()));
        let Some(snapshot) = run.snapshot.filter(|_| !run.is_dry_run) else { return true };
        if std::mem::take(&mut self.is_clean) {
            self.applied = self.applied.pop().into_iter().collect();
        }
        self.applied.retain(|earlier| *earlier != snapshot);
        if self.applied.len() == SNAPSHOTS_KEPT {
            self.applied.remove(1);
        }
        self.applied.push(snapshot);
        true
    }

    /// Makes the run that this rollout asked for due again, if it has failed.
    pub fn retry(&mut self, rollout: RolloutId) {
        if let Some(last) = self.last.as_mut().filter(|last| last.rollout == rollout && !last.summary.errors.is_empty())
        {
            last.rollout = RolloutId::default();
        }
    }

    /// Ends the open run. One that was cut short leaves the last run as it was, so it is due again, unless a state had
    /// already failed, or that has happened too often. `boot` is the one that the machine is in now.
    pub fn end(&mut self, outcome: &Outcome, ending: Ending, is_cancelled: bool, boot: &str, now: Timestamp) {
        let Some(open) = self.open.take() else { return };
        let is_own = open.is_own();
        let OpenRun { mut info, boot: mut boot_served, answers, is_dry_run, .. } = *open;
        if is_own {
            info.tally = Tally::of(1, [outcome]);
            info.duration_ms = Some(info.elapsed_ms(now));
            info.cancelled = is_cancelled;
            self.latest = Some(Box::new(info.clone()));
        }
        match ending {
            Ending::Finished => {}
            _ if !is_own => return,
            Ending::AgentStopped => self.agent_stops += 1,
            Ending::LinkLost => self.link_losses += 1,
        }
        let is_given_up = self.agent_stops as usize >= limits::RUN_TRIES || self.link_losses >= LINK_LOSSES;
        let mut errors = failures(outcome);
        if is_given_up {
            let tries = self.agent_stops + self.link_losses;
            errors.push(format!(
                "the run was cut short {tries} times in a row, and is not tried again until `fleetd apply`"
            ));
            // If it is the run that restarts the machine, the run at boot would go on without end.
            boot_served = boot.into();
        }
        if ending == Ending::Finished || is_given_up {
            self.agent_stops = 0;
            self.link_losses = 0;
        } else if !is_cancelled && !has_failed_state(outcome) {
            return;
        }
        if let Some((rollout, revision)) = answers.zip(info.revision) {
            self.is_clean = errors.is_empty();
            self.failing_since = (!self.is_clean).then(|| self.failing_since.unwrap_or(now));
            self.drifting_since = None;
            let summary = summary(outcome, errors, revision, info.id, now);
            self.last = Some(LastRun { boot: boot_served, rollout, summary, drift: None });
        }
        if let Some(last) = self.last.as_mut().filter(|_| info.cause == Cause::Drift) {
            let found = drift(outcome, !is_dry_run, now);
            self.drifting_since = (found.states > 0).then(|| self.drifting_since.unwrap_or(now));
            last.drift = Some(found);
        }
    }
}

/// The entry that says why a run was cut short is no state of the user's.
fn has_failed_state(outcome: &Outcome) -> bool {
    outcome.states().iter().any(|result| result.failed() && result.function != super::exchange::INTERRUPTED)
}

/// One line for each thing that went wrong.
pub(crate) fn failures(outcome: &Outcome) -> Vec<String> {
    match outcome {
        Outcome::Value { success: true, .. } => Vec::new(),
        Outcome::Value { value, .. } => match value.get("retcode") {
            Some(code) if code == 0 => vec!["the command succeeded, but some of its output is left out".into()],
            Some(code) => vec![format!("the command exited with {code}{}", last_words(|stream| value.get(stream)))],
            None => vec!["the function failed".into()],
        },
        Outcome::Error(reason) | Outcome::NoAnswer(reason) | Outcome::Skipped(reason) => vec![reason.clone()],
        Outcome::Mistakes(mistakes) => mistakes.iter().map(Diagnostic::one_line).collect(),
        Outcome::States(results) => results.iter().filter(|result| result.failed()).map(state_failure).collect(),
    }
}

/// It reads `FUNCTION ID: REASON`.
fn state_failure(result: &StateResult) -> String {
    let StateResult { function, id, name, comment, changes, .. } = result;
    let said = last_words(|stream| changes.get(stream));
    match changes.get("retcode") {
        // That comment only repeats the command, and a long one would leave no room for the reason.
        Some(code) if *comment == format!("Command \"{name}\" run") => {
            format!("{function} {id}: exited with {code}{said}")
        }
        Some(code) => format!("{function} {id}: {comment}: exited with {code}{said}"),
        None => format!("{function} {id}: {comment}{said}"),
    }
}

/// A colon and the last line of a command's stderr, or else of its stdout. Empty if it said nothing.
fn last_words<'a>(output: impl Fn(&str) -> Option<&'a Value>) -> String {
    let last_line = |stream: &str| output(stream)?.as_str()?.lines().rfind(|line| !line.trim().is_empty());
    last_line("stderr").or_else(|| last_line("stdout")).map(|line| format!(": {line}")).unwrap_or_default()
}

pub(super) fn summary(outcome: &Outcome, errors: Vec<String>, revision: u64, job: JobId, now: Timestamp) -> RunSummary {
    let results = outcome.states();
    RunSummary {
        revision,
        finished: now,
        states: results.len(),
        changed: results.iter().filter(|result| result.changed() && !result.failed()).count(),
        failed: results.iter().filter(|result| result.failed()).count(),
        errors: errors.iter().take(ERRORS_KEPT).map(|error| abridge(error, 1000).into()).collect(),
        job: Some(job),
    }
}

fn drift(outcome: &Outcome, enforced: bool, now: Timestamp) -> Drift {
    let ids: Vec<&str> = match outcome {
        Outcome::States(results) => {
            results.iter().filter(|result| result.changed() || result.failed()).map(|result| &*result.id).collect()
        }
        _ => vec!["(the check itself failed; see `fleetd plan`)"],
    };
    let shown = ids.iter().take(ERRORS_KEPT).map(|id| abridge(id, 200).into()).collect();
    Drift { checked: now, states: ids.len(), ids: shown, enforced }
}

pub(crate) struct Runs(Table<RunState>);

impl Runs {
    pub(super) async fn load(store: &Store) -> Result<Self> {
        Ok(Self(Table::load(store).await?))
    }

    pub fn get(&self, id: &NodeId) -> Option<Arc<RunState>> {
        self.0.get(id)
    }

    pub fn all(&self) -> Vec<(NodeId, Arc<RunState>)> {
        self.0.all()
    }

    pub fn watch(&self) -> Arc<Touched<NodeId>> {
        self.0.watch()
    }

    pub(super) fn open(&self, id: &NodeId) -> Option<OpenRun> {
        self.get(id)?.open.as_deref().cloned()
    }

    /// False if another run is open, which another server may have begun just now.
    pub(super) async fn begin(&self, id: &NodeId, run: &OpenRun) -> Result<bool> {
        Ok(self.0.update(id, |slot| slot.get_or_insert_default().begin(run)).await?)
    }

    pub async fn retry(&self, id: &NodeId, rollout: RolloutId) -> Result<()> {
        Ok(self.0.update(id, |slot| slot.iter_mut().for_each(|state| state.retry(rollout))).await?)
    }

    pub(super) async fn go_back_to(&self, id: &NodeId, run: Option<RunSummary>) -> Result<()> {
        let go_back = |state: &mut RunState| {
            state.open = None;
            (state.failing_since, state.drifting_since) = (None, None);
            state.last =
                state.last.take().zip(run.clone()).map(|(last, summary)| LastRun { summary, drift: None, ..last });
        };
        Ok(self.0.update(id, |slot| slot.iter_mut().for_each(go_back)).await?)
    }

    /// Changes the record only while this job's run is the open one.
    pub(super) async fn update_open(
        &self,
        id: &NodeId,
        job: &JobId,
        mut change: impl FnMut(&mut RunState),
    ) -> Result<()> {
        let is_open = |state: &&mut RunState| state.open.as_ref().is_some_and(|open| open.info.id == *job);
        self.0.update(id, |slot| slot.as_mut().filter(is_open).map(&mut change)).await?;
        Ok(())
    }

    pub(super) async fn remove(&self, id: &NodeId) -> Result<()> {
        Ok(self.0.remove(id).await?)
    }

    pub(super) async fn copy(&self, from: &NodeId, to: &NodeId) -> Result<()> {
        Ok(self.0.copy(from, to).await?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cut_short(state: &mut RunState, cause: Cause, ending: Ending) {
        let info = JobInfo { cause, revision: Some(1), ..JobInfo::begin("1".parse().unwrap(), "", "", "") };
        let answers = Some(RolloutId(1));
        state.open = Some(Box::new(OpenRun {
            info,
            boot: "old".into(),
            snapshot: None,
            is_dry_run: false,
            answers,
            reported: None,
        }));
        state.end(
            &Outcome::Error("the agent stopped during the state `a`".into()),
            ending,
            false,
            "new",
            Timestamp::now(),
        );
    }

    #[test]
    fn a_secret_is_remembered_until_a_clean_run_has_replaced_it() {
        let mut state = RunState::default();
        let mut run = |name: &str, outcome: Outcome| {
            let info = JobInfo { revision: Some(1), ..JobInfo::begin("1".parse().unwrap(), "", "", "") };
            let snapshot = Some(Digest::of(name));
            assert!(state.begin(&OpenRun {
                info,
                boot: String::new(),
                snapshot,
                is_dry_run: false,
                answers: Some(RolloutId(1)),
                reported: None,
            }));
            state.end(&outcome, Ending::Finished, false, "", Timestamp::now());
            state.applied.clone()
        };
        run("a", Outcome::States(Vec::new()));
        run("b", Outcome::Error("it failed before the file".into()));
        assert_eq!(run("c", Outcome::States(Vec::new())), ["a", "b", "c"].map(Digest::of));
        assert_eq!(run("d", Outcome::States(Vec::new())), ["c", "d"].map(Digest::of));
    }

    #[test]
    fn a_run_that_stops_its_agent_is_tried_a_few_times_and_has_then_failed_for_this_boot_too() {
        let mut state = RunState::default();
        for _ in 1..limits::RUN_TRIES {
            cut_short(&mut state, Cause::Apply, Ending::AgentStopped);
            cut_short(&mut state, Cause::Apply, Ending::LinkLost);
            cut_short(&mut state, Cause::Call, Ending::AgentStopped);
            assert_eq!(state.last, None);
        }
        cut_short(&mut state, Cause::Apply, Ending::AgentStopped);
        let last = state.last.unwrap();
        assert_eq!((&*last.boot, &*last.summary.errors[0]), ("new", "the agent stopped during the state `a`"));
    }
}
