//! What an apply or a rollback came to, for its last line and its exit code.

use std::collections::BTreeSet;

use fleetd_daemon::api::{MachineStatus, MemberState, RolloutState, Stage};
use fleetd_shared::names::NodeId;
use fleetd_shared::text::counted;

use super::rollout::Progress;

pub struct Summary {
    ready: BTreeSet<NodeId>,
    not_ready: BTreeSet<NodeId>,
    /// Those whose turn has not come, or was cut short.
    not_done: usize,
    /// Also on machines that then failed.
    changed_states: usize,
    state: RolloutState,
}

impl Summary {
    /// `is_missed` says whether a machine that could not be reached counts as not ready.
    pub fn of(progress: &Progress, is_missed: impl Fn(&MachineStatus) -> bool) -> Self {
        let state = progress.rollout().state;
        let runs = progress.details.machines.iter().filter_map(|member| member.run.as_ref());
        let changed_states = runs.map(|run| run.changed).sum();
        let mut summary =
            Self { ready: BTreeSet::new(), not_ready: BTreeSet::new(), not_done: 0, changed_states, state };
        for member in &progress.details.machines {
            let status = progress.statuses.get(&member.id);
            match member.state {
                MemberState::Done if status.is_some_and(|status| status.stage != Stage::Stopped) => {
                    summary.ready.insert(member.id.clone());
                }
                // It was destroyed or switched off, as planned.
                MemberState::Done => {}
                MemberState::Offline if !status.is_some_and(&is_missed) => {}
                MemberState::Waiting | MemberState::Skipped => summary.not_done += 1,
                _ => summary.mark_not_ready(&member.id),
            }
        }
        summary
    }

    pub fn is_ready(&self, id: &NodeId) -> bool {
        self.ready.contains(id)
    }

    pub fn mark_not_ready(&mut self, id: &NodeId) {
        self.ready.remove(id);
        self.not_ready.insert(id.clone());
    }

    pub fn succeeded(&self) -> bool {
        self.state == RolloutState::Succeeded && self.not_ready.is_empty() && self.not_done == 0
    }

    /// Like `Revision 1: 1 machine ready, 4 states changed.`
    pub fn text(&self, revision: u64, destroyed_vms: usize) -> String {
        let ready = counted(self.ready.len(), "machine");
        let changed = counted(self.changed_states, "state");
        let mut text = format!("Revision {revision}: {ready} ready, {changed} changed");
        if destroyed_vms > 0 {
            text += &format!(", {} destroyed", counted(destroyed_vms, "VM"));
        }
        if !self.not_ready.is_empty() {
            text += &format!("; {} not ready (see `fleetd status`)", self.not_ready.len());
        }
        if self.not_done > 0 {
            let what = match self.state {
                RolloutState::Running | RolloutState::Paused => "not moved yet",
                RolloutState::Failed => "not moved",
                // These can leave behind a machine that already had the revision.
                RolloutState::Succeeded | RolloutState::Aborted | RolloutState::Overtaken => "not done",
            };
            text += &format!("; {} {what}", counted(self.not_done, "machine"));
        }
        text + "."
    }
}
