//! Runs one pass of LogMiner over a window of redo. A pass that fails or is cut short changes
//! nothing.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tracing::debug;

use super::connection::{OracleConnection, Session};
use super::coverage::{MiningWindow, RedoGap, WindowRequest};
use super::cursor::RedoCursor;
use super::errors::{ErrorAction, LOST_LOG, TransientError, has_code};
use super::fetched_row::COLUMNS;
use super::logs::RedoLog;
use super::pass_collector::{PassCollector, PassRows};
use super::server::Container;
use super::sql::{Sql, among};
use super::{coverage, errors, logs};
use crate::assembler::TransactionAssembler;

/// How much redo a pass takes on, at first and at most.
const FIRST_WINDOW_BYTES: u64 = 256 << 20;
const LARGEST_WINDOW_BYTES: u64 = 4 << 30;
/// A pass that is cut short should take about this long, so that checkpoints keep coming.
const PASS_TIME: Duration = Duration::from_secs(20);
/// Rows in one round trip. `SQL_REDO` takes 16 KB of buffer for each.
const ARRAY_ROWS: u32 = 500;
/// `DICT_FROM_ONLINE_CATALOG`, `NO_SQL_DELIMITER` and `NO_ROWID_IN_STMT`.
const OPTIONS: u32 = 16 + 64 + 2048;

pub struct Miner {
    pub session: Session,
    logminer: LogMiner,
}

struct LogMiner {
    container: Container,
    folder: Arc<Path>,
    window_bytes: u64,
    registered: Option<RegisteredLogs>,
}

/// The logs that are registered with LogMiner in the server's session.
struct RegisteredLogs {
    connected_at: Instant,
    /// Thread, sequence, and whether there is an archived copy.
    logs: Vec<(u32, u64, bool)>,
    /// The logs that are read from a file which Oracle will reuse.
    online: Vec<(u32, u64)>,
}

pub struct PassRequest<'r> {
    pub start: u64,
    pub reached: u64,
    pub limit: u64,
    pub cursor: &'r RedoCursor,
    pub assembler: &'r TransactionAssembler,
    /// The present names of captured tables, where they differ from the catalog's.
    pub aliases: &'r BTreeSet<String>,
}

pub struct MinedPass {
    pub window: MiningWindow,
    pub rows: PassRows,
    /// The server's offset from UTC.
    pub offset: String,
}

pub fn gap_error(gap: &RedoGap) -> TransientError {
    TransientError(ErrorAction::Retry, format!("{}. {}", gap.text, errors::expand_remedy(LOST_LOG)))
}

impl Miner {
    pub fn new(session: Session, container: Container, folder: Arc<Path>) -> Self {
        let window_bytes = FIRST_WINDOW_BYTES;
        Self { session, logminer: LogMiner { container, folder, window_bytes, registered: None } }
    }

    /// Returns `None` if there is nothing to read yet.
    pub fn pass(&mut self, request: &PassRequest) -> Result<Option<MinedPass>> {
        self.session.with_retries(|connection| {
            let (logminer, began) = (&mut self.logminer, Instant::now());
            let outcome = logminer.pass(connection, request);
            let bytes = logminer.window_bytes;
            logminer.window_bytes = match &outcome {
                Err(error) if errors::action(error) == ErrorAction::Shrink => bytes / 4,
                Ok(Some(pass)) if pass.window.is_partial && began.elapsed() > 2 * PASS_TIME => {
                    bytes / 2
                }
                Ok(Some(pass)) if pass.window.is_partial && began.elapsed() < PASS_TIME / 2 => {
                    bytes * 2
                }
                _ => bytes,
            }
            .clamp(1 << 20, LARGEST_WINDOW_BYTES);
            logminer.registered.take_if(|_| outcome.is_err());
            outcome
        })
    }

    /// Starts LogMiner on the newest redo, and reads one row.
    pub fn probe(&mut self, mut is_expected: impl FnMut(&anyhow::Error) -> bool) -> Result<()> {
        self.session.with_retries(|connection| {
            let end = connection.now()?.0;
            let start = logs::floor(connection, end)?;
            let wanted = WindowRequest { start, reached: start, end, bytes: 0 };
            let Some(window) = plan(connection, &wanted)? else { return Ok(()) };
            let tried = (self.logminer.start(connection, &window)).and_then(|_| {
                connection.rows::<u64>("SELECT SCN FROM V$LOGMNR_CONTENTS WHERE ROWNUM <= 1")
            });
            self.logminer.registered = None;
            tried.map(drop).or_else(|error| if is_expected(&error) { Ok(()) } else { Err(error) })
        })
    }
}

impl LogMiner {
    fn pass(
        &mut self,
        connection: &OracleConnection,
        request: &PassRequest,
    ) -> Result<Option<MinedPass>> {
        let PassRequest { start, reached, limit, cursor, assembler, .. } = *request;
        // The SCN first, so that the list of logs reaches it.
        let (now, offset): (u64, String) = connection
            .row("SELECT CURRENT_SCN, TO_CHAR(SYSTIMESTAMP, 'TZH:TZM') FROM V$DATABASE")?;
        let wanted =
            WindowRequest { start, reached, end: now.min(limit), bytes: self.window_bytes };
        let Some(window) = plan(connection, &wanted)? else { return Ok(None) };
        let online = self.start(connection, &window)?;

        let mut collector = PassCollector::new(&self.folder, cursor, assembler, window.floor);
        connection.each(&self.query(request), ARRAY_ROWS, |row| collector.add(row))?;
        let rows = collector.finish()?;
        if !online.is_empty() {
            let still = logs::online_now(connection)?;
            let reused = "an online log was reused while it was read. Add redo log groups";
            ensure!(
                online.iter().all(|log| still.contains(log)),
                TransientError(ErrorAction::Retry, reused.into())
            );
        }
        debug!("mined SCN {} to {}: {} rows", window.start, window.end, rows.buffered.count);
        Ok(Some(MinedPass { window, rows, offset }))
    }

