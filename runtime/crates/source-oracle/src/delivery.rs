//! Turns a committed transaction into events, a bounded piece at a time.

use std::borrow::Cow;
use std::collections::BTreeSet;

use anyhow::{Result, anyhow};
use cdc_core::spill::SpillFile;
use plugin_sdk::TableName;

use crate::assembler::CommittedTransaction;
use crate::change_builder;
use crate::entries::RedoEntry;
use crate::events::EventWriter;
use crate::image::{RowChange, RowImage, ValueBuffer};
use crate::key_refresh::UntrustedTables;
use crate::mined_row::Operation;
use crate::raw::StorageFormat;
use crate::reorder::{may_conflict, reorder};
use crate::reread::{ChangeCompleter, Rereader};
use crate::sent_rows::SentRows;
use crate::spilled_netting::SpilledNetting;
use crate::table::CapturedTable;
use crate::unreadable_change::unreadable_change;

/// Counted by declared widths and not by the redo text, which DDL can change between two readings.
/// A restart relies on getting the same pieces.
const PIECE_BYTES: usize = 16 << 20;
const LOB_ROW_BYTES: usize = 8 << 10;
/// A statement that goes on past this is cut, and its LOBs are read again.
const LONGEST_PIECE_BYTES: usize = 4 * PIECE_BYTES;

/// Receives one transaction's changes.
pub trait ChangeConsumer: Rereader {
    /// False if a snapshot already holds this transaction's changes to the table.
    fn wants(&self, table: &CapturedTable) -> bool;

    /// False if a stored position counts this transaction's changes as decoded in one piece.
    fn accepts_pieces(&self) -> bool {
        true
    }

    /// Called before each piece, so that a large transaction does not hold up a shutdown.
    fn check_shutdown(&self) -> Result<()> {
        Ok(())
    }

    /// Called before each change. Says whether an earlier run has sent that change.
    fn was_sent(&mut self, table: &CapturedTable) -> Result<bool>;

    /// `event` is `None` for a change that turned out to need no event.
    fn send(&mut self, table: &CapturedTable, event: Option<&str>) -> Result<()>;
}

pub struct Delivery<'d, R> {
    pub commit: &'d CommittedTransaction,
    pub storage: &'d StorageFormat,
    pub spill: &'d SpillFile,
    pub writer: &'d mut EventWriter,
    pub consumer: &'d mut R,
    pub untrusted: UntrustedTables,
    pub sent: SentRows,
}

/// Cuts the entries that a consumer wants into pieces.
struct PieceReader<'t> {
    runs: Box<dyn Iterator<Item = Result<Cow<'t, [RedoEntry]>>> + 't>,
    run: Cow<'t, [RedoEntry]>,
    next: usize,
    /// The latest entry of the earlier pieces that named a LOB.
    locator: Option<RedoEntry>,
    may_cut: bool,
}

struct Piece<'t> {
    entries: Cow<'t, [RedoEntry]>,
    locator: Option<RedoEntry>,
    is_last: bool,
}

