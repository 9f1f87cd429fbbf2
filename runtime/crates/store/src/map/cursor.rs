//! Reads a run's entries in order.

use anyhow::Result;
use bytes::Bytes;

use super::Write;
use super::block::Block;
use super::merge::{Cursor, Layer};
use super::ranges::{End, is_before};
use super::run::{Run, child};
use super::run_writer::Place;

/// After so many blocks in a row, a cursor reads ahead, and leaves the cache to shorter reads.
const CACHED_BLOCKS: usize = 8;
const READ_AHEAD_BYTES: u64 = 64 << 10;

struct RunCursor<'r> {
    run: &'r Run,
    /// From the root to a data block, each with an index in it. Empty at the end.
    path: Vec<(Block, usize)>,
    blocks_in_a_row: usize,
    /// An offset, and the bytes from there on.
    ahead: (u64, Bytes),
}

impl Run {
    /// Its entries from `start` on. It may lack those from `end` on.
    pub(super) fn layer(&self, start: &[u8], end: End) -> Result<Layer<'_>> {
        let (path, blocks_in_a_row, ahead) = Default::default();
        let mut cursor = Box::new(RunCursor { run: self, path, blocks_in_a_row, ahead });
        if is_before(&self.summary.first_key, end) {
            cursor.seek(start)?;
        }
        Ok(Layer { cursor, cleared: &self.summary.cleared })
    }

    /// Verifies every block.
    pub(super) fn check(&self) -> Result<()> {
        let mut cursor = self.layer(&[], None)?.cursor;
        while cursor.current().is_some() {
            cursor.advance()?;
        }
        Ok(())
    }
}

impl RunCursor<'_> {
    /// Goes down from the path's last block to the first entry that is not below the key.
    fn descend(&mut self, key: &[u8]) -> Result<()> {
        while let Some(level) = self.run.summary.depth.checked_sub(self.path.len()) {
            let place = self.path.last().and_then(|(block, index)| child(block, *index));
            let place = place.ok_or_else(|| self.run.contents.damaged())?;
            let block = match level == 0 && self.blocks_in_a_row > CACHED_BLOCKS {
                true => self.read_ahead(place)?,
                false => self.run.block(place, level)?,
            };
            let index = if key.is_empty() { 0 } else { block.lower_bound(key) };
            self.path.push((block, index));
        }
        Ok(())
    }

    fn read_ahead(&mut self, place: Place) -> Result<Block> {
        let (contents, (offset, bytes)) = (&self.run.contents, &mut self.ahead);
        if place.offset < *offset || place.offset + place.length > *offset + bytes.len() as u64 {
            let length = READ_AHEAD_BYTES.min(contents.length.saturating_sub(place.offset));
            *bytes = contents.read(Place { length: length.max(place.length), ..place })?;
            *offset = place.offset;
        }
        let start = (place.offset - *offset) as usize;
        contents.to_block(bytes.slice(start..start + place.length as usize), place)
    }
}

impl Cursor for RunCursor<'_> {
    fn current(&self) -> Option<Write<'_>> {
        self.path.last().and_then(|(block, index)| block.entry(*index))
    }

    fn advance(&mut self) -> Result<()> {
        while let Some((block, index)) = self.path.last_mut() {
            *index += 1;
            if *index < block.len() {
                if self.path.len() > self.run.summary.depth {
                    return Ok(());
                }
                self.blocks_in_a_row += 1;
                return self.descend(&[]);
            }
            self.path.pop();
        }
        Ok(())
    }

    fn seek(&mut self, key: &[u8]) -> Result<()> {
        let (root, index) = (&self.run.root, self.run.root.lower_bound(key));
        self.path.clear();
        self.blocks_in_a_row = 0;
        if index == root.len() {
            return Ok(());
        }
        self.path.push((root.clone(), index));
        self.descend(key)
    }
}
