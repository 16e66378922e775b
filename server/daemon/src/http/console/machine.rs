//! One machine's page.

use axum::extract::Path;
use axum::response::Response;
use fleetd_shared::check::is_reserved;
use fleetd_shared::names::NodeId;
use fleetd_shared::state::scalar_text;
use maud::{Markup, html};
use serde_json::Value;

use super::fleet::{agent, drift};
use super::frame::{Section, Visit};
use super::parts::{Tone, address, foreign, or_dash, prose, stage, table, time};
use crate::api::words::{run_text, value_text, word};
use crate::api::{KeyState, Member, Stage};
use crate::catalog;
use crate::error::{Error, Result};

pub(super) async fn show(visit: Visit, Path(id): Path<NodeId>) -> Result<Response> {
    let server = &visit.server;
    let id = server.registry.resolve_name(&id)?;
    if !server.overview.ids().contains(&id) {
        return Err(Error::not_found(format!("there is no machine {id}"), "it may have been renamed or destroyed"));
    }
    let (machine, member, revision) =
        (server.overview.machine(&id), server.catalog.member(&id), server.registry.revisions.of_or_empty(&id));
    let claimed = server.registry.facts.get(&id).map(|facts| facts.grains()).unwrap_or_default();
    let mut grains = server.registry.subject(&id, &revision, claimed).grains;
    grains.sort_keys();
    let (declared, record) = (revision.fleet.machines.get(&id), server.registry.vms.get(&id));
    let key =
        server.registry.keys.get(&id).and_then(|enrolment| enrolment.keys.iter().min_by_key(|key| key.state).cloned());
    let body = html! {
        div #machine data-live {
            header {
                div {
                    h1 { (id) " " (stage(machine.stage)) }
                    p {
                        (or_dash(machine.address.map(|address| address.to_string())))
                        @for tag in declared.iter().flat_map(|it| &it.tags) { " " span.chip { (foreign(tag)) } }
                    }
                }
                a.button href=(address("/audit", &[("q", id.as_str())])) { "Audit" }
                @if visit.may_operate() {
                    @if machine.key == Some(KeyState::Pending) { a.button href=(address("/keys", &[("q", id.as_str())])) { "See its key" } }
                    a.button href=(address("/run", &[("target", id.as_str())])) { "Run a job" }
                    a.button.primary href=(address("/plan", &[("target", id.as_str())])) { "Plan" }
                }
            }
            @if let Some(detail) = &machine.detail { p.notice.bad[machine.stage == Stage::Failed] { (prose(detail)) } }
            @for note in &machine.notes { p.notice.warning { (prose(note)) } }
            div.cards {
                section.card {
                    h2 { "VM" }
                    @match record.as_ref().map(|record| &record.vm) {
                        None => p.dim { "fleetd has not made a VM for this machine." },
                        Some(vm) => dl {
                            dt { "Site" } dd { (vm.spec.site) }
                            dt { "Node" } dd { (or_dash(vm.node.as_ref())) }
                            dt { "VM id" } dd { (or_dash(vm.guest_id.map(|id| id.to_string()))) }
                            dt { "Cores" } dd { (or_dash(vm.spec.cores)) }
                            dt { "Memory" } dd { (or_dash(vm.spec.memory.map(|size| size.to_string()))) }
                            dt { "Disk" } dd { (or_dash(vm.spec.disk.map(|size| size.to_string()))) }
                        }
                    }
                }
                section.card {
                    h2 { "Agent" }
                    dl {
                        dt { "Link" } dd { (or_dash(machine.agent.map(agent))) }
                        dt { "Version" } dd { (or_dash(member.as_ref().map(|member| foreign(&member.version)))) }
                        dt { "Key" } dd { (or_dash(key.as_ref().map(|key| html! { (word(&key.state)) @if key.state == KeyState::Accepted { small.mono { (key.fingerprint) } } }))) }
                        dt { "First seen" } dd { (or_dash(key.as_ref().map(|key| time(key.first_seen)))) }
                    }
                }
                section.card {
                    h2 { "States" }
                    dl {
                        dt { "Revision" } dd { (or_dash(machine.revision)) }
                        dt { "Last run" } dd { (or_dash(machine.last_run.as_ref().map(|run| html! { (run_text(run)) small { "revision " (run.revision) " · " (time(run.finished)) } }))) }
                        dt { "Drift" }
                        dd {
                            (or_dash(machine.drift.as_ref().map(drift)))
                            @for id in machine.drift.iter().flat_map(|drift| &drift.ids) { small.mono { (foreign(id)) } }
                        }
                    }
                }
            }
            @if let Some(member) = &member { (health(member)) }
            h2 { "Grains" }
            dl.card.grains { @for (name, value) in &grains { dt { (foreign(name)) } dd { (foreign(&grain_text(value))) } } }
        }
    };
    Ok(visit.page(Section::FLEET, id.as_str(), body))
}

/// A long list, like the CPU's flags, would push all else off the screen with a line for each item.
fn grain_text(value: &Value) -> String {
    let items = value.as_array().and_then(|items| items.iter().map(scalar_text).collect::<Option<Vec<_>>>());
    items.map_or_else(|| value_text(value), |items| items.join(", "))
}

fn health(member: &Member) -> Markup {
    let services = html! {
        @for service in &member.services {
            @let health = member.health_of(Some(service));
            tr {
                th scope="row" { (service.name) @if service.id != service.name { small { (service.id) } } }
                td { (Tone::of_health(health).badge(health.name())) }
                td.mono { (or_dash(catalog::target_of(member, service))) }
                td { @if service.is_scraped() { "yes" } @else { "no" } }
                td { @for tag in &service.tags { span.chip { (foreign(tag)) } " " } }
            }
        }
    };
    let checks: Vec<_> = member.checks.iter().filter(|check| !is_reserved(&check.id)).collect();
    let rows = html! {
        @for check in &checks {
            tr {
                th scope="row" { (foreign(&check.name)) small { (check.service.as_deref().unwrap_or("the machine")) } }
                td { (Tone::of_health(check.status).badge(check.status.name())) }
                td.mono.wide { (foreign(&check.output)) }
            }
        }
    };
    html! {
        @if !member.services.is_empty() { h2 { "Services" } (table(&["Service", "Health", "Address", "Scraped", "Tags"], services)) }
        @if !checks.is_empty() { h2 { "Checks" } (table(&["Check", "Status", "Output"], rows)) }
    }
}
