//! A browser's way to the provider and back, for the console and for `fleetd login`.

use axum::Extension;
use axum::extract::{Query, State};
use axum::http::{HeaderMap, HeaderName, StatusCode, header};
use axum::response::{AppendHeaders, IntoResponse, Redirect, Response};
use fleetd_shared::digest::Digest;
use fleetd_shared::limits;
use fleetd_shared::secret::Secret;
use jiff::Timestamp;
use maud::html;
use serde::Deserialize;

use super::frame::{brand, document};
use super::session::{self, own_page};
use crate::api::SignedIn;
use crate::api::words::word;
use crate::error::{Error, Result};
use crate::http::browser::cookie_in;
use crate::http::{Channel, Server, Shared, Visitor, session_cookie};
use crate::people::{Attempt, Purpose, quoted};

const ATTEMPT_COOKIE: &str = "__Host-fleetd-attempt";
/// A browser drops a cookie of more than 4096 bytes.
const LONGEST_NEXT: usize = 1000;

#[derive(Deserialize)]
pub(super) struct Departure {
    #[serde(default)]
    next: String,
    /// These two are from `fleetd login`.
    challenge: Option<Digest>,
    port: Option<u16>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Arrival {
    state: String,
    code: Option<String>,
    error: String,
    error_description: String,
}

/// A link leads here, and no form, because the content security policy lets no form end at another site.
pub(super) async fn leave(State(server): Shared, Query(asked): Query<Departure>) -> Result<Response> {
    let next = if asked.next.len() <= LONGEST_NEXT { own_page(&asked.next) } else { "/" };
    let purpose = match asked.challenge {
        Some(challenge) => Purpose::Cli { challenge, port: asked.port },
        None => Purpose::Console(next.into()),
    };
    let attempt = Attempt::begin(purpose, Timestamp::now());
    match server.people.provider()?.address_for(&attempt).await {
        Ok(address) => Ok(([attempt_cookie(Some(&attempt.cookie()))], Redirect::to(&address)).into_response()),
        Err(refusal) => refuse(&server, &attempt.purpose, refusal),
    }
}

pub(super) async fn come_back(
    State(server): Shared,
    Extension(channel): Extension<Channel>,
    earlier: Option<Extension<Visitor>>,
    headers: HeaderMap,
    Query(arrival): Query<Arrival>,
) -> Result<Response> {
    let console_url = server.people.provider()?.info().console_url;
    let cookie = cookie_in(&headers, ATTEMPT_COOKIE);
    let attempt = match Attempt::resume(cookie.as_ref(), &arrival.state, Timestamp::now()) {
        Ok(attempt) => attempt,
        Err(refusal) => return refuse(&server, &Purpose::Console("/".into()), refusal),
    };
    let Some(code) = arrival.code else {
        let said = quoted(format!("{} {}", arrival.error, arrival.error_description).trim());
        let refusal = Error::forbidden(format!("the provider did not sign you in: {said}"), "try again");
        return refuse(&server, &attempt.purpose, refusal);
    };
    let signed_in = match server.people.finish(&attempt, code, session::via(&channel)).await {
        Ok(signed_in) => signed_in,
        Err(refusal) => return refuse(&server, &attempt.purpose, refusal),
    };
    let page = match &attempt.purpose {
        Purpose::Console(next) => {
            session::end(&server, earlier).await?;
            (session_cookie(Some(&signed_in.secret)), on_to(own_page(next))).into_response()
        }
        Purpose::Cli { challenge, port } => for_cli(&signed_in, &console_url, *challenge, *port),
    };
    Ok((AppendHeaders([attempt_cookie(None)]), page).into_response())
}

/// It is `Lax`, because the way back starts at the provider's site. Without a value, it removes the cookie.
fn attempt_cookie(value: Option<&Secret>) -> (HeaderName, String) {
    let (value, life) = value.map_or(("", 0), |value| (value.expose(), limits::SIGN_IN_TIME.as_secs()));
    (header::SET_COOKIE, format!("{ATTEMPT_COOKIE}={value}; Path=/; Max-Age={life}; Secure; HttpOnly; SameSite=Lax"))
}

fn refuse(server: &Server, purpose: &Purpose, refusal: Error) -> Result<Response> {
    let (next, status) = match (purpose, &refusal) {
        (Purpose::Console(next), Error::Forbidden(_)) => (next, StatusCode::FORBIDDEN),
        (Purpose::Console(next), Error::Unavailable(_)) => (next, StatusCode::SERVICE_UNAVAILABLE),
        _ => return Err(refusal),
    };
    Ok((status, session::page(server, next, Some(&refusal.to_string()))).into_response())
}

/// A redirect would still count as coming from the provider's site, and so go without the session's `Strict` cookie.
fn on_to(next: &str) -> Response {
    let body = html! { main.alone { h1.brand { (brand()) } p { a href=(next) { "Go on to the console" } } } };
    ([(header::REFRESH, format!("0; url={next}"))], document("Signed in", body)).into_response()
}

/// The code goes only to this browser's own machine, or through the person's hands, and never without their doing. So
/// whoever sends someone a link of their own `fleetd login` gets nothing by its being opened.
fn for_cli(
    SignedIn { secret, caller }: &SignedIn,
    console_url: &str,
    challenge: Digest,
    port: Option<u16>,
) -> Response {
    let body = html! {
        main.alone {
            h1.brand { (brand()) }
            section.card.stack {
                p {
                    "This lets a terminal use " (console_url) " as " strong { (caller.name) }
                    ", with the role " (word(&caller.role)) "."
                }
                p.notice.warning {
                    "Go on only if you have just run " code { "fleetd login" } " yourself. "
                    "If someone has sent you here, close this page and give them nothing from it."
                }
                @if let Some(port) = port {
                    a #allow .button.primary href={ "http://127.0.0.1:" (port) "/" (challenge) "/" (secret.expose()) } {
                        "Sign in my terminal"
                    }
                } @else {
                    label { "Paste this code into that terminal" input #code .mono readonly value=(secret.expose()); }
                }
            }
        }
    };
    document("Sign in a terminal", body)
}
