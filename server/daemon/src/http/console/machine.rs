//! One machine's page.

use axum::extract::{Path, Query};
use axum::response::Response;
use fleetd_shared::check::is_reserved;
use fleetd_shared::names::NodeId;
use fleetd_shared::state::scalar_text;
use maud::{Markup, html};
use serde_json::Value;

use super::fleet::{agent, drift, rank, unapplied_revision, worst_first};
use super::frame::{PageContext, Section};
use super::parts::{Search, Tone, address, chips, or_dash, prose, sanitize, stage, table, time};
use super::{jobs, keys, problems, rollouts, updates};
use crate::api::words::{duration_text, run_text, value_text, word};
use crate::api::{JobInfo, JobQuery, KeyState, Liveness, MachineStatus, Member, Stage};
use crate::catalog;
use crate::error::{Error, Result};
use crate::http::server::Server;
use crate::status::check_note;

/// Until all are asked for.
const RUNS_SHOWN: usize = 10;

pub(super) async fn show(
    context: PageContext,
    Path(id): Path<NodeId>,
    Query(search): Query<Search>,
) -> Result<Response> {
    let server = &context.server;
    let id = server.registry.resolve_in_scope(context.caller().scope(), &id)?;
    if !server.overview.ids().contains(&id) {
        return Err(Error::not_found(format!("there is no machine {id}"), "it may have been renamed or destroyed"));
    }
    let machine = context.visible(server.overview.machine(&id));
    let member = server.catalog.member(&id);
    let revision = server.registry.revisions.of_or_empty(&id);
    let jobs = jobs_of(server, &id).await?;
    let claimed = server.registry.facts.get(&id).map(|facts| facts.grains()).unwrap_or_default();
    let mut grains = server.registry.subject(&id, &revision, claimed).grains;
    grains.sort_keys();
    let revisions =
        if machine.problems.is_empty() { Vec::new() } else { server.overview.history(context.caller().scope()) };
    let problems = problems::of_machine(&context, &machine, &revisions).await;
    let detail = machine.detail.as_ref().filter(|detail| machine.problems.iter().all(|it| it.reason != **detail));
    let own_checks = member.iter().flat_map(|member| &member.checks).filter(|check| !is_reserved(&check.id));
    let in_table_of_checks: Vec<String> = own_checks.filter_map(check_note).collect();
    let record = server.registry.vms.get(&id);
    let known_keys = server.registry.keys.get(&id).map(|enrolment| enrolment.keys.clone()).unwrap_or_default();
    let key = known_keys.iter().min_by_key(|key| key.state);
    let has_second_key = known_keys.len() > 1 && known_keys.iter().any(|key| key.state == KeyState::Denied);
    let body = html! {
        div #machine data-live {
            header {
                div {
                    h1 { (id) " " (stage(machine.stage)) }
                    p {
                        (or_dash(machine.address.map(|address| address.to_string())))
                        (chips(&machine.tags))
                    }
                }
                a.button href=(address("/audit", &[("q", &format!("\"{id}\""))])) { "Audit" }
                @if key.is_some() { a.button href=(keys::path(&id)) { "Keys" } }
                @if context.may_operate() {
                    a.button href=(address("/run", &[("target", id.as_str())])) { "Run a job" }
                    a.button.primary href=(address("/plan", &[("target", id.as_str())])) { "Plan" }
                }
            }
            (problems)
            @if let Some(detail) = detail { p.notice.bad[machine.stage == Stage::Failed] { (prose(detail)) } }
            @if has_second_key { p.notice.warning { (keys::second_key_advice(&id)) " " a href=(keys::path(&id)) { "See its keys" } } }
            @for note in machine.notes.iter().filter(|note| !in_table_of_checks.contains(note)) { p.notice.warning { (prose(note)) } }
            @if !machine.pending_reboot.is_empty() {
                p.notice.warning { (prose(&format!("A reboot is pending, for the change of: {}. `fleetd apply --reboot {id}` does it.", machine.pending_reboot.join(", ")))) }
            }
            div.cards {
                section.card {
                    h2 { "Guest" }
                    @match record.as_ref().map(|record| &record.vm) {
                        None => p.dim { "fleetd has not made a VM or a container for this machine." },
                        Some(vm) => dl {
                            dt { "Kind" } dd { (vm.spec.kind()) }
                            dt { "Site" } dd { (vm.spec.site) }
                            dt { "Node" } dd { (or_dash(vm.node.as_ref())) }
                            dt { "Id" } dd { (or_dash(vm.guest_id.map(|id| id.to_string()))) }
                            dt { "Cores" } dd { (or_dash(vm.spec.cores)) }
                            dt { "Memory" } dd { (or_dash(vm.spec.memory.map(|size| size.to_string()))) }
                            dt { "Disk" } dd { (or_dash(vm.spec.disk.map(|size| size.to_string()))) }
                            @for (name, disk) in &vm.spec.disks { dt { (name) } dd { (disk.size) } }
                            @for (path, bind) in vm.spec.container.iter().flat_map(|it| &it.binds) { dt { (path) } dd { (bind) } }
                        }
                    }
                }
                section.card {
                    h2 { "Agent" }
                    dl {
                        dt { "Link" } dd { (or_dash(machine.agent.map(agent))) }
                        @if is_silent(&machine) { dt { "Last seen" } dd { (last_seen(&machine)) } }
                        dt { "Version" } dd { (or_dash(member.as_ref().map(|member| sanitize(&member.version)))) }
                        dt { "Key" } dd { (or_dash(key.as_ref().map(|key| html! { (word(&key.state)) @if key.state == KeyState::Accepted { small.mono { (key.fingerprint) } } }))) }
                        dt { "First seen" } dd { (or_dash(key.as_ref().map(|key| time(key.first_seen)))) }
                    }
                }
                section.card {
                    h2 { "States" }
                    dl {
                        dt { "Revision" }
                        dd {
                            (or_dash(machine.revision))
                            @if unapplied_revision(&machine).is_some() { " " (Tone::Warning.badge("assigned, not applied")) }
                            @if let Some(rollout) = machine.rollout { small { "in " (rollouts::link(rollout)) } }
                        }
                        dt { "Last run" } dd { (or_dash(machine.last_run.as_ref().map(|run| html! { (run_text(run)) small { "revision " (run.revision) " · " (time(run.finished)) } }))) }
                        dt { "Drift" }
                        dd {
                            (or_dash(machine.drift.as_ref().map(drift)))
                            @for id in machine.drift.iter().flat_map(|drift| &drift.ids) { small.mono { (sanitize(id)) } }
                        }
                    }
                }
                @if machine.agent.is_some() { (updates::card(&machine)) }
            }
            @if let Some(member) = &member { (health(&machine, member)) }
            (runs(&id, &jobs, &search))
            h2 { "Grains" }
            dl.card.grains { @for (name, value) in &grains { dt { (sanitize(name)) } dd { (sanitize(&grain_text(value))) } } }
        }
    };
    Ok(context.page(Section::FLEET, id.as_str(), body))
}

