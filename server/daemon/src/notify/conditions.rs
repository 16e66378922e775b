//! What is worth telling about the fleet as it is now. It reads no clock and does no I/O.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use fleetd_provision::fleet::notify::EventKind;
use fleetd_shared::limits;
use fleetd_shared::names::NodeId;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::backups::BackupReport;
use super::message::minute;
use super::summary::{self, EndedRollout};
use crate::api::{Drift, GitStatus, Liveness, RolloutKind, RunSummary, TokenInfo};

/// Time for a backup that is due to be made, also by a server that has just started.
const BACKUP_TIME: Duration = Duration::from_secs(30 * 60);

#[derive(Default)]
pub(super) struct Observed {
    /// The oldest first.
    pub rollouts: Vec<Arc<EndedRollout>>,
    pub machines: Vec<MachineView>,
    pub keys: Vec<PendingKey>,
    pub tokens: Vec<TokenInfo>,
    pub backups: Vec<(String, Arc<BackupReport>)>,
    pub git: Option<GitStatus>,
}

pub(super) struct MachineView {
    pub id: NodeId,
    pub liveness: Liveness,
    /// Its server has just started or stopped, or fleetd is changing or starting its VM.
    pub is_expected_back: bool,
    /// It is in maintenance, fleetd has switched it off, or it has its turn in a rollout.
    pub is_worked_on: bool,
    pub failed_run: Option<RunSummary>,
    pub drift: Option<Drift>,
}

pub(super) struct PendingKey {
    pub id: NodeId,
    pub from: IpAddr,
    pub is_proven: bool,
    pub is_declared: bool,
}

/// One line of a message.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Item {
    pub name: String,
    pub detail: String,
}

/// Something that is so at present.
#[derive(Debug, Clone)]
pub(super) struct Condition {
    pub kind: EventKind,
    /// What it is about, among those of its kind.
    pub subject: String,
    /// When this changes, a new episode begins.
    pub version: String,
    pub item: Item,
    /// Set for the two kinds that are about a rollout.
    pub rollout: Option<Arc<EndedRollout>>,
    /// The revision that brought it about, where that is known.
    pub revision: Option<u64>,
    /// How long it must last before it is told. That of a machine that is down is the destination's to choose.
    pub delay: Duration,
    /// It is expected for now, so it neither begins an episode nor ends one.
    pub is_excused: bool,
    /// Anyone who can reach the server can bring it about.
    pub is_from_stranger: bool,
    /// The subject of the last rollout in which this machine had a turn and failed.
    pub failed_in: Option<String>,
}

impl Condition {
    pub fn new(kind: EventKind, subject: impl ToString, detail: impl Into<String>) -> Self {
        Self {
            kind,
            subject: subject.to_string(),
            version: String::new(),
            item: Item { name: subject.to_string(), detail: detail.into() },
            rollout: None,
            revision: None,
            delay: Duration::ZERO,
            is_excused: false,
            is_from_stranger: false,
            failed_in: None,
        }
    }
}

pub(super) fn conditions(observed: &Observed, now: Timestamp) -> Vec<Condition> {
    let mut found = of_rollouts(&observed.rollouts);
    for machine in &observed.machines {
        let failed_in = observed.rollouts.iter().rfind(|rollout| rollout.stopped_by.contains(&machine.id));
        found.extend(of_machine(machine, failed_in.map(|rollout| subject_of(rollout))));
    }
    found.extend(observed.keys.iter().map(of_key));
    found.extend(observed.tokens.iter().filter_map(|token| of_token(token, now)));
    found.extend(observed.backups.iter().filter_map(|(server, report)| of_backups(server, report, now)));
    found.extend(observed.git.iter().flat_map(of_branch));
    found
}

fn is_scheduled(rollout: &EndedRollout) -> bool {
    rollout.summary.kind == RolloutKind::Call && rollout.summary.author.starts_with("schedule ")
}

/// A schedule may start a rollout each minute, so those that end the same way in a row are one episode.
fn subject_of(rollout: &EndedRollout) -> String {
    if is_scheduled(rollout) { rollout.summary.author.clone() } else { rollout.summary.id.to_string() }
}

