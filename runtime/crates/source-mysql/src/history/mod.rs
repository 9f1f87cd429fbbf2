//! Keeps the tables' schemas as of the position, by following the DDL in the binlog. A statement that
//! is not understood for certain makes its table's schema unknown.

mod alter;
mod create;
mod draft;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use cdc_core::RESYNC;
use cdc_core::event::SourceNotes;
use cdc_source_kit::Batcher;
use cdc_source_kit::snapshot::OWN_NOTE_PREFIX;
use plugin_sdk::TableName;
use plugin_sdk::names::same_but_for_case;
use serde::de::DeserializeOwned;

use crate::schema::evolve::Alteration;
use crate::schema::{ForeignKey, TableSchema};
use crate::server::Server;
use crate::sql::{Statement, StatementContext, Tokens, options};

const TABLE_NOTES: &str = "schema/";
const DATABASES_NOTE: &str = "databases";
/// ORACLE and MAXDB, under which types have other meanings.
const FOREIGN_SQL_MODES: u64 = 1 << 9 | 1 << 12;

/// A statement, with what its session gives to what it defines.
pub struct LoggedStatement {
    pub statement: Statement,
    pub default_schema: String,
    pub sql_mode: u64,
    pub server_collation: Option<u64>,
    /// It may be about a temporary table of the same name.
    pub is_thread_specific: bool,
}

#[derive(Clone, Default)]
pub struct SchemaHistory {
    tables: BTreeMap<TableName, TableSchema>,
    /// Each database's default collation.
    databases: BTreeMap<String, String>,
    changed_tables: BTreeSet<TableName>,
    has_changed_databases: bool,
}

impl LoggedStatement {
    fn context(&self, server: &Server) -> StatementContext<'_> {
        let ignores_case = server.ignores_name_case();
        StatementContext { schema: &self.default_schema, sql_mode: self.sql_mode, ignores_case }
    }

    fn is_plain(&self) -> bool {
        !self.is_thread_specific && self.sql_mode & FOREIGN_SQL_MODES == 0
    }
}

impl SchemaHistory {
    pub fn load(notes: &SourceNotes) -> Result<Self> {
        let databases = notes.get(&format!("{OWN_NOTE_PREFIX}{DATABASES_NOTE}"));
        let databases =
            databases.map(|json| serde_json::from_str(json)).transpose()?.unwrap_or_default();
        Ok(Self { tables: load_notes(notes, TABLE_NOTES)?, databases, ..Self::default() })
    }

    /// Adds what has changed to the next batch.
    pub fn store(&mut self, batcher: &mut Batcher) -> Result<()> {
        for name in std::mem::take(&mut self.changed_tables) {
            batcher
                .set_note(note_key(TABLE_NOTES, &name)?, serde_json::to_string(&self.get(&name))?);
        }
        if std::mem::take(&mut self.has_changed_databases) {
            let key = format!("{OWN_NOTE_PREFIX}{DATABASES_NOTE}");
            batcher.set_note(key, serde_json::to_string(&self.databases)?);
        }
        Ok(())
    }

    pub fn get(&self, name: &TableName) -> Option<&TableSchema> {
        self.tables.get(name)
    }

    /// None makes the schema unknown.
    pub fn set(&mut self, name: &TableName, schema: Option<TableSchema>) {
        if self.get(name) != schema.as_ref() {
            self.changed_tables.insert(name.clone());
            self.tables.remove(name);
            self.tables.extend(schema.map(|schema| (name.clone(), schema)));
        }
    }

    pub fn retain(&mut self, is_kept: impl Fn(&TableName) -> bool) {
        let removed = self.tables.extract_if(.., |name, _| !is_kept(name));
        self.changed_tables.extend(removed.map(|(name, _)| name));
    }

    /// Takes the catalog's collation for each database whose own is not known.
    pub fn add_databases(&mut self, collations: impl IntoIterator<Item = (String, String)>) {
        for (name, collation) in collations {
            self.has_changed_databases |= !self.databases.contains_key(&name);
            self.databases.entry(name).or_insert(collation);
        }
    }

