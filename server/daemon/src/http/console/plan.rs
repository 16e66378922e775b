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

use super::frame::{PageContext, Section};
use super::outcome::{outcome, panel};
use super::parts::{Tone, address, diagnostics, empty, help, prose, refusal, sanitize, time};
use super::rollouts;
use crate::api::words::{sequence_steps, vm_change, word};
use crate::api::{ApplyRequest, Change, Plan, Published, RevisionInfo};
use crate::error::{Error, Result};
use crate::http::server::to_the_end;

/// Of each kind. A plan for thousands of machines is read by its summary, and by narrowing it.
const SHOWN: usize = 100;
const CONFIRMATION: &str = "destroy";

/// The whole page is one form, so that Apply sends the fields as the operator sees them.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct PlanForm {
    target: String,
    message: String,
    /// A `ShownPlan`, as JSON.
    shown: String,
    confirmation: String,
}

/// What the operator was shown. It travels in the form, so any server can take it.
#[derive(Serialize, Deserialize)]
struct ShownPlan {
    request: ApplyRequest,
    /// The VMs that would lose data.
    destructive: Vec<NodeId>,
}

fn unless_empty(field: &str) -> Option<String> {
    Some(field.trim().to_owned()).filter(|text| !text.is_empty())
}

fn page(context: &PageContext, revision: Option<&RevisionInfo>, form: &PlanForm, beneath: Markup) -> Response {
    let body = html! {
        @match revision {
            None => {
                header { h1 { "Plan" } }
                (empty("Nothing has been published yet", help("Run `fleetd publish` in the fleet directory, and then plan here.")))
            }
            Some(RevisionInfo { number, author, time: published, .. }) => {
                header { div { h1 { "Plan" } p { "Of revision " (number) ", published by " (author) " " (time(*published)) } } }
                form method="post" action="/plan" data-address=(address("/plan", &[("target", &form.target)])) {
                    (context.csrf())
                    div.card.row {
                        label { "Target" input #target .mono name="target" value=(form.target) placeholder="every machine" spellcheck="false" autocomplete="off"; }
                        label { "Message" input name="message" value=(form.message) placeholder="why, for the rollout's record" autocomplete="off"; }
                        // The first button is the one that Enter presses, so Enter never applies.
                        button #plan .primary[beneath.0.is_empty()] formnovalidate data-busy="Planning…" { "Plan" }
                    }
                    @if beneath.0.is_empty() { p.dim { "A plan looks at the sites, and tries the states on each machine without changing it." } }
                    (beneath)
                }
            }
        }
    };
    context.page(Section::PLAN, "Plan", body)
}

pub(super) async fn form(context: PageContext, Query(form): Query<PlanForm>) -> Response {
    page(&context, context.server.registry.revisions.newest().as_ref(), &form, html! {})
}

pub(super) async fn preview(context: PageContext, Form(form): Form<PlanForm>) -> Response {
    make_plan(&context, &form, html! {}).await
}

async fn plan_within_scope(context: &PageContext, mut change: Change) -> Result<(Change, Plan)> {
    let caller = context.caller();
    if let Some(scope) = caller.scope() {
        change.snapshot = context.server.scopes.limit(change.snapshot, scope).await?;
    }
    Ok((change.clone(), context.server.deployer.plan(change, &caller).await?))
}

async fn make_plan(context: &PageContext, form: &PlanForm, notice: Markup) -> Response {
    let Some(revision) = context.server.registry.revisions.newest() else {
        return page(context, None, form, html! {});
    };
    let change = Change {
        target: unless_empty(&form.target),
        commit: revision.commit.clone(),
        modified: revision.modified,
        ..Change::of(revision.snapshot)
    };
    let (change, plan) = match plan_within_scope(context, change).await {
        Ok(planned) => planned,
        Err(error) => {
            let page = page(context, Some(&revision), form, html! { (notice) (refusal(error)) });
            return (StatusCode::BAD_REQUEST, page).into_response();
        }
    };
    let destructive = plan.vms.iter().filter(|vm| vm.is_destructive()).map(|vm| vm.id.clone()).collect();
    let shown = ShownPlan { request: ApplyRequest::of(change, &plan), destructive };
    let beneath = html! {
        p #other-target .notice.warning role="status" hidden { "The target has changed. Press Plan to see what would be done to it." }
        div #shown-plan { (notice) (warnings(&plan)) (order(&plan)) (changes(&plan)) (approval(&plan, &shown)) }
    };
    page(context, Some(&revision), form, beneath)
}

pub(super) fn warnings(plan: &Plan) -> Markup {
    html! {
        (diagnostics(&plan.warnings))
        @for id in &plan.overtakes { p.notice.warning { "This overtakes " (rollouts::link(*id)) ", which is not finished and then stops." } }
        @for network in &plan.networks { p.notice { "The network " (network.name) " is to be created on " (network.site) "." } }
        @if !plan.playbooks.is_empty() { p.notice.warning { (help("Playbooks are due, and only `fleetd apply` on a workstation runs them.")) } }
    }
}

pub(super) fn order(plan: &Plan) -> Markup {
    let steps = sequence_steps(&plan.sequence);
    html! {
        @if !steps.is_empty() {
            h2 { "Order" }
            dl #order .card { @for step in &steps { dt { (step.label) } dd { (step.machines) } } }
            p.dim { "Each batch starts when the machines of the one before are done and well." }
        }
    }
}

/// What loses data or fails comes first.
pub(super) fn changes(plan: &Plan) -> Markup {
    let mut vms: Vec<_> = plan.notable_vms().collect();
    vms.sort_by_key(|vm| !vm.is_destructive());
    let mut states: Vec<_> = plan.states.iter().filter(|(_, dry_run)| !dry_run.is_quiet()).collect();
    states.sort_by_key(|(_, dry_run)| dry_run.succeeded());
    let rest = |all: usize| html! { @if all > SHOWN { p.notice { "And " (counted(all - SHOWN, "more machine")) ". Narrow the target to see them." } } };
    html! {
        @if !vms.is_empty() { h2 { "Guests" } @for plan in vms.iter().take(SHOWN) { (vm(plan)) } (rest(vms.len())) }
        @if !states.is_empty() { h2 { "States" } @for (id, dry_run) in states.iter().take(SHOWN) { (outcome(id, dry_run)) } (rest(states.len())) }
    }
}

fn vm(plan: &VmPlan) -> Markup {
    let tone = match plan.operation {
        _ if plan.is_destructive() => Tone::Bad,
        Some(Operation::Create | Operation::Import | Operation::Reinstall | Operation::Rebuild) => Tone::Good,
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
                        span.mono { @if let Some(from) = &change.from { (sanitize(from)) " → " } (sanitize(&change.to)) }
                        @if change.impact != Impact::Live { " " (Tone::Warning.badge(word(&change.impact))) }
                    }
                }
            }
        }
    };
    panel(&plan.id, tone.badge(vm_change(plan).1), &format!("on {}", plan.site), content)
}

