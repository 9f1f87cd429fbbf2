//! Buffers a transaction's rows in order: the newest in memory, and the others in blocks on disk.

use std::borrow::Cow;
use std::ops::{Deref, Range};
use std::sync::Arc;

use anyhow::Result;
use cdc_core::spill::{Block, SpillFile};
use serde::{Deserialize, Serialize};

use crate::mined_row::{Operation, RowId};
use crate::table::CapturedTable;

const BLOCK_BYTES: usize = 64 << 10;
/// Undoing reads a block back, so there is room for more than two.
const MEMORY_BYTES: usize = 4 * BLOCK_BYTES;

/// A row of a captured table, with its whole text, not yet decoded.
#[derive(Clone)]
pub struct RedoEntry {
    pub table: Arc<CapturedTable>,
    pub operation: Operation,
    pub scn: u64,
    pub row_id: Option<RowId>,
    pub sql: Vec<u8>,
    /// Its statement is known to end here.
    pub closed: bool,
    pub fault: Option<EntryFault>,
}

/// Why an entry cannot be delivered as it stands.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum EntryFault {
    Unsupported,
    ColumnsMoved,
    LayoutUnknown,
    PartitionDdl,
    LobUndone,
    /// Like `LobUndone`, but the entry's text names the row, and only its LOBs are uncertain.
    LobsUncertain,
}

impl EntryFault {
    pub fn cause(self) -> &'static str {
        match self {
            Self::Unsupported => {
                "LogMiner cannot decode changes to this table. It may have a BOOLEAN, JSON, VECTOR \
                 or BFILE column, or a name of more than 30 characters; change that, or take it \
                 out of `tables`"
            }
            Self::ColumnsMoved => {
                "a column was dropped, and no TABLE line gives the new definition"
            }
            Self::LayoutUnknown => {
                "the table was altered after this change and before the pipeline's first run, so \
                 its columns of that time are not known"
            }
            Self::PartitionDdl => {
                "partition DDL added or removed rows, and the redo does not say which"
            }
            Self::LobUndone | Self::LobsUncertain => {
                "some of the writes to a LOB were rolled back, and the redo does not say which"
            }
        }
    }
}

#[derive(Serialize, Deserialize)]
struct SpilledEntry<'a> {
    table: usize,
    operation: u16,
    scn: u64,
    row_id: Option<RowId>,
    #[serde(with = "serde_bytes")]
    sql: &'a [u8],
    closed: bool,
    fault: Option<EntryFault>,
}

/// Dereferences to the entries in memory. That slice is empty only if there are no entries at all.
#[derive(Default)]
pub struct EntryBuffer {
    newest: Vec<RedoEntry>,
    newest_bytes: usize,
    blocks: Vec<Block>,
    /// What the stored entries' table numbers stand for.
    tables: Vec<Arc<CapturedTable>>,
}

impl Deref for EntryBuffer {
    type Target = [RedoEntry];

    fn deref(&self) -> &[RedoEntry] {
        &self.newest
    }
}

fn size(entry: &RedoEntry) -> usize {
    size_of::<RedoEntry>() + entry.sql.len()
}

impl EntryBuffer {
    pub fn push(&mut self, entry: RedoEntry) {
        self.newest_bytes += size(&entry);
        // Growing from none in small steps would cost more than the rows do.
        self.newest.reserve(16_usize.saturating_sub(self.newest.len()).max(1));
        self.newest.push(entry);
    }

    pub fn last_mut(&mut self) -> Option<&mut RedoEntry> {
        self.newest.last_mut()
    }

    pub fn remove(&mut self, range: Range<usize>) -> Result<Vec<RedoEntry>> {
        let removed: Vec<RedoEntry> = self.newest.drain(range).collect();
        self.newest_bytes -= removed.iter().map(size).sum::<usize>();
        if self.newest_bytes < BLOCK_BYTES {
            self.reload()?;
        }
        Ok(removed)
    }

    pub fn should_spill(&self) -> bool {
        self.newest_bytes > MEMORY_BYTES
    }

    /// Moves the older entries to disk. Call it only if [`Self::should_spill`].
    pub fn spill(&mut self, spill: &SpillFile) -> Result<()> {
        let (mut count, mut block) = (0, Vec::new());
        while self.newest_bytes - size(&self.newest[count]) >= BLOCK_BYTES {
            let entry = &self.newest[count];
            let RedoEntry { ref table, operation, scn, row_id, ref sql, closed, fault } = *entry;
            let known = self.tables.iter().rposition(|known| Arc::ptr_eq(known, table));
            let table = known.unwrap_or_else(|| {
                self.tables.push(table.clone());
                self.tables.len() - 1
            });
            let stored = SpilledEntry {
                table,
                operation: operation.code(),
                scn,
                row_id,
                sql,
                closed,
                fault,
            };
            block = postcard::to_extend(&stored, block)?;
            (self.newest_bytes, count) = (self.newest_bytes - size(entry), count + 1);
            if block.len() >= MEMORY_BYTES {
                self.blocks.push(spill.store(&std::mem::take(&mut block))?);
            }
        }
        self.blocks.extend((!block.is_empty()).then(|| spill.store(&block)).transpose()?);
        self.newest.drain(..count);
        Ok(())
    }

    /// Brings the newest block back into memory, and says whether there was one.
    pub fn reload(&mut self) -> Result<bool> {
        let Some(block) = self.blocks.pop() else { return Ok(false) };
        let older = self.read(&block)?;
        self.newest_bytes += older.iter().map(size).sum::<usize>();
        self.newest.splice(..0, older);
        Ok(true)
    }

    /// All entries, oldest first, a block at a time.
    pub fn runs(&self) -> impl Iterator<Item = Result<Cow<'_, [RedoEntry]>>> {
        let stored = self.blocks.iter().map(|block| self.read(block).map(Cow::Owned));
        stored.chain([Ok(Cow::Borrowed(&self.newest[..]))])
    }

    fn read(&self, block: &Block) -> Result<Vec<RedoEntry>> {
        let (bytes, mut entries) = (block.read()?, Vec::new());
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            let stored;
            (stored, rest) = postcard::take_from_bytes(rest)?;
            let SpilledEntry { table, operation, scn, row_id, sql, closed, fault } = stored;
            let (table, operation) = (self.tables[table].clone(), operation.into());
            entries.push(RedoEntry {
                table,
                operation,
                scn,
                row_id,
                sql: sql.into(),
                closed,
                fault,
            });
        }
        Ok(entries)
    }
}
