//! Every route of fleetd's own API. The server binds a handler to each, the CLI calls them, and the OpenAPI document
//! describes them. Consul's routes are not ours to define, and are listed with their answers in `http/consul.rs`.

use axum::http::Method;
use fleetd_provision::providers::SiteReport;
use fleetd_shared::job::JobId;
use serde_json::Value;

use super::endpoint::{Body, Download, Endpoint, Json, Lines, Path, Query, Text, route};
use super::*;

const ANYONE: Option<Role> = None;
const DISCOVERY: Option<Role> = Some(Role::Discovery);
const PLANNER: Option<Role> = Some(Role::Planner);
const VIEWER: Option<Role> = Some(Role::Viewer);
const OPERATOR: Option<Role> = Some(Role::Operator);
const ADMIN: Option<Role> = Some(Role::Admin);

// For machines, load balancers and Prometheus. These are also served without TLS.
pub const HEALTH: Endpoint<(), Text> = route(Method::GET, "/healthz", ANYONE, "Whether the server answers");
pub const READINESS: Endpoint<(), Text> = route(Method::GET, "/readyz", ANYONE, "Whether the server can do its work");
pub const OPENAPI: Endpoint<(), Json<Value>> = route(Method::GET, "/openapi.json", ANYONE, "This API, described");
pub const INSTALLER: Endpoint<(), Text> = route(Method::GET, "/install-agent.sh", ANYONE, "The agent's installer");
pub const AGENT_PROGRAM: Endpoint<Path<Digest>, Download> =
    route(Method::GET, "/agent/{checksum}", ANYONE, "The agent's program");
pub const DISCOVER_SERVICES: Endpoint<Query<ServiceFilter>, Json<Vec<TargetGroup>>> =
    route(Method::GET, "/sd", DISCOVERY, "Services, for Prometheus");
pub const DISCOVER_VMS: Endpoint<Query<VmFilter>, Json<Vec<TargetGroup>>> =
    route(Method::GET, "/sd/vms", DISCOVERY, "Every VM of the sites, for Prometheus");
pub const METRICS: Endpoint<(), Text> = route(Method::GET, "/metrics", DISCOVERY, "The server's metrics");

// Machines and their keys.
pub const STATUS: Endpoint<Query<StatusQuery>, Json<Status>> =
    route(Method::GET, "/v1/status", VIEWER, "Each machine, from its VM to its scrape targets");
pub const RESOLVE_NAME: Endpoint<Path<NodeId>, Json<NodeId>> =
    route(Method::GET, "/v1/names/{id}", VIEWER, "The id that a machine's short or long name means");
pub const MEMBERS: Endpoint<(), Json<Vec<Member>>> =
    route(Method::GET, "/v1/members", VIEWER, "Members, with their services and checks");
pub const INVENTORY: Endpoint<(), Json<Inventory>> =
    route(Method::GET, "/v1/inventory", VIEWER, "The fleet, and the other VMs of its sites");
pub const KEYS: Endpoint<(), Json<Vec<KeyInfo>>> = route(Method::GET, "/v1/keys", VIEWER, "Agents' keys");
pub const CHANGE_KEYS: Endpoint<Json<KeyChange>, Json<Vec<KeyChanged>>> =
    route(Method::POST, "/v1/keys", OPERATOR, "Accept, reject, revoke or delete keys");
pub const JOIN: Endpoint<Json<JoinRequest>, Json<Joining>> =
    route(Method::POST, "/v1/join", OPERATOR, "Invite an existing machine");
pub const MAINTENANCE: Endpoint<(), Json<Vec<Maintenance>>> =
    route(Method::GET, "/v1/maintenance", VIEWER, "What is in maintenance");
pub const CHANGE_MAINTENANCE: Endpoint<Json<MaintenanceRequest>, Json<Vec<Maintenance>>> =
    route(Method::POST, "/v1/maintenance", OPERATOR, "Begin or end maintenance");

// Changing the fleet.
pub const STORE_FILE: Endpoint<(Path<Digest>, Body), Json<()>> =
    route(Method::PUT, "/v1/files/{digest}", PLANNER, "Send one file of a fleet directory");
pub const STORE_FILES: Endpoint<Body, Json<()>> =
    route(Method::POST, "/v1/files", PLANNER, "Send small files of a fleet directory together, as a tar file");
pub const STORE_SNAPSHOT: Endpoint<Json<Manifest>, Json<Stored>> =
    route(Method::POST, "/v1/snapshots", PLANNER, "Send a fleet directory's list of files");
pub const PLAN: Endpoint<Json<Change>, Json<Plan>> =
    route(Method::POST, "/v1/plan", OPERATOR, "What an apply would change");
pub const PLAN_OFFLINE: Endpoint<Json<Change>, Json<OfflinePlan>> =
    route(Method::POST, "/v1/plan/offline", PLANNER, "How a snapshot differs for each machine, with nothing run");
pub const PUBLISH: Endpoint<Json<Change>, Json<Published>> =
    route(Method::POST, "/v1/publish", OPERATOR, "Make a snapshot the fleet's revision");
