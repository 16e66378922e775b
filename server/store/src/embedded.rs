//! The embedded store.
//!
//! sled's flush is not an fsync, it never syncs large pages, and it can deadlock under concurrent use. So one thread
//! uses it at a time, each commit is followed by an fsync, and large values go to synced files of our own.

use std::collections::{HashMap, HashSet};
use std::io::Read;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};

use async_trait::async_trait;
use flate2::Compression;
use flate2::bufread::{DeflateDecoder, DeflateEncoder};
use fleetd_shared::digest::{hex, random};
use fleetd_shared::fs;
use fleetd_shared::sync::lock;
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;

use crate::backend::{Backend, Change, Committed, Condition, Position, Range, Row};
use crate::generations::Generations;
use crate::reserve::Reserve;
use crate::{Result, StoreError};

/// The table of private keys. Here its rows are files in the data folder, in their usual formats, so that a copy of
/// the store holds none, and so that a key that is dropped is gone.
pub const KEYRING: &str = "keyring";
const KEY_FILES: [&str; 4] = [SSH_KEY, "server.key", "secrets.key", "https.key"];
const SSH_KEY: &str = "ssh.key";

pub(crate) const FOLDER: &str = "store";
/// Sixteen of these make a page, which must stay under the 128 KiB at which sled moves it to an unsynced file.
const INLINE_BYTES: usize = 6 << 10;
/// The first byte of a stored value says what the rest is.
const INLINE: u8 = 0;
const FILE_NAME: u8 = 1;
const DEFLATED: u8 = 2;
/// A run's results shrink to a tenth, and sled takes several times a value's size in memory and on disk.
const WORTH_DEFLATING: RangeInclusive<usize> = 2 << 10..=128 << 10;

pub(crate) struct Embedded(Arc<Mutex<Sled>>);

impl Embedded {
    pub fn open(data_dir: &Path) -> Result<Self> {
        Sled::open(data_dir).map(|sled| Self(Arc::new(sled.into())))
    }

    async fn with<T: Send + 'static>(&self, work: impl FnOnce(&mut Sled) -> Result<T> + Send + 'static) -> Result<T> {
        let sled = self.0.clone();
        spawn_blocking(move || work(&mut lock(&sled))).await?
    }

    /// Others get their turn between the pieces.
    async fn compact(sled: Weak<Mutex<Sled>>) {
        while let Some(store) = sled.upgrade().map(Self)
            && let Ok(true) = store.with(|sled| Ok(sled.compact(0, Generations::move_some))).await
        {}
    }
}

#[async_trait]
impl Backend for Embedded {
    async fn read(&self, range: Range) -> Result<Vec<(String, Vec<u8>)>> {
        self.with(move |sled| if range.table == KEYRING { sled.key_files() } else { sled.read(&range) }).await
    }

    async fn commit(&self, writes: Vec<(Change, Condition)>, since: Position, _: &[&str]) -> Result<Committed> {
        if writes.is_empty() {
            return Ok(Committed { made: Vec::new(), position: since, changes: Some(Vec::new()) });
        }
        let ((made, changes), is_moving) =
            self.with(|sled| Ok((sled.commit(writes)?, sled.begin_compacting()))).await?;
        if is_moving {
            tokio::spawn(Self::compact(Arc::downgrade(&self.0)));
        }
        Ok(Committed { made, position: since + 1, changes: Some(changes) })
    }

    async fn export(&self, rows: mpsc::Sender<Row>) -> Result<()> {
        let export = move |sled: &mut Sled| {
            let keys = sled.key_files()?.into_iter().map(|(key, value)| Ok(Row { table: KEYRING.into(), key, value }));
            for row in keys.chain(sled.files.db().iter().map(|entry| sled.row(entry))) {
                if rows.blocking_send(row?).is_err() {
                    break;
                }
            }
            Ok(())
        };
        self.with(export).await
    }
}

impl From<sled::Error> for StoreError {
    fn from(error: sled::Error) -> Self {
        Self::Backend(error.to_string())
    }
}

fn read_all(mut reader: impl Read) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader.read_to_end(&mut bytes).map(|_| bytes)
}

struct Sled {
    files: Generations,
    reserve: Reserve,
    large: PathBuf,
    data_dir: PathBuf,
}

impl Sled {
    fn open(data_dir: &Path) -> Result<Self> {
        let directory = &data_dir.join(FOLDER);
        let large = directory.join("large");
        fs::create_private_dir(&large)?;
        let reserve = Reserve::release(&directory.join("reserve"))?;
        let files = Generations::open(directory)?;
        // The store is of use even if it can only be read.
        let _ = reserve.check(0);
        let sled = Self { files, reserve, large, data_dir: data_dir.into() };
        sled.remove_orphans()?;
        Ok(sled)
    }

    /// A crash can leave a large value's file with no record that names it.
    fn remove_orphans(&self) -> Result<()> {
        let named = self.files.db().iter().values().filter_map(|value| value.map(|it| self.file_of(&it)).transpose());
        let named: HashSet<PathBuf> = named.collect::<sled::Result<_>>()?;
        for entry in std::fs::read_dir(&self.large)? {
            let path = entry?.path();
            if !named.contains(&path) {
                std::fs::remove_file(path)?;
            }
        }
        Ok(())
    }

