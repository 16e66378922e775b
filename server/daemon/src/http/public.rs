//! What machines and Prometheus need, which is also served without TLS. Nothing here changes anything.

use std::time::Duration;

use axum::extract::{Path, Query, State};
use axum::http::Method;
use axum::{Extension, Json};
use fleetd_provision::first_boot;
use fleetd_shared::digest::Digest;
use fleetd_shared::text::did_you_mean;
use futures_util::future::join_all;

use super::Access::{Anyone, Discovery};
use super::route::{Download, Prepared, Text, api};
use super::{Channel, Route, Shared, openapi};
use crate::api::TargetGroup;
use crate::catalog::View;
use crate::catalog::sd::{self, Filter, VmFilter};
use crate::error::{Error, Result};
use crate::metrics;
use crate::vms::listing;

/// Several jobs, or several Prometheus servers, share one listing of a site.
const LISTING_LIFE: Duration = Duration::from_secs(10);

pub(super) fn routes() -> Vec<Route> {
    vec![
        api(Method::GET, "/healthz", Anyone, async || Text("ok\n".into()), "Whether the server answers"),
        api(Method::GET, "/readyz", Anyone, readiness, "Whether the server can do its work"),
        api(
            Method::GET,
            "/openapi.json",
            Anyone,
            async || Json(openapi::document(super::table())),
            "This API, described",
        ),
        api(Method::GET, "/install-agent.sh", Anyone, async || Text(first_boot::installer()), "The agent's installer"),
        api(Method::GET, "/agent/{checksum}", Anyone, agent, "The agent's program"),
        api(Method::GET, "/sd", Discovery, services, "Services, for Prometheus"),
        api(Method::GET, "/sd/vms", Discovery, vms, "Every VM of the sites, for Prometheus"),
        api(
            Method::GET,
            "/metrics",
            Discovery,
            async |State(server): Shared| Text(metrics::text(&server).await),
            "The server's metrics",
        ),
    ]
}

async fn agent(
    State(server): Shared,
    Extension(channel): Extension<Channel>,
    Path(checksum): Path<Digest>,
) -> Result<Download> {
    let path =
        server.agent_binaries.with_checksum(checksum).await.ok_or_else(|| {
            Error::NotFound("the server has no agent with this checksum; run `fleetd join` again".into())
        })?;
    let download = Download::of(tokio::fs::File::open(path).await?).await?;
    channel.peer().into_iter().for_each(|peer| server.operator.note_download(&server, peer.address));
    Ok(download)
}

async fn readiness(State(server): Shared) -> Result<Text> {
    if server.store.check().await.is_err() {
        return Err(Error::Unavailable("the store cannot be written; see the server's log".into()));
    }
    if server.revisions.newest().is_some() && server.revisions.for_fleet().is_none() {
        return Err(Error::Unavailable("the fleet's revision cannot be loaded; publish again".into()));
    }
    Ok(Text("ok\n".into()))
}

async fn services(State(server): Shared, Query(filter): Query<Filter>) -> Result<Prepared<Vec<TargetGroup>>> {
    sd::services(&View::now(&server).await.entries, &filter).map(Prepared::new).map_err(Error::Invalid)
}

/// A site that is down keeps its last listing. With none, an error makes Prometheus keep its own.
async fn vms(State(server): Shared, Query(filter): Query<VmFilter>) -> Result<Json<Vec<TargetGroup>>> {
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
