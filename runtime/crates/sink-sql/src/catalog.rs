//! Finds, describes and creates tables on the target server.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Context, Result, bail, ensure};
use cdc_sink_kit::options::SinkOptions;
use plugin_sdk::names::{self, same_but_for_case};
use plugin_sdk::{Column, Shape};
use tracing::info;

use crate::copied::CopiedDefinition;
use crate::dialect::Scalar::Text;
use crate::dialect::{Dialect, NameKind, Sql};
use crate::sql;

/// The name of a table on the target server. In MySQL, the schema is the database.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct TargetName {
    /// Empty for the session's default schema, until the table has been looked for.
    pub schema: String,
    pub table: String,
}

/// An existing table, as the server's catalog describes it.
pub struct TargetSchema {
    pub name: TargetName,
    pub columns: Vec<TargetColumn>,
    /// The parts of each unique index, by its name. A prefix or an expression is None.
    pub unique_indexes: BTreeMap<String, Vec<Option<String>>>,
    /// The name of the unique index that is the primary key.
    pub primary_key: Option<String>,
    /// The name of each index, with whether its build has succeeded.
    pub indexes: BTreeMap<String, bool>,
    /// The collation that new columns get.
    pub default_collation: Option<String>,
}

pub struct TargetColumn {
    pub name: String,
    /// For example, `decimal(10,5) unsigned`.
    pub sql_type: String,
    /// The built-in type behind that, where the user can define types.
    pub base_type: Option<String>,
    pub collation: Option<String>,
    pub generated: bool,
    pub nullable: bool,
    /// An insert that leaves the column out fails.
    pub is_required: bool,
}

impl TargetName {
    pub fn quoted<D: Dialect>(&self) -> String {
        format!("{}.{}", D::quote(&self.schema), D::quote(&self.table))
    }

    fn with_schema(&self, connection: &impl Dialect) -> Result<Self> {
        let schema =
            if self.schema.is_empty() { connection.default_schema()? } else { &self.schema };
        Ok(Self { schema: schema.into(), table: self.table.clone() })
    }
}

impl fmt::Display for TargetName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &*self.schema {
            "" => f.write_str(&self.table),
            schema => write!(f, "{schema}.{}", self.table),
        }
    }
}

impl TargetSchema {
    pub fn lacks_key_of(&self, shape: &Shape) -> bool {
        !shape.key.is_empty() && self.index_on(&shape.key).is_none()
    }

    /// The name of a unique index on exactly these columns. The primary key is preferred.
    pub fn index_on(&self, key: &[String]) -> Option<&str> {
        let is_on_key = |(_, parts): &(&String, &Vec<Option<String>>)| {
            parts.len() == key.len() && index_includes(parts, key)
        };
        let primary =
            self.primary_key.iter().flat_map(|name| self.unique_indexes.get_key_value(name));
        primary.chain(&self.unique_indexes).find(is_on_key).map(|(name, _)| name.as_str())
    }

    /// The parts of each unique index in which rows with different keys can conflict.
    pub fn unique_indexes_without(
        &self,
        key: &[String],
    ) -> impl Iterator<Item = &Vec<Option<String>>> {
        self.unique_indexes.values().filter(|parts| !index_includes(parts, key))
    }

    pub fn column(&self, name: &str) -> Option<&TargetColumn> {
        self.columns.iter().find(|column| same_but_for_case(&column.name, name))
    }
}

fn index_includes(parts: &[Option<String>], key: &[String]) -> bool {
    key.iter().all(|name| parts.iter().flatten().any(|part| same_but_for_case(part, name)))
}

/// Returns the name in the server's letter case, as far as it exists, and whether the table does.
pub(crate) async fn locate<D: Dialect>(
    connection: &mut D,
    wanted: &TargetName,
) -> Result<(TargetName, bool)> {
    let wanted = &wanted.with_schema(connection)?;
    // Listing every table for each one would take the square of their number.
    let query = "SELECT TABLE_SCHEMA, TABLE_NAME FROM information_schema.TABLES \
                 WHERE TABLE_SCHEMA = ? AND TABLE_NAME = ?";
    let found = connection.query(query, &[Text(&wanted.schema), Text(&wanted.table)]).await?.rows;
    if found.iter().any(|names| names.iter().eq([&wanted.schema, &wanted.table])) {
        return Ok((wanted.clone(), true));
    }
    let Some(schema) = find_name(connection, Sql::ListSchemas, &wanted.schema).await? else {
        return Ok((wanted.clone(), false));
    };
    let table = find_name(connection, Sql::ListTables { schema: &schema }, &wanted.table).await?;
    let exists = table.is_some();
    Ok((TargetName { schema, table: table.unwrap_or_else(|| wanted.table.clone()) }, exists))
}

