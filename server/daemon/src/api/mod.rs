//! The JSON of the HTTP API. The routes are declared in `routes.rs`, and served by `http/`.

mod administration;
mod catalog;
pub mod endpoint;
pub mod routes;
pub mod words;

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use fleetd_provision::fleet::Playbook;
use fleetd_provision::plan::{PlanOptions, Settings, UnmanagedGuest, VmPlan};
use fleetd_provision::providers::GuestId;
use fleetd_shared::address::HostPort;
use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::digest::{Content, Digest};
use fleetd_shared::identity::Fingerprint;
use fleetd_shared::job::{Batch, JobId, Stream};
use fleetd_shared::names::NodeId;
use fleetd_shared::secret::Secret;
use fleetd_shared::state::{Call, StateResult};
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use self::administration::{
    Action, AuditEntry, AuditPage, AuditQuery, BackupInfo, Caller, Role, RotatedKey, Rotation, RotationRequest,
    ScheduleInfo, ScheduleRun, ServerInfo, TokenInfo, TokenRequest,
};
pub use self::catalog::{
    Inventory, InventoryHost, Liveness, Maintenance, MaintenanceRequest, Member, ServiceFilter, TargetGroup, VmFilter,
};

pub const SUDO_USER_HEADER: &str = "fleetd-sudo-user";

