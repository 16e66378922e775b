//! The part of the API that shows and changes the fleet.

use std::collections::BTreeMap;
use std::io::Write;
use std::net::IpAddr;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::http::Method;
use axum::{Extension, Json};
use fleetd_provision::providers::Examination;
use fleetd_shared::digest::Digest;
use fleetd_shared::job::JobId;
use fleetd_shared::limits;
use fleetd_shared::names::NodeId;
use futures_util::StreamExt;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::task::block_in_place;

use super::route::{Answer, Lines, api};
use super::{Access, Route, Shared};
use crate::api::{
    ApplyRequest, CallEvent, CallRequest, Caller, DestroyRequest, JobDetails, JobInfo, JoinRequest, Joining, KeyChange,
    KeyChanged, Maintenance, MaintenanceRequest, Plan, Published, Role, Rollback, RollbackRequest, Rollout, SiteQuery,
    Status, Stored, Unmanaged, VmInfo, VmOrder,
};
use crate::catalog::{View, maintenance};
use crate::error::{Error, Result};
use crate::revision::Manifest;
use crate::server::to_the_end;
use crate::{apply, inventory, jobs, keys, playbooks, rollback, schedules, status, vms};

/// How long `/v1/status?after=` waits for a change.
const LONG_POLL: Duration = Duration::from_secs(2);
const UPLOAD_STALL_TIME: Duration = Duration::from_secs(60);
const VIEWER: Access = Access::Token(Role::Viewer);
const OPERATOR: Access = Access::Token(Role::Operator);

type By = Extension<Caller>;

