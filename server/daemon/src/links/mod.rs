//! The agents that are connected now, to this server or to another, and what they report.

mod connection;
mod presence;
mod reports;
mod silence;
mod trial;

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use fleetd_shared::identity::Fingerprint;
use fleetd_shared::names::NodeId;
use fleetd_shared::sync::lock;
use fleetd_shared::wire::Farewell;
use fleetd_shared::{limits, quic};
use fleetd_store::{Cluster, Store, Table, Touched};
use jiff::Timestamp;
use quinn::{Connection, Endpoint};
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, Semaphore, watch};

pub(crate) use self::presence::{Presence, Reach};
use crate::address_limits::AddressLimits;
use crate::api::KeyState;
use crate::error::Result;
use crate::keyring::Keyring;
use crate::registry::Registry;

/// The boot that a linked machine is in.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Boot {
    #[serde(rename = "boot")]
    pub id: String,
    /// Whether the machine had a revision when it linked. If not, a later `publish` starts no run in this boot.
    #[serde(default)]
    pub had_revision: bool,
}

/// One agent's connection to this server.
pub(crate) struct Link {
    pub id: NodeId,
    pub key: Fingerprint,
    boot: String,
    /// On its route to the server, as it says itself.
    address: IpAddr,
    pub connection: Connection,
    /// Set once the key is accepted and the agent's facts are stored. Only then does it get jobs.
    ready: AtomicBool,
    had_revision: AtomicBool,
    /// Set once the other servers can see it. Any record that names another after that is newer.
    announced: AtomicBool,
    /// Set while its heartbeat is so late that it counts as failed. The link and its jobs get a while longer.
    is_overdue: AtomicBool,
    last_heard: Mutex<Timestamp>,
    /// Wakes its task to look again at the key's state, the fleet's pace and the servers' addresses.
    review: Notify,
    /// The machine's one state run, and the places in the queue for it.
    pub run_turn: tokio::sync::Mutex<()>,
    pub run_queue: Semaphore,
    /// The sequence number of the last services that were stored.
    services_seen: tokio::sync::Mutex<u64>,
}

impl Link {
    pub fn is_ready(&self) -> bool {
        self.ready.load(SeqCst) && self.connection.close_reason().is_none()
    }

    pub fn boot(&self) -> Boot {
        Boot { id: self.boot.clone(), had_revision: self.had_revision.load(SeqCst) }
    }
}

pub(crate) struct Links {
    /// The machines that have just linked to this server.
    pub arrivals: Touched<NodeId>,
    /// The machines whose link, here or elsewhere, may have come or gone.
    pub changed: Touched<NodeId>,
    /// The machines whose record of presence may have to change.
    to_record: Arc<Touched<NodeId>>,
    /// An id can have several keys waiting.
    by_id: Mutex<HashMap<NodeId, Vec<Arc<Link>>>>,
    count: AtomicUsize,
    /// The accepted machines that have linked since the server started.
    seen: Mutex<HashSet<NodeId>>,
    /// Dropped when the machine links or its key changes, which wakes those who wait.
    expected: Mutex<HashMap<NodeId, watch::Sender<()>>>,
    presence: Table<Presence>,
    started: Instant,
    is_stopping: AtomicBool,
    endpoint: Endpoint,
    registry: Arc<Registry>,
    keyring: Arc<Keyring>,
    cluster: Arc<Cluster>,
    store: Store,
}

impl Links {
    pub async fn load(
        store: &Store,
        cluster: Arc<Cluster>,
        keyring: Arc<Keyring>,
        registry: Arc<Registry>,
        endpoint: Endpoint,
    ) -> Result<Self> {
        let presence = Table::load(store).await?;
        Ok(Self {
            arrivals: Touched::default(),
            changed: Touched::default(),
            to_record: presence.watch(),
            by_id: Mutex::default(),
            count: AtomicUsize::new(0),
            seen: Mutex::default(),
            expected: Mutex::default(),
            presence,
            started: Instant::now(),
            is_stopping: AtomicBool::new(false),
            endpoint,
            registry,
            keyring,
            cluster,
            store: store.clone(),
        })
    }

    /// Links are not stored, so those who wait for a change of `status` are told here.
    fn announce_change(&self) {
        self.store.changes.send_modify(|count| *count += 1);
    }

    pub fn all(&self) -> Vec<Arc<Link>> {
        lock(&self.by_id).values().flatten().cloned().collect()
    }

    /// The machine can take jobs, here or on another server.
    fn arrived(&self, id: &NodeId) {
        lock(&self.seen).insert(id.clone());
        lock(&self.expected).remove(id);
    }

    /// The link of the machine's accepted key, if it can take a job.
    pub fn ready(&self, id: &NodeId) -> Option<Arc<Link>> {
        lock(&self.by_id).get(id)?.iter().find(|link| link.is_ready()).cloned()
    }

    /// Ends when there is news of the machine's link or key, counted from this call.
    pub fn news_of(&self, id: &NodeId) -> impl Future<Output = ()> + use<> {
        let mut news = lock(&self.expected).entry(id.clone()).or_default().subscribe();
        async move { _ = news.changed().await }
    }

    pub fn has(&self, id: &NodeId) -> bool {
        lock(&self.by_id).contains_key(id)
    }

    pub fn count(&self) -> usize {
        self.count.load(SeqCst)
    }

