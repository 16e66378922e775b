//! Agents' keys, and the decision on those that wait.

use axum::Form;
use axum::extract::Query;
use axum::response::{IntoResponse, Redirect, Response};
use fleetd_shared::identity::Fingerprint;
use fleetd_shared::names::NodeId;
use maud::{Markup, html};
use serde::Deserialize;

use super::frame::{PageContext, Section};
use super::parts::{Search, Tone, empty, machine_link, prose, table, time};
use crate::api::words::word;
use crate::api::{KeyAction, KeyChange, KeyInfo, KeyState};
use crate::error::{Error, Result};
use crate::http::server::to_the_end;

pub(super) async fn list(context: PageContext, Query(search): Query<Search>) -> Response {
    let (mut keys, matches) = (context.server.enrolments.list(), search.matcher());
    keys.retain(|key| matches(&|| format!("{} {} {} {}", key.id, key.fingerprint, key.from, word(&key.state))));
    // A newcomer goes last, so that it does not take the place of the key that someone is about to accept.
    keys.sort_by_key(|key| {
        (key.state != KeyState::Pending, (key.state == KeyState::Pending).then_some(key.first_seen))
    });
    let (shown, pager) = search.page("/keys", &keys);
    let (waiting, settled) = shown.split_at(shown.partition_point(|key| key.state == KeyState::Pending));
    let rows = html! {
        @for key in settled {
            tr {
                th scope="row" { (machine_link(&key.id)) }
                td { (if key.state == KeyState::Accepted { Tone::Good } else { Tone::Bad }.badge(word(&key.state))) }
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
            @for key in waiting { (request(&context, key)) }
            @if keys.is_empty() && !search.q.is_empty() {
                (empty("No key matches", html! { a href="/keys" { "Show them all" } }))
            } @else if waiting.is_empty() && search.q.is_empty() && search.page < 2 {
                (empty("No key is waiting", prose("A new machine's key shows up here as soon as its agent dials.")))
            }
            @if !settled.is_empty() { (table(&["Machine", "State", "Fingerprint", "From", "First seen"], rows)) }
            (pager)
        }
    };
    context.page(Section::KEYS, "Keys", body)
}

fn request(context: &PageContext, key: &KeyInfo) -> Markup {
    html! {
        form.card.request id={ "key-" (key.id) "-" (key.fingerprint) } method="post" action="/keys" aria-label={ "The key of " (key.id) } {
            div {
                h2 { (key.id) " " @if key.proof.is_some() { (Tone::Good.badge("proven")) } @else { (Tone::Warning.badge("not proven")) } }
                p {
                    @match &key.proof {
                        Some(proof) => { "Its token proves that it is " (proof) "." }
                        None if key.needs_fingerprint => (prose("It claims a declared VM's name, and showed no token. Copy the fingerprint from the machine's own log, `journalctl -u fleetd-agent`.")),
                        None => (prose("Anyone could have sent it. Compare the fingerprint with the one in `journalctl -u fleetd-agent` on the machine.")),
                    }
                }
                small { @if !key.needs_fingerprint { span.mono { (key.fingerprint) } " · " } "from " (key.from) " · " (time(key.first_seen)) }
            }
            @if context.may_operate() {
                (context.csrf())
                input type="hidden" name="id" value=(key.id);
                input type="hidden" name="fingerprint" value=(key.fingerprint);
                @if key.needs_fingerprint { input.mono name="typed" placeholder="Its fingerprint" aria-label="Its fingerprint" required autocomplete="off"; }
                button.primary name="action" value="accept" { "Accept" }
                button.danger name="action" value="reject" formnovalidate { "Reject" }
            }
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

pub(super) async fn decide(
    context: PageContext,
    Form(Decision { action, id, fingerprint, typed }): Form<Decision>,
) -> Result<Response> {
    let vouched = typed.trim().parse().is_ok_and(|typed: Fingerprint| typed == fingerprint);
    if action == KeyAction::Accept && !vouched && !typed.is_empty() {
        return Err(Error::invalid(
            format!("that is not the fingerprint of the key that asks to be {id}"),
            "check it, or reject the key",
        ));
    }
    let change = KeyChange { action, keys: vec![(id, fingerprint)], vouched };
    let changed =
        to_the_end(async move { Ok(context.server.enrolments.change(change, &context.caller()).await) }).await?;
    match changed.into_iter().find_map(|changed| changed.error) {
        Some(refusal) => Err(Error::Conflict(refusal.into())),
        None => Ok(Redirect::to("/keys").into_response()),
    }
}
