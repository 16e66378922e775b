//! The steps of making and destroying a VM. Each looks first, so repeating one does no harm.

use std::collections::BTreeSet;
use std::time::Duration;

use fleetd_shared::units::{GIB, Size};

use super::Libvirt;
use super::domain::Domain;
use super::names::{disk_name, helper_name, is_disk_of, is_named_after, seed_name, slots_on, uuid_of};
use super::settings::Located;
use super::system::{System, boot_bus, boot_format, empty_machine};
use super::virsh::INPUT;
use crate::providers::ProviderError::Failed;
use crate::providers::Result;
use crate::vm::{Noted, Vm};

pub(super) const POLL: Duration = Duration::from_millis(500);

impl Libvirt {
    pub(super) async fn define(&self, xml: &str) -> Result<()> {
        self.virsh.feed(&["define", "--file", INPUT], xml).await
    }

    /// Defines it, and looks at what libvirt has made of that.
    pub(super) async fn redefine(&self, vm: &Vm, domain: &Domain) -> Result<Located> {
        self.define(&domain.xml).await?;
        self.ours(vm).await
    }

    pub(super) async fn has_kvm(&self) -> Result<bool> {
        Ok(self.virsh.run(&["capabilities"]).await?.contains("<domain type='kvm'"))
    }

    /// Makes the domain, or gives the one that is being rebuilt its new system.
    pub(super) async fn make(&self, vm: &mut Vm) -> Result<()> {
        let has_new_system = |domain: &Domain| domain.disks().any(|disk| is_disk_of(&vm.instance, disk.file_name()));
        match self.find(vm).await? {
            None => self.install_system(vm, &self.new_machine(vm).await?).await?,
            Some(found) if !vm.is_rebuilt() || has_new_system(&found.lasting) => {}
            Some(found) if found.live.is_running => {
                return Err(Failed(format!("{} was started with its old system; run `fleetd vm rebuild {0}`", vm.id)));
            }
            Some(found) => self.install_system(vm, &found.lasting).await?,
        }
        vm.uuid = Some(uuid_of(vm));
        self.erase_old_system(vm).await
    }

    async fn new_machine(&self, vm: &Vm) -> Result<Domain> {
        let has_kvm = match self.site.emulate {
            Some(emulate) => !emulate,
            None => self.has_kvm().await?,
        };
        empty_machine(&vm.spec.name, &uuid_of(vm), &self.fleet.described("", vm), has_kvm)
    }

    /// One definition changes the whole system, so the domain always has either the old one or the new.
    async fn install_system(&self, vm: &Vm, domain: &Domain) -> Result<()> {
        let (spec, format) = (&vm.spec, boot_format(&vm.spec));
        let template = self.template_volume(spec).await?;
        let installer = match &spec.installer {
            Some(iso) => Some(self.volume_of(iso, None).await?.path),
            None => None,
        };
        let pool = self.pool(spec.boot_disk.storage.as_ref().unwrap_or(&self.site.pool)).await?;
        let usual_slot = slots_on(boot_bus(spec)).next().unwrap_or_default();
        let name = disk_name(&vm.instance, &usual_slot, format, |_| true);
        // No guest has seen a volume that no domain has, and it may be half a copy, or from an earlier declaration.
        let is_boot_disk =
            |volume: &str| ["vda", "sda"].iter().any(|slot| volume.starts_with(&format!("{}-{slot}.", vm.instance)));
        for begun in self.own_volumes(vm).await?.iter().filter(|volume| is_boot_disk(&volume.name)) {
            self.delete_at(&begun.path).await?;
        }
        match template {
            Some(base) if spec.linked => self.link_volume(&pool, &name, &self.describe(&base.path).await?).await?,
            Some(base) => self.copy_volume(&pool, &name, format, &self.describe(&base.path).await?).await?,
            None => self.create_volume(&pool, &name, format, spec.disk.unwrap_or(Size(GIB))).await?,
        }
        let seed = match spec.lacks_cloud_init {
            true => None,
            false => Some(self.pool(&self.site.pool).await?.place(&seed_name(vm)).path),
        };
        self.define(&domain.with_system(vm, &System { disk: pool.place(&name).path, installer, seed })?.xml).await
    }