#[rustfmt::skip]
pub(super) fn routes() -> Vec<Route> {
    vec![
        api(Method::GET, "/v1/status", VIEWER, machine_status, "Each machine, from its VM to its scrape targets"),
        api(Method::GET, "/v1/members", VIEWER, async |State(server): Shared| Json(View::now(&server).await.members),
            "Members, with their services and checks"),
        api(Method::GET, "/v1/inventory", VIEWER, async |State(server): Shared| Json(inventory::all(&server).await),
            "The fleet, and the other VMs of its sites"),
        api(Method::GET, "/v1/keys", VIEWER, async |State(server): Shared| Json(keys::list(&server)), "Agents' keys"),
        api(Method::POST, "/v1/keys", OPERATOR, change_keys, "Accept, reject, revoke or delete keys"),
        api(Method::POST, "/v1/join", OPERATOR, join, "Invite an existing machine"),
        api(Method::GET, "/v1/maintenance", VIEWER, async |State(server): Shared| Json(maintenance::list(&server)),
            "What is in maintenance"),
        api(Method::POST, "/v1/maintenance", OPERATOR, change_maintenance, "Begin or end maintenance"),
        api(Method::PUT, "/v1/files/{digest}", OPERATOR, store_file, "Send one file of a fleet directory"),
        api(Method::POST, "/v1/snapshots", OPERATOR, store_snapshot, "Send a fleet directory's list of files"),
        api(Method::POST, "/v1/plan", OPERATOR, plan, "What an apply would change"),
        api(Method::POST, "/v1/publish", OPERATOR, publish, "Make a snapshot the fleet's revision"),
        api(Method::POST, "/v1/apply", OPERATOR, apply, "Publish a snapshot, and carry out its plan"),
        api(Method::GET, "/v1/revisions", VIEWER, async |State(server): Shared| Json(rollback::history(&server)),
            "Revisions, the newest first"),
        api(Method::POST, "/v1/rollback", OPERATOR, roll_back, "Move machines to an earlier revision"),
        api(Method::POST, "/v1/playbooks/{id}", OPERATOR, record_playbook, "Record that a machine's playbook has run"),
        api(Method::POST, "/v1/destroy", OPERATOR, destroy, "Destroy VMs"),
        api(Method::POST, "/v1/vms/{id}", OPERATOR, order_vm, "Start, stop, reboot, rename or forget a VM"),
        api(Method::GET, "/v1/vms/{id}/addresses", VIEWER, addresses, "A VM's addresses"),
        api(Method::POST, "/v1/unmanaged", VIEWER, unmanaged, "The sites' VMs that fleetd did not make"),
        api(Method::POST, "/v1/doctor", OPERATOR, doctor, "Test the sites"),
        api(Method::POST, "/v1/call", OPERATOR, call, "Run a function on machines, and follow it"),
        api(Method::GET, "/v1/jobs", VIEWER, async |State(server): Shared| Json(server.jobs.list()),
            "Recent jobs, the oldest first"),
        api(Method::GET, "/v1/jobs/{id}", VIEWER, job, "What a job came to on each machine"),
        api(Method::POST, "/v1/jobs/{id}/cancel", OPERATOR, cancel_job, "End a job"),
        api(Method::GET, "/v1/schedules", VIEWER, async |State(server): Shared| Json(schedules::list(&server)),
            "The jobs that start by the clock"),
    ]
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct StatusQuery {
    target: Option<String>,
    /// An earlier answer's `version`, to wait a moment for a change.
    after: Option<u64>,
}

async fn machine_status(
    State(server): Shared,
    Extension(caller): By,
    Query(query): Query<StatusQuery>,
) -> Answer<Status> {
    let mut changes = server.changes.subscribe();
    let _ = tokio::time::timeout(LONG_POLL, changes.wait_for(|version| Some(*version) != query.after)).await;
    status::status(&server, query.target.as_deref(), caller.role).map(Json)
}

async fn change_keys(
    State(server): Shared,
    Extension(caller): By,
    Json(change): Json<KeyChange>,
) -> Answer<Vec<KeyChanged>> {
    to_the_end(async move { Ok(keys::change(&server, change, &caller).await) }).await.map(Json)
}

async fn join(State(server): Shared, Extension(caller): By, Json(request): Json<JoinRequest>) -> Answer<Joining> {
    to_the_end(async move { keys::join(&server, request, &caller).await }).await.map(Json)
}

async fn change_maintenance(
    State(server): Shared,
    Extension(caller): By,
    Json(request): Json<MaintenanceRequest>,
) -> Answer<Vec<Maintenance>> {
    to_the_end(async move { maintenance::change(&server, request, &caller).await }).await.map(Json)
}

async fn store_file(State(server): Shared, Path(digest): Path<Digest>, body: Body) -> Answer<()> {
    let broken = || Error::Invalid("the upload broke off".into());
    let mut upload = block_in_place(|| server.store.files.local.upload())?;
    let (mut pieces, mut size) = (body.into_data_stream(), 0);
    while let Some(piece) = tokio::time::timeout(UPLOAD_STALL_TIME, pieces.next()).await.map_err(|_| broken())? {
        let piece = piece.map_err(|_| broken())?;
        size += piece.len();
        if size > limits::FILE {
            return Err(Error::Invalid(format!("a file is over the limit of {}", limits::bytes(limits::FILE))));
        }
        block_in_place(|| upload.write_all(&piece))?;
    }
    if block_in_place(|| upload.finish())?.digest != digest {
        return Err(Error::Conflict("a file changed while it was being sent; run the command again".into()));
    }
    Ok(Json(server.store.files.share(digest).await?))
}

async fn store_snapshot(State(server): Shared, Json(manifest): Json<Manifest>) -> Answer<Stored> {
    server.revisions.store(manifest).await.map(Json)
}

async fn plan(State(server): Shared, Extension(caller): By, Json(rollout): Json<Rollout>) -> Answer<Plan> {
    apply::plan(server, rollout, caller).await.map(Json)
}

async fn publish(State(server): Shared, Extension(caller): By, Json(rollout): Json<Rollout>) -> Answer<Published> {
    to_the_end(apply::publish(server, rollout, caller)).await.map(Json)
}

async fn apply(State(server): Shared, Extension(caller): By, Json(request): Json<ApplyRequest>) -> Answer<Published> {
    to_the_end(apply::apply(server, request, caller)).await.map(Json)
}

async fn roll_back(
    State(server): Shared,
    Extension(caller): By,
    Json(request): Json<RollbackRequest>,
) -> Answer<Rollback> {
    to_the_end(rollback::rollback(server, request, caller)).await.map(Json)
}

async fn record_playbook(State(server): Shared, Path(id): Path<NodeId>, Json(digest): Json<Digest>) -> Answer<()> {
    playbooks::record(&server, &id, digest).await.map(Json)
}

async fn destroy(
    State(server): Shared,
    Extension(caller): By,
    Json(request): Json<DestroyRequest>,
) -> Answer<Vec<VmInfo>> {
    to_the_end(vms::orders::destroy(server, request, caller)).await.map(Json)
}

async fn order_vm(
    State(server): Shared,
    Extension(caller): By,
    Path(id): Path<NodeId>,
    Json(order): Json<VmOrder>,
) -> Answer<VmInfo> {
    to_the_end(vms::orders::order(server, id, order, caller)).await.map(Json)
}

async fn addresses(State(server): Shared, Path(id): Path<NodeId>) -> Answer<Vec<IpAddr>> {
    vms::orders::addresses(&server, &id).await.map(Json)
}

async fn unmanaged(
    State(server): Shared,
    Extension(caller): By,
    Json(query): Json<SiteQuery>,
) -> Answer<Vec<Unmanaged>> {
    vms::strangers::list(&server, query, &caller).await.map(Json)
}

async fn doctor(
    State(server): Shared,
    Extension(caller): By,
    Json(query): Json<SiteQuery>,
) -> Answer<BTreeMap<String, Examination>> {
    vms::doctor::examine(&server, query, &caller).await.map(Json)
}

async fn call(
    State(server): Shared,
    Extension(caller): By,
    Json(request): Json<CallRequest>,
) -> Result<Lines<CallEvent>> {
    to_the_end(jobs::call(server, request, caller)).await.map(Lines)
}

async fn job(State(server): Shared, Path(id): Path<JobId>) -> Answer<JobDetails> {
    server.jobs.details(&id).await.map(Json)
}

async fn cancel_job(State(server): Shared, Extension(caller): By, Path(id): Path<JobId>) -> Answer<JobInfo> {
    to_the_end(jobs::cancel(server, id, caller)).await.map(Json)
}
