//! One key of a memtable with its value, and the form in which keys are sorted.

use std::cell::Cell;

use plugin_sdk::compact::{append_bytes, same};

use crate::map::{HashedKey, Write};

/// About what an entry takes in memory beside its bytes.
pub const OVERHEAD_BYTES: usize = 56;
const HEAD_BYTES: usize = 15;

pub struct Entry {
    /// The key, followed by the value.
    bytes: Box<[u8]>,
    key_length: u32,
    pub hash: ShortHash,
    /// The number of the batch that wrote it.
    pub batch: u32,
    /// The memtable's clock when it was last read or written.
    pub used_at: Cell<u16>,
    is_removal: bool,
}

/// Half of a key's hash.
#[derive(Clone, Copy, PartialEq)]
pub struct ShortHash(u32);

/// Sorts as the key does. Its first bytes are inline, so most comparisons follow no pointer.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct SortKey {
    head: [u64; 2],
    tail: Box<[u8]>,
}

impl Entry {
    /// Neither the key nor the value may reach 4 GiB.
    #[inline]
    pub fn new(key: HashedKey, value: Option<&[u8]>, batch: u32, clock: u16) -> Self {
        let mut bytes = Vec::with_capacity(key.bytes.len() + value.map_or(0, <[u8]>::len));
        append_bytes(&mut bytes, key.bytes);
        append_bytes(&mut bytes, value.unwrap_or_default());
        Self {
            bytes: bytes.into(),
            key_length: key.bytes.len() as u32,
            hash: ShortHash::of(key),
            batch,
            used_at: clock.into(),
            is_removal: value.is_none(),
        }
    }

    #[inline]
    pub fn read(&self) -> Write<'_> {
        let (key, value) = self.bytes.split_at(self.key_length as usize);
        (key, (!self.is_removal).then_some(value))
    }

    #[inline]
    pub fn key(&self) -> &[u8] {
        self.read().0
    }

    #[inline]
    pub fn has(&self, key: HashedKey) -> bool {
        self.hash == ShortHash::of(key) && same(self.key(), key.bytes)
    }

    /// Returns false, and changes nothing, unless the new value is as long as the old one.
    #[inline]
    pub fn overwrite(&mut self, value: Option<&[u8]>) -> bool {
        let (old, new) = (&mut self.bytes[self.key_length as usize..], value.unwrap_or_default());
        let fits = old.len() == new.len();
        if fits {
            old.copy_from_slice(new);
            self.is_removal = value.is_none();
        }
        fits
    }

    /// False for a removal too.
    pub fn has_value_bytes(&self) -> bool {
        self.bytes.len() > self.key_length as usize
    }

    /// About the memory that it takes.
    #[inline]
    pub fn size(&self) -> usize {
        OVERHEAD_BYTES + self.bytes.len()
    }
}

impl ShortHash {
    #[inline]
    pub fn of(key: HashedKey) -> Self {
        Self(key.hash as u32)
    }

    /// The hash table reads both the lowest and the highest bits.
    #[inline]
    pub fn widened(self) -> u64 {
        u64::from(self.0) << 32 | u64::from(self.0)
    }
}

impl SortKey {
    pub fn of(key: &[u8]) -> Self {
        Self { head: head_of(key), tail: tail_of(key).into() }
    }

    pub fn is_of(&self, key: &[u8]) -> bool {
        self.head == head_of(key) && *self.tail == *tail_of(key)
    }
}

/// A key's first bytes, filled up with zeros, and then how many they are.
pub fn head_of(key: &[u8]) -> [u64; 2] {
    let (mut head, first) = ([0; 16], &key[..key.len().min(HEAD_BYTES)]);
    head[..first.len()].copy_from_slice(first);
    head[HEAD_BYTES] = first.len() as u8;
    let head = u128::from_be_bytes(head);
    [(head >> 64) as u64, head as u64]
}

fn tail_of(key: &[u8]) -> &[u8] {
    key.get(HEAD_BYTES..).unwrap_or_default()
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
            prop_assert_eq!(SortKey::of(&one).is_of(&other), one == other);
        }
    }
}
