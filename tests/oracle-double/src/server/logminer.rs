//! Implements `DBMS_LOGMNR`, and the rows of `V$LOGMNR_CONTENTS`.

use rusqlite::types::Value;

use super::Database;
use super::database::{PDB, SCHEMA};
use super::query::{TIME, tagged};
use super::redo::{Archive, RecordBody, RedoLog, RedoRecord, RedoThread};
use super::render;
use super::views::{archive_name, member_name, values};
use crate::wire::{Error, error};

const DICT_FROM_ONLINE_CATALOG: u64 = 16;
/// The options that a source may add: `NO_SQL_DELIMITER` and `NO_ROWID_IN_STMT`.
const TEXT_OPTIONS: u64 = 64 + 2048;
const PIECE_BYTES: usize = 4000;

#[derive(Default)]
pub struct LogMiner {
    files: Vec<LogFile>,
    range: Option<(u64, u64)>,
}

#[derive(Clone, Copy)]
struct LogFile {
    thread: usize,
    /// The index among the thread's logs.
    index: usize,
    is_online: bool,
}

fn is_readable(log: &RedoLog, destination: u64) -> bool {
    log.archive == Archive::Available || (log.archive == Archive::FirstCopyLost && destination == 2)
}

fn is_online(thread: &RedoThread, log: &RedoLog) -> bool {
    log.sequence >= thread.online()[0].sequence
}

fn all_logs(database: &Database) -> impl Iterator<Item = (LogFile, &RedoThread, &RedoLog)> {
    database.threads.iter().enumerate().flat_map(|(number, thread)| {
        let file = move |index| LogFile { thread: number, index, is_online: false };
        thread.logs.iter().enumerate().map(move |(index, log)| (file(index), thread, log))
    })
}

impl LogFile {
    fn log(self, database: &Database) -> &RedoLog {
        &database.threads[self.thread].logs[self.index]
    }
}

impl LogMiner {
    pub fn add_file(&mut self, database: &Database, name: &str) -> Result<(), Error> {
        let found = all_logs(database).find_map(|(file, thread, log)| {
            let is_online = is_online(thread, log) && member_name(thread, log) == name;
            let is_archive = (1..=2).any(|destination| {
                is_readable(log, destination) && archive_name(thread, log, destination) == name
            });
            (is_online || is_archive).then_some(LogFile { is_online, ..file })
        });
        let file = found.ok_or(error(1284, format!("file {name} cannot be opened")))?;
        if self.files.iter().any(|added| (added.thread, added.index) == (file.thread, file.index)) {
            return Err(error(1289, "cannot add duplicate logfile"));
        }
        self.files.push(file);
        Ok(())
    }

    /// Starts a mining session. Inside a PDB, LogMiner finds the files itself.
    pub fn start(
        &mut self,
        database: &Database,
        (start, end): (u64, u64),
        options: u64,
        in_pdb: bool,
    ) -> Result<(), Error> {
        self.range = None;
        if options & !TEXT_OPTIONS != DICT_FROM_ONLINE_CATALOG {
            return Err(error(1283, "Options specified is invalid"));
        }
        if start > end {
            return Err(error(1281, "SCN range specified is invalid"));
        }
        if in_pdb {
            let found = all_logs(database).filter(|(_, thread, log)| {
                log.first <= end
                    && log.next.is_none_or(|next| next > start)
                    && (is_readable(log, 2) || is_online(thread, log))
            });
            self.files = found
                .map(|(file, _, log)| LogFile { is_online: !is_readable(log, 2), ..file })
                .collect();
        }
        let holds_start =
            |log: &RedoLog| log.first <= start && log.next.is_none_or(|next| start < next);
        if !self.files.iter().any(|file| holds_start(file.log(database))) {
            return Err(error(if in_pdb { 38500 } else { 1291 }, "missing log file"));
        }
        self.range = Some((start, end));
        Ok(())
    }

    pub fn end(&mut self) -> Result<(), Error> {
        let was_idle = std::mem::take(self).files.is_empty();
        if was_idle { Err(error(1307, "no LogMiner session is currently active")) } else { Ok(()) }
    }

