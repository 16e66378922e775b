//! The alternatives system, which Debian and Red Hat both reach through `update-alternatives`.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;

use super::command::Command;

pub(crate) fn current(name: &str) -> Option<String> {
    Some(std::fs::read_link(Path::new("/etc/alternatives").join(name)).ok()?.to_string_lossy().into())
}

/// Each registered path, with its priority.
pub(crate) fn choices(name: &str) -> Result<BTreeMap<String, i64>> {
    let shown = Command::tool("update-alternatives", ["--display", name]).run()?.stdout;
    let choice = |line: &str| {
        let (path, rest) = line.split_once(" - ").filter(|(path, _)| path.starts_with('/'))?;
        Some((path.to_owned(), rest.rsplit_once("priority ")?.1.parse().ok()?))
    };
    Ok(shown.lines().filter_map(choice).collect())
}
