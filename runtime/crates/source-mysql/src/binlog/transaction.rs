//! A whole transaction: in memory up to a point, and on disk beyond it.

use std::path::Path;

use anyhow::{Context, Result, bail};
use cdc_core::spill::SpillLog;

use crate::gtid::Gtid;
use crate::place::Location;

const MEMORY_BYTES: usize = 8 << 20;

pub struct Transaction {
    pub gtid: Option<Gtid>,
    pub start: Location,
    /// When it was committed.
    pub millis: u64,
    pub ending: Ending,
    pub entries: Entries,
}

/// An XA transaction goes by its id, as the server spells it.
#[derive(Clone, PartialEq)]
pub enum Ending {
    Commit,
    Prepare(String),
    CommitPrepared(String),
    RollBackPrepared(String),
}

/// What an event is, in a transaction that keeps it.
#[derive(Clone, Copy)]
pub enum Entry {
    Query,
    TableMap,
    Rows,
    /// One that may be about its session's temporary tables.
    PrivateQuery,
}

pub struct Entries(SpillLog);

impl Transaction {
    /// The same on any server, where it has a GTID.
    pub fn name(&self) -> String {
        self.gtid.as_ref().map_or_else(|| self.start.to_string(), Gtid::to_string)
    }
}

impl Entries {
    pub fn new(folder: &Path) -> Self {
        Self(SpillLog::new(folder, MEMORY_BYTES))
    }

    /// `kind` is the event's type.
    pub fn push(&mut self, entry: Entry, kind: u8, data: &[u8]) -> Result<()> {
        let pushed = self.0.push(&[&[entry as u8, kind], data]);
        pushed.context("cannot spool a transaction to the state folder")
    }

    pub fn size(&self) -> u64 {
        self.0.size()
    }

    /// Goes back to an earlier [`size`](Self::size).
    pub fn truncate(&mut self, size: u64) -> Result<()> {
        self.0.truncate(size)
    }

    pub fn each(&self, mut visit: impl FnMut(Entry, u8, &[u8]) -> Result<()>) -> Result<()> {
        const ALL: [Entry; 4] = [Entry::Query, Entry::TableMap, Entry::Rows, Entry::PrivateQuery];
        self.0.for_each(|record| match record {
            [entry @ 0..4, kind, data @ ..] => visit(ALL[usize::from(*entry)], *kind, data),
            _ => bail!("a spooled transaction is damaged"),
        })
    }
}
