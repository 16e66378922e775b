//! File content in PostgreSQL, in pieces, so that no file is ever whole in memory.

use std::collections::{BTreeSet, HashSet};
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use fleetd_shared::digest::Digest;
use sqlx::{query, query_as, query_scalar};
use tokio::io::AsyncReadExt;
use tokio::task::spawn_blocking;

use super::{Postgres, timed};
use crate::{Blobs, Result, StoreError};

const PIECE: u64 = 1 << 20;

fn texts<'a>(digests: impl IntoIterator<Item = &'a Digest>) -> Vec<String> {
    digests.into_iter().map(Digest::to_string).collect()
}

impl Postgres {
    pub async fn missing_files(&self, mut digests: BTreeSet<Digest>) -> Result<BTreeSet<Digest>> {
        // Rows are locked in one order, or two servers that ask at once could deadlock.
        let touch = query_scalar(
            "UPDATE fleetd_files SET used = now() WHERE (digest, piece) IN
               (SELECT digest, piece FROM fleetd_files WHERE digest = ANY($1) AND is_last ORDER BY digest FOR UPDATE)
             RETURNING digest",
        );
        let found: Vec<String> = timed(touch.bind(texts(&digests)).fetch_all(&self.pool)).await?;
        found.iter().filter_map(|digest| digest.parse::<Digest>().ok()).for_each(|digest| _ = digests.remove(&digest));
        Ok(digests)
    }

    pub async fn put_file(&self, digest: Digest, path: &Path) -> Result<()> {
        let mut file = tokio::fs::File::open(path).await?;
        for piece in 0_i32.. {
            let mut bytes = Vec::new();
            let is_last = ((&mut file).take(PIECE).read_to_end(&mut bytes).await? as u64) < PIECE;
            let insert = query(
                "INSERT INTO fleetd_files (digest, piece, is_last, sealed) VALUES ($1, $2, $3, $4)
                 ON CONFLICT (digest, piece) DO UPDATE SET used = now()",
            );
            let sealed = self.cipher.seal(&format!("files/{digest}/{piece}"), bytes);
            timed(insert.bind(digest.to_string()).bind(piece).bind(is_last).bind(sealed).execute(&self.pool)).await?;
            if is_last {
                break;
            }
        }
        Ok(())
    }

    pub async fn get_file(&self, digest: Digest, into: &Blobs) -> Result<()> {
        let mut upload = into.upload()?;
        for piece in 0_i32.. {
            let select = query_as("SELECT is_last, sealed FROM fleetd_files WHERE digest = $1 AND piece = $2");
            let found = timed(select.bind(digest.to_string()).bind(piece).fetch_optional(&self.pool)).await?;
            let Some((is_last, sealed)) = found else { return Ok(()) };
            let bytes = self.cipher.open(&format!("files/{digest}/{piece}"), sealed)?;
            upload = spawn_blocking(move || upload.write_all(&bytes).map(|()| upload)).await??;
            if is_last {
                break;
            }
        }
        match spawn_blocking(|| upload.finish()).await??.digest == digest {
            true => Ok(()),
            false => Err(StoreError::Damaged { name: format!("files/{digest}"), cause: "its content differs".into() }),
        }
    }

    pub async fn sweep_files(&self, live: &HashSet<Digest>, grace: Duration) -> Result<()> {
        let sweep = query(
            "DELETE FROM fleetd_files WHERE digest IN (
               SELECT digest FROM fleetd_files GROUP BY digest HAVING max(used) <= now() - make_interval(secs => $2)
               EXCEPT SELECT unnest($1::text[]))",
        );
        timed(sweep.bind(texts(live)).bind(grace.as_secs_f64()).execute(&self.pool)).await.map(drop)
    }
}
