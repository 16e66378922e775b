//! One action on one guest. A VM of this fleet is moved and switched by its owner, and any other by the provider.

use std::sync::Arc;

use fleetd_provision::node::GuestRef;
use fleetd_provision::vm::{Operation, Power};
use fleetd_shared::check::Health;
use fleetd_shared::names::NodeId;

use super::record::{Displaced, NodeTurn, Watched};
use super::{Nodes, failure, with_retries};
use crate::error::Result;
use crate::vms::{Progress, VmRecord};

impl Nodes {
    /// Two sites may be one cluster, so the site counts only for a guest that has no uuid.
    pub(super) fn record_of(&self, site: &str, guest: &GuestRef) -> Option<Arc<VmRecord>> {
        let is_it = |record: &Arc<VmRecord>| {
            let vm = &record.vm;
            let is_same = vm.guest_id == Some(guest.id) && vm.uuid == guest.uuid && vm.spec.kind() == guest.kind();
            is_same && record.holds_its_vm() && (vm.uuid.is_some() || vm.spec.site == site)
        };
        self.registry.vms.all().into_iter().map(|(_, record)| record).find(is_it)
    }

    /// A guest that fleetd did not make is the machine that was accepted under the name which its hypervisor gives it.
    pub(super) fn machine_in(&self, site: &str, guest: &GuestRef) -> Option<NodeId> {
        if let Some(record) = self.record_of(site, guest) {
            return Some(record.vm.id.clone());
        }
        let short_name = guest.name.split('.').next().unwrap_or_default();
        let has_its_name = |id: &NodeId| {
            let pairs = [(id.as_str(), guest.name.as_str()), (id.host(), &guest.name), (id.as_str(), short_name)];
            pairs.iter().any(|(ours, theirs)| ours.eq_ignore_ascii_case(theirs))
        };
        let named =
            self.registry.keys.accepted_ids().filter(|id| has_its_name(id) && self.registry.vms.get(id).is_none());
        let [only] = <[NodeId; 1]>::try_from(Vec::from_iter(named)).ok()?;
        Some(only)
    }

    pub(super) fn watch(&self, id: NodeId) -> Watched {
        let was_linked = self.links.reach(&id).is_some() || self.links.is_expected_back(&id);
        Watched { was_linked, unproven_checks: self.unproven_checks(&id), id }
    }

    /// Those that are critical, or have given no verdict since the agent started.
    fn unproven_checks(&self, id: &NodeId) -> Vec<String> {
        let checks = self.registry.facts.get(id).map(|facts| facts.report.verdicts()).unwrap_or_default();
        checks
            .into_iter()
            .filter(|check| check.status == Health::Critical || check.stale)
            .map(|check| check.id)
            .collect()
    }

    /// How the machine is worse than it was.
    pub(super) fn complaint_about(&self, Watched { id, was_linked, unproven_checks }: &Watched) -> Option<String> {
        if *was_linked && self.links.reach(id).is_none() {
            return Some(format!("{id} is not linked"));
        }
        let check = self.unproven_checks(id).into_iter().find(|check| !unproven_checks.contains(check))?;
        Some(format!("the check {check} of {id} has not passed"))
    }

    /// While a VM is held, no plan, rollout or order changes it.
    pub(super) async fn hold(&self, turn: &NodeTurn, guest: &GuestRef) -> Result<()> {
        let Some(record) = self.record_of(&turn.plan.site, guest) else { return Ok(()) };
        self.registry.vms.edit(&record.vm.id, |record| record.held_for_node = Some(turn.plan.node.clone())).await
    }

    /// Nobody wanted it off, so from now on one that could not be started counts as down.
    pub(super) async fn release(&self, turn: &NodeTurn, displaced: &Displaced) -> Result<()> {
        let Some(record) = self.record_of(&turn.plan.site, &displaced.plan.guest) else { return Ok(()) };
        let release = |record: &mut VmRecord| {
            record.stopped &= record.held_for_node.take().is_none();
        };
        self.registry.vms.edit(&record.vm.id, release).await
    }

    pub(super) async fn migrate(&self, turn: &NodeTurn, guest: &GuestRef, node: &str) -> Result<()> {
        if let Some(record) = self.record_of(&turn.plan.site, guest) {
            let progress =
                Progress { destination: Some(node.into()), ..Progress::new(Operation::Migrate, &turn.author) };
            return self.machines.carry_out_order(&record.vm.id, progress).await?.map_err(failure);
        }
        let provider = self.provider(&turn.plan.site)?;
        with_retries(|| provider.move_guest(guest, node)).await
    }

    pub(super) async fn switch(&self, turn: &NodeTurn, displaced: &Displaced, power: Power) -> Result<()> {
        let guest = &displaced.plan.guest;
        if let Some(record) = self.record_of(&turn.plan.site, guest) {
            let progress = Progress { power: Some(power), ..Progress::new(Operation::Switch, &turn.author) };
            return self.machines.carry_out_order(&record.vm.id, progress).await?.map_err(failure);
        }
        let provider = self.provider(&turn.plan.site)?;
        match power {
            Power::Running => with_retries(|| provider.start_guest(guest)).await,
            Power::Stopped => with_retries(|| provider.shut_down_guest(guest, displaced.shutdown_time)).await,
        }
    }
}
