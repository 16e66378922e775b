//! What must change: a pure function of what is declared, what was last applied, and what was observed.

mod addresses;
mod cluster;
mod compare;
mod container;
mod creation;
mod disks;
mod hardware;
mod needs;
mod offline;
mod placement;
mod rebuild;
mod reinstall;
mod restorable;
mod survey;
mod update;

use std::collections::{BTreeMap, HashSet};
use std::net::IpAddr;

use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::digest::Digest;
use fleetd_shared::names::NodeId;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::addresses::keeps_addresses;
pub use self::compare::{option_holds, wanted_tags};
pub use self::offline::{FieldChange, declared_changes};
pub use self::rebuild::{needs_rebuild, replaced_password};
pub use self::survey::{Abilities, HaStatus, Inventory, Observed, Settings, Storage, Survey, Template, UnmanagedGuest};
use crate::fleet::DeclaredVm;
use crate::vm::{Disk, GuestKind, Nic, Operation, Vm, VmSpec};

/// The field of the change that erases a boot disk.
const SYSTEM: &str = "system";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct VmPlan {
    pub id: NodeId,
    #[serde(default)]
    pub kind: GuestKind,
    pub site: String,
    pub operation: Option<Operation>,
    pub changes: Vec<Change>,
    /// What the operator should know, such as why nothing is planned.
    pub note: Option<String>,
    /// Set when the VM could not be observed.
    pub unknown: bool,
    /// Where it is to be created, or to move to.
    pub node: Option<String>,
    /// Stands for the operation and what it will give the VM.
    pub intent: Option<Digest>,
    /// What the VM will have been given.
    #[serde(skip)]
    pub spec: Option<VmSpec>,
    #[serde(skip)]
    pub observed: Option<Settings>,
    /// The disks that have left its declaration, or that a rebuild wipes.
    #[serde(skip)]
    pub disks_to_erase: BTreeMap<String, Disk>,
    #[serde(skip)]
    pub erases_tpm: bool,
    /// Its first NIC, if that is to go.
    #[serde(skip)]
    pub last_nic: Option<Nic>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Change {
    pub field: String,
    pub from: Option<String>,
    pub to: String,
    pub impact: Impact,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Impact {
    Live,
    NeedsReboot,
    /// Only first boot sets it. It is never done unasked.
    NeedsRebuild,
    /// Data is lost, or the way to the machine. It needs a confirmation of its own.
    Destructive,
}

/// What was last applied to a VM, and the operation on it that has not finished.
#[derive(Clone, Copy)]
pub struct Applied<'a> {
    pub vm: &'a Vm,
    pub unfinished: Option<Operation>,
}

/// What the operator asked for, besides the file.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct PlanOptions {
    /// Restart the VMs whose changes wait for that.
    pub reboot: bool,
    /// Give the VMs a new system.
    pub rebuild: bool,
    /// With `rebuild`: erase their further disks too.
    pub wipe: bool,
    /// The nodes that an earlier plan chose, which the free memory of the moment must not overturn.
    pub nodes: BTreeMap<NodeId, String>,
}

pub struct Planner<'a> {
    survey: &'a Survey,
    options: &'a PlanOptions,
    addresses: HashSet<IpAddr>,
    /// The bytes of memory that this plan adds to each node.
    promised: BTreeMap<String, u64>,
    /// How many members each range has on each node.
    members: BTreeMap<(String, String), usize>,
}

impl<'a> Planner<'a> {
    /// `addresses` are those that a pool must not hand out: every declared or applied one.
    pub fn new(survey: &'a Survey, options: &'a PlanOptions, addresses: HashSet<IpAddr>) -> Self {
        Self { survey, options, addresses, promised: BTreeMap::new(), members: BTreeMap::new() }
    }

