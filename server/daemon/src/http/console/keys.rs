//! Agents' keys, and the decisions about them.

use axum::Form;
use axum::extract::{Path, Query};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Redirect, Response};
use fleetd_shared::identity::Fingerprint;
use fleetd_shared::names::NodeId;
use maud::{Markup, html};
use serde::Deserialize;

use super::frame::{PageContext, Section};
use super::parts::{Search, Tone, empty, help, prose, refusal, table, time};
use crate::api::words::word;
use crate::api::{KeyAction, KeyChange, KeyInfo, KeyState};
use crate::error::{Error, Result};
use crate::http::server::to_the_end;

pub(super) fn path(id: &NodeId) -> String {
    format!("/keys/{id}")
}

/// A denied key may be that of a reinstalled machine, which stays offline until someone acts.
fn needs_decision(key: &KeyInfo) -> bool {
    matches!(key.state, KeyState::Pending | KeyState::Denied)
}

pub(super) async fn list(context: PageContext, Query(search): Query<Search>) -> Response {
    let (mut keys, matches) = (context.server.enrolments.list(&context.caller()), search.matcher());
    keys.retain(|key| matches(&|| format!("{} {} {} {}", key.id, key.fingerprint, key.from, word(&key.state))));
    // A newcomer goes last, so that it does not take the place of the key that someone is about to accept.
    keys.sort_by_key(|key| (!needs_decision(key), needs_decision(key).then_some(key.first_seen)));
    let (shown, pager) = search.page("/keys", &keys);
    let (waiting, settled) = shown.split_at(shown.partition_point(needs_decision));
    let rows = html! {
        @for key in settled {
            tr {
                th scope="row" { a.name href=(path(&key.id)) { (key.id) } }
                td { (badge(key)) }
                td.mono.dim { (key.fingerprint) }
                td { (key.from) }
                td { (time(key.first_seen)) }
            }
        }
    };
    let body = html! {
        header {
            div { h1 { "Keys" } p { "A machine gets states and secrets only once its key is accepted" } }
            (search.field("Name, fingerprint or address"))
        }
        div #keys data-live {
            div { @for key in waiting { (card(&context, key, None)) } }
            @if keys.is_empty() && !search.q.is_empty() {
                (empty("No key matches", html! { a href="/keys" { "Show them all" } }))
            } @else if waiting.is_empty() && search.q.is_empty() && search.page < 2 {
                (empty("No key is waiting", help("A new machine's key shows up here as soon as its agent dials.")))
            }
            @if !settled.is_empty() { (table(&["Machine", "State", "Fingerprint", "From", "First seen"], rows)) }
            (pager)
        }
    };
    context.page(Section::KEYS, "Keys", body)
}

pub(super) async fn show(context: PageContext, Path(id): Path<NodeId>) -> Response {
    keys_of_machine(&context, &id, None)
}

/// Why a decision about a key was refused.
struct Refused {
    fingerprint: Fingerprint,
    error: Error,
}

/// Every decision leads here, where no other machine's button can be under the pointer.
fn keys_of_machine(context: &PageContext, id: &NodeId, mut refused: Option<Refused>) -> Response {
    let mut keys = context.server.enrolments.list(&context.caller());
    keys.retain(|key| key.id == *id);
    keys.sort_by_key(|key| key.first_seen);
    let body = html! {
        header data-address=(path(id)) {
            div { h1 { "The keys of " (id) } }
            a.button href={ "/machines/" (id) } { "Its page" }
            a.button href="/keys" { "All keys" }
        }
        @for key in &keys {
            (card(context, key, refused.take_if(|it| it.fingerprint == key.fingerprint).map(|it| it.error)))
        }
        @if let Some(about_a_lost_key) = refused { (refusal(about_a_lost_key.error)) }
        @if keys.is_empty() { (empty("It has no key", help("One shows up here as soon as its agent dials."))) }
    };
    context.page(Section::KEYS, &format!("The keys of {id}"), body)
}

fn badge(key: &KeyInfo) -> Markup {
    match key.state {
        KeyState::Pending if key.proof.is_some() => Tone::Good.badge("proven"),
        KeyState::Pending => Tone::Warning.badge("not proven"),
        KeyState::Accepted => Tone::Good.badge(word(&key.state)),
        KeyState::Denied | KeyState::Rejected | KeyState::Revoked => Tone::Bad.badge(word(&key.state)),
    }
}

