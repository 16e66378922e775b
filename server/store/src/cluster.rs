//! The servers that share a store: who is alive, who leads, locks, and mail. On sled a server is alone, and leads.
//!
//! A server is alive for as long as its session holds an advisory lock, and the leader holds one more. PostgreSQL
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

use crate::postgres::{Postgres, Roll, Session};
use crate::{Result, StoreError};

const PULSE: Duration = Duration::from_millis(500);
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

/// As last seen. While the database is down, nothing here changes.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Members {
    pub alive: BTreeMap<ServerId, String>,
    pub leader: Option<ServerId>,
}

#[derive(Clone, Copy)]
struct Term {
    starts: Instant,
    ends: Instant,
}

pub struct Cluster {
    pub id: ServerId,
    pub members: watch::Sender<Members>,
    last_seen: Mutex<HashMap<ServerId, Instant>>,
    term: watch::Sender<Option<Term>>,
    held: Arc<Mutex<HashSet<String>>>,
    shared: Option<Shared>,
}

struct Shared {
    database: Arc<Postgres>,
    session: Arc<Session>,
    outbox: mpsc::Sender<(ServerId, Vec<u8>)>,
}

impl Cluster {
    pub(crate) async fn join(database: Option<Arc<Postgres>>, name: &str) -> Result<Arc<Self>> {
        let id = database.as_ref().map_or_else(ServerId::generate, |database| database.server);
        let shared = database.map(|database| {
            let (outbox, letters) = mpsc::channel(OUTBOX);
            tokio::spawn(post(database.clone(), letters));
            Shared { session: Arc::new(Session::new(&database, name)), database, outbox }
        });
        let cluster = Arc::new(Self {
            id,
            members: watch::Sender::new(Members { alive: [(id, name.into())].into(), leader: Some(id) }),
            last_seen: Mutex::default(),
            term: watch::Sender::new(None),
            held: Arc::default(),
            shared,
        });
        if let Some(Shared { session, .. }) = &cluster.shared {
            let asked = Instant::now();
            cluster.note(session.call_roll().await?, asked, asked);
            tokio::spawn(pulse(Arc::downgrade(&cluster), session.clone()));
        }
        Ok(cluster)
    }

    /// `watching_since` is the start of the present row of answered roll calls.
    fn note(&self, Roll { present, leader }: Roll, asked: Instant, watching_since: Instant) {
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
            if lock(&self.held).insert(name.into()) {
                let session = self.shared.as_ref().map(|shared| shared.session.clone());
                let mut held = Held { name: name.into(), here: self.held.clone(), session: session.clone() };
                match session {
                    Some(session) if !session.try_lock(name).await? => held.session = None,
                    _ => return Ok(Some(held)),
                }
            }
            if Instant::now() >= deadline {
                return Ok(None);
            }
            sleep(LOCK_PAUSE).await;
        }
    }

    /// Letters to one server arrive in order, but any may be lost.
    pub async fn send(&self, to: ServerId, letter: Vec<u8>) {
        if let Some(shared) = &self.shared {
            let _ = shared.outbox.send((to, letter)).await;
        }
    }

    /// Waits for letters, and gives each with its sender.
    pub async fn receive(&self) -> Vec<(ServerId, Vec<u8>)> {
        match &self.shared {
            Some(shared) => shared.database.await_mail().await,
            None => std::future::pending().await,
        }
    }
}

/// Freed when it is dropped, or when its server dies.
pub struct Held {
    name: String,
    here: Arc<Mutex<HashSet<String>>>,
    session: Option<Arc<Session>>,
}

impl Drop for Held {
    fn drop(&mut self) {
        let (name, here) = (std::mem::take(&mut self.name), self.here.clone());
        match self.session.take() {
            None => drop(lock(&here).remove(&name)),
            Some(session) => drop(tokio::spawn(async move {
                session.unlock(&name).await;
                lock(&here).remove(&name);
            })),
        }
    }
}

async fn pulse(cluster: Weak<Cluster>, session: Arc<Session>) {
    let mut watching_since = Some(Instant::now());
    loop {
        sleep(PULSE).await;
        let asked = Instant::now();
        let (roll, Some(cluster)) = (session.call_roll().await, cluster.upgrade()) else { return };
        match roll {
            Ok(roll) => cluster.note(roll, asked, *watching_since.get_or_insert(asked)),
            Err(error) => {
                if watching_since.take().is_some() && !matches!(error, StoreError::Unreachable(_)) {
                    log::error!("this server has lost its place among the others: {error}");
                }
                cluster.term.send_replace(None);
            }
        }
    }
}

async fn post(database: Arc<Postgres>, mut outbox: mpsc::Receiver<(ServerId, Vec<u8>)>) {
    const BUNDLE_BYTES: usize = 16 << 20;
    while let Some(first) = outbox.recv().await {
        let (mut bytes, mut letters) = (first.1.len(), vec![first]);
        while let Some(letter) = (bytes < BUNDLE_BYTES).then(|| outbox.try_recv().ok()).flatten() {
            bytes += letter.1.len();
            letters.push(letter);
        }
        if let Err(error) = database.post(letters).await {
            log::debug!("letters to other servers were lost: {error}");
        }
    }
}
