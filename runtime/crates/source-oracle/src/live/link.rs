//! Connections, and sessions that outlive them.

use std::sync::{Arc, OnceLock, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use cdc_core::{RESYNC, RunContext, Shutdown, ShutdownHook, Stopped};
use oracle::sql_type::InnerValue;
use oracle::{Connection, Row, RowValue, Statement};
use serde::{Deserialize, Serialize};
use tracing::debug;

use super::faults::{Action, Doubt, OracleRetry};
use super::sql::{Sql, quote};
use crate::settings::Login;

/// A long session's memory on the server only grows.
const LONGEST_SESSION: Duration = Duration::from_secs(1800);
const LONGEST_LOGIN: Duration = Duration::from_secs(60);
/// The redo is rendered with these, whatever the client's environment or a logon trigger has set.
const SETTINGS: [&str; 3] = [
    "ALTER SESSION SET NLS_CALENDAR = 'GREGORIAN' NLS_SORT = 'BINARY' NLS_COMP = 'BINARY'",
    "ALTER SESSION SET NLS_DATE_FORMAT = 'SYYYY-MM-DD HH24:MI:SS' \
     NLS_TIMESTAMP_FORMAT = 'SYYYY-MM-DD HH24:MI:SS.FF9' \
     NLS_TIMESTAMP_TZ_FORMAT = 'SYYYY-MM-DD HH24:MI:SS.FF9 TZH:TZM' NLS_NUMERIC_CHARACTERS = '.,'",
    "ALTER SESSION SET TIME_ZONE = '+00:00'",
];

pub struct Link {
    /// Breaks a running call at a shutdown.
    _break_hook: ShutdownHook,
    connection: Arc<Connection>,
    /// A break does not outlast its call, so each statement and each row checks this too.
    shutdown: Shutdown,
    /// Tells it from the session's earlier links.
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

/// Connects when it is first used, and again after a fault.
pub struct Session {
    run: RunContext,
    login: Login,
    /// The PDB to move into from the root.
    container: Option<String>,
    /// Once it is known, every new connection must be to this.
    incarnation: Arc<OnceLock<Incarnation>>,
    link: Option<Link>,
    /// Before that, an outage is an error.
    pub under_way: bool,
    pub in_pdb: bool,
}

impl Link {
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

    /// `array` is how many rows one round trip brings.
    pub fn each(
        &self,
        sql: &Sql,
        array: u32,
        mut take: impl FnMut(&Row) -> Result<()>,
    ) -> Result<()> {
        let most = sql.most_rows.unwrap_or(usize::MAX);
        self.prepare(sql, array)?.query(&[])?.take(most).try_for_each(|row| {
            self.shutdown.check()?;
            take(&row?)
        })
    }

    /// The SCN, and the server's clock.
    pub fn now(&self) -> Result<(u64, String)> {
        self.row("SELECT CURRENT_SCN, TO_CHAR(SYSDATE, 'YYYY-MM-DD HH24:MI:SS') FROM V$DATABASE")
    }

    pub fn incarnation(&self, in_pdb: bool) -> Result<Incarnation> {
        let (dbid, resetlogs) = self.row("SELECT DBID, RESETLOGS_CHANGE# FROM V$DATABASE")?;
        let own = "SELECT COALESCE(MAX(END_RESETLOGS_SCN), 0) FROM V$PDB_INCARNATION \
            WHERE STATUS = 'CURRENT' AND CON_ID = SYS_CONTEXT('USERENV', 'CON_ID')";
        Ok(Incarnation {
            dbid,
            resetlogs,
            pdb_resetlogs: in_pdb.then(|| self.row(own)).transpose()?,
        })
    }

    fn prepare(&self, sql: &Sql, array: u32) -> Result<Statement> {
        self.shutdown.check()?;
        let mut statement = self.connection.statement(&sql.text).fetch_array_size(array).build()?;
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
            && found.pdb_resetlogs.is_none_or(|own| Some(own) == known.pdb_resetlogs),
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
            link: None,
            under_way: false,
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
            link: None,
            under_way: self.under_way,
            in_pdb: self.in_pdb,
        }
    }

    pub fn hold_to(&self, incarnation: Incarnation) {
        self.incarnation.get_or_init(|| incarnation);
    }

    /// Connects with one try.
    pub fn link(&mut self) -> Result<&Link> {
        let fresh = self.link.take().filter(|link| link.opened.elapsed() < LONGEST_SESSION);
        let link = fresh.map_or_else(|| self.connect(), Ok)?;
        Ok(self.link.insert(link))
    }

    /// Drops the connection, unless the action leaves it sound.
    pub fn recover(&mut self, action: Action) {
        self.link.take_if(|_| matches!(action, Action::Shrink | Action::Reconnect));
    }

    /// Does the work, again and again where its errors call for that.
    pub fn persist<T>(&mut self, mut work: impl FnMut(&Link) -> Result<T>) -> Result<T> {
        let mut retry = OracleRetry::new(&self.run);
        loop {
            match self.link().and_then(&mut work) {
                Ok(done) => {
                    retry.succeeded();
                    return Ok(done);
                }
                Err(error) => self.recover(retry.wait(error, self.under_way)?),
            }
        }
    }

    fn connect(&self) -> Result<Link> {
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
        let link = Link { _break_hook, connection, shutdown, opened: Instant::now() };
        if let Some(name) = &self.container {
            link.run(&*format!("ALTER SESSION SET CONTAINER = {}", quote(name))).with_context(
                || format!("cannot enter the PDB {name}, which takes the grant SET CONTAINER"),
            )?;
        }
        SETTINGS.into_iter().try_for_each(|setting| link.run(setting))?;
        // A RESETLOGS or a failover ends every session, so this sees them all.
        if let Some(known) = self.incarnation.get() {
            check_incarnation(*known, link.incarnation(self.in_pdb)?)?;
        }
        Ok(link)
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
    let silent =
        |_| Doubt(Action::Reconnect, "it does not answer. Check the source's `connect`".into());
    Ok(answer.recv_timeout(timeout.min(LONGEST_LOGIN)).map_err(silent)???)
}
