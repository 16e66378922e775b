//! Backups of a running server, on demand and by the clock.

mod encryption;
mod format;
mod restore;
mod schedule;

use std::fs::File;
use std::io::Seek;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use fleetd_shared::fs;
use fleetd_shared::sync::lock;
use fleetd_store::{Record, Row, Store};
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;

pub use self::encryption::{AgeRecipient, Lock, Opener, Protection, protection, save};
use self::format::Writer;
pub use self::restore::{Contents, inspect, restore, verify};
pub use self::schedule::Schedule;
use crate::api::{BackupInfo, RevisionInfo};
use crate::error::Result;
use crate::keyring::Keyring;
use crate::links::Presence;
use crate::revisions::Revisions;
use crate::tokens::ConsoleSession;

/// They mean nothing to a server that is restored.
const LEFT_OUT: [&str; 2] = [Presence::TABLE, ConsoleSession::TABLE];

/// Makes backups of the running server, one at a time.
pub(crate) struct Backups {
    store: Store,
    revisions: Arc<Revisions>,
    keyring: Arc<Keyring>,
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
        data_dir: PathBuf,
        known_hosts: PathBuf,
    ) -> Self {
        Self {
            store,
            revisions,
            keyring,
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
        let (file, fleet) = (tempfile::tempfile_in(&self.data_dir)?, self.revisions.newest().and_then(|it| it.fleet));
        let (sender, mut rows) = mpsc::channel::<Row>(64);
        let writing = spawn_blocking(move || {
            let (mut writer, mut snapshots) = (Writer::new(file, fleet)?, Vec::new());
            while let Some(row) = rows.blocking_recv() {
                if row.table == RevisionInfo::TABLE {
                    snapshots.push(RevisionInfo::decode(&row.key, &row.value)?.snapshot);
                }
                if !LEFT_OUT.contains(&row.table.as_str()) {
                    writer.add_record(&row)?;
                }
            }
            Result::<_>::Ok((writer, snapshots))
        });
        self.store.export(sender).await?;
        let (mut writer, snapshots) = writing.await??;

        let digests = self.revisions.snapshots.files_of(snapshots).await?;
        self.store.files.fetch(digests.clone()).await?;
        let (blobs, known_hosts) = (self.store.files.local.clone(), self.known_hosts.clone());
        let finish = move || {
            fs::if_exists(std::fs::read(known_hosts))?.map_or(Ok(()), |text| writer.add_known_hosts(&text))?;
            for (digest, path) in digests.into_iter().map(|digest| (digest, blobs.path(digest))) {
                writer.add_file(digest, File::open(&path).map_err(|error| fs::at(&path, "read", error))?)?;
            }
            let mut file = writer.finish()?;
            file.rewind().map(|()| file)
        };
        Ok(spawn_blocking(finish).await??)
    }
}
