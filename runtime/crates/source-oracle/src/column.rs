//! Maps Oracle's column types to the types that events have.

use plugin_sdk::{Column, Type};
use serde::{Deserialize, Serialize};

/// A row of `ALL_TAB_COLS`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub struct ColumnDefinition {
    pub column_name: String,
    pub data_type: String,
    pub data_length: Option<u32>,
    pub char_length: Option<u32>,
    pub data_precision: Option<u32>,
    pub data_scale: Option<i32>,
    pub nullable: Option<String>,
    pub virtual_column: Option<String>,
    pub hidden_column: Option<String>,
    pub user_generated: Option<String>,
    pub segment_column_id: Option<usize>,
    /// Set once the column has had a default, which can be changed but never removed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub default_length: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OracleType {
    Number,
    BinaryFloat,
    BinaryDouble,
    Text,
    NationalText,
    Raw,
    Clob,
    Blob,
    Xml,
    /// DATE and TIMESTAMP.
    Datetime,
    ZonedTimestamp,
    LocalTimestamp,
    YearToMonth,
    DayToSecond,
    Boolean,
    /// A type that LogMiner gives as plain text, or not at all.
    Other,
}

impl OracleType {
    pub fn is_lob(self) -> bool {
        matches!(self, Self::Clob | Self::Blob | Self::Xml)
    }
}

/// `DATA_LENGTH` beyond which text and raw columns are stored as LOBs are.
const INLINE_TEXT_BYTES: u32 = 4000;
const INLINE_RAW_BYTES: u32 = 2000;
const GUARD_BYTES: u32 = 126;
/// The most digits that always fit in 64 bits.
const INTEGER_DIGITS: u32 = 18;

impl ColumnDefinition {
    pub fn is_virtual(&self) -> bool {
        // XMLTYPE is listed as virtual, over a hidden column that stores it.
        self.virtual_column.as_deref() == Some("YES") && self.kind() != OracleType::Xml
    }

    /// Whether events carry the column: it is stored and made by the user, even if invisible.
    pub fn is_captured(&self) -> bool {
        let system = match self.user_generated.as_deref() {
            Some(generated) => generated == "NO",
            None => self.hidden_column.as_deref() == Some("YES"),
        };
        !self.is_virtual() && !system
    }

    /// Whether LogMiner gives `Unsupported Type` for its values.
    pub fn is_unsupported(&self) -> bool {
        self.kind() == OracleType::Other && self.data_type != "ROWID"
    }

    /// Whether it has an object or collection type.
    pub fn is_object(&self) -> bool {
        self.is_unsupported() && self.data_type != "UROWID"
    }

    pub fn is_long(&self) -> bool {
        self.data_type.starts_with("LONG")
    }

    /// Whether it is the hidden bitmap that comes before a nullable column added with a default.
    pub fn is_default_guard(&self) -> bool {
        !self.is_captured() && self.data_type == "RAW" && self.data_length == Some(GUARD_BYTES)
    }

    pub fn is_extended(&self) -> bool {
        let inline = match self.data_type.as_str() {
            "VARCHAR2" | "NVARCHAR2" => INLINE_TEXT_BYTES,
            "RAW" => INLINE_RAW_BYTES,
            _ => return false,
        };
        self.data_length.is_some_and(|length| length > inline)
    }

    /// Whether the redo leaves it out unless it changes.
    pub fn is_out_of_line(&self) -> bool {
        self.kind().is_lob() || self.is_extended() || self.is_long()
    }

    /// An estimate of the most bytes that the column adds to a change's text and images.
    pub fn width(&self) -> usize {
        100 + 2 * self.data_length.unwrap_or(INLINE_TEXT_BYTES).min(INLINE_TEXT_BYTES) as usize
    }

    pub fn kind(&self) -> OracleType {
        match self.data_type.as_str() {
            "NUMBER" | "FLOAT" | "INTEGER" => OracleType::Number,
            "BINARY_FLOAT" => OracleType::BinaryFloat,
            "BINARY_DOUBLE" => OracleType::BinaryDouble,
            "CHAR" | "VARCHAR" | "VARCHAR2" | "LONG" => OracleType::Text,
            "NCHAR" | "NVARCHAR2" => OracleType::NationalText,
            "RAW" | "LONG RAW" => OracleType::Raw,
            "CLOB" | "NCLOB" => OracleType::Clob,
            "BLOB" => OracleType::Blob,
            "XMLTYPE" | "SYS.XMLTYPE" => OracleType::Xml,
            "BOOLEAN" => OracleType::Boolean,
            name if name.ends_with("WITH LOCAL TIME ZONE") => OracleType::LocalTimestamp,
            name if name.ends_with("WITH TIME ZONE") => OracleType::ZonedTimestamp,
            name if name == "DATE" || name.starts_with("TIMESTAMP") => OracleType::Datetime,
            name if name.starts_with("INTERVAL YEAR") => OracleType::YearToMonth,
            name if name.starts_with("INTERVAL DAY") => OracleType::DayToSecond,
            _ => OracleType::Other,
        }
    }

    pub fn column(&self) -> Column {
        let mut column = Column::new(&self.column_name, Type::Text);
        column.nullable = self.nullable.as_deref() != Some("N");
        column.padded = matches!(self.data_type.as_str(), "CHAR" | "NCHAR");
        let bytes = self.data_length.filter(|length| *length > 0 && !self.is_long());
        match self.kind() {
            OracleType::Number => (column.kind, column.precision, column.scale) = self.number(),
            OracleType::BinaryFloat => column.kind = Type::Float,
            OracleType::BinaryDouble => column.kind = Type::Double,
            OracleType::Text | OracleType::NationalText => {
                column.length = self.char_length.filter(|length| *length > 0).or(bytes);
            }
            OracleType::Raw => (column.kind, column.length) = (Type::Bytes, bytes),
            OracleType::Blob => column.kind = Type::Bytes,
            OracleType::Datetime => {
                (column.kind, column.precision) = (Type::Datetime, self.fraction_digits())
            }
            OracleType::ZonedTimestamp | OracleType::LocalTimestamp => {
                (column.kind, column.precision) = (Type::Timestamp, self.fraction_digits());
            }
            OracleType::YearToMonth | OracleType::DayToSecond => column.kind = Type::Interval,
            OracleType::Boolean => column.kind = Type::Boolean,
            OracleType::Clob | OracleType::Xml | OracleType::Other => {}
        }
        column
    }

    fn number(&self) -> (Type, Option<u32>, Option<u32>) {
        // A FLOAT's precision counts bits, and it has no scale.
        let scale = self
            .data_scale
            .or(self.data_precision.map(|_| 0))
            .filter(|_| self.data_type != "FLOAT");
        let Some(scale) = scale else { return (Type::Decimal, None, None) };
        // NUMBER(5,-2) has seven digits before the point, and NUMBER(2,5) five after it.
        let precision =
            self.data_precision.unwrap_or(38).saturating_add(scale.min(0).unsigned_abs());
        match scale.max(0).unsigned_abs() {
            0 if precision <= INTEGER_DIGITS => (Type::Integer, Some(precision), None),
            scale => (Type::Decimal, Some(precision.max(scale)), Some(scale)),
        }
    }

    fn fraction_digits(&self) -> Option<u32> {
        if self.data_type == "DATE" {
            return Some(0);
        }
        self.data_type.split(['(', ')']).nth(1)?.parse().ok()
    }
}
