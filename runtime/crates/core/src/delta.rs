//! Buffers writes to a transform's state or a source's row cache in memory, and applies them to
//! its table.

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::ops::Bound;

use anyhow::Result;
use foldhash::quality::FixedState;
use redb::Table;

/// About what a write takes in memory beside its value and the tail of its key.
const WRITE_BYTES: usize = 96;
const HEAD_BYTES: usize = 15;
const KEYS_PER_WORD: usize = 8;

/// A key's new value, or its removal.
pub type Write = (Vec<u8>, Option<Vec<u8>>);
/// An inclusive start, and an exclusive end if there is one.
pub type KeyRange = (Vec<u8>, Option<Vec<u8>>);
type Bounds<'k> = (Bound<&'k [u8]>, Bound<&'k [u8]>);
type StateTableMut<'t> = Table<'t, &'static [u8], &'static [u8]>;

#[derive(Default)]
pub struct StateDelta {
    /// The name of its table.
    pub owner: String,
    /// The sequence of its last batch.
    pub sequence: u64,
    /// Ranges that were cleared before any of `writes`.
    cleared: Vec<KeyRange>,
    writes: BTreeMap<SortKey, Option<Box<[u8]>>>,
    pub bytes: usize,
    /// A Bloom filter of the keys, as most reads are of other keys.
    filter: Vec<u64>,
}

/// A key that sorts as its bytes do. Its first bytes are inline, so most comparisons follow no pointer.
#[derive(PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SortKey {
    /// The first bytes, filled up with zeros, and then how many they are.
    head: [u64; 2],
    tail: Option<Box<[u8]>>,
}

impl SortKey {
    pub fn of(key: &[u8]) -> Self {
        let (mut head, (first, tail)) = ([0; 16], key.split_at(key.len().min(HEAD_BYTES)));
        head[..first.len()].copy_from_slice(first);
        head[HEAD_BYTES] = first.len() as u8;
        let head = u128::from_be_bytes(head);
        Self {
            head: [(head >> 64) as u64, head as u64],
            tail: (!tail.is_empty()).then(|| tail.into()),
        }
    }

    fn to_vec(&self) -> Vec<u8> {
        let head = (u128::from(self.head[0]) << 64 | u128::from(self.head[1])).to_be_bytes();
        [&head[..head[HEAD_BYTES].into()], self.tail.as_deref().unwrap_or_default()].concat()
    }

    /// Its word in a filter of this length, which is a power of two, and its bits there.
    fn in_filter(&self, length: usize) -> (usize, u64) {
        let hash = FixedState::with_seed(0).hash_one(self);
        let bits = [0, 6, 12].iter().fold(0, |bits, shift| bits | 1 << (hash >> shift & 63));
        ((hash >> 32) as usize & length.wrapping_sub(1), bits)
    }

    fn memory_bytes(&self) -> usize {
        WRITE_BYTES + length(&self.tail)
    }
}

fn length(bytes: &Option<Box<[u8]>>) -> usize {
    bytes.as_deref().map_or(0, <[u8]>::len)
}

/// An end before the start gives an empty range, where the maps would panic.
pub fn bounds<'k>(start: &'k [u8], end: Option<&'k [u8]>) -> Bounds<'k> {
    (Bound::Included(start), end.map_or(Bound::Unbounded, |end| Bound::Excluded(end.max(start))))
}

pub fn is_within(key: &[u8], (start, end): &KeyRange) -> bool {
    **start <= *key && end.as_deref().is_none_or(|end| key < end)
}

impl StateDelta {
    pub fn write(&mut self, (key, value): Write) {
        self.put(SortKey::of(&key), value.map(Vec::into_boxed_slice));
    }

