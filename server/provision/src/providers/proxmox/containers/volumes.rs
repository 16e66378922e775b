//! Makes, grows, moves and erases a container's volumes. A bind mount is none, so nothing here touches its source.

use std::collections::BTreeSet;

use fleetd_shared::units::{MIB, Size};
use reqwest::Method;

use super::super::Proxmox;
use super::super::config::Config;
use super::super::observe::Located;
use super::super::writes::Writes;
use super::mounts::{Mount, MountPoints, ROOT};
use crate::providers::{Result, StepInput};
use crate::vm::{Disk, DiskOptions, Vm, VmSpec};

/// A volume that the container has, and that is declared.
struct Declared<'a> {
    key: String,
    mount: Mount,
    size: Option<Size>,
    options: &'a DiskOptions,
}

fn declared<'a>(config: &Config, wanted: &'a VmSpec) -> Vec<Declared<'a>> {
    let points = MountPoints::of(config);
    let root = Mount::at(config, ROOT).map(|mount| Declared {
        key: ROOT.into(),
        mount,
        size: wanted.disk,
        options: &wanted.boot_disk,
    });
    let further = wanted.disks.iter().filter_map(|(path, disk)| {
        let (key, mount) = points.get(path)?;
        Some(Declared { key, mount: mount.clone(), size: Some(disk.size), options: &disk.options })
    });
    root.into_iter().chain(further).filter(|volume| volume.mount.bind().is_none()).collect()
}

fn other_options(config: &Config, wanted: &VmSpec) -> Writes {
    let mut writes = Writes::default();
    for Declared { key, mount, options, .. } in declared(config, wanted) {
        writes.set_if_changed(config, &key, mount.with_options(options));
    }
    writes
}

/// The keys of the volumes that are on another storage than their declared one, each with that.
fn moves(config: &Config, wanted: &VmSpec) -> Vec<(String, String)> {
    let astray = declared(config, wanted).into_iter().filter(|it| it.options.needs_move_from(&it.mount.options()));
    astray.filter_map(|volume| Some((volume.key, volume.options.storage.clone()?))).collect()
}

/// The keys of the volumes at these paths.
pub(super) fn keys_at(config: &Config, paths: &BTreeSet<String>) -> Vec<String> {
    let points = MountPoints::of(config);
    let found = paths.iter().filter_map(|path| points.get(path));
    found.filter(|(_, mount)| mount.bind().is_none()).map(|(key, _)| key).collect()
}

/// Whether there is work that Proxmox does only on a container that is off.
pub(super) fn wait_for_stop(config: &Config, StepInput { wanted, dropped, .. }: &StepInput) -> bool {
    !other_options(config, wanted).is_empty()
        || !moves(config, wanted).is_empty()
        || !keys_at(config, &dropped.disks).is_empty()
}

impl Proxmox {
    /// `beside_root` is the storage of one that neither itself nor its site names any for.
    pub(super) fn new_volume(&self, path: &str, disk: &Disk, beside_root: &str) -> Mount {
        let storage = disk.options.storage.as_deref().or(self.site.storage.as_deref()).unwrap_or(beside_root);
        Mount::allocation(storage, disk.size).mounted_at(path).with_options(&disk.options)
    }

    /// Those that are missing, and that `is_due` selects by their paths.
    pub(super) async fn add_volumes(
        &self,
        located: Located,
        wanted: &VmSpec,
        is_due: impl Fn(&str) -> bool,
    ) -> Result<Located> {
        let (mut points, mut writes) = (MountPoints::of(&located.config), Writes::default());
        let beside_root = Mount::root_of(&located.config)?.options().storage.unwrap_or_default();
        for (path, disk) in &wanted.disks {
            if is_due(path) && points.get(path).is_none() {
                let mount = self.new_volume(path, disk, &beside_root);
                writes.set(&points.add(&mount, Some(&located.in_force))?, mount);
            }
        }
        self.change(located, writes).await
    }

