//! Presents a transform's state as the plugin sees it: the checkpointed table, overlaid with deltas
//! of the writes since. A delta covers many batches, and reaches the disk only once the sinks have
//! them all.

use std::collections::VecDeque;
use std::iter::Peekable;
use std::sync::Arc;

use anyhow::Result;
use cdc_core::delta::{KeyRange, SortKey, StateDelta, Write, bounds, is_within};
use redb::ReadableTable;

use crate::Store;
use crate::store::{CHECKPOINT_SEQUENCE, HOST_STATE_PREFIX, StateTable};

/// A scan stops at this size, however many entries were asked for.
const PAGE_BYTES: usize = 1 << 20;
/// The dirty bytes that a cleared range counts for, so that a delta holds no more than a few dozen.
const CLEAR_BYTES: usize = 1 << 20;
/// Finding where a gap ends costs more than a miss.
const MISSES_PER_GAP: u32 = 16;

pub type Entry = (Vec<u8>, Vec<u8>);

pub struct PluginState {
    transform: String,
    store: Store,
    /// Where the store has the sequence of the latest delta that it holds.
    pub(super) sequence_key: &'static str,
    table: Option<StateTable>,
    /// A range that `table` is known to have no keys in. New rows' keys tend to be adjacent.
    gap: Option<KeyRange>,
    misses: u32,
    /// The deltas that wait for a checkpoint, oldest first.
    sealed: VecDeque<Arc<StateDelta>>,
    /// The writes of the batches accepted since the last seal.
    accepted: StateDelta,
    /// The writes of the current batch.
    current: StateDelta,
}

impl PluginState {
    pub fn new(store: Store, transform: &str) -> Self {
        let (table, gap, misses, sealed, accepted, current) = Default::default();
        Self {
            transform: transform.to_owned(),
            store,
            sequence_key: CHECKPOINT_SEQUENCE,
            table,
            gap,
            misses,
            sealed,
            accepted,
            current,
        }
    }

    /// State that the host keeps for itself.
    pub fn for_host(store: Store, name: &str) -> Self {
        Self::new(store, &format!("{HOST_STATE_PREFIX}{name}"))
    }

    /// The memory that this batch's writes take.
    pub fn batch_bytes(&self) -> usize {
        self.current.bytes
    }

    pub fn undo_batch(&mut self) {
        self.current = StateDelta::default();
    }

    /// Starts a batch, on top of the latest checkpoint.
    pub fn begin(&mut self) -> Result<()> {
        let (stored, table) = self.store.state(&self.transform, self.sequence_key)?;
        (self.table, self.gap) = (table, None);
        self.sealed.retain(|delta| delta.sequence > stored);
        Ok(())
    }

    /// Ends a batch, and keeps its writes.
    pub fn accept(&mut self) {
        self.table = None;
        match std::mem::take(&mut self.current) {
            current if self.accepted.bytes == 0 => self.accepted = current,
            current => self.accepted.merge(current),
        }
    }

    /// What the accepted, unsealed writes cost in memory and in slower reads.
    pub fn dirty_bytes(&self) -> usize {
        self.accepted.bytes + self.accepted.cleared_ranges() * CLEAR_BYTES
    }

    /// Returns the accepted batches' writes for the checkpoint; `sequence` is the last one's.
    pub fn seal(&mut self, sequence: u64) -> Option<Arc<StateDelta>> {
        let mut delta = Some(std::mem::take(&mut self.accepted)).filter(|delta| delta.bytes > 0)?;
        (delta.owner, delta.sequence) = (self.transform.clone(), sequence);
        self.sealed.push_back(Arc::new(delta));
        self.sealed.back().cloned()
    }

