//! Finds a memtable's live entries by their keys.
//!
//! It is a hash table with linear probing. A lookup reads one place in it, which is known from the hash
//! alone, and so can be prefetched. The usual tables read two.

use std::hint::black_box;

use plugin_sdk::compact::same;

use super::arena::{ALIGNMENT, Arena, Position};
use crate::map::HashedKey;

const HASH_BITS: u32 = 28;
const HASH_MASK: u64 = (1 << HASH_BITS) - 1;
const MIN_SLOTS: usize = 8;

pub struct Index {
    /// At least a quarter of them are empty.
    slots: Vec<Slot>,
    len: usize,
}

/// A position, above some bits of its key's hash.
#[derive(Clone, Copy, PartialEq)]
struct Slot(u64);

impl Default for Index {
    fn default() -> Self {
        Self { slots: vec![Slot::EMPTY; MIN_SLOTS], len: 0 }
    }
}

impl Index {
    #[inline]
    pub fn find(&self, key: HashedKey, arena: &Arena) -> Option<Position> {
        let has_key = |slot: Slot| {
            slot.hash() == key.hash & HASH_MASK && same(arena.key(slot.position()), key.bytes)
        };
        self.probe(key.hash, has_key).ok().map(|index| self.slots[index].position())
    }

    /// It must not have the key.
    #[inline]
    pub fn insert(&mut self, key: HashedKey, at: Position) {
        self.len += 1;
        if self.len * 4 > self.slots.len() * 3 {
            self.grow();
        }
        self.place(Slot::new(key, at));
    }

    #[inline]
    pub fn relocate(&mut self, key: HashedKey, from: Position, to: Position) {
        if let Ok(index) = self.probe(key.hash, |slot| slot == Slot::new(key, from)) {
            self.slots[index] = Slot::new(key, to);
        }
    }

    #[inline]
    pub fn remove(&mut self, key: HashedKey, at: Position) {
        let Ok(mut empty) = self.probe(key.hash, |slot| slot == Slot::new(key, at)) else { return };
        self.len -= 1;
        // Later slots move back, so that no empty one lies between a slot and where its probe begins.
        let mut index = self.next(empty);
        while self.slots[index] != Slot::EMPTY {
            let first = self.first(self.slots[index].hash());
            if index.wrapping_sub(first) >= index.wrapping_sub(empty) {
                (self.slots[empty], empty) = (self.slots[index], index);
            }
            index = self.next(index);
        }
        self.slots[empty] = Slot::EMPTY;
    }

    /// Brings the keys' slots into the processor's cache. No read depends on another, so they overlap.
    pub fn prefetch(&self, keys: &[HashedKey]) {
        black_box(keys.iter().fold(0, |all, key| all ^ self.slots[self.first(key.hash)].0));
    }

    /// Like [`find`](Self::find) with no look at the arena, so it may give another key's entry.
    #[inline]
    pub fn guess(&self, key: HashedKey) -> Option<Position> {
        let index = self.probe(key.hash, |slot| slot.hash() == key.hash & HASH_MASK).ok()?;
        Some(self.slots[index].position())
    }

    /// The index of the wanted slot, or else that of the first empty one.
    #[inline]
    fn probe(&self, hash: u64, is_wanted: impl Fn(Slot) -> bool) -> Result<usize, usize> {
        let mut index = self.first(hash);
        loop {
            match self.slots[index] {
                Slot::EMPTY => return Err(index),
                slot if is_wanted(slot) => return Ok(index),
                _ => index = self.next(index),
            }
        }
    }

    #[inline]
    fn place(&mut self, slot: Slot) {
        let (Ok(index) | Err(index)) = self.probe(slot.hash(), |_| false);
        self.slots[index] = slot;
    }

    #[cold]
    fn grow(&mut self) {
        let larger = vec![Slot::EMPTY; self.slots.len() * 3 / 2];
        let slots = std::mem::replace(&mut self.slots, larger);
        slots.into_iter().filter(|slot| *slot != Slot::EMPTY).for_each(|slot| self.place(slot));
    }

    #[inline]
    fn first(&self, hash: u64) -> usize {
        (((hash & HASH_MASK) * self.slots.len() as u64) >> HASH_BITS) as usize
    }

    #[inline]
    fn next(&self, index: usize) -> usize {
        if index + 1 == self.slots.len() { 0 } else { index + 1 }
    }
}

impl Slot {
    const EMPTY: Self = Self(u64::MAX);

    #[inline]
    fn new(key: HashedKey, at: Position) -> Self {
        Self(((at / ALIGNMENT) as u64) << HASH_BITS | key.hash & HASH_MASK)
    }

    #[inline]
    fn position(self) -> Position {
        (self.0 >> HASH_BITS) as usize * ALIGNMENT
    }

    #[inline]
    fn hash(self) -> u64 {
        self.0 & HASH_MASK
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn it_finds_what_was_inserted_and_not_removed_however_the_hashes_collide() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            // Probes from the end of the table go on at its start.
            let crowded = [0, HASH_MASK, HASH_MASK - HASH_MASK / 8];
            let hashes = [(); 40]
                .map(|()| crowded.get(random.usize(..6)).copied().unwrap_or(random.u64(..)));
            let key = |number: usize| HashedKey { bytes: &[], hash: hashes[number] };
            let (mut index, mut model) = (Index::default(), BTreeSet::new());
            for _ in 0..300 {
                let number = random.usize(..hashes.len());
                match model.insert(number) {
                    true => index.insert(key(number), number * ALIGNMENT),
                    false => {
                        model.remove(&number);
                        index.remove(key(number), number * ALIGNMENT);
                    }
                }
                let is_found = |number: &usize| {
                    let wanted = Slot::new(key(*number), number * ALIGNMENT);
                    index.probe(hashes[*number], |slot| slot == wanted).is_ok()
                };
                assert_eq!(BTreeSet::from_iter((0..hashes.len()).filter(is_found)), model);
            }
        }
    }
}
