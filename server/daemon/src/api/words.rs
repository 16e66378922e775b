//! How plans and results are put into words, in the terminal and in the console alike.

use fleetd_provision::plan::{Impact, VmPlan};
use fleetd_provision::vm::{GuestKind, Operation};
use fleetd_shared::names::NodeId;
use fleetd_shared::state::{StateResult, scalar_text};
use fleetd_shared::text::{counted, json_name};
use fleetd_shared::yaml::{self, Node};
use jiff::Timestamp;
use serde::Serialize;
use serde_json::Value;

use super::{
    HistoryEntry, JobInfo, MachineStatus, Outcome, Phase, Plan, PlannedHook, RevisionInfo, RolloutInfo, RolloutKind,
    RolloutMember, RolloutTally, RunSummary, Safeguards, Sequence, Tally, Undo,
};

/// A longer list of machines ends in a count.
const NAMES_LISTED: usize = 10;
/// Of a longer sequence, the middle batches are summed up.
const BATCHES_LISTED: usize = 10;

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

/// Like `80ms`, `2.5s` or `3m20s`.
pub fn duration_text(milliseconds: u64) -> String {
    let seconds = milliseconds / 1000;
    match seconds {
        0 => format!("{milliseconds}ms"),
        1..60 => format!("{seconds}.{}s", milliseconds % 1000 / 100),
        60..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        _ => format!("{}h{:02}m", seconds / 3600, seconds % 3600 / 60),
    }
}

/// Like `a, b`, or for many, `a, b, c and 40 more`.
pub fn names<'a>(ids: impl IntoIterator<Item = &'a NodeId>) -> String {
    let mut ids = ids.into_iter();
    let listed: Vec<&str> = ids.by_ref().take(NAMES_LISTED).map(NodeId::as_str).collect();
    match ids.count() {
        0 => listed.join(", "),
        more => format!("{} and {more} more", listed.join(", ")),
    }
}

/// One line of a rollout's order.
pub struct SequenceStep {
    /// Like `at once` or `batch 2`.
    pub label: String,
    pub machines: String,
}

/// A few lines, however large the fleet is. There are none if there is no order to speak of.
pub fn sequence_steps(Sequence { at_once, batches, last }: &Sequence) -> Vec<SequenceStep> {
    let in_batches: usize = batches.iter().map(Vec::len).sum();
    let is_one_machine = in_batches == 1 && at_once.is_empty() && last.is_empty();
    if in_batches == 0 || is_one_machine {
        return Vec::new();
    }
    let batch = |index: usize| SequenceStep { label: format!("batch {}", index + 1), machines: names(&batches[index]) };

    let mut steps = Vec::new();
    if !at_once.is_empty() {
        steps.push(SequenceStep { label: "at once".into(), machines: names(at_once) });
    }
    if batches.len() <= BATCHES_LISTED {
        steps.extend((0..batches.len()).map(batch));
    } else {
        let middle = BATCHES_LISTED - 2..batches.len() - 1;
        let machines = batches[middle.clone()].iter().map(Vec::len).sum();
        steps.extend((0..middle.start).map(batch));
        steps.push(SequenceStep {
            label: format!("batches {}-{}", middle.start + 1, middle.end),
            machines: counted(machines, "machine"),
        });
        steps.push(batch(middle.end));
    }
    if !last.is_empty() {
        steps.push(SequenceStep { label: "last".into(), machines: format!("{} (off or offline)", names(last)) });
    }
    steps
}

pub fn value_text(value: &Value) -> String {
    scalar_text(value).unwrap_or_else(|| yaml::emit(&Node::from_json(value)))
}

pub fn is_notable(result: &StateResult) -> bool {
    result.failed() || result.changed() || !result.warnings.is_empty()
}

pub fn states_summary(results: &[StateResult]) -> String {
    history_summary(results, 0)
}

/// For a run from a machine's history, which counts some states that it does not list.
pub fn history_summary(results: &[StateResult], unlisted: usize) -> String {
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
        counted(results.len() + unlisted, "state"),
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

/// Like `2 VMs and 1 container`.
pub fn counted_guests(kinds: impl IntoIterator<Item = GuestKind>) -> String {
    let (vms, containers): (Vec<_>, Vec<_>) = kinds.into_iter().partition(|kind| *kind == GuestKind::Vm);
    match (counted(vms.len(), "VM"), counted(containers.len(), "container")) {
        (only, _) if containers.is_empty() => only,
        (_, only) if vms.is_empty() => only,
        (vms, containers) => format!("{vms} and {containers}"),
    }
}

/// A mark and a verb.
pub fn vm_change(plan: &VmPlan) -> (&'static str, &'static str) {
    match plan.operation {
        Some(Operation::Create) => ("+", "create"),
        Some(Operation::Import) => ("+", "import"),
        Some(Operation::Rebuild) if !plan.is_destructive() => ("+", "create"),
        Some(Operation::Reinstall | Operation::Rebuild) => ("±", "rebuild"),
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
            Tally { failed: 0, skipped: 0, .. } => "succeeded",
            _ if self.cancelled => "cancelled",
            Tally { failed: 0, .. } => "stopped",
            _ => "failed",
        }
    }
}