    fn read(&self, Range { table, before, limit }: &Range) -> Result<Vec<(String, Vec<u8>)>> {
        // `0` follows `/`.
        let end = before.as_ref().map_or_else(|| format!("{table}0"), |key| format!("{table}/{key}"));
        let entries = self.files.db().range(format!("{table}/")..end).rev().take(*limit);
        entries.map(|entry| self.row(entry).map(|row| (row.key, row.value))).collect()
    }

    fn row(&self, entry: sled::Result<(sled::IVec, sled::IVec)>) -> Result<Row> {
        let (name, stored) = entry?;
        let value = match self.file_of(&stored) {
            Some(path) => std::fs::read(&path).map_err(|error| fs::at(&path, "read", error))?,
            None if stored.first() == Some(&DEFLATED) => read_all(DeflateDecoder::new(&stored[1..]))?,
            None => stored.get(1..).unwrap_or_default().to_vec(),
        };
        let name = String::from_utf8_lossy(&name);
        let (table, key) = name.rsplit_once('/').unwrap_or_default();
        Ok(Row { table: table.into(), key: key.into(), value })
    }

    /// Nobody else writes here, so only [`Condition::Absent`] can fail.
    fn commit(&mut self, writes: Vec<(Change, Condition)>) -> Result<(Vec<bool>, Vec<Change>)> {
        let bytes = writes.iter().filter_map(|(change, _)| change.value.as_ref()).map(Vec::len).sum();
        self.reserve.check(bytes).map_err(|error| {
            StoreError::Backend(format!("cannot write in {}: {error}; make room there", self.data_dir.display()))
        })?;
        let (mut batch, mut sizes, mut replaced) = (sled::Batch::default(), HashMap::new(), Vec::new());
        let (mut made, mut changes, mut growth) = (Vec::new(), Vec::new(), 0);
        for (change, condition) in writes {
            let name = format!("{}/{}", change.table, change.key);
            let old = self.files.db().get(&name)?;
            made.push(condition != Condition::Absent || (old.is_none() && !sizes.contains_key(&name)));
            if made.last() == Some(&false) {
                continue;
            }
            replaced.extend(old.as_ref().and_then(|old| self.file_of(old)));
            if change.table == KEYRING {
                self.write_key_file(&change)?;
            } else {
                let new = change.value.as_deref().map(|value| self.stored_form(value)).transpose()?;
                let size = |stored: Option<&[u8]>| stored.map_or(0, |stored| (name.len() + stored.len()) as i64);
                let after = size(new.as_deref());
                growth += after - sizes.insert(name.clone(), after).unwrap_or(size(old.as_deref()));
                match new {
                    Some(stored) => batch.insert(name.as_str(), stored),
                    None => batch.remove(name.as_str()),
                }
            }
            changes.push(change);
        }
        self.files.commit(batch, growth).map_err(|error| match error {
            StoreError::Backend(cause) => {
                StoreError::Backend(format!("{cause}; see to the disk, then restart the server"))
            }
            other => other,
        })?;
        replaced.into_iter().for_each(|path| drop(std::fs::remove_file(path)));
        Ok((made, changes))
    }

    fn begin_compacting(&mut self) -> bool {
        self.files.is_due_to_move() && self.compact(self.files.size(), |files| files.begin_move().map(|()| true))
    }

    /// Takes a step if the disk has that much room to spare. Returns whether there are more steps.
    fn compact(&mut self, room: u64, step: impl FnOnce(&mut Generations) -> Result<bool>) -> bool {
        let stepped = self.reserve.check(room as usize).map_err(Into::into).and_then(|()| step(&mut self.files));
        stepped.inspect_err(|error| self.files.give_up(error)).unwrap_or(false)
    }

    fn stored_form(&self, value: &[u8]) -> Result<Vec<u8>> {
        if WORTH_DEFLATING.contains(&value.len()) {
            let stored = read_all([DEFLATED].chain(DeflateEncoder::new(value, Compression::fast())))?;
            if stored.len() <= INLINE_BYTES {
                return Ok(stored);
            }
        } else if value.len() <= INLINE_BYTES {
            return Ok([&[INLINE], value].concat());
        }
        let name = hex(&random::<16>());
        fs::write_atomic(&self.large.join(&name), value, 0o600)?;
        Ok([&[FILE_NAME], name.as_bytes()].concat())
    }

    fn file_of(&self, stored: &[u8]) -> Option<PathBuf> {
        stored.strip_prefix(&[FILE_NAME]).map(|name| self.large.join(&*String::from_utf8_lossy(name)))
    }

    fn key_path(&self, name: &str) -> PathBuf {
        self.data_dir.join(if name == SSH_KEY { "ssh/id_ed25519" } else { name })
    }

    fn key_files(&self) -> Result<Vec<(String, Vec<u8>)>> {
        let read = |name: &str| {
            let path = self.key_path(name);
            let found = fs::if_exists(std::fs::read(&path)).map_err(|error| fs::at(&path, "read", error));
            found.map(|found| found.map(|text| (name.to_owned(), text))).transpose()
        };
        Ok(KEY_FILES.into_iter().filter_map(read).collect::<Result<_, _>>()?)
    }

    fn write_key_file(&self, Change { key, value, .. }: &Change) -> Result<()> {
        if !KEY_FILES.contains(&key.as_str()) {
            return Err(StoreError::TooNew(format!("the private key `{key}`")));
        }
        let path = self.key_path(key);
        path.parent().map_or(Ok(()), fs::create_private_dir)?;
        match value {
            Some(text) => Ok(fs::write_atomic(&path, text, 0o600)?),
            None => Ok(fs::if_exists(std::fs::remove_file(path)).map(drop)?),
        }
    }
}