pub const APPLY: Endpoint<Json<ApplyRequest>, Json<Published>> =
    route(Method::POST, "/v1/apply", OPERATOR, "Publish a snapshot, and carry out its plan");
pub const REVISIONS: Endpoint<(), Json<Vec<HistoryEntry>>> =
    route(Method::GET, "/v1/revisions", VIEWER, "Revisions, the newest first");
pub const ROLLBACK: Endpoint<Json<RollbackRequest>, Json<Rollback>> =
    route(Method::POST, "/v1/rollback", OPERATOR, "Move machines to an earlier revision");
pub const DIFF: Endpoint<Query<DiffQuery>, Json<RevisionDiff>> =
    route(Method::GET, "/v1/diff", OPERATOR, "How the files of two revisions differ");
pub const REBOOT: Endpoint<Json<RebootRequest>, Json<Reboot>> =
    route(Method::POST, "/v1/reboot", OPERATOR, "Restart machines, one after another");
pub const PLAN_PATCH: Endpoint<Json<PatchRequest>, Json<PatchPlan>> =
    route(Method::POST, "/v1/patch/plan", OPERATOR, "Which packages a patch would update");
pub const PATCH: Endpoint<Json<PatchStart>, Json<RolloutInfo>> =
    route(Method::POST, "/v1/patch", OPERATOR, "Update machines' packages, one machine after another");
pub const RELEASE_PATCH: Endpoint<Json<PatchRelease>, Json<Vec<NodeId>>> = route(
    Method::POST,
    "/v1/patch/release",
    OPERATOR,
    "Let a window go on, though a patch has failed on these machines",
);
pub const PATCH_WINDOWS: Endpoint<(), Json<Vec<PatchWindowInfo>>> =
    route(Method::GET, "/v1/patch/windows", VIEWER, "The patch windows, and when each opens next");
pub const ROLLOUTS: Endpoint<(), Json<Vec<RolloutInfo>>> =
    route(Method::GET, "/v1/rollouts", VIEWER, "Recent rollouts, the oldest first");
pub const ROLLOUT: Endpoint<(Path<RolloutId>, Query<RolloutQuery>), Json<RolloutDetails>> =
    route(Method::GET, "/v1/rollouts/{id}", VIEWER, "How far a rollout is on each machine");
pub const STEER_ROLLOUT: Endpoint<(Path<RolloutId>, Json<RolloutAction>), Json<RolloutInfo>> =
    route(Method::POST, "/v1/rollouts/{id}", OPERATOR, "Pause, resume or abort a rollout");
pub const RECORD_PLAYBOOK: Endpoint<(Path<NodeId>, Json<Digest>), Json<()>> =
    route(Method::POST, "/v1/playbooks/{id}", OPERATOR, "Record that a machine's playbook has run");

// The branch that the server follows.
pub const GIT: Endpoint<(), Json<Option<GitStatus>>> =
    route(Method::GET, "/v1/git", VIEWER, "The followed branch and its latest commit, or null");
pub const FETCH_GIT: Endpoint<(), Json<GitStatus>> =
    route(Method::POST, "/v1/git/fetch", OPERATOR, "Fetch the branch now, and judge its latest commit again");
pub const APPROVE_COMMIT: Endpoint<Json<ApplyRequest>, Json<Published>> =
    route(Method::POST, "/v1/git/approve", OPERATOR, "Carry out a plan of the branch's latest commit");
pub const ACCEPT_FORCE_PUSH: Endpoint<Json<CommitChoice>, Json<GitStatus>> =
    route(Method::POST, "/v1/git/accept", OPERATOR, "Go on following the branch after a force push");

// VMs and their sites.
pub const DESTROY: Endpoint<Json<DestroyRequest>, Json<Vec<VmInfo>>> =
    route(Method::POST, "/v1/destroy", OPERATOR, "Destroy VMs");
pub const ORDER_VM: Endpoint<(Path<NodeId>, Json<VmOrder>), Json<VmInfo>> =
    route(Method::POST, "/v1/vms/{id}", OPERATOR, "Switch, move, snapshot, restore, rename or forget a VM");
pub const VM_ADDRESSES: Endpoint<Path<NodeId>, Json<Vec<IpAddr>>> =
    route(Method::GET, "/v1/vms/{id}/addresses", VIEWER, "A VM's addresses");
pub const VM_SNAPSHOTS: Endpoint<Path<NodeId>, Json<Vec<SnapshotInfo>>> =
    route(Method::GET, "/v1/vms/{id}/snapshots", VIEWER, "A VM's snapshots");
pub const UNMANAGED: Endpoint<Json<SiteQuery>, Json<Vec<Unmanaged>>> =
    route(Method::POST, "/v1/unmanaged", VIEWER, "The sites' VMs that fleetd did not make");
pub const DOCTOR: Endpoint<Json<SiteQuery>, Json<BTreeMap<String, SiteReport>>> =
    route(Method::POST, "/v1/doctor", OPERATOR, "Test the sites");
pub const EXERCISE: Endpoint<(Path<String>, Json<ExerciseRequest>), Json<ExerciseInfo>> =
    route(Method::POST, "/v1/exercises/{site}", OPERATOR, "Take a scratch guest through every operation at a site");
