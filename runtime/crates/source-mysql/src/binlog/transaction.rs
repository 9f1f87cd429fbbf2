//! Buffers a whole transaction's events, in memory up to a limit and on disk beyond it.

use std::path::Path;

use anyhow::{Context, Result, bail};
use cdc_core::spill::SpillLog;

use crate::gtid::Gtid;
use crate::position::FileOffset;

const MEMORY_BYTES: usize = 8 << 20;

pub struct Transaction {
    pub gtid: Option<Gtid>,
    pub start: FileOffset,
    /// When it was committed.
    pub millis: u64,
    pub ending: TransactionEnd,
    pub events: TransactionEvents,
}

/// How a transaction ends. An XA transaction is named by its id, as the server spells it.
#[derive(Clone, PartialEq)]
pub enum TransactionEnd {
    Commit,
    Prepare(String),
    CommitPrepared(String),
    RollBackPrepared(String),
}

/// What a buffered event is used for.
#[derive(Clone, Copy)]
pub enum EventRole {
    Query,
    TableMap,
    Rows,
    /// A query that may be about its session's temporary tables.
    ThreadSpecificQuery,
}

pub struct TransactionEvents(SpillLog);

impl Transaction {
    /// The GTID, which is the same on any server, or else the start offset.
    pub fn name(&self) -> String {
        self.gtid.as_ref().map_or_else(|| self.start.to_string(), Gtid::to_string)
    }
}

impl TransactionEvents {
    pub fn new(folder: &Path) -> Self {
        Self(SpillLog::new(folder, MEMORY_BYTES))
    }

    /// `kind` is the event's type.
    pub fn push(&mut self, role: EventRole, kind: u8, data: &[u8]) -> Result<()> {
        let pushed = self.0.push(&[&[role as u8, kind], data]);
        pushed.context("cannot spool a transaction to the state folder")
    }

    pub fn size(&self) -> u64 {
        self.0.size()
    }

    /// Goes back to an earlier [`size`](Self::size).
    pub fn truncate(&mut self, size: u64) -> Result<()> {
        self.0.truncate(size)
    }

    pub fn for_each(
        &self,
        mut visit: impl FnMut(EventRole, u8, &[u8]) -> Result<()>,
    ) -> Result<()> {
        const ALL: [EventRole; 4] = [
            EventRole::Query,
            EventRole::TableMap,
            EventRole::Rows,
            EventRole::ThreadSpecificQuery,
        ];
        self.0.for_each(|record| match record {
            [role @ 0..4, kind, data @ ..] => visit(ALL[usize::from(*role)], *kind, data),
            _ => bail!("a spooled transaction is damaged"),
        })
    }
}
