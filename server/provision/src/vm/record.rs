//! What fleetd remembers of a VM.

use std::collections::{BTreeMap, BTreeSet};

use fleetd_shared::digest::{Digest, hex, random};
use fleetd_shared::hashing::Algorithm;
use fleetd_shared::names::NodeId;
use serde::{Deserialize, Serialize};

use super::VmSpec;
use super::setting::is_default;
use crate::providers::GuestId;

/// One VM that fleetd made, is making or has adopted.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Vm {
    pub id: NodeId,
    /// What was last applied.
    pub spec: VmSpec,
    /// Cloud-init's instance-id. Only a rebuild changes it, so that a system has only one first boot.
    pub instance: String,
    /// That of its first system, once it has been rebuilt.
    #[serde(default, skip_serializing_if = "is_default")]
    first_instance: Option<String>,
    pub node: Option<String>,
    /// The node that has its first-boot data, once its spec names another.
    #[serde(default, skip_serializing_if = "is_default")]
    seeded_on: Option<String>,
    #[serde(rename = "vmid")]
    pub guest_id: Option<GuestId>,
    /// The hypervisor's own identity for it. A copy of the VM inherits our mark, but not this.
    pub uuid: Option<String>,
    /// Whether it has an ISO that only first boot needs.
    pub has_media: bool,
    /// What the hypervisor last warned of, in a task that succeeded.
    pub warning: Option<String>,
    /// Stands for the passwords that its first boot got from secrets.
    #[serde(default, skip_serializing_if = "is_default")]
    pub passwords: Option<Digest>,
    /// The MACs that its NICs had when it was last rebuilt, by their numbers.
    #[serde(default, skip_serializing_if = "is_default")]
    pub macs: BTreeMap<usize, String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub noted: Noted,
}

/// What a rebuild or a restore finds out before it changes any disk. It is recorded, so that a step which is taken
/// again never has to guess which disk is which. Volumes have the provider's own names.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Noted {
    /// The volumes of the system that is being replaced. A rebuild erases these, and no others.
    pub old_system: BTreeSet<String>,
    /// Each further disk's volume, by the disk's name.
    pub disks: BTreeMap<String, String>,
}

fn new_instance() -> String {
    format!("fleetd-{}", hex(&random::<8>()))
}

impl Vm {
    pub fn new(id: NodeId, spec: VmSpec) -> Self {
        Self {
            id,
            instance: new_instance(),
            first_instance: None,
            node: spec.node.clone(),
            seeded_on: None,
            guest_id: None,
            uuid: None,
            has_media: false,
            warning: None,
            passwords: None,
            macs: BTreeMap::new(),
            noted: Noted::default(),
            spec,
        }
    }

    pub fn with_spec(self, spec: VmSpec) -> Self {
        let seeded_on = self.seeded_on.or(self.spec.node).filter(|node| Some(node) != spec.node.as_ref());
        Self { spec, seeded_on, ..self }
    }

    pub fn renamed(self, id: NodeId) -> Self {
        Self { id, ..self }
    }

    /// The same VM, with a system that is yet to be installed and to have its first boot.
    pub fn with_new_system(&self, spec: VmSpec) -> Self {
        Self {
            first_instance: Some(self.identity().into()),
            guest_id: self.guest_id,
            uuid: self.uuid.clone(),
            macs: self.macs.clone(),
            noted: self.noted.clone(),
            ..Self::new(self.id.clone(), spec)
        }
    }

    /// A name that is this VM's alone, and that it keeps through rebuilds.
    pub fn identity(&self) -> &str {
        self.first_instance.as_ref().unwrap_or(&self.instance)
    }

    /// Whether its present system has replaced an earlier one, or is about to.
    pub fn is_rebuilt(&self) -> bool {
        self.first_instance.is_some()
    }

    /// Where its first-boot data is, wherever the VM is now.
    pub fn seed_node(&self) -> &str {
        self.seeded_on.as_ref().or(self.spec.node.as_ref()).map_or("", String::as_str)
    }

    /// The MAC that a NIC has at first boot. It is known before the VM exists, so that cloud-init can find the NIC by it.
    pub fn mac(&self, nic: usize) -> String {
        let chosen = || {
            let bytes = Algorithm::Sha256.of(format!("{} {nic}", self.identity()).as_bytes());
            bytes[..5].iter().fold("02".to_owned(), |mac, byte| format!("{mac}:{byte:02x}"))
        };
        let declared = self.spec.nics.get(nic).and_then(|nic| nic.link.mac.as_ref());
        declared.or(self.macs.get(&nic)).cloned().unwrap_or_else(chosen)
    }
}
