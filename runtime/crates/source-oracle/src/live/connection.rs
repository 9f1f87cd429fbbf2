//! Connects to Oracle, and keeps sessions that reconnect after an error.

use std::sync::{Arc, OnceLock, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use cdc_core::{RESYNC, RunContext, Shutdown, ShutdownHook, Stopped};
use oracle::sql_type::InnerValue;
use oracle::{Connection, Row, RowValue, Statement};
use serde::{Deserialize, Serialize};
use tracing::debug;

use super::errors::{ErrorAction, OracleRetry, TransientError};
use super::sql::{Sql, quote};
use crate::settings::Login;

/// A long session's memory on the server only grows.
const LONGEST_SESSION: Duration = Duration::from_secs(1800);
const LONGEST_LOGIN: Duration = Duration::from_secs(60);
/// The redo is rendered with these, whatever the client's environment or a logon trigger has set.
const SESSION_SETTINGS: [&str; 3] = [
    "ALTER SESSION SET NLS_CALENDAR = 'GREGORIAN' NLS_SORT = 'BINARY' NLS_COMP = 'BINARY'",
    "ALTER SESSION SET NLS_DATE_FORMAT = 'SYYYY-MM-DD HH24:MI:SS' \
     NLS_TIMESTAMP_FORMAT = 'SYYYY-MM-DD HH24:MI:SS.FF9' \
     NLS_TIMESTAMP_TZ_FORMAT = 'SYYYY-MM-DD HH24:MI:SS.FF9 TZH:TZM' NLS_NUMERIC_CHARACTERS = '.,'",
    "ALTER SESSION SET TIME_ZONE = '+00:00'",
];

pub struct OracleConnection {
    /// Breaks a running call at a shutdown.
    _break_hook: ShutdownHook,
    connection: Arc<Connection>,
    /// A break does not outlast its call, so each statement and each row checks this too.
    shutdown: Shutdown,
    /// Distinguishes this connection from the session's earlier ones.
    pub opened: Instant,
}

/// Which history of which database a position belongs to.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Incarnation {
    pub dbid: u64,
    resetlogs: u64,
    /// A PDB has its own, after a flashback or a recovery to a point in time.
    pdb_resetlogs: Option<u64>,
}

/// Connects when it is first used, and again after an error.
pub struct Session {
    run: RunContext,
    login: Login,
    /// The PDB to move into from the root.
    container: Option<String>,
    /// Once it is known, every new connection must be to this.
    incarnation: Arc<OnceLock<Incarnation>>,
    connection: Option<OracleConnection>,
    /// Set once streaming has begun. Before that, an outage is an error.
    pub waits_out_outages: bool,
    pub in_pdb: bool,
}

impl OracleConnection {
    pub fn run(&self, sql: impl Into<Sql>) -> Result<()> {
        Ok(self.prepare(&sql.into(), 1)?.execute(&[])?)
    }

    pub fn rows<T: RowValue>(&self, sql: impl Into<Sql>) -> Result<Vec<T>> {
        let mut rows = Vec::new();
        self.each(&sql.into(), 200, |row| {
            rows.push(row.get_as()?);
            Ok(())
        })?;
        Ok(rows)
    }

    pub fn row<T: RowValue>(&self, sql: impl Into<Sql>) -> Result<T> {
        Ok(self.prepare(&sql.into(), 2)?.query_row_as(&[])?)
    }

    /// `fetch_rows` is how many rows one round trip brings.
    pub fn each(
        &self,
        sql: &Sql,
        fetch_rows: u32,
        mut visit: impl FnMut(&Row) -> Result<()>,
    ) -> Result<()> {
        let max_rows = sql.max_rows.unwrap_or(usize::MAX);
        self.prepare(sql, fetch_rows)?.query(&[])?.take(max_rows).try_for_each(|row| {
            self.shutdown.check()?;
            visit(&row?)
        })
    }

    /// The SCN, and the server's clock.
    pub fn now(&self) -> Result<(u64, String)> {
        self.row("SELECT CURRENT_SCN, TO_CHAR(SYSDATE, 'YYYY-MM-DD HH24:MI:SS') FROM V$DATABASE")
    }

    pub fn incarnation(&self, in_pdb: bool) -> Result<Incarnation> {
        let (dbid, resetlogs) = self.row("SELECT DBID, RESETLOGS_CHANGE# FROM V$DATABASE")?;
        let pdb_query = "SELECT COALESCE(MAX(END_RESETLOGS_SCN), 0) FROM V$PDB_INCARNATION \
            WHERE STATUS = 'CURRENT' AND CON_ID = SYS_CONTEXT('USERENV', 'CON_ID')";
        Ok(Incarnation {
            dbid,
            resetlogs,
            pdb_resetlogs: in_pdb.then(|| self.row(pdb_query)).transpose()?,
        })
    }

    fn prepare(&self, sql: &Sql, fetch_rows: u32) -> Result<Statement> {
        self.shutdown.check()?;
        let mut statement =
            self.connection.statement(&sql.text).fetch_array_size(fetch_rows).build()?;
        for (number, value) in (1..).zip(&sql.values) {
            statement.bind(&*format!("b{number}"), value)?;
        }
        Ok(statement)
    }
}

