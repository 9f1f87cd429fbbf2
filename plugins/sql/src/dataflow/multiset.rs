//! Keeps a few counted rows in order in one run of bytes, and changes them without decoding the others.

use std::cmp::Ordering;
use std::ops::Range;

use plugin_sdk::compact::{append_bytes, compare};
use plugin_sdk::{Context, Result};

/// The most bytes that a number takes.
const NUMBER_BYTES: usize = 10;

/// Its bytes are the lengths of the sort key and the row, those two, and the count. The numbers are
/// LEB128s, and the count has its sign in the lowest bit.
#[derive(Clone, Copy)]
pub struct Entry<'e> {
    /// No sort key in one multiset may be the start of another, unless it is empty.
    pub sort_key: &'e [u8],
    pub row: &'e [u8],
    pub count: i64,
}

/// The multiset that lies in `bytes` from `start` to the end.
pub struct Multiset<'m> {
    pub bytes: &'m mut Vec<u8>,
    pub start: usize,
}

impl<'e> Entry<'e> {
    pub fn unsorted(row: &'e [u8], count: i64) -> Self {
        Self { sort_key: &[], row, count }
    }

    /// Takes the first entry off `bytes`, which must not be empty.
    #[inline]
    pub fn take(bytes: &mut &'e [u8]) -> Result<Self> {
        let mut take = || {
            let [key_length, row_length] = [take_number(bytes)?, take_number(bytes)?];
            let sort_key = bytes.split_off(..usize::try_from(key_length).ok()?)?;
            let row = bytes.split_off(..usize::try_from(row_length).ok()?)?;
            let count = take_number(bytes)?;
            Some(Self { sort_key, row, count: (count >> 1) as i64 ^ -((count & 1) as i64) })
        };
        take().context("a stored entry is cut short")
    }

    #[inline]
    pub fn write(&self, bytes: &mut Vec<u8>) {
        bytes.reserve(self.most_bytes());
        push_number(self.sort_key.len() as u64, bytes);
        push_number(self.row.len() as u64, bytes);
        append_bytes(bytes, self.sort_key);
        append_bytes(bytes, self.row);
        push_number((self.count << 1 ^ self.count >> 63) as u64, bytes);
    }

    fn most_bytes(&self) -> usize {
        self.sort_key.len() + self.row.len() + 2 * NUMBER_BYTES
    }
}

/// The entries of a multiset, in order. It ends after an error.
#[inline]
pub fn entries(mut bytes: &[u8]) -> impl Iterator<Item = Result<Entry<'_>>> {
    std::iter::from_fn(move || {
        (!bytes.is_empty()).then(|| Entry::take(&mut bytes).inspect_err(|_| bytes = &[]))
    })
}

impl Multiset<'_> {
    /// Adds the entry's count, and returns the new one. An entry whose count is zero is left out.
    #[inline]
    pub fn add(&mut self, entry: Entry) -> Result<i64> {
        let (mut rest, length) = (&self.bytes[self.start..], self.bytes.len());
        let (mut place, mut count) = (length..length, entry.count);
        while !rest.is_empty() {
            let (at, other) = (length - rest.len(), Entry::take(&mut rest)?);
            match compare(other.sort_key, entry.sort_key)
                .then_with(|| compare(other.row, entry.row))
            {
                Ordering::Less => continue,
                Ordering::Equal => (place, count) = (at..length - rest.len(), count + other.count),
                Ordering::Greater => place = at..at,
            }
            break;
        }
        self.replace(place, Some(Entry { count, ..entry }).filter(|_| count != 0));
        Ok(count)
    }

    #[inline]
    fn replace(&mut self, place: Range<usize>, entry: Option<Entry>) {
        if place.end == self.bytes.len() {
            self.bytes.truncate(place.start);
            return entry.iter().for_each(|entry| entry.write(self.bytes));
        }
        let mut bytes =
            Vec::with_capacity(self.bytes.len() + entry.map_or(0, |entry| entry.most_bytes()));
        append_bytes(&mut bytes, &self.bytes[..place.start]);
        entry.iter().for_each(|entry| entry.write(&mut bytes));
        append_bytes(&mut bytes, &self.bytes[place.end..]);
        *self.bytes = bytes;
    }
}

#[inline(always)]
fn push_number(mut number: u64, bytes: &mut Vec<u8>) {
    while number >= 0x80 {
        bytes.push(number as u8 | 0x80);
        number >>= 7;
    }
    bytes.push(number as u8);
}

#[inline(always)]
fn take_number(bytes: &mut &[u8]) -> Option<u64> {
    let (mut byte, mut shift) = (*bytes.split_off_first()?, 0);
    let mut number = u64::from(byte & 0x7f);
    while byte >= 0x80 {
        (byte, shift) = (*bytes.split_off_first()?, shift + 7);
        number |= u64::from(byte & 0x7f).checked_shl(shift)?;
    }
    Some(number)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn it_has_each_row_whose_counts_do_not_cancel_in_order() {
        let (mut random, mut model, mut bytes) =
            (fastrand::Rng::with_seed(1), BTreeMap::new(), b"head".to_vec());
        for _ in 0..2000 {
            let (sort_key, row) = (vec![random.u8(..3)], vec![7; [0, 1, 200][random.usize(..3)]]);
            let count = [1, -1, 1 << 40, -1 << 40][random.usize(..4)];
            let total = Multiset { bytes: &mut bytes, start: 4 }.add(Entry {
                sort_key: &sort_key,
                row: &row,
                count,
            });
            let expected = model.entry((sort_key, row)).or_insert(0);
            *expected += count;
            assert_eq!(total.unwrap(), *expected);
            model.retain(|_, count| *count != 0);
            let read = entries(&bytes[4..]).map(Result::unwrap);
            assert!(
                read.map(|entry| ((entry.sort_key.to_vec(), entry.row.to_vec()), entry.count))
                    .eq(model.clone())
            );
        }
        assert!(
            bytes.starts_with(b"head")
                && entries(&bytes[4..bytes.len() - 1]).last().unwrap().is_err()
        );
    }
}
