//! Finds a memtable's live entries by their keys.

use hashbrown::HashTable;
use plugin_sdk::compact::same;

use super::arena::{ALIGNMENT, Arena, Position};
use crate::map::HashedKey;

const HASH_BITS: u32 = 28;
const HASH_MASK: u64 = (1 << HASH_BITS) - 1;

#[derive(Default)]
pub struct Index(HashTable<Slot>);

/// A position, above some bits of its key's hash.
#[derive(Clone, Copy, PartialEq)]
struct Slot(u64);

impl Index {
    #[inline]
    pub fn find(&self, key: HashedKey, arena: &Arena) -> Option<Position> {
        let wanted = Slot::new(key, 0);
        let has_key = |slot: &Slot| {
            slot.0 & HASH_MASK == wanted.0 && same(arena.key(slot.position()), key.bytes)
        };
        self.0.find(wanted.hash(), has_key).map(|slot| slot.position())
    }

    /// It must not have the key.
    #[inline]
    pub fn insert(&mut self, key: HashedKey, at: Position) {
        let slot = Slot::new(key, at);
        self.0.insert_unique(slot.hash(), slot, |slot| slot.hash());
    }

    #[inline]
    pub fn relocate(&mut self, key: HashedKey, from: Position, to: Position) {
        let old = Slot::new(key, from);
        if let Some(slot) = self.0.find_mut(old.hash(), |slot| *slot == old) {
            *slot = Slot::new(key, to);
        }
    }

    #[inline]
    pub fn remove(&mut self, at: Position, arena: &Arena) {
        let old = Slot::new(HashedKey::new(arena.key(at)), at);
        drop(self.0.find_entry(old.hash(), |slot| *slot == old).map(|found| found.remove()));
    }
}

impl Slot {
    #[inline]
    fn new(key: HashedKey, at: Position) -> Self {
        Self(((at / ALIGNMENT) as u64) << HASH_BITS | key.hash & HASH_MASK)
    }

    #[inline]
    fn position(self) -> Position {
        (self.0 >> HASH_BITS) as usize * ALIGNMENT
    }

    /// The hash table reads both the lowest and the highest bits.
    #[inline]
    fn hash(self) -> u64 {
        self.0 << (u64::BITS - HASH_BITS) | self.0 & HASH_MASK
    }
}
