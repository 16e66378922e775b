//! The servers that share a store: who is alive, who leads, locks, and messages. On sled a server is alone, and leads.
//!
//! A server is alive for as long as its connection holds an advisory lock, and the leader holds one more. PostgreSQL
//! frees both when the server dies or falls silent, so there is no consensus here.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use fleetd_shared::digest::random;
use fleetd_shared::sync::lock;
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, timeout_at};

use crate::postgres::{LockConnection, Postgres};
use crate::{Result, StoreError};

const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(500);
/// A leader stops this long after it last saw its lock, and its successor waits as long before it starts.
const LEASE: Duration = Duration::from_secs(4);
/// After the database restarts, the others need a moment to take their locks again.
const ABSENCE: Duration = Duration::from_secs(3);
const DEPARTED_REMEMBERED: Duration = Duration::from_secs(3600);
const LOCK_PAUSE: Duration = Duration::from_millis(25);
const OUTBOX: usize = 4096;

/// New at every start, so that nothing is taken for the doing of an earlier process.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ServerId(pub(crate) i32);

impl ServerId {
    pub(crate) fn generate() -> Self {
        Self(i32::from_ne_bytes(random()) & i32::MAX)
    }
}

impl fmt::Display for ServerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:08x}", self.0)
    }
}

/// The servers that are alive, with their names, as last seen. While the database is down, nothing here changes.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Members {
    pub alive: BTreeMap<ServerId, String>,
    pub leader: Option<ServerId>,
}

/// When this server may act as the leader.
#[derive(Clone, Copy)]
struct Term {
    starts: Instant,
    ends: Instant,
}

/// This server's view of all the servers on its store, and its way to reach them.
pub struct Cluster {
    pub id: ServerId,
    pub members: watch::Sender<Members>,
    last_seen: Mutex<HashMap<ServerId, Instant>>,
    term: watch::Sender<Option<Term>>,
    /// The names of the locks that this server has, or is taking.
    held: Arc<Mutex<HashSet<String>>>,
    shared: Option<Shared>,
}

/// What only a server on PostgreSQL has.
struct Shared {
    database: Arc<Postgres>,
    locks: Arc<LockConnection>,
    outbox: mpsc::Sender<(ServerId, Vec<u8>)>,
}

impl Cluster {
    pub(crate) async fn join(database: Option<Arc<Postgres>>, name: &str) -> Result<Arc<Self>> {
        let id = database.as_ref().map_or_else(ServerId::generate, |database| database.server);
        let shared = database.map(|database| {
            let (outbox, messages) = mpsc::channel(OUTBOX);
            tokio::spawn(send_messages(database.clone(), messages));
            Shared { locks: Arc::new(LockConnection::new(&database, name)), database, outbox }
        });
        let cluster = Arc::new(Self {
            id,
            members: watch::Sender::new(Members { alive: [(id, name.into())].into(), leader: Some(id) }),
            last_seen: Mutex::default(),
            term: watch::Sender::new(None),
            held: Arc::default(),
            shared,
        });
        if let Some(Shared { locks, .. }) = &cluster.shared {
            let asked = Instant::now();
            cluster.record_heartbeat(locks.heartbeat().await?, asked, asked);
            tokio::spawn(send_heartbeats(Arc::downgrade(&cluster), locks.clone()));
        }
        Ok(cluster)
    }

    /// `watching_since` is the start of the present run of answered heartbeats.
    fn record_heartbeat(&self, seen: Members, asked: Instant, watching_since: Instant) {
        let Members { alive: present, leader } = seen;
        let mut last_seen = lock(&self.last_seen);
        last_seen.extend(present.keys().map(|id| (*id, asked)));
        last_seen.retain(|_, seen| seen.elapsed() < DEPARTED_REMEMBERED);
        let may_return =
            |id: &ServerId| last_seen.get(id).is_some_and(|seen| asked < watching_since.max(*seen) + ABSENCE);
        self.members.send_if_modified(|members| {
            let mut alive = present;
            alive.extend(members.alive.clone().into_iter().filter(|(id, _)| may_return(id)));
            let new = Members { alive, leader };
            std::mem::replace(members, new.clone()) != new
        });
        self.term.send_modify(|term| {
            let starts = term.map_or_else(|| Instant::now() + LEASE, |term| term.starts);
            *term = (leader == Some(self.id)).then_some(Term { starts, ends: asked + LEASE });
        });
    }

    pub fn is_alive(&self, id: ServerId) -> bool {
        self.members.borrow().alive.contains_key(&id)
    }

