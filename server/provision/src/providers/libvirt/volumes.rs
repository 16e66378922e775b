//! Storage pools and their volumes.

use std::collections::BTreeSet;
use std::fs::File;

use fleetd_shared::units::Size;

use super::Libvirt;
use super::devices::file_name;
use super::domain::Domain;
use super::names::is_volume_of;
use super::virsh::{INPUT, misconfigured};
use super::xml::{self, Element, element, escape};
use crate::providers::Result;
use crate::vm::{DiskFormat, Vm};

/// The kinds of pool whose volumes are files.
const POOL_TYPES: [&str; 3] = ["dir", "fs", "netfs"];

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

/// A volume that another is made from.
pub(super) struct Base {
    path: String,
    pub format: String,
    /// What a guest sees.
    pub size: Size,
}

/// A command about the volume at a path, or at `pool/volume`.
pub(super) fn about<'a>(command: &[&'a str], path: &'a str) -> Vec<&'a str> {
    match path.split_once('/').filter(|(pool, _)| !pool.is_empty()) {
        Some((pool, volume)) => [command, &["--pool", pool, "--vol", volume]].concat(),
        None => [command, &["--vol", path]].concat(),
    }
}

impl Libvirt {
    /// The pools that are active and can hold disks.
    pub(super) async fn usable_pools(&self) -> Result<Vec<String>> {
        self.virsh.list(&["pool-list", "--name", "--type", &POOL_TYPES.join(",")]).await
    }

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
        if let Some(kind) = root.get("@type").filter(|kind| !POOL_TYPES.contains(kind)) {
            return Err(misconfigured(
                format!("the pool `{name}` is of the type {kind}"),
                "use a dir, fs or netfs pool",
            ));
        }
        if !self.pools().await?.iter().any(|active| active == name) {
            let fix = self.virsh.shown(&[format!("pool-start {name}"), format!("pool-autostart {name}")]);
            return Err(misconfigured(format!("the pool `{name}` is not active"), format!("run: {fix}")));
        }
        let listing = self.virsh.run(&["vol-list", "--pool", name]).await?;
        Ok(Pool {
            name: name.into(),
            folder: root.get("target/path").unwrap_or_default().into(),
            free: root.size("available").unwrap_or(Size(0)),
            volumes: volumes_in(&listing).collect(),
        })
    }

    pub(super) async fn describe(&self, path: &str) -> Result<Base> {
        let described = self.virsh.run(&about(&["vol-dumpxml"], path)).await?;
        let document = xml::parse(&described)?;
        let root = document.root_element();
        Ok(Base {
            path: root.get("target/path").unwrap_or(path).into(),
            format: root.get("target/format/@type").filter(|format| *format != "iso").unwrap_or("raw").into(),
            size: root.size("capacity").unwrap_or(Size(0)),
        })
    }

    pub(super) async fn create_volume(&self, pool: &Pool, name: &str, format: DiskFormat, size: Size) -> Result<()> {
        self.virsh
            .feed(&["vol-create", "--pool", &pool.name, "--file", INPUT], &volume_xml(name, format, size, ""))
            .await
    }

    /// A qcow2 volume that holds only its differences from `base`.
    pub(super) async fn link_volume(&self, pool: &Pool, name: &str, base: &Base) -> Result<()> {
        let (path, format) = (element("path", &base.path), escape(&base.format));
        let backing = format!("<backingStore>{path}<format type='{format}'/></backingStore>");
        let description = volume_xml(name, DiskFormat::Qcow2, base.size, &backing);
        self.virsh.feed(&["vol-create", "--pool", &pool.name, "--file", INPUT], &description).await
    }

    pub(super) async fn copy_volume(&self, pool: &Pool, name: &str, format: DiskFormat, base: &Base) -> Result<()> {
        let input = self.virsh.scratch_file(volume_xml(name, format, base.size, "").as_bytes())?;
        self.virsh
            .transfer(&["vol-create-from", "--vol", &base.path, "--pool", &pool.name, "--file", INPUT], input)
            .await
    }

    /// Replaces any volume of that name.
    pub(super) async fn upload(&self, pool: &Pool, name: &str, format: DiskFormat, content: File) -> Result<()> {
        self.delete_volume(pool, name).await?;
        self.create_volume(pool, name, format, Size(0)).await?;
        self.virsh.transfer(&about(&["vol-upload", "--file", INPUT], &pool.place(name).path), content).await
    }

    pub(super) async fn delete_volume(&self, pool: &Pool, name: &str) -> Result<()> {
        let Some(volume) = pool.get(name) else { return Ok(()) };
        self.delete_at(&volume.path).await
    }

    pub(super) async fn delete_at(&self, path: &str) -> Result<()> {
        self.virsh.run(&about(&["vol-delete"], path)).await.map(drop)
    }

    /// Deletes those of these disks that no other domain reads. One that is in no pool stays, with a warning.
    pub(super) async fn delete_disks(&self, vm: &mut Vm, uuid: &str, paths: &[&str]) -> Result<()> {
        if paths.is_empty() {
            return Ok(());
        }
        let used = self.paths_in_use(uuid).await?;
        let questions: Vec<_> = paths.iter().map(|path| about(&["vol-path"], path)).collect();
        for (path, resolved) in paths.iter().zip(self.virsh.batch(&questions).await?) {
            if used.contains(*path) || used.contains(&resolved) {
                vm.warning = Some(format!("{path} was kept, because another domain uses it"));
            } else if !resolved.is_empty() {
                self.delete_at(path).await?;
            } else if let Some(pool) = self.inactive_pool_of(path).await? {
                let fix = self.virsh.shown(&[format!("pool-start {pool}")]);
                return Err(misconfigured(
                    format!("{path} is in the pool `{pool}`, which is not active"),
                    format!("run: {fix}"),
                ));
            } else if !file_name(path).starts_with("fleetd-") {
                vm.warning = Some(format!("{path} is in no storage pool; if it still exists, delete it by hand"));
            }
        }
        Ok(())
    }

    /// A volume in such a pool looks as if it were gone.
    async fn inactive_pool_of(&self, path: &str) -> Result<Option<String>> {
        let place = path.rsplit_once('/').map(|(place, _)| place);
        for pool in self.virsh.list(&["pool-list", "--name", "--inactive"]).await? {
            let described = self.virsh.run(&["pool-dumpxml", "--pool", &pool]).await?;
            if place == Some(&pool) || place == xml::parse(&described)?.root_element().get("target/path") {
                return Ok(Some(pool));
            }
        }
        Ok(None)
    }

    /// What the domains other than this one read, with all that those volumes are based on.
    pub(super) async fn paths_in_use(&self, except: &str) -> Result<BTreeSet<String>> {
        // A running domain may have a disk that its lasting definition lacks, and a pool a file that was copied in.
        let (running, pools) = (self.virsh.list(&["list", "--uuid"]).await?, self.pools().await?);
        let dumps = running.iter().map(|uuid| vec!["dumpxml", "--domain", uuid]);
        let questions: Vec<_> = dumps.chain(pools.iter().map(|pool| vec!["pool-refresh", "--pool", pool])).collect();
        let live = self.virsh.batch(&questions).await?.into_iter().filter_map(|xml| Domain::parse(&xml).ok());
        let others = self.domains().await?.into_iter().chain(live).filter(|domain| domain.uuid != except);
        self.with_their_bases(others.flat_map(|domain| domain.paths).collect()).await
    }

    /// These volumes, and all that they are based on.
    pub(super) async fn with_their_bases(&self, paths: BTreeSet<String>) -> Result<BTreeSet<String>> {
        let (mut used, mut new) = (BTreeSet::new(), paths);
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

    /// Those that fleetd made for the VM, in any pool.
    pub(super) async fn own_volumes(&self, vm: &Vm) -> Result<Vec<Volume>> {
        let pools = self.usable_pools().await?;
        let questions = pools.iter().flat_map(|pool| ["pool-refresh", "vol-list"].map(|it| vec![it, "--pool", pool]));
        let listings = self.virsh.batch(&questions.collect::<Vec<_>>()).await?;
        let mut own: Vec<Volume> = listings.iter().flat_map(|listing| volumes_in(listing)).collect();
        own.retain(|volume| is_volume_of(vm, &volume.name));
        Ok(own)
    }
}

fn volumes_in(listing: &str) -> impl Iterator<Item = Volume> {
    let rows = listing.lines().filter_map(|row| row.split_once("  /"));
    rows.map(|(name, path)| Volume { name: name.trim().into(), path: format!("/{}", path.trim_end()) })
}

fn volume_xml(name: &str, format: DiskFormat, size: Size, more: &str) -> String {
    let (name, size) = (element("name", name), element("capacity", size.0));
    let version = if format == DiskFormat::Qcow2 { "<compat>1.1</compat>" } else { "" };
    format!(
        "<volume>{name}{size}<allocation>0</allocation><target><format type='{format}'/>{version}</target>{more}</volume>"
    )
}
