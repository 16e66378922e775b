//! The one task that writes. It commits in groups, and it alone changes the tables in memory, in the store's own
//! order, before a writer hears back. So memory is always the store as of one position, whoever wrote to it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use fleetd_shared::sync::lock;
use tokio::sync::{OwnedMutexGuard, mpsc, oneshot};

use crate::backend::{Backend, Change, Committed, Condition, Position, Range};
use crate::{Result, StoreError};

const QUEUE: usize = 1024;
const GROUP_BYTES: usize = 16 << 20;

/// A table's copy in memory.
pub(crate) trait Replica: Send + Sync {
    fn apply(&self, key: &str, value: Option<&[u8]>) -> Result<()>;
    fn replace(&self, rows: Vec<(String, Vec<u8>)>) -> Result<()>;
}

pub(crate) enum Task {
    /// With the key's turn, which a writer who gives up must not release before memory has the write.
    Write(Change, Condition, Option<OwnedMutexGuard<()>>),
    CatchUp,
    Follow(&'static str, Arc<dyn Replica>),
}

type Done = oneshot::Sender<Result<bool>>;

#[derive(Debug, Clone, Default)]
pub struct Writes {
    pub count: u64,
    pub failures: u64,
    pub time: Duration,
}

#[derive(Clone, Default)]
pub(crate) struct Standing {
    pub position: Position,
    pub writes: Writes,
    /// Why the last commit failed.
    pub trouble: Option<StoreError>,
}

#[derive(Clone)]
pub(crate) struct Scribe {
    tasks: mpsc::Sender<(Task, Done)>,
    standing: Arc<Mutex<Standing>>,
}

impl Scribe {
    pub fn start(backend: Arc<dyn Backend>) -> Self {
        let ((tasks, queue), standing) = (mpsc::channel(QUEUE), Arc::<Mutex<Standing>>::default());
        let desk = Desk { backend, replicas: BTreeMap::new(), standing: standing.clone(), is_behind: false };
        tokio::spawn(desk.work(queue));
        Self { tasks, standing }
    }

    pub fn standing(&self) -> Standing {
        lock(&self.standing).clone()
    }

    /// For a write, whether its condition held. Nobody waits for a database that is known to be down.
    pub async fn ask(&self, task: Task) -> Result<bool> {
        if let Some(error @ StoreError::Unreachable(_)) = self.standing().trouble {
            return Err(error);
        }
        let stopped = || StoreError::Backend("it has stopped".into());
        let (done, answer) = oneshot::channel();
        self.tasks.send((task, done)).await.map_err(|_| stopped())?;
        answer.await.map_err(|_| stopped())?
    }
}

struct Desk {
    backend: Arc<dyn Backend>,
    replicas: BTreeMap<&'static str, Arc<dyn Replica>>,
    standing: Arc<Mutex<Standing>>,
    /// Memory has missed changes, and must be read again before anything is decided from it.
    is_behind: bool,
}

impl Desk {
    async fn work(mut self, mut queue: mpsc::Receiver<(Task, Done)>) {
        loop {
            let mut next = tokio::select! {
                task = queue.recv() => match task { None => return, task => task },
                () = self.backend.stirred() => None,
            };
            let (mut writes, mut writers, mut readers, mut bytes) = (Vec::new(), Vec::new(), Vec::new(), 0);
            while let Some((task, done)) = next {
                match task {
                    Task::Write(change, condition, turn) => {
                        bytes += change.value.as_ref().map_or(0, Vec::len);
                        writes.push((change, condition));
                        writers.push((done, turn));
                    }
                    Task::CatchUp => readers.push(done),
                    Task::Follow(table, replica) => drop(done.send(self.follow(table, replica).await)),
                }
                next = (bytes < GROUP_BYTES && writes.len() < QUEUE).then(|| queue.try_recv().ok()).flatten();
            }
            let started = Instant::now();
            let made = self.commit(writes).await;
            self.note(writers.len(), started.elapsed(), made.as_ref().err());
            let outcome = |index: usize| made.as_ref().map(|made| made.get(index) == Some(&true)).map_err(Clone::clone);
            writers.into_iter().enumerate().for_each(|(index, (done, _turn))| drop(done.send(outcome(index))));
            readers.into_iter().for_each(|done| drop(done.send(outcome(0))));
        }
    }

    async fn follow(&mut self, table: &'static str, replica: Arc<dyn Replica>) -> Result<bool> {
        replica.replace(self.backend.read(Range::all(table)).await?)?;
        Ok(self.replicas.insert(table, replica).is_none())
    }

    async fn commit(&mut self, writes: Vec<(Change, Condition)>) -> Result<Vec<bool>> {
        self.reload().await?;
        let (since, followed) = (lock(&self.standing).position, Vec::from_iter(self.replicas.keys().copied()));
        let Committed { made, position, changes } = self.backend.commit(writes, since, &followed).await?;
        self.is_behind = changes.is_none();
        for Change { table, key, value } in changes.into_iter().flatten() {
            let applied = self.replicas.get(table.as_str()).map(|replica| replica.apply(&key, value.as_deref()));
            self.is_behind |= matches!(applied, Some(Err(_)));
        }
        self.reload().await?;
        lock(&self.standing).position = position;
        Ok(made)
    }

    async fn reload(&mut self) -> Result<()> {
        for (table, replica) in self.replicas.iter().filter(|_| self.is_behind) {
            replica.replace(self.backend.read(Range::all(table)).await?)?;
        }
        self.is_behind = false;
        Ok(())
    }

    /// A disk that can be read may still be full, so only a write ends that kind of trouble.
    fn note(&self, writes: usize, time: Duration, error: Option<&StoreError>) {
        let mut standing = lock(&self.standing);
        standing.writes.count += writes as u64;
        standing.writes.failures += error.map_or(0, |_| writes as u64);
        standing.writes.time += time * writes as u32;
        match (&standing.trouble, error) {
            (None, Some(error)) => log::error!("{error}"),
            (Some(StoreError::Backend(_)), None) if writes == 0 => return,
            (Some(_), None) => log::info!("the store works again"),
            _ => {}
        }
        standing.trouble = error.cloned();
    }
}
