//! One batch's writes to a transform's state, and their way into its table.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;

use anyhow::Result;
use redb::Table;
use xxhash_rust::xxh3::xxh3_64;

/// About what a write takes in memory beside its bytes.
const WRITE_BYTES: usize = 96;

/// A key's new value, or its removal.
pub type Write = (Vec<u8>, Option<Vec<u8>>);
type Bounds<'k> = (Bound<&'k [u8]>, Bound<&'k [u8]>);
type Rows<'t> = Table<'t, &'static [u8], &'static [u8]>;

#[derive(Default)]
pub struct Layer {
    pub(super) transform: String,
    pub(super) sequence: u64,
    /// Ranges that were cleared before any of `writes`.
    cleared: Vec<(Vec<u8>, Option<Vec<u8>>)>,
    pub(super) writes: BTreeMap<Vec<u8>, Option<Vec<u8>>>,
    pub(super) bytes: usize,
    /// Once it is sealed, a Bloom filter of the keys, as a read goes through many layers.
    filter: Vec<u64>,
}

/// A key, with its place and its bits in a filter.
pub(super) struct Probe<'k> {
    pub key: &'k [u8],
    word: usize,
    bits: u64,
}

impl<'k> Probe<'k> {
    pub fn of(key: &'k [u8]) -> Self {
        let hash = xxh3_64(key);
        let bits = [0, 6, 12, 18].iter().fold(0, |bits, shift| bits | 1 << (hash >> shift & 63));
        Self { key, word: (hash >> 32) as usize, bits }
    }
}

fn weight(key: &[u8], value: &Option<Vec<u8>>) -> usize {
    WRITE_BYTES + key.len() + value.as_ref().map_or(0, Vec::len)
}

/// An end before the start gives an empty range, where the maps would panic.
pub(super) fn bounds<'k>(start: &'k [u8], end: Option<&'k [u8]>) -> Bounds<'k> {
    (Bound::Included(start), end.map_or(Bound::Unbounded, |end| Bound::Excluded(end.max(start))))
}

impl Layer {
    pub(super) fn is_empty(&self) -> bool {
        self.writes.is_empty() && self.cleared.is_empty()
    }

    pub(super) fn write(&mut self, (key, value): Write) {
        self.bytes += weight(&key, &value);
        let key_bytes = key.len();
        let replaced = self.writes.insert(key, value);
        self.bytes -= replaced.map_or(0, |old| key_bytes + weight(&[], &old));
    }

    pub(super) fn clear(&mut self, start: Vec<u8>, end: Option<Vec<u8>>) {
        let range =
            (Bound::Included(start.clone()), bounds(&start, end.as_deref()).1.map(<[u8]>::to_vec));
        let removed = self.writes.extract_if(range, |_, _| true);
        self.bytes -= removed.map(|(key, value)| weight(&key, &value)).sum::<usize>();
        self.bytes += weight(&start, &end);
        self.cleared.push((start, end));
    }

    pub(super) fn seal(self, transform: String, sequence: u64) -> Self {
        let mut filter = vec![0; (self.writes.len() / 4).next_power_of_two()];
        let mask = filter.len() - 1;
        for Probe { word, bits, .. } in self.writes.keys().map(|key| Probe::of(key)) {
            filter[word & mask] |= bits;
        }
        Self { transform, sequence, filter, ..self }
    }

    /// None where it says nothing of the key.
    #[inline]
    pub(super) fn get(&self, probe: &Probe) -> Option<Option<&[u8]>> {
        let word = self.filter.get(probe.word & self.filter.len().wrapping_sub(1));
        let may_have = word.is_none_or(|word| word & probe.bits == probe.bits);
        let written = may_have.then(|| self.writes.get(probe.key)).flatten();
        written.map(Option::as_deref).or_else(|| self.hides(probe.key).then_some(None))
    }

    pub(super) fn hides(&self, key: &[u8]) -> bool {
        self.cleared
            .iter()
            .any(|(start, end)| **start <= *key && end.as_deref().is_none_or(|end| key < end))
    }
}

/// Writes one transform's layers, oldest first. Each key is written once, and in order, so that no
/// page of the table is visited twice.
pub(super) fn apply(layers: &[&Arc<Layer>], table: &mut Rows) -> Result<()> {
    for group in layers.chunk_by(|_, later| later.cleared.is_empty()) {
        for (start, end) in group.iter().flat_map(|layer| &layer.cleared) {
            table.retain_in(bounds(start, end.as_deref()), |_, _| false)?;
        }
        let writes = group.iter().rev().flat_map(|layer| &layer.writes);
        let mut writes: Vec<_> =
            writes.map(|(key, value)| (beginning(key), &**key, value.as_deref())).collect();
        writes.sort_by(|one, other| (one.0, one.1).cmp(&(other.0, other.1)));
        writes.dedup_by_key(|(beginning, key, _)| (*beginning, *key));
        write_in_order(writes.into_iter().map(|(_, key, value)| (key, value)), table)?;
    }
    Ok(())
}

/// It orders most keys with no look at their own memory.
fn beginning(key: &[u8]) -> u128 {
    let (mut bytes, length) = ([0; 16], key.len().min(16));
    bytes[..length].copy_from_slice(&key[..length]);
    u128::from_be_bytes(bytes)
}

fn write_in_order<'w>(
    writes: impl Iterator<Item = (&'w [u8], Option<&'w [u8]>)>,
    table: &mut Rows,
) -> Result<()> {
    let mut writes = writes.peekable();
    while let Some((key, value)) = writes.next() {
        let Some(value) = value else {
            table.remove(key)?;
            continue;
        };
        if table.insert(key, value)?.is_some() || writes.peek().is_none_or(|next| next.1.is_none()) {
            continue;
        }
        // New keys tend to come in runs, which a cursor adds a page at a time.
        let mut cursor = table.lower_bound_mut(Bound::Excluded(key))?;
        let end = cursor.peek_next()?.map(|(key, _)| key.value().to_vec());
        let is_in_gap = |(key, _): &(&[u8], _)| end.as_deref().is_none_or(|end| *key < end);
        while let Some((key, value)) = writes.next_if(is_in_gap) {
            value.map(|value| cursor.insert_before(key, value)).transpose()?;
        }
        cursor.close()?;
    }
    Ok(())
}
