//! Tables as they are now.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail};
use cdc_mysql_client as mysql_client;
use cdc_mysql_client::{quote, text_literal};
use mysql_async::Row;
use plugin_sdk::TableName;
use plugin_sdk::names::same_but_for_case;

use super::{Server, Session, charset_of, field};
use crate::schema::{Column, Definition, Form, Kind};
use crate::settings::can_be_captured;
use crate::sql::{Token, Tokens, tokenize};

const NO_SUCH_SCHEMA: u16 = 1049;
const NO_SUCH_TABLE: u16 = 1146;

pub struct Description {
    pub definition: Definition,
    /// Changes whenever the order of the keys may.
    pub key_order: String,
    pub engine: String,
    pub is_versioned: bool,
    pub has_generated: bool,
    /// The virtual columns whose values depend on the session's time zone.
    pub zoned: Vec<String>,
    /// The columns in unique indexes, unless one is on an expression.
    pub unique: Option<Vec<String>>,
    /// Each foreign key that changes this table's rows: its name, and its clause less the actions.
    pub cascades: Vec<(String, String)>,
}

pub fn quote_table(name: &TableName) -> String {
    format!("{}.{}", quote(&name.schema), quote(&name.table))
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
    let [schema, table] = [schema, table].map(|own| text_literal(own));
    session.row(&format!(
        "SELECT TABLE_ROWS FROM information_schema.TABLES WHERE TABLE_SCHEMA = {schema} AND TABLE_NAME = {table}"
    ))
}

/// None if there is no such table. Within a transaction, no DDL can change it until that ends.
pub fn describe(session: &mut Session, name: &TableName) -> Result<Option<Description>> {
    let table = quote_table(name);
    // The first waits for DDL under way, and fails unless every column can be read.
    let results = match session.results(&format!(
        "SELECT * FROM {table} LIMIT 0; SHOW CREATE TABLE {table}; \
         SHOW FULL COLUMNS FROM {table}; SHOW INDEX FROM {table}"
    )) {
        Err(error)
            if matches!(mysql_client::code(&error), Some(NO_SUCH_SCHEMA | NO_SUCH_TABLE)) =>
        {
            return Ok(None);
        }
        results => results?,
    };
    let [_, creation, columns, indexes] = &results[..] else { bail!("a result is missing") };
    // A view's has another name. A default may be any bytes.
    let Some(creation) =
        creation.first().and_then(|row| field::<Vec<u8>>(row, "Create Table").ok())
    else {
        return Ok(None);
    };
    let tokens = tokenize(&String::from_utf8_lossy(&creation), 0);
    let mut options = Tokens(&tokens[tokens.iter().position(|own| own.is("(")).unwrap_or(0)..]);
    let clauses = options.bracketed().context("its CREATE TABLE has no columns")?;
    if options.has_any(&["SEQUENCE = 1"]) {
        return Ok(None);
    }
    let (definition, key_order) = define(columns, indexes)?;
    let unique =
        indexes.iter().filter(|part| field::<u8>(part, "Non_unique").is_ok_and(|own| own == 0));
    Ok(Some(Description {
        unique: unique.map(|part| field(part, "Column_name").ok()).collect(),
        has_generated: clauses.has_any(&["GENERATED ALWAYS"]),
        zoned: clauses.items().filter_map(|clause| zoned_column(clause, &definition)).collect(),
        definition,
        key_order,
        engine: options.after("ENGINE =").and_then(|mut own| own.name()).unwrap_or("").into(),
        is_versioned: options.has_any(&["WITH SYSTEM VERSIONING"]),
        cascades: clauses.items().filter(|own| own.cascades()).filter_map(foreign_key).collect(),
    }))
}

