//! Which node a new VM goes to, and whether one that exists can move to another.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use fleetd_shared::diagnostic::{Diagnostic, Problem};
use fleetd_shared::text::did_you_mean;
use fleetd_shared::units::GIB;

use super::{Inventory, Planner, Settings, Template, UnmanagedGuest};
use crate::fleet::DeclaredVm;
use crate::vm::{GuestKind, VmSpec};

/// Each mapping's nodes, by its name.
type Mappings = BTreeMap<String, BTreeSet<String>>;

impl Inventory {
    fn is_online(&self, node: &str) -> bool {
        self.nodes.get(node).is_some_and(Option::is_some)
    }

    /// Those that the spec's `template` could mean.
    fn named<'a>(&'a self, spec: &VmSpec) -> impl Iterator<Item = &'a Template> + use<'a> {
        let (kind, reference) = (spec.kind(), spec.template.clone());
        self.templates.iter().filter(move |template| {
            let id = template.guest_id.map(|guest_id| guest_id.to_string());
            let is_meant = reference.as_ref() == Some(&template.name) || (id.is_some() && id == reference);
            template.kind == kind && is_meant
        })
    }

    /// Where a clone from another node can get its disk. `Some(None)` is where the template has its own.
    pub fn shared_storage_for<'a>(&'a self, spec: &'a VmSpec) -> Option<Option<&'a String>> {
        let is_shared = |name: &&String| self.storages.get(*name).is_some_and(|storage| storage.is_shared);
        match spec.boot_disk.storage.iter().chain(&self.default_storage).find(is_shared) {
            _ if spec.linked => Some(None),
            Some(storage) => Some(Some(storage)),
            None => self.default_storage.is_none().then_some(None),
        }
    }

    /// The template that the VM would be cloned from on `node`: one on that node, or else a shared one.
    pub fn template_for(&self, spec: &VmSpec, node: &str) -> Option<&Template> {
        let can_cross = self.shared_storage_for(spec).is_some();
        let usable = self.named(spec).filter(|template| {
            (template.node == node || (template.shared && can_cross)) && self.is_online(&template.node)
        });
        usable.min_by_key(|template| (template.node != node, template.guest_id))
    }

    /// Each with its field, and with the site's mappings of that kind.
    pub(super) fn mappings_of<'a>(&'a self, spec: &'a VmSpec) -> Vec<(&'static str, &'a String, &'a Mappings)> {
        let pci = self.pci_mappings.iter().flat_map(|known| spec.pci.keys().map(move |name| ("pci", name, known)));
        let usb = self.usb_mappings.iter().flat_map(|known| spec.usb.iter().map(move |name| ("usb", name, known)));
        pci.chain(usb).collect()
    }

    /// What `node` lacks of these storages and of the VM's devices.
    pub(super) fn lacking_on(&self, node: &str, spec: &VmSpec, storages: &BTreeSet<&String>) -> Option<String> {
        let is_missing = |name: &&&String| self.storages.get(**name).is_some_and(|it| !it.nodes.contains(node));
        if let Some(storage) = storages.iter().find(is_missing) {
            return Some(format!("the storage {storage} is not available on {node}"));
        }
        let mut mappings = self.mappings_of(spec).into_iter();
        let (field, name, _) =
            mappings.find(|(_, name, known)| known.get(*name).is_some_and(|on| !on.contains(node)))?;
        Some(format!("the {field} mapping {name} has no device on {node}"))
    }

    /// Those that making the VM writes to.
    fn storages_to_make<'a>(&'a self, spec: &'a VmSpec) -> BTreeSet<&'a String> {
        let default = self.default_storage.as_ref();
        let boot = spec.boot_disk.storage.as_ref().or(default.filter(|_| !spec.linked));
        let further = spec.disks.values().filter_map(|disk| disk.options.storage.as_ref().or(default));
        let seed = self.snippet_storage.as_ref().or(self.iso_storage.as_ref()).filter(|_| !spec.lacks_cloud_init);
        let images = self.iso_storage.as_ref().filter(|_| spec.images().any(|image| image.volume.is_none()));
        further.chain([boot, seed, images].into_iter().flatten()).collect()
    }

    fn has_origin_on(&self, spec: &VmSpec, node: &str) -> bool {
        spec.image.is_some() || spec.template.is_none() || self.template_for(spec, node).is_some()
    }

    fn can_make(&self, declared: &DeclaredVm, node: &str) -> bool {
        let spec = &declared.spec;
        let is_allowed = match &spec.node {
            Some(only) => only == node,
            None => spec.ha.as_ref().is_none_or(|ha| ha.allows(node)),
        };
        is_allowed
            && self.is_online(node)
            && self.has_origin_on(spec, node)
            && self.lacking_on(node, spec, &self.storages_to_make(spec)).is_none()
            && self.lack_of_access(declared, node).is_none()
    }

    /// An offline node that could be the reason why the VM has no place. A silent node's guests lose their names, so a
    /// missing template may be there.
    pub(super) fn offline_node_for(&self, spec: &VmSpec) -> Option<&String> {
        let is_found = spec.image.is_some()
            || spec.template.is_none()
            || self.named(spec).any(|template| self.is_online(&template.node));
        let is_wanted = |node: &String| match (&spec.node, &spec.ha) {
            (Some(only), _) => only == node,
            (None, ha) => ha.as_ref().is_some_and(|ha| ha.nodes.contains(node)),
        };
        self.nodes.keys().find(|node| !self.is_online(node) && (is_wanted(node) || !is_found))
    }

    pub(super) fn why_not(&self, declared: &DeclaredVm) -> Diagnostic {
        let (spec, reference) = (&declared.spec, declared.spec.template.as_deref().unwrap_or_default());
        let fail = |field: &str, cause: String, hint: String| declared.place_of(field).error(cause).hint(hint);
        let of_ha = spec.ha.iter().flat_map(|ha| &ha.nodes);
        if let Some(node) = spec.node.iter().chain(of_ha.clone()).find(|node| !self.nodes.contains_key(*node)) {
            let (field, cause) = (
                if spec.node.as_ref() == Some(node) { "node" } else { "ha" },
                format!("the site {} has no node `{node}`", spec.site),
            );
            return fail(field, cause, did_you_mean(node, self.nodes.keys()));
        }
        let mut asked_for: Vec<&String> = spec.node.iter().collect();
        asked_for.extend(of_ha.filter(|_| spec.node.is_none()));
        let candidates = if asked_for.is_empty() { self.nodes.keys().collect() } else { asked_for };
        let storages = self.storages_to_make(spec);
        let with_origin = || candidates.iter().filter(|node| self.has_origin_on(spec, node));
        let mut with_storages = with_origin().filter(|node| self.lacking_on(node, spec, &storages).is_none());
        if let Some(mistake) = with_storages.find_map(|node| self.lack_of_access(declared, node)) {
            return mistake;
        }
        if let Some(lack) = with_origin().find_map(|node| self.lacking_on(node, spec, &storages)) {
            let hint = "choose a storage and a `node` that go together".into();
            return fail("node", format!("no node can make {}: {lack}", spec.name), hint);
        }
        if let Some((node, template)) = candidates.first().zip(self.named(spec).next()) {
            let cause = match template.shared {
                true => {
                    format!("the template is on {}, so {node} can clone it only onto shared storage", template.node)
                }
                false => {
                    format!("the template is on the local storage of {}, so {node} cannot clone it", template.node)
                }
            };
            return fail("node", cause, format!("make a template of the same name on {node}, or use shared storage"));
        }
        let of_its_kind = self.templates.iter().filter(|template| template.kind == spec.kind());
        let names: BTreeSet<&String> = of_its_kind.map(|template| &template.name).collect();
        let could_be_one =
            |guest: &UnmanagedGuest| guest.is_called(reference) && !guest.is_template && guest.kind == GuestKind::Vm;
        let hint = match spec.kind() == GuestKind::Vm && self.unmanaged.iter().any(could_be_one) {
            true => "a VM has that name; convert it to a template".into(),
            false => {
                format!("declare its image under `templates:`, or name another: {}", did_you_mean(reference, names))
            }
        };
        let what = if spec.kind() == GuestKind::Container { "container template" } else { "template" };
        fail("template", format!("the site {} has no {what} `{reference}` that fleetd can see", spec.site), hint)
    }

    /// Fails if the VM cannot go to `node`, once its disks are on `storages`.
    pub(super) fn check_move(
        &self,
        spec: &VmSpec,
        settings: &Settings,
        storages: &BTreeSet<&String>,
        node: &str,
    ) -> Result<(), Problem> {
        let refuse = |cause: &str, next_step: &str| {
            Err(Problem::new(format!("{} cannot move to {node}: {cause}", spec.name)).next(next_step))
        };
        if !self.nodes.contains_key(node) {
            return refuse("the site has no such node", &did_you_mean(node, self.nodes.keys()));
        }
        if !self.is_online(node) {
            return refuse("that node is offline", "try again once it is back");
        }
        if let Some(lack) = self.lacking_on(node, spec, storages) {
            return refuse(&lack, "choose another node, or first declare a `storage` that both have");
        }
        match settings.obstacles_to_moving.first() {
            Some(Problem { cause, next_step }) => refuse(cause, next_step.as_deref().unwrap_or_default()),
            None => Ok(()),
        }
    }

    /// For `fleetd vm migrate`, which leaves the disks on the storages that they have.
    pub fn check_migration(&self, spec: &VmSpec, settings: &Settings, node: &str) -> Result<(), Problem> {
        let storages = settings.disk_options.values().filter_map(|disk| disk.storage.as_ref()).collect();
        self.check_move(spec, settings, &storages, node)?;
        match settings.ha.as_ref().and_then(|status| status.ha()).filter(|ha| !ha.allows(node)) {
            Some(ha) => Err(Problem::new(format!("HA would move {} away from {node} again: it is {ha}", spec.name))
                .next("add that node to its HA nodes first")),
            None => Ok(()),
        }
    }
}