/// The newest first.
async fn jobs_of(server: &Server, id: &NodeId) -> Result<Vec<JobInfo>> {
    let mut jobs = match server.jobs.list(&JobQuery { machine: Some(id.clone()), cause: None }).await {
        Ok(jobs) => jobs,
        // A machine whose key still waits has a page, and no history.
        Err(Error::NotFound(_)) => Vec::new(),
        Err(error) => return Err(error),
    };
    jobs.reverse();
    Ok(jobs)
}

fn runs(id: &NodeId, all: &[JobInfo], search: &Search) -> Markup {
    let path = format!("/machines/{id}");
    let (shown, pager) = if search.show == "runs" || all.len() <= RUNS_SHOWN {
        search.page(&path, all)
    } else {
        (
            &all[..RUNS_SHOWN],
            html! { nav.pager { a.button href={ (path) "?show=runs#runs" } { "Show all " (all.len()) } } },
        )
    };
    let rows = html! {
        @for job in shown {
            tr id={ "job-" (job.id) } {
                th scope="row" { a.name href=(jobs::machine_job_path(&job.id, id)) { (sanitize(&job.function)) } }
                td { (jobs::status_badge(job)) }
                td { (jobs::cause(job)) }
                td { (or_dash(job.revision)) }
                td.wraps { (sanitize(&job.author)) }
                td { (or_dash(job.duration_ms.map(duration_text))) }
                td { (time(job.started)) }
            }
        }
    };
    html! {
        section #runs {
            h2 { "Runs" }
            @if all.is_empty() { p.dim { "Nothing has run on this machine yet." } }
            @else { (table(&["Job", "Result", "Cause", "Revision", "By", "Duration", "Started"], rows)) (pager) }
        }
    }
}

/// A long list, like the CPU's flags, would push all else off the screen with a line for each item.
fn grain_text(value: &Value) -> String {
    let items = value.as_array().and_then(|items| items.iter().map(scalar_text).collect::<Option<Vec<_>>>());
    items.map_or_else(|| value_text(value), |items| items.join(", "))
}

fn is_silent(machine: &MachineStatus) -> bool {
    machine.agent.is_some_and(|agent| agent != Liveness::Alive)
}

fn last_seen(machine: &MachineStatus) -> Markup {
    html! { @match machine.last_seen { Some(seen) => (time(seen)), None => "before its server last started" } }
}

fn health(machine: &MachineStatus, member: &Member) -> Markup {
    let services = html! {
        @for (service, health) in worst_first(member) {
            tr {
                th scope="row" { (service.name) @if service.id != service.name { small { (service.id) } } }
                td { (Tone::of_health(health).badge(health.name())) }
                td.mono { (or_dash(catalog::target_of(member, service))) }
                td { @if service.is_scraped() { "yes" } @else { "no" } }
                td.wraps { (chips(&service.tags)) }
            }
        }
    };
    let mut checks: Vec<_> = member.checks.iter().filter(|check| !is_reserved(&check.id)).collect();
    checks.sort_by_key(|check| rank(check.status));
    let rows = html! {
        @for check in &checks {
            tr {
                th scope="row" { (sanitize(&check.name)) small { (check.service.as_deref().unwrap_or("the machine")) } }
                td {
                    @if is_silent(machine) { (Tone::Quiet.badge("stale")) small { "was " (check.status.name()) } }
                    @else { (Tone::of_health(check.status).badge(check.status.name())) }
                }
                td.mono.wide { (sanitize(&check.output)) }
            }
        }
    };
    html! {
        @if !member.services.is_empty() { h2 { "Services" } (table(&["Service", "Health", "Address", "Scraped", "Tags"], services)) }
        @if !checks.is_empty() {
            h2 { "Checks" }
            @if is_silent(machine) { p.notice.warning { "These are stale: its agent was last seen " (last_seen(machine)) "." } }
            (table(&["Check", "Status", "Output"], rows))
        }
    }
}
