//! What the server must not forget: small records behind one interface, and file content by hash.
//!
//! sled serves one server. PostgreSQL serves several, which also meet there as a [`Cluster`].

mod backend;
mod blobs;
mod cluster;
mod embedded;
mod files;
mod format;
mod generations;
mod postgres;
mod reserve;
mod shelf;
mod store;
mod table;
mod writer;

pub use self::backend::Row;
pub use self::blobs::{Blobs, Upload};
pub use self::cluster::{Cluster, Held, Members, ServerId};
pub use self::embedded::KEYRING;
pub use self::files::Files;
pub use self::format::FORMAT;
pub use self::postgres::DatabaseUrl;
pub use self::shelf::Shelf;
pub use self::store::{Restoration, Store};
pub use self::table::{Record, Table, Touched};
pub use self::writer::Writes;

/// Why the store could not be opened, read or written.
#[derive(Debug, Clone, thiserror::Error)]
pub enum StoreError {
    #[error("the store failed: {0}")]
    Backend(String),
    #[error("the database does not answer ({0}); nothing can be changed until it is back")]
    Unreachable(String),
    #[error("{0} is in use; is another fleetd server running?")]
    InUse(String),
    #[error("{0} was written by a newer fleetd; run that version")]
    TooNew(String),
    #[error("the record {name} is damaged: {cause}")]
    Damaged { name: String, cause: String },
    /// The store works, but is not the one that was meant.
    #[error("{0}")]
    Unfit(String),
}

pub(crate) type Result<T, E = StoreError> = std::result::Result<T, E>;

impl From<std::io::Error> for StoreError {
    fn from(error: std::io::Error) -> Self {
        Self::Backend(error.to_string())
    }
}

impl From<tokio::task::JoinError> for StoreError {
    fn from(error: tokio::task::JoinError) -> Self {
        Self::Backend(error.to_string())
    }
}

#[cfg(test)]
mod tests;
