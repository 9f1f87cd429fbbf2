//! A table's definition, as far as both the catalog and the binlog's table maps can tell it.

use plugin_sdk::{Shape, TableName, Type};
use serde::{Deserialize, Serialize};

/// The most characters in a label.
const LABEL_LENGTH: u32 = 255;

/// Part of a table's stored note.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Definition {
    pub columns: Vec<Column>,
    pub key: Vec<String>,
    /// The AUTO_INCREMENT column, which only the catalog knows.
    pub counter: Option<String>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Column {
    pub name: String,
    pub kind: Kind,
    pub nullable: bool,
    /// Of an ENUM or a SET. The catalog has `?` for some characters, so only a table map's decode.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub labels: Vec<String>,
    /// Of text.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub collation: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Integer {
        bytes: u8,
        unsigned: bool,
    },
    Decimal {
        precision: u8,
        scale: u8,
    },
    Float,
    Double,
    Bit {
        bits: u8,
    },
    Year,
    Date,
    Time {
        fraction: u8,
    },
    Datetime {
        fraction: u8,
    },
    Timestamp {
        fraction: u8,
    },
    /// The length is in characters, and for a large one in bytes.
    Text {
        charset: String,
        form: Form,
        length: u32,
    },
    /// Geometry and vectors too, in the server's own form.
    Bytes {
        form: Form,
        length: u32,
    },
    Enum {
        charset: String,
    },
    Set {
        charset: String,
    },
    Json,
    /// MariaDB's, as the next two are. A table map has them as BINARY.
    Uuid,
    Inet4,
    Inet6,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Form {
    /// CHAR and BINARY.
    Fixed,
    Varying,
    /// TEXT and BLOB.
    Large,
}

impl Kind {
    pub fn string(charset: &str, form: Form, length: u32) -> Self {
        match charset {
            "binary" => Self::Bytes { form, length },
            _ => Self::Text { charset: charset.into(), form, length },
        }
    }

    pub fn charset(&self) -> Option<&str> {
        match self {
            Self::Text { charset, .. } | Self::Enum { charset } | Self::Set { charset } => {
                Some(charset)
            }
            _ => None,
        }
    }

    /// What a table map calls it.
    pub fn as_logged(&self) -> Self {
        match self {
            Self::Uuid | Self::Inet6 => Self::Bytes { form: Form::Fixed, length: 16 },
            Self::Inet4 => Self::Bytes { form: Form::Fixed, length: 4 },
            other => other.clone(),
        }
    }
}

impl Definition {
    pub fn shape(&self, name: &TableName) -> Shape {
        let columns = self.columns.iter().map(|own| own.described(&self.key)).collect();
        Shape::new(name.clone(), self.key.clone(), columns)
    }

    pub fn column(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.name == name)
    }

    /// Leaves aside what the catalog and a table map need not agree on.
    pub fn is_like(&self, other: &Self) -> bool {
        let alike = |(a, b): (&Column, &Column)| {
            (&a.name, &a.kind, a.nullable) == (&b.name, &b.kind, b.nullable)
        };
        self.key == other.key
            && self.columns.len() == other.columns.len()
            && self.columns.iter().zip(&other.columns).all(alike)
    }
}

impl Column {
    fn described(&self, key: &[String]) -> plugin_sdk::Column {
        let digits = |most: u64| Some(most.checked_ilog10().unwrap_or(0) + 1);
        let most = |bits: u8| u64::MAX.unbounded_shr(64_u32.saturating_sub(bits.into()));
        let (kind, precision, length) = match self.kind {
            Kind::Integer { bytes: 8, unsigned: false } => (Type::Integer, None, None),
            Kind::Integer { bytes, unsigned } => {
                (Type::Integer, digits(most(bytes.saturating_mul(8)) >> u8::from(!unsigned)), None)
            }
            Kind::Bit { bits } => (Type::Integer, digits(most(bits)), None),
            Kind::Year => (Type::Integer, Some(4), None),
            Kind::Decimal { precision, .. } => (Type::Decimal, Some(precision.into()), None),
            Kind::Float => (Type::Float, None, None),
            Kind::Double => (Type::Double, None, None),
            Kind::Date => (Type::Date, None, None),
            Kind::Time { fraction } => (Type::Time, Some(fraction.into()), None),
            Kind::Datetime { fraction } => (Type::Datetime, Some(fraction.into()), None),
            Kind::Timestamp { fraction } => (Type::Timestamp, Some(fraction.into()), None),
            Kind::Text { length, .. } => (Type::Text, None, Some(length)),
            Kind::Bytes { length, .. } => (Type::Bytes, None, Some(length)),
            Kind::Enum { .. } => (Type::Text, None, Some(LABEL_LENGTH)),
            Kind::Set { .. } => (Type::Text, None, None),
            Kind::Json => (Type::Json, None, None),
            Kind::Uuid => (Type::Text, None, Some(36)),
            Kind::Inet4 => (Type::Text, None, Some(15)),
            Kind::Inet6 => (Type::Text, None, Some(39)),
        };
        let mut column = plugin_sdk::Column::new(&self.name, kind);
        (column.precision, column.nullable) = (precision, self.nullable);
        column.length = length.filter(|length| *length < u32::MAX);
        column.collation = self.collation.clone().filter(|_| key.contains(&self.name));
        if let Kind::Decimal { scale, .. } = self.kind {
            column.scale = Some(scale.into());
        }
        column
    }
}
