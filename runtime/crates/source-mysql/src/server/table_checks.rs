//! Checks the tables, and reports those with the same fault together, under one remedy.

use std::collections::BTreeMap;

use anyhow::Result;
use cdc_core::findings::Findings;
use plugin_sdk::TableName;

use super::catalog::{CatalogTable, quote_table};
use super::checks::grant_statement;
use super::{BinlogFilter, Server, Session};
use crate::settings::MysqlSettings;

/// Engines that log every change, and that a query reads between statements.
const LOCKING_ENGINES: [&str; 2] = ["MyISAM", "Aria"];
pub const MAX_KEYLESS_LOCKED_ROWS: u32 = 100_000;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum TableFault {
    Denied,
    /// A table that is not captured, and whose changes cascade to one that is.
    ParentDenied,
    Filtered,
    Engine,
    TooLargeToLock,
    Versioned,
    ParentVersioned,
    TimeZone,
}

/// Each fault's tables, with the name of what is at fault in each.
#[derive(Default)]
pub struct TableFaults(BTreeMap<TableFault, Vec<(TableName, String)>>);

impl TableFaults {
    pub fn add(&mut self, fault: TableFault, table: &TableName) {
        self.add_part(fault, table, table.to_string());
    }

    fn add_part(&mut self, fault: TableFault, table: &TableName, part: String) {
        self.0.entry(fault).or_default().push((table.clone(), part));
    }

    pub fn check_captured(
        &mut self,
        name: &TableName,
        description: &CatalogTable,
        settings: &MysqlSettings,
    ) {
        let engine = &description.engine;
        if !description.schema.is_innodb && !LOCKING_ENGINES.contains(&&**engine) {
            self.add_part(TableFault::Engine, name, format!("{name} ({engine})"));
        }
        if description.is_versioned {
            self.add(TableFault::Versioned, name);
        }
        let is_zone_fixed = settings.allow_time_zones.contains(&name.schema, &name.table);
        for column in description.time_zone_columns.iter().filter(|_| !is_zone_fixed) {
            self.add_part(TableFault::TimeZone, name, format!("{name}.{column}"));
        }
    }

    /// For a table that is not captured, and whose changes cascade to one that is.
    pub fn check_parent(&mut self, name: &TableName, description: &CatalogTable) {
        if description.is_versioned {
            self.add(TableFault::ParentVersioned, name);
        }
    }

    pub fn report(
        self,
        (server, filter): (&Server, &BinlogFilter),
        session: &mut Session,
        findings: &mut Findings,
    ) -> Result<()> {
        for (fault, tables) in self.0 {
            let each = |text: &dyn Fn(&TableName) -> String, separator: &str| {
                let mut all: Vec<_> = tables.iter().map(|(table, _)| text(table)).collect();
                all.dedup();
                all.join(separator)
            };
            let list = tables.iter().map(|(_, part)| &**part).collect::<Vec<_>>().join(", ");
            let leave_out = format!("{} to `tables`", each(&|table| format!("\"!{table}\""), ", "));
            let convert =
                each(&|table| format!("ALTER TABLE {} ENGINE = InnoDB;", quote_table(table)), "\n");
            let mut grants = || -> Result<String> {
                let grant = |(table, _): &(TableName, String)| {
                    grant_statement(session, "SELECT", &quote_table(table))
                };
                Ok(tables.iter().map(grant).collect::<Result<Vec<_>>>()?.join("\n"))
            };
            let (text, fix) = match fault {
                TableFault::Denied => (
                    format!("the user may not read all of {list}. Add {leave_out}, or run:"),
                    grants()?,
                ),
                TableFault::ParentDenied => (
                    format!(
                        "changes to {list} cascade to captured tables, and to follow them the user must be able to read their columns and foreign keys:"
                    ),
                    grants()?,
                ),
                TableFault::Filtered => (
                    format!(
                        "the server keeps the changes to {list} out of its binlog. Change its settings, and restart it:"
                    ),
                    server.config_snippet(&each(&|table| filter.remedy(&table.schema), "\n")),
                ),
                TableFault::Engine => (
                    format!(
                        "only InnoDB, MyISAM and Aria log every change to their rows, so {list} cannot be followed. Add {leave_out}, or run:"
                    ),
                    convert,
                ),
                TableFault::TooLargeToLock => (format!("{}:", too_large_to_lock(&list)), convert),
                TableFault::Versioned => (
                    format!("a system-versioned table logs its history as rows; add {leave_out}"),
                    String::new(),
                ),
                TableFault::ParentVersioned => (
                    format!(
                        "changes to {list} cascade to captured tables, and a system-versioned table logs a delete as an update. Leave out its children, or run:"
                    ),
                    each(
                        &|table| {
                            format!("ALTER TABLE {} DROP SYSTEM VERSIONING;", quote_table(table))
                        },
                        "\n",
                    ),
                ),
                TableFault::TimeZone => (
                    format!(
                        "a virtual column depends on the session's time zone, so the binlog has each writer's value \
                         and a snapshot UTC's: {list}. Add it again as a STORED column. Or if every writer uses UTC, \
                         or a transform drops it, set allow_time_zones = [{}]",
                        each(&|table| format!("\"{table}\""), ", ")
                    ),
                    String::new(),
                ),
            };
            findings.fault(text, &fix);
        }
        Ok(())
    }
}

pub fn too_large_to_lock(tables: &str) -> String {
    format!(
        "a MyISAM or Aria table with no key is read in one query, which holds back its writers, so it may have \
         at most {MAX_KEYLESS_LOCKED_ROWS} rows. Give {tables} a key, or convert to InnoDB"
    )
}
