//! Which entries of the fleet's own files differ. Much of what they say, such as where a site is, is in no state.

use std::collections::{BTreeMap, BTreeSet};

use fleetd_provision::fleet::Document;
use serde_json::{Value, json};

use crate::api::{Declaration, FileChange};
use crate::revisions::Revision;

/// By their names alone, since a value may be a credential.
pub(super) fn differences(old: Option<&Revision>, new: &Revision) -> Vec<Declaration> {
    let (old, new) = (old.map(entries).unwrap_or_default(), entries(new));
    let declaration = |name: &String| {
        let change = match (old.get(name), new.get(name)) {
            (before, after) if before == after => return None,
            (Some(_), Some(_)) => FileChange::Changed,
            (Some(_), None) => FileChange::Removed,
            (None, _) => FileChange::Added,
        };
        Some(Declaration { name: name.clone(), change })
    };
    old.keys().chain(new.keys()).collect::<BTreeSet<_>>().into_iter().filter_map(declaration).collect()
}

fn entries(revision: &Revision) -> BTreeMap<String, Value> {
    let mut entries = BTreeMap::new();
    for document in Document::read_all(&*revision.tree).unwrap_or_default() {
        let Value::Object(sections) = document.node.to_json() else { continue };
        for (section, value) in sections {
            match value {
                Value::Object(named) => {
                    entries.extend(named.into_iter().map(|(name, it)| (format!("{section}.{name}"), it)))
                }
                Value::Null => {}
                whole => drop(entries.insert(section, whole)),
            }
        }
    }
    let secrets = &revision.secrets;
    entries.extend(secrets.sealed.iter().map(|(name, sealed)| (format!("secrets.{name}"), json!(sealed))));
    entries.extend(
        (!secrets.recipients.is_empty()).then(|| ("recipients of the secrets".into(), json!(secrets.recipients))),
    );
    entries
}
