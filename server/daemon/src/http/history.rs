//! The part of the socket's API that lists revisions and returns to one.

use std::sync::Arc;

use axum::extract::State;
use axum::routing::{get, post};
use axum::{Extension, Json, Router};

use super::Author;
use super::admin::to_the_end;
use crate::api::{Rollback, RollbackRequest};
use crate::error::Result;
use crate::rollback;
use crate::server::Server;

pub(super) fn routes() -> Router<Arc<Server>> {
    Router::new()
        .route("/v1/revisions", get(async |State(server): State<Arc<Server>>| Json(rollback::history(&server))))
        .route("/v1/rollback", post(roll_back))
}

async fn roll_back(
    State(server): State<Arc<Server>>,
    Extension(Author(author)): Extension<Author>,
    Json(request): Json<RollbackRequest>,
) -> Result<Json<Rollback>> {
    to_the_end(rollback::rollback(server, request, author)).await
}
