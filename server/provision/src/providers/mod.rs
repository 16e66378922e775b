//! Providers: the only code that speaks to a hypervisor.
//!
//! Each is one folder, and one entry of `PROVIDERS`. It implements [`Site`] for its part of the fleet file, and
//! [`Provider`] for acting on the hypervisor. No other code asks which provider it has.

mod credential;
mod guest_id;
mod images;
mod libvirt;
pub mod local;
mod node_agents;
mod nodes;
mod proxmox;
mod site;
mod ssh;
pub mod terraform;
pub mod transcript;

use std::collections::{BTreeMap, BTreeSet};
use std::error::Error;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use fleetd_shared::diagnostic::Problem;
use fleetd_shared::names::NodeId;
use fleetd_shared::units::show_duration;
use ipnet::IpNet;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::credential::Credential;
pub use self::guest_id::GuestId;
pub use self::node_agents::{Ended, NodeAgents};
pub use self::nodes::NodeProvider;
pub use self::proxmox::looks_like_node;
pub(crate) use self::site::ProviderKind;
pub use self::site::{Capabilities, DraftCredential, SecretLookup, Site, SiteContext, SiteDraft};
pub use self::ssh::SshKey;
use crate::first_boot::Invitation;
use crate::plan::{Settings, Survey, UnmanagedGuest};
use crate::vm::{Dropped, GuestKind, Image, Power, Snapshot, Step, Vm, VmSpec};

/// Every provider that there is.
pub(crate) const PROVIDERS: &[ProviderKind] = &[proxmox::KIND, libvirt::KIND, local::KIND];

/// The start of a declaration for the hypervisor at this address, if any provider knows such addresses.
pub fn draft_site(address: &str) -> Option<SiteDraft> {
    PROVIDERS.iter().find_map(|kind| (kind.draft)(address))
}

/// Why a provider could not do what it was asked. The variant says what the caller can do about it.
#[derive(Debug, thiserror::Error)]
pub enum ProviderError {
    /// A lock, a time-out or a lost connection. Taking the step again may work.
    #[error("{0}")]
    Transient(String),
    /// Someone else took the id that was reserved.
    #[error("the {name} {0} was taken by another VM", name = GuestId::NAME)]
    IdTaken(GuestId),
    /// Taking the step again would not help, until someone has acted.
    #[error("{0}")]
    Failed(String),
    /// A site's settings are wrong. [`Site::locate`] points at the one.
    #[error("{problem}")]
    Misconfigured { setting: Setting, problem: Problem },
}

pub type Result<T, E = ProviderError> = std::result::Result<T, E>;

/// The part of a site's declaration that an error is about.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Setting {
    Address,
    Credential,
    /// Where first-boot data goes, and how it gets there.
    FirstBootData,
    /// How root on its nodes is reached.
    Shell,
}

impl ProviderError {
    fn misconfigured(setting: Setting, cause: impl Into<String>, next_step: impl Into<String>) -> Self {
        Self::Misconfigured { setting, problem: Problem::new(cause).next(next_step) }
    }
}

