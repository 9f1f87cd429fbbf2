//! A whole transaction: in memory up to a point, and on disk beyond it.

use std::io::{Read, Seek, SeekFrom, Write};
use std::path::Path;

use anyhow::{Context, Result};
use tempfile::SpooledTempFile;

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

pub struct Entries {
    spool: SpooledTempFile,
    pub length: u64,
}

impl Transaction {
    /// The same on any server, where it has a GTID.
    pub fn name(&self) -> String {
        self.gtid.as_ref().map_or_else(|| self.start.to_string(), Gtid::to_string)
    }
}

impl Entries {
    pub fn new(folder: &Path) -> Self {
        Self { spool: tempfile::spooled_tempfile_in(MEMORY_BYTES, folder), length: 0 }
    }

    /// `kind` is the event's type.
    pub fn push(&mut self, entry: Entry, kind: u8, data: &[u8]) -> Result<()> {
        let [a, b, c, d] = u32::try_from(data.len())?.to_le_bytes();
        for part in [&[entry as u8, kind, a, b, c, d], data] {
            self.spool.write_all(part).context("cannot spool a transaction to the state folder")?;
            self.length += part.len() as u64;
        }
        Ok(())
    }

    /// Goes back to an earlier `length`.
    pub fn truncate(&mut self, length: u64) -> Result<()> {
        self.length = self.spool.seek(SeekFrom::Start(length))?;
        Ok(())
    }

    pub fn each(&mut self, mut take: impl FnMut(Entry, u8, &[u8]) -> Result<()>) -> Result<()> {
        self.spool.rewind()?;
        let (mut rest, mut head, mut data) = ((&mut self.spool).take(self.length), [0; 6], vec![]);
        while rest.limit() > 0 {
            rest.read_exact(&mut head)?;
            let [entry, kind, length @ ..] = head;
            data.resize(u32::from_le_bytes(length) as usize, 0);
            rest.read_exact(&mut data)?;
            let entry = [Entry::Query, Entry::TableMap, Entry::Rows, Entry::PrivateQuery]
                .get(usize::from(entry));
            take(*entry.context("a spooled transaction is damaged")?, kind, &data)?;
        }
        Ok(())
    }
}
