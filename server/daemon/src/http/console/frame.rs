//! What is around every page.

use std::sync::{Arc, LazyLock};

use axum::extract::FromRequestParts;
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::{Html, IntoResponse, Response};
use fleetd_shared::digest::Digest;
use maud::{DOCTYPE, Markup, html};

use super::ASSETS;
use super::parts::{failure, prose};
use crate::api::{Caller, Failure, KeyState, Role};
use crate::http::Visitor;
use crate::http::server::Server;
use crate::viewers::HasContent;

/// Changes with the assets, so that browsers may keep them.
static EDITION: LazyLock<String> =
    LazyLock::new(|| format!("{:.12}", Digest::of(ASSETS.map(|(.., text)| text).concat()).to_string()));

/// A place in the navigation: its name, its path, the key that leads there after `g`, and its icon's outline.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Section(&'static str, &'static str, char, &'static str);

impl Section {
    pub const FLEET: Self = Self("Fleet", "/", 'f', "M3 3h6v6H3zM11 3h6v6h-6zM3 11h6v6H3zM11 11h6v6h-6z");
    pub const KEYS: Self =
        Self("Keys", "/keys", 'k', "M10 13.5a3.5 3.5 0 1 1-7 0a3.5 3.5 0 0 1 7 0M9 11l8-8M14 6l2.5 2.5");
    pub const PLAN: Self = Self("Plan", "/plan", 'p', "M10 3v8M6 7h8M6 16h8");
    pub const GIT: Self = Self("Git", "/git", 'c', "M6 3v14M15 5v2a4 4 0 0 1-4 4H6");
    pub const ROLLOUTS: Self = Self("Rollouts", "/rollouts", 'r', "M3 5h4M3 10h8M3 15h14");
    pub const JOBS: Self = Self("Jobs", "/jobs", 'j', "M4 5l5 5l-5 5M11 15h6");
    pub const SCHEDULES: Self = Self("Schedules", "/schedules", 's', "M17 10a7 7 0 1 1-14 0a7 7 0 0 1 14 0M10 6v4l3 2");
    pub const HISTORY: Self = Self("History", "/history", 'h', "M13 10a3 3 0 1 1-6 0a3 3 0 0 1 6 0M10 2v5M10 13v5");
    pub const AUDIT: Self = Self("Audit", "/audit", 'a', "M4 5h12M4 10h12M4 15h7");
    pub const SERVER: Self = Self("Server", "/server", 'v', "M3 4h14v5H3zM3 11h14v5H3zM6 6.5h1M6 13.5h1");
    const ALL: [Self; 10] = [
        Self::FLEET,
        Self::KEYS,
        Self::PLAN,
        Self::GIT,
        Self::ROLLOUTS,
        Self::JOBS,
        Self::SCHEDULES,
        Self::HISTORY,
        Self::AUDIT,
        Self::SERVER,
    ];
}

/// What every page is made from: the server, and who has signed in.
pub(super) struct PageContext {
    pub server: Arc<Server>,
    pub visitor: Visitor,
}

impl FromRequestParts<Arc<Server>> for PageContext {
    type Rejection = StatusCode;

    async fn from_request_parts(parts: &mut Parts, server: &Arc<Server>) -> Result<Self, StatusCode> {
        Ok(Self { server: server.clone(), visitor: parts.extensions.remove().ok_or(StatusCode::FORBIDDEN)? })
    }
}

impl PageContext {
    pub fn caller(&self) -> Caller {
        self.visitor.caller.clone()
    }

    pub fn may_operate(&self) -> bool {
        self.visitor.caller.role >= Role::Operator
    }

    /// A diff has every file, and so takes an operator of the whole fleet.
    pub fn may_see_files(&self) -> bool {
        self.may_operate() && self.visitor.caller.scope.is_none()
    }

    /// As much of an answer as the visitor's role may see.
    pub fn visible<T: HasContent>(&self, answer: T) -> T {
        answer.seen_by(self.visitor.caller.role)
    }

    /// Every form that posts must have this.
    pub fn csrf(&self) -> Markup {
        html! { input type="hidden" name="csrf" value=(self.visitor.csrf.expose()); }
    }

    pub fn page(&self, section: Section, title: &str, body: Markup) -> Response {
        framed(&self.server, &self.visitor, Some(section), title, body)
    }
}

pub(super) fn document(title: &str, body: Markup) -> Response {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) " · fleetd" }
                link rel="icon" href={ "/assets/icon.svg?" (*EDITION) };
                link rel="stylesheet" href={ "/assets/console.css?" (*EDITION) };
                script src={ "/assets/console.js?" (*EDITION) } {}
            }
            body { (body) }
        }
    };
    Html(page.into_string()).into_response()
}

pub(super) fn brand() -> Markup {
    html! { img src={ "/assets/icon.svg?" (*EDITION) } alt="" width="26" height="26"; strong { "fleetd" } }
}

fn framed(server: &Server, visitor: &Visitor, here: Option<Section>, title: &str, body: Markup) -> Response {
    let scope = visitor.caller.scope();
    let mut enrolments = server.registry.keys.all();
    enrolments.retain(|(id, _)| server.registry.is_in_scope(scope, id));
    let keys = enrolments.iter().flat_map(|(_, enrolment)| &enrolment.keys);
    let pending = keys.filter(|key| key.state == KeyState::Pending).count();
    let is_offered = |section: &Section| match *section {
        Section::PLAN => visitor.caller.role >= Role::Operator,
        Section::GIT | Section::SCHEDULES | Section::SERVER => scope.is_none(),
        _ => true,
    };
    let is_in_use = |section: &Section| *section != Section::GIT || server.follower.is_following();
    let page = html! {
        a.skip href="#main" { "Skip to the content" }
        aside.sidebar {
            a.brand href="/" { (brand()) span { (server.registry.revisions.newest().and_then(|it| it.fleet).unwrap_or_default()) } }
            nav #navigation aria-label="Sections" {
                @for section @ Section(name, path, key, outline) in Section::ALL.into_iter().filter(is_offered).filter(is_in_use) {
                    a href=(path) data-key=(key) title={ "g, then " (key) } aria-current=[(here == Some(section)).then_some("page")] {
                        svg viewBox="0 0 20 20" aria-hidden="true" { path d=(outline) {} }
                        (name)
                        @if section == Section::KEYS && pending > 0 { span.count { (pending) span.unseen { " waiting" } } }
                    }
                }
            }
            footer {
                p { strong { (visitor.caller.name) } span { (visitor.caller.role_text()) } }
                button #theme type="button" { "Theme" }
                form method="post" action="/sign-out" { button { "Sign out" } }
            }
        }
        main #main tabindex="-1" {
            p #stale .notice.warning role="status" hidden { "The server does not answer, so this page may be out of date." }
            @if let Some(notice) = visitor.caller.expiry_notice() { p.notice.warning { (prose(&notice)) } }
            (body)
        }
    };
    document(title, page)
}

pub(crate) fn failure_page(server: &Server, visitor: Option<&Visitor>, status: StatusCode, what: &Failure) -> Response {
    let title = if status == StatusCode::NOT_FOUND { "Not found" } else { "That was not done" };
    let body = html! { header { h1 { (title) } } (failure(what)) p { a href="/" { "Back to the fleet" } } };
    let page = match visitor {
        Some(visitor) => framed(server, visitor, None, title, body),
        None => document(title, html! { main.alone { (body) } }),
    };
    (status, page).into_response()
}
