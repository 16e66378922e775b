//! The handlers of the routes that show and change the fleet. They turn requests into calls, and decide nothing.

use std::sync::Arc;
use std::time::Duration;

use fleetd_shared::job::JobId;
use fleetd_shared::names::NodeId;

use super::route::bind;
use super::server::{Server, to_the_end};
use super::{Route, uploads};
use crate::api::{
    Caller, Cause, ExerciseQuery, JobDetails, JobInfo, JobQuery, JobScope, Member, RolloutQuery, StatusQuery, routes,
};
use crate::error::Result;
use crate::viewers::HasContent;
use crate::{doctor, inventory};

/// How long `?after=` waits for a change.
const LONG_POLL: Duration = Duration::from_secs(2);

pub(super) fn routes() -> impl Iterator<Item = Route> {
    let within_scope = [machines(), revisions(), vms(), jobs()].into_iter().flatten().map(Route::within_scope);
    within_scope.chain(whole_fleet())
}

fn machines() -> Vec<Route> {
    vec![
        bind(routes::STATUS, async |server, query: StatusQuery, caller: Caller| {
            wait_for_change(&server, query.after).await;
            Ok(server.overview.status(query.target.as_deref(), &caller)?.seen_by(caller.role))
        }),
        bind(routes::RESOLVE_NAME, async |server, name, caller: Caller| {
            server.registry.resolve_in_scope(caller.scope(), &name)
        }),
        bind(routes::MEMBERS, async |server, (), caller: Caller| {
            let members = server.catalog.view().await.members;
            let is_in_scope = |member: &&Arc<Member>| server.registry.is_in_scope(caller.scope(), &member.id);
            Ok(Arc::new(members.iter().filter(is_in_scope).cloned().collect::<Vec<_>>()))
        }),
        bind(routes::INVENTORY, async |server, (), caller: Caller| {
            Ok(inventory::all(&server.registry, &server.listings, caller.scope()).await)
        }),
        bind(routes::KEYS, async |server, (), caller| Ok(server.enrolments.list(&caller))),
        bind(routes::CHANGE_KEYS, |server, change, caller| {
            to_the_end(async move { Ok(server.enrolments.change(change, &caller).await) })
        }),
        bind(routes::JOIN, |server, request, caller| {
            to_the_end(async move { server.enrolments.join(request, &caller).await })
        }),
        bind(routes::MAINTENANCE, async |server, (), caller: Caller| {
            let mut windows = server.catalog.maintenance();
            windows.retain(|window| server.registry.is_in_scope(caller.scope(), &window.id));
            Ok(windows)
        }),
        bind(routes::CHANGE_MAINTENANCE, |server, request, caller| {
            to_the_end(async move { server.catalog.change_maintenance(request, &caller).await })
        }),
    ]
}

fn revisions() -> Vec<Route> {
    vec![
        bind(routes::STORE_FILE, uploads::store_file),
        bind(routes::STORE_FILES, uploads::store_files),
        bind(routes::STORE_SNAPSHOT, uploads::store_snapshot),
        bind(routes::PLAN_OFFLINE, async |server, change, caller| server.reviews.plan(change, &caller).await),
        bind(routes::PLAN, async |server, change, caller| server.deployer.plan(change, &caller).await),
        bind(routes::PUBLISH, |server, change, caller| {
            to_the_end(async move { server.deployer.publish(change, &caller).await })
        }),
        bind(routes::APPLY, |server, request, caller| {
            to_the_end(async move { server.deployer.apply(request, &caller).await })
        }),
        bind(routes::REVISIONS, async |server, (), caller: Caller| Ok(server.overview.history(caller.scope()))),
        bind(routes::ROLLBACK, |server, request, caller| {
            to_the_end(async move { server.deployer.roll_back(request, &caller).await })
        }),
        bind(routes::ROLLOUTS, async |server, (), caller: Caller| server.rollouts.list_for(&caller).await),
        bind(routes::ROLLOUT, async |server, (id, query): (_, RolloutQuery), caller: Caller| {
            wait_for_change(&server, query.after).await;
            server.rollouts.details_for(id, &caller).await
        }),
        bind(routes::STEER_ROLLOUT, |server, (id, action), caller| {
            to_the_end(async move { server.rollouts.steer(id, action, &caller).await })
        }),
        bind(routes::RECORD_PLAYBOOK, async |server, (name, digest), caller: Caller| {
            server.playbooks.record(&server.registry.resolve_in_scope(caller.scope(), &name)?, digest).await
        }),
    ]
}

