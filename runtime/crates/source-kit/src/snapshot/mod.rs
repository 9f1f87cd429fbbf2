//! Runs a database source: snapshots of its tables, in turns with the reading of its change log.
//!
//! Tables are read in rounds, one chunk of each, in the order of their keys. Each table's progress
//! is stored with the batch that holds its rows, so a restart goes on from the last key.
//! A source implements [`SnapshotSource`] and calls [`run`].

mod driver;
mod emitter;
mod rate_limit;
mod readers;
mod table_states;

use std::num::NonZeroU32;
use std::time::Instant;

use anyhow::{Result, ensure};
use cdc_core::Shutdown;
use cdc_core::config::ConfigLocation;
use plugin_sdk::TableName;

pub use self::driver::{Readiness, RoundOutcome, SnapshotSource, run, truncate_if_pending};
pub use self::emitter::{Emitter, LogPosition};
use self::rate_limit::RateLimit;
pub use self::readers::{ChunkReader, RowSender};
pub(crate) use self::table_states::FORMER_SHAPE_PREFIX;
pub use self::table_states::{OWN_NOTE_PREFIX, SnapshotProgress, TableState, TableStates};

/// This takes seconds to read, so a chunk is done long before the server drops its undo.
const DEFAULT_CHUNK_ROWS: u32 = 100_000;
const DEFAULT_CONNECTIONS: u8 = 4;

/// The size of a snapshot round, and how fast rounds may follow each other.
#[derive(Clone, Copy)]
pub struct SnapshotLimits {
    pub chunk_rows: u32,
    pub connections: usize,
    /// For all connections together.
    pub rows_per_second: Option<NonZeroU32>,
}

impl SnapshotLimits {
    /// Validates the settings `chunk_rows`, `copy_connections` and `copy_rows_per_second`.
    pub fn new(
        chunk_rows: Option<u32>,
        connections: Option<u8>,
        rows_per_second: Option<u32>,
        location: &ConfigLocation,
    ) -> Result<Self> {
        let chunk_rows = chunk_rows.unwrap_or(DEFAULT_CHUNK_ROWS);
        ensure!(chunk_rows > 0, "{}: `chunk_rows` must be 1 or more", location.of("chunk_rows"));
        let connections = connections.unwrap_or(DEFAULT_CONNECTIONS);
        ensure!(
            (1..=32).contains(&connections),
            "{}: `copy_connections` must be from 1 to 32",
            location.of("copy_connections")
        );
        ensure!(
            rows_per_second != Some(0),
            "{}: `copy_rows_per_second` must be 1 or more; for no limit, leave it out",
            location.of("copy_rows_per_second")
        );
        // A round is read at full speed, so that no read view stays open for a wait. It therefore
        // holds at most a second's rows.
        let round_rows = rows_per_second.unwrap_or(u32::MAX);
        let connections = round_rows.min(connections.into());
        Ok(Self {
            chunk_rows: chunk_rows.min(round_rows / connections),
            connections: connections as usize,
            rows_per_second: rows_per_second.and_then(NonZeroU32::new),
        })
    }

    /// For rows that are read before [`run`]. It is told of each page, and waits as the limit asks.
    pub fn throttle(&self, shutdown: Shutdown) -> impl FnMut(usize) -> Result<()> + use<> {
        let mut limit = RateLimit::new(self.rows_per_second, Instant::now());
        move |rows| limit.throttle(rows, &shutdown)
    }
}

/// The remedy for a change to one table that cannot be delivered.
pub fn resync_table_remedy(table: &TableName) -> String {
    format!("To get past this change, run `cdc-run resync` on the pipeline file and {table}")
}

/// The SQL condition for the keys that sort after `key`, given as columns with their values. Only
/// the server knows how its keys are ordered.
pub fn after_key_condition(key: &[(String, String)]) -> String {
    key.iter().rev().fold(String::new(), |rest, (column, value)| match &*rest {
        "" => format!("{column} > {value}"),
        // The first half lets the index be used.
        _ => format!("{column} >= {value} AND ({column} > {value} OR ({rest}))"),
    })
}
