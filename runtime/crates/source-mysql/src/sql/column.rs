//! Parses a column's definition. Any word that is not listed here makes it give up.

use plugin_sdk::TableName;

use super::constraint::{self, Constraint};
use super::options::CHARSET_KEYWORDS;
use super::{Token, Tokens};
use crate::schema::{ColumnDefinition, ColumnType, StringStorage};
use crate::server::{Server, charset_of};

const REAL_AS_FLOAT: u64 = 1;
/// These change nothing that is kept of a column.
const PLAIN_ATTRIBUTES: [&str; 10] = [
    "SIGNED",
    "VIRTUAL",
    "STORED",
    "PERSISTENT",
    "VISIBLE",
    "INVISIBLE",
    "NOT SECONDARY",
    "ENFORCED",
    "NOT ENFORCED",
    "GENERATED ALWAYS",
];
/// The same, with one value.
const VALUE_ATTRIBUTES: [&str; 8] = [
    "COMMENT",
    "CHECK",
    "COLUMN_FORMAT",
    "STORAGE",
    "SRID",
    "REF_SYSTEM_ID",
    "ENGINE_ATTRIBUTE",
    "SECONDARY_ENGINE_ATTRIBUTE",
];
/// The other words that end a default value.
const ATTRIBUTE_STARTS: [&str; 16] = [
    "NOT",
    "NULL",
    "DEFAULT",
    "ON",
    "AUTO_INCREMENT",
    "SERIAL",
    "UNIQUE",
    "PRIMARY",
    "KEY",
    "COLLATE",
    "CONSTRAINT",
    "REFERENCES",
    "FIRST",
    "AFTER",
    "WITH",
    "COMPRESSED",
];

/// Where a column is defined.
#[derive(Clone, Copy)]
pub struct ColumnContext<'c> {
    pub table: &'c TableName,
    /// The table's default.
    pub collation: &'c str,
    pub sql_mode: u64,
    pub server: &'c Server,
}

pub struct ParsedColumn {
    pub definition: ColumnDefinition,
    pub constraints: Vec<Constraint>,
    pub is_auto_increment: bool,
    /// For a generated column, the names in its expression.
    pub inputs: Option<Vec<String>>,
    pub place: Option<Place>,
}

pub enum Place {
    First,
    After(String),
}

#[derive(Default)]
struct Attributes<'t> {
    is_unsigned: bool,
    charset: Option<&'t str>,
    collation: Option<&'t str>,
    /// BINARY, which chooses the character set's binary collation.
    is_binary: bool,
    nullable: Option<bool>,
    is_auto_increment: bool,
    constraints: Vec<Constraint>,
    inputs: Option<Vec<String>>,
    place: Option<Place>,
}

/// `tokens` begin with the column's name.
pub fn parse(mut tokens: Tokens, context: ColumnContext) -> Option<ParsedColumn> {
    let (name, server) = (tokens.name()?, context.server);
    let mut attributes = Attributes::default();
    let type_name = read_type_name(&mut tokens, &mut attributes, context)?;
    let arguments = tokens.bracketed().map_or(Some(Vec::new()), |all| {
        all.items().map(|item| <&[Token; 1]>::try_from(item.0).ok().map(|[token]| token)).collect()
    })?;
    if type_name == "serial" {
        attributes.is_unsigned = true;
        attributes.make_serial(name);
    }
    while !tokens.0.is_empty() {
        attributes.read_next(name, &mut tokens, context)?;
    }
    let collation = attributes.resolve_collation(context)?;
    let (kind, labels) = column_type(
        &type_name,
        &arguments,
        (attributes.is_unsigned, charset_of(&collation)),
        server,
    )?;
    let is_implicitly_required = matches!(kind, ColumnType::Timestamp { .. })
        && attributes.inputs.is_none()
        && server.variable("explicit_defaults_for_timestamp") == "OFF";
    let Attributes { nullable, constraints, is_auto_increment, inputs, place, .. } = attributes;
    let definition = ColumnDefinition {
        name: name.into(),
        collation: matches!(kind, ColumnType::Text { .. }).then_some(collation),
        kind,
        nullable: nullable.unwrap_or(!is_implicitly_required),
        labels,
        doubtful_labels: Vec::new(),
    };
    Some(ParsedColumn { definition, constraints, is_auto_increment, inputs, place })
}

/// The names in a generated column's expression, some of which are its functions'.
pub fn names_in(expression: Tokens) -> Vec<String> {
    let name = |token| Tokens(std::slice::from_ref(token)).name().map(Into::into);
    expression.0.iter().filter_map(name).collect()
}

