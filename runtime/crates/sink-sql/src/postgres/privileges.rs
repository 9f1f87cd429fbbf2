//! Finds out whether the user may create and write a table, without doing either.

use anyhow::Result;
use cdc_postgres_client::{quote_identifier, text_literal};

use super::connection::PostgresConnection;
use super::statements::quote_table;
use crate::catalog::TargetName;
use crate::dialect::{Dialect, MissingPrivilege};

pub async fn missing(
    connection: &mut PostgresConnection,
    name: &TargetName,
    exists: bool,
) -> Result<Option<MissingPrivilege>> {
    // Each is NULL if what it asks about does not exist.
    let query = format!(
        "SELECT current_setting('transaction_read_only'), current_database(), \
             has_database_privilege(current_database(), 'CREATE'), \
             has_schema_privilege(n.oid, 'USAGE'), has_schema_privilege(n.oid, 'CREATE'), \
             (SELECT bool_and(has_table_privilege(c.oid, p)) FROM pg_class c, \
                 unnest(ARRAY['SELECT', 'INSERT', 'UPDATE', 'DELETE']) p WHERE relnamespace = n.oid AND relname = {}) \
         FROM (SELECT) one LEFT JOIN pg_namespace n ON nspname = {}",
        text_literal(&name.table),
        text_literal(&name.schema)
    );
    let row = connection.query(&query, &[]).await?.rows.pop().unwrap_or_default();
    let [read_only, database, may_create_schema, may_use, may_create, may_write] =
        row.try_into().unwrap_or_default();
    let [user, schema, database] =
        [&connection.user, &name.schema, &database].map(|name| quote_identifier(name));
    let (action, grant) = if read_only == "on" {
        return Ok(Some(MissingPrivilege::read_only()));
    } else if may_use.is_empty() && may_create_schema == "f" {
        (
            format!("create the schema {schema}"),
            format!("CREATE SCHEMA {schema} AUTHORIZATION {user};"),
        )
    } else if may_use == "f" || (may_create == "f" && !exists) {
        (
            format!("create tables in {schema}"),
            format!("GRANT USAGE, CREATE ON SCHEMA {schema} TO {user};"),
        )
    } else if may_write == "f" {
        let table = quote_table(name);
        (
            format!("write to {name}"),
            format!("GRANT SELECT, INSERT, UPDATE, DELETE ON {table} TO {user};"),
        )
    } else {
        return Ok(None);
    };
    let cause = format!("the user may not {action}. Run this in {database}:");
    Ok(Some(MissingPrivilege { cause, grant }))
}
