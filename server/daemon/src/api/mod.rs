//! The JSON of the HTTP API. The routes are declared in `routes.rs`, and served by `http/`.

mod access;
mod administration;
mod catalog;
mod changes;
pub mod endpoint;
mod git;
mod jobs;
mod nodes;
mod notify;
mod patches;
mod people;
mod problems;
mod review;
mod rollouts;
pub mod routes;
mod update_words;
pub mod words;

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use fleetd_provision::exercise::Trial;
use fleetd_provision::plan::{Settings, UnmanagedGuest};
use fleetd_provision::providers::GuestId;
use fleetd_provision::vm::GuestKind;
use fleetd_provision::vm::{Snapshot, SnapshotName};
use fleetd_shared::address::HostPort;
use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::digest::{Content, Digest};
use fleetd_shared::edition::Edition;
use fleetd_shared::identity::Fingerprint;
use fleetd_shared::names::NodeId;
use fleetd_shared::patch::PendingUpdates;
use fleetd_shared::secret::Secret;
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::access::{Caller, PERSON_MARK, Role, Scope, ScopeLimit};
pub use self::administration::{
    Action, AuditEntry, AuditPage, AuditQuery, BackupInfo, MachineSet, RotatedKey, Rotation, RotationRequest,
    ScheduleInfo, ScheduleRun, ServerInfo, TokenInfo, TokenLife, TokenRequest,
};
pub use self::catalog::{
    Inventory, InventoryHost, Liveness, Maintenance, MaintenanceRequest, Member, ServiceFilter, TargetGroup, VmFilter,
};
pub use self::changes::{
    ApplyRequest, Change, Checkout, DiffQuery, FileChange, FileDiff, HistoryEntry, NetworkPlan, Plan, PlaybookPlan,
    Published, RevisionDiff, RevisionInfo, Rollback, RollbackRequest,
};
pub use self::git::{
    AppliedCommit, Commit, CommitChoice, CommitState, FetchFailure, FollowMode, FollowedBranch, GitStatus, LatestCommit,
};
pub use self::jobs::{
    CallEvent, CallRequest, Cause, Changes, ChangesQuery, Drift, JobDetails, JobInfo, JobQuery, JobScope, Outcome,
    RunSummary, StateChange, Tally,
};
pub use self::nodes::NodePlan;
pub use self::notify::{DeliveryError, DestinationStatus, NotifyTest, NotifyTestRequest, WaitingMessage};
pub use self::patches::{
    LastPatch, MachinePatch, PatchPlan, PatchRelease, PatchRequest, PatchResult, PatchStart, PatchWindowInfo,
};
pub use self::people::{
    ProviderInfo, SIGN_IN_PAGE, SIGN_IN_PREFIX, SignInInfo, SignInPlace, SignInRequest, SignedIn, code_prefix,
    is_sign_in,
};
pub use self::problems::{MachineProblem, ProblemKind};
pub use self::review::{Declaration, Difference, Guess, OfflinePlan, Part, SharedDifferences};
pub use self::rollouts::{
    MemberState, Phase, PlannedHook, Reboot, RebootRequest, RolloutAction, RolloutDetails, RolloutId, RolloutInfo,
    RolloutKind, RolloutMember, RolloutOptions, RolloutQuery, RolloutState, RolloutTally, Safeguards, Sequence, Undo,
};

pub const SUDO_USER_HEADER: &str = "fleetd-sudo-user";
/// Something that the caller should know, whatever the request was.
pub const NOTICE_HEADER: &str = "fleetd-notice";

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
    /// The keys that backups are encrypted to, unless others are named.
    #[serde(default)]
    pub backup_recipients: Vec<String>,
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
    /// The server sets it when it takes the list in. Those of 0.1.0 have none.
    #[serde(default)]
    #[schemars(skip)]
    pub edition: Edition,
    /// The server sets this too.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(skip)]
    pub limit: Option<ScopeLimit>,
    pub files: BTreeMap<String, Entry>,
    /// Those under `states/`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub empty_folders: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Entry {
    #[serde(flatten)]
    pub content: Content,
    /// The path that its author knows, if it came from another root.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<String>,
    /// The permission bits of a file under `states/`, unless they are 0644.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mode: Option<u32>,
}

/// The answer to a manifest: its digest, or else the files that must be sent first.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Stored {
    pub snapshot: Option<Digest>,
    pub missing: Vec<Digest>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum VmOrder {
    Start,
    /// Asks the guest to shut down, and fails if it does not in time.
    Stop,
    Reboot,
    /// Cuts the power at once, even during a run.
    ForceStop,
    ForceReboot,
    /// The VM and its key stay.
    Forget,
    Rename(NodeId),
    /// Passes over a first boot that failed, or a disk whose new room is not in use.
    Continue,
    /// To this node.
    Migrate(String),
    Snapshot {
        name: SnapshotName,
        #[serde(default)]
        description: String,
    },
    DeleteSnapshot(String),
    /// Puts its disks back as this snapshot has them, and gives it the revision that it had then.
    Restore(String),
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct SnapshotInfo {
    #[serde(flatten)]
    pub snapshot: Snapshot,
    /// That of the last run before it, if that is known.
    pub revision: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ExerciseRequest {
    /// The working copy that declares the site.
    pub snapshot: Digest,
    pub template: Option<String>,
    /// Without it, the answer only says what would be created.
    #[serde(default)]
    pub start: bool,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ExerciseQuery {
    /// How many trials an earlier answer had, to wait a moment for another.
    pub after: Option<usize>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ExerciseInfo {
    pub creates: Vec<String>,
    /// Those that have ended.
    pub trials: Vec<Trial>,
    pub is_over: bool,
    /// Whether the scratch guest may still exist.
    pub has_guest: bool,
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
    /// The fleet's own VMs that no backup job of the site takes.
    #[serde(default)]
    pub not_backed_up: Vec<NodeId>,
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
    #[serde(default)]
    pub kind: GuestKind,
    pub site: String,
    pub node: Option<String>,
    #[serde(rename = "vmid")]
    pub guest_id: Option<GuestId>,
    /// The hypervisor's own identity for it.
    pub uuid: Option<String>,
    pub instance: String,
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
    /// When its agent was last heard, if it is not `alive`. Its checks, grains and updates are as of then.
    #[schemars(with = "Option<Time>")]
    pub last_seen: Option<Timestamp>,
    /// Those that the fleet file declares.
    #[serde(default)]
    pub tags: Vec<String>,
    /// What is wrong with it, the worst first. A failed run stays here until a run succeeds, whatever the stage.
    #[serde(default)]
    pub problems: Vec<MachineProblem>,
    /// The revision that it is to have. That of `last_run` is the one that it has.
    pub revision: Option<u64>,
    pub last_run: Option<RunSummary>,
    /// The unfinished rollout that it is a part of.
    pub rollout: Option<RolloutId>,
    /// The fields of its VM whose changes wait for a restart.
    #[serde(default)]
    pub pending_reboot: Vec<String>,
    /// Why its last snapshot, migration or restore failed, if that left the guest as it was.
    pub failed_order: Option<String>,
    pub drift: Option<Drift>,
    /// What its packages have pending. `None` is unknown, as with an agent of 0.1.0.
    pub updates: Option<PendingUpdates>,
    pub last_patch: Option<LastPatch>,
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

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct SealRequest {
    pub value: Secret,
    /// As in secrets.yaml.
    pub recipients: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Sealed {
    /// An armored age file.
    pub sealed: String,
}
