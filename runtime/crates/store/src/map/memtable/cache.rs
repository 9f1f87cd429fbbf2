//! Adds clean entries to a memtable, and evicts those that were used longest ago.

use hashbrown::hash_table;

use super::entry::{Entry, ShortHash};
use super::{Memtable, rehash};
use crate::map::HashedKey;
use crate::map::ranges::{End, KeyRanges};

/// Reads add no more than this between two trims.
const MAX_READ_BYTES: usize = 16 << 20;
/// The clock ticks whenever entries of two to the power of this many bytes have been added.
const TICK_BITS: u32 = 21;
const AGES: usize = 1024;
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
    pub fn has(&self, entry: &Entry) -> bool {
        entry.batch <= self.batch && self.ranges.end_around(entry.key()).is_some()
    }
}

impl Memtable {
    /// The memory that all its entries need.
    pub fn all_bytes(&self) -> usize {
        self.all_bytes
    }

    /// Takes what the runs have under a key that [`get`](Self::get) does not know.
    pub fn cache(&mut self, key: HashedKey, value: &[u8]) {
        if self.read_bytes >= MAX_READ_BYTES {
            return;
        }
        let new = Entry::new(key, Some(value), self.sealed_batch, self.clock());
        self.added_bytes += new.size() as u64;
        self.read_bytes += new.size();
        self.all_bytes += new.size();
        match self.entries.entry(ShortHash::of(key).widened(), |entry| entry.has(key), rehash) {
            hash_table::Entry::Vacant(vacant) => drop(vacant.insert(new)),
            hash_table::Entry::Occupied(stale) => {
                self.all_bytes -= std::mem::replace(stale.into_mut(), new).size()
            }
        }
    }

    /// Evicts entries if they need more than `limit`. That takes a pass over all, so it frees a
    /// quarter more. None may be dirty.
    pub fn trim(&mut self, limit: usize) {
        debug_assert_eq!(self.dirty_bytes, 0);
        self.read_bytes = 0;
        let is_too_large = self.all_bytes > limit;
        if !is_too_large && self.stale.ranges.iter().len() <= MAX_STALE_RANGES {
            return;
        }
        let (clock, stale) = (self.clock(), std::mem::take(&mut self.stale));
        let age =
            |entry: &Entry| usize::from(clock.wrapping_sub(entry.used_at.get())).min(AGES - 1);
        let mut bytes_by_age = [0; AGES];
        self.entries.iter().for_each(|entry| bytes_by_age[age(entry)] += entry.size());
        let mut room = Some(if is_too_large { limit / 4 * 3 } else { limit });
        let fits = |bytes: &&usize| {
            room = room.and_then(|room| room.checked_sub(**bytes));
            room.is_some()
        };
        let kept_ages = bytes_by_age.iter().take_while(fits).count();
        self.all_bytes = 0;
        self.entries.retain(|entry| {
            let is_kept = age(entry) < kept_ages && !stale.has(entry);
            self.all_bytes += if is_kept { entry.size() } else { 0 };
            is_kept
        });
        // A large batch leaves a large table.
        if self.entries.capacity() > self.entries.len() * 4 {
            self.entries.shrink_to(self.entries.len() * 2, rehash);
        }
    }

    #[inline]
    pub(super) fn clock(&self) -> u16 {
        (self.added_bytes >> TICK_BITS) as u16
    }
}