fn of_rollouts(rollouts: &[Arc<EndedRollout>]) -> Vec<Condition> {
    let mut subjects = BTreeSet::new();
    let mut found = Vec::new();
    let worth_telling = rollouts.iter().filter(|rollout| rollout.is_worth_telling());
    for rollout in worth_telling.rev().filter(|rollout| subjects.insert(subject_of(rollout))) {
        let kind = if rollout.has_failed { EventKind::RolloutFailed } else { EventKind::RolloutSucceeded };
        found.push(Condition {
            // One that is resumed ends again.
            version: if is_scheduled(rollout) { String::new() } else { rollout.ended.to_string() },
            rollout: Some(rollout.clone()),
            revision: rollout.summary.revision,
            ..Condition::new(kind, subject_of(rollout), "")
        });
    }
    found.reverse();
    found
}

fn of_machine(machine: &MachineView, failed_in: Option<String>) -> Vec<Condition> {
    let about = |kind, detail: String| Condition {
        is_excused: machine.is_worked_on,
        failed_in: failed_in.clone(),
        ..Condition::new(kind, &machine.id, detail)
    };
    let mut found = Vec::new();
    if machine.liveness != Liveness::Alive {
        let how =
            if machine.liveness == Liveness::Left { "its agent was stopped" } else { "its agent does not answer" };
        let is_excused = machine.is_worked_on || machine.is_expected_back;
        found.push(Condition { is_excused, ..about(EventKind::MachineDown, how.into()) });
    }
    if let Some(run) = &machine.failed_run {
        let (version, revision) = (run.revision.to_string(), Some(run.revision));
        found.push(Condition { version, revision, ..about(EventKind::RunFailed, summary::failed_run(run)) });
    }
    if let Some(drift) = &machine.drift {
        // A check finds the states that failed in the last run, and those are no news.
        let is_excused = machine.is_worked_on || machine.failed_run.is_some();
        found.push(Condition { is_excused, ..about(EventKind::Drift, summary::drift(drift)) });
    }
    found
}

fn of_key(key: &PendingKey) -> Condition {
    let proof = if key.is_proven { "with its token" } else { "with no token" };
    let mut condition = Condition::new(EventKind::KeyPending, &key.id, format!("from {}, {proof}", key.from));
    condition.version = proof.into();
    condition.is_from_stranger = !key.is_proven;
    // A stranger chooses the name, and could make it a sentence or a web address.
    if !key.is_proven && !key.is_declared {
        condition.item.name = "an undeclared machine".into();
    }
    condition
}

fn of_token(token: &TokenInfo, now: Timestamp) -> Option<Condition> {
    let expires =
        token.expires.filter(|time| (now..now + limits::API_TOKEN_NOTICE).contains(time) && !token.disabled)?;
    let condition = Condition::new(EventKind::TokenExpiring, &token.name, format!("it expires {}", minute(expires)));
    Some(Condition { version: expires.to_string(), ..condition })
}

fn of_backups(server: &str, report: &BackupReport, now: Timestamp) -> Option<Condition> {
    let is_due = report.last.is_none_or(|last| last.checked_add(report.interval).is_ok_and(|due| due < now));
    let (what, delay) = match (report.has_failed, is_due) {
        (true, _) => ("the backup failed", Duration::ZERO),
        (false, true) => ("the backup is overdue", BACKUP_TIME),
        (false, false) => return None,
    };
    let last = report.last.map_or("there is none yet".into(), |last| format!("the last is from {}", minute(last)));
    Some(Condition { delay, ..Condition::new(EventKind::BackupMissed, server, format!("{what}, and {last}")) })
}

/// What the next fetch may mend is told only once that has failed too.
fn of_branch(status: &GitStatus) -> Vec<Condition> {
    let two_fetches = 2 * Duration::from_secs(status.branch.every_seconds);
    let mut found = Vec::new();
    if status.fetch_failure.is_some() {
        let condition = Condition::new(EventKind::GitFailed, &status.branch.name, "the branch cannot be fetched");
        found.push(Condition { delay: two_fetches, ..condition });
    }
    if let Some(latest) = status.latest.as_ref().filter(|it| it.state.is_failure() || it.state.needs_approval()) {
        let kind = if latest.state.is_failure() { EventKind::GitFailed } else { EventKind::GitWaiting };
        found.push(Condition {
            delay: if latest.is_retried { two_fetches } else { Duration::ZERO },
            ..Condition::new(kind, format!("commit {}", latest.commit.short_id()), latest.standing())
        });
    }
    found
}

#[cfg(test)]
mod tests;
