//! What a server does unasked: it follows what other servers write, and if it leads, does what only one may do.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use fleetd_shared::{process, quic};
use fleetd_store::Held;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::error::{Error, Result};
use crate::links::presence;
use crate::server::Server;
use crate::{backup, http, jobs, schedules, vms};

const TICK: Duration = Duration::from_secs(1);
const TIDY_INTERVAL: Duration = Duration::from_secs(3600);

impl Server {
    /// Brings in all that other servers have written, so that it does not matter which one a client asks.
    pub async fn catch_up(&self) -> Result<()> {
        if self.store.is_shared() {
            self.store.catch_up().await?;
            self.take_up_revisions().await?;
        }
        Ok(())
    }

    /// Held, among all servers, while a revision is published and its intentions are recorded.
    pub async fn apply_lock(&self, patience: Duration) -> Result<Held> {
        let held = self.cluster.lock("apply", patience).await?;
        let held = held.ok_or_else(|| Error::Conflict("someone else is still publishing; try again".into()))?;
        self.catch_up().await.map(|()| held)
    }

    /// Loads the revisions that are in use, and then wakes the links that this concerns.
    pub async fn take_up_revisions(&self) -> Result<()> {
        let Some(before) = self.revisions.refresh(vms::revisions_in_use(self)).await? else { return Ok(()) };
        let has_moved = before.for_fleet().map(|revision| revision.fleet.settings.servers.clone())
            != self.revisions.for_fleet().map(|revision| revision.fleet.settings.servers.clone());
        let place = |assigned: Option<crate::revision::Assigned>| assigned.map(|it| (it.number, it.order));
        for link in self.links.all() {
            if link.is_ready() && place(before.of(&link.id)) != place(self.revisions.of(&link.id)) {
                link.converge.notify_one();
            }
            if has_moved {
                link.review.notify_one();
            }
        }
        self.changed();
        Ok(())
    }

    pub fn take_up_keys(&self) {
        match quic::server_config(&self.keyring.keys().identities) {
            Ok(config) => self.endpoint.set_server_config(Some(config)),
            Err(error) => log::error!("the server's new key cannot be used: {error:#}"),
        }
        self.links.all().iter().for_each(|link| link.review.notify_one());
    }
}

/// The store says once that the database is down, so nothing else has to.
pub(crate) fn complain(what: &str, outcome: Result<()>) {
    match outcome {
        Ok(()) | Err(Error::Unavailable(_)) => {}
        Err(error) => log::error!("cannot {what}: {error}"),
    }
}

pub(crate) fn start(server: &Arc<Server>, tasks: &mut JoinSet<()>) {
    if server.store.is_shared() {
        tasks.spawn(follow(server));
        tasks.spawn(jobs::serve_errands(server.clone()));
    }
    tasks.spawn(follow_revisions(server));
    tasks.spawn(adopt(server.clone()));
    tasks.spawn(presence::keep_up(server.clone()));
    tasks.spawn(jobs::keep_records(server.clone()));
    tasks.spawn(backup::keep_schedule(server.clone()));
    tasks.spawn(http::keep_certificate(server.clone()));
    tasks.spawn(tidy(server.clone()));
    tasks.spawn(trim_audit_log(server.clone()));
    tasks.spawn(trim_memory(server.clone()));
    tasks.spawn(lead(server.clone()));
}

/// It watches from this call on, so nothing is missed before its task first runs.
fn follow(server: &Arc<Server>) -> impl Future<Output = ()> + use<> {
    let (server, keys, keyring) = (server.clone(), server.keys.watch(), server.keyring.watch());
    let mut members = server.cluster.members.subscribe();
    server.take_up_keys();
    async move {
        loop {
            tokio::select! {
                ids = keys.take() => ids.iter().for_each(|id| server.links.review(id, server.keys.get(id).as_deref())),
                _ = keyring.take() => server.take_up_keys(),
                _ = members.changed() => {
                    server.presence.all().into_iter().for_each(|(id, _)| server.links.due.add(id));
                    server.changed();
                }
            }
        }
    }
}

fn follow_revisions(server: &Arc<Server>) -> impl Future<Output = ()> + use<> {
    let (server, placements) = (server.clone(), server.revisions.watch());
    async move {
        loop {
            match server.take_up_revisions().await {
                Ok(()) if server.revisions.loaded().is_partial => sleep(10 * TICK).await,
                Ok(()) => drop(placements.take().await),
                failed => {
                    complain("load the fleet's revision", failed);
                    sleep(TICK).await;
                }
            }
        }
    }
}

async fn tidy(server: Arc<Server>) {
    loop {
        complain("remove unused files", server.revisions.sweep().await);
        sleep(TIDY_INTERVAL).await;
        complain("forget dead servers' links", presence::forget_departed(&server).await.map_err(Into::into));
    }
}

async fn trim_audit_log(server: Arc<Server>) {
    loop {
        complain("trim the audit log", server.audit.trim().await);
        sleep(60 * TICK).await;
    }
}

async fn trim_memory(server: Arc<Server>) {
    let mut changes = server.changes.subscribe();
    while changes.changed().await.is_ok() {
        sleep(15 * TICK).await;
        let _ = tokio::task::spawn_blocking(process::trim_memory).await;
    }
}

async fn adopt(server: Arc<Server>) {
    let mut suspects = HashSet::new();
    loop {
        complain("take over unfinished jobs", jobs::adopt_orphans(&server, &mut suspects).await);
        sleep(TICK).await;
    }
}

async fn lead(server: Arc<Server>) {
    loop {
        server.cluster.elected().await;
        if server.store.is_shared() {
            log::info!("this server now leads");
        }
        let by_the_clock = async {
            loop {
                complain("start scheduled jobs", schedules::start_due(&server).await);
                sleep(TICK).await;
            }
        };
        server.cluster.while_leading(async { tokio::join!(vms::supervise(&server), by_the_clock) }).await;
        log::warn!("this server no longer leads");
    }
}
