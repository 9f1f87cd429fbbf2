//! Reads from the catalog what DDL has made of a table, where no row has shown it yet.
//!
//! The catalog is ahead of the stream. A result holds once the stream has passed the offset at
//! which it was read, and has met no DDL on the table.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use cdc_core::findings::Findings;
use plugin_sdk::TableName;
use tracing::warn;

use super::MysqlStream;
use crate::client::SourceClient;
use crate::position::FileOffset;
use crate::server::catalog::CatalogTable;
use crate::server::{catalog, checks};
use crate::table_state::MysqlTableState;

pub struct PendingCatalogReads {
    requested: BTreeSet<TableName>,
    /// The results that wait for the stream. None for a table that was not there.
    results: BTreeMap<TableName, Option<CatalogTable>>,
    /// Where the binlog ended after they were read.
    read_at: FileOffset,
}

impl PendingCatalogReads {
    pub fn new(results: BTreeMap<TableName, Option<CatalogTable>>, read_at: FileOffset) -> Self {
        Self { requested: BTreeSet::new(), results, read_at }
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
        self.catalog_reads.requested.retain(|name| self.emitter.tables.contains(name));
        if !self.catalog_reads.results.is_empty() || self.catalog_reads.requested.is_empty() {
            return Ok(());
        }
        let mut results = BTreeMap::new();
        for name in &self.catalog_reads.requested {
            results.insert(name.clone(), look_up(&mut self.client, name)?);
        }
        self.catalog_reads = PendingCatalogReads::new(results, self.client.end_of_log()?);
        self.apply_catalog_reads()
    }

    /// Gives None for an uncaptured table that the user may not read. The binlog shows all tables.
    pub(super) fn look_up_new(&mut self, name: &TableName) -> Result<Option<Option<CatalogTable>>> {
        if self.emitter.tables.contains(name) {
            return look_up(&mut self.client, name).map(Some);
        }
        match catalog::look_up(&mut self.client.session, name) {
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
        while self.has_reached(&self.catalog_reads.read_at)
            && let Some((name, description)) = self.catalog_reads.results.pop_first()
        {
            let Some(description) = description else {
                warn!("{name} is gone, with no DDL in the binlog; its targets keep their rows");
                self.emitter.drain()?;
                self.remove_table(&name);
                continue;
            };
            let (mut findings, SourceClient { server, settings, .. }) =
                (Findings::default(), &self.client);
            checks::check_table((&name, &description), (server, settings), &mut findings);
            if findings.faults().next().is_some() {
                findings.enforce()?;
            }
            self.set_snapshot_origin()?;
            let CatalogTable { definition, unique_columns: unique, has_generated, .. } =
                description;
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
}

pub fn look_up(client: &mut SourceClient, name: &TableName) -> Result<Option<CatalogTable>> {
    let description = catalog::look_up(&mut client.session, name);
    if description.as_ref().is_err_and(checks::is_denied) {
        let mut findings = Findings::default();
        checks::report_table_denied(name, &mut client.session, &mut findings)?;
        findings.enforce()?;
    }
    description.with_context(|| format!("cannot read {name}"))
}
