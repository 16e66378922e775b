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
        if self.ours(vm).await?.node == destination {
            return Ok(());
        }
        if let Some(shell) = self.shell_on(destination, input).await? {
            root::check_sources(&shell, destination, &vm.spec).await?;
        }
        if input.may_stop() {
            self.stop(vm, input.force).await?;
        }
        let moved = self.migrate(vm, Some(destination)).await;
        self.start_again_after_failure(vm, input, moved).await
    }

    /// For work that a running container was shut down for. The step that would have started it is not reached.
    async fn start_again_after_failure(&self, vm: &mut Vm, input: &StepInput, outcome: Result<()>) -> Result<()> {
        if input.restarts
            && outcome.as_ref().is_err_and(|error| !error.may_pass())
            && let Err(error) = self.switch(vm, input).await
        {
            log::warn!("{} could not be started again: {error}", vm.id);
        }
        outcome
    }
}
