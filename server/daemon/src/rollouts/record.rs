//! What is stored about a rollout, and how it moves on. It reads no clock and does no I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use fleetd_shared::names::NodeId;
use fleetd_store::Record;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::gate::{self, Observation, Turn};
use super::sequence::doubling;
use crate::api::{
    MemberState, RolloutAction, RolloutId, RolloutInfo, RolloutKind, RolloutMember, RolloutState, RolloutTally,
    RunSummary,
};
use crate::error::{Error, Result};
use crate::machines::Begun;
use crate::vms::VmChange;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Rollout {
    pub info: RolloutInfo,
    /// How its author reached the server, for the audit log.
    pub via: String,
    /// Whether its job restarts each machine, which is then not done before it is back.
    pub job_restarts: bool,
    /// Set for a change to the whole fleet, until newcomers get its revision too. It lists the machines that must not.
    pub fleet_except: Option<Vec<NodeId>>,
    /// Emptied once nothing can happen any more. They are then stored apart, and take no memory.
    pub members: BTreeMap<NodeId, Member>,
    pub is_archived: bool,
}

impl Record for Rollout {
    type Key = RolloutId;
    const TABLE: &'static str = "rollouts";
}

/// When a machine's turn comes. They sort in that order.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Lane {
    #[default]
    AtOnce,
    /// From 1.
    Batch(usize),
    Last,
}

/// One machine of a rollout.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Member {
    pub lane: Lane,
    pub state: MemberState,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub settle: Option<Duration>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deadline: Option<Duration>,
    /// Until its turn has begun it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vm: Option<Box<VmChange>>,
    #[serde(skip_serializing_if = "is_false")]
    pub has_vm_operation: bool,
    #[serde(skip_serializing_if = "is_false")]
    pub is_destroyed: bool,
    /// Whether it must be linked at the end of its turn.
    pub awaits_agent: bool,
    /// Set when its turn starts, unless it has one from a rollout that this one overtook.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub baseline: Option<Baseline>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub boot_before: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub run: Option<RunSummary>,
    /// Set if it has failed, and an operator has said to go on without it.
    #[serde(skip_serializing_if = "is_false")]
    pub is_excused: bool,
    /// Set once it has failed and an operator has resumed the rollout, so that what failed is tried again.
    #[serde(skip_serializing_if = "is_false")]
    pub is_retried: bool,
}

/// How a machine was before the change.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Baseline {
    pub revision: Option<u64>,
    /// They must not block the change that may mend them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub critical_checks: Vec<String>,
}

fn is_false(flag: &bool) -> bool {
    !flag
}

impl Default for Member {
    fn default() -> Self {
        Self {
            lane: Lane::default(),
            state: MemberState::Waiting,
            detail: None,
            settle: None,
            deadline: None,
            vm: None,
            has_vm_operation: false,
            is_destroyed: false,
            awaits_agent: false,
            baseline: None,
            boot_before: None,
            run: None,
            is_excused: false,
            is_retried: false,
        }
    }
}

impl Member {
    fn is_batched(&self) -> bool {
        matches!(self.lane, Lane::Batch(_))
    }

    fn is_unfinished(&self) -> bool {
        self.state == MemberState::Waiting || self.state.is_in_progress()
    }

    /// `boot` is set if it is linked.
    fn start(&mut self, boot: Option<String>, baseline: Baseline, job_restarts: bool) {
        self.state = MemberState::Starting;
        self.baseline.get_or_insert(baseline);
        if !self.is_retried {
            self.awaits_agent |= boot.is_some() && self.vm.as_ref().is_none_or(|change| !change.leaves_no_agent());
            self.boot_before = boot.filter(|_| job_restarts);
        }
    }

    pub(super) fn was_critical(&self, check: &String) -> bool {
        self.baseline.as_ref().is_some_and(|baseline| baseline.critical_checks.contains(check))
    }

    fn stops_rollout(&self) -> bool {
        self.state == MemberState::Failed && !self.is_excused
    }

