//! The API on the Unix socket. Whoever can open that socket may do all of this.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{DefaultBodyLimit, Path, Query, State};
use axum::http::header;
use axum::response::IntoResponse;
use axum::routing::{delete, get, post, put};
use axum::{Extension, Json, Router};
use fleetd_provision::providers::Examination;
use fleetd_shared::digest::Digest;
use fleetd_shared::job::JobId;
use fleetd_shared::limits;
use fleetd_shared::names::NodeId;
use fleetd_shared::secret::Secret;
use futures_util::{StreamExt, stream};
use serde::Deserialize;
use tokio::task::block_in_place;

use super::{Author, history, public};
use crate::api::{
    ApplyRequest, CallRequest, DestroyRequest, Info, JobInfo, JoinRequest, Joining, KeyChange, KeyChanged, Maintenance,
    MaintenanceRequest, Plan, Published, Rollout, Sealed, SiteQuery, Status, Stored, TokenInfo, TokenRequest,
    Unmanaged, VmInfo, VmOrder,
};
use crate::catalog::{View, maintenance};
use crate::error::{Error, Result};
use crate::revision::Manifest;
use crate::server::Server;
use crate::{apply, inventory, jobs, keys, playbooks, status, tokens, vms};

/// How long `/v1/status?after=` waits for a change.
const LONG_POLL: Duration = Duration::from_secs(2);
const UPLOAD_STALL_TIME: Duration = Duration::from_secs(60);

type Shared = State<Arc<Server>>;
type Answer<T> = Result<Json<T>>;

pub(super) fn routes() -> Router<Arc<Server>> {
    Router::new()
        .route("/sd", get(public::services))
        .route("/v1/info", get(info))
        .route("/v1/status", get(machine_status))
        .route("/v1/members", get(async |State(server): Shared| Json(View::now(&server).await.members)))
        .route(
            "/v1/maintenance",
            get(async |State(server): Shared| Json(maintenance::list(&server))).post(change_maintenance),
        )
        .route("/v1/inventory", get(async |State(server): Shared| Json(inventory::all(&server).await)))
        .route("/v1/playbooks/{id}", post(record_playbook))
        .route("/v1/keys", get(async |State(server): Shared| Json(keys::list(&server))).post(change_keys))
        .route("/v1/join", post(join))
        .route("/v1/tokens", get(async |State(server): Shared| Json(tokens::list(&server))).post(create_token))
        .route("/v1/tokens/{name}", delete(revoke_token))
        .route("/v1/secrets/open", post(open_secret))
        .route("/v1/files/{digest}", put(store_file))
        .route("/v1/snapshots", post(store_snapshot))
        .merge(history::routes())
        .route("/v1/plan", post(plan))
        .route("/v1/publish", post(publish))
        .route("/v1/apply", post(apply))
        .route("/v1/destroy", post(destroy))
        .route("/v1/vms/{id}", post(order_vm))
        .route(
            "/v1/vms/{id}/addresses",
            get(async |State(server): Shared, Path(id): Path<NodeId>| {
                vms::orders::addresses(&server, &id).await.map(Json)
            }),
        )
        .route("/v1/unmanaged", post(unmanaged))
        .route("/v1/doctor", post(doctor))
        .route("/v1/call", post(call))
        .route("/v1/jobs", get(async |State(server): Shared| Json(server.jobs.list())))
        .route(
            "/v1/jobs/{id}",
            get(async |State(server): Shared, Path(id): Path<JobId>| server.jobs.details(&id).await.map(Json)),
        )
        .route("/v1/jobs/{id}/cancel", post(cancel_job))
        .layer(DefaultBodyLimit::max(limits::API_REQUEST))
}

/// Runs a change to its end even if the client goes away, which would otherwise stop it between two writes.
pub(super) async fn to_the_end<T: Send + 'static>(
    change: impl Future<Output = Result<T>> + Send + 'static,
) -> Answer<T> {
    tokio::spawn(change).await?.map(Json)
}

