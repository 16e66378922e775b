//! Proxmox VE, through its API. Snippets go by ssh or to a directory, because no API writes them.

mod client;
mod config;
mod configure;
mod doctor;
mod exporter;
mod guest;
mod login;
mod media;
mod observe;
mod power;
mod sdn;
mod settings;
mod site;
mod snippets;
mod steps;
mod tasks;
mod templates;
mod token;

use std::collections::BTreeSet;
use std::net::IpAddr;

use async_trait::async_trait;

use self::client::Client;
use self::login::Login;
pub(super) use self::settings::KIND;
use self::settings::ProxmoxSite;
use self::token::ApiToken;
use super::{Guest, GuestAccess, GuestId, OwnNetwork, Provider, Result, SiteReport, SshKey, StepInput};
use crate::plan::{Settings, Survey, UnmanagedGuest};
use crate::vm::{FleetId, Step, Vm, VmSpec};

struct Proxmox {
    client: Client,
    site: ProxmoxSite,
    fleet: FleetId,
    ssh_key: SshKey,
}

/// Zero, which no VM has, stands for an id that has not been chosen yet.
fn vmid_of(id: Option<GuestId>) -> u32 {
    id.map_or(0, |GuestId(vmid)| vmid)
}

#[async_trait]
impl Provider for Proxmox {
    async fn survey(&self, vms: &[&Vm], templates: &BTreeSet<&str>) -> Result<Survey> {
        self.observe(vms, templates).await
    }

    async fn take(&self, step: Step, vm: &mut Vm, input: &StepInput) -> Result<()> {
        let taking = async {
            match step {
                Step::Image => self.fetch_origin(vm, input).await,
                Step::Reserve => self.reserve(vm, &input.reserved).await,
                Step::Seed => self.seed(vm, &input.user_data).await,
                Step::Clone => self.make(vm).await,
                Step::Prepare => self.prepare(vm).await,
                Step::Configure => self.configure(vm, &input.wanted, &input.dropped).await,
                Step::Power => self.switch(vm, input).await,
                Step::Eject => self.eject(vm).await,
                Step::Mark => self.mark(vm).await,
                Step::InstallAgent => self.install_agent(vm, input.invitation.as_ref()).await,
                Step::Guard => self.guard(vm).await,
                Step::Stop => self.stop(vm, input.force).await,
                Step::Remove => self.remove(vm, input.force).await,
                Step::Unseed => self.unseed(vm).await,
            }
        };
        let (taken, warning) = tasks::noting_warnings(Box::pin(taking)).await;
        vm.warning = warning.or(vm.warning.take());
        taken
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
}
