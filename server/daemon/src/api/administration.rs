//! What the API says about the server itself: who may use it, who did what, and its keys.

use fleetd_shared::job::JobId;
use fleetd_shared::names::NodeId;
use fleetd_shared::secret::Secret;
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Role, Scope, Time};

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct TokenRequest {
    pub name: String,
    pub role: Role,
    /// Sites or tags, for a planner, a viewer or an operator. Without it, the token is for the whole fleet.
    #[serde(default)]
    pub scope: Option<Scope>,
    #[serde(flatten)]
    pub life: TokenLife,
}

/// With neither field, a discovery token works until it is revoked, and any other for 90 days.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct TokenLife {
    pub life_ms: Option<u64>,
    pub never_expires: bool,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct TokenInfo {
    pub name: String,
    pub role: Role,
    #[serde(default)]
    pub scope: Option<Scope>,
    #[schemars(with = "Time")]
    pub created: Timestamp,
    #[schemars(with = "Option<Time>")]
    pub expires: Option<Timestamp>,
    /// A restore could not tell whether it had been revoked, so it works only once it is renewed.
    #[serde(default)]
    pub disabled: bool,
    /// Only in the answer that creates it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token: Option<Secret>,
}

/// One of the servers that share a store.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ServerInfo {
    pub name: String,
    /// The leader runs VM operations and schedules.
    pub leader: bool,
    /// Whether it is the one that answers.
    pub this: bool,
    pub linked: usize,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct BackupInfo {
    pub directory: String,
    #[schemars(with = "Option<Time>")]
    pub last: Option<Timestamp>,
    /// Why the last attempt failed.
    pub error: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Accept,
    Reject,
    Revoke,
    Delete,
    Join,
    Plan,
    Publish,
    Apply,
    Rollback,
    Reboot,
    Patch,
    /// A rollout put a machine back by itself.
    Undo,
    /// A rollout was paused, resumed or aborted.
    Rollout,
    Destroy,
    Exercise,
    /// An order for one VM.
    Vm,
    Run,
    Cancel,
    Maintenance,
    Token,
    SignIn,
    OpenSecret,
    Backup,
    Rotate,
    /// A test message was sent.
    Notify,
    /// A force push was accepted.
    Git,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct AuditEntry {
    /// Later entries have greater ids.
    pub id: String,
    #[schemars(with = "Time")]
    pub time: Timestamp,
    pub author: String,
    pub via: String,
    pub action: Action,
    /// A machine, a target, a token or a key.
    pub subject: String,
    pub detail: String,
    /// The machines that its target meant at the time, or the first of them. Empty if `subject` is the one machine.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub machines: Vec<NodeId>,
    /// Set if there were more than `machines` lists.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub all_machines: Option<MachineSet>,
}

/// Many machines, whose names the audit log keeps apart from its entries.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct MachineSet {
    pub count: usize,
    /// Entries of one day that have the same machines have the same key.
    pub key: String,
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct AuditQuery {
    /// Words that must all be in an entry, in either case, or name a machine that it touched. One in double quotes
    /// counts only as a whole word.
    pub search: String,
    /// An earlier answer's `next`.
    pub before: Option<String>,
    /// 100 without it, and 1000 at most.
    pub limit: Option<usize>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct AuditPage {
    /// The newest first.
    pub entries: Vec<AuditEntry>,
    /// Set if there may be more. A search can stop short of its limit, and go on from here.
    pub next: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct ScheduleInfo {
    pub name: String,
    /// For people to read.
    pub when: String,
    pub target: String,
    pub function: String,
    pub arguments: String,
    #[schemars(with = "Option<Time>")]
    pub next: Option<Timestamp>,
    pub last: Option<ScheduleRun>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ScheduleRun {
    #[schemars(with = "Time")]
    pub time: Timestamp,
    pub job: Option<JobId>,
    /// Why no job was started.
    pub error: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum RotatedKey {
    /// The one that agents pin.
    Server,
    /// The one that opens secrets.yaml.
    Secrets,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct RotationRequest {
    pub key: RotatedKey,
    /// Drops the former keys, and makes no new one.
    #[serde(default)]
    pub finish: bool,
    /// Finishes even though something still needs a former key.
    #[serde(default)]
    pub force: bool,
}

/// Fingerprints, or age recipients.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Rotation {
    pub current: String,
    pub former: Vec<String>,
}
