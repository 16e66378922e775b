//! Rollouts: which machines get which change, and when. They are stored, and the leader drives them, so they outlive
//! the command that began them, and a restart.

mod after;
mod driver;
mod gate;
mod live;
mod member;
mod phases;
mod policy;
mod record;
mod scope;
mod sequence;
#[cfg(test)]
mod simulation;
mod tasks;
mod witnesses;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use fleetd_shared::check::Health;
use fleetd_shared::limits;
use fleetd_shared::names::NodeId;
use fleetd_shared::text::{abridge, json_name};
use fleetd_shared::units::show_duration;
use fleetd_store::{Record, Shelf, Store, Table};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::sync::{Semaphore, watch};

pub(crate) use self::after::Order;
use self::member::Lane;
pub(crate) use self::member::{Baseline, Member};
pub(crate) use self::policy::Policy;
pub(crate) use self::record::Rollout;
pub(crate) use self::sequence::{Candidate, Effect, Item, sequence};
use self::tasks::HOOKS_AT_ONCE;
pub(crate) use self::tasks::{hook_pillar, patch_call, patch_report};
use crate::api::{
    Action, Caller, Liveness, MemberState, RolloutAction, RolloutDetails, RolloutId, RolloutInfo, RolloutKind,
    RolloutMember, RolloutOptions, RolloutState, Scope, Sequence, Stage,
};
use crate::audit::Audit;
use crate::catalog::Catalog;
use crate::error::{Error, Result};
use crate::jobs::Jobs;
use crate::links::Links;
use crate::machines::Machines;
use crate::nodes::Nodes;
use crate::registry::Registry;
use crate::revisions::Revision;
use crate::vms::VmChange;

const ARCHIVE: &str = "ended";

/// The machines of a rollout that has ended.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct ArchivedMembers(Vec<RolloutMember>);

impl Record for ArchivedMembers {
    type Key = RolloutId;
    const TABLE: &'static str = "rollout_members";
}

pub(crate) struct Rollouts {
    records: Table<Rollout>,
    archive: Shelf<ArchivedMembers>,
    hook_slots: Semaphore,
    /// Counts every change that could move a rollout on.
    changes: watch::Sender<u64>,
    store: Store,
    registry: Arc<Registry>,
    links: Arc<Links>,
    jobs: Arc<Jobs>,
    machines: Arc<Machines>,
    pub nodes: Arc<Nodes>,
    catalog: Arc<Catalog>,
    audit: Arc<Audit>,
}

impl Rollouts {
    #[expect(clippy::too_many_arguments, reason = "each is a module that it needs")]
    pub async fn load(
        store: &Store,
        registry: Arc<Registry>,
        links: Arc<Links>,
        jobs: Arc<Jobs>,
        machines: Arc<Machines>,
        nodes: Arc<Nodes>,
        catalog: Arc<Catalog>,
        audit: Arc<Audit>,
    ) -> Result<Self> {
        let records = Table::load(store).await?;
        Ok(Self {
            records,
            archive: Shelf::new(store),
            hook_slots: Semaphore::new(HOOKS_AT_ONCE),
            changes: store.changes.clone(),
            store: store.clone(),
            registry,
            links,
            jobs,
            machines,
            nodes,
            catalog,
            audit,
        })
    }

    pub fn subscribe(&self) -> watch::Receiver<u64> {
        self.changes.subscribe()
    }

    /// The oldest first.
    pub fn open(&self) -> Vec<Arc<Rollout>> {
        self.records.all().into_iter().map(|(_, rollout)| rollout).filter(|rollout| !rollout.is_archived).collect()
    }

    pub fn is_open(&self, id: RolloutId) -> bool {
        self.records.get(&id).is_some_and(|rollout| !rollout.is_archived)
    }

    /// The oldest first.
    pub fn list(&self) -> Vec<RolloutInfo> {
        self.records.all().iter().map(|(_, rollout)| rollout.info.clone()).collect()
    }

