//! Decodes a committed transaction into changes of whole rows, with their LOBs put together.

mod lob_writes;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::{Context, Result, bail, ensure};
use plugin_sdk::TableName;

use crate::document::Document;
use crate::entries::{EntryFault, RedoEntry};
use crate::fast_path;
use crate::image::{RereadNeed, RowChange, RowImage, ValueBuffer};
use crate::lob::Lob;
use crate::mined_row::Operation;
use crate::raw::StorageFormat;
use crate::redo::lob::Call;
use crate::redo::{Literal, Pairs, dml, lob as plsql};
use crate::reorder::same_row;
use crate::table::CapturedTable;
use crate::unreadable_change::unreadable_change;

const RAW_LOB: &str = "a LOB cannot be read without the dictionary of its time";

/// A change's index and a column's.
type LobCell = (usize, usize);

/// `locator` is the latest entry before `entries` that named a LOB.
pub fn decode<'t>(
    entries: &'t [RedoEntry],
    locator: Option<&'t RedoEntry>,
    storage: &StorageFormat,
) -> Result<(Vec<RowChange>, ValueBuffer)> {
    let (changes, values) =
        (Vec::with_capacity(entries.len()), ValueBuffer::for_rows(entries.len()));
    let mut builder =
        ChangeBuilder { changes, values, earlier_locator: locator, ..ChangeBuilder::default() };
    for entry in entries {
        builder
            .add(entry, storage)
            .map_err(|error| unreadable_change(&entry.table, entry.scn, &error))?;
    }
    if let Some(last) = entries.last() {
        let ended = builder.locate_as_earlier(storage).and_then(|()| builder.end_writes(storage));
        ended.map_err(|error| unreadable_change(&last.table, last.scn, &error))?;
    }
    for (index, column) in builder.lobs.keys() {
        let RowChange { table, reread_need, .. } = &mut builder.changes[*index];
        let column = table.column_name(*column);
        reread_need.raise(RereadNeed::Required(format!(
            "only a part of the LOB {column} was written, and the redo lacks the rest"
        )));
    }
    for (index, _) in builder.unwritten {
        builder.changes[index].reread_need.raise(RereadNeed::IfPossible);
    }
    Ok((builder.changes, builder.values))
}

#[derive(Default)]
struct ChangeBuilder<'t> {
    changes: Vec<RowChange>,
    values: ValueBuffer,
    /// For tables with LOBs, the latest change of each row that holds a key. The list is empty if
    /// rows have only given the key up. Within a statement, two rows may have one key.
    holders: HashMap<(TableName, String), Vec<usize>>,
    /// For each change in `holders`, the previous change of the same row.
    previous: HashMap<usize, usize>,
    /// The latest change has only a placeholder for a ROWID, so its statement may go on.
    is_open: bool,
    /// The LOBs that are being written, and those that their writes have left partly unknown.
    lobs: BTreeMap<LobCell, Lob>,
    /// The LOBs that were set to empty and not written since. Empty often stands in for data.
    unwritten: BTreeSet<LobCell>,
    /// The LOB that the latest locator names, and whether its statement may continue.
    locator: Option<(LobCell, bool)>,
    earlier_locator: Option<&'t RedoEntry>,
    /// Writes that have no locator yet. A BasicFile's writes can come before their INSERT.
    unlocated: Vec<Call<'t>>,
    /// The object id of the table that `unlocated` writes to.
    unlocated_in: Option<u64>,
    document: Option<(LobCell, Document)>,
}

impl<'t> ChangeBuilder<'t> {
    fn add(&mut self, entry: &'t RedoEntry, storage: &StorageFormat) -> Result<()> {
        match entry.fault {
            Some(EntryFault::LobsUncertain) => return self.invalidate_named_lobs(entry, storage),
            Some(EntryFault::LobUndone) => return self.invalidate_row(entry, storage),
            Some(fault) => bail!(fault.cause()),
            None => {}
        }
        let sql = str::from_utf8(&entry.sql).context("the redo text is not UTF-8")?;
        match entry.operation {
            Operation::LobLocator | Operation::LobCall => {
                plsql::calls(sql)?
                    .into_iter()
                    .try_for_each(|call| self.add_lob_call(call, entry, storage))?;
            }
            Operation::XmlBegin => {
                self.begin_document(plsql::document_locator(sql)?, entry, storage)?
            }
            Operation::LongStringBegin => {
                self.begin_document(
                    plsql::document_locator(&plsql::long_string_statement(sql)?)?,
                    entry,
                    storage,
                )?;
            }
            Operation::XmlWrite => self.extend_document(plsql::xml_piece(sql)?)?,
            Operation::LongStringWrite => self.extend_document(plsql::long_string_piece(sql)?)?,
            Operation::DocumentEnd => self.end_document(storage)?,
            Operation::Ddl => self.push(entry, None, None),
            _ => self.add_statement(sql, entry, storage)?,
        }
        if entry.closed {
            if let Some(change) = self.changes.last_mut().filter(|_| self.is_open) {
                change.row_id = entry.row_id;
            }
            (self.is_open, self.locator) = (false, self.locator.map(|(cell, _)| (cell, false)));
        }
        Ok(())
    }

