//! Brings a running guest up to its lasting definition, as far as QEMU allows.

use std::fmt::Display;
use std::time::{Duration, Instant};

use super::Libvirt;
use super::devices::{Drive, limits};
use super::domain::Domain;
use super::nics::for_running_guest;
use super::settings::Located;
use super::steps::POLL;
use super::virsh::INPUT;
use crate::providers::ProviderError::Failed;
use crate::providers::Result;
use crate::vm::{Bus, Vm};

/// How long a guest may take to let go of a device.
const RELEASE_TIME: Duration = Duration::from_secs(30);

impl Libvirt {
    /// What fails does not keep the rest from being tried.
    pub(super) async fn catch_up(&self, vm: &Vm, located: &Located) -> Result<()> {
        let outcomes = [
            self.catch_up_description(located).await,
            self.catch_up_limits(located).await,
            self.catch_up_links(located).await,
            self.plug_in_disks(located).await,
            self.plug_in_nics(vm, located).await,
        ];
        outcomes.into_iter().collect()
    }

    async fn catch_up_description(&self, Located { lasting, live, .. }: &Located) -> Result<()> {
        if lasting.description != live.description {
            self.virsh.run(&["desc", "--domain", &live.uuid, "--live", "--", &lasting.description]).await?;
        }
        Ok(())
    }

    async fn catch_up_limits(&self, Located { lasting, live, .. }: &Located) -> Result<()> {
        for disk in lasting.disks() {
            let wanted = limits(&disk.options);
            if live.disk(&disk.slot).is_none_or(|running| limits(&running.options) == wanted) {
                continue;
            }
            let flags = wanted.map(|(name, limit)| format!("--{}={}", name.replace('_', "-"), limit.unwrap_or(0)));
            let mut command = vec!["blkdeviotune", "--domain", &live.uuid, "--device", &disk.slot, "--live"];
            command.extend(flags.iter().map(String::as_str));
            self.virsh.run(&command).await?;
        }
        Ok(())
    }

    async fn catch_up_links(&self, Located { lasting, live, .. }: &Located) -> Result<()> {
        for nic in lasting.nics.values() {
            if let Some(running) = live.nic_with(&nic.link.mac).filter(|running| !nic.is_plugged_in_like(running)) {
                self.send_device("update-device", live, for_running_guest(nic, running)).await?;
            }
        }
        Ok(())
    }

    async fn plug_in_disks(&self, Located { lasting, live, .. }: &Located) -> Result<()> {
        let is_new =
            |disk: &&Drive| live.disk(&disk.slot).is_none() && disk.options.bus.is_some_and(Bus::takes_disks_live);
        let disks: Vec<&Drive> = lasting.disks().filter(is_new).collect();
        if disks.is_empty() {
            return Ok(());
        }
        for thread in lasting.io_threads.difference(&live.io_threads) {
            self.virsh.run(&["iothreadadd", "--domain", &live.uuid, "--id", &thread.to_string(), "--live"]).await?;
        }
        for controller in &lasting.scsi_controllers {
            if live.scsi_controllers.iter().all(|running| running.get("@index") != controller.get("@index")) {
                self.send_device("attach-device", live, controller).await?;
            }
        }
        for disk in disks {
            self.send_device("attach-device", live, &disk.tag).await?;
        }
        Ok(())
    }

    async fn plug_in_nics(&self, vm: &Vm, Located { lasting, live, .. }: &Located) -> Result<()> {
        for nic in live.nics.values().filter(|nic| lasting.nic_with(&nic.link.mac).is_none()) {
            self.send_device("detach-device", live, &nic.tag).await?;
            self.await_release(vm, "a NIC", |now| now.nic_with(&nic.link.mac).is_none()).await?;
        }
        for nic in lasting.nics.values().filter(|nic| live.nic_with(&nic.link.mac).is_none()) {
            self.send_device("attach-device", live, &nic.tag).await?;
        }
        Ok(())
    }

    pub(super) async fn unplug_disk(&self, vm: &Vm, live: &Domain, disk: &Drive) -> Result<()> {
        if let Some(bus) = disk.options.bus.filter(|bus| !bus.takes_disks_live()) {
            return Err(Failed(format!(
                "a running guest cannot give up its disk {} on {bus}; run `fleetd vm stop {}`, and apply again",
                disk.slot, vm.id
            )));
        }
        self.virsh.run(&["detach-disk", "--domain", &live.uuid, "--target", &disk.slot, "--live"]).await?;
        self.await_release(vm, &format!("its disk {}", disk.slot), |now| now.disk(&disk.slot).is_none()).await
    }

    async fn send_device(&self, command: &str, live: &Domain, device: impl Display) -> Result<()> {
        self.virsh.feed(&[command, "--domain", &live.uuid, "--file", INPUT, "--live"], &device.to_string()).await
    }

    async fn await_release(&self, vm: &Vm, what: &str, is_released: impl Fn(&Domain) -> bool) -> Result<()> {
        let deadline = Instant::now() + RELEASE_TIME;
        loop {
            match self.ours(vm).await?.live {
                now if !now.is_running || is_released(&now) => return Ok(()),
                _ if Instant::now() < deadline => tokio::time::sleep(POLL).await,
                _ => {
                    return Err(Failed(format!(
                        "the guest did not let go of {what}; run `fleetd vm stop {}`, and apply again",
                        vm.id
                    )));
                }
            }
        }
    }
}
