//! Starting and stopping a VM. Its power is cut only when that is asked for.

use std::time::{Duration, Instant};

use reqwest::Method;

use super::Proxmox;
use super::config::number;
use super::migration::HA_TIME;
use super::observe::{Found, Located};
use super::tasks::{Poll, Task};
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
            (Some(Power::Stopped), true) => {
                self.stop(vm, input.force).await?;
                self.catch_up_links(&self.read_again(located).await?, &input.wanted).await
            }
            (Some(Power::Running), false) => {
                self.catch_up_links(&located, &input.wanted).await?;
                self.start(&located).await
            }
            _ => Ok(()),
        }
    }

    async fn start(&self, located: &Located) -> Result<()> {
        let task = self.client.request(Method::POST, &format!("{}/status/start", located.path), &[]).await?;
        match self.client.follow(&task).await {
            Err(Failed(reason)) if reason.contains("already running") => Ok(()),
            Ok(()) if Task::is_ha_request(&task) => self.await_start(located).await,
            other => other,
        }
    }

    /// The HA manager may start it on another node, and reports nothing back.
    async fn await_start(&self, located: &Located) -> Result<()> {
        let (vmid, deadline) = (located.vmid, Instant::now() + HA_TIME);
        let mut poll = Poll::new(format!("the start of VM {vmid}"));
        loop {
            let status = match self.client.get(&format!("{}/status/current", located.path)).await {
                Err(refusal) if refusal.status == Some(500) => return Err(Transient(refusal.error.to_string())),
                status => status?,
            };
            if status["status"] == "running" {
                return Ok(());
            }
            if status["ha"]["state"] == "error" || Instant::now() >= deadline {
                return Err(Failed(format!(
                    "HA has not started VM {vmid}; the reason is in the tasks of {} in Proxmox",
                    located.node
                )));
            }
            poll.pause().await?;
        }
    }

    pub(super) async fn stop(&self, vm: &Vm, force: bool) -> Result<()> {
        let Found::Ours(located) = self.settled(vm).await? else { return Ok(()) };
        let status = self.client.get(&format!("{}/status/current", located.path)).await?;
        let is_under_ha = number(&status["ha"]["managed"]) == Some(1);
        match status["status"] == "running" {
            true if force => self.cut_power(&located, is_under_ha).await,
            true => self.shut_down(vm, &located).await,
            // HA would start a guest again that has switched itself off.
            false if status["ha"]["state"] == "started" => self.cut_power(&located, true).await,
            false => Ok(()),
        }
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

    async fn cut_power(&self, located: &Located, is_under_ha: bool) -> Result<()> {
        // A shutdown holds the VM's lock while it waits. HA and older releases of Proxmox refuse the parameter that gets past
        // it, so that is sent only when it is needed.
        let mut parameters = Vec::new();
        if !is_under_ha && self.is_shutting_down(located).await? {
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
