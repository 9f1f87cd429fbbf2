//! Encodes the sorted entries that a run reads and verifies as one unit.
//!
//! A block is its entries, then the offset of each and that of their end, then their count. Those
//! numbers take four bytes, the lowest first. An entry is a LEB128 of twice its key's length, plus
//! one for a removal, then the key, then the value.

use anyhow::{Context, Result};
use bytes::Bytes;
use plugin_sdk::compact::append_bytes;

use super::Write;

const WORD: usize = size_of::<u32>();

#[derive(Default)]
pub struct BlockBuilder {
    bytes: Vec<u8>,
    offsets: Vec<usize>,
}

/// Its bytes have passed their checksum. Nothing panics even if they are wrong.
#[derive(Clone)]
pub struct Block {
    bytes: Bytes,
    /// Where the offsets begin.
    offsets: usize,
    len: usize,
}

impl BlockBuilder {
    pub fn push(&mut self, (key, value): Write) {
        self.offsets.push(self.bytes.len());
        let mut head = key.len() << 1 | usize::from(value.is_none());
        while head >= 0x80 {
            self.bytes.push(head as u8 | 0x80);
            head >>= 7;
        }
        self.bytes.push(head as u8);
        append_bytes(&mut self.bytes, key);
        append_bytes(&mut self.bytes, value.unwrap_or_default());
    }

    pub fn len(&self) -> usize {
        self.offsets.len()
    }

    pub fn bytes(&self) -> usize {
        self.bytes.len() + self.offsets.len() * WORD
    }

    pub fn last_key(&self) -> &[u8] {
        self.offsets.last().and_then(|at| decode(&self.bytes[*at..])).unwrap_or_default().0
    }

    /// Gives the block to `take`, and begins the next.
    pub fn finish<T>(&mut self, take: impl FnOnce(&[u8]) -> Result<T>) -> Result<T> {
        let (end, count) = (self.bytes.len(), self.offsets.len());
        for number in self.offsets.drain(..).chain([end, count]) {
            let number = u32::try_from(number).context("an entry of the state is over 4 GiB")?;
            self.bytes.extend_from_slice(&number.to_le_bytes());
        }
        let taken = take(&self.bytes);
        self.bytes.clear();
        taken
    }
}

impl Block {
    pub fn new(bytes: Bytes) -> Option<Self> {
        let len = u32::from_le_bytes(*bytes.last_chunk()?) as usize;
        let offsets = bytes.len().checked_sub(len.checked_add(2)?.checked_mul(WORD)?)?;
        Some(Self { bytes, offsets, len })
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn bytes(&self) -> usize {
        self.bytes.len()
    }

    #[inline]
    pub fn entry(&self, index: usize) -> Option<Write<'_>> {
        let ([start, end], _) =
            self.bytes.get(self.offsets + index * WORD..)?.as_chunks().0.split_first_chunk()?;
        let [start, end] = [start, end].map(|offset| u32::from_le_bytes(*offset) as usize);
        decode(self.bytes.get(start..end).filter(|_| index < self.len)?)
    }

    /// The index of the first entry whose key is not below this one.
    pub fn lower_bound(&self, key: &[u8]) -> usize {
        let (mut low, mut high) = (0, self.len);
        while low < high {
            let middle = (low + high) / 2;
            match self.entry(middle).is_some_and(|(found, _)| found < key) {
                true => low = middle + 1,
                false => high = middle,
            }
        }
        low
    }

    /// A part of one of its entries, which keeps the block alive.
    pub fn share(&self, part: &[u8]) -> Bytes {
        self.bytes.slice_ref(part)
    }
}

#[inline(always)]
fn decode(entry: &[u8]) -> Option<Write<'_>> {
    let (mut head, mut shift, mut rest) = (0_usize, 0, entry);
    loop {
        let byte = *rest.split_off_first()?;
        head |= usize::from(byte & 0x7f).checked_shl(shift)?;
        if byte < 0x80 {
            let (key, value) = rest.split_at_checked(head >> 1)?;
            return Some((key, (head & 1 == 0).then_some(value)));
        }
        shift += 7;
    }
}
