//! What is wrong with one machine, and since when. It reads no clock and does no I/O.

use fleetd_shared::check::{CheckResult, Health, LINK_CHECK};
use fleetd_shared::signatures::StateSignature;
use fleetd_shared::text::{abridge, counted};
use jiff::Timestamp;

use crate::api::{KeyState, Liveness, MachineProblem, MachineStatus, Member, PatchResult, ProblemKind, Stage};
use crate::facts::Facts;
use crate::jobs::RunState;
use crate::keys::Enrolment;

/// Of a state's id in a summary.
const ID_LENGTH: usize = 100;

/// All that a machine's problems are read from.
pub(crate) struct Evidence<'a> {
    /// Before any rollout has changed its stage.
    pub status: &'a MachineStatus,
    pub member: Option<&'a Member>,
    pub facts: Option<&'a Facts>,
    pub runs: &'a RunState,
    pub enrolment: Option<&'a Enrolment>,
    pub is_declared: bool,
    /// When it was switched on and did not call home, or when the rollout in which it failed stopped.
    pub guest_failed_at: Option<Timestamp>,
}

impl Evidence<'_> {
    /// The worst first.
    pub fn problems(&self) -> Vec<MachineProblem> {
        let others =
            [self.failed_run(), self.failed_guest(), self.offline(), self.failed_patch(), self.key(), self.drift()];
        let mut problems: Vec<MachineProblem> = others.into_iter().flatten().chain(self.checks()).collect();
        problems.sort_by_key(|problem| problem.kind);
        problems
    }

    fn failed_run(&self) -> Option<MachineProblem> {
        let run = self.status.last_run.as_ref()?;
        let summary = match split_failed_state(run.errors.first()?) {
            Some((state, _)) => format!("the state {} failed", abridge(state, ID_LENGTH)),
            None => "the states did not compile, or did not finish".into(),
        };
        let since = self.runs.failing_since.or(Some(run.finished));
        Some(MachineProblem { kind: ProblemKind::FailedRun, summary, reason: run.failure_text(), since })
    }

    fn failed_guest(&self) -> Option<MachineProblem> {
        let reason = self.status.detail.clone().filter(|_| self.status.stage == Stage::Failed)?;
        if self.status.last_run.as_ref().is_some_and(|run| run.failure_text() == reason) {
            return None;
        }
        let summary = "the guest could not be made, changed or started".into();
        Some(MachineProblem { kind: ProblemKind::FailedGuest, summary, reason, since: self.guest_failed_at })
    }

    /// Not while it is expected to be away: in maintenance, switched off, booting, or just after the server's start.
    fn offline(&self) -> Option<MachineProblem> {
        use Stage::{Booting, Cloning, Configuring, Destroying, Stopped};
        let member = self.member.filter(|member| member.health_of(None) != Health::Maintenance)?;
        let is_away = member.checks.iter().any(|check| check.id == LINK_CHECK && check.status == Health::Critical);
        if !is_away || matches!(self.status.stage, Booting | Cloning | Configuring | Destroying | Stopped) {
            return None;
        }
        let summary =
            if member.status == Some(Liveness::Left) { "the agent was stopped" } else { "the agent does not answer" };
        let reason = self.status.detail.clone().filter(|_| self.status.stage == Stage::Offline).unwrap_or_default();
        Some(MachineProblem {
            kind: ProblemKind::Offline,
            summary: summary.into(),
            reason,
            since: self.status.last_seen,
        })
    }

    fn failed_patch(&self) -> Option<MachineProblem> {
        let patch = self.status.last_patch.as_ref()?;
        let summary = match patch.result {
            PatchResult::Succeeded => return None,
            PatchResult::Failed => "the last patch failed",
            PatchResult::Undone => "the last patch failed, and was undone",
        };
        let reason = format!("see rollout {}", patch.rollout);
        Some(MachineProblem {
            kind: ProblemKind::FailedPatch,
            summary: summary.into(),
            reason,
            since: Some(patch.time),
        })
    }

    /// A stranger's key that someone has rejected is dealt with. Anyone can send a second key, so that counts only while
    /// the machine's own agent is away, as after a reinstall.
    fn key(&self) -> Option<MachineProblem> {
        let keys = &self.enrolment?.keys;
        let first_seen = |state| keys.iter().find(|key| key.state == state).map(|key| key.first_seen);
        let is_away = self.status.agent != Some(Liveness::Alive);
        let (summary, since) = match (first_seen(KeyState::Pending), first_seen(KeyState::Denied)) {
            (Some(since), _) => ("a key waits to be accepted", Some(since)),
            (_, Some(since)) if is_away => ("a second key claims the name", Some(since)),
            _ if self.status.stage == Stage::Refused && self.is_declared => ("the key is rejected or revoked", None),
            _ => return None,
        };
        Some(MachineProblem { kind: ProblemKind::Key, summary: summary.into(), reason: String::new(), since })
    }

    /// A check finds the states that failed in the last run too, and those are no news.
    fn drift(&self) -> Option<MachineProblem> {
        let drift = self.status.drift.as_ref().filter(|drift| drift.states > 0 && !drift.enforced)?;
        if self.status.last_run.as_ref().is_some_and(|run| !run.errors.is_empty()) {
            return None;
        }
        Some(MachineProblem {
            kind: ProblemKind::Drift,
            summary: format!("{} drifted", counted(drift.states, "state")),
            reason: drift.ids.join(", "),
            since: self.runs.drifting_since.or(Some(drift.checked)),
        })
    }

    /// What a silent agent last said may no longer be so, and what is in maintenance is expected to fail.
    fn checks(&self) -> Vec<MachineProblem> {
        let (Some(member), Some(facts)) = (self.member, self.facts) else { return Vec::new() };
        if member.status != Some(Liveness::Alive) {
            return Vec::new();
        }
        let is_in_maintenance = |check: &CheckResult| {
            let mut windows = member.checks.iter().filter(|window| window.status == Health::Maintenance);
            windows.any(|window| window.service.is_none() || window.service == check.service)
        };
        let problem = |check: &CheckResult| {
            let kind = match check.status {
                Health::Critical => ProblemKind::CriticalCheck,
                Health::Warning => ProblemKind::WarningCheck,
                Health::Passing | Health::Maintenance => return None,
            };
            let since = facts.unwell_since.get(&check.id).map(|(_, since)| *since);
            let has_yet_to_run = check.stale && since.is_none();
            (!has_yet_to_run && !is_in_maintenance(check)).then(|| MachineProblem {
                kind,
                summary: format!("the check {} is {}", check.id, check.status.name()),
                reason: check.output.clone(),
                since,
            })
        };
        facts.report.checks.iter().filter_map(problem).collect()
    }
}

/// The state and the reason, if the error is a state's. That reads `FUNCTION ID: REASON`.
pub(crate) fn split_failed_state(error: &str) -> Option<(&str, &str)> {
    let (state, reason) = error.split_once(": ")?;
    StateSignature::find(state.split(' ').next()?).map(|_| (state, reason))
}
