//! Each machine's one owner. `next` decides what is due, and the driver does it. Nothing else takes a VM step, or
//! starts a run that nobody called for.

mod driver;
mod for_nodes;
mod guest;
mod next;
mod node_agents;
mod orders;
mod rollout_snapshots;
mod snapshots;
mod stage;
mod steps;

use std::sync::Arc;
use std::time::Duration;

use fleetd_provision::fleet::DriftCheck;
use fleetd_provision::vm::Operation;
use fleetd_shared::diagnostic::Problem;
use fleetd_shared::names::NodeId;
use fleetd_store::{Cluster, Files};
use jiff::Timestamp;

use self::driver::Driver;
pub(crate) use self::next::View;
pub(crate) use self::rollout_snapshots::Restored;
pub(crate) use self::stage::Situation;
use self::steps::StepState;
#[cfg(test)]
pub(crate) use self::{next::Next, next::next, steps::TakenStep};
use crate::api::RolloutId;
use crate::audit::Audit;
use crate::enrolment::Enrolments;
use crate::error::{Error, Result};
use crate::jobs::Jobs;
use crate::links::Links;
use crate::registry::Registry;
use crate::vms::{VmChange, VmRecord};

const SHORTEST_INTERVAL: Duration = Duration::from_secs(1);
const LONGEST_INTERVAL: Duration = Duration::from_secs(366 * 24 * 3600);

pub(crate) struct Machines {
    pub steps: StepState,
    driver: Driver,
    registry: Arc<Registry>,
    links: Arc<Links>,
    jobs: Arc<Jobs>,
    enrolments: Arc<Enrolments>,
    audit: Arc<Audit>,
    cluster: Arc<Cluster>,
    files: Files,
}

/// What became of a request to begin a VM's operation.
#[derive(Debug, PartialEq)]
pub(crate) enum Begun {
    Now,
    Earlier,
    /// Another operation is under way.
    NotYet,
    Refused(Problem),
}

impl Machines {
    pub fn new(
        registry: Arc<Registry>,
        links: Arc<Links>,
        jobs: Arc<Jobs>,
        enrolments: Arc<Enrolments>,
        audit: Arc<Audit>,
        cluster: Arc<Cluster>,
    ) -> Self {
        let files = registry.revisions.snapshots.files.clone();
        let (steps, driver) = (StepState::default(), Driver::default());
        Self { steps, driver, registry, links, jobs, enrolments, audit, cluster, files }
    }

    /// From the records and the links, without what only this server's driver remembers.
    pub fn view(&self, id: &NodeId) -> View {
        let assigned = self.registry.revisions.of(id);
        View {
            goal: assigned.as_ref().map(|assigned| assigned.rollout),
            put_back_on: assigned.as_ref().filter(|assigned| assigned.is_put_back).map(|assigned| assigned.number),
            drift: assigned.and_then(|assigned| assigned.revision.fleet.settings.drift).map(|check| spread(check, id)),
            vm: self.registry.vms.get(id),
            runs: self.jobs.runs.get(id).unwrap_or_default(),
            boot: self.links.boot_of(id),
            agent: self.registry.agent_level(id),
            ..View::default()
        }
    }

    /// Records a rollout's operation on a VM, for the driver to carry out. It is safe to repeat.
    pub async fn begin(
        &self,
        id: &NodeId,
        change: &VmChange,
        rollout: RolloutId,
        revision: u64,
        author: &str,
    ) -> Result<Begun> {
        if let Some(problem) = self.address_conflict(id, change) {
            return Ok(Begun::Refused(problem));
        }
        let token_is_spent = self.registry.keys.get(id).is_some_and(|enrolment| enrolment.token.is_none());
        let begin = |slot: &mut Option<VmRecord>| {
            let begun = may_begin(slot.as_ref(), change, rollout);
            if begun == Begun::Now {
                *slot = change.clone().applied_to(id, slot.take(), revision, token_is_spent, author);
                slot.iter_mut().for_each(|record| record.rollout = Some(rollout));
            }
            begun
        };
        let begun = self.registry.vms.update(id, begin).await?;
        self.interrupt_if_forced(id).await?;
        Ok(begun)
    }

    /// Makes the step or the run due again that failed in this rollout.
    pub async fn retry(&self, id: &NodeId, rollout: RolloutId) -> Result<()> {
        let retry =
            |slot: &mut Option<VmRecord>| slot.iter_mut().for_each(|record| record.retry(rollout, Timestamp::now()));
        self.registry.vms.update(id, retry).await?;
        self.jobs.runs.retry(id, rollout).await
    }

    /// For a change that needs no operation, such as `protect: true`.
    pub async fn update_record(&self, id: &NodeId, change: &VmChange) -> Result<()> {
        let update = |slot: &mut Option<VmRecord>| {
            if slot.as_ref().is_some_and(|record| !record.is_busy() && record.held_for_node.is_none()) {
                *slot = change.clone().applied_to(id, slot.take(), 0, false, "");
                slot.iter_mut().filter(|_| self.links.reach(id).is_some()).for_each(VmRecord::tidy);
            }
        };
        self.registry.vms.update(id, update).await
    }

    /// A VM that was planned for a later batch has no record yet that would keep its address from others.
    fn address_conflict(&self, id: &NodeId, change: &VmChange) -> Option<Problem> {
        let spec = change.spec.as_ref().filter(|_| change.operation == Some(Operation::Create))?;
        let mut others = self.registry.vms.all().into_iter().filter(|(other, _)| other != id);
        let (holder, _) = others.find(|(_, record)| record.vm.spec.address_clashes(spec))?;
        Some(Problem::new(format!("the VM {holder} has got its address since the plan")).next("apply again"))
    }

    /// The driver may be in the middle of a run, which ends for it when the link does.
    async fn interrupt_if_forced(&self, id: &NodeId) -> Result<(), Error> {
        let view = self.view(id);
        let is_forced = view.vm.as_ref().and_then(|vm| vm.under_way()).is_some_and(|progress| progress.is_forced());
        if is_forced && (view.runs.open.is_some() || self.driver.is_using_link(id)) {
            self.jobs.disconnect(id).await?;
        }
        Ok(())
    }
}

pub(crate) fn may_begin(record: Option<&VmRecord>, change: &VmChange, rollout: RolloutId) -> Begun {
    match record {
        Some(record) if record.rollout == Some(rollout) => Begun::Earlier,
        None if change.operation == Some(Operation::Destroy) => Begun::Earlier,
        Some(record) if record.is_busy() || record.held_for_node.is_some() => Begun::NotYet,
        _ if record.map(|record| &record.vm.instance) != change.instance.as_ref() => {
            Begun::Refused(Problem::new("its VM has been made again or removed since the plan").next("apply again"))
        }
        _ => Begun::Now,
    }
}

/// Machines that ran together spread out by their names, over a tenth of the interval.
fn spread(check: DriftCheck, id: &NodeId) -> DriftCheck {
    let hash = id.as_str().bytes().fold(0u8, |hash, byte| hash.wrapping_mul(31).wrapping_add(byte));
    let interval = check.interval.clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL).mul_f64(1.0 - f64::from(hash) / 2550.0);
    DriftCheck { interval, ..check }
}
