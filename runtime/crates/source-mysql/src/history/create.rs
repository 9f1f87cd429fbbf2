//! Works out the schema that a CREATE TABLE makes.

use plugin_sdk::TableName;

use super::draft::Draft;
use super::{LoggedStatement, SchemaHistory};
use crate::schema::{TableDefinition, TableSchema};
use crate::server::Server;
use crate::sql::column::{self, ColumnContext};
use crate::sql::constraint::{self, NON_COLUMN_KEYWORDS};
use crate::sql::{Tokens, options};

/// `body` follows the table's name. Gives None unless all of it is understood.
pub fn schema(
    table: &TableName,
    mut body: Tokens,
    logged: &LoggedStatement,
    history: &SchemaHistory,
    server: &Server,
) -> Option<TableSchema> {
    let mut items = body.bracketed().unwrap_or(body);
    if items.consume("LIKE") {
        let original = history.get(&logged.context(server).table(&mut items)?)?;
        return Some(TableSchema { foreign_keys: Vec::new(), ..original.clone() });
    }
    let selects = body.0.iter().any(|token| token.is("SELECT"));
    (!selects && !body.has_any(&["SYSTEM VERSIONING", "SEQUENCE"])).then_some(())?;
    let table_options = body.before("PARTITION BY");
    let collation = options::collation(
        table_options,
        history.databases.get(&table.schema).map(String::as_str),
        server,
    )?;
    let engine = options::value(table_options, &["ENGINE"])
        .unwrap_or(server.variable("default_storage_engine"));
    let context = ColumnContext { table, collation: &collation, sql_mode: logged.sql_mode, server };
    let schema = TableSchema {
        definition: TableDefinition { columns: Vec::new(), key: Vec::new(), auto_increment: None },
        collation: collation.clone(),
        is_innodb: engine.eq_ignore_ascii_case("InnoDB"),
        has_primary_key: false,
        may_have_unique_index: false,
        foreign_keys: Vec::new(),
        generated: [].into(),
    };
    let mut draft = Draft { schema, constraints: Vec::new() };
    for item in items.items() {
        if item.starts_with_any(&NON_COLUMN_KEYWORDS) {
            draft.constraints.push(constraint::parse(item, table, server.ignores_name_case())?);
        } else {
            let column = draft.take(column::parse(item, context)?);
            draft.schema.definition.columns.push(column);
        }
    }
    draft.finish(false)
}
