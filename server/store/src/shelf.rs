//! Records that are too many or too large to hold in memory. They are written once, and read a group at a time.

use std::fmt::Display;
use std::marker::PhantomData;

use futures_util::future::try_join_all;

use crate::backend::{Change, Condition, Range};
use crate::table::key_of;
use crate::writer::Task;
use crate::{Record, Result, Store};

/// Removals that share an fsync.
const REMOVALS_AT_ONCE: usize = 256;

/// Records in named groups, which are read from the store each time.
pub struct Shelf<R> {
    store: Store,
    record: PhantomData<R>,
}

impl<R: Record> Shelf<R> {
    pub fn new(store: &Store) -> Self {
        Self { store: store.clone(), record: PhantomData }
    }

    fn range(group: &impl Display) -> Range {
        Range::all(&format!("{}/{group}", R::TABLE))
    }

    /// The first record under a key stays. Returns whether that is this one.
    pub async fn add(&self, group: &impl Display, key: &R::Key, record: &R) -> Result<bool> {
        let change = Change { table: Self::range(group).table, key: key.to_string(), value: Some(record.encode()?) };
        self.store.writer.submit(Task::Write(change, Condition::Absent, None)).await
    }

    pub async fn get(&self, group: &impl Display, key: &R::Key) -> Result<Option<R>> {
        // No key has a space, so nothing sorts between the two.
        let mut found = self.read(Range { before: Some(format!("{key} ")), limit: 1, ..Self::range(group) }).await?;
        Ok(found.pop().filter(|(found, _)| found == key).map(|(_, record)| record))
    }

    pub async fn list(&self, group: &impl Display) -> Result<Vec<(R::Key, R)>> {
        self.read(Self::range(group)).await
    }

    /// By the text of their keys, the greatest first.
    pub async fn page(&self, group: &impl Display, before: Option<&R::Key>, limit: usize) -> Result<Vec<(R::Key, R)>> {
        self.read(Range { before: before.map(ToString::to_string), limit, ..Self::range(group) }).await
    }

    async fn read(&self, range: Range) -> Result<Vec<(R::Key, R)>> {
        let rows = self.store.backend.read(range).await?;
        rows.into_iter().map(|(key, value)| Ok((key_of::<R>(&key)?, R::decode(&key, &value)?))).collect()
    }

    /// It is no error if there is no such record.
    pub async fn remove(&self, group: &impl Display, key: &R::Key) -> Result<()> {
        self.store.put(&Self::range(group).table, &key.to_string(), None).await
    }

    /// Removes the group, or only its records before a key.
    pub async fn clear(&self, group: &impl Display, before: Option<&R::Key>) -> Result<()> {
        let range = Range { before: before.map(ToString::to_string), limit: REMOVALS_AT_ONCE, ..Self::range(group) };
        loop {
            let rows = self.store.backend.read(range.clone()).await?;
            try_join_all(rows.iter().map(|(key, _)| self.store.put(&range.table, key, None))).await?;
            if rows.len() < range.limit {
                return Ok(());
            }
        }
    }
}
