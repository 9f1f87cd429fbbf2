//! Buffers an open transaction's rows, and cancels those that it undoes.

use std::ops::Range;

use anyhow::Result;

use crate::entries::{EntryBuffer, EntryFault, RedoEntry};
use crate::mined_row::{Operation, RowId};
use crate::redo::lob::{Call, Locator};
use crate::redo::{Literal, dml, lob};
use crate::table::CapturedTable;

#[derive(Default)]
pub struct Transaction {
    pub entries: EntryBuffer,
    /// The START row was seen, so every undo must find its change.
    pub started: bool,
    /// The transaction has changed a captured table, even if that was undone.
    pub has_changes: bool,
    /// Undos that found no change, and whose change may yet follow, as it can in release 19.13.
    early_undos: Vec<RedoEntry>,
    /// For each table and fault, an undo that is not known to have cancelled the right change.
    stray_undos: Vec<RedoEntry>,
    /// The lowest SCN of its rows, from which it can be mined again whole.
    pub first_scn: u64,
}

impl RedoEntry {
    pub fn text(&self) -> &str {
        str::from_utf8(&self.sql).unwrap_or_default()
    }

    /// The LOB that a locator row, or a call with a `select` of its own, writes to.
    pub fn lob_locator(&self) -> Option<Locator<'_>> {
        let has_calls = matches!(self.operation, Operation::LobLocator | Operation::LobCall);
        match has_calls.then(|| lob::calls(self.text()))?.ok()?.into_iter().next()? {
            Call::Select(locator) => Some(locator),
            _ => None,
        }
    }

    pub fn names_lob(&self) -> bool {
        self.lob_locator().is_some()
    }

    fn sets_only_lobs(&self) -> bool {
        self.assignments().iter().all(|(column, _)| self.table.fields[*column].out_of_line)
    }

    fn same_table(&self, other: &Self) -> bool {
        self.table.shape.name == other.table.shape.name
    }

    /// A placeholder may stand for any row.
    fn may_be_row_of(&self, other: &Self) -> bool {
        self.same_table(other)
            && self.row_id.zip(other.row_id).is_none_or(|(id, other)| id == other)
    }

    /// Whether this UPDATE would not restore what `change` has overwritten.
    fn contradicts(&self, change: &Self) -> bool {
        if (self.operation, change.operation) != (Operation::Update, Operation::Update) {
            return false;
        }
        let parse = |text| dml::parse(text, &|_| false).unwrap_or_default();
        let (restored, change) = (parse(self.text()).assigned, parse(change.text()));
        let column = |name| self.table.find(name, 0).ok().flatten().map(|named| named.index);
        let is_set = |name| change.assigned.iter().any(|(set, _)| column(set) == column(name));
        let differs = |(name, value): &(&str, Literal)| {
            let is_other_text = |old: &Literal| matches!(old, Literal::Text(_)) && old != value;
            change.conditions.iter().any(|(logged, old)| logged == name && is_other_text(old))
        };
        let are_known = !restored.is_empty() && !change.assigned.is_empty();
        are_known
            && (!restored.iter().any(|(name, _)| is_set(name)) || restored.iter().any(differs))
    }

    /// Whether this undo stands for a change that came after it. No change has a higher SCN.
    fn undoes_later(&self, change: &Self) -> bool {
        use Operation::{Delete, Insert, Update};
        matches!(
            (self.operation, change.operation),
            (Delete, Insert) | (Insert, Delete) | (Update, Update)
        ) && self.same_table(change)
            && self.row_id.is_some_and(|id| change.row_id == Some(id))
            && change.scn <= self.scn
            && !self.contradicts(change)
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
struct LobWrites {
    start: usize,
    column: Option<usize>,
    /// The `where` that names the row.
    row: String,
    /// All of the writes came from one statement, or from one call.
    is_single: bool,
}

impl Transaction {
    pub fn new(first_scn: u64) -> Self {
        Self { first_scn, ..Self::default() }
    }

    pub fn push(&mut self, change: RedoEntry) {
        self.has_changes = true;
        if self.early_undos.is_empty() {
            return self.entries.push(change);
        }
        self.expire_early_undos(change.scn);
        match self.early_undos.iter().position(|undo| undo.undoes_later(&change)) {
            Some(index) => drop(self.early_undos.remove(index)),
            None => self.entries.push(change),
        }
    }

    pub fn unmatched_undos(&self) -> impl Iterator<Item = &RedoEntry> {
        self.stray_undos.iter().chain(&self.early_undos)
    }

    fn expire_early_undos(&mut self, scn: u64) {
        for undo in self.early_undos.extract_if(.., |undo| undo.scn < scn).collect::<Vec<_>>() {
            self.add_stray_undo(undo);
        }
    }

    fn add_stray_undo(&mut self, undo: RedoEntry) {
        let is_like = |stray: &RedoEntry| stray.same_table(&undo) && stray.fault == undo.fault;
        if !self.stray_undos.iter().any(is_like) {
            self.stray_undos.push(undo);
        }
    }

    /// Handles a row with no change of its own, which ends a statement with LOBs and gives the real
    /// ROWID. Returns whether there was such a statement.
    pub fn close_statement(&mut self, table: &CapturedTable, row_id: Option<RowId>) -> bool {
        let open = |last: &&mut RedoEntry| {
            !last.closed && last.row_id.is_none() && last.table.shape.name == table.shape.name
        };
        let Some(last) = self.entries.last_mut().filter(open) else { return false };
        (last.row_id, last.closed) = (row_id, row_id.is_some());
        true
    }

    /// Cancels the one change that a compensating row stands for, with its LOB rows.
    pub fn undo(&mut self, undo: RedoEntry) -> Result<()> {
        self.has_changes = true;
        self.expire_early_undos(undo.scn);
        // A statement has a row that begins it, and at most one more for each LOB.
        let begins = |entry: &&RedoEntry| !entry.operation.is_lob() || entry.operation.begins_lob();
        while undo.table.has_lobs()
            && self.entries.iter().rev().filter(begins).nth(undo.table.fields.len()).is_none()
            && self.entries.reload()?
        {}
        if undo.operation.is_lob() {
            let fault =
                if undo.names_lob() { EntryFault::LobsUncertain } else { EntryFault::LobUndone };
            self.mark_uncertain(&undo, fault, undo.sql.clone());
            return Ok(());
        }
        let cancelled = loop {
            let only = |inverse: Operation| self.newest_match(&undo, |other| other == inverse);
            let last = match undo.operation {
                Operation::Delete => None,
                Operation::Update => {
                    self.newest_match(&undo, |other| other == Operation::Update || other.is_lob())
                }
                Operation::Insert => only(Operation::Delete),
                operation => only(operation),
            };
            let cancelled = match last {
                Some(last) if self.entries[last].operation.is_lob() => {
                    return self.undo_lob_writes(last, undo);
                }
                None if undo.operation == Operation::Delete => self.insert_undone_by(&undo),
                Some(last)
                    if undo.contradicts(&self.entries[self.statement_start(last)])
                        && undo.contradicts(&self.entries[last]) =>
                {
                    break None;
                }
                last => last.map(|last| self.statement_start(last)..last + 1),
            };
            // Load twice as many entries each time, since each search begins at the end again.
            let searched = self.entries.len();
            while cancelled.is_none()
                && self.entries.len() <= 2 * searched
                && self.entries.reload()?
            {}
            if self.entries.len() == searched {
                break cancelled;
            }
        };
        match cancelled {
            Some(range) => drop(self.entries.remove(range)?),
            None => self.early_undos.push(undo),
        }
        Ok(())
    }

    /// An UPDATE of a small LOB is two rows: one that empties it, and one that fills it.
    fn statement_start(&self, last: usize) -> usize {
        let fill = &self.entries[last];
        let empties = |index: &usize| {
            let first = &self.entries[*index];
            let is_filled = |column| fill.assignments().iter().any(|(set, _)| *set == column);
            (first.operation, fill.operation) == (Operation::Update, Operation::Update)
                && first.row_id.is_none()
                && fill.sets_only_lobs()
                && first.assignments().iter().any(|(column, empty)| *empty && is_filled(*column))
        };
        self.open_before(last, fill).filter(empties).unwrap_or(last)
    }

    /// The newest entry if it can be the undone one, else the latest with the same real ROWID.
    fn newest_match(
        &self,
        undo: &RedoEntry,
        is_inverse: impl Fn(Operation) -> bool,
    ) -> Option<usize> {
        let fits = |entry: &RedoEntry| is_inverse(entry.operation) && entry.may_be_row_of(undo);
        match self.entries.last() {
            Some(last) if fits(last) => Some(self.entries.len() - 1),
            _ => self
                .entries
                .iter()
                .rposition(|entry| fits(entry) && entry.row_id.is_some() && undo.row_id.is_some()),
        }
    }

    fn insert_undone_by(&self, undo: &RedoEntry) -> Option<Range<usize>> {
        let fills = |operation: Operation| operation == Operation::Update || operation.is_lob();
        let last = self
            .newest_match(undo, |operation| operation == Operation::Insert || fills(operation))?;
        let insert = self.entries[..=last]
            .iter()
            .rposition(|entry| !fills(entry.operation) || !entry.may_be_row_of(undo))?;
        let (entry, earlier) = (&self.entries[insert], &self.entries[..insert]);
        if entry.operation != Operation::Insert || !entry.may_be_row_of(undo) {
            return None;
        }
        // A BasicFile's writes can come before their INSERT, with no locator.
        let unlocated = |entry: &&RedoEntry| {
            entry.operation == Operation::LobCall && !entry.closed && !entry.names_lob()
        };
        let start = insert - earlier.iter().rev().take_while(unlocated).count();
        let has_locator =
            earlier[..start].last().is_some_and(|entry| entry.operation.is_lob() && !entry.closed);
        Some(if has_locator { insert } else { start }..last + 1)
    }

    fn undo_lob_writes(&mut self, last: usize, undo: RedoEntry) -> Result<()> {
        let undone = undo.assignments();
        let mut written_lobs = vec![self.lob_writes_ending_at(last)];
        // One UPDATE may have set several LOBs of the row.
        while let Some(LobWrites { start, row, .. }) = written_lobs.last()
            && let Some(end) =
                self.open_before(*start, &undo).filter(|end| self.entries[*end].operation.is_lob())
            && let earlier = self.lob_writes_ending_at(end)
            && earlier.row == *row
            && undone.iter().any(|(column, _)| Some(*column) == earlier.column)
            && written_lobs.iter().all(|writes| writes.column != earlier.column)
        {
            written_lobs.push(earlier);
        }
        let mut start = written_lobs.last().map_or(last, |writes| writes.start);
        let mut certain = written_lobs.iter().all(|writes| writes.is_single);
        if let Some(index) = self
            .open_before(start, &undo)
            .filter(|index| self.entries[*index].operation == Operation::Update)
        {
            let (update, assigned) = (&self.entries[index], self.entries[index].assignments());
            let is_written =
                |column: usize| written_lobs.iter().any(|writes| writes.column == Some(column));
            let undone_too = |column: usize| {
                !is_written(column) && undone.iter().any(|(other, _)| *other == column)
            };
            if update.row_id.is_none() || assigned.iter().any(|(column, _)| undone_too(*column)) {
                (start, certain) = (index, certain || update.row_id.is_none());
            } else if assigned.iter().any(|(column, empty)| *empty && is_written(*column)) {
                certain = false;
            }
        }
        let removed = self.entries.remove(start..last + 1)?;
        if !certain || removed.iter().any(|entry| entry.fault.is_some()) {
            let is_of_lobs = |entry: &RedoEntry| {
                entry.fault.is_none_or(|fault| fault == EntryFault::LobsUncertain)
                    && entry.sets_only_lobs()
            };
            let mut locators = removed.iter().filter(|entry| entry.names_lob());
            let row = |entry: &RedoEntry| entry.lob_locator().map(|at| format!("{:?}", at.row));
            let locator = locators.next().filter(|first| {
                removed.iter().chain([&undo]).all(is_of_lobs)
                    && locators.all(|other| row(other) == row(first))
            });
            match locator {
                Some(locator) => {
                    self.mark_uncertain(&undo, EntryFault::LobsUncertain, locator.sql.clone())
                }
                None => self.mark_rows_uncertain(&undo, removed),
            }
        }
        Ok(())
    }

    /// Marks the rows of entries that may have been undone, as far as the entries name them.
    fn mark_rows_uncertain(&mut self, undo: &RedoEntry, mut removed: Vec<RedoEntry>) {
        let is_readable = |entry: &RedoEntry| {
            matches!(entry.fault, None | Some(EntryFault::LobsUncertain | EntryFault::LobUndone))
                && !matches!(entry.operation, Operation::XmlBegin | Operation::LongStringBegin)
        };
        let are_named = removed.iter().all(is_readable);
        removed.retain(|entry| {
            entry.names_lob() || entry.operation == Operation::Update || entry.fault.is_some()
        });
        if !are_named || removed.is_empty() {
            return self.mark_uncertain(undo, EntryFault::LobUndone, Vec::new());
        }
        removed
            .into_iter()
            .for_each(|entry| self.mark_uncertain(undo, EntryFault::LobUndone, entry.sql));
    }

    /// The entry before `index`, if it may belong to the same statement.
    fn open_before(&self, index: usize, undo: &RedoEntry) -> Option<usize> {
        index.checked_sub(1).filter(|before| {
            !self.entries[*before].closed && self.entries[*before].may_be_row_of(undo)
        })
    }

    fn lob_writes_ending_at(&self, last: usize) -> LobWrites {
        let mut start = last;
        while !self.entries[start].operation.begins_lob()
            && self
                .open_before(start, &self.entries[last])
                .is_some_and(|before| self.entries[before].operation.is_lob())
        {
            start -= 1;
        }
        let mut writes = LobWrites { start, column: None, row: String::new(), is_single: true };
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
            writes.is_single &= parsed.is_ok();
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
                        writes.is_single &= writes.column.is_none()
                            || (writes.column == column && writes.row == row);
                        (writes.column, writes.row) = (column, row);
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
        writes.is_single &= calls <= 1 || (in_order && trimmed);
        writes
    }

    /// Adds an entry that marks a row's LOBs as uncertain. `sql` names the row. Only the undo of
    /// the row's INSERT, or a full rollback, removes it again.
    fn mark_uncertain(&mut self, undo: &RedoEntry, fault: EntryFault, sql: Vec<u8>) {
        let marker =
            RedoEntry { operation: Operation::LobCall, fault: Some(fault), ..undo.clone() };
        if fault == EntryFault::LobUndone {
            self.add_stray_undo(marker.clone());
        }
        self.entries.push(RedoEntry { sql, ..marker });
    }
}
