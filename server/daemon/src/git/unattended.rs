//! Rolls out a commit that nobody has approved, unless `holds` finds a reason not to.

use std::collections::BTreeSet;
use std::sync::Arc;

use fleetd_shared::digest::Digest;
use fleetd_shared::limits;
use fleetd_shared::names::NodeId;

use super::checkout::Workspace;
use super::record::Verdict;
use super::{Follower, holds, pusher_of};
use crate::api::{ApplyRequest, Commit, CommitState, MemberState, Outcome, Plan, RevisionInfo, RolloutInfo};
use crate::config::git::GitSettings;
use crate::error::Result;
use crate::revisions::Placement;

impl Follower {
    pub(super) async fn roll_out(self: &Arc<Self>, settings: &GitSettings, commit: &Commit) -> Result<Verdict> {
        let (queued, waiting) = (CommitState::Queued, CommitState::Waiting);
        if let Some(reason) = holds::unfinished(&self.changes_of_revision()) {
            return Ok(Verdict::because(queued, reason));
        }
        let revisions = &self.deployer.registry.revisions;
        // With the lock, nobody's change is half stored.
        let held = revisions.lock(limits::PREVIEW_TIME).await?;
        let (placement, changes) = (revisions.loaded().placement.clone(), self.changes_of_revision());
        drop(held);
        if let Some(reason) = holds::unfinished(&changes) {
            return Ok(Verdict::because(queued, reason));
        }
        if let Some(reason) = holds::aborted(&changes) {
            return Ok(Verdict::because(waiting, reason));
        }
        let (change, pusher) = (self.change_of(&commit.id)?, pusher_of(commit));
        if let Some(undone) = self.first_undone(settings, commit, change.snapshot, &placement).await? {
            let reason = format!("it would replace revision {undone}, which was given to machines by hand");
            return Ok(Verdict::because(waiting, reason));
        }

        let plan = self.deployer.plan(change.clone(), &pusher).await?;
        if plan.parent != placement.latest.parent_of(Some(change.snapshot)) {
            return Ok(Verdict::because(queued, "the fleet has just been changed"));
        }
        refuse_if_it_compiles_nowhere(&plan)?;
        if let Some(reason) = holds::in_plan(&plan) {
            return Ok(Verdict::because(waiting, reason));
        }
        let revision = revisions.open(change.snapshot).await?;
        let is_ordered = revision.fleet.machines.values().any(|machine| !machine.after.is_empty());
        let sequence = match holds::failed_first(plan.sequence.clone(), &self.failed_machines(), is_ordered) {
            Ok(sequence) => sequence,
            Err(reason) => return Ok(Verdict::because(waiting, reason)),
        };

        // In a task of its own, so that a change of leader does not stop it between two writes.
        let (follower, request) =
            (self.clone(), ApplyRequest { sequence: Some(sequence), ..ApplyRequest::of(change, &plan) });
        let published = tokio::spawn(async move { follower.approve(request, &pusher).await }).await??;
        for (site, reason) in &published.blocked {
            log::error!("the commit {} leaves the site {site} alone: {reason}", commit.short_id());
        }
        Ok(Verdict::of(CommitState::Applied))
    }

    /// Without those of a scope, which must not hold up the rest of the fleet.
    fn changes_of_revision(&self) -> Vec<RolloutInfo> {
        let rollouts = self.deployer.rollouts.list().into_iter();
        rollouts.filter(|rollout| rollout.revision.is_some() && rollout.scope.is_none()).collect()
    }

    /// Those that have stopped a rollout which this one would overtake.
    fn failed_machines(&self) -> BTreeSet<NodeId> {
        let stopped = self.deployer.rollouts.overtaken_by(None, None);
        let members =
            stopped.iter().filter(|rollout| rollout.info.scope.is_none()).flat_map(|rollout| &rollout.members);
        let failed = members.filter(|(_, member)| member.state == MemberState::Failed && !member.is_excused);
        failed.map(|(id, _)| id.clone()).collect()
    }

    /// A revision that someone gave to machines by hand, and whose work the commit lacks.
    async fn first_undone(
        &self,
        settings: &GitSettings,
        commit: &Commit,
        snapshot: Digest,
        placement: &Placement,
    ) -> Result<Option<u64>> {
        let by_hand = self.revisions_by_hand(placement, self.record().applied.as_ref());
        for info in by_hand.into_iter().filter(|info| info.scope.is_none()) {
            if info.snapshot != snapshot && !self.has_been_pushed(settings, &info, commit).await? {
                return Ok(Some(info.number));
            }
        }
        Ok(None)
    }

    /// Whether the revision is of a commit that has come into the branch since the applied one. A revision that is not
    /// the newest is one that machines were rolled back to or left on, so its commit says nothing.
    async fn has_been_pushed(&self, settings: &GitSettings, info: &RevisionInfo, latest: &Commit) -> Result<bool> {
        let is_newest = self.deployer.registry.revisions.newest().is_some_and(|newest| newest.number == info.number);
        let Some(commit) = info.commit.as_ref().filter(|_| is_newest && !info.modified) else { return Ok(false) };
        let repository = Workspace::open(&self.folder, settings)?.followed_repository().await?;
        if let Some(applied) = &self.record().applied
            && repository.leads_to(commit, &applied.commit).await?
        {
            return Ok(false);
        }
        repository.leads_to(commit, &latest.id).await
    }
}

/// Some mistakes show only once a template has a machine's answers. One machine alone could have caused its own.
fn refuse_if_it_compiles_nowhere(plan: &Plan) -> Result<()> {
    if plan.states.values().any(|outcome| matches!(outcome, Outcome::States(_))) {
        return Ok(());
    }
    let mistakes =
        plan.states.values().find_map(|it| if let Outcome::Mistakes(found) = it { Some(found) } else { None });
    mistakes.map_or(Ok(()), |mistakes| Err(mistakes.clone().into()))
}
