//! What the database and its tables must allow, with the statement that fixes each lack.

use std::collections::BTreeSet;

use anyhow::Result;
use plugin_sdk::TableName;

use super::faults::{brief, has_code};
use super::link::Link;
use super::server::{Container, Server};
use super::sql::{Sql, quote, quote_table};
use crate::findings::Findings;
use crate::source::oracle::column::ColumnDefinition;
use crate::source::oracle::table::TableDefinition;

const VIEWS: [&str; 9] = [
    "V$DATABASE",
    "V$THREAD",
    "V$LOG",
    "V$LOGFILE",
    "V$ARCHIVED_LOG",
    "V$ARCHIVE_DEST_STATUS",
    "V$LOGMNR_CONTENTS",
    "V$LOGMNR_LOGS",
    "GV$TRANSACTION",
];
/// No such object, which is also said of one that may not be seen; no privilege; no such package.
pub const NOT_GRANTED: [u32; 5] = [942, 1031, 1435, 6550, 41900];
/// LogMiner gives no change at all of a table that has one of these.
const UNMINABLE: [&str; 4] = ["BOOLEAN", "JSON", "VECTOR", "BFILE"];
const LONGEST_NAME: usize = 30;

impl Server {
    /// A statement that gives the user a right on an object of SYS.
    fn grant_on_sys(&self, right: &str, object: &str) -> String {
        let user = self.user.replace('\'', "''");
        match self.is_rds {
            true => format!(
                "EXEC rdsadmin.rdsadmin_util.grant_sys_object('{object}', '{user}', '{right}');"
            ),
            false => self.grant(&format!("{right} ON SYS.{object}")),
        }
    }

    fn grant(&self, what: &str) -> String {
        let scope = if self.tenant().is_some() { " CONTAINER = ALL" } else { "" };
        format!("GRANT {what} TO {}{scope};", quote(&self.user))
    }

    /// Says whether all can be read.
    pub fn check_views(&self, link: &Link, findings: &mut Findings) -> Result<bool> {
        let mut fixes = Vec::new();
        for view in VIEWS.into_iter().chain(self.has_pdb().then_some("V$PDB_INCARNATION")) {
            match link.rows::<u8>(&*format!("SELECT 1 FROM {view} WHERE 1 = 0")) {
                Err(error) if has_code(&error, &NOT_GRANTED) => {
                    fixes.push(self.grant_on_sys("SELECT", &view.replace('$', "_$")));
                }
                // LogMiner is not started yet.
                Err(error) if !has_code(&error, &[1306]) => return Err(error),
                _ => {}
            }
        }
        if !fixes.is_empty() {
            findings.fault(format!("{} cannot read some V$ views", self.user), &fixes.join("\n"));
        }
        Ok(fixes.is_empty())
    }

    pub fn mining_not_granted(&self, error: &anyhow::Error, findings: &mut Findings) {
        let is_old = self.container == Container::Before12;
        let right = self.grant(if is_old { "SELECT ANY TRANSACTION" } else { "LOGMINING" });
        let mut fixes = vec![right, self.grant_on_sys("EXECUTE", "DBMS_LOGMNR")];
        fixes.extend(
            (!matches!(self.container, Container::Pdb(_)))
                .then(|| self.grant("EXECUTE_CATALOG_ROLE")),
        );
        findings.fault(format!("{} may not mine: {}", self.user, brief(error)), &fixes.join("\n"));
    }

    /// Says whether a trial of LogMiner makes sense.
    pub fn check_database(&self, link: &Link, findings: &mut Findings) -> Result<bool> {
        let (open_mode, log_mode, minimal, forced): (String, String, String, String) = link.row(
            "SELECT OPEN_MODE, LOG_MODE, SUPPLEMENTAL_LOG_DATA_MIN, FORCE_LOGGING FROM V$DATABASE",
        )?;
        let destinations: u32 = link.row(
            "SELECT COUNT(*) FROM V$ARCHIVE_DEST_STATUS WHERE STATUS = 'VALID' AND TYPE = 'LOCAL'",
        )?;
        let faults = findings.faults().count();
        let in_root = if self.has_pdb() && !self.is_rds { "-- In CDB$ROOT\n" } else { "" };
        let fix =
            |own: &str, rds: &str| format!("{in_root}{}", if self.is_rds { rds } else { own });
        if open_mode != "READ WRITE" {
            findings.fault(format!("the database is {open_mode}; connect to the primary"), "");
        }
        if log_mode != "ARCHIVELOG" {
            let restart = "SHUTDOWN IMMEDIATE\nSTARTUP MOUNT\nALTER DATABASE ARCHIVELOG;\nALTER DATABASE OPEN;";
            let backups = "-- Turn on the instance's automated backups";
            findings.fault("the database does not archive its logs", &fix(restart, backups));
        } else if destinations == 0 && !matches!(self.container, Container::Pdb(_)) {
            let set = "ALTER SYSTEM SET LOG_ARCHIVE_DEST_1 = 'LOCATION=USE_DB_RECOVERY_FILE_DEST';";
            findings.fault("there is no valid local archive destination", &fix(set, ""));
        } else {
            findings.fine("the database archives its logs");
        }
        if minimal == "NO" {
            let rds = "EXEC rdsadmin.rdsadmin_util.alter_supplemental_logging('ADD');";
            let own = "ALTER DATABASE ADD SUPPLEMENTAL LOG DATA;";
            findings.fault("minimal supplemental logging is off", &fix(own, rds));
        } else {
            findings.fine("minimal supplemental logging is on");
        }
        if forced == "NO" {
            findings.warning(
                "a NOLOGGING load would leave no redo, and its rows would be missed",
                &fix(
                    "ALTER DATABASE FORCE LOGGING;",
                    "EXEC rdsadmin.rdsadmin_util.force_logging(TRUE);",
                ),
            );
        }
        Ok(findings.faults().count() == faults)
    }

