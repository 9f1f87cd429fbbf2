//! Holds a map's latest writes in memory, and goes on caching them once a run has them.
//!
//! An entry is *dirty* from its write until [`Memtable::seal`], and *clean* after that, or if it was
//! only read. Entries are found by hash. The dirty ones are put in order only for a scan.

mod arena;
mod cache;
mod index;
mod ordered;
mod sort_key;

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Included, Unbounded};

use anyhow::Result;
use bytes::Bytes;

use self::arena::{Arena, HEADER_BYTES, Header, PREFETCHED, Position};
use self::cache::StaleKeys;
use self::index::Index;
use self::sort_key::{SortKey, sort_by_key};
use super::HashedKey;
use super::ranges::{End, KeyRanges, is_before};
use super::run_writer::RunWriter;

/// About what a clear takes beside its bytes.
const CLEAR_OVERHEAD_BYTES: usize = 128;

#[derive(Default)]
pub struct Memtable {
    arena: Arena,
    index: Index,
    /// Each dirty entry is in one of these two. Either may still have its former position too.
    ordered: BTreeMap<SortKey, Position>,
    unordered: Vec<Position>,
    /// What was cleared before any of the dirty entries was written: in all, and call by call.
    cleared: KeyRanges,
    clears: Vec<(Vec<u8>, Option<Vec<u8>>)>,
    stale: StaleKeys,
    /// The entries of later batches than this are dirty.
    sealed_batch: u32,
    /// The present batch is the one after this.
    accepted_batch: u32,
    undo: Undo,
    dirty_bytes: usize,
    batch_bytes: usize,
    /// Of the entries that reads have added since it was last trimmed.
    read_bytes: usize,
    /// Where the next eviction begins.
    evicts_from: Position,
}

/// What the present batch has replaced.
#[derive(Default)]
struct Undo {
    /// The dirty entries of earlier batches. They are not live, and not yet free.
    entries: Vec<Position>,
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
    pub fn get(&mut self, key: HashedKey) -> Option<Option<&[u8]>> {
        let found = self.find_valid(key);
        found.iter().for_each(|at| self.arena.mark(*at, |header| header.is_used = true));
        self.value_at(found, key)
    }

    /// Like [`get`](Self::get), and does not count as a use of the entry.
    #[inline]
    pub fn peek(&self, key: HashedKey) -> Option<Option<&[u8]>> {
        self.value_at(self.find_valid(key), key)
    }

    /// With no value, it removes the key.
    pub fn put(&mut self, key: HashedKey, value: Option<&[u8]>) {
        let (write, found) = ((key.bytes, value), self.index.find(key, &self.arena));
        let mut header = Header::new(write, self.accepted_batch + 1);
        self.add_dirty_bytes(header.size());
        let Some(old_at) = found else {
            let at = self.arena.add(header, write);
            self.index.insert(key, at);
            return self.list(at);
        };
        let (old, was_dirty) = (self.arena.header(old_at), self.is_dirty(old_at));
        header.is_used = true;
        if old.size() == header.size() && (!was_dirty || old.batch == header.batch) {
            self.subtract_dirty_bytes(old_at);
            self.arena.overwrite(old_at, header, value);
            if !was_dirty {
                self.list(old_at);
            }
        } else {
            let at = self.arena.add(header, write);
            self.index.relocate(key, old_at, at);
            self.discard(old_at);
            self.list(at);
        }
    }

    pub fn clear(&mut self, start: &[u8], end: End) {
        if !is_before(start, end) {
            return;
        }
        self.order();
        let range =
            (Included(SortKey::of(start)), end.map(SortKey::of).map_or(Unbounded, Excluded));
        let mut ordered = std::mem::take(&mut self.ordered);
        for (_, at) in ordered.extract_if(range, |_, _| true) {
            self.index.remove(HashedKey::new(self.arena.key(at)), at);
            self.discard(at);
        }
        self.ordered = ordered;
        self.add_dirty_bytes(CLEAR_OVERHEAD_BYTES + start.len() + end.map_or(0, <[u8]>::len));
        self.cleared.insert(start, end);
        self.clears.push((start.into(), end.map(Vec::from)));
        self.stale.add((start, end), self.accepted_batch + 1);
    }

    /// Ends the present batch, and keeps its writes.
    pub fn accept(&mut self) {
        self.accepted_batch += u32::from(std::mem::take(&mut self.batch_bytes) > 0);
        self.undo.entries.drain(..).for_each(|at| self.arena.free(at));
        (self.undo.clear_count, self.undo.dirty_bytes) = (self.clears.len(), self.dirty_bytes);
    }

