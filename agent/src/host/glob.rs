//! Lists folders, and finds paths by a shell pattern.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use fleetd_shared::text::{glob_matches, is_glob};

use super::Host;

/// The names in a folder, in order.
pub(crate) fn names(folder: &Path) -> Result<Vec<String>> {
    let entries = fs::read_dir(folder).with_context(|| format!("cannot list {}", folder.display()))?;
    let mut names: Vec<String> = entries.flatten().map(|entry| entry.file_name().to_string_lossy().into()).collect();
    names.sort();
    Ok(names)
}

/// The paths that exist and match a shell pattern.
pub(crate) fn expand(host: &Host, pattern: &str) -> Vec<String> {
    let step = |folders: Vec<String>, part: &str| -> Vec<String> {
        let within = |folder: &String| {
            let mut names =
                if is_glob(part) { names(&host.path(folder)).unwrap_or_default() } else { vec![part.into()] };
            names.retain(|name| {
                name == part || (glob_matches(part, name) && (part.starts_with('.') || !name.starts_with('.')))
            });
            names.into_iter().map(|name| format!("{folder}/{name}")).collect::<Vec<_>>()
        };
        folders.iter().flat_map(within).filter(|path| host.path(path).symlink_metadata().is_ok()).collect()
    };
    pattern.split('/').filter(|part| !part.is_empty()).fold(vec![String::new()], step)
}