    fn find(&self, id: RolloutId) -> Result<Arc<Rollout>> {
        self.records
            .get(&id)
            .ok_or_else(|| Error::not_found(format!("there is no rollout {id}"), "see `fleetd rollout list`"))
    }

    pub async fn details(&self, id: RolloutId) -> Result<RolloutDetails> {
        // A rollout is named a moment before it is stored, and its author holds the lock meanwhile.
        if self.records.get(&id).is_none() && self.list().iter().any(|earlier| earlier.continued_in == Some(id)) {
            drop(self.registry.revisions.lock(limits::PREVIEW_TIME).await?);
        }
        let version = *self.changes.borrow();
        let rollout = self.find(id)?;
        let machines = match rollout.is_archived {
            true => self.archive.get(&ARCHIVE, &id).await?.map(|archived| archived.0).unwrap_or_default(),
            false => in_order(&rollout),
        };
        Ok(RolloutDetails { rollout: rollout.info.clone(), machines, version })
    }

    pub async fn steer(&self, id: RolloutId, action: RolloutAction, caller: &Caller) -> Result<RolloutInfo> {
        self.require_only_own_machines(id, caller).await?;
        let resumes_change =
            self.find(id)?.info.revision.is_some() && matches!(action, RolloutAction::Resume | RolloutAction::Skip);
        let machines: Vec<NodeId> = self.find(id)?.members.keys().cloned().collect();
        let revisions = &self.registry.revisions;
        let _held = if resumes_change { Some(revisions.lock(limits::PREVIEW_TIME).await?) } else { None };
        self.edit(id, |rollout| rollout.steer(action, &caller.name)).await?.transpose()?;
        if resumes_change {
            // A plan that was made meanwhile counts on the machines that were waiting to be as they were.
            let description = format!("{} resumed rollout {id}", caller.name);
            revisions.place(|placement| placement.latest.replace(None, &description)).await?;
        }
        let info = self.find(id)?.info.clone();
        self.audit
            .record_on(&machines, caller, Action::Rollout, &info.target, format!("{} rollout {id}", json_name(action)))
            .await;
        Ok(info)
    }

    async fn edit<T>(&self, id: RolloutId, mut change: impl FnMut(&mut Rollout) -> T) -> Result<Option<T>> {
        Ok(self.records.update(&id, |slot| slot.as_mut().map(&mut change)).await?)
    }

    /// A rollout that has its number, and no machines yet. It does nothing until it is added.
    pub async fn draft(&self, kind: RolloutKind, target: &str, caller: &Caller) -> Result<Rollout> {
        let is_alike = |info: &RolloutInfo| info.kind == kind && info.scope == caller.scope;
        let unfinished = self.open().iter().filter(|it| is_alike(&it.info) && it.info.ended.is_none()).count();
        if unfinished >= limits::ROLLOUTS {
            let cause = format!("{unfinished} such rollouts are unfinished");
            return Err(Error::conflict(cause, "see `fleetd rollout list`, and abort some"));
        }
        let id = self.registry.revisions.place(|placement| placement.next_rollout_id()).await?;
        Ok(Rollout::new(id, kind, target, caller, Timestamp::now()))
    }

    pub async fn add(&self, mut rollout: Rollout) -> Result<()> {
        rollout.count_members();
        Ok(self.records.set(&rollout.info.id.clone(), rollout).await?)
    }

    /// The unfinished changes of revision that one of these machines would stop. `None` is the whole fleet.
    ///
    /// A scope's change leaves alone a rollout of other machines that is done with these.
    pub fn overtaken_by(&self, machines: Option<&[NodeId]>, scope: Option<&Scope>) -> Vec<Arc<Rollout>> {
        let machines: Option<BTreeSet<&NodeId>> = machines.map(|machines| machines.iter().collect());
        let is_done_with_them = |rollout: &Rollout| {
            let mut members = machines.iter().flatten().filter_map(|id| rollout.members.get(*id));
            members.all(|member| member.state == MemberState::Done)
        };
        let goes_on = |rollout: &Rollout| {
            scope.is_some_and(|scope| is_done_with_them(rollout) && !self.has_only_own(scope, rollout))
        };
        let mut open = self.open();
        open.retain(|rollout| rollout.is_overtaken_by(machines.as_ref()) && !goes_on(rollout));
        open
    }

