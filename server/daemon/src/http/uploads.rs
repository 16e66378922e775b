//! Takes in the files of a fleet directory: a large one alone, and small ones many at a time.

use std::io::{self, Read, Write};
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, BodyDataStream, Bytes};
use fleetd_shared::digest::Digest;
use fleetd_shared::limits;
use futures_util::StreamExt;
use tokio::task::block_in_place;
use tokio::time::timeout;

use super::server::Server;
use crate::api::{Caller, Manifest, Role, Stored};
use crate::error::{Error, Result};

const STALL_TIME: Duration = Duration::from_secs(60);

/// A request's body, a piece at a time.
pub(super) struct Incoming {
    pieces: BodyDataStream,
    size: usize,
    limit: usize,
}

impl Incoming {
    pub fn new(body: Body, limit: usize) -> Self {
        Self { pieces: body.into_data_stream(), size: 0, limit }
    }

    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        let broken = || Error::Invalid("the upload broke off".into());
        let piece = timeout(STALL_TIME, self.pieces.next()).await.map_err(|_| broken())?;
        let piece = piece.transpose().map_err(|_| broken())?;
        self.size += piece.as_ref().map_or(0, Bytes::len);
        if self.size > self.limit {
            return Err(Error::Invalid(
                format!("the upload is over the limit of {}", limits::bytes(self.limit)).into(),
            ));
        }
        Ok(piece)
    }

    async fn whole(mut self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        while let Some(piece) = self.next().await? {
            bytes.extend_from_slice(&piece);
        }
        Ok(bytes)
    }

    /// A client that is answered while it still sends sees only a broken connection, and never the answer.
    pub async fn discard(mut self) {
        while let Ok(Some(_)) = self.next().await {}
    }
}

pub(super) async fn store_file(server: Arc<Server>, (digest, body): (Digest, Body), caller: Caller) -> Result<()> {
    if caller.role == Role::Planner {
        let file = Incoming::new(body, limits::PROPOSED_FILE).whole().await?;
        return server.reviews.proposals.put_all(vec![file]).await;
    }
    let mut incoming = Incoming::new(body, limits::FILE);
    let mut upload = block_in_place(|| server.store.files.local.upload());
    // After a failure, the rest is read and dropped, so that the client hears of the failure.
    while let Some(piece) = incoming.next().await? {
        upload = upload.and_then(|mut upload| block_in_place(|| upload.write_all(&piece)).map(|()| upload));
    }
    if block_in_place(|| upload?.finish())?.digest != digest {
        return Err(Error::conflict("a file changed while it was being sent", "run the command again"));
    }
    Ok(server.store.files.share(digest).await?)
}

pub(super) async fn store_files(server: Arc<Server>, body: Body, caller: Caller) -> Result<()> {
    let archive = Incoming::new(body, limits::FILE_BATCH).whole().await?;
    let files = unpack(&archive).map_err(|_| Error::invalid("the upload is not a whole tar file", "send it again"))?;
    if caller.role == Role::Planner {
        return server.reviews.proposals.put_all(files).await;
    }
    Ok(server.store.files.put_all(files).await?)
}

pub(super) async fn store_snapshot(server: Arc<Server>, manifest: Manifest, caller: Caller) -> Result<Stored> {
    if caller.role == Role::Planner {
        return server.reviews.propose(manifest).await;
    }
    server.scopes.store(manifest, &caller).await
}

/// Names mean nothing here, since a file is stored under its digest. No entry is expanded, so none outgrows the archive.
fn unpack(archive: &[u8]) -> io::Result<Vec<Vec<u8>>> {
    let mut files = Vec::new();
    for entry in tar::Archive::new(archive).entries()?.raw(true) {
        let mut bytes = Vec::new();
        entry?.read_to_end(&mut bytes)?;
        files.push(bytes);
    }
    Ok(files)
}
