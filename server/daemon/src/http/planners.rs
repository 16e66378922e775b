//! What holds for a planner alone. Whoever can open a pull request may have its token.

use axum::Extension;
use axum::extract::{DefaultBodyLimit, Request, State};
use axum::middleware::Next;
use axum::response::Response;
use fleetd_shared::limits;

use super::route::Shared;
use crate::api::{Caller, Info, Role};

/// Keeps small what planners can make the server hold in memory, and how many of their plans an operator waits for.
pub(super) async fn take_turn(
    State(server): Shared,
    Extension(caller): Extension<Caller>,
    mut request: Request,
    next: Next,
) -> Response {
    if caller.role != Role::Planner {
        return next.run(request).await;
    }
    let _turn = server.reviews.planners.acquire().await;
    DefaultBodyLimit::max(limits::PLANNER_REQUEST).apply(&mut request);
    next.run(request).await
}

/// Only what logging in and planning need.
pub(super) fn narrowed(info: Info) -> Info {
    if info.caller.role != Role::Planner {
        return info;
    }
    Info {
        data_dir: String::new(),
        store: String::new(),
        servers: Vec::new(),
        backups: None,
        backup_recipients: Vec::new(),
        ssh_key: None,
        agents: Vec::new(),
        linked: 0,
        ..info
    }
}
