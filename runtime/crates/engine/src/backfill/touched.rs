//! Remembers which rows of a table the live run has written since its expected rows were read.

use anyhow::{Result, bail};
use cdc_core::event::{Spool, TableShapes};
use cdc_core::spill::SpillMap;
use cdc_sink_kit::compaction::first_missing_column;
use plugin_sdk::{Event, Op, Row, compact};
use serde::{Deserialize, Serialize};

use super::compare::{Comparison, digest};
use super::expected::TableSnapshot;

const FILTER_WORDS: usize = 1 << 16;

/// A change has made a comparison useless, and the table must be compared again.
#[derive(Debug, thiserror::Error)]
#[error("the table has changed while it was compared")]
pub struct Outdated;

/// By the digest of a row's key in the target. That of a keyless table is its whole row.
pub struct TouchedRows {
    rows: SpillMap,
    /// A bit for each digest's remainder, which spares most lookups.
    filter: Vec<u64>,
    /// For a keyless table: its changes, and the rows that they have added less those removed.
    pub changes: Spool,
    pub added: i64,
}

#[derive(Default, Serialize, Deserialize)]
pub struct TouchedRow {
    /// As the latest change had it. In a table with a key, only that key.
    pub json: String,
    /// How often it was written, and how often removed.
    pub written: u64,
    pub removed: u64,
    pub exists: bool,
    /// A change has left some of its columns as they were.
    pub is_partial: bool,
    /// For a keyless table, how many extra rows of this value the comparison has found.
    pub extra: u64,
}

impl TouchedRows {
    pub fn new(table: &TableSnapshot) -> Self {
        let changes = Spool::new(table.folder.as_path().into());
        Self {
            rows: SpillMap::new(&table.folder),
            filter: vec![0; FILTER_WORDS],
            changes,
            added: 0,
        }
    }

    pub fn get(&self, digest: u128) -> Result<Option<TouchedRow>> {
        let (word, bit) = filter_bit(digest);
        if self.filter[word] & bit == 0 {
            return Ok(None);
        }
        let stored = self.rows.get(&format!("{digest:x}"))?;
        Ok(stored.map(|json| serde_json::from_slice(&json)).transpose()?)
    }

    pub fn put(&mut self, digest: u128, row: &TouchedRow) -> Result<()> {
        let (word, bit) = filter_bit(digest);
        self.filter[word] |= bit;
        self.rows.put(format!("{digest:x}"), serde_json::to_vec(row)?)
    }

    /// Takes the table's next events. `on_row` gets the digest of each row in them.
    pub fn add(
        &mut self,
        events: &Spool,
        comparison: &Comparison,
        mut on_row: impl FnMut(u128),
    ) -> Result<()> {
        let shape = &comparison.table.shape;
        for piece in events.pieces() {
            for line in compact::lines(&piece?) {
                let event = Event::parse_checked(line)?;
                match event.op {
                    Op::Shape if TableShapes::without_ddl_marks(&event.shape()?) == *shape => {
                        continue;
                    }
                    Op::Shape | Op::Truncate => bail!(Outdated),
                    _ if shape.key.is_empty() => self.changes.push_line(line)?,
                    _ => {}
                }
                let lacks_columns = |row: &Row| first_missing_column(shape, row).is_some();
                if shape.key.is_empty()
                    && event.before.iter().chain(&event.after).any(lacks_columns)
                {
                    bail!(Outdated);
                }
                let is_partial = event.op == Op::Update
                    && event.after.iter().any(|row| shape.first_absent(row).is_some());
                for (row, exists) in [(event.before, false), (event.after, true)] {
                    let Some(mut row) = row else { continue };
                    row.retain(|name| {
                        shape.key.is_empty() || shape.key.iter().any(|key| key == name)
                    });
                    let json = row.to_json();
                    let digest = digest(&comparison.comparable_row(&json)?.key);
                    let mut touched =
                        TouchedRow { json, exists, ..self.get(digest)?.unwrap_or_default() };
                    *(if exists { &mut touched.written } else { &mut touched.removed }) += 1;
                    touched.is_partial |= is_partial;
                    self.added += if exists { 1 } else { -1 };
                    self.put(digest, &touched)?;
                    on_row(digest);
                }
            }
        }
        Ok(())
    }

    /// Gives every row so far, and forgets them.
    pub fn drain(
        &mut self,
        table: &TableSnapshot,
        mut visit: impl FnMut(TouchedRow) -> Result<()>,
    ) -> Result<()> {
        std::mem::replace(&mut self.rows, SpillMap::new(&table.folder)).for_each(|_, json| {
            visit(serde_json::from_slice(json)?).map(|()| std::ops::ControlFlow::Continue(()))
        })
    }
}

fn filter_bit(digest: u128) -> (usize, u64) {
    ((digest >> 64) as usize % FILTER_WORDS, 1 << (digest % 64))
}