/// Describes those of the tables that exist under exactly these names, and have no triggers.
pub(crate) async fn read_plain_tables(
    connection: &mut impl Dialect,
    names: impl Iterator<Item = TargetName>,
) -> Result<BTreeMap<TargetName, TargetSchema>> {
    let (mut by_schema, mut found) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::new());
    names.for_each(|name| by_schema.entry(name.schema).or_default().push(name.table));
    for (schema, tables) in by_schema.iter().filter(|(_, tables)| tables.len() > 1) {
        let wanted = |table: &str| TargetName { schema: schema.clone(), table: table.into() };
        let schema = wanted("").with_schema(connection)?.schema;
        let described = connection.read_plain_tables(&schema, tables).await?;
        found.extend(described.into_iter().map(|table| (wanted(&table.name.table), table)));
    }
    Ok(found)
}

async fn find_name<D: Dialect>(
    connection: &mut D,
    listing: Sql<'_>,
    wanted: &str,
) -> Result<Option<String>> {
    let mut listed = connection.query(&D::sql(listing), &[]).await?.first_column();
    let index = names::find(wanted, listed.iter().map(String::as_str))?;
    Ok(index.map(|index| listed.swap_remove(index)))
}

/// Creates a table, and its schema if that is missing.
pub(crate) async fn create_table<D: Dialect>(
    connection: &mut D,
    name: &TargetName,
    definition: &str,
) -> Result<()> {
    if find_name(connection, Sql::ListSchemas, &name.schema).await?.is_none() {
        run_ddl(connection, &D::sql(Sql::CreateSchema { schema: &D::quote(&name.schema) })).await?;
    }
    let table = &name.quoted::<D>();
    run_ddl(connection, &D::sql(Sql::CreateTable { table, definition })).await?;
    info!("created the table {name}");
    Ok(())
}

/// What goes between the parentheses of the `CREATE TABLE` for a shape.
pub(crate) fn table_definition<D: Dialect>(
    shape: &Shape,
    columns: &[(&Column, String)],
    copied: &CopiedDefinition,
    options: &SinkOptions,
) -> String {
    let quote = |name: &String| D::quote(&options.apply_case(name));
    let define = |(Column { name, .. }, general): &(&Column, String)| {
        format!("{} {}", quote(name), copied.define(shape, name, general))
    };
    let mut parts: Vec<String> = columns.iter().map(define).collect();
    if !shape.key.is_empty() {
        parts.push(format!("PRIMARY KEY ({})", sql::join(&shape.key, ", ", quote)));
    }
    parts.join(", ")
}

/// Each column whose type is known, with the definition that a new table gives it.
pub(crate) fn column_definitions<'s, D: Dialect>(
    connection: &D,
    shape: &'s Shape,
    options: &SinkOptions,
) -> Result<Vec<(&'s Column, String)>> {
    let typed: Vec<&Column> = shape.columns.iter().filter(|column| !column.untyped).collect();
    for (index, column) in typed.iter().enumerate() {
        D::check_name(&options.apply_case(&column.name), NameKind::Column)
            .with_context(|| shape.name.clone())?;
        let mut earlier = typed[..index].iter();
        if let Some(other) = earlier.find(|other| same_but_for_case(&other.name, &column.name)) {
            bail!(
                "{} has the columns {} and {}, which are one in a {} target; rename one with the rename plugin",
                shape.name,
                other.name,
                column.name,
                D::NAME
            );
        }
    }
    let definitions = connection.define_columns(shape, &typed, options);
    Ok(typed.into_iter().zip(definitions).collect())
}

pub async fn run_ddl(connection: &mut impl Dialect, statement: &str) -> Result<()> {
    let result = connection.query(statement, &[]).await;
    result.map(drop).with_context(|| format!("cannot run {statement}"))
}

/// Refuses a table with triggers, which may alter its rows or another target's.
pub(crate) async fn check_no_triggers<D: Dialect>(
    connection: &mut D,
    table: &TargetName,
) -> Result<()> {
    let triggers = connection.triggers(table).await?;
    ensure!(
        triggers.is_empty(),
        "{table} has triggers, which could alter the rows that it is given: {}. If that is meant, set \
         allow_triggers = true on the sink. Otherwise run {}",
        triggers.join(", "),
        sql::join(&triggers, "; ", |name| D::sql(Sql::DropTrigger {
            table,
            trigger: &D::quote(name)
        }))
    );
    Ok(())
}

pub(crate) async fn has_row<D: Dialect>(
    connection: &mut D,
    table: &TargetName,
    condition: &str,
) -> Result<bool> {
    let query = format!("SELECT 1 FROM {} WHERE {condition} LIMIT 1", table.quoted::<D>());
    Ok(!connection.query(&query, &[]).await?.rows.is_empty())
}

pub(crate) async fn count_rows<D: Dialect>(
    connection: &mut D,
    table: &TargetName,
    condition: &str,
    values: Vec<D::Value>,
) -> Result<u64> {
    let query = format!("SELECT COUNT(*) FROM {} WHERE {condition}", table.quoted::<D>());
    let row = connection.execute(&query, values).await?.rows.pop();
    row.and_then(|mut row| row.next()).map_or(Ok(0), D::to_count)
}
