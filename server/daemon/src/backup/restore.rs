//! From a backup to an empty store of either kind.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use fleetd_shared::digest::Content;
use fleetd_shared::fs;
use fleetd_store::{DatabaseUrl, Restoration};
use serde::Serialize;
use tokio::runtime::Handle;
use tokio::task::block_in_place;

use super::encryption::{self, Opener};
use super::format::{self, Header, Item};

/// Records that share a commit.
const GROUP: usize = 512;

#[derive(Debug, Serialize)]
pub struct Contents {
    #[serde(flatten)]
    pub header: Header,
    pub records: usize,
    pub files: usize,
}

/// Reads all of a backup, and writes nothing.
pub fn verify(path: &Path, opener: &Opener) -> Result<Contents> {
    encryption::open(path, opener).and_then(inspect).with_context(|| format!("cannot use {}", path.display()))
}

/// The same, for one that is not encrypted.
pub fn inspect(plain: impl Read) -> Result<Contents> {
    let (mut records, mut files) = (0, 0);
    let check = |item: Item<'_>| {
        match item {
            Item::Record(_) => records += 1,
            Item::KnownHosts(_) => {}
            Item::File(digest, content) => {
                ensure!(Content::read(content).is_ok_and(|read| read.digest == digest), "it is damaged or cut short");
                files += 1;
            }
        }
        Ok(())
    };
    let header = format::read(plain, check)?;
    Ok(Contents { header, records, files })
}

/// It needs a runtime with several threads.
pub async fn restore(path: &Path, opener: &Opener, data_dir: &Path, url: Option<&DatabaseUrl>) -> Result<()> {
    let (restoration, runtime) = (Restoration::begin(data_dir, url).await?, Handle::current());
    let mut rows = Vec::new();
    let take = |item: Item<'_>| {
        match item {
            Item::Record(row) => {
                rows.push(row);
                if rows.len() == GROUP {
                    runtime.block_on(restoration.add(std::mem::take(&mut rows)))?;
                }
            }
            Item::KnownHosts(text) => {
                fs::create_private_dir(&data_dir.join("ssh"))?;
                fs::write_atomic(&data_dir.join("ssh/known_hosts"), &text, 0o600)?;
            }
            Item::File(digest, content) => {
                let mut upload = restoration.files().local.upload()?;
                std::io::copy(content, &mut upload).and_then(|_| upload.finish())?;
                runtime.block_on(restoration.files().share(digest))?;
            }
        }
        Ok(())
    };
    let header = block_in_place(|| format::read(encryption::open(path, opener)?, take))?;
    restoration.add(rows).await?;
    Ok(restoration.finish(header.store_format).await?)
}
