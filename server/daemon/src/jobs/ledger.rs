//! The record of jobs, and of what each came to on each machine.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};

use fleetd_shared::digest::Digest;
use fleetd_shared::job::JobId;
use fleetd_shared::limits;
use fleetd_shared::names::NodeId;
use fleetd_shared::sync::lock;
use fleetd_store::{Record, Shelf, Store, StoreError, Table};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::api::{JobDetails, JobInfo, Outcome, Tally};
use crate::error::{Error, Result};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct JobRecord {
    pub info: JobInfo,
    /// Emptied once each has a result.
    pub targets: Vec<NodeId>,
    /// The working copy, whose secrets a late result may hold.
    pub snapshot: Option<Digest>,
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
    cancel: watch::Sender<bool>,
    tally: Mutex<Tally>,
}

impl OpenJob {
    pub fn is_cancelled(&self) -> bool {
        *self.cancel.borrow()
    }

    pub async fn cancelled(&self) {
        let _ = self.cancel.subscribe().wait_for(|cancelled| *cancelled).await;
    }

    fn count(&self, outcome: &Outcome) -> Tally {
        let mut tally = lock(&self.tally);
        tally.awaited = tally.awaited.saturating_sub(1);
        *if outcome.succeeded() { &mut tally.succeeded } else { &mut tally.failed } += 1;
        *tally
    }
}

pub(crate) struct Ledger {
    records: Table<JobRecord>,
    results: Shelf<Outcome>,
    open: Mutex<HashMap<JobId, Arc<OpenJob>>>,
    counts: Mutex<Counts>,
}

/// Since the server started.
#[derive(Clone, Copy, Default)]
pub(crate) struct Counts {
    pub unfinished: usize,
    pub started: u64,
    pub succeeded: u64,
    pub failed: u64,
}

impl Ledger {
    pub async fn load(store: &Arc<dyn Store>) -> Result<Self, StoreError> {
        Ok(Self {
            records: Table::load(store, &watch::Sender::new(0)).await?,
            results: Shelf::new(store),
            open: Mutex::default(),
            counts: Mutex::default(),
        })
    }

    pub fn counts(&self) -> Counts {
        let unfinished = lock(&self.open).len();
        Counts { unfinished, ..*lock(&self.counts) }
    }

    pub(super) async fn begin(&self, record: JobRecord) -> Result<Arc<OpenJob>> {
        if lock(&self.open).len() >= limits::JOBS {
            return Err(Error::Conflict(format!(
                "{} jobs are unfinished; see `fleetd jobs list`, and cancel some",
                limits::JOBS
            )));
        }
        self.records.set(&record.info.id, record.clone()).await?;
        lock(&self.counts).started += 1;
        Ok(self.track(&record))
    }

    fn track(&self, JobRecord { info, .. }: &JobRecord) -> Arc<OpenJob> {
        let job = Arc::new(OpenJob {
            id: info.id.clone(),
            cancel: watch::Sender::new(info.cancelled),
            tally: Mutex::new(info.tally),
        });
        lock(&self.open).insert(info.id.clone(), job.clone());
        job
    }

    /// After a restart: the unfinished jobs, each with only the targets that have no result.
    pub(super) async fn reopen(&self) -> Result<Vec<(Arc<OpenJob>, JobRecord)>, StoreError> {
        let mut unfinished = Vec::new();
        for (id, record) in self.records.all().into_iter().filter(|(_, record)| !record.targets.is_empty()) {
            let (job, mut record) = (self.track(&record), JobRecord::clone(&record));
            let results: BTreeMap<_, _> = self.results.list(&id).await?.into_iter().collect();
            record.targets.retain(|target| !results.contains_key(target));
            if let Some(tally @ Tally { awaited: 0, .. }) =
                results.values().map(|outcome| job.count(outcome)).collect::<Vec<_>>().pop()
            {
                self.finish(&id, tally).await?;
            }
            unfinished.push((job, record));
        }
        Ok(unfinished)
    }

    /// Returns whether the outcome is on disk.
    pub(super) async fn settle(&self, job: &OpenJob, machine: &NodeId, outcome: &Outcome) -> bool {
        let stored = self.results.put(&job.id, machine, outcome).await;
        let tally = job.count(outcome);
        match outcome.succeeded() {
            true => lock(&self.counts).succeeded += 1,
            false => lock(&self.counts).failed += 1,
        }
        let finished = if tally.awaited == 0 { self.finish(&job.id, tally).await } else { Ok(()) };
        stored
            .and(finished)
            .inspect_err(|error| log::error!("cannot record job {} of {machine}: {error}", job.id))
            .is_ok()
    }

    async fn finish(&self, id: &JobId, tally: Tally) -> Result<(), StoreError> {
        let closed = self
            .records
            .update(id, |slot| {
                slot.iter_mut().for_each(|record| (record.info.tally, record.targets) = (tally, Vec::new()))
            })
            .await;
        lock(&self.open).remove(id);
        closed?;
        let finished = self.records.all().into_iter().rev().filter(|(_, record)| record.targets.is_empty());
        for (old, _) in finished.skip(limits::JOBS).filter(|(old, _)| old != id).collect::<Vec<_>>() {
            self.results.clear(&old).await?;
            self.records.remove(&old).await?;
        }
        Ok(())
    }

    fn info(&self, record: &JobRecord) -> JobInfo {
        let tally = lock(&self.open).get(&record.info.id).map_or(record.info.tally, |job| *lock(&job.tally));
        JobInfo { tally, ..record.info.clone() }
    }

    /// Oldest first.
    pub fn list(&self) -> Vec<JobInfo> {
        self.records.all().iter().map(|(_, record)| self.info(record)).collect()
    }

    fn find(&self, id: &JobId) -> Result<Arc<JobRecord>> {
        self.records.get(id).ok_or_else(|| Error::Invalid(format!("there is no job {id}; see `fleetd jobs list`")))
    }

    pub async fn details(&self, id: &JobId) -> Result<JobDetails> {
        let record = self.find(id)?;
        let job = self.info(&record);
        let stored = self
            .results
            .list(id)
            .await?
            .into_iter()
            .map(|(machine, outcome)| (machine, Some(Arc::unwrap_or_clone(outcome))));
        Ok(JobDetails {
            job,
            results: record.targets.iter().map(|machine| (machine.clone(), None)).chain(stored).collect(),
        })
    }

    /// A machine that is away hears of it when it returns.
    pub async fn cancel(&self, id: &JobId) -> Result<JobInfo> {
        self.find(id)?;
        let job =
            lock(&self.open).get(id).cloned().ok_or_else(|| Error::Conflict(format!("job {id} has already ended")))?;
        self.records.update(id, |slot| slot.iter_mut().for_each(|record| record.info.cancelled = true)).await?;
        job.cancel.send_replace(true);
        Ok(self.info(&*self.find(id)?))
    }
}
