//! Which server has each machine's link. It is recorded only where there can be several, and only when it changes.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use fleetd_shared::limits;
use fleetd_shared::names::NodeId;
use fleetd_shared::wire::Farewell;
use fleetd_store::{Record, ServerId, StoreError};
use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};

use super::Link;
use crate::server::Server;

/// After a restart, or the death of their server, agents get this long to return before discovery calls them critical.
const RETURN_TIME: Duration = Duration::from_secs(60);
const RETRY_PAUSE: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Presence {
    pub server: ServerId,
    boot: String,
    from: IpAddr,
}

impl Record for Presence {
    type Key = NodeId;
    const TABLE: &'static str = "presence";
}

/// The way to a machine that can take a job.
pub(crate) enum Reach {
    Here(Arc<Link>),
    Through(ServerId),
}

impl Server {
    pub fn reach(&self, id: &NodeId) -> Option<Reach> {
        self.links.ready(id).map(Reach::Here).or_else(|| Some(Reach::Through(self.elsewhere(id)?.server)))
    }

    fn elsewhere(&self, id: &NodeId) -> Option<Arc<Presence>> {
        self.presence.get(id).filter(|it| it.server != self.cluster.id && self.cluster.is_alive(it.server))
    }

    /// Whether its link is in the midst of a state run. Of another server's, only the run at boot is known.
    pub fn is_running_states(&self, id: &NodeId) -> Option<bool> {
        let has_booted = |presence: Arc<Presence>| {
            self.revisions.of(id).is_some() && self.runs.get(id).is_none_or(|last| last.boot != presence.boot)
        };
        self.links
            .ready(id)
            .map(|link| link.run_turn.try_lock().is_err())
            .or_else(|| self.elsewhere(id).map(has_booted))
    }

    /// Whether it is the server's doing that the machine has no link, and it should be back soon.
    pub fn is_returning(&self, id: &NodeId) -> bool {
        (self.started.elapsed() < RETURN_TIME && !self.links.has_seen(id)) || self.is_between_servers(id)
    }

    pub fn is_between_servers(&self, id: &NodeId) -> bool {
        self.presence.get(id).is_some_and(|presence| self.has_just_died(presence.server))
    }

    fn has_just_died(&self, server: ServerId) -> bool {
        !self.cluster.is_alive(server) && self.cluster.unseen_for(server).is_some_and(|time| time < RETURN_TIME)
    }
}

/// Keeps the records true of this server's links, and closes those that another server has a newer one for.
pub(crate) async fn keep_up(server: Arc<Server>) {
    let server = &*server;
    loop {
        let attempt = |id: NodeId| async move { reconcile(server, &id).await.err().map(|_| id) };
        let attempts = stream::iter(server.links.due.take().await).map(attempt).buffer_unordered(limits::FAN_OUT);
        let failed: Vec<NodeId> = attempts.filter_map(std::future::ready).collect().await;
        if !failed.is_empty() {
            tokio::time::sleep(RETRY_PAUSE).await;
            failed.into_iter().for_each(|id| server.links.due.add(id));
        }
    }
}

async fn reconcile(server: &Server, id: &NodeId) -> Result<(), StoreError> {
    let (here, other) = (server.cluster.id, server.elsewhere(id));
    if other.is_some() {
        server.links.arrived(id);
    }
    let Some(link) = server.links.ready(id) else {
        return server.presence.update(id, |slot| drop(slot.take_if(|presence| presence.server == here))).await;
    };
    let own = Presence { server: here, boot: link.boot.clone(), from: link.address };
    match other.filter(|_| link.announced.load(SeqCst)) {
        // The same machine: if this link is its live one after all, it must not think that it has a twin.
        Some(other) if (&other.boot, other.from) == (&own.boot, own.from) => Farewell::Broken.close(&link.connection),
        Some(_) => Farewell::Replaced.close(&link.connection),
        None if server.store.is_shared() => {
            server.presence.set(id, own).await?;
            link.announced.store(true, SeqCst);
        }
        None => {}
    }
    Ok(())
}

/// Removes what dead servers left. One that was only cut off puts its records back.
pub(crate) async fn forget_departed(server: &Server) -> Result<(), StoreError> {
    let is_stale = |it: &Presence| !server.cluster.is_alive(it.server) && !server.has_just_died(it.server);
    for (id, _) in server.presence.all() {
        server.presence.update(&id, |slot| drop(slot.take_if(|presence| is_stale(presence)))).await?;
    }
    Ok(())
}
