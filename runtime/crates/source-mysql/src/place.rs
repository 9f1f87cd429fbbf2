//! The position, in its stored form. A later release may add fields that have a default.

use std::fmt;
use std::time::Duration;

use anyhow::Result;
use cdc_core::event::Position;
use cdc_source_kit::snapshot::LogPosition;
use plugin_sdk::TableName;
use serde::{Deserialize, Serialize};

use crate::gtid::GtidSet;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Place {
    /// The one whose files `location` is in.
    pub server: String,
    /// Between transactions. None until the server has said where `gtids` lead.
    pub location: Option<Location>,
    /// All that have gone by, unless some transaction had no GTID.
    pub gtids: Option<GtidSet>,
    pub within: Option<Within>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Location {
    pub file: String,
    pub offset: u64,
    /// When the file was begun, which tells it from a later one of its name; 0 if not known.
    pub created: u32,
}

/// A transaction of which a part has been sent.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Within {
    pub transaction: String,
    /// By table, so that the count holds if `tables` changes.
    pub rows: Vec<(TableName, u64)>,
}

impl LogPosition for Place {
    type Milestone = Self;

    /// How often a position is stored that has only passed other tables' changes.
    const FLUSH_INTERVAL: Duration = Duration::from_secs(1);

    fn milestone(&self) -> Self {
        self.clone()
    }

    fn is_mid_transaction(&self) -> bool {
        self.within.is_some()
    }

    fn to_json(&self) -> Result<Position> {
        Ok(serde_json::to_value(self)?)
    }
}

impl Within {
    pub fn count(&mut self, table: &TableName) -> &mut u64 {
        let index = self.rows.iter().position(|(own, _)| own == table).unwrap_or(self.rows.len());
        self.rows.extend((index == self.rows.len()).then(|| (table.clone(), 0)));
        &mut self.rows[index].1
    }
}

impl Location {
    /// The offset of a file's first event.
    pub const START: u64 = 4;

    pub fn new(file: &str, offset: u64) -> Self {
        Self { file: file.into(), offset, created: 0 }
    }

    pub fn has_reached(&self, other: &Self) -> bool {
        match self.series().zip(other.series()) {
            _ if self.file == other.file => self.offset >= other.offset,
            Some((own, other)) => own.0 == other.0 && own.1 > other.1,
            None => false,
        }
    }

    fn series(&self) -> Option<(&str, u64)> {
        let (name, number) = self.file.rsplit_once('.')?;
        Some((name, number.parse().ok()?))
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.offset)
    }
}
