//! The fleet at a glance.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::Query;
use axum::response::Response;
use fleetd_shared::text::{abridge, counted, is_glob};
use maud::{Markup, html};

use super::frame::{Section, Visit};
use super::parts::{self, Search, Tone, address, empty, foreign, machine_link, or_dash, table, time};
use crate::api::words::word;
use crate::api::{Drift, Liveness, MachineStatus, Member, Role, RunSummary, Stage};
use crate::error::Result;
use crate::http::server::Server;

/// Time alone changes a machine's stage, too.
const LIFE: Duration = Duration::from_secs(10);
const SERVICES_SHOWN: usize = 3;

type Test = fn(&MachineStatus) -> bool;

/// Each counts the machines that pass its test, and narrows the list to them.
const TILES: [(&str, &str, Tone, Test); 6] = [
    ("", "Machines", Tone::Quiet, |_| true),
    ("ready", "Ready", Tone::Good, |it| it.stage == Stage::Ready),
    ("underway", "Under way", Tone::Busy, |it| {
        use Stage::{Applying, Booting, Cloning, Configuring, Destroying, WaitingForKey};
        matches!(it.stage, Cloning | Configuring | Booting | WaitingForKey | Applying | Destroying)
    }),
    ("failed", "Failed", Tone::Bad, |it| matches!(it.stage, Stage::Failed | Stage::Refused)),
    ("offline", "Offline", Tone::Warning, |it| it.stage == Stage::Offline),
    ("drifted", "Drifted", Tone::Warning, |it| it.drift.as_ref().is_some_and(|drift| drift.states > 0)),
];

/// Every machine's status, shared by all who look, so that a search or another page costs only the filtering.
#[derive(Default)]
pub(super) struct Glance(tokio::sync::Mutex<Option<Seen>>);

#[derive(Clone)]
struct Seen {
    machines: Arc<Vec<MachineStatus>>,
    members: Arc<Vec<Arc<Member>>>,
    version: u64,
    made: Instant,
    cost: Duration,
}

impl Seen {
    async fn now(server: &Server) -> Result<Self> {
        let mut last = server.console.glance.0.lock().await;
        let (version, started) = (*server.store.changes.borrow(), Instant::now());
        // However busy the fleet is, this takes a fifth of a core at most.
        let is_good = |seen: &&Self| seen.made.elapsed() < if seen.version == version { LIFE } else { seen.cost * 4 };
        if let Some(seen) = last.as_ref().filter(is_good) {
            return Ok(seen.clone());
        }
        let machines = Arc::new(tokio::task::block_in_place(|| server.overview.status(None, Role::Viewer))?.machines);
        let members = server.catalog.view().await.members;
        Ok(last.insert(Self { machines, members, version, made: Instant::now(), cost: started.elapsed() }).clone())
    }

    fn member(&self, machine: &MachineStatus) -> Option<&Member> {
        self.members.binary_search_by_key(&&machine.id, |member| &member.id).ok().map(|index| &*self.members[index])
    }

    fn words(&self, machine: &MachineStatus) -> String {
        let (vm, member) = (machine.vm.as_ref(), self.member(machine));
        let mut words = vec![machine.id.to_string(), word(&machine.stage)];
        words.extend(machine.address.map(|address| address.to_string()));
        words.extend(vm.into_iter().flat_map(|vm| [Some(vm.site.clone()), vm.node.clone()]).flatten());
        words.extend(
            member.into_iter().flat_map(|it| it.tags.iter().chain(it.services.iter().map(|its| &its.name))).cloned(),
        );
        words.join(" ")
    }

    /// What looks like a target is one. Anything else is words to look for.
    fn search(&self, server: &Server, search: &Search, role: Role) -> Result<Vec<&MachineStatus>> {
        if !search.q.contains('@') && !is_glob(&search.q) {
            let matches = search.matcher();
            return Ok(self.machines.iter().filter(|machine| matches(&|| self.words(machine))).collect());
        }
        let target = server.registry.parse_search(&search.q, role)?;
        let ids = server.registry.select(self.machines.iter().map(|machine| machine.id.clone()), &target, None);
        Ok(self.machines.iter().filter(|machine| ids.binary_search(&machine.id).is_ok()).collect())
    }
}

