//! The fleet's recent jobs, and what each came to on each machine. Each unfinished job has one server that sees to it.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use fleetd_shared::digest::Digest;
use fleetd_shared::job::JobId;
use fleetd_shared::limits;
use fleetd_shared::names::NodeId;
use fleetd_shared::sync::lock;
use fleetd_store::{Record, ServerId, Shelf, Store, Table, Touched};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::Job;
use crate::api::{Cause, JobDetails, JobInfo, Outcome, Tally};
use crate::error::{Error, Result};

/// Schedules that have left the files would otherwise keep their jobs for ever.
const ALL_SERIES_KEPT: usize = 10 * limits::JOBS;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct JobRecord {
    /// Only here are its target and its arguments whole.
    pub info: JobInfo,
    /// Emptied once each has a result.
    pub targets: Vec<NodeId>,
    /// The working copy, whose secrets a late result may hold.
    pub snapshot: Option<Digest>,
    pub owner: Option<ServerId>,
    /// The encrypted `JobSpec`, for another server to go on with. It is kept only until the end.
    pub sealed_spec: Option<String>,
    /// Whether its results are in the machines' histories. Those of format 1 have to be copied there.
    #[serde(default)]
    pub is_in_history: bool,
}

impl JobRecord {
    fn is_finished(&self) -> bool {
        self.targets.is_empty()
    }
}

impl Record for JobRecord {
    type Key = JobId;
    const TABLE: &'static str = "jobs";
}

impl Record for Outcome {
    type Key = NodeId;
    const TABLE: &'static str = "results";
}

/// Tells every server that a job is to end, be it the fleet's or one machine's own run.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Cancellation {}

impl Record for Cancellation {
    type Key = JobId;
    const TABLE: &'static str = "cancellations";
}

/// A job that still awaits a result. This server sees to it for as long as something holds this.
pub(super) struct OpenJob {
    pub info: JobInfo,
    tally: Mutex<Tally>,
    /// The machines that have been out of reach for so long that nobody waits for them.
    pub out_of_reach: AtomicUsize,
}

impl Tally {
    pub(super) fn of<'a>(targets: usize, results: impl IntoIterator<Item = &'a Outcome>) -> Self {
        let mut tally = Self { awaited: targets, ..Self::default() };
        results.into_iter().for_each(|outcome| tally.count(outcome));
        tally
    }

    fn count(&mut self, outcome: &Outcome) {
        self.awaited = self.awaited.saturating_sub(1);
        match outcome {
            Outcome::Skipped(_) => self.skipped += 1,
            _ if outcome.succeeded() => self.succeeded += 1,
            _ => self.failed += 1,
        }
    }
}

/// Of this server, since it started.
#[derive(Clone, Copy, Default)]
pub(crate) struct Counts {
    pub unfinished: usize,
    pub started: u64,
    pub succeeded: u64,
    pub failed: u64,
    pub skipped: u64,
}

pub(crate) struct JobRecords {
    records: Table<JobRecord>,
    results: Shelf<Outcome>,
    cancellations: Table<Cancellation>,
    new_cancellations: Arc<Touched<JobId>>,
    pub(super) cancelled: watch::Sender<HashSet<JobId>>,
    /// Those that this server sees to.
    own: Mutex<HashMap<JobId, Weak<OpenJob>>>,
    counts: Mutex<Counts>,
    is_shared: bool,
}

impl JobRecords {
    pub(super) async fn load(store: &Store) -> Result<Self> {
        let cancellations = Table::load(store).await?;
        let records = Self {
            records: Table::load(store).await?,
            results: Shelf::new(store),
            new_cancellations: cancellations.watch(),
            cancellations,
            cancelled: watch::Sender::default(),
            own: Mutex::default(),
            counts: Mutex::default(),
            is_shared: store.is_shared(),
        };
        records.note_cancellations();
        Ok(records)
    }

    /// Passes on cancellations that were given to other servers, and lets those see how far this one's jobs are.
    pub async fn share_progress(&self) {
        let mut tick = tokio::time::interval(Duration::from_secs(1));
        loop {
            tokio::select! {
                _ = self.new_cancellations.take() => self.note_cancellations(),
                _ = tick.tick(), if self.is_shared => {
                    for job in self.own_jobs() {
                        if let Err(error) = self.record_progress(&job).await {
                            error.log("record a job's progress");
                        }
                    }
                }
            }
        }
    }

