//! The note that this user is trying a dev fleet. It outlasts the fleet, as its commands do in a shell's history.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use fleetd_daemon::config::user_state_dir;
use fleetd_shared::{fs, limits};
use serde::{Deserialize, Serialize};

use crate::client::choice::{Address, try_socket};

#[derive(Serialize, Deserialize)]
pub struct DevFleet {
    /// Its socket, or the URL of a login to someone else's dev fleet.
    pub server: Address,
    /// Its scratch folder, if it was started here.
    pub folder: Option<PathBuf>,
    /// The URLs under which this user has logged in to it.
    pub logins: Vec<Address>,
}

impl DevFleet {
    fn path() -> PathBuf {
        user_state_dir().join("dev-fleet.json")
    }

    pub fn load() -> Result<Option<Self>> {
        let path = Self::path();
        // A user whose home cannot be entered has never written one.
        if !path.exists() {
            return Ok(None);
        }
        let read = serde_json::from_slice(&fs::read_limited(&path, limits::TEXT)?);
        read.with_context(|| format!("{} is damaged; run `fleetd dev --forget`", path.display()))
    }

    pub fn save(&self) -> Result<()> {
        std::fs::create_dir_all(user_state_dir())?;
        Ok(fs::write_atomic(&Self::path(), &serde_json::to_vec_pretty(self)?, 0o600)?)
    }

    pub fn forget() -> Result<()> {
        fs::if_exists(std::fs::remove_file(Self::path()))?;
        Ok(())
    }

    /// The one that was started here, while it runs.
    pub fn running_here() -> Option<Self> {
        Self::load().ok()?.filter(|dev| dev.folder.is_some() && !dev.has_stopped())
    }

    /// A login to a real server is the user's word that commands are meant for it, unless a dev fleet still runs here.
    pub fn note_login(origin: &str, is_dev_server: bool) -> Result<()> {
        let address = Address::Https(origin.into());
        match (Self::running_here(), is_dev_server) {
            (Some(mut dev), true) => {
                dev.logins.push(address);
                dev.save()
            }
            (Some(_), false) => Ok(()),
            (None, true) => Self { server: address, folder: None, logins: Vec::new() }.save(),
            (None, false) => Self::forget(),
        }
    }

    pub fn has_stopped(&self) -> bool {
        matches!(&self.server, Address::Socket(socket) if try_socket(socket).is_err())
    }

    /// Whether `directory`, or else the working directory, is within its folder.
    pub fn holds(&self, directory: Option<&Path>) -> bool {
        let place = match directory {
            Some(directory) => directory.canonicalize().or_else(|_| std::path::absolute(directory)),
            // Unlike `current_dir`, this still names a directory that has been removed.
            None => std::fs::read_link("/proc/self/cwd"),
        };
        self.folder.as_ref().zip(place.ok()).is_some_and(|(folder, place)| place.starts_with(folder))
    }
}
