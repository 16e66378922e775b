//! A plan, for the person who must approve it.

use fleetd_daemon::api::Plan;
use fleetd_daemon::api::words::{names, vm_change};
use fleetd_provision::plan::{Change, Impact, VmPlan};
use fleetd_provision::vm::Operation;
use fleetd_shared::names::NodeId;

use super::{indent, outcome, rollout, word};

pub fn text(plan: &Plan) -> String {
    let vms = plan.notable_vms().map(vm);
    let states =
        plan.states.iter().filter(|(_, outcome)| !outcome.is_quiet()).map(|(id, states)| outcome::text(id, states));
    let networks = plan.networks.iter().map(|network| format!("+ network {} on {}", network.name, network.site));
    let playbooks = plan.playbooks.iter().map(|due| format!("~ {}: run {}", due.id, due.playbook.path));
    let mut parts: Vec<String> = networks.chain(vms).chain(states).chain(playbooks).collect();
    parts.extend(rollout::order(&plan.sequence));
    parts.extend(plan.notes());
    parts.push(plan.summary());
    parts.join("\n")
}

/// What was not done on the VMs whose loss of data was not confirmed.
pub fn left_undone(plan: &Plan, spared: &[NodeId]) -> String {
    let mut text = String::new();
    for vm in plan.vms.iter().filter(|vm| spared.contains(&vm.id)) {
        let losses = vm.changes.iter().filter(|change| change.impact == Impact::Destructive);
        let what = match vm.operation {
            Some(Operation::Destroy) => format!("destroying the {}", vm.kind),
            Some(Operation::Reinstall) => format!("rebuilding the {}", vm.kind),
            Some(Operation::Rebuild) => format!("making the {} again", vm.kind),
            _ => format!("removing {}", losses.map(|change| change.field.as_str()).collect::<Vec<_>>().join(", ")),
        };
        text += &format!("Left undone on {}: {what}.\n", vm.id);
    }
    format!("{text}Nothing was destroyed on {}; confirm that at a terminal, or pass --allow-destroy.", names(spared))
}

fn vm(plan: &VmPlan) -> String {
    let (mark, what) = vm_change(plan);
    let width = plan.changes.iter().map(|change| change.field.len()).fold(9, usize::max);
    let change = |Change { field, from, to, impact }: &Change| {
        let from = from.as_ref().map(|from| format!("{from} → ")).unwrap_or_default();
        let label = match impact {
            Impact::Live if plan.operation.is_some_and(Operation::makes_system) => String::new(),
            Impact::NeedsRebuild => format!("  (needs rebuild: `fleetd vm rebuild {}`)", plan.id),
            impact => format!("  ({})", word(impact)),
        };
        format!("{field:<width$} {from}{to}{label}")
    };
    let lines: Vec<String> = plan.note.iter().cloned().chain(plan.changes.iter().map(change)).collect();
    format!("{mark} {} on {}: {what}\n{}", plan.id, plan.site, indent(&lines.join("\n"), 4))
}
