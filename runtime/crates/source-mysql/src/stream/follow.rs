//! Follows the statements in the binlog.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use plugin_sdk::TableName;
use tracing::warn;

use super::Stream;
use crate::binlog::Query;
use crate::note::{Rebuild, as_shadow};
use crate::place::Location;
use crate::schema::evolve::Alteration;
use crate::settings::can_be_captured;
use crate::shadow::{Role, Shadow};
use crate::sql::{Context, Statement};

impl Stream<'_> {
    pub(super) fn read_statement(&mut self, query: &Query) -> Result<Statement> {
        let mut charsets = self.link.charsets();
        let charset = match query.collation.filter(|_| !query.text.is_ascii()) {
            Some(collation) => charsets.server.charset(collation)?,
            None => "utf8mb4",
        };
        let text = charsets.get(charset)?.decode_statement(&query.text);
        let (&Query { schema, sql_mode, .. }, folds) = (query, self.link.server.folds_names());
        Ok(Statement::parse(&text, Context { schema, sql_mode, folds }))
    }

    /// Whether a table of this name is to be captured.
    pub(super) fn takes(&self, name: &TableName) -> bool {
        can_be_captured(name)
            && self.link.settings.tables.has(name)
            && as_shadow(&self.out.tables, name).is_none()
            && !self.denied.contains(name)
    }

    fn has(&self, name: &TableName) -> bool {
        self.out.tables.contains(name)
    }

    /// No batch ends once a note has changed, so a statement is followed whole or not at all.
    pub(super) fn follow(&mut self, statement: Statement) -> Result<()> {
        match statement {
            Statement::Harmless | Statement::Write { .. } => {}
            Statement::Create { table, logs_all_rows, may_exist } => {
                self.create(&table, logs_all_rows, may_exist)?;
            }
            Statement::Alter {
                table,
                mut alteration,
                is_unsafe_online,
                cascades,
                new_name,
                partner,
            } => {
                if new_name.is_some() && self.has(&table) {
                    self.out.drain()?;
                }
                // Rows may go by it before the catalog shows it, and the run stops.
                alteration.replaces_rows |= cascades
                    && self.link.server.hides_cascades()
                    && !self.link.settings.allow_cascades.takes(&table.schema, &table.table);
                self.alter_any(&table, alteration, is_unsafe_online)?;
                partner.iter().try_for_each(|partner| self.fill(partner))?;
                new_name.into_iter().try_for_each(|new| self.rename(&[(table.clone(), new)]))?;
            }
            Statement::Mirror(table) if self.has(&table) => {
                // These tools can be told to leave rows behind, of which the binlog shows nothing.
                let trusted = &self.link.settings.trust_online_changes;
                self.out.tables.edit(&table)?.rebuild.has_tool |=
                    trusted.takes(&table.schema, &table.table);
            }
            Statement::Truncate(table) if self.has(&table) => {
                self.alter(&table, Alteration::default())?;
                if self.empty(&table, false)? {
                    self.out.tables.edit(&table)?.copy = None;
                }
            }
            Statement::MayTruncate(table) if self.has(&table) => self.replace(&table)?,
            Statement::Mirror(_) | Statement::Truncate(_) | Statement::MayTruncate(_) => {}
            Statement::Rename(pairs) => {
                if pairs.iter().any(|(old, _)| self.has(old)) {
                    self.out.drain()?;
                }
                self.rename(&pairs)?;
            }
            Statement::Drop(tables) => self.drop_tables(&tables)?,
            Statement::DropSchema(schema) => {
                let tables = self.out.tables.captured().keys().filter(|name| name.schema == schema);
                self.drop_tables(&tables.cloned().collect::<Vec<_>>())?;
            }
        }
        Ok(())
    }

    fn create(&mut self, table: &TableName, logs_all_rows: bool, may_exist: bool) -> Result<()> {
        if let Some((rebuild, role)) = self.rebuild_with(table)? {
            match role {
                Role::New => rebuild.shadow = Some((table.table.clone(), Vec::new())),
                Role::Notes => rebuild.has_tool = true,
                Role::Old => {}
            }
        } else if let Some(note) = self.out.tables.get(table) {
            // The catalog may have shown it before the stream came this far.
            match may_exist || (logs_all_rows && note.definition.is_none()) {
                true => self.looks.want(table),
                false => self.replace(table)?,
            }
        } else if self.takes(table) {
            self.admit(table);
            self.out.tables.edit(table)?.copy.take_if(|copy| logs_all_rows && !copy.needs_truncate);
        }
        Ok(())
    }

    fn alter_any(
        &mut self,
        table: &TableName,
        mut alteration: Alteration,
        is_unsafe_online: bool,
    ) -> Result<()> {
        if let Some((Rebuild { shadow: Some((_, alterations)), .. }, Role::New)) =
            self.rebuild_with(table)?
        {
            // The tools copy rows with INSERT IGNORE.
            alteration.is_strict = false;
            alteration.replaces_rows |= is_unsafe_online;
            let added = alterations.iter_mut().flat_map(|own| &mut own.added);
            added.for_each(|own| own.has_values |= alteration.sets_default);
            alterations.push(alteration);
        } else if self.has(table) {
            self.alter_captured(table, vec![alteration])?;
        }
        Ok(())
    }

    fn alter_captured(&mut self, table: &TableName, alterations: Vec<Alteration>) -> Result<()> {
        let note = self.out.tables.get(table);
        let replaces_rows = alterations.iter().any(|alteration| {
            alteration.replaces_rows || note.is_some_and(|note| note.may_zero_dates(alteration))
        });
        alterations.into_iter().try_for_each(|own| self.alter(table, own))?;
        if !replaces_rows {
            return self.alter(table, Alteration::default());
        }
        // The copy looks at every row.
        self.out.tables.edit(table)?.has_bad_dates = Some(false);
        self.replace(table)
    }

    /// For a name that now stands for other rows.
    fn fill(&mut self, table: &TableName) -> Result<()> {
        if self.has(table) {
            self.replace(table)?;
        } else if self.takes(table) {
            self.admit(table);
        }
        Ok(())
    }

    fn rename(&mut self, pairs: &[(TableName, TableName)]) -> Result<()> {
        // For each name in the statement, the table that has it at the end.
        let mut holders = BTreeMap::new();
        for (old, new) in pairs {
            let holder = holders.insert(old, None).unwrap_or(Some(old));
            holders.insert(new, holder);
        }
        let first_name = |holder: &TableName| {
            let note = self.out.tables.get(holder)?;
            Some(note.moved_from.clone().unwrap_or_else(|| holder.clone()))
        };
        let moved = holders.iter().filter(|(name, holder)| **holder != Some(**name));
        let moved: Vec<_> =
            moved.filter_map(|(name, holder)| Some((*name, first_name((*holder)?)?))).collect();
        for (name, holder) in holders {
            match holder {
                Some(holder) if holder == name => {}
                Some(holder) if self.has(name) => {
                    let note = self.out.tables.edit(name)?;
                    let rebuild = std::mem::take(&mut note.rebuild);
                    match rebuild
                        .shadow
                        .filter(|_| rebuild.has_tool && holder.schema == name.schema)
                    {
                        Some((shadow, done))
                            if shadow == holder.table
                                && !done.iter().any(|own| note.may_merge_rows(own)) =>
                        {
                            self.alter_captured(name, done)?
                        }
                        _ => self.replace(name)?,
                    }
                }
                Some(_) => self.fill(name)?,
                None if self.has(name) => {
                    warn!("{name} was renamed; its targets keep their rows");
                    self.depart(name);
                }
                None => {}
            }
        }
        for (name, old) in moved {
            if self.has(name) {
                self.out.tables.edit(name)?.moved_from = Some(old);
            }
        }
        Ok(())
    }

    fn drop_tables(&mut self, tables: &[TableName]) -> Result<()> {
        if tables.iter().any(|table| self.has(table)) {
            self.out.drain()?;
        }
        for table in tables {
            if let Some((rebuild, Role::New)) = self.rebuild_with(table)? {
                *rebuild = Rebuild::default();
            } else if self.has(table) {
                warn!("{table} was dropped; its targets keep their rows");
                self.depart(table);
            }
        }
        Ok(())
    }

    fn rebuild_with(&mut self, table: &TableName) -> Result<Option<(&mut Rebuild, Role)>> {
        let Some(Shadow { base, role }) =
            as_shadow(&self.out.tables, table).filter(|own| self.has(&own.base))
        else {
            return Ok(None);
        };
        Ok(Some((&mut self.out.tables.edit(&base)?.rebuild, role)))
    }

    /// The captured tables that a statement in place of row events has changed. It stops the run
    /// unless it is allowed, as through a trigger or a view it may have changed any table.
    pub(super) fn written_to(
        &self,
        table: Option<TableName>,
        schemas: Vec<String>,
        at: &Location,
    ) -> Result<Vec<TableName>> {
        let captured =
            self.out.tables.captured().keys().filter(|name| schemas.contains(&name.schema));
        let target = table.as_ref().map_or("*", |own| &own.table);
        let allowed = &self.link.settings.allow_statements;
        let mut doubtful: Vec<&String> = captured.clone().map(|name| &name.schema).collect();
        let is_users = |schema: &&String| {
            !schema.is_empty() && can_be_captured(&TableName::new(schema, target))
        };
        doubtful.extend(schemas.iter().find(is_users).filter(|_| doubtful.is_empty()));
        if let Some(schema) = doubtful.into_iter().find(|schema| !allowed.takes(schema, target)) {
            bail!(
                "binlog {at}: a change to {schema}.{target} was logged as a statement, so its rows \
                 are not known. Set binlog_format to ROW in the client that made it. To get past \
                 it, set allow_statements = [\"{schema}.{target}\"]: a captured table among those \
                 is then emptied and copied again, and what a trigger or a view did to others is missed"
            );
        }
        Ok(captured.filter(|name| table.as_ref().is_none_or(|own| own == *name)).cloned().collect())
    }
}
