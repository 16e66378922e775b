//! `rollout.pre` and `rollout.post`.

use std::net::IpAddr;

use fleetd_provision::fleet::Hook;
use fleetd_shared::digest::Digest;
use fleetd_shared::names::NodeId;
use fleetd_shared::units::show_duration;
use fleetd_shared::{JsonMap, limits};
use fleetd_sls::Selection;
use serde_json::json;
use tokio::time::timeout;

use super::jobs::Order;
use super::{Assignment, wait_until};
use crate::api::words::word;
use crate::api::{Cause, Phase};
use crate::error::Result;
use crate::jobs::{JobSpec, Run, Work, failures};
use crate::rollouts::member::Member;
use crate::rollouts::phases::TaskEnd;

/// Of hooks on other machines. A large batch would otherwise overfill a balancer's queue of runs.
pub(in crate::rollouts) const HOOKS_AT_ONCE: usize = limits::QUEUED_RUNS / 2;

/// What a hook is told. The address is never a claimed one, with which a machine could have another drained.
pub(crate) fn hook_pillar(machine: &NodeId, declared_address: Option<IpAddr>) -> JsonMap {
    let turn = json!({"machine": machine, "host": machine.host(), "address": declared_address});
    [("rollout".to_owned(), turn)].into_iter().collect()
}

impl Assignment {
    pub(super) async fn run_hook(&self) -> Result<TaskEnd> {
        let (phase, catalog) = (self.member.progress.phase, &self.rollouts.catalog);
        let Some((hook, files)) = self.hook().await else { return Ok(TaskEnd::Done) };
        if phase == Phase::Pre {
            catalog.set_drained_by(&self.id, Some(self.info.id)).await?;
        }
        let in_time = timeout(limits::HOOK_TIME, self.first_failure(&hook, files)).await;
        let late = |_| Ok(Some(format!("it took longer than {}", show_duration(limits::HOOK_TIME))));
        if let Some(failure) = in_time.unwrap_or_else(late)? {
            return Ok(TaskEnd::Failed(format!("its `{}` hook failed: {failure}", word(&phase))));
        }
        if phase == Phase::Post {
            catalog.set_drained_by(&self.id, None).await?;
        }
        Ok(TaskEnd::Done)
    }

    /// With the files that its states come from.
    async fn hook(&self) -> Option<(Hook, Option<Digest>)> {
        let policy = &self.member.policy;
        let hook = policy.hook(self.member.progress.phase)?;
        Some(self.earlier_post().await.unwrap_or_else(|| (hook.clone(), policy.files)))
    }

    /// That of the revision which the machine is back on. The failed one's might bring a part of the change with it.
    async fn earlier_post(&self) -> Option<(Hook, Option<Digest>)> {
        let revisions = &self.rollouts.registry.revisions;
        let files = revisions.info(self.member.progress.undo.as_ref()?.revision?)?.snapshot;
        let revision = revisions.open(files).await.ok()?;
        Some((revision.fleet.machines.get(&self.id)?.rollout.post.as_ref()?.hook.clone(), Some(files)))
    }

    async fn first_failure(&self, hook: &Hook, files: Option<Digest>) -> Result<Option<String>> {
        wait_until(|| !hook.on.iter().any(|other| *other != self.id && self.is_being_changed(other))).await;
        let _slot = if hook.on.is_empty() { None } else { self.rollouts.hook_slots.acquire().await.ok() };

        let Some(files) = self.files_for(hook, files).await? else {
            return Ok(Some("it would run outside the scope, and the published files do not have it".into()));
        };
        let targets = if hook.on.is_empty() { vec![self.id.clone()] } else { hook.on.clone() };
        let job = self.start_job(self.order_for(hook, files, targets.clone()).await?).await?;
        for machine in targets {
            let problems = match self.result_of(&job, &machine).await? {
                Some(outcome) => failures(&outcome),
                None => vec!["it is not connected".into()],
            };
            if !problems.is_empty() {
                return Ok(Some(format!("on {machine}, {}", problems.join("\n"))));
            }
        }
        Ok(None)
    }

    /// A scope's own files never run on a machine outside it. The published ones do, if they give the scope the same hook.
    async fn files_for(&self, hook: &Hook, declaring: Option<Digest>) -> Result<Option<Digest>> {
        let (registry, Some(declaring)) = (&self.rollouts.registry, declaring) else { return Ok(None) };
        let scope = registry.revisions.open(declaring).await?.scope.clone();
        if hook.on.iter().all(|runner| registry.is_in_scope(scope.as_ref(), runner)) {
            return Ok(Some(declaring));
        }
        let published = registry.revisions.open_newest().await?;
        let own = published.fleet.machines.iter().filter(|(id, _)| registry.is_in_scope(scope.as_ref(), id));
        let is_published = own.flat_map(|(_, machine)| machine.hooks()).any(|declared| declared == hook);
        Ok(published.snapshot.filter(|_| is_published))
    }

    /// A balancer may have its own turn in the same batch.
    fn is_being_changed(&self, id: &NodeId) -> bool {
        let is_changing = |member: &Member| {
            member.state.is_in_progress() && (Phase::Snapshot..=Phase::Recovery).contains(&member.progress.phase)
        };
        self.rollouts.open().iter().any(|rollout| rollout.members.get(id).is_some_and(is_changing))
    }

    async fn order_for(&self, hook: &Hook, files: Digest, targets: Vec<NodeId>) -> Result<Order> {
        let registry = &self.rollouts.registry;
        let revision = registry.revisions.open(files).await?;
        let pillar = hook_pillar(&self.id, registry.declared_address(&self.id, Some(&revision)));
        let run = Run { selection: Selection::Named(hook.states.clone()), test: false, pillar: Some(pillar) };
        Ok(Order {
            spec: JobSpec::new(Work::Run(run), Some(files), Some(limits::HOOK_TIME))?,
            cause: Cause::Hook,
            function: "state.apply",
            arguments: format!("{} for {}", hook.states.join(","), self.id),
            targets,
        })
    }
}
