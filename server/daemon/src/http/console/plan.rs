//! Plan, and then apply, the published revision. Changes to the files come in through `fleetd publish`.

use axum::Form;
use axum::extract::Query;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Redirect, Response};
use fleetd_provision::plan::{Impact, VmPlan};
use fleetd_provision::vm::Operation;
use fleetd_shared::names::NodeId;
use fleetd_shared::text::{abridge, counted};
use maud::{Markup, html};
use serde::{Deserialize, Serialize};

use super::frame::{Section, Visit};
use super::outcome::{outcome, panel};
use super::parts::{Tone, address, diagnostics, empty, foreign, prose, refusal, time};
use crate::api::words::{vm_change, word};
use crate::api::{ApplyRequest, Change, Plan, RevisionInfo};
use crate::error::{Error, Result};
use crate::http::server::to_the_end;

/// Of each kind. A plan for thousands of machines is read by its summary, and by narrowing it.
const SHOWN: usize = 100;
const CONFIRMATION: &str = "destroy";

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Scope {
    target: String,
}

/// What the operator was shown. It travels in the form, so any server can take it.
#[derive(Serialize, Deserialize)]
struct Shown {
    request: ApplyRequest,
    doomed: Vec<NodeId>,
}

#[derive(Deserialize)]
pub(super) struct Approval {
    shown: String,
    #[serde(default)]
    confirmation: String,
}

fn page(visit: &Visit, scope: &Scope, beneath: Markup) -> Response {
    let body = html! {
        @match visit.server.registry.revisions.newest() {
            None => {
                header { h1 { "Plan" } }
                (empty("Nothing has been published yet", prose("Run `fleetd publish` in the fleet directory, and then plan here.")))
            }
            Some(RevisionInfo { number, author, time: published, .. }) => {
                header { div { h1 { "Plan" } p { "Of revision " (number) ", published by " (author) " " (time(published)) } } }
                form.card.row method="post" action="/plan" {
                    (visit.csrf())
                    label { "Target" input.mono name="target" value=(scope.target) placeholder="every machine" spellcheck="false"; }
                    button.primary[beneath.0.is_empty()] data-busy="Planning…" { "Plan" }
                }
                @if beneath.0.is_empty() { p.dim { "A plan looks at the sites, and tries the states on each machine without changing it." } }
                (beneath)
            }
        }
    };
    visit.page(Section::PLAN, "Plan", body)
}

pub(super) async fn form(visit: Visit, Query(scope): Query<Scope>) -> Response {
    page(&visit, &scope, html! {})
}

pub(super) async fn preview(visit: Visit, Form(scope): Form<Scope>) -> Response {
    let Some(RevisionInfo { snapshot, commit, modified, .. }) = visit.server.registry.revisions.newest() else {
        return page(&visit, &scope, html! {});
    };
    let target = Some(scope.target.trim().to_owned()).filter(|target| !target.is_empty());
    let change = Change { target, commit, modified, ..Change::of(snapshot) };
    let plan = match visit.server.deployer.plan(change.clone(), &visit.caller()).await {
        Ok(plan) => plan,
        Err(error) => return (StatusCode::BAD_REQUEST, page(&visit, &scope, refusal(error))).into_response(),
    };
    let doomed = plan.vms.iter().filter(|vm| vm.is_destructive()).map(|vm| vm.id.clone()).collect();
    let shown = Shown { request: ApplyRequest::of(change, &plan), doomed };
    page(&visit, &scope, html! { (changes(&plan)) (approval(&visit, &plan, &shown)) })
}

fn changes(plan: &Plan) -> Markup {
    let (mut vms, mut states): (Vec<_>, Vec<_>) =
        (plan.notable_vms().collect(), plan.states.iter().filter(|(_, it)| !it.is_quiet()).collect());
    vms.sort_by_key(|vm| !vm.is_destructive());
    states.sort_by_key(|(_, outcome)| outcome.succeeded());
    let rest = |all: usize| html! { @if all > SHOWN { p.notice { "And " (counted(all - SHOWN, "more machine")) ". Narrow the target to see them." } } };
    html! {
        (diagnostics(&plan.warnings))
        @for network in &plan.networks { p.notice { "The network " (network.name) " is to be created on " (network.site) "." } }
        @if !plan.playbooks.is_empty() { p.notice.warning { (prose("Playbooks are due, and only `fleetd apply` on a workstation runs them.")) } }
        @if !vms.is_empty() { h2 { "VMs" } @for plan in vms.iter().take(SHOWN) { (vm(plan)) } (rest(vms.len())) }
        @if !states.is_empty() { h2 { "States" } @for (id, dry_run) in states.iter().take(SHOWN) { (outcome(id, dry_run)) } (rest(states.len())) }
    }
}

fn vm(plan: &VmPlan) -> Markup {
    let tone = match plan.operation {
        _ if plan.is_destructive() => Tone::Bad,
        Some(Operation::Create | Operation::Import | Operation::Rebuild) => Tone::Good,
        Some(_) => Tone::Busy,
        None => Tone::Warning,
    };
    let content = html! {
        @if let Some(note) = &plan.note { p { (prose(note)) } }
        @if !plan.changes.is_empty() {
            dl {
                @for change in &plan.changes {
                    dt { (change.field) }
                    dd {
                        span.mono { @if let Some(from) = &change.from { (foreign(from)) " → " } (foreign(&change.to)) }
                        @if change.impact != Impact::Live { " " (Tone::Warning.badge(word(&change.impact))) }
                    }
                }
            }
        }
    };
    panel(&plan.id, tone.badge(vm_change(plan).1), &format!("on {}", plan.site), content)
}

fn approval(visit: &Visit, plan: &Plan, shown: &Shown) -> Markup {
    let doomed = shown.doomed.iter().map(NodeId::as_str).collect::<Vec<_>>().join(", ");
    html! {
        form.card.approval method="post" action="/apply" {
            (visit.csrf())
            input type="hidden" name="shown" value=(serde_json::to_string(shown).unwrap_or_default());
            div {
                strong role="status" { (plan.summary()) }
                small { "For " (counted(plan.machines.len(), "machine")) }
                @if !doomed.is_empty() {
                    label.text.bad {
                        "This loses data on " (abridge(&doomed, 400)) ". Type " code { (CONFIRMATION) } " to allow that, or leave it empty to do only the rest."
                        input name="confirmation" autocomplete="off" pattern=(CONFIRMATION);
                    }
                }
            }
            button.primary[!plan.is_empty()] data-busy="Applying…" { "Apply" }
        }
    }
}

pub(super) async fn apply(visit: Visit, Form(approval): Form<Approval>) -> Result<Redirect> {
    let unreadable = |_| Error::invalid("that is not a plan", "make a new one");
    let Shown { request, doomed } = serde_json::from_str(&approval.shown).map_err(unreadable)?;
    let next = address("/", &[("q", &request.change.target.as_deref().map(as_search).unwrap_or_default())]);
    let destroy = if approval.confirmation.trim() == CONFIRMATION { doomed } else { Vec::new() };
    let request = ApplyRequest { destroy, ..request };
    let published = to_the_end(async move { visit.server.deployer.apply(request, &visit.caller()).await }).await?;
    match published.blocked.first_key_value() {
        Some((site, why)) => {
            Err(Error::Conflict(format!("the site {site} is left alone, and the rest is applied: {why}").into()))
        }
        None => Ok(Redirect::to(&next)),
    }
}

/// The fleet's page would take plain names for words to look for.
fn as_search(target: &str) -> String {
    if target.parse::<NodeId>().is_ok() { format!("L@{target}") } else { target.into() }
}
