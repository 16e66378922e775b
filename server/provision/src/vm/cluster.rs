//! What a cluster does for a VM: it restarts it elsewhere, and backs it up.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// High availability. Whether the VM runs is still up to its `power`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Ha {
    /// The cluster keeps its settings, and does not act on them.
    pub is_ignored: bool,
    /// Where it runs while one of them is up. Empty for anywhere.
    pub nodes: BTreeSet<String>,
    /// Whether it never runs on any other node.
    pub is_strict: bool,
    pub max_restart: u32,
    pub max_relocate: u32,
}

impl Default for Ha {
    fn default() -> Self {
        Self { is_ignored: false, nodes: BTreeSet::new(), is_strict: false, max_restart: 1, max_relocate: 1 }
    }
}

impl Ha {
    /// Whether the cluster would leave the VM on this node.
    pub fn allows(&self, node: &str) -> bool {
        self.is_ignored || self.nodes.is_empty() || self.nodes.contains(node)
    }
}

/// Like `managed, only on pve-01, pve-02`.
impl fmt::Display for Ha {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.is_ignored { "ignored" } else { "managed" })?;
        if !self.nodes.is_empty() {
            let nodes = Vec::from_iter(self.nodes.iter().map(String::as_str)).join(", ");
            write!(f, ", {} on {nodes}", if self.is_strict { "only" } else { "preferably" })?;
        }
        for (name, count) in [("max_restart", self.max_restart), ("max_relocate", self.max_relocate)] {
            if count != 1 {
                write!(f, ", {name} {count}")?;
            }
        }
        Ok(())
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct BackupJob {
    /// In the provider's own notation.
    pub schedule: String,
    pub storage: String,
    /// Like `snapshot`.
    pub mode: String,
    /// How many backups stay for each period, like `daily`. Empty for as many as the storage keeps.
    pub keep: BTreeMap<String, u32>,
    pub is_enabled: bool,
}

/// Like `02:30 to pbs, in snapshot mode, keeping 7 daily`.
impl fmt::Display for BackupJob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} to {}, in {} mode", self.schedule, self.storage, self.mode)?;
        if !self.keep.is_empty() {
            let counts: Vec<String> = self.keep.iter().map(|(period, count)| format!("{count} {period}")).collect();
            write!(f, ", keeping {}", counts.join(" and "))?;
        }
        if !self.is_enabled {
            f.write_str(", switched off")?;
        }
        Ok(())
    }
}
