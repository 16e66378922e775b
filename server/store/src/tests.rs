//! What only the embedded store does. The suite for both stores is `tests/e2e/store.rs`.

use std::time::Duration;

use super::*;

#[tokio::test]
async fn large_records_leave_no_file_behind_and_none_that_sled_does_not_sync() {
    let directory = tempfile::tempdir().unwrap();
    let store = Store::open(directory.path(), None).await.unwrap();
    let large = |letter: u8| Some(vec![letter; 300_000]);
    for (key, value) in [("a", Some(vec![1])), ("b", large(1)), ("b", large(2)), ("c", large(3)), ("c", None)] {
        store.put("notes", key, value).await.unwrap();
    }
    let files = |folder| std::fs::read_dir(directory.path().join("store").join(folder)).unwrap().count();
    assert_eq!((files("large"), files("sled-1/blobs")), (1, 0));
    assert!(matches!(Store::open(directory.path(), None).await, Err(StoreError::InUse(_))));
}

#[tokio::test]
async fn a_value_comes_back_whole_in_each_of_its_stored_forms() {
    let directory = tempfile::tempdir().unwrap();
    let store = Store::open(directory.path(), None).await.unwrap();
    for size in [0_usize, 2048, 6144, 50_000, 200_000] {
        let noise = (0..size).map(|_| fleetd_shared::digest::random::<1>()[0]).collect();
        for value in [vec![2; size], noise] {
            store.put("notes", "a", Some(value.clone())).await.unwrap();
            assert!(store.backend.read(backend::Range::all("notes")).await.unwrap() == [("a".into(), value)], "{size}");
        }
    }
}

#[tokio::test]
async fn the_room_of_removed_records_is_given_back() {
    let directory = tempfile::tempdir().unwrap();
    let store = Store::open(directory.path(), None).await.unwrap();
    let keys: Vec<String> = (0..20_000).map(|number| format!("{number:05}")).collect();
    for (keys, value) in [(&keys[..], Some(vec![1; 2000])), (&keys[1..], None)] {
        futures_util::future::try_join_all(keys.iter().map(|key| store.put("notes", key, value.clone())))
            .await
            .unwrap();
    }
    let size = || {
        let folders = std::fs::read_dir(directory.path().join("store")).unwrap().flatten();
        folders.filter_map(|folder| folder.path().join("db").metadata().ok()).map(|db| db.len()).sum::<u64>()
    };
    let shrink = async {
        while size() > 32 << 20 {
            store.put("notes", "none", None).await.unwrap();
        }
    };
    tokio::time::timeout(Duration::from_secs(90), shrink).await.unwrap();
    assert!(store.backend.read(backend::Range::all("notes")).await.unwrap() == [("00000".into(), vec![1; 2000])]);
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