/// Gives a type that has several words, or that implies a character set, its one plain name.
fn read_type_name(
    tokens: &mut Tokens,
    attributes: &mut Attributes,
    context: ColumnContext,
) -> Option<String> {
    let is_national = tokens.consume("NATIONAL") || tokens.starts_with_any(&["NCHAR", "NVARCHAR"]);
    attributes.charset = is_national.then_some("utf8mb3");
    let varying = [
        "CHAR VARYING",
        "CHARACTER VARYING",
        "NCHAR VARYING",
        "NCHAR VARCHAR",
        "NVARCHAR",
        "VARCHARACTER",
    ];
    let name = match () {
        () if tokens.consume_any(&varying) => "varchar",
        () if tokens.consume_any(&["NCHAR", "CHARACTER"]) => "char",
        () if tokens.consume("DOUBLE PRECISION") => "double",
        () if tokens.consume("LONG VARBINARY") => "mediumblob",
        () if tokens.consume_any(&["LONG VARCHAR", "LONG CHAR VARYING", "LONG"]) => "mediumtext",
        () if context.sql_mode & REAL_AS_FLOAT != 0 && tokens.consume("REAL") => "float",
        () if context.server.is_mariadb && tokens.consume("JSON") => {
            attributes.collation = Some("utf8mb4_bin");
            "longtext"
        }
        () => tokens.name()?,
    };
    Some(name.to_lowercase())
}

impl<'t> Attributes<'t> {
    fn read_next(
        &mut self,
        column: &str,
        tokens: &mut Tokens<'t>,
        context: ColumnContext,
    ) -> Option<()> {
        let (columns, server) = (|| vec![column.to_owned()], context.server);
        match () {
            () if tokens.consume_any(&PLAIN_ATTRIBUTES) => {}
            () if tokens.consume_any(&VALUE_ATTRIBUTES) => {
                tokens.consume("=");
                tokens.skip()?;
            }
            () if tokens.consume_any(&["UNSIGNED", "ZEROFILL"]) => self.is_unsigned = true,
            () if tokens.consume_any(&CHARSET_KEYWORDS) => {
                self.charset = Some(tokens.name_or_text()?)
            }
            () if tokens.consume("ASCII") => self.charset = Some("latin1"),
            () if tokens.consume("UNICODE") => self.charset = Some("ucs2"),
            () if tokens.consume("BYTE") => self.charset = Some("binary"),
            () if tokens.consume("BINARY") => self.is_binary = true,
            () if tokens.consume("COLLATE") => self.collation = Some(tokens.name_or_text()?),
            () if tokens.consume("NOT NULL") => self.nullable = Some(false),
            () if tokens.consume("NULL") => self.nullable = Some(true),
            () if tokens.consume("AUTO_INCREMENT") => {
                (self.is_auto_increment, self.nullable) = (true, Some(false))
            }
            () if tokens.consume("SERIAL DEFAULT VALUE") => self.make_serial(column),
            () if tokens.consume_any(&["DEFAULT", "ON UPDATE"]) => skip_value(tokens)?,
            () if tokens.consume_any(&["UNIQUE KEY", "UNIQUE"]) => {
                self.constraints.push(Constraint::Unique(Some(columns())))
            }
            () if tokens.consume_any(&["PRIMARY KEY", "KEY"]) => {
                self.constraints.push(Constraint::PrimaryKey(columns()))
            }
            () if tokens.consume("AS") => self.inputs = Some(names_in(tokens.bracketed()?)),
            () if tokens.consume("CONSTRAINT") => {
                if !tokens.starts_with_any(&["CHECK", "REFERENCES"]) {
                    tokens.name()?;
                }
            }
            () if tokens.consume("REFERENCES") => {
                let key = constraint::references(
                    columns(),
                    tokens,
                    context.table,
                    server.ignores_name_case(),
                )?;
                // MySQL before 9 ignores it.
                let is_made = server.is_mariadb || server.release >= (9, 0);
                self.constraints.extend(is_made.then_some(Constraint::ForeignKey(key)));
            }
            () if tokens.consume("FIRST") => self.place = Some(Place::First),
            () if tokens.consume("AFTER") => self.place = Some(Place::After(tokens.name()?.into())),
            () => return None,
        }
        Some(())
    }

    fn make_serial(&mut self, column: &str) {
        (self.is_auto_increment, self.nullable) = (true, Some(false));
        self.constraints.push(Constraint::Unique(Some(vec![column.into()])));
    }

