//! A store that counts its writes.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use fleetd_shared::sync::lock;

use crate::{Store, StoreError};

pub struct Metered {
    inner: Box<dyn Store>,
    writes: Mutex<Writes>,
}

#[derive(Debug, Clone, Default)]
pub struct Writes {
    pub count: u64,
    pub failures: u64,
    pub time: Duration,
    last_failed: bool,
}

impl Metered {
    pub fn new(inner: impl Store + 'static) -> Self {
        Self { inner: Box::new(inner), writes: Mutex::default() }
    }

    pub fn writes(&self) -> Writes {
        lock(&self.writes).clone()
    }

    /// It costs a write only while the last one has failed.
    pub async fn is_writable(&self) -> bool {
        !self.writes().last_failed || self.put("probe", "probe", None).await.is_ok()
    }
}

#[async_trait]
impl Store for Metered {
    async fn scan(&self, table: &str) -> Result<Vec<(String, Vec<u8>)>, StoreError> {
        self.inner.scan(table).await
    }

    async fn put(&self, table: &str, key: &str, value: Option<Vec<u8>>) -> Result<(), StoreError> {
        let started = Instant::now();
        let outcome = self.inner.put(table, key, value).await;
        let mut writes = lock(&self.writes);
        writes.count += 1;
        writes.failures += u64::from(outcome.is_err());
        writes.time += started.elapsed();
        writes.last_failed = outcome.is_err();
        outcome
    }
}