    /// How long ago this server last saw another one, if it has lately.
    pub fn unseen_for(&self, id: ServerId) -> Option<Duration> {
        lock(&self.last_seen).get(&id).map(Instant::elapsed)
    }

    pub fn leads(&self) -> bool {
        self.shared.is_none()
            || self.term.borrow().is_some_and(|term| (term.starts..term.ends).contains(&Instant::now()))
    }

    pub async fn elected(&self) {
        let mut term = self.term.subscribe();
        while !self.leads() && term.changed().await.is_ok() {}
    }

    /// Does the work for as long as this server leads, and drops it before another can take over.
    pub async fn while_leading<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        if self.shared.is_none() {
            return Some(work.await);
        }
        let deposed = async {
            let mut term = self.term.subscribe();
            while self.leads() {
                let ends = term.borrow_and_update().map_or_else(Instant::now, |term| term.ends);
                let _ = timeout_at(ends, term.changed()).await;
            }
        };
        tokio::select! {
            biased;
            () = deposed => None,
            done = work => Some(done),
        }
    }

    /// A lock among all servers, or `None` if it is still taken when `patience` is over.
    pub async fn lock(&self, name: &str, patience: Duration) -> Result<Option<Held>> {
        let deadline = Instant::now() + patience;
        loop {
            if let Some(held) = self.try_lock(name).await? {
                return Ok(Some(held));
            }
            if Instant::now() >= deadline {
                return Ok(None);
            }
            sleep(LOCK_PAUSE).await;
        }
    }

    async fn try_lock(&self, name: &str) -> Result<Option<Held>> {
        // PostgreSQL lets one connection take a lock twice, so this server's own tasks are kept apart here.
        if !lock(&self.held).insert(name.into()) {
            return Ok(None);
        }
        let locks = self.shared.as_ref().map(|shared| shared.locks.clone());
        // The guard exists before the database is asked, so that a failed or cancelled attempt frees the name too.
        let mut held = Held { name: name.into(), here: self.held.clone(), locks: locks.clone() };
        if let Some(locks) = locks
            && !locks.try_lock(name).await?
        {
            held.locks = None;
            return Ok(None);
        }
        Ok(Some(held))
    }

    /// Messages to one server arrive in order, but any may be lost.
    pub async fn send(&self, to: ServerId, message: Vec<u8>) {
        if let Some(shared) = &self.shared {
            let _ = shared.outbox.send((to, message)).await;
        }
    }

    /// Waits for messages, and gives each with its sender.
    pub async fn receive(&self) -> Vec<(ServerId, Vec<u8>)> {
        match &self.shared {
            Some(shared) => shared.database.receive_messages().await,
            None => std::future::pending().await,
        }
    }
}

/// The guard of a lock among all servers. The lock is freed when this is dropped, or when its server dies.
pub struct Held {
    name: String,
    here: Arc<Mutex<HashSet<String>>>,
    locks: Option<Arc<LockConnection>>,
}

impl Drop for Held {
    fn drop(&mut self) {
        let name = std::mem::take(&mut self.name);
        let Some(locks) = self.locks.take() else {
            lock(&self.here).remove(&name);
            return;
        };
        let here = self.here.clone();
        tokio::spawn(async move {
            locks.unlock(&name).await;
            lock(&here).remove(&name);
        });
    }
}

async fn send_heartbeats(cluster: Weak<Cluster>, locks: Arc<LockConnection>) {
    let mut watching_since = Some(Instant::now());
    loop {
        sleep(HEARTBEAT_INTERVAL).await;
        let asked = Instant::now();
        let answer = locks.heartbeat().await;
        let Some(cluster) = cluster.upgrade() else { return };
        match answer {
            Ok(seen) => cluster.record_heartbeat(seen, asked, *watching_since.get_or_insert(asked)),
            Err(error) => {
                if watching_since.take().is_some() && !matches!(error, StoreError::Unreachable(_)) {
                    log::error!("this server has lost its place among the others: {error}");
                }
                cluster.term.send_replace(None);
            }
        }
    }
}

/// Whatever has queued up meanwhile goes in one statement.
async fn send_messages(database: Arc<Postgres>, mut outbox: mpsc::Receiver<(ServerId, Vec<u8>)>) {
    const BATCH_BYTES: usize = 16 << 20;
    while let Some((to, message)) = outbox.recv().await {
        let mut bytes = message.len();
        let mut batch = vec![(to, message)];
        while bytes < BATCH_BYTES
            && let Ok((to, message)) = outbox.try_recv()
        {
            bytes += message.len();
            batch.push((to, message));
        }
        if let Err(error) = database.send_messages(batch).await {
            log::debug!("messages to other servers were lost: {error}");
        }
    }
}
