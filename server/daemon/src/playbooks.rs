//! Which machines are due for their playbook. The CLI runs it, with the operator's own keys.

use std::sync::Arc;

use fleetd_provision::plan::VmPlan;
use fleetd_provision::vm::{Operation, Power};
use fleetd_shared::digest::Digest;
use fleetd_shared::names::NodeId;
use fleetd_store::{Record, Store, Table};
use serde::{Deserialize, Serialize};

use crate::api::PlaybookPlan;
use crate::error::Result;
use crate::registry::Registry;
use crate::revisions::Revision;

/// The last playbook that ended well on a machine.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Played {
    digest: Digest,
    /// A rebuilt VM has had no playbook.
    instance: Option<String>,
}

impl Record for Played {
    type Key = NodeId;
    const TABLE: &'static str = "playbooks";
}

/// Which playbook each machine has had.
pub(crate) struct Playbooks {
    played: Table<Played>,
    registry: Arc<Registry>,
}

impl Playbooks {
    pub async fn load(store: &Store, registry: Arc<Registry>) -> Result<Self> {
        Ok(Self { played: Table::load(store).await?, registry })
    }

    fn played(&self, id: &NodeId, digest: Digest) -> Played {
        Played { digest, instance: self.registry.vms.get(id).map(|record| record.vm.instance.clone()) }
    }

    pub fn due(&self, revision: &Revision, machines: &[NodeId], vms: &[VmPlan]) -> Vec<PlaybookPlan> {
        let due = |id: &NodeId| {
            let machine = revision.fleet.machines.get(id)?;
            let playbook = machine.playbook.as_ref()?;
            let operation = vms.iter().find(|vm| vm.id == *id).and_then(|vm| vm.operation);
            let is_new = operation.is_some_and(Operation::makes_system);
            let will_run = match &machine.vm {
                Some(vm) => vm.spec.power != Some(Power::Stopped),
                None => machine.agentless || self.registry.keys.is_accepted(id),
            };
            let is_done = self.played.get(id).is_some_and(|last| *last == self.played(id, playbook.digest));
            (will_run && (is_new || !is_done)).then(|| PlaybookPlan {
                id: id.clone(),
                playbook: playbook.clone(),
                is_new,
            })
        };
        machines.iter().filter_map(due).collect()
    }

    pub async fn record(&self, id: &NodeId, digest: Digest) -> Result<()> {
        Ok(self.played.set(id, self.played(id, digest)).await?)
    }

    pub async fn copy(&self, from: &NodeId, to: &NodeId) -> Result<()> {
        Ok(self.played.copy(from, to).await?)
    }

    pub async fn forget(&self, id: &NodeId) -> Result<()> {
        Ok(self.played.remove(id).await?)
    }
}
