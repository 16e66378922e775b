//! What the API says about revisions, and about planning and applying them.

use std::collections::BTreeMap;

use fleetd_provision::fleet::Playbook;
use fleetd_provision::plan::{PlanOptions, VmPlan};
use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::digest::Digest;
use fleetd_shared::names::NodeId;
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Outcome, RolloutId, RolloutOptions, Safeguards, Scope, Sequence, Time};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RevisionInfo {
    pub number: u64,
    pub snapshot: Digest,
    pub fleet: Option<String>,
    pub author: String,
    pub message: Option<String>,
    pub commit: Option<String>,
    /// Whether the checkout had changes that were not committed.
    #[serde(default)]
    pub modified: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checkout: Option<Checkout>,
    /// Set for a revision that a rollback made: the files of this earlier one, with the secrets' newest values.
    pub rollback_of: Option<u64>,
    /// Set if its author had a scope. It reaches no other machine, and its settings never become the fleet's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scope: Option<Scope>,
    #[schemars(with = "Time")]
    pub time: Timestamp,
}

/// Where a commit was published from. By this a later checkout that lacks the commit tells whether it is behind.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Checkout {
    pub branch: Option<String>,
    /// Whether that is the repository's main branch.
    pub is_main: bool,
    /// Whether it went to every machine. The server sets this.
    pub is_whole_fleet: bool,
    /// When the commit was made, in seconds since 1970.
    pub committed: i64,
    /// The commits just before it.
    pub ancestors: Vec<String>,
}

impl Checkout {
    pub const ANCESTORS: usize = 10;

    /// The same commit has been published again, as when a canary's branch is merged. It counts as widely as it has gone.
    pub(crate) fn widen(&mut self, again: &Self) {
        if again.is_main {
            self.branch.clone_from(&again.branch);
            self.is_main = true;
        }
        self.is_whole_fleet |= again.is_whole_fleet;
    }
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct HistoryEntry {
    #[serde(flatten)]
    pub revision: RevisionInfo,
    /// How many are to have it.
    pub machines: usize,
    /// How many last ran it, with no failure.
    #[serde(default)]
    pub applied: usize,
}

/// A working copy, and the machines that a request is about. With no target and no site, that is all of them.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Change {
    pub snapshot: Digest,
    pub target: Option<String>,
    pub site: Option<String>,
    pub commit: Option<String>,
    /// Whether the checkout has changes that are not committed.
    #[serde(default)]
    pub modified: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checkout: Option<Checkout>,
    /// The revision's author, if that is not whoever asks. Only the server sets it.
    #[serde(skip)]
    pub author: Option<String>,
    /// Refuses what takes an admin, even if one asks. Planning a pushed commit would otherwise send a site's credential
    /// wherever that commit says.
    #[serde(default)]
    pub as_operator: bool,
    /// Why the change is made.
    pub message: Option<String>,
    /// Goes on despite mistakes in states.
    #[serde(default)]
    pub force: bool,
    /// Goes on although the server runs a fleet of another name.
    #[serde(default)]
    pub other_fleet: bool,
    /// Variables that were given before, and are left out on purpose.
    #[serde(default)]
    pub drop_vars: Vec<String>,
    #[serde(default, rename = "wishes")]
    pub vm_options: PlanOptions,
    #[serde(flatten)]
    pub options: RolloutOptions,
}

impl Change {
    /// For every machine.
    pub fn of(snapshot: Digest) -> Self {
        Self {
            snapshot,
            target: None,
            site: None,
            commit: None,
            modified: false,
            checkout: None,
            author: None,
            as_operator: false,
            message: None,
            force: false,
            other_fleet: false,
            drop_vars: Vec::new(),
            vm_options: PlanOptions::default(),
            options: RolloutOptions::default(),
        }
    }
}

/// A network that is missing or differs.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NetworkPlan {
    pub site: String,
    pub name: String,
}

