//! The rollouts that a caller sees, and those that they may steer.

use fleetd_shared::names::NodeId;

use super::{Rollout, Rollouts};
use crate::api::{Caller, RolloutDetails, RolloutId, RolloutInfo, Scope};
use crate::error::{Error, Result};
use crate::viewers::HasContent;

impl Rollouts {
    /// A VM that the scope's own rollout has yet to make, or has destroyed, is in no scope.
    fn is_own(&self, scope: &Scope, rollout: &RolloutInfo, id: &NodeId) -> bool {
        self.registry.is_in_scope(Some(scope), id)
            || (rollout.scope.as_ref() == Some(scope) && self.registry.is_unused_name(id))
    }

    pub fn has_only_own(&self, scope: &Scope, rollout: &Rollout) -> bool {
        rollout.members.keys().all(|id| self.is_own(scope, &rollout.info, id))
    }

    /// The oldest first.
    pub async fn list_for(&self, caller: &Caller) -> Result<Vec<RolloutInfo>> {
        if caller.scope.is_none() {
            return Ok(self.list().seen_by(caller.role));
        }
        let mut seen = Vec::new();
        for rollout in self.list() {
            match self.details_for(rollout.id, caller).await {
                Ok(details) => seen.push(details.rollout),
                Err(Error::NotFound(_)) => {}
                Err(other) => return Err(other),
            }
        }
        Ok(seen)
    }

    pub async fn details_for(&self, id: RolloutId, caller: &Caller) -> Result<RolloutDetails> {
        let mut details = self.details(id).await?;
        if let Some(scope) = caller.scope() {
            let RolloutDetails { rollout, machines, .. } = &mut details;
            let count = machines.len();
            machines.retain(|member| self.is_own(scope, rollout, &member.id));
            if machines.is_empty() && rollout.scope.as_ref() != Some(scope) {
                return Err(Error::not_found(
                    format!("rollout {id} is outside your scope"),
                    "see `fleetd rollout list`",
                ));
            }
            if machines.len() < count {
                // Its reason may quote another machine's output.
                rollout.hide_content();
                rollout.spared.retain(|id| self.registry.is_in_scope(Some(scope), id));
            }
        }
        Ok(details.seen_by(caller.role))
    }

    pub(super) async fn require_only_own_machines(&self, id: RolloutId, caller: &Caller) -> Result<()> {
        let Some(scope) = caller.scope() else { return Ok(()) };
        let RolloutDetails { rollout, machines, .. } = self.details(id).await?;
        let is_own = machines.iter().all(|member| self.is_own(scope, &rollout, &member.id));
        // One for the whole fleet also sets the revision for newcomers.
        if is_own && self.find(id)?.fleet_except.is_none() {
            return Ok(());
        }
        caller.require_no_scope("steering a rollout of other machines")
    }
}
