//! `local:` in the fleet file. It has no settings, and takes any VM, so that a real fleet can be tried on it.

use std::sync::Arc;

use fleetd_shared::diagnostic::{Diagnostic, Location, Problem};
use fleetd_shared::tree::Tree;

use crate::providers::{Capabilities, Provider, ProviderKind, SecretLookup, Setting, Site, SiteContext};

pub(in crate::providers) const KIND: ProviderKind = ProviderKind {
    name: "local",
    description: "Machines that are processes, for `fleetd dev`",
    settings: &[],
    certificate_settings: &[],
    credential_settings: &[],
    read: |node, _| Ok(Box::new(LocalSite { at: node.at.clone() })),
    draft: |_| None,
    read_terraform: |_, _| None,
};

#[derive(Debug)]
struct LocalSite {
    at: Location,
}

impl Site for LocalSite {
    fn connect(&self, context: &SiteContext<'_>) -> Result<Arc<dyn Provider>, Diagnostic> {
        let not_dev = || self.at.error("only `fleetd dev` runs local machines").hint("use `proxmox:` for this site");
        context.dev_machines.clone().ok_or_else(not_dev)
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            boots_images: false,
            downloads_agent: false,
            uses_iso: false,
            takes_snapshots: false,
            migrates: false,
            evacuates_nodes: false,
            has_containers: false,
        }
    }

    fn destination(&self, _: &dyn Tree, _: SecretLookup<'_>) -> String {
        KIND.name.into()
    }

    fn locate(&self, _: Setting, problem: Problem) -> Diagnostic {
        self.at.explain(problem)
    }
}
