//! Keeps each table's shape, and its targets' rows, in step with its definition.

use std::rc::Rc;

use anyhow::{Result, ensure};
use cdc_source_kit::snapshot::{LogPosition, SnapshotProgress};
use plugin_sdk::TableName;
use tracing::info;

use super::Stream;
use super::deliver::undeliverable;
use super::looks::look_up;
use crate::binlog::{Layout, TableMap};
use crate::note::Note;
use crate::place::Location;
use crate::schema::evolve::{Alteration, Effect, judge, judge_unseen, respells};
use crate::schema::{Definition, Kind, Names, Table};

/// The first column of a MariaDB sequence, which logs rows as a table does.
const SEQUENCE: &str = "next_not_cached_value";
const SURPRISES: u32 = 3;

impl Stream<'_> {
    /// None for a table that is left out.
    pub(super) fn layout(&mut self, map: &TableMap, at: &Location) -> Result<Option<Rc<Layout>>> {
        if let Some(layout) = self.layouts.get(map.contents) {
            return Ok(layout.clone());
        }
        let layout = self.new_layout(map, at)?.map(Rc::new);
        self.layouts.insert(map.contents.into(), layout.clone());
        Ok(layout)
    }

    fn new_layout(&mut self, map: &TableMap, at: &Location) -> Result<Option<Layout>> {
        let name = self.link.server.table(&map.name.schema, &map.name.table);
        if !self.takes(&name) {
            return Ok(None);
        }
        let note = self.out.tables.get(&name);
        if self.out.tables.awaits_truncate(&name) {
            return Ok(None);
        }
        if note.is_none_or(|note| note.definition.is_none()) && self.look_up_new(&name)?.is_none() {
            return Ok(None);
        }
        let defined = map.define(&mut self.link.charsets());
        let (mut definition, sizes) = defined.map_err(|error| undeliverable(error, &name, at))?;
        if self.link.server.is_mariadb && definition.column(SEQUENCE).is_some() {
            return Ok(None);
        }
        if !self.out.tables.contains(&name) {
            self.admit(&name);
        }
        self.complete(&name, &mut definition)?;
        let table = Table::new(name.clone(), definition.clone(), &mut self.link.charsets())?;
        self.define(&name, definition)?;
        Ok(Some(Layout { table, sizes }))
    }

    /// Adds what a table map does not tell.
    fn complete(&mut self, name: &TableName, logged: &mut Definition) -> Result<()> {
        let Some(note) = self.out.tables.get(name) else { return Ok(()) };
        let changes = || note.alterations.iter().flat_map(|alteration| &alteration.changed);
        logged.counter = (note.definition.as_ref().and_then(|known| known.counter.clone()))
            .filter(|counter| changes().all(|own| own.counts || own.from != *counter));

        let binary = [Kind::Uuid.as_logged(), Kind::Inet4.as_logged()];
        let may_be_spelt = logged.columns.iter().any(|column| binary.contains(&column.kind));
        if !self.link.server.is_mariadb || !may_be_spelt {
            return Ok(());
        }
        let is_known = note.definition.is_some() && note.alterations.is_empty();
        let present = if is_known { None } else { look_up(&mut self.link, name)? };
        let hints = present.iter().map(|own| &own.definition).chain(&note.definition);
        for column in &mut logged.columns {
            let mut namesakes = hints.clone().filter_map(|hint| hint.column(&column.name));
            if let Some(namesake) = namesakes.find(|own| own.kind.as_logged() == column.kind) {
                column.kind = namesake.kind.clone();
            }
        }
        Ok(())
    }

    /// Takes the definition that the table has at the position.
    pub(super) fn define(&mut self, name: &TableName, new: Definition) -> Result<()> {
        let Some(note) = self.out.tables.get(name) else { return Ok(()) };
        let Some(old) = note.definition.clone() else { return self.define_first(name, new) };
        let is_surprise = note.alterations.is_empty();
        if is_surprise && old.is_like(&new) {
            if new.counter != old.counter {
                self.out.tables.edit(name)?.definition = Some(new);
            }
            return Ok(());
        }
        let mut verdict = judge(&old, &new, &note.alterations, &note.gone);
        if note.has_generated && respells(&old, &new) {
            verdict.effect = Effect::Replace;
        }
        if is_surprise {
            self.note_surprise(name)?;
        }
        // Under the old shape, so that the targets are empty when they take new types or a new key.
        self.suffer(name, verdict.effect)?;
        let mut shape = verdict.shape(name, &new);
        shape.moved_from = self.out.tables.edit(name)?.moved_from.clone();
        if shape != old.shape(name) {
            self.out.drain()?;
            self.out.batcher.altered_table(&shape, self.out.position.to_json()?)?;
        }
        self.layouts.clear();
        let note = self.out.tables.edit(name)?;
        note.gone.extend(old.columns.iter().map(|column| column.name.to_lowercase()));
        new.columns.iter().for_each(|column| _ = note.gone.remove(&column.name.to_lowercase()));
        (note.definition, note.alterations, note.moved_from) = (Some(new), Vec::new(), None);
        Ok(())
    }

    /// With a `start` in the past, DDL can come before anything has told what the table is like.
    fn define_first(&mut self, name: &TableName, new: Definition) -> Result<()> {
        let former =
            self.out.tables.former_shape(name).filter(|former| **former != new.shape(name));
        if let Some(former) = former.cloned() {
            let truncate = self.writer.truncate(&Names::new(name, &former.key)?, true)?;
            self.out.batcher.truncate_former_table(&former, truncate)?;
            self.out.drain()?;
        }
        self.out.tables.clear_former_shape(name);
        let note = self.out.tables.edit(name)?;
        let verdict = judge_unseen(&new, &std::mem::take(&mut note.alterations));
        let mut shape = verdict.shape(name, &new);
        shape.moved_from = note.moved_from.take();
        self.out.batcher.new_table(&shape)?;
        note.definition = Some(new);
        if std::mem::take(&mut note.owes_truncate) {
            let is_copied_again = note.copy.is_some();
            return self.empty(name, is_copied_again).map(drop);
        }
        self.suffer(name, verdict.effect)
    }

    fn suffer(&mut self, name: &TableName, effect: Effect) -> Result<()> {
        match effect {
            Effect::None => {}
            Effect::Fill => {
                info!("DDL has given the rows of {name} new values, so it will be copied again");
                self.out.tables.edit(name)?.copy.get_or_insert_default().last_key = None;
            }
            Effect::Replace => self.start_afresh(name)?,
        }
        Ok(())
    }

    fn note_surprise(&mut self, name: &TableName) -> Result<()> {
        let count = self.surprises.entry(name.clone()).or_default();
        *count += 1;
        ensure!(
            *count <= SURPRISES,
            "the columns of {name} keep changing with no DDL in the binlog. If that is done under \
             sql_log_bin = 0, run again; else leave the table out, and report this with its \
             CREATE TABLE"
        );
        self.looks.want(name);
        Ok(())
    }

    /// Notes a statement that may have changed the table's definition.
    pub(super) fn alter(&mut self, name: &TableName, alteration: Alteration) -> Result<()> {
        let note = self.out.tables.edit(name)?;
        note.has_generated |= alteration.added.iter().any(|own| own.has_values);
        (note.unique, note.rebuild.has_tool) = (None, false);
        note.alterations
            .extend((note.definition.is_some() || note.is_unread).then_some(alteration));
        self.unsettle(name);
        Ok(())
    }

    /// For a table whose rows have come, gone or changed with no events.
    pub(super) fn replace(&mut self, name: &TableName) -> Result<()> {
        self.alter(name, Alteration::default())?;
        self.start_afresh(name)
    }

    fn start_afresh(&mut self, name: &TableName) -> Result<()> {
        let was_emptied = self.empty(name, true)?;
        let copy = self.out.tables.edit(name)?.copy.get_or_insert_default();
        if was_emptied {
            info!(
                "the rows of {name} have changed with no events; it is emptied, and copied again"
            );
            *copy = SnapshotProgress::default();
        }
        Ok(())
    }

    /// Sends a truncate, or says that no target has rows.
    pub(super) fn empty(&mut self, name: &TableName, is_copied_again: bool) -> Result<bool> {
        let note = self.out.tables.edit(name)?;
        let Some(definition) = &note.definition else {
            note.owes_truncate = note.is_unread;
            return Ok(note.is_unread);
        };
        self.out
            .batcher
            .change(self.writer.truncate(&Names::new(name, &definition.key)?, is_copied_again)?)?;
        Ok(true)
    }

    pub(super) fn admit(&mut self, name: &TableName) {
        info!("{name} is new");
        self.out.tables.add(name, Note::new());
        self.unsettle(name);
    }

    /// The backlog must not outlive the table's shape, so its rows must be checkpointed already.
    pub(super) fn depart(&mut self, name: &TableName) {
        let definition = self.out.tables.remove(name).and_then(|note| note.definition);
        definition.into_iter().for_each(|last| self.out.tables.set_former_shape(last.shape(name)));
        self.unsettle(name);
    }

    fn unsettle(&mut self, name: &TableName) {
        self.looks.want(name);
        self.layouts.clear();
    }
}
