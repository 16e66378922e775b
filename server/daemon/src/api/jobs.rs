//! What the API says about jobs: calls, their results, and what runs have changed.

use std::collections::BTreeMap;

use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::digest::Digest;
use fleetd_shared::job::{JobId, Stream};
use fleetd_shared::names::NodeId;
use fleetd_shared::state::{Call, Returned, StateResult};
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{RolloutId, RolloutInfo, RolloutOptions, Time};

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct CallRequest {
    pub target: String,
    #[serde(flatten)]
    pub call: Call,
    /// A working copy to use in place of each machine's revision.
    pub snapshot: Option<Digest>,
    /// For each machine, from when its turn comes.
    pub timeout_ms: Option<u64>,
    /// Runs the states of a working copy that is another fleet's.
    #[serde(default)]
    pub force: bool,
    /// Variables that were given before, and that the working copy leaves out on purpose.
    #[serde(default)]
    pub drop_vars: Vec<String>,
    /// With `batch`, the job is a rollout: after a failure, no further machine starts.
    #[serde(flatten)]
    pub options: RolloutOptions,
    /// Asks for `Output` and `State` events.
    #[serde(default)]
    pub live: bool,
}

impl CallRequest {
    pub fn new(target: &str, call: Call) -> Self {
        let options = RolloutOptions::default();
        Self {
            target: target.into(),
            call,
            snapshot: None,
            timeout_ms: None,
            force: false,
            drop_vars: Vec::new(),
            options,
            live: false,
        }
    }
}

/// One line of a call's answer. `Started` comes first, and each target ends with one `Returned`.
///
/// A reader that falls behind gets no more `Output` or `State` from that machine. Its outcome still has everything.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum CallEvent {
    /// A ping, or a question that changes nothing, is no job.
    Started {
        job: Option<JobId>,
        rollout: Option<RolloutId>,
        targets: Vec<NodeId>,
        working_copy_differs: bool,
    },
    /// Whole lines. A notice that an answer is from what is stored comes even without `live`.
    Output {
        id: NodeId,
        stream: Stream,
        text: String,
    },
    State {
        id: NodeId,
        result: Box<StateResult>,
    },
    Returned {
        id: NodeId,
        outcome: Outcome,
    },
    /// Comes last, if the job's rollout did not succeed.
    Stopped(Box<RolloutInfo>),
}

/// Why a job ran.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// A machine's first run, once its key was accepted
    Accept,
    /// The run at every boot
    Boot,
    /// `fleetd apply` or `fleetd rollback`
    Apply,
    /// A check for drift
    Drift,
    /// A schedule of the fleet file
    Schedule,
    /// `fleetd patch`, or a patch window
    Patch,
    /// `rollout.pre` or `rollout.post`
    Hook,
    /// `fleetd call`, `run`, `reboot` or `upgrade-agents`
    #[default]
    Call,
}

impl Cause {
    /// Whether a machine's reconciler starts such a run. Any other is a part of one of the fleet's jobs.
    pub(crate) fn is_own(self) -> bool {
        matches!(self, Self::Accept | Self::Boot | Self::Apply | Self::Drift)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct JobInfo {
    pub id: JobId,
    #[serde(default)]
    pub cause: Cause,
    pub function: String,
    /// For people to read, with secrets masked. It is shortened in lists, and in a machine's history.
    pub arguments: String,
    pub target: String,
    pub author: String,
    /// For one machine's state run, unless it ran a working copy.
    pub revision: Option<u64>,
    pub rollout: Option<RolloutId>,
    #[schemars(with = "Time")]
    pub started: Timestamp,
    /// Set once it has ended.
    pub duration_ms: Option<u64>,
    pub cancelled: bool,
    #[serde(flatten)]
    pub tally: Tally,
}

/// A job's machines, by how far they are.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Tally {
    pub awaited: usize,
    pub succeeded: usize,
    /// With those that gave no answer.
    pub failed: usize,
    /// Those that never began it, because it was cancelled or an earlier batch failed.
    #[serde(default)]
    pub skipped: usize,
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct JobQuery {
    /// This machine's own history, which outlasts the list of the fleet's recent jobs.
    pub machine: Option<NodeId>,
    pub cause: Option<Cause>,
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct JobScope {
    /// Only this machine's part, from its own history.
    pub machine: Option<NodeId>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct JobDetails {
    #[serde(flatten)]
    pub job: JobInfo,
    /// `None` for a machine whose result is still awaited.
    pub results: BTreeMap<NodeId, Option<Outcome>>,
    /// States that a machine's history counts and does not list: those that changed nothing, and any past its limit.
    #[serde(default)]
    pub unlisted_states: usize,
}

/// What a job came to on one machine.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Value {
        value: Value,
        success: bool,
    },
    States(Vec<StateResult>),
    /// Its states did not compile.
    Mistakes(Vec<Diagnostic>),
    Error(String),
    /// With the reason.
    NoAnswer(String),
    /// The job was stopped before this machine's turn.
    Skipped(String),
}

impl Outcome {
    pub fn succeeded(&self) -> bool {
        match self {
            Self::Value { success, .. } => *success,
            Self::States(results) => !results.iter().any(StateResult::failed),
            Self::Mistakes(_) | Self::Error(_) | Self::NoAnswer(_) | Self::Skipped(_) => false,
        }
    }

    /// Empty for anything but a state run.
    pub fn states(&self) -> &[StateResult] {
        if let Self::States(results) = self { results } else { &[] }
    }
}

impl From<Returned> for Outcome {
    fn from(returned: Returned) -> Self {
        match returned {
            Returned::Value(value) => Self::Value { value, success: true },
            Returned::Unsuccessful(value) | Returned::Incomplete { value, .. } => Self::Value { value, success: false },
            Returned::Error(error) => Self::Error(error),
        }
    }
}

impl<E: ToString> From<Result<Value, E>> for Outcome {
    fn from(result: Result<Value, E>) -> Self {
        match result {
            Ok(value) => Self::Value { value, success: true },
            Err(error) => Self::Error(error.to_string()),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RunSummary {
    pub revision: u64,
    #[schemars(with = "Time")]
    pub finished: Timestamp,
    pub states: usize,
    pub changed: usize,
    pub failed: usize,
    /// The first few failures, or why nothing ran.
    pub errors: Vec<String>,
    pub job: Option<JobId>,
}

/// What the last check at the interval found.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Drift {
    #[schemars(with = "Time")]
    pub checked: Timestamp,
    /// The number of states that were not as declared, or that could not be judged.
    pub states: usize,
    /// The first few of them.
    pub ids: Vec<String>,
    /// Whether the check also put them right.
    pub enforced: bool,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ChangesQuery {
    pub target: String,
    /// Only changes to this file, or to what is in this folder.
    pub path: Option<String>,
    /// Only changes that are at most this old.
    pub since_ms: Option<u64>,
}

/// One state that changed something on a machine.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct StateChange {
    pub machine: NodeId,
    #[schemars(with = "Time")]
    pub time: Timestamp,
    pub job: JobId,
    pub cause: Cause,
    /// Who started the run. For a run that nobody started, such as that at boot, who published its revision.
    pub author: String,
    pub revision: Option<u64>,
    /// The revision's message.
    pub message: Option<String>,
    pub result: StateResult,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Changes {
    /// The oldest first.
    pub changes: Vec<StateChange>,
    /// How many older ones are left out, because the answer has a limit.
    pub left_out: usize,
}
