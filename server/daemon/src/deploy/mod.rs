//! `plan`, `publish`, `apply` and `rollback`. Each checks the whole request before it changes anything, and what was
//! planned against another state of the fleet is refused.

mod apply;
pub(crate) mod overrides;
mod plan;
mod rollback;
mod verify;

use std::sync::Arc;

use fleetd_shared::digest::Digest;
use fleetd_shared::names::NodeId;

use crate::api::{Caller, Change};
use crate::audit::Audit;
use crate::error::{Error, Result};
use crate::jobs::Jobs;
use crate::links::Links;
use crate::machines::Machines;
use crate::playbooks::Playbooks;
use crate::registry::Registry;
use crate::revisions::Revision;
use crate::rollouts::Rollouts;
use crate::scopes::Scopes;
use crate::vms::Planned;

/// The subject of a request that has no target.
pub(crate) const EVERY_MACHINE: &str = "every machine";

/// Turns a fleet directory into a revision, a plan and a rollout.
pub(crate) struct Deployer {
    pub registry: Arc<Registry>,
    pub scopes: Arc<Scopes>,
    pub links: Arc<Links>,
    pub jobs: Arc<Jobs>,
    pub machines: Arc<Machines>,
    pub rollouts: Arc<Rollouts>,
    pub playbooks: Arc<Playbooks>,
    pub audit: Arc<Audit>,
}

/// A revision, and the machines that are to get it.
struct Selection {
    revision: Arc<Revision>,
    /// Sorted, and with those that `stay`.
    machines: Vec<NodeId>,
    /// Those that keep the revision that they have, as when this one does not declare them. Sorted.
    stay: Vec<NodeId>,
    is_whole_fleet: bool,
}

impl Selection {
    fn stays(&self, id: &NodeId) -> bool {
        self.stay.binary_search(id).is_ok()
    }

    fn moving(&self) -> impl Iterator<Item = &NodeId> {
        self.machines.iter().filter(|id| !self.stays(id))
    }

    fn described(&self, target: Option<&str>) -> String {
        let scope = self.revision.scope.as_ref().map(|scope| format!(" with {scope}")).unwrap_or_default();
        format!("{}{scope}", target.unwrap_or(EVERY_MACHINE))
    }

    /// `None` for the whole fleet.
    fn chosen(&self) -> Option<&[NodeId]> {
        (!self.is_whole_fleet).then_some(&self.machines)
    }
}

impl Deployer {
    /// Refuses what `plan` would refuse of the files. It runs nothing on any machine, and asks no site.
    pub async fn refuse_mistakes(&self, change: &Change, caller: &Caller) -> Result<()> {
        self.verify(change, caller).await.map(drop)
    }

    async fn plan_guests(&self, selection: &Selection, change: &Change) -> Result<Planned> {
        let node_agents = self.machines.nodes_with_agents(&selection.revision).await;
        self.registry.vms.plan(&selection.revision, &selection.machines, change, node_agents).await
    }

    /// A change stops the earlier rollouts of its machines, and a scope must not stop one that has others too.
    fn refuse_overtaking_others(&self, selection: &Selection) -> Result<()> {
        let Some(scope) = &selection.revision.scope else { return Ok(()) };
        let overtaken = self.rollouts.overtaken_by(selection.chosen(), Some(scope));
        match overtaken.iter().find(|rollout| !self.rollouts.has_only_own(scope, rollout)) {
            Some(rollout) => Err(Error::conflict(
                format!("this would stop rollout {}, which has machines outside the scope too", rollout.info.id),
                "wait for its end, or have someone without a scope abort it",
            )),
            None => Ok(()),
        }
    }

    /// What a plan of this snapshot rests on. A rollback has no snapshot.
    fn parent_of(&self, snapshot: Option<Digest>) -> u64 {
        self.registry.revisions.loaded().placement.latest.parent_of(snapshot)
    }

    fn refuse_if_stale(&self, snapshot: Option<Digest>, parent: u64) -> Result<()> {
        if self.parent_of(snapshot) == parent {
            return Ok(());
        }
        let placement = self.registry.revisions.loaded().placement.clone();
        let cause = format!("this plan is stale: since it was made, {}", placement.latest.description);
        Err(Error::conflict(cause, "nothing was changed; get that change into your files, and make a new plan"))
    }
}

/// The machines that a request is about, for people to read.
fn subject_of(Change { target, site, .. }: &Change, selection: &Selection) -> String {
    let site = site.as_ref().map(|site| format!(" on {site}")).unwrap_or_default();
    format!("{}{site}", selection.described(target.as_deref()))
}
