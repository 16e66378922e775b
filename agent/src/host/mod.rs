//! The operating system, as states and functions reach it.

pub(crate) mod accounts;
pub(crate) mod alternatives;
pub(crate) mod boot;
pub(crate) mod cloud_init;
pub(crate) mod command;
pub(crate) mod container;
pub(crate) mod disks;
pub(crate) mod dnf;
pub(crate) mod download;
pub mod environment;
pub(crate) mod files;
pub(crate) mod glob;
pub(crate) mod in_place;
mod listings;
pub(crate) mod mount_options;
pub(crate) mod mounts;
pub(crate) mod needrestart;
pub(crate) mod network;
pub(crate) mod packages;
pub(crate) mod resources;
pub(crate) mod run_lock;
pub(crate) mod systemd;

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use self::container::Container;

const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";

/// Where a machine's files and the agent's own folders are.
pub struct Host {
    /// A folder that stands for `/`. Such a machine has files and commands, but no packages, accounts or units.
    pub scratch_root: Option<PathBuf>,
    pub config_dir: PathBuf,
    pub data_dir: PathBuf,
}

impl Host {
    pub(crate) fn root(&self) -> &Path {
        self.scratch_root.as_deref().unwrap_or(Path::new("/"))
    }

    /// Where a path is, for reading. Writing goes through [`files`].
    pub(crate) fn path(&self, path: &str) -> PathBuf {
        self.root().join(path.trim_start_matches('/'))
    }

    pub(crate) fn container(&self) -> Option<Container> {
        Container::at(self.root())
    }

    pub(crate) fn require_whole_machine(&self, things: &str) -> Result<()> {
        ensure!(self.scratch_root.is_none(), "this machine is only a folder, so it has no {things}; try this on a VM");
        Ok(())
    }
}

/// In a container this may be its host's. [`boot::id`] tells one boot of any machine from the next.
pub(crate) fn kernel_boot_id() -> Option<String> {
    let id = std::fs::read_to_string(BOOT_ID).ok()?;
    Some(id.trim().into())
}

/// As `uname -r` has it.
pub(crate) fn kernel_release() -> Option<String> {
    Some(std::fs::read_to_string("/proc/sys/kernel/osrelease").ok()?.trim().into())
}
