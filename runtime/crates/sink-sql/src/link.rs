//! The connection, the server's names, and which of its faults pass.

use std::fmt;

use anyhow::{Context, Error, Result};
use cdc_mysql_client as mysql_client;
use cdc_mysql_client::{quote, within};
use cdc_sink_kit::TransientError;
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, Opts, OptsBuilder, Row};
use plugin_sdk::names;
use tracing::info;

use crate::bind::Bound;
use crate::watchdog::SILENCE;

/// Strict, but zero dates, 30 February and a zero key stay as they are. With no foreign key checks, tables can
/// be written in any order, and rewriting a parent leaves its children alone.
const SESSION: [&str; 2] = [
    "SET NAMES utf8mb4",
    "SET time_zone = '+00:00', foreign_key_checks = 0, unique_checks = 1, autocommit = 1, \
     completion_type = 0, sql_safe_updates = 0, sql_select_limit = 18446744073709551615, \
     sql_mode = 'STRICT_ALL_TABLES,ALLOW_INVALID_DATES,NO_AUTO_VALUE_ON_ZERO,NO_ENGINE_SUBSTITUTION'",
];
/// They tell `ab` from `AB` and from `ab `: MySQL's and TiDB's, then MariaDB's.
const EXACT_COLLATIONS: [&str; 2] = ["utf8mb4_0900_bin", "utf8mb4_nopad_bin"];

pub struct Link {
    pub connection: Conn,
    /// The server's `max_allowed_packet`.
    pub packet_bytes: usize,
    /// None on MySQL 5.7.
    pub key_collation: Option<&'static str>,
    /// TiDB's has more bits than the greeting holds.
    pub session: u64,
    pub is_tidb: bool,
    pub has_rename_column: bool,
    /// Part of the text of each prepared statement.
    generation: u64,
}

#[derive(Clone, PartialEq)]
pub struct Name {
    pub database: String,
    pub table: String,
}

impl Name {
    pub fn quoted(&self) -> String {
        format!("{}.{}", quote(&self.database), quote(&self.table))
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.database, self.table)
    }
}

impl Link {
    pub async fn connect(server: &Opts) -> Result<Self> {
        let options = OptsBuilder::from_opts(server.clone())
            .client_found_rows(true)
            .stmt_cache_size(128)
            .setup(SESSION.into());
        let mut connection = mysql_client::connect(options, "sink").await?;
        let facts =
            connection.query_first("SELECT @@max_allowed_packet, CONNECTION_ID(), VERSION()");
        let (packet_bytes, session, version): (_, _, String) =
            within(SILENCE, facts).await?.context("the server does not describe itself")?;
        let (is_tidb, has_rename_column) = (version.contains("TiDB"), !version.starts_with("5."));
        let collations =
            connection.query("SELECT COLLATION_NAME FROM information_schema.COLLATIONS");
        let collations: Vec<String> = within(SILENCE, collations).await?;
        let key_collation =
            EXACT_COLLATIONS.into_iter().find(|exact| collations.iter().any(|own| own == exact));
        Ok(Self {
            connection,
            packet_bytes,
            key_collation,
            session,
            is_tidb,
            has_rename_column,
            generation: 0,
        })
    }

    /// The server's spelling of a name, as far as it has one, and whether the table exists.
    pub async fn locate(&mut self, wanted: &Name) -> Result<(Name, bool)> {
        let Some(database) = self.find("SHOW DATABASES", &wanted.database).await? else {
            return Ok((wanted.clone(), false));
        };
        let table =
            self.find(&format!("SHOW TABLES FROM {}", quote(&database)), &wanted.table).await?;
        let exists = table.is_some();
        Ok((Name { database, table: table.unwrap_or_else(|| wanted.table.clone()) }, exists))
    }

    /// Creates a table, and its database if that is missing.
    pub async fn create(&mut self, name: &Name, definition: &str) -> Result<()> {
        if self.find("SHOW DATABASES", &name.database).await?.is_none() {
            self.define(&format!("CREATE DATABASE IF NOT EXISTS {}", quote(&name.database)))
                .await?;
        }
        let table = name.quoted();
        self.define(&format!(
            "CREATE TABLE IF NOT EXISTS {table} ({definition}) ENGINE=InnoDB CHARSET=utf8mb4"
        ))
        .await?;
        info!("created the table {name}");
        Ok(())
    }

    pub async fn define(&mut self, statement: &str) -> Result<()> {
        self.connection
            .query_drop(statement)
            .await
            .with_context(|| format!("cannot run {statement}"))
    }

    /// For when a table may have been altered. MySQL goes on converting a prepared statement's
    /// parameters to the types that its columns had, and would store the text 1.50 as 1.5.
    pub fn forget_statements(&mut self) {
        self.generation += 1;
    }

    pub async fn execute(
        &mut self,
        sql: &str,
        values: Vec<Bound>,
    ) -> mysql_async::Result<Vec<Row>> {
        let is_corrected = values.iter().any(|value| !value.corrections.is_empty());
        let corrected = is_corrected.then(|| correct(sql, &values));
        let text = format!("{} /* {} */", corrected.as_deref().unwrap_or(sql), self.generation);
        let statement = self.connection.prep(text).await?;
        let parameters: Vec<_> = values.into_iter().map(|value| value.parameter).collect();
        let rows = self.connection.exec(&statement, parameters).await?;
        // It will not come again, and would push out of the cache one that does.
        if is_corrected {
            self.connection.close(statement).await?;
        }
        Ok(rows)
    }

    pub async fn has_row(&mut self, name: &Name, condition: &str) -> Result<bool> {
        let query = format!("SELECT 1 FROM {} WHERE {condition} LIMIT 1", name.quoted());
        Ok(self.connection.query_first::<u8, _>(query).await?.is_some())
    }

    pub async fn count(&mut self, name: &Name, condition: &str, values: Vec<Bound>) -> Result<u64> {
        let query = format!("SELECT COUNT(*) FROM {} WHERE {condition}", name.quoted());
        let row = self.execute(&query, values).await?.pop();
        Ok(row.map(mysql_async::from_row_opt).transpose()?.unwrap_or(0))
    }

    async fn find(&mut self, listing: &str, wanted: &str) -> Result<Option<String>> {
        let mut listed: Vec<String> = self.connection.query(listing).await?;
        Ok(names::find(wanted, listed.iter().map(String::as_str))?
            .map(|index| listed.swap_remove(index)))
    }
}

fn correct(sql: &str, values: &[Bound]) -> String {
    let (mut values, mut is_in_name, mut out) = (values.iter(), false, String::new());
    for character in sql.chars() {
        is_in_name ^= character == '`';
        let value = (character == '?' && !is_in_name).then(|| values.next()).flatten();
        match value.filter(|value| !value.corrections.is_empty()) {
            Some(value) => out.extend(["JSON_REPLACE(CAST(? AS JSON)", &value.corrections, ")"]),
            None => out.push(character),
        }
    }
    out
}

/// Marks the faults after which the whole transaction can be tried again.
pub fn judge(error: Error) -> Error {
    if !error.is::<mysql_async::Error>() {
        return error;
    }
    // The driver's errors each repeat their cause.
    let mut causes: Vec<String> = error.chain().map(ToString::to_string).collect();
    causes.dedup_by(|later, earlier| earlier.contains(later.as_str()));
    let text = causes.join(": ");
    if mysql_client::passes(&error) { TransientError(text).into() } else { Error::msg(text) }
}
