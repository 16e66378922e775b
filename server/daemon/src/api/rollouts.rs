//! What the API says about rollouts: changes that the server takes through the fleet, a batch at a time.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use fleetd_provision::fleet::{Hook, OnFailure};
use fleetd_shared::check::CheckResult;
use fleetd_shared::job::{Batch, JobId};
use fleetd_shared::names::NodeId;
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{NodePlan, RunSummary, Time};

/// A later rollout has a greater number.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
pub struct RolloutId(pub u64);

impl fmt::Display for RolloutId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for RolloutId {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.parse().map(Self).map_err(|_| "this is not a rollout's number; see `fleetd rollout list`")
    }
}

/// What a request sets for all of its machines. It wins over the `rollout:` that they declare.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct RolloutOptions {
    /// How many machines are changed at once.
    pub batch: Option<Batch>,
    /// How long a machine's checks must stay out of critical.
    pub settle_ms: Option<u64>,
    /// How long a machine has to be done, from the start of its turn.
    pub deadline_ms: Option<u64>,
    /// What happens to a machine that an apply, a rollback or a patch leaves unwell.
    pub on_failure: Option<OnFailure>,
}

/// What a rollout does around the change itself.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Safeguards {
    /// Machines that go back to a snapshot if they fail.
    pub restore: Vec<NodeId>,
    /// Machines that go back to their previous revision if they fail.
    pub rollback: Vec<NodeId>,
    /// Machines that are to be rolled back, and are not, because the change is no revision.
    pub cannot_roll_back: Vec<NodeId>,
    pub hooks: Vec<PlannedHook>,
    /// Machines that are a hypervisor's nodes, and what happens to their guests.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub nodes: BTreeMap<NodeId, NodePlan>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PlannedHook {
    /// `pre` or `post`.
    pub phase: Phase,
    #[serde(flatten)]
    pub hook: Hook,
    /// Those whose turns it is for.
    pub machines: Vec<NodeId>,
}

/// The order in which a rollout takes its machines.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Sequence {
    /// New machines, and those with nothing to change. No batch waits for them.
    pub at_once: Vec<NodeId>,
    /// Each starts when the one before is done.
    pub batches: Vec<Vec<NodeId>>,
    /// Machines that are off or offline. They get the change after the last batch, since nobody would see them fail.
    pub last: Vec<NodeId>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum RolloutKind {
    Apply,
    Rollback,
    Reboot,
    Patch,
    Upgrade,
    /// A `call`, a `run` or a schedule, in batches.
    Call,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum RolloutState {
    Running,
    /// The machines that have started go on, and no others start.
    Paused,
    Succeeded,
    /// A machine failed, and no further batch was started.
    Failed,
    Aborted,
    /// A later change took over some of its machines.
    Overtaken,
}

/// How far one machine of a rollout is.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum MemberState {
    /// Its batch has not started.
    #[default]
    Waiting,
    /// Its turn has come, and it is being drained, or its snapshot is being taken.
    Preparing,
    /// It is being given its goal.
    Starting,
    /// Its VM steps, its run or its command are under way.
    Running,
    /// Its work has succeeded, and its checks are being watched.
    Settling,
    /// It has failed, and is being put back as it was.
    Undoing,
    /// It is being brought back into use, or its snapshot is being removed.
    Finishing,
    Done,
    Failed,
    /// It could not be reached. It gets a new revision when it links, and a command never.
    Offline,
    /// The rollout ended for good before this machine was done.
    Skipped,
}

impl MemberState {
    pub fn is_in_progress(self) -> bool {
        !matches!(self, Self::Waiting | Self::Done | Self::Failed | Self::Offline | Self::Skipped)
    }
}

/// The parts of a machine's turn, in their order. A turn has only those that there is work for.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// Wait until its agent is linked, so that nothing is done to a machine that cannot be watched.
    Link,
    Pre,
    /// For a hypervisor's node: migrate the guests that can.
    MoveGuests,
    Snapshot,
    /// With `reboot` and `gate`, this takes the place of `change`.
    Patch,
    /// For a node that is about to restart: shut its other guests down.
    StopGuests,
    /// Its revision, its VM's operation or its command, and then the health gate.
    #[default]
    Change,
    Reboot,
    Gate,
    Undo,
    /// The health gate, for a machine that has been put back.
    Recovery,
    ReturnGuests,
    Post,
    /// Remove its snapshot, and record its patch.
    Cleanup,
}

