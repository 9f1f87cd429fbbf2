//! Checks each table for missing grants and settings, and for what keeps LogMiner from mining it,
//! as far as the dictionary shows.

use std::collections::BTreeSet;

use anyhow::Result;
use cdc_core::findings::Findings;
use plugin_sdk::TableName;

use super::connection::OracleConnection;
use super::database_checks::NOT_GRANTED;
use super::errors::{ErrorAction, action, has_code, short_message};
use super::select::ColumnSelection;
use super::server::Server;
use super::sql::{Sql, quote, quote_table};
use crate::column::{ColumnDefinition, OracleType};
use crate::raw::knows_charset;
use crate::table::{CapturedTable, TableDefinition};

/// LogMiner gives no change at all of a table that has one of these.
const UNMINABLE_TYPES: [&str; 4] = ["BOOLEAN", "JSON", "VECTOR", "BFILE"];
const LONGEST_NAME: usize = 30;

/// A feature that keeps LogMiner from mining a table, by Oracle's Utilities guide.
struct UnsupportedFeature {
    what: &'static str,
    /// The `COMPATIBLE` level from which LogMiner supports the feature.
    until: Option<&'static [u32]>,
    /// A table without such a column cannot have it. Not every database has every view.
    needs: fn(&ColumnDefinition) -> bool,
    /// Lists the tables that have the feature. A condition on their owner completes it.
    query: &'static str,
}

const UNSUPPORTED_FEATURES: [UnsupportedFeature; 4] = [
    UnsupportedFeature {
        what: "a nested table",
        until: None,
        needs: ColumnDefinition::is_object,
        query: "SELECT OWNER, PARENT_TABLE_NAME FROM ALL_NESTED_TABLES WHERE",
    },
    // The guide allows it, but its changes are logged under another object than the table.
    UnsupportedFeature {
        what: "an overflow segment",
        until: None,
        needs: |_| true,
        query: "SELECT OWNER, IOT_NAME FROM ALL_TABLES WHERE IOT_TYPE = 'IOT_OVERFLOW' AND",
    },
    UnsupportedFeature {
        what: "a VARRAY",
        until: Some(&[12, 2]),
        needs: ColumnDefinition::is_object,
        query: "SELECT OWNER, TABLE_NAME FROM ALL_TAB_COLS WHERE HIDDEN_COLUMN = 'NO' \
            AND (DATA_TYPE_OWNER, DATA_TYPE) IN (SELECT C.OWNER, C.TYPE_NAME FROM ALL_COLL_TYPES C \
            WHERE C.COLL_TYPE = 'VARYING ARRAY') AND",
    },
    UnsupportedFeature {
        what: "an XMLTYPE that is not stored as a CLOB",
        until: Some(&[11, 2, 0, 3]),
        needs: |column| column.kind() == OracleType::Xml,
        query: "SELECT OWNER, TABLE_NAME FROM ALL_XML_TAB_COLS WHERE STORAGE_TYPE <> 'CLOB' AND",
    },
];
/// The `COMPATIBLE` level from which LogMiner mines tables with object columns.
const OBJECTS_SINCE: &[u32] = &[12];

fn tables_of<'o>(
    connection: &OracleConnection,
    query: &str,
    owners: impl IntoIterator<Item = &'o str>,
) -> Result<BTreeSet<TableName>> {
    let rows =
        connection.rows(Sql::build(|sql| format!("{query} {}", sql.is_among("OWNER", owners))))?;
    Ok(rows.into_iter().map(|(schema, table)| TableName { schema, table }).collect())
}

/// The tables that can be loaded with no redo; `None` where the database forces logging.
pub fn unlogged<'o>(
    connection: &OracleConnection,
    owners: impl IntoIterator<Item = &'o str>,
) -> Result<Option<BTreeSet<TableName>>> {
    if connection.row::<String>("SELECT FORCE_LOGGING FROM V$DATABASE")? == "YES" {
        return Ok(None);
    }
    let query = "SELECT OWNER, TABLE_NAME FROM (SELECT OWNER, TABLE_NAME, LOGGING FROM ALL_TABLES \
        UNION ALL SELECT TABLE_OWNER, TABLE_NAME, LOGGING FROM ALL_TAB_PARTITIONS \
        UNION ALL SELECT TABLE_OWNER, TABLE_NAME, LOGGING FROM ALL_TAB_SUBPARTITIONS \
        UNION ALL SELECT OWNER, TABLE_NAME, LOGGING FROM ALL_LOBS) WHERE LOGGING = 'NO' AND";
    tables_of(connection, query, owners).map(Some)
}

/// What the dictionary says of what LogMiner can do.
struct MiningLimits {
    /// Empty where no column's type depends on it.
    compatible: Vec<u32>,
    charset: String,
    /// The tables that cannot be mined, each with the reason.
    unminable: Vec<(TableName, String)>,
}

