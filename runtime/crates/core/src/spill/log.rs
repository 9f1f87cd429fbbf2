//! Records of any bytes, read back in the order in which they were added.

use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result};

use super::{Block, SpillFile};

pub struct SpillLog {
    file: SpillFile,
    memory_bytes: usize,
    /// Runs of whole records, each with its range in the log. A truncation shortens only the range.
    spilled: Vec<(Range<u64>, Block)>,
    /// The latest records, each behind its length in four bytes.
    tail: Vec<u8>,
    tail_offset: u64,
}

impl SpillLog {
    /// `folder` takes what goes beyond `memory_bytes`.
    pub fn new(folder: &Path, memory_bytes: usize) -> Self {
        let file = SpillFile::new(folder.into());
        Self { file, memory_bytes, spilled: Vec::new(), tail: Vec::new(), tail_offset: 0 }
    }

    /// Adds one record, made of these parts.
    pub fn push(&mut self, parts: &[&[u8]]) -> Result<()> {
        let length = u32::try_from(parts.iter().map(|part| part.len()).sum::<usize>())?;
        self.tail.extend(length.to_le_bytes());
        parts.iter().for_each(|part| self.tail.extend_from_slice(part));
        if self.tail.len() >= self.memory_bytes {
            let range = self.tail_offset..self.size();
            let block = self.file.store(&self.tail)?;
            // One large record must not keep its memory.
            (self.tail_offset, self.tail) = (range.end, Vec::new());
            self.spilled.push((range, block));
        }
        Ok(())
    }

    /// In bytes.
    pub fn size(&self) -> u64 {
        self.tail_offset + self.tail.len() as u64
    }

    /// Goes back to an earlier [`size`](Self::size).
    pub fn truncate(&mut self, size: u64) -> Result<()> {
        if size < self.tail_offset {
            self.spilled.truncate(self.spilled.partition_point(|(range, _)| range.start < size));
            self.spilled.last_mut().into_iter().for_each(|(range, _)| range.end = size);
            self.tail_offset = size;
        }
        self.tail.truncate(usize::try_from(size - self.tail_offset)?);
        Ok(())
    }

    pub fn for_each(&self, mut visit: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let mut visit_run = |mut records: &[u8]| {
            while let Some((length, rest)) = records.split_first_chunk() {
                let parts = rest.split_at_checked(u32::from_le_bytes(*length) as usize);
                let (record, rest) = parts.context("spilled records are damaged")?;
                visit(record)?;
                records = rest;
            }
            Ok(())
        };
        for (range, block) in &self.spilled {
            let mut records = block.read()?;
            records.truncate(usize::try_from(range.end - range.start)?);
            visit_run(&records)?;
        }
        visit_run(&self.tail)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_can_go_back_to_any_earlier_size_in_memory_or_on_disk() {
        let record = |number: usize| vec![number as u8; number % 7];
        for kept in 0..=40 {
            let (mut log, mut sizes) = (SpillLog::new(&std::env::temp_dir(), 32), vec![0]);
            for number in 0..40 {
                log.push(&[&record(number)]).unwrap();
                sizes.push(log.size());
            }
            log.truncate(sizes[kept]).unwrap();
            log.push(&[b"la", b"st"]).unwrap();
            let mut read = Vec::new();
            let collect = |record: &[u8]| {
                read.push(record.to_vec());
                Ok(())
            };
            log.for_each(collect).unwrap();
            assert_eq!(read, (0..kept).map(record).chain([b"last".into()]).collect::<Vec<_>>());
        }
    }
}
