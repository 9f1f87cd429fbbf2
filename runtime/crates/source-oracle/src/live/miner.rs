//! One pass of LogMiner. A pass that fails or is cut short changes nothing.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tracing::debug;

use super::coverage::{Hole, Window, Wish};
use super::cursor::Cursor;
use super::faults::{Action, Doubt, LOST_LOG, has_code};
use super::link::{Link, Session};
use super::logs::Log;
use super::server::Container;
use super::sift::{Sifted, Sifter};
use super::sql::{Sql, among};
use super::staged::COLUMNS;
use super::{coverage, faults, logs};
use crate::decoder::Decoder;

/// How much redo a pass takes on, at first and at most.
const FIRST_WINDOW_BYTES: u64 = 256 << 20;
const LARGEST_WINDOW_BYTES: u64 = 4 << 30;
/// A pass that is cut short should take about this long, so that checkpoints keep coming.
const PASS_TIME: Duration = Duration::from_secs(20);
/// `SQL_REDO` takes 16 KB of buffer for each.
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
    registered: Option<Registered>,
}

/// What the server's session has been given.
struct Registered {
    link: Instant,
    /// Thread, sequence, and whether there is an archived copy.
    logs: Vec<(u32, u64, bool)>,
    /// Those that are read from a file which Oracle will reuse.
    online: Vec<(u32, u64)>,
}

pub struct Request<'r> {
    pub start: u64,
    pub reached: u64,
    pub limit: u64,
    pub cursor: &'r Cursor,
    pub decoder: &'r Decoder,
    /// The names that captured tables have now, where those are others than the catalog's.
    pub aliases: &'r BTreeSet<String>,
}

pub struct Pass {
    pub window: Window,
    pub rows: Sifted,
    /// The server's offset from UTC.
    pub offset: String,
}

pub fn lost(hole: &Hole) -> Doubt {
    Doubt(Action::Retry, format!("{}. {}", hole.text, faults::spell(LOST_LOG)))
}

impl Miner {
    pub fn new(session: Session, container: Container, folder: Arc<Path>) -> Self {
        let window_bytes = FIRST_WINDOW_BYTES;
        Self { session, logminer: LogMiner { container, folder, window_bytes, registered: None } }
    }