    /// Proxmox grows the file system too.
    pub(super) async fn grow_volumes(&self, mut located: Located, wanted: &VmSpec) -> Result<Located> {
        for Declared { key, mount, size, .. } in declared(&located.in_force, wanted) {
            if let Some(size) = size.filter(|size| *size > mount.size()) {
                let mut parameters = vec![("disk", key), ("size", format!("{}M", size.0 / MIB))];
                parameters.extend(located.digest());
                self.client.run(Method::PUT, &format!("{}/resize", located.path), &parameters).await?;
                located = self.read_again(located).await?;
            }
        }
        Ok(located)
    }

    pub(super) async fn change_stopped_volumes(&self, located: Located, input: &StepInput) -> Result<Located> {
        let writes = other_options(&located.config, &input.wanted);
        let mut located = self.change(located, writes).await?;
        for (key, storage) in moves(&located.config, &input.wanted) {
            let mut parameters = vec![("volume", key), ("storage", storage), ("delete", "1".into())];
            parameters.extend(located.digest());
            self.client.run(Method::POST, &format!("{}/move_volume", located.path), &parameters).await?;
            located = self.read_again(located).await?;
        }
        let keys = keys_at(&located.config, &input.dropped.disks);
        self.erase_volumes(located, keys).await
    }

    fn erasure_mark(&self) -> String {
        format!("fleetd:{}:erasing:", self.fleet)
    }

    /// It takes two requests: one detaches, and one deletes what is detached. The first also names the volumes in the
    /// container's notes, so that after a crash they are told from those that someone else has detached.
    pub(super) async fn erase_volumes(&self, located: Located, keys: Vec<String>) -> Result<Located> {
        if keys.is_empty() {
            return Ok(located);
        }
        self.refuse_if_in_a_snapshot(&located, &keys).await?;
        let mut notes = located.config.get("description").unwrap_or_default().trim_end().to_owned();
        for mount in keys.iter().filter_map(|key| Mount::at(&located.in_force, key)) {
            notes.extend(["\n", &self.erasure_mark(), mount.volume()]);
        }
        let mut writes = Writes::deleting(keys);
        writes.set("description", notes);
        self.finish_erasing(self.change(located, writes).await?).await
    }

    pub(super) async fn finish_erasing(&self, located: Located) -> Result<Located> {
        let (mark, config) = (self.erasure_mark(), &located.in_force);
        let lines = config.get("description").unwrap_or_default().lines();
        let (named, kept): (Vec<&str>, Vec<&str>) = lines.partition(|line| line.starts_with(&mark));
        if named.is_empty() {
            return Ok(located);
        }
        let is_named = |volume: &str| named.iter().any(|line| line.strip_prefix(&mark) == Some(volume));
        let detached = config.volumes().filter(|(key, drive)| key.starts_with("unused") && is_named(drive.volume()));
        let mut writes = Writes::deleting(detached.map(|(key, _)| key.into()).collect());
        writes.set("description", kept.join("\n"));
        self.change(located, writes).await
    }

    /// After a rollback, which has detached the volumes that are newer than its snapshot.
    pub async fn attach_noted_volumes(&self, located: Located, vm: &Vm) -> Result<Located> {
        let (mut points, mut writes) = (MountPoints::of(&located.config), Writes::default());
        let in_backups = DiskOptions { backup: Some(true), ..DiskOptions::default() };
        for (path, volume) in &vm.noted.disks {
            if points.get(path).is_none() && located.config.has_volume(volume) {
                let options = vm.spec.disks.get(path).map_or(&in_backups, |disk| &disk.options);
                let mount = Mount::of_volume(volume).mounted_at(path).with_options(options);
                writes.set(&points.add(&mount, Some(&located.in_force))?, mount);
            }
        }
        if writes.is_empty() || !located.in_force.is_protected() {
            return self.change(located, writes).await;
        }
        let located = self.unprotected(located).await?;
        writes.set("protection", 1);
        self.change(located, writes).await
    }

    pub(super) async fn unprotected(&self, located: Located) -> Result<Located> {
        let writes = if located.in_force.is_protected() { Writes::of("protection", 0) } else { Writes::default() };
        self.change(located, writes).await
    }
}