impl From<std::io::Error> for ProviderError {
    fn from(error: std::io::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

/// What only some steps need.
#[derive(Default)]
pub struct StepInput {
    /// For `Image` and `Configure`: where the server has the images that are files of a revision, by their checksums.
    pub image_files: BTreeMap<String, PathBuf>,
    /// For `Image`, `Reserve` and `Clone`: the ids that other VMs of ours hold, though they may not exist yet.
    pub reserved: BTreeSet<GuestId>,
    /// For the spec's `first_boot_step`.
    pub user_data: String,
    /// For that step and `InstallAgent`, unless the VM needs no agent installed.
    pub invitation: Option<Invitation>,
    /// For `Configure`, `Register` and `Power`: the VM's spec, without what is ignored.
    pub wanted: VmSpec,
    /// For `Configure`, `Register` and `Retire`.
    pub dropped: Dropped,
    /// For `Stop`, `Power` and `Remove`: cut the power at once, and do not ask the guest to shut down.
    pub force: bool,
    /// For `Migrate`: the node that the VM is to be on.
    pub destination: Option<String>,
    /// For the steps that are about one.
    pub snapshot: Snapshot,
    /// For `Configure` and `Migrate`: whether later steps restart the guest.
    pub restarts: bool,
    /// For what only root on a node may do.
    pub node_agents: Option<Arc<dyn NodeAgents>>,
}

impl StepInput {
    /// Whether the guest is going to be off anyway, so that a step may shut it down early.
    fn may_stop(&self) -> bool {
        self.restarts || self.wanted.power == Some(Power::Stopped)
    }

    fn file_of(&self, image: &Image) -> Option<&Path> {
        self.image_files.get(&image.checksum).map(PathBuf::as_path)
    }
}

/// A network that fleetd is to create.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct OwnNetwork {
    pub name: String,
    /// On Proxmox, the vnet.
    pub bridge: String,
    /// On Proxmox, the SDN zone.
    pub zone: String,
    /// Each with its gateway.
    pub subnets: Vec<(IpNet, Option<IpAddr>)>,
    pub nat: bool,
    /// Whether it has no pool, so that its VMs ask for their addresses. Only libvirt serves them.
    pub dhcp: bool,
}

/// A VM or a container as its hypervisor lists it, whoever made it.
#[derive(Debug, Clone, Default)]
pub struct Guest {
    pub kind: GuestKind,
    pub name: String,
    pub guest_id: Option<GuestId>,
    pub uuid: Option<String>,
    pub node: String,
    pub running: bool,
    pub tags: BTreeSet<String>,
}

/// How to log in to a guest, as far as its hypervisor knows.
#[derive(Debug, Default)]
pub struct GuestAccess {
    /// The first NIC's first.
    pub addresses: Vec<IpAddr>,
    /// Whom the hypervisor's own cloud-init sets up.
    pub user: Option<String>,
}

/// One line of `fleetd doctor`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Finding {
    pub check: String,
    pub verdict: Verdict,
    pub detail: String,
    /// What to run or to write.
    pub fix: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Ok,
    Warning,
    Failed,
}

impl Finding {
    pub fn ok(check: &str, detail: impl Into<String>) -> Self {
        Self { check: check.into(), verdict: Verdict::Ok, detail: detail.into(), fix: None }
    }

    pub fn failed(check: &str, detail: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { verdict: Verdict::Failed, fix: Some(fix.into()), ..Self::ok(check, detail) }
    }

    fn explained(check: &str, problem: Problem) -> Self {
        let usual_step = || "check the site's address, and that the server can reach it".into();
        Self::failed(check, problem.cause, problem.next_step.unwrap_or_else(usual_step))
    }

    fn of_error(check: &str, error: ProviderError) -> Self {
        match error {
            ProviderError::Misconfigured { problem, .. } => Self::explained(check, problem),
            other => Self::explained(check, Problem::new(other.to_string())),
        }
    }

    pub fn warning(check: &str, detail: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { verdict: Verdict::Warning, ..Self::failed(check, detail, fix) }
    }
}

/// What `doctor` found on a site, with what `init` can offer from it.
#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct SiteReport {
    pub findings: Vec<Finding>,
    /// Of a certificate that is not trusted.
    pub fingerprint: Option<String>,
    pub nodes: Vec<String>,
    /// Those that can hold disks.
    pub storages: Vec<String>,
    /// Each with the hypervisor's address on it, and its gateway.
    #[schemars(with = "Vec<(String, Option<String>, Option<IpAddr>)>")]
    pub bridges: Vec<(String, Option<IpNet>, Option<IpAddr>)>,
    pub templates: Vec<String>,
}

/// Acts on one site. [`Site::connect`] makes one.
#[async_trait]
pub trait Provider: Send + Sync {
    /// Looks, and changes nothing. `declared` says which details are wanted, such as those of a template.
    async fn survey(&self, vms: &[&Vm], declared: &[&VmSpec]) -> Result<Survey>;