    fn note_cancellations(&self) {
        let cancelled: HashSet<JobId> = self.cancellations.all().into_iter().map(|(id, _)| id).collect();
        self.cancelled.send_if_modified(|known| std::mem::replace(known, cancelled) != *known);
    }

    pub fn is_cancelled(&self, id: &JobId) -> bool {
        self.cancellations.get(id).is_some()
    }

    fn own_jobs(&self) -> Vec<Arc<OpenJob>> {
        let mut own = lock(&self.own);
        own.retain(|_, job| job.strong_count() > 0);
        own.values().filter_map(Weak::upgrade).collect()
    }

    pub(super) fn own(&self, id: &JobId) -> Option<Arc<OpenJob>> {
        lock(&self.own).get(id)?.upgrade()
    }

    pub fn counts(&self) -> Counts {
        let unfinished = self.own_jobs().len();
        Counts { unfinished, ..*lock(&self.counts) }
    }

    pub(super) fn all(&self) -> impl DoubleEndedIterator<Item = Arc<JobRecord>> + use<> {
        self.records.all().into_iter().map(|(_, record)| record)
    }

    pub(super) fn get(&self, id: &JobId) -> Option<Arc<JobRecord>> {
        self.records.get(id)
    }

    pub(super) fn latest_id(&self) -> Option<JobId> {
        self.records.all().pop().map(|(id, _)| id)
    }

    pub(super) fn unfinished(&self) -> impl Iterator<Item = Arc<JobRecord>> + use<> {
        self.all().filter(|record| !record.is_finished())
    }

    /// Whether a machine that can be reached has yet to finish it.
    pub fn is_at_work(&self, id: &JobId) -> bool {
        let out_of_reach = self.own(id).map_or(0, |job| job.out_of_reach.load(SeqCst));
        self.get(id).is_some_and(|record| self.info(&record).tally.awaited > out_of_reach)
    }

    pub(super) async fn begin(&self, record: JobRecord) -> Result<Arc<OpenJob>> {
        if self.unfinished().count() >= limits::JOBS {
            let cause = format!("{} jobs are unfinished", limits::JOBS);
            return Err(Error::conflict(cause, "see `fleetd jobs list`, and cancel some"));
        }
        let job = self.track(record.info.shortened(), record.info.tally);
        let add = |slot: &mut Option<JobRecord>| *slot.get_or_insert_with(|| record.clone()) == record;
        if !self.records.update(&record.info.id, add).await? {
            return Err(Error::conflict("another server has just given a job the same id", "run this again"));
        }
        lock(&self.counts).started += 1;
        Ok(job)
    }

    fn track(&self, info: JobInfo, tally: Tally) -> Arc<OpenJob> {
        let job = Arc::new(OpenJob { info, tally: Mutex::new(tally), out_of_reach: 0.into() });
        lock(&self.own).insert(job.info.id.clone(), Arc::downgrade(&job));
        job
    }

    /// Makes this server the job's owner, and gives the targets that have no result. `None` if the job has changed
    /// hands or ended since `record` was read.
    pub(super) async fn take_over(
        &self,
        record: &JobRecord,
        owner: ServerId,
    ) -> Result<Option<(Arc<OpenJob>, Vec<NodeId>)>> {
        let take = |slot: &mut Option<JobRecord>| {
            let stored = slot.as_mut().filter(|stored| stored.owner == record.owner && !stored.is_finished());
            stored.map(|stored| stored.owner = Some(owner))
        };
        if self.records.update(&record.info.id, take).await?.is_none() {
            return Ok(None);
        }
        let results = self.results_of(&record.info.id).await?;
        let job = self.track(record.info.shortened(), Tally::of(record.targets.len(), results.values()));
        self.record_progress(&job).await?;
        let awaited = record.targets.iter().filter(|target| !results.contains_key(*target)).cloned().collect();
        Ok(Some((job, awaited)))
    }

    pub(super) async fn results_of(&self, id: &JobId) -> Result<BTreeMap<NodeId, Outcome>> {
        Ok(self.results.list(id).await?.into_iter().collect())
    }

    pub async fn without_result(&self, job: &Job, machines: Vec<&NodeId>) -> Result<Vec<NodeId>> {
        let Some(id) = job.id() else { return Ok(Vec::new()) };
        let results = self.results_of(id).await?;
        Ok(machines.into_iter().filter(|machine| !results.contains_key(*machine)).cloned().collect())
    }

