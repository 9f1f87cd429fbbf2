//! Holds a map's latest writes in memory. They are found by hash, and put in order only for a scan.

use std::collections::{BTreeMap, btree_map};
use std::ops::Bound::{Excluded, Included, Unbounded};

use anyhow::Result;
use bytes::Bytes;
use hashbrown::HashTable;
use hashbrown::hash_table::Entry;
use plugin_sdk::compact::{append_bytes, same};

use super::merge::{Cursor, Layer};
use super::ranges::{End, KeyRanges, is_before};
use super::run_writer::RunWriter;
use super::{HashedKey, Write};

/// About what a write or a cleared range takes in memory beside its bytes.
const OVERHEAD_BYTES: usize = 48;
/// Overwritten bytes are reclaimed once they are more than this, and more than the rest.
const GARBAGE_BYTES: usize = 1 << 20;
const KEPT_BYTES: usize = 32 << 20;

#[derive(Default)]
pub struct Memtable {
    /// Cleared before any of the writes.
    cleared: KeyRanges,
    /// Each key, followed by its value.
    arena: Vec<u8>,
    records: Vec<Record>,
    /// The indexes of the records, less those that a range has cleared.
    by_hash: HashTable<u32>,
    /// Likewise, for the first `ordered` records.
    by_key: BTreeMap<SortKey, u32>,
    ordered: usize,
    bytes: usize,
}

#[derive(Clone, Copy)]
struct Record {
    hash: u64,
    at: usize,
    key_length: u32,
    value_length: Option<u32>,
}

/// Sorts as the key does. Its first bytes are inline, so most comparisons follow no pointer.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct SortKey {
    head: [u64; 2],
    tail: Box<[u8]>,
}

const HEAD_BYTES: usize = 15;

/// A key's first bytes, filled up with zeros, and then how many they are.
fn head_of(key: &[u8]) -> [u64; 2] {
    let (mut head, first) = ([0; 16], &key[..key.len().min(HEAD_BYTES)]);
    head[..first.len()].copy_from_slice(first);
    head[HEAD_BYTES] = first.len() as u8;
    let head = u128::from_be_bytes(head);
    [(head >> 64) as u64, head as u64]
}

impl SortKey {
    fn of(key: &[u8]) -> Self {
        Self { head: head_of(key), tail: key.get(HEAD_BYTES..).unwrap_or_default().into() }
    }
}

impl Record {
    #[inline]
    fn read<'a>(&self, arena: &'a [u8]) -> Write<'a> {
        let (key, rest) = arena[self.at..].split_at(self.key_length as usize);
        (key, self.value_length.map(|length| &rest[..length as usize]))
    }

    #[inline]
    fn has(&self, key: HashedKey, arena: &[u8]) -> bool {
        self.hash == key.hash && same(self.read(arena).0, key.bytes)
    }

    fn bytes(&self) -> usize {
        OVERHEAD_BYTES + self.key_length as usize + self.value_length.unwrap_or(0) as usize
    }
}

impl Memtable {
    /// The memory that its writes need. Overwritten ones may hold as much again.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// `None` if it does not touch the key, and `Some(None)` if it removes it.
    #[inline]
    pub fn get(&self, key: HashedKey) -> Option<Option<&[u8]>> {
        let write = |index: &u32| self.records[*index as usize].read(&self.arena);
        let found = self
            .by_hash
            .find(key.hash, |index| self.records[*index as usize].has(key, &self.arena));
        found
            .map(|index| write(index).1)
            .or_else(|| self.cleared.end_around(key.bytes).map(|_| None))
    }

    /// With no value, it removes the key. Neither may reach 4 GiB.
    pub fn put(&mut self, key: HashedKey, value: Option<&[u8]>) {
        let Self { arena, records, by_hash, bytes, .. } = self;
        let mut record = Record {
            hash: key.hash,
            at: arena.len(),
            key_length: key.bytes.len() as u32,
            value_length: value.map(|value| value.len() as u32),
        };
        let value = value.unwrap_or_default();
        let is_same = |index: &u32| records[*index as usize].has(key, arena);
        *bytes += record.bytes();
        match by_hash.entry(key.hash, is_same, |index| records[*index as usize].hash) {
            Entry::Vacant(entry) => {
                entry.insert(records.len() as u32);
                records.push(record);
            }
            Entry::Occupied(entry) => {
                let old = &mut records[*entry.get() as usize];
                *bytes -= old.bytes();
                if record.bytes() <= old.bytes() {
                    record.at = old.at;
                    *old = record;
                    return arena[record.at + key.bytes.len()..][..value.len()]
                        .copy_from_slice(value);
                }
                *old = record;
            }
        }
        append_bytes(arena, key.bytes);
        append_bytes(arena, value);
        self.reclaim();
    }

    pub fn clear(&mut self, start: &[u8], end: End) {
        if !is_before(start, end) {
            return;
        }
        if start.is_empty() && end.is_none() {
            *self = Self::default();
        }
        self.order();
        let range =
            (Included(SortKey::of(start)), end.map(SortKey::of).map_or(Unbounded, Excluded));
        for (_, index) in self.by_key.extract_if(range, |_, _| true) {
            let record = self.records[index as usize];
            self.bytes -= record.bytes();
            drop(
                self.by_hash.find_entry(record.hash, |other| *other == index).map(|at| at.remove()),
            );
        }
        self.bytes += OVERHEAD_BYTES + start.len() + end.map_or(0, <[u8]>::len);
        self.cleared.insert(start, end);
    }