/// Adds those that are not zero.
fn with_counts(mut text: String, counts: &[(usize, &str)]) -> String {
    for (count, what) in counts.iter().filter(|(count, _)| *count > 0) {
        text += &format!(", {count} {what}");
    }
    text
}

impl Tally {
    pub fn total(&self) -> usize {
        self.awaited + self.succeeded + self.failed + self.skipped
    }

    /// Like `1 succeeded, 1 failed, 2 skipped`.
    pub fn text(&self) -> String {
        let others = [(self.failed, "failed"), (self.skipped, "skipped"), (self.awaited, "to go")];
        with_counts(format!("{} succeeded", self.succeeded), &others)
    }
}

impl RunSummary {
    /// A line for each failure that it lists, and a count of the rest.
    pub fn failure_text(&self) -> String {
        match self.failed.saturating_sub(self.errors.len()) {
            0 => self.errors.join("\n"),
            more => format!("{}\nand {more} more", self.errors.join("\n")),
        }
    }
}

impl RevisionInfo {
    /// Like `1a2b3c4d5e6f+modified`. Empty for a revision that did not come from git.
    pub fn commit_text(&self) -> String {
        let mark = if self.modified { "+modified" } else { "" };
        format!("{:.12}{mark}", self.commit.as_deref().unwrap_or_default())
    }
}

impl HistoryEntry {
    /// Like `3`, or `3 (1 applied)` if that is not how many have run it.
    pub fn machines_text(&self) -> String {
        if self.applied == self.machines {
            return self.machines.to_string();
        }
        format!("{} ({} applied)", self.machines, self.applied)
    }
}

impl MachineStatus {
    /// Like `3`, or `3 (ran 2)` while its last run was of another revision.
    pub fn revision_text(&self) -> String {
        let Some(assigned) = self.revision else { return String::new() };
        match &self.last_run {
            Some(run) if run.revision != assigned => format!("{assigned} (ran {})", run.revision),
            _ => assigned.to_string(),
        }
    }
}

impl RolloutKind {
    /// The others run a command.
    pub fn changes_revision(self) -> bool {
        matches!(self, Self::Apply | Self::Rollback)
    }
}

impl RolloutInfo {
    /// Like `apply of revision 3`, or `reboot`.
    pub fn subject(&self) -> String {
        match (self.kind, self.revision) {
            (RolloutKind::Apply, Some(revision)) => format!("apply of revision {revision}"),
            (RolloutKind::Rollback, Some(revision)) => format!("rollback to revision {revision}"),
            (kind, _) => word(&kind),
        }
    }
}

impl RolloutTally {
    pub fn total(&self) -> usize {
        self.waiting + self.in_progress + self.done + self.failed + self.offline + self.skipped
    }

    /// Like `1 done, 1 failed, 2 waiting`.
    pub fn text(&self) -> String {
        let others = [
            (self.failed, "failed"),
            (self.in_progress, "in progress"),
            (self.waiting, "waiting"),
            (self.offline, "offline"),
            (self.skipped, "skipped"),
        ];
        with_counts(format!("{} done", self.done), &others)
    }
}

impl RolloutMember {
    /// Its state, or `undone` for one that has failed and gone back.
    pub fn state_text(&self) -> String {
        let is_undone = !self.state.is_in_progress() && self.undo.as_ref().is_some_and(|undo| undo.is_undone);
        if is_undone { "undone".into() } else { word(&self.state) }
    }
}

impl Undo {
    pub fn text(&self) -> String {
        let problem = self.problem.as_deref().unwrap_or_default();
        let back =
            self.revision.map_or("It was put back".into(), |revision| format!("It is back on revision {revision}"));
        match (self.is_undone, self.is_well) {
            (false, _) => format!("It was not put back: {problem}"),
            (true, true) => format!("{back}, and is well again."),
            (true, false) => format!("{back}, but is not known to be well: {problem}"),
        }
    }
}

impl Safeguards {
    /// A sentence each.
    pub fn notes(&self) -> Vec<String> {
        let hook_note = |PlannedHook { phase, hook, machines }: &PlannedHook| {
            let when = if *phase == Phase::Pre { "Before" } else { "After" };
            let place = if hook.on.is_empty() { "that machine".into() } else { names(&hook.on) };
            format!("{when} the turn of {}: {} on {place}.", names(machines), hook.states.join(", "))
        };
        let policies = [
            (&self.restore, "goes back to a snapshot, which discards all that it has written meanwhile"),
            (&self.rollback, "goes back to its previous revision"),
            (&self.cannot_roll_back, "stays as it is, since only `on_failure: restore` undoes a patch"),
        ];
        let policies = policies.into_iter().filter(|(machines, _)| !machines.is_empty());
        let policy_notes = policies.map(|(machines, fate)| match &machines[..] {
            [id] => format!("If {id} fails, it {fate}."),
            _ => format!("If one of {} fails, it {fate}.", names(machines)),
        });
        let node_notes = self.nodes.iter().map(|(machine, plan)| plan.text(machine));
        node_notes.chain(self.hooks.iter().map(hook_note)).chain(policy_notes).collect()
    }
}

