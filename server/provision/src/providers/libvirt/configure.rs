//! Changes a domain in place: first its lasting definition, and then the running guest.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::Libvirt;
use super::definition::Revision;
use super::observe::Located;
use super::steps::POLL;
use super::virsh::INPUT;
use super::volumes::{Volume, about, disk_name};
use crate::providers::ProviderError::{Failed, Transient};
use crate::providers::Result;
use crate::vm::{Dropped, Vm, VmSpec};

/// How long a guest may take to let go of a device.
const RELEASE_TIME: Duration = Duration::from_secs(30);

impl Libvirt {
    pub(super) async fn configure(&self, vm: &mut Vm, wanted: &VmSpec, dropped: &Dropped) -> Result<()> {
        let mut located = self.ours(vm).await?;
        self.erase_disks(vm, &located, dropped).await?;
        let (volumes, networks) = (&self.new_volumes(vm, &located, wanted).await?, &self.network_names().await?);
        if let Some(xml) = (Revision { vm, wanted, dropped, volumes, networks }).of(&located.lasting)? {
            self.define(&xml).await?;
            located = self.ours(vm).await?;
        }
        let Located { lasting, live, .. } = &located;
        if wanted.memory.is_some_and(|memory| Some(memory) != lasting.memory) {
            return Err(Failed(
                "libvirt takes this VM's memory from its NUMA cells; change those, or ignore `memory`".into(),
            ));
        }
        if let Some(starts) = wanted.start_at_boot
            && starts != self.starts_at_boot().await?.contains(&lasting.uuid)
        {
            let flag: &[&str] = if starts { &[] } else { &["--disable"] };
            self.virsh.run(&[&["autostart", "--domain", &lasting.uuid], flag].concat()).await?;
        }
        self.grow_disks(&located, wanted).await?;
        if !live.is_running {
            return self.catch_up_name(lasting).await;
        }
        if let Err(error) = self.catch_up_devices(vm, &located).await {
            vm.warning = Some(format!("a device waits for a restart, because {error}"));
        }
        Ok(())
    }

    async fn new_volumes(&self, vm: &Vm, located: &Located, wanted: &VmSpec) -> Result<BTreeMap<String, Volume>> {
        let mut volumes = BTreeMap::new();
        for (name, disk) in &wanted.disks {
            let Some(slot) = disk.slot.as_ref().filter(|slot| located.lasting.disk(slot).is_none()) else { continue };
            let pool = self.pool(disk.options.storage.as_ref().unwrap_or(&self.site.pool)).await?;
            let volume = match pool.get(&disk_name(vm, slot)) {
                Some(begun) => begun.clone(),
                None => self.create_volume(&pool, &disk_name(vm, slot), "qcow2", disk.size).await?,
            };
            volumes.insert(name.clone(), volume);
        }
        Ok(volumes)
    }

    /// A disk stays in the definition until its volume is gone, so that a crash cannot leave a stray one.
    async fn erase_disks(&self, vm: &mut Vm, Located { lasting, live, .. }: &Located, dropped: &Dropped) -> Result<()> {
        for disk in lasting.disks().filter(|disk| dropped.disks.contains(&disk.slot)) {
            if live.is_running && live.disk(&disk.slot).is_some() {
                self.virsh.run(&["detach-disk", "--domain", &live.uuid, "--target", &disk.slot, "--live"]).await?;
                let what = format!("its disk {}", disk.slot);
                self.await_release(vm, &what, |now| now.live.disk(&disk.slot).is_none()).await?;
            }
            self.delete_disks(vm, &lasting.uuid, &Vec::from_iter(disk.path.as_deref())).await?;
        }
        Ok(())
    }

    async fn await_release(&self, vm: &Vm, what: &str, is_released: impl Fn(&Located) -> bool) -> Result<()> {
        let deadline = Instant::now() + RELEASE_TIME;
        loop {
            match self.ours(vm).await? {
                now if !now.live.is_running || is_released(&now) => return Ok(()),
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

    async fn grow_disks(&self, Located { lasting, live, sizes }: &Located, wanted: &VmSpec) -> Result<()> {
        let further = wanted.disks.values().filter_map(|disk| Some((lasting.disk(disk.slot.as_ref()?)?, disk.size)));
        for (disk, size) in lasting.boot_disk().zip(wanted.disk).into_iter().chain(further) {
            // Resizing would also cut down a disk that has been grown by hand.
            let unknown = || Transient(format!("libvirt did not tell the size of the disk {}", disk.slot));
            if *sizes.get(&disk.slot).ok_or_else(unknown)? >= size {
                continue;
            }
            let bytes = format!("{}b", size.0);
            // QEMU holds a lock on the image for as long as it runs.
            let command = match live.is_running && live.disk(&disk.slot).is_some() {
                true => vec!["blockresize", "--domain", &live.uuid, "--path", &disk.slot, "--size", &bytes],
                false => about(&["vol-resize", "--capacity", &bytes], disk.path.as_deref().unwrap_or("/")),
            };
            self.virsh.run(&command).await?;
        }
        Ok(())
    }

    async fn catch_up_devices(&self, vm: &Vm, Located { lasting, live, .. }: &Located) -> Result<()> {
        let send = async |command: &str, xml: &str| {
            self.virsh.feed(&[command, "--domain", &live.uuid, "--file", INPUT, "--live"], xml).await
        };
        for nic in live.nics.values().filter(|nic| lasting.nic_with(&nic.link.mac).is_none()) {
            send("detach-device", live.text_at(&nic.place)).await?;
            self.await_release(vm, "a NIC", |now| now.live.nic_with(&nic.link.mac).is_none()).await?;
        }
        for disk in lasting.disks().filter(|disk| live.disk(&disk.slot).is_none()) {
            send("attach-device", lasting.text_at(&disk.place)).await?;
        }
        for nic in lasting.nics.values() {
            match live.nic_with(&nic.link.mac) {
                None => send("attach-device", lasting.text_at(&nic.place)).await?,
                Some(own) if own.link != nic.link => send("update-device", lasting.text_at(&nic.place)).await?,
                Some(_) => {}
            }
        }
        Ok(())
    }
}