    /// Two seconds for each thousand agents, so that heartbeats cost the same at any size.
    pub fn heartbeat(&self) -> Duration {
        Duration::from_secs(2 * self.count().div_ceil(1000).clamp(1, 15) as u64)
    }

    /// Closes the id's links whose keys are refused, before this returns, and wakes the others.
    pub fn review(&self, id: &NodeId) {
        let enrolment = self.registry.keys.get(id);
        lock(&self.expected).remove(id);
        if enrolment.is_none() {
            lock(&self.seen).remove(id);
        }
        for link in lock(&self.by_id).get(id).into_iter().flatten() {
            match refusal(enrolment.as_ref().and_then(|enrolment| enrolment.state_of(link.key))) {
                Some(farewell) => farewell.close(&link.connection),
                None => link.review.notify_one(),
            }
        }
    }

    /// For a machine that is known to be off, or to have another name now. An agent that still runs dials again.
    pub fn close(&self, id: &NodeId) {
        for link in lock(&self.by_id).get(id).into_iter().flatten() {
            link.ready.store(false, SeqCst);
            Farewell::Broken.close(&link.connection);
        }
    }

    /// A machine that rebooted comes back before its old link has timed out, so the newer link wins.
    fn add(&self, link: &Arc<Link>) {
        let mut by_id = lock(&self.by_id);
        let links = by_id.entry(link.id.clone()).or_default();
        // A greeting that the agent has given up on must not push out its next one.
        let is_open = link.connection.close_reason().is_none();
        links
            .iter()
            .filter(|old| is_open && old.key == link.key)
            .for_each(|old| Farewell::Replaced.close(&old.connection));
        links.push(link.clone());
        self.count.fetch_add(1, SeqCst);
    }

    fn remove(&self, link: &Arc<Link>) {
        let mut by_id = lock(&self.by_id);
        let links = by_id.entry(link.id.clone()).or_default();
        links.retain(|other| !Arc::ptr_eq(other, link));
        if links.is_empty() {
            by_id.remove(&link.id);
        }
        self.count.fetch_sub(1, SeqCst);
        self.to_record.add(link.id.clone());
        self.announce_change();
    }

    /// After a rotation, new handshakes use the new key, and linked agents are told of it.
    pub fn use_current_keys(&self) {
        match quic::server_config(&self.keyring.keys().identities) {
            Ok(config) => self.endpoint.set_server_config(Some(config)),
            Err(error) => log::error!("the server's new key cannot be used: {error:#}"),
        }
        self.review_all();
    }

    fn review_all(&self) {
        self.all().iter().for_each(|link| link.review.notify_one());
    }

    /// Acts on what any server changes. It watches from this call on, so nothing is missed before its task first runs.
    pub fn follow(self: Arc<Self>) -> impl Future<Output = ()> {
        let agent_keys = self.registry.keys.watch();
        let server_keys = self.keyring.watch();
        let mut revisions = self.registry.revisions.subscribe();
        let mut members = self.cluster.members.subscribe();
        let mut addresses = self.registry.declared_servers();
        self.use_current_keys();
        async move {
            loop {
                tokio::select! {
                    ids = agent_keys.take() => ids.iter().for_each(|id| self.review(id)),
                    _ = server_keys.take() => self.use_current_keys(),
                    _ = revisions.changed() => {
                        if std::mem::replace(&mut addresses, self.registry.declared_servers()) != addresses {
                            self.review_all();
                        }
                    }
                    _ = members.changed() => {
                        self.presence.all().into_iter().for_each(|(id, _)| self.to_record.add(id));
                        self.announce_change();
                    }
                }
            }
        }
    }

    pub async fn say_goodbye(&self) {
        const GOODBYE_TIME: Duration = Duration::from_millis(500);
        self.is_stopping.store(true, SeqCst);
        self.endpoint.close((Farewell::Leaving as u32).into(), b"");
        let _ = tokio::time::timeout(GOODBYE_TIME, self.endpoint.wait_idle()).await;
    }
}

fn refusal(state: Option<KeyState>) -> Option<Farewell> {
    match state {
        Some(KeyState::Accepted | KeyState::Pending) => None,
        Some(KeyState::Denied) => Some(Farewell::Denied),
        Some(KeyState::Rejected) => Some(Farewell::Rejected),
        Some(KeyState::Revoked) => Some(Farewell::Revoked),
        None => Some(Farewell::Deleted),
    }
}

pub(crate) async fn accept(links: Arc<Links>) {
    let handshakes = Arc::new(Semaphore::new(limits::HANDSHAKES));
    let by_address = AddressLimits::default();
    while let Some(incoming) = links.endpoint.accept().await {
        let from = incoming.remote_address().ip().to_canonical();
        let is_loaded = handshakes.available_permits() < limits::HANDSHAKES / 2
            || by_address.held_by(from) >= limits::SLOTS_PER_ADDRESS / 2;
        // Under load, a peer must show that its address is its own before it costs anything.
        if is_loaded && !incoming.remote_address_validated() {
            let _ = incoming.retry();
        } else if let Some(slot) = handshakes.clone().try_acquire_owned().ok().zip(by_address.take(from)) {
            tokio::spawn(connection::serve(links.clone(), incoming, slot));
        } else {
            incoming.refuse();
        }
    }
}
