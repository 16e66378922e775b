//! Proxmox VE, through its API. Snippets go by ssh or to a directory, because no API writes them.

mod backup_settings;
mod backups;
mod client;
mod config;
mod configure;
mod containers;
mod devices;
mod disks;
mod doctor;
mod drives;
mod exporter;
mod guest;
mod ha;
mod listing;
mod login;
mod media;
mod migration;
mod nics;
mod nodes;
mod observe;
mod options;
mod pools;
mod power;
mod prepare;
mod privileges;
mod properties;
mod rebuild;
mod sdn;
mod settings;
mod shell;
mod site;
mod snapshots;
mod snippets;
mod status;
mod steps;
mod strays;
mod tasks;
mod templates;
mod terraform;
mod token;
mod writes;

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use fleetd_shared::diagnostic::Problem;
use fleetd_shared::names::NodeId;

use self::client::Client;
use self::login::Login;
pub use self::nodes::looks_like_node;
pub(super) use self::settings::KIND;
use self::settings::ProxmoxSite;
use self::token::ApiToken;
use super::{Guest, GuestAccess, GuestId, NodeProvider, OwnNetwork, Provider, Result, SiteReport, SshKey, StepInput};
use crate::plan::{Settings, Survey, UnmanagedGuest};
use crate::vm::{FleetId, GuestKind, Snapshot, Step, Vm, VmSpec};

struct Proxmox {
    client: Client,
    site: ProxmoxSite,
    fleet: FleetId,
    ssh_key: SshKey,
    /// Where the server unpacks an image.
    scratch: PathBuf,
}

/// Zero, which no VM has, stands for an id that has not been chosen yet.
fn vmid_of(id: Option<GuestId>) -> u32 {
    id.map_or(0, |GuestId(vmid)| vmid)
}

/// What the API calls a kind of guest, in its paths and its listings.
fn api_name(kind: GuestKind) -> &'static str {
    match kind {
        GuestKind::Vm => "qemu",
        GuestKind::Container => "lxc",
    }
}

impl Proxmox {
    /// A container has some of these steps done another way.
    async fn take_for_vm(&self, step: Step, vm: &mut Vm, input: &StepInput) -> Result<()> {
        match step {
            Step::Image => self.fetch_origin(vm, input).await,
            Step::Reserve => self.reserve(vm, &input.reserved).await,
            Step::Seed => self.seed(vm, &input.user_data).await,
            Step::Clone if vm.is_rebuilt() => self.replace_system(vm, input).await,
            Step::Clone => self.make(vm).await,
            Step::Prepare => self.prepare(vm).await,
            Step::Configure => self.configure(vm, input).await,
            Step::Register => self.register(vm, input).await,
            Step::Migrate => self.migrate(vm, input.destination.as_deref()).await,
            Step::Power => self.switch(vm, input).await,
            Step::Eject => self.eject(vm).await,
            Step::Mark => self.mark(vm).await,
            Step::InstallAgent => self.install_agent(vm, input.invitation.as_ref()).await,
            Step::Guard => self.guard(vm).await,
            // A disk that is newer than the snapshot keeps what the guest has written to it.
            Step::Stop if !input.snapshot.name.is_empty() && !vm.noted.disks.is_empty() => self.stop(vm, false).await,
            Step::Stop => self.stop(vm, input.force).await,
            Step::Retire => self.retire(vm, input).await,
            Step::Deregister => self.deregister(vm).await,
            Step::Remove => self.remove(vm, input.force).await,
            Step::Unseed => self.unseed(vm).await,
            Step::Snapshot => self.take_snapshot(vm, &input.snapshot).await,
            Step::DeleteSnapshot => self.delete_snapshot(vm, &input.snapshot.name).await,
            Step::CheckRestore => self.check_restore(vm, &input.snapshot.name).await,
            Step::Restore => self.restore(vm, &input.snapshot.name).await,
        }
    }
}

#[async_trait]
impl Provider for Proxmox {
    async fn survey(&self, vms: &[&Vm], declared: &[&VmSpec]) -> Result<Survey> {
        self.observe(vms, declared).await
    }

    async fn take(&self, step: Step, vm: &mut Vm, input: &StepInput) -> Result<()> {
        let taking = async {
            match vm.spec.kind() {
                GuestKind::Vm => self.take_for_vm(step, vm, input).await,
                GuestKind::Container => self.take_for_container(step, vm, input).await,
            }
        };
        let (taken, warning) = tasks::noting_warnings(Box::pin(taking)).await;
        vm.warning = warning.or(vm.warning.take());
        taken
    }

    async fn snapshots(&self, vm: &Vm) -> Result<Vec<Snapshot>> {
        self.list_snapshots(vm).await
    }

    async fn obstacle_to_snapshot(&self, vm: &Vm) -> Result<Option<Problem>> {
        self.lack_of_snapshots(&self.ours(&mut vm.clone()).await?).await
    }

    async fn without_backup(&self, vms: &[&Vm]) -> Result<Vec<NodeId>> {
        self.uncovered(vms).await
    }

    async fn remains(&self, vm: &Vm) -> Result<Vec<String>> {
        self.find_remains(vm).await
    }

    async fn inspect(&self, guest: &UnmanagedGuest) -> Result<Settings> {
        self.inspect_unmanaged(guest).await
    }

    async fn addresses(&self, vm: &Vm) -> Result<Vec<IpAddr>> {
        self.guest_addresses(vm).await
    }

    async fn guests(&self) -> Result<Vec<Guest>> {
        self.list_guests().await
    }

    async fn access(&self, guest: &Guest) -> Result<GuestAccess> {
        self.find_guest(guest).await
    }

    async fn networks(&self, wanted: &[OwnNetwork], create: bool) -> Result<Vec<String>> {
        self.reconcile_networks(wanted, create).await
    }

    async fn examine(&self, vms: &[&VmSpec], networks: &[OwnNetwork]) -> SiteReport {
        self.diagnose(vms, networks).await
    }

    fn nodes(self: Arc<Self>) -> Option<Arc<dyn NodeProvider>> {
        Some(self)
    }
}
