//! A storage's definition, and what each type of storage can do.

use std::collections::BTreeSet;
use std::path::PathBuf;

use crate::Cluster;
use crate::properties::is_among;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Plugin {
    Directory,
    Nfs,
    /// Has neither snapshots nor linked clones.
    Lvm,
    LvmThin,
    /// Rolls back only to the newest snapshot.
    Zfs,
    Rbd,
}

#[derive(Debug, Clone)]
pub struct Storage {
    pub content: String,
    pub shared: bool,
    /// The real folder that holds its `snippets`. Unless it is shared, only the first node has that folder.
    pub path: Option<PathBuf>,
    /// `None` for the one that `path` and `shared` suggest: a directory, NFS, LVM-thin or RBD.
    pub plugin: Option<Plugin>,
    /// `None` if every node has it.
    pub nodes: Option<BTreeSet<String>>,
}

impl Storage {
    /// On every node. NFS and RBD are shared.
    pub fn new(plugin: Plugin, content: &str) -> Self {
        let shared = matches!(plugin, Plugin::Nfs | Plugin::Rbd);
        Self { content: content.into(), shared, path: None, plugin: Some(plugin), nodes: None }
    }

    pub fn only_on(self, nodes: &[&str]) -> Self {
        Self { nodes: Some(nodes.iter().map(|node| node.to_string()).collect()), ..self }
    }

    pub(crate) fn holds(&self, content: &str) -> bool {
        is_among(&self.content, content)
    }

    pub(crate) fn is_on(&self, node: &str) -> bool {
        self.nodes.as_ref().is_none_or(|nodes| nodes.contains(node))
    }

    pub(crate) fn plugin(&self) -> Plugin {
        self.plugin.unwrap_or(match (self.path.is_some(), self.shared) {
            (true, false) => Plugin::Directory,
            (true, true) => Plugin::Nfs,
            (false, false) => Plugin::LvmThin,
            (false, true) => Plugin::Rbd,
        })
    }
}

impl Plugin {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Directory => "dir",
            Self::Nfs => "nfs",
            Self::Lvm => "lvm",
            Self::LvmThin => "lvmthin",
            Self::Zfs => "zfspool",
            Self::Rbd => "rbd",
        }
    }

    pub(crate) fn has_files(self) -> bool {
        matches!(self, Self::Directory | Self::Nfs)
    }

    pub(crate) fn has_format(self, format: &str) -> bool {
        format == "raw"
            || (self == Self::Zfs && format == "subvol")
            || (self.has_files() && is_among("qcow2 vmdk", format))
    }

    pub(crate) fn has_snapshots(self, format: &str) -> bool {
        if self.has_files() { format == "qcow2" } else { self != Self::Lvm }
    }

    /// What allocating says when the name is taken.
    pub(crate) fn name_is_taken(self, storage: &str, name: &str) -> String {
        match self {
            Self::Directory | Self::Nfs => format!("disk image '/mnt/pve/{storage}/images/{name}' already exists"),
            Self::Lvm | Self::LvmThin => format!(
                "lvcreate 'pve/{name}' error:   Logical Volume \"{name}\" already exists in volume group \"pve\""
            ),
            Self::Zfs => format!("zfs error: cannot create 'rpool/data/{name}': dataset already exists"),
            Self::Rbd => format!("rbd create '{name}' error: rbd: create error: (17) File exists"),
        }
    }
}

impl Cluster {
    pub(crate) fn storage(&self, id: &str) -> Result<&Storage, String> {
        self.storages.get(id).ok_or_else(|| format!("storage '{id}' does not exist"))
    }

    pub(crate) fn storage_on(&self, node: &str, id: &str) -> Result<&Storage, String> {
        let storage = self.storage(id)?;
        if storage.is_on(node) { Ok(storage) } else { Err(format!("storage '{id}' is not available on node '{node}'")) }
    }

    pub(crate) fn is_shared(&self, id: &str) -> bool {
        self.storages.get(id).is_some_and(|storage| storage.shared)
    }

    pub(crate) fn snippet_folder(&self, node: &str, id: &str) -> Option<PathBuf> {
        let storage = self.storage_on(node, id).ok()?;
        let is_here = storage.shared || node == self.called_node();
        Some(storage.path.as_ref().filter(|_| is_here)?.join("snippets"))
    }
}
