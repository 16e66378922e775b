//! The first page: what is wrong, what changed, and every machine.

use axum::extract::Query;
use axum::response::Response;
use fleetd_shared::check::Health;
use fleetd_shared::service::Service;
use fleetd_shared::text::{abridge, counted};
use maud::{Markup, html};

use super::fleet_status::FleetStatus;
use super::frame::{PageContext, Section};
use super::jobs::machine_job_path;
use super::parts::{self, Search, Tone, address, chips, empty, help, machine_link, or_dash, sanitize, table, time};
use super::{changes, fleet_search, problems, updates};
use crate::api::{Drift, Liveness, MachineStatus, Member, ProblemKind, RunSummary, Stage};
use crate::error::Result;

/// Further ones are folded away.
const SERVICES_SHOWN: usize = 3;
const HEADINGS: [&str; 8] = ["Machine", "Stage", "VM", "Agent", "Last run", "Drift", "Updates", "Services"];

type Test = fn(&MachineStatus) -> bool;

/// Each counts the machines that pass its test, and narrows the list to them.
const TILES: [(&str, &str, Tone, Test); 8] = [
    ("", "Machines", Tone::Quiet, |_| true),
    ("ready", "Ready", Tone::Good, |it| it.stage == Stage::Ready),
    ("underway", "Under way", Tone::Busy, |it| {
        use Stage::{Applying, Booting, Cloning, Configuring, Destroying, WaitingForKey};
        matches!(it.stage, Cloning | Configuring | Booting | WaitingForKey | Applying | Destroying)
    }),
    ("failed", "Failed", Tone::Bad, |it| {
        matches!(it.stage, Stage::Failed | Stage::Refused) || it.problem(ProblemKind::FailedRun).is_some()
    }),
    ("unhealthy", "Unhealthy", Tone::Bad, |it| {
        it.problem(ProblemKind::CriticalCheck).or(it.problem(ProblemKind::WarningCheck)).is_some()
    }),
    ("offline", "Offline", Tone::Warning, |it| it.stage == Stage::Offline),
    ("drifted", "Drifted", Tone::Warning, |it| it.drift.as_ref().is_some_and(|drift| drift.states > 0)),
    ("unpatched", "Unpatched", Tone::Warning, |it| updates::has_security_updates(it) || it.reboot_reason().is_some()),
];

/// What the list is narrowed to, besides the search.
enum Narrowing<'a> {
    Tile(Test),
    AnyProblem,
    /// By its summary.
    Problem(&'a str),
    AssignedTo(u64),
    AppliedOn(u64),
}

impl<'a> Narrowing<'a> {
    fn of(show: &'a str) -> Self {
        let tile = || Self::Tile(TILES.iter().find(|(name, ..)| *name == show).unwrap_or(&TILES[0]).3);
        match show.split_once(':') {
            None if show == "problems" => Self::AnyProblem,
            Some(("problem", summary)) => Self::Problem(summary),
            Some(("assigned", number)) => number.parse().map_or_else(|_| tile(), Self::AssignedTo),
            Some(("applied", number)) => number.parse().map_or_else(|_| tile(), Self::AppliedOn),
            _ => tile(),
        }
    }

    fn keeps(&self, machine: &MachineStatus) -> bool {
        match *self {
            Self::Tile(test) => test(machine),
            Self::AnyProblem => !machine.problems.is_empty(),
            Self::Problem(summary) => machine.problems.iter().any(|problem| problem.summary == summary),
            Self::AssignedTo(number) => machine.revision == Some(number),
            Self::AppliedOn(number) => {
                machine.last_run.as_ref().is_some_and(|run| run.revision == number && run.errors.is_empty())
            }
        }
    }

