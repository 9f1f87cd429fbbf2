//! Finds the change that each write to a LOB or a document belongs to, and applies it there.

use anyhow::{Context, Result, bail, ensure};

use super::{ChangeBuilder, LobCell, RAW_LOB};
use crate::document::Document;
use crate::entries::{EntryFault, RedoEntry};
use crate::image::{RereadNeed, RowChange, RowImage};
use crate::lob::Lob;
use crate::mined_row::Operation;
use crate::raw::{StorageFormat, Unreadable};
use crate::redo::lob::{Call, Locator};
use crate::redo::{Literal, dml};

const NO_BEGINNING: &str = "an XML document or a long string has no beginning";
const UNLOCATED: &str = "LOB writes came with no locator, and could belong to several LOBs";

impl<'t> ChangeBuilder<'t> {
    /// Discards all that is known of the LOBs of the row that the entry names.
    pub(super) fn invalidate_named_lobs(
        &mut self,
        entry: &RedoEntry,
        storage: &StorageFormat,
    ) -> Result<()> {
        let cause = EntryFault::LobsUncertain.cause();
        self.apply_unlocated(storage)?;
        let cell = self.locate(entry.lob_locator().context(cause)?, entry, storage)?;
        self.locator = Some((cell, false));
        self.invalidate_lobs(cell.0, cause)
    }

    /// Handles a locator or an UPDATE that may have been undone: the row that it names is read
    /// again.
    pub(super) fn invalidate_row(
        &mut self,
        entry: &RedoEntry,
        storage: &StorageFormat,
    ) -> Result<()> {
        let (table, cause) = (&*entry.table, EntryFault::LobUndone.cause());
        let dml = match entry.lob_locator() {
            Some(locator) => dml::Dml { conditions: locator.row, ..dml::Dml::default() },
            None => dml::parse(entry.text(), &|_| false).ok().context(cause)?,
        };
        let before = self.values.conditions(table, dml.conditions, storage)?;
        self.values.check_identifies_row(table, &before).ok().context(cause)?;
        let mut after = before.clone();
        self.values.assign(table, &mut after, &dml.assigned, storage)?;
        self.push(entry, Some(before), Some(after));
        self.invalidate_lobs(self.changes.len() - 1, cause)
    }

    /// Marks all of a change's LOBs as unknown, so that they are read again.
    pub(super) fn invalidate_lobs(&mut self, index: usize, cause: &str) -> Result<()> {
        let RowChange { table, reread_need, .. } = &mut self.changes[index];
        reread_need.raise(RereadNeed::Required(cause.into()));
        for (column, field) in
            table.fields.iter().enumerate().filter(|(_, field)| field.out_of_line)
        {
            self.lobs.insert((index, column), Lob::new(field.is_binary(), None)?);
        }
        Ok(())
    }

    /// Applies writes that have no locator in this piece to the LOB that an earlier piece named.
    pub(super) fn locate_as_earlier(&mut self, storage: &StorageFormat) -> Result<()> {
        if self.locator.is_none()
            && !self.unlocated.is_empty()
            && let Some(entry) = self.earlier_locator
            && let Some(locator) = entry.lob_locator()
        {
            self.locator = Some((self.locate(locator, entry, storage)?, true));
            self.apply_unlocated(storage)?;
        }
        Ok(())
    }

    /// Finds the change that a locator's writes belong to, or makes an update for them.
    fn locate(
        &mut self,
        locator: Locator,
        entry: &RedoEntry,
        storage: &StorageFormat,
    ) -> Result<LobCell> {
        let table = &entry.table;
        let named =
            table.find(locator.column, 0)?.filter(|named| table.fields[named.index].out_of_line);
        let named =
            named.with_context(|| format!("the redo writes to {} as to a LOB", locator.column))?;
        let row = self.values.conditions(table, locator.row, storage)?;
        let index = self.change_of(row, named.index, entry)?;
        if named.raw {
            self.invalidate_lobs(index, RAW_LOB)?;
        }
        Ok((index, named.index))
    }

    fn change_of(&mut self, row: RowImage, column: usize, entry: &RedoEntry) -> Result<usize> {
        let table = &entry.table;
        self.values.check_identifies_row(table, &row)?;
        let identity = (table.shape.name.clone(), self.values.identity(table, &row));
        let latest = self.holders.get(&identity).map(|holders| holders.last().copied());
        match latest {
            Some(Some(index)) if !self.changes[index].table.is(table) => {}
            Some(Some(index)) if index + 1 == self.changes.len() => return Ok(index),
            // Without a key it could be any of several equal rows.
            _ if table.key.is_empty() => {}
            Some(Some(index)) => return Ok(index),
            Some(None) => bail!("the redo writes a LOB of a row that is gone"),
            None => {}
        }
        let mut after = row.clone();
        after[column] = None;
        self.push(entry, Some(row), Some(after));
        Ok(self.changes.len() - 1)
    }

    pub(super) fn add_lob_call(
        &mut self,
        call: Call<'t>,
        entry: &RedoEntry,
        storage: &StorageFormat,
    ) -> Result<()> {
        let begins = matches!(call, Call::Write { offset: 1, .. });
        match (call, self.locator) {
            (Call::Select(locator), _) => {
                self.locate_as_earlier(storage)?;
                self.apply_unlocated(storage)?;
                let cell = self.locate(locator, entry, storage)?;
                if self.locator.is_some_and(|((index, _), _)| index != cell.0) {
                    self.store_whole_lobs()?;
                }
                self.locator = Some((cell, true));
            }
            (call, Some((cell, continues)))
                if self.unlocated.is_empty() && (continues || !begins) =>
            {
                ensure!(
                    self.changes[cell.0].table.is(&entry.table),
                    "a LOB write follows another table's locator"
                );
                self.apply(cell, &call, storage)?;
            }
            (call, _) => {
                let continues = self.unlocated.is_empty() && !begins;
                self.unlocated.push(call);
                self.unlocated_in = entry.table.definition.object_id;
                if continues {
                    self.locate_as_earlier(storage)?;
                }
            }
        }
        Ok(())
    }

