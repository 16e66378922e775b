//! The agent's own key, and what it knows of its servers. The server can change both over the link.

use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result};
use fleetd_shared::address::HostPort;
use fleetd_shared::fs;
use fleetd_shared::identity::{Fingerprint, Identity};
use fleetd_shared::sync::lock;
use fleetd_shared::wire::Bearings;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

const KEY_FILE: &str = "agent.key";
const LEARNED_FILE: &str = "servers.json";

/// The agent's own key, the server's key that it pins, and where the servers are.
pub struct Credentials {
    /// Without it, nothing is kept on disk.
    data_dir: Option<PathBuf>,
    identity: Mutex<Identity>,
    next_identity: Mutex<Option<Identity>>,
    known: Mutex<Known>,
    pub(super) rekeyed: Notify,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Known {
    configured: Bearings,
    learned: Bearings,
}

impl Known {
    /// Whoever gives the agent another key to pin overrules all that it has learned.
    fn with(earlier: Option<Self>, configured: Bearings) -> Self {
        let is_kept =
            |earlier: &Self| [&earlier.configured, &earlier.learned].iter().any(|it| it.key == configured.key);
        Self { learned: earlier.filter(is_kept).map_or_else(|| configured.clone(), |it| it.learned), configured }
    }

    fn bearings(&self) -> Bearings {
        let (configured, mut bearings) = (&self.configured.servers, self.learned.clone());
        bearings.servers.retain(|server| !configured.contains(server));
        bearings.servers.splice(..0, configured.iter().cloned());
        bearings
    }
}

impl Credentials {
    /// With a new key, and nothing on disk.
    pub fn temporary(configured: Bearings) -> Self {
        Self::new(None, Identity::generate(), Known::with(None, configured))
    }

    pub fn load(data_dir: &Path, configured: Bearings) -> Result<Self> {
        let identity = Identity::load_or_create(&data_dir.join(KEY_FILE))?;
        let earlier =
            std::fs::read(data_dir.join(LEARNED_FILE)).ok().and_then(|json| serde_json::from_slice(&json).ok());
        Ok(Self::new(Some(data_dir.into()), identity, Known::with(earlier, configured)))
    }

    fn new(data_dir: Option<PathBuf>, identity: Identity, known: Known) -> Self {
        let (identity, known) = (identity.into(), known.into());
        Self { data_dir, identity, next_identity: Mutex::default(), known, rekeyed: Notify::new() }
    }

    pub fn identity(&self) -> Identity {
        lock(&self.identity).clone()
    }

    /// The configured servers come first, and are never dropped.
    pub(super) fn bearings(&self) -> Bearings {
        lock(&self.known).bearings()
    }

    fn save(&self, name: &str, bytes: &[u8]) -> std::io::Result<()> {
        self.data_dir.iter().try_for_each(|folder| fs::write_atomic(&folder.join(name), bytes, 0o600))
    }

    /// Returns whether the key to pin is new. It may block.
    ///
    /// `dialled` is kept whatever the server says, so that a rollback or a slip in fleet.yaml strands nobody.
    pub(super) fn learn(&self, mut learned: Bearings, dialled: HostPort) -> Result<bool> {
        learned.servers.extend(Some(dialled).filter(|dialled| !learned.servers.contains(dialled)));
        let old = lock(&self.known).clone();
        let new = Known { learned, ..old.clone() };
        if new.bearings() != old.bearings() {
            self.save(LEARNED_FILE, &serde_json::to_vec(&new)?)?;
        }
        *lock(&self.known) = new.clone();
        Ok(new.learned.key != old.learned.key)
    }

    pub(super) fn prepare_key(&self) -> Fingerprint {
        lock(&self.next_identity).insert(Identity::generate()).fingerprint()
    }

    /// The server has recorded this key, so it is safe to lose the old one. It may block.
    pub(super) fn switch_key(&self, to: Fingerprint) -> Result<()> {
        let next = lock(&self.next_identity).take_if(|next| next.fingerprint() == to);
        let next = next.context("the agent has not made that key")?;
        self.save(KEY_FILE, next.pem().expose().as_bytes())?;
        *lock(&self.identity) = next;
        self.rekeyed.notify_one();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bearings(key: u8, servers: &str) -> Bearings {
        let servers = servers.split_whitespace().map(|server| server.parse().unwrap()).collect();
        Bearings { key: format!("{key:02x}").repeat(32).parse().unwrap(), servers }
    }

    #[test]
    fn what_was_learned_holds_until_another_key_is_configured() {
        let folder = tempfile::tempdir().unwrap();
        let started_with = |key, servers| Credentials::load(folder.path(), bearings(key, servers)).unwrap();
        assert!(started_with(1, "old").learn(bearings(2, "new old"), "old".parse().unwrap()).unwrap());
        assert_eq!(started_with(1, "old").bearings(), bearings(2, "old new"));
        assert_eq!(started_with(2, "other").bearings(), bearings(2, "other new old"));
        assert_eq!(started_with(3, "other").bearings(), bearings(3, "other"));
        started_with(1, "old").learn(bearings(2, "old"), "new".parse().unwrap()).unwrap();
        assert_eq!(started_with(1, "old").bearings(), bearings(2, "old new"), "the address that works is kept");
    }
}
