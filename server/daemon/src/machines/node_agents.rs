//! Lends a provider the agents that run on its site's nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use async_trait::async_trait;
use fleetd_provision::providers::{Ended, NodeAgents, ProviderError};
use fleetd_shared::limits;
use fleetd_shared::names::NodeId;
use fleetd_shared::state::Call;
use tokio::sync::OnceCell;

use super::Machines;
use crate::api::Outcome;
use crate::jobs::{JobSpec, Jobs, Work, failures};
use crate::links::Links;
use crate::registry::Registry;
use crate::revisions::Revision;

struct AgentsOfSite {
    site: String,
    revision: Arc<Revision>,
    /// By the nodes' names. Finding them asks the sites, which most steps have no need of.
    machines: OnceCell<BTreeMap<String, NodeId>>,
    registry: Arc<Registry>,
    links: Arc<Links>,
    jobs: Arc<Jobs>,
}

impl Machines {
    pub fn node_agents(&self, revision: &Arc<Revision>, site: &str) -> Arc<dyn NodeAgents> {
        Arc::new(AgentsOfSite {
            site: site.into(),
            revision: revision.clone(),
            machines: OnceCell::new(),
            registry: self.registry.clone(),
            links: self.links.clone(),
            jobs: self.jobs.clone(),
        })
    }

    /// For each site that has containers, the nodes whose agents are connected.
    pub async fn nodes_with_agents(&self, revision: &Revision) -> BTreeMap<String, BTreeSet<String>> {
        let specs = revision.fleet.machines.values().filter_map(|machine| Some(&machine.vm.as_ref()?.spec));
        let sites: BTreeSet<&String> = specs.filter(|spec| spec.container.is_some()).map(|spec| &spec.site).collect();
        let mut nodes = BTreeMap::new();
        for site in sites {
            let mut machines = self.registry.machines_on_nodes(revision, site).await;
            machines.retain(|_, id| is_in_reach(&self.links, id));
            nodes.insert(site.clone(), machines.into_keys().collect());
        }
        nodes
    }
}

/// Just after the server's start, every agent is still on its way.
fn is_in_reach(links: &Links, id: &NodeId) -> bool {
    links.reach(id).is_some() || links.is_expected_back(id)
}

impl AgentsOfSite {
    async fn machine_on(&self, node: &str) -> Option<&NodeId> {
        self.machines.get_or_init(|| self.registry.machines_on_nodes(&self.revision, &self.site)).await.get(node)
    }
}

#[async_trait]
impl NodeAgents for AgentsOfSite {
    async fn has_one_on(&self, node: &str) -> bool {
        self.machine_on(node).await.is_some_and(|id| is_in_reach(&self.links, id))
    }

    async fn run(&self, node: &str, script: &str, input: &str) -> Result<Ended, ProviderError> {
        let unanswered =
            |reason: &str| ProviderError::Transient(format!("the agent on {node} did not answer: {reason}"));
        let Some(id) = self.machine_on(node).await.filter(|id| self.links.reach(id).is_some()) else {
            return Err(unanswered("it is not connected"));
        };
        let mut call = Call::new("cmd.run_all");
        call.kwargs.extend([
            ("cmd".into(), script.into()),
            ("stdin".into(), input.into()),
            ("timeout".into(), limits::FIRST_START_TIME.as_secs().into()),
        ]);
        let prepare = async { self.jobs.prepare(JobSpec::new(Work::Host(call), None, None)?).await };
        let job = prepare.await.map_err(|error| ProviderError::Failed(error.to_string()))?;
        match self.jobs.clone().run_on(Arc::new(job), id.clone(), false).await {
            Outcome::Value { value, .. } => {
                let [output, errors] = ["stdout", "stderr"].map(|stream| value[stream].as_str().unwrap_or_default());
                Ok(Ended { code: value["retcode"].as_i64().unwrap_or(-1), output: format!("{output}\n{errors}") })
            }
            Outcome::NoAnswer(reason) => Err(unanswered(&reason)),
            failed => Err(ProviderError::Failed(format!("on {node}: {}", failures(&failed).join("; ")))),
        }
    }
}
