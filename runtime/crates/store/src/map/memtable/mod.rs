//! Holds a map's latest writes in memory, and goes on caching them once a run has them.
//!
//! An entry is *dirty* from its write until [`Memtable::seal`], and *clean* after that, or if it was
//! only read. Entries are found by hash. The dirty ones are put in order only for a scan.

mod cache;
mod entry;
mod ordered;

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Included, Unbounded};

use anyhow::Result;
use bytes::Bytes;
use hashbrown::{HashTable, hash_table};

use self::cache::StaleKeys;
use self::entry::{Entry, OVERHEAD_BYTES, ShortHash, SortKey, head_of};
use super::HashedKey;
use super::ranges::{End, KeyRanges, is_before};
use super::run_writer::RunWriter;

#[derive(Default)]
pub struct Memtable {
    entries: HashTable<Entry>,
    /// Each dirty entry is in one of these two.
    ordered: BTreeMap<SortKey, ShortHash>,
    unordered: Vec<ShortHash>,
    /// What was cleared before any of the dirty entries was written: in all, and call by call.
    cleared: KeyRanges,
    clears: Vec<(Vec<u8>, Option<Vec<u8>>)>,
    stale: StaleKeys,
    /// The entries of later batches than this are dirty.
    sealed_batch: u32,
    /// The present batch is the one after this.
    accepted_batch: u32,
    undo: Undo,
    all_bytes: usize,
    dirty_bytes: usize,
    batch_bytes: usize,
    /// Of all entries that it has ever had. They drive the clock by which it evicts.
    added_bytes: u64,
    /// Of the entries that reads have added since it was last trimmed.
    read_bytes: usize,
}

/// What the present batch has replaced.
#[derive(Default)]
struct Undo {
    /// The dirty entries of earlier batches.
    entries: Vec<Entry>,
    clear_count: usize,
    dirty_bytes: usize,
}

impl Memtable {
    /// The memory that its dirty entries and its clears need.
    pub fn dirty_bytes(&self) -> usize {
        self.dirty_bytes
    }

    /// Likewise, for those of the present batch.
    pub fn batch_bytes(&self) -> usize {
        self.batch_bytes
    }

    /// `None` if it does not know the key, and `Some(None)` if the map has no such key.
    #[inline]
    pub fn get(&self, key: HashedKey) -> Option<Option<&[u8]>> {
        match self.entries.find(ShortHash::of(key).widened(), |entry| entry.has(key)) {
            Some(entry) if self.is_dirty(entry) || !self.stale.has(entry) => {
                entry.used_at.set(self.clock());
                Some(entry.read().1)
            }
            _ => self.cleared.end_around(key.bytes).map(|_| None),
        }
    }

    /// With no value, it removes the key.
    pub fn put(&mut self, key: HashedKey, value: Option<&[u8]>) {
        let (hash, batch, clock) = (ShortHash::of(key), self.accepted_batch + 1, self.clock());
        let size = OVERHEAD_BYTES + key.bytes.len() + value.map_or(0, <[u8]>::len);
        self.added_bytes += size as u64;
        self.all_bytes += size;
        self.dirty_bytes += size;
        self.batch_bytes += size;
        let old = match self.entries.entry(hash.widened(), |entry| entry.has(key), rehash) {
            hash_table::Entry::Occupied(old) => old.into_mut(),
            hash_table::Entry::Vacant(vacant) => {
                vacant.insert(Entry::new(key, value, batch, clock));
                return self.unordered.push(hash);
            }
        };
        let is_dirty = old.batch > self.sealed_batch;
        let is_needed_for_undo = is_dirty && old.batch < batch;
        self.all_bytes -= old.size();
        self.dirty_bytes -= if is_dirty { old.size() } else { 0 };
        self.batch_bytes -= if old.batch == batch { old.size() } else { 0 };
        self.unordered.extend((!is_dirty).then_some(hash));
        if !is_needed_for_undo && old.overwrite(value) {
            (old.batch, old.used_at) = (batch, clock.into());
        } else {
            let old = std::mem::replace(old, Entry::new(key, value, batch, clock));
            self.undo.entries.extend(is_needed_for_undo.then_some(old));
        }
    }

