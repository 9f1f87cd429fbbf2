//! Defines a row of `V$LOGMNR_CONTENTS`, with its operation codes, ROWIDs and transaction ids.

use std::borrow::Cow;

use anyhow::{Context, Result};
use serde::{Deserialize, Deserializer, Serialize, de};

#[derive(Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub struct MinedRow<'a> {
    pub scn: u64,
    #[serde(borrow)]
    pub timestamp: Option<BorrowedText<'a>>,
    #[serde(borrow)]
    pub xid: Option<BorrowedText<'a>>,
    #[serde(rename = "OPERATION_CODE")]
    pub operation: Operation,
    #[serde(borrow)]
    pub seg_owner: Option<BorrowedText<'a>>,
    #[serde(borrow)]
    pub table_name: Option<BorrowedText<'a>>,
    #[serde(rename = "DATA_OBJ#")]
    pub object_id: Option<u64>,
    #[serde(borrow)]
    pub row_id: Option<BorrowedText<'a>>,
    #[serde(borrow)]
    pub rs_id: Option<BorrowedText<'a>>,
    /// The row undoes an earlier one.
    #[serde(default, deserialize_with = "flag")]
    pub rollback: bool,
    /// The text continues in the next row.
    #[serde(default, deserialize_with = "flag", rename = "CSF")]
    pub continues: bool,
    pub status: Option<u32>,
    #[serde(borrow)]
    pub info: Option<BorrowedText<'a>>,
    #[serde(borrow)]
    pub src_con_name: Option<BorrowedText<'a>>,
    /// Bytes, since a cut between rows may fall inside a character.
    #[serde(default, deserialize_with = "bytes")]
    pub sql_redo: Vec<u8>,
}

/// Lets serde borrow from within an `Option`.
#[derive(Deserialize)]
pub struct BorrowedText<'a>(#[serde(borrow)] pub Cow<'a, str>);

/// NULL reads as empty, as it does in Oracle.
pub fn text<'r>(field: &'r Option<BorrowedText>) -> &'r str {
    field.as_ref().map_or("", |text| &text.0)
}

fn flag<'de, D: Deserializer<'de>>(deserializer: D) -> Result<bool, D::Error> {
    match Option::<u8>::deserialize(deserializer)? {
        None | Some(0) => Ok(false),
        Some(1) => Ok(true),
        Some(other) => Err(de::Error::custom(format!("a flag must be 0 or 1, not {other}"))),
    }
}

fn bytes<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u8>, D::Error> {
    Ok(Option::<String>::deserialize(deserializer)?.unwrap_or_default().into_bytes())
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(from = "u16")]
pub enum Operation {
    Internal,
    Insert,
    Delete,
    Update,
    Ddl,
    Start,
    Commit,
    Rollback,
    LobLocator,
    /// A write, a trim or an erase.
    LobCall,
    SelectForUpdate,
    ReplicationMarker,
    MissingScn,
    XmlBegin,
    XmlWrite,
    LongStringBegin,
    LongStringWrite,
    /// The end of an XML document or of a long string.
    DocumentEnd,
    Other(u16),
}

impl From<u16> for Operation {
    fn from(code: u16) -> Self {
        match code {
            0 => Self::Internal,
            1 => Self::Insert,
            2 => Self::Delete,
            3 => Self::Update,
            5 => Self::Ddl,
            6 => Self::Start,
            7 => Self::Commit,
            9 => Self::LobLocator,
            10 | 11 | 28 | 29 => Self::LobCall,
            25 => Self::SelectForUpdate,
            27 => Self::ReplicationMarker,
            34 => Self::MissingScn,
            36 => Self::Rollback,
            68 => Self::XmlBegin,
            70 => Self::XmlWrite,
            91 => Self::LongStringBegin,
            92 => Self::LongStringWrite,
            71 | 93 => Self::DocumentEnd,
            other => Self::Other(other),
        }
    }
}

impl Operation {
    /// One of the codes that map to this operation.
    pub fn code(self) -> u16 {
        match self {
            Self::Other(code) => code,
            _ => (0..u16::MAX).find(|code| Self::from(*code) == self).unwrap_or_default(),
        }
    }

    /// Whether it names the column that the rows after it fill.
    pub fn begins_lob(self) -> bool {
        matches!(self, Self::LobLocator | Self::XmlBegin | Self::LongStringBegin)
    }

    pub fn is_lob(self) -> bool {
        self.begins_lob()
            || matches!(
                self,
                Self::LobCall | Self::XmlWrite | Self::LongStringWrite | Self::DocumentEnd
            )
    }
}

/// A real ROWID, and never one of the placeholders that LogMiner gives rows with LOBs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RowId([u8; 18]);

impl RowId {
    pub fn as_str(&self) -> &str {
        str::from_utf8(&self.0).unwrap_or_default()
    }

    /// Whether both are in one table or partition.
    pub fn same_segment(self, other: Self) -> bool {
        self.0[..6] == other.0[..6]
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Xid([u8; 8]);

/// The `RS_ID` of a row that stands for no redo record.
pub const NO_ADDRESS: &str = "0x000000.00000000.0000";

impl Xid {
    pub fn parse(digits: &str) -> Result<Self> {
        // Every row has one, and `from_str_radix` branches on each digit.
        let are_hex = |digits: &&[u8; 16]| {
            digits.iter().fold(true, |all, digit| all & digit.is_ascii_hexdigit())
        };
        let digits = digits.as_bytes().try_into().ok().filter(are_hex);
        let values =
            digits.context("XID must be 16 hex digits")?.map(|digit| digit % 16 + digit / 64 * 9);
        Ok(Self(std::array::from_fn(|index| values[2 * index] << 4 | values[2 * index + 1])))
    }

    /// The undo segment and slot, which hold one live transaction at a time.
    pub fn slot(self) -> [u8; 4] {
        [self.0[0], self.0[1], self.0[2], self.0[3]]
    }

    /// Whether LogMiner could not work out the part after the slot.
    pub fn is_partial(self) -> bool {
        self.0[4..] == [0xff; 4]
    }

    pub fn to_hex(self) -> String {
        hex::encode(self.0)
    }
}

impl MinedRow<'_> {
    pub fn real_row_id(&self) -> Option<RowId> {
        let id = text(&self.row_id);
        id.as_bytes().try_into().ok().filter(|_| !id.ends_with("AAAAAAAAAAAA")).map(RowId)
    }

    pub fn xid(&self) -> Result<Xid> {
        Xid::parse(text(&self.xid))
    }

    pub fn has_address(&self) -> bool {
        text(&self.rs_id).trim() != NO_ADDRESS
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_xid_is_sixteen_hex_digits_in_either_case() {
        for digits in ["0123456789abcdef", "FEDCBA9876543210"] {
            assert_eq!(Xid::parse(digits).unwrap().to_hex(), digits.to_lowercase());
        }
        for digits in ["0123456789abcde", "+123456789abcdef", "0123456789abcdeg", "é23456789abcdef"]
        {
            assert!(Xid::parse(digits).is_err(), "{digits}");
        }
    }
}
