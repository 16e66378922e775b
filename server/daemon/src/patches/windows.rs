//! Starts a patch whenever a `patch.window` opens. The windows that open at the same time share one rollout.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use fleetd_provision::fleet::Window;
use fleetd_shared::names::NodeId;
use fleetd_store::Record;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::sleep;

use super::{Patches, add_problems};
use crate::api::words::names;
use crate::api::{Caller, PatchRequest, PatchWindowInfo, Role, RolloutKind, Scope};
use crate::error::Result;
use crate::revisions::Loaded;

const TICK: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_secs(60);
/// A time that is this far ahead is from a clock that was wrong, and is not waited for.
const CLOCK_ERROR: Duration = Duration::from_secs(3600);
const AUTHOR: &str = "patch window";

/// A window has had its rollouts for every opening up to this time.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Served(Timestamp);

impl Record for Served {
    /// The window, as it is shown.
    type Key = String;
    const TABLE: &'static str = "patch_windows";
}

/// The machines that declare the same window.
#[derive(Clone)]
struct Group {
    window: Window,
    /// Set for a window that only a scope's own files declare. It shares no rollout with the others.
    scope: Option<String>,
    machines: Vec<NodeId>,
}

/// Windows that open together are one rollout.
type Opening = (Timestamp, Option<String>);

/// By the window, as it is shown.
type Groups = BTreeMap<String, Group>;

/// Each machine has the window of the revision that it is on.
fn groups(loaded: &Loaded) -> Groups {
    let (mut groups, published) = (Groups::new(), loaded.newest());
    let published_window =
        |id: &NodeId| Some(published.as_ref()?.fleet.machines.get(id)?.patch.window.as_ref()?.to_string());
    for (number, revision) in &loaded.in_use {
        let is_on_it = |id: &NodeId| loaded.placement.of(id).is_some_and(|slot| slot.revision == *number);
        for (id, machine) in revision.fleet.machines.iter().filter(|(id, it)| !it.agentless && is_on_it(id)) {
            if let Some(window) = &machine.patch.window {
                let scope = revision.scope.as_ref().filter(|_| published_window(id) != Some(window.to_string()));
                let name = scope.map_or(window.to_string(), |scope| format!("{window}, for {scope}"));
                let new = || Group { window: window.clone(), scope: scope.map(Scope::to_string), machines: Vec::new() };
                groups.entry(name).or_insert_with(new).machines.push(id.clone());
            }
        }
    }
    groups.values_mut().for_each(|group| group.machines.sort());
    groups
}

fn caller() -> Caller {
    Caller::new(AUTHOR.into(), Role::Operator, "schedule".into())
}

impl Patches {
    pub fn windows(&self, caller: &Caller) -> Vec<PatchWindowInfo> {
        let mut groups = groups(&self.registry.revisions.loaded());
        for group in groups.values_mut() {
            group.machines.retain(|id| self.registry.is_in_scope(caller.scope(), id));
        }
        groups.retain(|_, group| !group.machines.is_empty());
        let info = |(name, group): (String, Group)| PatchWindowInfo {
            window: name,
            next: group.window.opens.next_after(Timestamp::now()),
            held_by: self.holders(&group.machines),
            machines: group.machines,
        };
        groups.into_iter().map(info).collect()
    }

    /// Were the window to go on without them, the next machine would get the package that broke these.
    fn holders(&self, machines: &[NodeId]) -> Vec<NodeId> {
        machines.iter().filter(|id| self.hold_of(id).is_some()).cloned().collect()
    }

    /// The leader's task. Each opening has a task of its own, since its dry runs may take minutes.
    pub async fn keep_windows(self: &Arc<Self>) {
        let mut revisions = self.registry.revisions.subscribe();
        let mut declared = groups(&revisions.borrow_and_update());
        let mut tasks = JoinSet::new();
        let mut running: BTreeMap<Opening, AbortHandle> = BTreeMap::new();
        loop {
            sleep(TICK).await;
            if revisions.has_changed().unwrap_or(false) {
                let loaded = revisions.borrow_and_update().clone();
                declared = groups(&loaded);
            }
            while tasks.try_join_next().is_some() {}
            running.retain(|_, task| !task.is_finished());
            match self.due_openings(&declared).await {
                Err(error) => error.log("keep the patch windows"),
                Ok(due) => {
                    for (opening, groups) in due {
                        let time = opening.0;
                        running.entry(opening).or_insert_with(|| tasks.spawn(self.clone().open(time, groups)));
                    }
                }
            }
        }
    }

