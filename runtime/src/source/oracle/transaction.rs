//! An open transaction's rows, less those that it has undone.

use std::ops::Range;
use std::sync::Arc;

use super::redo::lob::{self, Call};
use super::redo::{Literal, dml};
use super::row::{Operation, RowId};
use super::table::Table;

/// A row of a captured table, with its whole text, not yet decoded.
pub struct Entry {
    pub table: Arc<Table>,
    pub operation: Operation,
    pub scn: u64,
    pub row_id: Option<RowId>,
    pub sql: Vec<u8>,
    /// Its statement is known to end here.
    pub closed: bool,
    /// Why the transaction cannot be delivered while this is in it.
    pub fault: Option<&'static str>,
}

#[derive(Default)]
pub struct Transaction {
    pub entries: Vec<Entry>,
    /// Its START row was seen, so every undo must find its change.
    pub started: bool,
    /// An undo that found none.
    pub stray_undo: Option<Entry>,
}

impl Entry {
    fn text(&self) -> &str {
        str::from_utf8(&self.sql).unwrap_or_default()
    }

    fn same_table(&self, other: &Self) -> bool {
        self.table.shape.name == other.table.shape.name
    }

    /// A placeholder may stand for any row.
    fn may_be_row_of(&self, other: &Self) -> bool {
        self.same_table(other)
            && self.row_id.zip(other.row_id).is_none_or(|(own, other)| own == other)
    }

    /// The columns after `set`, each with whether it is given an empty LOB.
    fn assignments(&self) -> Vec<(usize, bool)> {
        let assigned = dml::parse(self.text(), &|_| false).unwrap_or_default().assigned;
        let found =
            |(name, value)| Some((self.table.find(name, 0).ok()??.index, value == Literal::Empty));
        assigned.into_iter().filter_map(found).collect()
    }
}

/// The writes to one LOB that follow one locator row.
struct Segment {
    start: usize,
    column: Option<usize>,
    /// The `where` that names the row.
    row: String,
    /// One statement gave all of it, or one call did.
    is_single: bool,
}

impl Transaction {
    /// Takes a row with no change of its own, which ends a statement with LOBs and gives the real
    /// ROWID. Returns whether there was such a statement.
    pub fn close_statement(&mut self, table: &Table, row_id: Option<RowId>) -> bool {
        let open = |last: &&mut Entry| {
            !last.closed && last.row_id.is_none() && last.table.shape.name == table.shape.name
        };
        let Some(last) = self.entries.last_mut().filter(open) else { return false };
        (last.row_id, last.closed) = (row_id, row_id.is_some());
        true
    }

    /// Cancels the one change that a compensating row stands for, with its LOB rows.
    pub fn undo(&mut self, undo: Entry) {
        let cancelled = match undo.operation {
            Operation::Delete => self.insert_undone_by(&undo),
            Operation::Update => {
                match self.newest(&undo, |other| other == Operation::Update || other.is_lob()) {
                    Some(last) if self.entries[last].operation.is_lob() => {
                        return self.undo_lob_writes(last, undo);
                    }
                    last => last.map(|last| last..last + 1),
                }
            }
            Operation::Insert => {
                self.newest(&undo, |other| other == Operation::Delete).map(|last| last..last + 1)
            }
            own if own.is_lob() => return self.doubt(undo),
            own => self.newest(&undo, |other| other == own).map(|last| last..last + 1),
        };
        match cancelled {
            Some(range) => drop(self.entries.drain(range)),
            None if self.started || undo.fault.is_some() => self.stray_undo = Some(undo),
            None => {}
        }
    }

    /// The newest entry if it can be the undone one, else the latest with the same real ROWID.
    fn newest(&self, undo: &Entry, is_inverse: impl Fn(Operation) -> bool) -> Option<usize> {
        let fits = |entry: &Entry| is_inverse(entry.operation) && entry.may_be_row_of(undo);
        match self.entries.last() {
            Some(last) if fits(last) => Some(self.entries.len() - 1),
            _ => self
                .entries
                .iter()
                .rposition(|entry| fits(entry) && entry.row_id.is_some() && undo.row_id.is_some()),
        }
    }

    fn insert_undone_by(&self, undo: &Entry) -> Option<Range<usize>> {
        let fills = |operation: Operation| operation == Operation::Update || operation.is_lob();
        let last =
            self.newest(undo, |operation| operation == Operation::Insert || fills(operation))?;
        let insert = self.entries[..=last]
            .iter()
            .rposition(|entry| !fills(entry.operation) || !entry.may_be_row_of(undo))?;
        let (entry, earlier) = (&self.entries[insert], &self.entries[..insert]);
        if entry.operation != Operation::Insert || !entry.may_be_row_of(undo) {
            return None;
        }
        // A BasicFile's writes can come before their INSERT, with no locator.
        let unlocated = |entry: &&Entry| {
            let selects = || {
                lob::calls(entry.text())
                    .is_ok_and(|calls| matches!(calls.first(), Some(Call::Select(_))))
            };
            entry.operation == Operation::LobCall && !entry.closed && !selects()
        };
        let start = insert - earlier.iter().rev().take_while(unlocated).count();
        let has_locator =
            earlier[..start].last().is_some_and(|entry| entry.operation.is_lob() && !entry.closed);
        Some(if has_locator { insert } else { start }..last + 1)
    }

