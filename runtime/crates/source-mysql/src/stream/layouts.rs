//! Works out how to decode the rows behind a table map: by the map's own metadata where that is full,
//! and else by the schema history, held against the map and the catalog.

use std::collections::BTreeMap;
use std::rc::Rc;

use anyhow::Result;
use plugin_sdk::TableName;

use super::MysqlStream;
use super::transactions::{is_decoding_error, with_resync_remedy};
use crate::binlog::{DumpRequest, JsonStyle, MappedTable, RowLayout, TableMap};
use crate::history::LoggedStatement;
use crate::position::FileOffset;
use crate::schema::{ColumnDefinition, ColumnType, RowEncoder, TableDefinition, TableSchema};
use crate::server::catalog;

/// The first column of a MariaDB sequence, which logs rows as a table does.
const SEQUENCE_COLUMN: &str = "next_not_cached_value";
/// A table gets a new id, and so a new map, whenever the server opens it again.
const MAX_LAYOUTS: usize = 10_000;

#[derive(Clone)]
pub enum TableRows {
    LeftOut,
    /// The table's schema is not known, so its rows cannot be decoded.
    Unknown(TableName),
    Known(Rc<RowLayout>),
}

/// What the binlog has beyond the position.
#[derive(Default)]
pub struct Lookahead {
    /// Each with the end of its transaction.
    statements: Vec<(FileOffset, LoggedStatement)>,
    read_until: Option<FileOffset>,
    /// Up to where each table is known to have had no DDL but what the binlog shows.
    verified_until: BTreeMap<TableName, FileOffset>,
}

