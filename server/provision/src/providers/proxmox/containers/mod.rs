//! LXC containers. They share power, snapshots, HA, backups and destruction with VMs; what differs is here.

mod configure;
mod console;
mod create;
mod first_start;
mod mounts;
mod nics;
mod rebuild;
mod refusals;
mod root;
mod settings;
mod templates;
mod volumes;

pub(super) use self::mounts::{newer_volumes, obstacles_to_moving};
pub(super) use self::refusals::{check_container, check_option};
pub(super) use self::settings::settings;
use super::Proxmox;
use super::observe::Located;
use crate::providers::ProviderError::Failed;
use crate::providers::{Result, StepInput};
use crate::vm::{Step, Vm};

impl Proxmox {
    pub(super) async fn take_for_container(&self, step: Step, vm: &mut Vm, input: &StepInput) -> Result<()> {
        match step {
            Step::Image => self.fetch_what_it_needs(vm, input).await,
            Step::Clone if vm.is_rebuilt() => self.replace_root(vm, input).await,
            Step::Prepare => self.first_start(vm, input).await,
            Step::Configure => self.configure_container(vm, input).await,
            Step::Migrate => self.migrate_container(vm, input).await,
            Step::InstallAgent => self.install_agent_in_container(vm, input).await,
            Step::Retire => self.retire_root(vm, input).await,
            Step::Eject => Ok(()),
            _ => self.take_for_vm(step, vm, input).await,
        }
    }

    /// Proxmox could restart it itself, but would cut its power if it were slow to shut down.
    async fn migrate_container(&self, vm: &mut Vm, input: &StepInput) -> Result<()> {
        let Some(destination) = input.destination.as_deref() else { return Ok(()) };
        let located = self.ours(vm).await?;
        if located.node == destination {
            return Ok(());
        }
        self.check_destination(&located, destination, vm, input).await?;
        if input.may_stop() {
            self.stop(vm, input.force).await?;
        }
        self.migrate(vm, Some(destination)).await
    }

    /// Proxmox moves a container that is off to a node where it cannot start.
    async fn check_destination(&self, located: &Located, node: &str, vm: &Vm, input: &StepInput) -> Result<()> {
        let bridges = self.client.get_list(format!("nodes/{node}/network?type=any_bridge")).await?;
        let mut links = located.own_settings().nics.into_iter().flatten().map(|(_, link)| link);
        if let Some(link) = links.find(|link| bridges.iter().all(|bridge| bridge["iface"] != *link.bridge)) {
            return Err(Failed(format!(
                "it cannot move to {node}, which has no bridge {} that fleetd may use",
                link.bridge
            )));
        }
        match self.shell_on(node, input).await? {
            Some(shell) => root::check_sources(&shell, node, &vm.spec).await,
            None => Ok(()),
        }
    }
}
