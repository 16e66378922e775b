//! Storage pools. The name of each of a VM's volumes starts with its instance, so none can be lost track of.

use std::collections::BTreeSet;
use std::fs::File;

use fleetd_shared::units::Size;

use super::Libvirt;
use super::domain::Domain;
use super::virsh::{INPUT, misconfigured};
use super::xml::{self, Element, element, escape};
use crate::first_boot;
use crate::providers::Result;
use crate::vm::Vm;

#[derive(Debug, Clone)]
pub(super) struct Volume {
    pub name: String,
    pub path: String,
}

pub(super) struct Pool {
    pub name: String,
    pub folder: String,
    pub free: Size,
    pub volumes: Vec<Volume>,
}

impl Pool {
    pub fn get(&self, name: &str) -> Option<&Volume> {
        self.volumes.iter().find(|volume| volume.name == name)
    }

    /// Where a volume of this name is, or would be.
    pub fn place(&self, name: &str) -> Volume {
        Volume { name: name.into(), path: format!("{}/{name}", self.folder.trim_end_matches('/')) }
    }
}

pub(super) fn seed_name(vm: &Vm) -> String {
    format!("{}-cidata.iso", vm.instance)
}

pub(super) fn disk_name(vm: &Vm, slot: &str) -> String {
    format!("{}-{slot}.qcow2", vm.instance)
}

/// A command about the volume at a path, or at `pool/volume`.
pub(super) fn about<'a>(command: &[&'a str], path: &'a str) -> Vec<&'a str> {
    match path.split_once('/').filter(|(pool, _)| !pool.is_empty()) {
        Some((pool, volume)) => [command, &["--pool", pool, "--vol", volume]].concat(),
        None => [command, &["--vol", path]].concat(),
    }
}

impl Libvirt {
    /// The pools that are active.
    pub(super) async fn pools(&self) -> Result<Vec<String>> {
        self.virsh.list(&["pool-list", "--name"]).await
    }

    /// The refresh finds files that were copied in. It fails while a volume is being made, and then is not needed.
    pub(super) async fn pool(&self, name: &str) -> Result<Pool> {
        let questions = ["pool-refresh", "pool-dumpxml"].map(|command| vec![command, "--pool", name]);
        let described = self.virsh.batch(&questions).await?.pop().unwrap_or_default();
        if described.is_empty() {
            let folder = match self.virsh.is_session() {
                true => std::env::home_dir().unwrap_or_default().join(".local/share/libvirt/images"),
                false => "/var/lib/libvirt/images".into(),
            };
            let define = format!("pool-define-as {name} dir --target {}", folder.display());
            let fix =
                self.virsh.shown(&[define, format!("pool-start --build {name}"), format!("pool-autostart {name}")]);
            return Err(misconfigured(
                format!("there is no storage pool `{name}`"),
                format!("name another as `pool`, or run: {fix}"),
            ));
        }
        let document = xml::parse(&described)?;
        let root = document.root_element();
        if let Some(kind) = root.get("@type").filter(|kind| !["dir", "fs", "netfs"].contains(kind)) {
            return Err(misconfigured(
                format!("the pool `{name}` is of the type {kind}"),
                "use a dir, fs or netfs pool",
            ));
        }
        if !self.pools().await?.iter().any(|active| active == name) {
            let fix = self.virsh.shown(&[format!("pool-start {name}"), format!("pool-autostart {name}")]);
            return Err(misconfigured(format!("the pool `{name}` is not active"), format!("run: {fix}")));
        }
        let rows = self.virsh.list(&["vol-list", "--pool", name]).await?;
        let volume = |row: &String| {
            row.split_once("  /").map(|(name, path)| Volume { name: name.trim().into(), path: format!("/{path}") })
        };
        Ok(Pool {
            name: name.into(),
            folder: root.get("target/path").unwrap_or_default().into(),
            free: root.size("available").unwrap_or(Size(0)),
            volumes: rows.iter().filter_map(volume).collect(),
        })
    }

    /// Its format, and the size that a guest sees.
    pub(super) async fn describe(&self, volume: &Volume) -> Result<(String, Size)> {
        let described = self.virsh.run(&about(&["vol-dumpxml"], &volume.path)).await?;
        let document = xml::parse(&described)?;
        let root = document.root_element();
        Ok((root.get("target/format/@type").unwrap_or("raw").into(), root.size("capacity").unwrap_or(Size(0))))
    }

    pub(super) async fn create_volume(&self, pool: &Pool, name: &str, format: &str, size: Size) -> Result<Volume> {
        self.virsh
            .feed(&["vol-create", "--pool", &pool.name, "--file", INPUT], &volume_xml(name, format, size, ""))
            .await?;
        Ok(pool.place(name))
    }

    /// A qcow2 volume with the content of `base`: a copy, or with `is_linked` only the differences.
    pub(super) async fn derive_volume(
        &self,
        pool: &Pool,
        name: &str,
        base: &Volume,
        is_linked: bool,
    ) -> Result<Volume> {
        let (format, size) = self.describe(base).await?;
        let backing =
            format!("<backingStore>{}<format type='{}'/></backingStore>", element("path", &base.path), escape(format));
        let description = volume_xml(name, "qcow2", size, if is_linked { &backing } else { "" });
        let command: &[&str] = if is_linked { &["vol-create"] } else { &["vol-create-from", "--vol", &base.path] };
        let input = self.virsh.scratch_file(description.as_bytes())?;
        self.virsh.transfer(&[command, &["--pool", &pool.name, "--file", INPUT]].concat(), input).await?;
        Ok(pool.place(name))
    }

