//! Reads a run, which is an immutable sorted list of writes, in memory or in a file.

use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Error, Result};
use bytes::Bytes;

use super::block::Block;
use super::cache::BlockCaches;
use super::run_writer::{CHECKSUM_BYTES, Place, Summary, checksum};
use super::{HashedKey, filter};
use crate::error::{Unreadable, disk_error};

pub struct Run {
    pub(super) contents: Contents,
    pub(super) summary: Summary,
    pub(super) root: Block,
    filter: Bytes,
}

pub(super) struct Contents {
    location: Location,
    pub length: u64,
    /// The state folder, for messages.
    folder: Arc<Path>,
}

enum Location {
    /// Its blocks are not verified again at each read.
    Memory(Bytes),
    File {
        file: File,
        id: u64,
        caches: Arc<BlockCaches>,
    },
}

impl Run {
    pub fn in_memory(bytes: Bytes, folder: Arc<Path>) -> Result<Self> {
        Self::open(Contents {
            length: bytes.len() as u64,
            location: Location::Memory(bytes),
            folder,
        })
    }

    pub(super) fn in_file(
        file: File,
        id: u64,
        caches: Arc<BlockCaches>,
        folder: Arc<Path>,
    ) -> Result<Self> {
        let length = file.metadata().with_context(|| disk_error("read", &folder))?.len();
        Self::open(Contents { location: Location::File { file, id, caches }, length, folder })
    }

    fn open(contents: Contents) -> Result<Self> {
        let damaged = || contents.damaged();
        let length = Place::BYTES as u64;
        let offset = contents.length.checked_sub(length).ok_or_else(damaged)?;
        let place =
            Place::from_bytes(&contents.read(Place { offset, length })?).ok_or_else(damaged)?;
        let summary: Summary =
            postcard::from_bytes(&contents.read_part(place)?).map_err(|_| damaged())?;
        let root = Block::new(contents.read_part(summary.root)?).ok_or_else(damaged)?;
        let filter = contents.read_part(summary.filter)?;
        Ok(Self { contents, summary, root, filter })
    }

    /// `None` if it does not touch the key, and `Some(None)` if it removes it.
    #[inline]
    pub(super) fn get(&self, key: HashedKey) -> Result<Option<Option<Bytes>>> {
        let written =
            if filter::may_contain(&self.filter, key.hash) { self.find(key.bytes)? } else { None };
        Ok(written.or_else(|| self.summary.cleared.end_around(key.bytes).map(|_| None)))
    }

    fn find(&self, key: &[u8]) -> Result<Option<Option<Bytes>>> {
        let (mut block, mut below) = (&self.root, None);
        for level in (0..self.summary.depth).rev() {
            let Some(place) = child(block, block.lower_bound(key)) else { return Ok(None) };
            block = below.insert(self.block(place, level)?);
        }
        let found = block.entry(block.lower_bound(key)).filter(|(found, _)| *found == key);
        Ok(found.map(|(_, value)| value.map(|value| block.share(value))))
    }

    /// Data blocks have level 0.
    pub(super) fn block(&self, place: Place, level: usize) -> Result<Block> {
        let read = || self.contents.to_block(self.contents.read(place)?, place);
        match &self.contents.location {
            Location::Memory(_) => read(),
            Location::File { id, caches, .. } => {
                (if level == 0 { &caches.data } else { &caches.index })
                    .get((*id, place.offset), read)
            }
        }
    }

    /// About how many of its entries come before the key, as its index tells.
    pub(super) fn rank(&self, key: &[u8]) -> Result<u64> {
        let (mut block, mut rank, mut entries) =
            (self.root.clone(), 0.0, self.summary.entries as f64);
        for level in (0..=self.summary.depth).rev() {
            let index = block.lower_bound(key);
            entries /= block.len().max(1) as f64;
            rank += entries * index as f64;
            let Some(place) = child(&block, index).filter(|_| level > 0) else { break };
            block = self.block(place, level - 1)?;
        }
        Ok(rank.round() as u64)
    }

    pub fn is_in_file(&self) -> bool {
        matches!(self.contents.location, Location::File { .. })
    }
}

/// The place of the block that an index block's entry stands for.
pub(super) fn child(block: &Block, index: usize) -> Option<Place> {
    Place::from_bytes(block.entry(index)?.1?)
}

impl Contents {
    pub fn read(&self, Place { offset, length }: Place) -> Result<Bytes> {
        let end = offset.checked_add(length).filter(|end| *end <= self.length);
        let end = end.ok_or_else(|| self.damaged())?;
        match &self.location {
            Location::Memory(bytes) => Ok(bytes.slice(offset as usize..end as usize)),
            Location::File { file, .. } => {
                let mut bytes = vec![0; length as usize];
                match file.read_exact_at(&mut bytes, offset) {
                    Err(error) if error.kind() == ErrorKind::UnexpectedEof => Err(self.damaged()),
                    read => read
                        .map(|()| bytes.into())
                        .with_context(|| disk_error("read", &self.folder)),
                }
            }
        }
    }

    /// `bytes` are those at `place`.
    pub fn to_block(&self, mut bytes: Bytes, place: Place) -> Result<Block> {
        match self.location {
            Location::Memory(_) => bytes.truncate(bytes.len().saturating_sub(CHECKSUM_BYTES)),
            Location::File { .. } => bytes = self.verify(bytes, place)?,
        }
        Block::new(bytes).ok_or_else(|| self.damaged())
    }

    fn read_part(&self, place: Place) -> Result<Bytes> {
        self.verify(self.read(place)?, place)
    }

    /// Takes the checksum off.
    fn verify(&self, mut bytes: Bytes, place: Place) -> Result<Bytes> {
        let intact =
            bytes.split_last_chunk().filter(|(part, sum)| **sum == checksum(part, place.offset));
        let (part, _) = intact.ok_or_else(|| self.damaged())?;
        bytes.truncate(part.len());
        Ok(bytes)
    }

    pub fn damaged(&self) -> Error {
        Unreadable::Damaged(self.folder.to_path_buf()).into()
    }
}
