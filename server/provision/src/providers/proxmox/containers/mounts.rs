//! A container's root and its mount points, as its configuration has them. There is no I/O here.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use fleetd_shared::diagnostic::Problem;
use fleetd_shared::units::{GIB, Size};

use super::super::config::Config;
use super::super::listing::Listing;
use super::super::properties::Properties;
use crate::providers::ProviderError::Failed;
use crate::providers::Result;
use crate::vm::{Bind, DiskOptions, VmSpec};

pub(super) const ROOT: &str = "rootfs";
/// The path, and so the slot, of the root.
pub(super) const ROOT_PATH: &str = "/";
/// The last mount point is kept free. A rebuild brings the new root in through it, and takes the old one out.
pub(super) const SPARE: &str = "mp255";
const MOUNT_POINTS: usize = 255;

/// Like `local-lvm:vm-100-disk-1,mp=/srv,backup=1,size=8G`, or `/tank/media,mp=/media,ro=1`.
#[derive(Debug, Clone, Default, PartialEq)]
pub(super) struct Mount(Properties);

impl Mount {
    pub fn at(config: &Config, key: &str) -> Option<Self> {
        config.properties(key).map(Self)
    }

    pub fn root_of(config: &Config) -> Result<Self> {
        Self::at(config, ROOT).ok_or_else(|| Failed("the container has no root disk; look at it in Proxmox".into()))
    }

    pub fn of_volume(volume: &str) -> Self {
        Self(Properties::parse(volume))
    }

    /// One that Proxmox is to allocate. For a container it takes fractions of a GiB.
    pub fn allocation(storage: &str, size: Size) -> Self {
        Self::of_volume(&format!("{storage}:{}", size.0 as f64 / GIB as f64))
    }

    /// For a bind mount, its source.
    pub fn volume(&self) -> &str {
        self.0.main("volume").unwrap_or_default()
    }

    /// Spelled as the fleet file's are.
    pub fn path(&self) -> String {
        let parts = self.0.get("mp").unwrap_or_default().split('/').filter(|part| !part.is_empty());
        format!("/{}", Vec::from_iter(parts).join("/"))
    }

    /// Zero for one that has no limit.
    pub fn size(&self) -> Size {
        self.0.get("size").and_then(|size| Size::parse(size, 1).ok()).unwrap_or(Size(0))
    }

    /// `None` for a volume. A block device of the node counts as a bind mount, since fleetd leaves both as they are.
    pub fn bind(&self) -> Option<Bind> {
        self.volume().starts_with('/').then(|| Bind {
            source: self.volume().trim_end_matches('/').into(),
            is_read_only: self.0.flag("ro") == Some(true),
            is_shared: self.0.flag("shared") == Some(true),
        })
    }

    pub fn options(&self) -> DiskOptions {
        DiskOptions {
            storage: self.volume().split_once(':').map(|(storage, _)| storage.into()),
            backup: self.0.get("mp").map(|_| self.0.flag("backup").unwrap_or(false)),
            replicate: Some(self.0.flag("replicate").unwrap_or(true)),
            ..DiskOptions::default()
        }
    }

    pub fn mounted_at(mut self, path: &str) -> Self {
        self.0.set("mp", Some(path.into()));
        self
    }

    pub fn with_options(mut self, options: &DiskOptions) -> Self {
        self.0.set_flag("backup", options.backup, false);
        self.0.set_flag("replicate", options.replicate, true);
        self
    }

    pub fn with_bind(mut self, bind: &Bind) -> Self {
        self.0.set_main("volume", &bind.source);
        self.0.set_flag("ro", Some(bind.is_read_only), false);
        self.0.set_flag("shared", Some(bind.is_shared), false);
        self
    }

    /// With its own options, and the volume of another. Proxmox looks up no size for a root.
    pub fn with_volume_of(mut self, other: &Self) -> Self {
        self.0.set_main("volume", other.volume());
        self.0.set("size", other.0.get("size").map(String::from));
        self
    }
}

impl fmt::Display for Mount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Each with its number, by its path.
pub(super) struct MountPoints(BTreeMap<String, (usize, Mount)>);

