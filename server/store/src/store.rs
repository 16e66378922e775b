//! Opens either store, to serve from it or to restore into it.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use fleetd_shared::fs;
use futures_util::future::try_join_all;
use nix::unistd::{Uid, User, geteuid};
use tokio::sync::{mpsc, watch};

use crate::backend::{Backend, Change, Condition, Row};
use crate::embedded::{self, Embedded};
use crate::format::{self, META, UNFINISHED};
use crate::postgres::{self, Postgres};
use crate::writer::{Task, Writer, Writes};
use crate::{Blobs, Cluster, DatabaseUrl, Files, Result, StoreError};

/// An open store. [`Table`](crate::Table) and [`Shelf`](crate::Shelf) give typed access to its records.
#[derive(Clone)]
pub struct Store {
    pub files: Files,
    /// Counts every change to a table in memory.
    pub changes: watch::Sender<u64>,
    pub(crate) backend: Arc<dyn Backend>,
    pub(crate) writer: Writer,
    pub(crate) database: Option<Arc<Postgres>>,
}

impl Store {
    /// Without a URL, the store is in the data folder.
    pub async fn open(data_dir: &Path, url: Option<&DatabaseUrl>) -> Result<Self> {
        let store = Self::connect(data_dir, url).await?;
        format::check_and_raise(&store).await?;
        Ok(store)
    }

    async fn connect(data_dir: &Path, url: Option<&DatabaseUrl>) -> Result<Self> {
        let [has_sled, has_key] = [embedded::FOLDER, postgres::KEY_FILE].map(|name| data_dir.join(name).exists());
        let misuse = match url {
            Some(_) if has_sled => Some("has a store of its own; move it with `fleetd backup` and `fleetd restore`"),
            None if has_key && !has_sled => Some("belongs to a server on PostgreSQL; pass its --store"),
            _ => None,
        };
        if let Some(misuse) = misuse {
            return Err(StoreError::Unfit(format!("{} {misuse}", data_dir.display())));
        }
        fs::create_private_dir(data_dir)?;
        refuse_other_owner(data_dir)?;
        let database = match url {
            Some(url) => Some(Postgres::open(url, data_dir).await?),
            None => None,
        };
        let backend: Arc<dyn Backend> = match &database {
            Some(database) => database.clone(),
            None => Arc::new(Embedded::open(data_dir)?),
        };
        let files = Files { local: Blobs::open(&data_dir.join("files"))?, database: database.clone() };
        let store =
            Self { files, changes: Default::default(), writer: Writer::start(backend.clone()), backend, database };
        store.writer.submit(Task::CatchUp).await.map(|_| store)
    }

    pub(crate) async fn put(&self, table: &str, key: &str, value: Option<Vec<u8>>) -> Result<()> {
        let change = Change { table: table.into(), key: key.into(), value };
        self.writer.submit(Task::Write(change, Condition::Always, None)).await.map(drop)
    }

    /// Whether other servers may use it too.
    pub fn is_shared(&self) -> bool {
        self.database.is_some()
    }

    /// Makes this server known to the others, under a name that is only for people.
    pub async fn join(&self, name: &str) -> Result<Arc<Cluster>> {
        Cluster::join(self.database.clone(), name).await
    }

    /// Brings into memory all that other servers wrote before this call.
    pub async fn catch_up(&self) -> Result<()> {
        if self.is_shared() { self.writer.submit(Task::CatchUp).await.map(drop) } else { Ok(()) }
    }

    /// Whether it can be written. That costs a write only while the last one has failed.
    pub async fn check(&self) -> Result<()> {
        if self.writer.status().last_error.is_some() { self.put(META, "probe", None).await } else { Ok(()) }
    }

    pub fn writes(&self) -> Writes {
        self.writer.status().writes
    }

    /// Every record, as of one moment. Writes may wait meanwhile, so `rows` must be read promptly.
    pub async fn export(&self, rows: mpsc::Sender<Row>) -> Result<()> {
        self.backend.export(rows).await
    }
}

/// Files that root made there would lock the folder's own server out.
fn refuse_other_owner(data_dir: &Path) -> Result<()> {
    let owner = Uid::from_raw(data_dir.metadata()?.uid());
    if !geteuid().is_root() || owner.is_root() {
        return Ok(());
    }
    let name = User::from_uid(owner).ok().flatten().map_or_else(|| owner.to_string(), |user| user.name);
    Err(StoreError::Unfit(format!(
        "{} belongs to the user {name}; run this as that user, not as root",
        data_dir.display()
    )))
}

/// A store that is being filled. No server starts on it until it is finished.
pub struct Restoration {
    store: Store,
    _sole_use: (Arc<Cluster>, crate::Held),
}

impl Restoration {
    /// Only an empty store is taken, or one that an earlier restore left unfinished.
    pub async fn begin(data_dir: &Path, url: Option<&DatabaseUrl>) -> Result<Self> {
        let store = Store::connect(data_dir, url).await?;
        let place = url.map_or_else(|| data_dir.display().to_string(), DatabaseUrl::to_string);
        let cluster = store.join("restore").await?;
        let held = cluster.lock("restore", std::time::Duration::ZERO).await?;
        let held = held.ok_or_else(|| StoreError::InUse(place.clone()))?;

        let (sender, mut rows) = mpsc::channel(64);
        let gather = async {
            let mut names = Vec::new();
            while let Some(Row { table, key, .. }) = rows.recv().await {
                names.extend((table != META).then_some((table, key)));
            }
            Ok(names)
        };
        let ((), names) = tokio::try_join!(store.export(sender), gather)?;
        if !names.is_empty() && format::read(&store).await?.as_deref() != Some(UNFINISHED) {
            return Err(StoreError::Unfit(format!("{place} already holds a fleet; restore into an empty one")));
        }
        format::write(&store, UNFINISHED).await?;
        try_join_all(names.iter().map(|(table, key)| store.put(table, key, None))).await?;
        Ok(Self { store, _sole_use: (cluster, held) })
    }

    pub fn files(&self) -> &Files {
        &self.store.files
    }

    pub async fn add(&self, rows: Vec<Row>) -> Result<()> {
        let put = async |Row { table, key, value }| self.store.put(&table, &key, Some(value)).await;
        try_join_all(rows.into_iter().filter(|row| row.table != META).map(put)).await.map(drop)
    }

    /// `format` is that of the store that the rows came from. The first server to open this one raises it.
    pub async fn finish(self, format: u32) -> Result<()> {
        format::write(&self.store, &format.to_string()).await
    }
}
