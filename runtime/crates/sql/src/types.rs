//! Flink's types.

use std::fmt;

use sqlparser::tokenizer::Token;

use crate::words::Words;
use crate::{Outcome, refuse};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Type {
    /// Of the literal NULL.
    Null,
    Boolean,
    Integer,
    /// With its precision and its scale, where it is declared.
    Decimal(Option<(u32, u32)>),
    Float,
    Double,
    Text,
    Bytes,
    Date,
    Time,
    Datetime(u32),
    Instant(u32),
}

impl Type {
    /// Gives the name of a type that has no equal here.
    pub fn parse(words: &mut Words) -> Outcome<Result<Self, String>> {
        let name = words.name()?.to_uppercase();
        if words.peek(0) == Token::Lt || ["ROW", "RAW", "INTERVAL"].contains(&&*name) {
            skip_members(words);
            return Ok(Err(name));
        }
        let sizes = if words.peek(0) == Token::LParen { words.list(size)? } else { Vec::new() };
        let has_zone = words.take("WITH LOCAL TIME ZONE");
        _ = words.take("WITHOUT TIME ZONE") || words.take("PRECISION");
        let own = Self::of(&name, &sizes, has_zone).ok_or(name);
        Ok(if words.take("ARRAY") || words.take("MULTISET") { Err("ARRAY".into()) } else { own })
    }

    pub fn of(name: &str, sizes: &[u32], has_zone: bool) -> Option<Self> {
        let size = |index: usize, default| sizes.get(index).copied().unwrap_or(default);
        Some(match name {
            "BOOLEAN" => Self::Boolean,
            "TINYINT" | "SMALLINT" | "INT" | "INTEGER" | "BIGINT" => Self::Integer,
            "DECIMAL" | "DEC" | "NUMERIC" => Self::Decimal(Some((size(0, 10), size(1, 0)))),
            "FLOAT" => Self::Float,
            "DOUBLE" => Self::Double,
            "STRING" | "VARCHAR" | "CHAR" => Self::Text,
            "BYTES" | "BINARY" | "VARBINARY" => Self::Bytes,
            "DATE" => Self::Date,
            "TIME" => Self::Time,
            "TIMESTAMP" if !has_zone => Self::Datetime(size(0, 6)),
            "TIMESTAMP" | "TIMESTAMP_LTZ" => Self::Instant(size(0, 6)),
            _ => return None,
        })
    }

    pub fn is_numeric(self) -> bool {
        matches!(self, Self::Integer | Self::Decimal(_) | Self::Float | Self::Double)
    }

    pub fn has_day(self) -> bool {
        matches!(self, Self::Date | Self::Datetime(_) | Self::Instant(_))
    }

    /// Whether an INSERT may put such a value into a column of that type.
    pub fn goes_into(self, column: Self) -> bool {
        [Self::Null, column].contains(&self)
            || (self.is_numeric() && column.is_numeric())
            || (self.has_day() && column.has_day())
    }

    /// One that can hold a value of either.
    pub fn or(self, other: Self) -> Self {
        match (self, other) {
            (Self::Null, own) | (own, Self::Null) => own,
            _ if self == other => self,
            (Self::Float | Self::Double, _) | (_, Self::Float | Self::Double) => Self::Double,
            _ if self.is_numeric() => Self::Decimal(None),
            (Self::Datetime(one), Self::Datetime(other)) => Self::Datetime(one.max(other)),
            (Self::Text | Self::Date, own) if own != Self::Text => own,
            _ => self,
        }
    }
}

/// As plugins spell it.
impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match *self {
            Self::Decimal(Some((digits, scale))) => return write!(f, "DECIMAL({digits}, {scale})"),
            Self::Datetime(digits) => return write!(f, "TIMESTAMP({digits})"),
            Self::Instant(digits) => return write!(f, "TIMESTAMP({digits}) WITH TIME ZONE"),
            Self::Null => "NULL",
            Self::Boolean => "BOOLEAN",
            Self::Integer => "BIGINT",
            Self::Decimal(None) => "DECIMAL",
            Self::Float => "REAL",
            Self::Double => "DOUBLE",
            Self::Text => "TEXT",
            Self::Bytes => "BYTES",
            Self::Date => "DATE",
            Self::Time => "TIME",
        })
    }
}

fn size(words: &mut Words) -> Outcome<u32> {
    let line = words.line();
    words
        .next()
        .to_string()
        .parse()
        .or_else(|_| refuse(line, "a type's size must be a whole number"))
}

fn skip_members(words: &mut Words) {
    let mut depth = 0;
    while depth > 0 || words.peek(0) == Token::Lt {
        depth += match words.next() {
            Token::Lt => 1,
            Token::Gt => -1,
            Token::ShiftRight => -2,
            Token::EOF => return,
            _ => 0,
        };
    }
    words.skip_item();
}