    /// Adds the writes of `later`, and leaves that empty.
    pub fn absorb(&mut self, later: &mut Self) {
        if self.bytes == 0 && self.arena.capacity() <= later.arena.len() {
            std::mem::swap(self, later);
            return later.reset();
        }
        later.cleared.iter().for_each(|(start, end)| self.clear(start, end));
        for record in later.live_records() {
            let (bytes, value) = record.read(&later.arena);
            self.put(HashedKey { bytes, hash: record.hash }, value);
        }
        later.reset();
    }

    /// Empties it. If its memory was well used, it keeps that, as the next writes will be as many.
    pub fn reset(&mut self) {
        let Self { mut arena, mut records, mut by_hash, .. } = std::mem::take(self);
        if arena.capacity() <= (arena.len() * 4).min(KEPT_BYTES) {
            arena.clear();
            records.clear();
            by_hash.clear();
            (self.arena, self.records, self.by_hash) = (arena, records, by_hash);
        }
    }

    /// Makes the writes so far visible to [`layer`](Self::layer).
    pub fn order(&mut self) {
        for (index, record) in self.records.iter().enumerate().skip(self.ordered) {
            self.by_key.insert(SortKey::of(record.read(&self.arena).0), index as u32);
        }
        self.ordered = self.records.len();
    }

    pub(super) fn layer(&self, start: &[u8]) -> Layer<'_> {
        debug_assert_eq!(self.ordered, self.records.len());
        let mut rest = self.by_key.range(SortKey::of(start)..);
        let current = rest.next().map(|(_, index)| self.write_at(*index));
        Layer {
            cursor: Box::new(MemtableCursor { table: self, rest, current }),
            cleared: &self.cleared,
        }
    }

    /// Encodes it as a run.
    pub fn to_run(&self) -> Result<Bytes> {
        let key = |record: &Record| record.read(&self.arena).0;
        let mut sorted: Vec<_> =
            self.live_records().map(|record| (head_of(key(record)), record)).collect();
        sorted.sort_unstable_by(|one, other| {
            one.0.cmp(&other.0).then_with(|| key(one.1).cmp(key(other.1)))
        });
        let mut writer = RunWriter::new(Vec::with_capacity(self.bytes + 256), sorted.len() as u64);
        for (_, record) in sorted {
            let (bytes, value) = record.read(&self.arena);
            writer.push(HashedKey { bytes, hash: record.hash }, value)?;
        }
        Ok(writer.finish(self.cleared.clone())?.into())
    }

    fn write_at(&self, index: u32) -> Write<'_> {
        self.records[index as usize].read(&self.arena)
    }

    fn live_records(&self) -> impl Iterator<Item = &Record> {
        let are_all_live = self.by_hash.len() == self.records.len();
        (0..).zip(&self.records).filter_map(move |(index, record)| {
            let is_live =
                are_all_live || self.by_hash.find(record.hash, |other| *other == index).is_some();
            is_live.then_some(record)
        })
    }

    #[inline]
    fn reclaim(&mut self) {
        if self.arena.len() + self.records.len() * size_of::<Record>()
            > 2 * self.bytes + GARBAGE_BYTES
        {
            self.rebuild();
        }
    }

    #[cold]
    fn rebuild(&mut self) {
        let old = std::mem::take(self);
        for record in old.live_records() {
            let (bytes, value) = record.read(&old.arena);
            self.put(HashedKey { bytes, hash: record.hash }, value);
        }
        (self.cleared, self.bytes) = (old.cleared, old.bytes);
    }
}

struct MemtableCursor<'t> {
    table: &'t Memtable,
    rest: btree_map::Range<'t, SortKey, u32>,
    current: Option<Write<'t>>,
}

impl Cursor for MemtableCursor<'_> {
    fn current(&self) -> Option<Write<'_>> {
        self.current
    }

    fn advance(&mut self) -> Result<()> {
        self.current = self.rest.next().map(|(_, index)| self.table.write_at(*index));
        Ok(())
    }

    fn seek(&mut self, key: &[u8]) -> Result<()> {
        self.rest = self.table.by_key.range(SortKey::of(key)..);
        self.advance()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn keys_sort_as_their_bytes(
            shared in 0..20_usize,
            ends in [(); 2].map(|()| prop::collection::vec(prop::sample::select(&[0_u8, 1, 255][..]), 0..4)),
        ) {
            let [one, other] = ends.map(|end| [vec![0; shared], end].concat());
            prop_assert_eq!(SortKey::of(&one).cmp(&SortKey::of(&other)), one.cmp(&other));
        }
    }

    #[test]
    fn a_value_that_keeps_growing_does_not_keep_its_old_bytes() {
        let (mut table, key) = (Memtable::default(), HashedKey::new(b"k"));
        (1..=10_000).for_each(|length| table.put(key, Some(&vec![7; length])));
        assert_eq!(table.get(key), Some(Some(&[7; 10_000][..])));
        assert!(table.bytes() < 10_100 && table.arena.len() < 2 * GARBAGE_BYTES);
    }
}
