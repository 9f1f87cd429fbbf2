//! Checks the server, the user and each table, and gives the statements that fix what is wrong.

use anyhow::{Error, Result};
use cdc_core::findings::Findings;
use cdc_mysql_client as mysql_client;
use cdc_mysql_client::quote_identifier;
use mysql_async::Row;
use plugin_sdk::TableName;

use super::catalog::{CatalogTable, quote_table};
use super::hosting::{Retention, SHOW_RETENTION};
use super::{Server, Session, field};
use crate::settings::MysqlSettings;

/// A stop over a weekend must not outlast the log.
const MIN_RETENTION_SECONDS: i64 = 3 * 86_400;
const REQUIRED_VARIABLES: [(&str, &str, &str); 3] = [
    ("binlog_format", "ROW", "changes are logged as statements"),
    ("binlog_row_image", "FULL", "changes do not carry whole rows"),
    ("binlog_row_metadata", "FULL", "changes do not name their columns"),
];

/// Says whether there is a binlog of a kind that can be read at all.
pub fn check_settings(server: &Server, findings: &mut Findings) -> bool {
    let (version, faults) = (server.variable("version"), findings.faults().count());
    if server.variable("binlog_row_metadata").is_empty() || version.contains("TiDB") {
        let text = format!(
            "the server is {version}, whose binlog does not name columns, so rows from before an \
             ALTER TABLE could be read wrongly. Use MySQL 8.0 or later, or MariaDB 10.11; a \
             replica of this server will do"
        );
        findings.fault(text, "");
        return false;
    }
    if server.variable("log_bin") != "ON" {
        let lines = "binlog_format = ROW\nbinlog_row_metadata = FULL";
        let (remedy, lines) = match (server.is_aurora(), server.is_rds()) {
            (true, _) => ("Connect to its writer, or set this and reboot that", lines.into()),
            (_, true) => ("Turn its automated backups on, and set this", lines.into()),
            _ => ("Put this in my.cnf, and restart it", format!("log_bin = binlog\n{lines}")),
        };
        findings.fault(
            format!("the server keeps no binlog. {remedy}:"),
            &server.config_snippet(&lines),
        );
        return false;
    }
    for (name, value, consequence) in REQUIRED_VARIABLES {
        if server.variable(name) != value {
            let text = format!(
                "{name} is {}, so {consequence}. As an administrator:",
                server.variable(name)
            );
            findings.fault(text, &server.set_variable_statement(name, value));
        }
    }
    if !server.orders_commits() {
        let text = "binlog_order_commits is OFF, so a snapshot cannot be placed in the binlog";
        findings.fault(text, &server.set_variable_statement("binlog_order_commits", "ON"));
    }
    if findings.faults().count() == faults {
        findings.passed(format!("the server is {version}, and its binlog has whole rows"));
    }
    true
}

/// Adds warnings, none of which stops a run.
pub fn warn_of_risks(
    server: &Server,
    session: &mut Session,
    findings: &mut Findings,
) -> Result<()> {
    if !server.has_gtids() {
        let text =
            "gtid_mode is not ON, so the pipeline cannot follow a failover to another server";
        findings
            .warning(text, &server.config_snippet("gtid_mode = ON\nenforce_gtid_consistency = ON"));
    }
    // On Aurora, `sync_binlog` cannot be set.
    if server.variable("sync_binlog") != "1" && !server.is_aurora() {
        let text = "sync_binlog is not 1, so if the server's machine crashes, its binlog may lose \
                    changes that its tables keep";
        findings.warning(text, &server.set_variable_statement("sync_binlog", "1"));
    }
    match server.retention(session)? {
        Retention::Forever => findings.passed("the server itself purges no binlog"),
        Retention::Seconds(seconds @ MIN_RETENTION_SECONDS..) => {
            findings.passed(format!("the binlog is kept for {:.0} days", seconds as f64 / 86_400.0))
        }
        Retention::Seconds(0) => findings.warning(
            "`binlog retention hours` is not set, so the binlog may be purged at any moment, and \
             any stop may need a new snapshot",
            &server.extend_retention_statement(),
        ),
        Retention::Seconds(seconds) => findings.warning(
            format!(
                "the binlog is kept for {:.1} hours; a longer stop needs a new snapshot",
                seconds as f64 / 3600.0
            ),
            &server.extend_retention_statement(),
        ),
        Retention::Unknown => findings.warning(
            "the user cannot tell how long the binlog is kept, and by default RDS keeps none",
            &grant_statement(session, "EXECUTE", &format!("PROCEDURE {SHOW_RETENTION}"))?,
        ),
    }
    Ok(())
}