    fn apply(&mut self, cell: LobCell, call: &Call, storage: &StorageFormat) -> Result<()> {
        let RowChange { table, reread_need, .. } = &self.changes[cell.0];
        if let Some(cause) = reread_need.required_cause().map(str::to_owned) {
            return self.invalidate_lobs(cell.0, &cause);
        }
        if let Call::Write { data: Literal::Bytes(bytes), .. } = call
            && !table.fields[cell.1].is_binary()
            && let Err(error) = storage.check_is_utf8(bytes)
        {
            return self.invalidate_lobs(cell.0, &error.to_string());
        }
        let mut lob = match self.lobs.remove(&cell) {
            Some(lob) => lob,
            None => self.lob_before_writes(cell)?,
        };
        let applied = match call {
            Call::Write { length, offset, data, .. } => lob.write(*length, *offset, data),
            Call::Trim { length } => lob.trim(*length),
            Call::Erase { length, offset } => lob.erase(*length, *offset),
            Call::Select(_) => Ok(()),
        };
        self.lobs.insert(cell, lob);
        applied.or_else(|error| self.invalidate_lobs(cell.0, &error.to_string()))
    }

    fn lob_before_writes(&mut self, (written, column): LobCell) -> Result<Lob> {
        let binary = self.changes[written].table.fields[column].is_binary();
        let previous = |index: &usize| self.previous.get(index).copied();
        for index in std::iter::successors(Some(written), previous) {
            // A LOB that is built on an uncertain value is uncertain too.
            let reread_need = self.changes[index].reread_need.clone();
            self.changes[written].reread_need.raise(reread_need);
            if let Some(lob) = self.lobs.get(&(index, column)) {
                return Ok(lob.clone());
            }
            let RowChange { before, after, .. } = &self.changes[index];
            if let Some(json) = [after, before]
                .into_iter()
                .flatten()
                .find_map(|image| self.values.get(image, column))
            {
                return Lob::new(binary, Some(json));
            }
        }
        Lob::new(binary, None)
    }

    /// Applies the writes without a locator to the one LOB of their kind that the latest statement
    /// left `empty`.
    pub(super) fn locate_in_statement(
        &mut self,
        entry: &RedoEntry,
        mut empty: Vec<usize>,
        storage: &StorageFormat,
    ) -> Result<()> {
        let (table, index) = (&entry.table, self.changes.len() - 1);
        if let Some(Call::Write { binary, .. }) = self.unlocated.first()
            && self.unlocated_in == table.definition.object_id
        {
            empty.retain(|column| table.fields[*column].is_binary() == *binary);
            match empty[..] {
                [column] => self.locator = Some(((index, column), true)),
                [] if entry.operation != Operation::Insert => {}
                _ => {
                    self.unlocated.clear();
                    let located = self.locator.map(|((index, _), _)| index);
                    let mut owners = located.into_iter().chain([index]);
                    return owners.try_for_each(|index| self.invalidate_lobs(index, UNLOCATED));
                }
            }
        }
        self.apply_unlocated(storage)
    }

    /// Writes that no INSERT has claimed belong to the latest locator.
    fn apply_unlocated(&mut self, storage: &StorageFormat) -> Result<()> {
        for call in std::mem::take(&mut self.unlocated) {
            let (cell, _) =
                self.locator.context("a LOB write does not say which row it belongs to")?;
            self.apply(cell, &call, storage)?;
        }
        Ok(())
    }

    fn store_whole_lobs(&mut self) -> Result<()> {
        for (cell, lob) in self.lobs.extract_if(.., |_, lob| lob.is_whole()).collect::<Vec<_>>() {
            let json = self.values.add(|out| {
                lob.write_json(out);
                Ok(())
            })?;
            self.set(cell, Some(json));
        }
        Ok(())
    }

    pub(super) fn end_writes(&mut self, storage: &StorageFormat) -> Result<()> {
        ensure!(self.document.is_none(), "an XML document or a long string has no end");
        self.apply_unlocated(storage)?;
        self.store_whole_lobs()
    }

    pub(super) fn begin_document(
        &mut self,
        locator: Locator,
        entry: &RedoEntry,
        storage: &StorageFormat,
    ) -> Result<()> {
        self.end_writes(storage)?;
        self.document = Some((self.locate(locator, entry, storage)?, Document::default()));
        Ok(())
    }

    pub(super) fn extend_document(&mut self, piece: Literal) -> Result<()> {
        self.document.as_mut().context(NO_BEGINNING)?.1.extend(piece)
    }

    pub(super) fn end_document(&mut self, storage: &StorageFormat) -> Result<()> {
        let (cell, document) = self.document.take().context(NO_BEGINNING)?;
        let field = &self.changes[cell.0].table.fields[cell.1];
        match self.values.add(|out| document.write_json(field, storage, out)) {
            Err(error) if error.is::<Unreadable>() => {
                self.invalidate_lobs(cell.0, &error.to_string())
            }
            json => json.map(|json| self.set(cell, Some(json))),
        }
    }
}