    /// Stops them, and gives the baselines of the machines that they leave unproven. The caller holds the revisions' lock.
    pub async fn overtake(
        &self,
        machines: Option<&[NodeId]>,
        scope: Option<&Scope>,
        by: &str,
        successor: Option<&RolloutInfo>,
    ) -> Result<BTreeMap<NodeId, Baseline>> {
        let mut baselines = BTreeMap::new();
        for earlier in self.overtaken_by(machines, scope) {
            baselines.extend(earlier.unproven_baselines());
            let overtake = |rollout: &mut Rollout| {
                if !rollout.is_over_for_good() {
                    rollout.info.continued_in =
                        successor.filter(|later| rollout.is_repeated_by(later)).map(|later| later.id);
                    rollout.abandon(RolloutState::Overtaken, by);
                }
            };
            self.edit(earlier.info.id, overtake).await?;
        }
        Ok(baselines)
    }

    /// The machine as `sequence` needs it. Its policy is that of `revision`.
    pub fn candidate(&self, id: &NodeId, effect: Effect, revision: &Revision, order: &Order) -> Candidate {
        let batch = revision.fleet.machines.get(id).and_then(|machine| machine.rollout.batch);
        Candidate {
            id: id.clone(),
            effect,
            batch,
            rank: order.rank(id),
            is_unwell: !self.critical_checks(id).is_empty(),
        }
    }

    /// For a rollout that changes no revision, so that each machine's own one has its policy.
    pub fn sequence_of(
        &self,
        machines: &[NodeId],
        options: RolloutOptions,
        effect: impl Fn(&NodeId) -> Effect,
    ) -> Sequence {
        let revisions = &self.registry.revisions;
        // An `after` that was applied to only these machines is not in the fleet's revision yet.
        let assigned = machines.iter().filter_map(|id| revisions.of(id));
        let newest = assigned.max_by_key(|assigned| (assigned.revision.scope.is_none(), assigned.number));
        let order = newest
            .map(|assigned| assigned.revision)
            .and_then(|revision| Order::of(&revision, || self.registry.known_ids(None)).ok());
        let order = order.unwrap_or_default();
        let candidate = |id: &NodeId| self.candidate(id, effect(id), &revisions.of_or_empty(id), &order);
        sequence(&machines.iter().map(candidate).collect::<Vec<Candidate>>(), options.batch)
    }

    fn critical_checks(&self, id: &NodeId) -> Vec<String> {
        let Some(facts) = self.registry.facts.get(id) else { return Vec::new() };
        let critical =
            facts.report.verdicts().into_iter().filter(|check| check.status == Health::Critical && !check.stale);
        critical.map(|check| check.id).collect()
    }

    /// The rollout whose `pre` hook has run on the machine, with no `post` since.
    pub fn drained_by(&self, id: &NodeId) -> Option<RolloutId> {
        self.catalog.drained_by(id)
    }

    fn is_heard(&self, id: &NodeId) -> bool {
        self.registry.facts.get(id).is_some_and(|facts| self.links.liveness(id, &facts) == Liveness::Alive)
    }