    pub fn info(&self, id: &NodeId) -> RolloutMember {
        let batch = if let Lane::Batch(number) = self.lane { Some(number) } else { None };
        RolloutMember { id: id.clone(), batch, state: self.state, detail: self.detail.clone(), run: self.run.clone() }
    }
}

/// What a rollout can see of the fleet.
pub(super) trait Fleet {
    fn observe(&self, rollout: &Rollout, id: &NodeId, member: &Member, turn: &Turn) -> Observation;

    /// The id of the boot that the machine is in, if it is linked.
    fn boot_of(&self, id: &NodeId) -> Option<String>;

    /// Whether it has no link only because a server has just started or stopped.
    fn is_expected_back(&self, id: &NodeId) -> bool;

    /// How the machine is now.
    fn baseline(&self, id: &NodeId) -> Baseline;

    /// Another rollout that has the machine in progress.
    fn holder_of(&self, id: &NodeId, other_than: RolloutId) -> Option<RolloutId>;
}

impl Rollout {
    /// Judges the machines in progress, and starts those whose turn has come.
    pub(super) fn advance(
        &mut self,
        fleet: &impl Fleet,
        turns: &mut BTreeMap<NodeId, Turn>,
        now: Instant,
        time: Timestamp,
    ) {
        self.judge_members(fleet, turns, now);
        if matches!(self.info.state, RolloutState::Running | RolloutState::Paused) {
            self.stop_after_failure();
        }
        if self.info.state == RolloutState::Running {
            self.start_members(fleet);
        }
        if self.info.state == RolloutState::Running && self.fleet_except.is_none() && !self.has(Member::is_unfinished) {
            self.info.state = RolloutState::Succeeded;
        }
        if self.is_over_for_good() {
            self.skip_waiting_members();
        }
        let has_stopped = !matches!(self.info.state, RolloutState::Running | RolloutState::Paused);
        if has_stopped && !self.has(|member| member.state.is_in_progress()) {
            self.info.ended.get_or_insert(time);
        }
        self.count_members();
    }

    fn has(&self, test: impl Fn(&Member) -> bool) -> bool {
        self.members.values().any(test)
    }

    pub(super) fn has_in_progress(&self, id: &NodeId) -> bool {
        self.members.get(id).is_some_and(|member| member.state.is_in_progress())
    }

    /// For a machine that was `Starting`, once its goal is stored or refused.
    pub(super) fn note_start(&mut self, id: &NodeId, begun: &Begun) {
        let is_abandoned = self.is_abandoned();
        let Some(member) = self.members.get_mut(id) else { return };
        (member.state, member.detail) = match begun {
            Begun::Now | Begun::Earlier => (MemberState::Running, None),
            Begun::NotYet if is_abandoned => (MemberState::Skipped, None),
            Begun::NotYet => (MemberState::Starting, Some("another operation on its VM is under way".into())),
            Begun::Refused(problem) => (MemberState::Failed, Some(problem.to_string())),
        };
        if member.state == MemberState::Running {
            member.vm = None;
        }
    }

    pub(super) fn is_abandoned(&self) -> bool {
        matches!(self.info.state, RolloutState::Aborted | RolloutState::Overtaken)
    }

    /// A change of revision that has failed can be resumed. A command cannot, since its job has ended.
    pub fn is_over_for_good(&self) -> bool {
        match self.info.state {
            RolloutState::Running | RolloutState::Paused => false,
            RolloutState::Failed => self.info.revision.is_none(),
            RolloutState::Succeeded | RolloutState::Aborted | RolloutState::Overtaken => true,
        }
    }