    fn put(&mut self, key: SortKey, value: Option<Box<[u8]>>) {
        let add_to_filter = |filter: &mut Vec<u64>, key: &SortKey| {
            let (word, bits) = key.in_filter(filter.len());
            filter[word] |= bits;
        };
        if self.writes.len() >= self.filter.len() * KEYS_PER_WORD {
            self.filter = vec![0; (self.filter.len() * 8).max(64)];
            self.writes.keys().for_each(|key| add_to_filter(&mut self.filter, key));
        }
        add_to_filter(&mut self.filter, &key);
        let memory_bytes = key.memory_bytes();
        self.bytes += memory_bytes + length(&value);
        self.bytes -= self.writes.insert(key, value).map_or(0, |old| memory_bytes + length(&old));
    }

    pub fn clear(&mut self, start: Vec<u8>, end: Option<Vec<u8>>) {
        let (from, to) = bounds(&start, end.as_deref());
        let removed =
            self.writes.extract_if((from.map(SortKey::of), to.map(SortKey::of)), |_, _| true);
        self.bytes -=
            removed.map(|(key, value)| key.memory_bytes() + length(&value)).sum::<usize>();
        self.bytes += WRITE_BYTES + start.len() + end.as_ref().map_or(0, Vec::len);
        self.cleared.push((start, end));
    }

    pub fn merge(&mut self, later: Self) {
        later.cleared.into_iter().for_each(|(start, end)| self.clear(start, end));
        later.writes.into_iter().for_each(|(key, value)| self.put(key, value));
    }

    /// `None` if the delta does not touch the key, and `Some(None)` if it removes it. `bytes` is
    /// the same key.
    pub fn get(&self, key: &SortKey, bytes: &[u8]) -> Option<Option<&[u8]>> {
        let (word, bits) = key.in_filter(self.filter.len());
        let may_have = self.filter.get(word).is_some_and(|word| word & bits == bits);
        let written = may_have.then(|| self.writes.get(key)).flatten();
        written.map(Option::as_deref).or_else(|| self.is_cleared(bytes).then_some(None))
    }

    pub fn range(&self, (from, to): Bounds) -> impl Iterator<Item = Write> + use<'_> {
        let writes = self.writes.range((from.map(SortKey::of), to.map(SortKey::of)));
        writes.map(|(key, value)| (key.to_vec(), value.as_deref().map(<[u8]>::to_vec)))
    }

    /// How many ranges are cleared. Every read checks each of them.
    pub fn cleared_ranges(&self) -> usize {
        self.cleared.len()
    }

    pub fn is_cleared(&self, key: &[u8]) -> bool {
        self.cleared.iter().any(|range| is_within(key, range))
    }

    pub fn apply(&self, table: &mut StateTableMut) -> Result<()> {
        for (start, end) in &self.cleared {
            table.retain_in(bounds(start, end.as_deref()), |_, _| false)?;
        }
        write_in_order(
            self.writes.iter().map(|(key, value)| (key.to_vec(), value.as_deref())),
            table,
        )
    }
}

fn write_in_order<'w>(
    writes: impl Iterator<Item = (Vec<u8>, Option<&'w [u8]>)>,
    table: &mut StateTableMut,
) -> Result<()> {
    let mut writes = writes.peekable();
    while let Some((key, value)) = writes.next() {
        let Some(value) = value else {
            table.remove(&*key)?;
            continue;
        };
        if table.insert(&*key, value)?.is_some() || writes.peek().is_none() {
            continue;
        }
        // New keys tend to come in runs, which a cursor adds a page at a time.
        let mut cursor = table.lower_bound_mut(Bound::Excluded(&*key))?;
        let end = cursor.peek_next()?.map(|(key, _)| key.value().to_vec());
        while let Some((key, value)) =
            writes.next_if(|(key, _)| end.as_ref().is_none_or(|end| key < end))
        {
            value.map(|value| cursor.insert_before(&*key, value)).transpose()?;
        }
        cursor.close()?;
    }
    Ok(())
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
            prop_assert_eq!(SortKey::of(&one).to_vec(), one);
        }
    }
}