    pub fn retention_fix(&self) -> &'static str {
        match self.is_rds {
            true => {
                "EXEC rdsadmin.rdsadmin_util.set_configuration('archivelog retention hours', '24');\nCOMMIT;"
            }
            false => "-- In RMAN, delete only: ARCHIVELOG ALL COMPLETED BEFORE 'SYSDATE - 1'",
        }
    }

    /// Returns the tables that have a fault. `link` is inside their container.
    pub fn check_tables(
        &self,
        link: &Link,
        tables: &[TableDefinition],
        findings: &mut Findings,
    ) -> Result<BTreeSet<TableName>> {
        let logs_all: String = link.row("SELECT SUPPLEMENTAL_LOG_DATA_ALL FROM V$DATABASE")?;
        let logged: BTreeSet<(String, String)> = BTreeSet::from_iter(link.rows(
            "SELECT OWNER, TABLE_NAME FROM ALL_LOG_GROUPS WHERE LOG_GROUP_TYPE = 'ALL COLUMN LOGGING'",
        )?);
        let unproven: BTreeSet<(String, String)> = BTreeSet::from_iter(link.rows(
            "SELECT C.OWNER, C.TABLE_NAME FROM ALL_CONSTRAINTS C WHERE C.CONSTRAINT_TYPE = 'P' \
             AND C.STATUS = 'ENABLED' AND C.VALIDATED <> 'VALIDATED' AND NOT EXISTS (SELECT 1 \
             FROM ALL_INDEXES I WHERE I.TABLE_OWNER = C.OWNER AND I.INDEX_NAME = C.INDEX_NAME \
             AND I.UNIQUENESS = 'UNIQUE')",
        )?);
        let (scn, mut faulty) = (link.now()?.0, BTreeSet::new());
        let inside =
            self.tenant().map(|pdb| format!("ALTER SESSION SET CONTAINER = {};\n", quote(pdb)));
        let inside = inside.unwrap_or_default();
        for table in tables {
            let (name, faults) = (table.name(), findings.faults().count());
            let quoted = quote_table(&name);
            let pair = (name.schema.clone(), name.table.clone());
            if unproven.contains(&pair) {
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
            let probe = |sql: &mut Sql| {
                format!("SELECT 1 FROM {quoted} AS OF SCN {} WHERE 1 = 0", sql.bind(scn))
            };
            match link.rows::<u8>(Sql::build(probe)) {
                Err(error) if has_code(&error, &NOT_GRANTED) => findings.fault(
                    format!("{} cannot read {name} as of an SCN", self.user),
                    &format!(
                        "{inside}GRANT SELECT, FLASHBACK ON {quoted} TO {};",
                        quote(&self.user)
                    ),
                ),
                // It has just been altered.
                Err(error) if !has_code(&error, &[1466]) => return Err(error),
                _ => {}
            }
            check_columns(table, findings);
            faulty.extend((findings.faults().count() > faults).then_some(name));
        }
        Ok(faulty)
    }
}

fn check_columns(table: &TableDefinition, findings: &mut Findings) {
    let (name, quoted) = (table.name(), quote_table(&table.name()));
    let too_long = "is longer than 30 bytes, so LogMiner gives no change of the table";
    if name.table.len() > LONGEST_NAME {
        let fix = format!("ALTER TABLE {quoted} RENAME TO shorter_name;");
        findings.fault(format!("the name of {name} {too_long}"), &fix);
    }
    for column in &table.columns {
        let ColumnDefinition { column_name, data_type, .. } = column;
        if column_name.len() > LONGEST_NAME && column.user_generated.as_deref() != Some("NO") {
            let fix = format!(
                "ALTER TABLE {quoted} RENAME COLUMN {} TO shorter_name;",
                quote(column_name)
            );
            findings.fault(format!("the name of {name}.{column_name} {too_long}"), &fix);
        }
        if !column.is_captured() {
            continue;
        }
        if UNMINABLE.contains(&data_type.as_str()) {
            let text = format!(
                "{name}.{column_name} is {data_type}, so LogMiner gives no change of the table. \
                 Change its type, or add \"!{name}\" to `tables`"
            );
            findings.fault(text, "");
        } else if !column.is_readable() {
            let text = format!(
                "{name}.{column_name} is {data_type}, whose values LogMiner does not give, so events \
                 lack it. Drop that column with the rename plugin"
            );
            findings.warning(text, "");
        }
    }
    let has_lobs = table.columns.iter().any(|own| own.is_captured() && own.is_out_of_line());
    if table.primary_key.is_empty() && has_lobs {
        let text = format!(
            "{name} has LOBs and no primary key, so they cannot be read again, and a write to a \
             part of one stops the run"
        );
        findings.warning(text, "");
    }
}