pub const SHOW_EXERCISE: Endpoint<(Path<String>, Query<ExerciseQuery>), Json<ExerciseInfo>> =
    route(Method::GET, "/v1/exercises/{site}", OPERATOR, "A site's latest exercise");
pub const CANCEL_EXERCISE: Endpoint<Path<String>, Json<ExerciseInfo>> =
    route(Method::DELETE, "/v1/exercises/{site}", OPERATOR, "End an exercise early, and remove its guest");

// Jobs.
pub const CALL: Endpoint<Json<CallRequest>, Lines<CallEvent>> =
    route(Method::POST, "/v1/call", OPERATOR, "Run a function on machines, and follow it");
pub const JOBS: Endpoint<Query<JobQuery>, Json<Vec<JobInfo>>> =
    route(Method::GET, "/v1/jobs", VIEWER, "Recent jobs, the oldest first");
pub const JOB: Endpoint<(Path<JobId>, Query<JobScope>), Json<JobDetails>> =
    route(Method::GET, "/v1/jobs/{id}", VIEWER, "What a job came to on each machine");
pub const CANCEL_JOB: Endpoint<Path<JobId>, Json<JobInfo>> =
    route(Method::POST, "/v1/jobs/{id}/cancel", OPERATOR, "End a job");
pub const CHANGES: Endpoint<Query<ChangesQuery>, Json<Changes>> =
    route(Method::GET, "/v1/changes", VIEWER, "What state runs have changed on machines");
pub const SCHEDULES: Endpoint<(), Json<Vec<ScheduleInfo>>> =
    route(Method::GET, "/v1/schedules", VIEWER, "The jobs that start by the clock");

// The server itself.
pub const INFO: Endpoint<(), Json<Info>> =
    route(Method::GET, "/v1/info", VIEWER, "The server's keys and addresses, and who is asking");
pub const AUDIT: Endpoint<Query<AuditQuery>, Json<AuditPage>> =
    route(Method::GET, "/v1/audit", VIEWER, "Who did what, the newest first");
pub const DESTINATIONS: Endpoint<(), Json<Vec<DestinationStatus>>> =
    route(Method::GET, "/v1/notify", VIEWER, "How the deliveries to each destination stand");
pub const TEST_DESTINATIONS: Endpoint<Json<NotifyTestRequest>, Json<Vec<NotifyTest>>> =
    route(Method::POST, "/v1/notify/test", OPERATOR, "Send a test message to the destinations");
pub const TOKENS: Endpoint<(), Json<Vec<TokenInfo>>> = route(Method::GET, "/v1/tokens", ADMIN, "Tokens");
pub const CREATE_TOKEN: Endpoint<Json<TokenRequest>, Json<TokenInfo>> =
    route(Method::POST, "/v1/tokens", ADMIN, "Make a token");
pub const RENEW_TOKEN: Endpoint<(Path<String>, Json<TokenLife>), Json<TokenInfo>> =
    route(Method::POST, "/v1/tokens/{name}/renew", ADMIN, "Give a token a new time of expiry");
pub const REVOKE_TOKEN: Endpoint<Path<String>, Json<()>> =
    route(Method::DELETE, "/v1/tokens/{name}", ADMIN, "Revoke a token, and end its sessions");
pub const SEAL_SECRET: Endpoint<Json<SealRequest>, Json<Sealed>> =
    route(Method::POST, "/v1/secrets/seal", OPERATOR, "Encrypt a value, which the caller's scope may then use");
pub const OIDC_PROVIDER: Endpoint<(), Json<Option<ProviderInfo>>> =
    route(Method::GET, "/v1/sign-in", ANYONE, "The provider that people sign in through, if there is one");
pub const SIGN_IN: Endpoint<Json<SignInRequest>, Json<SignedIn>> =
    route(Method::POST, "/v1/sign-in", ANYONE, "Exchange the code from a person's browser for a sign-in");
pub const SIGN_OUT: Endpoint<Json<Secret>, Json<()>> =
    route(Method::POST, "/v1/sign-out", ANYONE, "End the sign-in that has this secret");
pub const SIGN_INS: Endpoint<(), Json<Vec<SignInInfo>>> =
    route(Method::GET, "/v1/sign-ins", ADMIN, "Who is signed in through the provider");
pub const END_SIGN_INS: Endpoint<Path<String>, Json<Vec<SignInInfo>>> =
    route(Method::DELETE, "/v1/sign-ins/{name}", ADMIN, "End a person's sign-ins, or one by its id");
pub const OPEN_SECRET: Endpoint<Json<Sealed>, Json<Secret>> =
    route(Method::POST, "/v1/secrets/open", ADMIN, "Decrypt a value of secrets.yaml");
pub const BACKUP: Endpoint<(), Download> = route(Method::POST, "/v1/backup", ADMIN, "A backup, not encrypted");
pub const ROTATE: Endpoint<Json<RotationRequest>, Json<Rotation>> =
    route(Method::POST, "/v1/rotate", ADMIN, "Begin or finish the rotation of a key");