    fn resolve_collation(
        &self,
        ColumnContext { collation: inherited, server, .. }: ColumnContext,
    ) -> Option<String> {
        let charset = self.charset.unwrap_or(charset_of(inherited));
        match (self.charset, self.collation) {
            (_, Some(collation)) => server.resolve_collation(Some(charset), Some(collation)),
            _ if self.is_binary && !charset.eq_ignore_ascii_case("binary") => {
                server.resolve_collation(None, Some(&format!("{charset}_bin")))
            }
            (Some(_), None) => server.resolve_collation(self.charset, None),
            (None, None) => Some(inherited.into()),
        }
    }
}

fn skip_value(tokens: &mut Tokens) -> Option<()> {
    let ends = [&PLAIN_ATTRIBUTES[..], &VALUE_ATTRIBUTES, &ATTRIBUTE_STARTS];
    tokens.skip()?;
    while !tokens.0.is_empty() && !ends.iter().any(|keywords| tokens.starts_with_any(keywords)) {
        tokens.skip()?;
    }
    Some(())
}

/// Takes a type's name in lower case, and the tokens between its brackets. Also gives the labels of
/// an ENUM or a SET.
pub fn column_type(
    name: &str,
    arguments: &[&Token],
    (unsigned, charset): (bool, &str),
    server: &Server,
) -> Option<(ColumnType, Vec<String>)> {
    let (mut sizes, mut labels) = (Vec::<u32>::new(), Vec::new());
    for token in arguments {
        match token {
            Token::Word(size) => sizes.push(size.parse().ok()?),
            Token::Text(label) if charset == "binary" => labels.push(label.clone()),
            Token::Text(label) => labels.push(label.trim_end_matches(' ').into()),
            Token::Name(_) | Token::Symbol(_) => return None,
        }
    }
    let (length, fixed) = (sizes.first().copied(), StringStorage::Fixed);
    let small = |index: usize| u8::try_from(sizes.get(index).copied().unwrap_or(0)).ok();
    let integer = |bytes| ColumnType::Integer { bytes, unsigned };
    let charset =
        if name.ends_with("blob") || name.ends_with("binary") { "binary" } else { charset };
    let kind = match name {
        "tinyint" | "int1" | "bool" | "boolean" => integer(1),
        "smallint" | "int2" => integer(2),
        "mediumint" | "int3" | "middleint" => integer(3),
        "int" | "integer" | "int4" => integer(4),
        "bigint" | "int8" | "serial" => integer(8),
        "decimal" | "dec" | "numeric" | "fixed" => {
            let precision = small(0).map(|digits| if digits == 0 { 10 } else { digits })?;
            ColumnType::Decimal { precision, scale: small(1)? }
        }
        // One number is the bits of precision.
        "float" | "float4" if matches!(sizes[..], [25..=53]) => ColumnType::Double,
        "float" | "float4" => ColumnType::Float,
        "double" | "float8" | "real" => ColumnType::Double,
        "bit" => ColumnType::Bit { bits: small(0)?.max(1) },
        "year" if length != Some(2) => ColumnType::Year,
        "date" => ColumnType::Date,
        "time" => ColumnType::Time { fraction: small(0)? },
        "datetime" => ColumnType::Datetime { fraction: small(0)? },
        "timestamp" => ColumnType::Timestamp { fraction: small(0)? },
        "char" | "binary" => ColumnType::string(charset, fixed, length.unwrap_or(1)),
        "varchar" | "varbinary" => ColumnType::string(charset, StringStorage::Varying, length?),
        "tinytext" | "tinyblob" => ColumnType::large_string(charset, 0xff),
        "text" | "blob" => {
            let width = u64::from(server.char_bytes(charset).ok()?);
            let bytes = length.filter(|length| *length > 0).map(|length| u64::from(length) * width);
            ColumnType::large_string(charset, bytes.unwrap_or(0xffff))
        }
        "mediumtext" | "mediumblob" => ColumnType::large_string(charset, 0xff_ffff),
        "longtext" | "longblob" => ColumnType::large_string(charset, u64::MAX),
        "geometry" | "point" | "linestring" | "polygon" | "multipoint" | "multilinestring"
        | "multipolygon" | "geomcollection" | "geometrycollection" | "vector" => {
            ColumnType::large_string("binary", u64::MAX)
        }
        "enum" => ColumnType::Enum { charset: charset.into() },
        "set" => ColumnType::Set { charset: charset.into() },
        "json" => ColumnType::Json,
        "uuid" => ColumnType::Uuid,
        "inet4" => ColumnType::Inet4,
        "inet6" => ColumnType::Inet6,
        _ => return None,
    };
    Some((kind, labels))
}
