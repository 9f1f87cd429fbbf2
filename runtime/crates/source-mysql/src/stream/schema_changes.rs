//! Keeps each table's shape, and its targets' rows, in step with its definition.

use std::rc::Rc;

use anyhow::{Result, ensure};
use cdc_source_kit::snapshot::{LogPosition, SnapshotProgress};
use plugin_sdk::TableName;
use tracing::info;

use super::MysqlStream;
use super::catalog_reads::look_up;
use super::transactions::with_resync_remedy;
use crate::binlog::{RowLayout, TableMap};
use crate::position::FileOffset;
use crate::schema::evolve::{
    Alteration, RowEffect, changes_text_form, diff_schemas, diff_without_old_schema,
};
use crate::schema::{ColumnType, RowEncoder, TableDefinition, TableNameJson};
use crate::table_state::MysqlTableState;

/// The first column of a MariaDB sequence, which logs rows as a table does.
const SEQUENCE_COLUMN: &str = "next_not_cached_value";
const MAX_UNEXPLAINED_CHANGES: u32 = 3;

impl MysqlStream<'_> {
    /// Gives None for a table that is left out.
    pub(super) fn layout(
        &mut self,
        map: &TableMap,
        at: &FileOffset,
    ) -> Result<Option<Rc<RowLayout>>> {
        if let Some(layout) = self.layouts.get(map.contents) {
            return Ok(layout.clone());
        }
        let layout = self.new_layout(map, at)?.map(Rc::new);
        self.layouts.insert(map.contents.into(), layout.clone());
        Ok(layout)
    }

    fn new_layout(&mut self, map: &TableMap, at: &FileOffset) -> Result<Option<RowLayout>> {
        let name = self.client.server.table(&map.name.schema, &map.name.table);
        if !self.should_capture(&name) {
            return Ok(None);
        }
        let state = self.emitter.tables.get(&name);
        if self.emitter.tables.awaits_truncate(&name) {
            return Ok(None);
        }
        if state.is_none_or(|state| state.definition.is_none())
            && self.look_up_new(&name)?.is_none()
        {
            return Ok(None);
        }
        let defined = map.to_definition(&mut self.client.charsets());
        let (mut definition, sizes) =
            defined.map_err(|error| with_resync_remedy(error, &name, at))?;
        if self.client.server.is_mariadb && definition.column(SEQUENCE_COLUMN).is_some() {
            return Ok(None);
        }
        if !self.emitter.tables.contains(&name) {
            self.add_table(&name);
        }
        self.complete_definition(&name, &mut definition)?;
        let table = RowEncoder::new(name.clone(), definition.clone(), &mut self.client.charsets())?;
        self.apply_definition(&name, definition)?;
        Ok(Some(RowLayout { table, sizes }))
    }

    /// Adds what a table map does not tell.
    fn complete_definition(
        &mut self,
        name: &TableName,
        logged: &mut TableDefinition,
    ) -> Result<()> {
        let Some(state) = self.emitter.tables.get(name) else { return Ok(()) };
        let changes = || state.alterations.iter().flat_map(|alteration| &alteration.changed);
        let is_kept = |column: &String| {
            changes().all(|change| change.is_auto_increment || change.from != *column)
        };
        let known = state.definition.as_ref().and_then(|known| known.auto_increment.clone());
        logged.auto_increment = known.filter(is_kept);

        let binary = [ColumnType::Uuid.as_logged(), ColumnType::Inet4.as_logged()];
        let may_be_uuid_or_address =
            logged.columns.iter().any(|column| binary.contains(&column.kind));
        if !self.client.server.is_mariadb || !may_be_uuid_or_address {
            return Ok(());
        }
        let is_known = state.definition.is_some() && state.alterations.is_empty();
        let present = if is_known { None } else { look_up(&mut self.client, name)? };
        let hints =
            present.iter().map(|description| &description.definition).chain(&state.definition);
        for column in &mut logged.columns {
            let mut namesakes = hints.clone().filter_map(|hint| hint.column(&column.name));
            if let Some(namesake) = namesakes.find(|hint| hint.kind.as_logged() == column.kind) {
                column.kind = namesake.kind.clone();
            }
        }
        Ok(())
    }

    /// Takes the definition that the table has at the position.
    pub(super) fn apply_definition(
        &mut self,
        name: &TableName,
        new: TableDefinition,
    ) -> Result<()> {
        let Some(state) = self.emitter.tables.get(name) else { return Ok(()) };
        let Some(old) = state.definition.clone() else {
            return self.apply_first_definition(name, new);
        };
        let is_unexplained = state.alterations.is_empty();
        if is_unexplained && old.matches_structure(&new) {
            if new.auto_increment != old.auto_increment {
                self.emitter.tables.edit(name)?.definition = Some(new);
            }
            return Ok(());
        }
        let mut diff = diff_schemas(&old, &new, &state.alterations, &state.removed_columns);
        if state.has_generated && changes_text_form(&old, &new) {
            diff.effect = RowEffect::Replace;
        }
        if is_unexplained {
            self.count_unexplained_change(name)?;
        }
        // This comes under the old shape, so that the targets are empty when they take new types or
        // a new key.
        self.apply_row_effect(name, diff.effect)?;
        let mut shape = diff.shape(name, &new);
        shape.moved_from = self.emitter.tables.edit(name)?.moved_from.clone();
        if shape != old.shape(name) {
            self.emitter.drain()?;
            self.emitter.batcher.push_altered_table(&shape, self.emitter.position.to_json()?)?;
        }
        self.layouts.clear();
        let state = self.emitter.tables.edit(name)?;
        state.removed_columns.extend(old.columns.iter().map(|column| column.name.to_lowercase()));
        new.columns
            .iter()
            .for_each(|column| _ = state.removed_columns.remove(&column.name.to_lowercase()));
        (state.definition, state.alterations, state.moved_from) = (Some(new), Vec::new(), None);
        Ok(())
    }

    /// With a `start` in the past, DDL can come before anything has told what the table is like.
    fn apply_first_definition(&mut self, name: &TableName, new: TableDefinition) -> Result<()> {
        let former =
            self.emitter.tables.former_shape(name).filter(|former| **former != new.shape(name));
        if let Some(former) = former.cloned() {
            let truncate = self.writer.truncate(&TableNameJson::new(name, &former.key)?, true)?;
            self.emitter.batcher.truncate_former_table(&former, truncate)?;
            self.emitter.drain()?;
        }
        self.emitter.tables.clear_former_shape(name);
        let state = self.emitter.tables.edit(name)?;
        let diff = diff_without_old_schema(&new, &std::mem::take(&mut state.alterations));
        let mut shape = diff.shape(name, &new);
        shape.moved_from = state.moved_from.take();
        self.emitter.batcher.push_new_table(&shape)?;
        state.definition = Some(new);
        if std::mem::take(&mut state.owes_truncate) {
            let is_copied_again = state.snapshot.is_some();
            return self.truncate_targets(name, is_copied_again).map(drop);
        }
        self.apply_row_effect(name, diff.effect)
    }

    fn apply_row_effect(&mut self, name: &TableName, effect: RowEffect) -> Result<()> {
        match effect {
            RowEffect::None => {}
            RowEffect::Backfill => {
                info!("DDL has given the rows of {name} new values, so it will be copied again");
                self.emitter.tables.edit(name)?.snapshot.get_or_insert_default().last_key = None;
            }
            RowEffect::Replace => self.truncate_and_copy_again(name)?,
        }
        Ok(())
    }

    fn count_unexplained_change(&mut self, name: &TableName) -> Result<()> {
        let count = self.unexplained_changes.entry(name.clone()).or_default();
        *count += 1;
        ensure!(
            *count <= MAX_UNEXPLAINED_CHANGES,
            "the columns of {name} keep changing with no DDL in the binlog. If that is done under \
             sql_log_bin = 0, run again; else leave the table out, and report this with its \
             CREATE TABLE"
        );
        self.catalog_reads.request(name);
        Ok(())
    }

    /// Notes a statement that may have changed the table's definition.
    pub(super) fn record_alteration(
        &mut self,
        name: &TableName,
        alteration: Alteration,
    ) -> Result<()> {
        let state = self.emitter.tables.edit(name)?;
        state.has_generated |= alteration.added.iter().any(|added| added.has_values);
        (state.unique_columns, state.online_change.has_tool) = (None, false);
        state
            .alterations
            .extend((state.definition.is_some() || state.is_unread).then_some(alteration));
        self.invalidate_schema(name);
        Ok(())
    }

    /// Has a table read again whose rows have come, gone or changed with no events.
    pub(super) fn reread_rows(&mut self, name: &TableName) -> Result<()> {
        let state = self.emitter.tables.edit(name)?;
        let has_key =
            state.definition.as_ref().is_some_and(|definition| !definition.key.is_empty());
        match has_key && state.snapshot.is_none() && self.emitter.batcher.request_backfill(name) {
            true => self.record_alteration(name, Alteration::default()),
            false => self.replace_rows(name),
        }
    }

    /// Truncates a table whose name may now stand for another, and copies it again.
    pub(super) fn replace_rows(&mut self, name: &TableName) -> Result<()> {
        self.record_alteration(name, Alteration::default())?;
        self.truncate_and_copy_again(name)
    }

    fn truncate_and_copy_again(&mut self, name: &TableName) -> Result<()> {
        let was_truncated = self.truncate_targets(name, true)?;
        let progress = self.emitter.tables.edit(name)?.snapshot.get_or_insert_default();
        if was_truncated {
            info!(
                "the rows of {name} have changed with no events; it is emptied, and copied again"
            );
            *progress = SnapshotProgress::default();
        }
        Ok(())
    }

    /// Sends a truncate, now or with the first shape. Returns false if no target has rows.
    pub(super) fn truncate_targets(
        &mut self,
        name: &TableName,
        is_copied_again: bool,
    ) -> Result<bool> {
        let state = self.emitter.tables.edit(name)?;
        let Some(definition) = &state.definition else {
            state.owes_truncate = state.is_unread;
            return Ok(state.is_unread);
        };
        self.emitter.batcher.push_change(
            self.writer.truncate(&TableNameJson::new(name, &definition.key)?, is_copied_again)?,
        )?;
        Ok(true)
    }

    pub(super) fn add_table(&mut self, name: &TableName) {
        info!("{name} is new");
        self.emitter.tables.add(name, MysqlTableState::new());
        self.invalidate_schema(name);
    }

    /// The backlog must not outlive the table's shape, so its rows must be checkpointed already.
    pub(super) fn remove_table(&mut self, name: &TableName) {
        let definition = self.emitter.tables.remove(name).and_then(|state| state.definition);
        definition
            .into_iter()
            .for_each(|last| self.emitter.tables.set_former_shape(last.shape(name)));
        self.invalidate_schema(name);
    }

    fn invalidate_schema(&mut self, name: &TableName) {
        self.catalog_reads.request(name);
        self.layouts.clear();
    }
}
