//! Reads the tables' present definitions from the server's catalog.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail};
use cdc_mysql_client as mysql_client;
use cdc_mysql_client::{quote_identifier, text_literal};
use mysql_async::Row;
use plugin_sdk::TableName;
use plugin_sdk::names::same_but_for_case;

use super::{Server, Session, charset_of, field};
use crate::schema::{ColumnDefinition, ColumnType, StringStorage, TableDefinition};
use crate::settings::can_be_captured;
use crate::sql::{Token, Tokens, tokenize};

const NO_SUCH_SCHEMA: u16 = 1049;
const NO_SUCH_TABLE: u16 = 1146;

pub struct CatalogTable {
    pub definition: TableDefinition,
    /// Changes whenever the order of the keys may.
    pub key_order: String,
    pub engine: String,
    pub is_versioned: bool,
    pub has_generated: bool,
    /// The virtual columns whose values depend on the session's time zone.
    pub time_zone_columns: Vec<String>,
    /// The columns in unique indexes, unless one is on an expression.
    pub unique_columns: Option<Vec<String>>,
    /// Each foreign key that changes this table's rows: its name, and its clause less the actions.
    pub cascades: Vec<(String, String)>,
}

pub fn quote_table(name: &TableName) -> String {
    format!("{}.{}", quote_identifier(&name.schema), quote_identifier(&name.table))
}

/// The tables that the user can see.
pub fn list(server: &Server, session: &mut Session) -> Result<BTreeSet<TableName>> {
    let rows: Vec<(String, String)> = session.rows(
        "SELECT TABLE_SCHEMA, TABLE_NAME FROM information_schema.TABLES \
         WHERE TABLE_TYPE IN ('BASE TABLE', 'SYSTEM VERSIONED')",
    )?;
    let names = rows.iter().map(|(schema, table)| server.table(schema, table));
    Ok(names.filter(can_be_captured).collect())
}

pub fn estimate_rows(
    session: &mut Session,
    TableName { schema, table }: &TableName,
) -> Result<u64> {
    let [schema, table] = [schema, table].map(|name| text_literal(name));
    session.row(&format!(
        "SELECT TABLE_ROWS FROM information_schema.TABLES WHERE TABLE_SCHEMA = {schema} AND TABLE_NAME = {table}"
    ))
}

/// Gives None if there is no such table. Within a transaction, no DDL can change the table until
/// that ends.
pub fn describe(session: &mut Session, name: &TableName) -> Result<Option<CatalogTable>> {
    let table = quote_table(name);
    // The SELECT waits for DDL under way, and fails unless every column can be read.
    let results = match session.results(&format!(
        "SELECT * FROM {table} LIMIT 0; SHOW CREATE TABLE {table}; \
         SHOW FULL COLUMNS FROM {table}; SHOW INDEX FROM {table}"
    )) {
        Err(error)
            if matches!(mysql_client::error_code(&error), Some(NO_SUCH_SCHEMA | NO_SUCH_TABLE)) =>
        {
            return Ok(None);
        }
        results => results?,
    };
    let [_, creation, columns, indexes] = &results[..] else { bail!("a result is missing") };
    // For a view, this column has another name. It is read as bytes, as a default may be any bytes.
    let Some(creation) =
        creation.first().and_then(|row| field::<Vec<u8>>(row, "Create Table").ok())
    else {
        return Ok(None);
    };
    let tokens = tokenize(&String::from_utf8_lossy(&creation), 0);
    let mut options = Tokens(&tokens[tokens.iter().position(|token| token.is("(")).unwrap_or(0)..]);
    let clauses = options.bracketed().context("its CREATE TABLE has no columns")?;
    if options.has_any(&["SEQUENCE = 1"]) {
        return Ok(None);
    }
    let (definition, key_order) = read_definition(columns, indexes)?;
    let unique =
        indexes.iter().filter(|part| field::<u8>(part, "Non_unique").is_ok_and(|flag| flag == 0));
    Ok(Some(CatalogTable {
        unique_columns: unique.map(|part| field(part, "Column_name").ok()).collect(),
        has_generated: clauses.has_any(&["GENERATED ALWAYS"]),
        time_zone_columns: clauses
            .items()
            .filter_map(|clause| time_zone_column(clause, &definition))
            .collect(),
        definition,
        key_order,
        engine: options.after("ENGINE =").and_then(|mut value| value.name()).unwrap_or("").into(),
        is_versioned: options.has_any(&["WITH SYSTEM VERSIONING"]),
        cascades: clauses
            .items()
            .filter(|clause| clause.cascades())
            .filter_map(foreign_key)
            .collect(),
    }))
}

/// As [`describe`], in a transaction of its own.
pub fn look_up(session: &mut Session, name: &TableName) -> Result<Option<CatalogTable>> {
    session.run("START TRANSACTION READ ONLY")?;
    let description = describe(session, name);
    session.run("COMMIT").and(description)
}

impl Server {
    /// Whether a foreign key's changes to its own table are missing from the binlog.
    pub fn hides_cascades(&self) -> bool {
        self.variable("innodb_native_foreign_keys") != "OFF"
    }
}

