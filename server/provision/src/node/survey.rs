//! What a provider saw of one node's guests, and of the nodes that they could go to.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::Duration;

use fleetd_shared::diagnostic::Problem;
use fleetd_shared::units::Size;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::providers::GuestId;
use crate::vm::GuestKind;

#[derive(Debug, Clone, Default)]
pub struct NodeSurvey {
    /// All of them, whoever made them, but no templates.
    pub guests: Vec<NodeGuest>,
    /// The other nodes that can take guests now.
    pub destinations: BTreeMap<String, Destination>,
    pub is_backing_up: bool,
    /// Set if fleetd may not take a guest out of HA's hands for a while.
    pub cannot_pause_ha: Option<Problem>,
}

#[derive(Debug, Clone, Default)]
pub struct Destination {
    /// In bytes, as is the room on the storages.
    pub free_memory: u64,
    pub storages: BTreeMap<String, u64>,
    pub bridges: BTreeSet<String>,
}

/// A VM or a container, with enough to tell it from a later one that gets its id.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct GuestRef {
    #[serde(rename = "vmid")]
    pub id: GuestId,
    pub name: String,
    pub is_container: bool,
    pub uuid: Option<String>,
}

/// What a guest is doing at this moment. One that is gone does nothing.
#[derive(Debug, Clone, Copy, Default)]
pub struct GuestActivity {
    pub is_running: bool,
    pub is_in_backup: bool,
}

/// Like `db-01 (VM 100)`.
impl GuestRef {
    pub fn kind(&self) -> GuestKind {
        if self.is_container { GuestKind::Container } else { GuestKind::Vm }
    }
}

impl fmt::Display for GuestRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = self.kind();
        match self.name.as_str() {
            "" => write!(f, "{kind} {}", self.id),
            name => write!(f, "{name} ({kind} {})", self.id),
        }
    }
}

#[derive(Debug, Clone)]
pub struct NodeGuest {
    pub guest: GuestRef,
    pub is_running: bool,
    /// Such a guest can move, and cannot shut down.
    pub is_paused: bool,
    /// What the hypervisor is doing with it, like `backup`.
    pub lock: Option<String>,
    /// Any other reason why nothing may be done with it now.
    pub hindrance: Option<Problem>,
    /// Set if the server cannot work without it. The provider leaves this to the server.
    pub carries_server: bool,
    pub tags: BTreeSet<String>,
    /// In lower case.
    pub macs: BTreeSet<String>,
    pub memory: Size,
    /// The bytes that a move would copy to each storage that it uses, which are none for a shared one.
    pub storages: BTreeMap<String, u64>,
    pub bridges: BTreeSet<String>,
    /// Why it cannot move to any node while it runs.
    pub obstacle: Option<String>,
    /// Why it cannot move to certain nodes, for causes that only the provider can judge.
    pub barred_from: BTreeMap<String, String>,
    pub ha: Option<GuestHa>,
    pub starts_with_node: bool,
    /// Lower numbers start first. A guest without one starts last.
    pub start_order: Option<u32>,
    /// How long the next guest waits after this one has started.
    pub start_delay: Duration,
    pub shutdown_time: Duration,
}

#[derive(Debug, Clone, Default)]
pub struct GuestHa {
    /// The only nodes that it may run on, if HA has such a list.
    pub allowed: Option<BTreeSet<String>>,
    /// The only nodes that HA would leave it on, if it prefers some.
    pub preferred: Option<BTreeSet<String>>,
    /// The guests that must be on its node.
    pub together_with: BTreeSet<GuestId>,
    /// The guests that must not be, each with the node that it is on now.
    pub apart_from: BTreeMap<GuestId, String>,
}
