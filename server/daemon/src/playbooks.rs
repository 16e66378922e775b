//! Which machines are due for their playbook. The CLI runs it, with the operator's own keys.

use fleetd_provision::plan::VmPlan;
use fleetd_provision::vm::{Operation, Power};
use fleetd_shared::digest::Digest;
use fleetd_shared::names::NodeId;
use fleetd_store::Record;
use serde::{Deserialize, Serialize};

use crate::api::PlaybookPlan;
use crate::error::Result;
use crate::revision::Revision;
use crate::server::Server;

/// The last playbook that ended well on a machine.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Played {
    digest: Digest,
    /// A rebuilt VM has had no playbook.
    instance: Option<String>,
}

impl Record for Played {
    type Key = NodeId;
    const TABLE: &'static str = "playbooks";
}

fn played(server: &Server, id: &NodeId, digest: Digest) -> Played {
    Played { digest, instance: server.vms.get(id).map(|record| record.vm.instance.clone()) }
}

pub(crate) fn due(server: &Server, revision: &Revision, machines: &[NodeId], vms: &[VmPlan]) -> Vec<PlaybookPlan> {
    let due = |id: &NodeId| {
        let machine = revision.fleet.machines.get(id)?;
        let playbook = machine.playbook.as_ref()?;
        let operation = vms.iter().find(|vm| vm.id == *id).and_then(|vm| vm.operation);
        let is_new = matches!(operation, Some(Operation::Create | Operation::Rebuild));
        let will_run = match &machine.vm {
            Some(vm) => vm.spec.power != Some(Power::Stopped),
            None => machine.agentless || server.is_accepted(id),
        };
        let is_done = server.playbooks.get(id).is_some_and(|last| *last == played(server, id, playbook.digest));
        (will_run && (is_new || !is_done)).then(|| PlaybookPlan { id: id.clone(), playbook: playbook.clone() })
    };
    machines.iter().filter_map(due).collect()
}

pub(crate) async fn record(server: &Server, id: &NodeId, digest: Digest) -> Result<()> {
    Ok(server.playbooks.set(id, played(server, id, digest)).await?)
}
