//! Who may use which route.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use axum::Json;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use fleetd_shared::limits;
use fleetd_shared::secret::Secret;
use fleetd_shared::sync::lock;
use fleetd_shared::text::{abridge, json_name};

use super::uploads::Incoming;
use super::{Channel, Visitor, browser, consul, people};
use crate::api::{Caller, Failure, NOTICE_HEADER, Role, SUDO_USER_HEADER, routes};
use crate::error::{Error, Result};
use crate::http::server::Server;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Access {
    Anyone,
    /// For those who are about to sign in, or who prove themselves in the request's body.
    AnyoneOverHttps,
    /// The networks of `discovery.allow`, and any token. Without TLS, only a discovery token.
    Discovery,
    /// The same, with Consul's ways to send a token and to refuse one.
    Consul,
    /// The Unix socket, or over HTTPS a token with at least this role. Never a cookie.
    Token(Role),
    /// A browser, before it has signed in.
    Browser,
    /// A browser that has signed in with at least this role.
    Session(Role),
}

pub(super) async fn guard(
    State((server, access)): State<(Arc<Server>, Access)>,
    mut request: Request,
    next: Next,
) -> Response {
    let Some(channel) = request.extensions().get::<Channel>().cloned() else {
        return StatusCode::FORBIDDEN.into_response();
    };
    let admitted = match access {
        Access::Anyone => Ok(()),
        Access::AnyoneOverHttps if matches!(channel, Channel::Https(_)) => catch_up(&server, request.method()).await,
        Access::AnyoneOverHttps => Err(only_https(&server)),
        Access::Discovery => admit(&server, &channel, token_in(request.headers())),
        Access::Consul => {
            return match admit(&server, &channel, consul::token_in(&request).or_else(|| token_in(request.headers()))) {
                Ok(()) => next.run(request).await,
                Err(refusal) => (StatusCode::FORBIDDEN, format!("Permission denied: {refusal}")).into_response(),
            };
        }
        Access::Token(role) => {
            let freshness = catch_up(&server, request.method()).await;
            // The CLI asks this when it logs in, and before it sends a directory.
            let is_info = request.uri().path() == routes::INFO.path;
            let caller = identify(&server, &channel, request.headers()).and_then(|caller| {
                if is_info && caller.role == Role::Planner { Ok(caller) } else { require(caller, role) }
            });
            if caller.is_ok() && freshness.is_err() {
                Incoming::new(std::mem::take(request.body_mut()), limits::FILE).discard().await;
            }
            caller.map(|caller| drop(request.extensions_mut().insert(caller))).and(freshness)
        }
        Access::Browser => return browser::guard(&server, &channel, None, request, next).await,
        Access::Session(role) => return browser::guard(&server, &channel, Some(role), request, next).await,
    };
    let notice = request.extensions().get().and_then(Caller::expiry_notice).and_then(|text| text.parse().ok());
    let mut response = match admitted {
        Ok(()) => next.run(request).await,
        Err(refusal) => return refusal.into_response(),
    };
    if let Some(notice) = notice {
        response.headers_mut().insert(NOTICE_HEADER, notice);
    }
    match response.status() {
        status if status.is_client_error() && !has_type(&response, "application/json") => {
            (status, Json(failure_in(response).await)).into_response()
        }
        _ => response,
    }
}

/// It runs after `guard`, which has found who is asking.
pub(super) async fn refuse_scopes(request: Request, next: Next) -> Result<Response> {
    let extensions = request.extensions();
    let caller = extensions.get::<Caller>().or_else(|| extensions.get::<Visitor>().map(|visitor| &visitor.caller));
    caller.into_iter().try_for_each(|caller| caller.require_no_scope("this"))?;
    Ok(next.run(request).await)
}

/// While the database is down, questions are answered from memory. Anything else could not be put on record.
pub(super) async fn catch_up(server: &Server, method: &Method) -> Result<()> {
    server.registry.revisions.catch_up().await.or_else(|error| if method.is_safe() { Ok(()) } else { Err(error) })
}

pub(super) fn has_type(response: &Response, media_type: &str) -> bool {
    response
        .headers()
        .get(header::CONTENT_TYPE)
        .is_some_and(|value| value.as_bytes().starts_with(media_type.as_bytes()))
}