    pub fn plan(
        &mut self,
        id: &NodeId,
        declared: &DeclaredVm,
        applied: Option<Applied<'_>>,
    ) -> Result<VmPlan, Diagnostic> {
        let plan = VmPlan::idle(id, applied.map_or(&declared.spec.site, |applied| &applied.vm.spec.site), None);
        let observed = self.survey.vms.get(id);
        let noted = |plan: VmPlan, note: &str| VmPlan { note: Some(note.into()), ..plan };
        let Some(Applied { vm, unfinished }) = applied else {
            return if declared.spec.imported {
                self.import(plan, declared, observed)
            } else {
                self.create(plan, declared, None)
            };
        };
        if vm.spec.kind() != declared.spec.kind() {
            let other_kind = declared.place_of("name").error(format!("{id} is still a {}", vm.spec.kind()));
            return Err(other_kind.hint(format!("choose another name, or run `fleetd destroy {id}` and apply again")));
        }
        let is_half_destroyed = matches!(unfinished, Some(Operation::Destroy | Operation::Rebuild));
        let gets_new_system = self.options.rebuild || unfinished.is_some_and(Operation::ends_system);
        let keeps_disks = |settings: &Settings| {
            self.options.rebuild && !self.options.wipe && settings.disks.as_ref().is_some_and(|disks| !disks.is_empty())
        };
        match observed {
            Some(Observed::Unknown(reason)) => Ok(VmPlan::unknown(id, &plan.site, reason)),
            Some(Observed::Present(settings)) if !gets_new_system => {
                self.change(plan, declared, Applied { vm, unfinished }, settings)
            }
            _ if declared.spec.imported => {
                let made_elsewhere =
                    declared.place_of("imported").error(format!("{id} was imported, so fleetd cannot make it again"));
                Err(made_elsewhere.hint("replace `imported` with a `template`, or take it out of the file"))
            }
            _ if vm.spec.site != declared.spec.site => {
                let moved =
                    declared.place_of("site").error(format!("{id} is still recorded on the site {}", vm.spec.site));
                Err(moved.hint(format!("run `fleetd destroy {id}`, then apply again")))
            }
            Some(Observed::Present(settings)) if is_half_destroyed && !keeps_disks(settings) => {
                self.destroy_and_create(noted(plan, "it is partly destroyed"), declared, vm)
            }
            Some(Observed::Present(settings)) if !self.options.rebuild => {
                self.reinstall(noted(plan, "its rebuild is not finished"), declared, vm, settings)
            }
            Some(Observed::Present(settings)) => self.reinstall(plan, declared, vm, settings),
            _ if unfinished == Some(Operation::Create) && !vm.is_rebuilt() => {
                self.create(noted(plan, "its creation is not finished"), declared, Some(vm))
            }
            Some(Observed::Remains) => {
                let plan = noted(plan, "it is gone from its site, but its disks are still there");
                let mut plan = self.create_again(plan, declared, vm)?;
                plan.changes.insert(0, Change::loss("disks", "left behind", "erased"));
                Ok(plan)
            }
            _ => self.create_again(noted(plan, "it is gone from its site"), declared, vm),
        }
    }

    /// For a VM that has left the file.
    pub fn destroy(&self, vm: &Vm) -> VmPlan {
        let plan = VmPlan {
            operation: Some(Operation::Destroy),
            ..VmPlan::idle(&vm.id, &vm.spec.site, Some("it is no longer declared".into()))
        };
        match self.survey.vms.get(&vm.id) {
            Some(Observed::Unknown(reason)) => VmPlan::unknown(&vm.id, &plan.site, reason),
            Some(Observed::Present(settings)) if settings.protected => VmPlan::idle(
                &vm.id,
                &plan.site,
                Some("it is no longer declared, but its hypervisor protects it".into()),
            ),
            _ => {
                VmPlan { changes: vec![Change::loss(vm.spec.kind().noun(), "with all its disks", "destroyed")], ..plan }
            }
        }
    }
}

impl Change {
    fn loss(field: &str, what: &str, fate: &str) -> Self {
        Self { field: field.into(), from: Some(what.into()), to: fate.into(), impact: Impact::Destructive }
    }
}

impl VmPlan {
    pub fn is_destructive(&self) -> bool {
        self.changes.iter().any(|change| change.impact == Impact::Destructive)
    }

    /// What is left of this plan if its destructive part is not confirmed.
    pub fn spared(mut self) -> Self {
        let erases_system = self.changes.iter().any(|change| change.field == SYSTEM);
        if self.is_destructive() && (erases_system || self.operation.is_some_and(Operation::ends_system)) {
            return Self::idle(&self.id, &self.site, None);
        }
        if let Some(spec) = &mut self.spec {
            spec.disks.append(&mut self.disks_to_erase);
            spec.lists_first_nic |= self.last_nic.is_some();
            spec.nics.extend(self.last_nic.take());
        }
        self
    }

    pub fn idle(id: &NodeId, site: &str, note: Option<String>) -> Self {
        Self {
            id: id.clone(),
            kind: GuestKind::default(),
            site: site.into(),
            operation: None,
            changes: Vec::new(),
            note,
            unknown: false,
            node: None,
            intent: None,
            disks_to_erase: BTreeMap::new(),
            erases_tpm: false,
            last_nic: None,
            spec: None,
            observed: None,
        }
    }

    pub fn unknown(id: &NodeId, site: &str, reason: &str) -> Self {
        Self { unknown: true, ..Self::idle(id, site, Some(reason.into())) }
    }
}

#[cfg(test)]
mod tests;