    pub async fn result(&self, id: &JobId, machine: &NodeId) -> Result<Option<Outcome>> {
        Ok(self.results.get(id, machine).await?)
    }

    /// The first result for a machine stays and replaces `outcome`, so two servers that both see to a job for a moment
    /// do no harm.
    pub(super) async fn add_result(&self, id: &JobId, machine: &NodeId, outcome: &mut Outcome) -> Result<()> {
        if !self.results.add(id, machine, outcome).await?
            && let Some(first) = self.result(id, machine).await?
        {
            *outcome = first;
        }
        Ok(())
    }

    /// For a result that is stored.
    pub(super) async fn count(&self, job: &OpenJob, outcome: &Outcome) {
        match outcome {
            Outcome::Skipped(_) => lock(&self.counts).skipped += 1,
            _ if outcome.succeeded() => lock(&self.counts).succeeded += 1,
            _ => lock(&self.counts).failed += 1,
        }
        lock(&job.tally).count(outcome);
        if lock(&job.tally).awaited == 0 {
            // If this fails, the job is soon taken over as an orphan.
            let _ = self.record_progress(job).await;
        }
    }

    async fn record_progress(&self, job: &OpenJob) -> Result<()> {
        let tally = *lock(&job.tally);
        let progress = |slot: &mut Option<JobRecord>| {
            let Some(record) = slot.as_mut().filter(|record| !record.is_finished()) else { return };
            record.info.tally = tally;
            if tally.awaited == 0 {
                record.info.duration_ms = Some(record.info.elapsed_ms(Timestamp::now()));
                record.targets = Vec::new();
                record.sealed_spec = None;
            }
        };
        self.records.update(&job.info.id, progress).await?;
        if tally.awaited == 0 && lock(&self.own).remove(&job.info.id).is_some() {
            self.trim(&job.info.id).await?;
        }
        Ok(())
    }

    /// `just_ended` stays, however long ago it began.
    async fn trim(&self, just_ended: &JobId) -> Result<()> {
        let mut newer_in_series: HashMap<String, usize> = HashMap::new();
        let finished: Vec<_> = self.all().rev().filter(|record| record.is_finished()).collect();
        for (newer, JobRecord { info, .. }) in finished.iter().map(Arc::as_ref).enumerate() {
            let kept = if info.cause == Cause::Schedule { limits::SCHEDULE_JOBS } else { limits::JOBS };
            let in_series = newer_in_series.entry(info.series()).or_default();
            *in_series += 1;
            if (*in_series > kept || newer >= ALL_SERIES_KEPT) && info.id != *just_ended {
                self.results.clear(&info.id, None).await?;
                self.records.remove(&info.id).await?;
            }
        }
        Ok(())
    }

    pub(super) async fn mark_as_in_history(&self, info: &JobInfo) -> Result<()> {
        let mark = |record: &mut JobRecord| {
            record.info.cause = info.cause;
            record.is_in_history = true;
        };
        Ok(self.records.update(&info.id, |slot| slot.iter_mut().for_each(mark)).await?)
    }

    pub(super) fn info(&self, record: &JobRecord) -> JobInfo {
        let tally = self.own(&record.info.id).map_or(record.info.tally, |job| *lock(&job.tally));
        JobInfo { tally, ..record.info.shortened() }
    }

    pub(super) async fn details(&self, record: &JobRecord) -> Result<JobDetails> {
        let mut results: BTreeMap<_, _> = record.targets.iter().map(|machine| (machine.clone(), None)).collect();
        let stored = self.results_of(&record.info.id).await?;
        results.extend(stored.into_iter().map(|(machine, outcome)| (machine, Some(outcome))));
        let tally = Tally::of(results.len(), results.values().flatten());
        Ok(JobDetails { job: JobInfo { tally, ..record.info.clone() }, results, unlisted_states: 0 })
    }

    /// A machine that is away hears of it when it returns.
    pub(super) async fn cancel(&self, id: &JobId) -> Result<()> {
        self.cancellations.set(id, Cancellation {}).await?;
        self.note_cancellations();
        self.records.update(id, |slot| slot.iter_mut().for_each(|record| record.info.cancelled = true)).await?;
        for (old, _) in self.cancellations.all().iter().rev().skip(2 * limits::JOBS).filter(|(old, _)| old != id) {
            self.cancellations.remove(old).await?;
        }
        Ok(())
    }
}
