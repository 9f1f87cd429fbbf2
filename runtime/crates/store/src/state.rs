//! Presents a transform's state as the plugin sees it: the checkpointed map, under the writes since.
//! Those cover many batches, and reach the disk only once the sinks have them all.

use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::sync::Arc;

use anyhow::Result;
use cdc_core::delta::StateDelta;
use plugin_sdk::packed_writes::Write;

use crate::map::{HashedKey, Memtable, Run};
use crate::store::{CHECKPOINT_SEQUENCE, HOST_STATE_PREFIX};
use crate::{MapView, Store};

/// A scan stops at this size, however many entries were asked for.
const PAGE_BYTES: usize = 1 << 20;

pub type Entry = (Vec<u8>, Vec<u8>);

pub struct PluginState {
    transform: String,
    store: Store,
    /// Where the store has the sequence of the latest delta that it holds.
    pub(super) sequence_key: String,
    /// During a batch, the checkpointed map with the sealed runs on top.
    earlier: MapView,
    /// The runs that wait for a checkpoint, oldest first, each with the sequence of its last batch.
    sealed: VecDeque<(u64, Arc<Run>)>,
    /// The writes since the last seal, and a cache of earlier entries.
    memtable: Memtable,
}

impl PluginState {
    pub fn new(store: Store, transform: &str) -> Self {
        let (transform, sequence_key) = (transform.to_owned(), CHECKPOINT_SEQUENCE.into());
        let (earlier, sealed, memtable) = Default::default();
        Self { transform, store, sequence_key, earlier, sealed, memtable }
    }

    /// State that the host keeps for itself.
    pub fn for_host(store: Store, name: &str) -> Self {
        Self::new(store, &format!("{HOST_STATE_PREFIX}{name}"))
    }

    /// The memory that this batch's writes take.
    pub fn batch_bytes(&self) -> usize {
        self.memtable.batch_bytes()
    }

    pub fn undo_batch(&mut self) {
        self.memtable.undo();
    }

    /// Starts a batch, on top of the latest checkpoint.
    pub fn begin(&mut self) -> Result<()> {
        let (stored, mut map) = self.store.state(&self.transform, &self.sequence_key)?;
        self.sealed.retain(|(sequence, _)| *sequence > stored);
        map.runs.extend(self.sealed.iter().map(|(_, run)| run.clone()));
        self.earlier = map;
        Ok(())
    }

    /// Ends a batch, and keeps its writes.
    pub fn accept(&mut self) {
        self.earlier = MapView::default();
        self.memtable.accept();
    }

    /// The memory that the accepted, unsealed writes take.
    pub fn dirty_bytes(&self) -> usize {
        self.memtable.dirty_bytes()
    }

    /// Returns the accepted batches' writes for the checkpoint; `sequence` is the last one's.
    pub fn seal(&mut self, sequence: u64) -> Result<Option<Arc<StateDelta>>> {
        // A batch that is still open has failed.
        self.memtable.undo();
        if self.memtable.dirty_bytes() == 0 {
            return Ok(None);
        }
        let run = self.memtable.to_run()?;
        self.sealed
            .push_back((sequence, Arc::new(self.store.file.catalog.in_memory(run.clone())?)));
        self.memtable.seal();
        Ok(Some(Arc::new(StateDelta { owner: self.transform.clone(), sequence, run })))
    }

    /// The memory that its cache takes.
    pub fn cached_bytes(&self) -> usize {
        self.memtable.all_bytes()
    }

    /// Must follow each [`seal`](Self::seal), as the cache grows until then.
    pub fn trim_cache(&mut self, bytes: usize) {
        self.memtable.trim(bytes);
    }

    pub fn get(&mut self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        let key = HashedKey::new(key);
        if let Some(value) = self.memtable.get(key) {
            return Ok(value.map(Vec::from));
        }
        let value = self.earlier.get_hashed(key)?;
        value.iter().for_each(|value| self.memtable.cache(key, value));
        Ok(value.map(|value| value.to_vec()))
    }

