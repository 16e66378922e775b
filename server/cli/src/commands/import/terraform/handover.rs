//! What Terraform must forget, now that fleetd has some of its VMs, and how to tell it. There is no I/O here.

use std::collections::{BTreeMap, BTreeSet};

use fleetd_provision::providers::terraform::{Kind, Reference};
use fleetd_shared::names::NodeId;
use serde::Serialize;

use super::address::Address;
use super::state::Instance;

const BLOCKS_INTRODUCTION: &str = "\
# Put these in the root module, delete the resource blocks that they name, and apply. That plan must destroy nothing.
# They need Terraform 1.7 or OpenTofu 1.10.";
const MODULES_ADVICE: &str = "\
# For a resource in a module, delete the call of that module. Its source may make other VMs too, so leave that alone.";
const SHARED_INTRODUCTION: &str = "\
# Adopted VMs need these, and so does something that stays with Terraform. Never let Terraform destroy them.";
const SHARED: &str = "an adopted VM needs it, but so does what stays with Terraform; never let Terraform destroy it";
const COMMANDS_INTRODUCTION: &str = "\
# A `removed` block cannot name single instances, and Terraform keeps others of these resources. So run these commands,
# or the same with `terraform`, and take the instances out of their `for_each` or `count`. A smaller `count` drops the
# last ones, so renumber those that stay with `state mv`. The next plan must destroy nothing.";

/// What became of each VM that fleetd tried to adopt, by its place among the instances: its id, or why it has none.
pub type Outcomes = BTreeMap<usize, Result<NodeId, String>>;

#[derive(Default, Serialize)]
pub struct Handover {
    /// In this run or an earlier one.
    pub adopted: Vec<Adopted>,
    /// What only those VMs need, which Terraform must forget with them.
    pub parts: Vec<String>,
    pub not_taken: Vec<NotTaken>,
    /// The resources of which Terraform must forget every instance.
    pub removed: Vec<String>,
    /// The commands for the instances of the other resources.
    pub commands: Vec<String>,
}

#[derive(Serialize)]
pub struct Adopted {
    pub address: String,
    pub id: NodeId,
}

#[derive(Serialize)]
pub struct NotTaken {
    pub address: String,
    pub reason: String,
}

impl Handover {
    pub fn new(instances: &[Instance], outcomes: &Outcomes) -> Self {
        let adopted = BTreeSet::from_iter(outcomes.iter().filter(|(_, id)| id.is_ok()).map(|(index, _)| *index));
        let modules = BTreeSet::from_iter(adopted.iter().map(|index| instances[*index].address.module.as_str()));
        let ours = with_needs(instances, adopted);
        let others = (0..instances.len()).filter(|index| !ours.contains(index) && !instances[*index].is_deposed);
        let mut theirs = with_needs(instances, others.collect());
        // It would be destroyed when its VM's instance of the module leaves the configuration.
        let leaves_with_its_module = |index: &usize| {
            let module = instances[*index].address.module.as_str();
            let has_other_vm =
                |(other, id): (&usize, &Result<_, _>)| id.is_err() && instances[*other].address.module == module;
            !module.is_empty() && ours.contains(index) && modules.contains(module) && !outcomes.iter().any(has_other_vm)
        };
        theirs.retain(|index| !leaves_with_its_module(index));

        let mut handover = Self::default();
        for (index, instance) in instances.iter().enumerate() {
            let address = instance.address.to_string();
            let reason = match outcomes.get(&index) {
                Some(Ok(id)) => {
                    handover.adopted.push(Adopted { address, id: id.clone() });
                    continue;
                }
                Some(Err(reason)) => reason,
                None if !ours.contains(&index) => reason_to_leave(instance),
                None if theirs.contains(&index) => SHARED,
                None => {
                    handover.parts.push(address);
                    continue;
                }
            };
            handover.not_taken.push(NotTaken { address, reason: reason.into() });
        }

        let kept = BTreeSet::from_iter(theirs.iter().map(|index| &instances[*index].address.resource));
        for address in ours.difference(&theirs).map(|index| &instances[*index].address) {
            handover.forget(address, kept.contains(&address.resource));
        }
        handover
    }

    fn forget(&mut self, address: &Address, keeps_siblings: bool) {
        let (list, entry) = match keeps_siblings {
            true => (&mut self.commands, format!("tofu state rm {}", address.for_shell())),
            false => (&mut self.removed, address.resource.clone()),
        };
        if !list.contains(&entry) {
            list.push(entry);
        }
    }

    /// A file of Terraform's language.
    pub fn configuration(&self) -> String {
        let block =
            |resource| format!("removed {{\n  from = {resource}\n  lifecycle {{\n    destroy = false\n  }}\n}}");
        let mut paragraphs = Vec::new();
        if !self.removed.is_empty() {
            paragraphs.push(BLOCKS_INTRODUCTION.into());
            paragraphs.extend(self.removed.iter().any(|it| it.starts_with("module.")).then(|| MODULES_ADVICE.into()));
            paragraphs.extend(self.removed.iter().map(block));
        }
        if !self.commands.is_empty() {
            let commands = String::from_iter(self.commands.iter().map(|command| format!("\n#   {command}")));
            paragraphs.push(format!("{COMMANDS_INTRODUCTION}{commands}"));
        }
        let shared = self.not_taken.iter().filter(|it| it.reason == SHARED);
        let shared = String::from_iter(shared.map(|it| format!("\n# - {}", it.address)));
        paragraphs.extend((!shared.is_empty()).then(|| format!("{SHARED_INTRODUCTION}{shared}")));
        paragraphs.join("\n\n")
    }

    /// The resources that were not taken, under their reasons.
    pub fn leftovers(&self) -> String {
        let mut by_reason: BTreeMap<&str, String> = BTreeMap::new();
        for NotTaken { address, reason } in &self.not_taken {
            by_reason.entry(reason).or_default().push_str(&format!("\n  {address}"));
        }
        by_reason.iter().map(|(reason, addresses)| format!("Not taken: {reason}{addresses}\n")).collect()
    }
}

/// These instances, with all that they need, directly or not.
fn with_needs(instances: &[Instance], mut found: BTreeSet<usize>) -> BTreeSet<usize> {
    let mut by_name: BTreeMap<&Reference, Vec<usize>> = BTreeMap::new();
    // A VM may still use a volume that is deposed, if the apply that was to replace both has failed.
    for (index, instance) in instances.iter().enumerate() {
        for name in &instance.object.names {
            by_name.entry(name).or_default().push(index);
        }
    }
    let mut waiting = Vec::from_iter(found.clone());
    while let Some(index) = waiting.pop() {
        let needed = instances[index].object.needs.iter().filter_map(|name| by_name.remove(name)).flatten();
        waiting.extend(needed.filter(|needed| found.insert(*needed)));
    }
    found
}

fn reason_to_leave(instance: &Instance) -> &'static str {
    match instance.object.kind {
        _ if instance.is_deposed => {
            "deposed, so it waits to be destroyed; let Terraform do that before it forgets the rest"
        }
        Kind::Template => "a template stays as it is; a VM's `template` can name it",
        Kind::Part => "no adopted VM is known to need it",
        Kind::Vm(_) | Kind::Unknown => "fleetd does not take over resources of this type",
    }
}
