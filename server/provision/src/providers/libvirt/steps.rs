//! The steps of making and destroying a VM. Each looks first, so repeating one does no harm.

use std::time::Duration;

use fleetd_shared::units::{GIB, Size};

use super::Libvirt;
use super::definition::{self, BOOT_SLOT, Hardware};
use super::domain::Domain;
use super::observe::{Located, uuid_of};
use super::virsh::INPUT;
use super::volumes::{disk_name, seed_name};
use crate::providers::ProviderError::Failed;
use crate::providers::Result;
use crate::vm::Vm;

pub(super) const POLL: Duration = Duration::from_millis(500);

impl Libvirt {
    pub(super) async fn define(&self, xml: &str) -> Result<()> {
        self.virsh.feed(&["define", "--file", INPUT], xml).await
    }

    pub(super) async fn has_kvm(&self) -> Result<bool> {
        Ok(self.virsh.run(&["capabilities"]).await?.contains("<domain type='kvm'"))
    }

    pub(super) async fn make(&self, vm: &mut Vm) -> Result<()> {
        let uuid = uuid_of(vm);
        if self.find(vm).await?.is_none() {
            let (pool, name) = (self.pool(&self.site.pool).await?, disk_name(vm, BOOT_SLOT));
            let origin = self.origin(&pool, &vm.spec).await?;
            // No guest has seen a volume that has no domain, and it may be half a copy.
            self.delete_volume(&pool, &name).await?;
            let disk = match vm.spec.installer {
                Some(_) => self.create_volume(&pool, &name, "qcow2", vm.spec.disk.unwrap_or(Size(GIB))).await?,
                None => self.derive_volume(&pool, &name, &origin, vm.spec.linked).await?,
            };
            let hardware = Hardware {
                uuid: &uuid,
                description: &self.fleet.described("", vm),
                has_kvm: match self.site.emulate {
                    Some(emulate) => !emulate,
                    None => self.has_kvm().await?,
                },
                disk: &disk,
                installer: vm.spec.installer.as_ref().map(|_| &origin),
                seed: &pool.place(&seed_name(vm)),
            };
            self.define(&definition::new(vm, &hardware)).await?;
        }
        vm.uuid = Some(uuid);
        Ok(())
    }

    pub(super) async fn mark(&self, vm: &Vm) -> Result<()> {
        let found = self.read(&uuid_of(vm)).await?.filter(|found| !self.fleet.is_rival_of(&found.lasting.description));
        let domain =
            found.ok_or_else(|| Failed(format!("{} is no longer the VM that the plan saw", vm.spec.name)))?.lasting;
        if domain.description.contains(&self.fleet.mark(vm)) {
            return Ok(());
        }
        self.define(&definition::with_description(&domain, &self.fleet.described(&domain.description, vm))?).await
    }

    /// For a domain that is switched off.
    pub(super) async fn catch_up_name(&self, domain: &Domain) -> Result<()> {
        if *domain.called() != domain.name {
            self.virsh.run(&["domrename", "--domain", &domain.uuid, "--new-name", domain.called()]).await?;
        }
        Ok(())
    }

    /// The disks go first, because only the definition says which they are.
    pub(super) async fn remove(&self, vm: &mut Vm, force: bool) -> Result<()> {
        self.stop(vm, force).await?;
        let Some(Located { lasting, .. }) = self.find(vm).await? else { return Ok(()) };
        let is_own = |path: &&str| vm.spec.imported || path.contains(&vm.instance);
        let paths: Vec<&str> = lasting.disks().filter_map(|disk| disk.path.as_deref()).filter(is_own).collect();
        self.delete_disks(vm, &lasting.uuid, &paths).await?;
        let leftovers = ["--managed-save", "--snapshots-metadata", "--checkpoints-metadata", "--nvram"];
        self.virsh.run(&[&["undefine", "--domain", &lasting.uuid], &leftovers[..]].concat()).await.map(drop)
    }

    /// The drives stay, because only their media can go while the VM runs. An installer's ISO stays for the next VM.
    pub(super) async fn eject(&self, vm: &mut Vm) -> Result<()> {
        let Located { lasting, live, .. } = self.ours(vm).await?;
        let is_ours = |path: &String| path.contains("/fleetd-") && path.ends_with(".iso");
        for (domain, scope) in live.is_running.then_some((&live, "--live")).into_iter().chain([(&lasting, "--config")])
        {
            for drive in domain.drives.iter().filter(|drive| drive.path.as_ref().is_some_and(is_ours)) {
                self.virsh
                    .run(&[
                        "change-media",
                        "--domain",
                        &domain.uuid,
                        "--path",
                        &drive.slot,
                        "--eject",
                        "--force",
                        scope,
                    ])
                    .await?;
            }
        }
        self.delete_volume(&self.pool(&self.site.pool).await?, &seed_name(vm)).await.map(|()| vm.has_media = false)
    }
}
