//! The console's door. Three things each keep another site from acting for a user: the cookie is not sent for it, the
//! browser says where a request comes from, and every form that acts on the fleet carries a value
//! that only our pages have.

use axum::body::{Body, to_bytes};
use axum::extract::Request;
use axum::http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Redirect, Response};
use fleetd_shared::digest::Digest;
use fleetd_shared::limits;
use fleetd_shared::secret::Secret;

use super::Channel;
use super::access::{catch_up, failure_in, has_type, only_https, require};
use super::console;
use crate::api::{Caller, Failure, Role, SignInPlace, is_sign_in};
use crate::error::{Error, Result};
use crate::http::server::Server;

/// Browsers keep a cookie with this prefix to one host, and to HTTPS.
const COOKIE: &str = "__Host-fleetd";
const SIGN_IN_FORM: usize = 16 << 10;
const HEADERS: [(&str, &str); 5] = [
    (
        "content-security-policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
         form-action 'self'; frame-ancestors 'none'; base-uri 'none'",
    ),
    ("x-content-type-options", "nosniff"),
    ("referrer-policy", "same-origin"),
    ("cross-origin-opener-policy", "same-origin"),
    ("cache-control", "no-store"),
];

/// Someone who has signed in.
#[derive(Clone)]
pub(crate) struct Visitor {
    pub caller: Caller,
    pub session: Digest,
    /// What their forms must carry as `csrf`.
    pub csrf: Secret,
}

/// Without a value, it removes the cookie.
pub(crate) fn session_cookie(value: Option<&Secret>) -> [(HeaderName, String); 1] {
    let (value, life) = value.map_or(("", 0), |value| (value.expose(), limits::SESSION_LIFE.as_secs()));
    [(header::SET_COOKIE, format!("{COOKIE}={value}; Path=/; Max-Age={life}; Secure; HttpOnly; SameSite=Strict"))]
}

pub(super) async fn guard(
    server: &Server,
    channel: &Channel,
    role: Option<Role>,
    request: Request,
    next: Next,
) -> Response {
    let Channel::Https(peer) = channel else { return only_https(server).into_response() };
    let freshness = catch_up(server, request.method()).await;
    let visitor = visitor(server, request.headers(), format!("console {}", peer.address));
    let mut response = match (role, &visitor) {
        (Some(_), None) => {
            let wanted =
                request.uri().path_and_query().filter(|_| request.method().is_safe()).map_or("/", |it| it.as_str());
            Redirect::to(&console::address("/sign-in", &[("next", wanted)])).into_response()
        }
        _ => match admit(request, role, visitor.as_ref()).await.and_then(|request| freshness.map(|()| request)) {
            Ok(request) => next.run(request).await,
            Err(refusal) => refusal.into_response(),
        },
    };
    let status = response.status();
    if (status.is_client_error() || status.is_server_error()) && !has_type(&response, "text/html") {
        response = console::failure_page(server, visitor.as_ref(), status, &failure_in(response).await);
    }
    with_headers(response)
}

/// For an address that no route has. It is `None` unless a browser asks for a page.
pub(super) fn not_found_page(server: &Server, request: &Request) -> Option<Response> {
    let Channel::Https(peer) = request.extensions().get()? else { return None };
    if !request.headers().get(header::ACCEPT)?.as_bytes().starts_with(b"text/html") {
        return None;
    }
    let visitor = visitor(server, request.headers(), format!("console {}", peer.address));
    let failure = Failure { error: "the console has no such page; check the address".into(), diagnostics: Vec::new() };
    Some(with_headers(console::failure_page(server, visitor.as_ref(), StatusCode::NOT_FOUND, &failure)))
}

fn with_headers(mut response: Response) -> Response {
    for (name, value) in HEADERS {
        response.headers_mut().entry(name).or_insert(HeaderValue::from_static(value));
    }
    response
}

pub(super) fn cookie_in(headers: &HeaderMap, name: &str) -> Option<Secret> {
    let mut pairs =
        headers.get_all(header::COOKIE).iter().flat_map(|value| value.as_bytes().split(|byte| *byte == b';'));
    let cookie = pairs.find_map(|pair| pair.trim_ascii().strip_prefix(name.as_bytes())?.strip_prefix(b"="))?;
    Some(Secret::new(String::from_utf8_lossy(cookie)))
}

fn visitor(server: &Server, headers: &HeaderMap, via: String) -> Option<Visitor> {
    let cookie = cookie_in(headers, COOKIE)?;
    let caller = match is_sign_in(&cookie) {
        true => server.people.holder(&cookie, SignInPlace::Console, via).ok()?,
        false => server.tokens.session_holder(&cookie, via)?,
    };
    let csrf = Secret::new(Digest::of(format!("csrf {}", cookie.expose())).to_string());
    Some(Visitor { caller, session: cookie.digest(), csrf })
}

async fn admit(request: Request, role: Option<Role>, visitor: Option<&Visitor>) -> Result<Request> {
    let (mut head, body) = request.into_parts();
    let needs = role.zip(visitor);
    if let Some((role, visitor)) = needs {
        require(visitor.caller.clone(), role)?;
    }
    if let Some(visitor) = visitor {
        head.extensions.insert(visitor.clone());
    }
    if head.method.is_safe() {
        return Ok(Request::from_parts(head, Body::empty()));
    }
    let foreign = || Error::forbidden("this form is not from the console's own page", "load the page again");
    if !is_same_origin(&head.headers) {
        return Err(foreign());
    }
    let limit = needs.map_or(SIGN_IN_FORM, |_| limits::API_REQUEST);
    let too_large = |_| Error::Invalid(format!("the form is over the limit of {}", limits::bytes(limit)).into());
    let form = to_bytes(body, limit).await.map_err(too_large)?;
    let shown =
        form_urlencoded::parse(&form).find(|(name, _)| name == "csrf").map(|(_, value)| Secret::new(value).digest());
    if needs.is_some_and(|(_, visitor)| shown != Some(visitor.csrf.digest())) {
        return Err(foreign());
    }
    Ok(Request::from_parts(head, form.into()))
}

fn is_same_origin(headers: &HeaderMap) -> bool {
    let text = |name| headers.get(name).and_then(|value| value.to_str().ok());
    match text("sec-fetch-site") {
        Some(site) => site == "same-origin",
        None => {
            text("origin").and_then(|origin| origin.strip_prefix("https://")).is_some_and(|it| Some(it) == text("host"))
        }
    }
}