/// Says whether the user may ask about the binlog.
pub fn check_coverage(
    server: &Server,
    session: &mut Session,
    findings: &mut Findings,
) -> Result<bool> {
    let status = match session.row::<Row>(server.binlog_status_query()) {
        Err(error) if is_denied(&error) => {
            return report_binlog_denied(session, findings).map(|()| false);
        }
        status => status?,
    };
    for (column, option) in
        [("Binlog_Do_DB", "binlog-do-db"), ("Binlog_Ignore_DB", "binlog-ignore-db")]
    {
        let schemas: String = field(&status, column)?;
        if !schemas.is_empty() {
            let text = format!(
                "the server has {option} = {schemas}, which keeps changes out of the binlog, and \
                 DDL by the schema that its session was in. Take it out of my.cnf, and restart"
            );
            findings.fault(text, "");
        }
    }
    if ["log_replica_updates", "log_slave_updates"].iter().all(|name| server.variable(name) != "ON")
    {
        let query = match server.is_mariadb {
            true => "SHOW ALL SLAVES STATUS",
            false if server.has_replica_syntax() => "SHOW REPLICA STATUS",
            false => "SHOW SLAVE STATUS",
        };
        let fix = "[mysqld]\nlog_slave_updates = ON";
        match session.rows::<Row>(query) {
            Ok(sources) if sources.is_empty() => {}
            Ok(_) => {
                findings.fault("the server is a replica, and does not log what it applies", fix)
            }
            Err(error) if is_denied(&error) => {
                let fix = grant_statement(session, "SLAVE MONITOR", "*.*")?;
                findings.fault("the user cannot tell whether the server is a replica", &fix);
            }
            Err(error) => return Err(error),
        }
    }
    Ok(true)
}

pub fn is_denied(error: &Error) -> bool {
    matches!(mysql_client::error_code(error), Some(1044 | 1045 | 1142 | 1143 | 1227))
}

pub fn report_binlog_denied(session: &mut Session, findings: &mut Findings) -> Result<()> {
    let fix = grant_statement(session, "REPLICATION SLAVE, REPLICATION CLIENT", "*.*")?;
    findings.fault("the user may not read the binlog", &fix);
    Ok(())
}

pub fn report_table_denied(
    name: &TableName,
    session: &mut Session,
    findings: &mut Findings,
) -> Result<()> {
    let fix = grant_statement(session, "SELECT", &quote_table(name))?;
    let text = format!("the user may not read all of {name}. Add \"!{name}\" to `tables`, or run:");
    findings.fault(text, &fix);
    Ok(())
}

pub fn check_table(
    (name, description): (&TableName, &CatalogTable),
    (server, settings): (&Server, &MysqlSettings),
    findings: &mut Findings,
) {
    let (table, leave_out) = (quote_table(name), format!("add \"!{name}\" to `tables`"));
    if description.engine != "InnoDB" {
        let text = format!(
            "{name} is a {} table, which cannot be read without a lock. Convert it, or {leave_out}",
            description.engine
        );
        findings.fault(text, &format!("ALTER TABLE {table} ENGINE = InnoDB;"));
    }
    if description.is_versioned {
        let text = format!("{name} is system-versioned, and logs its history as rows; {leave_out}");
        findings.fault(text, "");
    }
    let is_zone_fixed = settings.allow_time_zones.contains(&name.schema, &name.table);
    for column in description.time_zone_columns.iter().filter(|_| !is_zone_fixed) {
        let text = format!(
            "the virtual column {name}.{column} depends on the session's time zone, so the binlog \
             has each writer's value and a snapshot UTC's. Add it again as a STORED column. Or if \
             every writer uses UTC, or a transform drops it, set allow_time_zones = [\"{name}\"]"
        );
        findings.fault(text, "");
    }
    for (key, clause) in description.cascades.iter().filter(|_| server.hides_cascades()) {
        let cause =
            format!("the foreign key {key} cascades, and what it does to {name} is not logged");
        if settings.allow_cascades.contains(&name.schema, &name.table) {
            findings.warning(format!("{cause}; the targets will miss it"), "");
            continue;
        }
        findings.fault(
            format!(
                "{cause}. If its parent's rows are never deleted or given another key, set \
                 allow_cascades = [\"{name}\"]. Else let the application change the children:"
            ),
            &format!(
                "ALTER TABLE {table} DROP FOREIGN KEY {};\nALTER TABLE {table} ADD {clause};",
                quote_identifier(key)
            ),
        );
    }
}

fn grant_statement(session: &mut Session, privileges: &str, object: &str) -> Result<String> {
    let account: String = session.row("SELECT CURRENT_USER()")?;
    let (user, host) = account.rsplit_once('@').unwrap_or((&account, "%"));
    Ok(format!(
        "GRANT {privileges} ON {object} TO {}@{};",
        quote_identifier(user),
        quote_identifier(host)
    ))
}
