//! `fleet.yaml` and `vms/*.yaml`: read, checked and resolved. Every mistake is reported with its place.

mod clear_credentials;
mod cloud_init_files;
mod container;
mod devices;
mod disks;
mod documents;
mod ha;
mod hook;
mod id_map;
mod image;
mod layers;
mod machine;
pub(crate) mod network;
mod node;
pub mod notify;
mod patch;
mod playbook;
mod position;
mod ranges;
mod rollout;
mod schedule;
pub(crate) mod schema;
mod settings;
mod site;
mod spec;
mod trial;
mod users;
mod values;
mod variables;

use std::collections::BTreeMap;

use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::limits;
use fleetd_shared::names::NodeId;
use fleetd_shared::text::did_you_mean;
use fleetd_shared::tree::Tree;
use fleetd_shared::yaml::Node;

pub use self::clear_credentials::ClearCredential;
use self::cloud_init_files::CloudInitFiles;
pub use self::documents::{
    Document, Outside, VAR_FLAGS_PATH, VmEntry, include_path, is_vms_file, overridden_variables, var_file_path,
};
pub use self::hook::{DeclaredHook, Hook};
pub use self::image::{files as image_files, tree_path as image_path};
pub use self::machine::{DeclaredVm, Machine, tag_name};
pub use self::network::Network;
pub use self::node::DeclaredNode;
pub use self::patch::{PatchPolicy, PatchSettings, RebootWhen, Window, package_glob, updates_named};
pub use self::playbook::{Playbook, paths as playbook_paths, tree_path as playbook_path};
pub use self::rollout::{OnFailure, RolloutPolicy};
pub use self::schedule::{Schedule, Timing};
pub use self::schema::json_schema;
pub use self::settings::{AddressRule, Discovery, DriftCheck, PillarSettings, Roots, Settings, dns_name};
pub use self::site::certificate_files;
pub(crate) use self::site::read_ca_file;
pub use self::spec::VmFields;
pub(crate) use self::values::{plain_name, pool_name, whole_number};
use crate::providers::Site;
use crate::vm::{GuestKind, VmSpec};

pub const FLEET_FILE: &str = "fleet.yaml";

const SETTINGS: &[&str] = &["fleet", "drift", "discovery", "pillar", "jinja", "mine", "nodegroups"];
const SECTIONS: &[&str] =
    &["sites", "networks", "templates", "flavors", "profiles", "vms", "containers", "hosts", "schedules", "notify"];

#[derive(Debug, Default)]
pub struct Fleet {
    pub settings: Settings,
    pub sites: BTreeMap<String, Box<dyn Site>>,
    pub networks: BTreeMap<String, Network>,
    pub machines: BTreeMap<NodeId, Machine>,
    pub schedules: BTreeMap<String, Schedule>,
    pub notify: BTreeMap<String, notify::Destination>,
}

impl Fleet {
    /// A tree with no fleet file is a fleet with no declared machines.
    pub fn load(tree: &dyn Tree) -> Result<Self, Vec<Diagnostic>> {
        let mut mistakes = Mistakes::default();
        let (documents, variables) = Document::read_with_variables(tree)?;
        // Another mistake's excerpt could show it.
        tree.edition().refuse(|| ClearCredential::refusal(&documents)).map_err(|mistake| vec![mistake])?;
        let documents: Vec<Node> = documents.into_iter().map(|document| document.node).collect();

        let main = documents.first().filter(|_| tree.contains(FLEET_FILE));
        let settings = mistakes.note(main.map(Settings::read).transpose()).flatten().unwrap_or_default();
        let mut section = |name| Section::gather(name, &documents, &mut mistakes);
        let [sites, networks, templates, flavors, profiles, vms, containers, hosts, schedules, notify] =
            std::array::from_fn(|index| section(SECTIONS[index]));
        let sites = sites.read_all(&mut mistakes, |_, node| Ok(site::read(node)));
        let networks = networks.read_all(&mut mistakes, |name, node| Network::read(name, node, &sites));
        let templates = templates.read_all(&mut mistakes, |name, node| {
            settings::dns_name(name).map_err(|problem| node.at.explain(problem))?;
            let site =
                node.get("site").map(|site| find(&sites, "sites", site).and_then(|_| site.string())).transpose()?;
            Ok((site, image::read(node, image::TEMPLATE_FIELDS, tree)?))
        });
        flavors.read_all(&mut mistakes, |_, node| node.fields(layers::FLAVOR_FIELDS).map(drop));
        profiles.read_all(&mut mistakes, |_, node| node.fields(&layers::profile_fields()).map(drop));
        let schedules = schedules.read_all(&mut mistakes, Schedule::read);
        if let Some((surplus, _)) = notify.entries.values().nth(limits::NOTIFY_DESTINATIONS) {
            let cause = format!("there are more than the limit of {} destinations", limits::NOTIFY_DESTINATIONS);
            mistakes.0.push(surplus.error(cause).hint("remove some").without_excerpt());
        }
        let notify = notify.read_all(&mut mistakes, notify::Destination::read);
        // Going on would blame every VM for its site's or its profile's mistake.
        mistakes.stop()?;

        let cloud_init_files = CloudInitFiles::new(tree.edition(), variables);
        let resolver = machine::Resolver {
            tree,
            cloud_init_files: &cloud_init_files,
            settings: &settings,
            sites: &sites,
            networks: &networks,
            templates: &templates,
            flavors: &flavors,
            profiles: &profiles,
        };
        let sections = [(&vms, Some(GuestKind::Vm)), (&containers, Some(GuestKind::Container)), (&hosts, None)];
        let machines = resolver.resolve(&sections, &mut mistakes);
        mistakes.stop()?;
        mistakes.0.extend(cloud_init_files.into_variables().unclaimed());
        mistakes.stop()?;
        Ok(Self { settings, sites, networks, machines, schedules, notify })
    }

