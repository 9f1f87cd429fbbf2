//! Groups LogMiner's rows into transactions, and buffers each until it commits or rolls back.

use anyhow::{Context, Result, bail, ensure};
use cdc_core::RESYNC;
use cdc_core::event::MAX_ROW_BYTES;
use cdc_core::spill::SpillFile;
use foldhash::HashMap;
use tracing::warn;

use crate::catalog::Catalog;
use crate::entries::{EntryFault, RedoEntry};
use crate::mined_row::{MinedRow, Operation, Xid, text};
use crate::redo::ddl;
use crate::redo::ddl::{Alteration, Ddl};
use crate::transaction::Transaction;

/// Hex digits double a value's size, and an update has two images.
pub const MAX_STATEMENT_BYTES: usize = 4 * MAX_ROW_BYTES;
const CORRUPT_BLOCK: u32 = 4;
const HOLE_IN_LOGS: u32 = 1291;
const SKIPPED_CORRUPTION: u32 = 1343;

/// Open transactions by undo slot; the newest is last.
type UndoSlots = HashMap<[u8; 4], Vec<(Xid, Transaction)>>;

pub struct TransactionAssembler {
    pub catalog: Catalog,
    pub spill: SpillFile,
    /// The open transactions of each container.
    open: Vec<(String, UndoSlots)>,
    /// The row whose text continues in the next one.
    unfinished: Option<PartialStatement>,
}

struct PartialStatement {
    scn: u64,
    operation: Operation,
    xid: String,
    sql: Vec<u8>,
}

pub struct CommittedTransaction {
    pub xid: Xid,
    pub scn: u64,
    /// The server's clock at the commit.
    pub time: String,
    pub transaction: Transaction,
}

impl TransactionAssembler {
    pub fn new(catalog: Catalog, spill: SpillFile) -> Self {
        Self { catalog, spill, open: Vec::new(), unfinished: None }
    }

    /// Adds the next row, in LogMiner's order. Returns the transaction that it commits, if any.
    pub fn feed(&mut self, mut row: MinedRow) -> Result<Option<CommittedTransaction>> {
        let scn = row.scn;
        ensure!(
            !shows_lost_redo(&row),
            "redo is missing or corrupt at SCN {scn}, so changes may be lost. Restore the archived \
             log and capture it again, or {RESYNC}"
        );
        if !self.join_fragments(&mut row)? {
            return Ok(None);
        }
        match row.operation {
            Operation::Start => self.transaction(&row)?.started = true,
            Operation::Commit => {
                let (time, closed) = (text(&row.timestamp).to_owned(), self.close(&row)?);
                return Ok(closed.map(|(xid, transaction)| CommittedTransaction {
                    xid,
                    scn,
                    time,
                    transaction,
                }));
            }
            // After a rollback to a savepoint, an online log can show one that ends nothing.
            Operation::Rollback if row.xid()?.is_partial() || !row.has_address() => {}
            Operation::Rollback | Operation::ReplicationMarker => drop(self.close(&row)?),
            Operation::SelectForUpdate => {}
            _ => self.buffer(row)?,
        }
        Ok(None)
    }

    pub fn open_transactions(&self) -> impl Iterator<Item = &(Xid, Transaction)> {
        self.open.iter().flat_map(|(_, slots)| slots.values()).flatten()
    }

    /// Drops the open transactions for which `keep` is false.
    pub fn retain(&mut self, mut keep: impl FnMut(Xid, &Transaction) -> bool) {
        for slot in self.open.iter_mut().flat_map(|(_, slots)| slots.values_mut()) {
            slot.retain(|(xid, transaction)| keep(*xid, transaction));
        }
    }

    /// Fails if the text of the latest statement is incomplete.
    pub fn check_finished(&self) -> Result<()> {
        match &self.unfinished {
            Some(PartialStatement { scn, .. }) => {
                bail!("the row at SCN {scn} has CSF=1, and the rest of its text is missing")
            }
            None => Ok(()),
        }
    }

    /// Puts the earlier fragments before the row's text, and says whether that is now complete.
    fn join_fragments(&mut self, row: &mut MinedRow) -> Result<bool> {
        let continues = |first: &mut PartialStatement| {
            first.operation == row.operation && first.xid == text(&row.xid)
        };
        if let Some(mut first) = self.unfinished.take_if(continues) {
            first.sql.append(&mut row.sql_redo);
            ensure!(
                first.sql.len() <= MAX_STATEMENT_BYTES,
                "the statement at SCN {} is larger than 128 MiB",
                first.scn
            );
            row.sql_redo = first.sql;
        }
        self.check_finished()?;
        if row.continues {
            let (xid, sql) = (text(&row.xid).to_owned(), std::mem::take(&mut row.sql_redo));
            self.unfinished =
                Some(PartialStatement { scn: row.scn, operation: row.operation, xid, sql });
        }
        Ok(!row.continues)
    }