    /// Ends the present batch, and takes its writes back. It is slow, and only for a failure.
    pub fn undo(&mut self) {
        if std::mem::take(&mut self.batch_bytes) == 0 {
            return;
        }
        self.evict_all(|table, at| table.arena.header(at).batch > table.accepted_batch);
        for at in self.undo.entries.drain(..) {
            self.arena.mark(at, |header| header.is_live = true);
            self.index.insert(HashedKey::new(self.arena.key(at)), at);
        }
        self.clears.truncate(self.undo.clear_count);
        self.cleared = KeyRanges::default();
        self.clears.iter().for_each(|(start, end)| self.cleared.insert(start, end.as_deref()));
        self.unordered = self.arena.positions().filter(|at| self.is_dirty(*at)).collect();
        self.ordered.clear();
        self.dirty_bytes = self.undo.dirty_bytes;
    }

    /// Makes a later [`get`](Self::get) or [`put`](Self::put) of these keys wait less for memory.
    pub fn prefetch(&self, keys: &[HashedKey]) {
        self.index.prefetch(keys);
        let found = Vec::from_iter(keys.iter().filter_map(|key| self.index.guess(*key)));
        self.arena.prefetch(found.into_iter());
    }

    /// Encodes the dirty entries and the clears as a run.
    pub fn to_run(&self) -> Result<Bytes> {
        let listed = Vec::from_iter(self.ordered.values().chain(&self.unordered).copied());
        let dirty = self.arena.prefetching(&listed).filter(|at| self.is_dirty(*at));
        let sorted = sort_by_key(dirty, &self.arena);
        let room = self.dirty_bytes.saturating_sub(sorted.len() * HEADER_BYTES) + 256;
        let mut writer = RunWriter::new(Vec::with_capacity(room), sorted.len() as u64);
        for at in self.arena.prefetching(&sorted) {
            let (key, value) = self.arena.read(at);
            writer.push(HashedKey::new(key), value)?;
        }
        Ok(writer.finish(self.cleared.clone())?.into())
    }

    /// Makes all entries clean, once a run has them. No batch may be open.
    pub fn seal(&mut self) {
        let mut listed = std::mem::take(&mut self.unordered);
        listed.extend(std::mem::take(&mut self.ordered).into_values());
        // Removals and the entries of an index are scanned, and hardly ever looked up.
        for chunk in listed.chunks(PREFETCHED) {
            self.arena.prefetch(chunk.iter().copied());
            let is_empty =
                |at: &Position| self.is_dirty(*at) && self.arena.header(*at).value_bytes() == 0;
            self.evict(&Vec::from_iter(chunk.iter().copied().filter(is_empty)));
        }
        (self.cleared, self.clears, self.undo, self.dirty_bytes) = Default::default();
        self.sealed_batch = self.accepted_batch;
        // Before the batches' numbers run out.
        if self.sealed_batch > u32::MAX / 2 {
            *self = Self::default();
        }
    }

    #[inline]
    fn find_valid(&self, key: HashedKey) -> Option<Position> {
        let is_valid = |at: &Position| self.is_dirty(*at) || !self.stale.has(*at, &self.arena);
        self.index.find(key, &self.arena).filter(is_valid)
    }

    #[inline]
    fn value_at(&self, found: Option<Position>, key: HashedKey) -> Option<Option<&[u8]>> {
        match found {
            Some(at) => Some(self.arena.read(at).1),
            None => self.cleared.end_around(key.bytes).map(|_| None),
        }
    }

    /// False for a block that has no live entry.
    #[inline]
    fn is_dirty(&self, at: Position) -> bool {
        let header = self.arena.header(at);
        header.is_live && header.batch > self.sealed_batch
    }

    /// Notes that a dirty entry lies there.
    #[inline]
    fn list(&mut self, at: Position) {
        self.unordered.push(at);
        self.add_dirty_bytes(size_of::<Position>());
    }

    /// For an entry that has left the index.
    #[inline]
    fn discard(&mut self, at: Position) {
        self.subtract_dirty_bytes(at);
        if self.is_dirty(at) && self.arena.header(at).batch <= self.accepted_batch {
            self.arena.mark(at, |header| header.is_live = false);
            self.undo.entries.push(at);
        } else {
            self.arena.free(at);
        }
    }

    #[inline]
    fn add_dirty_bytes(&mut self, bytes: usize) {
        self.dirty_bytes += bytes;
        self.batch_bytes += bytes;
    }

    /// Does nothing for a clean entry.
    #[inline]
    fn subtract_dirty_bytes(&mut self, at: Position) {
        let header = self.arena.header(at);
        self.dirty_bytes -= if header.batch > self.sealed_batch { header.size() } else { 0 };
        self.batch_bytes -= if header.batch > self.accepted_batch { header.size() } else { 0 };
    }
}
