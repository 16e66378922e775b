//! The list of rollouts, and what other pages say about one.

use axum::extract::Query;
use axum::response::Response;
use fleetd_shared::text::abridge;
use maud::{Markup, html};

use super::frame::{PageContext, Section};
use super::jobs::histories_of_named;
use super::parts::{Search, Tone, empty, help, progress_bar, sanitize, table, time};
use crate::api::words::word;
use crate::api::{RolloutId, RolloutInfo, RolloutState};
use crate::error::Result;
use crate::search::Word;

pub(super) fn path(id: RolloutId) -> String {
    format!("/rollouts/{id}")
}

pub(super) fn link(id: RolloutId) -> Markup {
    html! { a href=(path(id)) { "rollout " (id) } }
}

pub(super) fn tone(state: RolloutState) -> Tone {
    match state {
        RolloutState::Running => Tone::Busy,
        RolloutState::Paused => Tone::Warning,
        RolloutState::Succeeded => Tone::Good,
        RolloutState::Failed => Tone::Bad,
        RolloutState::Aborted | RolloutState::Overtaken => Tone::Quiet,
    }
}

pub(super) fn state_badge(state: RolloutState) -> Markup {
    tone(state).badge(word(&state))
}

pub(super) fn progress(rollout: &RolloutInfo) -> Markup {
    let tally = rollout.tally;
    html! { (progress_bar(tally.done, tally.failed, tally.total())) small { (tally.text()) } }
}

/// A change of revision that has failed waits for an operator. A command that has failed is over.
pub(super) fn can_be_steered(rollout: &RolloutInfo) -> bool {
    match rollout.state {
        RolloutState::Running | RolloutState::Paused => true,
        RolloutState::Failed => rollout.kind.changes_revision(),
        RolloutState::Succeeded | RolloutState::Aborted | RolloutState::Overtaken => false,
    }
}

pub(super) async fn list(context: PageContext, Query(search): Query<Search>) -> Result<Response> {
    let words = Word::all_in(&search.q);
    let histories = histories_of_named(&context, &search.q).await?;
    let mut rollouts = context.server.rollouts.list_for(&context.caller()).await?;
    rollouts.retain(|rollout| {
        let text = searchable_text(rollout).to_lowercase();
        let ran_on = |word: &Word| {
            histories.iter().any(|(id, jobs)| word.names(id) && jobs.iter().any(|job| job.rollout == Some(rollout.id)))
        };
        words.iter().all(|word| word.is_in(&text) || ran_on(word))
    });
    rollouts.reverse();
    let (shown, pager) = search.page("/rollouts", &rollouts);
    let body = html! {
        header {
            div { h1 { "Rollouts" } p { "Changes that the server takes through the fleet, a batch at a time" } }
            (search.field("Message, state, machine or author"))
        }
        div #rollouts data-live {
            @if shown.is_empty() {
                (empty("There are no such rollouts", help("An apply starts one, and so do `fleetd rollback`, `fleetd reboot` and a job in batches.")))
            } @else {
                (table(&["Rollout", "State", "Machines", "Target", "By", "Started"], html! { @for rollout in shown { (row(rollout)) } }))
                (pager)
            }
        }
    };
    Ok(context.page(Section::ROLLOUTS, "Rollouts", body))
}

fn searchable_text(rollout: &RolloutInfo) -> String {
    let RolloutInfo { id, state, target, author, message, .. } = rollout;
    let message = message.as_deref().unwrap_or_default();
    format!("{id} {} {} {target} {author} {message}", rollout.subject(), word(state))
}

fn row(rollout: &RolloutInfo) -> Markup {
    html! {
        tr id={ "rollout-" (rollout.id) } {
            th scope="row" {
                a.name href=(path(rollout.id)) { (rollout.id) " · " (rollout.subject()) }
                @if let Some(message) = &rollout.message { small { (sanitize(&abridge(message, 60))) } }
            }
            td {
                (state_badge(rollout.state))
                @if !rollout.spared.is_empty() { small.text.warning { "part left undone" } }
            }
            td { (progress(rollout)) }
            td.mono { (sanitize(&abridge(&rollout.target, 40))) }
            td.wraps { (sanitize(&rollout.author)) }
            td { (time(rollout.started)) }
        }
    }
}