/// The column's name, if the clause is of a virtual column that turns an instant into a local time
/// or back.
fn time_zone_column(mut clause: Tokens, definition: &TableDefinition) -> Option<String> {
    let is_instant = |name: &str| {
        let column = definition.columns.iter().find(|column| same_but_for_case(&column.name, name));
        column.is_some_and(|column| matches!(column.kind, ColumnType::Timestamp { .. }))
    };
    let name = clause.name()?;
    let mut rest = clause.after("GENERATED ALWAYS AS")?;
    let expression = rest.bracketed().filter(|_| rest.consume("VIRTUAL"))?.0;
    let uses_zone = |(index, token): (usize, &Token)| match token {
        Token::Name(column) if is_instant(column) => {
            !Tokens(&expression[index + 1..]).starts_with_any(&["IS NULL", "IS NOT NULL"])
        }
        _ => token.is("FROM_UNIXTIME"),
    };
    (is_instant(name) || expression.iter().enumerate().any(uses_zone)).then(|| name.into())
}

fn foreign_key(mut clause: Tokens) -> Option<(String, String)> {
    let plain = clause.0.iter().take_while(|token| !token.is("ON"));
    let text = plain.map(Token::to_string).collect::<Vec<_>>().join(" ");
    clause.consume("CONSTRAINT");
    Some((clause.name()?.into(), text))
}

/// Also gives the key's order. With no primary key, the server takes the first unique one that
/// has no NULL for it.
fn read_definition(rows: &[Row], indexes: &[Row]) -> Result<(TableDefinition, String)> {
    let (mut columns, mut primary, mut auto_increment) = (Vec::new(), Vec::new(), None);
    for row in rows {
        let (name, declared): (String, String) = (field(row, "Field")?, field(row, "Type")?);
        let collation = field::<Option<String>>(row, "Collation")?.unwrap_or("binary".into());
        let (kind, labels) = parse_type(&declared, charset_of(&collation))
            .with_context(|| format!("its column {name} is {declared}"))?;
        if field::<String>(row, "Key")? == "PRI" {
            primary.push((name.clone(), format!("{declared} {collation}")));
        }
        if field::<String>(row, "Extra")?.contains("auto_increment") {
            auto_increment = Some(name.clone());
        }
        columns.push(ColumnDefinition {
            name,
            collation: matches!(kind, ColumnType::Text { .. }).then_some(collation),
            kind,
            nullable: field::<String>(row, "Null")? == "YES",
            labels,
        });
    }
    let (mut key, mut order) = (Vec::new(), Vec::new());
    for part in indexes.iter().take(primary.len()) {
        let name: String = field(part, "Column_name")?;
        let column = primary.iter().find(|(column, _)| *column == name);
        order.push(column.context("its first index is not its key")?);
        key.push(name);
    }
    Ok((TableDefinition { columns, key, auto_increment }, serde_json::to_string(&order)?))
}

/// Also gives the labels of an ENUM or a SET.
fn parse_type(declared: &str, charset: &str) -> Result<(ColumnType, Vec<String>)> {
    let tokens = tokenize(declared, 0);
    let mut tokens = Tokens(&tokens);
    let name = tokens.name().unwrap_or_default();
    let (mut sizes, mut labels) = (Vec::<u32>::new(), Vec::new());
    for token in tokens.bracketed().map_or(&[][..], |inside| inside.0) {
        match token {
            Token::Word(size) => sizes.extend(size.parse::<u32>()),
            Token::Text(label) => labels.push(label.clone()),
            Token::Name(_) | Token::Symbol(_) => {}
        }
    }
    let length = sizes.first().copied().unwrap_or(0);
    let small = |index: usize| u8::try_from(sizes.get(index).copied().unwrap_or(0));
    let integer = |bytes| ColumnType::Integer { bytes, unsigned: tokens.has_any(&["unsigned"]) };
    let large =
        |bits: u32| ColumnType::string(charset, StringStorage::Large, u32::MAX >> (32 - bits));
    let kind = match name {
        _ if tokens.has_any(&["COMPRESSED"]) => {
            bail!("compressed columns cannot be read; MODIFY it, and leave COMPRESSED out")
        }
        _ if labels.is_empty() && declared.contains("/*") => {
            bail!(
                "that format is from before MySQL 5.6; rebuild the table with ALTER TABLE … FORCE"
            )
        }
        "tinyint" => integer(1),
        "smallint" => integer(2),
        "mediumint" => integer(3),
        "int" => integer(4),
        "bigint" => integer(8),
        "decimal" => ColumnType::Decimal { precision: small(0)?, scale: small(1)? },
        "float" => ColumnType::Float,
        "double" => ColumnType::Double,
        "bit" => ColumnType::Bit { bits: small(0)? },
        "year" if length != 2 => ColumnType::Year,
        "date" => ColumnType::Date,
        "time" => ColumnType::Time { fraction: small(0)? },
        "datetime" => ColumnType::Datetime { fraction: small(0)? },
        "timestamp" => ColumnType::Timestamp { fraction: small(0)? },
        "char" | "binary" => ColumnType::string(charset, StringStorage::Fixed, length),
        "varchar" | "varbinary" => ColumnType::string(charset, StringStorage::Varying, length),
        "tinytext" | "tinyblob" => large(8),
        "text" | "blob" => large(16),
        "mediumtext" | "mediumblob" => large(24),
        "longtext" | "longblob" => large(32),
        "geometry" | "point" | "linestring" | "polygon" | "multipoint" | "multilinestring"
        | "multipolygon" | "geomcollection" | "geometrycollection" | "vector" => {
            ColumnType::Bytes { form: StringStorage::Large, length: u32::MAX }
        }
        "enum" => ColumnType::Enum { charset: charset.into() },
        "set" => ColumnType::Set { charset: charset.into() },
        "json" => ColumnType::Json,
        "uuid" => ColumnType::Uuid,
        "inet4" => ColumnType::Inet4,
        "inet6" => ColumnType::Inet6,
        _ => bail!("that type is not known; give it another, or leave the table out"),
    };
    Ok((kind, labels))
}
