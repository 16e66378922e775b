//! The web console. Pages are made on the server, where every value is escaped; a script only keeps them fresh.

mod changes;
mod download;
mod feed;
mod fleet;
mod fleet_search;
mod fleet_status;
mod frame;
mod git;
mod history;
mod jobs;
mod keys;
mod machine;
mod outcome;
mod parts;
mod plan;
mod problems;
mod provider;
mod records;
mod rollout;
mod rollouts;
mod server;
mod session;
mod tables;
mod updates;

use axum::http::{Method, header};

pub(crate) use self::frame::failure_page;
pub(crate) use self::parts::address;
use crate::api::{Role, SIGN_IN_PAGE};
use crate::http::{Access, Route, page};
use crate::people::RETURN_PAGE;

const VIEWER: Access = Access::Session(Role::Viewer);
const OPERATOR: Access = Access::Session(Role::Operator);
const ASSETS: [(&str, &str, &str); 3] = [
    ("/assets/console.css", "text/css; charset=utf-8", include_str!("assets/console.css")),
    ("/assets/console.js", "text/javascript; charset=utf-8", include_str!("assets/console.js")),
    ("/assets/icon.svg", "image/svg+xml", include_str!("assets/icon.svg")),
];

/// What the console keeps in memory.
#[derive(Default)]
pub(crate) struct Console {
    status: fleet_status::StatusCache,
    feeds: feed::Feeds,
}

pub(crate) fn routes() -> Vec<Route> {
    let asset = |(path, media_type, text): (&'static str, &'static str, &'static str)| {
        let headers = [(header::CONTENT_TYPE, media_type), (header::CACHE_CONTROL, "max-age=86400")];
        page(Method::GET, path, Access::Browser, move || async move { (headers, text) })
    };
    let pages = [
        page(Method::GET, "/sign-in", Access::Browser, session::form),
        page(Method::POST, "/sign-in", Access::Browser, session::sign_in),
        page(Method::GET, SIGN_IN_PAGE, Access::Browser, provider::leave),
        page(Method::GET, RETURN_PAGE, Access::Browser, provider::come_back),
        // It needs no value from a form, because a tab may have that of a session which another tab has replaced.
        page(Method::POST, "/sign-out", Access::Browser, session::sign_out),
        page(Method::GET, "/", VIEWER, fleet::show),
        page(Method::GET, "/machines/{id}", VIEWER, machine::show),
        page(Method::GET, "/keys", VIEWER, keys::list),
        page(Method::GET, "/keys/{id}", VIEWER, keys::show),
        page(Method::POST, "/keys", OPERATOR, keys::decide),
        page(Method::GET, "/plan", OPERATOR, plan::form),
        page(Method::POST, "/plan", OPERATOR, plan::preview),
        page(Method::POST, "/apply", OPERATOR, plan::apply),
        page(Method::GET, "/rollouts", VIEWER, rollouts::list),
        page(Method::GET, "/rollouts/{id}", VIEWER, rollout::show),
        page(Method::POST, "/rollouts/{id}", OPERATOR, rollout::steer),
        page(Method::GET, "/rollouts/{id}/abort", OPERATOR, rollout::confirm_abort),
        page(Method::GET, "/jobs", VIEWER, jobs::list),
        page(Method::GET, "/run", OPERATOR, jobs::form),
        page(Method::POST, "/run", OPERATOR, jobs::start),
        page(Method::GET, "/jobs/{id}", VIEWER, jobs::show),
        page(Method::GET, "/jobs/{id}/output", VIEWER, download::result),
        page(Method::POST, "/jobs/{id}/cancel", OPERATOR, jobs::cancel),
        page(Method::GET, "/history", VIEWER, history::list),
        page(Method::GET, "/audit", VIEWER, records::audit),
    ];
    let of_whole_fleet = [
        page(Method::GET, "/git", VIEWER, git::show),
        page(Method::POST, "/git/fetch", OPERATOR, git::fetch),
        page(Method::POST, "/git/plan", OPERATOR, git::plan),
        page(Method::POST, "/git/approve", OPERATOR, git::approve),
        page(Method::POST, "/git/accept", OPERATOR, git::accept),
        page(Method::GET, "/schedules", VIEWER, records::schedules),
        page(Method::GET, "/history/diff", OPERATOR, history::diff),
        page(Method::GET, "/server", VIEWER, server::show),
    ];
    pages.into_iter().map(Route::within_scope).chain(of_whole_fleet).chain(ASSETS.map(asset)).collect()
}
