//! Lists the redo threads and their online and archived logs.

use std::collections::BTreeMap;

use anyhow::Result;
use jiff::SignedDuration;
use jiff::civil::DateTime;

use super::connection::OracleConnection;
use super::sql::Sql;

const THREADS: &str = "SELECT THREAD#, STATUS, ENABLED, ENABLE_CHANGE#, DISABLE_CHANGE#, \
    CHECKPOINT_CHANGE#, LAST_REDO_CHANGE# FROM V$THREAD WHERE SEQUENCE# > 0";
/// The current log's `NEXT_CHANGE#` is a sentinel that differs between releases.
const ONLINE: &str = "SELECT L.THREAD#, L.SEQUENCE#, L.FIRST_CHANGE#, \
    CASE WHEN L.STATUS <> 'CURRENT' THEN L.NEXT_CHANGE# END, L.BYTES, L.ARCHIVED, \
    (SELECT MIN(F.MEMBER) FROM V$LOGFILE F WHERE F.GROUP# = L.GROUP# AND F.STATUS IS NULL) \
    FROM V$LOG L WHERE L.SEQUENCE# > 0 AND L.STATUS NOT IN ('UNUSED', 'CLEARING')";
const OF_THIS_INCARNATION: &str = "FROM V$ARCHIVED_LOG A, V$DATABASE D \
    WHERE A.RESETLOGS_CHANGE# = D.RESETLOGS_CHANGE# AND A.RESETLOGS_TIME = D.RESETLOGS_TIME \
    AND A.STANDBY_DEST = 'NO'";

#[derive(Default)]
pub struct RedoThread {
    pub number: u32,
    /// For a closed thread, the SCN that its logs must reach.
    pub ended: Option<u64>,
    pub enabled_at: u64,
    pub last_redo: Option<u64>,
    /// The highest sequence whose log is known to end at or before the start.
    pub passed: Option<u64>,
    /// The logs that end after the start, by sequence, including deleted ones.
    pub logs: BTreeMap<u64, RedoLog>,
}

#[derive(Clone, Default, Debug)]
pub struct RedoLog {
    pub thread: u32,
    pub sequence: u64,
    pub first: u64,
    /// The SCN after the log's last; `u64::MAX` while the log is being written.
    pub next: u64,
    pub bytes: u64,
    /// True even if no archived copy is left.
    pub is_archived: bool,
    /// The paths of the archived copies that should exist.
    pub archives: Vec<String>,
    /// The path of the online log, until its group is reused.
    pub online: Option<String>,
}

type Number = Option<u64>;
type Text = Option<String>;

/// Lists what mining from `start` needs.
pub fn list(connection: &OracleConnection, start: u64) -> Result<Vec<RedoThread>> {
    let mut threads = BTreeMap::<u32, RedoThread>::new();
    for row in connection.rows::<(u32, String, String, Number, Number, Number, Number)>(THREADS)? {
        let (number, status, enabled, enabled_at, disabled_at, checkpoint, last_redo) = row;
        let ended = if enabled == "DISABLED" { disabled_at } else { checkpoint };
        let ended = (status != "OPEN").then(|| ended.unwrap_or(0));
        let enabled_at = enabled_at.unwrap_or(0);
        threads.insert(
            number,
            RedoThread { number, ended, enabled_at, last_redo, ..RedoThread::default() },
        );
    }
    // Online logs first: one that is reused between the queries is by then among the archived ones.
    for row in connection.rows::<(u32, u64, u64, Number, u64, String, Text)>(ONLINE)? {
        let (thread, sequence, first, next, bytes, archived, online) = row;
        let (next, is_archived) = (next.unwrap_or(u64::MAX), archived == "YES");
        let log = RedoLog {
            thread,
            sequence,
            first,
            next,
            bytes,
            is_archived,
            online,
            archives: Vec::new(),
        };
        add(&mut threads, log, start);
    }
    let archived = Sql::build(|sql| {
        format!(
            "SELECT A.THREAD#, A.SEQUENCE#, A.FIRST_CHANGE#, A.NEXT_CHANGE#, A.BLOCKS * A.BLOCK_SIZE, \
             CASE WHEN A.ARCHIVED = 'YES' AND A.STATUS = 'A' THEN A.NAME END {OF_THIS_INCARNATION} \
             AND A.NEXT_CHANGE# > {} ORDER BY A.DEST_ID",
            sql.bind(start)
        )
    });
    for (thread, sequence, first, next, bytes, name) in
        connection.rows::<(u32, u64, u64, u64, u64, Text)>(archived)?
    {
        let archives = name.into_iter().collect();
        let log = RedoLog {
            thread,
            sequence,
            first,
            next,
            bytes,
            is_archived: true,
            archives,
            online: None,
        };
        add(&mut threads, log, start);
    }
    let begins_late =
        |thread: &RedoThread| thread.logs.values().next().is_some_and(|log| log.first > start);
    if threads.values().any(begins_late) {
        let passed = Sql::build(|sql| {
            format!(
                "SELECT A.THREAD#, MAX(A.SEQUENCE#) {OF_THIS_INCARNATION} AND A.NEXT_CHANGE# <= {} \
                 GROUP BY A.THREAD#",
                sql.bind(start)
            )
        });
        for (number, sequence) in connection.rows::<(u32, Number)>(passed)? {
            threads.entry(number).and_modify(|thread| thread.passed = thread.passed.max(sequence));
        }
    }
    Ok(threads.into_values().collect())
}

