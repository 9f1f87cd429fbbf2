//! Stores the batches since the checkpoint, for a source that could not produce the same ones again.
//!
//! Each batch is stored before a target keeps it, with the source's notes as of its end. After a
//! crash the batches are sent again unchanged, so a sink that is ahead has each whole or not at all.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Context, Result};
use cdc_core::delta::StateDelta;
use cdc_core::event::{Batch, BatchEnd, SourceNotes};
use lz4_flex::block::{compress_prepend_size, decompress_size_prepended};
use plugin_sdk::{Head, TableName};
use redb::{ReadableTable, TableDefinition, WriteTransaction};
use serde::{Deserialize, Serialize};

use crate::{Store, row_cache};

/// By sequence, a `BacklogEntry` as JSON.
pub(super) const BATCHES: TableDefinition<u64, &str> = TableDefinition::new("backlog");
/// By sequence and number, pieces of JSON Lines. Each is its length in four bytes, then an LZ4 block.
pub(super) const PIECES: TableDefinition<(u64, u32), &[u8]> = TableDefinition::new("backlog-lz4");
pub(super) const NOTES: TableDefinition<&str, &str> = TableDefinition::new("source-notes");
const BATCH_ENDS: &str = "batch-ends";

#[derive(Serialize, Deserialize)]
pub struct BacklogEntry {
    #[serde(rename = "mark")]
    pub batch_end: BatchEnd,
    pub silent: bool,
    pub split: bool,
    /// The tables whose shapes are in the batch.
    pub shaped: Vec<TableName>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub outdated: Vec<TableName>,
}

pub struct Backlog(pub Store);

/// A batch in the form in which it is stored, so that the batch itself can go on meanwhile.
pub struct EncodedBatch {
    sequence: u64,
    entry: String,
    blocks: Vec<Vec<u8>>,
    notes: SourceNotes,
    cache_writes: Option<Arc<StateDelta>>,
}

impl EncodedBatch {
    pub fn new(batch: &Batch) -> Result<Self> {
        let Batch { batch_end, events, silent, split, notes, outdated, cache_writes, .. } = batch;
        let entry = BacklogEntry {
            batch_end: batch_end.clone(),
            silent: *silent,
            split: *split,
            shaped: events.shapes().iter().map(|shape| shape.name.clone()).collect(),
            outdated: outdated.clone(),
        };
        let blocks = events.pieces().map(|piece| Ok(compress_prepend_size(piece?.as_bytes())));
        Ok(Self {
            sequence: batch_end.sequence,
            entry: serde_json::to_string(&entry)?,
            blocks: blocks.collect::<Result<_>>()?,
            notes: notes.clone(),
            cache_writes: cache_writes.clone(),
        })
    }
}

impl Backlog {
    /// Stores the batches in one transaction.
    pub fn append(&self, batches: &[EncodedBatch]) -> Result<()> {
        self.0.write(|transaction| {
            for EncodedBatch { sequence, entry, blocks, notes, cache_writes } in batches {
                cache_writes
                    .iter()
                    .try_for_each(|delta| row_cache::store_in(transaction, delta))?;
                transaction.open_table(BATCHES)?.insert(sequence, &**entry)?;
                let mut pieces = transaction.open_table(PIECES)?;
                for (number, block) in (0..).zip(blocks) {
                    pieces.insert((*sequence, number), &**block)?;
                }
                let mut table = transaction.open_table(NOTES)?;
                for (key, value) in notes {
                    match value.is_empty() {
                        true => table.remove(&**key)?,
                        false => table.insert(&**key, &**value)?,
                    };
                }
            }
            Ok(())
        })
    }

    pub fn batches(&self) -> Result<Vec<BacklogEntry>> {
        self.0.read_table(BATCHES, |table| {
            table.iter()?.map(|entry| Ok(serde_json::from_str(entry?.1.value())?)).collect()
        })
    }

    pub fn read(&self, sequence: u64, mut visit: impl FnMut(&str) -> Result<()>) -> Result<()> {
        self.0.read_table(PIECES, |table| {
            table.range((sequence, 0)..=(sequence, u32::MAX))?.try_for_each(|entry| {
                let piece = decompress_size_prepended(entry?.1.value())
                    .with_context(|| self.0.damaged())?;
                str::from_utf8(&piece)?.split_terminator('\n').try_for_each(&mut visit)
            })
        })
    }

    /// For notes that come with no batch.
    pub fn put_notes(&self, notes: &SourceNotes) -> Result<()> {
        self.0.write(|transaction| {
            let mut table = transaction.open_table(NOTES)?;
            notes
                .iter()
                .try_for_each(|(key, value)| Ok(table.insert(&**key, &**value).map(drop)?))
        })
    }

    pub fn notes(&self) -> Result<SourceNotes> {
        self.0.read_table(NOTES, |table| {
            let entries = table.iter()?.map(|entry| {
                let (key, value) = entry?;
                Ok((key.value().to_owned(), value.value().to_owned()))
            });
            entries.collect()
        })
    }
}

impl Store {
    /// Where a source with no backlog must end its batches when it gives them again.
    pub fn batch_ends(&self) -> Result<Vec<BatchEnd>> {
        Ok(self.get(BATCH_ENDS)?.unwrap_or_default())
    }

    /// Also forgets those that the checkpoint covers.
    pub fn add_batch_end(&self, batch_end: &BatchEnd) -> Result<()> {
        let (mut ends, checkpoint) = (self.batch_ends()?, self.checkpoint()?.unwrap_or_default());
        ends.retain(|end| end.sequence > checkpoint.sequence() && end != batch_end);
        ends.push(batch_end.clone());
        self.put(BATCH_ENDS, &ends)
    }
}

/// Removes the batches that a checkpoint covers.
pub(super) fn trim(transaction: &WriteTransaction, sequence: u64) -> Result<()> {
    transaction.open_table(BATCHES)?.retain_in(..=sequence, |_, _| false)?;
    Ok(transaction.open_table(PIECES)?.retain_in(..=(sequence, u32::MAX), |_, _| false)?)
}

/// Takes these tables' events out of every batch.
pub(super) fn remove_tables(
    transaction: &WriteTransaction,
    tables: &BTreeSet<TableName>,
) -> Result<()> {
    let mut pieces = transaction.open_table(PIECES)?;
    let keys = pieces.iter()?.map(|entry| Ok(entry?.0.value())).collect::<Result<Vec<_>>>()?;
    for key in keys {
        let block = pieces.get(key)?.context("a piece of the backlog is gone")?;
        let (piece, mut kept) = (decompress_size_prepended(block.value())?, String::new());
        drop(block);
        for line in str::from_utf8(&piece)?.split_terminator('\n') {
            let Head { schema, table, .. } = Head::parse(line)?;
            if !tables.contains(&TableName::new(&schema, &table)) {
                kept.extend([line, "\n"]);
            }
        }
        pieces.insert(key, &*compress_prepend_size(kept.as_bytes()))?;
    }
    let mut batches = transaction.open_table(BATCHES)?;
    let entries = batches.iter()?.map(|entry| Ok(serde_json::from_str(entry?.1.value())?));
    for mut entry in entries.collect::<Result<Vec<BacklogEntry>>>()? {
        entry.shaped.retain(|name| !tables.contains(name));
        entry.outdated.retain(|name| !tables.contains(name));
        batches.insert(entry.batch_end.sequence, &*serde_json::to_string(&entry)?)?;
    }
    Ok(())
}
