//! Records that are too many or too large to hold in memory. They are read a group at a time.

use std::fmt::Display;
use std::marker::PhantomData;
use std::sync::Arc;

use tokio::task::JoinSet;

use crate::table::{decode, encode};
use crate::{Record, Store, StoreError};

/// Removals that share an fsync.
const REMOVALS_AT_ONCE: usize = 256;

pub struct Shelf<R> {
    store: Arc<dyn Store>,
    record: PhantomData<R>,
}

impl<R: Record> Shelf<R> {
    pub fn new(store: &Arc<dyn Store>) -> Self {
        Self { store: store.clone(), record: PhantomData }
    }

    fn table(group: &impl Display) -> String {
        format!("{}/{group}", R::TABLE)
    }

    pub async fn put(&self, group: &impl Display, key: &R::Key, record: &R) -> Result<(), StoreError> {
        self.store.put(&Self::table(group), &key.to_string(), Some(encode(record)?)).await
    }

    pub async fn list(&self, group: &impl Display) -> Result<Vec<(R::Key, Arc<R>)>, StoreError> {
        self.store.scan(&Self::table(group)).await?.into_iter().map(|(key, json)| decode::<R>(&key, &json)).collect()
    }

    pub async fn clear(&self, group: &impl Display) -> Result<(), StoreError> {
        let keys: Vec<String> = self.store.scan(&Self::table(group)).await?.into_iter().map(|(key, _)| key).collect();
        for keys in keys.chunks(REMOVALS_AT_ONCE) {
            let removal = |key: &String| {
                let (store, table, key) = (self.store.clone(), Self::table(group), key.clone());
                async move { store.put(&table, &key, None).await }
            };
            keys.iter().map(removal).collect::<JoinSet<_>>().join_all().await.into_iter().collect::<Result<(), _>>()?;
        }
        Ok(())
    }
}
