//! Reads from the other modules what `conditions` decides by.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use fleetd_shared::check::Health;
use fleetd_shared::names::NodeId;

use super::BackupReports;
use super::conditions::{MachineView, Observed, PendingKey};
use super::summary::EndedRollout;
use crate::api::{KeyState, Liveness, Member, MemberState, RolloutId, Stage};
use crate::catalog::Catalog;
use crate::error::{Error, Result};
use crate::git::Follower;
use crate::jobs::Jobs;
use crate::links::Links;
use crate::machines::Machines;
use crate::registry::Registry;
use crate::revisions::Revision;
use crate::rollouts::Rollouts;
use crate::tokens::Tokens;

pub(crate) struct Observer {
    pub registry: Arc<Registry>,
    pub links: Arc<Links>,
    pub jobs: Arc<Jobs>,
    pub catalog: Arc<Catalog>,
    pub machines: Arc<Machines>,
    pub rollouts: Arc<Rollouts>,
    pub follower: Arc<Follower>,
    pub tokens: Arc<Tokens>,
    pub backups: BackupReports,
}

/// Kept from one look to the next, because the machines of an old rollout have to be read from the store.
#[derive(Default)]
pub(super) struct EndedRollouts(BTreeMap<RolloutId, Arc<EndedRollout>>);

impl Observer {
    pub(super) async fn observe(&self, published: &Revision, ended: &mut EndedRollouts) -> Result<Observed> {
        let members = self.catalog.view().await.members;
        let in_turn = self.in_turn();
        let machines = members.iter().filter_map(|member| self.machine(member, &in_turn)).collect();
        // After the machines, so that a turn which ends meanwhile is seen in one of the two.
        self.refresh(ended).await?;
        Ok(Observed {
            rollouts: ended.0.values().cloned().collect(),
            machines,
            keys: self.pending_keys(published),
            tokens: self.tokens.list(),
            backups: self.backups.all(),
            git: self.follower.status(),
        })
    }

    /// The machines that a rollout is working on, or whose failure it has yet to report.
    fn in_turn(&self) -> BTreeSet<NodeId> {
        let mut ids = BTreeSet::new();
        for rollout in self.rollouts.open().iter().filter(|rollout| rollout.info.ended.is_none()) {
            for (id, member) in &rollout.members {
                if member.state.is_in_progress() || (member.state == MemberState::Failed && !member.is_excused) {
                    ids.insert(id.clone());
                }
            }
        }
        ids
    }

    /// `None` for one that has no agent, or that is well, as nearly all are.
    fn machine(&self, member: &Member, in_turn: &BTreeSet<NodeId>) -> Option<MachineView> {
        let (id, liveness) = (&member.id, member.status?);
        let runs = self.jobs.runs.get(id).unwrap_or_default();
        let last = runs.last.as_ref();
        let failed_run = last.map(|last| &last.summary).filter(|run| !run.errors.is_empty()).cloned();
        let drift = last.and_then(|last| last.drift.as_ref()).filter(|drift| drift.states > 0).cloned();
        if liveness == Liveness::Alive && failed_run.is_none() && drift.is_none() {
            return None;
        }
        let is_vm_at_work = matches!(
            self.machines.situation(id).progress_to_goal().0,
            Stage::Cloning | Stage::Configuring | Stage::Booting | Stage::Destroying
        );
        Some(MachineView {
            id: id.clone(),
            liveness,
            is_expected_back: is_vm_at_work || self.links.is_returning(id),
            is_worked_on: in_turn.contains(id) || member.health_of(None) == Health::Maintenance,
            failed_run,
            drift,
        })
    }

    async fn refresh(&self, ended: &mut EndedRollouts) -> Result<()> {
        let mut current = BTreeMap::new();
        for info in self.rollouts.list() {
            if let Some(known) = ended.0.get(&info.id).filter(|known| Some(known.ended) == info.ended) {
                current.insert(info.id, known.clone());
                continue;
            }
            let Some(mut rollout) = EndedRollout::of(&info) else { continue };
            if rollout.has_failed {
                match self.rollouts.details(info.id).await {
                    Ok(details) => rollout.add_failures(&details.machines),
                    Err(passing @ Error::Unavailable(_)) => return Err(passing),
                    Err(error) => error.log(&format!("read the machines of rollout {}", info.id)),
                }
            }
            current.insert(info.id, Arc::new(rollout));
        }
        ended.0 = current;
        Ok(())
    }

    fn pending_keys(&self, published: &Revision) -> Vec<PendingKey> {
        let mut pending = Vec::new();
        for (id, enrolment) in self.registry.keys.all() {
            if let Some(key) = enrolment.keys.iter().find(|key| key.state == KeyState::Pending) {
                let is_declared = published.fleet.machines.contains_key(&id);
                pending.push(PendingKey { id, from: key.from, is_proven: key.proven, is_declared });
            }
        }
        pending
    }
}