/// A text column's bytes, where `get` would hide that they are not UTF-8. NULL is empty.
pub fn bytes(row: &Row, index: usize) -> Result<&[u8]> {
    let value = row.sql_values().get(index).context("a query lacks a column")?;
    match (!value.is_null()?).then(|| value.as_inner_value()).transpose()? {
        None => Ok(&[]),
        Some(InnerValue::Char(bytes) | InnerValue::Raw(bytes)) => Ok(bytes),
        Some(_) => anyhow::bail!("Oracle gave a column in a form that was not asked for"),
    }
}

pub fn check_incarnation(known: Incarnation, found: Incarnation) -> Result<()> {
    ensure!(
        known.dbid == found.dbid,
        "`connect` now leads to another database, with DBID {}. Go back to the one with DBID {}, \
         or {RESYNC}",
        found.dbid,
        known.dbid
    );
    ensure!(
        known.resetlogs == found.resetlogs
            && found.pdb_resetlogs.is_none_or(|scn| Some(scn) == known.pdb_resetlogs),
        "the database was opened with RESETLOGS at SCN {}, which may have undone changes that the \
         targets have; {RESYNC}",
        found.resetlogs.max(found.pdb_resetlogs.unwrap_or(0))
    );
    Ok(())
}

impl Session {
    pub fn new(login: Login, run: RunContext) -> Self {
        Self {
            run,
            login,
            container: None,
            incarnation: Arc::default(),
            connection: None,
            waits_out_outages: false,
            in_pdb: false,
        }
    }

    /// Another session with the same database, inside `container` or else in this one's.
    pub fn sibling(&self, container: Option<&str>) -> Self {
        Self {
            run: self.run.clone(),
            login: self.login.clone(),
            container: container.map(str::to_owned).or_else(|| self.container.clone()),
            incarnation: self.incarnation.clone(),
            connection: None,
            waits_out_outages: self.waits_out_outages,
            in_pdb: self.in_pdb,
        }
    }

    pub fn pin_incarnation(&self, incarnation: Incarnation) {
        self.incarnation.get_or_init(|| incarnation);
    }

    /// Connects with one try.
    pub fn connection(&mut self) -> Result<&OracleConnection> {
        let fresh = self
            .connection
            .take()
            .filter(|connection| connection.opened.elapsed() < LONGEST_SESSION);
        let connection = fresh.map_or_else(|| self.connect(), Ok)?;
        Ok(self.connection.insert(connection))
    }

    /// Drops the connection, if the action calls for a new one.
    pub fn recover(&mut self, action: ErrorAction) {
        self.connection.take_if(|_| matches!(action, ErrorAction::Shrink | ErrorAction::Reconnect));
    }

    /// Does the work, and retries it as its errors call for.
    pub fn with_retries<T>(
        &mut self,
        mut work: impl FnMut(&OracleConnection) -> Result<T>,
    ) -> Result<T> {
        let mut retry = OracleRetry::new(&self.run);
        loop {
            match self.connection().and_then(&mut work) {
                Ok(done) => {
                    retry.succeeded();
                    return Ok(done);
                }
                Err(error) => self.recover(retry.wait(error, self.waits_out_outages)?),
            }
        }
    }

    fn connect(&self) -> Result<OracleConnection> {
        let Login { connect, timeout, .. } = &self.login;
        let connection = log_in(&self.login, &self.run.shutdown)
            .with_context(|| format!("cannot connect to Oracle at {connect}"))?;
        if let Err(error) = connection.set_call_timeout(Some(*timeout)) {
            debug!("a client before release 18 has no timeout: {error}");
        }
        let (connection, shutdown) = (Arc::new(connection), self.run.shutdown.clone());
        let running = Arc::downgrade(&connection);
        // Where the break fails, the call still ends at its timeout.
        let _break_hook =
            shutdown.on_request(move || _ = running.upgrade().map(|open| open.break_execution()));
        let connection =
            OracleConnection { _break_hook, connection, shutdown, opened: Instant::now() };
        if let Some(name) = &self.container {
            connection
                .run(&*format!("ALTER SESSION SET CONTAINER = {}", quote(name)))
                .with_context(|| {
                    format!("cannot enter the PDB {name}, which takes the grant SET CONTAINER")
                })?;
        }
        SESSION_SETTINGS.into_iter().try_for_each(|setting| connection.run(setting))?;
        // A RESETLOGS or a failover ends every session, so this sees them all.
        if let Some(known) = self.incarnation.get() {
            check_incarnation(*known, connection.incarnation(self.in_pdb)?)?;
        }
        Ok(connection)
    }
}

/// The client can neither time out nor break a login, so it runs on a thread that is left detached
/// after a timeout or a shutdown. That thread holds nothing of the run.
fn log_in(login: &Login, shutdown: &Shutdown) -> Result<Connection> {
    shutdown.check()?;
    let Login { connect, user, password, timeout, .. } = login.clone();
    let (sender, answer) = mpsc::channel();
    let interrupter = sender.clone();
    let _hook = shutdown.on_request(move || _ = interrupter.send(Err(Stopped)));
    thread::Builder::new().spawn(move || {
        _ = sender.send(Ok(Connection::connect(user, password.reveal(), connect)))
    })?;
    let silent = |_| {
        TransientError(
            ErrorAction::Reconnect,
            "it does not answer. Check the source's `connect`".into(),
        )
    };
    Ok(answer.recv_timeout(timeout.min(LONGEST_LOGIN)).map_err(silent)???)
}