    pub fn get(&mut self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        let sort_key = SortKey::of(key);
        if let Some(value) = self.newest_first().find_map(|delta| delta.get(&sort_key, key)) {
            return Ok(value.map(<[u8]>::to_vec));
        }
        let Some(table) = &self.table else { return Ok(None) };
        if self.gap.as_ref().is_some_and(|gap| is_within(key, gap)) {
            return Ok(None);
        }
        if let Some(value) = table.get(key)? {
            return Ok(Some(value.value().to_vec()));
        }
        if self.misses.is_multiple_of(MISSES_PER_GAP) {
            let next = table.range(bounds(key, None))?.next().transpose()?;
            self.gap = Some((key.into(), next.map(|(key, _)| key.value().into())));
        }
        self.misses = self.misses.wrapping_add(1);
        Ok(None)
    }

    pub fn write(&mut self, writes: Vec<Write>) {
        writes.into_iter().for_each(|write| self.current.write(write));
    }

    pub fn clear(&mut self, start: Vec<u8>, end: Option<Vec<u8>>) {
        self.current.clear(start, end);
    }

    pub fn scan(&self, start: &[u8], end: Option<&[u8]>, limit: usize) -> Result<Vec<Entry>> {
        let range = bounds(start, end);
        let deltas: Vec<&StateDelta> = self.newest_first().collect();
        let mut levels: Vec<Peekable<Box<dyn Iterator<Item = Result<Write>>>>> = Vec::new();
        for delta in &deltas {
            let writes = delta.range(range).map(Ok);
            levels.push((Box::new(writes) as Box<dyn Iterator<Item = _>>).peekable());
        }
        if let Some(table) = &self.table {
            let entries = table.range(range)?.map(|entry| {
                let (key, value) = entry?;
                Ok((key.value().to_vec(), Some(value.value().to_vec())))
            });
            levels.push((Box::new(entries) as Box<dyn Iterator<Item = _>>).peekable());
        }
        let (mut page, mut bytes, mut previous) = (Vec::new(), 0, None);
        while page.len() < limit && bytes < PAGE_BYTES {
            // The least key, from the newest level that has it. An error sorts before any key.
            let heads = levels.iter_mut().enumerate().filter_map(|(depth, level)| {
                Some((level.peek()?.as_ref().ok().map(|(key, _)| key), depth))
            });
            let Some((_, depth)) = heads.min() else { break };
            let Some((key, value)) = levels[depth].next().transpose()? else { break };
            if previous.as_ref() == Some(&key) {
                continue;
            }
            if let Some(value) =
                value.filter(|_| !deltas[..depth].iter().any(|delta| delta.is_cleared(&key)))
            {
                bytes += key.len() + value.len();
                page.push((key.clone(), value));
            }
            previous = Some(key);
        }
        Ok(page)
    }

    fn newest_first(&self) -> impl Iterator<Item = &StateDelta> {
        [&self.current, &self.accepted].into_iter().chain(self.sealed.iter().rev().map(Arc::as_ref))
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
            state.write(vec![(vec![1], Some(vec![2]))]);
            state.accept();
            state.seal(1).unwrap()
        });
        store.save(&Checkpoint::default(), &deltas).unwrap();
        let kept = states().map(|mut state| state.begin().and_then(|()| state.get(&[1])).unwrap());
        assert_eq!(kept, [Some(vec![2]), None]);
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
        for sequence in 1..600 {
            state.begin().unwrap();
            for _ in 0..20 {
                let (key, other) = (vec![random.u8(..40)], vec![random.u8(..40)]);
                match random.u8(..40) {
                    0 => {
                        model.retain(|stored, _| !(&key..&other).contains(&stored));
                        state.clear(key.clone(), Some(other.clone()));
                    }
                    1..10 => {
                        model.remove(&key);
                        state.write(vec![(key.clone(), None)]);
                    }
                    _ => {
                        model.insert(key.clone(), other.clone());
                        state.write(vec![(key.clone(), Some(other.clone()))]);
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
            state.accept();
            if random.bool() {
                continue;
            }
            unsaved.extend(state.seal(sequence));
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
