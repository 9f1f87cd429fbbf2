//! Prepares a first run: finds the schemas that held at `start`, and says which tables are copied.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use cdc_core::findings::Findings;
use cdc_source_kit::{Batcher, SourceOptions};
use plugin_sdk::TableName;

use crate::MysqlSource;
use crate::binlog::DumpRequest;
use crate::server::labels;
use crate::settings::{StartMode, can_be_captured};
use crate::shadow::ShadowTable;
use crate::sql::{Statement, Tokens};

/// An ALTER TABLE with none of these, and with no clause about a column, leaves the schema as it is.
const SCHEMA_KEYWORDS: [&str; 9] = [
    "PRIMARY",
    "UNIQUE",
    "FOREIGN",
    "CONSTRAINT",
    "ENGINE",
    "CHARACTER",
    "CHAR",
    "CHARSET",
    "COLLATE",
];

impl MysqlSource {
    /// The catalog's schema held at the start, unless the binlog shows DDL on the table since.
    pub(super) fn find_start_schemas(&mut self, findings: &mut Findings) -> Result<()> {
        let is_past = matches!(self.client.settings.start, StartMode::After(_) | StartMode::At(_));
        let request = match is_past {
            true => self.client.request(&self.position)?,
            false => DumpRequest::At(self.opening_at.clone()),
        };
        // For each table that DDL has changed, whether the first such statement made it.
        let (mut changed, mut databases) = (BTreeMap::new(), self.databases.clone());
        for (_, logged) in self.client.ddl_until(&request, &self.opened_at)? {
            if let Statement::DefineSchema { schema, .. } | Statement::DropSchema(schema) =
                &logged.statement
            {
                databases.remove(schema);
                let is_dropped = |name: &&TableName| {
                    name.schema == *schema && matches!(logged.statement, Statement::DropSchema(_))
                };
                self.catalog_tables
                    .keys()
                    .filter(is_dropped)
                    .for_each(|name| _ = changed.entry(name.clone()).or_insert(false));
            }
            for name in logged
                .statement
                .tables()
                .into_iter()
                .filter(|name| self.may_change_schema(&logged.statement, name))
            {
                changed
                    .entry(name.clone())
                    .or_insert(matches!(logged.statement, Statement::Create { .. }));
            }
        }
        self.history.add_databases(databases);
        for (name, description) in
            self.catalog_tables.iter().filter(|(name, _)| !changed.contains_key(name))
        {
            let Some(mut schema) =
                description.as_ref().map(|description| description.schema.clone())
            else {
                continue;
            };
            if !self.client.server.logs_full_metadata() {
                labels::resolve_doubtful(&mut self.client.session, name, &mut schema.definition)?;
            }
            // A key may have named its parent in another way then, so its cascades would go unseen.
            let has_changed_parent =
                schema.cascading_keys().any(|key| changed.contains_key(&key.parent));
            self.history.set(name, Some(schema));
            self.unsure_of_cascades.extend(has_changed_parent.then(|| name.clone()));
        }
        self.has_start_schemas = true;

        let is_captured = |name: &TableName| {
            self.table_states.contains(name)
                || (can_be_captured(name)
                    && self.client.settings.tables.has(name)
                    && ShadowTable::of(name).is_none())
        };
        let unknown: Vec<_> = changed
            .iter()
            .filter(|(name, is_new)| !**is_new && is_captured(name))
            .map(|(name, _)| name.to_string())
            .collect();
        if is_past && !unknown.is_empty() && !self.client.server.logs_full_metadata() {
            let text = format!(
                "DDL has changed {} since `start`, and this server's binlog does not name columns, so the \
                 earlier rows cannot be read. Start after that DDL, or set start = \"snapshot\"",
                unknown.join(", ")
            );
            findings.fault(text, "");
        }
        Ok(())
    }

    fn may_change_schema(&self, statement: &Statement, table: &TableName) -> bool {
        match statement {
            // Whether it made the table or did nothing, the catalog has what the rows had.
            Statement::Create { may_exist, .. } => !may_exist,
            Statement::Alter { alteration, clauses, new_name, .. } => {
                let description = self.catalog_tables.get(table).and_then(Option::as_ref);
                let has_primary_key = description.is_some_and(|table| table.schema.has_primary_key);
                let clauses = Tokens(clauses);
                new_name.is_some()
                    || !(alteration.added.is_empty()
                        && alteration.changed.is_empty()
                        && alteration.dropped.is_empty())
                    || clauses.has_any(&SCHEMA_KEYWORDS)
                    || clauses.has_any(&["IF NOT EXISTS"])
                    || (!has_primary_key && clauses.has_any(&["DROP"]))
            }
            Statement::Rename(_) | Statement::Drop(_) => true,
            _ => false,
        }
    }

    /// Sends the tables' first shapes, and skips their snapshots if `start` says so.
    pub(super) fn prepare_first_run(
        &mut self,
        batcher: &mut Batcher,
        source_options: &SourceOptions,
    ) -> Result<()> {
        if !self.has_start_schemas {
            let mut findings = Findings::default();
            self.find_start_schemas(&mut findings).and_then(|()| findings.enforce())?;
        }
        let start = &self.client.settings.start;
        for (name, catalog_table) in &self.catalog_tables {
            if !self.table_states.contains(name) {
                continue;
            }
            let is_preloaded = source_options.preloaded.contains(name);
            let Some(definition) = catalog_table.as_ref().map(|table| &table.schema.definition)
            else {
                bail!("{name} was dropped a moment ago; run again")
            };
            if !matches!(start, StartMode::Snapshot) {
                ensure!(
                    !is_preloaded || !definition.key.is_empty(),
                    "a transform needs all of {name}, which has no key, and so cannot be loaded as \
                     of `start`. Give it a key, or set start = \"snapshot\""
                );
                let state = self.table_states.skip_snapshot(name, is_preloaded)?;
                (state.has_bad_dates, state.is_unsent) = (is_preloaded.then_some(false), false);
            }
            // At an earlier start the table may have had other columns, which its first rows will
            // show.
            if is_preloaded || matches!(start, StartMode::Snapshot | StartMode::Latest) {
                batcher.push_new_table(&definition.shape(name))?;
                self.table_states.edit(name)?.definition = Some(definition.clone());
            }
        }
        Ok(())
    }
}