/// What became of a machine that failed, and that was to be put back.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Undo {
    /// Whether it has gone back to its snapshot or its previous revision.
    pub is_undone: bool,
    /// Whether it has passed the health gate since.
    pub is_well: bool,
    /// The revision that it stays on.
    pub revision: Option<u64>,
    /// Why it was not put back, or why it is not well.
    pub problem: Option<String>,
}

/// A rollout's machines, by how far they are.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RolloutTally {
    pub waiting: usize,
    pub in_progress: usize,
    pub done: usize,
    pub failed: usize,
    pub offline: usize,
    pub skipped: usize,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RolloutInfo {
    pub id: RolloutId,
    pub kind: RolloutKind,
    pub state: RolloutState,
    pub author: String,
    /// The author's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scope: Option<super::Scope>,
    /// Why the change was made, or the command that is run.
    pub message: Option<String>,
    pub target: String,
    /// The revision that it moves machines to.
    pub revision: Option<u64>,
    /// The fleet's revision before it.
    pub parent: Option<u64>,
    /// Set if it was overtaken by a rollout of the same revision to the same machines, which finishes its work.
    pub continued_in: Option<RolloutId>,
    /// The job that has each machine's output, if it runs a command.
    pub job: Option<JobId>,
    #[schemars(with = "Time")]
    pub started: Timestamp,
    /// Set once nothing more happens by itself. Machines that had started may go on for a while after it has stopped.
    #[schemars(with = "Option<Time>")]
    pub ended: Option<Timestamp>,
    /// Why it stopped or was paused.
    pub reason: Option<String>,
    /// What the operator can do about that.
    pub next_step: Option<String>,
    /// The VMs whose destructive changes were not confirmed, and are left undone.
    pub spared: Vec<NodeId>,
    pub batches: usize,
    #[serde(flatten)]
    pub tally: RolloutTally,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RolloutMember {
    pub id: NodeId,
    /// From 1. `None` for a machine that goes at once, or last.
    pub batch: Option<usize>,
    pub state: MemberState,
    /// Set while its turn is in progress.
    pub phase: Option<Phase>,
    /// What it waits for, or why it failed.
    pub detail: Option<String>,
    /// Its state run in this rollout.
    pub run: Option<RunSummary>,
    /// The jobs of its hooks, its patch and its reboot, and that of a run which never reported back.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub jobs: BTreeMap<Phase, JobId>,
    /// The checks that were critical when it failed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub critical_checks: Vec<CheckResult>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub undo: Option<Undo>,
    /// Whether it has failed and stops no other machine: an operator skipped it, or a patch left it out.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_excused: bool,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct RolloutDetails {
    #[serde(flatten)]
    pub rollout: RolloutInfo,
    /// In the order of their turns.
    pub machines: Vec<RolloutMember>,
    /// Pass this as `after` to wait for the next change.
    pub version: u64,
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RolloutQuery {
    /// An earlier answer's `version`, to wait a moment for a change.
    pub after: Option<u64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum RolloutAction {
    Pause,
    /// Goes on after a pause. After a failure, it judges the failed machines again, and goes on if they are well.
    Resume,
    /// Goes on after a failure, and leaves the failed machines as they are.
    Skip,
    Abort,
}

/// Without `machines`, this only says what would restart, and in which order.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct RebootRequest {
    pub target: String,
    #[serde(flatten)]
    pub options: RolloutOptions,
    /// What the earlier answer listed.
    pub machines: Option<Vec<NodeId>>,
    /// The earlier answer's `safeguards.nodes`. No other guest is shut down.
    #[serde(default)]
    pub nodes: BTreeMap<NodeId, NodePlan>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Reboot {
    pub machines: Vec<NodeId>,
    pub batches: Vec<Vec<NodeId>>,
    /// Machines that match, and are left alone because they are off or offline.
    pub offline: Vec<NodeId>,
    #[serde(default)]
    pub safeguards: Safeguards,
    pub rollout: Option<RolloutId>,
}