    fn undo_lob_writes(&mut self, last: usize, undo: Entry) {
        let undone = undo.assignments();
        let mut segments = vec![self.segment_ending_at(last)];
        // One UPDATE may have set several LOBs of the row.
        while let Some(Segment { start, row, .. }) = segments.last()
            && let Some(end) =
                self.open_before(*start, &undo).filter(|end| self.entries[*end].operation.is_lob())
            && let earlier = self.segment_ending_at(end)
            && earlier.row == *row
            && undone.iter().any(|(column, _)| Some(*column) == earlier.column)
            && segments.iter().all(|segment| segment.column != earlier.column)
        {
            segments.push(earlier);
        }
        let mut start = segments.last().map_or(last, |segment| segment.start);
        let mut certain = segments.iter().all(|segment| segment.is_single);
        if let Some(index) = self
            .open_before(start, &undo)
            .filter(|index| self.entries[*index].operation == Operation::Update)
        {
            let (update, assigned) = (&self.entries[index], self.entries[index].assignments());
            let is_written =
                |column: usize| segments.iter().any(|segment| segment.column == Some(column));
            let undone_too = |column: usize| {
                !is_written(column) && undone.iter().any(|(other, _)| *other == column)
            };
            if update.row_id.is_none() || assigned.iter().any(|(column, _)| undone_too(*column)) {
                (start, certain) = (index, certain || update.row_id.is_none());
            } else if assigned.iter().any(|(column, empty)| *empty && is_written(*column)) {
                certain = false;
            }
        }
        certain &= self.entries.drain(start..=last).all(|entry| entry.fault.is_none());
        if !certain {
            self.doubt(undo);
        }
    }

    /// The entry before `index`, if it may belong to the same statement.
    fn open_before(&self, index: usize, undo: &Entry) -> Option<usize> {
        index.checked_sub(1).filter(|before| {
            !self.entries[*before].closed && self.entries[*before].may_be_row_of(undo)
        })
    }

    fn segment_ending_at(&self, last: usize) -> Segment {
        let mut start = last;
        while !self.entries[start].operation.begins_lob()
            && self
                .open_before(start, &self.entries[last])
                .is_some_and(|before| self.entries[before].operation.is_lob())
        {
            start -= 1;
        }
        let mut segment = Segment { start, column: None, row: String::new(), is_single: true };
        let (mut calls, mut next_offset, mut in_order, mut trimmed) = (0, 1, true, false);
        for entry in &self.entries[start..=last] {
            let statement = lob::long_string_statement(entry.text()).unwrap_or_default();
            let parsed = match entry.operation {
                Operation::LobLocator | Operation::LobCall => lob::calls(entry.text()),
                Operation::XmlBegin => {
                    lob::document_locator(entry.text()).map(|at| vec![Call::Select(at)])
                }
                Operation::LongStringBegin => {
                    lob::document_locator(&statement).map(|at| vec![Call::Select(at)])
                }
                _ => continue,
            };
            segment.is_single &= parsed.is_ok();
            for call in parsed.unwrap_or_default() {
                calls += usize::from(!matches!(call, Call::Select(_)));
                match call {
                    Call::Select(locator) => {
                        let column = entry
                            .table
                            .find(locator.column, 0)
                            .ok()
                            .flatten()
                            .map(|named| named.index);
                        let row = format!("{:?}", locator.row);
                        segment.is_single &= segment.column.is_none()
                            || (segment.column == column && segment.row == row);
                        (segment.column, segment.row) = (column, row);
                    }
                    Call::Write { length, offset, .. } => {
                        in_order &= offset == next_offset;
                        next_offset = offset.saturating_add(length);
                    }
                    Call::Trim { length } => {
                        (in_order, trimmed) = (
                            in_order && !trimmed && (length == 0 || length >= next_offset - 1),
                            true,
                        )
                    }
                    Call::Erase { .. } => in_order = false,
                }
            }
        }
        // Consecutive DBMS_LOB calls cannot be told apart; a rewrite from the start can.
        segment.is_single &= calls <= 1 || (in_order && trimmed);
        segment
    }

    /// Only the undo of the row's INSERT, or a rollback of everything, takes this out again.
    fn doubt(&mut self, undo: Entry) {
        let fault =
            Some("some of the writes to a LOB were rolled back, and the redo does not say which");
        self.entries.push(Entry { operation: Operation::LobCall, sql: Vec::new(), fault, ..undo });
    }
}
