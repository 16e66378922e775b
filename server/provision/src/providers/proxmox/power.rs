//! Starting and stopping a VM. Its power is cut only when that is asked for.

use std::time::{Duration, Instant};

use reqwest::Method;

use super::Proxmox;
use super::observe::{Found, Located};
use super::tasks::Poll;
use crate::providers::ProviderError::{Failed, Transient};
use crate::providers::{Result, StepInput, still_running};
use crate::vm::{Power, Vm};

/// How a shutdown task ends when the guest outlasts its `timeout`.
const GUEST_OUTLASTED: &str = "powerdown failed";
/// Proxmox keeps the time of a shutdown itself, and should be the one to say that it is up.
const REPORTING_TIME: Duration = Duration::from_secs(60);

impl Proxmox {
    pub(super) async fn switch(&self, vm: &mut Vm, input: &StepInput) -> Result<()> {
        let located = self.ours(vm).await?;
        match (input.wanted.power, self.is_running(&located).await?) {
            (Some(Power::Stopped), true) => self.stop(vm, input.force).await,
            (Some(Power::Running), false) => self.start(&located).await,
            _ => Ok(()),
        }
    }

    async fn start(&self, located: &Located) -> Result<()> {
        match self.client.run(Method::POST, &format!("{}/status/start", located.path), &[]).await {
            Err(Failed(reason)) if reason.contains("already running") => Ok(()),
            other => other,
        }
    }

    pub(super) async fn stop(&self, vm: &Vm, force: bool) -> Result<()> {
        let Found::Ours(located) = self.settled(vm).await? else { return Ok(()) };
        if !self.is_running(&located).await? {
            return Ok(());
        }
        if force { self.cut_power(&located).await } else { self.shut_down(vm, &located).await }
    }

    async fn shut_down(&self, vm: &Vm, located: &Located) -> Result<()> {
        // A shutdown from before a crash holds the VM's lock, and would make a second one fail.
        let mut poll = Poll::new(format!("an earlier shutdown of VM {}", located.vmid));
        while self.is_shutting_down(located).await? {
            poll.pause().await?;
        }

        let timeout = vm.spec.time_to_shut_down();
        let deadline = Instant::now() + timeout;
        let path = format!("{}/status/shutdown", located.path);
        let task = self.client.request(Method::POST, &path, &[("timeout", timeout.as_secs().to_string())]).await?;
        match self.client.follow_for(&task, timeout + REPORTING_TIME).await {
            // Proxmox's words for this include "got timeout", which elsewhere means that it is worth trying again.
            Err(Failed(reason) | Transient(reason)) if reason.contains(GUEST_OUTLASTED) => {
                return Err(still_running(vm));
            }
            other => other?,
        }

        // For a VM under HA, the task has only filed a request.
        let mut poll = Poll::lasting(format!("the shutdown of VM {}", located.vmid), timeout + REPORTING_TIME);
        while self.is_running(located).await? {
            if Instant::now() >= deadline {
                return Err(still_running(vm));
            }
            poll.pause().await?;
        }
        Ok(())
    }

    async fn cut_power(&self, located: &Located) -> Result<()> {
        // A shutdown holds the VM's lock while it waits. Older releases of Proxmox refuse the parameter that gets past
        // it, so that is sent only when it is needed.
        let mut parameters = Vec::new();
        if self.is_shutting_down(located).await? {
            parameters.push(("overrule-shutdown", "1".into()));
        }
        self.client.run(Method::POST, &format!("{}/status/stop", located.path), &parameters).await?;

        // For a VM under HA, the task has only filed a request.
        let mut poll = Poll::new(format!("switching off VM {}", located.vmid));
        while self.is_running(located).await? {
            poll.pause().await?;
        }
        Ok(())
    }

    async fn is_shutting_down(&self, located: &Located) -> Result<bool> {
        let tasks = self.client.active_tasks(&located.node).await?;
        Ok(tasks.iter().any(|task| task.kind == "qmshutdown" && task.subject == located.vmid.to_string()))
    }
}
