//! What would happen to the guests of a node, for the plan and again in the node's turn.

use std::collections::BTreeMap;

use fleetd_provision::node::{ClusterState, NodeSurvey, plan_evacuation};
use fleetd_shared::diagnostic::Problem;
use fleetd_shared::names::NodeId;

use super::record::refuse_surprises;
use super::{Nodes, failure};
use crate::api::NodePlan;
use crate::error::{Error, Result};
use crate::registry::Identity;
use crate::vms::OwnMachine;

impl Nodes {
    /// An entry for each of these machines that is a node, or that must not be rebooted because it may be one.
    /// Each is planned for the cluster as it is now, since a node has its guests back before the next one's turn.
    pub async fn preview(
        &self,
        machines: &[NodeId],
        may_reboot: impl Fn(&NodeId) -> bool,
    ) -> BTreeMap<NodeId, Result<NodePlan, String>> {
        let mut plans = BTreeMap::new();
        for (id, identity) in self.registry.identify(machines).await {
            let plan = match identity {
                Identity::Node { site, name } => self.plan(site, name, may_reboot(&id)).await,
                Identity::Unclear(problem) if may_reboot(&id) => Err(Error::Conflict(problem)),
                Identity::Unclear(_) | Identity::Ordinary => continue,
            };
            plans.insert(id, plan.map_err(|error| error.to_string()));
        }
        plans
    }

    /// For a rollout that is about to begin. It fails for any refusal, and if a guest would go down that was not `shown`.
    pub async fn confirm(
        &self,
        machines: &[NodeId],
        may_reboot: impl Fn(&NodeId) -> bool,
        shown: Option<&BTreeMap<NodeId, NodePlan>>,
    ) -> Result<BTreeMap<NodeId, NodePlan>> {
        let mut plans = BTreeMap::new();
        for (id, plan) in self.preview(machines, may_reboot).await {
            let refuse = |cause: String| failure(format!("{id} cannot go down now: {cause}"));
            let plan = plan.map_err(refuse)?;
            if let Some(shown) = shown {
                let guests = shown.get(&id).map_or(&[][..], |shown| &shown.guests);
                refuse_surprises(guests, &plan.guests).map_err(|surprise| refuse(surprise.into()))?;
            }
            plans.insert(id, plan);
        }
        Ok(plans)
    }

    async fn plan(&self, site: String, node: String, may_reboot: bool) -> Result<NodePlan> {
        if let Some(open) = self.open() {
            let cause = format!("rollout {} is working on the node {}", open.turn.rollout, open.turn.plan.node);
            return Err(Error::conflict(cause, "try again once that has its guests back"));
        }
        let provider = self.provider(&site)?;
        let cluster = provider.cluster_state(&node).await.map_err(failure)?;
        if let Some(objection) = cluster.objection_to_losing(&node).or_else(|| cluster.unrest()) {
            return Err(Error::Conflict(objection));
        }
        let mut survey = provider.survey_node(&node, &cluster).await.map_err(failure)?;
        self.add_what_the_server_knows(&site, &mut survey);
        let guests = plan_evacuation(&survey, may_reboot).map_err(Error::Conflict)?;
        let carries_server = runs_on(&cluster, &node) || survey.guests.iter().any(|guest| guest.carries_server);
        let going_down = guests.iter().filter(|plan| plan.fate.takes_it_down());
        let interrupts = going_down.filter_map(|plan| self.machine_in(&site, &plan.guest)).collect();
        Ok(NodePlan { site, node, carries_server, may_reboot, guests, interrupts })
    }

    pub(super) fn add_what_the_server_knows(&self, site: &str, survey: &mut NodeSurvey) {
        let (own, revision) = (OwnMachine::read(), self.registry.revisions.for_fleet());
        for seen in survey.guests.iter_mut().filter(|guest| guest.is_running) {
            seen.carries_server = own.has_identity(seen.guest.uuid.as_ref(), &seen.macs);
            let Some(record) = self.record_of(site, &seen.guest) else { continue };
            seen.carries_server |= own.is(&record.vm, revision.as_deref());
            if record.unfinished().is_some() && record.under_way().is_none() {
                let unfinished = Problem::new("an earlier change to it is not finished");
                seen.hindrance = Some(unfinished.next(format!("run `fleetd apply {}` first", record.vm.id)));
            }
        }
    }
}

/// Whether this server runs on the node itself.
fn runs_on(cluster: &ClusterState, node: &str) -> bool {
    let address = cluster.members.get(node).and_then(|member| member.address);
    let host_name = nix::unistd::gethostname().unwrap_or_default();
    address.is_some_and(|address| OwnMachine::read().addresses.contains(&address))
        || host_name.to_string_lossy().split('.').next() == Some(node)
}