fn vms() -> Vec<Route> {
    vec![
        bind(routes::DESTROY, |server, request, caller| {
            to_the_end(async move { server.machines.destroy(request, &caller).await })
        }),
        bind(routes::ORDER_VM, |server, (name, order), caller| {
            to_the_end(
                async move { server.machines.order(&server.registry.resolve_name(&name)?, order, &caller).await },
            )
        }),
        bind(routes::VM_ADDRESSES, async |server, name, caller: Caller| {
            server.machines.addresses(&server.registry.resolve_in_scope(caller.scope(), &name)?).await
        }),
        bind(routes::VM_SNAPSHOTS, async |server, name, caller: Caller| {
            server.machines.snapshots(&server.registry.resolve_in_scope(caller.scope(), &name)?).await
        }),
        bind(routes::UNMANAGED, async |server, query, caller| server.registry.vms.unmanaged(query, &caller).await),
    ]
}

/// These take a role with no scope.
fn whole_fleet() -> Vec<Route> {
    vec![
        bind(routes::DIFF, async |server, query, _: Caller| server.registry.revisions.diff(query).await),
        bind(routes::SCHEDULES, async |server, (), caller: Caller| Ok(server.schedules.list().seen_by(caller.role))),
        bind(routes::DOCTOR, async |server, query, caller| {
            let listen = server.config.listen;
            doctor::examine(
                &server.registry.vms,
                &server.links,
                &server.nodes,
                &server.agent_binaries,
                listen,
                query,
                &caller,
            )
            .await
        }),
        bind(routes::EXERCISE, |server, (site, request), caller| {
            to_the_end(async move { server.exercises.request(&site, request, &caller).await })
        }),
        bind(routes::SHOW_EXERCISE, async |server, (site, query): (_, ExerciseQuery), _: Caller| {
            let mut changes = server.store.changes.subscribe();
            let has_news = |_: &u64| {
                server
                    .exercises
                    .show(&site)
                    .ok()
                    .is_none_or(|info| info.is_over || Some(info.trials.len()) != query.after)
            };
            let _ = tokio::time::timeout(LONG_POLL, changes.wait_for(has_news)).await;
            server.exercises.show(&site)
        }),
        bind(routes::CANCEL_EXERCISE, |server, site, _: Caller| {
            to_the_end(async move { server.exercises.cancel(&site).await })
        }),
    ]
}

fn jobs() -> Vec<Route> {
    vec![
        bind(routes::CALL, |server, request, caller| {
            to_the_end(async move { server.calls.clone().call(request, Cause::Call, &caller).await })
        }),
        bind(routes::REBOOT, |server, request, caller| {
            to_the_end(async move { server.calls.reboot(request, &caller).await })
        }),
        bind(routes::PLAN_PATCH, async |server, request, caller| server.patches.plan(&request, &caller).await),
        bind(routes::PATCH, |server, start, caller| {
            to_the_end(async move { server.patches.start(start, &caller).await })
        }),
        bind(routes::RELEASE_PATCH, |server, release, caller| {
            to_the_end(async move { server.patches.release(release, &caller).await })
        }),
        bind(routes::PATCH_WINDOWS, async |server, (), caller| Ok(server.patches.windows(&caller))),
        bind(routes::JOBS, list_jobs),
        bind(routes::JOB, show_job),
        bind(routes::CANCEL_JOB, |server, id, caller| {
            to_the_end(async move { server.calls.cancel(&id, &caller).await })
        }),
        bind(routes::CHANGES, async |server, query, caller: Caller| {
            Ok(server.jobs.changes(&query, &caller).await?.seen_by(caller.role))
        }),
    ]
}

async fn wait_for_change(server: &Server, seen: Option<u64>) {
    let mut changes = server.store.changes.subscribe();
    let _ = tokio::time::timeout(LONG_POLL, changes.wait_for(|version| Some(*version) != seen)).await;
}

fn resolved(server: &Server, name: Option<NodeId>) -> Result<Option<NodeId>> {
    name.map(|name| server.registry.resolve_name(&name)).transpose()
}

async fn list_jobs(server: Arc<Server>, query: JobQuery, caller: Caller) -> Result<Vec<JobInfo>> {
    let query = JobQuery { machine: resolved(&server, query.machine)?, ..query };
    server.jobs.list_for(&query, &caller).await
}

async fn show_job(server: Arc<Server>, (id, scope): (JobId, JobScope), caller: Caller) -> Result<JobDetails> {
    server.jobs.details_for(&id, resolved(&server, scope.machine)?.as_ref(), &caller).await
}
