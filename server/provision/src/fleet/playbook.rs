//! `ansible:`. A playbook's files stay with the operator, and the tree has only their digest.

use fleetd_shared::JsonMap;
use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::digest::Digest;
use fleetd_shared::tree::Tree;
use fleetd_shared::yaml::Node;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::Document;
use super::layers::Layers;

pub(super) const FIELDS: &[&str] = &["playbook", "vars", "user"];

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Playbook {
    /// From the fleet directory.
    pub path: String,
    pub vars: JsonMap,
    /// Of its files and its variables.
    pub digest: Digest,
}

/// Where a tree holds the digest of a playbook's files.
pub fn tree_path(written: &str) -> String {
    format!("playbooks/{written}")
}

/// Every playbook that is named, as it is written.
pub fn paths(documents: &[Document]) -> std::collections::BTreeSet<String> {
    let sections = documents
        .iter()
        .flat_map(|document| ["profiles", "vms", "containers", "hosts"].map(|name| document.node.get(name)));
    let machines = sections.flatten().filter_map(|section| section.entries().ok()).flatten();
    machines.filter_map(|(_, machine)| machine.get("ansible")?.get("playbook")?.string().ok()).collect()
}

/// The playbook, and whom Ansible logs in as. A machine adds to its profile's `vars`.
pub(super) fn read(layers: &Layers<'_>, tree: &dyn Tree) -> Result<(Option<Playbook>, Option<String>), Diagnostic> {
    let (mut path, mut user, mut vars) = (None, None, JsonMap::new());
    for given in layers.all("ansible").filter(|_| layers.get("ansible").is_some()) {
        let fields = given.fields(FIELDS)?;
        (path, user) = (fields.get("playbook").or(path), fields.optional("user", Node::string)?.or(user));
        if let Some(secret) = super::machine::first_secret(given) {
            return Err(secret.error("a playbook's variables take no secret").hint("keep it in an Ansible vault"));
        }
        for (name, value) in fields.entries("vars")? {
            vars.insert(name.string()?, value.to_json());
        }
    }
    let playbook = |node: &Node| {
        let path = node.string()?;
        let files = tree.content(&tree_path(&path)).map_err(|_| {
            node.error(format!("there is no playbook {path}")).hint("write its path from the fleet directory")
        })?;
        Ok::<_, Diagnostic>(Playbook { digest: Digest::of(json!([path, files.digest, vars]).to_string()), path, vars })
    };
    Ok((path.map(playbook).transpose()?, user))
}
