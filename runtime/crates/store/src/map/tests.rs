use std::collections::BTreeMap;
use std::fs;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use super::ranges::KeyRanges;
use super::*;
use crate::Store;

type Model = BTreeMap<Vec<u8>, Vec<u8>>;

fn append(store: &Store, memtable: &Memtable) {
    store.write(|transaction| transaction.append_run("m", memtable.to_run()?)).unwrap();
}

fn fill(store: &Store, keys: std::ops::Range<u32>, value: Option<&[u8]>) {
    let mut memtable = Memtable::default();
    keys.for_each(|key| memtable.put(HashedKey::new(&key.to_be_bytes()), value));
    append(store, &memtable);
    store.finish_merges(|| false).unwrap();
}

fn files(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder.join("state.runs")).into_iter().flatten();
    entries.map(|entry| entry.unwrap().path()).collect()
}

fn file_bytes(folder: &Path) -> u64 {
    files(folder).iter().map(|path| path.metadata().unwrap().len()).sum()
}

fn contents(map: &MapView, start: &[u8], limit: usize) -> Vec<(Vec<u8>, Vec<u8>)> {
    let mut entries = Vec::new();
    let visit = |key: &[u8], value: &[u8]| {
        entries.push((key.to_vec(), value.to_vec()));
        Ok(if entries.len() < limit { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
    };
    map.scan(start, visit).unwrap();
    entries
}

#[test]
fn a_map_equals_its_model_through_merges_and_restarts_and_old_views_do_not_change() {
    for seed in 0..4 {
        let (folder, mut random) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(seed));
        let (mut store, mut model) = (Store::open(folder.path()).unwrap(), Model::new());
        let mut earlier = (MapView::default(), Model::new());
        // Long keys make deep trees of index blocks.
        let key = |number: u32| format!("{}{number}", "k".repeat([0, 20, 700, 0][seed as usize]));
        let keys = if seed == 2 { 3000 } else { 30_000 };
        for round in 0..100_u8 {
            let mut memtable = Memtable::default();
            for _ in 0..[1, 10, keys / 100, keys / 10][random.usize(..4)] {
                let start = key(random.u32(..keys)).into_bytes();
                let value = vec![
                    round;
                    [0, 3, 60, 200][random.usize(..4)]
                        + 5000 * usize::from(random.u8(..) == 0)
                ];
                match random.u32(..keys / 5) {
                    0 => {
                        let end =
                            (random.u8(..8) > 0).then(|| key(random.u32(..keys)).into_bytes());
                        model.retain(|key, _| {
                            *key < start || end.as_ref().is_some_and(|end| key >= end)
                        });
                        memtable.clear(&start, end.as_deref());
                    }
                    number if number % 4 == 0 => {
                        memtable.put(HashedKey::new(&start), None);
                        model.remove(&start);
                    }
                    _ => {
                        memtable.put(HashedKey::new(&start), Some(&value));
                        model.insert(start, value);
                    }
                }
            }
            append(&store, &memtable);
            if random.u8(..10) == 0 {
                drop(store);
                store = Store::open(folder.path()).unwrap();
            }
            let map = store.map("m").unwrap();
            for key in (0..50).map(|_| key(random.u32(..keys)).into_bytes()) {
                assert_eq!(map.get(&key).unwrap().as_deref(), model.get(&key).map(Vec::as_slice));
                let expected =
                    model.range(key.clone()..).take(3).map(|(a, b)| (a.clone(), b.clone()));
                assert_eq!(contents(&map, &key, 3), expected.collect::<Vec<_>>());
            }
            if round % 10 == 9 {
                let (old_map, old_model) = std::mem::replace(&mut earlier, (map, model.clone()));
                assert!(contents(&old_map, &[], usize::MAX).into_iter().eq(old_model));
            }
        }
        store.finish_merges(|| false).unwrap();
        let map = store.map("m").unwrap();
        assert!(map.runs.len() < 15 && map.runs.iter().any(|run| run.is_in_file()));
        assert!(contents(&map, &[], usize::MAX).into_iter().eq(model));
    }
}

#[test]
fn the_folder_shrinks_after_keys_are_removed_or_cleared() {
    for clears in [false, true] {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path()).unwrap();
        fill(&store, 0..50_000, Some(&[7; 100]));
        let full = file_bytes(folder.path());
        if clears {
            let mut memtable = Memtable::default();
            memtable.clear(&5000_u32.to_be_bytes(), Some(&[0xff]));
            append(&store, &memtable);
            store.finish_merges(|| false).unwrap();
        } else {
            fill(&store, 5000..50_000, None);
        }
        assert!(full > 5_000_000 && file_bytes(folder.path()) < full / 8);
        assert_eq!(store.map("m").unwrap().count().unwrap(), 5000);
    }
}

