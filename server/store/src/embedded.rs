//! The embedded store.
//!
//! sled's flush is not an fsync, it never syncs large pages, and it can deadlock under concurrent use. So one thread
//! owns it, writes are committed in groups and followed by an fsync, and large values go to synced files of our own.

use std::collections::HashSet;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::thread::JoinHandle;

use async_trait::async_trait;
use fleetd_shared::digest::{hex, random};
use fleetd_shared::fs;
use tokio::sync::{mpsc, oneshot};

use crate::{Store, StoreError};

const CACHE_BYTES: u64 = 8 << 20;
const QUEUE: usize = 1024;
/// Sixteen of these make a page, which must stay under the 128 KiB at which sled moves it to an unsynced file.
const INLINE_BYTES: usize = 6 << 10;
/// The first byte of a stored value says what the rest is.
const INLINE: u8 = 0;
const FILE_NAME: u8 = 1;

type Done<T> = oneshot::Sender<Result<T, StoreError>>;

enum Command {
    Scan(String, Done<Vec<(String, Vec<u8>)>>),
    Put(String, Option<Vec<u8>>, Done<()>),
}

pub struct SledStore {
    commands: Option<mpsc::Sender<Command>>,
    thread: Option<JoinHandle<()>>,
}

impl SledStore {
    pub fn open(directory: &Path) -> Result<Self, StoreError> {
        let owner = Owner::open(directory)?;
        let (commands, queue) = mpsc::channel(QUEUE);
        let thread = std::thread::Builder::new().name("store".into()).spawn(move || owner.serve(queue))?;
        Ok(Self { commands: Some(commands), thread: Some(thread) })
    }

    async fn ask<T>(&self, command: impl FnOnce(Done<T>) -> Command) -> Result<T, StoreError> {
        let stopped = || StoreError::Backend("its thread has stopped".into());
        let (done, answer) = oneshot::channel();
        self.commands.as_ref().ok_or_else(stopped)?.send(command(done)).await.map_err(|_| stopped())?;
        answer.await.map_err(|_| stopped())?
    }
}

impl Drop for SledStore {
    fn drop(&mut self) {
        self.commands = None;
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

#[async_trait]
impl Store for SledStore {
    async fn scan(&self, table: &str) -> Result<Vec<(String, Vec<u8>)>, StoreError> {
        self.ask(|done| Command::Scan(format!("{table}/"), done)).await
    }

    async fn put(&self, table: &str, key: &str, value: Option<Vec<u8>>) -> Result<(), StoreError> {
        self.ask(|done| Command::Put(format!("{table}/{key}"), value, done)).await
    }
}

impl From<sled::Error> for StoreError {
    fn from(error: sled::Error) -> Self {
        Self::Backend(error.to_string())
    }
}

struct Owner {
    db: sled::Db,
    /// sled's own log, opened again only to be synced.
    log: File,
    large: PathBuf,
}

impl Owner {
    fn open(directory: &Path) -> Result<Self, StoreError> {
        let large = directory.join("large");
        fs::create_private_dir(&large)?;
        let db = sled::Config::new().path(directory).cache_capacity(CACHE_BYTES).flush_every_ms(None).open();
        let db = db.map_err(|error| match error.to_string() {
            message if message.contains("could not acquire lock") => StoreError::InUse(directory.display().to_string()),
            message => StoreError::Backend(format!("cannot open {}: {message}", directory.display())),
        })?;
        fs::sync_directory(directory)?;
        let owner = Self { db, log: File::open(directory.join("db"))?, large };
        owner.remove_orphans()?;
        Ok(owner)
    }

    /// A crash can leave a large value's file with no record that names it.
    fn remove_orphans(&self) -> Result<(), StoreError> {
        let values = self.db.iter().values().collect::<Result<Vec<_>, _>>()?;
        let named: HashSet<PathBuf> = values.iter().filter_map(|value| self.file_of(value)).collect();
        for entry in std::fs::read_dir(&self.large)? {
            let path = entry?.path();
            if !named.contains(&path) {
                std::fs::remove_file(path)?;
            }
        }
        Ok(())
    }

    fn serve(self, mut queue: mpsc::Receiver<Command>) {
        let mut commands = Vec::new();
        while queue.blocking_recv_many(&mut commands, QUEUE) > 0 {
            let (mut writes, mut waiting) = (Vec::new(), Vec::new());
            for command in commands.drain(..) {
                match command {
                    Command::Scan(prefix, done) => drop(done.send(self.scan(&prefix))),
                    Command::Put(key, value, done) => {
                        writes.push((key, value));
                        waiting.push(done);
                    }
                }
            }
            let committed = if writes.is_empty() { Ok(()) } else { self.commit(writes) };
            waiting.into_iter().for_each(|done| drop(done.send(committed.clone())));
        }
    }

    fn scan(&self, prefix: &str) -> Result<Vec<(String, Vec<u8>)>, StoreError> {
        let entry = |(key, value): (sled::IVec, sled::IVec)| {
            let value = match self.file_of(&value) {
                Some(path) => std::fs::read(&path).map_err(|error| fs::at(&path, "read", error))?,
                None => value.get(1..).unwrap_or_default().to_vec(),
            };
            Ok((String::from_utf8_lossy(&key[prefix.len()..]).into_owned(), value))
        };
        self.db.scan_prefix(prefix).map(|found| entry(found?)).collect()
    }

    fn commit(&self, writes: Vec<(String, Option<Vec<u8>>)>) -> Result<(), StoreError> {
        let mut batch = sled::Batch::default();
        let mut replaced = Vec::new();
        for (key, value) in writes {
            replaced.extend(self.db.get(&key)?.and_then(|old| self.file_of(&old)));
            match value {
                None => batch.remove(key.as_str()),
                Some(value) if value.len() <= INLINE_BYTES => {
                    batch.insert(key.as_str(), [&[INLINE], &value[..]].concat())
                }
                Some(value) => {
                    let name = hex(&random::<16>());
                    fs::write_atomic(&self.large.join(&name), &value, 0o600)?;
                    batch.insert(key.as_str(), [&[FILE_NAME], name.as_bytes()].concat());
                }
            }
        }
        self.db.apply_batch(batch)?;
        self.db.flush()?;
        self.log.sync_all()?;
        replaced.into_iter().for_each(|path| drop(std::fs::remove_file(path)));
        Ok(())
    }

    fn file_of(&self, stored: &[u8]) -> Option<PathBuf> {
        stored.strip_prefix(&[FILE_NAME]).map(|name| self.large.join(&*String::from_utf8_lossy(name)))
    }
}