async fn info(State(server): Shared) -> Json<Info> {
    Json(Info {
        version: fleetd_shared::VERSION.into(),
        key: server.key,
        fleet_id: server.fleet_id.to_string(),
        listen: server.config.listen,
        data_dir: server.config.data_dir.display().to_string(),
        age_recipient: server.secrets_key.recipient(),
        ssh_key: server.ssh_key.public.clone(),
        agents: server.agent_binaries.list().await.into_keys().collect(),
        linked: server.links.count(),
        temporary: server.local.is_some(),
        revision: server.revisions.newest(),
    })
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct StatusQuery {
    target: Option<String>,
    after: Option<u64>,
}

async fn machine_status(State(server): Shared, Query(query): Query<StatusQuery>) -> Answer<Status> {
    let mut changes = server.changes.subscribe();
    let _ = tokio::time::timeout(LONG_POLL, changes.wait_for(|version| Some(*version) != query.after)).await;
    status::status(&server, query.target.as_deref()).map(Json)
}

async fn change_keys(
    State(server): Shared,
    Extension(Author(author)): Extension<Author>,
    Json(change): Json<KeyChange>,
) -> Answer<Vec<KeyChanged>> {
    to_the_end(async move { Ok(keys::change(&server, change, &author).await) }).await
}

async fn change_maintenance(
    State(server): Shared,
    Extension(Author(author)): Extension<Author>,
    Json(request): Json<MaintenanceRequest>,
) -> Answer<Vec<Maintenance>> {
    to_the_end(async move { maintenance::change(&server, request, &author).await }).await
}

async fn record_playbook(State(server): Shared, Path(id): Path<NodeId>, Json(digest): Json<Digest>) -> Answer<()> {
    playbooks::record(&server, &id, digest).await.map(Json)
}

async fn join(State(server): Shared, Json(request): Json<JoinRequest>) -> Answer<Joining> {
    keys::join(&server, request).await.map(Json)
}

async fn create_token(State(server): Shared, Json(request): Json<TokenRequest>) -> Answer<TokenInfo> {
    tokens::create(&server, request).await.map(Json)
}

async fn revoke_token(State(server): Shared, Path(name): Path<String>) -> Answer<()> {
    tokens::revoke(&server, &name).await.map(Json)
}

async fn open_secret(State(server): Shared, Json(Sealed { sealed }): Json<Sealed>) -> Answer<Secret> {
    server.secrets_key.open(&sealed).map(Json).map_err(Error::Invalid)
}

async fn store_file(State(server): Shared, Path(digest): Path<Digest>, body: Body) -> Answer<()> {
    let broken = || Error::Invalid("the upload broke off".into());
    let mut upload = block_in_place(|| server.blobs.upload())?;
    let (mut pieces, mut size) = (body.into_data_stream(), 0);
    while let Some(piece) = tokio::time::timeout(UPLOAD_STALL_TIME, pieces.next()).await.map_err(|_| broken())? {
        let piece = piece.map_err(|_| broken())?;
        size += piece.len();
        if size > limits::FILE {
            return Err(Error::Invalid(format!("a file is over the limit of {}", limits::bytes(limits::FILE))));
        }
        block_in_place(|| upload.append(&piece))?;
    }
    if block_in_place(|| upload.finish())?.digest != digest {
        return Err(Error::Conflict("a file changed while it was being sent; run the command again".into()));
    }
    Ok(Json(()))
}

async fn store_snapshot(State(server): Shared, Json(manifest): Json<Manifest>) -> Answer<Stored> {
    server.revisions.store(manifest).await.map(Json)
}

async fn plan(State(server): Shared, Json(rollout): Json<Rollout>) -> Answer<Plan> {
    apply::plan(server, rollout).await.map(Json)
}

async fn publish(
    State(server): Shared,
    Extension(Author(author)): Extension<Author>,
    Json(rollout): Json<Rollout>,
) -> Answer<Published> {
    to_the_end(apply::publish(server, rollout, author)).await
}

async fn apply(
    State(server): Shared,
    Extension(Author(author)): Extension<Author>,
    Json(request): Json<ApplyRequest>,
) -> Answer<Published> {
    to_the_end(apply::apply(server, request, author)).await
}

async fn destroy(
    State(server): Shared,
    Extension(Author(author)): Extension<Author>,
    Json(request): Json<DestroyRequest>,
) -> Answer<Vec<VmInfo>> {
    to_the_end(vms::orders::destroy(server, request, author)).await
}

async fn order_vm(
    State(server): Shared,
    Extension(Author(author)): Extension<Author>,
    Path(id): Path<NodeId>,
    Json(order): Json<VmOrder>,
) -> Answer<VmInfo> {
    to_the_end(vms::orders::order(server, id, order, author)).await
}

async fn unmanaged(State(server): Shared, Json(query): Json<SiteQuery>) -> Answer<Vec<Unmanaged>> {
    vms::strangers::list(&server, query).await.map(Json)
}

async fn doctor(State(server): Shared, Json(query): Json<SiteQuery>) -> Answer<BTreeMap<String, Examination>> {
    vms::doctor::examine(&server, query).await.map(Json)
}

async fn cancel_job(State(server): Shared, Path(id): Path<JobId>) -> Answer<JobInfo> {
    to_the_end(async move { server.jobs.cancel(&id).await }).await
}

/// One JSON document a line, each sent as soon as it is known.
async fn call(
    State(server): Shared,
    Extension(Author(author)): Extension<Author>,
    Json(request): Json<CallRequest>,
) -> Result<impl IntoResponse> {
    let Json(mut events) = to_the_end(jobs::call(server, request, author)).await?;
    let lines = stream::poll_fn(move |context| events.poll_recv(context));
    let lines = lines.map(|event| Ok::<_, Infallible>(serde_json::to_string(&event).unwrap_or_default() + "\n"));
    Ok(([(header::CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(lines)))
}
