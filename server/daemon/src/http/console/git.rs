//! The followed branch: how its latest commit stands, its plan, and its approval.

use axum::Form;
use axum::extract::Query;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Redirect, Response};
use fleetd_shared::names::NodeId;
use fleetd_shared::text::counted;
use maud::{Markup, html};
use serde::{Deserialize, Serialize};

use super::frame::{PageContext, Section};
use super::parts::{diagnostics, empty, prose, refusal, sanitize, time};
use super::{plan as plan_page, rollouts};
use crate::api::words::{names, word};
use crate::api::{ApplyRequest, Change, CommitChoice, CommitState, FollowMode, GitStatus, LatestCommit, Plan};
use crate::error::{Error, Result};
use crate::http::server::to_the_end;

const PATH: &str = "/git";
const CONFIRMATION: &str = "destroy";

#[derive(Deserialize)]
pub(super) struct Approval {
    /// A `Shown`, as JSON.
    shown: String,
    #[serde(default)]
    confirmation: String,
}

#[derive(Deserialize)]
pub(super) struct Allowed {
    /// Set by the button beneath the list of changes that take an admin.
    #[serde(default)]
    admin: bool,
}

/// What the operator was shown. It travels in the form, so any server can take it.
#[derive(Serialize, Deserialize)]
struct Shown {
    request: ApplyRequest,
    losing_data: Vec<NodeId>,
}

/// One line for another page, if a commit waits or following is in trouble. Otherwise it is empty.
pub(super) fn notice(context: &PageContext) -> Markup {
    let status = context.server.follower.status().filter(|_| context.caller().scope.is_none());
    let is_failing = status.as_ref().is_some_and(GitStatus::is_failing);
    html! {
        @if let Some(text) = status.and_then(|status| status.notice()) {
            p #git-notice .notice.bad[is_failing].warning[!is_failing] { (sanitize(&text)) ". " a href=(PATH) { "See the branch" } }
        }
    }
}

/// With nothing `beneath`, the page keeps itself fresh. Otherwise it goes on showing the commit that was planned.
fn page(context: &PageContext, beneath: Markup) -> Response {
    let Some(status) = context.visible(context.server.follower.status()) else {
        let advice = prose("Set `git-url` in the server's settings, and each commit shows here.");
        return context.page(
            Section::GIT,
            "Git",
            html! { header { h1 { "Git" } } (empty("The server follows no branch", advice)) },
        );
    };
    let body = html! {
        header {
            div { h1 { "Git" } p { "The branch " strong { (sanitize(&status.branch.name)) } " of " span.mono { (sanitize(&status.branch.url)) } } }
            @if context.may_operate() {
                form method="post" action="/git/fetch" { (context.csrf()) button #fetch data-busy="Fetching…" { "Fetch now" } }
            }
        }
        div #branch data-live[beneath.0.is_empty()] {
            (following(&status))
            @if let Some(latest) = &status.latest {
                (commit(latest))
                @if context.may_operate() { (next_step(context, latest)) }
            }
        }
        (beneath)
    };
    context.page(Section::GIT, "Git", body)
}

fn following(status: &GitStatus) -> Markup {
    html! {
        @if let Some(failure) = &status.fetch_failure {
            p.notice.bad role="alert" { "Fetches began to fail " (time(failure.since)) ": " (sanitize(&failure.error)) }
        }
        dl.card {
            dt { "Commits" }
            dd { @if status.branch.mode == FollowMode::Apply { "Are applied" } @else { "Wait for approval" } }
            @if let Some(fetched) = status.fetched { dt { "Fetched" } dd { (time(fetched)) } }
            @if let Some(applied) = &status.applied {
                dt { "Applied" }
                dd {
                    span.mono { (format!("{:.12}", applied.commit)) } ", as revision " (applied.revision) " in " (rollouts::link(applied.rollout))
                    @if let Some(state) = &status.rollout_state { " (" (word(state)) ")" }
                }
            }
            @for number in &status.revisions_by_hand {
                dt { "By hand" } dd { "Machines have been given " a href="/history" { "revision " (number) } }
            }
        }
    }
}

fn commit(latest: &LatestCommit) -> Markup {
    html! {
        h2 { "Latest commit" }
        p #standing .notice.bad[latest.state.is_failure()].warning[latest.state.needs_approval()] { "It " (sanitize(&latest.standing())) "." }
        (diagnostics(&latest.mistakes))
        dl.card {
            dt { "Commit" } dd.mono { (latest.commit.short_id()) }
            dt { "Message" } dd { (sanitize(&latest.commit.subject)) }
            dt { "Author" } dd { (sanitize(&latest.commit.author)) }
            dt { "Seen" } dd { (time(latest.seen)) }
        }
    }
}

