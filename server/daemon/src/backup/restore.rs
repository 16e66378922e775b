//! The two ways back: from a backup to a store of either kind, and from a damaged store to what is left of it.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use fleetd_shared::digest::{Content, Digest};
use fleetd_shared::{fs, limits};
use fleetd_store::{Batch, DatabaseUrl, FORMAT, Files, Restoration, Table};
use serde::Serialize;
use tokio::runtime::Handle;
use tokio::task::block_in_place;

use super::encryption::{self, Opener};
use super::format::{self, Header, Item, MissingFile};
use super::revocations::{self, Trust};
use super::sources::{self, FleetMark, Search};
use crate::people::SignIn;
use crate::tokens::ConsoleSession;
use crate::trust::History;

/// Records that share a commit.
const GROUP: usize = 512;

#[derive(Debug, Serialize)]
pub struct Contents {
    #[serde(flatten)]
    pub header: Header,
    pub records: usize,
    pub files: usize,
    pub missing: Vec<MissingFile>,
    #[serde(skip)]
    pub(super) fleet: FleetMark,
}

/// Reads all of a backup, and writes nothing.
pub fn verify(path: &Path, opener: &Opener) -> Result<Contents> {
    encryption::open(path, opener).and_then(inspect).with_context(|| format!("cannot use {}", path.display()))
}

/// The same, for one that is not encrypted.
pub fn inspect(plain: impl Read) -> Result<Contents> {
    let (mut records, mut files, mut missing, mut fleet) = (0, 0, Vec::new(), FleetMark::default());
    let check = |item: Item<'_>| {
        match item {
            Item::Record(row) => {
                fleet.look_at(&row);
                records += 1;
            }
            Item::KnownHosts(_) => {}
            Item::File(digest, content) => {
                ensure!(Content::read(content).is_ok_and(|read| read.digest == digest), "it is damaged or cut short");
                files += 1;
            }
            Item::Missing(named) => missing = named,
        }
        Ok(())
    };
    let header = format::read(plain, check)?;
    Ok(Contents { header, records, files, missing, fleet })
}

/// Where a backup goes.
pub struct Destination<'a> {
    pub data_dir: &'a Path,
    pub url: Option<&'a DatabaseUrl>,
    /// Whether a store that is in the folder is set aside.
    pub replace: bool,
}

#[derive(Debug, Serialize)]
pub struct Restored {
    /// Where the store that was in the folder is now.
    pub replaced: Option<PathBuf>,
    pub trust: Trust,
}

/// `contents` are from [`verify`]. The first opener is the backup's own, and newer backups are tried with each.
/// `named` are data folders and newer backups that know of revocations. It needs a runtime with several threads.
pub async fn restore(
    path: &Path,
    openers: &[Opener],
    contents: &Contents,
    named: &[PathBuf],
    destination: Destination<'_>,
) -> Result<Restored> {
    let Destination { data_dir, url, replace } = destination;
    let search = Search { path, openers, contents };
    let sources = block_in_place(|| search.find(data_dir, replace, named))?;
    let replaced = if replace { fleetd_store::set_aside(data_dir)? } else { None };

    let restoration = Restoration::begin(data_dir, url).await?;
    block_in_place(|| fill(&restoration, encryption::open(path, openers.first().unwrap_or(&Opener::None))?, data_dir))?;
    let trust = revocations::keep(&restoration.store, &sources).await?;
    finish(restoration, data_dir).await?;
    Ok(Restored { replaced, trust })
}

fn fill(restoration: &Restoration, plain: impl Read, data_dir: &Path) -> Result<()> {
    let (runtime, files) = (Handle::current(), &restoration.store.files);
    let (mut rows, mut batch) = (Vec::new(), Batch::default());
    let take = |item: Item<'_>| {
        match item {
            Item::Record(row) => {
                rows.push(row);
                if rows.len() == GROUP {
                    runtime.block_on(restoration.add(std::mem::take(&mut rows)))?;
                }
            }
            Item::KnownHosts(text) => {
                fs::create_private_dir(&data_dir.join("ssh"))?;
                fs::write_atomic(&data_dir.join("ssh/known_hosts"), &text, 0o600)?;
            }
            Item::File(digest, content) => add_file(files, &mut batch, digest, content)?,
            Item::Missing(_) => {}
        }
        Ok(())
    };
    format::read(plain, take)?;
    runtime.block_on(files.put_all(batch.take()))?;
    Ok(runtime.block_on(restoration.add(rows))?)
}

/// A small file waits in the batch, and a large one is stored at once.
fn add_file(files: &Files, batch: &mut Batch, digest: Digest, mut content: impl Read) -> Result<()> {
    let (runtime, mut start) = (Handle::current(), Vec::new());
    if content.by_ref().take(limits::BATCHED_FILE as u64).read_to_end(&mut start)? < limits::BATCHED_FILE {
        return Ok(batch.add(start).map_or(Ok(()), |full| runtime.block_on(files.put_all(full)))?);
    }
    let mut upload = files.local.upload()?;
    std::io::copy(&mut start.as_slice().chain(content), &mut upload).and_then(|_| upload.finish())?;
    Ok(runtime.block_on(files.share(digest))?)
}

#[derive(Debug, Serialize)]
pub struct Salvaged {
    /// What was wrong with the embedded store.
    pub faults: Vec<String>,
    pub trust: Trust,
}

/// Makes a server take a store that is damaged, or has gone back in time, with whatever it still holds.
pub async fn salvage(data_dir: &Path, url: Option<&DatabaseUrl>) -> Result<Salvaged> {
    let mut restoration = Restoration::salvage(data_dir, url).await?;
    let source = History::read(data_dir)?.map(|history| sources::of_log(data_dir, &history, true));
    let trust = revocations::keep(&restoration.store, source.as_slice()).await?;
    // Someone may have signed out since.
    let sessions = Table::<ConsoleSession>::load(&restoration.store).await?;
    for (cookie, _) in sessions.all() {
        sessions.remove(&cookie).await?;
    }
    SignIn::end_all(&restoration.store).await?;
    let faults = std::mem::take(&mut restoration.faults);
    finish(restoration, data_dir).await?;
    Ok(Salvaged { faults, trust })
}

/// Whatever format the records came from, the store gets this one: 0.1.0 would take a disabled token for a good one.
async fn finish(restoration: Restoration, data_dir: &Path) -> Result<()> {
    History::note_restore(data_dir)?;
    Ok(restoration.finish(FORMAT).await?)
}