    pub fn specs_on(&self, site: &str) -> Vec<&VmSpec> {
        let specs = self.machines.values().filter_map(|machine| Some(&machine.vm.as_ref()?.spec));
        specs.filter(|spec| spec.site == site).collect()
    }

    /// The networks that fleetd is to create on a site.
    pub fn own_networks(&self, site: &str) -> Vec<crate::providers::OwnNetwork> {
        self.networks
            .values()
            .filter(|network| network.site.as_deref() == Some(site))
            .filter_map(|network| network.own.clone())
            .collect()
    }
}

#[derive(Default)]
struct Mistakes(Vec<Diagnostic>);

impl Mistakes {
    /// A mistake in a profile is met once for each VM that uses it, and reported once.
    fn note<T>(&mut self, result: Result<T, Diagnostic>) -> Option<T> {
        const ENOUGH: usize = 100;
        result
            .map_err(|mistake| (self.0.len() < ENOUGH && !self.0.contains(&mistake)).then(|| self.0.push(mistake)))
            .ok()
    }

    fn stop(&mut self) -> Result<(), Vec<Diagnostic>> {
        if self.0.is_empty() { Ok(()) } else { Err(std::mem::take(&mut self.0)) }
    }
}

/// The named entries of one section, from all files.
struct Section<'a> {
    name: &'static str,
    entries: BTreeMap<String, &'a (Node, Node)>,
}

impl<'a> Section<'a> {
    fn gather(name: &'static str, documents: &'a [Node], mistakes: &mut Mistakes) -> Self {
        let mut entries = BTreeMap::new();
        for section in documents.iter().filter_map(|document| document.get(name)) {
            for entry @ (key, _) in mistakes.note(section.entries()).unwrap_or_default() {
                let text = key.as_text().unwrap_or_default();
                if let Some((first, _)) = entries.insert(text.to_owned(), entry) {
                    let twice = key.error(format!("`{text}` is declared twice"));
                    mistakes.0.push(twice.hint(format!("remove this one or the one at {}", first.at)));
                }
            }
        }
        Self { name, entries }
    }

    fn read_all<T>(
        &self,
        mistakes: &mut Mistakes,
        read: impl Fn(&str, &Node) -> Result<T, Diagnostic>,
    ) -> BTreeMap<String, T> {
        self.entries
            .iter()
            .filter_map(|(name, (_, value))| Some((name.clone(), mistakes.note(read(name, value))?)))
            .collect()
    }

    fn find(&self, reference: &Node) -> Result<&'a Node, Diagnostic> {
        find(&self.entries, self.name, reference).map(|(_, value)| value)
    }
}

/// The entry of a section that a value names.
fn find<'a, T>(entries: &'a BTreeMap<String, T>, section: &str, reference: &Node) -> Result<&'a T, Diagnostic> {
    let name = reference.text()?;
    entries.get(name).ok_or_else(|| {
        let hint = if entries.is_empty() {
            format!("declare it under `{section}:`")
        } else {
            did_you_mean(name, entries.keys())
        };
        reference.error(format!("there is no `{name}` in `{section}`")).hint(hint)
    })
}

#[cfg(test)]
mod tests;
