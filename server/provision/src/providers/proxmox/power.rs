//! Starting and stopping a guest. Its power is cut only when that is asked for.

use std::time::{Duration, Instant};

use reqwest::Method;

use super::Proxmox;
use super::client::Refusal;
use super::observe::{Found, Located};
use super::status::{HA_TIME, HaState, given_up};
use super::tasks::{Poll, Task};
use crate::providers::ProviderError::{Failed, Transient};
use crate::providers::{Result, StepInput, still_running};
use crate::vm::{Power, Vm};

/// How a shutdown task ends when a VM or a container outlasts its `timeout`.
const GUEST_OUTLASTED: [&str; 2] = ["powerdown failed", "container did not stop"];
/// Proxmox keeps the time of a shutdown itself, and should be the one to say that it is up.
const REPORTING_TIME: Duration = Duration::from_secs(60);

/// Unlike a VM, a container that is off cannot be told to stop.
fn is_already_off(refusal: &Refusal) -> bool {
    refusal.error.to_string().ends_with(" not running")
}

impl Proxmox {
    pub(super) async fn switch(&self, vm: &mut Vm, input: &StepInput) -> Result<()> {
        let located = self.ours(vm).await?;
        let status = self.status(&located).await?;
        match input.wanted.power {
            Some(Power::Stopped) if status.is_running || status.ha == HaState::Started => {
                self.stop(vm, input.force).await?;
                self.catch_up_links(&self.read_again(located).await?, &input.wanted).await
            }
            Some(Power::Running) if !status.is_running => {
                self.ready_for_requests(&located, status).await?;
                self.catch_up_links(&located, &input.wanted).await?;
                self.start(&located).await
            }
            _ => Ok(()),
        }
    }

    pub(super) async fn start(&self, located: &Located) -> Result<()> {
        let task = match self.client.request(Method::POST, &format!("{}/status/start", located.path), &[]).await {
            // A container says so at once, and a VM in its task.
            Err(refusal) if refusal.error.to_string().contains("already running") => return Ok(()),
            task => task?,
        };
        match self.client.follow(&task).await {
            Err(Failed(reason)) if reason.contains("already running") => Ok(()),
            Ok(()) if Task::is_ha_request(&task) => self.await_start(located).await,
            other => other,
        }
    }

    /// The HA manager may start it on another node, and reports nothing back.
    async fn await_start(&self, located: &Located) -> Result<()> {
        let deadline = Instant::now() + HA_TIME;
        let mut poll = Poll::new(format!("the start of {located}"));
        loop {
            let status = self.status(located).await?;
            if status.is_running {
                return Ok(());
            }
            if status.ha == HaState::Error {
                return Err(given_up(located));
            }
            if Instant::now() >= deadline {
                return Err(Failed(format!(
                    "HA has not started {located}; the reason is in the tasks of {} in Proxmox",
                    located.node
                )));
            }
            poll.pause().await?;
        }
    }

    pub(super) async fn stop(&self, vm: &Vm, force: bool) -> Result<()> {
        let Found::Ours(located) = self.settled(vm).await? else { return Ok(()) };
        let status = self.status(&located).await?;
        if status.stays_off() {
            return Ok(());
        }
        let status = self.ready_for_requests(&located, status).await?;
        let is_under_ha = status.ha != HaState::Unmanaged;
        match status.is_running {
            true if !force => self.shut_down(vm, &located).await,
            false if status.stays_off() => Ok(()),
            // HA would start a guest again that has switched itself off.
            _ => self.cut_power(&located, is_under_ha).await,
        }
    }

    async fn shut_down(&self, vm: &Vm, located: &Located) -> Result<()> {
        self.await_earlier_shutdown(located).await?;
        if self.ask_to_shut_down(located, vm.spec.time_to_shut_down()).await? { Ok(()) } else { Err(still_running(vm)) }
    }

    /// A shutdown from before a crash holds the guest's lock, and would make a second one fail.
    pub(super) async fn await_earlier_shutdown(&self, located: &Located) -> Result<()> {
        let mut poll = Poll::new(format!("an earlier shutdown of {located}"));
        while self.is_shutting_down(located).await? {
            poll.pause().await?;
        }
        Ok(())
    }

    /// Gives whether the guest is off.
    pub(super) async fn ask_to_shut_down(&self, located: &Located, timeout: Duration) -> Result<bool> {
        let path = format!("{}/status/shutdown", located.path);
        let task = match self.client.request(Method::POST, &path, &[("timeout", timeout.as_secs().to_string())]).await {
            Err(refusal) if is_already_off(&refusal) => return Ok(true),
            task => task?,
        };
        match self.client.follow_for(&task, timeout + REPORTING_TIME).await {
            // Proxmox's words for this include "got timeout", which elsewhere means that it is worth trying again.
            Err(Failed(reason) | Transient(reason)) if GUEST_OUTLASTED.iter().any(|sign| reason.contains(sign)) => {
                return Ok(false);
            }
            other => other?,
        }

        if Task::is_ha_request(&task) {
            return self.await_stop(located, timeout).await.map(|()| true);
        }
        Ok(!self.is_running(located).await?)
    }

    /// A start that is asked for before the HA manager has noted the stop would be lost.
    async fn await_stop(&self, located: &Located, timeout: Duration) -> Result<()> {
        let mut poll = Poll::lasting(format!("HA's stop of {located}"), timeout + HA_TIME);
        while !self.status(located).await?.stays_off() {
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
        match self.client.request(Method::POST, &format!("{}/status/stop", located.path), &parameters).await {
            Err(refusal) if is_already_off(&refusal) => {}
            task => self.client.follow(&task?).await?,
        }
        if is_under_ha { self.await_stop(located, Duration::ZERO).await } else { Ok(()) }
    }

    async fn is_shutting_down(&self, located: &Located) -> Result<bool> {
        let tasks = self.client.active_tasks(&located.node).await?;
        let is_shutdown = |task: &&Task| ["qmshutdown", "vzshutdown"].contains(&task.kind.as_str());
        Ok(tasks.iter().filter(is_shutdown).any(|task| task.subject == located.vmid.to_string()))
    }
}