#[test]
fn a_file_that_is_changed_cut_or_missing_anywhere_is_refused_as_damaged() {
    let folder = tempfile::tempdir().unwrap();
    fill(&Store::open(folder.path()).unwrap(), 0..10_000, Some(&[7; 20]));
    let [path] = &files(folder.path())[..] else { panic!("not one file") };
    let whole = fs::read(path).unwrap();
    let is_refused = || Store::open(folder.path()).is_err_and(|error| Store::is_unreadable(&error));
    for at in (0..whole.len()).step_by(9973).chain(whole.len() - 48..whole.len()) {
        let mut flipped = whole.clone();
        flipped[at] ^= 4;
        for damaged in [&flipped[..], &whole[..at]] {
            fs::write(path, damaged).unwrap();
            assert!(is_refused(), "{at}");
        }
    }
    fs::remove_file(path).unwrap();
    assert!(is_refused());
    fs::write(path, whole).unwrap();
    assert_eq!(Store::open(folder.path()).unwrap().map("m").unwrap().count().unwrap(), 10_000);
}

#[test]
fn damage_after_the_start_fails_the_read_that_meets_it() {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::open(folder.path()).unwrap();
    fill(&store, 0..10_000, Some(&[7; 20]));
    let path = files(folder.path()).remove(0);
    let mut bytes = fs::read(&path).unwrap();
    bytes[10] ^= 1;
    fs::write(path, bytes).unwrap();
    assert!(Store::is_unreadable(&store.map("m").unwrap().get(&[0; 4]).unwrap_err()));
}

#[test]
fn a_file_stays_until_no_crash_can_bring_its_run_back_and_a_failed_write_leaves_none() {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::open(folder.path()).unwrap();
    fill(&store, 0..10_000, Some(&[7; 20]));
    store.write_unsynced(|transaction| transaction.delete_map("m")).unwrap();
    assert_eq!(files(folder.path()).len(), 1);
    store.sync().unwrap();
    assert_eq!(files(folder.path()).len(), 0);

    let failed = store.write(|transaction| {
        transaction.update_map("m", |map| map.set(b"k", Some(&[7; 200_000])))?;
        anyhow::bail!("no commit")
    });
    assert!(failed.is_err() && store.map("m").unwrap().is_empty().unwrap());
    drop(store);
    drop(Store::open(folder.path()).unwrap());
    assert_eq!(files(folder.path()).len(), 0);
}

#[test]
fn a_copy_takes_the_place_of_its_store_with_its_own_files() {
    let folder = tempfile::tempdir().unwrap();
    let [live, copy] = ["", "copy"].map(|name| Store::open(&folder.path().join(name)).unwrap());
    fill(&live, 0..30_000, Some(&[7; 20]));
    live.copy_to(&copy, &Default::default()).unwrap();
    fill(&live, 30_000..40_000, Some(&[7; 20]));
    fill(&copy, 0..10, None);
    drop((copy.replace(&live).unwrap(), live));
    fs::remove_dir_all(folder.path().join("copy")).unwrap();
    assert_eq!(files(folder.path()).len(), 1);
    assert_eq!(Store::open(folder.path()).unwrap().map("m").unwrap().count().unwrap(), 29_990);
}

#[test]
fn ranges_that_overlap_or_touch_become_one() {
    let mut ranges = KeyRanges::default();
    for (start, end) in [(2, 4), (6, 7), (9, 9), (4, 5), (10, 12), (1, 3), (7, 11)] {
        ranges.insert(&[start], Some(&[end]));
    }
    let found: Vec<_> = ranges.iter().map(|(start, end)| (start[0], end.unwrap()[0])).collect();
    assert_eq!(found, [(1, 5), (6, 12)]);
    ranges.insert(&[], None);
    assert!(ranges.has_all_keys() && ranges.iter().len() == 1);
}

#[test]
fn one_transaction_with_many_writes_leaves_few_runs() {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::open(folder.path()).unwrap();
    let write = store.write(|transaction| {
        for key in 0..150_u8 {
            transaction.update_map("m", |map| map.set(&[key], Some(&[key; 140_000])))?;
            assert!(transaction.map("m")?.runs.len() <= 32);
        }
        Ok(())
    });
    write.and_then(|()| store.finish_merges(|| false)).unwrap();
    assert!(files(folder.path()).len() < 8);
    assert_eq!(store.map("m").unwrap().count().unwrap(), 150);
}

#[test]
fn taking_the_first_key_again_and_again_steps_over_few_removals() {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::open(folder.path()).unwrap();
    fill(&store, 0..10_000, Some(&[7]));
    let (map, mut memtable) = (store.map("m").unwrap(), Memtable::default());
    for expected in 0..5000_u32 {
        let mut first = Vec::new();
        let visit = |key: &[u8], _: &[u8]| {
            first = key.to_vec();
            Ok(ControlFlow::Break(()))
        };
        map.scan_under(Some(&mut memtable), (&[], None), visit).unwrap();
        assert_eq!(first, expected.to_be_bytes());
        memtable.put(HashedKey::new(&first), None);
    }
    let run = store.file.catalog.in_memory(memtable.to_run().unwrap()).unwrap();
    assert!(run.summary.removals <= 64 && run.summary.cleared.iter().len() == 1);
    append(&store, &memtable);
    assert_eq!(store.map("m").unwrap().count().unwrap(), 5000);
}