pub(super) async fn show(visit: Visit, Query(search): Query<Search>) -> Result<Response> {
    let (server, seen) = (&visit.server, Seen::now(&visit.server).await?);
    let found = seen.search(server, &search, visit.visitor.caller.role);
    let (found, mistake) = found.map_or_else(|error| (Vec::new(), Some(error)), |found| (found, None));
    let test = TILES.iter().find(|(name, ..)| *name == search.show).unwrap_or(&TILES[0]).3;
    let listed: Vec<&MachineStatus> = found.iter().copied().filter(|machine| test(machine)).collect();
    let (rows, pager) = search.page("/", &listed);
    let body = html! {
        header {
            div {
                h1 { "Fleet" }
                p #revision data-live {
                    @match server.registry.revisions.newest() {
                        Some(newest) => { "Revision " (newest.number) ", published by " (newest.author) " " (time(newest.time)) }
                        None => "Nothing has been published yet",
                    }
                }
            }
            (search.field("Name, address, tag, service or target"))
            @if visit.may_operate() { a.button href="/run" { "Run a job" } a.button.primary href="/plan" { "Plan" } }
        }
        div #machines data-live {
            nav.tiles aria-label="Machines by standing" {
                @for (name, label, tone, test) in TILES {
                    @let count = found.iter().filter(|machine| test(machine)).count();
                    a.tile.(if count > 0 { tone } else { Tone::Quiet }.class()) href=(address("/", &[("q", &search.q), ("show", name)]))
                        aria-current=[(search.show == name).then_some("true")] { span { (label) } strong { (count) } }
                }
            }
            @if let Some(mistake) = mistake {
                (parts::refusal(mistake))
            } @else if seen.machines.is_empty() {
                (empty("There are no machines yet", parts::prose("Declare a VM and run `fleetd apply`, or enrol a machine with `fleetd join`.")))
            } @else if rows.is_empty() {
                (empty("No machine matches", html! { a href="/" { "Show them all" } }))
            } @else {
                (table(&["Machine", "Stage", "VM", "Agent", "Last run", "Drift", "Services"], html! { @for machine in rows { (row(machine, seen.member(machine))) } }))
                (pager)
            }
        }
    };
    Ok(visit.page(Section::FLEET, "Fleet", body))
}

fn row(machine: &MachineStatus, member: Option<&Member>) -> Markup {
    let vm = machine.vm.as_ref().map(|vm| {
        let place = [vm.node.clone(), vm.guest_id.map(|guest_id| guest_id.to_string())]
            .into_iter()
            .flatten()
            .collect::<Vec<_>>();
        html! { (vm.site) small { (place.join(" · ")) } }
    });
    let services = member.filter(|member| !member.services.is_empty()).map(|member| {
        html! {
            @for service in member.services.iter().take(SERVICES_SHOWN) {
                @let health = member.health_of(Some(service));
                span.chip.dot.(Tone::of_health(health).class()) title=(health.name()) { (service.name) span.unseen { " is " (health.name()) } } " "
            }
            @if member.services.len() > SERVICES_SHOWN { span.dim { "+" (member.services.len() - SERVICES_SHOWN) } }
        }
    });
    html! {
        tr id={ "machine-" (machine.id) } {
            th scope="row" {
                (machine_link(&machine.id))
                @for tag in member.iter().flat_map(|member| &member.tags).take(SERVICES_SHOWN) { " " span.chip { (foreign(tag)) } }
                small { (or_dash(machine.address.map(|address| address.to_string()))) }
            }
            td {
                (parts::stage(machine.stage))
                @if let Some(first) = machine.notes.first() { small title=(foreign(&abridge(first, 300))) { (counted(machine.notes.len(), "note")) } }
            }
            td { (or_dash(vm)) }
            td { (or_dash(machine.agent.map(agent))) small { (foreign(member.map_or("", |member| &member.version))) } }
            td { (or_dash(machine.last_run.as_ref().map(last_run))) }
            td { (or_dash(machine.drift.as_ref().map(drift))) }
            td { (or_dash(services)) }
        }
    }
}

pub(super) fn agent(liveness: Liveness) -> Markup {
    let (tone, text) = match liveness {
        Liveness::Alive => (Tone::Good, "linked"),
        Liveness::Failed => (Tone::Bad, "silent"),
        Liveness::Left => (Tone::Quiet, "stopped"),
    };
    html! { span.dot.(tone.class()) { (text) } }
}

fn last_run(run: &RunSummary) -> Markup {
    html! {
        @match (run.failed, run.changed) {
            (0, _) if !run.errors.is_empty() => span.text.bad { "did not run" },
            (0, 0) => "no changes",
            (0, changed) => { (changed) " changed" }
            (failed, _) => span.text.bad { (failed) " failed" },
        }
        small { "revision " (run.revision) " · " (time(run.finished)) }
    }
}

pub(super) fn drift(drift: &Drift) -> Markup {
    html! {
        @if drift.states == 0 { "none" } @else { span.text.warning { (counted(drift.states, "state")) @if drift.enforced { ", put right" } } }
        small { (time(drift.checked)) }
    }
}
