//! What is wrong, since when, and what changed before it.

use std::collections::BTreeMap;

use fleetd_shared::text::{abridge, counted};
use jiff::Timestamp;
use maud::{Markup, html};

use super::fleet_status::FleetStatus;
use super::frame::PageContext;
use super::jobs::machine_job_path;
use super::parts::{Tone, address, machine_link, prose, sanitize, time};
use super::{history, keys, rollouts};
use crate::api::words::word;
use crate::api::{
    HistoryEntry, MachineProblem, MachineStatus, ProblemKind, RevisionInfo, RolloutInfo, RolloutState, ScheduleInfo,
};
use crate::problems::split_failed_state;

/// More would push the list of machines too far down. Each also costs a read of one machine's history.
const GROUPS_SHOWN: usize = 6;
const ROLLOUTS_SHOWN: usize = 3;
const SCHEDULES_SHOWN: usize = 3;
const NAMES_SHOWN: usize = 4;
/// Of a reason on the first page. The machine's own page has it all.
const REASON_LENGTH: usize = 200;

/// Machines that have the same problem, the one that has had it longest first.
struct Group<'a>(Vec<(&'a MachineStatus, &'a MachineProblem)>);

impl Group<'_> {
    fn first(&self) -> (&MachineStatus, &MachineProblem) {
        self.0[0]
    }
}

pub(super) fn tone(kind: ProblemKind) -> Tone {
    if kind <= ProblemKind::FailedPatch { Tone::Bad } else { Tone::Warning }
}

/// The worst kind first, then those with the most machines, then the newest.
fn groups(machines: &[MachineStatus]) -> Vec<Group<'_>> {
    let mut by_summary: BTreeMap<&str, Vec<_>> = BTreeMap::new();
    for machine in machines {
        for problem in &machine.problems {
            by_summary.entry(&problem.summary).or_default().push((machine, problem));
        }
    }
    let mut groups: Vec<Group> = by_summary.into_values().map(Group).collect();
    for group in &mut groups {
        group.0.sort_by_key(|(_, problem)| problem.since.unwrap_or(Timestamp::MAX));
    }
    groups.sort_by_key(|group| (group.first().1.kind, std::cmp::Reverse((group.0.len(), group.first().1.since))));
    groups
}

/// For the first page.
pub(super) async fn of_fleet(context: &PageContext, status: &FleetStatus) -> Markup {
    let waits = |rollout: &&RolloutInfo| rollouts::can_be_steered(rollout) && rollout.state != RolloutState::Running;
    let stopped: Vec<&RolloutInfo> = status.rollouts.iter().rev().filter(waits).collect();
    let groups = groups(&status.machines);
    let mut items = Vec::new();
    for group in groups.iter().take(GROUPS_SHOWN) {
        items.push(group_item(context, group, &status.history).await);
    }
    items.extend(backup_item(status));
    items.extend(
        status.schedules.iter().filter_map(|schedule| schedule_item(context, status, schedule)).take(SCHEDULES_SHOWN),
    );
    html! {
        section #problems .card {
            h2 { "Problems" }
            @if items.is_empty() && stopped.is_empty() {
                p { span.dot.good { "Nothing is wrong." } }
                small { "No run has failed, no check fails, no agent is missing, and nothing waits for a decision." }
            }
            ul.events {
                @for rollout in stopped.iter().take(ROLLOUTS_SHOWN) { (rollout_item(&context.visible(RolloutInfo::clone(rollout)))) }
                @for item in items { (item) }
            }
            @if stopped.len() > ROLLOUTS_SHOWN { p.more { a href="/rollouts" { "And " (counted(stopped.len() - ROLLOUTS_SHOWN, "more rollout")) } } }
            @if groups.len() > GROUPS_SHOWN { p.more { a href="/?show=problems" { "And " (counted(groups.len() - GROUPS_SHOWN, "more problem")) } } }
        }
    }
}

