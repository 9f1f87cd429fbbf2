//! Takes a pass's rows as they are fetched: joins their pieces, and refuses a pass that is unsound.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use cdc_core::RESYNC;
use oracle::Row;

use super::coverage::Hole;
use super::cursor::Cursor;
use super::faults::{Action, Doubt};
use super::miner::lost;
use super::staged::{CSF, Fetched, Staged};
use crate::decoder::{Decoder, MAX_STATEMENT_BYTES, shows_lost_redo};
use crate::row::{Operation, Xid};

pub struct Sifter<'s> {
    decoder: &'s Decoder,
    /// Of the pass: the redo below it was read from archived logs.
    floor: u64,
    /// The first piece of a row that goes on, and the text so far.
    unfinished: Option<(Vec<u8>, Vec<u8>)>,
    /// The open transactions that have changed a captured table.
    writers: HashSet<Xid>,
    sifted: Sifted,
}

pub struct Sifted {
    pub staged: Staged,
    /// After the pass.
    pub cursor: Cursor,
    /// The row number and SCN of each commit that no later one undercuts.
    pub lowest_commits: Vec<(u64, u64)>,
}

impl<'s> Sifter<'s> {
    pub fn new(folder: &Path, cursor: &Cursor, decoder: &'s Decoder, floor: u64) -> Self {
        let writers = decoder.open_transactions().filter(|(_, own)| !own.entries.is_empty());
        let (staged, cursor) = (Staged::new(folder), cursor.clone());
        Self {
            decoder,
            floor,
            unfinished: None,
            writers: writers.map(|(xid, _)| *xid).collect(),
            sifted: Sifted { staged, cursor, lowest_commits: Vec::new() },
        }
    }

    pub fn take(&mut self, row: &Row) -> Result<()> {
        let (piece, goes_on) = (Fetched::of(row)?, row.get::<_, Option<u8>>(CSF)? == Some(1));
        let (first, mut text) = match self.unfinished.take() {
            None if !goes_on => return self.whole(&piece),
            None => (Fetched { sql_redo: &[], ..piece }.pack()?, Vec::new()),
            Some(unfinished) => unfinished,
        };
        let begun = Fetched::unpack(&first)?;
        ensure!(
            (begun.xid, begun.operation_code) == (piece.xid, piece.operation_code),
            cut_short()
        );
        text.extend(piece.sql_redo);
        ensure!(
            text.len() <= MAX_STATEMENT_BYTES,
            "a statement on {} at SCN {} is larger than 128 MiB; take it out of `tables`",
            begun.table_name,
            begun.scn
        );
        if piece.has_address() {
            self.sifted.cursor.raise(piece.scn, piece.thread, piece.rs_id);
        }
        if goes_on {
            self.unfinished = Some((first, text));
            return Ok(());
        }
        self.whole(&Fetched { sql_redo: &text, ..begun })
    }

    pub fn finish(self) -> Result<Sifted> {
        ensure!(self.unfinished.is_none(), cut_short());
        Ok(self.sifted)
    }

    fn whole(&mut self, row: &Fetched) -> Result<()> {
        let (heading, scn) = (row.heading(), row.scn);
        if shows_lost_redo(&heading) {
            bail!(lost(&Hole { scn, text: format!("redo is missing or corrupt at SCN {scn}") }));
        }
        let is_captured = match heading.operation {
            Operation::Commit => self.writers.remove(&heading.xid()?),
            Operation::Start | Operation::Rollback | Operation::ReplicationMarker => false,
            Operation::Internal | Operation::SelectForUpdate => false,
            _ if self.decoder.catalog.table_of(&heading).is_none() => false,
            _ => {
                self.writers.insert(heading.xid()?);
                true
            }
        };
        if row.has_address() {
            self.sifted.cursor.raise(scn, row.thread, row.rs_id);
        } else if is_captured && scn < self.floor {
            bail!("LogMiner gives a change at SCN {scn} with no place in the log; {RESYNC}");
        } else if is_captured {
            let waits = format!(
                "LogMiner gives a change at SCN {scn} with no place in the log, so it waits for the \
                 archived copy (ALTER SYSTEM ARCHIVE LOG CURRENT)"
            );
            bail!(Doubt(Action::Wait, waits));
        } else if heading.operation != Operation::Commit {
            return Ok(());
        }
        let Sifted { staged, lowest_commits, .. } = &mut self.sifted;
        if heading.operation == Operation::Commit && row.has_address() {
            while lowest_commits.pop_if(|(_, own)| *own >= scn).is_some() {}
            lowest_commits.push((staged.count, scn));
        }
        staged.push(row)
    }
}

fn cut_short() -> Doubt {
    Doubt(Action::Retry, "LogMiner gave only a part of a statement. Ask Oracle's support".into())
}
