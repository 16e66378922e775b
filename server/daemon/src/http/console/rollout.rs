//! One rollout's page, and the buttons that steer it.

use axum::Form;
use axum::extract::{Path, Query};
use axum::response::{IntoResponse, Redirect, Response};
use fleetd_shared::job::JobId;
use maud::{Markup, html};
use serde::Deserialize;

use super::frame::{PageContext, Section};
use super::jobs::machine_job_path;
use super::parts::{Search, Tone, address, empty, machine_link, or_dash, prose, sanitize, table, time};
use super::rollouts::{can_be_steered, path, progress, state_badge, tone};
use crate::api::words::{names, run_text, word};
use crate::api::{
    MemberState, Phase, RolloutAction, RolloutDetails, RolloutId, RolloutInfo, RolloutMember, RolloutState,
};
use crate::error::Result;
use crate::http::server::to_the_end;

const HEADINGS: [&str; 4] = ["Machine", "State", "Detail", "Run"];

/// When a machine's turn comes.
#[derive(Clone, Copy, PartialEq)]
enum Turn {
    AtOnce,
    Batch(usize),
    Last,
}

struct Row<'a> {
    turn: Turn,
    member: &'a RolloutMember,
}

pub(super) async fn show(
    context: PageContext,
    Path(id): Path<RolloutId>,
    Query(search): Query<Search>,
) -> Result<Response> {
    let RolloutDetails { rollout, machines, .. } = context.server.rollouts.details_for(id, &context.caller()).await?;
    let may_change = rollout.ended.is_none() || can_be_steered(&rollout);

    let matches = search.matcher();
    let mut rows = rows_of(&machines);
    rows.retain(|row| matches(&|| format!("{} {}", row.member.id, word(&row.member.state))));
    let (shown, pager) = search.page(&path(id), &rows);

    let body = html! {
        header #rollout data-live[may_change] {
            div {
                h1 { "Rollout " (id) " " (state_badge(rollout.state)) }
                p { "The " (rollout.subject()) ", started by " (sanitize(&rollout.author)) " " (time(rollout.started)) }
            }
            @if context.may_operate() && can_be_steered(&rollout) { (buttons(&context, &rollout)) }
        }
        div #summary data-live[may_change] { (notices(&rollout)) (summary(&rollout)) }
        div.heading { h2 { "Machines, in order" } (search.field("Machine or state")) }
        div #members data-live[may_change] data-searched {
            @if machines.is_empty() {
                (empty("It has no machines", html! { "There was nothing for it to do on any." }))
            } @else if shown.is_empty() {
                (empty("No machine matches", html! { a href=(path(id)) { "Show them all" } }))
            } @else {
                (batches(&rollout, shown))
                (pager)
            }
        }
    };
    Ok(context.page(Section::ROLLOUTS, &format!("Rollout {id}"), body))
}

/// The machines come in the order of their turns, so one without a batch goes last if any batch is before it.
fn rows_of(machines: &[RolloutMember]) -> Vec<Row<'_>> {
    let mut rows = Vec::new();
    let mut turn = Turn::AtOnce;
    for member in machines {
        turn = match member.batch {
            Some(number) => Turn::Batch(number),
            None if turn == Turn::AtOnce => Turn::AtOnce,
            None => Turn::Last,
        };
        rows.push(Row { turn, member });
    }
    rows
}

fn buttons(context: &PageContext, rollout: &RolloutInfo) -> Markup {
    // Each has its own id, so that a refresh never turns the focused button into another.
    html! {
        form.buttons method="post" action=(path(rollout.id)) {
            (context.csrf())
            @if rollout.state == RolloutState::Running {
                button #pause name="action" value="pause" title="Start no further batch" { "Pause" }
            } @else {
                button #resume .primary name="action" value="resume" { "Resume" }
            }
            @if rollout.state == RolloutState::Failed {
                button #skip name="action" value="skip" { "Resume without the failed" }
            }
            a #abort .button.danger href={ (path(rollout.id)) "/abort" } { "Abort…" }
        }
    }
}

fn notices(rollout: &RolloutInfo) -> Markup {
    html! {
        @if let Some(reason) = &rollout.reason {
            div #reason .notice.(tone(rollout.state).class()) role="status" {
                p { (sanitize(reason)) }
                @if let Some(next_step) = &rollout.next_step { p { strong { "Next: " } (prose(next_step)) } }
            }
        }
        @if !rollout.spared.is_empty() {
            p #spared .notice.warning {
                strong { "Left undone: " }
                "the changes that lose data on " (names(&rollout.spared)) " were not confirmed. The next plan shows them again."
            }
        }
    }
}

