use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::*;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Note(String);

impl Record for Note {
    type Key = String;
    const TABLE: &'static str = "notes";
}

fn open(directory: &Path) -> Arc<dyn Store> {
    Arc::new(SledStore::open(directory).unwrap())
}

async fn notes(store: &Arc<dyn Store>) -> Result<Table<Note>, StoreError> {
    Table::load(store, &watch::Sender::new(0)).await
}

#[tokio::test]
async fn small_and_large_records_come_back_and_leave_nothing_behind() {
    let directory = tempfile::tempdir().unwrap();
    let store = open(directory.path());
    let table = notes(&store).await.unwrap();
    let large = |letter: &str| Note(letter.repeat(300_000));
    for (key, note) in [("a", Note("x".into())), ("b", large("x")), ("b", large("y")), ("c", large("z"))] {
        table.set(&key.into(), note).await.unwrap();
    }
    table.remove(&"c".into()).await.unwrap();

    let reloaded = notes(&store).await.unwrap().all();
    assert_eq!(reloaded, [("a".into(), Note("x".into()).into()), ("b".into(), large("y").into())]);
    let files = |folder| std::fs::read_dir(directory.path().join(folder)).unwrap().count();
    assert_eq!((files("large"), files("blobs")), (1, 0), "sled must keep nothing in files that it does not sync");
}

#[tokio::test]
async fn updates_of_one_key_take_turns() {
    let directory = tempfile::tempdir().unwrap();
    let table = Arc::new(notes(&open(directory.path())).await.unwrap());
    let mut tasks = tokio::task::JoinSet::new();
    for _ in 0..20 {
        let table = table.clone();
        tasks.spawn(async move {
            table.update(&"a".into(), |note| note.get_or_insert(Note(String::new())).0.push('x')).await.unwrap()
        });
    }
    tasks.join_all().await;
    assert_eq!(table.get("a").unwrap().0.len(), 20);
}

#[tokio::test]
async fn a_newer_record_and_a_second_server_are_refused() {
    let directory = tempfile::tempdir().unwrap();
    let store = open(directory.path());
    store.put("notes", "a", Some(br#"{"version": 2, "record": {}}"#.to_vec())).await.unwrap();
    assert!(matches!(notes(&store).await, Err(StoreError::TooNew(_))));
    assert!(matches!(SledStore::open(directory.path()), Err(StoreError::InUse(_))));
}

#[test]
fn a_sweep_spares_what_is_live_or_recent() {
    let directory = tempfile::tempdir().unwrap();
    let blobs = Blobs::open(directory.path()).unwrap();
    let (live, dead) = (blobs.put(b"live").unwrap(), blobs.put(b"dead").unwrap());
    blobs.sweep(&[live].into(), Duration::from_secs(3600)).unwrap();
    assert!(blobs.path(dead).exists());
    blobs.sweep(&[live].into(), Duration::ZERO).unwrap();
    assert_eq!((blobs.touch(live), blobs.touch(dead)), (Some(4), None));
}