/// axum refuses a request that it cannot read in plain text.
pub(super) async fn failure_in(response: Response) -> Failure {
    let body = axum::body::to_bytes(response.into_body(), limits::API_REQUEST).await.unwrap_or_default();
    let from_text =
        |_| Failure { error: abridge(&String::from_utf8_lossy(&body), 1000).into(), diagnostics: Vec::new() };
    serde_json::from_slice(&body).unwrap_or_else(from_text)
}

fn identify(server: &Server, channel: &Channel, headers: &HeaderMap) -> Result<Caller> {
    match channel {
        // Operators who share an account through sudo are told apart by their word, beside what the socket proves.
        Channel::Socket(user) => {
            let sudoer = headers.get(SUDO_USER_HEADER).and_then(|name| name.to_str().ok());
            let name = sudoer.map_or(user.clone(), |sudoer| format!("{} (as {user})", abridge(sudoer, 32)));
            Ok(Caller::new(name, Role::Admin, "socket".into()))
        }
        Channel::Plain(_) => Err(only_https(server)),
        Channel::Https(peer) => {
            // A browser repeats a password unasked, even for another site, so the API takes none.
            let token = token_in(headers).filter(|_| !is_password(headers));
            let token = token
                .ok_or(Error::unauthorized("this needs a token, as `Authorization: Bearer …`", "see `fleetd login`"))?;
            let caller = people::bearer(server, &token, format!("https {}", peer.address))?;
            peer.is_known.fetch_or(caller.role > Role::Discovery, SeqCst);
            Ok(caller)
        }
    }
}

pub(super) fn only_https(server: &Server) -> Error {
    Error::forbidden("this is served only over HTTPS", format!("use port {}", server.config.https.port()))
}

pub(super) fn require(caller: Caller, role: Role) -> Result<Caller> {
    if !caller.role.includes(role) {
        let (name, has, needs) = (caller.title(), json_name(caller.role), json_name(role));
        return Err(Error::forbidden(format!("{name} has the role {has}, and this takes {needs}"), "ask an admin"));
    }
    Ok(caller)
}

/// A connection that is admitted moves to a larger share, because Prometheus keeps one for each service.
fn admit(server: &Server, channel: &Channel, token: Option<Secret>) -> Result<()> {
    let Some(peer) = channel.peer() else { return Ok(()) };
    if !server.registry.discovery().allow.iter().any(|network| network.contains(&peer.address)) {
        match token.and_then(|token| people::bearer(server, &token, String::new()).ok()) {
            Some(caller) if caller.role == Role::Discovery || matches!(channel, Channel::Https(_)) => {
                require(caller, Role::Discovery)?.require_no_scope("discovery")?;
            }
            Some(_) => {
                return Err(Error::forbidden(
                    "that token was sent without TLS",
                    "revoke it, and use a discovery token",
                ));
            }
            None => {
                return Err(Error::unauthorized(
                    "this needs a token",
                    "make one with `fleetd token create`, or widen `discovery.allow`",
                ));
            }
        }
    }
    if let Some(larger) = server.admitted.take_within(peer.address, limits::ADMITTED_PER_ADDRESS) {
        *lock(&peer.share) = larger;
    }
    Ok(())
}

fn is_password(headers: &HeaderMap) -> bool {
    let value = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
    value.is_some_and(|value| value.trim().to_lowercase().starts_with("basic "))
}

/// Prometheus sends a token as `Bearer T`, as a bare `T`, or as a password, depending on how it is configured.
fn token_in(headers: &HeaderMap) -> Option<Secret> {
    let value = headers.get(header::AUTHORIZATION)?.to_str().ok()?.trim();
    match value.split_once(' ') {
        None => Some(Secret::new(value)),
        Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") => Some(Secret::new(token)),
        Some((scheme, pair)) if scheme.eq_ignore_ascii_case("basic") => {
            Some(Secret::new(String::from_utf8(BASE64_STANDARD.decode(pair).ok()?).ok()?.split_once(':')?.1))
        }
        Some(_) => None,
    }
}
