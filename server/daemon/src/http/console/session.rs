//! Signing in with a token, and out again.

use axum::extract::{Query, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Redirect, Response};
use axum::{Extension, Form};
use fleetd_shared::secret::Secret;
use maud::html;
use serde::Deserialize;

use super::frame::{brand, document};
use super::parts::prose;
use crate::api::{Action, Role};
use crate::error::Result;
use crate::http::{Channel, Server, Shared, Visitor, session_cookie};

#[derive(Deserialize)]
pub(super) struct SignIn {
    #[serde(default)]
    next: String,
    token: Option<Secret>,
}

pub(super) async fn form(Query(asked): Query<SignIn>) -> Response {
    page(&asked.next, None)
}

fn page(next: &str, refusal: Option<&str>) -> Response {
    let body = html! {
        main.alone {
            h1.brand { (brand()) }
            form.card.stack method="post" action="/sign-in" {
                @if let Some(refusal) = refusal { p.notice.bad role="alert" { (prose(refusal)) } }
                input type="hidden" name="next" value=(next);
                label { "Token" input type="password" name="token" required autofocus autocomplete="current-password"; }
                button.primary { "Sign in" }
            }
            p.dim { "An admin makes one with" br; code { "fleetd token create NAME --role operator" } }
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
    let via = channel.peer().map(|peer| format!("console {}", peer.address)).unwrap_or_default();
    let token = asked.token.unwrap_or_else(|| Secret::new("")).digest();
    let refuse = |why: &str| Ok((StatusCode::FORBIDDEN, page(&asked.next, Some(why))).into_response());
    let caller = match server.tokens.holder(token, via) {
        None => return refuse(&server.tokens.refusal(token).to_string()),
        Some(caller) if caller.role < Role::Viewer => {
            return refuse("that token is only for discovery or for offline plans; use a viewer's");
        }
        Some(caller) => caller,
    };
    end_session(&server, earlier).await?;
    let cookie = server.tokens.open_session(token).await?;
    server.audit.record(&caller, Action::SignIn, "the console", "").await;
    Ok((session_cookie(Some(&cookie)), Redirect::to(own_page(&asked.next))).into_response())
}

pub(super) async fn sign_out(State(server): Shared, visitor: Option<Extension<Visitor>>) -> Result<Response> {
    end_session(&server, visitor).await?;
    Ok((session_cookie(None), Redirect::to("/sign-in")).into_response())
}

async fn end_session(server: &Server, visitor: Option<Extension<Visitor>>) -> Result<()> {
    match visitor {
        Some(visitor) => server.tokens.close_session(&visitor.session).await,
        None => Ok(()),
    }
}

/// A link to the sign-in page must not be able to send someone on to another site.
fn own_page(next: &str) -> &str {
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