    /// A table that the statement creates is kept only if `is_wanted`.
    pub fn apply(
        &mut self,
        logged: &LoggedStatement,
        server: &Server,
        is_wanted: impl Fn(&TableName) -> bool,
    ) {
        match &logged.statement {
            // A known table was there, and an unknown one may have been.
            Statement::Create { may_exist: true, .. } => {}
            Statement::Create { table, body, .. } if is_wanted(table) => {
                let schema = logged
                    .is_plain()
                    .then(|| create::schema(table, Tokens(body), logged, self, server));
                self.set(table, schema.flatten());
            }
            Statement::Alter { table, alteration, clauses, new_name, .. } => {
                let old = self.get(table).filter(|_| logged.is_plain());
                let new = old.and_then(|old| {
                    alter::schema(table, old, Tokens(clauses), logged.sql_mode, server)
                });
                self.set(table, new);
                self.follow_parent_columns(table, alteration);
                new_name.iter().for_each(|new_name| self.rename(table, new_name));
            }
            Statement::Rename(pairs) => pairs.iter().for_each(|(old, new)| self.rename(old, new)),
            Statement::Drop(tables) => tables.iter().for_each(|table| self.set(table, None)),
            Statement::DefineSchema { schema, is_new, options } => {
                let of_server = logged.server_collation.and_then(|id| server.collation(id).ok());
                // IF NOT EXISTS is logged even where it did nothing.
                let known = self.databases.remove(schema);
                let collation = match known {
                    Some(known) if *is_new => Some(known),
                    _ => options::collation(
                        Tokens(options),
                        if *is_new { of_server } else { known.as_deref() },
                        server,
                    ),
                };
                self.databases.extend(collation.map(|collation| (schema.clone(), collation)));
                self.has_changed_databases = true;
            }
            Statement::DropSchema(schema) => {
                self.retain(|name| name.schema != *schema);
                self.has_changed_databases |= self.databases.remove(schema).is_some();
            }
            _ => {}
        }
    }

    fn rename(&mut self, old: &TableName, new: &TableName) {
        let mut schema = self.get(old).cloned();
        // The server renames the foreign keys that begin with the table's name.
        for key in schema.iter_mut().flat_map(|schema| &mut schema.foreign_keys) {
            key.name.take_if(|name| name.contains("_ibfk_"));
        }
        self.set(old, None);
        self.set(new, schema);
        self.edit_references_to(old, |key| key.parent = new.clone());
    }

    fn follow_parent_columns(&mut self, parent: &TableName, alteration: &Alteration) {
        self.edit_references_to(parent, |key| {
            for column in &mut key.parent_columns {
                let change = alteration
                    .changed
                    .iter()
                    .find(|change| same_but_for_case(&change.from, column));
                change.into_iter().for_each(|change| column.clone_from(&change.to));
            }
        });
    }

    fn edit_references_to(&mut self, parent: &TableName, mut edit: impl FnMut(&mut ForeignKey)) {
        for (name, schema) in &mut self.tables {
            for key in schema.foreign_keys.iter_mut().filter(|key| key.parent == *parent) {
                edit(key);
                self.changed_tables.insert(name.clone());
            }
        }
    }
}

pub fn note_key(prefix: &str, table: &TableName) -> Result<String> {
    Ok(format!("{OWN_NOTE_PREFIX}{prefix}{}", serde_json::to_string(table)?))
}

/// Reads the notes that [`note_key`] has named, less those that are `null`.
pub fn load_notes<T: DeserializeOwned>(
    notes: &SourceNotes,
    prefix: &str,
) -> Result<BTreeMap<TableName, T>> {
    let (prefix, mut all) = (format!("{OWN_NOTE_PREFIX}{prefix}"), BTreeMap::new());
    for (name, json) in
        notes.iter().filter_map(|(key, json)| Some((key.strip_prefix(&prefix)?, json)))
    {
        let parsed = serde_json::from_str(name)
            .and_then(|name| Ok((name, serde_json::from_str::<Option<T>>(json)?)));
        let (name, value) =
            parsed.with_context(|| format!("the state folder is damaged; {RESYNC}"))?;
        all.extend(value.map(|value| (name, value)));
    }
    Ok(all)
}
