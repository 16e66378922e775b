//! Gets the agent and the users into a container. Proxmox has neither cloud-init nor a call that runs a command for one.
//!
//! With a shell on its node, `pct exec` runs the script. With only the API, the container's console is a root shell for
//! one start, and the script is typed into it.

use super::super::Proxmox;
use super::super::observe::Located;
use super::super::shell::Shell;
use super::super::tasks;
use super::super::writes::Writes;
use super::root::if_it_is;
use crate::providers::ProviderError::Failed;
use crate::providers::{Ended, Result, StepInput, not_installed};
use crate::vm::Vm;

const CONSOLE_MODE: &str = "cmode";
const SHELL: &str = "shell";

impl Proxmox {
    pub(super) async fn first_start(&self, vm: &mut Vm, input: &StepInput) -> Result<()> {
        // An earlier try may still be at work in it.
        self.stop(vm, true).await?;
        self.configure_container(vm, input).await?;
        let map = vm.spec.container.as_ref().map(|container| container.id_map.clone()).unwrap_or_default();
        if !map.is_empty() {
            self.write_id_map(&self.ours(vm).await?, vm, &map, input).await?;
        }
        let outcome = if input.user_data.is_empty() { Ok(()) } else { self.start_and_run(vm, input).await };
        let ended = self.end_first_start(vm).await;
        outcome.and(ended)
    }

    async fn start_and_run(&self, vm: &mut Vm, input: &StepInput) -> Result<()> {
        let located = self.ours(vm).await?;
        if self.shell_on(&located.node, input).await?.is_none() {
            self.write(&located, Writes::of(CONSOLE_MODE, SHELL)).await?;
        }
        self.ready_for_requests(&located, self.status(&located).await?).await?;
        self.start(&located).await?;
        // HA may have started it on another node.
        let located = self.ours(vm).await?;
        let shell = match located.in_force.get(CONSOLE_MODE) {
            Some(SHELL) => self.shell_on(&located.node, input).await?,
            _ => Some(self.required_shell(&located.node, input).await?),
        };
        let ended = self.run_inside(vm, &located, shell, &input.user_data).await?;
        if ended.code != 0 {
            return Err(Failed(format!("its first start failed: {}", ended.reason())));
        }
        let warning = ended.output.lines().rev().find_map(|line| line.trim().strip_prefix("fleetd: warning: "));
        warning.into_iter().for_each(|warning| tasks::warn(warning.into()));
        Ok(())
    }

    /// Proxmox changes the mode of a console only while the container is off. That also ends any shell that was open.
    async fn end_first_start(&self, vm: &mut Vm) -> Result<()> {
        if self.stop(vm, false).await.is_err() {
            self.stop(vm, true).await?;
        }
        let located = self.ours(vm).await?;
        let is_open = located.in_force.get(CONSOLE_MODE) == Some(SHELL);
        self.write(&located, Writes::deleting(Vec::from_iter(is_open.then(|| CONSOLE_MODE.into())))).await
    }

    /// For one that was adopted. It is in use, so it is not restarted to open its console. A console that is a shell
    /// already is no way in either, since someone's session may be open in it.
    pub(super) async fn install_agent_in_container(&self, vm: &mut Vm, input: &StepInput) -> Result<()> {
        let Some(invitation) = &input.invitation else { return Ok(()) };
        let located = self.ours(vm).await?;
        let shell = self.shell_on(&located.node, input).await?;
        if !self.is_running(&located).await? {
            return Err(not_installed(vm, "the container is off"));
        }
        if shell.is_none() {
            let cause =
                "without a restart, only the site's `ssh` or an agent on its node can run a command in a container";
            return Err(not_installed(vm, cause));
        }
        match self.run_inside(vm, &located, shell, &invitation.installer()).await? {
            ended if ended.code == 0 => Ok(()),
            ended => Err(not_installed(vm, &ended.reason())),
        }
    }

    async fn run_inside(&self, vm: &Vm, located: &Located, shell: Option<Shell<'_>>, script: &str) -> Result<Ended> {
        // A shell reads a block to its end first. So half a script does nothing, and no command in it reads the rest.
        let block = format!("{{\n{script}\n}} </dev/null 2>&1\n");
        match shell {
            Some(shell) => {
                shell.run(&format!("{}exec pct exec {} -- sh", if_it_is(vm, located), located.vmid), &block).await
            }
            None => self.run_on_console(located, &block).await,
        }
    }
}
