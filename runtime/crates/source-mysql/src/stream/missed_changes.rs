//! Keeps the schema history and the row cache in step, and makes up for the changes that could not
//! be worked out while either was incomplete.

use std::collections::BTreeSet;

use anyhow::Result;
use plugin_sdk::TableName;
use tracing::info;

use super::MysqlStream;
use crate::cascade::{CascadePlan, Effect, LoadStage};
use crate::history::LoggedStatement;
use crate::schema::TableSchema;
use crate::schema::evolve::{Alteration, RowEffect, changes_text_form, diff_schemas};
use crate::sql::{Statement, Tokens};
use crate::table_state::{MysqlTableState, Probe, as_shadow};

impl MysqlStream<'_> {
    /// Whether the table's schema is kept: it is captured, or its changes cascade to one that is.
    pub(super) fn is_followed(&self, name: &TableName) -> bool {
        self.emitter.tables.contains(name) || self.parents.borrow().contains(name)
    }

    /// Whether all of the table's next changes can be worked out.
    pub(super) fn is_known(&self, name: &TableName) -> bool {
        self.history.get(name).is_some() && self.cascades.is_complete(name)
    }

    /// Whether the table's changes are not to be sent now, and need not be made up for.
    pub(super) fn is_held_back(&self, name: &TableName) -> bool {
        let Some(state) = self.emitter.tables.get(name) else { return true };
        let is_keyless = state.definition.as_ref().is_some_and(|table| table.key.is_empty());
        // A row that was missed may hold a unique value in a target, until the backfill is asked for.
        let may_clash = state.has_missed_changes
            && self.history.get(name).is_some_and(|table| table.may_have_unique_index);
        // Until a keyless table is copied, its changes have no rows to apply to.
        self.is_before_start
            || (may_clash && state.snapshot.is_none())
            || state.snapshot.as_ref().is_some_and(|progress| {
                progress.needs_truncate || is_keyless || (state.is_unsent && !self.is_known(name))
            })
    }

    /// Follows any change of the history or of the captured tables. `altered` is a statement that
    /// has changed a table's columns, and none of its values.
    pub(super) fn follow_schemas(
        &mut self,
        altered: Option<(&TableName, &Alteration)>,
    ) -> Result<()> {
        let (tables, hides_cascades) = (&self.emitter.tables, self.client.server.hides_cascades());
        let captured = tables.captured().keys().filter(|_| hides_cascades).cloned().collect();
        let plan = CascadePlan::new(&captured, |name| self.history.get(name));
        let parents: BTreeSet<_> = plan.parents().cloned().collect();
        self.history.retain(|name| {
            tables.contains(name) || parents.contains(name) || as_shadow(tables, name).is_some()
        });
        for name in parents.difference(&self.parents.borrow()) {
            // They lack its rows, so they are read again when they commit.
            self.prepared.clear();
            if self.history.get(name).is_none() && !self.catalog_reads.contains(name) {
                self.catalog_reads.request(name);
            }
        }
        self.parents.replace(parents);
        self.cascades.set_plan(plan, altered, self.emitter.batcher)?;
        self.history.store(self.emitter.batcher)?;
        self.forget_layouts();
        self.may_have_snapshot = true;
        Ok(())
    }

    /// Applies a statement to the history and the row cache, after the captured tables have had it.
    pub(super) fn follow_statement(&mut self, logged: &LoggedStatement) -> Result<()> {
        let statement = &logged.statement;
        let is_wanted = |name: &TableName| {
            self.is_followed(name) || as_shadow(&self.emitter.tables, name).is_some()
        };
        let mut names: Vec<TableName> = statement.tables().into_iter().cloned().collect();
        if let Statement::DropSchema(schema) = statement {
            names.extend(
                self.parents.borrow().iter().filter(|name| name.schema == *schema).cloned(),
            );
        }
        // A captured table that it drops has left the tables already.
        let wanted: Vec<_> = names
            .iter()
            .filter(|name| is_wanted(name) || self.history.get(name).is_some())
            .cloned()
            .collect();
        if wanted.is_empty()
            && !matches!(statement, Statement::DefineSchema { .. } | Statement::DropSchema(_))
        {
            return Ok(());
        }
        // Their keys may name the table or its columns in a new way.
        let children = wanted.iter().flat_map(|name| self.cascades.plan.references_to(name));
        let children: Vec<_> = children.map(|reference| reference.child.clone()).collect();
        let old = names.first().and_then(|name| self.history.get(name)).cloned();
        let is_unread = |name: &&TableName| {
            self.history.get(name).is_none() && self.catalog_reads.contains(name)
        };
        let unread_parents: Vec<_> =
            self.cascades.plan.parents().filter(is_unread).cloned().collect();
        self.history.apply(logged, &self.client.server, |name| wanted.contains(name));
        wanted.iter().chain(&children).for_each(|name| self.catalog_reads.request(name));

        let (mut altered, mut emptied) = (None, None);
        match statement {
            Statement::Alter { table, alteration, clauses, new_name: None, .. } => {
                let schemas = old.as_ref().zip(self.history.get(table));
                altered = schemas
                    .filter(|(old, new)| keeps_values(old, new, alteration))
                    .map(|_| (table, alteration));
                // A key that goes before the catalog is read would hide what has cascaded through it.
                let clauses = Tokens(clauses);
                let drops_key = clauses.has_any(&["DROP FOREIGN", "DROP CONSTRAINT"]);
                if (drops_key && !unread_parents.is_empty())
                    || (schemas.is_none() && (drops_key || clauses.has_any(&["REFERENCES"])))
                {
                    self.miss_cascades_to(table)?;
                }
            }
            Statement::Drop(_) | Statement::DropSchema(_) => {
                for parent in unread_parents.iter().filter(|parent| names.contains(parent)) {
                    self.miss_cascades_from(parent, Effect::Any)?;
                }
            }
            Statement::Create { table, logs_all_rows: true, .. } | Statement::Truncate(table) => {
                emptied = Some(table)
            }
            Statement::Create { may_exist: true, .. } => names.clear(),
            _ => {}
        }
        for name in names.iter().filter(|name| altered.is_none_or(|(table, _)| table != *name)) {
            self.drop_cached_rows(name)?;
        }
        self.follow_schemas(altered)?;
        let Some(table) = emptied else { return Ok(()) };
        if self.client.filter.is_set() && self.emitter.tables.contains(table) {
            self.emitter.tables.edit(table)?.probe = Some(Probe::default());
        }
        self.cascades.clear(table, LoadStage::Complete, self.emitter.batcher)
    }

    /// Takes the catalog's schema, which holds at the position. [`Self::follow_schemas`] must follow.
    /// Says whether cascades to the table may have been missed.
    pub(super) fn adopt_schema(
        &mut self,
        name: &TableName,
        mut schema: TableSchema,
    ) -> Result<bool> {
        let old = self.history.get(name);
        let decoded_alike = old.filter(|old| old.definition.decodes_like(&schema.definition));
        let has_other_keys = match old {
            Some(old) => {
                !old.cascades_like(&schema)
                    || (decoded_alike.is_none() && schema.cascading_keys().next().is_some())
            }
            None => schema.cascading_keys().next().is_some(),
        };
        let may_have_wrong_rows =
            old.is_some() && decoded_alike.is_none() && !self.client.server.logs_full_metadata();
        // Those labels are from the DDL's own text, or from the rows.
        let old_columns = decoded_alike.into_iter().flat_map(|old| &old.definition.columns);
        for (new, old) in schema.definition.columns.iter_mut().zip(old_columns) {
            (new.labels, new.doubtful_labels) = (old.labels.clone(), old.doubtful_labels.clone());
        }
        self.history.set(name, Some(schema));
        if may_have_wrong_rows {
            self.miss_changes(name)?;
        }
        Ok(has_other_keys && self.client.server.hides_cascades())
    }

    /// The table's rows are passed over until the catalog has told its schema again.
    pub(super) fn forget_schema(&mut self, name: &TableName) -> Result<()> {
        if !self.catalog_reads.contains(name) {
            self.catalog_reads.request(name);
        }
        if self.history.get(name).is_none() {
            return Ok(());
        }
        info!("the binlog does not tell what the columns of {name} are, so the catalog is read");
        self.history.set(name, None);
        self.follow_schemas(None)
    }

    /// Notes rows that could not be decoded.
    pub(super) fn miss_rows(&mut self, name: &TableName, may_cascade: bool) -> Result<()> {
        self.round_changes.iter_mut().for_each(|changes| _ = changes.record_change(name));
        self.miss_changes(name)?;
        if may_cascade { self.miss_cascades_from(name, Effect::Any) } else { Ok(()) }
    }

    /// Notes that foreign keys may have changed the table's rows unseen.
    pub(super) fn miss_cascades_to(&mut self, name: &TableName) -> Result<()> {
        if !self.client.server.hides_cascades() {
            return Ok(());
        }
        self.drop_cached_rows(name)?;
        self.miss_changes(name)?;
        self.miss_cascades_from(name, Effect::Any)
    }

    /// Notes that some rows of the table, which are not known, have had this effect.
    pub(super) fn miss_cascades_from(&mut self, name: &TableName, effect: Effect) -> Result<()> {
        for table in self.cascades.plan.reached_by(name, effect) {
            self.drop_cached_rows(&table)?;
            self.miss_changes(&table)?;
        }
        Ok(())
    }

    pub(super) fn miss_changes(&mut self, name: &TableName) -> Result<()> {
        let is_noted = self.emitter.tables.get(name).is_none_or(|state| state.has_missed_changes);
        if !is_noted && !self.is_held_back(name) {
            (self.emitter.tables.edit(name)?.has_missed_changes, self.may_have_snapshot) =
                (true, true);
        }
        Ok(())
    }

    /// Has each table read again that has missed changes, once it can miss no more.
    pub(super) fn make_up_for_missed_changes(&mut self) -> Result<()> {
        let is_due = |(name, state): &(&TableName, &MysqlTableState)| {
            state.has_missed_changes
                && state.snapshot.is_none()
                && self.is_known(name)
                && !self.catalog_reads.contains(name)
        };
        let due = self.emitter.tables.captured().iter().filter(is_due);
        for name in due.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
            self.emitter.tables.edit(&name)?.has_missed_changes = false;
            self.reread_rows(&name)?;
        }
        Ok(())
    }
}

fn keeps_values(old: &TableSchema, new: &TableSchema, alteration: &Alteration) -> bool {
    let (old, new) = (&old.definition, &new.definition);
    let diff = diff_schemas(old, new, std::slice::from_ref(alteration), &BTreeSet::new());
    !alteration.replaces_rows && diff.effect == RowEffect::None && !changes_text_form(old, new)
}
