//! The fleet at a glance.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::Query;
use axum::response::Response;
use fleetd_shared::text::{abridge, counted, is_glob};
use maud::{Markup, html};

use super::frame::{PageContext, Section};
use super::parts::{self, Search, Tone, address, empty, machine_link, or_dash, sanitize, table, time};
use super::{rollouts, updates};
use crate::api::words::word;
use crate::api::{Drift, Liveness, MachineStatus, Member, Role, RunSummary, Stage};
use crate::error::Result;
use crate::http::server::Server;

/// Time alone changes a machine's stage, too.
const LIFE: Duration = Duration::from_secs(10);
const SERVICES_SHOWN: usize = 3;

type Test = fn(&MachineStatus) -> bool;

/// Each counts the machines that pass its test, and narrows the list to them.
const TILES: [(&str, &str, Tone, Test); 7] = [
    ("", "Machines", Tone::Quiet, |_| true),
    ("ready", "Ready", Tone::Good, |it| it.stage == Stage::Ready),
    ("underway", "Under way", Tone::Busy, |it| {
        use Stage::{Applying, Booting, Cloning, Configuring, Destroying, WaitingForKey};
        matches!(it.stage, Cloning | Configuring | Booting | WaitingForKey | Applying | Destroying)
    }),
    ("failed", "Failed", Tone::Bad, |it| matches!(it.stage, Stage::Failed | Stage::Refused)),
    ("offline", "Offline", Tone::Warning, |it| it.stage == Stage::Offline),
    ("drifted", "Drifted", Tone::Warning, |it| it.drift.as_ref().is_some_and(|drift| drift.states > 0)),
    ("unpatched", "Unpatched", Tone::Warning, |it| updates::has_security_updates(it) || it.reboot_reason().is_some()),
];

/// Every machine's status, shared by all who look, so that a search or another page costs only the filtering.
#[derive(Default)]
pub(super) struct StatusCache(tokio::sync::Mutex<Option<FleetStatus>>);

#[derive(Clone)]
struct FleetStatus {
    machines: Arc<Vec<MachineStatus>>,
    members: Arc<Vec<Arc<Member>>>,
    version: u64,
    made: Instant,
    cost: Duration,
}

impl FleetStatus {
    async fn current(server: &Server) -> Result<Self> {
        let mut cache = server.console.status.0.lock().await;
        let version = *server.store.changes.borrow();
        if let Some(cached) = cache.as_ref().filter(|cached| cached.is_fresh(version)) {
            return Ok(cached.clone());
        }
        let started = Instant::now();
        let machines = Arc::new(
            tokio::task::block_in_place(|| {
                server.overview.status(None, &crate::api::Caller::new(String::new(), Role::Viewer, String::new()))
            })?
            .machines,
        );
        let members = server.catalog.view().await.members;
        let status = Self { machines, members, version, made: Instant::now(), cost: started.elapsed() };
        *cache = Some(status.clone());
        Ok(status)
    }

    /// However busy the fleet is, making it again takes a fifth of a core at most.
    fn is_fresh(&self, version: u64) -> bool {
        let life = if self.version == version { LIFE } else { self.cost * 4 };
        self.made.elapsed() < life
    }

    fn member(&self, machine: &MachineStatus) -> Option<&Member> {
        self.members.binary_search_by_key(&&machine.id, |member| &member.id).ok().map(|index| &*self.members[index])
    }

    fn words(&self, machine: &MachineStatus) -> String {
        let mut words = vec![machine.id.to_string(), word(&machine.stage)];
        words.extend(machine.address.map(|address| address.to_string()));
        if let Some(vm) = &machine.vm {
            words.push(vm.site.clone());
            words.extend(vm.node.clone());
        }
        if let Some(member) = self.member(machine) {
            words.extend(member.tags.iter().cloned());
            words.extend(member.services.iter().map(|service| service.name.clone()));
        }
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

pub(super) async fn show(context: PageContext, Query(search): Query<Search>) -> Result<Response> {
    let server = &context.server;
    let status = FleetStatus::current(server).await?;
    let (found, mistake) = match status.search(server, &search, context.visitor.caller.role) {
        Ok(found) => (found, None),
        Err(error) => (Vec::new(), Some(error)),
    };
    let test = TILES.iter().find(|(name, ..)| *name == search.show).unwrap_or(&TILES[0]).3;
    let listed: Vec<&MachineStatus> = found.iter().copied().filter(|machine| test(machine)).collect();
    let (rows, pager) = search.page("/", &listed);
    let body = html! {
        (super::git::notice(&context))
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
            @if context.may_operate() { a.button href="/run" { "Run a job" } a.button.primary href="/plan" { "Plan" } }
        }
        div #rollouts data-live { (rollouts::notices(server)) }
        div #machines data-live {
            nav.tiles aria-label="Machines by stage" {
                @for (name, label, tone, test) in TILES {
                    @let count = found.iter().filter(|machine| test(machine)).count();
                    a.tile.(if count > 0 { tone } else { Tone::Quiet }.class()) href=(address("/", &[("q", &search.q), ("show", name)]))
                        aria-current=[(search.show == name).then_some("true")] { span { (label) } strong { (count) } }
                }
            }
            @if let Some(mistake) = mistake {
                (parts::refusal(mistake))
            } @else if status.machines.is_empty() {
                (empty("There are no machines yet", parts::prose("Declare a VM and run `fleetd apply`, or enrol a machine with `fleetd join`.")))
            } @else if rows.is_empty() {
                (empty("No machine matches", html! { a href="/" { "Show them all" } }))
            } @else {
                (table(&["Machine", "Stage", "VM", "Agent", "Last run", "Drift", "Updates", "Services"], html! { @for machine in rows { (row(&context.visible(MachineStatus::clone(machine)), status.member(machine))) } }))
                (pager)
            }
        }
    };
    Ok(context.page(Section::FLEET, "Fleet", body))
}

fn row(machine: &MachineStatus, member: Option<&Member>) -> Markup {
    let vm = machine.vm.as_ref().map(|vm| {
        let mut place = Vec::from_iter(vm.node.clone());
        place.extend(vm.guest_id.map(|guest_id| guest_id.to_string()));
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
                @for tag in member.iter().flat_map(|member| &member.tags).take(SERVICES_SHOWN) { " " span.chip { (sanitize(tag)) } }
                small { (or_dash(machine.address.map(|address| address.to_string()))) }
            }
            td {
                (parts::stage(machine.stage))
                @if !machine.pending_reboot.is_empty() { small.text.warning title={ "For " (machine.pending_reboot.join(", ")) } { "reboot pending" } }
                @if let Some(first) = machine.notes.first() { small title=(sanitize(&abridge(first, 300))) { (counted(machine.notes.len(), "note")) } }
            }
            td { (or_dash(vm)) }
            td { (or_dash(machine.agent.map(agent))) small { (sanitize(member.map_or("", |member| &member.version))) } }
            td {
                (or_dash(machine.last_run.as_ref().map(last_run)))
                @if let Some(assigned) = unapplied_revision(machine) { small.text.warning { "revision " (assigned) " is assigned" } }
            }
            td { (or_dash(machine.drift.as_ref().map(drift))) }
            td { (or_dash(machine.agent.map(|_| updates::cell(machine)))) }
            td { (or_dash(services)) }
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
