//! What a job is to do, and how it is put on record.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use fleetd_shared::digest::Digest;
use fleetd_shared::job::JobId;
use fleetd_shared::limits;
use fleetd_shared::names::NodeId;
use fleetd_shared::secret::Secret;
use fleetd_shared::text::abridge;
use fleetd_shared::units::show_duration;
use fleetd_store::ServerId;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::records::{JobRecord, OpenJob};
use super::{Jobs, Work};
use crate::api::{JobInfo, Scope, Tally};
use crate::error::{Error, Result};
use crate::revisions::Revision;
use crate::secrets::seal;

/// Of a target or of arguments, in lists and in each machine's history.
const SHORT_TEXT: usize = 500;

/// What is to be done, in a form that can be stored, and handed to another server.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct JobSpec {
    pub work: Work,
    /// A working copy to use in place of each machine's own revision.
    pub snapshot: Option<Digest>,
    /// For each machine, from when its turn comes.
    pub timeout: Duration,
    /// For an upgrade, the programs of the server that was asked, by architecture.
    pub agents: BTreeMap<String, Digest>,
    /// The server on which someone follows the job live.
    pub watched_on: Option<ServerId>,
    /// That of whoever asked for it.
    #[serde(default)]
    pub scope: Option<Scope>,
}

impl JobSpec {
    pub fn new(mut work: Work, snapshot: Option<Digest>, timeout: Option<Duration>) -> Result<Self> {
        if timeout.is_some_and(|time| time > limits::RUN_TIME) {
            let limit = show_duration(limits::RUN_TIME);
            return Err(Error::invalid(format!("the time-out is over the limit of {limit}"), "choose a shorter one"));
        }
        if let Some(time) = timeout {
            work.allow(time);
        }
        let longest = if matches!(work, Work::Ping) { limits::HANDSHAKE_TIME } else { limits::RUN_TIME };
        let timeout = timeout.unwrap_or(longest).min(longest);
        Ok(Self { work, snapshot, timeout, agents: BTreeMap::new(), watched_on: None, scope: None })
    }
}

/// A job that is ready to be taken to machines.
pub(crate) struct Job {
    pub spec: JobSpec,
    pub working_copy: Option<Arc<Revision>>,
    /// `None` for a question or a plan's dry run, which is not put on record.
    pub(super) open: Option<Arc<OpenJob>>,
}

impl Job {
    pub fn id(&self) -> Option<&JobId> {
        self.open.as_ref().map(|open| &open.info.id)
    }

    /// What someone with a scope makes up reads only that scope's part of the mine. A plain highstate is not theirs,
    /// and must give what it gives at boot.
    pub(super) fn files_in_place_of(&self, own: &Revision) -> Option<Arc<Revision>> {
        let is_highstate = matches!(&self.spec.work, Work::Run(run) if run.is_full());
        let scope = self.spec.scope.as_ref().filter(|_| !is_highstate);
        self.working_copy.clone().or_else(|| scope.map(|scope| own.read_by(scope)))
    }
}

impl Jobs {
    pub async fn prepare(&self, mut spec: JobSpec) -> Result<Job> {
        if matches!(spec.work, Work::UpgradeAgent { .. }) && spec.agents.is_empty() {
            spec.agents = self.agent_binaries.checksums().await;
        }
        Ok(Job { working_copy: self.open_working_copy(spec.snapshot).await?, spec, open: None })
    }

    pub(super) async fn open_working_copy(&self, snapshot: Option<Digest>) -> Result<Option<Arc<Revision>>> {
        match snapshot {
            Some(snapshot) => self.registry.revisions.open(snapshot).await.map(Some),
            None => Ok(None),
        }
    }

    pub fn next_id(&self) -> JobId {
        self.records.latest_id().iter().for_each(|latest| self.ids.observe(latest));
        self.ids.for_fleet(Timestamp::now())
    }

    /// From here on, the job runs at most once on each target, and each gets a result.
    pub async fn put_on_record(&self, job: &mut Job, mut info: JobInfo, targets: Vec<NodeId>) -> Result<()> {
        info.tally = Tally { awaited: targets.len(), ..Tally::default() };
        let may_be_continued = self.store.is_shared() || info.rollout.is_some();
        let record = JobRecord {
            info,
            targets,
            snapshot: job.spec.snapshot,
            owner: Some(self.cluster.id),
            sealed_spec: may_be_continued.then(|| self.seal_spec(&job.spec)).transpose()?,
            is_in_history: true,
        };
        job.open = Some(self.records.begin(record).await?);
        Ok(())
    }

    /// A command's arguments may hold secrets.
    fn seal_spec(&self, spec: &JobSpec) -> Result<String> {
        let json = serde_json::to_string(spec).map_err(std::io::Error::from)?;
        let sealed = seal(&Secret::new(json), &[self.keyring.keys().secrets.recipient()]);
        sealed.map_err(|error| Error::Internal(format!("cannot encrypt the job: {error:#}").into()))
    }

    pub(super) fn unseal_spec(&self, record: &JobRecord) -> Option<JobSpec> {
        let json = self.keyring.keys().secrets.open(record.sealed_spec.as_ref()?).ok()?;
        serde_json::from_str(json.expose()).ok()
    }
}

impl JobInfo {
    /// A job that starts now, and awaits one machine.
    pub(crate) fn begin(id: JobId, function: &str, target: &str, author: &str) -> Self {
        Self {
            id,
            cause: Default::default(),
            function: function.into(),
            arguments: String::new(),
            target: target.into(),
            author: author.into(),
            revision: None,
            rollout: None,
            started: Timestamp::now(),
            duration_ms: None,
            cancelled: false,
            tally: Tally { awaited: 1, ..Tally::default() },
        }
    }

    pub(super) fn shortened(&self) -> Self {
        let [target, arguments] = [&self.target, &self.arguments].map(|text| abridge(text, SHORT_TEXT).into_owned());
        Self { target, arguments, ..self.clone() }
    }

    /// Zero if the clock has been set back since its start.
    pub(super) fn elapsed_ms(&self, now: Timestamp) -> u64 {
        now.duration_since(self.started).as_millis().try_into().unwrap_or(0)
    }

    /// Jobs are kept by series, so that those of a busy one push out no other's. Each schedule is a series of its own.
    pub(super) fn series(&self) -> String {
        match self.cause {
            crate::api::Cause::Schedule => format!("schedule-{:.16}", Digest::of(&self.author).to_string()),
            cause => fleetd_shared::text::json_name(cause),
        }
    }
}
