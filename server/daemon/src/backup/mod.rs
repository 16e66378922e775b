//! Backups of a running server, on demand and by the clock.

mod encryption;
mod format;
mod restore;
mod revocations;
mod schedule;
mod sources;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs::File;
use std::io::ErrorKind::{InvalidData, NotFound};
use std::io::Seek;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use fleetd_shared::digest::Digest;
use fleetd_shared::fs;
use fleetd_shared::sync::lock;
use fleetd_shared::text::counted;
use fleetd_store::{Record, Row, Store, cannot_write};
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;

pub use self::encryption::{AgeRecipient, Lock, Opener, Protection, protection, save};
pub use self::format::MissingFile;
use self::format::Writer;
pub use self::restore::{Contents, Destination, Restored, Salvaged, inspect, restore, salvage, verify};
pub use self::revocations::Trust;
pub use self::schedule::Schedule;
use crate::api::{BackupInfo, RevisionInfo};
use crate::error::Result;
use crate::keyring::Keyring;
use crate::links::Presence;
use crate::people::SignIn;
use crate::revisions::Revisions;
use crate::tokens::ConsoleSession;
use crate::trust::TrustLog;

/// They mean nothing to a server that is restored.
const LEFT_OUT: [&str; 3] = [Presence::TABLE, ConsoleSession::TABLE, SignIn::TABLE];

/// Makes backups of the running server, one at a time.
pub(crate) struct Backups {
    store: Store,
    revisions: Arc<Revisions>,
    keyring: Arc<Keyring>,
    trust: Arc<TrustLog>,
    data_dir: PathBuf,
    known_hosts: PathBuf,
    making: tokio::sync::Mutex<()>,
    last_scheduled: Mutex<Option<BackupInfo>>,
}

impl Backups {
    pub fn new(
        store: Store,
        revisions: Arc<Revisions>,
        keyring: Arc<Keyring>,
        trust: Arc<TrustLog>,
        data_dir: PathBuf,
        known_hosts: PathBuf,
    ) -> Self {
        Self {
            store,
            revisions,
            keyring,
            trust,
            data_dir,
            known_hosts,
            making: Default::default(),
            last_scheduled: Mutex::default(),
        }
    }

    /// `None` on a server that makes none by the clock.
    pub fn last_scheduled(&self) -> Option<BackupInfo> {
        lock(&self.last_scheduled).clone()
    }

    /// A file with no name, so that a slow reader never holds up the store, and a crash leaves nothing behind.
    pub async fn make(&self) -> Result<File> {
        let _turn = self.making.lock().await;
        let (writer, revisions) = self.write_records().await?;
        let (mut writer, lost) = self.write_files(writer, &revisions).await?;
        let missing = self.name_files(&lost, &revisions).await?;
        if let Some(first) = missing.first() {
            log::warn!("the backup lacks {} that the server has lost, such as {first}", counted(missing.len(), "file"));
        }

        let (known_hosts, created) = (fs::if_exists(std::fs::read(&self.known_hosts))?, writer.created);
        let finish = move || {
            known_hosts.map_or(Ok(()), |text| writer.add_known_hosts(&text))?;
            writer.add_missing(&missing)?;
            let mut file = writer.finish()?;
            file.rewind().map(|()| file)
        };
        let file = spawn_blocking(finish).await?.map_err(|error| cannot_write(&self.data_dir, error))?;
        self.trust.note_backup(created);
        Ok(file)
    }

    /// Also returns the revisions among them.
    async fn write_records(&self) -> Result<(Writer, Vec<RevisionInfo>)> {
        let (folder, fleet) = (self.data_dir.clone(), self.revisions.newest().and_then(|newest| newest.fleet));
        let (sender, mut rows) = mpsc::channel::<Row>(64);
        let writing = spawn_blocking(move || {
            let unwritable = |error| cannot_write(&folder, error);
            let writer = tempfile::tempfile_in(&folder).and_then(|file| Writer::new(file, fleet));
            let (mut writer, mut revisions) = (writer.map_err(unwritable)?, Vec::new());
            while let Some(row) = rows.blocking_recv() {
                if row.table == RevisionInfo::TABLE {
                    revisions.push(RevisionInfo::decode(&row.key, &row.value)?);
                }
                if !LEFT_OUT.contains(&row.table.as_str()) {
                    writer.add_record(&row).map_err(unwritable)?;
                }
            }
            revisions.sort_by_key(|revision| revision.number);
            Result::<_>::Ok((writer, revisions))
        });
        self.store.export(sender).await?;
        writing.await?
    }

    /// Also returns those that are missing or damaged, and so are left out.
    async fn write_files(&self, mut writer: Writer, revisions: &[RevisionInfo]) -> Result<(Writer, HashSet<Digest>)> {
        let snapshots = revisions.iter().map(|revision| revision.snapshot).collect();
        let digests = BTreeSet::from_iter(self.revisions.snapshots.files_of(snapshots).await?);
        self.store.files.fetch(digests.clone()).await?;
        let (blobs, folder) = (self.store.files.local.clone(), self.data_dir.clone());
        let write = move || {
            let mut lost = HashSet::new();
            for digest in digests {
                match blobs.file(digest) {
                    Ok(file) => writer.add_file(digest, file).map_err(|error| cannot_write(&folder, error))?,
                    Err(error) if matches!(error.kind(), NotFound | InvalidData) => drop(lost.insert(digest)),
                    Err(error) => return Err(error),
                }
            }
            Ok((writer, lost))
        };
        Ok(spawn_blocking(write).await??)
    }

    async fn name_files(&self, lost: &HashSet<Digest>, revisions: &[RevisionInfo]) -> Result<Vec<MissingFile>> {
        if lost.is_empty() {
            return Ok(Vec::new());
        }
        let mut by_path = BTreeMap::<Option<String>, Vec<u64>>::new();
        for revision in revisions {
            let manifest = self.revisions.snapshots.manifest_unless_lost(revision.snapshot).await?;
            let Some(manifest) = manifest.filter(|_| !lost.contains(&revision.snapshot)) else {
                by_path.entry(None).or_default().push(revision.number);
                continue;
            };
            for (path, _) in manifest.files.into_iter().filter(|(_, entry)| lost.contains(&entry.content.digest)) {
                by_path.entry(Some(path)).or_default().push(revision.number);
            }
        }
        Ok(by_path.into_iter().map(|(path, revisions)| MissingFile { path, revisions }).collect())
    }
}