impl Plan {
    /// What applying does that neither the VMs' changes nor the dry runs show, a sentence each.
    pub fn notes(&self) -> Vec<String> {
        let mut notes = self.safeguards.notes();
        let leaving = self.vms.iter().filter(|vm| vm.operation == Some(Operation::Destroy));
        let leaving: Vec<&NodeId> = leaving.map(|vm| &vm.id).collect();
        match leaving[..] {
            [] => {}
            [id] => notes.push(format!("{id} keeps its revision until it is destroyed or declared again.")),
            _ => notes
                .push(format!("{} keep their revision until they are destroyed or declared again.", names(leaving))),
        }
        for id in &self.overtakes {
            notes.push(format!("This overtakes rollout {id}, which is not finished and then stops."));
        }
        notes
    }

    /// Whether applying would do nothing, as far as can be seen.
    pub fn is_empty(&self) -> bool {
        self.networks.is_empty() && self.vms.iter().all(|vm| vm.operation.is_none()) && !self.changes_software()
    }

    /// Whether a state, a hook or a playbook would change a machine.
    pub fn changes_software(&self) -> bool {
        let is_idle = |outcome: &Outcome| outcome.is_quiet() || matches!(outcome, Outcome::Skipped(_));
        !self.playbooks.is_empty() || !self.safeguards.hooks.is_empty() || !self.states.values().all(is_idle)
    }

    pub fn notable_vms(&self) -> impl Iterator<Item = &VmPlan> {
        self.vms.iter().filter(|vm| vm.operation.is_some() || vm.note.is_some() || !vm.changes.is_empty())
    }

    pub fn summary(&self) -> String {
        let guests = |is_meant: &dyn Fn(&VmPlan) -> bool, what| {
            let count = |kind| self.vms.iter().filter(|vm| vm.kind == kind && is_meant(vm)).count();
            Vec::from([GuestKind::Vm, GuestKind::Container].map(|kind| (count(kind), kind.noun(), what)))
        };
        let with = |operation, what| guests(&|vm| vm.operation == Some(operation), what);
        let needs_rebuild = |vm: &VmPlan| vm.changes.iter().any(|change| change.impact == Impact::NeedsRebuild);
        let results = || {
            self.states
                .values()
                .flat_map(|outcome| if let Outcome::States(results) = outcome { &results[..] } else { &[] })
        };
        let unseen = self.states.values().filter(|outcome| !matches!(outcome, Outcome::States(_))).count();
        let of_sites = [
            with(Operation::Create, "to create"),
            vec![(self.networks.len(), "network", "to create")],
            with(Operation::Import, "to import"),
            with(Operation::Update, "to change"),
            with(Operation::Reboot, "to restart"),
            with(Operation::Reinstall, "to rebuild"),
            with(Operation::Rebuild, "to make again"),
            with(Operation::Destroy, "to destroy"),
            guests(&needs_rebuild, "left for a rebuild"),
            guests(&|vm| vm.unknown, "unknown"),
        ];
        let of_software = [
            (results().filter(|result| result.result.is_none()).count(), "state", "to change"),
            (results().filter(|result| StateResult::failed(result)).count(), "state", "failing"),
            (self.playbooks.len(), "playbook", "to run"),
            (self.safeguards.hooks.iter().map(|hook| hook.machines.len()).sum(), "hook", "to run"),
            (unseen, "machine", "not previewed"),
        ];
        let parts = [&of_sites.concat()[..], &of_software].concat();
        let parts: Vec<String> = parts
            .iter()
            .filter(|(count, ..)| *count > 0)
            .map(|(count, noun, what)| format!("{} {what}", counted(*count, noun)))
            .collect();
        if parts.is_empty() { "No changes.".into() } else { format!("Plan: {}.", parts.join(", ")) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn order(machines: usize, batch_size: usize) -> Vec<String> {
        let ids: Vec<NodeId> = (1..=machines).map(|number| format!("m{number}").parse().unwrap()).collect();
        let sequence = Sequence { batches: ids.chunks(batch_size).map(Vec::from).collect(), ..Sequence::default() };
        sequence_steps(&sequence).iter().map(|step| format!("{}: {}", step.label, step.machines)).collect()
    }

    #[test]
    fn an_order_is_shown_in_a_few_lines_and_not_at_all_for_one_machine() {
        assert!(order(0, 1).is_empty() && order(1, 1).is_empty());
        assert_eq!(order(3, 2), ["batch 1: m1, m2", "batch 2: m3"]);
        assert_eq!(order(1000, 1)[7..], ["batch 8: m8", "batches 9-999: 991 machines", "batch 1000: m1000"]);
        assert!(order(1000, 1000)[0].ends_with("m9, m10 and 990 more"));
    }

    #[test]
    fn a_duration_has_two_units_at_most() {
        assert_eq!([80, 2599, 200_000, 3_900_000].map(duration_text), ["80ms", "2.5s", "3m20s", "1h05m"]);
    }
}
