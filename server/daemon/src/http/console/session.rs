//! The sign-in page, signing in with a token, and signing out.

use axum::extract::{Query, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Redirect, Response};
use axum::{Extension, Form};
use fleetd_shared::secret::Secret;
use maud::html;
use serde::Deserialize;

use super::frame::{brand, document};
use super::parts::{address, prose};
use crate::api::{Action, Role, SIGN_IN_PAGE, SignInPlace};
use crate::error::Result;
use crate::http::{Channel, Server, Shared, Visitor, session_cookie};

#[derive(Deserialize)]
pub(super) struct SignIn {
    #[serde(default)]
    next: String,
    token: Option<Secret>,
}

pub(super) async fn form(State(server): Shared, Query(asked): Query<SignIn>) -> Response {
    page(&server, &asked.next, None)
}

pub(super) fn page(server: &Server, next: &str, refusal: Option<&str>) -> Response {
    let provider = server.people.provider().ok().map(|provider| provider.info());
    let body = html! {
        main.alone {
            h1.brand { (brand()) }
            form.card.stack method="post" action="/sign-in" {
                @if let Some(refusal) = refusal { p.notice.bad role="alert" { (prose(refusal)) } }
                @if let Some(provider) = &provider {
                    // The provider sends the browser back to this address, so the attempt's cookie must be set there.
                    a #provider .button.primary autofocus href={ (provider.console_url) (address(SIGN_IN_PAGE, &[("next", next)])) } {
                        "Sign in through " (provider.name)
                    }
                }
                input type="hidden" name="next" value=(next);
                label { "Token" input type="password" name="token" required autofocus[provider.is_none()] autocomplete="current-password"; }
                @if provider.is_some() { button { "Sign in with a token" } } @else { button.primary { "Sign in" } }
            }
            p.dim { "An admin makes a token with" br; code { "fleetd token create NAME --role operator" } }
        }
    };
    document("Sign in", body)
}

pub(super) async fn sign_in(
    State(server): Shared,
    Extension(channel): Extension<Channel>,
    earlier: Option<Extension<Visitor>>,
    Form(asked): Form<SignIn>,
) -> Result<Response> {
    let token = asked.token.unwrap_or_else(|| Secret::new("")).digest();
    let refuse = |why: &str| Ok((StatusCode::FORBIDDEN, page(&server, &asked.next, Some(why))).into_response());
    let caller = match server.tokens.holder(token, via(&channel)) {
        None => return refuse(&server.tokens.refusal(token).to_string()),
        Some(caller) if caller.role < Role::Viewer => {
            return refuse("that token is only for discovery or for offline plans; use a viewer's");
        }
        Some(caller) => caller,
    };
    end(&server, earlier).await?;
    let cookie = server.tokens.open_session(token).await?;
    server.audit.record(&caller, Action::SignIn, "the console", "").await;
    Ok((session_cookie(Some(&cookie)), Redirect::to(own_page(&asked.next))).into_response())
}

pub(super) async fn sign_out(State(server): Shared, visitor: Option<Extension<Visitor>>) -> Result<Response> {
    end(&server, visitor).await?;
    Ok((session_cookie(None), Redirect::to("/sign-in")).into_response())
}

/// The session is a token's or a person's, and the other kind has nothing to end.
pub(super) async fn end(server: &Server, visitor: Option<Extension<Visitor>>) -> Result<()> {
    let Some(Extension(visitor)) = visitor else { return Ok(()) };
    server.tokens.close_session(&visitor.session).await?;
    server.people.sign_out(&visitor.session, SignInPlace::Console, visitor.caller.via).await
}

pub(super) fn via(channel: &Channel) -> String {
    channel.peer().map(|peer| format!("console {}", peer.address)).unwrap_or_default()
}

/// A link to the sign-in page must not be able to send someone on to another site.
pub(super) fn own_page(next: &str) -> &str {
    let is_own =
        next.starts_with('/') && !next.starts_with("//") && next.chars().all(|c| c.is_ascii_graphic() && c != '\\');
    if is_own { next } else { "/" }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_the_consoles_own_pages_come_next() {
        assert_eq!(super::own_page("/jobs?q=a"), "/jobs?q=a");
        for other in ["https://a.example", "//a.example", "/\\a.example", "/\t/a.example", "/\n", ""] {
            assert_eq!(super::own_page(other), "/");
        }
    }
}
