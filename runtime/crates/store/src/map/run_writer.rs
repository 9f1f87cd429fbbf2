//! Writes a run: its blocks, the tree of index blocks above them, its filter and its summary.
//!
//! Each of these parts is followed by a checksum. An index entry has the last key of the block below
//! it, and that block's [`Place`]. The run ends with the summary's place.

use std::io::Write;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::block::BlockBuilder;
use super::ranges::KeyRanges;
use super::{HashedKey, filter};

/// A read of one key reads and verifies a whole block.
const BLOCK_BYTES: usize = 2000;
pub const CHECKSUM_BYTES: usize = size_of::<u64>();

/// Where a part lies in its run. The length counts its checksum.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Place {
    pub offset: u64,
    pub length: u64,
}

/// Stored with postcard, so its fields and their order are part of the format.
#[derive(Default, Serialize, Deserialize)]
pub struct Summary {
    pub root: Place,
    /// How many levels of index blocks there are.
    pub depth: usize,
    pub filter: Place,
    pub entries: u64,
    /// How many of the entries remove their key.
    pub removals: u64,
    pub first_key: Vec<u8>,
    /// What it clears in the older runs.
    pub cleared: KeyRanges,
}

pub struct RunWriter<W> {
    out: Output<W>,
    /// The open block of each level, from the data blocks up.
    levels: Vec<BlockBuilder>,
    filter: Vec<u8>,
    summary: Summary,
}

struct Output<W> {
    writer: W,
    offset: u64,
}

impl Place {
    pub const BYTES: usize = size_of::<u128>();

    fn to_bytes(self) -> [u8; Self::BYTES] {
        (u128::from(self.length) << 64 | u128::from(self.offset)).to_le_bytes()
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let both = u128::from_le_bytes(bytes.try_into().ok()?);
        Some(Self { offset: both as u64, length: (both >> 64) as u64 })
    }
}

/// It takes in the offset, so that a part which lies in another's place fails too.
pub fn checksum(part: &[u8], offset: u64) -> [u8; CHECKSUM_BYTES] {
    (xxh3_64(part) ^ offset).to_le_bytes()
}

impl<W: Write> RunWriter<W> {
    /// `most_entries` sizes the filter.
    pub fn new(writer: W, most_entries: u64) -> Self {
        Self {
            out: Output { writer, offset: 0 },
            levels: vec![BlockBuilder::default()],
            filter: filter::with_room_for(most_entries),
            summary: Summary::default(),
        }
    }

    /// The keys must ascend.
    pub fn push(&mut self, key: HashedKey, value: Option<&[u8]>) -> Result<()> {
        if self.summary.entries == 0 {
            self.summary.first_key = key.bytes.into();
        }
        self.summary.entries += 1;
        self.summary.removals += u64::from(value.is_none());
        filter::insert(&mut self.filter, key.hash);
        self.levels[0].push((key.bytes, value));
        let mut level = 0;
        // With long keys, index blocks of one entry would make a tree with no top.
        while self.levels[level].bytes() >= BLOCK_BYTES && self.levels[level].len() > level.min(1) {
            self.close_block(level)?;
            level += 1;
        }
        Ok(())
    }

    pub fn finish(mut self, cleared: KeyRanges) -> Result<W> {
        let depth = self.levels.len() - 1;
        for level in 0..depth {
            if self.levels[level].len() > 0 {
                self.close_block(level)?;
            }
        }
        let root = self.levels[depth].finish(|block| self.out.write(block))?;
        let filter = self.out.write(&self.filter)?;
        let summary = Summary { root, depth, filter, cleared, ..self.summary };
        let place = self.out.write(&postcard::to_stdvec(&summary)?)?;
        self.out.writer.write_all(&place.to_bytes())?;
        Ok(self.out.writer)
    }

    fn close_block(&mut self, level: usize) -> Result<()> {
        let key = self.levels[level].last_key().to_vec();
        let place = self.levels[level].finish(|block| self.out.write(block))?;
        if self.levels.len() == level + 1 {
            self.levels.push(BlockBuilder::default());
        }
        self.levels[level + 1].push((&key, Some(&place.to_bytes())));
        Ok(())
    }
}

impl<W: Write> Output<W> {
    fn write(&mut self, part: &[u8]) -> Result<Place> {
        let place = Place { offset: self.offset, length: (part.len() + CHECKSUM_BYTES) as u64 };
        self.writer.write_all(part)?;
        self.writer.write_all(&checksum(part, self.offset))?;
        self.offset += place.length;
        Ok(place)
    }
}
