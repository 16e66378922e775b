//! The plain HTTP port. Nothing here changes anything.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Json, Router};
use base64::prelude::{BASE64_STANDARD, Engine};
use fleetd_provision::first_boot;
use fleetd_provision::fleet::Discovery;
use fleetd_shared::digest::Digest;
use fleetd_shared::secret::Secret;
use tokio_util::io::ReaderStream;

use super::Peer;
use crate::api::{Role, TargetGroup};
use crate::catalog::{self, Filter};
use crate::error::{Error, Result};
use crate::server::Server;
use crate::tokens;

pub(super) fn routes() -> Router<Arc<Server>> {
    Router::new()
        .route("/healthz", get("ok\n"))
        .route("/install-agent.sh", get(first_boot::installer()))
        .route("/agent/{checksum}", get(agent))
        .route("/sd", get(guarded_discovery))
        .route("/metrics", get(metrics))
}

async fn agent(
    State(server): State<Arc<Server>>,
    Extension(peer): Extension<Peer>,
    Path(checksum): Path<Digest>,
) -> Result<Response> {
    let Some((path, _)) = server.agent_binaries.list().await.into_values().find(|(_, digest)| *digest == checksum)
    else {
        return Ok((StatusCode::NOT_FOUND, "The server has no agent with this checksum. It may have been upgraded.\n")
            .into_response());
    };
    let file = tokio::fs::File::open(path).await?;
    server.operator.note_download(&server, peer.address);
    let length = [(header::CONTENT_LENGTH, file.metadata().await?.len())];
    Ok((length, Body::from_stream(ReaderStream::with_capacity(file, 64 << 10))).into_response())
}

async fn guarded_discovery(
    server: State<Arc<Server>>,
    Extension(peer): Extension<Peer>,
    headers: HeaderMap,
    filter: Query<Filter>,
) -> Result<Json<Vec<TargetGroup>>> {
    admit(&server, &peer, &headers)?;
    discovery(server, filter).await
}

async fn metrics(
    State(server): State<Arc<Server>>,
    Extension(peer): Extension<Peer>,
    headers: HeaderMap,
) -> Result<impl IntoResponse> {
    admit(&server, &peer, &headers)?;
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], crate::metrics::text(&server)))
}

fn admit(server: &Server, peer: &Peer, headers: &HeaderMap) -> Result<()> {
    let allow = server
        .revisions
        .for_fleet()
        .map_or_else(|| Discovery::default().allow, |revision| revision.fleet.settings.discovery.allow.clone());
    let has_token = || token_in(headers).and_then(|token| tokens::role_of(server, &token)) == Some(Role::Discovery);
    if allow.iter().any(|network| network.contains(&peer.address)) || has_token() {
        Ok(())
    } else {
        Err(Error::Unauthorized)
    }
}

pub(super) async fn discovery(
    State(server): State<Arc<Server>>,
    Query(filter): Query<Filter>,
) -> Result<Json<Vec<TargetGroup>>> {
    catalog::targets(&server, &filter).map(Json).map_err(Error::Invalid)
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