/// As [`describe`], in a transaction of its own.
pub fn look_up(session: &mut Session, name: &TableName) -> Result<Option<Description>> {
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

/// Its name, if the clause is of a virtual column that turns an instant into a clock time or back.
fn zoned_column(mut clause: Tokens, definition: &Definition) -> Option<String> {
    let is_instant = |name: &str| {
        let column = definition.columns.iter().find(|column| same_but_for_case(&column.name, name));
        column.is_some_and(|column| matches!(column.kind, Kind::Timestamp { .. }))
    };
    let name = clause.name()?;
    let mut rest = clause.after("GENERATED ALWAYS AS")?;
    let expression = rest.bracketed().filter(|_| rest.take("VIRTUAL"))?.0;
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
    clause.take("CONSTRAINT");
    Some((clause.name()?.into(), text))
}

/// Also gives the key's order. With no primary key, the server takes the first unique one that
/// has no NULL for it.
fn define(rows: &[Row], indexes: &[Row]) -> Result<(Definition, String)> {
    let (mut columns, mut primary, mut counter) = (Vec::new(), Vec::new(), None);
    for row in rows {
        let (name, declared): (String, String) = (field(row, "Field")?, field(row, "Type")?);
        let collation = field::<Option<String>>(row, "Collation")?.unwrap_or("binary".into());
        let (kind, labels) = kind_of(&declared, charset_of(&collation))
            .with_context(|| format!("its column {name} is {declared}"))?;
        if field::<String>(row, "Key")? == "PRI" {
            primary.push((name.clone(), format!("{declared} {collation}")));
        }
        if field::<String>(row, "Extra")?.contains("auto_increment") {
            counter = Some(name.clone());
        }
        columns.push(Column {
            name,
            collation: matches!(kind, Kind::Text { .. }).then_some(collation),
            kind,
            nullable: field::<String>(row, "Null")? == "YES",
            labels,
        });
    }
    let (mut key, mut order) = (Vec::new(), Vec::new());
    for part in indexes.iter().take(primary.len()) {
        let name: String = field(part, "Column_name")?;
        let column = primary.iter().find(|(own, _)| *own == name);
        order.push(column.context("its first index is not its key")?);
        key.push(name);
    }
    Ok((Definition { columns, key, counter }, serde_json::to_string(&order)?))
}

/// With its labels.
fn kind_of(declared: &str, charset: &str) -> Result<(Kind, Vec<String>)> {
    let tokens = tokenize(declared, 0);
    let mut tokens = Tokens(&tokens);
    let name = tokens.name().unwrap_or_default();
    let (mut sizes, mut labels) = (Vec::<u32>::new(), Vec::new());
    for token in tokens.bracketed().map_or(&[][..], |inside| inside.0) {
        match token {
            Token::Word(size) => sizes.extend(size.parse::<u32>()),
            Token::Text(label) => labels.push(label.clone()),
            Token::Name(_) | Token::Sign(_) => {}
        }
    }
    let length = sizes.first().copied().unwrap_or(0);
    let small = |index: usize| u8::try_from(sizes.get(index).copied().unwrap_or(0));
    let integer = |bytes| Kind::Integer { bytes, unsigned: tokens.has_any(&["unsigned"]) };
    let large = |bits: u32| Kind::string(charset, Form::Large, u32::MAX >> (32 - bits));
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
        "decimal" => Kind::Decimal { precision: small(0)?, scale: small(1)? },
        "float" => Kind::Float,
        "double" => Kind::Double,
        "bit" => Kind::Bit { bits: small(0)? },
        "year" if length != 2 => Kind::Year,
        "date" => Kind::Date,
        "time" => Kind::Time { fraction: small(0)? },
        "datetime" => Kind::Datetime { fraction: small(0)? },
        "timestamp" => Kind::Timestamp { fraction: small(0)? },
        "char" | "binary" => Kind::string(charset, Form::Fixed, length),
        "varchar" | "varbinary" => Kind::string(charset, Form::Varying, length),
        "tinytext" | "tinyblob" => large(8),
        "text" | "blob" => large(16),
        "mediumtext" | "mediumblob" => large(24),
        "longtext" | "longblob" => large(32),
        "geometry" | "point" | "linestring" | "polygon" | "multipoint" | "multilinestring"
        | "multipolygon" | "geomcollection" | "geometrycollection" | "vector" => {
            Kind::Bytes { form: Form::Large, length: u32::MAX }
        }
        "enum" => Kind::Enum { charset: charset.into() },
        "set" => Kind::Set { charset: charset.into() },
        "json" => Kind::Json,
        "uuid" => Kind::Uuid,
        "inet4" => Kind::Inet4,
        "inet6" => Kind::Inet6,
        _ => bail!("that type is not known; give it another, or leave the table out"),
    };
    Ok((kind, labels))
}
