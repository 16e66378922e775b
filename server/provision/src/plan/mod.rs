//! What must change: a pure function of what is declared, what was last applied, and what was observed.

mod compare;
mod survey;

use std::collections::HashSet;
use std::net::IpAddr;

use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::digest::Digest;
use fleetd_shared::names::NodeId;
use ipnet::{IpAddrRange, IpNet, Ipv4AddrRange, Ipv6AddrRange};
use serde::{Deserialize, Serialize};

use self::compare::{change, in_place, link, tags, updated};
pub use self::compare::{needs_rebuild, wanted_tags};
pub use self::survey::{Inventory, Observed, Settings, Survey, Template};
use crate::fleet::DeclaredVm;
use crate::fleet::network::is_usable;
use crate::vm::{Addressing, Operation, Vm, VmSpec};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct VmPlan {
    pub id: NodeId,
    pub site: String,
    pub operation: Option<Operation>,
    pub changes: Vec<Change>,
    /// What the operator should know, such as why nothing is planned.
    pub note: Option<String>,
    /// Set when the VM could not be observed.
    pub unknown: bool,
    /// Stands for the operation and what it will give the VM.
    pub intent: Option<Digest>,
    /// What the VM will have been given.
    #[serde(skip)]
    pub spec: Option<VmSpec>,
    #[serde(skip)]
    pub observed: Option<Settings>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Change {
    pub field: String,
    pub from: Option<String>,
    pub to: String,
    pub impact: Impact,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Impact {
    Live,
    NeedsReboot,
    /// Only first boot sets it. It is never done unasked.
    NeedsRebuild,
}

/// What was last applied to a VM, and the operation on it that has not finished.
#[derive(Clone, Copy)]
pub struct Applied<'a> {
    pub vm: &'a Vm,
    pub unfinished: Option<Operation>,
}

pub struct Planner<'a> {
    survey: &'a Survey,
    addresses: HashSet<IpAddr>,
}

impl<'a> Planner<'a> {
    /// `addresses` are those that a pool must not hand out: every declared or applied one.
    pub fn new(survey: &'a Survey, addresses: HashSet<IpAddr>) -> Self {
        Self { survey, addresses }
    }

    pub fn plan(
        &mut self,
        id: &NodeId,
        declared: &DeclaredVm,
        applied: Option<Applied<'_>>,
    ) -> Result<VmPlan, Diagnostic> {
        let mut plan = VmPlan::idle(id, applied.map_or(&declared.spec.site, |applied| &applied.vm.spec.site), None);
        let Some(Applied { vm, unfinished }) = applied else { return self.create(plan, declared, None) };
        match (self.survey.vms.get(id), unfinished) {
            (_, Some(Operation::Destroy)) => {
                plan.note = Some(format!("it is partly destroyed; finish with `fleetd destroy {id}`"))
            }
            (Some(Observed::Unknown(reason)), _) => return Ok(VmPlan::unknown(id, &plan.site, reason)),
            (Some(Observed::Absent) | None, _) if vm.spec.site != declared.spec.site => {
                let moved =
                    declared.place_of("site").error(format!("{id} is still recorded on the site {}", vm.spec.site));
                return Err(moved.hint(format!("run `fleetd destroy {id}`, then apply again")));
            }
            (Some(Observed::Absent) | None, _) => {
                plan.note = Some(
                    if unfinished == Some(Operation::Create) {
                        "its creation is not finished"
                    } else {
                        "it is gone from its site"
                    }
                    .into(),
                );
                return self.create(plan, declared, Some(vm));
            }
            (Some(Observed::Present(settings)), _) => {
                plan.observed = Some(settings.clone());
                plan.changes = in_place(declared, &vm.spec, settings)?;
                plan.operation = unfinished.or((!plan.changes.is_empty()).then_some(Operation::Update));
                plan.changes.extend(needs_rebuild(&declared.spec, vm));
                plan.spec = Some(updated(&declared.spec, &vm.spec));
                plan.note = match unfinished {
                    Some(_) => Some("an earlier change to it is not finished".into()),
                    None if settings.pending.is_empty() => None,
                    None => Some(format!("restart it in Proxmox to apply: {}", settings.pending.join(", "))),
                };
            }
        }
        Ok(plan)
    }

    fn create(&mut self, plan: VmPlan, declared: &DeclaredVm, earlier: Option<&Vm>) -> Result<VmPlan, Diagnostic> {
        let mut spec = declared.spec.clone();
        if let Some(inventory) = &self.survey.inventory {
            if let Some(node) = inventory.offline_node_for(&spec) {
                return Ok(VmPlan::unknown(&plan.id, &plan.site, &format!("the node {node} is offline")));
            }
            spec.node = Some(inventory.place(declared, earlier)?);
        }
        if let Some(nic) = &mut spec.nic
            && let Addressing::Pool { first, last, prefix } = nic.addressing
        {
            let kept = earlier.and_then(|vm| vm.spec.address()).filter(|ip| (first..=last).contains(ip));
            let is_free =
                |ip: &IpAddr| !self.addresses.contains(ip) && Some(*ip) != nic.gateway && !nic.dns.contains(ip);
            let candidates = kept.into_iter().chain(range(first, last).filter(is_free));
            let address = candidates.filter_map(|ip| IpNet::new(ip, prefix).ok()).find(|address| is_usable(*address));
            let exhausted = || {
                declared
                    .place_of("network")
                    .error(format!("the pool has no address left for {}", plan.id))
                    .hint("widen it")
            };
            let address = address.ok_or_else(exhausted)?;
            self.addresses.insert(address.addr());
            nic.addressing = Addressing::Static(address);
        }
        let fields = [
            ("node", spec.node.clone()),
            ("template", spec.template.clone()),
            ("vmid", spec.vmid.map(|vmid| vmid.to_string())),
            ("cores", spec.cores.map(|cores| cores.to_string())),
            ("memory", spec.memory.map(|size| size.to_string())),
            ("disk", spec.disk.map(|size| size.to_string())),
            ("network", spec.nic.as_ref().map(|nic| link(&nic.bridge, nic.vlan))),
            ("ip", spec.nic.as_ref().map(|nic| nic.addressing.to_string())),
            ("tags", Some(tags(&spec.tags)).filter(|_| !spec.tags.is_empty())),
        ];
        let changes = fields.into_iter().filter_map(|(field, to)| change(field, None, to?, Impact::Live)).collect();
        Ok(VmPlan { site: spec.site.clone(), operation: Some(Operation::Create), changes, spec: Some(spec), ..plan })
    }
}

impl VmPlan {
    pub fn idle(id: &NodeId, site: &str, note: Option<String>) -> Self {
        Self {
            id: id.clone(),
            site: site.into(),
            operation: None,
            changes: Vec::new(),
            note,
            unknown: false,
            intent: None,
            spec: None,
            observed: None,
        }
    }

    pub fn unknown(id: &NodeId, site: &str, reason: &str) -> Self {
        Self { unknown: true, ..Self::idle(id, site, Some(reason.into())) }
    }
}

fn range(first: IpAddr, last: IpAddr) -> impl Iterator<Item = IpAddr> {
    let range: Option<IpAddrRange> = match (first, last) {
        (IpAddr::V4(first), IpAddr::V4(last)) => Some(Ipv4AddrRange::new(first, last).into()),
        (IpAddr::V6(first), IpAddr::V6(last)) => Some(Ipv6AddrRange::new(first, last).into()),
        _ => None,
    };
    range.into_iter().flatten()
}

#[cfg(test)]
mod tests;