impl MysqlStream<'_> {
    /// Gives the map's table id too. `at` is where its transaction begins.
    pub(super) fn layout(&mut self, bytes: &[u8], at: &FileOffset) -> Result<(u64, TableRows)> {
        let map = TableMap::parse(bytes)?;
        if let Some(rows) = self.layouts.get(bytes) {
            return Ok((map.id, rows.clone()));
        }
        let rows = self.new_layout(&map, at)?;
        if self.layouts.len() >= MAX_LAYOUTS {
            self.layouts.clear();
        }
        self.layouts.insert(bytes.into(), rows.clone());
        Ok((map.id, rows))
    }

    pub(super) fn forget_layouts(&mut self) {
        self.layouts.clear();
        self.encoders.clear();
    }

    fn new_layout(&mut self, map: &TableMap, at: &FileOffset) -> Result<TableRows> {
        let name = self.client.server.table(&map.name.schema, &map.name.table);
        let state = self.emitter.tables.get(&name);
        let (is_new, has_definition) =
            (state.is_none(), state.is_some_and(|state| state.definition.is_some()));
        let mut is_captured = self.should_capture(&name);
        let mut is_in_catalog = true;
        if is_captured && !has_definition {
            let found = self.look_up_new(&name)?;
            (is_captured, is_in_catalog) = (found.is_some(), found.flatten().is_some());
        }
        let is_parent = !self.cascades.plan.references_to(&name).is_empty();
        let is_sent = is_captured && !self.emitter.tables.awaits_truncate(&name);
        if !is_sent && !is_parent && self.cascades.table(&name).is_none() {
            return Ok(TableRows::LeftOut);
        }
        let mapped = map.describe(self.history.get(&name), &mut self.client.charsets());
        let mapped = match mapped {
            Err(error) if !is_sent && is_decoding_error(&error) => {
                return self.forget_schema(&name).map(|()| TableRows::Unknown(name));
            }
            mapped => mapped.map_err(|error| with_resync_remedy(error, &name, at))?,
        };
        let is_sequence = match &mapped {
            Some(mapped) => mapped.definition.column(SEQUENCE_COLUMN).is_some(),
            None => is_new && !is_in_catalog,
        };
        if self.client.server.is_mariadb && is_sequence {
            return Ok(TableRows::LeftOut);
        }
        if is_captured && is_new {
            self.add_table(&name);
            self.follow_schemas(None)?;
        }
        let Some(MappedTable { mut definition, sizes, is_logged }) = mapped else {
            if self.history.get(&name).is_some() {
                self.count_unexplained_change(&name)?;
            }
            return self.forget_schema(&name).map(|()| TableRows::Unknown(name));
        };
        if is_logged {
            self.complete_definition(&name, &mut definition)?;
        } else if !self.has_only_logged_ddl(&name, at)? {
            return self.forget_schema(&name).map(|()| TableRows::Unknown(name));
        }
        let table = RowEncoder::new(name.clone(), definition.clone(), &mut self.client.charsets())?;
        if is_sent {
            self.apply_definition(&name, definition)?;
        }
        let json_style =
            if self.client.server.is_57() { JsonStyle::Mysql57 } else { JsonStyle::Mysql8 };
        Ok(TableRows::Known(Rc::new(RowLayout { table, sizes, is_logged, json_style })))
    }

    /// DDL that is not logged can rename or reorder columns and leave the table map as it was. So
    /// the schema, with all the DDL that is yet to come, must give the catalog's.
    fn has_only_logged_ddl(&mut self, name: &TableName, at: &FileOffset) -> Result<bool> {
        if self.lookahead.verified_until.get(name).is_some_and(|until| !at.has_reached(until)) {
            return Ok(true);
        }
        let server = &self.client.server;
        let session = &mut self.client.session;
        let read = catalog::describe_unlocked(server, session, name)
            .or_else(|_| catalog::look_up(server, session, name));
        let (description, end) = (self.explain_denial(name, read)?, self.client.end_of_log()?);
        let agrees = |own: Option<&TableSchema>| {
            own.zip(description.as_ref())
                .is_none_or(|(own, listed)| own.definition.decodes_like(&listed.schema.definition))
        };
        if !agrees(self.history.get(name)) {
            let Lookahead { statements, read_until, .. } = &mut self.lookahead;
            statements.retain(|(end, _)| !at.has_reached(end));
            let start = read_until
                .clone()
                .filter(|until| until.has_reached(at))
                .unwrap_or_else(|| at.clone());
            statements.extend(self.client.ddl_until(&DumpRequest::At(start), &end)?);
            *read_until = Some(end.clone());
            let mut later = self.history.clone();
            statements
                .iter()
                .for_each(|(_, logged)| later.apply(logged, &self.client.server, |_| true));
            if !agrees(later.get(name)) {
                return Ok(false);
            }
        }
        self.lookahead.verified_until.insert(name.clone(), end);
        Ok(true)
    }

    /// Adds what even full metadata does not tell.
    fn complete_definition(
        &mut self,
        name: &TableName,
        logged: &mut TableDefinition,
    ) -> Result<()> {
        if let Some(TableSchema { definition: tracked, .. }) = self.history.get(name) {
            let mut completed = TableDefinition {
                auto_increment: tracked.auto_increment.clone(),
                ..logged.clone()
            };
            let is_alike = |(own, tracked): &(&mut ColumnDefinition, &ColumnDefinition)| {
                own.kind == tracked.kind.as_logged()
            };
            let pairs = completed.columns.iter_mut().zip(&tracked.columns).filter(is_alike);
            pairs.for_each(|(own, tracked)| own.kind = tracked.kind.clone());
            if completed.matches_structure(tracked) {
                *logged = completed;
                return Ok(());
            }
            self.forget_schema(name)?;
        }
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
        let known = state.definition.clone();
        let present = if is_known { None } else { self.look_up(name)? };
        let hints = present.iter().map(|description| &description.schema.definition).chain(&known);
        for column in &mut logged.columns {
            let mut namesakes = hints.clone().filter_map(|hint| hint.column(&column.name));
            if let Some(namesake) = namesakes.find(|hint| hint.kind.as_logged() == column.kind) {
                column.kind = namesake.kind.clone();
            }
        }
        Ok(())
    }
}
