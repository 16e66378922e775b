//! Jobs: every run and command, with its result. Each machine gets its part on a stream of its own, at most once.

mod agents;
mod arguments;
mod attempt;
mod delivery;
mod dispatch;
mod exchange;
mod history;
mod ids;
mod job;
mod listing;
mod live;
mod mine;
mod orphans;
mod peers;
mod records;
mod render;
mod run;
mod runs;
mod scope;
mod work;

use std::sync::Arc;

use fleetd_shared::limits;
use fleetd_shared::names::NodeId;
use fleetd_store::{Cluster, Record, Store, Table};
use tokio::sync::Semaphore;

pub use self::arguments::parse_call;
pub(crate) use self::arguments::shown_arguments;
use self::history::History;
use self::ids::JobIds;
pub(crate) use self::job::{Job, JobSpec};
use self::live::Watchers;
use self::mine::MineEntries;
pub(crate) use self::mine::SWITCHED_OFF;
use self::peers::Peers;
use self::records::JobRecords;
use self::runs::Runs;
#[cfg(test)]
pub(crate) use self::runs::{Ending, OpenRun};
pub(crate) use self::runs::{LastRun, RunState, failures};
pub use self::work::{DataSource, Part, Query, Run, Work};
use crate::agent_binaries::AgentBinaries;
use crate::api::LastPatch;
use crate::error::Result;
use crate::keyring::Keyring;
use crate::links::Links;
use crate::registry::Registry;

impl Record for LastPatch {
    type Key = NodeId;
    const TABLE: &'static str = "patches";
}

pub(crate) struct Jobs {
    pub records: JobRecords,
    pub runs: Runs,
    pub patches: Table<LastPatch>,
    history: History,
    mine: Table<MineEntries>,
    ids: JobIds,
    watchers: Watchers,
    peers: Peers,
    /// Limits the compiles at once, for runs and for plans.
    pub compiling: Semaphore,
    running: Semaphore,
    links: Arc<Links>,
    registry: Arc<Registry>,
    keyring: Arc<Keyring>,
    agent_binaries: AgentBinaries,
    cluster: Arc<Cluster>,
    store: Store,
}

impl Jobs {
    pub async fn load(
        store: &Store,
        cluster: Arc<Cluster>,
        keyring: Arc<Keyring>,
        registry: Arc<Registry>,
        links: Arc<Links>,
        agent_binaries: AgentBinaries,
    ) -> Result<Self> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let jobs = Self {
            records: JobRecords::load(store).await?,
            runs: Runs::load(store).await?,
            patches: Table::load(store).await?,
            history: History::new(store),
            mine: Table::load(store).await?,
            ids: JobIds::default(),
            watchers: Watchers::default(),
            peers: Peers::new(cluster.clone()),
            compiling: Semaphore::new(cores * 2),
            running: Semaphore::new(limits::RUNS_AT_ONCE),
            links,
            registry,
            keyring,
            agent_binaries,
            cluster,
            store: store.clone(),
        };
        for (_, state) in jobs.runs.all() {
            state.latest_job().into_iter().for_each(|job| jobs.ids.observe(job));
        }
        Ok(jobs)
    }

    /// What the server knows of a machine's present state does not outlast the key that told it.
    pub async fn forget_state(&self, id: &NodeId) -> Result<()> {
        self.runs.remove(id).await?;
        self.patches.remove(id).await?;
        Ok(self.mine.remove(id).await?)
    }

    pub async fn forget_history(&self, id: &NodeId) -> Result<()> {
        self.history.clear(id).await
    }

    /// For a rename. It is safe to repeat.
    pub async fn copy(&self, from: &NodeId, to: &NodeId) -> Result<()> {
        self.runs.copy(from, to).await?;
        self.patches.copy(from, to).await?;
        self.history.copy(from, to).await
    }
}