/// A playbook that has not run on a machine as it is now.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct PlaybookPlan {
    pub id: NodeId,
    pub playbook: Playbook,
    /// Whether this plan makes its VM, so that nobody uses it yet.
    #[serde(default)]
    pub is_new: bool,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Plan {
    pub machines: Vec<NodeId>,
    pub vms: Vec<VmPlan>,
    pub networks: Vec<NetworkPlan>,
    pub playbooks: Vec<PlaybookPlan>,
    /// Whether a site is left out, for a reason that is among the warnings.
    pub left_out: bool,
    /// The dry run of each machine whose key is accepted.
    pub states: BTreeMap<NodeId, Outcome>,
    pub sequence: Sequence,
    #[serde(default)]
    pub safeguards: Safeguards,
    /// Unfinished rollouts on the same machines, which stop if this is applied.
    pub overtakes: Vec<RolloutId>,
    pub warnings: Vec<Diagnostic>,
    /// Counts what has been published, applied and rolled back before this plan.
    pub parent: u64,
    /// Stands for the parent, the files and the VM changes. Nothing is done if they are no longer these.
    pub digest: Digest,
}

impl Plan {
    /// For `PlanOptions::nodes`, so that the apply puts each VM where the plan said.
    pub fn chosen_nodes(&self) -> BTreeMap<NodeId, String> {
        self.vms.iter().filter_map(|vm| Some((vm.id.clone(), vm.node.clone()?))).collect()
    }
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ApplyRequest {
    #[serde(flatten)]
    pub change: Change,
    /// The plan's `digest`.
    pub plan: Digest,
    /// The plan's `parent`. With it, a refusal says who has changed the fleet since.
    pub parent: Option<u64>,
    /// The plan's `sequence`. Without it, the server makes the dry runs again to find one.
    pub sequence: Option<Sequence>,
    /// The VMs whose destructive changes are confirmed. Any other's are left undone.
    #[serde(default)]
    pub destroy: Vec<NodeId>,
}

impl ApplyRequest {
    /// Asks for what the plan shows, without its destructive changes.
    pub fn of(mut change: Change, plan: &Plan) -> Self {
        change.vm_options.nodes = plan.chosen_nodes();
        let sequence = Some(plan.sequence.clone());
        Self { change, plan: plan.digest, parent: Some(plan.parent), sequence, destroy: Vec::new() }
    }
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Published {
    pub revision: u64,
    /// `None` if the revision was only published.
    pub rollout: Option<RolloutId>,
    pub machines: Vec<NodeId>,
    pub warnings: Vec<Diagnostic>,
    /// The VMs whose destructive changes were not confirmed, and are left undone.
    #[serde(default)]
    pub spared: Vec<NodeId>,
    /// The sites whose networks could not be created, and whose VMs were therefore left alone, with the reasons.
    pub blocked: BTreeMap<String, String>,
}

/// Without `machines`, this only makes the plan. With them, they must be what that answer listed.
#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct RollbackRequest {
    pub revision: u64,
    pub target: Option<String>,
    /// Writes the revision's own secrets again. By default, each secret keeps its newest value.
    #[serde(default)]
    pub old_secrets: bool,
    pub message: Option<String>,
    #[serde(flatten)]
    pub options: RolloutOptions,
    pub machines: Option<Vec<NodeId>>,
    /// The plan's `parent`. With it, nothing is done if someone has changed the fleet since.
    pub parent: Option<u64>,
    /// The plan's `sequence`. Without it, the server makes the dry runs again to find one.
    pub sequence: Option<Sequence>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Rollback {
    pub revision: RevisionInfo,
    pub machines: Vec<NodeId>,
    /// Declared machines that stay where they are, because the revision does not declare them.
    pub left: Vec<NodeId>,
    /// The secrets that have changed since the revision, and keep their newest values.
    pub newer_secrets: Vec<String>,
    /// Only in the first answer.
    pub plan: Option<Plan>,
    /// Only in the second.
    pub rollout: Option<RolloutId>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DiffQuery {
    pub from: u64,
    /// By default the newest.
    pub to: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct RevisionDiff {
    pub from: RevisionInfo,
    pub to: RevisionInfo,
    pub files: Vec<FileDiff>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct FileDiff {
    pub path: String,
    pub change: FileChange,
    /// A unified diff without its heading. `None` for a file that is large, or is not text.
    pub diff: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum FileChange {
    Added,
    Changed,
    Removed,
}
