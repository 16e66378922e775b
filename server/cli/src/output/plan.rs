//! A plan, for the person who must approve it.

use fleetd_daemon::api::{Outcome, Plan};
use fleetd_provision::plan::{Change, Impact, VmPlan};
use fleetd_provision::vm::Operation;
use fleetd_shared::state::StateResult;
use fleetd_shared::text::counted;

use super::{indent, outcome, word};

pub fn text(plan: &Plan) -> String {
    let vms =
        plan.vms.iter().filter(|vm| vm.operation.is_some() || vm.note.is_some() || !vm.changes.is_empty()).map(vm);
    let states =
        plan.states.iter().filter(|(_, outcome)| !is_quiet(outcome)).map(|(id, states)| outcome::text(id, states));
    let networks = plan.networks.iter().map(|network| format!("+ network {} on {}", network.name, network.site));
    let playbooks = plan.playbooks.iter().map(|due| format!("~ {}: run {}", due.id, due.playbook.path));
    networks.chain(vms).chain(states).chain(playbooks).chain([summary(plan)]).collect::<Vec<_>>().join("\n")
}

/// Whether applying would do nothing, as far as can be seen.
pub fn is_empty(plan: &Plan) -> bool {
    plan.networks.is_empty()
        && plan.playbooks.is_empty()
        && plan.vms.iter().all(|vm| vm.operation.is_none())
        && plan.states.values().all(is_quiet)
}

fn is_quiet(outcome: &Outcome) -> bool {
    matches!(outcome, Outcome::States(results) if !results.iter().any(|result| result.changed() || result.failed()))
}

fn vm(plan: &VmPlan) -> String {
    let (mark, what) = match plan.operation {
        Some(Operation::Create) => ("+", "create"),
        Some(Operation::Import) => ("+", "import"),
        Some(Operation::Rebuild) if !plan.is_destructive() => ("+", "create"),
        Some(Operation::Rebuild) => ("±", "rebuild"),
        Some(Operation::Destroy) => ("-", "destroy"),
        Some(Operation::Reboot) => ("~", "change and restart"),
        Some(_) => ("~", "change"),
        None if plan.unknown => ("?", "unknown"),
        None => ("!", "left as it is"),
    };
    let change = |Change { field, from, to, impact }: &Change| {
        let from = from.as_ref().map(|from| format!("{from} → ")).unwrap_or_default();
        let label = match impact {
            Impact::Live if matches!(plan.operation, Some(Operation::Create | Operation::Rebuild)) => String::new(),
            Impact::NeedsRebuild => format!("  (needs rebuild: `fleetd vm rebuild {}`)", plan.id),
            impact => format!("  ({})", word(impact)),
        };
        format!("{field:<9} {from}{to}{label}")
    };
    let lines: Vec<String> = plan.note.iter().cloned().chain(plan.changes.iter().map(change)).collect();
    format!("{mark} {} on {}: {what}\n{}", plan.id, plan.site, indent(&lines.join("\n"), 4))
}

fn summary(plan: &Plan) -> String {
    let vms = |operation| plan.vms.iter().filter(|vm| vm.operation == Some(operation)).count();
    let results = || {
        plan.states.values().flat_map(|outcome| if let Outcome::States(results) = outcome { &results[..] } else { &[] })
    };
    let unseen = plan.states.values().filter(|outcome| !matches!(outcome, Outcome::States(_))).count();
    let parts = [
        (vms(Operation::Create), "VM", "to create"),
        (plan.networks.len(), "network", "to create"),
        (vms(Operation::Import), "VM", "to import"),
        (vms(Operation::Update), "VM", "to change"),
        (vms(Operation::Reboot), "VM", "to restart"),
        (vms(Operation::Rebuild), "VM", "to make again"),
        (vms(Operation::Destroy), "VM", "to destroy"),
        (
            plan.vms.iter().filter(|vm| vm.changes.iter().any(|change| change.impact == Impact::NeedsRebuild)).count(),
            "VM",
            "left for a rebuild",
        ),
        (plan.vms.iter().filter(|vm| vm.unknown).count(), "VM", "unknown"),
        (results().filter(|result| result.result.is_none()).count(), "state", "to change"),
        (results().filter(|result| StateResult::failed(result)).count(), "state", "failing"),
        (plan.playbooks.len(), "playbook", "to run"),
        (unseen, "machine", "not previewed"),
    ];
    let parts: Vec<String> = parts
        .iter()
        .filter(|(count, ..)| *count > 0)
        .map(|(count, noun, what)| format!("{} {what}", counted(*count, noun)))
        .collect();
    if parts.is_empty() { "No changes.".into() } else { format!("Plan: {}.", parts.join(", ")) }
}
