//! What the API says is wrong with a machine.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{MachineStatus, Time};

/// From the worst to the mildest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ProblemKind {
    CriticalCheck,
    /// Its last full run failed.
    FailedRun,
    /// A step on its VM failed, or its first boot did.
    FailedGuest,
    Offline,
    FailedPatch,
    /// A key waits for a decision, or a declared machine's key is refused.
    Key,
    WarningCheck,
    Drift,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct MachineProblem {
    pub kind: ProblemKind,
    /// Like `the check web is critical`. Machines that have the same problem have the same summary.
    pub summary: String,
    /// What the run, the check or the hypervisor said. It can be empty, or have several lines.
    pub reason: String,
    /// `None` if that is not on record.
    #[schemars(with = "Option<Time>")]
    pub since: Option<Timestamp>,
}

impl MachineStatus {
    pub fn problem(&self, kind: ProblemKind) -> Option<&MachineProblem> {
        self.problems.iter().find(|problem| problem.kind == kind)
    }
}