    fn judge_members(&mut self, fleet: &impl Fleet, turns: &mut BTreeMap<NodeId, Turn>, now: Instant) {
        turns.retain(|id, _| self.members.get(id).is_some_and(|member| member.state.is_in_progress()));
        let mut verdicts = Vec::new();
        for (id, member) in
            self.members.iter().filter(|(_, it)| matches!(it.state, MemberState::Running | MemberState::Settling))
        {
            let turn = turns.entry(id.clone()).or_insert_with(|| Turn::new(now));
            let seen = fleet.observe(self, id, member, turn);
            verdicts.push((id.clone(), gate::judge(member, &seen, turn, self.is_abandoned(), now), seen.run));
        }
        for (id, (state, detail), run) in verdicts {
            let Some(member) = self.members.get_mut(&id) else { continue };
            if !state.is_in_progress() {
                turns.remove(&id);
            }
            member.state = state;
            member.detail = detail;
            // A run at boot may follow, and would hide what this one changed.
            if run.is_some() && member.run.as_ref().is_none_or(|first| !first.errors.is_empty()) {
                member.run = run;
            }
        }
    }

    fn stop_after_failure(&mut self) {
        let mut failed = self.members.iter().filter(|(_, member)| member.stops_rollout());
        let Some((id, member)) = failed.next() else { return };
        let others = match failed.count() {
            0 => String::new(),
            count => format!(" (and {count} more)"),
        };
        let rollout = self.info.id;
        self.info.state = RolloutState::Failed;
        self.info.reason = Some(format!("{id} failed{others}: {}", member.detail.as_deref().unwrap_or_default()));
        self.info.next_step = Some(match self.info.revision {
            None => {
                format!("see `fleetd status {id}`, and then run this again for the machines that were skipped")
            }
            Some(revision) => {
                let before = member.baseline.as_ref().and_then(|baseline| baseline.revision);
                let undo = before
                    .filter(|before| *before != revision)
                    .map(|before| format!(", undo it with `fleetd rollback {before} {id}`"));
                format!(
                    "correct the files and apply again{}, or mend {id} and run `fleetd rollout resume {rollout}`",
                    undo.unwrap_or_default()
                )
            }
        });
    }

    fn start_members(&mut self, fleet: &impl Fleet) {
        self.info.reason = None;
        if !self.has(|member| member.is_batched() && member.is_unfinished()) {
            self.batch_late_arrivals(fleet);
        }
        let unfinished = self.members.values().filter(|member| member.lane != Lane::AtOnce && member.is_unfinished());
        let mut due = unfinished.map(|member| member.lane).min();
        // Another rollout's batch among the same machines would add to ours.
        if matches!(due, Some(Lane::Batch(_)))
            && self.has(|member| Some(member.lane) == due && member.state == MemberState::Waiting)
        {
            let mut batched = self.members.iter().filter(|(_, member)| member.is_batched());
            if let Some(other) = batched.find_map(|(id, _)| fleet.holder_of(id, self.info.id)) {
                self.info.reason = Some(format!("it waits for rollout {other}, which is working on the same machines"));
                due = None;
            }
        }
        for (id, member) in &mut self.members {
            let has_its_turn =
                member.state == MemberState::Waiting && (member.lane == Lane::AtOnce || Some(member.lane) == due);
            if has_its_turn && fleet.holder_of(id, self.info.id).is_none() && !fleet.is_expected_back(id) {
                member.start(fleet.boot_of(id), fleet.baseline(id), self.job_restarts);
            }
        }
    }

    /// Machines that were offline for the plan and have linked since are in use, so they get batches too.
    fn batch_late_arrivals(&mut self, fleet: &impl Fleet) {
        let waiting =
            self.members.iter().filter(|(_, member)| member.lane == Lane::Last && member.state == MemberState::Waiting);
        let arrived: Vec<NodeId> = waiting.map(|(id, _)| id.clone()).filter(|id| fleet.boot_of(id).is_some()).collect();
        for batch in doubling(&arrived) {
            self.info.batches += 1;
            for id in batch {
                self.members.entry(id.clone()).and_modify(|member| {
                    member.lane = Lane::Batch(self.info.batches);
                });
            }
        }
    }

    /// Whether the change has proved itself, so that newcomers and the fleet's settings may have it.
    pub(super) fn is_fit_for_fleet(&self) -> bool {
        let holds_back = |member: &Member| {
            matches!(member.state, MemberState::Waiting | MemberState::Starting)
                || (member.is_batched() && member.is_unfinished())
        };
        self.info.state == RolloutState::Running && self.fleet_except.is_some() && !self.has(holds_back)
    }

