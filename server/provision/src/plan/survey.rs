//! What a provider saw, and whether a new VM fits into it.

use std::collections::{BTreeMap, BTreeSet};

use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::names::NodeId;
use fleetd_shared::text::did_you_mean;
use fleetd_shared::units::Size;

use crate::fleet::DeclaredVm;
use crate::vm::{Vm, VmSpec};

/// What a site looks like now.
#[derive(Debug, Default)]
pub struct Survey {
    /// The VMs that were asked about.
    pub vms: BTreeMap<NodeId, Observed>,
    /// `None` for a provider that has no templates or nodes.
    pub inventory: Option<Inventory>,
}

#[derive(Debug, Default)]
pub struct Inventory {
    /// Whether each node is online.
    pub nodes: BTreeMap<String, bool>,
    pub templates: Vec<Template>,
    /// The ids and names of the VMs that are not ours.
    pub strangers: BTreeMap<u32, Option<String>>,
}

#[derive(Debug, Clone)]
pub struct Template {
    pub name: String,
    pub vmid: u32,
    pub node: String,
    pub disk: Option<Size>,
    /// Whether another node can clone it.
    pub shared: bool,
}

#[derive(Debug, Clone)]
pub enum Observed {
    Present(Settings),
    Absent,
    /// With the reason.
    Unknown(String),
}

/// What a VM is set to, with pending changes counted as made.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Settings {
    pub running: bool,
    /// Each of these is `None` where the provider has no such thing.
    pub cores: Option<u32>,
    pub memory: Option<Size>,
    pub disk: Option<Size>,
    /// The bridge and the VLAN.
    pub link: Option<(String, Option<u16>)>,
    pub tags: Option<BTreeSet<String>>,
    /// Settings that wait for the VM to be restarted.
    pub pending: Vec<String>,
}

impl Inventory {
    /// The template that a VM on `node` would be cloned from: one on that node if there is one.
    pub fn template(&self, reference: &str, node: Option<&str>) -> Option<&Template> {
        let named = self
            .templates
            .iter()
            .filter(|template| template.name == reference || template.vmid.to_string() == reference);
        named.min_by_key(|template| {
            (Some(template.node.as_str()) != node, self.nodes.get(&template.node) != Some(&true), template.vmid)
        })
    }

    /// An offline node that the VM needs. A silent node's guests lose their names, so a missing template may be there.
    pub(super) fn offline_node_for(&self, spec: &VmSpec) -> Option<&String> {
        let template = self.template(spec.template.as_deref().unwrap_or_default(), spec.node.as_deref());
        let is_needed =
            |node: &String| spec.node.as_ref() == Some(node) || template.is_none_or(|template| template.node == *node);
        self.nodes.iter().find(|(node, online)| !**online && is_needed(node)).map(|(node, _)| node)
    }

    /// Checks that the VM can be made, and returns its node.
    pub(super) fn place(&self, declared: &DeclaredVm, earlier: Option<&Vm>) -> Result<String, Diagnostic> {
        let spec = &declared.spec;
        let fail = |field: &str, cause: String, hint: String| Err(declared.place_of(field).error(cause).hint(hint));
        let reference = spec.template.as_deref().unwrap_or_default();
        let Some(template) = self.template(reference, spec.node.as_deref()) else {
            let hint = if self
                .strangers
                .iter()
                .any(|(vmid, name)| name.as_deref() == Some(reference) || vmid.to_string() == reference)
            {
                "a VM has that name; convert it to a template".into()
            } else {
                did_you_mean(reference, self.templates.iter().map(|template| &template.name))
            };
            return fail(
                "template",
                format!("the site {} has no template `{reference}` that the token can see", spec.site),
                hint,
            );
        };
        let node = spec.node.clone().unwrap_or_else(|| template.node.clone());
        let is_foreign = |vmid: &u32| earlier.is_none_or(|vm| vm.vmid != Some(*vmid) || vm.uuid.is_some());
        if !self.nodes.contains_key(&node) {
            fail("node", format!("the site {} has no node `{node}`", spec.site), did_you_mean(&node, self.nodes.keys()))
        } else if node != template.node && !template.shared {
            let cause = format!("the template is on the local storage of {}, so {node} cannot clone it", template.node);
            fail("node", cause, format!("make a template of the same name on {node}, or move it to shared storage"))
        } else if let Some((wanted, least)) = spec.disk.zip(template.disk).filter(|(wanted, least)| wanted < least) {
            fail(
                "disk",
                format!("{wanted} is less than the template's {least}"),
                "a disk cannot shrink, so ask for at least that".into(),
            )
        } else if let Some(vmid) = spec.vmid.filter(|vmid| self.strangers.contains_key(vmid) && is_foreign(vmid)) {
            fail("vmid", format!("the vmid {vmid} is taken"), "choose another, or leave `vmid` out".into())
        } else if let Some((vmid, _)) =
            self.strangers.iter().find(|(vmid, name)| name.as_ref() == Some(&spec.name) && is_foreign(vmid))
        {
            let cause = format!("VM {vmid} is already named {}, and this server did not create it", spec.name);
            fail(
                "name",
                cause,
                "choose another name, or declare it under `hosts:` and enrol it with `fleetd join`".into(),
            )
        } else {
            Ok(node)
        }
    }
}