    /// What the domain still has is spared, like what any other has.
    async fn erase_old_system(&self, vm: &mut Vm) -> Result<()> {
        let old_system = vm.noted.old_system.clone();
        self.delete_disks(vm, "", &Vec::from_iter(old_system.iter().map(String::as_str))).await?;
        vm.noted = Noted::default();
        Ok(())
    }

    pub(super) async fn mark(&self, vm: &Vm) -> Result<()> {
        let found = self.read(&uuid_of(vm)).await?.filter(|found| !self.fleet.is_rival_of(&found.lasting.description));
        let domain =
            found.ok_or_else(|| Failed(format!("{} is no longer the VM that the plan saw", vm.spec.name)))?.lasting;
        if domain.description.contains(&self.fleet.mark(vm)) {
            return Ok(());
        }
        self.define(&domain.with_text("description", self.fleet.described(&domain.description, vm))?.xml).await
    }

    /// For a domain that is switched off.
    pub(super) async fn catch_up_name(&self, domain: &Domain) -> Result<()> {
        if *domain.called() != domain.name {
            self.virsh.run(&["domrename", "--domain", &domain.uuid, "--new-name", domain.called()]).await?;
        }
        Ok(())
    }

    /// A domain that `virsh managedsave` stopped would go on from its saved memory, with disks that have changed.
    pub(super) async fn forget_memory(&self, domain: &Domain) -> Result<()> {
        self.virsh.run(&["managedsave-remove", "--domain", &domain.uuid]).await.map(drop)
    }

    /// The disks go first, because only the definition says which they are.
    pub(super) async fn remove(&self, vm: &mut Vm, force: bool) -> Result<()> {
        self.recover_definition(vm).await?;
        self.stop(vm, force).await?;
        self.remove_helper(vm).await?;
        let Some(Located { lasting, .. }) = self.find(vm).await? else { return Ok(()) };
        let is_own =
            |path: &&String| vm.spec.imported || is_named_after(vm, path) || lasting.note.adopted.contains(*path);
        let disks = lasting.disks().filter_map(|disk| disk.path.as_ref()).filter(is_own);
        let paths: BTreeSet<&str> = disks.chain(&lasting.note.moving).map(String::as_str).collect();
        self.delete_disks(vm, &lasting.uuid, &Vec::from_iter(paths)).await?;
        let leftovers = ["--managed-save", "--snapshots-metadata", "--checkpoints-metadata", "--nvram"];
        self.virsh.run(&[&["undefine", "--domain", &lasting.uuid], &leftovers[..]].concat()).await.map(drop)
    }

    /// For a VM whose domain is gone, or was never defined.
    pub(super) async fn delete_own_volumes(&self, vm: &mut Vm) -> Result<()> {
        let own = self.own_volumes(vm).await?.into_iter().map(|volume| volume.path);
        let paths: BTreeSet<String> = own.chain(vm.noted.old_system.clone()).collect();
        self.delete_disks(vm, "", &Vec::from_iter(paths.iter().map(String::as_str))).await
    }

    pub(super) async fn list_remains(&self, vm: &Vm) -> Result<Vec<String>> {
        let domain = self.read(&uuid_of(vm)).await?.map(|found| found.lasting.name);
        let helper = self.has_helper(vm).await?.then(|| helper_name(vm));
        let domains = domain.into_iter().chain(helper).map(|name| format!("the domain {name}"));
        let volumes = self.own_volumes(vm).await?.into_iter().map(|volume| format!("the volume {}", volume.path));
        Ok(domains.chain(volumes).collect())
    }
}