    /// Like [`get`](Self::get), and leaves the cache as it is, so that threads can read together.
    pub fn peek(&self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        let key = HashedKey::new(key);
        match self.memtable.peek(key) {
            Some(value) => Ok(value.map(Vec::from)),
            None => Ok(self.earlier.get_hashed(key)?.map(|value| value.to_vec())),
        }
    }

    /// Makes reads and writes of these keys quicker, if they follow at once and are not too many.
    pub fn prefetch<'k>(&self, keys: impl Iterator<Item = &'k [u8]>) {
        self.memtable.prefetch(&Vec::from_iter(keys.map(HashedKey::new)));
    }

    /// With no value, it removes the key.
    pub fn set(&mut self, key: &[u8], value: Option<&[u8]>) {
        self.memtable.put(HashedKey::new(key), value);
    }

    /// Like [`set`](Self::set) for each, after a [`prefetch`](Self::prefetch) of all.
    pub fn set_all(&mut self, writes: &[Write]) {
        let keys = Vec::from_iter(writes.iter().map(|(key, _)| HashedKey::new(key)));
        self.memtable.prefetch(&keys);
        keys.into_iter().zip(writes).for_each(|(key, (_, value))| self.memtable.put(key, *value));
    }

    pub fn clear(&mut self, start: &[u8], end: Option<&[u8]>) {
        self.memtable.clear(start, end);
    }

    pub fn scan(&mut self, start: &[u8], end: Option<&[u8]>, limit: usize) -> Result<Vec<Entry>> {
        let (mut page, mut bytes) = (Vec::new(), 0);
        if limit > 0 {
            self.earlier.scan_under(Some(&mut self.memtable), (start, end), |key, value| {
                page.push((key.to_vec(), value.to_vec()));
                bytes += key.len() + value.len();
                let is_full = page.len() == limit || bytes >= PAGE_BYTES;
                Ok(if is_full { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
            })?;
        }
        Ok(page)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use cdc_core::event::BatchEnd;

    use super::*;
    use crate::{Checkpoint, TransformRecord};

    #[test]
    fn the_hosts_own_state_outlives_a_checkpoint_and_a_removed_transforms_does_not() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path()).unwrap();
        let states =
            || [PluginState::for_host(store.clone(), "t"), PluginState::new(store.clone(), "t")];
        let deltas = states().map(|mut state| {
            state.set(&[1], Some(&[2]));
            state.accept();
            state.seal(1).unwrap().unwrap()
        });
        store.save(&Checkpoint::default(), &deltas).unwrap();
        let kept = states().map(|mut state| state.begin().and_then(|()| state.get(&[1])).unwrap());
        assert_eq!(kept, [Some(vec![2]), None]);
    }

    #[test]
    fn the_cache_stays_within_its_limit_and_keeps_what_is_read_often() {
        let folder = tempfile::tempdir().unwrap();
        let mut state = PluginState::new(Store::open(folder.path()).unwrap(), "t");
        state.set(b"hot", Some(b"kept"));
        for batch in 0..40_u32 {
            state.begin().unwrap();
            (0..1000)
                .for_each(|key| state.set(&(batch * 1000 + key).to_be_bytes(), Some(&[7; 1000])));
            assert_eq!(state.memtable.get(HashedKey::new(b"hot")), Some(Some(&b"kept"[..])));
            state.accept();
            state.seal(1).unwrap();
            state.trim_cache(8 << 20);
            assert!(state.cached_bytes() <= 8 << 20);
        }
        assert_eq!(state.memtable.get(HashedKey::new(&[0; 4])), None);
        state.begin().unwrap();
        assert_eq!(state.get(&[0; 4]).unwrap(), Some(vec![7; 1000]));
        assert!(state.memtable.get(HashedKey::new(&[0; 4])).is_some());
    }

    #[test]
    fn a_value_that_keeps_growing_does_not_keep_its_old_bytes() {
        let folder = tempfile::tempdir().unwrap();
        let mut state = PluginState::new(Store::open(folder.path()).unwrap(), "t");
        (1..=10_000).for_each(|length| state.set(b"k", Some(&vec![7; length])));
        assert_eq!(state.get(b"k").unwrap(), Some(vec![7; 10_000]));
        assert!(state.batch_bytes() < 11_000 && state.cached_bytes() < 11_000);
    }

    #[test]
    fn keys_with_one_short_hash_stay_apart() {
        let mut seen = BTreeMap::new();
        let twin = |number: u32| {
            let key = number.to_be_bytes();
            Some([seen.insert(xxhash_rust::xxh3::xxh3_64(&key) as u32, key)?, key])
        };
        let (keys, folder) = ((0..).find_map(twin).unwrap(), tempfile::tempdir().unwrap());
        let mut state = PluginState::new(Store::open(folder.path()).unwrap(), "t");
        keys.iter().for_each(|key| state.set(key, Some(key)));
        let expected = keys.map(|key| (key.to_vec(), key.to_vec()));
        assert_eq!(state.scan(&[], None, 9).unwrap(), expected);
        state.accept();
        state.seal(1).unwrap();
        state.begin().unwrap();
        assert_eq!(state.scan(&[], None, 9).unwrap(), expected);
        keys.iter().for_each(|key| state.set(key, Some(b"new")));
        state.clear(&keys[0], Some(&keys[1]));
        assert_eq!(keys.map(|key| state.get(&key).unwrap()), [None, Some(b"new".to_vec())]);
    }

    #[test]
    fn layers_read_like_one_map_and_a_crash_keeps_only_the_checkpoint() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path()).unwrap();
        let mut checkpoint = Checkpoint::default();
        let record = r#"{"name":"t","module_sha256":"","config":"","inputs_sha256":"","fingerprint":"","inferred":[]}"#;
        checkpoint.transforms.push(serde_json::from_str::<TransformRecord>(record).unwrap());
        let mut state = PluginState::new(store.clone(), "t");
        let (mut model, mut saved) = (BTreeMap::<Vec<u8>, Vec<u8>>::new(), BTreeMap::new());
        let (mut random, mut unsaved) = (fastrand::Rng::with_seed(1), Vec::new());
        for sequence in 1..1500 {
            state.begin().unwrap();
            let accepted = model.clone();
            for _ in 0..20 {
                let (key, other) = (vec![random.u8(..40)], vec![random.u8(..40)]);
                match random.u8(..40) {
                    0 => {
                        model.retain(|stored, _| !(&key..&other).contains(&stored));
                        state.clear(&key, Some(&other));
                    }
                    1..10 => {
                        model.remove(&key);
                        state.set(&key, None);
                    }
                    _ => {
                        let value = other.repeat([0, 1, 2, 20, 300][random.usize(..5)]);
                        state.set(&key, Some(&value));
                        model.insert(key.clone(), value);
                    }
                }
                assert_eq!(state.get(&other).unwrap().as_ref(), model.get(&other));
                let expected = model
                    .clone()
                    .into_iter()
                    .filter(|(stored, _)| (&key..&other).contains(&stored));
                assert_eq!(
                    state.scan(&key, Some(&other), 5).unwrap(),
                    expected.take(5).collect::<Vec<_>>()
                );
            }
            let (has_failed, is_sealed) = (random.u8(..8) == 0, random.bool());
            match (has_failed, is_sealed) {
                (false, _) => state.accept(),
                (true, false) => state.undo_batch(),
                (true, true) => {}
            }
            if has_failed {
                model = accepted;
            }
            if !is_sealed {
                continue;
            }
            unsaved.extend(state.seal(sequence).unwrap());
            let limit = [0, 1 << 20][random.usize(..8).min(1)];
            state.trim_cache(limit);
            assert!(state.cached_bytes() <= limit && state.dirty_bytes() == 0);
            match random.u8(..10) {
                0..3 => {
                    checkpoint.batch_end = Some(BatchEnd { sequence, position: 0.into() });
                    store.save(&checkpoint, &std::mem::take(&mut unsaved)).unwrap();
                    saved = model.clone();
                }
                3 => {
                    (state, model, unsaved) =
                        (PluginState::new(store.clone(), "t"), saved.clone(), Vec::new())
                }
                _ => {}
            }
        }
    }
}