fn approval(plan: &Plan, shown: &ShownPlan) -> Markup {
    let destructive = shown.destructive.iter().map(NodeId::as_str).collect::<Vec<_>>().join(", ");
    html! {
        div.card.approval {
            input type="hidden" name="shown" value=(serde_json::to_string(shown).unwrap_or_default());
            div {
                strong role="status" { (plan.summary()) }
                small {
                    "For " (counted(plan.machines.len(), "machine"))
                    @if let Some(target) = &shown.request.change.target { ": " span.mono { (sanitize(&abridge(target, 100))) } }
                }
                @if !destructive.is_empty() {
                    label.text.bad {
                        "This loses data on " (abridge(&destructive, 400)) ". Type " code { (CONFIRMATION) } " to allow that, or leave it empty to do only the rest."
                        input name="confirmation" autocomplete="off" pattern=(CONFIRMATION);
                    }
                }
            }
            button #apply .primary[!plan.is_empty()] formaction="/apply" data-busy="Applying…" { "Apply" }
        }
    }
}

pub(super) async fn apply(context: PageContext, Form(form): Form<PlanForm>) -> Result<Response> {
    let unreadable = |_| Error::invalid("that is not a plan", "make a new one");
    let ShownPlan { mut request, destructive } = serde_json::from_str(&form.shown).map_err(unreadable)?;
    if request.change.target != unless_empty(&form.target) {
        let notice = html! { p.notice.warning role="alert" { "Nothing was applied, because the target was edited after the plan was made. This is the plan for the new target." } };
        return Ok(make_plan(&context, &form, notice).await);
    }
    request.change.message = unless_empty(&form.message);
    request.destroy = if form.confirmation.trim() == CONFIRMATION { destructive } else { Vec::new() };

    let server = context.server.clone();
    let caller = context.caller();
    match to_the_end(async move { server.deployer.apply(request, &caller).await }).await {
        Ok(published) => Ok(applied(&context, &published)),
        Err(conflict @ Error::Conflict(_)) => Ok(refused(&context, &form, conflict)),
        Err(error) => Err(error),
    }
}

/// The fields keep their text, so a new plan is one click away.
fn refused(context: &PageContext, form: &PlanForm, conflict: Error) -> Response {
    let beneath = html! {
        h2 { "The plan was not applied" }
        (refusal(conflict))
        p.dim { a href="/rollouts" { "Rollouts" } " and " a href="/history" { "History" } " show what others have done. A new plan is of the newest revision, so after a rollback it shows that rollback being undone." }
    };
    let newest = context.server.registry.revisions.newest();
    (StatusCode::CONFLICT, page(context, newest.as_ref(), form, beneath)).into_response()
}

/// Leads to the rollout. Its record does not name the sites that were left alone, so those are shown first.
pub(super) fn applied(context: &PageContext, published: &Published) -> Response {
    let next = published.rollout.map_or("/".into(), rollouts::path);
    if published.blocked.is_empty() {
        return Redirect::to(&next).into_response();
    }
    let body = html! {
        header { h1 { "Only a part is applied" } }
        @for (site, why) in &published.blocked { p.notice.bad role="alert" { "The site " (site) " is left alone: " (prose(why)) } }
        p { a href=(next) { "Follow the rollout of the rest" } }
    };
    (StatusCode::CONFLICT, context.page(Section::PLAN, "Only a part is applied", body)).into_response()
}
