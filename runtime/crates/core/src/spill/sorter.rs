//! Keys and values of any bytes, read back once in the order of the keys.

use std::cmp::Reverse;
use std::collections::binary_heap::PeekMut;
use std::collections::{BinaryHeap, VecDeque};
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result};
use lz4_flex::block::{compress_prepend_size, decompress_size_prepended};

use super::{Block, SpillFile};

/// The merge holds one block of each run. Blocks are compressed, as the system writes them out in
/// bursts, for which every commit on the disk waits.
const BLOCK_BYTES: usize = 64 << 10;
const HEAD_BYTES: usize = 8;

pub struct SpillSorter {
    file: SpillFile,
    memory_bytes: usize,
    /// Each record is its key's and its value's length in four bytes, and then those two.
    records: Vec<u8>,
    /// Where each record's key lies, and where its value ends.
    unsorted: Vec<(Range<usize>, usize)>,
    runs: Vec<VecDeque<Block>>,
}

/// A run's next record. Of two with the same key, the earlier run's comes first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Cursor {
    key: Vec<u8>,
    run: usize,
    value_start: usize,
    value_end: usize,
    block: Vec<u8>,
}

impl SpillSorter {
    /// `folder` takes what goes beyond `memory_bytes`.
    pub fn new(folder: &Path, memory_bytes: usize) -> Self {
        let (records, unsorted, runs) = Default::default();
        Self { file: SpillFile::new(folder.into()), memory_bytes, records, unsorted, runs }
    }

    /// Adds one record, whose value is made of these parts.
    pub fn push(&mut self, key: &[u8], value: &[&[u8]]) -> Result<()> {
        for length in [key.len(), value.iter().map(|part| part.len()).sum()] {
            self.records.extend(u32::try_from(length)?.to_le_bytes());
        }
        let start = self.records.len();
        self.records.extend_from_slice(key);
        value.iter().for_each(|part| self.records.extend_from_slice(part));
        self.unsorted.push((start..start + key.len(), self.records.len()));
        if self.records.len() + size_of_val(&*self.unsorted) >= self.memory_bytes {
            self.spill()?;
        }
        Ok(())
    }

    /// Records with the same key come in the order in which they were added.
    pub fn for_each(mut self, mut visit: impl FnMut(&[u8], &[u8]) -> Result<()>) -> Result<()> {
        if self.runs.is_empty() {
            self.sort();
            let Self { records, unsorted, .. } = self;
            return unsorted
                .into_iter()
                .try_for_each(|(key, end)| visit(&records[key.clone()], &records[key.end..end]));
        }
        self.spill()?;
        let (mut runs, mut cursors) = (self.runs, BinaryHeap::new());
        drop((self.records, self.unsorted));
        for (run, blocks) in runs.iter_mut().enumerate() {
            let mut cursor =
                Cursor { key: Vec::new(), run, value_start: 0, value_end: 0, block: Vec::new() };
            cursors.extend(cursor.advance(blocks)?.then_some(Reverse(cursor)));
        }
        while let Some(mut first) = cursors.peek_mut() {
            let Reverse(cursor) = &mut *first;
            visit(&cursor.key, &cursor.block[cursor.value_start..cursor.value_end])?;
            if !cursor.advance(&mut runs[cursor.run])? {
                PeekMut::pop(first);
            }
        }
        Ok(())
    }

    fn sort(&mut self) {
        self.unsorted.sort_by_key(|(key, _)| &self.records[key.clone()]);
    }

    fn spill(&mut self) -> Result<()> {
        self.sort();
        let (mut run, mut block, last) = (VecDeque::new(), Vec::new(), self.unsorted.len());
        for (number, (key, end)) in (1..).zip(self.unsorted.drain(..)) {
            block.extend_from_slice(&self.records[key.start - HEAD_BYTES..end]);
            if block.len() >= BLOCK_BYTES || number == last {
                run.push_back(self.file.store(&compress_prepend_size(&block))?);
                block.clear();
            }
        }
        self.records.clear();
        self.runs.push(run);
        Ok(())
    }
}

impl Cursor {
    /// Returns false at the run's end.
    fn advance(&mut self, blocks: &mut VecDeque<Block>) -> Result<bool> {
        if self.value_end == self.block.len() {
            let Some(block) = blocks.pop_front() else { return Ok(false) };
            (self.block, self.value_end) = (decompress_size_prepended(&block.read()?)?, 0);
        }
        let start = self.value_end + HEAD_BYTES;
        let length =
            |at: usize| Some(u32::from_le_bytes(*self.block.get(at..)?.first_chunk()?) as usize);
        let bounds = length(start - HEAD_BYTES).zip(length(start - HEAD_BYTES / 2));
        let value = bounds.map(|(key, value)| (start + key, start + key + value));
        (self.value_start, self.value_end) = value
            .filter(|(_, end)| *end <= self.block.len())
            .context("spilled records are damaged")?;
        self.block[start..self.value_start].clone_into(&mut self.key);
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn it_is_a_stable_sort_in_memory_or_on_disk(
            mut records in vec((vec(0..3_u8, 0..4), vec(any::<u8>(), 0..900)), 0..200),
            memory_bytes in 0..120_000_usize,
        ) {
            let (mut sorter, mut read) = (SpillSorter::new(&std::env::temp_dir(), memory_bytes), Vec::new());
            records.iter().for_each(|(key, value)| sorter.push(key, &[value]).unwrap());
            let collect = |key: &[u8], value: &[u8]| {
                read.push((key.to_vec(), value.to_vec()));
                Ok(())
            };
            sorter.for_each(collect).unwrap();
            records.sort_by(|one, other| one.0.cmp(&other.0));
            prop_assert_eq!(read, records);
        }
    }
}
