//! `sites:`, the places where VMs run. Each provider reads its own settings.

use std::io::Read;
use std::sync::Arc;

use fleetd_shared::diagnostic::{Diagnostic, Problem};
use fleetd_shared::tree::Tree;
use fleetd_shared::yaml::Node;
use fleetd_shared::{fs, limits};

use super::Document;
use super::schema::key_names;
use crate::providers::{Capabilities, PROVIDERS, Provider, SecretLookup, Setting, Site, SiteContext};
use crate::vm::BackupJob;

/// A mistake does not fail the fleet, so that the other sites go on.
pub(super) fn read(node: &Node) -> Box<dyn Site> {
    read_settings(node).unwrap_or_else(|mistake| Box::new(BrokenSite(mistake)))
}

fn read_settings(node: &Node) -> Result<Box<dyn Site>, Diagnostic> {
    let names: Vec<&str> = PROVIDERS.iter().map(|kind| kind.name).collect();
    node.fields(&names)?;
    let mut given = PROVIDERS.iter().filter_map(|kind| Some((kind, node.get(kind.name)?)));
    let (Some((kind, settings)), None) = (given.next(), given.next()) else {
        let hint = format!("put its settings under one of `{}:`", names.join(":`, `"));
        return Err(node.error("a site needs exactly one provider").hint(hint));
    };
    (kind.read)(settings, &settings.fields(&key_names(kind.settings))?)
}

/// The certificates that these documents' sites and destinations name, as they are written.
pub fn certificate_files(documents: &[Document]) -> Vec<&str> {
    let sites = documents.iter().filter_map(|document| document.node.get("sites")?.entries().ok()).flatten();
    let mut files = Vec::new();
    for (_, site) in sites {
        for kind in PROVIDERS {
            let named = kind.certificate_settings.iter().filter_map(|key| site.get(kind.name)?.get(key));
            files.extend(named.filter_map(|file| file.text().ok()));
        }
    }
    let destinations = documents.iter().filter_map(|document| document.node.get("notify")?.entries().ok()).flatten();
    files.extend(destinations.filter_map(|(_, destination)| destination.get("ca_file")?.text().ok()));
    files
}

/// A file of the tree, or with an absolute path one on the server.
pub(crate) fn read_ca_file(path: &str, tree: &dyn Tree) -> std::io::Result<Vec<u8>> {
    if path.starts_with('/') {
        return fs::read_limited(path.as_ref(), limits::TEXT);
    }
    let mut pem = Vec::new();
    tree.open(path.trim_start_matches("./"))?.take(limits::TEXT as u64).read_to_end(&mut pem)?;
    Ok(pem)
}

/// A site whose declaration has this mistake.
#[derive(Debug)]
struct BrokenSite(Diagnostic);

impl Site for BrokenSite {
    fn connect(&self, _: &SiteContext<'_>) -> Result<Arc<dyn Provider>, Diagnostic> {
        Err(self.0.clone())
    }

    /// Those of most sites, so that its VMs are still checked.
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            boots_images: true,
            downloads_agent: true,
            uses_iso: false,
            takes_snapshots: true,
            migrates: true,
            evacuates_nodes: true,
            has_containers: true,
        }
    }

    /// Any name will do, so that the site's mistake is not blamed on its VMs.
    fn backup_job(&self, _: &Node) -> Result<BackupJob, Diagnostic> {
        Ok(BackupJob::default())
    }

    fn destination(&self, _: &dyn Tree, _: SecretLookup<'_>) -> String {
        "broken".into()
    }

    fn locate(&self, _: Setting, _: Problem) -> Diagnostic {
        self.0.clone()
    }

    fn mistake(&self) -> Option<&Diagnostic> {
        Some(&self.0)
    }
}