    fn buffer(&mut self, mut row: MinedRow) -> Result<()> {
        let Some(table) = self.catalog.table_of(&row).cloned() else { return Ok(()) };
        let (sql, row_id) = (std::mem::take(&mut row.sql_redo), row.real_row_id());
        let mut entry = RedoEntry {
            table,
            operation: row.operation,
            scn: row.scn,
            row_id,
            sql,
            closed: false,
            fault: None,
        };
        match row.operation {
            Operation::Ddl if text(&row.info).starts_with("INTERNAL DDL") => return Ok(()),
            Operation::Ddl if !self.changes_rows(&mut entry)? => return Ok(()),
            Operation::Internal => {
                if !row.rollback {
                    self.transaction(&row)?.close_statement(&entry.table, row_id);
                }
                return Ok(());
            }
            Operation::Update
                if entry.sql.is_empty() && !row.rollback && entry.table.has_lobs() =>
            {
                if self.transaction(&row)?.close_statement(&entry.table, row_id) {
                    return Ok(());
                }
            }
            Operation::Other(_) => entry.fault = Some(EntryFault::Unsupported),
            _ if entry.sql.starts_with(b"/* No SQL_REDO for temporary tables") => return Ok(()),
            _ if row.status == Some(2)
                && self.catalog.positions_are_stale(&entry.table.shape.name) =>
            {
                entry.fault = Some(EntryFault::ColumnsMoved);
            }
            _ if row.status == Some(2)
                && entry.table.definition.since_scn.is_some_and(|since| row.scn < since)
                && memchr::memmem::find(&entry.sql, b"\"COL ").is_some() =>
            {
                entry.fault = Some(EntryFault::LayoutUnknown);
            }
            _ => {}
        }
        let transaction = self.transaction(&row)?;
        if row.rollback {
            transaction.undo(entry)?;
        } else {
            transaction.push(entry);
        }
        if !transaction.entries.should_spill() {
            return Ok(());
        }
        let spill = self.spill.clone();
        self.transaction(&row)?.entries.spill(&spill)
    }

    /// Records a DDL statement, and says whether its commit must be delivered.
    fn changes_rows(&mut self, entry: &mut RedoEntry) -> Result<bool> {
        let name = &entry.table.shape.name;
        let sql = String::from_utf8(std::mem::take(&mut entry.sql)).ok();
        match ddl::classify(
            &sql.with_context(|| format!("DDL on {name} at SCN {} is not UTF-8", entry.scn))?,
        ) {
            Ddl::Truncate => return Ok(true),
            Ddl::MovesRows => entry.fault = Some(EntryFault::PartitionDdl),
            Ddl::Alters(alterations) => {
                if alterations.contains(&Alteration::DropTable) {
                    warn!("{name} was dropped at SCN {}; its targets keep their rows", entry.scn);
                }
                alterations
                    .into_iter()
                    .for_each(|alteration| self.catalog.record_ddl(name, alteration));
            }
        }
        Ok(entry.fault.is_some())
    }

    /// The row's transaction, which is opened if need be.
    pub fn transaction(&mut self, row: &MinedRow) -> Result<&mut Transaction> {
        let xid = row.xid()?;
        let slot = self.slots(row).entry(xid.slot()).or_default();
        let index = find_in_slot(slot, xid).unwrap_or_else(|| {
            slot.push((xid, Transaction::new(row.scn)));
            slot.len() - 1
        });
        let (_, transaction) = &mut slot[index];
        transaction.first_scn = transaction.first_scn.min(row.scn);
        Ok(transaction)
    }

    fn slots(&mut self, row: &MinedRow) -> &mut UndoSlots {
        let container = text(&row.src_con_name);
        let index = self.open.iter().position(|(name, _)| name == container).unwrap_or_else(|| {
            self.open.push((container.into(), UndoSlots::default()));
            self.open.len() - 1
        });
        &mut self.open[index].1
    }

    fn close(&mut self, row: &MinedRow) -> Result<Option<(Xid, Transaction)>> {
        let xid = row.xid()?;
        let slot = self.slots(row).get_mut(&xid.slot());
        Ok(slot.and_then(|slot| find_in_slot(slot, xid).map(|index| slot.remove(index))))
    }
}

pub fn shows_lost_redo(row: &MinedRow) -> bool {
    row.operation == Operation::MissingScn
        || [CORRUPT_BLOCK, HOLE_IN_LOGS, SKIPPED_CORRUPTION].contains(&row.status.unwrap_or(0))
}

fn find_in_slot(slot: &[(Xid, Transaction)], xid: Xid) -> Option<usize> {
    slot.iter().rposition(|(open, _)| *open == xid || xid.is_partial())
}
