//! Volumes that have a VM's id, and that its configuration does not name.

use std::collections::BTreeSet;

use reqwest::Method;

use super::client::{LOCKED_WORK_TIMED_OUT, escape};
use super::config::text;
use super::listing::content_of_disks;
use super::observe::Found;
use super::{Proxmox, tasks, vmid_of};
use crate::providers::Result;
use crate::vm::{GuestKind, Vm};

impl Proxmox {
    async fn volumes_of(&self, node: &str, storage: &str, kind: GuestKind, vmid: u32) -> Result<BTreeSet<String>> {
        let content = content_of_disks(kind);
        let path = format!("nodes/{node}/storage/{storage}/content?content={content}&vmid={vmid}");
        Ok(self.client.get_list(path).await?.iter().filter_map(|volume| text(&volume["volid"])).collect())
    }

    /// Does work that makes volumes on these shared storages. If Proxmox gives up on it halfway, a volume may be left.
    /// Only one that was not there before is known to come from this work, and is deleted.
    pub(super) async fn allocating(
        &self,
        node: &str,
        kind: GuestKind,
        vmid: u32,
        storages: BTreeSet<String>,
        work: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        let mut before = Vec::new();
        for storage in &storages {
            // One that cannot be listed may play no part in the work.
            before.extend(self.volumes_of(node, storage, kind, vmid).await.map(|known| (storage, known)));
        }
        let outcome = work.await;
        if outcome.as_ref().is_err_and(|error| error.to_string().contains(LOCKED_WORK_TIMED_OUT)) {
            for (storage, known) in before {
                if let Err(error) = self.delete_new_strays(node, storage, kind, vmid, &known).await {
                    tasks::warn(format!(
                        "a disk of {kind} {vmid} that it does not use may be left on {storage}: {error}"
                    ));
                }
            }
        }
        outcome
    }

    async fn delete_new_strays(
        &self,
        node: &str,
        storage: &str,
        kind: GuestKind,
        vmid: u32,
        known: &BTreeSet<String>,
    ) -> Result<()> {
        let present = self.volumes_of(node, storage, kind, vmid).await?;
        let vm = if self.is_free(vmid).await? { None } else { Some(self.read_guest(node, vmid, kind, None).await?) };
        let is_used =
            |volume: &str| vm.as_ref().is_some_and(|vm| vm.config.has_volume(volume) || vm.in_force.has_volume(volume));
        for volume in present.difference(known).filter(|volume| !is_used(volume)) {
            let path = format!("nodes/{node}/storage/{storage}/content/{}", escape(volume));
            self.client.run(Method::DELETE, &path, &[]).await?;
        }
        Ok(())
    }

    /// For a VM that has been destroyed. Backups are meant to outlast it.
    pub(super) async fn find_remains(&self, vm: &Vm) -> Result<Vec<String>> {
        let (listing, kind, vmid) = (self.listing().await?, vm.spec.kind(), vmid_of(vm.guest_id));
        if !self.is_free(vmid).await? {
            let is_ours = matches!(self.find(vm, &listing).await?, Found::Ours(_));
            return Ok(Vec::from_iter(is_ours.then(|| format!("{kind} {vmid}"))));
        }
        let mut remains = BTreeSet::new();
        for (name, storage) in listing.storages().iter().filter(|(_, storage)| storage.holds(kind)) {
            let nodes = storage.nodes.iter().filter(|node| listing.is_online(node));
            for node in nodes.take(if storage.is_shared { 1 } else { usize::MAX }) {
                // A storage that is switched off or out of reach has had no volume of the VM's either.
                let volumes = self.volumes_of(node, name, kind, vmid).await.unwrap_or_default();
                remains.extend(volumes.iter().map(|volume| format!("the volume {volume}")));
            }
        }
        Ok(Vec::from_iter(remains))
    }
}
