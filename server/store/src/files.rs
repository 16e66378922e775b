//! File content for every server. Each reads from its own folder, which with PostgreSQL is a cache.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;
use std::time::Duration;

use fleetd_shared::digest::Digest;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::task::spawn_blocking;

use crate::postgres::Postgres;
use crate::{Blobs, Result};

const TRANSFERS_AT_ONCE: usize = 4;

/// File content by its digest, whichever server received it.
#[derive(Clone)]
pub struct Files {
    pub local: Blobs,
    pub(crate) database: Option<Arc<Postgres>>,
}

impl Files {
    /// Those that the store lacks. Asking counts as use, so that a sweep spares what is about to be named.
    pub async fn missing(&self, digests: BTreeSet<Digest>) -> Result<BTreeSet<Digest>> {
        let not_here = self.not_here(digests.clone()).await?;
        match &self.database {
            Some(database) => database.missing_files(digests).await,
            None => Ok(not_here),
        }
    }

    async fn not_here(&self, mut digests: BTreeSet<Digest>) -> Result<BTreeSet<Digest>> {
        let local = self.local.clone();
        let sift = move || {
            digests.retain(|digest| local.touch(*digest).is_none());
            digests
        };
        Ok(spawn_blocking(sift).await?)
    }

    /// Makes a file that was just written to this server's folder available to the others.
    pub async fn share(&self, digest: Digest) -> Result<()> {
        match &self.database {
            Some(database) => database.put_file(digest, &self.local.path(digest)).await,
            None => Ok(()),
        }
    }

    /// Brings files into this server's folder. One that the store lacks is passed over, and fails when it is opened.
    pub async fn fetch(&self, digests: BTreeSet<Digest>) -> Result<()> {
        let Some(database) = &self.database else { return Ok(()) };
        let fetch = |digest| database.get_file(digest, &self.local);
        stream::iter(self.not_here(digests).await?).map(fetch).buffer_unordered(TRANSFERS_AT_ONCE).try_collect().await
    }

    /// Removes what is not in `live` and has not been used for `grace`.
    pub async fn sweep(&self, live: HashSet<Digest>, grace: Duration) -> Result<()> {
        if let Some(database) = &self.database {
            database.sweep_files(&live, grace).await?;
        }
        let local = self.local.clone();
        Ok(spawn_blocking(move || local.sweep(&live, grace)).await??)
    }
}