    pub fn clear(&mut self, start: &[u8], end: End) {
        if !is_before(start, end) {
            return;
        }
        self.order();
        let range =
            (Included(SortKey::of(start)), end.map(SortKey::of).map_or(Unbounded, Excluded));
        for (key, hash) in self.ordered.extract_if(range, |_, _| true) {
            let found = self.entries.find_entry(hash.widened(), |entry| key.is_of(entry.key()));
            let Ok((old, _)) = found.map(|found| found.remove()) else { continue };
            self.all_bytes -= old.size();
            self.dirty_bytes -= old.size();
            match old.batch > self.accepted_batch {
                true => self.batch_bytes -= old.size(),
                false => self.undo.entries.push(old),
            }
        }
        let size = OVERHEAD_BYTES + start.len() + end.map_or(0, <[u8]>::len);
        self.dirty_bytes += size;
        self.batch_bytes += size;
        self.cleared.insert(start, end);
        self.clears.push((start.into(), end.map(Vec::from)));
        self.stale.add((start, end), self.accepted_batch + 1);
    }

    /// Ends the present batch, and keeps its writes.
    pub fn accept(&mut self) {
        self.accepted_batch += u32::from(std::mem::take(&mut self.batch_bytes) > 0);
        self.undo.entries.clear();
        (self.undo.clear_count, self.undo.dirty_bytes) = (self.clears.len(), self.dirty_bytes);
    }

    /// Ends the present batch, and takes its writes back. It is slow, and only for a failure.
    pub fn undo(&mut self) {
        if std::mem::take(&mut self.batch_bytes) == 0 {
            return;
        }
        self.entries.retain(|entry| entry.batch <= self.accepted_batch);
        for entry in self.undo.entries.drain(..) {
            self.entries.insert_unique(rehash(&entry), entry, rehash);
        }
        self.clears.truncate(self.undo.clear_count);
        self.cleared = KeyRanges::default();
        self.clears.iter().for_each(|(start, end)| self.cleared.insert(start, end.as_deref()));
        let dirty = self.entries.iter().filter(|entry| self.is_dirty(entry));
        self.unordered = dirty.map(|entry| entry.hash).collect();
        self.ordered.clear();
        self.all_bytes = self.entries.iter().map(Entry::size).sum();
        self.dirty_bytes = self.undo.dirty_bytes;
    }

    /// Encodes the dirty entries and the clears as a run.
    pub fn to_run(&self) -> Result<Bytes> {
        let mut sorted = Vec::with_capacity(self.ordered.len() + self.unordered.len());
        for hash in self.ordered.values().chain(&self.unordered) {
            sorted.extend(self.dirty_with(*hash).map(|entry| ([0; 2], entry)));
        }
        // In a loop of its own, the reads from memory overlap.
        sorted.iter_mut().for_each(|(head, entry)| *head = head_of(entry.key()));
        sorted.sort_unstable_by(|one, other| {
            one.0.cmp(&other.0).then_with(|| one.1.key().cmp(other.1.key()))
        });
        sorted.dedup_by(|one, other| std::ptr::eq(one.1, other.1));
        let room = self.dirty_bytes.saturating_sub(sorted.len() * OVERHEAD_BYTES * 3 / 4) + 256;
        let mut writer = RunWriter::new(Vec::with_capacity(room), sorted.len() as u64);
        for (_, entry) in sorted {
            let (key, value) = entry.read();
            writer.push(HashedKey::new(key), value)?;
        }
        Ok(writer.finish(self.cleared.clone())?.into())
    }

    /// Makes all entries clean, once a run has them. No batch may be open.
    pub fn seal(&mut self) {
        // Removals and the entries of an index are scanned, and hardly ever looked up.
        let (ordered, sealed_batch) = (std::mem::take(&mut self.ordered), self.sealed_batch);
        for hash in ordered.into_values().chain(self.unordered.drain(..)) {
            let is_useless = |entry: &Entry| entry.batch > sealed_batch && !entry.has_value_bytes();
            if let Ok(found) = self.entries.find_entry(hash.widened(), is_useless) {
                self.all_bytes -= found.remove().0.size();
            }
        }
        (self.cleared, self.clears, self.undo, self.dirty_bytes) = Default::default();
        self.sealed_batch = self.accepted_batch;
        // Before the batches' numbers run out.
        if self.sealed_batch > u32::MAX / 2 {
            *self = Self::default();
        }
    }

    #[inline]
    fn is_dirty(&self, entry: &Entry) -> bool {
        entry.batch > self.sealed_batch
    }

    /// Nearly always there is just one.
    #[inline]
    fn dirty_with(&self, hash: ShortHash) -> impl Iterator<Item = &Entry> {
        let candidates = self.entries.iter_hash(hash.widened());
        candidates.filter(move |entry| entry.hash == hash && self.is_dirty(entry))
    }
}

#[inline]
fn rehash(entry: &Entry) -> u64 {
    entry.hash.widened()
}
