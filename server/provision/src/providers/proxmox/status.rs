//! Whether a VM runs, and what the HA manager is doing with it.

use std::time::{Duration, Instant};

use super::Proxmox;
use super::config::number;
use super::ha::sid_of;
use super::observe::Located;
use super::tasks::Poll;
use crate::providers::ProviderError::{Failed, Transient};
use crate::providers::{ProviderError, Result};

/// The HA manager looks at its requests every ten seconds, and the node at its orders as often. A manager that has
/// been idle must first be elected.
pub(super) const HA_TIME: Duration = Duration::from_secs(180);

#[derive(Clone, Copy)]
pub(super) struct Status {
    pub is_running: bool,
    /// It counts as running too, and does not hear a request to shut down.
    pub is_paused: bool,
    pub ha: HaState,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum HaState {
    Unmanaged,
    Started,
    Stopped,
    Stopping,
    Moving,
    Error,
    /// The manager has not seen the VM yet, or is about to act.
    Undecided,
}

impl Status {
    /// Off, and nothing is going to start it.
    pub fn stays_off(self) -> bool {
        !self.is_running && matches!(self.ha, HaState::Unmanaged | HaState::Stopped | HaState::Error)
    }
}

impl Proxmox {
    pub(super) async fn status(&self, located: &Located) -> Result<Status> {
        let status = match self.client.get(&format!("{}/status/current", located.path)).await {
            // It has changed nodes since it was found.
            Err(refusal) if refusal.status == Some(500) => return Err(Transient(refusal.error.to_string())),
            status => status?,
        };
        let ha = match status["ha"]["state"].as_str() {
            _ if number(&status["ha"]["managed"]) != Some(1) => HaState::Unmanaged,
            Some("started") => HaState::Started,
            Some("stopped") => HaState::Stopped,
            Some("request_stop") => HaState::Stopping,
            Some("migrate" | "relocate") => HaState::Moving,
            Some("error") => HaState::Error,
            _ => HaState::Undecided,
        };
        let is_paused = matches!(status["qmpstatus"].as_str(), Some("paused" | "prelaunch" | "suspended"));
        Ok(Status { is_running: status["status"] == "running", is_paused, ha })
    }

    pub(super) async fn is_running(&self, located: &Located) -> Result<bool> {
        Ok(self.status(located).await?.is_running)
    }

    /// The status once HA would take a request. It drops one for a VM that it is busy with, and tells nobody.
    pub(super) async fn ready_for_requests(&self, located: &Located, mut status: Status) -> Result<Status> {
        let deadline = Instant::now() + HA_TIME;
        let mut poll = Poll::new(format!("HA's work on {located}"));
        loop {
            match status.ha {
                HaState::Unmanaged | HaState::Started | HaState::Stopped => return Ok(status),
                HaState::Error => return Err(given_up(located)),
                HaState::Undecided if Instant::now() >= deadline => {
                    return Err(Failed(format!(
                        "HA takes no requests for {located}; on a node, see `ha-manager status`"
                    )));
                }
                HaState::Undecided | HaState::Stopping | HaState::Moving => poll.pause().await?,
            }
            status = self.status(located).await?;
        }
    }
}

pub(super) fn given_up(located: &Located) -> ProviderError {
    let sid = sid_of(located.kind, located.vmid);
    Failed(format!(
        "HA has given up on {located}; find the reason in its tasks in Proxmox, and then run \
         `ha-manager set {sid} --state disabled` on a node"
    ))
}
