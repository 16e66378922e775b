//! Reads a declaration that is in no file yet, for a command that is about to write it.

use std::collections::BTreeMap;

use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::tree::{MemoryTree, Tree};
use fleetd_shared::yaml::Node;
use serde_json::{Value, json};

use super::cloud_init_files::CloudInitFiles;
use super::machine::Resolver;
use super::variables::Variables;
use super::{Fleet, Machine, Mistakes, Network, Section};
use crate::vm::{GuestKind, VmSpec};

impl Fleet {
    /// What this entry of `networks` would be.
    pub fn try_network(&self, name: &str, fields: &Value) -> Result<Network, Diagnostic> {
        Network::read(name, &Node::from_json(fields), &self.sites)
    }

    /// What this entry of `vms` or `containers` would be, unless the fleet would refuse it. It can name no profile, template or file,
    /// and its text is taken literally.
    pub fn try_guest(&self, kind: GuestKind, name: &str, fields: &Value) -> Option<Machine> {
        let documents = [Node::from_json(&json!({kind.section(): {name: fields}}))];
        let (tree, mut mistakes) = (MemoryTree::new(&[]), Mistakes::default());
        let section = Section::gather(kind.section(), &documents, &mut mistakes);
        let nothing = Section { name: "", entries: BTreeMap::new() };
        let resolver = Resolver {
            tree: &tree,
            cloud_init_files: &CloudInitFiles::new(tree.edition(), Variables::new(tree.edition())),
            settings: &self.settings,
            sites: &self.sites,
            networks: &self.networks,
            templates: &BTreeMap::new(),
            flavors: &nothing,
            profiles: &nothing,
        };
        let (_, machine) = resolver.resolve(&[(&section, Some(kind))], &mut mistakes).pop_first()?;
        mistakes.stop().ok()?;

        let spec = &machine.vm.as_ref()?.spec;
        let mut others = self.machines.values().filter_map(|other| other.vm.as_ref());
        let clashes = others.any(|other| spec.address_clashes(&other.spec) || shares_a_mac(spec, &other.spec));
        (!clashes).then_some(machine)
    }
}

fn shares_a_mac(one: &VmSpec, other: &VmSpec) -> bool {
    one.site == other.site && one.macs().any(|mac| other.macs().any(|theirs| theirs == mac))
}
