//! Which files belong to a playbook, and one digest for them all.

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::Result;
use fleetd_provision::fleet::FLEET_FILE;
use fleetd_shared::digest::{Content, Digest};
use fleetd_shared::{fs, limits};

use super::{Boundary, bad_input, is_clutter};
use crate::secrets::SECRETS_FILE;

/// Where Ansible looks, beside a playbook.
const ANSIBLES_OWN: &str =
    "ansible.cfg roles collections library group_vars host_vars vars tasks handlers files templates";

/// Everything in the playbook's folder. If the fleet directory is that folder or inside it, only what Ansible reads.
pub(super) fn digest(fleet_root: &Path, playbook: &Path, boundary: &Boundary) -> Result<Digest> {
    boundary.check(playbook)?;
    let playbook = playbook.canonicalize()?;
    let folder = playbook.parent().unwrap_or(&playbook);
    let is_shared = fleet_root.canonicalize()?.starts_with(folder);
    let belongs = |name: &str| {
        let is_yaml =
            (name.ends_with(".yml") || name.ends_with(".yaml")) && ![FLEET_FILE, SECRETS_FILE].contains(&name);
        is_yaml || ANSIBLES_OWN.split(' ').any(|own| own == name) || playbook.ends_with(name)
    };
    let (mut files, mut seen, mut folders) = (BTreeMap::new(), HashSet::new(), vec![PathBuf::new()]);
    while let Some(relative) = folders.pop() {
        let here = folder.join(&relative);
        if !seen.insert(here.canonicalize()?) {
            continue;
        }
        let entries = std::fs::read_dir(&here).map_err(|error| fs::at(&here, "read", error))?.flatten();
        let mut names: Vec<String> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
        names.retain(|name| !is_left_by_tools(name) && (!is_shared || here != folder || belongs(name)));
        names.sort();
        for (name, path) in names.iter().map(|name| (relative.join(name), here.join(name))) {
            boundary.check(&path)?;
            if path.is_dir() {
                folders.push(name);
            } else if path.is_file() {
                let content =
                    File::open(&path).and_then(Content::read).map_err(|error| fs::at(&path, "read", error))?;
                files.insert(name, content.digest);
            }
        }
        if files.len() + seen.len() > limits::REVISION_FILES {
            return Err(bad_input(format!(
                "{} has more than the limit of {} files; give the playbook a folder of its own",
                folder.display(),
                limits::REVISION_FILES
            )));
        }
    }
    Ok(Digest::of(serde_json::to_vec(&files)?))
}

fn is_left_by_tools(name: &str) -> bool {
    is_clutter(name)
        || name.starts_with('.')
        || name == "__pycache__"
        || name.ends_with(".retry")
        || name.ends_with(".log")
}