impl<R: ChangeConsumer> Delivery<'_, R> {
    pub fn run(mut self) -> Result<()> {
        let mut piece =
            PieceReader::new(self.commit, self.consumer.accepts_pieces()).next(self.consumer)?;
        if piece.entries.is_empty() {
            return Ok(());
        }
        self.writer.begin_transaction(self.commit)?;
        if !piece.is_last {
            drop(piece);
            match self.find_conflict_candidates()? {
                Some(candidates) => return self.send_in_pieces(&candidates),
                None => piece = PieceReader::new(self.commit, false).next(self.consumer)?,
            }
        }
        let (mut changes, mut values) = piece.decode(self.storage)?;
        let refreshes = self.untrusted.take_refreshes(&mut changes, &values);
        let mut changes = reorder(changes, &values)?;
        changes.extend(refreshes);
        self.send_all(changes, &mut values)
    }

    fn send_all(&mut self, changes: Vec<RowChange>, values: &mut ValueBuffer) -> Result<()> {
        // Fail before any of the changes is sent.
        for RowChange { table, reread_need, scn, after, .. } in &changes {
            if let Some(cause) = reread_need
                .required_cause()
                .filter(|_| after.is_some() && !self.consumer.can_reread(table))
            {
                return Err(unreadable_change(table, *scn, &anyhow!("{cause}")));
            }
        }
        changes.into_iter().try_for_each(|change| self.send(change, values))
    }

    /// Finds the tables in which two rows may have had one key. Returns `None` if the pieces depend
    /// on each other for values that cannot be read again.
    fn find_conflict_candidates(&mut self) -> Result<Option<BTreeSet<TableName>>> {
        let (mut pieces, mut candidates) = (PieceReader::new(self.commit, true), BTreeSet::new());
        let is_plain = |entry: &RedoEntry| {
            matches!(entry.operation, Operation::Insert | Operation::Delete)
                && !entry.table.definition.key_deferrable
        };
        loop {
            let piece = pieces.next(self.consumer)?;
            if !piece.entries.iter().all(is_plain) {
                let (changes, values) = piece.decode(self.storage)?;
                for change in changes.iter().filter(|change| !self.untrusted.has(change)) {
                    let is_candidate = may_conflict(change, &values);
                    candidates.extend(is_candidate.then(|| change.table.shape.name.clone()));
                    let can_reread = self.consumer.can_reread(&change.table);
                    let lacks = |after: &RowImage| after.iter().any(Option::is_none);
                    let moves_in_part =
                        change.changes_key(&values) && change.after.as_ref().is_some_and(lacks);
                    if !can_reread
                        && (moves_in_part || change.reread_need.required_cause().is_some())
                    {
                        return Ok(None);
                    }
                }
            }
            if piece.is_last {
                return Ok(Some(candidates));
            }
        }
    }

    fn send_in_pieces(&mut self, candidates: &BTreeSet<TableName>) -> Result<()> {
        let mut net = SpilledNetting::new(&self.spill.folder);
        if !candidates.is_empty() {
            self.for_each_piece(|_, changes, values| {
                let is_candidate =
                    |change: &&RowChange| candidates.contains(&change.table.shape.name);
                changes.iter().filter(is_candidate).try_for_each(|change| net.add(change, values))
            })?;
        }
        self.for_each_piece(|this, mut changes, values| {
            changes.retain(|change| !net.replaces(&change.table));
            this.send_all(changes, values)
        })?;
        net.for_each(|change, values| self.send(change, values))
    }

    fn for_each_piece(
        &mut self,
        mut visit: impl FnMut(&mut Self, Vec<RowChange>, &mut ValueBuffer) -> Result<()>,
    ) -> Result<()> {
        let (mut pieces, mut is_last) = (PieceReader::new(self.commit, true), false);
        while !is_last {
            let piece = pieces.next(self.consumer)?;
            let (mut changes, mut values) = piece.decode(self.storage)?;
            let refreshes = self.untrusted.take_refreshes(&mut changes, &values);
            changes.extend(refreshes);
            is_last = piece.is_last;
            drop(piece);
            visit(self, changes, &mut values)?;
        }
        Ok(())
    }

    fn send(&mut self, change: RowChange, values: &mut ValueBuffer) -> Result<()> {
        let (table, scn, length) = (change.table.clone(), change.scn, values.len());
        let (was_sent, is_refresh) = (self.consumer.was_sent(&table)?, self.untrusted.has(&change));
        let mut completer =
            ChangeCompleter { rereader: self.consumer, sent: &mut self.sent, values, is_refresh };
        if was_sent {
            completer.record_sent(&change);
            return Ok(());
        }
        let event = completer
            .complete(change)?
            .map(|change| self.writer.change(&change, values))
            .transpose()
            .map_err(|error| unreadable_change(&table, scn, &error))?;
        // Otherwise the values that were read again would pile up.
        values.truncate(length);
        self.consumer.send(&table, event)
    }
}

impl<'t> PieceReader<'t> {
    fn new(commit: &'t CommittedTransaction, may_cut: bool) -> Self {
        let runs = Box::new(commit.transaction.entries.runs());
        Self { runs, run: Cow::default(), next: 0, locator: None, may_cut }
    }

    fn next(&mut self, consumer: &impl ChangeConsumer) -> Result<Piece<'t>> {
        consumer.check_shutdown()?;
        let mut piece =
            Piece { entries: Cow::default(), locator: self.locator.clone(), is_last: false };
        let mut bytes = 0;
        loop {
            let Some(entry) = self.run.get(self.next) else {
                let Some(run) = self.runs.next() else {
                    return Ok(Piece { is_last: true, ..piece });
                };
                (self.run, self.next) = (run?, 0);
                // Most transactions are one small run in memory, which need not be copied.
                if let Cow::Borrowed(last) = self.run
                    && piece.entries.is_empty()
                    && last.iter().map(width).sum::<usize>() < PIECE_BYTES
                    && last.iter().all(|entry| consumer.wants(&entry.table))
                {
                    self.next = last.len();
                    return Ok(Piece { entries: last.into(), is_last: true, ..piece });
                }
                continue;
            };
            if consumer.wants(&entry.table) {
                let ends = |last: &RedoEntry| ends_piece(last, entry, bytes);
                if self.may_cut && piece.entries.last().is_some_and(ends) {
                    let locator = piece.entries.iter().rfind(|entry| entry.names_lob());
                    self.locator = locator.cloned().or(self.locator.take());
                    return Ok(piece);
                }
                bytes += width(entry);
                piece.entries.to_mut().push(entry.clone());
            }
            self.next += 1;
        }
    }
}

impl Piece<'_> {
    fn decode(&self, storage: &StorageFormat) -> Result<(Vec<RowChange>, ValueBuffer)> {
        change_builder::decode(&self.entries, self.locator.as_ref(), storage)
    }
}

fn width(entry: &RedoEntry) -> usize {
    if entry.operation.is_lob() { LOB_ROW_BYTES } else { entry.table.width }
}

fn ends_piece(last: &RedoEntry, next: &RedoEntry, bytes: usize) -> bool {
    if bytes < PIECE_BYTES {
        return false;
    }
    let begins_statement = match next.operation {
        _ if last.closed || !last.table.has_lobs() => true,
        // A BasicFile's writes can come before their INSERT.
        Operation::Insert => last.operation != Operation::LobCall || last.names_lob(),
        Operation::Update => last.row_id.is_some(),
        operation => operation == Operation::Delete,
    };
    begins_statement || (bytes >= LONGEST_PIECE_BYTES && next.names_lob())
}