    /// Replaces any volume of that name.
    pub(super) async fn upload(&self, pool: &Pool, name: &str, format: &str, content: File) -> Result<()> {
        self.delete_volume(pool, name).await?;
        let volume = self.create_volume(pool, name, format, Size(0)).await?;
        self.virsh.transfer(&about(&["vol-upload", "--file", INPUT], &volume.path), content).await
    }

    pub(super) async fn delete_volume(&self, pool: &Pool, name: &str) -> Result<()> {
        let Some(volume) = pool.get(name) else { return Ok(()) };
        self.virsh.run(&about(&["vol-delete"], &volume.path)).await.map(drop)
    }

    pub(super) async fn seed(&self, vm: &mut Vm, user_data: &str) -> Result<()> {
        vm.has_media = true;
        let iso = self.virsh.scratch_file(&first_boot::cidata(vm, user_data))?;
        self.upload(&self.pool(&self.site.pool).await?, &seed_name(vm), "raw", iso).await
    }

    /// Deletes those of these disks that no other domain reads. One that is in no pool stays, with a warning.
    pub(super) async fn delete_disks(&self, vm: &mut Vm, uuid: &str, paths: &[&str]) -> Result<()> {
        let used = self.paths_in_use(uuid).await?;
        let questions: Vec<_> = paths.iter().map(|path| about(&["vol-path"], path)).collect();
        for (path, resolved) in paths.iter().zip(self.virsh.batch(&questions).await?) {
            if used.contains(*path) || used.contains(&resolved) {
                vm.warning = Some(format!("{path} was kept, because another domain uses it"));
            } else if !resolved.is_empty() {
                self.virsh.run(&about(&["vol-delete"], path)).await?;
            } else if !path.contains(&vm.instance) {
                vm.warning = Some(format!("{path} is in no storage pool; if it still exists, delete it by hand"));
            }
        }
        Ok(())
    }

    /// What the domains other than this one read, with all that those volumes are based on.
    async fn paths_in_use(&self, except: &str) -> Result<BTreeSet<String>> {
        // A running domain may have a disk that its lasting definition lacks, and a pool a file that was copied in.
        let (running, pools) = (self.virsh.list(&["list", "--uuid"]).await?, self.pools().await?);
        let dumps = running.iter().map(|uuid| vec!["dumpxml", "--domain", uuid]);
        let questions: Vec<_> = dumps.chain(pools.iter().map(|pool| vec!["pool-refresh", "--pool", pool])).collect();
        let live = self.virsh.batch(&questions).await?.into_iter().filter_map(|xml| Domain::parse(&xml).ok());
        let others = self.domains().await?.into_iter().chain(live).filter(|domain| domain.uuid != except);
        let (mut used, mut new) = (BTreeSet::new(), others.flat_map(|domain| domain.paths).collect::<BTreeSet<_>>());
        while !new.is_empty() {
            let answers =
                self.virsh.batch(&new.iter().map(|path| about(&["vol-dumpxml"], path)).collect::<Vec<_>>()).await?;
            used.append(&mut new);
            for document in answers.iter().filter_map(|answer| xml::parse(answer).ok()) {
                let paths = ["target/path", "backingStore/path"].map(|path| document.root_element().get(path));
                new.extend(paths.into_iter().flatten().filter(|path| !used.contains(*path)).map(String::from));
            }
        }
        Ok(used)
    }

    /// Those that fleetd made for the VM. A copy that someone keeps beside one is not among them.
    pub(super) async fn own_volumes(&self, vm: &Vm) -> Result<Vec<Volume>> {
        let declared = vm.spec.disks.values().filter_map(|disk| disk.options.storage.clone());
        let pools: BTreeSet<String> = declared.chain([self.site.pool.clone()]).collect();
        let disks = ('a'..='z').map(|letter| disk_name(vm, &format!("vd{letter}")));
        let names: BTreeSet<String> = disks.chain([seed_name(vm)]).collect();
        let mut own = Vec::new();
        for pool in self.pools().await?.iter().filter(|pool| pools.contains(*pool)) {
            own.extend(self.pool(pool).await?.volumes.into_iter().filter(|volume| names.contains(&volume.name)));
        }
        Ok(own)
    }

    /// For a VM whose domain is gone, or was never defined.
    pub(super) async fn delete_own_volumes(&self, vm: &mut Vm) -> Result<()> {
        let own = self.own_volumes(vm).await?;
        self.delete_disks(vm, "", &own.iter().map(|volume| volume.path.as_str()).collect::<Vec<_>>()).await
    }
}

fn volume_xml(name: &str, format: &str, size: Size, more: &str) -> String {
    let (name, size) = (element("name", name), element("capacity", size.0));
    let version = if format == "qcow2" { "<compat>1.1</compat>" } else { "" };
    format!(
        "<volume>{name}{size}<allocation>0</allocation><target><format type='{format}'/>{version}</target>{more}</volume>"
    )
}
