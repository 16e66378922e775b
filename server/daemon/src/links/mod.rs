//! The agents that are connected now.

pub(crate) mod presence;
mod reports;
mod session;
mod silence;
mod trial;

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fleetd_shared::identity::Fingerprint;
use fleetd_shared::limits;
use fleetd_shared::names::NodeId;
use fleetd_shared::sync::lock;
use fleetd_shared::wire::Farewell;
use fleetd_store::Touched;
use quinn::{Connection, Endpoint};
use tokio::sync::{Notify, Semaphore, watch};

pub(crate) use self::presence::Reach;
pub(crate) use self::reports::{take_grains, take_services};
use crate::api::KeyState;
use crate::keys::Enrolment;
use crate::machines::LastRun;
use crate::server::Server;
use crate::shares::Shares;

pub(crate) struct Link {
    pub id: NodeId,
    pub key: Fingerprint,
    pub boot: String,
    /// On its route to the server, as it says itself.
    address: IpAddr,
    pub connection: Connection,
    /// Set once the key is accepted and the agent's facts are stored. Only then does it get jobs.
    ready: AtomicBool,
    /// Set once the other servers can see it. Any record that names another after that is newer.
    announced: AtomicBool,
    /// Set while its heartbeat is so late that it counts as failed. The link and its jobs get a while longer.
    pub is_overdue: AtomicBool,
    /// Wakes the session to look again at the key's state, the fleet's pace and the server's bearings.
    pub review: Notify,
    /// Wakes the session to see whether a state run is due.
    pub converge: Notify,
    /// The machine's one state run, and the places in the queue for it.
    pub run_turn: tokio::sync::Mutex<()>,
    pub run_queue: Semaphore,
    pub unsaved_run: tokio::sync::Mutex<Option<Box<LastRun>>>,
    /// The sequence number of the last services that were stored.
    services_seen: tokio::sync::Mutex<u64>,
}

impl Link {
    pub fn is_ready(&self) -> bool {
        self.ready.load(SeqCst) && self.connection.close_reason().is_none()
    }
}

#[derive(Default)]
pub(crate) struct Links {
    /// The machines whose record of presence may have to change.
    pub due: Arc<Touched<NodeId>>,
    /// An id can have several keys waiting.
    by_id: Mutex<HashMap<NodeId, Vec<Arc<Link>>>>,
    count: AtomicUsize,
    /// The accepted machines that have linked since the server started.
    seen: Mutex<HashSet<NodeId>>,
    /// Dropped when the machine links or its key changes, which wakes those who wait.
    expected: Mutex<HashMap<NodeId, watch::Sender<()>>>,
}

impl Links {
    pub fn new(due: Arc<Touched<NodeId>>) -> Self {
        Self { due, ..Self::default() }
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

    pub fn has_seen(&self, id: &NodeId) -> bool {
        lock(&self.seen).contains(id)
    }

    pub fn count(&self) -> usize {
        self.count.load(SeqCst)
    }

    /// Two seconds for each thousand agents, so that heartbeats cost the same at any size.
    pub fn heartbeat(&self) -> Duration {
        Duration::from_secs(2 * self.count().div_ceil(1000).clamp(1, 15) as u64)
    }

    /// Closes the id's links whose keys are refused, before this returns, and wakes the others.
    pub fn review(&self, id: &NodeId, enrolment: Option<&Enrolment>) {
        lock(&self.expected).remove(id);
        if enrolment.is_none() {
            lock(&self.seen).remove(id);
        }
        for link in lock(&self.by_id).get(id).into_iter().flatten() {
            match refusal(enrolment.and_then(|enrolment| enrolment.state_of(link.key))) {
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
        self.due.add(link.id.clone());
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

pub(crate) async fn accept(server: Arc<Server>, endpoint: Endpoint) {
    let handshakes = Arc::new(Semaphore::new(limits::HANDSHAKES));
    let shares = Shares::default();
    while let Some(incoming) = endpoint.accept().await {
        let from = incoming.remote_address().ip().to_canonical();
        let is_loaded = handshakes.available_permits() < limits::HANDSHAKES / 2
            || shares.held_by(from) >= limits::SLOTS_PER_ADDRESS / 2;
        // Under load, a peer must show that its address is its own before it costs anything.
        if is_loaded && !incoming.remote_address_validated() {
            let _ = incoming.retry();
        } else if let Some(slot) = handshakes.clone().try_acquire_owned().ok().zip(shares.take(from)) {
            tokio::spawn(session::serve(server.clone(), incoming, slot));
        } else {
            incoming.refuse();
        }
    }
}
