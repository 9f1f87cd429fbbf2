//! Lists column types and sample values, and normalizes values for comparison with a document.

use bigdecimal::BigDecimal;

#[derive(Clone, Copy, PartialEq)]
pub enum TypeFamily {
    Exact,
    Float,
    Double,
    Date,
    Datetime,
    Timestamp,
    Time,
    Text,
    Bytes,
    Json,
}

pub struct ColumnType {
    pub sql: &'static str,
    pub family: TypeFamily,
    pub values: &'static [&'static str],
}

const fn of(sql: &'static str, family: TypeFamily, values: &'static [&'static str]) -> ColumnType {
    ColumnType { sql, family, values }
}

pub static TYPES: [ColumnType; 21] = [
    of("TINYINT", TypeFamily::Exact, &["-128", "9", "100"]),
    of("INT", TypeFamily::Exact, &["-2147483648", "7", "20310405"]),
    of("INT UNSIGNED", TypeFamily::Exact, &["0", "4000000000"]),
    of("BIGINT", TypeFamily::Exact, &["-9223372036854775808", "9", "9007199254740993"]),
    of("BIGINT UNSIGNED", TypeFamily::Exact, &["9", "100", "18446744073709551615"]),
    of("DECIMAL(6,2)", TypeFamily::Exact, &["-0.5", "100.25", "9"]),
    of("DECIMAL(30,4)", TypeFamily::Exact, &["9.5", "12345678901234567890123456.7891"]),
    of("FLOAT", TypeFamily::Float, &["0.1", "-1.5e30", "100"]),
    of("DOUBLE", TypeFamily::Double, &["0.30000000000000004", "1.1e300", "-2"]),
    of("BIT(9)", TypeFamily::Exact, &["0", "300"]),
    of("YEAR", TypeFamily::Exact, &["1901", "2031"]),
    of("DATE", TypeFamily::Date, &["'1999-12-31'", "'2031-04-05'"]),
    of("DATETIME(3)", TypeFamily::Datetime, &["'1000-01-01 00:00:00'", "'2031-04-05 06:07:08.25'"]),
    of("TIMESTAMP", TypeFamily::Timestamp, &["'1970-01-02 00:00:00'", "'2031-04-05 06:07:08'"]),
    of("TIME(2)", TypeFamily::Time, &["'-700:00:00.5'", "'06:07:08'"]),
    of("CHAR(8)", TypeFamily::Text, &["'007'", "'é京'", "''"]),
    of("VARCHAR(40)", TypeFamily::Text, &["'007'", "'1.50'", "'2031-04-05'", "'it''s 😀 '"]),
    of("TEXT", TypeFamily::Text, &["'hello'", "'12'", "'[1, 2]'"]),
    of("BLOB", TypeFamily::Bytes, &["'hello'", "x'00FF80'", "'12'"]),
    of("JSON", TypeFamily::Json, &[r#"'{"a": [1, "b"]}'"#, "'12'", r#"'"text"'"#]),
    of("ENUM('s','007','12')", TypeFamily::Text, &["'s'", "'007'"]),
];

impl TypeFamily {
    /// SQL that gives a column's value as text, alike in the source and in a MySQL target.
    pub fn select(self, column: &str) -> String {
        match self {
            Self::Exact => format!("{column} + 0"),
            Self::Float => format!("CAST({column} AS DOUBLE)"),
            Self::Bytes => format!("REPLACE(TO_BASE64({column}), '\\n', '')"),
            _ => format!("CAST({column} AS CHAR)"),
        }
    }

    /// Gives the same text for a value from `select` and for that value in a document.
    pub fn normalize(self, text: &str) -> String {
        let trimmed = |time: &str| match time.contains('.') {
            true => time.trim_end_matches('0').trim_end_matches('.').to_owned(),
            false => time.to_owned(),
        };
        match self {
            Self::Exact => {
                text.parse::<BigDecimal>().map_or(text.into(), |n| n.normalized().to_plain_string())
            }
            Self::Float => {
                text.parse::<f32>().map_or(text.into(), |number| (number + 0.0).to_string())
            }
            Self::Double => {
                text.parse::<f64>().map_or(text.into(), |number| (number + 0.0).to_string())
            }
            Self::Datetime | Self::Timestamp => {
                trimmed(text.replace('T', " ").trim_end_matches('Z'))
            }
            Self::Time => trimmed(text),
            Self::Json => {
                text.parse::<serde_json::Value>().map_or(text.into(), |json| json.to_string())
            }
            Self::Date | Self::Text | Self::Bytes => text.into(),
        }
    }

    /// A lower bound, for SQL and for a search, that splits the values only if they sort correctly.
    pub fn bound(self) -> Option<&'static str> {
        match self {
            Self::Exact | Self::Float | Self::Double => Some("50"),
            Self::Date | Self::Datetime | Self::Timestamp => Some("2020-01-01"),
            _ => None,
        }
    }
}