// Describes a `Timestamp`, which has no schema of its own.
#[derive(JsonSchema)]
#[schemars(inline, extend("format" = "date-time"))]
struct Time(#[expect(dead_code)] String);

/// The body of every answer that is not a success.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Failure {
    pub error: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub diagnostics: Vec<Diagnostic>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Info {
    pub version: String,
    /// The fingerprint that agents pin.
    pub key: Fingerprint,
    /// Those that still work, during a rotation.
    pub former_keys: Vec<Fingerprint>,
    pub fleet_id: String,
    pub listen: SocketAddr,
    pub https: SocketAddr,
    /// The fingerprint that `fleetd login` pins.
    pub https_key: Fingerprint,
    pub data_dir: String,
    /// `embedded`, or the database's URL without its password.
    pub store: String,
    pub servers: Vec<ServerInfo>,
    /// Set if this server makes backups by the clock.
    pub backups: Option<BackupInfo>,
    pub caller: Caller,
    pub age_recipient: String,
    pub former_age_recipients: Vec<String>,
    pub ssh_key: Option<String>,
    /// The architectures that the server has an agent for.
    pub agents: Vec<String>,
    pub linked: usize,
    /// Set for `fleetd dev`, whose keys go when it stops.
    pub temporary: bool,
    /// The newest revision.
    pub revision: Option<RevisionInfo>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RevisionInfo {
    pub number: u64,
    pub snapshot: Digest,
    pub fleet: Option<String>,
    pub author: String,
    pub commit: Option<String>,
    #[schemars(with = "Time")]
    pub time: Timestamp,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct HistoryEntry {
    #[serde(flatten)]
    pub revision: RevisionInfo,
    /// How many converge to it.
    pub machines: usize,
}

/// Without `machines`, this only says what would move. With them, they must be what that answer listed.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct RollbackRequest {
    pub revision: u64,
    pub target: Option<String>,
    pub machines: Option<Vec<NodeId>>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Rollback {
    pub revision: RevisionInfo,
    pub machines: Vec<NodeId>,
    /// Declared machines that stay where they are, because the revision does not declare them.
    pub left: Vec<NodeId>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum KeyState {
    Accepted,
    Pending,
    /// A second key for an id that is taken.
    Denied,
    Rejected,
    Revoked,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct KeyInfo {
    pub id: NodeId,
    pub fingerprint: Fingerprint,
    pub state: KeyState,
    /// What its token shows it to be, such as "VM 100 on pve-01".
    pub proof: Option<String>,
    /// Set for a key that claims a declared VM's name and showed no token.
    pub needs_fingerprint: bool,
    pub from: IpAddr,
    #[schemars(with = "Time")]
    pub first_seen: Timestamp,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum KeyAction {
    Accept,
    Reject,
    Revoke,
    Delete,
}

/// Keys are named by fingerprint, so that what changes is what the operator was shown.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct KeyChange {
    pub action: KeyAction,
    pub keys: Vec<(NodeId, Fingerprint)>,
    /// Whether the operator typed the fingerprint.
    #[serde(default)]
    pub vouched: bool,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct KeyChanged {
    pub id: NodeId,
    pub error: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct JoinRequest {
    pub id: NodeId,
    /// What the machine should dial, in place of `fleet.server`.
    pub address: Option<HostPort>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Joining {
    pub id: NodeId,
    pub servers: Vec<HostPort>,
    pub server_key: Fingerprint,
    pub token: Secret,
    #[schemars(with = "Time")]
    pub expires: Timestamp,
    /// Installs and starts the agent. `None` if the server has no agent to hand out.
    pub command: Option<String>,
}

/// A fleet directory's list of files. Its JSON is a blob too, and that blob's digest names the snapshot.
#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Manifest {
    pub files: BTreeMap<String, Entry>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Entry {
    #[serde(flatten)]
    pub content: Content,
    /// The path that its author knows, if it came from another root.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<String>,
}

/// The answer to a manifest: its digest, or else the files that must be sent first.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Stored {
    pub snapshot: Option<Digest>,
    pub missing: Vec<Digest>,
}

/// A working copy, and the machines that a request is about. With no target and no site, that is all of them.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Rollout {
    pub snapshot: Digest,
    pub target: Option<String>,
    pub site: Option<String>,
    pub commit: Option<String>,
    #[serde(default)]
    pub force: bool,
    #[serde(default)]
    #[serde(rename = "wishes")]
    pub options: PlanOptions,
    /// Variables that the revision in use got from `--var` or `--var-file`, and that are now left out on purpose.
    #[serde(default)]
    pub drop_vars: Vec<String>,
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
    pub warnings: Vec<Diagnostic>,
    /// Stands for the VM changes. `apply` refuses to go on if they are no longer these.
    pub digest: Digest,
}

impl Plan {
    /// For `PlanOptions::nodes`, so that the apply puts each VM where the plan said.
    pub fn chosen_nodes(&self) -> BTreeMap<NodeId, String> {
        self.vms.iter().filter_map(|vm| Some((vm.id.clone(), vm.node.clone()?))).collect()
    }

    /// Covers what is to be changed, and not how far an unfinished operation has come.
    pub fn digest_of<'a>(vms: impl IntoIterator<Item = &'a VmPlan>) -> Digest {
        Digest::of(vms.into_iter().filter_map(|vm| Some(vm.intent?.to_string())).collect::<String>())
    }
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ApplyRequest {
    #[serde(flatten)]
    pub rollout: Rollout,
    pub plan: Digest,
    /// The VMs whose destructive changes are confirmed. Any other's are left undone.
    #[serde(default)]
    pub destroy: Vec<NodeId>,
    /// If it is set, nothing is done unless this is still the newest revision.
    #[serde(default)]
    pub newest: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Published {
    pub revision: u64,
    pub machines: Vec<NodeId>,
    pub warnings: Vec<Diagnostic>,
    /// The sites whose networks could not be created, and whose VMs were therefore left alone, with the reasons.
    pub blocked: BTreeMap<String, String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum VmOrder {
    Start,
    Stop,
    Reboot,
    /// The VM and its key stay.
    Forget,
    Rename(NodeId),
}

/// The sites of a working copy, or else of the published revision.
#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct SiteQuery {
    pub snapshot: Option<Digest>,
    pub site: Option<String>,
    /// The names or ids of unmanaged VMs whose settings are wanted, or `*`.
    pub inspect: Vec<String>,
}

impl SiteQuery {
    pub(crate) fn covers(&self, site: &str) -> bool {
        self.site.as_ref().is_none_or(|only| only == site)
    }
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Unmanaged {
    pub site: String,
    pub vms: Vec<UnmanagedVm>,
    /// Why the site could not be listed.
    pub error: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct UnmanagedVm {
    #[serde(flatten)]
    pub guest: UnmanagedGuest,
    pub settings: Option<Settings>,
    /// Why it cannot be imported.
    pub obstacle: Option<String>,
}

/// Without `instances`, this only lists what the target would destroy.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct DestroyRequest {
    pub target: String,
    pub site: Option<String>,
    pub instances: Option<Vec<String>>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct VmInfo {
    pub id: NodeId,
    pub site: String,
    pub node: Option<String>,
    #[serde(rename = "vmid")]
    pub guest_id: Option<GuestId>,
    pub instance: String,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct CallRequest {
    pub target: String,
    #[serde(flatten)]
    pub call: Call,
    /// A working copy to use in place of each machine's revision.
    pub snapshot: Option<Digest>,
    /// For each machine, from when its turn comes.
    pub timeout_ms: Option<u64>,
    #[serde(default)]
    pub force: bool,
    /// After a failure in a batch, no further machine starts.
    pub batch: Option<Batch>,
    /// Asks for `Output` and `State` events.
    #[serde(default)]
    pub live: bool,
}

impl CallRequest {
    pub fn new(target: &str, call: Call) -> Self {
        Self { target: target.into(), call, snapshot: None, timeout_ms: None, force: false, batch: None, live: false }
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
        targets: Vec<NodeId>,
        working_copy_differs: bool,
    },
    /// Whole lines.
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
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct JobInfo {
    pub id: JobId,
    pub function: String,
    /// For people to read: shortened, and with secrets masked.
    pub arguments: String,
    pub target: String,
    pub author: String,
    #[schemars(with = "Time")]
    pub started: Timestamp,
    pub cancelled: bool,
    #[serde(flatten)]
    pub tally: Tally,
}

/// A job's machines, by how far they are.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Tally {
    pub awaited: usize,
    pub succeeded: usize,
    /// With those that were offline or skipped.
    pub failed: usize,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct JobDetails {
    #[serde(flatten)]
    pub job: JobInfo,
    /// `None` for a machine whose result is still awaited.
    pub results: BTreeMap<NodeId, Option<Outcome>>,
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
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct StatusQuery {
    pub target: Option<String>,
    /// An earlier answer's `version`, to wait a moment for a change.
    pub after: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Status {
    /// Pass this as `after` to wait for the next change.
    pub version: u64,
    pub machines: Vec<MachineStatus>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct MachineStatus {
    pub id: NodeId,
    pub stage: Stage,
    /// More about the stage, such as why it is `failed`.
    pub detail: Option<String>,
    pub vm: Option<VmInfo>,
    pub address: Option<IpAddr>,
    pub key: Option<KeyState>,
    pub agent: Option<Liveness>,
    pub revision: Option<u64>,
    pub last_run: Option<RunSummary>,
    pub drift: Option<Drift>,
    /// What Prometheus is told to scrape.
    pub targets: Vec<String>,
    pub notes: Vec<String>,
}

/// How far a machine is on the way from its declaration to being scraped.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    Declared,
    Cloning,
    Configuring,
    Booting,
    WaitingForKey,
    Applying,
    Ready,
    Failed,
    Offline,
    /// Its key is rejected, denied or revoked.
    Refused,
    /// fleetd switched it off.
    Stopped,
    Destroying,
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
pub struct Sealed {
    /// An armored age file.
    pub sealed: String,
}
