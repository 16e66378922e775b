//! Machines that are a hypervisor's nodes. Before one is patched or rebooted its guests leave it, and afterwards they
//! come back. What is about to happen to a guest is stored first, so each function can be called again after a crash.
//!
//! The inner error of `move_guests`, `stop_guests` and `return_guests` is a failure of the node's turn. The outer one
//! is the store's.

mod guests;
mod leaving;
mod order;
mod preview;
mod record;
mod returning;

use std::sync::Arc;
use std::time::Duration;

use fleetd_provision::providers::{Finding, NodeProvider, ProviderError, Verdict};
use fleetd_shared::names::NodeId;
use fleetd_store::{Store, Table};
use tokio::time::sleep;

use self::record::Evacuation;
pub(crate) use self::record::NodeTurn;
use crate::api::RolloutId;
use crate::error::{Error, Result};
use crate::links::Links;
use crate::machines::Machines;
use crate::registry::Registry;
use crate::revisions::Revision;

/// There is only one record, as only one node has its turn at a time.
const KEY: &str = "current";
/// Failures in a row that may pass. With the pauses doubling, they span about a minute.
const RETRIES: u32 = 8;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// Between two looks at something that is waited for.
const LOOK_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct Nodes {
    evacuations: Table<Evacuation>,
    registry: Arc<Registry>,
    links: Arc<Links>,
    machines: Arc<Machines>,
}

impl Nodes {
    pub async fn load(
        store: &Store,
        registry: Arc<Registry>,
        links: Arc<Links>,
        machines: Arc<Machines>,
    ) -> Result<Self> {
        Ok(Self { evacuations: Table::load(store).await?, registry, links, machines })
    }

    /// The node whose guests are being seen to in this rollout, and what is being done or waited for.
    pub fn doing(&self, rollout: RolloutId) -> Option<(NodeId, String)> {
        let open = self.open().filter(|open| open.turn.rollout == rollout)?;
        Some((open.turn.machine.clone(), open.doing.clone()?))
    }

    /// The guests that are down for a node's turn in this rollout, as far as they are machines of the fleet.
    pub fn interrupted_machines(&self, rollout: RolloutId) -> Vec<NodeId> {
        let open = self.open().filter(|open| open.turn.rollout == rollout);
        open.iter().flat_map(|open| open.interrupted()).map(|watched| watched.id.clone()).collect()
    }

    /// For `fleetd doctor`. Nothing else needs these privileges, so their lack is only a warning.
    pub async fn examine(&self, revision: &Revision, site: &str) -> Vec<Finding> {
        let provider = self.registry.vms.sites.provider(revision, site).ok().and_then(|it| it.nodes());
        let mut findings = match provider {
            Some(provider) if self.registry.knows_a_node_of(revision, site).await => provider.examine_nodes().await,
            _ => Vec::new(),
        };
        findings.iter_mut().filter(|it| it.verdict == Verdict::Failed).for_each(|it| it.verdict = Verdict::Warning);
        findings
    }

    fn open(&self) -> Option<Arc<Evacuation>> {
        self.evacuations.get(KEY).filter(|evacuation| evacuation.outcome.is_none())
    }

    async fn edit(&self, mut change: impl FnMut(&mut Evacuation)) -> Result<()> {
        Ok(self.evacuations.update(&KEY.into(), |slot| slot.iter_mut().for_each(&mut change)).await?)
    }

    async fn say(&self, doing: String) -> Result<()> {
        self.edit(|evacuation| evacuation.doing = Some(doing.clone())).await
    }

    fn provider(&self, site: &str) -> Result<Arc<dyn NodeProvider>> {
        let (_, provider) = self.registry.vms.sites.current(site).map_err(failure)?;
        provider.nodes().ok_or_else(|| failure(format!("the site {site} has no nodes")))
    }
}

/// Within this module, a conflict is whatever fails a node's turn.
fn failure(cause: impl ToString) -> Error {
    Error::Conflict(cause.to_string().into())
}

/// Tells a failure of the turn from one of the store.
fn outcome_of<T>(result: Result<T>) -> Result<Result<T, String>> {
    match result {
        Ok(value) => Ok(Ok(value)),
        Err(Error::Conflict(problem)) => Ok(Err(problem.into())),
        Err(other) => Err(other),
    }
}

/// Asks a provider again after a failure that may pass.
async fn with_retries<T, F: Future<Output = Result<T, ProviderError>>>(ask: impl Fn() -> F) -> Result<T> {
    let mut failures = 0;
    loop {
        match ask().await {
            Err(ProviderError::Transient(reason)) if failures < RETRIES => log::info!("trying again after: {reason}"),
            answer => return answer.map_err(failure),
        }
        sleep(FIRST_PAUSE * 2u32.pow(failures)).await;
        failures += 1;
    }
}
