//! `fleetd init`.

mod interview;

use std::path::{Path, PathBuf};

use anyhow::Result;
use fleetd_provision::fleet::FLEET_FILE;
use fleetd_shared::{fs, yaml};

use crate::exit::bad_input;
use crate::output::progress;
use crate::{Context, terminal};

/// The files of a folder in `examples/`, compiled in.
macro_rules! example {
    ($folder:literal: $($path:literal),+) => {
        &[$(($path, include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/", $folder, "/", $path)))),+]
    };
}
pub(super) use example;

const STARTER: &[(&str, &str)] = example!("starter": "states/top.sls", "pillar/top.sls", "pillar/common.sls");

#[derive(clap::Args)]
pub struct Args {
    /// Where to start it [default: here]
    #[arg(value_name = "DIR")]
    path: Option<PathBuf>,
    /// The fleet's name [default: the directory's]
    #[arg(long)]
    name: Option<String>,
    /// Ask nothing, and write an example to fill in
    #[arg(short, long)]
    yes: bool,
}

pub async fn run(context: &Context, args: Args) -> Result<()> {
    let root = args.path.or_else(|| context.directory.clone()).unwrap_or_else(|| ".".into());
    if root.join(FLEET_FILE).exists() {
        return Err(bad_input(format!(
            "{} is already a fleet directory; edit its fleet.yaml, then run `fleetd check`",
            root.display()
        )));
    }
    std::fs::create_dir_all(&root).map_err(|error| fs::at(&root, "create", error))?;
    let name = args
        .name
        .or_else(|| Some(root.canonicalize().ok()?.file_name()?.to_str()?.into()))
        .unwrap_or_else(|| "fleet".into());
    let fleet_file = include_str!("../../../../../examples/starter/fleet.yaml")
        .replace("name: starter", &format!("name: {}", yaml::quote(&name)));
    write_files(&root, &[(FLEET_FILE, &fleet_file)])?;
    // An existing Salt tree stays as it is.
    if !root.join("states").exists() && !root.join("pillar").exists() {
        write_files(&root, STARTER)?;
    }
    if let Some(client) = (terminal::is_interactive() && !args.yes).then(|| context.client().ok()).flatten() {
        let hypervisor =
            terminal::answer("Proxmox's URL, or a libvirt URI like qemu:///system (none to edit an example)", "")?;
        if !hypervisor.is_empty() {
            interview::hold(context, &client, &root, &name, &hypervisor).await?;
            progress(&format!(
                "Started the fleet {name} in {}. Next, in that directory: `fleetd doctor`, then `fleetd apply`.",
                root.display()
            ));
            return Ok(());
        }
    }
    progress(&format!(
        "Started the fleet {name} in {}. Next, in that directory:\n  \
         1. Declare your Proxmox site and a VM in fleet.yaml.\n  \
         2. fleetd secret set pve-token\n  \
         3. fleetd doctor\n  \
         4. fleetd apply",
        root.display()
    ));
    Ok(())
}

pub(super) fn write_files(root: &Path, files: &[(&str, &str)]) -> Result<()> {
    for (path, text) in files {
        let path = root.join(path);
        path.parent().map_or(Ok(()), std::fs::create_dir_all)?;
        fs::write_atomic(&path, text.as_bytes(), 0o644)?;
    }
    Ok(())
}
