//! Backups of a running server, on demand and by the clock.

mod encryption;
mod format;
mod restore;
mod schedule;

use std::fs::File;
use std::io::Seek;

use fleetd_shared::fs;
use fleetd_store::{Record, Row};
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;

pub use self::encryption::{AgeRecipient, Lock, Opener, Protection, protection, save};
use self::format::Writer;
pub use self::restore::{Contents, inspect, restore, verify};
pub use self::schedule::Schedule;
pub(crate) use self::schedule::keep_schedule;
use crate::api::RevisionInfo;
use crate::error::Result;
use crate::links::presence::Presence;
use crate::server::Server;
use crate::tokens::Session;

/// They mean nothing to a server that is restored.
const LEFT_OUT: [&str; 2] = [Presence::TABLE, Session::TABLE];

/// A file with no name, so that a slow reader never holds up the store, and a crash leaves nothing behind.
pub(crate) async fn make(server: &Server) -> Result<File> {
    let _turn = server.backing_up.lock().await;
    let (file, fleet) =
        (tempfile::tempfile_in(&server.config.data_dir)?, server.revisions.newest().and_then(|it| it.fleet));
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
    server.store.export(sender).await?;
    let (mut writer, snapshots) = writing.await??;

    let digests = server.revisions.files_of(snapshots).await?;
    server.store.files.fetch(digests.clone()).await?;
    let (blobs, known_hosts) = (server.store.files.local.clone(), server.ssh_key.known_hosts_path());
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
