//! `/metrics`, in Prometheus's text format.

mod git;
mod notify;
mod page;
mod updates;

use std::sync::Arc;

use std::collections::BTreeMap;

use fleetd_provision::providers::GuestId;
use fleetd_shared::check::{Health, is_reserved};
use fleetd_shared::text::json_name;

use self::page::Page;
use crate::api::{KeyState, Liveness, Member, RolloutKind, RolloutState};
use crate::http::server::Server;
use crate::jobs::LastRun;

type Reading = fn(&LastRun) -> Option<i64>;

const RUN_GAUGES: &[(&str, &str, Reading)] = &[
    ("node_last_run_timestamp_seconds", "When the last full run ended.", |run| Some(run.summary.finished.as_second())),
    ("node_last_run_success", "Whether the last full run had no failure.", |run| {
        Some(run.summary.errors.is_empty().into())
    }),
    ("node_last_run_changed_states", "States that the last full run changed.", |run| {
        run.summary.changed.try_into().ok()
    }),
    ("node_last_run_failed_states", "States that failed in the last full run.", |run| {
        run.summary.failed.try_into().ok()
    }),
    ("node_drift_check_timestamp_seconds", "When drift was last looked for.", |run| {
        Some(run.drift.as_ref()?.checked.as_second())
    }),
    ("node_drifted_states", "States that the last check found not as declared.", |run| {
        run.drift.as_ref()?.states.try_into().ok()
    }),
];

pub(crate) async fn text(server: &Server) -> String {
    let members = server.catalog.view().await.members;
    let mut page = Page::default();
    page.family("build_info", "The server's version.").sample(&[("version", fleetd_shared::VERSION)], 1);
    let newest = server.registry.revisions.newest().map_or(0, |newest| newest.number);
    page.family("revision", "The newest revision's number.").sample(&[], newest);
    fleet(&mut page, server, &members);
    health(&mut page, &members);
    page.family("node_turn_end_timestamp_seconds", "When the maintenance of its last patch or reboot ended.");
    for (id, time) in server.catalog.turn_ends() {
        page.sample(&[("node", id.as_str())], time.as_second());
    }
    let runs = server.jobs.runs.all();
    for (name, help, read) in RUN_GAUGES {
        page.family(name, help);
        for (id, value) in runs.iter().filter_map(|(id, run)| Some((id, read(run.last.as_ref()?)?))) {
            page.sample(&[("node", id.as_str())], value);
        }
    }
    updates::add(&mut page, server);
    work(&mut page, server);
    rollouts(&mut page, server);
    upkeep(&mut page, server).await;
    notify::add(&mut page, &server.notifier.list());
    git::add(&mut page, server.follower.status());
    page.text
}

fn fleet(page: &mut Page, server: &Server, members: &[Arc<Member>]) {
    page.family("members", "Machines with an agent.");
    for status in [Liveness::Alive, Liveness::Failed, Liveness::Left] {
        page.sample(&[("status", &json_name(status))], members.iter().filter(|it| it.status == Some(status)).count());
    }
    page.family("keys", "Agents' keys.");
    let keys = server.registry.keys.all();
    for state in [KeyState::Accepted, KeyState::Pending, KeyState::Denied, KeyState::Rejected, KeyState::Revoked] {
        let count = keys.iter().flat_map(|(_, enrolment)| &enrolment.keys).filter(|key| key.state == state).count();
        page.sample(&[("state", &json_name(state))], count);
    }
    page.family("node_info", "Where each member is, for joining with its own series.");
    for Member { id, site, hypervisor, guest_id, version, .. } in members.iter().map(Arc::as_ref) {
        let [site, hypervisor] = [site, hypervisor].map(|name| name.as_deref().unwrap_or_default());
        let guest_id = guest_id.map(|guest_id| guest_id.to_string()).unwrap_or_default();
        page.sample(
            &[
                ("node", id.as_str()),
                ("site", site),
                ("hypervisor", hypervisor),
                (GuestId::NAME, &guest_id),
                ("version", version),
            ],
            1,
        );
    }
    page.family("node_cloned", "Present for a machine whose key another running machine has too.");
    for (id, _) in server.registry.facts.all().iter().filter(|(_, facts)| facts.twin().is_some()) {
        page.sample(&[("node", id.as_str())], 1);
    }
    page.family("node_up", "Whether the machine's agent is linked.");
    for member in members.iter().filter(|member| member.status.is_some()) {
        page.sample(&[("node", member.id.as_str())], u8::from(member.status == Some(Liveness::Alive)));
    }
}

