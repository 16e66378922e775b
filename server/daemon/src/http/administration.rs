//! The part of the API that is about the server itself.

use axum::extract::{Path, Query, State};
use axum::http::Method;
use axum::{Extension, Json};
use fleetd_shared::secret::Secret;

use super::route::{Answer, Download, api};
use super::{Access, Route, Shared};
use crate::api::{
    Action, AuditPage, AuditQuery, Caller, Info, Role, Rotation, RotationRequest, Sealed, TokenInfo, TokenRequest,
};
use crate::error::{Error, Result};
use crate::server::to_the_end;
use crate::{backup, rotation, tokens};

const VIEWER: Access = Access::Token(Role::Viewer);
const ADMIN: Access = Access::Token(Role::Admin);

type By = Extension<Caller>;

#[rustfmt::skip]
pub(super) fn routes() -> Vec<Route> {
    vec![
        api(Method::GET, "/v1/info", VIEWER, info, "The server's keys and addresses, and who is asking"),
        api(Method::GET, "/v1/audit", VIEWER, audit, "Who did what, the newest first"),
        api(Method::GET, "/v1/tokens", ADMIN, async |State(server): Shared| Json(tokens::list(&server)), "Tokens"),
        api(Method::POST, "/v1/tokens", ADMIN, create_token, "Make a token"),
        api(Method::DELETE, "/v1/tokens/{name}", ADMIN, revoke_token, "Revoke a token, and end its sessions"),
        api(Method::POST, "/v1/secrets/open", ADMIN, open_secret, "Decrypt a value of secrets.yaml"),
        api(Method::POST, "/v1/backup", ADMIN, back_up, "A backup, not encrypted"),
        api(Method::POST, "/v1/rotate", ADMIN, rotate, "Begin or finish the rotation of a key"),
    ]
}

async fn info(State(server): Shared, Extension(caller): By) -> Json<Info> {
    Json(crate::info::info(&server, caller).await)
}

async fn audit(State(server): Shared, Query(query): Query<AuditQuery>) -> Answer<AuditPage> {
    server.audit.page(query).await.map(Json)
}

async fn create_token(
    State(server): Shared,
    Extension(caller): By,
    Json(request): Json<TokenRequest>,
) -> Answer<TokenInfo> {
    to_the_end(async move { tokens::create(&server, request, &caller).await }).await.map(Json)
}

async fn revoke_token(State(server): Shared, Extension(caller): By, Path(name): Path<String>) -> Answer<()> {
    to_the_end(async move { tokens::revoke(&server, &name, &caller).await }).await.map(Json)
}

async fn open_secret(
    State(server): Shared,
    Extension(caller): By,
    Json(Sealed { sealed }): Json<Sealed>,
) -> Answer<Secret> {
    let secret = server.keyring.keys().secrets.open(&sealed).map_err(Error::Invalid)?;
    let published = server.revisions.loaded().newest();
    let mut known = published.iter().flat_map(|revision| &revision.secrets.sealed);
    let name = known.find(|(_, known)| known.trim() == sealed.trim()).map(|(name, _)| name);
    server
        .audit
        .record(&caller, Action::OpenSecret, name.map_or("a secret that is not published", |name| name), "")
        .await;
    Ok(Json(secret))
}

async fn back_up(State(server): Shared, Extension(caller): By) -> Result<Download> {
    server.audit.record(&caller, Action::Backup, "the fleet", "").await;
    Download::of(to_the_end(async move { backup::make(&server).await }).await?.into()).await
}

async fn rotate(
    State(server): Shared,
    Extension(caller): By,
    Json(request): Json<RotationRequest>,
) -> Answer<Rotation> {
    to_the_end(async move { rotation::rotate(&server, request, &caller).await }).await.map(Json)
}
