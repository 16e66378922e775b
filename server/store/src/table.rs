//! A table of typed records. Reads come from memory, which holds only what is already on disk.

use std::borrow::Borrow;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::hash::{BuildHasher, Hash, RandomState};
use std::str::FromStr;
use std::sync::{Arc, Mutex};

use fleetd_shared::sync::lock;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex as AsyncMutex, watch};

use crate::{Store, StoreError};

/// Updates of different keys run side by side, and so share an fsync.
const WRITERS: usize = 512;

pub trait Record: Serialize + DeserializeOwned + Clone + PartialEq + Send + Sync + 'static {
    type Key: Ord + Hash + Clone + Display + FromStr + Send + Sync + 'static;
    const TABLE: &'static str;
    /// Raised when an older fleetd would misread the record.
    const VERSION: u32 = 1;
}

#[derive(Serialize, Deserialize)]
struct Envelope<T> {
    version: u32,
    record: T,
}

pub struct Table<R: Record> {
    store: Arc<dyn Store>,
    records: Arc<Mutex<BTreeMap<R::Key, Arc<R>>>>,
    writers: Vec<Arc<AsyncMutex<()>>>,
    hasher: RandomState,
    changes: watch::Sender<u64>,
}

impl<R: Record> Table<R> {
    /// `changes` is counted up after every write.
    pub async fn load(store: &Arc<dyn Store>, changes: &watch::Sender<u64>) -> Result<Self, StoreError> {
        let records =
            store.scan(R::TABLE).await?.iter().map(|(key, json)| decode::<R>(key, json)).collect::<Result<_, _>>()?;
        Ok(Self {
            store: store.clone(),
            records: Arc::new(Mutex::new(records)),
            writers: (0..WRITERS).map(|_| Arc::default()).collect(),
            hasher: RandomState::new(),
            changes: changes.clone(),
        })
    }

    pub fn get<Q: Ord + ?Sized>(&self, key: &Q) -> Option<Arc<R>>
    where
        R::Key: Borrow<Q>,
    {
        lock(&self.records).get(key).cloned()
    }

    /// In key order.
    pub fn all(&self) -> Vec<(R::Key, Arc<R>)> {
        lock(&self.records).iter().map(|(key, record)| (key.clone(), record.clone())).collect()
    }

    /// Changes one record, with no other change to it in between. `None` is a record that does not exist.
    /// Nothing is written if `change` leaves it as it was.
    pub async fn update<T>(&self, key: &R::Key, change: impl FnOnce(&mut Option<R>) -> T) -> Result<T, StoreError> {
        let turn = self.writers[self.hasher.hash_one(key) as usize % WRITERS].clone().lock_owned().await;
        let before = self.get(key);
        let mut record = before.as_deref().cloned();
        let outcome = change(&mut record);
        if record.as_ref() == before.as_deref() {
            return Ok(outcome);
        }
        let json = record.as_ref().map(encode).transpose()?;
        let (store, records, changes, key) =
            (self.store.clone(), self.records.clone(), self.changes.clone(), key.clone());
        // In a task of its own, so that a caller who gives up cannot leave memory behind the disk.
        let write = tokio::spawn(async move {
            store.put(R::TABLE, &key.to_string(), json).await?;
            match record {
                Some(record) => lock(&records).insert(key, Arc::new(record)),
                None => lock(&records).remove(&key),
            };
            changes.send_modify(|count| *count += 1);
            drop(turn);
            Ok(())
        });
        write.await.unwrap_or_else(|error| Err(StoreError::Backend(error.to_string()))).map(|()| outcome)
    }

    pub async fn set(&self, key: &R::Key, record: R) -> Result<(), StoreError> {
        self.update(key, |slot| *slot = Some(record)).await
    }

    pub async fn remove(&self, key: &R::Key) -> Result<(), StoreError> {
        self.update(key, |slot| *slot = None).await
    }
}

pub(crate) fn encode<R: Record>(record: &R) -> Result<Vec<u8>, StoreError> {
    serde_json::to_vec(&Envelope { version: R::VERSION, record })
        .map_err(|error| StoreError::Backend(error.to_string()))
}

pub(crate) fn decode<R: Record>(key: &str, json: &[u8]) -> Result<(R::Key, Arc<R>), StoreError> {
    let name = || format!("{}/{key}", R::TABLE);
    let damaged = |cause: String| StoreError::Damaged { name: name(), cause };
    let head: Envelope<serde::de::IgnoredAny> =
        serde_json::from_slice(json).map_err(|error| damaged(error.to_string()))?;
    if head.version > R::VERSION {
        return Err(StoreError::TooNew(name()));
    }
    let whole: Envelope<R> = serde_json::from_slice(json).map_err(|error| damaged(error.to_string()))?;
    Ok((key.parse().map_err(|_| damaged("its key is not valid".into()))?, Arc::new(whole.record)))
}
