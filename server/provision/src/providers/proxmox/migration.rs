//! Moving a guest to another node of the cluster.

use std::time::Instant;

use fleetd_shared::diagnostic::Problem;
use reqwest::Method;

use super::Proxmox;
use super::config::{Config, text};
use super::listing::Listing;
use super::observe::Located;
use super::status::{HA_TIME, HaState};
use super::tasks::{Poll, Task};
use crate::providers::ProviderError::{Failed, Transient};
use crate::providers::Result;
use crate::vm::{GuestKind, Vm};

/// What keeps a VM on its node. Proxmox would find most of it too, but moves a VM whose snippets stay behind.
pub(super) fn obstacles(config: &Config, is_running: bool, listing: &Listing) -> Vec<Problem> {
    let storages = listing.storages();
    let local = |volume: &str| storages.get(volume.split_once(':')?.0).filter(|storage| !storage.is_shared);
    let mut obstacles = Vec::new();
    for (_, drive) in config.drives().filter(|(_, drive)| drive.is_cdrom() && !drive.is_cloud_init()) {
        if local(drive.volume()).is_some() {
            let cause = format!("only its own node has its ISO {}", drive.volume());
            obstacles.push(Problem::new(cause).next("keep ISOs on a shared `iso_storage`, or take that one out"));
        }
    }
    let snippets = config.properties("cicustom").filter(|_| config.cloud_init_drive().is_some()).unwrap_or_default();
    if let Some((_, snippet)) = snippets.pairs().find(|(_, snippet)| local(snippet).is_some()) {
        let cause = format!("every start reads its snippet {snippet}, which only its own node has");
        obstacles
            .push(Problem::new(cause).next("keep `snippets` on a shared storage, or do without them, and rebuild it"));
    }
    let has_snapshots = config.settings().has_snapshots;
    let is_on_lvm = |volume: &str| volume.split_once(':').is_some_and(|(storage, _)| listing.is_lvm(storage));
    if has_snapshots && config.disks().any(|(_, disk)| local(disk.volume()).is_some() && is_on_lvm(disk.volume())) {
        let cause = "it has snapshots of a disk on its node's own LVM";
        obstacles.push(Problem::new(cause).next("delete those with `fleetd vm snapshot --delete`"));
    }
    if !is_running {
        return obstacles;
    }
    let stop_first = "stop it first, with `fleetd vm stop` or `power: stopped`";
    let mut devices = config.numbered("hostpci").chain(config.numbered("usb")).map(|(_, device)| device);
    if devices.any(|device| device.get("mdev").is_none() && device.main("host") != Some("spice")) {
        obstacles.push(Problem::new("it runs, and has a device of its node").next(stop_first));
    }
    let is_copied_live = |volume: &str| local(volume).is_some_and(|storage| !storage.can_replicate);
    if has_snapshots && config.disks().any(|(_, disk)| is_copied_live(disk.volume())) {
        let cause = "it runs, and has snapshots of a disk on its node's own storage";
        obstacles.push(Problem::new(cause).next(format!("delete those, or {stop_first}")));
    }
    obstacles
}

impl Proxmox {
    pub(super) async fn migrate(&self, vm: &mut Vm, destination: Option<&str>) -> Result<()> {
        let Some(destination) = destination else { return Ok(()) };
        let located = self.ours(vm).await?;
        if located.node != destination && self.status(&located).await?.ha != HaState::Unmanaged {
            self.ha_config().await?.refuse_to_move_others(vm)?;
        }
        self.move_to(located, destination).await?;
        vm.node = Some(destination.into());
        Ok(())
    }

    pub(super) async fn move_to(&self, located: Located, destination: &str) -> Result<()> {
        let located = self.at_rest(located).await?;
        if located.node == destination {
            return Ok(());
        }
        let is_running = self.ready_for_requests(&located, self.status(&located).await?).await?.is_running;
        if let Some(obstacle) = located.obstacles_to_moving(is_running, &self.listing().await?).first() {
            return Err(Failed(format!("it cannot move to {destination}: {obstacle}")));
        }
        let mut parameters = vec![("target", destination.to_owned())];
        if is_running && located.kind == GuestKind::Container {
            return Err(Failed(format!("someone has started {located}, which must be off to move; try again")));
        } else if is_running {
            parameters.extend([("online", "1".into()), ("with-local-disks", "1".into())]);
        }
        let task = self.client.request(Method::POST, &format!("{}/migrate", located.path), &parameters).await?;
        self.client.follow(&task).await?;
        if Task::is_ha_request(&task) { self.await_move(&located, destination).await } else { Ok(()) }
    }

    /// The HA manager reports nothing back, so a move that has not begun in time, or has ended elsewhere, has failed.
    async fn await_move(&self, before: &Located, destination: &str) -> Result<()> {
        let vmid = before.vmid;
        let (mut poll, mut deadline) = (Poll::new(format!("the move to {destination}")), Instant::now() + HA_TIME);
        loop {
            let look = async {
                let node = self.listing().await?.guests.get(&vmid).and_then(|guest| text(&guest["node"]));
                let node = node.ok_or_else(|| Failed(format!("{before} is gone")))?;
                let located = self.read_guest(&node, vmid, before.kind, None).await?;
                let is_moving =
                    located.config.get("lock").is_some() || self.status(&located).await?.ha == HaState::Moving;
                Ok((located, is_moving))
            };
            match look.await {
                Ok((_, true)) => deadline = Instant::now() + HA_TIME,
                Ok((located, _)) if located.node == destination => return Ok(()),
                Ok((located, _)) if Instant::now() >= deadline => {
                    return Err(Failed(format!(
                        "HA has not moved it to {destination}; the reason is in the tasks of {} in Proxmox",
                        located.node
                    )));
                }
                // It has changed nodes between two requests.
                Ok(_) | Err(Transient(_)) => {}
                Err(error) => return Err(error),
            }
            poll.pause().await?;
        }
    }
}
