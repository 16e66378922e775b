//! The VMs that this server made, their sites, and plans for them. `machines` carries those out.

mod change;
mod credentials;
mod guest;
mod node_access;
mod planning;
mod protection;
mod record;
mod restorable;
mod site_locks;
mod sites;
mod snapshots;
mod unmanaged;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use fleetd_provision::plan::VmPlan;
use fleetd_provision::providers::GuestId;
use fleetd_provision::vm::Operation;
use fleetd_shared::names::NodeId;
use fleetd_shared::text::did_you_mean;
use fleetd_store::{Cluster, Table, Touched};

pub(crate) use self::change::VmChange;
pub(crate) use self::guest::{DiskGrowth, FirstBoot, GrowthTry};
pub(crate) use self::planning::Planned;
pub(crate) use self::protection::OwnMachine;
pub use self::protection::own_addresses;
pub(crate) use self::record::{Progress, VmRecord};
use self::site_locks::SiteHolders;
pub(crate) use self::sites::Sites;
pub(crate) use self::snapshots::{AgentKey, RolloutSnapshot, SnapshotNote};
pub(crate) use self::unmanaged::identity;
use crate::agent_binaries::AgentBinaries;
use crate::error::{Error, Result};
use crate::keys::AgentKeys;
use crate::revisions::{Revision, Revisions};

pub(crate) struct Vms {
    pub sites: Sites,
    records: Arc<Table<VmRecord>>,
    site_holders: SiteHolders,
    revisions: Arc<Revisions>,
    keys: Arc<AgentKeys>,
    agent_binaries: AgentBinaries,
    cluster: Arc<Cluster>,
}

impl Vms {
    pub fn new(
        records: Arc<Table<VmRecord>>,
        sites: Sites,
        keys: Arc<AgentKeys>,
        agent_binaries: AgentBinaries,
        cluster: Arc<Cluster>,
    ) -> Self {
        let revisions = sites.revisions.clone();
        Self { sites, records, site_holders: SiteHolders::default(), revisions, keys, agent_binaries, cluster }
    }

    pub fn get(&self, id: &NodeId) -> Option<Arc<VmRecord>> {
        self.records.get(id)
    }

    /// For a name that someone typed.
    pub fn find(&self, id: &NodeId) -> Result<Arc<VmRecord>> {
        self.get(id).ok_or_else(|| {
            let all = self.all();
            let hint = did_you_mean(id.as_str(), all.iter().map(|(id, _)| id.as_str()));
            Error::invalid(format!("this server has no VM {id}"), hint)
        })
    }

    pub fn all(&self) -> Vec<(NodeId, Arc<VmRecord>)> {
        self.records.all()
    }

    pub fn watch(&self) -> Arc<Touched<NodeId>> {
        self.records.watch()
    }

    pub async fn update<T>(&self, id: &NodeId, change: impl FnMut(&mut Option<VmRecord>) -> T) -> Result<T> {
        Ok(self.records.update(id, change).await?)
    }

    /// Changes the record, if there is one.
    pub async fn edit(&self, id: &NodeId, mut change: impl FnMut(&mut VmRecord)) -> Result<()> {
        self.update(id, |slot| slot.iter_mut().for_each(&mut change)).await
    }

    pub async fn remove(&self, id: &NodeId) -> Result<()> {
        Ok(self.records.remove(id).await?)
    }

    /// The ids that the VMs other than `own` have or ask for, though they may not exist yet.
    pub fn reserved_ids(&self, revision: &Revision, site: &str, own: Option<&NodeId>) -> BTreeSet<GuestId> {
        let records = self.all();
        let others = records.iter().filter(|(id, record)| Some(id) != own && record.vm.spec.site == site);
        let declared = revision.fleet.machines.values().filter_map(|machine| machine.vm.as_ref()?.spec.guest_id);
        others.filter_map(|(_, record)| record.vm.guest_id).chain(declared).collect()
    }

    /// Those with an operation under way. Any other record stays as it is while its site is locked.
    pub fn busy(&self) -> BTreeMap<NodeId, Arc<VmRecord>> {
        self.all().into_iter().filter(|(_, record)| record.is_busy()).collect()
    }
}

/// Drops the plans for VMs that were `busy` before they were surveyed: what was seen of those is already stale.
pub(crate) fn without_busy(mut plans: Vec<VmPlan>, busy: &BTreeMap<NodeId, Arc<VmRecord>>) -> Result<Vec<VmPlan>> {
    for plan in &plans {
        let Some(record) = busy.get(&plan.id) else { continue };
        let destroys = plan.operation.is_some_and(Operation::ends_system);
        if destroys || plan.spec.as_ref().is_some_and(|spec| *spec != record.vm.spec) {
            let cause = format!("an earlier apply is still working on {}", plan.id);
            return Err(Error::conflict(cause, "apply again once `fleetd status` shows it done"));
        }
    }
    plans.retain(|plan| !busy.contains_key(&plan.id));
    Ok(plans)
}