fn health(page: &mut Page, members: &[Arc<Member>]) {
    let checks = || members.iter().flat_map(|member| member.checks.iter().map(move |check| (member, check)));
    page.family("node_maintenance", "Present for a machine that is in maintenance.");
    for member in members.iter().filter(|member| member.health_of(None) == Health::Maintenance) {
        page.sample(&[("node", member.id.as_str())], 1);
    }
    page.family("service_maintenance", "Instances of a service that are in maintenance, or on a machine that is.");
    for member in members {
        let mut counts: BTreeMap<&str, usize> = BTreeMap::new();
        for service in member.services.iter().filter(|its| member.health_of(Some(its)) == Health::Maintenance) {
            *counts.entry(&service.name).or_default() += 1;
        }
        counts.iter().for_each(|(name, count)| page.sample(&[("node", member.id.as_str()), ("service", name)], count));
    }
    page.family("check_status", "A health check: 0 is passing, 1 warning and 2 critical.");
    for (member, check) in checks().filter(|(_, check)| !is_reserved(&check.id)) {
        let service = member.services.iter().find(|service| Some(&service.id) == check.service.as_ref());
        let service = service.map_or("", |service| &service.name);
        page.sample(&[("node", member.id.as_str()), ("service", service), ("check", &check.id)], check.status as u8);
    }
}

fn work(page: &mut Page, server: &Server) {
    let mut vms: BTreeMap<(String, &str), usize> = BTreeMap::new();
    for (_, record) in server.registry.vms.all() {
        let state = match &record.progress {
            Some(progress) if progress.error.is_some() => "failed",
            Some(_) => "busy",
            None if record.has_failed_first_boot() => "failed",
            None if record.stopped => "stopped",
            None => "running",
        };
        *vms.entry((record.vm.spec.site.clone(), state)).or_default() += 1;
    }
    page.family("vms", "Managed VMs, by how fleetd last left them.");
    vms.iter().for_each(|((site, state), count)| page.sample(&[("site", site), ("state", state)], count));
    let result = |succeeded: bool| if succeeded { "success" } else { "failure" };
    page.family("vm_operations_total", "VM operations that have ended.");
    for ((operation, succeeded), count) in server.machines.steps.ended() {
        page.sample(&[("operation", &json_name(operation)), ("result", result(succeeded))], count);
    }

    let jobs = server.jobs.records.counts();
    page.family("jobs_unfinished", "Jobs that still await a result.").sample(&[], jobs.unfinished);
    page.family("jobs_total", "Jobs that were started.").sample(&[], jobs.started);
    page.family("job_results_total", "Results of jobs, one for each machine.");
    page.sample(&[("result", result(true))], jobs.succeeded);
    page.sample(&[("result", result(false))], jobs.failed);
    page.sample(&[("result", "skipped")], jobs.skipped);
}

fn rollouts(page: &mut Page, server: &Server) {
    use RolloutKind::{Apply, Call, Patch, Reboot, Rollback, Upgrade};
    use RolloutState::{Aborted, Failed, Overtaken, Paused, Running, Succeeded};

    let rollouts = server.rollouts.list();
    page.family("rollouts", "Rollouts that the server keeps. A failed apply or rollback waits for an operator.");
    for kind in [Apply, Rollback, Reboot, Patch, Upgrade, Call] {
        for state in [Running, Paused, Succeeded, Failed, Aborted, Overtaken] {
            let count = rollouts.iter().filter(|rollout| rollout.kind == kind && rollout.state == state).count();
            page.sample(&[("kind", &json_name(kind)), ("state", &json_name(state))], count);
        }
    }
}

async fn upkeep(page: &mut Page, server: &Server) {
    let is_up = server.store.check().await.is_ok();
    let servers = server.cluster.members.borrow().alive.len();
    page.family("servers", "Servers that use this store.").sample(&[], servers);
    page.family("leader", "Whether this server runs VM operations and schedules.")
        .sample(&[], u8::from(server.cluster.leads()));
    if let Some((backups, schedule)) = server.backups.last_scheduled().zip(server.config.backups.as_ref()) {
        let last = backups.last.map_or(0, |last| last.as_second());
        page.family("backup_timestamp_seconds", "When the last scheduled backup was made.").sample(&[], last);
        page.family("backup_interval_seconds", "The time between scheduled backups.")
            .sample(&[], schedule.interval.as_secs());
    }
    page.family("token_expiry_timestamp_seconds", "When a token for the API stops working.");
    for (name, expires) in server.tokens.list().iter().filter_map(|token| Some((&token.name, token.expires?))) {
        page.sample(&[("token", name)], expires.as_second());
    }
    page.family("store_up", "Whether the store can be written.").sample(&[], u8::from(is_up));
    let writes = server.store.writes();
    page.family("store_writes_total", "Writes to the store.").sample(&[], writes.count);
    page.family("store_write_failures_total", "Writes to the store that failed.").sample(&[], writes.failures);
    page.family("store_write_seconds_total", "Time spent waiting for writes.").sample(&[], writes.time.as_secs_f64());
}
