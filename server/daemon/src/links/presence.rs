//! Which server has each machine's link. It is recorded only where there can be several, and only when it changes.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use fleetd_shared::limits;
use fleetd_shared::names::NodeId;
use fleetd_shared::sync::lock;
use fleetd_shared::wire::Farewell;
use fleetd_store::{Record, ServerId, StoreError};
use futures_util::{StreamExt, stream};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Boot, Link, Links};
use crate::api::Liveness;
use crate::facts::Facts;

/// After a restart, or the death of their server, agents get this long to return before discovery calls them critical.
const RETURN_TIME: Duration = Duration::from_secs(60);
const RETRY_PAUSE: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Presence {
    server: ServerId,
    #[serde(flatten)]
    boot: Boot,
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

impl Links {
    pub fn reach(&self, id: &NodeId) -> Option<Reach> {
        self.ready(id).map(Reach::Here).or_else(|| Some(Reach::Through(self.elsewhere(id)?.server)))
    }

    fn elsewhere(&self, id: &NodeId) -> Option<Arc<Presence>> {
        self.presence.get(id).filter(|it| it.server != self.cluster.id && self.cluster.is_alive(it.server))
    }

    /// `None` unless the machine can take a job.
    pub fn boot_of(&self, id: &NodeId) -> Option<Boot> {
        self.ready(id).map(|link| link.boot()).or_else(|| Some(self.elsewhere(id)?.boot.clone()))
    }

    pub fn liveness(&self, id: &NodeId, facts: &Facts) -> Liveness {
        match self.reach(id) {
            Some(Reach::Here(link)) if link.is_overdue.load(SeqCst) => Liveness::Failed,
            Some(_) => Liveness::Alive,
            None if facts.left => Liveness::Left,
            None => Liveness::Failed,
        }
    }

    /// For a machine that is not alive. `None` if it went while no server was there to see it.
    pub fn last_seen(&self, id: &NodeId, facts: &Facts) -> Option<Timestamp> {
        self.ready(id).map(|overdue| *lock(&overdue.last_heard)).or(facts.last_seen)
    }

    pub fn count_on(&self, server: ServerId) -> usize {
        if server == self.cluster.id {
            return self.count();
        }
        self.presence.all().iter().filter(|(_, presence)| presence.server == server).count()
    }

    /// For a machine whose link has been closed on whichever server had it.
    pub async fn forget_presence(&self, id: &NodeId) -> Result<(), StoreError> {
        self.presence.remove(id).await
    }

    /// Whether it is the server's doing that the machine has no link, and it should be back soon.
    pub fn is_returning(&self, id: &NodeId) -> bool {
        (self.started.elapsed() < RETURN_TIME && !lock(&self.seen).contains(id)) || self.is_between_servers(id)
    }

    /// Whether it is likely to be in use, although it has no link now.
    pub fn is_expected_back(&self, id: &NodeId) -> bool {
        let is_up = || self.registry.vms.get(id).is_none_or(|record| !record.stopped);
        self.reach(id).is_none() && self.is_returning(id) && self.registry.facts.get(id).is_some() && is_up()
    }

    pub fn is_between_servers(&self, id: &NodeId) -> bool {
        self.presence.get(id).is_some_and(|presence| self.has_just_died(presence.server))
    }

    fn has_just_died(&self, server: ServerId) -> bool {
        !self.cluster.is_alive(server) && self.cluster.unseen_for(server).is_some_and(|time| time < RETURN_TIME)
    }

    /// Keeps the records true of this server's links, and closes those that another server has a newer one for.
    pub async fn record_presence(self: Arc<Self>) {
        let links = &*self;
        loop {
            let attempt = |id: NodeId| async move { links.record(&id).await.err().map(|_| id) };
            let attempts = stream::iter(self.to_record.take().await).map(attempt).buffer_unordered(limits::FAN_OUT);
            let failed: Vec<NodeId> = attempts.filter_map(std::future::ready).collect().await;
            if !failed.is_empty() {
                tokio::time::sleep(RETRY_PAUSE).await;
                failed.into_iter().for_each(|id| self.to_record.add(id));
            }
        }
    }

    async fn record(&self, id: &NodeId) -> Result<(), StoreError> {
        self.changed.add(id.clone());
        let here = self.cluster.id;
        let other = self.elsewhere(id);
        if other.is_some() {
            self.arrived(id);
        }
        let Some(link) = self.ready(id) else {
            return self.presence.update(id, |slot| drop(slot.take_if(|presence| presence.server == here))).await;
        };
        let own = Presence { server: here, boot: link.boot(), from: link.address };
        match other.filter(|_| link.announced.load(SeqCst)) {
            // The same machine: if this link is its live one after all, it must not think that it has a twin.
            Some(other) if other.boot.id == own.boot.id && other.from == own.from => {
                Farewell::Broken.close(&link.connection)
            }
            Some(_) => Farewell::Replaced.close(&link.connection),
            None if self.store.is_shared() => {
                self.presence.set(id, own).await?;
                link.announced.store(true, SeqCst);
            }
            None => {}
        }
        Ok(())
    }

    /// Removes what dead servers left. One that was only cut off puts its records back.
    pub async fn forget_departed(&self) -> Result<(), StoreError> {
        let is_stale = |it: &Presence| !self.cluster.is_alive(it.server) && !self.has_just_died(it.server);
        for (id, _) in self.presence.all() {
            self.presence.update(&id, |slot| drop(slot.take_if(|presence| is_stale(presence)))).await?;
        }
        Ok(())
    }
}
