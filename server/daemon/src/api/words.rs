//! How plans and results are put into words, in the terminal and in the console alike.

use fleetd_provision::plan::{Impact, VmPlan};
use fleetd_provision::vm::Operation;
use fleetd_shared::state::{StateResult, scalar_text};
use fleetd_shared::text::{counted, json_name};
use fleetd_shared::yaml::{self, Node};
use jiff::Timestamp;
use serde::Serialize;
use serde_json::Value;

use super::{JobInfo, Outcome, Plan, RunSummary, Tally};

/// A plain enum's name.
pub fn word(value: &impl Serialize) -> String {
    json_name(value).replace('_', " ")
}

/// Like `5m ago`, or for a time that is clearly still to come, `in 5m`.
pub fn ago(time: Timestamp) -> String {
    let span = |seconds: i64| match seconds {
        ..120 => format!("{seconds}s"),
        120..7200 => format!("{}m", seconds / 60),
        7200..172_800 => format!("{}h", seconds / 3600),
        _ => format!("{}d", seconds / 86400),
    };
    match Timestamp::now().duration_since(time).as_secs() {
        seconds @ ..-1 => format!("in {}", span(-seconds)),
        seconds => format!("{} ago", span(seconds.max(0))),
    }
}

pub fn value_text(value: &Value) -> String {
    scalar_text(value).unwrap_or_else(|| yaml::emit(&Node::from_json(value)))
}

pub fn is_notable(result: &StateResult) -> bool {
    result.failed() || result.changed() || !result.warnings.is_empty()
}

pub fn states_summary(results: &[StateResult]) -> String {
    let count = |test: fn(&StateResult) -> bool| results.iter().filter(|result| test(result)).count();
    let counts = [
        (count(|result| result.result == Some(true) && result.changed()), "changed"),
        (count(|result| result.result.is_none()), "would change"),
        (count(StateResult::failed), "failed"),
    ];
    let parts: Vec<String> =
        counts.iter().filter(|(count, _)| *count > 0).map(|(count, what)| format!("{count} {what}")).collect();
    format!(
        "{}, {}",
        counted(results.len(), "state"),
        if parts.is_empty() { "no changes".into() } else { parts.join(", ") }
    )
}

pub fn run_text(run: &RunSummary) -> String {
    let failed = if run.failed > 0 { format!(", {} failed", run.failed) } else { String::new() };
    format!("{}, {} changed{failed}", counted(run.states, "state"), run.changed)
}

/// One entry of a state's `changes`.
pub enum Difference<'a> {
    /// A unified diff, without its empty heading.
    Diff(String),
    Line(String),
    Block(&'a str, String),
}

pub fn differences(result: &StateResult) -> impl Iterator<Item = Difference<'_>> {
    let changes = result.changes.iter().filter(|(key, value)| !["pid", "cmd"].contains(&key.as_str()) && *value != "");
    changes.map(|(key, value)| {
        let (text, old) = (value_text(value), value["old"].as_str().filter(|old| !old.is_empty()).unwrap_or("none"));
        match value["new"].as_str() {
            _ if key == "diff" => Difference::Diff(text.trim_start_matches("--- \n+++ \n").into()),
            Some(new) => Difference::Line(format!("{key}: {old} → {new}")),
            None if text.trim_end().contains('\n') || value.is_object() || value.is_array() => {
                Difference::Block(key, text)
            }
            None => Difference::Line(format!("{key}: {text}")),
        }
    })
}

/// A mark and a verb.
pub fn vm_change(plan: &VmPlan) -> (&'static str, &'static str) {
    match plan.operation {
        Some(Operation::Create) => ("+", "create"),
        Some(Operation::Import) => ("+", "import"),
        Some(Operation::Rebuild) if !plan.is_destructive() => ("+", "create"),
        Some(Operation::Rebuild) => ("±", "rebuild"),
        Some(Operation::Destroy) => ("-", "destroy"),
        Some(Operation::Reboot) => ("~", "change and restart"),
        Some(_) => ("~", "change"),
        None if plan.unknown => ("?", "unknown"),
        None => ("!", "left as it is"),
    }
}

impl Outcome {
    /// Whether these are states that all hold already.
    pub fn is_quiet(&self) -> bool {
        matches!(self, Self::States(results) if !results.iter().any(|result| result.changed() || result.failed()))
    }
}

impl JobInfo {
    pub fn standing(&self) -> &'static str {
        match self.tally {
            Tally { awaited: 1.., .. } if self.cancelled => "cancelling",
            Tally { awaited: 1.., .. } => "running",
            Tally { failed: 0, .. } => "succeeded",
            _ if self.cancelled => "cancelled",
            _ => "failed",
        }
    }
}

impl Plan {
    /// Whether applying would do nothing, as far as can be seen.
    pub fn is_empty(&self) -> bool {
        self.networks.is_empty()
            && self.playbooks.is_empty()
            && self.vms.iter().all(|vm| vm.operation.is_none())
            && self.states.values().all(|outcome| outcome.is_quiet() || matches!(outcome, Outcome::Skipped(_)))
    }

    pub fn notable_vms(&self) -> impl Iterator<Item = &VmPlan> {
        self.vms.iter().filter(|vm| vm.operation.is_some() || vm.note.is_some() || !vm.changes.is_empty())
    }

    pub fn summary(&self) -> String {
        let vms = |operation| self.vms.iter().filter(|vm| vm.operation == Some(operation)).count();
        let results = || {
            self.states
                .values()
                .flat_map(|outcome| if let Outcome::States(results) = outcome { &results[..] } else { &[] })
        };
        let unseen = self.states.values().filter(|outcome| !matches!(outcome, Outcome::States(_))).count();
        let parts = [
            (vms(Operation::Create), "VM", "to create"),
            (self.networks.len(), "network", "to create"),
            (vms(Operation::Import), "VM", "to import"),
            (vms(Operation::Update), "VM", "to change"),
            (vms(Operation::Reboot), "VM", "to restart"),
            (vms(Operation::Rebuild), "VM", "to make again"),
            (vms(Operation::Destroy), "VM", "to destroy"),
            (
                self.vms
                    .iter()
                    .filter(|vm| vm.changes.iter().any(|change| change.impact == Impact::NeedsRebuild))
                    .count(),
                "VM",
                "left for a rebuild",
            ),
            (self.vms.iter().filter(|vm| vm.unknown).count(), "VM", "unknown"),
            (results().filter(|result| result.result.is_none()).count(), "state", "to change"),
            (results().filter(|result| StateResult::failed(result)).count(), "state", "failing"),
            (self.playbooks.len(), "playbook", "to run"),
            (unseen, "machine", "not previewed"),
        ];
        let parts: Vec<String> = parts
            .iter()
            .filter(|(count, ..)| *count > 0)
            .map(|(count, noun, what)| format!("{} {what}", counted(*count, noun)))
            .collect();
        if parts.is_empty() { "No changes.".into() } else { format!("Plan: {}.", parts.join(", ")) }
    }
}