    /// A window that is open when it is first declared waits for its next time, so that no apply sets off reboots.
    async fn due_openings(&self, declared: &Groups) -> Result<BTreeMap<Opening, Groups>> {
        for (name, _) in self.served.all().iter().filter(|(name, _)| !declared.contains_key(name)) {
            self.served.remove(name).await?;
        }
        let now = Timestamp::now();
        let mut due: BTreeMap<Opening, Groups> = BTreeMap::new();
        for (name, group) in declared {
            let Some(served) = self.served.get(name).filter(|served| served.0 < now + CLOCK_ERROR) else {
                self.served.set(name, Served(now)).await?;
                continue;
            };
            if let Some(opening) = group.window.due_opening(served.0, now) {
                due.entry((opening, group.scope.clone())).or_default().insert(name.clone(), group.clone());
            }
        }
        Ok(due)
    }

    async fn open(self: Arc<Self>, opening: Timestamp, groups: Groups) {
        if let Err(error) = self.serve(opening, &groups).await {
            error.log("open a patch window");
            sleep(RETRY_PAUSE).await;
        }
    }

    /// The opening counts as served only once its rollout is stored, so a crash during the dry runs costs no week.
    async fn serve(&self, opening: Timestamp, groups: &Groups) -> Result<()> {
        let (now, target) = (Timestamp::now(), Vec::from_iter(groups.keys().cloned()).join(", and "));
        let mut earlier = self.rollouts.list();
        earlier.retain(|it| it.kind == RolloutKind::Patch && it.author == AUTHOR && it.target == target);
        let is_started = earlier.iter().any(|rollout| (opening..now + CLOCK_ERROR).contains(&rollout.started));
        let is_over = groups.values().all(|group| opening + group.window.length <= now);
        let is_occupied = earlier.iter().any(|rollout| rollout.ended.is_none());
        let is_awaited = groups.values().flat_map(|group| &group.machines).any(|id| self.links.is_expected_back(id));
        if is_over && !is_started {
            let reason =
                format!("nothing was patched, because the window of {opening} had closed before it could be used");
            self.add_refusal(&target, reason, "run `fleetd patch`, or wait for the next one".into()).await?;
        } else if !is_started {
            if is_occupied || is_awaited {
                return Ok(());
            }
            self.add_rollout(&target, opening, groups).await?;
        }
        // However many were missed, that is said once.
        let until = if is_over { now } else { opening };
        for name in groups.keys() {
            self.served.set(name, Served(until)).await?;
        }
        Ok(())
    }

    /// A rollout that has failed before it began, so that someone hears of it.
    async fn add_refusal(&self, target: &str, reason: String, next_step: String) -> Result<()> {
        let mut rollout = self.rollouts.draft(RolloutKind::Patch, target, &caller()).await?;
        rollout.fail(reason, next_step);
        self.rollouts.add(rollout).await
    }

    async fn add_rollout(&self, target: &str, opening: Timestamp, groups: &Groups) -> Result<()> {
        let mut machines: Vec<NodeId> = groups.values().flat_map(|group| group.machines.clone()).collect();
        machines.retain(|id| self.registry.keys.is_accepted(id));
        machines.sort();
        let request = PatchRequest { target: target.into(), ..PatchRequest::default() };
        let mut plan = self.plan_for(machines.clone(), &request).await?;
        // After the dry runs, during which another patch may have failed.
        let holders = self.holders(&machines);
        if let Some(first) = holders.first() {
            let reason = format!("nothing was patched, because the last patch failed on {}", names(&holders));
            let next_step =
                format!("once the cause is gone, run `fleetd patch {first}`, or else `fleetd patch {first} --release`");
            return self.add_refusal(target, reason, next_step).await;
        }

        let should_be_up = |id: &mut NodeId| self.registry.vms.get(id).is_none_or(|record| !record.stopped);
        plan.problems.extend(plan.sequence.last.extract_if(.., should_be_up).map(|id| (id, "it is offline".into())));
        let mut rollout = self.draft(&request, &plan.sequence, &plan.safeguards.nodes, &caller()).await?;
        for group in groups.values() {
            for id in &group.machines {
                let member = rollout.members.get_mut(id).filter(|member| member.policy.patch.is_some());
                member.into_iter().for_each(|member| member.policy.closes = Some(opening + group.window.length));
            }
        }
        add_problems(&mut rollout, plan.problems);
        self.add(rollout, &plan.sequence, &caller()).await.map(drop)
    }
}
