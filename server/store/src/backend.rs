//! What sled and PostgreSQL each have to do.

use async_trait::async_trait;
use tokio::sync::mpsc;

use crate::Result;

/// How many commits a store has had. Every server sees them in this order.
pub(crate) type Position = i64;

/// A record as it is stored, for backups.
#[derive(Debug, Clone, PartialEq)]
pub struct Row {
    pub table: String,
    pub key: String,
    pub value: Vec<u8>,
}

pub(crate) struct Change {
    pub table: String,
    pub key: String,
    /// `None` removes the record.
    pub value: Option<Vec<u8>>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Condition {
    Always,
    Absent,
    /// No other server has written the record since then.
    UnchangedSince(Position),
}

/// The greatest keys of a table that sort before `before`.
#[derive(Clone)]
pub(crate) struct Range {
    pub table: String,
    pub before: Option<String>,
    pub limit: usize,
}

impl Range {
    pub fn all(table: &str) -> Self {
        Self { table: table.into(), before: None, limit: i32::MAX as usize }
    }
}

pub(crate) struct Committed {
    /// Whether each write's condition held.
    pub made: Vec<bool>,
    pub position: Position,
    /// Every server's changes up to `position`, or `None` if they are no longer known.
    pub changes: Option<Vec<Change>>,
}

#[async_trait]
pub(crate) trait Backend: Send + Sync {
    /// Keys and values, the greatest key first.
    async fn read(&self, range: Range) -> Result<Vec<(String, Vec<u8>)>>;

    /// Makes the writes survive a power cut, and then tells what has changed in the `followed` tables.
    async fn commit(&self, writes: Vec<(Change, Condition)>, since: Position, followed: &[&str]) -> Result<Committed>;

    /// Every row, as of one moment.
    async fn export(&self, rows: mpsc::Sender<Row>) -> Result<()>;

    /// Ends when another server may have written something.
    async fn changed_elsewhere(&self) {
        std::future::pending().await
    }
}