    /// A tile shows by itself that it is chosen.
    fn notice(&self) -> Markup {
        let which = match self {
            Self::Tile(_) => return html! {},
            Self::AnyProblem => "that have a problem, the worst first".into(),
            Self::Problem(summary) => format!("on which {}", sanitize(summary)),
            Self::AssignedTo(number) => format!("that revision {number} is assigned to"),
            Self::AppliedOn(number) => format!("that last ran revision {number}, with no failure"),
        };
        html! { p.notice { "Only the machines " (which) ". " a href="/" { "Show them all" } } }
    }
}

pub(super) async fn show(context: PageContext, Query(search): Query<Search>) -> Result<Response> {
    let status = FleetStatus::current(&context.server, context.caller().scope()).await?;
    let (found, mistake) = match fleet_search::search(&context, &status, &search.q) {
        Ok(found) => (found, None),
        Err(error) => (Vec::new(), Some(error)),
    };
    let narrowing = Narrowing::of(&search.show);
    let mut listed: Vec<&MachineStatus> = found.iter().copied().filter(|machine| narrowing.keeps(machine)).collect();
    if matches!(narrowing, Narrowing::AnyProblem) {
        listed.sort_by_key(|machine| machine.problems.first().map(|worst| worst.kind));
    }
    let (rows, pager) = search.page("/", &listed);

    // Someone who searches or turns pages wants the list at the top.
    let is_first_look = search.q.trim().is_empty() && search.show.is_empty() && search.page < 2;
    let overview = if is_first_look && !status.machines.is_empty() {
        html! { (problems::of_fleet(&context, &status).await) (changes::card(&context, &status)) }
    } else {
        html! {}
    };
    let newest = status
        .history
        .iter()
        .map(|entry| &entry.revision)
        .find(|revision| revision.rollback_of.is_none() && revision.scope.is_none());
    let body = html! {
        (super::git::notice(&context))
        header {
            div {
                h1 { "Fleet" }
                p #revision data-live {
                    @match newest {
                        Some(newest) => { "Revision " (newest.number) ", published by " (sanitize(&newest.author)) " " (time(newest.time)) }
                        None => "Nothing has been published yet",
                    }
                }
            }
            (search.field("Name, address, tag, service or target"))
            @if context.may_operate() { a.button href="/run" { "Run a job" } a.button.primary href="/plan" { "Plan" } }
        }
        div #overview data-live { (overview) }
        div #machines data-live {
            (tiles(&search, &found))
            (narrowing.notice())
            @if let Some(mistake) = mistake {
                (parts::refusal(mistake))
            } @else if status.machines.is_empty() {
                (empty("There are no machines yet", help("Declare a VM and run `fleetd apply`, or enrol a machine with `fleetd join`.")))
            } @else if rows.is_empty() {
                (empty("No machine matches", html! { a href="/" { "Show them all" } }))
            } @else {
                (table(&HEADINGS, html! { @for machine in rows { (row(&context.visible(MachineStatus::clone(machine)), status.member(machine))) } }))
                (pager)
            }
        }
    };
    Ok(context.page(Section::FLEET, "Fleet", body))
}

fn tiles(search: &Search, found: &[&MachineStatus]) -> Markup {
    html! {
        nav.tiles aria-label="Machines by stage" {
            @for (name, label, tone, test) in TILES {
                @let count = found.iter().filter(|machine| test(machine)).count();
                a.tile.(if count > 0 { tone } else { Tone::Quiet }.class()) href=(address("/", &[("q", &search.q), ("show", name)]))
                    aria-current=[(search.show == name).then_some("true")] { span { (label) } strong { (count) } }
            }
        }
    }
}

