//! What every source's snapshot has in common. Tables are read in rounds, a chunk each, in the
//! order of their keys, and how far each has got is stored with the batch that holds its rows.

mod ledger;
mod readers;

use anyhow::{Result, ensure};
use cdc_core::config::ConfigLocation;
use plugin_sdk::TableName;
use serde::{Deserialize, Serialize};

pub use self::ledger::{Ledger, TableNote, notes_to_copy_again};
pub use self::readers::{Groups, Message, read_chunks};

/// Seconds of work, so that a chunk is done long before its undo is gone.
const CHUNK_ROWS: u32 = 100_000;
const CONNECTIONS: u8 = 4;

/// The size of a round.
#[derive(Clone, Copy)]
pub struct Limits {
    pub chunk_rows: u32,
    pub connections: usize,
}

impl Limits {
    /// From the keys `chunk_rows` and `copy_connections`.
    pub fn new(
        chunk_rows: Option<u32>,
        connections: Option<u8>,
        location: &ConfigLocation,
    ) -> Result<Self> {
        let chunk_rows = chunk_rows.unwrap_or(CHUNK_ROWS);
        ensure!(chunk_rows > 0, "{}: `chunk_rows` must be 1 or more", location.of("chunk_rows"));
        let connections = connections.unwrap_or(CONNECTIONS);
        ensure!(
            (1..=32).contains(&connections),
            "{}: `copy_connections` must be from 1 to 32",
            location.of("copy_connections")
        );
        Ok(Self { chunk_rows, connections: connections.into() })
    }
}

/// How far a table's copy has got, in its stored form.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Copy {
    /// The last key that was sent, as the source spells it.
    pub after: Option<Vec<String>>,
    /// The targets have rows that must go before the first one is sent.
    pub empties: bool,
    /// It only fills the plugins' state.
    pub silent: bool,
}

impl Copy {
    /// Notes that rows up to the key `last` are sent. With no key there is nowhere to go on from.
    pub fn advance(&mut self, last: Vec<String>) {
        self.empties = last.is_empty();
        self.after = (!last.is_empty()).then_some(last);
    }
}

/// The remedy for a change to one table that cannot be delivered.
pub fn copy_again(table: &TableName) -> String {
    format!("To get past this change, run `cdc-run resync` on the pipeline file and {table}")
}

/// The condition for the keys behind one, given as columns with their values. Only the server
/// knows how its keys are ordered.
pub fn behind(key: &[(String, String)]) -> String {
    key.iter().rev().fold(String::new(), |rest, (column, value)| match &*rest {
        "" => format!("{column} > {value}"),
        // The first half lets the index be used.
        _ => format!("{column} >= {value} AND ({column} > {value} OR ({rest}))"),
    })
}