impl MiningLimits {
    fn read(
        connection: &OracleConnection,
        tables: &[TableDefinition],
        owners: &BTreeSet<&str>,
    ) -> Result<Self> {
        let columns = || tables.iter().flat_map(|table| &table.columns);
        let mut compatible = Vec::new();
        if columns().any(|column| column.is_object() || column.kind() == OracleType::Xml) {
            let level: String = connection.row("SELECT VALUE FROM DATABASE_COMPATIBLE_LEVEL")?;
            compatible = level.split('.').map_while(|part| part.parse().ok()).collect();
        }
        let charset = connection.row(
            "SELECT VALUE FROM NLS_DATABASE_PARAMETERS WHERE PARAMETER = 'NLS_CHARACTERSET'",
        )?;
        let mut unminable = Vec::new();
        for UnsupportedFeature { what, until, needs, query } in UNSUPPORTED_FEATURES {
            if columns().any(needs) && until.is_none_or(|level| &compatible[..] < level) {
                let what = until.map_or(what.into(), |level| while_below(what, level));
                let tables = tables_of(connection, query, owners.iter().copied())?;
                unminable.extend(tables.into_iter().map(|name| (name, what.clone())));
            }
        }
        Ok(Self { compatible, charset, unminable })
    }

    /// Says whether LogMiner can mine the table.
    fn check_minable(&self, table: &TableDefinition, findings: &mut Findings) -> bool {
        let name = table.name();
        let listed = self.unminable.iter().filter(|(listed, _)| *listed == name);
        let mut reasons: Vec<String> =
            listed.map(|(_, what)| format!("{name} has {what}")).collect();
        for column in table.columns.iter().filter(|column| column.is_captured()) {
            let what = format!("{name}.{} is {}", column.column_name, column.data_type);
            if UNMINABLE_TYPES.contains(&column.data_type.as_str()) {
                reasons.push(what);
            } else if column.is_object() && &self.compatible[..] < OBJECTS_SINCE {
                reasons.push(while_below(&what, OBJECTS_SINCE));
            } else if column.is_unsupported() && table.primary_key.is_empty() {
                let text = format!(
                    "{what}, whose values LogMiner does not give, and reading them takes a primary \
                     key. Add one, or add \"!{name}\" to `tables`"
                );
                findings.fault(text, "");
            }
        }
        for reason in &reasons {
            let text = format!(
                "{reason}, so LogMiner does not give all changes of the table. Change that, or add \
                 \"!{name}\" to `tables`"
            );
            findings.fault(text, "");
        }
        reasons.is_empty()
    }

    /// Warns of the changes that would stop a run.
    fn warn_of_stops(&self, table: &TableDefinition, findings: &mut Findings) {
        let (name, is_keyless) = (table.name(), table.primary_key.is_empty());
        let columns = || table.columns.iter().filter(|column| column.is_captured());
        if is_keyless && columns().any(ColumnDefinition::is_out_of_line) {
            let text = format!(
                "{name} has LOBs and no primary key, so a write to a part of one stops the run"
            );
            findings.warning(text, "");
        }
        let names_rows = |column: &ColumnDefinition| {
            column.kind() == OracleType::Text
                && (is_keyless || table.primary_key.contains(&column.column_name))
        };
        if !knows_charset(&self.charset) && columns().any(names_rows) {
            let text = format!(
                "the rows of {name} are told apart by {} text, which stops the run if it is not \
                 ASCII and the table is altered before the change is mined. Let the pipeline catch \
                 up before DDL",
                self.charset
            );
            findings.warning(text, "");
        }
    }
}

fn while_below(what: &str, level: &[u32]) -> String {
    let level: Vec<String> = level.iter().map(u32::to_string).collect();
    format!("{what} while COMPATIBLE is below {}", level.join("."))
}

