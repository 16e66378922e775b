//! `fleetd status`.

use std::collections::BTreeMap;

use anyhow::Result;
use fleetd_daemon::api::words::{names, run_text};
use fleetd_daemon::api::{
    MachineStatus, ProblemKind, RolloutId, SiteQuery, Stage, StatusQuery, Unmanaged, VmInfo, routes,
};
use fleetd_provision::plan::UnmanagedGuest;
use fleetd_shared::names::NodeId;
use fleetd_shared::text::counted;

use crate::Context;
use crate::output::stages::describe;
use crate::output::{Format, ago, counted_names, data, indent, table, word};

#[derive(clap::Args)]
pub struct Args {
    /// A glob, or a compound target like 'T@web and not db-*' [default: every machine]
    target: Option<String>,
    /// Only the VMs that fleetd does not manage
    #[arg(long, conflicts_with = "target")]
    unmanaged: bool,
}

pub async fn run(context: &Context, args: Args) -> Result<()> {
    let client = context.client()?;
    let ask_sites = async || client.call(routes::UNMANAGED, &SiteQuery::default()).await;
    if args.unmanaged {
        context.out.print(&ask_sites().await?, |sites| unmanaged(sites).unwrap_or("Every VM is managed.".into()));
        return Ok(());
    }
    let status = client.call(routes::STATUS, &StatusQuery { target: args.target.clone(), after: None }).await?;
    context.out.print(&status.machines, |machines| text(machines));
    if args.target.is_none() && context.out != Format::Json {
        // Whoever may not ask about the branch still gets the rest.
        if let Some(notice) = client.call(routes::GIT, ()).await.ok().flatten().and_then(|git| git.notice()) {
            data(&format!("\n{notice}; see `fleetd git status`."));
        }
        let sites = ask_sites().await?;
        for part in [not_backed_up(&sites), unmanaged(&sites)].into_iter().flatten() {
            data(&format!("\n{part}"));
        }
    }
    Ok(())
}

fn not_backed_up(sites: &[Unmanaged]) -> Option<String> {
    let line = |site: &Unmanaged| format!("No backup job on {} covers {}.\n", site.site, names(&site.not_backed_up));
    let lines: String = sites.iter().filter(|site| !site.not_backed_up.is_empty()).map(line).collect();
    (!lines.is_empty()).then_some(lines)
}

pub(super) fn unmanaged(sites: &[Unmanaged]) -> Option<String> {
    let row = |site: &str, vm: &UnmanagedGuest| {
        [
            vm.name.clone().unwrap_or_default(),
            vm.kind.to_string(),
            site.into(),
            vm.node.clone(),
            vm.guest_id.map(|guest_id| guest_id.to_string()).unwrap_or_default(),
        ]
    };
    let rows: Vec<_> = sites.iter().flat_map(|site| site.vms.iter().map(|vm| row(&site.site, &vm.guest))).collect();
    let listing = (!rows.is_empty())
        .then(|| table(["UNMANAGED", "KIND", "SITE", "NODE", "VMID"], rows) + "`fleetd import NAME` adopts one.\n");
    let errors = sites
        .iter()
        .filter_map(|site| Some(format!("The site {} is not listed: {}\n", site.site, site.error.as_ref()?)));
    Some(listing.into_iter().chain(errors).collect::<String>()).filter(|text| !text.is_empty())
}

/// Like `pve/pve-01/100`.
pub(super) fn place(vm: &VmInfo) -> String {
    let parts = [Some(vm.site.clone()), vm.node.clone(), vm.guest_id.map(|guest_id| guest_id.to_string())];
    parts.into_iter().flatten().collect::<Vec<_>>().join("/")
}

pub(super) fn text(machines: &[MachineStatus]) -> String {
    if machines.is_empty() {
        return "There are no machines yet. Declare a VM and run `fleetd apply`, or enrol one with `fleetd join`."
            .into();
    }
    let row = |machine: &MachineStatus| {
        [
            machine.id.to_string(),
            word(&machine.stage),
            machine.vm.as_ref().map(place).unwrap_or_default(),
            machine.address.map(|address| address.to_string()).unwrap_or_default(),
            machine.revision_text(),
            machine
                .last_run
                .as_ref()
                .map(|run| format!("{}: {}", ago(run.finished), run_text(run)))
                .unwrap_or_default(),
            updates(machine),
            machine
                .last_patch
                .as_ref()
                .map(|last| format!("{}: {}", ago(last.time), last.summary()))
                .unwrap_or_default(),
            machine.targets.join(","),
        ]
    };
    let mut text = table(
        ["MACHINE", "STAGE", "VM", "ADDRESS", "REVISION", "LAST RUN", "UPDATES", "LAST PATCH", "TARGETS"],
        machines.iter().map(row),
    );
    for machine in machines {
        let notes = notes(machine);
        if !notes.is_empty() {
            text += &format!("\n{}:\n{}", machine.id, indent(&notes.join("\n"), 2));
        }
    }
    text + &unfinished_rollouts(machines)
}

/// A machine without an agent has nothing to say.
fn updates(machine: &MachineStatus) -> String {
    match (machine.agent, machine.old_lists_text()) {
        (None, _) => String::new(),
        (Some(_), None) => machine.updates_text(),
        (Some(_), Some(age)) => format!("{} ({age})", machine.updates_text()),
    }
}

fn notes(machine: &MachineStatus) -> Vec<String> {
    let mut notes = Vec::new();
    if machine.stage == Stage::WaitingForKey {
        notes.push(describe(machine));
    }
    if let Some(drift) = machine.drift.as_ref().filter(|drift| drift.states > 0) {
        let states = counted(drift.states, "state");
        let more = if drift.states > drift.ids.len() { ", …" } else { "" };
        let verb = if drift.enforced { "had drifted before the enforcing run" } else { "had drifted" };
        notes.push(format!("{}, {states} {verb}: {}{more}", ago(drift.checked), drift.ids.join(", ")));
    }
    if !machine.pending_reboot.is_empty() {
        let fields = machine.pending_reboot.join(", ");
        notes.push(format!("a reboot is pending for: {fields}; run `fleetd apply --reboot`"));
    }
    if let Some(reason) = machine.reboot_reason() {
        notes.push(format!("a reboot is needed: {reason}; run `fleetd reboot {}`", machine.id));
    }
    if let Some(time) = machine.last_seen.filter(|_| machine.stage != Stage::Stopped) {
        notes.push(format!("its agent was last seen {}, so its checks are stale", ago(time)));
    }
    notes.extend(machine.detail.clone());
    if let Some(failure) =
        machine.problem(ProblemKind::FailedRun).filter(|it| machine.detail.as_ref() != Some(&it.reason))
    {
        notes.push(format!("its last run failed: {}", failure.reason));
    }
    notes.extend(machine.notes.clone());
    notes
}

fn unfinished_rollouts(machines: &[MachineStatus]) -> String {
    let mut members: BTreeMap<RolloutId, Vec<NodeId>> = BTreeMap::new();
    for machine in machines {
        if let Some(rollout) = machine.rollout {
            members.entry(rollout).or_default().push(machine.id.clone());
        }
    }
    let line = |(id, ids): (&RolloutId, &Vec<NodeId>)| {
        format!("\nRollout {id} is not finished on {}; see `fleetd rollout show {id}`.", counted_names(ids))
    };
    members.iter().map(line).collect()
}
