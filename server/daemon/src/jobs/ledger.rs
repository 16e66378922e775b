//! The record of jobs, and of what each came to on each machine. Each unfinished job has one server that sees to it.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fleetd_shared::digest::Digest;
use fleetd_shared::job::JobId;
use fleetd_shared::limits;
use fleetd_shared::names::NodeId;
use fleetd_shared::sync::lock;
use fleetd_store::{Record, ServerId, Shelf, Store, StoreError, Table, Touched};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::Order;
use crate::api::{JobDetails, JobInfo, Outcome, Tally};
use crate::error::{Error, Result};
use crate::server::Server;
use crate::upkeep::complain;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct JobRecord {
    pub info: JobInfo,
    /// Emptied once each has a result.
    pub targets: Vec<NodeId>,
    /// The working copy, whose secrets a late result may hold.
    pub snapshot: Option<Digest>,
    pub owner: Option<ServerId>,
    /// For another server to go on with. It may hold secrets, so only an encrypted store has it, and only until the end.
    pub order: Option<Order>,
}

impl Record for JobRecord {
    type Key = JobId;
    const TABLE: &'static str = "jobs";
}

impl Record for Outcome {
    type Key = NodeId;
    const TABLE: &'static str = "results";
}

/// A job that still awaits a result.
pub(super) struct OpenJob {
    pub id: JobId,
    cancelled: watch::Receiver<HashSet<JobId>>,
    tally: Mutex<Tally>,
    /// The machines that have been out of reach for so long that nobody waits for them.
    pub strays: AtomicUsize,
}

impl OpenJob {
    pub fn is_cancelled(&self) -> bool {
        self.cancelled.borrow().contains(&self.id)
    }

    pub async fn cancelled(&self) {
        let _ = self.cancelled.clone().wait_for(|cancelled| cancelled.contains(&self.id)).await;
    }
}

impl Tally {
    fn of<'a>(targets: usize, results: impl IntoIterator<Item = &'a Outcome>) -> Self {
        let mut tally = Self { awaited: targets, ..Self::default() };
        results.into_iter().for_each(|outcome| tally.count(outcome));
        tally
    }

    fn count(&mut self, outcome: &Outcome) {
        self.awaited = self.awaited.saturating_sub(1);
        *if outcome.succeeded() { &mut self.succeeded } else { &mut self.failed } += 1;
    }
}

/// A job that its server has left unfinished.
pub(super) struct Inheritance {
    pub job: Arc<OpenJob>,
    /// As it was, but with only the targets that have no result.
    pub record: JobRecord,
    pub has_failed: bool,
}

pub(crate) struct Ledger {
    records: Table<JobRecord>,
    touched: Arc<Touched<JobId>>,
    results: Shelf<Outcome>,
    /// Those that this server sees to.
    own: Mutex<HashMap<JobId, Arc<OpenJob>>>,
    cancelled: watch::Sender<HashSet<JobId>>,
    counts: Mutex<Counts>,
}

/// Of this server, since it started.
#[derive(Clone, Copy, Default)]
pub(crate) struct Counts {
    pub unfinished: usize,
    pub started: u64,
    pub succeeded: u64,
    pub failed: u64,
}

/// Passes on cancellations that were given to other servers, and lets those see how far this one's jobs are.
pub(crate) async fn keep_records(server: Arc<Server>) {
    let (ledger, mut tick) = (&server.jobs, tokio::time::interval(Duration::from_secs(1)));
    loop {
        tokio::select! {
            _ = ledger.touched.take() => ledger.note_cancellations(),
            _ = tick.tick() => {
                let own: Vec<_> = lock(&ledger.own).values().cloned().collect();
                for job in own.iter().filter(|job| server.store.is_shared() || lock(&job.tally).awaited == 0) {
                    complain("record a job's progress", ledger.record_progress(job).await.map_err(Into::into));
                }
            }
        }
    }
}

impl Ledger {
    pub async fn load(store: &Store) -> Result<Self, StoreError> {
        let records = Table::load(store).await?;
        let (touched, results) = (records.watch(), Shelf::new(store));
        let ledger = Self {
            records,
            touched,
            results,
            own: Mutex::default(),
            cancelled: Default::default(),
            counts: Mutex::default(),
        };
        ledger.note_cancellations();
        Ok(ledger)
    }

    fn note_cancellations(&self) {
        self.cancelled.send_if_modified(|known| {
            let cancelled = self.records.all().into_iter().filter(|(_, record)| record.info.cancelled);
            std::mem::replace(known, cancelled.map(|(id, _)| id).collect()) != *known
        });
    }

    pub fn counts(&self) -> Counts {
        let unfinished = lock(&self.own).len();
        Counts { unfinished, ..*lock(&self.counts) }
    }

    pub(super) fn unfinished(&self) -> impl Iterator<Item = Arc<JobRecord>> + use<> {
        self.records.all().into_iter().map(|(_, record)| record).filter(|record| !record.targets.is_empty())
    }

    /// Whether a machine that can be reached has yet to finish it.
    pub fn is_at_work(&self, id: &JobId) -> bool {
        let strays = lock(&self.own).get(id).map_or(0, |job| job.strays.load(SeqCst));
        self.records.get(id).is_some_and(|record| self.info(&record).tally.awaited > strays)
    }

