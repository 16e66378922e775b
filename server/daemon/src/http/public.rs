//! The plain HTTP port. Nothing here changes anything.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{FromRequestParts, Path, Query, State};
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Json, Router};
use fleetd_provision::first_boot;
use fleetd_shared::digest::Digest;
use fleetd_shared::text::did_you_mean;
use futures_util::future::join_all;
use tokio_util::io::ReaderStream;

use super::Peer;
use super::access::{admit, token_in};
use crate::api::TargetGroup;
use crate::catalog::View;
use crate::catalog::sd::{self, Filter, VmFilter};
use crate::error::{Error, Result};
use crate::server::Server;
use crate::vms::listing;

/// Several jobs, or several Prometheus servers, share one listing of a site.
const LISTING_LIFE: Duration = Duration::from_secs(10);

type Shared = State<Arc<Server>>;

pub(super) fn routes() -> Router<Arc<Server>> {
    Router::new()
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(readiness))
        .route("/install-agent.sh", get(first_boot::installer()))
        .route("/agent/{checksum}", get(agent))
        .route("/sd", get(|_: Admitted, server, filter| services(server, filter)))
        .route("/sd/vms", get(vms))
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

/// Whether the server can do its work, and not only answer.
async fn readiness(State(server): Shared) -> Result<&'static str> {
    if !server.store.is_writable().await {
        return Err(Error::Unavailable("the store cannot be written; see the server's log".into()));
    }
    if server.revisions.newest().is_some() && server.revisions.for_fleet().is_none() {
        return Err(Error::Unavailable("the fleet's revision cannot be loaded; publish again".into()));
    }
    Ok("ok\n")
}

/// A peer that may read discovery and metrics.
struct Admitted;

impl FromRequestParts<Arc<Server>> for Admitted {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, server: &Arc<Server>) -> Result<Self> {
        let peer = parts.extensions.get().ok_or(Error::Unauthorized)?;
        admit(server, peer, token_in(&parts.headers)).map(|()| Self)
    }
}

async fn metrics(_: Admitted, State(server): Shared) -> impl IntoResponse {
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], crate::metrics::text(&server).await)
}

pub(super) async fn services(State(server): Shared, Query(filter): Query<Filter>) -> Result<Json<Vec<TargetGroup>>> {
    sd::services(&View::now(&server).await.members, &filter).map(Json).map_err(Error::Invalid)
}

/// A site that is down keeps its last listing. With none, an error makes Prometheus keep its own.
async fn vms(_: Admitted, State(server): Shared, Query(filter): Query<VmFilter>) -> Result<Json<Vec<TargetGroup>>> {
    let mut sites = server.revisions.site_names();
    let hint = did_you_mean(&filter.site, &sites);
    sites.retain(|site| filter.site.is_empty() || *site == filter.site);
    if sites.is_empty() && !filter.site.is_empty() {
        return Err(Error::Invalid(format!("there is no site `{}`; {hint}", filter.site)));
    }
    let mut groups = Vec::new();
    for listing in join_all(sites.iter().map(|site| listing::of_site(&server, site, LISTING_LIFE))).await {
        let vms = listing.vms.ok_or_else(|| Error::Unavailable(listing.error.unwrap_or_default()))?;
        groups.extend(sd::vms(&vms, &filter));
    }
    Ok(Json(groups))
}