fn add(threads: &mut BTreeMap<u32, RedoThread>, mut log: RedoLog, start: u64) {
    // A thread that `V$THREAD` did not show has just been enabled, or was dropped long ago.
    let unlisted = RedoThread {
        number: log.thread,
        ended: Some(0),
        enabled_at: log.first,
        ..RedoThread::default()
    };
    let thread = threads.entry(log.thread).or_insert(unlisted);
    let earlier = thread.logs.remove(&log.sequence);
    if log.next <= start {
        thread.passed = thread.passed.max(Some(log.sequence));
        return;
    }
    if let Some(earlier) = earlier {
        log.archives.splice(..0, earlier.archives);
        log.online = earlier.online;
    }
    thread.logs.insert(log.sequence, log);
}

/// The lowest SCN, up to `now`, at which redo that was held back can still appear.
pub fn floor(connection: &OracleConnection, now: u64) -> Result<u64> {
    let first: Option<u64> = connection
        .row("SELECT MIN(FIRST_CHANGE#) FROM V$LOG WHERE ARCHIVED = 'NO' AND SEQUENCE# > 0")?;
    Ok(first.map_or(now, |first| first.min(now)))
}

/// How much older the oldest archived log is than the one with `start`. If logs are deleted at a
/// steady age, that is the time left until the latter is deleted. `None` if no log is archived.
pub fn headroom(connection: &OracleConnection, start: u64) -> Result<Option<SignedDuration>> {
    let (oldest, needed): (Text, Text) = connection.row(Sql::build(|sql| {
        let time = |of: &str| format!("TO_CHAR(MIN({of}), 'YYYY-MM-DD HH24:MI:SS')");
        let needed =
            format!("CASE WHEN A.NEXT_CHANGE# > {} THEN A.FIRST_TIME END", sql.bind(start));
        format!(
            "SELECT {}, {} {OF_THIS_INCARNATION} AND A.STATUS = 'A'",
            time("A.FIRST_TIME"),
            time(&needed)
        )
    }))?;
    let Some(oldest) = oldest else { return Ok(None) };
    let needed: DateTime =
        needed.map_or_else(|| connection.now().map(|now| now.1), Ok)?.trim().parse()?;
    Ok(Some(needed.duration_since(oldest.trim().parse()?)))
}

/// The thread and sequence that each online group holds now.
pub fn online_now(connection: &OracleConnection) -> Result<Vec<(u32, u64)>> {
    connection
        .rows("SELECT THREAD#, SEQUENCE# FROM V$LOG WHERE STATUS NOT IN ('UNUSED', 'CLEARING')")
}