fn summary(rollout: &RolloutInfo) -> Markup {
    html! {
        dl.card {
            @if let Some(message) = &rollout.message { dt { "Message" } dd { (sanitize(message)) } }
            dt { "Target" } dd.mono { (sanitize(&rollout.target)) }
            @if let Some(revision) = rollout.revision {
                dt { "Revision" }
                dd { (revision) @if let Some(parent) = rollout.parent.filter(|parent| *parent != revision) { ", after " (parent) } }
            }
            @if let Some(job) = &rollout.job { dt { "Job" } dd { a href={ "/jobs/" (job) } { (job) } } }
            dt { "Machines" }
            dd {
                (progress(rollout))
                @if rollout.tally.failed > 0 { a href=(address(&path(rollout.id), &[("q", "failed")])) { "Show only the failed" } }
            }
            @if let Some(ended) = rollout.ended { dt { @if can_be_steered(rollout) { "Stopped" } @else { "Ended" } } dd { (time(ended)) } }
        }
    }
}

fn batches(rollout: &RolloutInfo, rows: &[Row]) -> Markup {
    let body = html! {
        @for group in rows.chunk_by(|a, b| a.turn == b.turn) {
            tr.group {
                th colspan=(HEADINGS.len()) {
                    @match group[0].turn {
                        Turn::AtOnce => "At once",
                        Turn::Batch(number) => { "Batch " (number) " of " (rollout.batches) }
                        Turn::Last => "Last, as they were off or offline",
                    }
                }
            }
            @for row in group { (member_row(rollout, row.member)) }
        }
    };
    table(&HEADINGS, body)
}

fn member_row(rollout: &RolloutInfo, member: &RolloutMember) -> Markup {
    let tone = match member.state {
        MemberState::Preparing
        | MemberState::Starting
        | MemberState::Running
        | MemberState::Settling
        | MemberState::Finishing => Tone::Busy,
        MemberState::Done => Tone::Good,
        MemberState::Failed => Tone::Bad,
        MemberState::Offline | MemberState::Undoing => Tone::Warning,
        MemberState::Waiting | MemberState::Skipped => Tone::Quiet,
    };
    html! {
        tr id={ "member-" (member.id) } {
            th scope="row" { (machine_link(&member.id)) }
            td { (tone.badge(member.state_text())) }
            td.wide {
                (sanitize(member.detail.as_deref().unwrap_or_default()))
                @if let Some(undo) = member.undo.as_ref().filter(|_| member.state == MemberState::Failed) {
                    p { (sanitize(&undo.text())) }
                }
                @for check in &member.critical_checks {
                    details { summary { "The check " (sanitize(&check.id)) } pre { (sanitize(&check.output)) } }
                }
            }
            td {
                @if member.jobs.is_empty() { (or_dash(run_link(rollout, member))) } @else { (job_links(rollout, member)) }
            }
        }
    }
}

/// A hook may have run on another machine, so its link is to the whole job.
fn job_links(rollout: &RolloutInfo, member: &RolloutMember) -> Markup {
    let link = |phase: Phase, job: &JobId| match phase {
        Phase::Pre | Phase::Post => format!("/jobs/{job}"),
        _ => machine_job_path(job, &member.id),
    };
    html! {
        @if let Some(run) = run_link(rollout, member) { div { (run) } }
        @for (phase, job) in &member.jobs { div { a href=(link(*phase, job)) { (word(phase)) } } }
    }
}

/// To the machine's state run, or else to its part of the rollout's command.
fn run_link(rollout: &RolloutInfo, member: &RolloutMember) -> Option<Markup> {
    if let Some(run) = &member.run {
        let Some(job) = &run.job else { return Some(html! { (run_text(run)) }) };
        return Some(html! { a href=(machine_job_path(job, &member.id)) { (run_text(run)) } });
    }
    let job = rollout.job.as_ref()?;
    let has_started = member.state.is_in_progress() || matches!(member.state, MemberState::Done | MemberState::Failed);
    has_started.then(|| html! { a href=(machine_job_path(job, &member.id)) { "Output" } })
}

/// An abort cannot be taken back, so it has a page that asks.
pub(super) async fn confirm_abort(context: PageContext, Path(id): Path<RolloutId>) -> Result<Response> {
    let rollout = context.server.rollouts.details_for(id, &context.caller()).await?.rollout;
    if !can_be_steered(&rollout) {
        return Ok(Redirect::to(&path(id)).into_response());
    }
    let title = format!("Abort rollout {id}?");
    let body = html! {
        header { div { h1 { (title) } p { "The " (rollout.subject()) ", started by " (sanitize(&rollout.author)) " " (time(rollout.started)) } } }
        (summary(&rollout))
        p.notice.warning { "It cannot be resumed afterwards. Machines that have the change keep it, and those that wait stay as they are." }
        form.buttons method="post" action=(path(id)) {
            (context.csrf())
            button.danger name="action" value="abort" { "Abort the rollout" }
            a.button href=(path(id)) { "Go back" }
        }
    };
    Ok(context.page(Section::ROLLOUTS, &title, body))
}

#[derive(Deserialize)]
pub(super) struct SteerForm {
    action: RolloutAction,
}

pub(super) async fn steer(
    context: PageContext,
    Path(id): Path<RolloutId>,
    Form(form): Form<SteerForm>,
) -> Result<Redirect> {
    to_the_end(async move { context.server.rollouts.steer(id, form.action, &context.caller()).await }).await?;
    Ok(Redirect::to(&path(id)))
}
