//! Finds the fleet directory. The server reads it with the same code, which is why that is in the daemon.

use std::path::{Path, PathBuf};

use anyhow::Result;
pub use fleetd_daemon::directory::{FleetDirectory, is_declaration};
use fleetd_provision::fleet::FLEET_FILE;
use fleetd_shared::presence::{has_file, has_folder};

use crate::exit::bad_input;

/// The given directory, or the nearest one with a fleet file, or this one if it has `states/`.
pub fn search(given: Option<&Path>) -> Result<Option<PathBuf>> {
    let here = given.map_or_else(std::env::current_dir, |given| Ok(given.into()))?;
    // As after `sudo -u`, which stays in the caller's home.
    if given.is_none() && !here.join(".").exists() {
        return Ok(None);
    }
    if has_file(&here.join(FLEET_FILE))? {
        return Ok(Some(here));
    }
    let mut above = here.ancestors().skip(1).filter(|_| given.is_none());
    if let Some(root) = above.find(|directory| directory.join(FLEET_FILE).symlink_metadata().is_ok()) {
        return Ok(Some(root.into()));
    }
    Ok(has_folder(&here.join("states"))?.then_some(here))
}

/// As [`search`], but a directory that was given must be a fleet's.
pub fn find(given: Option<&Path>) -> Result<Option<PathBuf>> {
    match (search(given)?, given) {
        (None, Some(given)) => Err(bad_input(format!(
            "{} has neither fleet.yaml nor states/; check the path, or run `fleetd init`",
            given.display()
        ))),
        (found, _) => Ok(found),
    }
}
