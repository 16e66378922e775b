//! One table of routes, served on every listener. Each route says who may use it, and that is checked in one place.

mod access;
mod administration;
mod browser;
mod certificate;
mod console;
mod consul;
mod fleet;
mod git;
mod info;
mod listeners;
mod lost_revisions;
mod metrics;
mod openapi;
mod people;
mod planners;
mod public;
mod route;
mod server;
mod uploads;

use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, Request, State};
use axum::http::{Method, StatusCode, header};
use axum::middleware::{from_fn, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use fleetd_shared::limits;

pub(crate) use self::access::Access;
pub(crate) use self::browser::{Visitor, session_cookie};
pub(crate) use self::certificate::{Certificate, keep_certificate};
pub(crate) use self::listeners::{Channel, bind_socket, serve_consul, serve_https, serve_plain, serve_socket};
pub(crate) use self::route::{Route, Shared, page};
pub(crate) use self::server::Server;
use crate::api::{Failure, Role};
use crate::error::Error;

fn table() -> impl Iterator<Item = Route> {
    [
        public::routes(),
        consul::routes(),
        fleet::routes().collect(),
        administration::routes(),
        git::routes(),
        people::routes(),
        console::routes(),
    ]
    .into_iter()
    .flatten()
}

/// The method and path of every route.
pub fn routes() -> Vec<(Method, &'static str)> {
    table().map(|route| (route.method, route.path)).collect()
}

fn router(server: &Arc<Server>, routes: impl Iterator<Item = Route>) -> Router {
    let add = |router: Router<_>, Route { path, access, admits_scopes, mut handler, .. }| {
        if !admits_scopes && matches!(access, Access::Token(_) | Access::Session(_)) {
            handler = handler.route_layer(from_fn(access::refuse_scopes));
        }
        if lost_revisions::would_mislead(path, access) {
            handler = handler.route_layer(from_fn_with_state(server.clone(), lost_revisions::guard));
        }
        if access == Access::Token(Role::Planner) {
            handler = handler.route_layer(from_fn_with_state(server.clone(), planners::take_turn));
        }
        router.route(path, handler.route_layer(from_fn_with_state((server.clone(), access), access::guard)))
    };
    let router = routes.fold(Router::new(), add).fallback(no_such_route);
    router.layer(DefaultBodyLimit::max(limits::API_REQUEST)).with_state(server.clone())
}

async fn no_such_route(State(server): Shared, request: Request) -> Response {
    browser::not_found_page(&server, &request)
        .unwrap_or_else(|| Error::not_found("there is no such route", "/openapi.json lists them").into_response())
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let error = self.to_string();
        let (status, diagnostics) = match self {
            Self::Invalid(_) | Self::Lost(_) => (StatusCode::BAD_REQUEST, Vec::new()),
            Self::Unauthorized(_) => {
                let failure = Json(Failure { error, diagnostics: Vec::new() });
                return (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, "Bearer")], failure).into_response();
            }
            Self::Forbidden(_) => (StatusCode::FORBIDDEN, Vec::new()),
            Self::NotFound(_) => (StatusCode::NOT_FOUND, Vec::new()),
            Self::Unavailable(_) => (StatusCode::SERVICE_UNAVAILABLE, Vec::new()),
            Self::Conflict(_) => (StatusCode::CONFLICT, Vec::new()),
            Self::Mistakes(mistakes) => (StatusCode::UNPROCESSABLE_ENTITY, mistakes),
            Self::Internal(_) => {
                log::error!("{error}");
                (StatusCode::INTERNAL_SERVER_ERROR, Vec::new())
            }
        };
        (status, Json(Failure { error, diagnostics })).into_response()
    }
}
