//! Reads from the catalog what DDL has made of a table, where no row has shown it yet.
//!
//! The catalog is ahead of the stream. A result holds once the stream has passed the offset at
//! which it was read, and has met no DDL on the table.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use plugin_sdk::TableName;
use tracing::warn;

use super::MysqlStream;
use crate::position::FileOffset;
use crate::schema::TableSchema;
use crate::server::catalog::CatalogTable;
use crate::server::table_checks::{TableFault, TableFaults};
use crate::server::{catalog, checks, labels};
use crate::table_state::MysqlTableState;

pub struct PendingCatalogReads {
    requested: BTreeSet<TableName>,
    /// The results that wait for the stream. None for a table that was not there.
    results: BTreeMap<TableName, Option<CatalogTable>>,
    /// The databases' default collations.
    databases: BTreeMap<String, String>,
    /// Where the binlog ended after they were read.
    read_at: FileOffset,
}

impl PendingCatalogReads {
    pub fn new(
        results: BTreeMap<TableName, Option<CatalogTable>>,
        databases: BTreeMap<String, String>,
        read_at: FileOffset,
    ) -> Self {
        Self { requested: BTreeSet::new(), results, databases, read_at }
    }

    pub fn request(&mut self, name: &TableName) {
        self.results.remove(name);
        self.requested.insert(name.clone());
    }

    /// Discards the results after a reconnect, which may have led to another server.
    pub fn repeat_all(&mut self) {
        self.requested.extend(std::mem::take(&mut self.results).into_keys());
    }

    pub fn contains(&self, name: &TableName) -> bool {
        self.requested.contains(name) || self.results.contains_key(name)
    }

    pub fn is_empty(&self) -> bool {
        self.requested.is_empty() && self.results.is_empty()
    }
}

impl MysqlStream<'_> {
    pub(super) fn read_catalog(&mut self) -> Result<()> {
        self.apply_catalog_reads()?;
        let mut requested = std::mem::take(&mut self.catalog_reads.requested);
        requested.retain(|name| self.is_followed(name));
        self.catalog_reads.requested.clone_from(&requested);
        if !self.catalog_reads.results.is_empty() || requested.is_empty() {
            return Ok(());
        }
        let mut results = BTreeMap::new();
        for name in requested {
            results.insert(name.clone(), self.look_up(&name)?);
        }
        let databases =
            catalog::database_collations(&self.client.server, &mut self.client.session)?;
        self.catalog_reads =
            PendingCatalogReads::new(results, databases, self.client.end_of_log()?);
        self.apply_catalog_reads()
    }

    pub(super) fn look_up(&mut self, name: &TableName) -> Result<Option<CatalogTable>> {
        let description = self.client.look_up(name);
        self.explain_denial(name, description)
    }

    /// Adds the table to the error of a query on it, or the grant if that is what it lacks.
    pub(super) fn explain_denial<T>(&mut self, name: &TableName, outcome: Result<T>) -> Result<T> {
        if outcome.as_ref().is_err_and(checks::is_denied) {
            let (mut faults, is_captured) =
                (TableFaults::default(), self.emitter.tables.contains(name));
            faults
                .add(if is_captured { TableFault::Denied } else { TableFault::ParentDenied }, name);
            self.client.enforce(faults)?;
        }
        outcome.with_context(|| format!("cannot read {name}"))
    }

    /// Gives None for an uncaptured table that the user may not read. The binlog shows all tables.
    pub(super) fn look_up_new(&mut self, name: &TableName) -> Result<Option<Option<CatalogTable>>> {
        if self.emitter.tables.contains(name) {
            return self.look_up(name).map(Some);
        }
        match self.client.look_up(name) {
            Err(error) if checks::is_denied(&error) => {
                warn!("{name} is left out, as the user may not read it. Grant that, and restart");
                self.emitter.batcher.run().observer.table_unreadable(name);
                self.denied.insert(name.clone());
                Ok(None)
            }
            outcome => outcome.map(Some).with_context(|| format!("cannot read {name}")),
        }
    }

    fn apply_catalog_reads(&mut self) -> Result<()> {
        if self.catalog_reads.results.is_empty() || !self.has_reached(&self.catalog_reads.read_at) {
            return Ok(());
        }
        let mut faults = TableFaults::default();
        for (name, description) in &self.catalog_reads.results {
            let Some(description) = description.as_ref().filter(|_| self.is_followed(name)) else {
                continue;
            };
            match self.emitter.tables.contains(name) {
                true => faults.check_captured(name, description, &self.client.settings),
                false => faults.check_parent(name, description),
            }
            if !self.client.filter.passes(&name.schema, &self.client.server) {
                faults.add(TableFault::Filtered, name);
            }
        }
        self.client.enforce(faults)?;
        self.adopt_schemas()?;
        while let Some((name, description)) = self.catalog_reads.results.pop_first() {
            if !self.emitter.tables.contains(&name) {
                continue;
            }
            let Some(CatalogTable { schema, unique_columns: unique, .. }) = description else {
                warn!("{name} is gone, with no DDL in the binlog; its targets keep their rows");
                self.emitter.drain()?;
                self.remove_table(&name);
                self.follow_schemas(None)?;
                continue;
            };
            self.set_snapshot_origin()?;
            let has_generated = !schema.generated.is_empty();
            let definition =
                self.history.get(&name).map_or(schema.definition, |own| own.definition.clone());
            self.apply_definition(&name, definition)?;
            let has_changed = |state: &MysqlTableState| {
                (&state.unique_columns, state.has_generated) != (&unique, has_generated)
            };
            if self.emitter.tables.get(&name).is_some_and(has_changed) {
                let state = self.emitter.tables.edit(&name)?;
                (state.unique_columns, state.has_generated) = (unique, has_generated);
            }
        }
        Ok(())
    }

    /// No batch ends within it, so the history and what was missed are stored together.
    fn adopt_schemas(&mut self) -> Result<()> {
        let mut schemas = Vec::new();
        for (name, description) in &self.catalog_reads.results {
            let mut schema = description.as_ref().map(|description| description.schema.clone());
            let is_new = |schema: &&mut TableSchema| {
                self.history
                    .get(name)
                    .is_none_or(|own| !own.definition.decodes_like(&schema.definition))
            };
            if let Some(schema) =
                schema.as_mut().filter(is_new).filter(|_| !self.client.server.logs_full_metadata())
            {
                labels::resolve_doubtful(&mut self.client.session, name, &mut schema.definition)?;
            }
            schemas.push((name.clone(), schema));
        }
        self.history.add_databases(std::mem::take(&mut self.catalog_reads.databases));
        let mut unsure = Vec::new();
        for (name, schema) in schemas {
            let Some(schema) = schema else {
                self.history.set(&name, None);
                continue;
            };
            if self.adopt_schema(&name, schema)? {
                unsure.push(name);
            }
        }
        self.follow_schemas(None)?;
        unsure.iter().try_for_each(|name| self.miss_cascades_to(name))
    }
}