fn next_step(context: &PageContext, latest: &LatestCommit) -> Markup {
    let (action, label, advice) = match latest.state {
        CommitState::ForcePushed => {
            ("/git/accept", "Accept the force push", "The commit is then treated as any other.")
        }
        CommitState::Checking | CommitState::Refused => return html! {},
        CommitState::WaitingForAdmin => (
            "/git/plan?admin=true",
            "Allow these changes, and plan",
            "A plan sends each site's credential to the address in this commit, so read the commit first.",
        ),
        _ => (
            "/git/plan",
            "Plan",
            "A plan looks at the sites, and tries the commit's states on each machine without changing it.",
        ),
    };
    html! {
        form method="post" action=(action) {
            (context.csrf())
            input type="hidden" name="commit" value=(latest.commit.id);
            p { button #next-step data-busy="Working…" { (label) } }
            p.dim { (advice) }
        }
    }
}

fn approval(context: &PageContext, plan: &Plan, shown: &Shown) -> Markup {
    let commit = shown.request.change.commit.as_deref().unwrap_or_default();
    html! {
        form.card.approval method="post" action="/git/approve" {
            (context.csrf())
            input type="hidden" name="shown" value=(serde_json::to_string(shown).unwrap_or_default());
            div {
                strong role="status" { (plan.summary()) }
                small { "The commit " span.mono { (format!("{commit:.12}")) } ", for " (counted(plan.machines.len(), "machine")) }
                @if !shown.losing_data.is_empty() {
                    label.text.bad {
                        "Data on " (names(&shown.losing_data)) " is lost only if you type " code { (CONFIRMATION) } ". Without that, the rest is done."
                        input name="confirmation" autocomplete="off" pattern=(CONFIRMATION);
                    }
                }
            }
            button #approve .primary data-busy="Applying…" { "Approve" }
        }
    }
}

fn refused(context: &PageContext, error: Error) -> Response {
    (StatusCode::CONFLICT, page(context, html! { h2 { "Nothing was applied" } (refusal(error)) })).into_response()
}

pub(super) async fn show(context: PageContext) -> Response {
    page(&context, html! {})
}

pub(super) async fn fetch(context: PageContext) -> Result<Redirect> {
    context.server.follower.fetch_now().await.map(|_| Redirect::to(PATH))
}

pub(super) async fn accept(context: PageContext, Form(choice): Form<CommitChoice>) -> Result<Redirect> {
    let (server, caller) = (context.server.clone(), context.caller());
    to_the_end(async move { server.follower.accept_force_push(&choice.commit, &caller).await }).await?;
    Ok(Redirect::to(PATH))
}

pub(super) async fn plan(
    context: PageContext,
    Query(allowed): Query<Allowed>,
    Form(choice): Form<CommitChoice>,
) -> Response {
    plan_of(&context, &choice.commit, allowed)
        .await
        .map_or_else(|error| refused(&context, error), |plan| page(&context, plan))
}

async fn plan_of(context: &PageContext, commit: &str, allowed: Allowed) -> Result<Markup> {
    let change = Change { as_operator: !allowed.admin, ..context.server.follower.change_of(commit)? };
    let plan = context.server.deployer.plan(change.clone(), &context.caller()).await?;
    let losing_data = plan.vms.iter().filter(|vm| vm.is_destructive()).map(|vm| vm.id.clone()).collect();
    let shown = Shown { request: ApplyRequest::of(change, &plan), losing_data };
    Ok(
        html! { (plan_page::warnings(&plan)) (plan_page::order(&plan)) (plan_page::changes(&plan)) (approval(context, &plan, &shown)) },
    )
}

pub(super) async fn approve(context: PageContext, Form(form): Form<Approval>) -> Result<Response> {
    let shown = serde_json::from_str(&form.shown);
    let Shown { mut request, losing_data } =
        shown.map_err(|_| Error::invalid("that is not a plan", "make a new one"))?;
    request.destroy = if form.confirmation.trim() == CONFIRMATION { losing_data } else { Vec::new() };
    let (server, caller) = (context.server.clone(), context.caller());
    match to_the_end(async move { server.follower.approve(request, &caller).await }).await {
        Ok(published) => Ok(plan_page::applied(&context, &published)),
        Err(conflict @ Error::Conflict(_)) => Ok(refused(&context, conflict)),
        Err(error) => Err(error),
    }
}