fn explanation(key: &KeyInfo) -> String {
    let id = &key.id;
    match (key.state, &key.proof) {
        (KeyState::Pending, Some(proof)) => format!("Its token proves that it is {proof}."),
        (KeyState::Pending, None) if key.needs_fingerprint => {
            "It claims a declared VM's name, and showed no token. Copy the fingerprint from the machine's own log, \
             `journalctl -u fleetd-agent`."
                .into()
        }
        (KeyState::Pending, None) => "Anyone could have sent it. Compare the fingerprint with the one in \
                                      `journalctl -u fleetd-agent` on the machine."
            .into(),
        (KeyState::Denied, _) => second_key_advice(id),
        (KeyState::Accepted, _) => format!("This key is accepted, so {id} gets its states and secrets."),
        (KeyState::Rejected | KeyState::Revoked, _) => format!("This key is {}, and gets nothing.", word(&key.state)),
    }
}

pub(super) fn second_key_advice(id: &NodeId) -> String {
    format!(
        "A second key claims the name {id}. If the machine was reinstalled, revoke its old key, and accept the new one \
         when it asks again. If not, reject the second key."
    )
}

fn card(context: &PageContext, key: &KeyInfo, error: Option<Error>) -> Markup {
    html! {
        form.card.request id={ "key-" (key.id) "-" (key.fingerprint) } method="post" action="/keys"
            aria-label={ "The key of " (key.id) } data-keeps-place {
            div {
                h2 { a href=(path(&key.id)) { (key.id) } " " (badge(key)) }
                p { (prose(&explanation(key))) }
                small { @if !key.needs_fingerprint { span.mono { (key.fingerprint) } " · " } "from " (key.from) " · " (time(key.first_seen)) }
                @if let Some(error) = error { (refusal(error)) }
            }
            @if context.may_operate() {
                (context.csrf())
                input type="hidden" name="id" value=(key.id);
                input type="hidden" name="fingerprint" value=(key.fingerprint);
                (actions(key))
            }
        }
    }
}

fn actions(key: &KeyInfo) -> Markup {
    html! {
        @if key.state == KeyState::Pending {
            @if key.needs_fingerprint { input.mono name="typed" placeholder="Its fingerprint" aria-label="Its fingerprint" required autocomplete="off"; }
            button.primary name="action" value="accept" { "Accept" }
        }
        @if needs_decision(key) { (question("Reject", "Reject this key? It will not wait here again.")) }
        @if key.state == KeyState::Accepted {
            (question("Revoke", &format!("Revoke this key? {} is cut off at once, even in the middle of a job.", key.id)))
        }
    }
}

fn question(verb: &str, text: &str) -> Markup {
    html! {
        details.question {
            summary.button { (verb) "…" }
            p { (text) }
            button.danger name="action" value=(verb.to_lowercase()) formnovalidate { (verb) }
        }
    }
}

#[derive(Deserialize)]
pub(super) struct Decision {
    action: KeyAction,
    id: NodeId,
    fingerprint: Fingerprint,
    #[serde(default)]
    typed: String,
}

pub(super) async fn decide(context: PageContext, Form(decision): Form<Decision>) -> Response {
    let (id, fingerprint) = (decision.id.clone(), decision.fingerprint);
    match carry_out(&context, decision).await {
        Ok(()) => Redirect::to(&path(&id)).into_response(),
        Err(error) => {
            let page = keys_of_machine(&context, &id, Some(Refused { fingerprint, error }));
            (StatusCode::BAD_REQUEST, page).into_response()
        }
    }
}

async fn carry_out(context: &PageContext, Decision { action, id, fingerprint, typed }: Decision) -> Result<()> {
    let vouched = typed.trim().parse().is_ok_and(|typed: Fingerprint| typed == fingerprint);
    if action == KeyAction::Accept && !vouched && !typed.is_empty() {
        return Err(Error::invalid(
            format!("that is not the fingerprint of the key that asks to be {id}"),
            "check it, or reject the key",
        ));
    }
    let change = KeyChange { action, keys: vec![(id, fingerprint)], vouched };
    let (server, caller) = (context.server.clone(), context.caller());
    let changed = to_the_end(async move { Ok(server.enrolments.change(change, &caller).await) }).await?;
    match changed.into_iter().find_map(|changed| changed.error) {
        Some(refusal) => Err(Error::Conflict(refusal.into())),
        None => Ok(()),
    }
}
