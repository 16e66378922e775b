//! `fleetd fmt`.

use anyhow::Result;
use fleetd_provision::fleet::is_vms_file;
use fleetd_shared::diagnostic::Source;
use fleetd_shared::text::counted;
use fleetd_shared::tree::Tree;
use fleetd_shared::yaml;
use serde_json::json;

use crate::directory::FleetDirectory;
use crate::{Context, exit, saved_text};

#[derive(clap::Args)]
pub struct Args {
    /// Write nothing, name the files that would change, and exit with 1 if there are any
    #[arg(long)]
    check: bool,
}

pub fn run(context: &Context, Args { check }: Args) -> Result<()> {
    let directory = FleetDirectory::declarations(&context.fleet_root()?)?;
    let mut paths = directory.paths("");
    paths.retain(|path| !path.starts_with("vms/") || is_vms_file(path));
    let (mut changes, mut mistakes) = (Vec::new(), Vec::new());
    for path in &paths {
        let before = saved_text::read(&directory.on_disk(path))?.unwrap_or_default();
        match Source::decode(*path, &before).and_then(|source| yaml::format(&source)) {
            Ok(after) if after.as_bytes() == before => {}
            Ok(after) => changes.push((*path, before, after)),
            Err(mistake) => mistakes.push(mistake),
        }
    }
    if !mistakes.is_empty() {
        return Err(exit::mistakes(mistakes));
    }
    for (path, before, after) in changes.iter().filter(|_| !check) {
        saved_text::replace(&directory.on_disk(path), Some(before), after.as_bytes())?;
    }

    let changed: Vec<&str> = changes.iter().map(|(path, ..)| *path).collect();
    context.out.print(&json!({"files": paths.len(), "changed": changed, "written": !check}), |_| {
        let line = |path: &&str| match check {
            true => format!("{path} is not formatted; run `fleetd fmt`\n"),
            false => format!("Formatted {path}.\n"),
        };
        match changed.is_empty() {
            true => format!("{} already formatted.", counted(paths.len(), "file")),
            false => changed.iter().map(line).collect(),
        }
    });
    exit::unless(!check || changed.is_empty())
}