    fn skip_waiting_members(&mut self) {
        for member in self.members.values_mut().filter(|member| member.state == MemberState::Waiting) {
            member.state = if member.is_retried { MemberState::Failed } else { MemberState::Skipped };
            member.vm = None;
        }
    }

    pub(super) fn count_members(&mut self) {
        let mut tally = RolloutTally::default();
        for member in self.members.values() {
            *match member.state {
                MemberState::Waiting => &mut tally.waiting,
                MemberState::Starting | MemberState::Running | MemberState::Settling => &mut tally.in_progress,
                MemberState::Done => &mut tally.done,
                MemberState::Failed => &mut tally.failed,
                MemberState::Offline => &mut tally.offline,
                MemberState::Skipped => &mut tally.skipped,
            } += 1;
        }
        self.info.tally = tally;
    }

    pub(super) fn steer(&mut self, action: RolloutAction, author: &str) -> Result<()> {
        let id = self.info.id;
        if self.is_over_for_good() {
            return Err(Error::conflict(format!("rollout {id} has ended"), format!("see `fleetd rollout show {id}`")));
        }
        match (action, self.info.state) {
            (RolloutAction::Abort, _) => self.abandon(RolloutState::Aborted, &format!("{author} aborted it")),
            (RolloutAction::Pause, RolloutState::Failed) => {
                return Err(Error::conflict(format!("rollout {id} has already stopped"), "resume or abort it"));
            }
            (RolloutAction::Pause, _) => {
                self.info.state = RolloutState::Paused;
                self.info.reason = Some(format!("{author} paused it"));
                self.info.next_step = Some(format!("run `fleetd rollout resume {id}`, or `fleetd rollout abort {id}`"));
            }
            (RolloutAction::Resume | RolloutAction::Skip, _) => self.resume(action == RolloutAction::Skip),
        }
        self.count_members();
        Ok(())
    }

    fn resume(&mut self, without_failed: bool) {
        for member in self.members.values_mut().filter(|member| member.stops_rollout()) {
            if without_failed {
                member.is_excused = true;
            } else {
                member.state = MemberState::Waiting;
                member.is_retried = true;
            }
        }
        self.info.state = RolloutState::Running;
        self.info.ended = None;
        self.info.reason = None;
        self.info.next_step = None;
    }

    /// One that has failed keeps its reason.
    pub(super) fn abandon(&mut self, state: RolloutState, reason: &str) {
        let earlier = self.info.reason.take().filter(|_| self.info.state == RolloutState::Failed);
        self.info.reason = Some(earlier.map_or(reason.into(), |failure| format!("{failure}\nThen {reason}")));
        self.info.state = state;
        self.info.next_step = match self.info.kind {
            RolloutKind::Apply | RolloutKind::Rollback => {
                Some("`fleetd status` shows which revision each machine has".into())
            }
            RolloutKind::Reboot | RolloutKind::Upgrade | RolloutKind::Call => None,
        };
        self.skip_waiting_members();
        self.count_members();
    }

    /// Of the machines that have had the change and have not passed the gate. A rollout that takes over judges them by
    /// these, or else a check that this change broke would no longer count.
    pub(super) fn unproven_baselines(&self) -> impl Iterator<Item = (NodeId, Baseline)> {
        let unproven = self.members.iter().filter(|(_, member)| member.is_unfinished() || member.stops_rollout());
        unproven.filter_map(|(id, member)| Some((id.clone(), member.baseline.clone()?)))
    }

    pub(super) fn is_repeated_by(&self, later: &RolloutInfo) -> bool {
        self.info.state == RolloutState::Running
            && self.info.revision == later.revision
            && self.info.target == later.target
    }

    /// Whether a later change of these machines' revision would contradict it. `None` is the whole fleet.
    pub(super) fn is_overtaken_by(&self, machines: Option<&BTreeSet<&NodeId>>) -> bool {
        let overlaps = machines.is_none_or(|machines| self.members.keys().any(|id| machines.contains(id)));
        self.info.revision.is_some() && !self.is_over_for_good() && overlaps
    }
}
