//! All that the first page is made from. It is shared by all who have the same scope, so that a search or another page of the list
//! costs only the filtering.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::api::{
    BackupInfo, Caller, HistoryEntry, JobInfo, JobQuery, MachineStatus, Member, Role, RolloutInfo, ScheduleInfo, Scope,
};
use crate::error::Result;
use crate::http::server::Server;

/// Time alone changes a machine's stage, too.
const LIFE: Duration = Duration::from_secs(10);

/// As an operator sees it. What is shown of it goes through `PageContext::visible` first.
pub(super) struct FleetStatus {
    pub machines: Vec<MachineStatus>,
    members: Arc<Vec<Arc<Member>>>,
    pub rollouts: Vec<RolloutInfo>,
    pub jobs: Vec<JobInfo>,
    pub schedules: Vec<ScheduleInfo>,
    pub backups: Option<BackupInfo>,
    /// The newest first.
    pub history: Vec<HistoryEntry>,
}

#[derive(Default)]
pub(super) struct StatusCache(tokio::sync::Mutex<HashMap<Option<Scope>, Cached>>);

struct Cached {
    status: Arc<FleetStatus>,
    version: u64,
    made: Instant,
    cost: Duration,
}

impl Cached {
    /// However busy the fleet is, making it again takes a fifth of a core at most.
    fn is_fresh(&self, version: u64) -> bool {
        let life = if self.version == version { LIFE } else { self.cost * 4 };
        self.made.elapsed() < life
    }
}

impl FleetStatus {
    pub async fn current(server: &Server, scope: Option<&Scope>) -> Result<Arc<Self>> {
        let mut cache = server.console.status.0.lock().await;
        let version = *server.store.changes.borrow();
        cache.retain(|_, cached| cached.is_fresh(version));
        if let Some(cached) = cache.get(&scope.cloned()) {
            return Ok(cached.status.clone());
        }
        let started = Instant::now();
        let status = Arc::new(Self::read(server, scope).await?);
        cache.insert(
            scope.cloned(),
            Cached { status: status.clone(), version, made: Instant::now(), cost: started.elapsed() },
        );
        Ok(status)
    }

    async fn read(server: &Server, scope: Option<&Scope>) -> Result<Self> {
        let reader = Caller { scope: scope.cloned(), ..Caller::new(String::new(), Role::Operator, String::new()) };
        let machines = tokio::task::block_in_place(|| server.overview.status(None, &reader))?.machines;
        let rollouts = server.rollouts.list_for(&reader).await?;
        let mut history = server.overview.history(scope);
        let has_reached_it = |entry: &HistoryEntry| {
            entry.machines + entry.applied > 0 || rollouts.iter().any(|it| it.revision == Some(entry.revision.number))
        };
        history.retain(|entry| scope.is_none() || has_reached_it(entry));
        Ok(Self {
            machines,
            members: server.catalog.view().await.members,
            rollouts,
            jobs: server.jobs.list_for(&JobQuery::default(), &reader).await?,
            schedules: if scope.is_none() { server.schedules.list() } else { Vec::new() },
            backups: server.backups.last_scheduled().filter(|_| scope.is_none()),
            history,
        })
    }

    pub fn member(&self, machine: &MachineStatus) -> Option<&Member> {
        self.members.binary_search_by_key(&&machine.id, |member| &member.id).ok().map(|index| &*self.members[index])
    }
}
