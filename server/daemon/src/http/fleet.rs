//! The handlers of the routes that show and change the fleet.

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use fleetd_shared::digest::Digest;
use fleetd_shared::limits;
use fleetd_shared::names::NodeId;
use futures_util::StreamExt;
use tokio::task::block_in_place;

use super::Route;
use super::route::bind;
use crate::api::{Caller, JoinRequest, Joining, Status, StatusQuery, VmInfo, VmOrder, routes};
use crate::catalog::{View, maintenance};
use crate::error::{Error, Result};
use crate::server::{Server, to_the_end};
use crate::{apply, inventory, jobs, keys, names, playbooks, rollback, schedules, status, vms};

/// How long `/v1/status?after=` waits for a change.
const LONG_POLL: Duration = Duration::from_secs(2);
const UPLOAD_STALL_TIME: Duration = Duration::from_secs(60);

pub(super) fn routes() -> Vec<Route> {
    vec![
        bind(routes::STATUS, machine_status),
        bind(routes::RESOLVE_NAME, async |server, name, _: Caller| server.resolve_name(&name)),
        bind(routes::MEMBERS, async |server, (), _: Caller| Ok(View::now(&server).await.members)),
        bind(routes::INVENTORY, async |server, (), _: Caller| Ok(inventory::all(&server).await)),
        bind(routes::KEYS, async |server, (), _: Caller| Ok(keys::list(&server))),
        bind(routes::CHANGE_KEYS, |server, change, caller| {
            to_the_end(async move { Ok(keys::change(&server, change, &caller).await) })
        }),
        bind(routes::JOIN, |server, request, caller| to_the_end(join(server, request, caller))),
        bind(routes::MAINTENANCE, async |server, (), _: Caller| Ok(maintenance::list(&server))),
        bind(routes::CHANGE_MAINTENANCE, |server, request, caller| {
            to_the_end(async move { maintenance::change(&server, request, &caller).await })
        }),
        bind(routes::STORE_FILE, store_file),
        bind(routes::STORE_SNAPSHOT, async |server, files, _: Caller| server.revisions.store(files).await),
        bind(routes::PLAN, apply::plan),
        bind(routes::PUBLISH, |server, request, caller| to_the_end(apply::publish(server, request, caller))),
        bind(routes::APPLY, |server, request, caller| to_the_end(apply::apply(server, request, caller))),
        bind(routes::REVISIONS, async |server, (), _: Caller| Ok(rollback::history(&server))),
        bind(routes::ROLLBACK, |server, request, caller| to_the_end(rollback::rollback(server, request, caller))),
        bind(routes::RECORD_PLAYBOOK, async |server, (name, digest), _: Caller| {
            playbooks::record(&server, &server.resolve_name(&name)?, digest).await
        }),
        bind(routes::DESTROY, |server, request, caller| to_the_end(vms::orders::destroy(server, request, caller))),
        bind(routes::ORDER_VM, order_vm),
        bind(routes::VM_ADDRESSES, async |server, name, _: Caller| {
            vms::orders::addresses(&server, &server.resolve_name(&name)?).await
        }),
        bind(routes::UNMANAGED, async |server, query, caller| vms::unmanaged::list(&server, query, &caller).await),
        bind(routes::DOCTOR, async |server, query, caller| vms::doctor::examine(&server, query, &caller).await),
        bind(routes::CALL, |server, request, caller| to_the_end(jobs::call(server, request, caller))),
        bind(routes::JOBS, async |server, (), _: Caller| Ok(server.jobs.list())),
        bind(routes::JOB, async |server, id, _: Caller| server.jobs.details(&id).await),
        bind(routes::CANCEL_JOB, |server, id, caller| to_the_end(jobs::cancel(server, id, caller))),
        bind(routes::SCHEDULES, async |server, (), _: Caller| Ok(schedules::list(&server))),
    ]
}

async fn machine_status(server: Arc<Server>, query: StatusQuery, caller: Caller) -> Result<Status> {
    let mut changes = server.changes.subscribe();
    let _ = tokio::time::timeout(LONG_POLL, changes.wait_for(|version| Some(*version) != query.after)).await;
    status::status(&server, query.target.as_deref(), caller.role)
}

async fn join(server: Arc<Server>, mut request: JoinRequest, caller: Caller) -> Result<Joining> {
    request.id = server.resolve_name(&request.id)?;
    keys::join(&server, request, &caller).await
}

async fn order_vm(server: Arc<Server>, (name, mut order): (NodeId, VmOrder), caller: Caller) -> Result<VmInfo> {
    let id = server.resolve_name(&name)?;
    if let VmOrder::Rename(to) = &mut order {
        let revision = server.revisions.of_or_empty(&id);
        *to = names::id_of_vm(to, &revision.fleet.settings).map_err(|problem| Error::Invalid(problem.into()))?;
    }
    to_the_end(vms::orders::order(server, id, order, caller)).await
}

async fn store_file(server: Arc<Server>, (digest, body): (Digest, Body), _: Caller) -> Result<()> {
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
    Ok(server.store.files.share(digest).await?)
}