    pub(super) async fn begin(&self, record: JobRecord) -> Result<Arc<OpenJob>> {
        if self.unfinished().count() >= limits::JOBS {
            return Err(Error::Conflict(format!(
                "{} jobs are unfinished; see `fleetd jobs list`, and cancel some",
                limits::JOBS
            )));
        }
        self.records.set(&record.info.id, record.clone()).await?;
        lock(&self.counts).started += 1;
        Ok(self.track(record.info.id, record.info.tally))
    }

    /// For a part of a job that another server sees to.
    pub(super) fn visit(&self, id: JobId) -> Arc<OpenJob> {
        Arc::new(OpenJob { id, cancelled: self.cancelled.subscribe(), tally: Mutex::default(), strays: 0.into() })
    }

    fn track(&self, id: JobId, tally: Tally) -> Arc<OpenJob> {
        let job = self.visit(id.clone());
        *lock(&job.tally) = tally;
        lock(&self.own).insert(id, job.clone());
        job
    }

    pub(super) fn is_own(&self, id: &JobId) -> bool {
        lock(&self.own).contains_key(id)
    }

    /// `None` if the job has changed hands or ended since `record` was read.
    pub(super) async fn inherit(&self, record: &JobRecord, heir: ServerId) -> Result<Option<Inheritance>> {
        let id = &record.info.id;
        let results: BTreeMap<_, _> = self.results.list(id).await?.into_iter().collect();
        let take = |slot: &mut Option<JobRecord>| {
            let stored = slot.as_mut().filter(|stored| stored.owner == record.owner && !stored.targets.is_empty());
            stored.map(|stored| stored.owner = Some(heir))
        };
        if self.records.update(id, take).await?.is_none() {
            return Ok(None);
        }
        let job = self.track(id.clone(), Tally::of(record.targets.len(), results.values()));
        let has_failed =
            results.values().any(|outcome| !outcome.succeeded() && !matches!(outcome, Outcome::NoAnswer(_)));
        let targets = record.targets.iter().filter(|target| !results.contains_key(*target)).cloned().collect();
        Ok(Some(Inheritance { job, record: JobRecord { targets, ..record.clone() }, has_failed }))
    }

    /// The first result for a machine stays and replaces `outcome`, so
    /// two servers that both see to a job for a moment do no harm.
    pub(super) async fn settle(
        &self,
        job: &OpenJob,
        machine: &NodeId,
        outcome: &mut Outcome,
    ) -> Result<(), StoreError> {
        if !self.results.add(&job.id, machine, outcome).await? {
            self.results.get(&job.id, machine).await?.into_iter().for_each(|first| *outcome = first);
        }
        match outcome.succeeded() {
            true => lock(&self.counts).succeeded += 1,
            false => lock(&self.counts).failed += 1,
        }
        lock(&job.tally).count(outcome);
        if lock(&job.tally).awaited == 0 {
            // If this fails, `keep_records` tries again.
            let _ = self.record_progress(job).await;
        }
        Ok(())
    }

    async fn record_progress(&self, job: &OpenJob) -> Result<(), StoreError> {
        let tally = *lock(&job.tally);
        let progress = |slot: &mut Option<JobRecord>| {
            let Some(record) = slot.as_mut().filter(|record| !record.targets.is_empty()) else { return };
            record.info.tally = tally;
            if tally.awaited == 0 {
                (record.targets, record.order) = (Vec::new(), None);
            }
        };
        self.records.update(&job.id, progress).await?;
        if tally.awaited > 0 || lock(&self.own).remove(&job.id).is_none() {
            return Ok(());
        }
        let finished = self.records.all().into_iter().rev().filter(|(_, record)| record.targets.is_empty());
        for (old, _) in finished.skip(limits::JOBS).filter(|(old, _)| *old != job.id).collect::<Vec<_>>() {
            self.results.clear(&old, None).await?;
            self.records.remove(&old).await?;
        }
        Ok(())
    }

    fn info(&self, record: &JobRecord) -> JobInfo {
        let tally = lock(&self.own).get(&record.info.id).map_or(record.info.tally, |job| *lock(&job.tally));
        JobInfo { tally, ..record.info.clone() }
    }

    /// Oldest first.
    pub fn list(&self) -> Vec<JobInfo> {
        self.records.all().iter().map(|(_, record)| self.info(record)).collect()
    }

    fn find(&self, id: &JobId) -> Result<Arc<JobRecord>> {
        self.records.get(id).ok_or_else(|| Error::NotFound(format!("there is no job {id}; see `fleetd jobs list`")))
    }

    pub async fn details(&self, id: &JobId) -> Result<JobDetails> {
        let record = self.find(id)?;
        let stored = self.results.list(id).await?.into_iter().map(|(machine, outcome)| (machine, Some(outcome)));
        let results: BTreeMap<_, _> =
            record.targets.iter().map(|machine| (machine.clone(), None)).chain(stored).collect();
        let tally = Tally::of(results.len(), results.values().flatten());
        Ok(JobDetails { job: JobInfo { tally, ..record.info.clone() }, results })
    }

    /// A machine that is away hears of it when it returns.
    pub async fn cancel(&self, id: &JobId) -> Result<JobInfo> {
        self.find(id)?;
        let cancel = |slot: &mut Option<JobRecord>| {
            slot.as_mut().filter(|record| !record.targets.is_empty()).map(|record| record.info.cancelled = true)
        };
        self.records.update(id, cancel).await?.ok_or_else(|| Error::Conflict(format!("job {id} has already ended")))?;
        let info = self.info(&*self.find(id)?);
        self.note_cancellations();
        Ok(info)
    }
}