fn rollout_item(rollout: &RolloutInfo) -> Markup {
    html! {
        li.(rollouts::tone(rollout.state).class()) id={ "rollout-" (rollout.id) } {
            p {
                strong {
                    a href=(rollouts::path(rollout.id)) { "Rollout " (rollout.id) } " (" (rollout.subject()) ") "
                    @if rollout.state == RolloutState::Failed { "has failed" } @else { "is paused" }
                }
                @if let Some(ended) = rollout.ended { " " span.dim { (time(ended)) } }
            }
            @if let Some(reason) = &rollout.reason { p.reason { (sanitize(&first_line(reason))) } }
            small { (rollout.tally.text()) " · started by " (sanitize(&rollout.author)) " " (time(rollout.started)) }
        }
    }
}

fn backup_item(status: &FleetStatus) -> Option<Markup> {
    let backups = status.backups.as_ref()?;
    let error = backups.error.as_ref()?;
    Some(html! {
        li.bad {
            p { strong { a href="/server" { "The server's backup" } " failed" } }
            p.reason { (sanitize(&first_line(error))) }
            small { @match backups.last { Some(last) => { "The last one was made " (time(last)) "." } None => "There is none yet." } }
        }
    })
}

/// `None` unless its last job failed, or could not start.
fn schedule_item(context: &PageContext, status: &FleetStatus, schedule: &ScheduleInfo) -> Option<Markup> {
    let last = context.visible(schedule.clone()).last?;
    let (path, reason) = match &last.job {
        None => ("/schedules".into(), last.error?),
        Some(id) => {
            let job = status.jobs.iter().find(|job| job.id == *id && job.tally.failed > 0)?;
            (format!("/jobs/{id}"), job.tally.text())
        }
    };
    Some(html! {
        li.warning {
            p { "The last job of " a href=(path) { "the schedule " (schedule.name) } " failed " span.dim { (time(last.time)) } }
            p.reason { (sanitize(&first_line(&reason))) }
        }
    })
}

async fn group_item(context: &PageContext, group: &Group<'_>, revisions: &[HistoryEntry]) -> Markup {
    let (machine, problem) = group.first();
    let machine = context.visible(machine.clone());
    let Some(problem) = machine.problems.iter().find(|own| own.summary == problem.summary) else { return html! {} };
    let before = change_before(context, &machine, problem, revisions).await;
    let others = group.0.len().saturating_sub(NAMES_SHOWN);
    html! {
        li.(tone(problem.kind).class()) {
            p {
                @for (index, (machine, _)) in group.0.iter().take(NAMES_SHOWN).enumerate() { @if index > 0 { ", " } (machine_link(&machine.id)) }
                @if others > 0 { " and " a href=(address("/", &[("show", &format!("problem:{}", problem.summary))])) { (others) " more" } }
                ": " (sanitize(&problem.summary)) " " (since(problem.since))
            }
            @if !problem.reason.is_empty() { p.reason { (sanitize(&short_reason(problem))) } }
            small { (before) (link_to_more(&machine, problem)) }
        }
    }
}

/// For the machine's own page. `machine` is what the visitor may see.
pub(super) async fn of_machine(context: &PageContext, machine: &MachineStatus, revisions: &[HistoryEntry]) -> Markup {
    let mut before = Vec::new();
    for problem in machine.problems.iter().take(GROUPS_SHOWN) {
        before.push(change_before(context, machine, problem, revisions).await);
    }
    html! {
        @if !machine.problems.is_empty() {
            section #problems .card {
                h2 { "Problems" }
                ul.events {
                    @for (index, problem) in machine.problems.iter().enumerate() {
                        li.(tone(problem.kind).class()) {
                            p { strong.sentence { (sanitize(&problem.summary)) } " " (since(problem.since)) }
                            @if !problem.reason.is_empty() { p.reason { (prose(&problem.reason)) } }
                            small { @if let Some(before) = before.get(index) { (before) } (link_to_more(machine, problem)) }
                        }
                    }
                }
            }
        }
    }
}