    /// Takes one step, and notes in `vm` what it learned. Taking it twice does no harm.
    async fn take(&self, step: Step, vm: &mut Vm, input: &StepInput) -> Result<()>;

    /// The oldest first.
    async fn snapshots(&self, _vm: &Vm) -> Result<Vec<Snapshot>> {
        Ok(Vec::new())
    }

    /// Why no snapshot of the VM could be taken now, with the next step.
    async fn obstacle_to_snapshot(&self, _vm: &Vm) -> Result<Option<Problem>> {
        Ok(Some(Problem::new("its site takes none").next("choose another `on_failure`")))
    }

    /// Those of these VMs that no backup job of the hypervisor takes. One that has no such jobs names none.
    async fn without_backup(&self, _vms: &[&Vm]) -> Result<Vec<NodeId>> {
        Ok(Vec::new())
    }

    /// What is left of a VM that has been destroyed, each part in a few words.
    async fn remains(&self, _vm: &Vm) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// Looks at a VM that is not ours.
    async fn inspect(&self, guest: &UnmanagedGuest) -> Result<Settings>;

    /// The addresses that a guest has now on its own NICs, the first NIC's first, without link-local ones.
    /// It is `Transient` while the guest cannot tell yet.
    async fn addresses(&self, vm: &Vm) -> Result<Vec<IpAddr>>;

    /// Every guest, without templates. It asks about no VM by itself.
    async fn guests(&self) -> Result<Vec<Guest>>;

    /// From its guest agent, or else from what the hypervisor gave it.
    async fn access(&self, guest: &Guest) -> Result<GuestAccess>;

    /// The names of the networks that are missing or differ. With `create`, it also puts them right.
    async fn networks(&self, wanted: &[OwnNetwork], create: bool) -> Result<Vec<String>>;

    /// Tests all that these VMs and networks need of the site, and changes nothing.
    async fn examine(&self, vms: &[&VmSpec], networks: &[OwnNetwork]) -> SiteReport;

    /// `None` unless its site `evacuates_nodes`.
    fn nodes(self: Arc<Self>) -> Option<Arc<dyn NodeProvider>> {
        None
    }
}

fn templates_of<'a>(declared: &[&'a VmSpec]) -> BTreeSet<&'a str> {
    declared.iter().filter(|spec| spec.kind() == GuestKind::Vm).filter_map(|spec| spec.template.as_deref()).collect()
}

/// The innermost cause, which is the one that says something.
fn causes(error: &dyn Error) -> String {
    let innermost = std::iter::successors(Some(error), |error| (*error).source()).last().unwrap_or(error);
    innermost.to_string().trim_start_matches("unexpected error: ").into()
}

fn not_installed(vm: &Vm, cause: &str) -> ProviderError {
    // QEMU has worded this in several ways, all with these words.
    if cause.contains("guest-exec") && cause.contains("has been disabled") && !cause.contains("frozen") {
        return ProviderError::Failed(format!(
            "the agent was not installed: the guest's qemu-guest-agent refuses to run commands (guest-exec), as it does \
             by default on RHEL and its rebuilds, where SELinux also keeps it from installing programs; run \
             `fleetd join {0} --ssh USER@HOST`, and then `fleetd apply {0}`",
            vm.id
        ));
    }
    ProviderError::Failed(format!("the agent was not installed: {cause}; try `fleetd join {} --ssh USER@HOST`", vm.id))
}

/// For a guest that has outlasted its `shutdown_timeout`.
fn still_running(vm: &Vm) -> ProviderError {
    let time = show_duration(vm.spec.time_to_shut_down());
    ProviderError::Failed(format!(
        "the guest did not shut down within {time}, and is still running; \
         declare a longer `shutdown_timeout`, or cut its power with `fleetd vm stop --force {}`",
        vm.id
    ))
}
