//! What the server must not forget: small records behind one interface, and file content by hash.

mod blobs;
mod embedded;
mod metered;
mod shelf;
mod table;

use async_trait::async_trait;

pub use self::blobs::{Blobs, Upload};
pub use self::embedded::SledStore;
pub use self::metered::{Metered, Writes};
pub use self::shelf::Shelf;
pub use self::table::{Record, Table};

#[derive(Debug, Clone, thiserror::Error)]
pub enum StoreError {
    #[error("the store failed: {0}")]
    Backend(String),
    #[error("{0} is in use; is another fleetd server running?")]
    InUse(String),
    #[error("the record {0} was written by a newer fleetd; run that version")]
    TooNew(String),
    #[error("the record {name} is damaged: {cause}")]
    Damaged { name: String, cause: String },
}

impl From<std::io::Error> for StoreError {
    fn from(error: std::io::Error) -> Self {
        Self::Backend(error.to_string())
    }
}

#[async_trait]
pub trait Store: Send + Sync {
    /// Every key and value of a table.
    async fn scan(&self, table: &str) -> Result<Vec<(String, Vec<u8>)>, StoreError>;

    /// Sets or removes one value. Once this returns, the change survives a crash or a power cut.
    async fn put(&self, table: &str, key: &str, value: Option<Vec<u8>>) -> Result<(), StoreError>;
}

#[cfg(test)]
mod tests;
