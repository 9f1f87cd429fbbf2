//! Holds a memtable's entries in one allocation, so that reading one costs a single cache miss.
//!
//! A block is a [`Header`], the key and the value, padded to one of a few sizes. A freed block is used
//! again for an entry of its size.

use std::hint::black_box;

use crate::map::Write;

pub const HEADER_BYTES: usize = 16;
/// Every block begins at a multiple of this.
pub const ALIGNMENT: usize = 8;
/// Up to here, every multiple of the alignment is a size. Beyond it, each doubling has eight.
const SMALL_BYTES: usize = 128;
/// So many reads of memory are begun together. What they bring must stay in the processor's cache.
pub const PREFETCHED: usize = 128;
const CACHE_LINE_BYTES: usize = 64;
const REMOVAL: u32 = u32::MAX;
/// Growing copies all bytes, so from this size on it takes large steps. Untouched room is no memory.
const LARGE_BYTES: usize = 4 << 20;
const LARGE_STEP_BYTES: usize = 96 << 20;

/// Where a block begins.
pub type Position = usize;

#[derive(Default)]
pub struct Arena {
    bytes: Vec<u8>,
    /// By the class of their size.
    free: Vec<Vec<Position>>,
    used_bytes: usize,
}

#[derive(Clone, Copy)]
pub struct Header {
    key_length: u32,
    value_length: u32,
    /// The number of the batch that wrote the entry.
    pub batch: u32,
    /// The hash table has it.
    pub is_live: bool,
    /// It has been read or written again since an eviction last passed it.
    pub is_used: bool,
}

impl Header {
    /// Neither the key nor the value may reach 4 GiB.
    #[inline]
    pub fn new((key, value): Write, batch: u32) -> Self {
        let value_length = value.map_or(REMOVAL, |value| value.len() as u32);
        Self { key_length: key.len() as u32, value_length, batch, is_live: true, is_used: false }
    }

    /// That of its block.
    #[inline]
    pub fn size(self) -> usize {
        size_and_class(HEADER_BYTES + self.key_length as usize + self.value_bytes()).0
    }

    #[inline]
    pub fn value_bytes(self) -> usize {
        if self.value_length == REMOVAL { 0 } else { self.value_length as usize }
    }
}

impl Arena {
    /// Where the last block ends.
    pub fn end(&self) -> Position {
        self.bytes.len()
    }

    /// Those of the blocks that are not free.
    pub fn used_bytes(&self) -> usize {
        self.used_bytes
    }

    /// A free block keeps its header.
    #[inline]
    pub fn header(&self, at: Position) -> Header {
        let words = self.bytes[at..at + HEADER_BYTES].as_chunks().0;
        let [key_length, value_length, batch] =
            [0, 1, 2].map(|index| u32::from_le_bytes(words[index]));
        Header {
            key_length,
            value_length,
            batch,
            is_live: words[3][0] != 0,
            is_used: words[3][1] != 0,
        }
    }

    #[inline]
    fn set_header(&mut self, at: Position, header: Header) {
        let Header { key_length, value_length, batch, is_live, is_used } = header;
        let flags = u32::from(is_live) | u32::from(is_used) << 8;
        let words = [key_length, value_length, batch, flags].map(u32::to_le_bytes);
        self.bytes[at..at + HEADER_BYTES].copy_from_slice(words.as_flattened());
    }

    #[inline]
    pub fn read(&self, at: Position) -> Write<'_> {
        let header = self.header(at);
        let (key, rest) = self.bytes[at + HEADER_BYTES..].split_at(header.key_length as usize);
        (key, (header.value_length != REMOVAL).then(|| &rest[..header.value_bytes()]))
    }

    #[inline]
    pub fn key(&self, at: Position) -> &[u8] {
        self.read(at).0
    }

    /// `header` is that of the entry.
    #[inline]
    pub fn add(&mut self, header: Header, (key, value): Write) -> Position {
        let (size, class) = size_and_class(header.size());
        self.used_bytes += size;
        let at = self.free.get_mut(class).and_then(Vec::pop).unwrap_or_else(|| self.grow(size));
        self.bytes[at + HEADER_BYTES..][..key.len()].copy_from_slice(key);
        self.overwrite(at, header, value);
        at
    }

    /// The block must have the same key, and the size that `header` says.
    #[inline]
    pub fn overwrite(&mut self, at: Position, header: Header, value: Option<&[u8]>) {
        self.set_header(at, header);
        let (start, value) =
            (at + HEADER_BYTES + header.key_length as usize, value.unwrap_or_default());
        self.bytes[start..start + value.len()].copy_from_slice(value);
    }

    #[inline]
    pub fn mark(&mut self, at: Position, change: impl FnOnce(&mut Header)) {
        let mut header = self.header(at);
        change(&mut header);
        self.set_header(at, header);
    }

    #[inline]
    pub fn free(&mut self, at: Position) {
        self.mark(at, |header| header.is_live = false);
        let (size, class) = size_and_class(self.header(at).size());
        self.used_bytes -= size;
        if self.free.len() <= class {
            self.free.resize_with(class + 1, Vec::new);
        }
        self.free[class].push(at);
    }

    /// Brings the start of each block into the processor's cache. No read depends on another, so they
    /// overlap.
    #[inline]
    pub fn prefetch(&self, positions: impl Iterator<Item = Position>) {
        let byte = |at: Position| self.bytes.get(at).copied().unwrap_or_default();
        black_box(positions.fold(0, |all, at| all ^ byte(at) ^ byte(at + CACHE_LINE_BYTES)));
    }

    /// Gives the positions in order, and prefetches the block at each shortly before.
    #[inline]
    pub fn prefetching(&self, positions: &[Position]) -> impl Iterator<Item = Position> {
        let prefetch = |chunk: &&[Position]| self.prefetch(chunk.iter().copied());
        positions.chunks(PREFETCHED).inspect(prefetch).flatten().copied()
    }

    /// Those of the live entries.
    pub fn positions(&self) -> impl Iterator<Item = Position> {
        let next =
            |at: &Position| Some(at + self.header(*at).size()).filter(|next| *next < self.end());
        std::iter::successors((self.end() > 0).then_some(0), next)
            .filter(|at| self.header(*at).is_live)
    }

    fn grow(&mut self, size: usize) -> Position {
        let at = self.end();
        if at + size > self.bytes.capacity().max(LARGE_BYTES) {
            self.bytes.reserve(size.max(LARGE_STEP_BYTES));
        }
        self.bytes.resize(at + size, 0);
        at
    }
}

/// The size of the smallest block for so many bytes, and a small number that stands for that size.
#[inline]
fn size_and_class(bytes: usize) -> (usize, usize) {
    if bytes <= SMALL_BYTES {
        return (bytes.next_multiple_of(ALIGNMENT), bytes.div_ceil(ALIGNMENT));
    }
    let shift = (bytes - 1).ilog2() - 3;
    let steps = ((bytes - 1) >> shift) + 1;
    (steps << shift, (shift as usize - 3) * 8 + steps)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_size_has_a_class_of_its_own_and_wastes_at_most_an_eighth() {
        let mut previous = size_and_class(HEADER_BYTES);
        for bytes in HEADER_BYTES..100_000 {
            let (size, class) = size_and_class(bytes);
            assert!(
                size >= bytes
                    && size - bytes < ALIGNMENT.max(bytes / 8)
                    && size.is_multiple_of(ALIGNMENT)
            );
            assert_eq!(size_and_class(size), (size, class));
            assert_eq!(class, previous.1 + usize::from(size > previous.0));
            previous = (size, class);
        }
    }
}