impl Planner<'_> {
    /// Tells the planner where a member of a range is, so that new ones go elsewhere.
    pub fn note_member(&mut self, range: &str, node: &str) {
        *self.members.entry((range.into(), node.into())).or_default() += 1;
    }

    /// The node that an earlier plan chose, if that can still make it. Otherwise, of those with enough free memory, the
    /// one with the fewest members of its range, and then the one with the most free memory.
    pub(super) fn choose_node(
        &mut self,
        inventory: &Inventory,
        declared: &DeclaredVm,
        earlier: Option<&String>,
    ) -> Option<String> {
        let memory = declared.spec.memory.map_or(GIB, |memory| memory.0);
        let merit = |node: &&String| {
            let free = inventory.nodes[*node].map_or(0, |free| free.0);
            let room = i128::from(free) - i128::from(self.promised.get(*node).copied().unwrap_or(0));
            let members = declared.range.clone().and_then(|range| self.members.get(&(range, (*node).clone())));
            (earlier == Some(node), room >= memory.into(), Reverse(members.copied()), room)
        };
        let candidates = inventory.nodes.keys().rev().filter(|node| inventory.can_make(declared, node));
        let node = candidates.max_by_key(merit)?.clone();
        *self.promised.entry(node.clone()).or_default() += memory;
        if let Some(range) = &declared.range {
            self.note_member(range, &node);
        }
        Some(node)
    }
}