fn row(machine: &MachineStatus, member: Option<&Member>) -> Markup {
    let vm = machine.vm.as_ref().map(|vm| {
        let mut place = Vec::from_iter(vm.node.clone());
        place.extend(vm.guest_id.map(|guest_id| guest_id.to_string()));
        html! { (vm.site) small { (place.join(" · ")) } }
    });
    html! {
        tr id={ "machine-" (machine.id) } {
            th scope="row" {
                (machine_link(&machine.id)) (chips(&machine.tags))
                small { (or_dash(machine.address.map(|address| address.to_string()))) }
            }
            td.wraps.stage {
                (parts::stage(machine.stage))
                (problems::cell(machine))
                @if !machine.pending_reboot.is_empty() { small.text.warning title={ "For " (machine.pending_reboot.join(", ")) } { "reboot pending" } }
                @if let Some(first) = machine.notes.first().filter(|_| machine.problems.is_empty()) {
                    small title=(sanitize(&abridge(first, 300))) { (counted(machine.notes.len(), "note")) }
                }
            }
            td { (or_dash(vm)) }
            td { (or_dash(machine.agent.map(agent))) small { (sanitize(member.map_or("", |member| &member.version))) } }
            td {
                (or_dash(machine.last_run.as_ref().map(|run| last_run(machine, run))))
                @if let Some(assigned) = unapplied_revision(machine) { small.text.warning { "revision " (assigned) " is assigned" } }
            }
            td { (or_dash(machine.drift.as_ref().map(drift))) }
            td { (or_dash(machine.agent.map(|_| updates::cell(machine)))) }
            td.wraps { (or_dash(member.filter(|member| !member.services.is_empty()).map(services))) }
        }
    }
}

/// For sorting: the worst first. Maintenance is intended, so it comes after a warning.
pub(super) fn rank(health: Health) -> usize {
    match health {
        Health::Critical => 0,
        Health::Warning => 1,
        Health::Maintenance => 2,
        Health::Passing => 3,
    }
}

pub(super) fn worst_first(member: &Member) -> Vec<(&Service, Health)> {
    let mut services: Vec<_> =
        member.services.iter().map(|service| (service, member.health_of(Some(service)))).collect();
    services.sort_by_key(|(_, health)| rank(*health));
    services
}

fn services(member: &Member) -> Markup {
    let list = |services: &[(&Service, Health)]| {
        html! {
            @for (service, health) in services {
                span.chip.dot.(Tone::of_health(*health).class()) title=(health.name()) { (service.name) span.unseen { " is " (health.name()) } } " "
            }
        }
    };
    let all = worst_first(member);
    let (shown, others) = all.split_at(all.len().min(SERVICES_SHOWN));
    html! {
        (list(shown))
        @if let Some((_, worst)) = others.first() {
            details.others { summary.text.bad[*worst == Health::Critical].warning[*worst == Health::Warning] { "+" (others.len()) } (list(others)) }
        }
    }
}

/// The revision that a machine is to have, if its last run was of another.
pub(super) fn unapplied_revision(machine: &MachineStatus) -> Option<u64> {
    let last_run = machine.last_run.as_ref()?;
    machine.revision.filter(|assigned| *assigned != last_run.revision)
}

pub(super) fn agent(liveness: Liveness) -> Markup {
    let (tone, text) = match liveness {
        Liveness::Alive => (Tone::Good, "linked"),
        Liveness::Failed => (Tone::Bad, "silent"),
        Liveness::Left => (Tone::Quiet, "stopped"),
    };
    html! { span.dot.(tone.class()) { (text) } }
}

fn last_run(machine: &MachineStatus, run: &RunSummary) -> Markup {
    let result = html! {
        @match (run.failed, run.changed) {
            (0, _) if !run.errors.is_empty() => span.text.bad { "did not run" },
            (0, 0) => "no changes",
            (0, changed) => { (changed) " changed" }
            (failed, _) => span.text.bad { (failed) " failed" },
        }
    };
    html! {
        @match &run.job { Some(job) => a.plain href=(machine_job_path(job, &machine.id)) { (result) }, None => (result) }
        small { "revision " (run.revision) " · " (time(run.finished)) }
    }
}

pub(super) fn drift(drift: &Drift) -> Markup {
    html! {
        @if drift.states == 0 { "none" } @else { span.text.warning { (counted(drift.states, "state")) @if drift.enforced { ", put right" } } }
        small { (time(drift.checked)) }
    }
}
