//! One suite for both stores. `lab::postgres` runs it on PostgreSQL.

use std::collections::BTreeSet;
use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use fleetd_store::{DatabaseUrl, FORMAT, Record, Restoration, Row, Shelf, Store, StoreError, Table};
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Note(pub String);

impl Record for Note {
    type Key = String;
    const TABLE: &'static str = "notes";
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct NewerNote;

impl Record for NewerNote {
    type Key = String;
    const TABLE: &'static str = "notes";
    const VERSION: u32 = 2;
}

pub struct Place {
    pub folder: TempDir,
    pub url: Option<DatabaseUrl>,
}

impl Place {
    pub fn new(url: Option<String>) -> Self {
        Self { folder: tempfile::tempdir().unwrap(), url: url.map(|url| url.parse().unwrap()) }
    }

    /// All that `work` started ends with it, as if its process had.
    fn run<T>(&self, work: impl Future<Output = T>) -> T {
        tokio::runtime::Runtime::new().unwrap().block_on(work)
    }

    /// sled lets go of its lock a moment after it is dropped, and PostgreSQL of a session's.
    async fn when_free<T>(attempt: impl AsyncFn() -> Result<T, StoreError>) -> Result<T, StoreError> {
        for _ in 0..1000 {
            match attempt().await {
                Err(StoreError::InUse(_)) => tokio::time::sleep(Duration::from_millis(10)).await,
                outcome => return outcome,
            }
        }
        attempt().await
    }

    pub async fn open(&self) -> Result<Store, StoreError> {
        Self::when_free(async || Store::open(self.folder.path(), self.url.as_ref()).await).await
    }

    pub async fn restoration(&self) -> Result<Restoration, StoreError> {
        Self::when_free(async || Restoration::begin(self.folder.path(), self.url.as_ref()).await).await
    }

