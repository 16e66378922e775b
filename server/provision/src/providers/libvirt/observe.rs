//! Looking at a host's domains.

use std::collections::BTreeMap;

use fleetd_shared::units::Size;

use super::Libvirt;
use super::domain::Domain;
use super::names::{is_helper, seed_name, slots_for_further_disks, uuid_of};
use super::retire::boots_foreign_volume;
use super::settings::Located;
use super::volumes::about;
use crate::plan::{Inventory, Observed, Settings, Storage, Survey, UnmanagedGuest};
use crate::providers::ProviderError::{Failed, Transient};
use crate::providers::Result;
use crate::vm::{DiskFormat, Vm, VmSpec};

/// The password of a display is in the definition only if it is asked for, and would be lost on the way back.
fn dump_lasting(uuid: &str) -> Vec<&str> {
    vec!["dumpxml", "--inactive", "--security-info", "--domain", uuid]
}

impl Libvirt {
    async fn uuids(&self, filters: &[&str]) -> Result<Vec<String>> {
        self.virsh.list(&[&["list", "--all", "--uuid"], filters].concat()).await
    }

    /// Every domain's lasting definition, but for the helpers of snapshots.
    pub(super) async fn domains(&self) -> Result<Vec<Domain>> {
        let uuids = self.uuids(&[]).await?;
        let answers = self.virsh.batch(&uuids.iter().map(|uuid| dump_lasting(uuid)).collect::<Vec<_>>()).await?;
        if answers.iter().any(String::is_empty) {
            // One that was removed meanwhile is gone. One that cannot be read must not be taken for gone.
            let left = self.uuids(&[]).await?;
            if let Some((uuid, _)) =
                uuids.iter().zip(&answers).find(|(uuid, xml)| xml.is_empty() && left.contains(uuid))
            {
                self.virsh.run(&dump_lasting(uuid)).await?;
                return Err(Transient(format!("libvirt did not show the domain {uuid}")));
            }
        }
        let parsed = answers.iter().filter(|xml| !xml.is_empty()).map(|xml| Domain::parse(xml));
        parsed.filter(|domain| !domain.as_ref().is_ok_and(|domain| is_helper(&domain.name))).collect()
    }

    /// Adds what the lasting definitions do not show.
    async fn locate(&self, domains: Vec<Domain>) -> Result<Vec<Located>> {
        let mut questions = Vec::new();
        for domain in &domains {
            questions.push(vec!["dumpxml", "--domain", &domain.uuid]);
            questions.push(vec!["snapshot-list", "--name", "--domain", &domain.uuid]);
            let paths = domain.drives.iter().flat_map(|drive| &drive.path);
            questions.extend(paths.map(|path| vec!["vol-pool", "--vol", path]));
            for disk in domain.disks() {
                questions.push(vec!["domblkinfo", "--domain", &domain.uuid, "--device", &disk.slot]);
                questions.push(about(&["vol-info", "--bytes"], disk.path.as_deref().unwrap_or("/")));
            }
        }
        let mut answers = self.virsh.batch(&questions).await?.into_iter();
        let locate = |lasting: Domain| {
            let live = answers.next().filter(|xml| !xml.is_empty());
            let live = live.ok_or_else(|| Transient(format!("{} went away while fleetd looked", lasting.name)))?;
            let mut located = Located::new(lasting, Domain::parse(&live)?);
            located.has_snapshots = answers.next().is_some_and(|names| !names.is_empty());
            for drive in &located.lasting.drives {
                let Some(path) = &drive.path else { continue };
                let named = path.split_once('/').map(|(pool, _)| pool.to_owned());
                let pool = [answers.next(), named].into_iter().flatten().find(|pool| !pool.is_empty());
                located.pools.extend(pool.map(|pool| (drive.slot.clone(), pool)));
            }
            for disk in located.lasting.disks() {
                // A disk may be in no pool, or not be in the running domain yet, so either answer will do.
                let size = [answers.next(), answers.next()].iter().flatten().find_map(|answer| capacity(answer));
                located.sizes.extend(size.map(|size| (disk.slot.clone(), size)));
            }
            Ok(located)
        };
        domains.into_iter().map(locate).collect()
    }

    pub(super) async fn read(&self, uuid: &str) -> Result<Option<Located>> {
        if !self.uuids(&[]).await?.iter().any(|listed| listed == uuid) {
            return Ok(None);
        }
        let lasting = Domain::parse(&self.virsh.run(&dump_lasting(uuid)).await?)?;
        Ok(self.locate(vec![lasting]).await?.pop())
    }

    fn lost_mark(&self, vm: &Vm, domain: &Domain) -> Option<String> {
        let mark = self.fleet.mark(vm);
        let way_out = format!("put it back, or run `fleetd vm forget {}`", vm.id);
        (!domain.description.contains(&mark)).then(|| format!("its description has lost the line `{mark}`; {way_out}"))
    }