    fn add_statement(
        &mut self,
        sql: &str,
        entry: &RedoEntry,
        storage: &StorageFormat,
    ) -> Result<()> {
        let table = &*entry.table;
        if !table.has_lobs()
            && let Some([before, after]) =
                fast_path::read(sql, entry.operation, table, &mut self.values)
        {
            self.values.check_change_identifies_row(table, &before, &after)?;
            self.push(entry, before, after);
            return Ok(());
        }
        let is_extended = |name: &str| table.field(name).is_some_and(|field| field.extended);
        let has_extended = table.fields.iter().any(|field| field.extended);
        let dml::Dml { assigned, conditions, is_ambiguous } =
            dml::parse(sql, &|name| has_extended && is_extended(name))?;
        let verb = sql.trim_ascii_start().get(..6).unwrap_or_default();
        ensure!(
            verb.eq_ignore_ascii_case(sql_verb(entry.operation)),
            "the redo text does not fit its operation code"
        );

        let before = (entry.operation != Operation::Insert)
            .then(|| self.values.conditions(table, conditions, storage));
        let before = before.transpose()?;
        let mut after = (entry.operation != Operation::Delete)
            .then(|| before.clone().unwrap_or_else(|| vec![None; table.fields.len()]));
        let mut reread_need = if is_ambiguous {
            RereadNeed::Required(dml::AMBIGUOUS.into())
        } else {
            RereadNeed::None
        };
        if let Some(after) = &mut after {
            reread_need.raise(self.values.assign(table, after, &assigned, storage)?);
        }
        // Two apostrophes may be one that was doubled, or two that were not.
        let has_apostrophe = |(name, literal): &(&str, Literal)| {
            matches!(literal, Literal::Text(text) if text.contains('\'')) && is_extended(name)
        };
        if has_extended && assigned.iter().any(has_apostrophe) {
            reread_need.raise(RereadNeed::IfPossible);
        }
        let identified = self.values.check_change_identifies_row(table, &before, &after);
        ensure!(identified.is_ok() || !is_ambiguous, dml::AMBIGUOUS);
        identified?;
        match (&before, &after) {
            (Some(before), Some(after))
                if table.has_lobs() && self.fills_open_change(table, before, &assigned) =>
            {
                self.merge(entry, after, &assigned)?
            }
            _ => self.push(entry, before, after),
        }
        let index = self.changes.len() - 1;
        self.changes[index].reread_need.raise(reread_need);
        if !table.has_lobs() {
            return Ok(());
        }
        self.locator = self.locator.map(|(cell, _)| (cell, false));
        let mut empty = Vec::new();
        for (name, literal) in &assigned {
            match table.find(name, 0)? {
                Some(named) if table.is_raw_lob(&named, literal) => {
                    self.invalidate_lobs(index, RAW_LOB)?
                }
                Some(named) if *literal == Literal::Empty => empty.push(named.index),
                _ => {}
            }
        }
        self.unwritten.extend(empty.iter().map(|column| (index, *column)));
        self.locate_in_statement(entry, empty, storage)
    }

    /// Whether an UPDATE only fills in the LOBs of the INSERT or UPDATE before it.
    fn fills_open_change(
        &self,
        table: &CapturedTable,
        before: &RowImage,
        assigned: &Pairs,
    ) -> bool {
        let is_lob = |name: &str| table.field(name).is_some_and(|field| field.out_of_line);
        let open = self.changes.last().filter(|last| self.is_open && last.table.is(table));
        let same_row = |after: &RowImage| {
            self.values.identity(table, after) == self.values.identity(table, before)
        };
        open.and_then(|last| last.after.as_ref()).is_some_and(same_row)
            && assigned.iter().all(|(name, _)| is_lob(name))
    }

    fn merge(&mut self, entry: &RedoEntry, after: &RowImage, assigned: &Pairs) -> Result<()> {
        let index = self.changes.len() - 1;
        for (name, _) in assigned {
            if let Some(named) = entry.table.find(name, 0)? {
                self.lobs.remove(&(index, named.index));
                self.set((index, named.index), after[named.index].clone());
            }
        }
        self.changes[index].row_id = entry.row_id;
        self.is_open = entry.row_id.is_none();
        Ok(())
    }

    fn push(&mut self, entry: &RedoEntry, before: Option<RowImage>, after: Option<RowImage>) {
        let (RedoEntry { table, scn, row_id, .. }, index) = (entry, self.changes.len());
        let (scn, row_id, reread_need) = (*scn, *row_id, RereadNeed::None);
        let change = RowChange { table: table.clone(), before, after, scn, row_id, reread_need };
        let name =
            |image: &RowImage| (table.shape.name.clone(), self.values.identity(table, image));
        if let Some(before) = change.before.as_ref().filter(|_| table.has_lobs()) {
            let holders = self.holders.entry(name(before)).or_default();
            let is_same_row = |holder: &usize| {
                same_row(&self.changes[*holder], &change, &self.values).unwrap_or(false)
            };
            let earlier =
                holders.iter().rposition(is_same_row).map(|position| holders.remove(position));
            self.previous
                .extend(earlier.filter(|_| !table.key.is_empty()).map(|earlier| (index, earlier)));
        }
        if let Some(after) = change.after.as_ref().filter(|_| table.has_lobs()) {
            self.holders.entry(name(after)).or_default().push(index);
        }
        self.is_open = row_id.is_none();
        self.changes.push(change);
    }

    fn set(&mut self, (index, column): LobCell, value: Option<std::ops::Range<usize>>) {
        self.unwritten.remove(&(index, column));
        if let Some(after) = &mut self.changes[index].after {
            after[column] = value;
        }
    }
}

fn sql_verb(operation: Operation) -> &'static str {
    match operation {
        Operation::Insert => "insert",
        Operation::Delete => "delete",
        _ => "update",
    }
}
