//! All that the process of an offline plan is told.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use fleetd_provision::vm::Vm;
use fleetd_shared::JsonMap;
use fleetd_shared::digest::Digest;
use fleetd_shared::names::NodeId;
use serde::{Deserialize, Serialize};

use crate::api::{Change, Manifest, Scope};

#[derive(Serialize, Deserialize)]
pub(super) struct Order {
    pub change: Change,
    /// The caller's. New machines outside it are left out.
    pub scope: Option<Scope>,
    pub proposed: Manifest,
    /// The revisions in use, by their snapshots.
    pub published: BTreeMap<Digest, Manifest>,
    /// The one whose fleet-wide settings hold.
    pub of_fleet: Option<Digest>,
    pub stored_folder: PathBuf,
    /// Set for a planner, whose own files are there.
    pub proposals_folder: Option<PathBuf>,
    pub machines: BTreeMap<NodeId, KnownMachine>,
    /// Those that the caller may not see. They are not new, though the directory declares them.
    pub passed_over: BTreeSet<NodeId>,
    /// The one that agents dial.
    pub port: u16,
}

/// A machine that only the directory declares has the default.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct KnownMachine {
    /// JSON text, with secrets masked. `None` until it has reported any.
    pub grains: Option<String>,
    pub vm: Option<Vm>,
    pub is_enrolled: bool,
    /// Of its present revision.
    pub snapshot: Option<Digest>,
}

impl KnownMachine {
    pub fn grains(&self) -> Option<JsonMap> {
        serde_json::from_str(self.grains.as_ref()?).ok()
    }
}