    fn with<T>(&self, work: impl AsyncFnOnce(Store) -> T) -> T {
        self.run(async { work(self.open().await.unwrap()).await })
    }
}

/// Each case gets a way to make new, empty places.
type Case = fn(&dyn Fn() -> Place);

pub const SUITE: [Case; 8] = [
    records_of_any_size_come_back_after_a_restart,
    updates_of_one_key_take_turns_and_are_announced,
    a_shelf_keeps_the_first_record_and_pages_backwards,
    files_are_kept_until_a_sweep_finds_them_unused,
    a_lock_has_one_holder_and_a_lone_server_leads,
    an_export_fills_only_an_empty_store_and_half_of_one_is_never_served,
    what_a_newer_fleetd_wrote_is_refused,
    an_older_store_gets_the_new_format_and_no_other_change,
];

#[test]
fn the_suite_passes_on_sled() {
    SUITE.iter().for_each(|case| case(&|| Place::new(None)));
}

fn note(text: &str) -> Note {
    Note(text.into())
}

/// Every row of a small store.
pub async fn rows_of(store: &Store) -> Vec<Row> {
    let (sender, mut rows) = tokio::sync::mpsc::channel(10);
    store.export(sender).await.unwrap();
    std::iter::from_fn(|| rows.try_recv().ok()).collect()
}

pub fn format_row(format: &str) -> Row {
    Row { table: "meta".into(), key: "format".into(), value: format.into() }
}

fn records_of_any_size_come_back_after_a_restart(new: &dyn Fn() -> Place) {
    let (place, large, odd) = (new(), |letter: &str| Note(letter.repeat(300_000)), note("'; \0 \u{202e} é"));
    place.with(async |store| {
        let table = Table::load(&store).await.unwrap();
        for (key, note) in [("a", odd.clone()), ("b", large("x")), ("b", large("y")), ("c", large("z"))] {
            table.set(&key.into(), note).await.unwrap();
        }
        table.remove(&"c".into()).await.unwrap();
        table.set(&"a".into(), odd.clone()).await.unwrap();
        assert_eq!(table.len(), 2);
        assert_eq!((store.writes().count, store.writes().failures), (6, 0), "the format and five changes");
    });
    let all = place.with(async |store| Table::<Note>::load(&store).await.unwrap().all());
    assert_eq!(all, [("a".into(), odd.into()), ("b".into(), large("y").into())]);
}

/// Adds a letter to one note, many times at once.
pub async fn append(table: Arc<Table<Note>>, times: usize) {
    let once = |table: Arc<Table<Note>>| async move {
        table.update(&"a".into(), |it| it.get_or_insert_default().0.push('x')).await.unwrap()
    };
    tokio::task::JoinSet::from_iter(std::iter::repeat_n(table, times).map(once)).join_all().await;
}

fn updates_of_one_key_take_turns_and_are_announced(new: &dyn Fn() -> Place) {
    new().with(async |store| {
        let table = Arc::new(Table::<Note>::load(&store).await.unwrap());
        let touched = table.watch();
        append(table.clone(), 20).await;
        assert_eq!((table.get("a").unwrap().0.len(), touched.take().await), (20, ["a".into()].into()));
    });
}

fn a_shelf_keeps_the_first_record_and_pages_backwards(new: &dyn Fn() -> Place) {
    new().with(async |store| {
        let shelf = Shelf::<Note>::new(&store);
        let keys = |rows: Vec<(String, Note)>| rows.into_iter().map(|(key, _)| key).collect::<String>();
        for (group, key) in [("1", "b"), ("1", "a"), ("1", "d"), ("1", "c"), ("10", "e")] {
            assert!(shelf.add(&group, &key.into(), &note("first")).await.unwrap());
        }
        assert!(!shelf.add(&"1", &"d".into(), &note("second")).await.unwrap());
        assert_eq!(shelf.page(&"1", None, 1).await.unwrap(), [("d".into(), note("first"))]);
        assert_eq!(shelf.get(&"1", &"c".into()).await.unwrap(), Some(note("first")));
        assert_eq!(shelf.get(&"1", &"cc".into()).await.unwrap(), None);
        assert_eq!(keys(shelf.page(&"1", Some(&"d".into()), 2).await.unwrap()), "cb");
        shelf.clear(&"1", Some(&"c".into())).await.unwrap();
        assert_eq!(keys(shelf.list(&"1").await.unwrap()), "dc");
        for key in ["d", "never added"] {
            shelf.remove(&"1", &key.into()).await.unwrap();
        }
        assert_eq!(keys(shelf.list(&"1").await.unwrap()), "c");
        shelf.clear(&"1", None).await.unwrap();
        assert!(shelf.add(&"1", &"d".into(), &note("again")).await.unwrap());
        assert_eq!(keys(shelf.list(&"10").await.unwrap()), "e");
    });
}

fn files_are_kept_until_a_sweep_finds_them_unused(new: &dyn Fn() -> Place) {
    new().with(async |Store { files, .. }| {
        let mut digests = Vec::new();
        for size in [0, 1 << 20, (2 << 20) + 1] {
            let mut upload = files.local.upload().unwrap();
            upload.write_all(&vec![7; size]).unwrap();
            digests.push(upload.finish().unwrap().digest);
            files.share(digests[digests.len() - 1]).await.unwrap();
        }
        let all = BTreeSet::from_iter(digests.clone());
        files.sweep([digests[1]].into(), Duration::from_secs(3600)).await.unwrap();
        assert_eq!(files.missing(all.clone()).await.unwrap(), [].into());
        files.sweep([digests[1]].into(), Duration::ZERO).await.unwrap();
        assert_eq!(files.missing(all).await.unwrap(), [digests[0], digests[2]].into());
    });
}

fn a_lock_has_one_holder_and_a_lone_server_leads(new: &dyn Fn() -> Place) {
    new().with(async |store| {
        let cluster = store.join("one").await.unwrap();
        let held = cluster.lock("a", Duration::ZERO).await.unwrap();
        let is_free = async |name, patience| cluster.lock(name, patience).await.unwrap().is_some();
        assert!(held.is_some() && !is_free("a", Duration::ZERO).await && is_free("b", Duration::ZERO).await);
        drop(held);
        assert!(is_free("a", Duration::from_secs(30)).await);
        tokio::time::timeout(Duration::from_secs(30), cluster.elected()).await.unwrap();
        assert_eq!(cluster.while_leading(async { 1 }).await, Some(1));
    });
}

fn an_export_fills_only_an_empty_store_and_half_of_one_is_never_served(new: &dyn Fn() -> Place) {
    let (from, to) = (new(), new());
    let rows: Vec<Row> = from.with(async |store| {
        Table::load(&store).await.unwrap().set(&"a".into(), note("kept")).await.unwrap();
        rows_of(&store).await
    });
    assert!(matches!(from.run(from.restoration()), Err(StoreError::Unfit(_))));

    let stray = Row { table: "notes".into(), key: "b".into(), value: note("stray").encode().unwrap() };
    to.run(async { to.restoration().await.unwrap().add(vec![stray]).await.unwrap() });
    assert!(matches!(to.run(to.open()), Err(StoreError::Unfit(_))));
    to.run(async {
        let restoration = to.restoration().await.unwrap();
        restoration.add(rows).await.unwrap();
        restoration.finish(FORMAT).await.unwrap();
    });
    assert_eq!(
        to.with(async |store| Table::<Note>::load(&store).await.unwrap().all()),
        [("a".into(), note("kept").into())]
    );
}

fn what_a_newer_fleetd_wrote_is_refused(new: &dyn Fn() -> Place) {
    let (record, whole) = (new(), new());
    record.with(async |store| Table::load(&store).await.unwrap().set(&"a".into(), NewerNote).await.unwrap());
    assert!(matches!(record.with(async |store| Table::<Note>::load(&store).await), Err(StoreError::TooNew(_))));
    whole.run(async { whole.restoration().await.unwrap().finish(FORMAT + 1).await.unwrap() });
    assert!(matches!(whole.run(whole.open()), Err(StoreError::TooNew(_))));
}

fn an_older_store_gets_the_new_format_and_no_other_change(new: &dyn Fn() -> Place) {
    let place = new();
    let kept = Row { table: "notes".into(), key: "a".into(), value: note("kept").encode().unwrap() };
    place.run(async {
        let restoration = place.restoration().await.unwrap();
        restoration.add(vec![kept.clone()]).await.unwrap();
        restoration.finish(1).await.unwrap();
    });
    for expected_writes in [1, 0] {
        place.with(async |store| {
            let mut rows = rows_of(&store).await;
            rows.sort_by(|a, b| a.table.cmp(&b.table));
            assert_eq!(rows, [format_row("2"), kept.clone()]);
            assert_eq!(store.writes().count, expected_writes);
        });
    }
}