    /// Returns the logs that are read online.
    fn start(
        &mut self,
        connection: &OracleConnection,
        window: &MiningWindow,
    ) -> Result<Vec<(u32, u64)>> {
        let identity = |log: &RedoLog| (log.thread, log.sequence, !log.archives.is_empty());
        let logs: Vec<_> = window.logs.iter().map(identity).collect();
        let same = self
            .registered
            .take()
            .filter(|known| known.connected_at == connection.opened && known.logs == logs);
        let online =
            same.map_or_else(|| self.register(connection, window), |known| Ok(known.online))?;
        connection.run(Sql::build(|sql| {
            format!(
                "BEGIN SYS.DBMS_LOGMNR.START_LOGMNR(STARTSCN => {}, ENDSCN => {}, OPTIONS => {OPTIONS}); END;",
                sql.bind(window.start),
                sql.bind(window.end)
            )
        }))?;
        // Those three statuses mean: to be read, to be read first, and not needed.
        let missing =
            "SELECT MIN(LOW_SCN), COUNT(*) FROM V$LOGMNR_LOGS WHERE STATUS NOT IN (0, 1, 2)";
        if let (scn, 1..) = connection.row::<(Option<u64>, u64)>(missing)? {
            let scn = scn.unwrap_or(window.start);
            let text = format!("LogMiner lacks a log with the redo from SCN {scn} on");
            return Err(gap_error(&RedoGap { scn, text }).into());
        }
        self.registered =
            Some(RegisteredLogs { connected_at: connection.opened, logs, online: online.clone() });
        Ok(online)
    }

    fn register(
        &self,
        connection: &OracleConnection,
        window: &MiningWindow,
    ) -> Result<Vec<(u32, u64)>> {
        // Ending LogMiner also frees the server's memory, at each log switch.
        match connection.run("BEGIN SYS.DBMS_LOGMNR.END_LOGMNR; END;") {
            Err(error) if !has_code(&error, &[1307]) => return Err(error),
            _ => {}
        }
        let mut online = Vec::new();
        for log in &window.logs {
            // Inside a PDB, Oracle finds the files.
            let is_online = match self.container {
                Container::Pdb(_) => log.archives.is_empty(),
                _ => add_file(connection, log)?,
            };
            online.extend(is_online.then_some((log.thread, log.sequence)));
        }
        Ok(online)
    }

    fn query(&self, request: &PassRequest) -> Sql {
        let tables = || request.assembler.catalog.tables().map(|table| &table.definition);
        let owners: BTreeSet<&str> = tables().map(|table| &*table.owner).collect();
        let aliases = request.aliases.iter().map(String::as_str);
        let names: BTreeSet<&str> =
            tables().map(|table| &*table.table_name).chain(aliases).collect();
        let ids: Vec<String> =
            tables().flat_map(|table| table.ids()).map(|id| id.to_string()).collect();
        Sql::build(|sql| {
            let container = match &self.container {
                Container::Root(pdb) => format!("SRC_CON_NAME = {} AND ", sql.bind(pdb.as_str())),
                _ => String::new(),
            };
            // DDL with no owner, such as CREATE USER with its password, stays on the server. Rows
            // with no table's name are those of objects that were dropped since.
            format!(
                "SELECT {COLUMNS} FROM V$LOGMNR_CONTENTS WHERE {} AND (OPERATION_CODE = 34 \
                 OR STATUS IN (4, 1291, 1343) OR ({container}(OPERATION_CODE IN (6, 7, 27, 36) \
                 OR (OPERATION_CODE = 5 AND SEG_OWNER <> 'SYS') OR ({} AND {}) OR {} \
                 OR (OPERATION_CODE IN (1, 2, 3) AND (SEG_OWNER = 'UNKNOWN' OR TABLE_NAME IS NULL)))))",
                request.cursor.is_beyond(sql),
                sql.is_among("SEG_OWNER", owners),
                sql.is_among("TABLE_NAME", names),
                among("DATA_OBJ#", &ids)
            )
        })
    }
}

fn plan(connection: &OracleConnection, wanted: &WindowRequest) -> Result<Option<MiningWindow>> {
    Ok(coverage::plan(&logs::list(connection, wanted.start)?, wanted)
        .map_err(|gap| gap_error(&gap))?)
}

/// Registers the first copy that can be opened, and says whether that is the online one.
fn add_file(connection: &OracleConnection, log: &RedoLog) -> Result<bool> {
    let mut outcome = Ok(false);
    for (index, name) in log.archives.iter().chain(&log.online).enumerate() {
        let add = Sql::build(|sql| {
            format!(
                "BEGIN SYS.DBMS_LOGMNR.ADD_LOGFILE(LOGFILENAME => {}, OPTIONS => SYS.DBMS_LOGMNR.ADDFILE); END;",
                sql.bind(name.as_str())
            )
        });
        outcome = connection.run(add).map(|()| index == log.archives.len());
        if !outcome.as_ref().is_err_and(|error| has_code(error, &[1284, 1285, 308])) {
            break;
        }
    }
    outcome
}
