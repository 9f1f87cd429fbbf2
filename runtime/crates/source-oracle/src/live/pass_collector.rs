//! Collects a pass's rows as they are fetched: joins their fragments, and fails if the pass cannot
//! be trusted.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use cdc_core::RESYNC;
use oracle::Row;

use super::coverage::RedoGap;
use super::cursor::RedoCursor;
use super::errors::{ErrorAction, TransientError};
use super::fetched_row::{CSF, FetchedRow, RowBuffer};
use super::miner::gap_error;
use crate::assembler::{MAX_STATEMENT_BYTES, TransactionAssembler, shows_lost_redo};
use crate::mined_row::{Operation, Xid};

pub struct PassCollector<'s> {
    assembler: &'s TransactionAssembler,
    /// The pass's floor: the redo below it was read from archived logs.
    floor: u64,
    /// The first fragment of a row that continues, and the text so far.
    unfinished: Option<(Vec<u8>, Vec<u8>)>,
    /// The open transactions that have changed a captured table.
    writers: HashSet<Xid>,
    rows: PassRows,
}

pub struct PassRows {
    pub buffered: RowBuffer,
    /// The cursor after the pass.
    pub cursor: RedoCursor,
    /// The row number and SCN of each commit whose SCN is lower than that of every later one.
    pub lowest_commits: Vec<(u64, u64)>,
}

impl<'s> PassCollector<'s> {
    pub fn new(
        folder: &Path,
        cursor: &RedoCursor,
        assembler: &'s TransactionAssembler,
        floor: u64,
    ) -> Self {
        let writers = assembler.open_transactions().filter(|(_, open)| !open.entries.is_empty());
        let (buffered, cursor) = (RowBuffer::new(folder), cursor.clone());
        Self {
            assembler,
            floor,
            unfinished: None,
            writers: writers.map(|(xid, _)| *xid).collect(),
            rows: PassRows { buffered, cursor, lowest_commits: Vec::new() },
        }
    }

    pub fn add(&mut self, row: &Row) -> Result<()> {
        let (fragment, continues) =
            (FetchedRow::of(row)?, row.get::<_, Option<u8>>(CSF)? == Some(1));
        let (first, mut text) = match self.unfinished.take() {
            None if !continues => return self.add_complete(&fragment),
            None => (FetchedRow { sql_redo: &[], ..fragment }.pack()?, Vec::new()),
            Some(unfinished) => unfinished,
        };
        let first_row = FetchedRow::unpack(&first)?;
        ensure!(
            (first_row.xid, first_row.operation_code) == (fragment.xid, fragment.operation_code),
            incomplete_statement_error()
        );
        text.extend(fragment.sql_redo);
        ensure!(
            text.len() <= MAX_STATEMENT_BYTES,
            "a statement on {} at SCN {} is larger than 128 MiB; take it out of `tables`",
            first_row.table_name,
            first_row.scn
        );
        if fragment.has_address() {
            self.rows.cursor.raise(fragment.scn, fragment.thread, fragment.rs_id);
        }
        if continues {
            self.unfinished = Some((first, text));
            return Ok(());
        }
        self.add_complete(&FetchedRow { sql_redo: &text, ..first_row })
    }

    pub fn finish(self) -> Result<PassRows> {
        ensure!(self.unfinished.is_none(), incomplete_statement_error());
        Ok(self.rows)
    }

    fn add_complete(&mut self, row: &FetchedRow) -> Result<()> {
        let (without_sql, scn) = (row.without_sql(), row.scn);
        if shows_lost_redo(&without_sql) {
            bail!(gap_error(&RedoGap {
                scn,
                text: format!("redo is missing or corrupt at SCN {scn}")
            }));
        }
        let is_captured = match without_sql.operation {
            Operation::Commit => self.writers.remove(&without_sql.xid()?),
            Operation::Start | Operation::Rollback | Operation::ReplicationMarker => false,
            Operation::Internal | Operation::SelectForUpdate => false,
            _ if self.assembler.catalog.table_of(&without_sql).is_none() => false,
            _ => {
                self.writers.insert(without_sql.xid()?);
                true
            }
        };
        if row.has_address() {
            self.rows.cursor.raise(scn, row.thread, row.rs_id);
        } else if is_captured && scn < self.floor {
            bail!("LogMiner gives a change at SCN {scn} with no place in the log; {RESYNC}");
        } else if is_captured {
            let waits = format!(
                "LogMiner gives a change at SCN {scn} with no place in the log, so it waits for the \
                 archived copy (ALTER SYSTEM ARCHIVE LOG CURRENT)"
            );
            bail!(TransientError(ErrorAction::Wait, waits));
        } else if without_sql.operation != Operation::Commit {
            return Ok(());
        }
        let PassRows { buffered, lowest_commits, .. } = &mut self.rows;
        if without_sql.operation == Operation::Commit && row.has_address() {
            while lowest_commits.pop_if(|(_, earlier)| *earlier >= scn).is_some() {}
            lowest_commits.push((buffered.count, scn));
        }
        buffered.push(row)
    }
}

fn incomplete_statement_error() -> TransientError {
    TransientError(
        ErrorAction::Retry,
        "LogMiner gave only a part of a statement. Ask Oracle's support".into(),
    )
}
