//! What a viewer sees: outcomes and the ids of states. Arguments, output, diffs and the reasons for failures can hold
//! anything from the pillar or from a machine's files, which no masking could recognise, so they take an operator.

use fleetd_shared::signatures::StateSignature;
use fleetd_shared::state::StateResult;
use serde_json::{Value, json};

use crate::api::{
    Action, AuditEntry, Changes, GitStatus, JobDetails, JobInfo, MachineStatus, MemberState, Outcome, ProblemKind,
    Role, RolloutDetails, RolloutInfo, RunSummary, ScheduleInfo, Stage, Status,
};

const HIDDEN: &str = "<only operators see this>";
/// How the note on a machine that failed in a rollout starts. The reason comes after a colon.
pub(crate) const FAILED_IN_ROLLOUT: &str = "it failed in rollout";

/// An answer that a viewer may ask for, and that has more in it for an operator.
pub(crate) trait HasContent: Sized {
    fn hide_content(&mut self);

    fn seen_by(mut self, role: Role) -> Self {
        if role < Role::Operator {
            self.hide_content();
        }
        self
    }
}

impl<T: HasContent> HasContent for Vec<T> {
    fn hide_content(&mut self) {
        self.iter_mut().for_each(T::hide_content);
    }
}

impl<T: HasContent> HasContent for Option<T> {
    fn hide_content(&mut self) {
        self.iter_mut().for_each(T::hide_content);
    }
}

fn hide(text: &mut String) {
    if !text.is_empty() {
        *text = HIDDEN.into();
    }
}

/// Keeps what comes before the first colon, which says what failed.
fn hide_reason(text: &mut String) {
    if let Some((what, _)) = text.split_once(": ") {
        *text = format!("{what}: {HIDDEN}");
    }
}

/// The states that failed in a run, as the reason for a machine's failure.
fn failure_of(run: Option<&RunSummary>) -> String {
    run.filter(|run| !run.errors.is_empty()).map_or(HIDDEN.into(), RunSummary::failure_text)
}

impl HasContent for StateResult {
    fn hide_content(&mut self) {
        // A name is often a command. The number keeps apart the results of one id that has several names.
        if self.name != self.id {
            self.name = format!("<name {}>", self.number);
        }
        hide(&mut self.comment);
        self.warnings.iter_mut().for_each(hide);
        if !self.changes.is_empty() {
            self.changes = [("changes".into(), HIDDEN.into())].into_iter().collect();
        }
    }
}

impl HasContent for Outcome {
    fn hide_content(&mut self) {
        match self {
            Self::Value { value, .. } => {
                *value = match value.get("retcode").and_then(Value::as_i64) {
                    Some(code) => json!({"retcode": code, "stdout": HIDDEN, "stderr": ""}),
                    None => HIDDEN.into(),
                }
            }
            Self::States(results) => results.hide_content(),
            Self::Mistakes(_) => *self = Self::Error(format!("its states do not compile: {HIDDEN}")),
            Self::Error(reason) => hide(reason),
            // These are the server's own words.
            Self::NoAnswer(_) | Self::Skipped(_) => {}
        }
    }
}

impl HasContent for JobInfo {
    fn hide_content(&mut self) {
        hide(&mut self.arguments);
    }
}

impl HasContent for JobDetails {
    fn hide_content(&mut self) {
        self.job.hide_content();
        self.results.values_mut().for_each(Option::hide_content);
    }
}

impl HasContent for Changes {
    fn hide_content(&mut self) {
        self.changes.iter_mut().for_each(|change| change.result.hide_content());
    }
}

impl HasContent for ScheduleInfo {
    fn hide_content(&mut self) {
        hide(&mut self.arguments);
        self.last.iter_mut().flat_map(|last| &mut last.error).for_each(hide);
    }
}

impl HasContent for GitStatus {
    fn hide_content(&mut self) {
        self.fetch_failure.iter_mut().for_each(|failure| hide(&mut failure.error));
        self.latest.iter_mut().for_each(|latest| latest.mistakes.clear());
    }
}

impl HasContent for RunSummary {
    fn hide_content(&mut self) {
        for error in &mut self.errors {
            // That of a state reads `FUNCTION ID: COMMENT`.
            let names_state = error.split(' ').next().and_then(StateSignature::find).is_some() && error.contains(": ");
            if names_state { hide_reason(error) } else { hide(error) }
        }
    }
}

impl HasContent for MachineStatus {
    fn hide_content(&mut self) {
        self.last_run.hide_content();
        if self.stage == Stage::Failed {
            self.detail = Some(failure_of(self.last_run.as_ref()));
        }
        for problem in &mut self.problems {
            match problem.kind {
                ProblemKind::FailedRun => problem.reason = failure_of(self.last_run.as_ref()),
                ProblemKind::FailedGuest => hide(&mut problem.reason),
                _ => {}
            }
        }
        self.notes.iter_mut().filter(|note| note.starts_with(FAILED_IN_ROLLOUT)).for_each(hide_reason);
    }
}

impl HasContent for Status {
    fn hide_content(&mut self) {
        self.machines.hide_content();
    }
}

impl HasContent for RolloutInfo {
    fn hide_content(&mut self) {
        self.reason.iter_mut().for_each(hide_reason);
        if self.job.is_some() {
            self.message.iter_mut().for_each(hide_arguments);
        }
    }
}

impl HasContent for RolloutDetails {
    fn hide_content(&mut self) {
        self.rollout.hide_content();
        for member in &mut self.machines {
            member.run.hide_content();
            member.critical_checks.iter_mut().for_each(|check| hide(&mut check.output));
            member.undo.iter_mut().flat_map(|undo| &mut undo.problem).for_each(hide);
            if member.state == MemberState::Failed {
                member.detail = Some(failure_of(member.run.as_ref()));
            }
        }
    }
}

impl HasContent for AuditEntry {
    fn hide_content(&mut self) {
        if self.action != Action::Run {
            return;
        }
        // It reads `job ID, FUNCTION ARGUMENTS`, or has no job.
        let call_at = self.detail.find(", ").filter(|_| self.detail.starts_with("job ")).map_or(0, |at| at + 2);
        let mut call = self.detail.split_off(call_at);
        hide_arguments(&mut call);
        self.detail += &call;
    }
}

/// In a function's name that is followed by its arguments.
fn hide_arguments(call: &mut String) {
    if let Some((function, _)) = call.split_once(' ') {
        *call = format!("{function} {HIDDEN}");
    }
}
