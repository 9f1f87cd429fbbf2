//! Defines the stored binlog position. A later release may add fields that have a default.

use std::fmt;
use std::time::Duration;

use anyhow::Result;
use cdc_core::event::Position;
use cdc_source_kit::snapshot::LogPosition;
use plugin_sdk::TableName;
use serde::{Deserialize, Serialize};

use crate::gtid::GtidSet;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct BinlogPosition {
    /// The server whose binlog files `location` refers to.
    pub server: String,
    /// Always between transactions. None until the server has said where `gtids` lead.
    pub location: Option<FileOffset>,
    /// Every transaction that has been read. None if one of them had no GTID.
    pub gtids: Option<GtidSet>,
    #[serde(rename = "within")]
    pub partial: Option<PartialTransaction>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FileOffset {
    pub file: String,
    pub offset: u64,
    /// When the file was begun, which tells it from a later one of its name; 0 if not known.
    pub created: u32,
}

/// A transaction of which a part has been sent.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct PartialTransaction {
    pub transaction: String,
    /// The rows sent, by table, so that the counts hold if `tables` changes.
    pub rows: Vec<(TableName, u64)>,
}

impl LogPosition for BinlogPosition {
    type Milestone = Self;

    /// How often a position is stored that has only passed other tables' changes.
    const FLUSH_INTERVAL: Duration = Duration::from_secs(1);

    fn milestone(&self) -> Self {
        self.clone()
    }

    fn is_mid_transaction(&self) -> bool {
        self.partial.is_some()
    }

    fn to_json(&self) -> Result<Position> {
        Ok(serde_json::to_value(self)?)
    }
}

impl PartialTransaction {
    pub fn count(&mut self, table: &TableName) -> &mut u64 {
        let index = self.rows.iter().position(|(name, _)| name == table).unwrap_or(self.rows.len());
        self.rows.extend((index == self.rows.len()).then(|| (table.clone(), 0)));
        &mut self.rows[index].1
    }
}

impl FileOffset {
    /// The offset of a file's first event.
    pub const START: u64 = 4;

    pub fn new(file: &str, offset: u64) -> Self {
        Self { file: file.into(), offset, created: 0 }
    }

    pub fn has_reached(&self, other: &Self) -> bool {
        match self.series().zip(other.series()) {
            _ if self.file == other.file => self.offset >= other.offset,
            Some(((base, number), (other_base, other_number))) => {
                base == other_base && number > other_number
            }
            None => false,
        }
    }

    /// The file name's base and number.
    fn series(&self) -> Option<(&str, u64)> {
        let (name, number) = self.file.rsplit_once('.')?;
        Some((name, number.parse().ok()?))
    }
}

impl fmt::Display for FileOffset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.offset)
    }
}
