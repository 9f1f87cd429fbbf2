//! Adds clean entries to a memtable, and evicts those that have not been used for a while.

use super::Memtable;
use super::arena::{Arena, Header, Position};
use crate::map::HashedKey;
use crate::map::ranges::{End, KeyRanges};

/// Reads add no more than this between two trims.
const MAX_READ_BYTES: usize = 8 << 20;
/// An arena may grow to twice what a trim leaves in it, and this much more.
const SPARE_BYTES: usize = 16 << 20;
/// With more, a trim removes the stale entries, so that the ranges can be forgotten.
const MAX_STALE_RANGES: usize = 16 << 10;

/// Clean entries are in no order, so a clear cannot find them. It leaves them in place, as stale.
#[derive(Default)]
pub struct StaleKeys {
    ranges: KeyRanges,
    /// That of the latest clear.
    batch: u32,
}

impl StaleKeys {
    pub fn add(&mut self, (start, end): (&[u8], End), batch: u32) {
        self.ranges.insert(start, end);
        self.batch = batch;
    }

    /// For a clean entry. In doubt it says yes.
    #[inline]
    pub fn has(&self, at: Position, arena: &Arena) -> bool {
        arena.header(at).batch <= self.batch && self.ranges.end_around(arena.key(at)).is_some()
    }
}

impl Memtable {
    /// The memory that all its entries need.
    pub fn all_bytes(&self) -> usize {
        self.arena.used_bytes()
    }

    /// Takes what the runs have under a key that [`get`](Self::get) does not know.
    pub fn cache(&mut self, key: HashedKey, value: &[u8]) {
        let write = (key.bytes, Some(value));
        let header = Header::new(write, self.sealed_batch);
        if self.read_bytes + header.size() > MAX_READ_BYTES {
            return;
        }
        self.read_bytes += header.size();
        if let Some(stale) = self.index.find(key, &self.arena) {
            self.evict(stale);
        }
        self.index.insert(key, self.arena.add(header, write));
    }

    /// Evicts entries until they need no more than `limit`. None may be dirty.
    pub fn trim(&mut self, limit: usize) {
        debug_assert_eq!(self.dirty_bytes, 0);
        self.read_bytes = 0;
        // Only a new arena gives back what a huge batch has taken, or blocks of sizes that are out of use.
        if self.arena.end() > 2 * limit + SPARE_BYTES {
            return *self = Self::default();
        }
        if self.stale.ranges.iter().len() > MAX_STALE_RANGES {
            let stale = std::mem::take(&mut self.stale);
            self.evict_all(|table, at| stale.has(at, &table.arena));
        }
        // It goes round the arena, and spares an entry that has been used since the last round.
        while self.arena.used_bytes() > limit {
            let at = if self.evicts_from < self.arena.end() { self.evicts_from } else { 0 };
            let header = self.arena.header(at);
            self.evicts_from = at + header.size();
            match header {
                Header { is_live: false, .. } => {}
                Header { is_used: true, .. } => {
                    self.arena.mark(at, |header| header.is_used = false)
                }
                _ => self.evict(at),
            }
        }
    }

    pub(super) fn evict_all(&mut self, is_evicted: impl Fn(&Self, Position) -> bool) {
        let evicted: Vec<_> = self.arena.positions().filter(|at| is_evicted(self, *at)).collect();
        evicted.into_iter().for_each(|at| self.evict(at));
    }

    #[inline]
    pub(super) fn evict(&mut self, at: Position) {
        self.index.remove(at, &self.arena);
        self.arena.free(at);
    }
}