impl Server {
    /// Returns the tables that have a fault. `connection` is inside their container.
    pub fn check_tables(
        &self,
        connection: &OracleConnection,
        tables: &[TableDefinition],
        findings: &mut Findings,
    ) -> Result<BTreeSet<TableName>> {
        let logs_all: String =
            connection.row("SELECT SUPPLEMENTAL_LOG_DATA_ALL FROM V$DATABASE")?;
        let logged: BTreeSet<(String, String)> = BTreeSet::from_iter(connection.rows(
            "SELECT OWNER, TABLE_NAME FROM ALL_LOG_GROUPS WHERE LOG_GROUP_TYPE = 'ALL COLUMN LOGGING'",
        )?);
        let unvalidated: BTreeSet<(String, String)> = BTreeSet::from_iter(connection.rows(
            "SELECT C.OWNER, C.TABLE_NAME FROM ALL_CONSTRAINTS C WHERE C.CONSTRAINT_TYPE = 'P' \
             AND C.STATUS = 'ENABLED' AND C.VALIDATED <> 'VALIDATED' AND NOT EXISTS (SELECT 1 \
             FROM ALL_INDEXES I WHERE I.TABLE_OWNER = C.OWNER AND I.INDEX_NAME = C.INDEX_NAME \
             AND I.UNIQUENESS = 'UNIQUE')",
        )?);
        let owners: BTreeSet<&str> = tables.iter().map(|table| &*table.owner).collect();
        let (limits, unlogged) =
            (MiningLimits::read(connection, tables, &owners)?, unlogged(connection, owners)?);
        let (scn, mut faulty) = (connection.now()?.0, BTreeSet::new());
        let inside =
            self.tenant().map(|pdb| format!("ALTER SESSION SET CONTAINER = {};\n", quote(pdb)));
        let inside = inside.unwrap_or_default();
        for table in tables {
            let (name, faults) = (table.name(), findings.faults().count());
            let quoted = quote_table(&name);
            let pair = (name.schema.clone(), name.table.clone());
            if unvalidated.contains(&pair) {
                findings.fault(
                    format!("the primary key of {name} is not validated, so rows may share a key"),
                    &format!("{inside}ALTER TABLE {quoted} MODIFY PRIMARY KEY VALIDATE;"),
                );
            }
            if logs_all != "YES" && !logged.contains(&pair) {
                findings.fault(
                    format!("{name} does not log whole rows"),
                    &format!(
                        "{inside}ALTER TABLE {quoted} ADD SUPPLEMENTAL LOG DATA (ALL) COLUMNS;"
                    ),
                );
            }
            if unlogged.as_ref().is_some_and(|unlogged| unlogged.contains(&name)) {
                findings.fault(
                    format!(
                        "{name}, or a partition or LOB of it, is NOLOGGING, so a direct load would \
                         leave no redo. Make each LOGGING, or force logging for the database"
                    ),
                    &format!("{inside}ALTER TABLE {quoted} LOGGING;"),
                );
            }
            let probe = |sql: &mut Sql| {
                format!("SELECT 1 FROM {quoted} AS OF SCN {} WHERE 1 = 0", sql.bind(scn))
            };
            match connection.rows::<u8>(Sql::build(probe)) {
                Err(error) if has_code(&error, &NOT_GRANTED) => findings.fault(
                    format!("{} cannot read {name} as of an SCN", self.user),
                    &format!(
                        "{inside}GRANT SELECT, FLASHBACK ON {quoted} TO {};",
                        quote(&self.user)
                    ),
                ),
                // ORA-01466 only means that the table has just been altered.
                Err(error) if !has_code(&error, &[1466]) => return Err(error),
                _ => {}
            }
            check_names(connection, table, findings)?;
            if limits.check_minable(table, findings) {
                check_objects(connection, table, findings)?;
            }
            limits.warn_of_stops(table, findings);
            faulty.extend((findings.faults().count() > faults).then_some(name));
        }
        Ok(faulty)
    }
}

fn check_names(
    connection: &OracleConnection,
    table: &TableDefinition,
    findings: &mut Findings,
) -> Result<()> {
    // The limit is in bytes of the database's character set.
    let is_too_long = |name: &str| {
        let ask = || {
            connection
                .row(Sql::build(|sql| format!("SELECT LENGTHB({}) FROM DUAL", sql.bind(name))))
        };
        anyhow::Ok(if name.is_ascii() { name.len() } else { ask()? } > LONGEST_NAME)
    };
    let (name, quoted) = (table.name(), quote_table(&table.name()));
    let too_long = "is longer than 30 bytes, so LogMiner gives no change of the table";
    if is_too_long(&name.table)? {
        let fix = format!("ALTER TABLE {quoted} RENAME TO shorter_name;");
        findings.fault(format!("the name of {name} {too_long}"), &fix);
    }
    for ColumnDefinition { column_name, user_generated, .. } in &table.columns {
        if user_generated.as_deref() != Some("NO") && is_too_long(column_name)? {
            let fix = format!(
                "ALTER TABLE {quoted} RENAME COLUMN {} TO shorter_name;",
                quote(column_name)
            );
            findings.fault(format!("the name of {name}.{column_name} {too_long}"), &fix);
        }
    }
    Ok(())
}

/// Oracle turns most object types into XML, for a user who may execute the type.
fn check_objects(
    connection: &OracleConnection,
    definition: &TableDefinition,
    findings: &mut Findings,
) -> Result<()> {
    let captured = definition.columns.iter().filter(|column| column.is_captured());
    for (index, column) in captured.enumerate().filter(|(_, column)| column.is_object()) {
        let (table, name) = (CapturedTable::new(definition.clone())?, definition.name());
        let selection = ColumnSelection::new(&table, |other| other == index);
        match selection.read(connection, &selection.probe(), |_| Ok(())) {
            Err(error) if action(&error) == ErrorAction::Stop => {
                let text = format!(
                    "{name}.{} cannot be read as XML: {}. Grant EXECUTE on its type {}, or add \
                     \"!{name}\" to `tables`",
                    column.column_name,
                    short_message(&error),
                    column.data_type
                );
                findings.fault(text, "");
            }
            outcome => outcome?,
        }
    }
    Ok(())
}
