//! Models redo threads, their logs, and the records in them.

use std::sync::Arc;

use super::table::{Column, Row};

/// The number of online log groups in each thread.
pub const GROUPS: u64 = 3;

#[derive(Clone, Default)]
pub struct RedoRecord {
    pub scn: u64,
    pub xid: [u8; 8],
    pub operation: u16,
    pub table: Option<u64>,
    /// `None` is shown as the placeholder ROWID.
    pub row_id: Option<u64>,
    pub is_undo: bool,
    /// Whether the record has no redo address, and appears only in the online log.
    pub is_phantom: bool,
    /// Whether the record belongs to another PDB.
    pub is_foreign: bool,
    pub body: RecordBody,
}

#[derive(Clone, Default)]
pub enum RecordBody {
    #[default]
    None,
    Text(String),
    /// DDL, with the name that the table had.
    Ddl(String, String),
    Change(Box<Change>),
}

#[derive(Clone)]
pub struct Change {
    pub columns: Arc<Vec<Column>>,
    /// The columns that an update sets.
    pub set: Vec<u32>,
    /// The columns of its `where`.
    pub logged: Vec<u32>,
    pub before: Row,
    pub after: Row,
    /// For a call that writes a LOB: its column, and its text.
    pub lob_call: Option<(u32, String)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Archive {
    /// The log is not archived yet.
    Pending,
    Available,
    /// Only the second destination still has its file, and the control file does not know.
    FirstCopyLost,
    /// The files are gone, and the control file does not know.
    Unlinked,
    Deleted,
    /// The control file has no record of it.
    Unlisted,
}

pub struct RedoLog {
    pub sequence: u64,
    pub first: u64,
    pub next: Option<u64>,
    pub archive: Archive,
    pub records: Vec<RedoRecord>,
}

pub struct RedoThread {
    pub number: u64,
    pub logs: Vec<RedoLog>,
    /// The records that are still in the log buffer.
    pub unwritten: Vec<RedoRecord>,
}

impl RedoLog {
    pub fn bytes(&self) -> u64 {
        512 * (1 + self.records.len() as u64)
    }

    pub fn group(&self, thread: &RedoThread) -> u64 {
        thread.number * 10 + self.sequence % GROUPS
    }
}

impl RedoThread {
    pub fn new(number: u64, first: u64) -> Self {
        let log = RedoLog {
            sequence: 1,
            first,
            next: None,
            archive: Archive::Pending,
            records: Vec::new(),
        };
        Self { number, logs: vec![log], unwritten: Vec::new() }
    }

    pub fn online(&self) -> &[RedoLog] {
        &self.logs[self.logs.len().saturating_sub(GROUPS as usize)..]
    }

    pub fn write(&mut self) {
        self.logs.last_mut().unwrap().records.append(&mut self.unwritten);
    }

    /// The old log ends at `next`, and the new one begins at `first`.
    pub fn switch(&mut self, next: u64, first: u64) {
        self.write();
        let old = self.logs.last_mut().unwrap();
        old.next = Some(next);
        let sequence = old.sequence + 1;
        self.logs.push(RedoLog {
            sequence,
            first,
            next: None,
            archive: Archive::Pending,
            records: Vec::new(),
        });
        // No group is reused before it is archived.
        self.archive(GROUPS as usize);
    }

    /// Archives all but the newest logs.
    pub fn archive(&mut self, keep_newest: usize) {
        for log in self
            .logs
            .iter_mut()
            .rev()
            .skip(keep_newest)
            .filter(|log| log.archive == Archive::Pending)
        {
            log.archive = Archive::Available;
        }
    }
}