    /// `None` where there is nothing to read yet.
    pub fn pass(&mut self, request: &Request) -> Result<Option<Pass>> {
        self.session.persist(|link| {
            let (logminer, began) = (&mut self.logminer, Instant::now());
            let outcome = logminer.pass(link, request);
            let bytes = logminer.window_bytes;
            logminer.window_bytes = match &outcome {
                Err(error) if faults::action(error) == Action::Shrink => bytes / 4,
                Ok(Some(pass)) if pass.window.is_cut && began.elapsed() > 2 * PASS_TIME => {
                    bytes / 2
                }
                Ok(Some(pass)) if pass.window.is_cut && began.elapsed() < PASS_TIME / 2 => {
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
    pub fn try_out(&mut self, mut judge: impl FnMut(&anyhow::Error) -> bool) -> Result<()> {
        self.session.persist(|link| {
            let end = link.now()?.0;
            let start = logs::floor(link, end)?;
            let wish = Wish { start, reached: start, end, bytes: 0 };
            let Some(window) = plan(link, &wish)? else { return Ok(()) };
            let tried = (self.logminer.start(link, &window)).and_then(|_| {
                link.rows::<u64>("SELECT SCN FROM V$LOGMNR_CONTENTS WHERE ROWNUM <= 1")
            });
            self.logminer.registered = None;
            tried.map(drop).or_else(|error| if judge(&error) { Ok(()) } else { Err(error) })
        })
    }
}

impl LogMiner {
    fn pass(&mut self, link: &Link, request: &Request) -> Result<Option<Pass>> {
        let Request { start, reached, limit, cursor, decoder, .. } = *request;
        // The SCN first, so that the list of logs reaches it.
        let (now, offset): (u64, String) =
            link.row("SELECT CURRENT_SCN, TO_CHAR(SYSTIMESTAMP, 'TZH:TZM') FROM V$DATABASE")?;
        let wish = Wish { start, reached, end: now.min(limit), bytes: self.window_bytes };
        let Some(window) = plan(link, &wish)? else { return Ok(None) };
        let online = self.start(link, &window)?;

        let mut sifter = Sifter::new(&self.folder, cursor, decoder, window.floor);
        link.each(&self.query(request), ARRAY_ROWS, |row| sifter.take(row))?;
        let rows = sifter.finish()?;
        if !online.is_empty() {
            let still = logs::online_now(link)?;
            let reused = "an online log was reused while it was read. Add redo log groups";
            ensure!(
                online.iter().all(|log| still.contains(log)),
                Doubt(Action::Retry, reused.into())
            );
        }
        debug!("mined SCN {} to {}: {} rows", window.start, window.end, rows.staged.count);
        Ok(Some(Pass { window, rows, offset }))
    }

    /// Returns the logs that are read online.
    fn start(&mut self, link: &Link, window: &Window) -> Result<Vec<(u32, u64)>> {
        let identity = |log: &Log| (log.thread, log.sequence, !log.archives.is_empty());
        let logs: Vec<_> = window.logs.iter().map(identity).collect();
        let same = self.registered.take().filter(|own| own.link == link.opened && own.logs == logs);
        let online = same.map_or_else(|| self.register(link, window), |own| Ok(own.online))?;
        link.run(Sql::build(|sql| {
            format!(
                "BEGIN SYS.DBMS_LOGMNR.START_LOGMNR(STARTSCN => {}, ENDSCN => {}, OPTIONS => {OPTIONS}); END;",
                sql.bind(window.start),
                sql.bind(window.end)
            )
        }))?;
        // Those three mean to be read, to be read first, and not needed.
        let missing =
            "SELECT MIN(LOW_SCN), COUNT(*) FROM V$LOGMNR_LOGS WHERE STATUS NOT IN (0, 1, 2)";
        if let (scn, 1..) = link.row::<(Option<u64>, u64)>(missing)? {
            let scn = scn.unwrap_or(window.start);
            let text = format!("LogMiner lacks a log with the redo from SCN {scn} on");
            return Err(lost(&Hole { scn, text }).into());
        }
        self.registered = Some(Registered { link: link.opened, logs, online: online.clone() });
        Ok(online)
    }

    fn register(&self, link: &Link, window: &Window) -> Result<Vec<(u32, u64)>> {
        // That also frees the server's memory, at each log switch.
        match link.run("BEGIN SYS.DBMS_LOGMNR.END_LOGMNR; END;") {
            Err(error) if !has_code(&error, &[1307]) => return Err(error),
            _ => {}
        }
        let mut online = Vec::new();
        for log in &window.logs {
            // Inside a PDB, Oracle finds the files.
            let is_online = match self.container {
                Container::Pdb(_) => log.archives.is_empty(),
                _ => add_file(link, log)?,
            };
            online.extend(is_online.then_some((log.thread, log.sequence)));
        }
        Ok(online)
    }

    fn query(&self, request: &Request) -> Sql {
        let tables = || request.decoder.catalog.tables().map(|table| &table.definition);
        let owners: BTreeSet<&str> = tables().map(|own| &*own.owner).collect();
        let aliases = request.aliases.iter().map(String::as_str);
        let names: BTreeSet<&str> = tables().map(|own| &*own.table_name).chain(aliases).collect();
        let ids: Vec<String> =
            tables().flat_map(|own| own.ids()).map(|id| id.to_string()).collect();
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

fn plan(link: &Link, wish: &Wish) -> Result<Option<Window>> {
    Ok(coverage::plan(&logs::list(link, wish.start)?, wish).map_err(|hole| lost(&hole))?)
}

/// Registers the first copy that can be opened, and says whether that is the online one.
fn add_file(link: &Link, log: &Log) -> Result<bool> {
    let mut outcome = Ok(false);
    for (index, name) in log.archives.iter().chain(&log.online).enumerate() {
        let add = Sql::build(|sql| {
            format!(
                "BEGIN SYS.DBMS_LOGMNR.ADD_LOGFILE(LOGFILENAME => {}, OPTIONS => SYS.DBMS_LOGMNR.ADDFILE); END;",
                sql.bind(name.as_str())
            )
        });
        outcome = link.run(add).map(|()| index == log.archives.len());
        if !outcome.as_ref().is_err_and(|error| has_code(error, &[1284, 1285, 308])) {
            break;
        }
    }
    outcome
}
