//! Starting and stopping a domain. Its power is cut only when that is asked for.

use std::time::{Duration, Instant};

use super::Libvirt;
use super::settings::Located;
use super::steps::POLL;
use crate::providers::{Result, StepInput, still_running};
use crate::vm::{Power, Vm};

/// A guest that is still booting does not hear the first request to shut down.
const ASK_AGAIN: Duration = Duration::from_secs(10);

impl Libvirt {
    pub(super) async fn switch(&self, vm: &Vm, input: &StepInput) -> Result<()> {
        let Located { lasting, live, .. } = self.ours(vm).await?;
        match (input.wanted.power, live.is_running) {
            (Some(Power::Stopped), true) => self.stop(vm, input.force).await,
            (Some(Power::Running), false) => {
                // A name that is taken must not keep it off. The next plan says so.
                let _ = self.catch_up_name(&lasting).await;
                self.virsh.run(&["start", "--domain", &lasting.uuid]).await.map(drop)
            }
            _ => Ok(()),
        }
    }

    pub(super) async fn stop(&self, vm: &Vm, force: bool) -> Result<()> {
        let Some(located) = self.find(vm).await? else { return Ok(()) };
        if !located.live.is_running {
            return Ok(());
        }
        let uuid = &located.lasting.uuid;
        if force { self.cut_power(uuid).await } else { self.shut_down(vm, uuid).await }
    }

    async fn shut_down(&self, vm: &Vm, uuid: &str) -> Result<()> {
        let deadline = Instant::now() + vm.spec.time_to_shut_down();
        let mut next_request = Instant::now();
        while self.is_running(uuid).await? {
            if Instant::now() >= deadline {
                return Err(still_running(vm));
            }
            if Instant::now() >= next_request {
                // It may have stopped just now. One that cannot be asked is still running at the deadline.
                let _ = self.virsh.run(&["shutdown", "--domain", uuid]).await;
                next_request = Instant::now() + ASK_AGAIN;
            }
            tokio::time::sleep(POLL).await;
        }
        Ok(())
    }

    async fn cut_power(&self, uuid: &str) -> Result<()> {
        match self.virsh.run(&["destroy", "--domain", uuid]).await {
            // libvirt also refuses a domain that has stopped just now.
            Err(error) if self.is_running(uuid).await? => Err(error),
            _ => Ok(()),
        }
    }

    async fn is_running(&self, uuid: &str) -> Result<bool> {
        Ok(self.virsh.list(&["list", "--uuid"]).await?.iter().any(|running| running == uuid))
    }
}