impl MountPoints {
    pub fn of(config: &Config) -> Self {
        let all = config.numbered("mp").filter(|(number, _)| *number < MOUNT_POINTS);
        Self(all.map(|(number, it)| (number, Mount(it))).map(|entry| (entry.1.path(), entry)).collect())
    }

    pub fn none() -> Self {
        Self(BTreeMap::new())
    }

    /// With its key, like `mp0`.
    pub fn get(&self, path: &str) -> Option<(String, &Mount)> {
        self.0.get(path).map(|(number, mount)| (format!("mp{number}"), mount))
    }

    pub fn volumes(&self) -> impl Iterator<Item = (&String, &Mount)> {
        self.0.iter().map(|(path, (_, mount))| (path, mount)).filter(|(_, mount)| mount.bind().is_none())
    }

    pub fn binds(&self) -> BTreeMap<String, Bind> {
        self.0.iter().filter_map(|(path, (_, mount))| Some((path.clone(), mount.bind()?))).collect()
    }

    /// Gives a new mount its key. Proxmox mounts them by their numbers, so it must come after each that it lies in, and
    /// before each that lies in it. `in_force` may still have one whose removal waits for a restart.
    pub fn add(&mut self, mount: &Mount, in_force: Option<&Config>) -> Result<String> {
        let path = mount.path();
        let numbers = |keep: &dyn Fn(&str) -> bool| {
            Vec::from_iter(self.0.iter().filter(|(other, _)| keep(other)).map(|(_, (number, _))| *number))
        };
        let first = numbers(&|outer| Path::new(&path).starts_with(outer)).into_iter().max().map_or(0, |last| last + 1);
        let end = numbers(&|inner| Path::new(inner).starts_with(&path)).into_iter().min().unwrap_or(MOUNT_POINTS);
        let is_free = |number: &usize| {
            self.0.values().all(|(own, _)| own != number)
                && in_force.is_none_or(|it| it.get(&format!("mp{number}")).is_none())
        };
        let number = (first..end).find(is_free).ok_or_else(|| {
            Failed(format!("a mount at {path} would hide one that the container has in there; choose another path"))
        })?;
        self.0.insert(path, (number, mount.clone()));
        Ok(format!("mp{number}"))
    }
}

pub(super) fn lies_in_bind(path: &str, spec: &VmSpec) -> bool {
    spec.container.as_ref().is_some_and(|container| container.has_in_a_bind(path))
}

/// The volumes, by their paths, that a rollback to `snapshot` would detach and that nothing would take the place of.
pub fn newer_volumes(now: &Config, snapshot: &Config) -> BTreeMap<String, String> {
    let (now, then) = (MountPoints::of(now), MountPoints::of(snapshot));
    let newer = now.volumes().filter(|(path, mount)| then.get(path).is_none() && !snapshot.has_volume(mount.volume()));
    newer.map(|(path, mount)| (path.clone(), mount.volume().into())).collect()
}

pub fn obstacles_to_moving(config: &Config, listing: &Listing) -> Vec<Problem> {
    let mut obstacles = Vec::new();
    for bind in MountPoints::of(config).binds().values().filter(|bind| !bind.is_shared) {
        let cause = format!("only its own node has the source of its bind mount {}", bind.source);
        obstacles.push(Problem::new(cause).next("if every node has the same files there, add `shared: true`"));
    }
    let shared = listing.shared_storages();
    if config.get("parent").is_some() && config.storages().any(|it| !shared.contains(&it) && listing.is_lvm(&it)) {
        let cause = "it has snapshots of a volume on its node's own LVM";
        obstacles.push(Problem::new(cause).next("delete those with `fleetd vm snapshot --delete`"));
    }
    obstacles
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_new_mount_never_hides_another() {
        let config =
            Config::new(&json!({"mp1": "l:a,mp=/srv/", "mp2": "/tank,mp=/var/lib/x", "mp3": "l:b,mp=/opt/a/b"}));
        let mut points = MountPoints::of(&config);
        let mut add = |path| points.add(&Mount::of_volume("l:1").mounted_at(path), None).ok();
        assert_eq!(add("/srv/data").as_deref(), Some("mp4"));
        assert_eq!(add("/var").as_deref(), Some("mp0"));
        assert_eq!(add("/srv2").as_deref(), Some("mp5"));
        assert_eq!([add("/opt"), add("/srv")], [None, None]);
    }
}
