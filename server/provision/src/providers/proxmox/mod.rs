//! Proxmox VE, through its API. Snippets go by ssh or to a directory, because no API writes them.

mod client;
mod config;
mod observe;
mod snippets;
mod steps;
mod token;

use std::collections::BTreeSet;

use async_trait::async_trait;

use self::client::Client;
pub use self::client::Roots;
pub use self::snippets::SshKey;
pub use self::token::ApiToken;
use super::{Provider, ProviderError, StepInput};
use crate::fleet::ProxmoxSite;
use crate::plan::Survey;
use crate::vm::{FleetId, Step, Vm};

pub struct Proxmox {
    client: Client,
    site: ProxmoxSite,
    fleet: FleetId,
    ssh_key: SshKey,
}

impl Proxmox {
    pub fn new(
        site: ProxmoxSite,
        token: ApiToken,
        roots: Roots,
        fleet: FleetId,
        ssh_key: SshKey,
    ) -> Result<Self, ProviderError> {
        Ok(Self { client: Client::new(site.url.clone(), token, roots)?, site, fleet, ssh_key })
    }

    /// The line in a VM's description that says it is this one, of this fleet.
    fn mark(&self, vm: &Vm) -> String {
        format!("fleetd:{}:{}", self.fleet, vm.instance)
    }
}

#[async_trait]
impl Provider for Proxmox {
    async fn survey(&self, vms: &[&Vm], templates: &BTreeSet<&str>) -> Result<Survey, ProviderError> {
        self.observe(vms, templates).await
    }

    async fn take(&self, step: Step, vm: &mut Vm, input: &StepInput) -> Result<(), ProviderError> {
        match step {
            Step::Reserve => self.reserve(vm, &input.reserved).await,
            Step::Seed => self.seed(vm, input.invitation.as_ref()).await,
            Step::Clone => self.clone_template(vm).await,
            Step::Prepare => self.prepare(vm).await,
            Step::Configure => self.configure(vm, &input.dropped_tags).await,
            Step::Start => self.start(vm).await,
            Step::Stop => self.stop(vm).await,
            Step::Remove => self.remove(vm).await,
            Step::Unseed => self.unseed(vm).await,
        }
    }
}