    /// `LOW_SCN` and `STATUS`, which is 1 for the first log and 4 for one missing between others.
    pub fn logs(&self, database: &Database) -> Vec<Vec<Value>> {
        let status = |(current, _, log): (LogFile, &RedoThread, &RedoLog)| {
            let has = |fits: &dyn Fn(usize) -> bool| {
                self.files.iter().any(|file| file.thread == current.thread && fits(file.index))
            };
            let is_within =
                has(&|index| index <= current.index) && has(&|index| index >= current.index);
            let is_first = !has(&|index| index < current.index);
            is_within.then(|| {
                values![
                    log.first,
                    if has(&|index| index == current.index) { u64::from(is_first) } else { 4 }
                ]
            })
        };
        all_logs(database).filter_map(status).collect()
    }

    pub fn contents(
        &self,
        database: &Database,
        has_formats: bool,
        in_pdb: bool,
        mut emit: impl FnMut(Vec<Value>),
    ) -> Result<(), Error> {
        let (start, end) =
            self.range.ok_or(error(1306, "dbms_logmnr.start_logmnr() must be invoked first"))?;
        let (mut files, mut found) = (self.files.clone(), Vec::new());
        files.sort_by_key(|file| (file.thread, file.index));
        for file in files {
            let (thread, log) = (&database.threads[file.thread], file.log(database));
            // The result of reading a reused file is undefined. Here its rows are missing.
            if file.is_online && !is_online(thread, log) {
                continue;
            }
            let is_shown = |(_, record): &(usize, &RedoRecord)| {
                (start..=end).contains(&record.scn)
                    && (file.is_online || !record.is_phantom)
                    && !(in_pdb && record.is_foreign)
            };
            found.extend(
                log.records
                    .iter()
                    .enumerate()
                    .filter(is_shown)
                    .map(|(block, record)| (thread.number, log.sequence, block, record)),
            );
        }
        if !database.mines_in_log_order || database.threads.len() > 1 {
            found.sort_by_key(|(.., record)| record.scn);
        }
        for (thread, sequence, block, record) in found {
            let address = match record.is_phantom {
                true => " 0x000000.00000000.0000 ".into(),
                false => format!(" 0x{sequence:06x}.{block:08x}.0010 "),
            };
            rows(database, record, (thread, &address), has_formats, &mut emit);
        }
        Ok(())
    }
}

pub const CONTENTS: &str = "SCN, TIMESTAMP, XID, OPERATION_CODE, SEG_OWNER, TABLE_NAME, DATA_OBJ#, ROW_ID, \
    THREAD#, RS_ID, ROLLBACK, STATUS, INFO, SQL_REDO, CSF, SRC_CON_NAME";

pub fn row_id(id: u64) -> String {
    format!("AAAS1x{id:012}")
}

fn rows(
    database: &Database,
    record: &RedoRecord,
    (thread, address): (u64, &str),
    has_formats: bool,
    emit: &mut impl FnMut(Vec<Value>),
) {
    let table = record.table.map(|id| &database.tables[&id]);
    let mut names = table.map(|table| match table.is_dropped {
        true => ("UNKNOWN", format!("OBJ# {}", table.id)),
        false => (SCHEMA, table.name.clone()),
    });
    let (text, status, info): (String, u64, _) = match (&record.body, table) {
        (RecordBody::Change(change), Some(table)) => {
            let text = render::statement(record, table, change, has_formats);
            match change.lob_call {
                Some(_) => (text, 2, Some("LOB sql_redo not re-executable")),
                None if render::is_mismatched(table, change) => {
                    (text, 2, Some("Dictionary Mismatch"))
                }
                None => (text, 0, None),
            }
        }
        (RecordBody::Ddl(name, text), _) => {
            names = Some((SCHEMA, name.clone()));
            (text.clone(), 0, Some("USER DDL (PlSql=0 RecDep=0)"))
        }
        (RecordBody::Text(text), _) => (text.clone(), 0, None),
        _ => (String::new(), 0, None),
    };
    let row_id = record.row_id.map_or("A".repeat(18), row_id);
    let (owner, name) = names.unzip();
    let count = text.len().div_ceil(PIECE_BYTES).max(1);
    for index in 0..count {
        // A cut may fall inside a character, which SQLite's text would not hold.
        let piece = text.as_bytes().chunks(PIECE_BYTES).nth(index).map(<[u8]>::to_vec);
        emit(values![
            record.scn,
            tagged('D', TIME),
            tagged('R', &hex::encode(record.xid)),
            u64::from(record.operation),
            owner,
            name.clone(),
            record.table.unwrap_or(0),
            &*row_id,
            thread,
            address,
            u64::from(record.is_undo),
            status,
            info,
            piece,
            u64::from(index + 1 < count),
            if record.is_foreign { "OTHERPDB" } else { PDB }
        ]);
    }
}
