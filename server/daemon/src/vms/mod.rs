//! The VMs that this server made, and what it intends to do with them.

mod operator;
mod planning;
mod sites;

use std::collections::BTreeSet;
use std::sync::Arc;

use fleetd_provision::plan::VmPlan;
use fleetd_provision::vm::{Operation, Step, Vm};
use fleetd_shared::names::NodeId;
use fleetd_store::Record;
use futures_util::future::try_join_all;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

pub(crate) use self::operator::Operator;
pub(crate) use self::planning::plan;
use crate::api::{DestroyRequest, VmInfo};
use crate::error::{Error, Result};
use crate::machines::parse_target;
use crate::server::Server;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct VmRecord {
    pub vm: Vm,
    /// The revision that last changed it. It is kept, so that the VM's site is known even after it leaves the file.
    pub revision: u64,
    pub progress: Option<Progress>,
    /// When it was powered on, for as long as its agent has not been heard from since.
    pub awaited_since: Option<Timestamp>,
}

impl Record for VmRecord {
    type Key = NodeId;
    const TABLE: &'static str = "vms";
}

/// An unfinished operation.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Progress {
    pub operation: Operation,
    /// The step to take next, which may have been taken in part.
    pub step: Step,
    /// Why it stopped. It stays stopped until the command is given again.
    pub error: Option<String>,
    pub dropped_tags: BTreeSet<String>,
}

impl Progress {
    fn new(operation: Operation) -> Self {
        Self { operation, step: operation.steps()[0], error: None, dropped_tags: BTreeSet::new() }
    }
}

impl VmRecord {
    pub fn info(&self) -> VmInfo {
        let Vm { id, spec, instance, node, vmid, .. } = self.vm.clone();
        VmInfo { id, site: spec.site, node, vmid, instance }
    }

    /// A `destroy` that was refused at its first step has done nothing, so nothing of it is left to finish.
    fn unfinished(&self) -> Option<&Progress> {
        self.progress.as_ref().filter(|progress| progress.step != Step::Stop || progress.error.is_none())
    }

    /// What to record for a plan, given the record that there is.
    fn planned(old: Option<Self>, plan: VmPlan, revision: u64) -> Option<Self> {
        let Some(spec) = plan.spec else { return old };
        let Some(old) = old else {
            return plan.operation.map(|operation| Self {
                vm: Vm::new(plan.id, spec),
                revision,
                progress: Some(Progress::new(operation)),
                awaited_since: None,
            });
        };
        if old.progress.as_ref().is_some_and(|progress| progress.error.is_none()) {
            return Some(old);
        }
        let Some(operation) = plan.operation else {
            return Some(Self { vm: Vm { spec, ..old.vm }, progress: None, ..old });
        };
        let mut progress = Progress::new(operation);
        let earlier_tags = old.progress.iter().flat_map(|progress| &progress.dropped_tags).chain(&old.vm.spec.tags);
        progress.dropped_tags = earlier_tags.filter(|tag| !spec.tags.contains(*tag)).cloned().collect();
        let vm = match plan.observed {
            // It has had its first boot, so its token and its snippets must stay as they are.
            Some(settings) if settings.running => {
                progress.step = Step::Configure;
                Vm { spec, ..old.vm }
            }
            Some(_) => Vm { spec, ..old.vm },
            // The id is kept only while a clone to it may still be under way.
            None => {
                let vmid = old
                    .vm
                    .vmid
                    .filter(|vmid| old.vm.uuid.is_none() && spec.vmid.is_none_or(|declared| declared == *vmid));
                Vm { instance: old.vm.instance, vmid, ..Vm::new(plan.id, spec) }
            }
        };
        Some(Self { vm, revision, progress: Some(progress), awaited_since: old.awaited_since })
    }
}

pub(crate) fn revisions_in_use(server: &Server) -> BTreeSet<u64> {
    server.vms.all().iter().map(|(_, record)| record.revision).collect()
}

/// Picks up the operations that a restart interrupted.
pub(crate) fn resume(server: &Arc<Server>) {
    server.vms.all().iter().for_each(|(id, _)| operator::wake(server, id));
}

pub(crate) async fn begin(server: &Arc<Server>, plans: Vec<VmPlan>, revision: u64) -> Result<()> {
    let begin = |plan: VmPlan| async move {
        let id = plan.id.clone();
        server
            .vms
            .update(&id, |slot| *slot = VmRecord::planned(slot.take(), plan, revision))
            .await
            .map(|()| operator::wake(server, &id))
    };
    Ok(try_join_all(plans.into_iter().map(begin)).await.map(drop)?)
}

pub(crate) async fn called_home(server: &Server, id: &NodeId) -> Result<()> {
    Ok(server.vms.update(id, |slot| slot.iter_mut().for_each(|record| record.awaited_since = None)).await?)
}

/// Lists the VMs that a target means. With the instances from such a list, starts destroying those.
pub(crate) async fn destroy(server: Arc<Server>, request: DestroyRequest, author: String) -> Result<Vec<VmInfo>> {
    let target = parse_target(&request.target)?;
    if !target.grains().is_empty() {
        return Err(Error::Invalid(
            "`destroy` does not select by grain, which a machine can lie about; use a name, a glob or T@tag".into(),
        ));
    }
    let _turn = server.applying.lock().await;
    let matched = server.select(server.vms.all().into_iter().map(|(id, _)| id), &target, None);
    let mut vms: Vec<VmInfo> = matched.iter().filter_map(|id| Some(server.vms.get(id)?.info())).collect();
    vms.retain(|vm| request.site.as_ref().is_none_or(|site| *site == vm.site));
    vms.retain(|vm| request.instances.as_ref().is_none_or(|confirmed| confirmed.contains(&vm.instance)));
    if vms.is_empty() {
        return Err(Error::Invalid(format!(
            "no VM that this server created matches `{}`; see `fleetd status`",
            request.target
        )));
    }
    for vm in vms.iter().filter(|_| request.instances.is_some()) {
        server
            .vms
            .update(&vm.id, |slot| {
                slot.iter_mut().for_each(|record| record.progress = Some(Progress::new(Operation::Destroy)))
            })
            .await?;
        log::info!("{author}: destroy {}", vm.id);
        operator::wake(&server, &vm.id);
    }
    Ok(vms)
}
