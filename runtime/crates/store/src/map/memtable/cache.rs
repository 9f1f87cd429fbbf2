//! Adds clean entries to a memtable, and evicts those that have not been used for a while.

use super::Memtable;
use super::arena::{Arena, Header, PREFETCHED, Position};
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
            self.evict(&[stale]);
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
        while self.arena.used_bytes() > limit {
            let unused = self.next_unused(self.arena.used_bytes() - limit);
            self.evict(&unused);
        }
    }

    /// Goes on round the arena for entries of so many bytes, and spares those that have been used since
    /// the last round. It may return fewer.
    fn next_unused(&mut self, mut bytes: usize) -> Vec<Position> {
        let mut unused = Vec::with_capacity(PREFETCHED);
        if self.evicts_from >= self.arena.end() {
            self.evicts_from = 0;
        }
        while bytes > 0 && unused.len() < PREFETCHED && self.evicts_from < self.arena.end() {
            let (at, header) = (self.evicts_from, self.arena.header(self.evicts_from));
            self.evicts_from += header.size();
            match header {
                Header { is_live: false, .. } => {}
                Header { is_used: true, .. } => {
                    self.arena.mark(at, |header| header.is_used = false)
                }
                _ => {
                    bytes = bytes.saturating_sub(header.size());
                    unused.push(at);
                }
            }
        }
        unused
    }

    pub(super) fn evict_all(&mut self, is_evicted: impl Fn(&Self, Position) -> bool) {
        let evicted: Vec<_> = self.arena.positions().filter(|at| is_evicted(self, *at)).collect();
        evicted.chunks(PREFETCHED).for_each(|chunk| self.evict(chunk));
    }

    /// A position may come more than once.
    pub(super) fn evict(&mut self, positions: &[Position]) {
        let keys = Vec::from_iter(positions.iter().map(|at| HashedKey::new(self.arena.key(*at))));
        self.index.prefetch(&keys);
        keys.into_iter().zip(positions).for_each(|(key, at)| self.index.remove(key, *at));
        for at in positions {
            if self.arena.header(*at).is_live {
                self.arena.free(*at);
            }
        }
    }
}