    /// Fails for a domain that has the VM's uuid, but not our mark.
    pub(super) async fn find(&self, vm: &Vm) -> Result<Option<Located>> {
        let found = self.read(&uuid_of(vm)).await?;
        found.as_ref().and_then(|found| self.lost_mark(vm, &found.lasting)).map_or(Ok(found), |lost| Err(Failed(lost)))
    }

    pub(super) async fn ours(&self, vm: &Vm) -> Result<Located> {
        self.find(vm).await?.ok_or_else(|| Failed(format!("the domain {} is gone", vm.spec.name)))
    }

    pub(super) async fn starts_at_boot(&self) -> Result<Vec<String>> {
        self.uuids(&["--autostart"]).await
    }

    /// Memory that `virsh managedsave` has saved names the volumes of that time, and needs them to go on.
    pub(super) async fn refuse_if_saved(&self, Located { lasting, live, .. }: &Located) -> Result<()> {
        if !live.is_running && self.uuids(&["--with-managed-save"]).await?.contains(&lasting.uuid) {
            return Err(Failed(format!(
                "{} has saved memory, which needs its disks as they are; start it first",
                lasting.name
            )));
        }
        Ok(())
    }

    pub(super) fn node(&self) -> String {
        self.virsh.host().unwrap_or("localhost".into())
    }

    async fn settings(&self, domains: Vec<Domain>) -> Result<Vec<Settings>> {
        let at_boot = if domains.is_empty() { Vec::new() } else { self.starts_at_boot().await? };
        let settings = |located: Located| Settings {
            node: Some(self.node()),
            ..located.settings(&self.site.pool, at_boot.contains(&located.lasting.uuid))
        };
        Ok(self.locate(domains).await?.into_iter().map(settings).collect())
    }

    pub(super) async fn observe(&self, vms: &[&Vm], declared: &[&VmSpec]) -> Result<Survey> {
        let mut domains = self.domains().await?;
        let is_missing =
            |vm: &&&Vm| self.kept_definition(vm).exists() && domains.iter().all(|it| it.uuid != uuid_of(vm));
        for vm in Vec::from_iter(vms.iter().filter(is_missing)) {
            self.recover_definition(vm).await?;
            domains = self.domains().await?;
        }
        let templates = self.templates(&domains, declared).await?;
        let by_uuid: BTreeMap<String, &Vm> = vms.iter().map(|vm| (uuid_of(vm), *vm)).collect();
        let (ours, others): (Vec<_>, Vec<_>) =
            domains.into_iter().partition(|domain| by_uuid.contains_key(&domain.uuid));
        let mut observed: BTreeMap<_, _> = vms.iter().map(|vm| (vm.id.clone(), Observed::Absent)).collect();
        for (domain, mut settings) in ours.iter().zip(self.settings(ours.clone()).await?) {
            let vm = by_uuid[&domain.uuid];
            settings.boots_foreign_volume = boots_foreign_volume(vm, domain);
            let seen = self.lost_mark(vm, domain).map_or(Observed::Present(Box::new(settings)), Observed::Unknown);
            observed.insert(vm.id.clone(), seen);
        }
        for vm in vms {
            if matches!(observed[&vm.id], Observed::Absent)
                && self.own_volumes(vm).await?.iter().any(|volume| volume.name != seed_name(vm))
            {
                observed.insert(vm.id.clone(), Observed::Remains);
            }
        }
        let guest = |domain: &Domain| UnmanagedGuest {
            name: Some(domain.called().clone()),
            node: self.node(),
            ..UnmanagedGuest::default()
        };
        let storage = Storage {
            nodes: [self.node()].into(),
            formats: vec![DiskFormat::Qcow2, DiskFormat::Raw],
            usual_format: Some(DiskFormat::Qcow2),
            ..Storage::default()
        };
        let inventory = Inventory {
            nodes: [(self.node(), Some(Size(0)))].into(),
            templates,
            unmanaged: others.iter().map(guest).collect(),
            disk_slots: slots_for_further_disks(),
            storages: self.usable_pools().await?.into_iter().map(|pool| (pool, storage.clone())).collect(),
            default_storage: Some(self.site.pool.clone()),
            ..Inventory::default()
        };
        Ok(Survey { vms: observed, inventory: Some(inventory) })
    }

    pub(super) async fn inspect_unmanaged(&self, guest: &UnmanagedGuest) -> Result<Settings> {
        let name = guest.name.as_deref().unwrap_or_default();
        let domain = Domain::parse(&self.virsh.run(&dump_lasting(name)).await?)?;
        if !self.uuids(&["--persistent"]).await?.contains(&domain.uuid) {
            return Err(Failed(format!("{name} is transient, and ends when it stops; define it first")));
        }
        self.settings(vec![domain]).await?.pop().ok_or_else(|| Failed(format!("{name} is gone")))
    }
}

pub(super) fn capacity(answer: &str) -> Option<Size> {
    let line = answer.lines().find_map(|line| line.strip_prefix("Capacity:"))?;
    line.split_whitespace().next()?.parse().ok().map(Size)
}