/// For the machine's row in the fleet: its worst problem, and a count of the others.
pub(super) fn cell(machine: &MachineStatus) -> Markup {
    let Some(worst) = machine.problems.first() else { return html! {} };
    html! {
        small.text.(tone(worst.kind).class()) { (sanitize(&worst.summary)) " " (since(worst.since)) }
        @if !worst.reason.is_empty() { small.reason { (sanitize(&abridge(&short_reason(worst), REASON_LENGTH / 2))) } }
        @if machine.problems.len() > 1 { small { a href={ "/machines/" (machine.id) } { "and " (counted(machine.problems.len() - 1, "more problem")) } } }
    }
}

fn since(start: Option<Timestamp>) -> Markup {
    html! { @if let Some(start) = start { span.dim.since { "since " (time(start)) } } }
}

fn first_line(text: &str) -> String {
    let mut lines = text.trim().lines();
    let first = abridge(lines.next().unwrap_or_default(), REASON_LENGTH);
    if lines.next().is_some() && !first.ends_with('…') { format!("{first} …") } else { first.into() }
}

/// A failed state is already named in the summary.
fn short_reason(problem: &MachineProblem) -> String {
    let has_state = problem.kind == ProblemKind::FailedRun;
    let after_state = split_failed_state(&problem.reason).filter(|_| has_state);
    first_line(after_state.map_or(&problem.reason, |(_, reason)| reason))
}

fn link_to_more(machine: &MachineStatus, problem: &MachineProblem) -> Markup {
    let job = machine.last_run.as_ref().and_then(|run| run.job.as_ref());
    match (problem.kind, job, &machine.last_patch) {
        (ProblemKind::FailedRun, Some(job), _) => {
            html! { a href=(machine_job_path(job, &machine.id)) { "The whole result" } }
        }
        (ProblemKind::FailedPatch, _, Some(patch)) => {
            html! { a href=(rollouts::path(patch.rollout)) { "Its rollout" } }
        }
        (ProblemKind::Key, ..) => html! { a href=(keys::path(&machine.id)) { "The keys of " (machine.id) } },
        _ => html! {},
    }
}

/// The last job that may have changed the machine before the problem began, with its revision and its author.
async fn change_before(
    context: &PageContext,
    machine: &MachineStatus,
    problem: &MachineProblem,
    revisions: &[HistoryEntry],
) -> Markup {
    let Some(since) = problem.since.filter(|_| problem.kind != ProblemKind::Key) else { return html! {} };
    // The problem must be shown even while the store cannot be read.
    let job = match context.server.jobs.last_change_before(&machine.id, since).await {
        Ok(Some(job)) => context.visible(job),
        Ok(None) => return html! { "No earlier change is on record. " },
        Err(_) => return html! { "What changed before it cannot be read now. " },
    };
    let revision = revisions.iter().map(|entry| &entry.revision).find(|revision| Some(revision.number) == job.revision);
    let path = machine_job_path(&job.id, &machine.id);
    // Nobody starts the run at boot.
    let is_by_person = job.rollout.is_some() || !job.cause.is_own();
    let is_by_another = |revision: &RevisionInfo| is_by_person && job.author != revision.author;
    html! {
        "Before it: "
        @match revision {
            Some(revision) => {
                (history::link(context, revisions, revision.number))
                @if let Some(message) = &revision.message { " “" (sanitize(&abridge(message, REASON_LENGTH / 2))) "”" }
                " by " (sanitize(&revision.author)) ", which " a href=(path) { "ran" } " (" (word(&job.cause))
                @if is_by_another(revision) { " by " (sanitize(&job.author)) } ")"
            }
            None => { a href=(path) { (job.function) " " (sanitize(&abridge(&job.arguments, 60))) } " by " (sanitize(&job.author)) }
        }
        " " (time(job.started)) ". "
    }
}
