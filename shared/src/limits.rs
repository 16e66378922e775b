//! Every limit on input, queues and waiting. `docs/security.md` has the same table, and a test keeps them equal.

use std::time::Duration;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// One row of the table of limits.
pub struct Limit {
    pub what: &'static str,
    pub value: String,
}

macro_rules! limits {
    ($($(#[doc = $what:literal])+ $name:ident: $type:ty = $value:expr => $show:ident;)*) => {
        $($(#[doc = $what])+ pub const $name: $type = $value;)*

        pub fn table() -> Vec<Limit> {
            vec![$(Limit { what: concat!($($what),+).trim(), value: $show($name) }),*]
        }
    };
}

limits! {
    /// Length of a machine's id
    ID_LENGTH: usize = 253 => count;
    /// A message from an agent whose key is not accepted
    UNADMITTED_FRAME: usize = 2 * KIB => bytes;
    /// A message from an accepted agent
    AGENT_FRAME: usize = 8 * MIB => bytes;
    /// A message from the server
    SERVER_FRAME: usize = 64 * MIB => bytes;
    /// Handshakes that the server works on at once
    HANDSHAKES: usize = 512 => count;
    /// Handshakes, and HTTP connections, at once from one address other than loopback
    SLOTS_PER_ADDRESS: usize = 64 => count;
    /// Further HTTP connections from one address that may read discovery
    ADMITTED_PER_ADDRESS: usize = 256 => count;
    /// Time for a handshake and its greeting
    HANDSHAKE_TIME: Duration = Duration::from_secs(20) => time;
    /// Pending and denied keys that no token proves
    UNPROVEN_KEYS: usize = 1000 => count;
    /// Pending and denied keys for one id
    UNPROVEN_KEYS_PER_ID: usize = 4 => count;
    /// Life of an enrolment token, from power-on or `fleetd join`
    TOKEN_LIFE: Duration = Duration::from_secs(3600) => time;
    /// Life of the token of a VM that is installed from an ISO
    INSTALL_TIME: Duration = Duration::from_secs(6 * 3600) => time;
    /// One machine's grains
    GRAINS: usize = 256 * KIB => bytes;
    /// Services on one machine
    SERVICES: usize = 128 => count;
    /// One service, as JSON
    SERVICE: usize = 8 * KIB => bytes;
    /// Health checks on one machine
    CHECKS: usize = 128 => count;
    /// Of those, checks outside any service
    MACHINE_CHECKS: usize = 16 => count;
    /// Characters kept of a check's output
    CHECK_OUTPUT: usize = 1000 => count;
    /// Addresses, and `node_meta` entries, that one machine reports
    ADDRESSES: usize = 64 => count;
    /// Characters kept of why a machine needs a reboot
    REBOOT_REASON: usize = 200 => count;
    /// A file in `services.d`
    SERVICE_FILE: usize = 256 * KIB => bytes;
    /// Files in a revision
    REVISION_FILES: usize = 50_000 => count;
    /// One file in a revision, or one download
    FILE: usize = 4096 * MIB => bytes;
    /// A file that is sent to the server together with others; a larger one goes alone
    BATCHED_FILE: usize = 256 * KIB => bytes;
    /// Files that are sent to the server together
    FILE_BATCH: usize = 4 * MIB => bytes;
    /// Revisions kept, besides those in use
    REVISIONS: usize = 100 => count;
    /// Files in a commit that the server follows, with its submodules
    GIT_FILES: usize = 200_000 => count;
    /// Those files together
    GIT_CHECKOUT: usize = 8192 * MIB => bytes;
    /// Submodules of that commit, with theirs
    GIT_SUBMODULES: usize = 200 => count;
    /// Time for one fetch or checkout by the server
    GIT_TIME: Duration = Duration::from_secs(600) => time;
    /// A request from a git host's webhook
    GIT_WEBHOOK: usize = 25 * MIB => bytes;
    /// A YAML file or a template, before and after rendering
    TEXT: usize = 16 * MIB => bytes;
    /// A Terraform state that is imported
    TERRAFORM_STATE: usize = 64 * MIB => bytes;
    /// Nesting of YAML, data and expressions
    DEPTH: usize = 100 => count;
    /// Values in one YAML document or template value, with aliases expanded
    VALUES: usize = 1_000_000 => count;
    /// Steps in rendering one template
    TEMPLATE_STEPS: usize = 20_000_000 => count;
    /// Memory for rendering one template
    TEMPLATE_MEMORY: usize = 64 * MIB => bytes;
    /// States that one machine's requisites name, where those that name the same many states count once
    REQUISITES: usize = 2_500_000 => count;
    /// Time for rendering one machine's SLS files and templates
    RENDER_TIME: Duration = Duration::from_secs(30) => time;
    /// Backtracking steps in one search for a regular expression
    PATTERN_STEPS: usize = 10_000_000 => count;
    /// One machine's data in the mine
    MINE: usize = 256 * KIB => bytes;
    /// Questions that one compile may put to its machine
    HOST_CALLS: usize = 200 => count;
    /// Machines in the fleet file
    DECLARED_MACHINES: usize = 100_000 => count;
    /// One secret
    SECRET: usize = 64 * KIB => bytes;
    /// A VM's `description`
    DESCRIPTION: usize = 7 << 10 => bytes;
    /// A cloud-init snippet
    SNIPPET: usize = MIB => bytes;
    /// Output kept from each stream of a command
    COMMAND_OUTPUT: usize = 512 * KIB => bytes;
    /// Time for a command that sets no `timeout`
    COMMAND_TIME: Duration = Duration::from_secs(3600) => time;
    /// Time that a run waits for apt's lock, or for cloud-init to finish
    LOCK_TIME: Duration = Duration::from_secs(900) => time;
    /// The files that an agent keeps for a boot without the server
    KEPT_FILES: usize = 64 * MIB => bytes;
    /// Calls that the server remembers for the whole fleet, and jobs that may be unfinished at once
    JOBS: usize = 200 => count;
    /// Jobs of each schedule that it remembers for the whole fleet
    SCHEDULE_JOBS: usize = 20 => count;
    /// Jobs of each cause or schedule in a machine's history; as many more are kept that changed something
    HISTORY: usize = 50 => count;
    /// One result in a machine's history
    HISTORY_RESULT: usize = 256 * KIB => bytes;
    /// Changed states that `fleetd changes` shows
    CHANGES: usize = 1000 => count;
    /// Tries of a run during which the agent stops
    RUN_TRIES: usize = 3 => count;
    /// Rollouts of each kind that the server remembers, and that may be unfinished at once
    ROLLOUTS: usize = 100 => count;
    /// Time for which a machine's checks are watched after a change, without `settle`
    SETTLE_TIME: Duration = Duration::from_secs(60) => time;
    /// Time for a machine to be well after its work has ended, besides `settle`, without `deadline`
    DEADLINE: Duration = Duration::from_secs(180) => time;
    /// Time for one hook of a machine's turn
    HOOK_TIME: Duration = Duration::from_secs(1800) => time;
    /// Time for installing one machine's updates, and without `deadline` for a change that would be undone
    WORK_TIME: Duration = Duration::from_secs(2700) => time;
    /// Time from the start of a machine's change within which it may be undone, besides `deadline` or `settle`
    UNDO_TIME: Duration = Duration::from_secs(3600) => time;
    /// Time for which a rollout keeps its snapshot of a machine that it leaves unwell
    SNAPSHOT_AFTER_FAILURE: Duration = Duration::from_secs(7 * 24 * 3600) => time;
    /// A rollout's `keep_snapshot`
    SNAPSHOT_LIFE: Duration = Duration::from_secs(90 * 24 * 3600) => time;
    /// Time for which a patch window stays open
    PATCH_WINDOW: Duration = Duration::from_secs(24 * 3600) => time;
    /// One machine's turn in a rollout, without `deadline`
    TURN_TIME: Duration = Duration::from_secs(12 * 3600) => time;
    /// Results that an agent holds until the server has them
    HELD_RESULTS: usize = 32 => count;
    /// Time that the server waits for a result after its link was lost
    LATE_RESULT_TIME: Duration = Duration::from_secs(24 * 3600) => time;
    /// Time that a new agent has to reach its server, without `--patience`
    UPGRADE_PATIENCE: Duration = Duration::from_secs(45) => time;
    /// Agent programs that the server keeps for machines that have yet to fetch them
    AGENT_COPIES: usize = 16 => count;
    /// A file whose changes are shown as a diff
    DIFF: usize = 256 * KIB => bytes;
    /// What one archive expands to
    ARCHIVE: usize = 16_384 * MIB => bytes;
    /// Entries in one archive
    ARCHIVE_ENTRIES: usize = 1_000_000 => count;
    /// The results of one state run
    RUN_RESULTS: usize = 32 * MIB => bytes;
    /// Time for one state run with its wait in the queue, or for one playbook
    RUN_TIME: Duration = Duration::from_secs(4 * 3600) => time;
    /// Time that a plan waits for one machine's dry run
    PREVIEW_TIME: Duration = Duration::from_secs(300) => time;
    /// Time for one offline plan; they are made one at a time
    OFFLINE_PLAN_TIME: Duration = Duration::from_secs(120) => time;
    /// Memory for one offline plan
    OFFLINE_PLAN_MEMORY: usize = 512 * MIB => bytes;
    /// The differences that an offline plan shows; further ones are counted
    OFFLINE_DIFFERENCES: usize = 8 * MIB => bytes;
    /// A whole offline plan, as JSON
    OFFLINE_PLAN: usize = 32 * MIB => bytes;
    /// An offline plan as Markdown
    MARKDOWN: usize = 60 * KIB => bytes;
    /// Planners' uploads and plans that the server works on at once; further ones wait
    PLANNER_REQUESTS: usize = 4 => count;
    /// A JSON request from a planner
    PLANNER_REQUEST: usize = 8 * MIB => bytes;
    /// One file from a planner that is not published yet
    PROPOSED_FILE: usize = 32 * MIB => bytes;
    /// All such files in one directory
    PROPOSAL: usize = 128 * MIB => bytes;
    /// Planners' files that a server keeps; the oldest make way
    PROPOSALS: usize = 256 * MIB => bytes;
    /// State runs waiting for one machine
    QUEUED_RUNS: usize = 8 => count;
    /// State runs at once in the whole fleet
    RUNS_AT_ONCE: usize = 512 => count;
    /// Machines that one job talks to at once
    FAN_OUT: usize = 256 => count;
    /// A compressed image, once it is unpacked
    UNPACKED_IMAGE: usize = 256 << 30 => bytes;
    /// Entries in each list of a container's `id_map`
    ID_RANGES: usize = 32 => count;
    /// Time for the commands of a container's first start
    FIRST_START_TIME: Duration = Duration::from_secs(1200) => time;
    /// Time for one Proxmox task
    PROVIDER_TASK_TIME: Duration = Duration::from_secs(3600) => time;
    /// A VM's `shutdown_timeout`
    SHUTDOWN_TIME: Duration = Duration::from_secs(3600) => time;
    /// A rollout's `settle` or `deadline`
    ROLLOUT_WAIT: Duration = Duration::from_secs(24 * 3600) => time;
    /// Time for a node's cluster to take it back, and for the guests that were shut down to be well again
    NODE_RETURN_TIME: Duration = Duration::from_secs(600) => time;
    /// Time for HA and Ceph to settle before and after a node's turn
    CLUSTER_SETTLE_TIME: Duration = Duration::from_secs(1800) => time;
    /// VM operations at once on one site
    OPERATIONS_PER_SITE: usize = 4 => count;
    /// Time from power-on until a silent VM gets a diagnosis
    CALL_HOME_TIME: Duration = Duration::from_secs(600) => time;
    /// Time for listing a site's VMs with their addresses
    LISTING_TIME: Duration = Duration::from_secs(45) => time;
    /// Consul queries that wait at once; further ones are answered without waiting
    BLOCKING_QUERIES: usize = 256 => count;
    /// Time that a Consul query waits for a change
    BLOCKING_TIME: Duration = Duration::from_secs(600) => time;
    /// A JSON request to the API
    API_REQUEST: usize = 32 * MIB => bytes;
    /// Tokens for the API
    TOKENS: usize = 1000 => count;
    /// Values of secrets that the server remembers as one scope's own; a further one replaces the oldest
    SCOPE_SECRETS: usize = 1000 => count;
    /// Life of a token other than for discovery, without `--expires`
    API_TOKEN_LIFE: Duration = Duration::from_secs(90 * 24 * 3600) => days;
    /// Time before a token expires in which its holder is told so
    API_TOKEN_NOTICE: Duration = Duration::from_secs(14 * 24 * 3600) => days;
    /// Changes to keys and tokens that a server's folder remembers for a restore
    TRUST_LOG: usize = 100_000 => count;
    /// Console sessions of one token, and sign-ins of one person; a further one ends the oldest
    SESSIONS: usize = 20 => count;
    /// Life of a console session, and of a person's sign-in
    SESSION_LIFE: Duration = Duration::from_secs(12 * 3600) => time;
    /// Time to sign in at the OpenID Connect provider, and then to bring the code to `fleetd login`
    SIGN_IN_TIME: Duration = Duration::from_secs(600) => time;
    /// Sign-ins of one person within that time
    RECENT_SIGN_INS: usize = 100 => count;
    /// Groups that are kept with a sign-in; of more, only those that have a role are
    PERSON_GROUPS: usize = 500 => count;
    /// Time for one answer of the OpenID Connect provider
    OIDC_ANSWER_TIME: Duration = Duration::from_secs(10) => time;
    /// One answer of the OpenID Connect provider
    OIDC_ANSWER: usize = MIB => bytes;
    /// Destinations under `notify:`
    NOTIFY_DESTINATIONS: usize = 20 => count;
    /// Recipients of one destination's mail
    NOTIFY_RECIPIENTS: usize = 50 => count;
    /// Messages that wait for one destination
    NOTIFY_QUEUE: usize = 50 => count;
    /// Machines, keys or tokens that a webhook's message names
    NOTIFY_ITEMS: usize = 100 => count;
    /// Bytes in the text of a message
    NOTIFY_TEXT: usize = 2600 => count;
    /// Time for which a machine is silent before it counts as down, without `down_after`
    NOTIFY_DOWN_AFTER: Duration = Duration::from_secs(120) => time;
    /// Time that an event waits for others of its kind
    NOTIFY_GROUP_TIME: Duration = Duration::from_secs(60) => time;
    /// Least time between two messages about the same trouble of one machine, or about keys with no token
    NOTIFY_REPEAT_TIME: Duration = Duration::from_secs(3600) => time;
    /// Least time between two messages about drift, or two about failed runs
    NOTIFY_SPACING: Duration = Duration::from_secs(300) => time;
    /// Time for which a mail waits for a recipient that the mail server defers
    NOTIFY_DEFERRAL_TIME: Duration = Duration::from_secs(300) => time;
    /// Time for one attempt to deliver a message
    NOTIFY_SEND_TIME: Duration = Duration::from_secs(30) => time;
    /// Pause between two attempts
    NOTIFY_RETRY_PAUSE: Duration = Duration::from_secs(300) => time;
    /// Time for which a message is tried again
    NOTIFY_RETRY_TIME: Duration = Duration::from_secs(24 * 3600) => time;
    /// Entries that the audit log keeps
    AUDIT_ENTRIES: usize = 100_000 => count;
    /// Characters of a call's target, and of its arguments, that its job and its audit entry keep
    CALL_TEXT: usize = 200_000 => count;
    /// Server keys, and secrets keys, that are held during rotations
    KEYS_HELD: usize = 8 => count;
    /// Open connections on each HTTP listener
    HTTP_CONNECTIONS: usize = 512 => count;
}

fn count(value: usize) -> String {
    value.to_string()
}

/// A limit in bytes, as messages state it.
pub fn bytes(value: usize) -> String {
    crate::units::Size(value as u64).to_string()
}

fn days(value: Duration) -> String {
    format!("{}d", value.as_secs() / (24 * 3600))
}

fn time(value: Duration) -> String {
    crate::units::show_duration(value)
}