    /// A flag wins over what `revision` declares.
    pub fn member(
        &self,
        id: &NodeId,
        kind: RolloutKind,
        revision: &Revision,
        options: RolloutOptions,
        vm: Option<VmChange>,
    ) -> Member {
        let declared = revision.fleet.machines.get(id).map(|machine| &machine.rollout);
        let is_coming = self.registry.vms.get(id).is_some_and(|record| {
            !record.vm.spec.agentless && (record.awaited_since.is_some() || (record.is_busy() && !record.prepared))
        });
        let is_overdue = || self.machines.situation(id).progress_to_goal().0 == Stage::Failed;
        let is_there = self.links.reach(id).is_some() || (is_coming && !is_overdue());
        let has_agent = self.registry.vms.get(id).is_none_or(|record| !record.vm.spec.agentless);
        Member {
            settle: options.settle_ms.map(Duration::from_millis).or(declared.and_then(|it| it.settle)),
            deadline: options.deadline_ms.map(Duration::from_millis).or(declared.and_then(|it| it.deadline)),
            policy: Box::new(Policy::of(id, revision, kind, options.on_failure, vm.as_ref())),
            awaits_agent: match &vm {
                Some(change) => !change.leaves_no_agent() && (is_there || (change.boots() && has_agent)),
                None => is_there,
            },
            ..Member::with(vm)
        }
    }
}

impl RolloutOptions {
    /// For a command or a restart, which no policy could undo.
    pub(crate) fn check_without_undo(self) -> Result<()> {
        match self.on_failure {
            Some(_) => Err(Error::invalid("`on_failure` is for an apply, a rollback or a patch", "leave it out")),
            None => self.check(),
        }
    }

    pub(crate) fn check(self) -> Result<()> {
        let [settle, deadline] = [self.settle_ms, self.deadline_ms].map(|ms| ms.map(Duration::from_millis));
        if settle.max(deadline).is_some_and(|time| time > limits::ROLLOUT_WAIT) {
            let cause = format!("--settle and --deadline are at most {}", show_duration(limits::ROLLOUT_WAIT));
            return Err(Error::invalid(cause, "choose a shorter time"));
        }
        if deadline.is_some_and(|deadline| deadline <= settle.unwrap_or_default()) {
            return Err(Error::invalid(
                "no machine could be done by that deadline",
                "make it longer than --settle, and than zero",
            ));
        }
        Ok(())
    }
}

impl Rollout {
    fn new(id: RolloutId, kind: RolloutKind, target: &str, caller: &Caller, started: Timestamp) -> Self {
        let info = RolloutInfo {
            id,
            kind,
            state: RolloutState::Running,
            author: caller.name.clone(),
            scope: caller.scope.clone(),
            message: None,
            target: abridge(target, 500).into(),
            revision: None,
            parent: None,
            continued_in: None,
            job: None,
            started,
            ended: None,
            reason: None,
            next_step: None,
            spared: Vec::new(),
            batches: 0,
            tally: Default::default(),
        };
        Self {
            info,
            via: caller.via.clone(),
            job_restarts: false,
            fleet_except: None,
            members: BTreeMap::new(),
            is_archived: false,
        }
    }

    /// Adds the machines of `sequence` in that order. Those for which `member` gives nothing are left out.
    pub fn arrange(&mut self, sequence: &Sequence, mut member: impl FnMut(&NodeId) -> Option<Member>) {
        let mut add = |members: &mut BTreeMap<NodeId, Member>, ids: &[NodeId], lane| {
            let before = members.len();
            for id in ids {
                if !members.contains_key(id) {
                    members.extend(member(id).map(|member| (id.clone(), Member { lane, ..member })));
                }
            }
            members.len() > before
        };
        add(&mut self.members, &sequence.at_once, Lane::AtOnce);
        for batch in &sequence.batches {
            self.info.batches += usize::from(add(&mut self.members, batch, Lane::Batch(self.info.batches + 1)));
        }
        add(&mut self.members, &sequence.last, Lane::Last);
    }
}

fn in_order(rollout: &Rollout) -> Vec<RolloutMember> {
    let mut members: Vec<(&NodeId, &Member)> = rollout.members.iter().collect();
    members.sort_by_key(|(_, member)| member.lane);
    members.into_iter().map(|(id, member)| member.info(id)).collect()
}
