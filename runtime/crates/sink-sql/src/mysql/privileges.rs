//! Finds out whether the user may create and write a table, without doing either.

use anyhow::{Error, Result};
use cdc_mysql_client::{self as mysql_client, POSITION_TABLE, quote_identifier};
use mysql_async::Conn;
use mysql_async::prelude::Queryable;

use super::statements::quote_table;
use crate::catalog::TargetName;
use crate::dialect::MissingPrivilege;

const ACCESS_DENIED: [u16; 2] = [1044, 1142];
const READ_ONLY: [u16; 3] = [1290, 1792, 1836];

/// The server checks privileges when it prepares a statement, and before it looks for the table or
/// its columns. `SHOW GRANTS` would leave roles and patterns to be worked out here.
pub async fn missing(
    driver: &mut Conn,
    name: &TargetName,
    exists: bool,
) -> Result<Option<MissingPrivilege>> {
    let (table, mut lacking) = (quote_table(name), Vec::new());
    let statements = [
        ("SELECT", format!("SELECT 1 FROM {table}")),
        ("INSERT", format!("INSERT INTO {table} VALUES ()")),
        ("UPDATE", format!("UPDATE {table} SET id = NULL")),
        ("DELETE", format!("DELETE FROM {table}")),
        ("CREATE", format!("CREATE TABLE {table} (id INT PRIMARY KEY)")),
    ];
    for (privilege, statement) in statements.iter().filter(|(name, _)| *name != "CREATE" || !exists)
    {
        match driver.prep(statement).await.map_err(Error::from) {
            Ok(prepared) => driver.close(prepared).await?,
            Err(error) => match mysql_client::error_code(&error) {
                Some(code) if ACCESS_DENIED.contains(&code) => lacking.push(*privilege),
                Some(_) => {}
                None => return Err(error),
            },
        }
    }
    if !lacking.is_empty() {
        let account: String =
            driver.query_first("SELECT CURRENT_USER()").await?.unwrap_or_default();
        let (user, host) = account.rsplit_once('@').unwrap_or_default();
        let [database, user, host] = [&*name.schema, user, host].map(quote_identifier);
        let lacking = lacking.join(", ");
        return Ok(Some(MissingPrivilege {
            cause: format!("the user lacks {lacking} in {}. Run this on the target:", name.schema),
            grant: format!(
                "GRANT SELECT, INSERT, UPDATE, DELETE, CREATE, ALTER, DROP ON {database}.* TO {user}@{host};"
            ),
        }));
    }
    if name.table != POSITION_TABLE {
        return Ok(None);
    }
    let deleted = driver.query_drop(format!("DELETE FROM {table} WHERE FALSE")).await;
    let code = deleted.err().and_then(|error| mysql_client::error_code(&error.into()));
    let is_read_only = code.is_some_and(|code| READ_ONLY.contains(&code));
    Ok(is_read_only.then(MissingPrivilege::read_only))
}
